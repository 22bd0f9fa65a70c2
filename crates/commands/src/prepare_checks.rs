//! The checks that `prepare` and `alter` make before they store a process.

use std::time::Duration;

use piste_apply_loop::Routes;
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, ProcessKind, Settings};
use piste_model::{Error, Result};
use piste_ops::output::block_on;

use crate::tables::{SourceTable, source_tables, trail_tables};

/// How long to wait for the source. A process can be prepared while that is out of reach.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(5);

/// Refuses what would do harm or cannot work, and warns of what will have no effect.
///
/// Settings that are not complete yet get only a warning.
pub(crate) fn check_before_saving(
    home: &Home,
    process: Process,
    settings: &Settings,
) -> Result<()> {
    let missing = match process.kind {
        ProcessKind::Capture => match settings.capture_config(process.id) {
            Ok(config) => return check_capture(&config),
            Err(missing) => missing,
        },
        ProcessKind::Apply => match settings.apply_config(process.id) {
            Ok(config) => return check_apply(home, &config, settings),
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
    if !config.settings.source_traits()?.checks_side_effects_on_prepare {
        return Ok(());
    }
    let inspected = block_on(async {
        let tables = tokio::time::timeout(SOURCE_TIMEOUT, source_tables(config)).await;
        tables.map_err(Error::transient)?
    });
    let Ok(tables) = inspected else { return Ok(()) };
    for SourceTable { listed, inspection } in tables {
        if config.dml.has(&listed.name)
            && let Some(side_effect) = inspection.side_effect
        {
            return Err(side_effect);
        }
    }
    Ok(())
}

/// Warns of rules that change how DDL is handled, or that match nothing.
fn check_apply(home: &Home, config: &ApplyConfig, settings: &Settings) -> Result<()> {
    if let Some(mode) = settings.get("ddlprocessing")
        && mode != "map"
        && !config.mapping.is_empty()
    {
        tracing::warn!(
            "With ddlprocessing={mode}, DDL on the tables that rules rename or change is built \
             through those rules all the same, and DDL on those that they exclude is skipped."
        );
    }
    let tables = trail_tables(home, config)?;
    if !tables.is_empty() {
        for notice in Routes::new(config).unused_settings(&tables) {
            tracing::warn!("{notice}");
        }
    }
    Ok(())
}
