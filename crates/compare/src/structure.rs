//! Compares the columns of a target's table with those that it should have.

use piste_apply_loop::{Route, column_of};
use piste_connector::{ExistingTable, Target, TargetColumn};
use piste_model::{Role, TableDef, WriteMode};

use crate::report::TableReport;

/// The columns whose values can be compared.
#[derive(Default)]
pub(crate) struct JudgedColumns {
    /// Their indices among the route's columns.
    pub(crate) indices: Vec<usize>,
    /// The target's column for each.
    pub(crate) in_target: Vec<TargetColumn>,
}

/// Adds each difference in structure to the report, and returns the columns that both ends have.
pub(crate) fn compare_columns<T: Target>(
    target: &T,
    route: &Route,
    existing: &ExistingTable,
    report: &mut TableReport,
) -> JudgedColumns {
    let mut judged = JudgedColumns::default();
    for (index, column) in route.replica_table.columns.iter().enumerate() {
        let name = &column.name;
        let (expected_type, created_logical) = T::column_type(&route.table, index);
        let Some(found) = column_of(target, existing, name) else {
            report.structure.push(format!("the target lacks column {name} {expected_type}"));
            continue;
        };
        let only_target_computes = found.generated && !route.replica_table.is_generated(index);
        if only_target_computes || column.role != Role::Copied {
            report.columns_not_judged.push(name.clone());
            continue;
        }
        let holds_values = found
            .logical
            .is_some_and(|logical| logical.holds(created_logical) || logical.holds(column.logical));
        if found.sql_type != expected_type && !holds_values {
            let found_type = &found.sql_type;
            report.structure.push(format!(
                "column {name} is {found_type} in the target, and needs {expected_type}"
            ));
        } else if column.nullable && !found.nullable {
            report.structure.push(format!("column {name} allows NULL only at the source"));
        }
        judged.indices.push(index);
        judged.in_target.push(found.clone());
    }
    // A table that keeps its past also keeps the columns that the source has dropped, and a shared
    // one has those of other sources.
    if route.mode == WriteMode::Replica && !route.table.has_shard() {
        report_extra_columns(target, &route.table, existing, report);
    }
    judged
}

fn report_extra_columns(
    target: &impl Target,
    table: &TableDef,
    existing: &ExistingTable,
    report: &mut TableReport,
) {
    let expected: Vec<_> =
        table.columns.iter().map(|column| target.normalize_column_name(&column.name)).collect();
    for found in &existing.columns {
        if !found.generated && !expected.contains(&target.normalize_catalog_name(&found.name)) {
            report.structure.push(format!("the target has the extra column {}", found.name));
        }
    }
}
