//! Finds the tables that get a name in the target, without looking at all the others. No I/O.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use piste_model::{TableDef, TableId, TableName};
use piste_trail::{CaptureState, Tables};

use super::plan::{NormalizeName, normalize_table_name};
use crate::transform::route::Route;
use crate::transform::routes::Routes;

/// By normalised name in the target: the tables that have had that name since a turn's first
/// definition. Some may have another name by now, or be gone.
#[derive(Default)]
pub(crate) struct NameIndex(HashMap<TableName, BTreeSet<TableId>>);

impl NameIndex {
    /// Takes in a record, which has led to this `state`. It must get each record of the turn.
    pub(super) fn add_record(
        &mut self,
        routes: &Routes,
        normalize_name: NormalizeName<'_>,
        state: &CaptureState,
        record: &Tables,
    ) {
        let new_routes = if self.0.is_empty() {
            routes.all(state.tables.values().map(|table| &table.definition.table))
        } else {
            routes.all(record.defined.iter().map(|definition| &definition.table))
        };
        for route in new_routes {
            let name = normalize_table_name(normalize_name, &route.table.name);
            self.0.entry(name).or_default().insert(route.table.id);
        }
    }

    /// The tables of `state` that may have the name of one of these routes.
    pub(super) fn possible_namesakes<'s, 'r>(
        &self,
        normalize_name: NormalizeName<'_>,
        state: &'s CaptureState,
        routes: impl Iterator<Item = &'r Arc<Route>>,
    ) -> Vec<&'s Arc<TableDef>> {
        let names = routes.map(|route| normalize_table_name(normalize_name, &route.table.name));
        let ids: BTreeSet<_> = names.filter_map(|name| self.0.get(&name)).flatten().collect();
        let tables = ids.into_iter().filter_map(|id| state.tables.get(id));
        tables.map(|table| &table.definition.table).collect()
    }
}
