//! Finds what would keep an apply from working, and what is only worth knowing. It changes nothing.

use std::sync::Arc;

use piste_apply_loop::{
    Neighbors, Route, Routes, abandoned_column_notices, check_trail_continues, note_rule_changes,
};
use piste_databases::{Database, Role, stored_checkpoint};
use piste_home::{ApplyConfig, CaptureConfig, Home};
use piste_model::{Checkpoint, Error, LoadOption, Result, TableDef, TableState};
use piste_ops::output::block_on;

use crate::tables::{capture_state, present_or_coming_tables, trail_tables};
use crate::target_survey::{Found, RuleSql, TargetSurvey, survey_target};
use crate::type_notices::type_notices;

/// All that the apply would stop at, or would suspend a table for as it first meets it.
pub(crate) fn apply_problems(home: &Home, apply: u32) -> Result<Vec<Error>> {
    let config = &home.local().apply_config(apply)?;
    let mut problems = Vec::from_iter(home.check_apply(config).err());
    let capture = home.capture_named(&config.capture_name).and_then(|id| home.capture_config(id));
    let mut missing = Vec::new();
    match capture {
        // It will wait until its capture has stored a trail.
        Err(_) if config.settings.is_given("trailstore") && !home.has_pipeline() => {}
        Err(error) => problems.push(error),
        Ok(capture) => match applied_checkpoint(home, config)? {
            // Later on the target may be behind the trail's definitions, and policies decide
            // about its tables.
            Some(checkpoint) => {
                home.refresh()?;
                problems.extend(check_trail_continues(home, config, checkpoint).err())
            }
            None => {
                let tables = present_or_coming_tables(home, &capture)?;
                let routes = Routes::new(config).all(&tables);
                let survey = survey_target(home, config, &routes, RuleSql::Try)?;
                missing = survey.missing_tables(config);
                problems.extend(check_first_tables(home, config, &capture, survey)?);
                problems.extend(shared_table_warning(home, config, &tables)?.map(Error::config));
                problems.extend(check_first_start(home, config, &capture)?);
            }
        },
    }
    // This also checks the right to create the tables that the target lacks.
    problems.extend(block_on(Database::of(&config.connection)?.check(Role::Target, &missing))?);
    Ok(problems)
}

/// The apply's checkpoint, if it has applied anything. A new home has to ask the target.
fn applied_checkpoint(home: &Home, config: &ApplyConfig) -> Result<Option<Checkpoint>> {
    let checkpoint = match home.checkpoint(config.id)? {
        Some(local) => Some(local),
        None => block_on(stored_checkpoint(home, config))?,
    };
    Ok(checkpoint.filter(|checkpoint| checkpoint.seq > 0))
}

/// A new apply of a capture that has run needs the trail from its start, or a reload.
fn check_first_start(
    home: &Home,
    config: &ApplyConfig,
    capture: &CaptureConfig,
) -> Result<Option<Error>> {
    let Some(end) = home.trail(capture.id).end()? else { return Ok(None) };
    // The capture has yet to carry out a reload that was asked for.
    let is_reload_pending = piste_capture_loop::is_reload_requested(home, capture.id)?;
    let outcome = check_trail_continues(home, config, Checkpoint::start(end.trail));
    Ok(outcome.err().filter(|_| !is_reload_pending))
}

/// Checks the tables' names, and the target's tables that exist already.
fn check_first_tables(
    home: &Home,
    config: &ApplyConfig,
    capture: &CaptureConfig,
    survey: TargetSurvey,
) -> Result<Vec<Error>> {
    let state = capture_state(home, capture.id)?;
    let is_reload_pending = piste_capture_loop::is_reload_requested(home, capture.id)?;
    let is_recreated = |route: &Route| {
        let (option, destroys_past) = match state.tables.get(&route.table.id) {
            Some(table) => {
                let load = table.last_load_for(config.id).map(|(_, load)| load);
                (load.map(|load| load.option), load.is_some_and(|load| load.destroys_past()))
            }
            None => (capture.load_option(route.name()), false),
        };
        let may_recreate = destroys_past || !route.mode.keeps_past();
        (option == Some(LoadOption::Recreate) && may_recreate) || is_reload_pending
    };
    let mut problems = Vec::from_iter(survey.name_collision);
    for (route, found) in survey.tables {
        match (route.check_fit(), found) {
            (Err(error), _) => problems.push(error),
            (Ok(()), Found::Unfit(error) | Found::Rounding(error)) if !is_recreated(&route) => {
                problems.push(error)
            }
            _ => {}
        }
    }
    problems.extend(survey.refused_sql);
    Ok(problems)
}

