//! The SQL for tables that keep their past or hold several sources' rows, as far as it is the same
//! in every target. No I/O.
//!
//! The target's rows are `T`, and the incoming ones `S`. A row is *current* unless it is flagged as
//! deleted (`soft`) or its validity has ended (`history`). To *retire* it is to end that.
//!
//! | Op | `soft` | `history` |
//! |---|---|---|
//! | Delete | Retires the current row | The same, but deletes one that began at that very time |
//! | Update | Overwrites the current row | Not used |
//! | Insert | Overwrites a retired row, or adds one | Adds a version, after all the deletes |

use std::collections::BTreeMap;

use piste_model::{LoadOption, Meta, Role, TableDef, WriteMode};
use piste_netchange::NetOp;

use crate::{Stamps, UPDATES, WorkTableLayout};

/// A target implements the pieces that its dialect spells in its own way, and gets the rest.
pub trait ModeSql {
    fn definition(&self) -> &TableDef;

    /// What follows FROM to give the target's rows, with the alias `T`.
    fn target_rows(&self) -> String;

    /// The quoted name of a column.
    fn quoted_column(&self, column: usize) -> String;

    /// A column's value in the row of `S`.
    fn incoming_value(&self, column: usize) -> String;

    /// The value that has this text, or NULL, in the column's type.
    fn constant(&self, column: usize, text: Option<&str>) -> String;

    /// The columns that an INSERT names.
    fn inserted_columns(&self) -> Vec<usize>;

    /// Whether an UPDATE may set one of those.
    fn can_update(&self, _column: usize) -> bool {
        true
    }

    /// The condition that `T` has the key of `S`, be it current or not.
    fn has_same_key(&self) -> String;

    /// The condition that `T` and `S` have the very same values in these columns.
    fn has_same_values(&self, columns: &[usize]) -> String;

    /// An UPDATE of the rows of `T` that meet the condition. That may be about `S`, if `incoming`
    /// says what follows FROM to give those rows.
    fn update_rows(&self, assignments: &str, incoming: Option<&str>, condition: &str) -> String;

    /// A DELETE of the rows of `T` that meet the condition.
    fn delete_rows(&self, condition: &str) -> String {
        format!("DELETE FROM {} WHERE {condition}", self.target_rows())
    }

    /// The statements that insert a query's rows, which have the [`Self::inserted_columns`].
    fn insert_rows(&self, query: &str) -> Vec<String>;

    /// The condition that `T` is current. `None` if every row is.
    fn is_current(&self) -> Option<String> {
        let table = self.definition();
        let marker = table.meta_column(table.write_mode.marker()?)?;
        let name = self.quoted_column(marker);
        match table.write_mode {
            WriteMode::Soft => Some(format!("T.{name} = {}", self.constant(marker, Some("false")))),
            WriteMode::History => Some(format!("T.{name} IS NULL")),
            WriteMode::Replica | WriteMode::Changelog | WriteMode::Staging => None,
        }
    }

    /// The condition, and that `T` is current.
    fn and_current(&self, condition: String) -> String {
        match self.is_current() {
            Some(is_current) => format!("{condition} AND {is_current}"),
            None => condition,
        }
    }

    /// The condition, and that `T` is in this source's shard.
    fn and_own(&self, mut condition: String) -> String {
        for (column, text) in self.definition().shard() {
            let value = self.constant(column, Some(text));
            condition += &format!(" AND T.{} = {value}", self.quoted_column(column));
        }
        condition
    }

    /// The DELETE of this source's rows. `None` if all the table's are.
    fn delete_shard(&self) -> Option<String> {
        self.definition().has_shard().then(|| self.delete_rows(&self.and_own("1 = 1".to_owned())))
    }

    /// The UPDATE that gives a column one value, or NULL, in all of this source's rows.
    fn fill(&self, column: usize, text: Option<&str>) -> String {
        let assignment =
            format!("{} = {}", self.quoted_column(column), self.constant(column, text));
        self.update_rows(&assignment, None, &self.and_own("1 = 1".to_owned()))
    }

    /// The UPDATEs that correct [`Meta::Active`] in this source's rows. None if it lacks that column.
    fn flag_current(&self) -> Vec<String> {
        let column = self.definition().meta_column(Meta::Active);
        let Some((column, is_current)) = column.zip(self.is_current()) else { return Vec::new() };
        let name = self.quoted_column(column);
        let set = |text, rows: &str| {
            let value = self.constant(column, Some(text));
            let is_wrong = format!("{rows} AND (T.{name} IS NULL OR T.{name} <> {value})");
            self.update_rows(&format!("{name} = {value}"), None, &self.and_own(is_wrong))
        };
        vec![set("true", &is_current), set("false", &format!("NOT ({is_current})"))]
    }

    /// The condition that `S` is to overwrite the row of `T` that has its key.
    fn overwrites(&self) -> String {
        let layout = WorkTableLayout::of(self.definition());
        let Some(is_current) = self.is_current() else { return layout.is(UPDATES) };
        let [upsert, update, insert] =
            [NetOp::Upsert, NetOp::Update, NetOp::Insert].map(|op| layout.is(&[op]));
        format!("({upsert} OR ({update} AND {is_current}) OR ({insert} AND NOT ({is_current})))")
    }

