//! Finds all that would keep a process from working, for `validate` and `run`. It changes nothing.

use std::fmt::Display;

use piste_capture_loop::{
    is_full_reload_requested, read_position, stored_gap, unloaded_notice,
    unloaded_notice_before_start,
};
use piste_databases::{Database, Role, find_lost_trail};
use piste_home::{CaptureConfig, Home, Process, ProcessKind};
use piste_model::{Error, ErrorClass, Result};
use piste_ops::Stores;
use piste_ops::output::block_on;
use uuid::Uuid;

use crate::apply_checks::{apply_problems, apply_warnings};
use crate::masks::unmatched_masks;
use crate::store_checks::check_store;
use crate::tables::{SourceTable, capture_state, source_tables, survey_source};

/// Checks the process's settings, its database and its channels.
pub(crate) fn find_problems(home: &Home, process: Process) -> Vec<Error> {
    let checked = view_to_check(home, process).and_then(|view| match process.kind {
        ProcessKind::Capture => {
            block_on(async { check_capture(&view, &home.capture_config(process.id)?).await })
        }
        ProcessKind::Apply => apply_problems(&view, process.id),
        ProcessKind::Merge => block_on(piste_merge_controller::check(home, process.id)),
    });
    let mut problems = checked.unwrap_or_else(|error| vec![error]);
    if let Ok(settings) = home.settings(process) {
        for channel in settings.channels() {
            if let Err(error) = home.channel_settings(channel) {
                problems.push(error.context("notification"));
            }
        }
    }
    problems
}

/// Checks the process's store, and returns the view in which it would start.
fn view_to_check(home: &Home, process: Process) -> Result<Home> {
    let settings = home.settings(process)?;
    let has_trail = process.kind == ProcessKind::Capture && home.trail(process.id).end()?.is_some();
    match check_store(home, process, &settings).and_then(|()| Stores::new(home).view_of(process)) {
        // It can start without its store, and what it has on disk may be ahead of that.
        Err(error) if has_trail && error.is_transient() => {
            tracing::warn!("{error}");
            Ok(home.clone())
        }
        Ok(view) if has_trail && view.elsewhere(process).is_none() => Ok(home.clone()),
        outcome => outcome,
    }
}

/// Lists what does not keep a process from running, but is worth knowing.
pub(crate) fn find_warnings(home: &Home, process: Process) -> Vec<String> {
    let warnings = view_to_check(home, process).and_then(|view| {
        let mut warnings = match process.kind {
            ProcessKind::Capture => block_on(capture_warnings(&view, process.id))?,
            ProcessKind::Apply => apply_warnings(&view, process.id)?,
            ProcessKind::Merge => Vec::new(),
        };
        if let Some(record) = view.elsewhere(process).filter(|record| record.running) {
            warnings.push(format!("if it is started here, it takes over from {}", record.host));
        }
        Ok(warnings)
    });
    warnings.unwrap_or_else(|error| vec![format!("not everything could be checked: {error}")])
}

async fn capture_warnings(home: &Home, capture: u32) -> Result<Vec<String>> {
    let config = home.capture_config(capture)?;
    let trail_id = started_trail(home, capture)?;
    let mut warnings = Database::of(&config.connection)?.source_warnings(trail_id).await?;
    let state = capture_state(home, capture)?;
    if state.tables.is_empty() {
        let source = survey_source(&config).await?;
        let names = source.selected.iter().map(|table| &table.listed.name);
        warnings.extend(unloaded_notice_before_start(&config, names));
        warnings.extend(unmatched_masks(&config, &source.listing));
    } else {
        warnings.extend(unloaded_notice(&config, &state));
    }
    Ok(warnings)
}

/// The problems, each with the process or database that it is about in front.
pub(crate) fn name_subject(subject: impl Display, problems: &[Error]) -> Vec<Error> {
    problems.iter().map(|problem| problem.clone().context(&subject)).collect()
}

/// Turns problems into a command's error. Of several, each is logged on a line of its own, and the
/// error is transient only if they all are.
pub(crate) fn fail_if_any(problems: Vec<Error>) -> Result<()> {
    if problems.len() <= 1 {
        return Error::all(problems);
    }
    for problem in &problems {
        tracing::error!("{problem}");
    }
    let class = match problems.iter().find(|problem| !problem.is_transient()) {
        Some(problem) => problem.class,
        None => ErrorClass::Transient,
    };
    Err(Error::new(class, format!("{} things are wrong", problems.len())))
}

async fn check_capture(home: &Home, config: &CaptureConfig) -> Result<Vec<Error>> {
    if let Some(lost) = find_lost_trail(home, config).await? {
        return Ok(vec![lost.error()]);
    }
    if capture_state(home, config.id)?.tables.is_empty() {
        return check_new_capture(config, &source_tables(config).await?).await;
    }
    // Once a capture has started, a table that it cannot take no longer keeps it from running.
    let mut problems = Database::of(&config.connection)?.check(Role::Source, &[]).await?;
    // A reload that has been asked for is the way past a gap, and the capture must start for it.
    let state = capture_state(home, config.id)?;
    let view = Stores::new(home).view_of(Process::capture(config.id));
    if problems.is_empty()
        && !is_full_reload_requested(view.as_ref().unwrap_or(home), config.id, &state)?
        && let Some(gap) = find_gap(home, config).await?
    {
        problems.push(gap);
    }
    Ok(problems)
}

/// Checks the source and each selected table, for a capture that has no table yet.
pub(crate) async fn check_new_capture(
    config: &CaptureConfig,
    tables: &[SourceTable],
) -> Result<Vec<Error>> {
    let mut table_problems = Vec::new();
    if tables.is_empty() && !config.settings.is_given("ddlinclude") {
        table_problems
            .push(Error::config("dmlinclude, less dmlexclude, matches no table of the source"));
    }
    let mut names = Vec::new();
    for SourceTable { listed, inspection } in tables {
        if !config.dml.has(&listed.name) {
            continue;
        }
        names.push(listed.name.clone());
        table_problems.extend(inspection.obstacle());
    }
    let mut problems = Database::of(&config.connection)?.check(Role::Source, &names).await?;
    problems.extend(table_problems);
    Ok(problems)
}

/// The gap between the trail and the source's log that the capture has stopped at, or would.
async fn find_gap(home: &Home, config: &CaptureConfig) -> Result<Option<Error>> {
    let state = capture_state(home, config.id)?;
    let trail_id = match started_trail(home, config.id)? {
        Some(trail_id) if state.gap.is_none() => trail_id,
        _ => return Ok(stored_gap(&state)),
    };
    let database = Database::of(&config.connection)?;
    let gap = database.check_history(config.id, trail_id, &read_position(&state)).await?;
    // A running capture may have confirmed more meanwhile, and it finds a gap by itself.
    home.refresh()?;
    let has_moved = capture_state(home, config.id)?.point != state.point;
    Ok(if has_moved { None } else { gap })
}

/// The identity of the capture's trail, once that has a place in the source's log.
fn started_trail(home: &Home, capture: u32) -> Result<Option<Uuid>> {
    if capture_state(home, capture)?.source.is_none() {
        return Ok(None);
    }
    Ok(home.trail(capture).end()?.map(|end| end.trail))
}
