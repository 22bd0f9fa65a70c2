//! Works out the route of each of the trail's tables from an apply's settings. No I/O.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use piste_home::{ApplyConfig, Naming, nearest};
use piste_model::{Error, Result, Role, TableDef, TableId, TableName};
use piste_rules::{Filter, Mapping, Projection};

use super::mode::WriteMode;
use super::route::Route;

/// By table and version. `None` for a table that a rule excludes.
type RouteCache = HashMap<(TableId, u32), Option<Arc<Route>>>;

/// The routes of one apply.
pub struct Routes {
    mapping: Mapping,
    filters: Vec<Filter>,
    merge_tables: Vec<TableName>,
    naming: Naming,
    mode: WriteMode,
    cache: Mutex<RouteCache>,
}

impl Routes {
    pub fn new(config: &ApplyConfig) -> Self {
        Self {
            mapping: config.mapping.clone(),
            filters: config.filters.clone(),
            merge_tables: config.merge_tables.clone(),
            naming: config.naming,
            mode: WriteMode::of(config),
            cache: Mutex::default(),
        }
    }

    /// The table's route, or `None` if a rule excludes the table.
    pub fn of(&self, source: &Arc<TableDef>) -> Result<Option<Arc<Route>>> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(route) = cache.get(&(source.id, source.version)) {
            return Ok(route.clone());
        }
        let route = match self.mapping.project(source)? {
            Some(projection) => Some(Arc::new(self.route(projection)?)),
            None => None,
        };
        cache.insert((source.id, source.version), route.clone());
        Ok(route)
    }

    /// The routes of those tables that no rule excludes.
    pub fn all<'a>(
        &self,
        tables: impl IntoIterator<Item = &'a Arc<TableDef>>,
    ) -> Result<Vec<Arc<Route>>> {
        tables.into_iter().filter_map(|table| self.of(table).transpose()).collect()
    }

    fn route(&self, projection: Projection) -> Result<Route> {
        let mapped = &projection.table;
        let stored: Vec<_> = (0..mapped.columns.len())
            .filter(|&index| mapped.columns[index].role != Role::Input)
            .collect();
        let among_stored = |key: &[usize]| {
            key.iter().filter_map(|index| stored.iter().position(|other| other == index)).collect()
        };
        let replica_table = Arc::new(TableDef {
            columns: stored.iter().map(|&index| mapped.columns[index].clone()).collect(),
            key: among_stored(&mapped.key),
            declared_key: mapped.declared_key.as_deref().map(among_stored),
            ..TableDef::clone(mapped)
        });
        let upserts = self.merge_tables.contains(&self.catalog_name(&replica_table.name));
        if upserts && replica_table.is_keyless() {
            return Err(Error::config(format!(
                "mergetables: {} has no key to merge by. Leave it out, or give it one with a rule",
                replica_table.name
            )));
        }
        let source_name = &projection.source.name;
        let filters = self.filters.iter().filter(|filter| filter.matches(source_name));
        let filters = filters.cloned().collect();
        let table = self.mode.target_table(&replica_table, source_name)?;
        Ok(Route { table, replica_table, stored, filters, upserts, projection })
    }

    /// The name as the target's catalogue has it.
    pub fn catalog_name(&self, table: &TableName) -> TableName {
        TableName::new(self.naming.spell(&table.schema), self.naming.spell(&table.table))
    }

    /// A line for each rule, filter and entry of `mergetables` that has no effect on these tables.
    pub fn unused_settings(&self, tables: &[Arc<TableDef>]) -> Result<Vec<String>> {
        let routes = self.all(tables)?;
        let mut lines = self.mapping.unused_rules(tables);
        for filter in &self.filters {
            if !routes.iter().any(|route| route.filters.contains(filter)) {
                lines.push(format!("filter={} matches no table", filter.id));
            }
        }
        let names: Vec<_> =
            routes.iter().map(|route| self.catalog_name(&route.table.name)).collect();
        for entry in self.merge_tables.iter().filter(|entry| !names.contains(entry)) {
            let mut line = format!("mergetables: {entry} matches no table");
            let texts: Vec<_> = names.iter().map(TableName::to_string).collect();
            if let Some(near) = nearest(&entry.to_string(), texts.iter().map(String::as_str)) {
                line +=
                    &format!(": did you mean {near}? Names are the target's, in their letter case");
            }
            lines.push(line);
        }
        Ok(lines)
    }
}
