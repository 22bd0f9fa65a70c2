//! Where each of the trail's tables goes, and through which rules.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use piste_home::{ApplyConfig, Naming, nearest};
use piste_model::{Error, Result, Role, Rows, TableDef, TableId, TableName, staging};
use piste_rules::{Filter, Mapping, Projection};

#[derive(Debug)]
pub struct Route {
    /// Its table still has the inputs of formulas.
    pub projection: Projection,
    /// The table as the target stores it.
    pub table: Arc<TableDef>,
    /// The same, without the columns that a staging table adds.
    pub current: Arc<TableDef>,
    /// The projection's columns that are stored.
    pub stored: Vec<usize>,
    pub filters: Vec<Filter>,
    /// It is in `mergetables`.
    pub upserts: bool,
}

impl Route {
    /// Its name in the trail, which masks and commands use.
    pub fn name(&self) -> &TableName {
        &self.projection.source.name
    }

    pub(crate) fn has_formulas(&self) -> bool {
        self.table.columns.iter().any(|column| matches!(column.role, Role::Formula(_)))
    }

    /// Drops the columns that were only the inputs of formulas.
    pub(crate) fn keep_stored(&self, rows: &mut Rows) {
        if self.stored.len() < self.projection.table.columns.len() {
            *rows = rows.select(&self.stored);
        }
    }

    /// Its changes cannot be netted before the target has had its say.
    pub(crate) fn consults_target(&self) -> bool {
        self.has_formulas() || !self.filters.is_empty()
    }
}

type Known = HashMap<(TableId, u32), Option<Arc<Route>>>;

pub struct Routes {
    mapping: Mapping,
    filters: Vec<Filter>,
    merge_tables: Vec<TableName>,
    naming: Naming,
    staging: bool,
    known: Mutex<Known>,
}

impl Routes {
    pub fn new(config: &ApplyConfig) -> Self {
        Self {
            mapping: config.mapping.clone(),
            filters: config.filters.clone(),
            merge_tables: config.merge_tables.clone(),
            naming: config.naming,
            staging: config.staging,
            known: Mutex::default(),
        }
    }

    /// `None` if a rule excludes the table.
    pub fn of(&self, source: &Arc<TableDef>) -> Result<Option<Arc<Route>>> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(route) = known.get(&(source.id, source.version)) {
            return Ok(route.clone());
        }
        let route = self
            .mapping
            .project(source)?
            .map(|projection| self.route(projection))
            .transpose()?
            .map(Arc::new);
        known.insert((source.id, source.version), route.clone());
        Ok(route)
    }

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
        let moved = |key: &[usize]| {
            key.iter().filter_map(|index| stored.iter().position(|other| other == index)).collect()
        };
        let table = TableDef {
            columns: stored.iter().map(|&index| mapped.columns[index].clone()).collect(),
            key: moved(&mapped.key),
            declared_key: mapped.declared_key.as_deref().map(moved),
            ..TableDef::clone(mapped)
        };
        let upserts = self.merge_tables.iter().any(|entry| self.names(entry, &table.name));
        if upserts && table.is_keyless() {
            return Err(Error::config(format!(
                "mergetables: {} has no key to merge by. Leave it out, or give it one with a rule",
                table.name
            )));
        }
        let filters = self
            .filters
            .iter()
            .filter(|filter| filter.matches(&projection.source.name))
            .cloned()
            .collect();
        if self.staging && table.is_keyless() {
            return Err(Error::config(format!(
                "applymode=staging: {} has no key to merge by. Exclude it with a rule, or give it a key with one",
                projection.source.name
            )));
        }
        let current = Arc::new(table);
        let table =
            if self.staging { Arc::new(staging::extend(&current)) } else { current.clone() };
        Ok(Route { table, current, stored, filters, upserts, projection })
    }

    fn names(&self, entry: &TableName, table: &TableName) -> bool {
        *entry == self.spelled(table)
    }

    /// The name as the target's catalogue has it.
    pub fn spelled(&self, table: &TableName) -> TableName {
        TableName::new(self.naming.spell(&table.schema), self.naming.spell(&table.table))
    }

    /// A line for each rule, filter and entry of `mergetables` that has no effect on these tables.
    pub fn idle(&self, tables: &[Arc<TableDef>]) -> Result<Vec<String>> {
        let routes = self.all(tables)?;
        let mut lines = self.mapping.idle_rules(tables);
        let unused = self
            .filters
            .iter()
            .filter(|filter| !routes.iter().any(|route| route.filters.contains(filter)));
        lines.extend(unused.map(|filter| format!("filter={} matches no table", filter.id)));
        let names: Vec<_> =
            routes.iter().map(|route| self.spelled(&route.table.name).to_string()).collect();
        for entry in self
            .merge_tables
            .iter()
            .filter(|entry| !routes.iter().any(|route| self.names(entry, &route.table.name)))
        {
            let near = nearest(&entry.to_string(), names.iter().map(String::as_str));
            let hint = near.map(|near| {
                format!(": did you mean {near}? Names are the target's, in their letter case")
            });
            lines
                .push(format!("mergetables: {entry} matches no table{}", hint.unwrap_or_default()));
        }
        Ok(lines)
    }
}
