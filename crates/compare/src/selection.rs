//! Finds every table that a comparison has to account for.

use std::collections::HashSet;
use std::sync::Arc;

use piste_model::{Error, Result, TableDef, TableName};
use piste_rules::Masks;
use piste_trail::CaptureState;

use crate::comparison::Comparison;

/// The tables that the comparison's masks match, each list by name.
#[derive(Default)]
pub(crate) struct Selection {
    pub(crate) in_trail: Vec<Arc<TableDef>>,
    /// The capture's masks select them in the source, and the trail does not have them.
    pub(crate) not_captured: Vec<TableName>,
    /// A rule leaves them out.
    pub(crate) excluded: Vec<TableName>,
}

impl<T> Comparison<'_, T> {
    /// Catches up with the source, and then sorts its tables.
    pub(crate) async fn select_tables(&self) -> Result<Selection> {
        self.catch_up().await?;
        let mut selection = self.selection_now().await?;
        if !selection.not_captured.is_empty() {
            // They may have been created a moment ago.
            self.catch_up().await?;
            let known = std::mem::take(&mut selection.not_captured);
            selection = self.selection_now().await?;
            selection.not_captured.retain(|name| known.contains(name));
        }
        if selection.in_trail.is_empty() && selection.not_captured.is_empty() {
            let masks = &self.options.tables;
            let apply = self.apply_process();
            return Err(Error::config(format!("table: {masks} matches no table of {apply}")));
        }
        Ok(selection)
    }

    async fn selection_now(&self) -> Result<Selection> {
        let masks: Masks = self.options.tables.parse().map_err(Error::usage)?;
        let listing = self.catalog.tables(&[]).await?;
        let state = self.trail().state(&self.trail_end()?)?;
        let mut selection = Selection::default();
        let captured = captured_names(&state);
        for listed in listing {
            if !self.capture.dml.has(&listed.name) || captured.contains(&listed.name) {
                continue;
            }
            let table = Arc::new(TableDef::new(0, listed.name, Vec::new(), Vec::new()));
            let name = self.capture.mapping.rename_only(&table).table.name.clone();
            let is_excluded = self.capture.mapping.excluded_by(&table.name).is_some()
                || self.apply.mapping.excluded_by(&name).is_some();
            if masks.matches(&name) {
                let list =
                    if is_excluded { &mut selection.excluded } else { &mut selection.not_captured };
                list.push(name);
            }
        }
        for captured in state.tables.into_values() {
            let table = captured.definition.table;
            if !masks.matches(&table.name) {
                continue;
            }
            match self.apply.mapping.excluded_by(&table.name) {
                Some(_) => selection.excluded.push(table.name.clone()),
                None => selection.in_trail.push(table),
            }
        }
        selection.in_trail.sort_by(|one, other| one.name.cmp(&other.name));
        selection.excluded.sort();
        Ok(selection)
    }
}

/// The names that the source has for the trail's tables.
fn captured_names(state: &CaptureState) -> HashSet<&TableName> {
    state.tables.values().map(|table| &table.definition.source().name).collect()
}
