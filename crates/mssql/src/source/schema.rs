//! Turns what the catalogue shows of DDL into schema changes, each with its place among the commits.
//!
//! The catalogue has only the latest definition, and `cdc.ddl_history` only statements. So changes
//! that let a table hold more (a dropped column, a wider type, NULL) take effect together at the
//! first statement. The others take effect after the last, or where a new capture instance starts.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_connector::{SchemaChange, SchemaChangeKind};
use piste_model::{Column, Error, Result, RowsBuilder, TableDef};

use super::instances::{self, Candidate, Instances, SourceState, changed_meanwhile};
use super::stream::Followed;
use super::watermarks;
use crate::catalog::{self, ObjectId};
use crate::connection::Connection;
use crate::decode::Decoder;
use crate::lsn::Lsn;
use crate::sql;
use crate::types::select_list;

/// A row of `cdc.ddl_history`.
pub(super) struct Statement {
    change_table: ObjectId,
    at: Lsn,
    converts: bool,
    text: String,
}

impl Statement {
    pub(super) fn is_news_for(&self, followed: &Followed) -> bool {
        self.change_table == followed.source_state.change_table
            && self.at.position() > followed.source_state.ddl_through
            && !followed.source_state.followed.contains(&self.at.position())
    }

    fn says(&self, wanted: [&str; 2]) -> bool {
        let words: Vec<_> = self.text.split_whitespace().map(str::to_uppercase).collect();
        words.windows(2).any(|pair| pair == wanted)
    }

    fn switches_partition(&self) -> bool {
        self.says(["SWITCH", "PARTITION"]) || self.says(["SWITCH", "TO"])
    }

    fn names(&self, column: &Column) -> bool {
        let (text, name) =
            (self.text.to_lowercase(), column.name.to_lowercase().replace(']', "]]"));
        let is_word = |character: char| character.is_alphanumeric() || character == '_';
        text.match_indices(&name).any(|(at, _)| {
            !text[..at].ends_with(is_word) && !text[at + name.len()..].starts_with(is_word)
        })
    }
}

/// With `hazards`, only the statements that can change rows without logging them.
pub(super) async fn history(connection: &mut Connection, hazards: bool) -> Result<Vec<Statement>> {
    let only = if hazards {
        "WHERE required_column_update = 1 OR UPPER(ddl_command) LIKE N'%SWITCH%' "
    } else {
        ""
    };
    let rows = connection.rows(&format!("SELECT object_id, ddl_lsn, required_column_update, ddl_command FROM cdc.ddl_history {only}ORDER BY ddl_lsn"), &[]).await?;
    let statement = |row: &crate::connection::Row| {
        Ok(Statement {
            change_table: row.get(0)?,
            at: row.lsn(1)?.unwrap_or_default(),
            converts: row.optional(2)? == Some(true),
            text: row.text(3)?,
        })
    };
    rows.iter().map(statement).collect()
}

/// A schema change that comes before the commits from `at` on.
pub(super) struct Step {
    pub(super) at: Lsn,
    pub(super) change: SchemaChange,
}

#[derive(Default)]
pub(super) struct Outlook {
    pub(super) steps: Vec<Step>,
    /// Why an added column has to wait.
    pub(super) obstacle: Option<Error>,
}

struct Difference<'a> {
    old: &'a TableDef,
    new: &'a TableDef,
}

impl<'a> Difference<'a> {
    fn pairs(&self) -> impl Iterator<Item = (&'a Column, Option<&'a Column>)> {
        let Self { old, new } = *self;
        old.columns
            .iter()
            .map(move |was| (was, new.counterpart(old, was).map(|index| &new.columns[index])))
    }

    fn added(&self) -> Vec<Column> {
        self.new
            .columns
            .iter()
            .filter(|column| self.old.counterpart(self.new, column).is_none())
            .cloned()
            .collect()
    }

