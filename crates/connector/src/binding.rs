//! A source's table paired with the table that a target has for it.

mod validation;

use std::sync::Arc;

use piste_model::{Column, Error, ErrorScope, LogicalType, TableDef, TableName};

/// A column as the target's catalogue describes it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TargetColumn {
    pub name: String,
    /// Its type in the target's SQL.
    pub sql_type: String,
    /// The type whose values it holds; `None` for one that piste does not know.
    pub logical: Option<LogicalType>,
    pub nullable: bool,
    /// The server gives it its values, and it cannot be written.
    pub generated: bool,
    /// It can be inserted and not updated.
    pub identity: bool,
    pub collation: Option<String>,
}

/// A table as the target's catalogue describes it.
#[derive(Clone, Debug, Default)]
pub struct ExistingTable {
    pub columns: Vec<TargetColumn>,
    /// The columns of its primary key, or else of a unique one.
    pub key: Vec<String>,
    /// It takes a second row with the same key, though the database could refuse that.
    pub takes_doubled_keys: bool,
    /// It has another unique index besides `key`.
    pub has_other_unique_index: bool,
    /// Its rows are stored in partitions, so a statement on it has to reach those.
    pub is_partitioned: bool,
    /// It has triggers that are set to fire for a replica's writes too.
    pub fires_triggers: bool,
    /// Some of those wait for the commit.
    pub fires_deferred_triggers: bool,
    /// Why this login may not write it, if the catalogue shows that.
    pub refusal: Option<Error>,
    /// Why an apply that does not write it yet may not start to, as it is another process's.
    pub adoption_refusal: Option<Error>,
}

/// A table's definition paired with the target's table, column by column.
#[derive(Debug)]
pub struct TableBinding {
    pub table: Arc<TableDef>,
    /// The target's whole table, which may have further columns.
    pub existing: ExistingTable,
    /// The target's column for each column of `table`.
    pub columns: Vec<TargetColumn>,
}

/// Checks the value in the given row, which is not null. Returns what is wrong with it, if
/// anything.
pub type ValueCheck<'a> = Box<dyn Fn(usize) -> Option<String> + 'a>;

impl TableBinding {
    /// The indices of the columns that are written.
    pub fn writable_columns(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.columns.len()).filter(|&index| !self.columns[index].generated)
    }

    /// The indices of the columns by which rows are found.
    pub fn match_columns(&self) -> Vec<usize> {
        let mut columns = self.table.identifying_columns();
        // A keyless row is compared only by the values that were written to it.
        if self.table.is_keyless() {
            columns.retain(|&index| !self.columns[index].generated);
        }
        columns
    }
}

impl TargetColumn {
    /// Whether the values of the source's column arrive here unchanged, provided that each one is
    /// small enough. `created` is the type that piste would have given this column.
    pub fn suits(&self, column: &Column, created: LogicalType) -> bool {
        use LogicalType::*;
        let Some(own) = self.logical else {
            return self.sql_type.eq_ignore_ascii_case(&column.native);
        };
        if own.holds(created) || own.holds(column.logical) {
            return true;
        }
        match (own, created) {
            (Decimal { .. }, _) if column.logical == Number => true,
            (Text { .. }, Text { .. }) | (Binary { .. }, Binary { .. }) => true,
            (Text { .. }, Json | Uuid | Array { .. }) | (Json, Text { .. }) => true,
            // Too few digits after the point would round every value, and not only a large one.
            _ => match (own.digits(), created.digits()) {
                (Some((_, own_scale)), Some((_, needed_scale))) => own_scale >= needed_scale,
                _ => false,
            },
        }
    }
}

/// The error for a view or another object that has the name of a table which is to be created.
pub fn not_a_table(name: &TableName) -> Error {
    Error::config(format!(
        "{name} exists in the target, and is not a table that this login may use. \
         Drop or rename it, or give the table another name with a rule"
    ))
    .within(ErrorScope::Table)
}
