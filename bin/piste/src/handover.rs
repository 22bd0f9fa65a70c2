//! `promote` hands a target to the application.

use piste_apply_loop::Routes;
use piste_connector::TargetAdmin;
use piste_databases::with_target;
use piste_home::{Connection, Flag, Home, ProcessKind};
use piste_model::{Error, Result, TableState};
use piste_ops::control;
use serde_json::json;

use crate::parameters::Parameters;
use crate::preview::trail_tables;
use crate::processes::result_for;
use crate::requests::capture_state;
use piste_ops::output::Output;
use piste_ops::output::block_on;

const NEVER_COPIED: [&str; 4] = [
    "indexes other than each table's key",
    "defaults, check constraints and foreign keys, unless a replayed statement added them",
    "code: views, procedures, functions and triggers",
    "SQL Server's computed columns, sequences that no column owns, users and grants",
];

pub(crate) fn promote(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let process = parameters.allow(&["process", "id"])?.take_prepared(home, ProcessKind::Apply)?;
    let config = &home.apply_config(process.id)?;
    if matches!(config.connection, Connection::Snowflake(_)) {
        return Err(Error::usage("only a SQL Server or PostgreSQL copy can be promoted"));
    }
    control::stop(home, process)?;
    if !home.has_flag(process, Flag::Promoted) {
        control::run_once(home, process).map_err(|error| {
            error.advice("The copy lacks changes that the trail has, so it was not promoted")
        })?;
    }
    let _running = home.lock_process(process)?;
    let checkpoint =
        home.position(process.id)?.map(|position| position.checkpoint).unwrap_or_default();
    let state = capture_state(home, home.capture_named(&config.capture_name)?)?;
    let mut incomplete: Vec<_> = state
        .tables
        .iter()
        .filter(|(id, table)| {
            !matches!(checkpoint.state(**id), TableState::Live { .. })
                || table.definition.metadata.needs_reload.is_some()
        })
        .map(|(_, table)| table.definition.table.name.to_string())
        .collect();
    incomplete.sort();
    let tables: Vec<_> = Routes::new(config)
        .all(&trail_tables(home, config)?)?
        .iter()
        .map(|route| route.table.clone())
        .collect();
    home.set_flag(process, Flag::Promoted)?;
    let actions = block_on(async {
        with_target!(home, config, connect => connect().await?.promote(&tables).await)
    })?;
    let position = checkpoint.point.unwrap_or_default();
    let mut lines = vec![format!(
        "Promoted the target of {process}. It has every transaction through {} ({} UTC).",
        position.position,
        position.time.format("%F %T")
    )];
    lines.extend(actions.iter().map(|action| format!("  {action}")));
    lines.extend((!incomplete.is_empty()).then(|| {
        format!(
            "These tables are incomplete, as their loads had not ended: {}",
            incomplete.join(", ")
        )
    }));
    lines.push(format!("Never copied:\n  {}", NEVER_COPIED.join("\n  ")));
    output.result(&result_for(process, json!({ "position": position.position, "actions": actions, "incomplete": incomplete, "never_copied": NEVER_COPIED })), lines.join("\n"))
}
