//! What a DDL statement, as the event trigger has recorded it, means for a followed table.
//!
//! It is read from the catalogue and from the rewrite events. The statement's text is only passed on.

use std::collections::BTreeMap;

use piste_connector::{Event, FollowedTable, SchemaChangeKind};
use piste_model::{Column, Generated, Result, TableDef};
use serde::Deserialize;

use super::source_state::SourceState;
use crate::catalog::description::{Expressions, GeneratedColumns, TableDescription};
use crate::catalog::evidence::Observer;

/// The bit of a rewrite's reason that says that a column's values were converted. The catalogue
/// does not show whether a USING clause changed them on the way.
const COLUMN_REWRITE: u32 = 4;

/// A row of `piste.events`: one DDL statement.
#[derive(Deserialize)]
pub(super) struct DdlEvent {
    /// The kind of statement, such as `ALTER TABLE`.
    tag: String,
    statement: Option<String>,
    /// The tables that it has touched, as they were just after it.
    tables: Vec<TableDescription>,
    /// The object ids of the tables that it has dropped.
    dropped: Vec<i64>,
    /// Some table's rows were written anew, which the log does not show.
    rewritten: bool,
    /// By leaf: why its rows were written anew. The first version of the trigger does not say.
    rewrites: Option<BTreeMap<u32, u32>>,
    /// The tables that it has created. The first version of the trigger does not say.
    created: Option<Vec<u32>>,
}

/// What a DDL statement does to one followed table.
pub(super) enum DdlEffect {
    None,
    /// Only what the trail remembers of the table has changed.
    SourceStateChanged(SourceState),
    SchemaChanged(SchemaChangeKind),
}

impl DdlEffect {
    fn lost(reason: impl Into<String>) -> Self {
        Self::SchemaChanged(SchemaChangeKind::NeedsReload(reason.into()))
    }
}

impl DdlEvent {
    /// The user's statement, if the text is that alone. The first version of the trigger records
    /// the whole query, which may hold other statements and their secrets.
    pub(super) fn statement(&self) -> Option<&str> {
        let text = self.statement.as_deref()?;
        let body = text.trim_end_matches(|c: char| c == ';' || c.is_whitespace());
        let mut words = body.split_whitespace();
        let mut tag_words = self.tag.split(' ');
        let starts_with_tag =
            tag_words.all(|tag| words.next().is_some_and(|word| word.eq_ignore_ascii_case(tag)));
        let may_hide_more = [";", "--", "/*"].iter().any(|token| body.contains(token));
        if starts_with_tag && !may_hide_more { Some(text) } else { None }
    }

    /// An [`Event::UnfollowedTableChanged`] for each table that it has touched and that is not followed.
    pub(super) fn noticed_events(&self, is_followed: impl Fn(i64) -> bool) -> Vec<Event> {
        let created_by = if self.tag == "CREATE TABLE" { self.statement() } else { None };
        let unfollowed = self.tables.iter().filter(|table| !is_followed(table.object));
        let notice = |table: &TableDescription| Event::UnfollowedTableChanged {
            object: table.object,
            schema_fingerprint: table.schema_fingerprint.clone(),
            created_by: created_by.map(str::to_owned),
        };
        unfollowed.map(notice).collect()
    }

    /// What it does to a followed table, which has this source state.
    pub(super) fn effect_on(
        &self,
        followed: &FollowedTable,
        old_state: &SourceState,
    ) -> Result<DdlEffect> {
        let old = &followed.table;
        if self.dropped.contains(&old.object) {
            return Ok(DdlEffect::SchemaChanged(SchemaChangeKind::Dropped));
        }
        if old_state.leaves.iter().any(|&leaf| self.dropped.contains(&leaf.into())) {
            return Ok(DdlEffect::lost("a partition was dropped"));
        }
        let Some(description) = self.tables.iter().find(|table| table.object == old.object) else {
            return Ok(DdlEffect::None);
        };
        let mut description = description.clone();
        let needs_expressions = old_state.options.generated != GeneratedColumns::LeftOut;
        if needs_expressions && description.fill_in_expressions(old) == Expressions::SomeUnknown {
            return Ok(DdlEffect::lost("a generated column was added or changed"));
        }
        let new_state = old_state.after_ddl(&description);
        let now = new_state.to_followed(&description, old.id)?;
        let alteration = Alteration {
            ddl: self,
            old,
            old_state,
            new: &now.table,
            new_state: &new_state,
            description: &description,
        };
        if let Some(reason) = alteration.loss() {
            return Ok(DdlEffect::lost(reason));
        }
        let AddedValues { fills, unlogged } = alteration.added_values();
        // The old rows of a keyless table are found by all their values.
        if let Some(reason) = &unlogged
            && now.table.is_keyless()
        {
            return Ok(DdlEffect::lost(reason));
        }
        let is_altered = now.schema_fingerprint != followed.schema_fingerprint
            || now.table.name != old.name
            || has_new_label(&now.table, old)
            || !nullability(&now.table).eq(nullability(old));
        if is_altered {
            let complete = self.tag == "ALTER TABLE";
            let altered = SchemaChangeKind::Altered { now, complete, fills, unlogged };
            return Ok(DdlEffect::SchemaChanged(altered));
        }
        let has_new_evidence = match (&new_state.evidence, &old_state.evidence) {
            (Some(now), Some(earlier)) => now.supersedes(earlier),
            (now, earlier) => now.is_some() != earlier.is_some(),
        };
        if has_new_evidence {
            return Ok(DdlEffect::SourceStateChanged(new_state));
        }
        Ok(DdlEffect::None)
    }

    /// Whether it has created this leaf, which then has no rows from before.
    fn has_created(&self, leaf: u32) -> bool {
        match &self.created {
            Some(created) => created.contains(&leaf),
            None => self.tag == "CREATE TABLE",
        }
    }
}

