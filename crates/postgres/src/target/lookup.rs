//! Builds the queries about a batch's rows. Each has a row's ordinal as its first column. No I/O.

use piste_connector::{Lookup, TableBinding, WorkTableLayout, WriteBatch, current_log_rows};
use piste_model::TableDef;

use super::incoming::IncomingColumns;
use super::script::{CountKind, Script};
use super::table_sql::TableSql;
use crate::sql::{self, list};

/// The statements that bring the rows to the server, and then the query.
pub(super) fn script(lookup: &Lookup<'_>, batch: &WriteBatch) -> Script {
    let mut script = Script::default();
    match lookup {
        Lookup::Matches(binding) => count_matches(&mut script, binding, batch),
        Lookup::Predicate(binding, condition) => {
            evaluate_predicate(&mut script, binding, condition, batch);
        }
        Lookup::Formulas(table) => evaluate_formulas(&mut script, table, batch),
    }
    script
}

fn count_matches(script: &mut Script, binding: &TableBinding, batch: &WriteBatch) {
    let sql = TableSql::new(binding);
    let source = sql.incoming.select_source(script, batch);
    let query = current_log_rows(&sql, &format!("{source} AS S")).unwrap_or_else(|| {
        format!(
            "SELECT S.C{}, count(*) FROM {source} AS S JOIN {} AS T ON {} GROUP BY 1",
            sql.layout.ordinal,
            sql.rows,
            sql.is_same_row()
        )
    });
    sql.push_join(script, query, CountKind::Ignored);
}

/// The condition sees the incoming rows under the names of the table and its columns.
fn evaluate_predicate(
    script: &mut Script,
    binding: &TableBinding,
    condition: &str,
    batch: &WriteBatch,
) {
    let sql = TableSql::new(binding);
    let named_value = |index: usize| {
        let name = sql.column_name(index);
        let value = sql.new_value(index, &batch.op_counts);
        match binding.columns[index].collation {
            // The table's row type lends the value the column's collation, whatever its schema.
            Some(_) => format!("coalesce((NULL::{}).{name}, {value}) AS {name}", sql.target),
            None => format!("{value} AS {name}"),
        }
    };
    let columns = list(sql.table.incoming_columns().map(named_value));
    let mut from = format!("{} AS S", sql.incoming.select_source(script, batch));
    if !batch.op_counts.unchanged_columns.is_empty() {
        from.push_str(&format!(" LEFT JOIN {} AS T ON {}", sql.rows, sql.is_pre_image()));
    }
    let rows = format!("SELECT S.C{} AS piste_row, {columns} FROM {from}", sql.layout.ordinal);
    let table_name = sql::name(&sql.table.name.table);
    let query = format!("SELECT piste_row FROM ({rows}) AS {table_name} WHERE {condition}");
    sql.push_join(script, query, CountKind::Ignored);
}

fn evaluate_formulas(script: &mut Script, table: &TableDef, batch: &WriteBatch) {
    let incoming = IncomingColumns::for_definition(table);
    let source = incoming.select_source(script, batch);
    let formulas = WorkTableLayout::formulas(table, |index| format!("S.C{index}"));
    let cast = |(index, formula)| format!("{formula}::{}", incoming.type_of(index));
    let values = list(formulas.into_iter().map(cast));
    let ordinal = WorkTableLayout::of(table).ordinal;
    script.push(format!("SELECT S.C{ordinal}, {values} FROM {source} AS S"));
}
