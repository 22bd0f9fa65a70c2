//! The pieces of SQL from which a table's writes and lookups are built. No I/O.
//!
//! Incoming rows are aliased `S`, and have the columns of a [`WorkTableLayout`]. The target's rows
//! are aliased `T`.

use piste_connector::{ModeSql, OpCounts, TableBinding, TargetColumn, WorkTableLayout};
use piste_home::MSSQL;
use piste_model::{LogicalType, TableDef};
use piste_netchange::NetOp;

use super::types::{self, is_text};
use super::work_table::WorkTable;
use crate::sql::{self, list};
use crate::types::select_exact;

/// One target table, and where its incoming rows are. Indices are those of the layout's columns.
pub(super) struct TableSql<'a> {
    pub(super) binding: &'a TableBinding,
    pub(super) table: &'a TableDef,
    pub(super) layout: WorkTableLayout,
    /// The target table's quoted name.
    pub(super) target: String,
    pub(super) work_table: WorkTable,
    /// What follows FROM to give the rows of `S`.
    pub(super) incoming_rows: String,
    /// For each column, its value in the row of `S`, in the target's type.
    pub(super) incoming_values: Vec<String>,
}

impl<'a> TableSql<'a> {
    /// For rows that come from the work table.
    pub(super) fn new(binding: &'a TableBinding) -> Self {
        let table = &binding.table;
        let work_table = WorkTable::of(table);
        let mut incoming_values = Vec::new();
        for (index, (logical, table_column)) in WorkTableLayout::columns(table).enumerate() {
            let cell = work_table.cell(index);
            incoming_values.push(match table_column.map(|column| &binding.columns[column]) {
                Some(column) if needs_conversion(logical, column) => types::convert(&cell, column),
                _ => cell,
            });
        }
        Self {
            binding,
            table,
            layout: WorkTableLayout::of(table),
            target: sql::table(&table.name),
            incoming_rows: work_table.joined_parts(),
            work_table,
            incoming_values,
        }
    }

    /// For rows that come from a scratch table, each as an upsert. They have the target's types.
    pub(super) fn reading_scratch(self, scratch: &str) -> Self {
        let columns: String =
            self.binding.writable_columns().map(|index| format!("C{index}, ")).collect();
        let upsert = WorkTableLayout::letter(NetOp::Upsert);
        let flag = self.layout.op;
        Self {
            incoming_rows: format!("(SELECT {columns}'{upsert}' AS C{flag} FROM {scratch}) AS S"),
            incoming_values: (0..flag).map(|index| format!("S.C{index}")).collect(),
            ..self
        }
    }

    /// The quoted name of a column of the target.
    pub(super) fn column_name(&self, index: usize) -> String {
        sql::name(&self.binding.columns[index].name)
    }

    /// A column's value in the row of `T`.
    pub(super) fn target_value(&self, index: usize) -> String {
        format!("T.{}", self.column_name(index))
    }

    /// A column's value after an update: that of `S`, or that of `T` where `S` leaves it unchanged.
    pub(super) fn new_value(&self, index: usize, op_counts: &OpCounts) -> String {
        let incoming = &self.incoming_values[index];
        if self.table.is_set_once(index) {
            self.target_value(index)
        } else if op_counts.unchanged_columns.contains(&index) {
            let is_unchanged = self.is_unchanged(index);
            format!(
                "CASE WHEN {is_unchanged} THEN {} ELSE {incoming} END",
                self.target_value(index)
            )
        } else {
            incoming.clone()
        }
    }

    /// The condition that the row of `S` leaves a column unchanged.
    pub(super) fn is_unchanged(&self, index: usize) -> String {
        format!("S.C{} LIKE '%,{index},%'", self.layout.unchanged_list)
    }

    /// The FROM clause that joins `S` and `T` on a condition.
    pub(super) fn join_on(&self, condition: &str) -> String {
        format!("FROM {} JOIN {} AS T ON {condition}", self.incoming_rows, self.target)
    }

    /// The condition that `T` is the current row which `S` is about: by its key, or else by all
    /// its values.
    pub(super) fn is_same_row(&self) -> String {
        if self.table.is_keyless() {
            not_distinct(&self.whole_target_row(), &self.whole_incoming_row())
        } else {
            self.and_current(self.has_same_key())
        }
    }

    /// The condition that `S` has unchanged cells, and `T` is the row that holds their values.
    pub(super) fn is_pre_image(&self) -> String {
        let has_pre_image_key = self.and_current(self.key_equals(self.layout.pre_image_key..));
        format!("S.C{} IS NOT NULL AND {has_pre_image_key}", self.layout.unchanged_list)
    }

    /// Expressions that together identify a keyless row of `T`.
    pub(super) fn whole_target_row(&self) -> Vec<String> {
        self.whole_row(|index| self.target_value(index))
    }

