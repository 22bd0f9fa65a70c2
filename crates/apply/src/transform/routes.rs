//! Works out the route of each of the trail's tables from an apply's settings. No I/O.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use piste_home::{ApplyConfig, Naming, nearest};
use piste_model::{
    Error, ErrorScope, Result, Role, SubstituteName, TableDef, TableId, TableName, WriteMode,
};
use piste_rules::{Filter, Mapping, Projection, RowSubset, WriteModes};

use super::layout::Layout;
use super::route::Route;

#[derive(Default)]
struct RouteCache {
    /// By table and version. `None` for a table that a rule excludes.
    routes: HashMap<(TableId, u32), Option<Arc<Route>>>,
    /// What the routes have been worked out with.
    substitutes: Vec<SubstituteName>,
}

/// The routes of one apply.
pub struct Routes {
    mapping: Mapping,
    filters: Vec<Filter>,
    subsets: Vec<RowSubset>,
    upsert_tables: Vec<TableName>,
    naming: Naming,
    modes: WriteModes,
    layout: Layout,
    cache: Mutex<RouteCache>,
}

impl Routes {
    pub fn new(config: &ApplyConfig) -> Self {
        Self {
            mapping: config.mapping.clone(),
            filters: config.filters.clone(),
            subsets: config.subsets.clone(),
            upsert_tables: config.upsert_tables.clone(),
            naming: config.naming,
            modes: config.write_modes.clone(),
            layout: Layout::new(config),
            cache: Mutex::default(),
        }
    }

    /// The table's route, or `None` if a rule excludes the table. See [`Route::check_fit`].
    pub fn of(&self, source: &Arc<TableDef>) -> Option<Arc<Route>> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let RouteCache { routes, substitutes } = &mut *cache;
        let route = || Some(Arc::new(self.route_or_unfit(source)?.with_substitute(substitutes)));
        routes.entry((source.id, source.version)).or_insert_with(route).clone()
    }

    /// The table's route to a target table that has another name than the rules give it.
    pub(crate) fn under_name(
        &self,
        source: &Arc<TableDef>,
        name: &TableName,
    ) -> Option<Arc<Route>> {
        Some(Arc::new(self.route_or_unfit(source)?.with_target_name(name)))
    }

    /// From now on, routes have the checkpoint's substitute names.
    pub(crate) fn set_substitutes(&self, substitutes: &[SubstituteName]) {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.substitutes != substitutes {
            *cache = RouteCache { routes: HashMap::new(), substitutes: substitutes.to_vec() };
        }
    }

    /// The routes of those tables that no rule excludes.
    pub fn all<'a>(&self, tables: impl IntoIterator<Item = &'a Arc<TableDef>>) -> Vec<Arc<Route>> {
        tables.into_iter().filter_map(|table| self.of(table)).collect()
    }

    fn route_or_unfit(&self, source: &Arc<TableDef>) -> Option<Route> {
        let projection = self.mapping.project(source).transpose()?;
        let error = match projection.and_then(|projection| self.route(projection)) {
            Ok(route) => return Some(route),
            Err(error) => error.within(ErrorScope::Table),
        };
        let projection = self.mapping.rename_only(source);
        Some(Route {
            mode: self.modes.of(&source.name),
            table: projection.table.clone(),
            replica_table: projection.table.clone(),
            stored: (0..source.columns.len()).collect(),
            filters: Vec::new(),
            subsets: Vec::new(),
            upserts: false,
            settings_error: Some(error),
            projection,
        })
    }

    fn route(&self, projection: Projection) -> Result<Route> {
        let mapped = &projection.table;
        let stored: Vec<_> = (0..mapped.columns.len())
            .filter(|&index| mapped.columns[index].role != Role::Input)
            .collect();
        let among_stored = |key: &[usize]| {
            key.iter().filter_map(|index| stored.iter().position(|other| other == index)).collect()
        };
        let replica_table = TableDef {
            columns: stored.iter().map(|&index| mapped.columns[index].clone()).collect(),
            key: among_stored(&mapped.key),
            declared_key: mapped.declared_key.as_deref().map(among_stored),
            ..TableDef::clone(mapped)
        };
        let replica_table = replica_table.share_with(mapped);
        let upserts = self.upsert_tables.contains(&self.catalog_name(&replica_table.name));
        if upserts && replica_table.is_keyless() {
            return Err(Error::config(format!(
                "mergetables: {} has no key to merge by. Leave it out, or give it one with a rule",
                replica_table.name
            )));
        }
        let source_name = &projection.source.name;
        let filters = self.filters.iter().filter(|filter| filter.matches(source_name));
        let filters: Vec<_> = filters.cloned().collect();
        let mode = self.modes.of(source_name);
        if let Some(filter) = filters.first().filter(|_| mode.keeps_past()) {
            return Err(Error::config(format!(
                "filter={} would leave changes out of {source_name}, which has writemode={mode}. \
                 Narrow one of the two masks",
                filter.id
            )));
        }
        let subsets = self.subsets.iter().filter(|subset| subset.matches(source_name));
        let subsets: Vec<_> = subsets.cloned().collect();
        if let (Some(filter), Some(subset)) = (filters.first(), subsets.first()) {
            return Err(Error::config(format!(
                "filter={} would leave changes out of {source_name}, and subset={} needs them all. \
                 Narrow one of the two masks",
                filter.id, subset.id
            )));
        }
        if upserts && mode == WriteMode::Changelog {
            return Err(Error::config(format!(
                "mergetables: {} is a change log, which is only appended to. Leave it out",
                replica_table.name
            )));
        }
        let table = self.layout.target_table(mode, &replica_table, source_name)?;
        Ok(Route {
            mode,
            table,
            replica_table,
            stored,
            filters,
            subsets,
            upserts,
            settings_error: None,
            projection,
        })
    }

    /// The name as the target's catalogue has it.
    pub fn catalog_name(&self, table: &TableName) -> TableName {
        TableName::new(self.naming.spell(&table.schema), self.naming.spell(&table.table))
    }

    /// A line for each rule, filter, subset, mask and entry of `mergetables` that has no effect on
    /// these tables.
    pub fn unused_settings(&self, tables: &[Arc<TableDef>]) -> Vec<String> {
        let mut lines = self.mapping.unused_rules(tables);
        for place in self.modes.unused_masks(tables.iter().map(|table| &table.name)) {
            lines.push(format!("writemode: mask {place} gives no table its mode"));
        }
        if self.filters.is_empty() && self.subsets.is_empty() && self.upsert_tables.is_empty() {
            return lines;
        }
        let routes = self.all(tables);
        for filter in &self.filters {
            if !routes.iter().any(|route| route.filters.contains(filter)) {
                lines.push(format!("filter={} matches no table", filter.id));
            }
        }
        for subset in &self.subsets {
            if !routes.iter().any(|route| route.subsets.contains(subset)) {
                lines.push(format!("subset={} matches no table", subset.id));
            }
        }
        let names: Vec<_> =
            routes.iter().map(|route| self.catalog_name(&route.table.name)).collect();
        for entry in self.upsert_tables.iter().filter(|entry| !names.contains(entry)) {
            let mut line = format!("mergetables: {entry} matches no table");
            let texts: Vec<_> = names.iter().map(TableName::to_string).collect();
            if let Some(near) = nearest(&entry.to_string(), texts.iter().map(String::as_str)) {
                line +=
                    &format!(": did you mean {near}? Names are the target's, in their letter case");
            }
            lines.push(line);
        }
        lines
    }
}
