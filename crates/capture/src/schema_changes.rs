//! Records the DDL that the change stream reports.

use std::collections::BTreeMap;

use piste_connector::{SchemaChange, SchemaChangeKind, Source};
use piste_home::CaptureConfig;
use piste_model::{Result, TableName};
use piste_trail::{CaptureState, Tables};

use crate::define::{REBUILT, leaves_masks};
use crate::follow::follow;
use crate::loads::Loads;
use crate::recorder::Recorder;
use crate::table_records::{record_change, record_for_settings};

/// Writes schema changes to the trail, within the source transaction that made them.
///
/// A table that was dropped or moved away may have a successor of the same name by now. Then it
/// counts as rebuilt: targets keep it, and it waits for a reload.
pub(crate) async fn record(
    recorder: &mut Recorder<'_, impl Source>,
    changes: Vec<SchemaChange>,
) -> Result<()> {
    let config = recorder.config;
    let vacated_names: Vec<TableName> = changes
        .iter()
        .filter_map(|change| vacated_name(config, recorder.state(), change))
        .cloned()
        .collect();
    let successors = if vacated_names.is_empty() {
        BTreeMap::new()
    } else {
        recorder.source.objects_named(&vacated_names).await?
    };
    let mut record = Tables::default();
    for mut change in changes {
        let state = recorder.state();
        let successor = vacated_name(config, state, &change).and_then(|name| successors.get(name));
        if successor.is_some_and(|&object| !is_in_trail(state, object)) {
            change.change_kind = SchemaChangeKind::NeedsReload(REBUILT.to_owned());
        }
        recorder.forget_source_state(change.table);
        record_change(config, recorder.state(), change, &mut record)?;
    }
    recorder.write_tables_in_transaction(record)
}

/// Once a transaction with DDL has ended: lets go of the tables that it has taken out of the masks.
pub(crate) async fn finish_transaction<S: Source>(
    recorder: &mut Recorder<'_, S>,
    loads: &mut Loads<S::Loader>,
) -> Result<()> {
    let record = record_for_settings(recorder.config, recorder.state())?;
    if record != Tables::default() {
        recorder.write_tables(record)?;
        follow(recorder, loads).await?;
    }
    recorder.try_disable_unused_capture().await
}

/// The name that the table had at the source, if this change drops it or moves it out of reach.
fn vacated_name<'a>(
    config: &CaptureConfig,
    state: &'a CaptureState,
    change: &SchemaChange,
) -> Option<&'a TableName> {
    let name = &state.tables.get(&change.table)?.definition.source().name;
    let is_vacated = match &change.change_kind {
        SchemaChangeKind::Altered { now, .. } => leaves_masks(config, name, &now.table.name),
        SchemaChangeKind::NeedsReload(_) => false,
        SchemaChangeKind::Dropped => true,
    };
    is_vacated.then_some(name)
}

fn is_in_trail(state: &CaptureState, object: i64) -> bool {
    state.tables.values().any(|table| table.definition.source().object == object)
}