    /// Expressions that together identify a keyless row of `S`.
    pub(super) fn whole_incoming_row(&self) -> Vec<String> {
        self.whole_row(|index| self.incoming_values[index].clone())
    }

    fn whole_row(&self, value: impl Fn(usize) -> String) -> Vec<String> {
        let terms = |index| exact_terms(&self.binding.columns[index], value(index));
        self.binding.match_columns().into_iter().flat_map(terms).collect()
    }

    /// The condition that the key of `T` equals these columns of `S`.
    fn key_equals(&self, incoming_columns: impl Iterator<Item = usize>) -> String {
        let pairs = self.table.key.iter().zip(incoming_columns);
        let conditions: Vec<_> =
            pairs.map(|(&index, incoming)| self.key_column_equals(index, incoming)).collect();
        conditions.join(" AND ")
    }

    fn key_column_equals(&self, index: usize, incoming_index: usize) -> String {
        let source_column = &self.table.columns[index];
        let target_column = &self.binding.columns[index];
        let target = self.target_value(index);
        let incoming = &self.incoming_values[incoming_index];
        let equal = if source_column.nullable {
            not_distinct(&[&target], &[incoming])
        } else {
            format!("{target} = {incoming}")
        };
        let compares_as_source =
            self.table.dialect == MSSQL && target_column.collation == source_column.collation;
        if !is_text(&target_column.sql_type) || compares_as_source {
            return equal;
        }
        // Keys that the source tells apart must not overwrite each other.
        let target_terms = exact_terms(target_column, target);
        let incoming_terms = exact_terms(target_column, incoming.clone());
        format!("{equal} AND {}", not_distinct(&target_terms, &incoming_terms))
    }
}

impl ModeSql for TableSql<'_> {
    fn definition(&self) -> &TableDef {
        self.table
    }

    fn target_rows(&self) -> String {
        format!("{} AS T", self.target)
    }

    fn quoted_column(&self, column: usize) -> String {
        self.column_name(column)
    }

    fn incoming_value(&self, column: usize) -> String {
        self.incoming_values[column].clone()
    }

    fn constant(&self, column: usize, text: Option<&str>) -> String {
        match (text, self.table.columns[column].logical) {
            (None, _) => "NULL".to_owned(),
            (Some(text), LogicalType::Boolean) => u8::from(text == "true").to_string(),
            (Some(text), _) => types::convert(&sql::literal(text), &self.binding.columns[column]),
        }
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
        let mut in_target = Vec::new();
        let mut incoming = Vec::new();
        for &index in columns {
            let column = &self.binding.columns[index];
            in_target.extend(exact_terms(column, self.target_value(index)));
            incoming.extend(exact_terms(column, self.incoming_value(index)));
        }
        not_distinct(&in_target, &incoming)
    }

    fn update_rows(&self, assignments: &str, incoming: Option<&str>, condition: &str) -> String {
        let target = self.target_rows();
        match incoming {
            Some(incoming) => {
                format!("UPDATE T SET {assignments} FROM {incoming} JOIN {target} ON {condition}")
            }
            None => format!("UPDATE T SET {assignments} FROM {target} WHERE {condition}"),
        }
    }

    fn delete_rows(&self, condition: &str) -> String {
        format!("DELETE T FROM {} WHERE {condition}", self.target_rows())
    }

    fn insert_rows(&self, query: &str) -> Vec<String> {
        let Self { binding, target, .. } = self;
        let names = list(binding.writable_columns().map(|index| self.column_name(index)));
        let insert = format!("INSERT INTO {target} ({names}) {query}");
        if !binding.writable_columns().any(|index| binding.columns[index].identity) {
            return vec![insert];
        }
        let allow_identities = |setting| format!("SET IDENTITY_INSERT {target} {setting}");
        vec![allow_identities("ON"), insert, allow_identities("OFF")]
    }
}

/// Whether a work table's value has to be converted for a column. Text needs its collation.
fn needs_conversion(logical: LogicalType, column: &TargetColumn) -> bool {
    is_text(&column.sql_type) || column.sql_type != types::transfer_type(logical)
}

/// The condition that two lists of values are equal, with NULL equal to NULL.
///
/// The server can seek and hash by this form.
pub(super) fn not_distinct<T: AsRef<str>>(left: &[T], right: &[T]) -> String {
    format!("EXISTS (SELECT {} INTERSECT SELECT {})", list(left), list(right))
}

/// Expressions over `value` that are all equal only for the very same value.
fn exact_terms(column: &TargetColumn, value: String) -> Vec<String> {
    use LogicalType::*;
    let column = types::as_source_column(column);
    match column.logical {
        TimestampOffset { .. } => vec![format!("DATEPART(TZOFFSET, {value})"), value],
        // Trailing spaces and zero bytes count for nothing in a comparison.
        Text { .. } | Binary { .. } | Json | Variant => {
            let bytes = select_exact(&column, value);
            vec![format!("DATALENGTH({bytes})"), bytes]
        }
        _ => vec![value],
    }
}
