//! Builds the queries about rows in a work table. No I/O.

use piste_connector::{Lookup, OpCounts, TableBinding, WorkTableLayout, current_log_rows};
use piste_model::{Column, TableDef};

use super::table_sql::TableSql;
use super::types::{self, is_text};
use super::work_table::WorkTable;
use crate::sql::{self, list};
use crate::types::select_exact;

/// A query whose first column is the ordinal of a row in the work table.
pub(super) struct LookupQuery {
    pub(super) sql: String,
    /// The columns that follow the ordinal, if they hold values of the table's types.
    pub(super) value_columns: Vec<Column>,
}

pub(super) fn query(lookup: &Lookup<'_>, op_counts: &OpCounts) -> LookupQuery {
    let sql = match lookup {
        Lookup::Matches(binding) => match_counts_sql(binding),
        Lookup::Predicate(binding, condition) => predicate_sql(binding, condition, op_counts),
        Lookup::Formulas(table) => return formulas_query(table),
    };
    LookupQuery { sql, value_columns: Vec::new() }
}

fn match_counts_sql(binding: &TableBinding) -> String {
    let sql = TableSql::new(binding);
    if let Some(query) = current_log_rows(&sql, &sql.incoming_rows) {
        return query;
    }
    let ordinal = sql.layout.ordinal;
    let joined = sql.join_on(&sql.is_same_row());
    format!("SELECT S.C{ordinal}, COUNT_BIG(*) {joined} GROUP BY S.C{ordinal}")
}

/// The condition sees the incoming rows under the names of the table and its columns.
fn predicate_sql(binding: &TableBinding, condition: &str, op_counts: &OpCounts) -> String {
    let sql = TableSql::new(binding);
    let named_value =
        |index| format!("{} AS {}", sql.new_value(index, op_counts), sql.column_name(index));
    let columns = list(sql.table.incoming_columns().map(named_value));
    let mut from = sql.incoming_rows.clone();
    if !op_counts.unchanged_columns.is_empty() {
        from.push_str(&format!(" LEFT JOIN {} AS T ON {}", sql.target, sql.is_pre_image()));
    }
    let rows = format!("SELECT S.C{} AS piste_row, {columns} FROM {from}", sql.layout.ordinal);
    let table_name = sql::name(&sql.table.name.table);
    format!("SELECT piste_row FROM ({rows}) AS {table_name} WHERE {condition}")
}

fn formulas_query(table: &TableDef) -> LookupQuery {
    let work_table = WorkTable::of(table);
    let input =
        |index| types::convert(&work_table.cell(index), &types::created_column(table, index));
    let mut values = Vec::new();
    let mut value_columns = Vec::new();
    for (index, formula) in WorkTableLayout::formulas(table, input) {
        let column = types::as_source_column(&types::created_column(table, index));
        // A cast would silently cut text that is too long.
        let value = if is_text(&column.native) {
            formula
        } else {
            format!("CAST({formula} AS {})", column.native)
        };
        values.push(select_exact(&column, value));
        value_columns.push(column);
    }
    let ordinal = WorkTableLayout::of(table).ordinal;
    let sql = format!("SELECT S.C{ordinal}, {} FROM {}", list(values), work_table.joined_parts());
    LookupQuery { sql, value_columns }
}