    /// The columns that were dropped or altered.
    fn altered(&self) -> Vec<&'a Column> {
        let differs = |was: &Column, now: &Column| {
            (&was.native, was.nullable, &was.collation)
                != (&now.native, now.nullable, &now.collation)
        };
        self.pairs()
            .filter(|(was, now)| now.is_none_or(|now| differs(was, now)))
            .map(|(was, _)| was)
            .collect()
    }

    fn rekeyed(&self) -> bool {
        let key = |table: &TableDef| {
            table.key.iter().map(|&index| table.columns[index].id).collect::<Vec<_>>()
        };
        key(self.old) != key(self.new)
    }

    /// Why only a reload can follow it, if so.
    fn loss(&self, statements: &[Statement]) -> Option<String> {
        let converted = |(was, now): (&Column, Option<&'a Column>)| {
            now.filter(|now| {
                !now.widens(was) || now.collation != was.collation || now.name != was.name
            })
        };
        let (altered, added) = (self.altered(), self.added());
        let conversions = |column: &&Column| {
            statements
                .iter()
                .filter(|statement| statement.converts && statement.names(column))
                .count()
        };
        Some(if statements.iter().any(Statement::switches_partition) {
            "a partition was switched".into()
        } else if self.rekeyed() {
            "its key was changed".into()
        } else if let Some(column) = self.pairs().find_map(converted) {
            format!("column {} was converted to {}", column.name, column.native)
        } else if let Some(column) = self
            .pairs()
            .filter_map(|(_, now)| now)
            .find(|now| conversions(now) > usize::from(altered.iter().any(|was| was.id == now.id)))
        {
            format!("column {} was converted more than its type shows", column.name)
        } else if let Some(column) = altered
            .iter()
            .copied()
            .chain(&added)
            .find(|column| !statements.iter().any(|statement| statement.names(column)))
        {
            format!("column {} changed at an unknown place", column.name)
        } else {
            format!(
                "column {} was added, and the old rows of its deletes would not show it",
                added.first().filter(|_| self.new.is_keyless())?.name
            )
        })
    }

    /// The definition that holds every row from before and after.
    fn loosened(&self) -> TableDef {
        let kept = self.pairs().filter_map(|(was, now)| {
            now.map(|now| Column { nullable: now.nullable || was.nullable, ..now.clone() })
        });
        let columns: Vec<_> = kept.collect();
        let key = self
            .old
            .key
            .iter()
            .filter_map(|&index| {
                columns.iter().position(|column| column.id == self.old.columns[index].id)
            })
            .collect();
        TableDef { columns, key, ..self.old.clone() }
    }
}

/// Each table as it is now, unless that is as it is defined.
async fn changed(
    connection: &mut Connection,
    tables: &[&Followed],
) -> Result<Vec<Option<Candidate>>> {
    let ids: Vec<_> = tables.iter().map(|followed| followed.object()).collect();
    let (mut shapes, hazards) =
        (catalog::shapes(connection, &ids).await?, history(connection, true).await?);
    let candidate = |followed: &&Followed| {
        let old = &followed.table;
        let shape = shapes
            .remove(&followed.object())
            .filter(|shape| !shape.columns.is_empty())
            .ok_or_else(|| changed_meanwhile(old))?;
        let candidate = Candidate::new(
            old.id,
            old.name.clone(),
            old.object,
            shape,
            followed.source_state.keyless,
        );
        let difference = Difference { old, new: &candidate.table };
        let same = difference.altered().is_empty()
            && difference.added().is_empty()
            && !difference.rekeyed();
        Ok((!same || hazards.iter().any(|statement| statement.is_news_for(followed)))
            .then_some(candidate))
    };
    tables.iter().map(candidate).collect()
}

pub(super) async fn are_as_defined(
    connection: &mut Connection,
    tables: &[&Followed],
) -> Result<bool> {
    Ok(changed(connection, tables).await?.iter().all(Option::is_none))
}

/// What lies ahead for each of these tables.
pub(super) async fn examine(
    instances: &mut Instances<'_>,
    tables: &[&Followed],
) -> Result<Vec<Outlook>> {
    let candidates = changed(instances.connection, tables).await?;
    watermarks::catch_up(instances.connection).await?;
    let (mut statements, mut outlooks) = (history(instances.connection, false).await?, Vec::new());
    for (followed, candidate) in tables.iter().zip(candidates) {
        let own = statements.extract_if(.., |statement| statement.is_news_for(followed)).collect();
        outlooks.push(match candidate {
            Some(candidate) => plan(instances, followed, &candidate, own).await?,
            None => Outlook::default(),
        });
    }
    Ok(outlooks)
}