    /// The ops whose rows may overwrite one of the table's.
    fn overwriting_ops(&self) -> &'static [NetOp] {
        match self.definition().write_mode {
            WriteMode::Soft => &[NetOp::Insert, NetOp::Update, NetOp::Upsert],
            _ => UPDATES,
        }
    }

    /// The assignments that retire a row as `S` says.
    fn retirement(&self) -> String {
        assign_retirement(self, |column| self.incoming_value(column))
    }

    /// In a history: the condition that the transaction which ends `T` has also begun it. One that
    /// is written in parts then still leaves one version.
    fn began_at_its_end(&self) -> Option<String> {
        let table = self.definition();
        if table.write_mode != WriteMode::History {
            return None;
        }
        let began = self.quoted_column(table.meta_column(Meta::ValidFrom)?);
        Some(format!("T.{began} = {}", self.incoming_value(table.meta_column(Meta::ValidTo)?)))
    }

    /// The statements that retire every current row.
    fn retire_all(&self, stamps: &Stamps) -> Vec<String> {
        let mut statements = Vec::new();
        if let Some(began) = self.definition().meta_column(Meta::ValidFrom) {
            let now = stamped_value(self, began, &stamps.retired);
            let began_now = format!("T.{} = {now}", self.quoted_column(began));
            statements.push(self.delete_rows(&self.and_own(self.and_current(began_now))));
        }
        statements.push(retire_where(self, stamps, "1 = 1".to_owned()));
        statements
    }

    /// The statements that make a load's rows the current ones, and change only what differs.
    /// `loaded` is what follows FROM to give them as `S`. A change log gets them all.
    fn reconcile(&self, loaded: &str, option: LoadOption, stamps: &Stamps) -> Vec<String> {
        let mode = self.definition().write_mode;
        let target = self.target_rows();
        let added = |column| stamped_value(self, column, &stamps.added);
        let values = list(self.inserted_columns().into_iter().map(added));
        let mut statements = Vec::new();
        if mode == WriteMode::Changelog {
            if option.replaces_rows() {
                let constant = |column: usize| {
                    let shard = self.definition().columns[column].shard.as_deref();
                    self.constant(column, shard.or(text_of(&stamps.retired, column)))
                };
                let truncation = list(self.inserted_columns().into_iter().map(constant));
                let own_rows = format!("{target} WHERE {}", self.and_own("1 = 1".to_owned()));
                let any_row = format!("(SELECT COUNT(*) AS N FROM {own_rows}) AS X WHERE X.N > 0");
                statements.extend(self.insert_rows(&format!("SELECT {truncation} FROM {any_row}")));
            }
            statements.extend(self.insert_rows(&format!("SELECT {values} FROM {loaded}")));
            return statements;
        }

        let has_same_key = self.has_same_key();
        if option.replaces_rows() {
            let is_gone = format!("NOT EXISTS (SELECT 1 FROM {loaded} WHERE {has_same_key})");
            statements.push(retire_where(self, stamps, is_gone));
        }
        statements.push(replace_differing(self, loaded, stamps));
        let stays =
            if mode == WriteMode::Soft { has_same_key } else { self.and_current(has_same_key) };
        statements.extend(self.insert_rows(&format!(
            "SELECT {values} FROM {loaded} WHERE NOT EXISTS (SELECT 1 FROM {target} WHERE {stays})"
        )));
        statements
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

fn text_of(stamp: &BTreeMap<usize, String>, column: usize) -> Option<&str> {
    stamp.get(&column).map(String::as_str)
}

/// A column's value for a loaded row: the stamp's if it is a meta column, and else that of `S`.
fn stamped_value(
    sql: &(impl ModeSql + ?Sized),
    column: usize,
    stamp: &BTreeMap<usize, String>,
) -> String {
    match sql.definition().columns[column].role {
        Role::Meta(_) => sql.constant(column, text_of(stamp, column)),
        _ => sql.incoming_value(column),
    }
}

fn assign_retirement(sql: &(impl ModeSql + ?Sized), value: impl Fn(usize) -> String) -> String {
    let table = sql.definition();
    let changed =
        table.meta_columns().filter(|(_, meta)| meta.changes_on_retirement(table.write_mode));
    list(changed.map(|(column, _)| format!("{} = {}", sql.quoted_column(column), value(column))))
}

fn retire_where(sql: &(impl ModeSql + ?Sized), stamps: &Stamps, condition: String) -> String {
    let assignments = assign_retirement(sql, |column| stamped_value(sql, column, &stamps.retired));
    sql.update_rows(&assignments, None, &sql.and_own(sql.and_current(condition)))
}

/// The statement for the rows whose key the load has, with other values. A history retires them,
/// so that the load's are added. A soft table overwrites them, and its retired rows too.
fn replace_differing(sql: &(impl ModeSql + ?Sized), loaded: &str, stamps: &Stamps) -> String {
    let table = sql.definition();
    let mut compared = sql.inserted_columns();
    // A formula may give another value each time.
    compared.retain(|&column| table.columns[column].role == Role::Copied);
    let has_same_values = sql.has_same_values(&compared);
    let has_same_key = sql.has_same_key();
    if table.write_mode == WriteMode::History {
        let assignments =
            assign_retirement(sql, |column| stamped_value(sql, column, &stamps.retired));
        let differs = sql.and_current(format!("{has_same_key} AND NOT ({has_same_values})"));
        return sql.update_rows(&assignments, Some(loaded), &differs);
    }
    let mut updated = sql.inserted_columns();
    updated.retain(|&column| sql.can_update(column) && !table.is_set_once(column));
    let assign = |column| {
        format!("{} = {}", sql.quoted_column(column), stamped_value(sql, column, &stamps.added))
    };
    let differs = format!("{has_same_key} AND NOT ({})", sql.and_current(has_same_values));
    sql.update_rows(&list(updated.into_iter().map(assign)), Some(loaded), &differs)
}
