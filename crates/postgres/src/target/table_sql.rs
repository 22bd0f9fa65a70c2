//! The pieces of SQL from which a table's writes and lookups are built. No I/O.
//!
//! Incoming rows are aliased `S`, and have the columns of a [`WorkTableLayout`]. The target's rows
//! are aliased `T`.

use piste_connector::{ModeSql, OpCounts, TableBinding, WorkTableLayout};
use piste_model::TableDef;

use super::incoming::{IncomingColumns, incoming_values};
use super::script::{CountKind, Script};
use crate::sql::{self, list};

/// The table's name, so that a statement does not reach the tables that inherit from it. Those are
/// replicated by themselves, or are not piste's.
pub(super) fn own_rows(binding: &TableBinding) -> String {
    let table = sql::table(&binding.table.name);
    if binding.existing.is_partitioned { table } else { format!("ONLY {table}") }
}

/// One target table. Indices are those of the layout's columns.
pub(super) struct TableSql<'a> {
    pub(super) binding: &'a TableBinding,
    pub(super) table: &'a TableDef,
    pub(super) layout: WorkTableLayout,
    /// The target table's quoted name.
    pub(super) target: String,
    /// What a statement reads or changes to reach its rows. See [`own_rows`].
    pub(super) rows: String,
    pub(super) incoming: IncomingColumns,
}

impl<'a> TableSql<'a> {
    pub(super) fn new(binding: &'a TableBinding) -> Self {
        let table = &binding.table;
        Self {
            binding,
            table,
            layout: WorkTableLayout::of(table),
            target: sql::table(&table.name),
            rows: own_rows(binding),
            incoming: IncomingColumns::for_target(binding),
        }
    }

    /// The quoted name of a column of the target.
    pub(super) fn column_name(&self, index: usize) -> String {
        sql::name(&self.table.columns[index].name)
    }

    /// A column's value in the row of `T`.
    fn target_value(&self, index: usize) -> String {
        format!("T.{}", self.column_name(index))
    }

    /// A column's value after an update: that of `S`, or that of `T` where `S` leaves it unchanged.
    pub(super) fn new_value(&self, index: usize, op_counts: &OpCounts) -> String {
        if self.table.is_set_once(index) {
            return self.target_value(index);
        }
        self.layout.value(index, op_counts, &self.target_value(index))
    }

    /// The condition that `T` is the current row which `S` is about: by its key, or else by all
    /// its values.
    pub(super) fn is_same_row(&self) -> String {
        if self.table.is_keyless() {
            format!("{} = {}", self.whole_target_row(), self.whole_incoming_row())
        } else {
            self.and_current(self.has_same_key())
        }
    }

    /// The condition that `S` has unchanged cells, and `T` is the row that holds their values.
    pub(super) fn is_pre_image(&self) -> String {
        let has_pre_image_key = self.and_current(self.key_equals(self.layout.pre_image_key..));
        format!("S.C{} IS NOT NULL AND {has_pre_image_key}", self.layout.unchanged_list)
    }

    /// A keyless row of `T` as one text.
    ///
    /// Text is compared because some types have no equality, and others call different values
    /// equal.
    pub(super) fn whole_target_row(&self) -> String {
        let values =
            list(self.binding.match_columns().into_iter().map(|index| self.target_value(index)));
        format!("ROW({values})::text")
    }

    /// A keyless row of `S` as one text.
    pub(super) fn whole_incoming_row(&self) -> String {
        format!("ROW({})::text", incoming_values(&self.binding.match_columns()))
    }

    /// The condition that the key of `T` equals these columns of `S`.
    fn key_equals(&self, incoming_columns: impl Iterator<Item = usize>) -> String {
        let mut conditions = Vec::new();
        for (&index, incoming) in self.table.key.iter().zip(incoming_columns) {
            // A domain over an enum has no operator of its own. Any other cast here changes
            // nothing.
            let target = format!("{}::{}", self.target_value(index), self.incoming.type_of(index));
            conditions.push(if self.table.columns[index].nullable {
                // Unlike IS NOT DISTINCT FROM, this can be hashed.
                format!("ARRAY[{target}] = ARRAY[S.C{incoming}]")
            } else {
                format!("{target} = S.C{incoming}")
            });
        }
        conditions.join(" AND ")
    }

    /// Adds to a script a statement that may join `S` and `T`.
    ///
    /// Where no index can serve the join, nested loops are turned off for it: over rows whose
    /// number the planner misjudges, they would take quadratic time.
    pub(super) fn push_join(&self, script: &mut Script, statement: String, count_kind: CountKind) {
        if self.index_serves_joins() {
            script.push_counted(statement, count_kind);
        } else {
            script.push("SET LOCAL enable_nestloop = off".to_owned());
            script.push_counted(statement, count_kind);
            script.push("SET LOCAL enable_nestloop = DEFAULT".to_owned());
        }
    }

    fn index_serves_joins(&self) -> bool {
        let table = self.table;
        let has_plain_key =
            !table.is_keyless() && table.key.iter().all(|&index| !table.columns[index].nullable);
        // A table with a declared key is created with an index on the key that finds rows.
        let has_index = !self.binding.existing.key.is_empty() || table.declared_key.is_some();
        has_plain_key && has_index
    }
}

impl ModeSql for TableSql<'_> {
    fn definition(&self) -> &TableDef {
        self.table
    }

    fn target_rows(&self) -> String {
        format!("{} AS T", self.rows)
    }

    fn quoted_column(&self, column: usize) -> String {
        self.column_name(column)
    }

    fn incoming_value(&self, column: usize) -> String {
        format!("S.C{column}")
    }

    fn constant(&self, column: usize, text: Option<&str>) -> String {
        let logical = self.table.columns[column].logical;
        let value = text.map_or("NULL".to_owned(), |text| sql::value(logical, text));
        format!("{value}::{}", self.incoming.type_of(column))
    }

    fn inserted_columns(&self) -> Vec<usize> {
        self.binding.writable_columns().collect()
    }

    fn can_update(&self, column: usize) -> bool {
        !self.binding.columns[column].identity
    }

    fn has_same_key(&self) -> String {
        self.key_equals(self.table.key.iter().copied())
    }

    fn has_same_values(&self, columns: &[usize]) -> String {
        let in_target = list(columns.iter().map(|&index| self.target_value(index)));
        format!("ROW({in_target})::text = ROW({})::text", incoming_values(columns))
    }

    fn update_rows(&self, assignments: &str, incoming: Option<&str>, condition: &str) -> String {
        let from = incoming.map_or(String::new(), |incoming| format!(" FROM {incoming}"));
        format!("UPDATE {} SET {assignments}{from} WHERE {condition}", self.target_rows())
    }

    fn insert_rows(&self, query: &str) -> Vec<String> {
        let names = list(self.binding.writable_columns().map(|index| self.column_name(index)));
        vec![format!("INSERT INTO {} ({names}) OVERRIDING SYSTEM VALUE {query}", self.target)]
    }
}
