//! The layout of a staging table. With `applymode=staging` an apply appends each change to one,
//! and the merge controller reads it.

use crate::{Column, LogicalType, Role, TableDef, WriteMode};

/// The column that says what the change does: [`INSERT`], [`UPDATE`], [`DELETE`] or [`TRUNCATE`].
pub const OPERATION: &str = "PISTE_OPERATION";
/// The column that orders the changes. It rises with every row of an apply, and follows the clock,
/// in nanoseconds, so that it outlives a trail.
pub const ORDER: &str = "PISTE_ORDER";
/// The column with the time at which the source committed the change.
pub const COMMITTED: &str = "PISTE_COMMITTED";
/// The suffix of the column that holds a key column's value before an update.
pub const OLD: &str = "$OLD";
/// The suffix of the column that is true if the source did not repeat a column's value.
pub const UNCHANGED: &str = "$UNCHANGED";

pub const INSERT: &str = "I";
pub const UPDATE: &str = "U";
pub const DELETE: &str = "D";
/// Every row with a lower order is gone.
pub const TRUNCATE: &str = "T";

/// The id of the [`OPERATION`] column. [`ORDER`] and [`COMMITTED`] have the next two.
const FIRST_FIXED_ID: u32 = 1 << 29;
/// An [`OLD`] or [`UNCHANGED`] column has the id of the column that it describes, with one of these
/// bits flipped. That way both are renamed together.
const OLD_ID_BIT: u32 = 1 << 27;
const UNCHANGED_ID_BIT: u32 = 1 << 28;

/// The indices of the columns whose value an update may lack. Each has an [`UNCHANGED`] column.
pub fn columns_with_unchanged_flag(table: &TableDef) -> impl Iterator<Item = usize> {
    (0..table.columns.len()).filter(|index| {
        let column = &table.columns[*index];
        let may_lack_value = column.may_be_unchanged || matches!(column.role, Role::Formula(_));
        may_lack_value && !table.key.contains(index)
    })
}

/// The staging table for a table. It has the table's own columns, then the operation, the order,
/// the commit time, the old key and the unchanged flags.
pub fn extend(table: &TableDef) -> TableDef {
    let mut columns = table.columns.clone();
    for column in &mut columns {
        column.nullable = true;
    }
    columns.extend([
        bookkeeping_column(FIRST_FIXED_ID, OPERATION, LogicalType::Text { max_chars: Some(1) }),
        bookkeeping_column(FIRST_FIXED_ID + 1, ORDER, LogicalType::Int64),
        bookkeeping_column(FIRST_FIXED_ID + 2, COMMITTED, LogicalType::Timestamp { digits: 6 }),
    ]);
    for &index in &table.key {
        let key = &table.columns[index];
        let name = format!("{}{OLD}", key.name);
        let old_key = bookkeeping_column(key.id ^ OLD_ID_BIT, &name, key.logical);
        columns.push(Column { native: key.native.clone(), ..old_key });
    }
    for index in columns_with_unchanged_flag(table) {
        let column = &table.columns[index];
        let name = format!("{}{UNCHANGED}", column.name);
        columns.push(bookkeeping_column(column.id ^ UNCHANGED_ID_BIT, &name, LogicalType::Boolean));
    }
    TableDef {
        columns,
        declared_key: Some(Vec::new()),
        write_mode: WriteMode::Staging,
        ..table.clone()
    }
}

fn bookkeeping_column(id: u32, name: &str, logical: LogicalType) -> Column {
    Column { role: Role::Bookkeeping, ..Column::new(id, name, logical, "", true) }
}

impl TableDef {
    /// Whether this definition comes from [`extend`].
    pub fn is_staging(&self) -> bool {
        self.columns.last().is_some_and(|column| column.role == Role::Bookkeeping)
    }
}