/// Says which of these tables another apply of the home writes too.
pub(crate) fn shared_table_warning(
    home: &Home,
    config: &ApplyConfig,
    tables: &[Arc<TableDef>],
) -> Result<Option<String>> {
    Neighbors::of(home, config)?
        .shared_table_warning(tables, |capture| present_or_coming_tables(&home.local(), capture))
}

/// What does not keep the apply from running, and needs an operator all the same.
pub(crate) fn apply_warnings(home: &Home, apply: u32) -> Result<Vec<String>> {
    let config = &home.local().apply_config(apply)?;
    if let Some(store) = config.settings.store()?.filter(|_| !home.has_pipeline()) {
        return Ok(vec![format!("no capture has stored a trail in {} yet", store.url)]);
    }
    let tables = trail_tables(home, config)?;
    let mut warnings = Vec::from_iter(Neighbors::of(home, config)?.broken_chain());
    warnings.extend(shared_table_warning(home, config, &tables)?);
    warnings.extend(rule_change_warnings(home, config)?);
    let checkpoint = home.checkpoint(apply)?.unwrap_or_default();
    if checkpoint.seq == 0 {
        let capture = home.capture_config(home.capture_named(&config.capture_name)?)?;
        let coming = present_or_coming_tables(home, &capture)?;
        warnings.extend(type_notices(config, &Routes::new(config).all(&coming)));
    }
    for (id, suspension) in checkpoint.suspended() {
        let latest = tables.iter().find(|table| table.id == id);
        warnings.push(suspension.error(latest.map(|table| &table.name)).to_string());
    }
    warnings.extend(damaged_tables(home, config, &checkpoint)?);
    // On Snowflake this wakes a warehouse, so only new rules are tried.
    if checkpoint.seq > 0 && checkpoint.rules != Some(config.recorded_rules()) {
        let survey = survey_target(home, config, &Routes::new(config).all(&tables), RuleSql::Try)?;
        warnings.extend(survey.refused_sql.iter().map(Error::to_string));
    }
    Ok(warnings)
}

/// A line for each live table that is missing in the target, or can no longer take its rows. There
/// are none while the target has yet to follow DDL or new rules.
pub(crate) fn damaged_tables(
    home: &Home,
    config: &ApplyConfig,
    checkpoint: &Checkpoint,
) -> Result<Vec<String>> {
    let Some(capture) = home.find_capture(&config.capture_name)? else { return Ok(Vec::new()) };
    let state = capture_state(home, capture)?;
    if checkpoint.definitions != Some(state.definitions_checksum())
        || checkpoint.rules != Some(config.recorded_rules())
    {
        return Ok(Vec::new());
    }
    let mut routes =
        Routes::new(config).all(state.tables.values().map(|table| &table.definition.table));
    routes.retain(|route| {
        let id = route.table.id;
        matches!(checkpoint.state(id), TableState::Live { .. })
            && !checkpoint.target_names.contains_key(&id)
    });
    let mut lines = Vec::new();
    for (route, found) in survey_target(home, config, &routes, RuleSql::Skip)?.tables {
        match found {
            Found::Missing => lines.push(format!("{} is missing in the target", route.table.name)),
            Found::Unfit(error) | Found::Rounding(error) => lines.push(error.to_string()),
            Found::Fit => {}
        }
    }
    Ok(lines)
}

/// The tables that need a reload under these rules, and the columns that keep old values.
pub(crate) fn rule_change_warnings(home: &Home, config: &ApplyConfig) -> Result<Vec<String>> {
    let Some(mut checkpoint) = home.checkpoint(config.id)? else { return Ok(Vec::new()) };
    let Some(capture) = home.find_capture(&config.capture_name)? else { return Ok(Vec::new()) };
    let tables = trail_tables(home, config)?;
    note_rule_changes(config, capture, &tables, &mut checkpoint)?;
    let mut warnings = abandoned_column_notices(&tables, &checkpoint);
    warnings.extend(checkpoint.reload_messages());
    Ok(warnings)
}
