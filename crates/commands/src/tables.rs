//! Finds a pipeline's tables, in the trail or in the source.

use std::collections::HashSet;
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
    Ok(survey_source_if_reachable(capture)
        .map(|source| source.coming_tables(capture))
        .unwrap_or_default())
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

/// The source's tables as they are now.
pub(crate) struct SourceSurvey {
    /// All of them.
    pub(crate) listing: Vec<ListedTable>,
    /// Those that the capture's masks select.
    pub(crate) selected: Vec<SourceTable>,
}

impl SourceSurvey {
    /// The tables that the capture will put in its trail. What is wrong with its rules is left out.
    pub(crate) fn coming_tables(&self, capture: &CaptureConfig) -> Vec<Arc<TableDef>> {
        let projections =
            self.selected.iter().map(|table| capture.mapping.project(&table.inspection.table));
        projections.filter_map(|projection| Some(projection.ok()??.table)).collect()
    }
}

pub(crate) async fn survey_source(config: &CaptureConfig) -> Result<SourceSurvey> {
    with_source!(config, connect => inspect_selected(connect(Uuid::nil()).await?, config).await)
}

/// Asks the source for the tables that the capture's masks select.
pub(crate) async fn source_tables(config: &CaptureConfig) -> Result<Vec<SourceTable>> {
    Ok(survey_source(config).await?.selected)
}

/// As [`survey_source`], unless the source fails or is slow to answer.
pub(crate) fn survey_source_if_reachable(config: &CaptureConfig) -> Option<SourceSurvey> {
    let survey = block_on(async {
        tokio::time::timeout(SOURCE_TIMEOUT, survey_source(config))
            .await
            .map_err(Error::transient)?
    });
    survey.ok()
}

async fn inspect_selected(mut source: impl Source, config: &CaptureConfig) -> Result<SourceSurvey> {
    let listing = source.catalog().tables(&[]).await?;
    let to_capture = first_tables_to_capture(config, &listing)?;
    let objects: HashSet<_> = to_capture.iter().map(|table| table.object).collect();
    let listed = listing.iter().filter(|listed| objects.contains(&listed.object)).cloned();
    let mut selected = Vec::new();
    for (listed, inspection) in listed.zip(source.inspect(&to_capture).await?) {
        selected.push(SourceTable { listed, inspection: inspection? });
    }
    Ok(SourceSurvey { listing, selected })
}
