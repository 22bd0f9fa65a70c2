//! `promote` brings an apply's target up to date, and hands it to the application.

use piste_apply_loop::Routes;
use piste_connector::TargetAdmin;
use piste_databases::with_target;
use piste_home::{ApplyConfig, Flag, Home, Process, ProcessKind};
use piste_model::{Checkpoint, Error, Result, SourcePoint, TableState};
use piste_ops::control;
use piste_ops::output::{Output, block_on};
use serde_json::json;

use crate::parameters::Parameters;
use crate::results::json_about;
use crate::tables::{capture_state, trail_tables};

/// What the application may miss in a promoted target.
const NEVER_COPIED: [&str; 4] = [
    "indexes other than each table's key",
    "defaults, check constraints and foreign keys, unless a replayed statement added them",
    "code: views, procedures, functions and triggers",
    "SQL Server's computed columns, sequences that no column owns, users and grants",
];

pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&["process", "id"])?;
    let process = parameters.take_prepared(home, ProcessKind::Apply)?;
    let config = &home.apply_config(process.id)?;
    require_promotable(home, process)?;
    control::stop(home, process)?;
    if !home.has_flag(process, Flag::Promoted) {
        control::run_once(home, process).map_err(|error| {
            error.advice("The copy lacks changes that the trail has, so it was not promoted")
        })?;
    }

    let _lock = home.lock_process(process)?;
    let checkpoint = home.checkpoint(process.id)?.unwrap_or_default();
    let incomplete = incomplete_tables(home, config, &checkpoint)?;
    let routes = Routes::new(config).all(&trail_tables(home, config)?);
    let tables: Vec<_> = routes.iter().map(|route| route.table.clone()).collect();
    home.set_flag(process, Flag::Promoted)?;
    let actions = block_on(async {
        with_target!(home, config, connect => connect().await?.promote(&tables).await)
    })?;
    print(process, &checkpoint.point.unwrap_or_default(), &actions, &incomplete, output)
}

fn require_promotable(home: &Home, process: Process) -> Result<()> {
    if home.settings(process)?.database_type()?.can_be_promoted {
        return Ok(());
    }
    let promotable = home.database_types().iter().filter(|database| database.can_be_promoted);
    let titles: Vec<_> = promotable.map(|database| database.title).collect();
    Err(Error::usage(format!("only a {} copy can be promoted", titles.join(" or "))))
}

/// The sorted names of the tables that are not live in the target, or that need a reload.
fn incomplete_tables(
    home: &Home,
    config: &ApplyConfig,
    checkpoint: &Checkpoint,
) -> Result<Vec<String>> {
    let state = capture_state(home, home.capture_named(&config.capture_name)?)?;
    let mut names = Vec::new();
    for (&id, table) in &state.tables {
        let is_live = matches!(checkpoint.state(id), TableState::Live { .. });
        if !is_live || table.definition.metadata.needs_reload.is_some() {
            names.push(table.definition.table.name.to_string());
        }
    }
    names.sort();
    Ok(names)
}

fn print(
    process: Process,
    point: &SourcePoint,
    actions: &[String],
    incomplete: &[String],
    output: &mut Output,
) -> Result<()> {
    let mut lines = vec![format!(
        "Promoted the target of {process}. It has every transaction through {} ({} UTC).",
        point.position,
        point.time.format("%F %T")
    )];
    for action in actions {
        lines.push(format!("  {action}"));
    }
    if !incomplete.is_empty() {
        let names = incomplete.join(", ");
        lines.push(format!("These tables are incomplete, as their loads had not ended: {names}"));
    }
    lines.push(format!("Never copied:\n  {}", NEVER_COPIED.join("\n  ")));
    let result = json!({
        "position": point.position,
        "actions": actions,
        "incomplete": incomplete,
        "never_copied": NEVER_COPIED,
    });
    output.result(&json_about(process, result), lines.join("\n"))
}
