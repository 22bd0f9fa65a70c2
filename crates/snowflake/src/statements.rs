//! Builds the SQL for one target table. No I/O.
//!
//! In these statements the target table is `T`. The incoming rows are `S`, whether they are in a
//! file, inline or in a work table, and have the columns of a [`WorkTableLayout`].

mod create;
mod keyless;
mod lookup;
mod modes;
mod write;

use piste_connector::{ModeSql, OpCounts, WorkTableLayout};
use piste_model::TableDef;

use crate::names::ObjectNames;
use crate::sql::{all_of, list};
use crate::types::ColumnType;

/// A table and the columns of it that an INSERT or COPY fills.
pub(crate) struct InsertTarget {
    table: String,
    columns: Vec<String>,
}

impl InsertTarget {
    /// The first `width` columns of a work or scratch table.
    pub(crate) fn numbered(table: &str, width: usize) -> Self {
        let columns = (0..width).map(|index| format!("C{index}")).collect();
        Self { table: table.to_owned(), columns }
    }

    /// Inserts the rows of a query.
    pub(crate) fn insert(&self, query: &str) -> String {
        format!("INSERT INTO {} ({}) {query}", self.table, self.columns.join(", "))
    }
}

/// The lowest and highest value that a batch has in one key column, as SQL literals.
pub(crate) struct KeyRange {
    pub(crate) column: usize,
    pub(crate) min: String,
    pub(crate) max: String,
}

/// The two statements that delete rows from a keyless table, in the order in which they run.
pub(crate) struct KeylessDelete {
    /// Copies the duplicates that are to stay into the work table.
    pub(crate) save_duplicates: String,
    /// Deletes every copy of the rows from the target.
    pub(crate) delete: String,
}

/// Builds the statements for one target table.
pub(crate) struct TableSql<'a> {
    table: &'a TableDef,
    pub(crate) layout: WorkTableLayout,
    /// The table's full name, quoted.
    pub(crate) target: String,
    /// The names of its columns, quoted.
    pub(crate) columns: Vec<String>,
    /// The table's name without its schema, by which a filter's condition may refer to it.
    alias: String,
}

impl<'a> TableSql<'a> {
    pub(crate) fn new(names: &ObjectNames, table: &'a TableDef) -> Self {
        Self {
            table,
            layout: WorkTableLayout::of(table),
            target: names.table(&table.name),
            columns: names.columns(table),
            alias: names.quoted(&table.name.table),
        }
    }

    /// The target table with all its columns.
    pub(crate) fn insert_target(&self) -> InsertTarget {
        InsertTarget { table: self.target.clone(), columns: self.columns.clone() }
    }

    pub(crate) fn column_type(&self, column: usize) -> ColumnType {
        ColumnType::of(self.table.columns[column].logical)
    }

    /// The types of the work table's columns. The table's own come first.
    fn work_column_types(&self) -> impl Iterator<Item = ColumnType> {
        WorkTableLayout::columns(self.table).map(|(logical, _)| ColumnType::of(logical))
    }

    /// Lists the columns of `S` that hold the table's own values.
    fn incoming_columns(&self) -> String {
        list((0..self.columns.len()).map(|index| format!("S.C{index}")))
    }

    /// A condition that each of these columns of `T` equals the column of `S` that goes with it.
    fn columns_equal(&self, target: &[usize], incoming: impl Iterator<Item = usize>) -> String {
        all_of(target.iter().zip(incoming).map(|(&target, incoming)| {
            let nullable = self.table.columns[target].nullable;
            let operator = if nullable { "IS NOT DISTINCT FROM" } else { "=" };
            format!("T.{} {operator} S.C{incoming}", self.columns[target])
        }))
    }

    /// A condition that `T` and `S` are the same row, and that `T` is current.
    fn is_same_row(&self) -> String {
        let identifying = self.table.identifying_columns();
        self.and_current(self.columns_equal(&identifying, identifying.iter().copied()))
    }

    /// A condition that `S` has unchanged cells, and that `T` is the row that holds their values.
    fn is_pre_image(&self) -> String {
        let has_pre_image_key = self.columns_equal(&self.table.key, self.layout.pre_image_key..);
        let has_pre_image_key = self.and_current(has_pre_image_key);
        format!("S.C{} IS NOT NULL AND {has_pre_image_key}", self.layout.unchanged_list)
    }

    /// A column's value after the change: that of `S`, or that of `T` if the cell is unchanged.
    fn new_value(&self, column: usize, op_counts: &OpCounts) -> String {
        let in_target = format!("T.{}", self.columns[column]);
        if self.table.is_set_once(column) {
            return in_target;
        }
        self.layout.value(column, op_counts, &in_target)
    }
}