/// Whether an enum has a label that the earlier definition does not list.
fn has_new_label(now: &TableDef, earlier: &TableDef) -> bool {
    now.enums.iter().any(|now| earlier.enums.iter().all(|was| was.labels != now.labels))
}

fn nullability(table: &TableDef) -> impl Iterator<Item = bool> {
    table.columns.iter().map(|column| column.nullable)
}

fn key_column_ids(table: &TableDef) -> impl Iterator<Item = u32> {
    table.key.iter().map(|&index| table.columns[index].id)
}

/// One table before and after a DDL statement.
struct Alteration<'a> {
    ddl: &'a DdlEvent,
    old: &'a TableDef,
    old_state: &'a SourceState,
    new: &'a TableDef,
    new_state: &'a SourceState,
    /// What `new` was made from.
    description: &'a TableDescription,
}

/// What the existing rows hold in added columns.
struct AddedValues {
    /// By column id: the one value that they all hold, if not NULL.
    fills: BTreeMap<u32, String>,
    /// Why that is not all, if some column's values are not in the log.
    unlogged: Option<String>,
}

impl Alteration<'_> {
    /// The bits of all the reasons for which the table's rows were written anew. Zero if they were not.
    fn rewrite_reasons(&self) -> u32 {
        let Some(rewrites) = &self.ddl.rewrites else {
            return if self.ddl.rewritten { u32::MAX } else { 0 };
        };
        let leaves = self.description.leaves.iter();
        leaves.filter_map(|leaf| rewrites.get(&leaf.object)).fold(0, |all, reasons| all | reasons)
    }

    fn added_values(&self) -> AddedValues {
        let mut added = AddedValues { fills: BTreeMap::new(), unlogged: None };
        for column in &self.new.columns {
            if self.old.counterpart(self.new, column).is_some() {
                continue;
            }
            let extras = self.description.extras.iter().find(|extras| extras.id == column.id);
            // A column with an old id is a generated one that has become an ordinary one.
            let has_values = self.rewrite_reasons() != 0
                || extras.is_some_and(|extras| extras.defaulted)
                || column.id <= self.old_state.last_column;
            if let Some(fill) = extras.and_then(|extras| extras.missing.clone()) {
                added.fills.insert(column.id, fill);
            } else if has_values {
                let name = &column.name;
                added.unlogged =
                    Some(format!("the log does not show the values that column {name} was given"));
            }
        }
        added
    }

    /// Why the table's rows have changed in ways that the log does not show, or will not show.
    fn loss(&self) -> Option<String> {
        let reason = if self.description.refusal(self.new).is_some() {
            "it can no longer be published"
        } else if self.old.generated.iter().any(|was| self.has_lost_expression(was)) {
            "a partition computes a column in its own way"
        } else if !key_column_ids(self.old).eq(key_column_ids(self.new)) {
            "its key was changed"
        } else if self.attaches_or_detaches() {
            "a partition was attached or detached"
        } else if let Some(column) = self.converted_column() {
            return Some(format!("column {} was converted to {}", column.name, column.native));
        } else if self.rewrite_reasons() & COLUMN_REWRITE != 0 {
            "its values were rewritten"
        } else if self.description.evidence.is_none() && self.ddl.tag == "ALTER TYPE" {
            "a type that it uses was altered"
        } else {
            self.doubt_from_evidence()?
        };
        Some(reason.to_owned())
    }

    /// Whether the column is still generated, and no longer by one known expression.
    fn has_lost_expression(&self, was: &Generated) -> bool {
        let is_generated =
            self.description.extras.iter().any(|extras| extras.is_generated(&was.column));
        is_generated && self.new.generated.iter().all(|now| now.column.id != was.column.id)
    }

    /// Whether a partition has left with its rows, or joined with rows of its own.
    fn attaches_or_detaches(&self) -> bool {
        // Both lists are sorted.
        let old_leaves = &self.old_state.leaves;
        let new_leaves = &self.new_state.leaves;
        let was_detached = |leaf: &u32| new_leaves.binary_search(leaf).is_err();
        let was_attached =
            |leaf: &u32| old_leaves.binary_search(leaf).is_err() && !self.ddl.has_created(*leaf);
        old_leaves.iter().any(was_detached) || new_leaves.iter().any(was_attached)
    }

    /// The first column whose new type does not hold its old values as they were.
    fn converted_column(&self) -> Option<&Column> {
        self.new.columns.iter().find(|column| {
            let earlier = self.old.counterpart(self.new, column);
            earlier.is_some_and(|index| !column.widens(&self.old.columns[index]))
        })
    }

    fn doubt_from_evidence(&self) -> Option<&'static str> {
        let now = self.description.evidence.as_ref()?;
        let earlier = self.old_state.evidence.as_ref()?;
        let has_new_leaves = self.new_state.leaves != self.old_state.leaves;
        now.doubt_since(earlier, Observer::Trigger { has_new_leaves })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_passed_on(statement: &str) -> bool {
        let row = json!({
            "tag": "ALTER TABLE", "statement": statement, "tables": [], "dropped": [], "rewritten": false,
        });
        serde_json::from_value::<DdlEvent>(row).unwrap().statement().is_some()
    }

    #[test]
    fn only_a_statement_that_stands_alone_is_passed_on() {
        assert!(is_passed_on("alter\n table t add c int; "));
        assert!(!is_passed_on("ALTER TABLE t ADD c int; ALTER ROLE r PASSWORD 'secret'"));
        assert!(!is_passed_on("ALTER TABLE t ADD c int -- secret"));
        assert!(!is_passed_on("SELECT migrate()"));
    }
}
