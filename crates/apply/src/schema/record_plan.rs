//! Chooses which of a record's tables get a plan, and in what order. No I/O.

use std::cmp::Reverse;
use std::sync::Arc;

use piste_home::ApplyConfig;
use piste_model::{Seq, TableDef, TableState};
use piste_trail::Tables;

use super::plan::{NormalizeName, SchemaPlanner, TablePlan};
use crate::read::batch_reader::BatchReader;
use crate::transform::routes::Routes;

/// The plans for those of the record's tables that are read and not suspended, drops first.
pub(super) fn plan_record<'r>(
    config: &ApplyConfig,
    routes: &Routes,
    reader: &BatchReader<'_>,
    normalize_name: NormalizeName<'_>,
    seq: Seq,
    record: &'r Tables,
) -> Vec<TablePlan<'r>> {
    let checkpoint = reader.checkpoint();
    let route_if_active = |table: Option<&Arc<TableDef>>| match table {
        Some(table) if matches!(checkpoint.state(table.id), TableState::Suspended(_)) => None,
        Some(table) if reader.reads(table) => routes.of(table),
        _ => None,
    };
    let defined = routes.all(record.defined.iter().map(|definition| &definition.table));
    let planner = SchemaPlanner {
        normalize_name,
        target_names: &checkpoint.target_names,
        defined: &defined,
        seq,
    };
    let mut plans = Vec::new();
    for deletion in &record.dropped_in_targets {
        if let Some(old) = route_if_active(reader.earlier_table(deletion.table))
            && config.on_drop.option_for(old.name()) != Some("keep")
        {
            // A table that stays has its rows retired, also under a name that a failed rename has left.
            let outdated_name =
                checkpoint.target_names.get(&deletion.table).and_then(Option::as_ref);
            let outdated_name = outdated_name.filter(|_| old.mode.keeps_past());
            let under_outdated_name =
                outdated_name.and_then(|name| routes.under_name(&old.projection.source, name));
            plans.push(planner.plan_drop(under_outdated_name.unwrap_or(old)));
        }
    }
    plans.sort_by_key(|plan| Reverse(plan.route.table.object));
    // A table that inherits from another gets its DDL through that one, which is the older object.
    let mut definitions: Vec<_> = record.defined.iter().collect();
    definitions.sort_by_key(|definition| definition.table.object);
    for definition in definitions {
        if let Some(new) = route_if_active(Some(&definition.table)) {
            let old = route_if_active(reader.earlier_table(new.table.id));
            plans.push(planner.plan_definition(old, new, definition));
        }
    }
    plans
}
