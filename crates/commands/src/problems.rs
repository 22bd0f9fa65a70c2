//! Finds all that would keep a process from working, for `validate` and `run`. It changes nothing.

use std::fmt::Display;
use std::sync::Arc;

use piste_apply_loop::{Routes, bind_table};
use piste_capture_loop::{is_full_reload_requested, read_position, stored_gap};
use piste_connector::Target;
use piste_databases::{Database, Role, with_target};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind};
use piste_model::{Error, ErrorClass, Result, TableDef};
use piste_ops::output::block_on;
use uuid::Uuid;

use crate::tables::{SourceTable, capture_state, source_tables, trail_tables};

/// Checks the process's settings, its database and its channels.
pub(crate) fn find_problems(home: &Home, process: Process) -> Vec<Error> {
    let checked = block_on(async {
        match process.kind {
            ProcessKind::Capture => check_capture(home, &home.capture_config(process.id)?).await,
            ProcessKind::Apply => check_apply(home, &home.apply_config(process.id)?).await,
            ProcessKind::Merge => piste_merge_controller::check(home, process.id).await,
        }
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

/// Lists what does not keep a process from running, but is worth knowing.
pub(crate) fn find_warnings(home: &Home, process: Process) -> Vec<String> {
    if process.kind != ProcessKind::Capture {
        return Vec::new();
    }
    let warnings = block_on(async {
        let config = home.capture_config(process.id)?;
        let trail_id = started_trail(home, process.id)?;
        Database::of(&config.connection)?.source_warnings(trail_id).await
    });
    warnings.unwrap_or_else(|error| vec![format!("not everything could be checked: {error}")])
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
    if capture_state(home, config.id)?.tables.is_empty() {
        return check_new_capture(config).await;
    }
    // Once a capture has started, a table that it cannot take no longer keeps it from running.
    let mut problems = Database::of(&config.connection)?.check(Role::Source, &[]).await?;
    // A reload that has been asked for is the way past a gap, and the capture must start for it.
    let state = capture_state(home, config.id)?;
    if problems.is_empty()
        && !is_full_reload_requested(home, config.id, &state)?
        && let Some(gap) = find_gap(home, config).await?
    {
        problems.push(gap);
    }
    Ok(problems)
}

/// Checks the source and each selected table, for a capture that has no table yet.
async fn check_new_capture(config: &CaptureConfig) -> Result<Vec<Error>> {
    let tables = source_tables(config).await?;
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
        names.push(listed.name);
        if let Some(refusal) = inspection.refusal.or(inspection.side_effect) {
            table_problems.push(refusal);
        }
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

async fn check_apply(home: &Home, config: &ApplyConfig) -> Result<Vec<Error>> {
    let mut problems = Vec::new();
    let capture = home.capture_named(&config.capture_name);
    if let Err(error) = &capture {
        problems.push(error.clone());
    }
    if let Err(error) = home.check_apply(config) {
        problems.push(error);
    }
    let mut tables = trail_tables(home, config)?;
    if tables.is_empty()
        && let Ok(capture) = capture
    {
        tables = tables_to_come(&home.capture_config(capture)?).await;
    }
    // Later on the target may be behind the trail's definitions, and policies decide about its
    // tables.
    if !has_applied_nothing(home, config.id) {
        tables.clear();
    }

    let routes = Routes::new(config);
    let mut target_tables = Vec::new();
    for route in routes.all(&tables) {
        match route.check_fit() {
            Ok(()) => target_tables.push(route.table.clone()),
            Err(error) => problems.push(error),
        }
    }
    let missing = with_target!(home, config, connect => {
        missing_tables(connect().await?, &target_tables).await?
    });
    let names: Vec<_> = missing.iter().map(|table| routes.catalog_name(&table.name)).collect();
    problems.extend(Database::of(&config.connection)?.check(Role::Target, &names).await?);
    Ok(problems)
}

fn has_applied_nothing(home: &Home, apply: u32) -> bool {
    match home.checkpoint(apply) {
        Ok(Some(checkpoint)) => checkpoint.seq == 0,
        Ok(None) => true,
        Err(_) => false,
    }
}

/// The tables that a capture which has not run yet will put in its trail.
///
/// What is wrong with the source or with the capture's rules is the capture's to report.
async fn tables_to_come(capture: &CaptureConfig) -> Vec<Arc<TableDef>> {
    let mut tables = Vec::new();
    for table in source_tables(capture).await.unwrap_or_default() {
        if let Ok(Some(projection)) = capture.mapping.project(&table.inspection.table) {
            tables.push(projection.table);
        }
    }
    tables
}

/// The tables that the target lacks. Of the others, it warns of each that will not do unless a
/// load replaces it.
async fn missing_tables(
    target: impl Target,
    tables: &[Arc<TableDef>],
) -> Result<Vec<Arc<TableDef>>> {
    let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
    let described = target.describe(&names).await;
    target.close().await;
    let mut missing = Vec::new();
    for (table, existing) in tables.iter().zip(described?) {
        let Some(existing) = existing else {
            missing.push(table.clone());
            continue;
        };
        if let Err(error) = bind_table(&target, table, existing) {
            tracing::warn!("{error}");
        }
    }
    Ok(missing)
}
