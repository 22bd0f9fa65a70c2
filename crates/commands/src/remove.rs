//! `remove process=` deletes a stopped process, and what it has put in its database.

use piste_apply_loop::Routes;
use piste_connector::{Source, Target, TargetAdmin};
use piste_databases::{Database, find_lost_trail, with_source, with_target};
use piste_home::{Home, Process, ProcessKind};
use piste_model::{Error, Result};
use piste_ops::Stores;
use piste_ops::output::{Output, block_on};
use serde_json::json;
use uuid::Uuid;

use crate::hosts::record_elsewhere;
use crate::parameters::Parameters;
use crate::remove_stored::{not_removed_from_here, remove_elsewhere, remove_from_store};
use crate::results::json_about;
use crate::tables::{capture_state, trail_tables};

/// Removes the process. If its objects cannot be dropped from its database, that is a warning.
pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&["process", "id", "force"])?;
    let is_forced = parameters.take_switch("force")?;
    let process = parameters.take_process()?;
    let has_store = matches!(home.store_of(process), Ok(Some(_)));
    if is_forced && process.kind != ProcessKind::Capture && !has_store {
        return Err(Error::usage("force is for process=capture only"));
    }
    if !home.is_prepared(process) {
        return print(process, &[remove_elsewhere(home, process)?], output);
    }
    // Once this command holds the lock, the process counts as running here.
    let record = match record_elsewhere(home, process) {
        Err(error) if process.kind == ProcessKind::Capture && !is_forced => {
            return Err(error.advice(format!(
                "{process} was not removed, since it may be running on another host. If the store \
                 is gone for good, add force=1"
            )));
        }
        record => record.ok().flatten(),
    };
    let _lock = home.lock_process(process).map_err(|error| error.advice("Stop it first"))?;
    if let Some(record) = record {
        let host = &record.host;
        if !is_forced && !record.is_running_at(home.machine().now()) {
            return Err(not_removed_from_here(process, host));
        }
        delete_files(home, process)?;
        return print(
            process,
            &[format!("it has last run on {host}, so only this home's files are removed")],
            output,
        );
    }
    let slot = slot_name(home, process);
    if !is_forced && let Some(slot) = &slot {
        require_reachable_source(home, process, slot)?;
    }

    if !is_forced && process.kind == ProcessKind::Capture {
        require_no_lost_slot(home, process)?;
    }

    let mut warnings = tables_without_key(home, process).unwrap_or_default();
    if let Err(error) = block_on(drop_database_objects(home, process)) {
        warnings.push(format!("{}: {error}", describe_leftovers(process.kind, slot.as_deref())));
    }
    // A process whose settings cannot be read is removed all the same.
    let settings = home.settings(process).ok();
    let capture_name = settings.as_ref().and_then(|settings| settings.capture_name());
    if process.kind == ProcessKind::Capture
        && let Some(name) = capture_name
    {
        warn_of_orphaned_applies(home, name);
    }
    if process.kind == ProcessKind::Apply
        && let Err(error) = note_removed_apply(home, process.id)
    {
        tracing::debug!("how far {process} had come is not known: {error}");
    }
    if let Err(error) = remove_from_store(home, process) {
        warnings.push(format!("it is left in the store: {error}"));
    }
    delete_files(home, process)?;
    if process.kind == ProcessKind::Apply
        && let Some(name) = capture_name
        && let Err(error) = delete_unneeded_trail_files(home, name)
    {
        warnings.push(format!("no trail file was deleted: {error}"));
    }
    print(process, &warnings, output)
}

/// A warning for each table whose key an apply has yet to build, as its first load has not ended.
fn tables_without_key(home: &Home, process: Process) -> Result<Vec<String>> {
    if process.kind != ProcessKind::Apply {
        return Ok(Vec::new());
    }
    let config = home.apply_config(process.id)?;
    let checkpoint = home.checkpoint(process.id)?.unwrap_or_default();
    let view = Stores::new(home).view_of(process)?;
    let mut routes = Routes::new(&config).all(&trail_tables(&view, &config)?);
    routes.retain(|route| checkpoint.state(route.table.id).lacks_key());
    let warning = |name| {
        format!(
            "{name} has no primary key, as its load had not ended: drop it before it is loaded again"
        )
    };
    Ok(routes.iter().map(|route| warning(route.table.name.clone())).collect())
}

/// The replication slot that a capture has made in its source, if it has.
fn slot_name(home: &Home, process: Process) -> Option<String> {
    if process.kind != ProcessKind::Capture {
        return None;
    }
    let end = home.trail(process.id).end().ok().flatten()?;
    let config = home.capture_config(process.id).ok()?;
    Database::of(&config.connection).ok()?.slot_name(end.trail)
}

