//! Finds a pipeline's tables, in the trail or in the source.

use std::sync::Arc;
use std::time::Duration;

use piste_apply_loop::tables_in_trail;
use piste_capture_loop::first_tables_to_capture;
use piste_connector::{Catalog, Inspection, ListedTable, Source};
use piste_databases::with_source;
use piste_home::{ApplyConfig, CaptureConfig, Home};
use piste_model::{Error, Result, TableDef, TableName};
use piste_ops::output::block_on;
use piste_rules::Masks;
use piste_trail::{CaptureState, Definition};
use uuid::Uuid;

/// How long to wait for a source that a command can do without.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(15);

/// What the capture's trail says at its end. Empty if there is no trail yet.
pub(crate) fn capture_state(home: &Home, capture: u32) -> Result<CaptureState> {
    let trail = home.trail(capture);
    match trail.end()? {
        Some(end) => Ok(trail.state(&end)?),
        None => Ok(CaptureState::default()),
    }
}

/// The tables that the apply's trail defines now. Empty if its capture does not exist.
pub(crate) fn trail_tables(home: &Home, config: &ApplyConfig) -> Result<Vec<Arc<TableDef>>> {
    let Some(capture) = home.find_capture(&config.capture_name)? else { return Ok(Vec::new()) };
    let state = capture_state(home, capture)?;
    Ok(state.tables.into_values().map(|table| table.definition.table).collect())
}

/// The tables in the capture's trail or, if it has not run yet, those that it will put there.
///
/// What is wrong with the source or with the capture's rules is the capture's to report.
pub(crate) fn present_or_coming_tables(
    home: &Home,
    capture: &CaptureConfig,
) -> Result<Vec<Arc<TableDef>>> {
    let present = tables_in_trail(home, capture)?;
    if !present.is_empty() {
        return Ok(present);
    }
    let mut tables = Vec::new();
    for table in source_tables_if_reachable(capture).unwrap_or_default() {
        if let Ok(Some(projection)) = capture.mapping.project(&table.inspection.table) {
            tables.push(projection.table);
        }
    }
    Ok(tables)
}

/// The names of the captured tables that the masks match and that `is_wanted` accepts.
///
/// A table whose rename was not followed matches by its old name and by its new one.
pub(crate) fn captured_tables(
    state: &CaptureState,
    masks: &Masks,
    is_wanted: impl Fn(&Definition) -> bool,
) -> Vec<TableName> {
    let mut names = Vec::new();
    for table in state.tables.values() {
        let definition = &table.definition;
        let name = &definition.unmapped().name;
        let is_matched = masks.matches(name) || masks.matches(&definition.source().name);
        if is_matched && is_wanted(definition) {
            names.push(name.clone());
        }
    }
    names
}

/// A table as the source has it now.
pub(crate) struct SourceTable {
    pub(crate) listed: ListedTable,
    pub(crate) inspection: Inspection,
}

/// Asks the source for the tables that the capture's masks select.
pub(crate) async fn source_tables(config: &CaptureConfig) -> Result<Vec<SourceTable>> {
    with_source!(config, connect => inspect_selected(connect(Uuid::nil()).await?, config).await)
}

/// The same, unless the source fails or is slow to answer.
pub(crate) fn source_tables_if_reachable(config: &CaptureConfig) -> Option<Vec<SourceTable>> {
    let tables = block_on(async {
        tokio::time::timeout(SOURCE_TIMEOUT, source_tables(config))
            .await
            .map_err(Error::transient)?
    });
    tables.ok()
}

async fn inspect_selected(
    mut source: impl Source,
    config: &CaptureConfig,
) -> Result<Vec<SourceTable>> {
    let mut listing = source.catalog().tables(&[]).await?;
    let selected = first_tables_to_capture(config, &listing)?;
    listing.retain(|listed| selected.iter().any(|table| table.object == listed.object));
    let inspections = source.inspect(&selected).await?;
    let mut tables = Vec::new();
    for (listed, inspection) in listing.into_iter().zip(inspections) {
        tables.push(SourceTable { listed, inspection: inspection? });
    }
    Ok(tables)
}
