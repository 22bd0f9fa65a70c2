//! A gap: the source's history does not continue the trail, as after a restore.
//!
//! The evidence may fade, for example once a restored server has written past the trail's
//! position. So a gap is stored in the trail, and stays until every table is reloaded.

use std::sync::Arc;

use piste_connector::{ReadPosition, reload_command};
use piste_home::{Home, Process, RequestKind};
use piste_model::{Error, ErrorClass, ErrorScope, Result, SourcePoint, TableDef};
use piste_trail::{CaptureState, Definition, Pause, Progress, Record, Tables, Writer};

use crate::reloads::not_reloaded;

/// The point through which the trail has every transaction. It is the default one until the
/// source has first been started.
pub(crate) fn trail_end(state: &CaptureState) -> SourcePoint {
    state.point.clone().unwrap_or_default()
}

/// What the source needs to prove that it continues this trail.
pub fn read_position(state: &CaptureState) -> ReadPosition {
    ReadPosition {
        identity: state.source.clone().unwrap_or_default(),
        point: trail_end(state),
        last_commit: state.last_commit.clone(),
        last_change: state.last_change.clone(),
        server_state: state.server_state.clone(),
    }
}

/// The gap that the trail records, if any, as the error that first reported it.
pub fn stored_gap(state: &CaptureState) -> Option<Error> {
    state.gap.as_ref().map(|message| Error::data(message).within(ErrorScope::Gap))
}

/// Replaces the advice of an error that says that a lost trail cannot be continued.
pub fn advise_recovery_by_reload(error: Error, capture: u32) -> Error {
    if error.class != ErrorClass::Data {
        return error;
    }
    // Without a trail, `piste reload` would start another one, which no target follows.
    let message = error.to_string();
    let usual_advice = format!(". Run {}", reload_command(capture, None));
    let cause = message.trim_end_matches(&usual_advice);
    Error::data(cause)
        .advice(format!("To reload every table, run piste recover id={capture} reload=1"))
}

/// Whether the requested reloads replace the rows of every table, for every apply.
pub fn is_full_reload_requested(home: &Home, capture: u32, state: &CaptureState) -> Result<bool> {
    let requests = home.requests(Process::capture(capture))?;
    if !is_reload_requested(home, capture)? {
        return Ok(false);
    }
    let left_out = not_reloaded(state, |_name| true, &requests)?;
    Ok(left_out.is_empty())
}

/// Whether an operator's request for some reload waits for the capture.
pub fn is_reload_requested(home: &Home, capture: u32) -> Result<bool> {
    let requests = home.requests(Process::capture(capture))?;
    Ok(requests.iter().any(|request| matches!(request.action, RequestKind::Reload { .. })))
}

/// Records the gap in the trail, durably.
pub(crate) fn store(writer: &mut Writer, gap: &Error) -> Result<()> {
    let progress = Progress {
        point: trail_end(writer.state()),
        gap: Some(gap.to_string()),
        ..Progress::default()
    };
    writer.append(Record::Progress(progress))?;
    writer.sync()?;
    Ok(())
}

/// The record that stops every table until its reload, and forgets its object id. After a restore
/// that id may belong to another table, so from here on tables and columns go by their names.
pub(crate) fn detach_tables(state: &CaptureState) -> Tables {
    let defined = state.tables.values().map(|table| detached(&table.definition)).collect();
    Tables { defined, ..Tables::default() }
}

fn detached(definition: &Definition) -> Definition {
    let without_object = |table: &Arc<TableDef>| {
        // No source has negative ids.
        let object = -i64::from(table.id);
        Arc::new(TableDef { object, version: table.version + 1, ..TableDef::clone(table) })
    };
    let mut metadata = definition.metadata.clone();
    metadata.source = metadata.source.as_ref().map(without_object);
    metadata.frozen = metadata.frozen.as_ref().map(without_object);
    if definition.has_changes() {
        metadata.pause = Some(Pause::UntilReloaded);
        metadata.needs_reload = Some("changes were missed".to_owned());
    }
    Definition { table: without_object(&definition.table), load: None, ddl: None, metadata }
}