/// Refuses to remove a capture that has a replication slot while its source is out of reach.
///
/// A slot that is left behind makes the source keep its WAL until its disk is full, and once the
/// capture is removed, nothing knows the slot's name.
fn require_reachable_source(home: &Home, process: Process, slot: &str) -> Result<()> {
    let has_started = capture_state(home, process.id).is_ok_and(|state| state.source.is_some());
    if !has_started {
        return Ok(());
    }
    let config = &home.capture_config(process.id)?;
    let connected =
        block_on(async { with_source!(config, connect => connect(Uuid::nil()).await.map(drop)) });
    connected.map_err(|error| {
        error.advice(format!(
            "{process} was not removed, since its replication slot {slot} would go on holding WAL. \
             Try again when the source can be reached. If it is gone for good, add force=1"
        ))
    })
}

/// Refuses to remove a capture whose slot belongs to a trail that this home does not have.
fn require_no_lost_slot(home: &Home, process: Process) -> Result<()> {
    let Ok(config) = home.capture_config(process.id) else { return Ok(()) };
    let Ok(Some(lost)) = block_on(find_lost_trail(home, &config)) else { return Ok(()) };
    let Ok(Some(slot)) = block_on(Database::of(&config.connection)?.slot_status(lost.id)) else {
        return Ok(());
    };
    Err(Error::config(format!(
        "{process} was not removed, since the slot {} of its lost trail would go on holding WAL. \
         Run piste recover id={} reload=1 first, which makes the slot this home's. If another home \
         uses it, add force=1",
        slot.name, process.id
    )))
}

/// Takes out of its database what the process has put there. One that never ran has put nothing.
async fn drop_database_objects(home: &Home, process: Process) -> Result<()> {
    match process.kind {
        ProcessKind::Capture => {
            let Some(end) = home.trail(process.id).end()? else { return Ok(()) };
            let config = &home.capture_config(process.id)?;
            with_source!(config, connect => connect(end.trail).await?.remove().await)
        }
        ProcessKind::Apply => {
            if !home.status_file(process).exists() {
                return Ok(());
            }
            let config = &home.apply_config(process.id)?;
            with_target!(home, config, connect => {
                let target = connect().await?;
                let removed = target.remove().await;
                target.close().await;
                removed
            })
        }
        ProcessKind::Merge => piste_merge_controller::remove(home, process.id).await,
    }
}

/// Says what may be left in the database after [`drop_database_objects`] has failed.
fn describe_leftovers(kind: ProcessKind, slot: Option<&str>) -> String {
    match (kind, slot) {
        (ProcessKind::Capture, Some(slot)) => format!(
            "its replication slot and publication may be left in the source (to drop them: \
             SELECT pg_drop_replication_slot('{slot}'); DROP PUBLICATION {slot};)"
        ),
        (ProcessKind::Capture, None) => "its capture instances may be left in the source".into(),
        (ProcessKind::Apply, _) => "its checkpoint may be left in the target's schema piste".into(),
        (ProcessKind::Merge, _) => "its tasks may be left running in Snowflake".into(),
    }
}

fn warn_of_orphaned_applies(home: &Home, capture_name: &str) {
    for (apply, _) in home.applies_of(capture_name).unwrap_or_default() {
        tracing::warn!("apply {apply} reads this capture and will no longer work");
    }
}

fn note_removed_apply(home: &Home, apply: u32) -> Result<()> {
    let config = home.apply_config(apply)?;
    let capture = home.capture_named(&config.capture_name)?;
    let Some(end) = home.trail(capture).end()? else { return Ok(()) };
    let Some(checkpoint) = home.checkpoint_in(apply, end.trail)? else { return Ok(()) };
    home.note_removed_apply(capture, &config.connection, checkpoint.seq)
}

fn delete_files(home: &Home, process: Process) -> Result<()> {
    let _lock = home.lock_configuration()?;
    home.remove(process)
}

/// Deletes the files of a capture's trail that only the removed apply was holding.
fn delete_unneeded_trail_files(home: &Home, capture_name: &str) -> Result<()> {
    let Ok(Some(capture)) = home.find_capture(capture_name) else { return Ok(()) };
    piste_ops::clean_trail(home, capture_name, &home.trail(capture))
}

fn print(process: Process, warnings: &[String], output: &mut Output) -> Result<()> {
    let result = if warnings.is_empty() { "Completed" } else { "Warning" };
    let mut text = format!("{result}: removed {process}");
    for warning in warnings {
        text += &format!("; {warning}");
    }
    output.result(&json_about(process, json!({ "result": result, "warnings": warnings })), text)
}
