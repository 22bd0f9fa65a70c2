//! Compares what the source has besides its rows with what a promoted copy has. No I/O.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use piste_apply_loop::{Route, Routes};
use piste_connector::{Inventory, SchemaObject, Sequence};
use piste_model::{Column, TableDef, TableName};
use piste_trail::CaptureState;

/// The replicated tables, by their names in the source.
pub(crate) struct ReplicatedTables(HashMap<TableName, (Arc<TableDef>, Arc<Route>)>);

impl ReplicatedTables {
    pub(crate) fn of(state: &CaptureState, routes: &Routes) -> Self {
        let mut tables = HashMap::new();
        for table in state.tables.values() {
            let source = table.definition.source();
            if let Some(route) = routes.of(&table.definition.table) {
                tables.insert(source.name.clone(), (source.clone(), route));
            }
        }
        Self(tables)
    }

    /// Their definitions in the target.
    pub(crate) fn in_target(&self) -> Vec<Arc<TableDef>> {
        let mut tables: Vec<_> = self.0.values().map(|(_, route)| route.table.clone()).collect();
        tables.sort_by(|one, other| one.name.cmp(&other.name));
        tables
    }

    /// The target's table and column for one of the source's.
    fn column_in_target(&self, table: &TableName, column: &str) -> Option<(TableName, String)> {
        let (source, route) = self.0.get(table)?;
        let id = source.columns.iter().find(|own| own.name == column)?.id;
        let found: &Column = route.table.columns.iter().find(|own| own.id == id)?;
        Some((route.table.name.clone(), found.name.clone()))
    }

    /// The source's sequences, with the target's names for the columns that they feed.
    pub(crate) fn issued(&self, source: &Inventory) -> Vec<Sequence> {
        let with_target_names = |sequence: &Sequence| Sequence {
            feeds: sequence
                .feeds
                .as_ref()
                .and_then(|(table, column)| self.column_in_target(table, column)),
            ..sequence.clone()
        };
        source.sequences.iter().map(with_target_names).collect()
    }

    /// The source's objects that the target has no namesake of, in words.
    pub(crate) fn lacking(&self, source: &Inventory, target: &Inventory) -> Vec<String> {
        let table_of =
            |object: &SchemaObject| Some(TableName::new(&object.schema, object.table.as_ref()?));
        let present: HashSet<_> = target
            .objects
            .iter()
            .map(|object| identity(&object.kind, table_of(object).as_ref(), &object.name))
            .collect();
        let mut lacking = BTreeSet::new();
        for object @ SchemaObject { kind, schema, name, .. } in &source.objects {
            let Some(table) = table_of(object) else {
                if !present.contains(&identity(kind, None, name)) {
                    lacking.insert(format!("{kind} {schema}.{name}"));
                }
                continue;
            };
            let Some((_, route)) = self.0.get(&table) else { continue };
            let column = if kind == "default" { self.column_in_target(&table, name) } else { None };
            let name = column.as_ref().map_or(name, |(_, column)| column);
            if !present.contains(&identity(kind, Some(&route.table.name), name)) {
                lacking.insert(format!("{kind} {name} of {}", route.table.name));
            }
        }
        lacking.into_iter().collect()
    }
}

/// What makes two objects the same. Rules may change a schema, and databases the letter case.
fn identity(kind: &str, table: Option<&TableName>, name: &str) -> String {
    let table = table.map(ToString::to_string).unwrap_or_default();
    format!("{kind}\0{table}\0{name}").to_lowercase()
}
