//! Warns of columns whose types suit the target badly, and names the setting that mends each kind.

use std::sync::Arc;

use piste_apply_loop::Route;
use piste_home::{ApplyConfig, POSTGRES};
use piste_model::{Column, LogicalType};

/// A notice names at most so many columns.
const MAX_NAMED: usize = 3;

pub(crate) fn type_notices(config: &ApplyConfig, routes: &[Arc<Route>]) -> Vec<String> {
    let is_postgres = config.settings.get("dbtype") == Some(POSTGRES);
    let mut notices = Vec::new();
    let mut add = |columns: Option<String>, words: &str| {
        notices.extend(columns.map(|columns| format!("{columns}: {words}")));
    };
    let has_seven_digits = |column: &Column| is_postgres && column.logical.has_seven_digits();
    add(
        columns_where(routes, |column| has_seven_digits(column.target) && !column.is_in_key),
        "PostgreSQL keeps six digits of a second, so a value with seven suspends its table. \
         cuttimes=1 drops the seventh",
    );
    add(
        columns_where(routes, |column| has_seven_digits(column.target) && column.is_in_key),
        "a key with seven digits of a second suspends its table, also with cuttimes=1, since \
         cutting could make two keys one. If it cannot, give the column a rule with value=cut",
    );
    if config.settings.is_on("cuttimes") {
        let is_cut = |column: &MappedColumn<'_>| {
            column.source.is_some_and(has_seven_digits) && !has_seven_digits(column.target)
        };
        add(columns_where(routes, is_cut), "times lose their seventh digit");
    }
    let is_unlimited = |column: &Column| column.logical == LogicalType::Number;
    add(
        columns_where(routes, |column| !is_postgres && is_unlimited(column.target)),
        "a numeric that may have over 38 digits becomes text. For a number, give a type such as \
         'numerictype=decimal(38,9)'",
    );
    if let Some(number_type) = config.settings.get("numerictype") {
        let is_retyped = |column: &MappedColumn<'_>| {
            column.source.is_some_and(is_unlimited) && !is_unlimited(column.target)
        };
        let effect = if number_type.contains('(') {
            format!("a value that does not fit in {number_type} suspends its table")
        } else {
            "values are rounded to about 16 digits".to_owned()
        };
        add(columns_where(routes, is_retyped), &effect);
    }
    notices
}

/// One column of a target's table.
struct MappedColumn<'a> {
    source: Option<&'a Column>,
    target: &'a Column,
    is_in_key: bool,
}

/// Names the first few columns that the test picks. `None` if it picks none.
fn columns_where(
    routes: &[Arc<Route>],
    test: impl Fn(&MappedColumn<'_>) -> bool,
) -> Option<String> {
    let mut names = Vec::new();
    for route in routes {
        let table = &route.replica_table;
        for (index, (target, &stored)) in table.columns.iter().zip(&route.stored).enumerate() {
            let source = route.projection.origin(stored);
            if test(&MappedColumn { source, target, is_in_key: table.key.contains(&index) }) {
                names.push(format!("{}.{}", route.name(), source.unwrap_or(target).name));
            }
        }
    }
    let more = names.len().saturating_sub(MAX_NAMED);
    names.truncate(MAX_NAMED);
    match more {
        _ if names.is_empty() => None,
        0 => Some(names.join(", ")),
        _ => Some(format!("{} and {more} more columns", names.join(", "))),
    }
}
