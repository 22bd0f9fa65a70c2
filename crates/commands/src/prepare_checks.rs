//! The checks that `prepare` and `alter` make before they store a process.

use std::sync::Arc;

use piste_apply_loop::{Neighbors, Routes};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind, Settings};
use piste_model::{Error, Result, TableDef};

use crate::apply_checks::{rule_change_warnings, shared_table_warning};
use crate::masks::unmatched_masks;
use crate::tables::{
    SourceTable, present_or_coming_tables, survey_source_if_reachable, trail_tables,
};

/// Refuses what would do harm or cannot work, and warns of what will have no effect.
///
/// Settings that are not complete yet get only a warning.
pub(crate) fn check_before_saving(
    home: &Home,
    process: Process,
    before: Option<&Settings>,
    settings: &Settings,
) -> Result<()> {
    let missing = match process.kind {
        ProcessKind::Capture => match settings.capture_config(process.id) {
            Ok(config) => return check_capture(&config),
            Err(missing) => missing,
        },
        ProcessKind::Apply => match settings.apply_config(process.id) {
            Ok(config) => return check_apply(home, &config, before),
            Err(missing) => missing,
        },
        ProcessKind::Merge => match settings.connection() {
            Ok(_) => return Ok(()),
            Err(missing) => missing,
        },
    };
    tracing::warn!("{process} cannot run yet: {missing}");
    Ok(())
}

/// Refuses a capture that would make some of the application's writes fail.
fn check_capture(config: &CaptureConfig) -> Result<()> {
    if !config.settings.is_given("startlsn")
        && config.settings.is_given("dmlinclude")
        && !config.settings.is_given("loadinclude")
    {
        tracing::warn!(
            "without loadinclude, the rows that the tables have now are not copied. \
             If that is meant, say so with startlsn=now"
        );
    }
    let Some(source) = survey_source_if_reachable(config) else { return Ok(()) };
    for notice in unmatched_masks(config, &source.listing) {
        tracing::warn!("{notice}");
    }
    if !config.settings.source_traits()?.checks_side_effects_on_prepare {
        return Ok(());
    }
    for SourceTable { listed, inspection } in source.selected {
        if config.dml.has(&listed.name)
            && let Some(side_effect) = inspection.side_effect
        {
            return Err(side_effect);
        }
    }
    Ok(())
}

/// Warns of rules that change how DDL is handled, match nothing or need a reload.
fn check_apply(home: &Home, config: &ApplyConfig, before: Option<&Settings>) -> Result<()> {
    if before.is_none()
        && !config.settings.is_given("trailstore")
        && let Err(missing) = home.capture_named(&config.capture_name)
    {
        tracing::warn!("apply {} cannot run yet: {missing}", config.id);
    }
    let mode_with_rules = |settings: &Settings| {
        settings.get("ddlprocessing").filter(|_| !settings.all("map").is_empty()).map(str::to_owned)
    };
    if let Some(mode) = mode_with_rules(&config.settings)
        && mode != "map"
        && before.and_then(mode_with_rules).as_ref() != Some(&mode)
    {
        tracing::warn!(
            "With ddlprocessing={mode}, DDL on the tables that rules rename or change is built \
             through those rules all the same, and DDL on those that they exclude is skipped."
        );
    }
    let tables = trail_tables(home, config)?;
    if !tables.is_empty() {
        let routes = Routes::new(config);
        check_fit(home, config, &routes, &tables)?;
        for notice in routes.unused_settings(&tables) {
            tracing::warn!("{notice}");
        }
    }
    for warning in rule_change_warnings(home, config)? {
        tracing::warn!("{warning}");
    }
    check_neighbors(home, config)
}

/// Refuses settings that cannot be used for a table, unless the stored ones cannot either.
fn check_fit(
    home: &Home,
    config: &ApplyConfig,
    routes: &Routes,
    tables: &[Arc<TableDef>],
) -> Result<()> {
    let stored = home.local().apply_config(config.id).ok().map(|stored| Routes::new(&stored));
    for table in tables {
        let Some(Err(problem)) = routes.of(table).map(|route| route.check_fit()) else { continue };
        let earlier = stored.as_ref().and_then(|stored| stored.of(table));
        if earlier.is_none_or(|earlier| earlier.check_fit().is_ok()) {
            return Err(problem);
        }
        tracing::warn!("{problem}");
    }
    Ok(())
}

/// Refuses a new apply that would overwrite another's rows, and warns of any other.
fn check_neighbors(home: &Home, config: &ApplyConfig) -> Result<()> {
    let neighbors = Neighbors::of(home, config)?;
    if let Some(warning) = neighbors.broken_chain() {
        tracing::warn!("{warning}");
    }
    let capture = home.capture_named(&config.capture_name).and_then(|id| home.capture_config(id));
    if neighbors.shares_target()
        && let Ok(capture) = capture
        && let Some(problem) =
            shared_table_warning(home, config, &present_or_coming_tables(home, &capture)?)?
    {
        if !home.local().is_prepared(Process::apply(config.id)) {
            return Err(Error::config(problem));
        }
        tracing::warn!("{problem}");
    }
    Ok(())
}