async fn plan(
    instances: &mut Instances<'_>,
    followed: &Followed,
    candidate: &Candidate,
    mut statements: Vec<Statement>,
) -> Result<Outlook> {
    let (old, new, keyless) = (&followed.table, &candidate.table, followed.source_state.keyless);
    let (difference, mut outlook) = (Difference { old, new }, Outlook::default());
    let mut add = |at, statements: &[Statement], change_kind| {
        outlook.steps.push(Step {
            at,
            change: SchemaChange {
                table: old.id,
                statements: statements.iter().map(|statement| statement.text.clone()).collect(),
                change_kind,
            },
        });
    };
    if let Some(reason) =
        difference.loss(&statements).or(candidate.refusal().map(|refusal| refusal.to_string()))
    {
        add(Lsn::default(), &statements, SchemaChangeKind::Lost(reason));
        return Ok(outlook);
    }
    let (altered, added, loosened) =
        (difference.altered(), difference.added(), Arc::new(difference.loosened()));
    statements.retain(|statement| {
        altered.iter().copied().chain(&added).any(|column| statement.names(column))
    });
    let Some(last) = statements.last().map(|statement| statement.at) else { return Ok(outlook) };
    let (alone, first) = (statements.len() == 1, Difference { old, new: &loosened }.altered());
    let ends_there = added.is_empty() && Difference { old: &loosened, new }.altered().is_empty();
    let mut existing = instances::list(instances.connection)
        .await?
        .remove(&candidate.object())
        .unwrap_or_default();
    let current = existing
        .iter()
        .find(|instance| instance.name == followed.source_state.instance)
        .ok_or_else(|| changed_meanwhile(old))?;
    let altered_to = |now, complete| SchemaChangeKind::Altered {
        now,
        complete,
        fills: BTreeMap::new(),
        unlogged: None,
    };
    if !first.is_empty() {
        let own: Vec<_> = statements
            .extract_if(.., |statement| {
                ends_there || first.iter().any(|column| statement.names(column))
            })
            .collect();
        let mut now = current.track(
            &loosened,
            keyless,
            if ends_there { last.position() } else { followed.source_state.ddl_through.clone() },
        )?;
        // A restart before the last step must find that step's statements again, and only those.
        let done = own
            .iter()
            .filter(|statement| !added.iter().any(|column| statement.names(column)))
            .map(|statement| statement.at.position());
        let done = followed
            .source_state
            .followed
            .iter()
            .cloned()
            .chain(done)
            .filter(|_| !ends_there)
            .collect();
        now.source_state =
            serde_json::to_value(SourceState { followed: done, ..SourceState::of(&now)? })
                .map_err(Error::data)?;
        add(
            own.first().map_or(last, |statement| statement.at),
            &own,
            altered_to(now, alone && ends_there),
        );
    }
    let alone = alone && first.is_empty();
    if added.is_empty() {
        if !ends_there {
            add(
                last.successor(),
                &statements,
                altered_to(current.track(new, keyless, last.position())?, alone),
            );
        }
        return Ok(outlook);
    }
    let name = match instances
        .choose(candidate, std::mem::take(&mut existing), Some(&followed.source_state.instance))
        .await
    {
        Err(obstacle) if !obstacle.is_transient() => {
            outlook.obstacle = Some(obstacle.context(format!(
                "column {} of {} waits to be replicated",
                added[0].name, new.name
            )));
            return Ok(outlook);
        }
        outcome => outcome?,
    };
    watermarks::catch_up(instances.connection).await?;
    let existing = instances::list(instances.connection)
        .await?
        .remove(&candidate.object())
        .unwrap_or_default();
    let instance = existing
        .iter()
        .find(|instance| instance.name == name && instance.captures(new))
        .ok_or_else(|| changed_meanwhile(new))?;
    let now = instance.track(new, keyless, last.position())?;
    let start = Lsn::from_bytes(&instance.from.clone().unwrap_or_default().0)?;
    let change_kind = match fills(instances.connection, new, &added).await? {
        Some((fills, as_declared)) => {
            SchemaChangeKind::Altered { now, complete: alone && as_declared, fills, unlogged: None }
        }
        None => SchemaChangeKind::Altered {
            now,
            complete: false,
            fills: BTreeMap::new(),
            unlogged: Some(format!(
                "the log does not show the values that column {} was given",
                added[0].name
            )),
        },
    };
    add(start.max(last.successor()), &statements, change_kind);
    Ok(outlook)
}

/// What the added columns hold, if every row holds the same; and whether their defaults alone give
/// that. The new instance has every change from before this read on, so nothing falls between.
async fn fills(
    connection: &mut Connection,
    table: &TableDef,
    added: &[Column],
) -> Result<Option<(BTreeMap<u32, String>, bool)>> {
    let sql = format!(
        "SELECT DISTINCT TOP (2) {} FROM {} AS t",
        select_list(added),
        sql::table(&table.name)
    );
    let rows = connection
        .rows(&sql, &[])
        .await
        .map_err(|error| if error.is_transient() { error } else { changed_meanwhile(table) })?;
    let mut decoder = Decoder::new(&Arc::new(TableDef {
        columns: added.to_vec(),
        key: Vec::new(),
        ..table.clone()
    }));
    rows.iter().try_for_each(|row| decoder.push(row.cells(0).map(Some)))?;
    let found = decoder.rows.finish();
    if found.len() > 1 {
        return Ok(None);
    }
    let sql = "SELECT parent_column_id, definition FROM sys.default_constraints WHERE parent_object_id = @P1";
    let defaults = connection.rows(sql, &[&table.object]).await?;
    let default = |column: &Column| {
        let row = defaults
            .iter()
            .find(|row| row.get::<i32>(0).is_ok_and(|id| id.unsigned_abs() == column.id))?;
        Some(
            row.text(1)
                .ok()?
                .trim_matches(['(', ')'])
                .trim_start_matches("N'")
                .trim_matches('\'')
                .to_owned(),
        )
    };
    let (mut declared, texts) =
        (RowsBuilder::new(added), added.iter().map(default).collect::<Vec<_>>());
    declared.push_texts(texts.iter().map(Option::as_deref));
    let declared = declared.finish();
    let fill = |(index, column): (usize, &Column)| {
        Some((
            column.id,
            Some(&found).filter(|found| !found.is_empty())?.text(column.logical, 0, index)?,
        ))
    };
    let fills: BTreeMap<_, _> = added.iter().enumerate().filter_map(fill).collect();
    // Whether a default fills a column that allows NULL depends on WITH VALUES.
    let as_declared = |(index, column): (usize, &Column)| {
        let default = declared.text(column.logical, 0, index);
        default.as_ref() == fills.get(&column.id) && (!column.nullable || default.is_none())
    };
    let as_declared = added.iter().enumerate().all(as_declared);
    Ok(Some((fills, as_declared)))
}
