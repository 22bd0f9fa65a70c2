//! `promote` hands a target to the application. `recover` rebuilds a lost trail from the targets.

use piste_apply_loop::Routes;
use piste_connector::{CheckpointStore, Source, Target, TargetAdmin, reload_command};
use piste_databases::{with_source, with_target};
use piste_home::{Connection, Flag, Home, Process, ProcessKind};
use piste_model::{Checkpoint, Error, Result, TableState};
use piste_ops::control;
use piste_trail::{Record, SourceStart, Writer};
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

fn is_settled(checkpoint: &Checkpoint) -> bool {
    checkpoint.tables.values().all(|state| matches!(state, TableState::Live { .. }))
}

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
    home.set_flag(process, Flag::Promoted, true)?;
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

pub(crate) fn recover(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let process =
        parameters.allow(&["process", "id"])?.take_prepared(home, ProcessKind::Capture)?;
    let (config, trail) = (&home.capture_config(process.id)?, home.trail(process.id));
    let mut locks =
        vec![home.lock_process(process).map_err(|error| error.advice("Stop it first"))?];
    if capture_state(home, process.id)?.source.is_some() {
        return Err(Error::config(format!(
            "{process} has a trail. If that is beyond use, move {} away first",
            trail.directory().display()
        )));
    }
    let mut checkpoints = Vec::new();
    for (apply, _) in home.applies_of(config.settings.get("name").unwrap_or_default())? {
        locks.push(
            home.lock_process(Process::apply(apply))
                .map_err(|error| error.advice("Stop it first"))?,
        );
        let config = &home.apply_config(apply)?;
        let stored = block_on(async {
            with_target!(home, config, connect => {
                let target = connect().await?;
                (target.read_checkpoint().await, target.close().await).0
            })
        });
        checkpoints.push((apply, stored?.checkpoint.unwrap_or_default()));
    }
    let last = checkpoints.iter().map(|(_, checkpoint)| checkpoint.seq).max().unwrap_or(0);
    let (whole, others): (Vec<_>, Vec<_>) = checkpoints
        .into_iter()
        .partition(|(_, checkpoint)| checkpoint.point.is_some() && is_settled(checkpoint));
    let oldest = whole
        .iter()
        .filter_map(|(_, checkpoint)| {
            Some((checkpoint.point.as_ref()?.position.clone(), checkpoint.trail))
        })
        .min();
    let (position, id) = oldest.ok_or_else(|| Error::config(format!("no target of {process} has a checkpoint with all tables loaded, so there is nothing to go on from")))?;
    if whole.iter().any(|(_, checkpoint)| checkpoint.trail != id) {
        return Err(Error::config("the targets' checkpoints belong to different trails"));
    }
    let (identity, point) = block_on(async {
        with_source!(config, connect => connect(id).await?.start(Some(&position)).await)
    })?;
    whole.iter().chain(&others).try_for_each(|(apply, _)| home.forget_position(*apply))?;
    if trail.directory().exists() {
        std::fs::remove_dir_all(trail.directory())
            .map_err(|cause| Error::file("remove", trail.directory(), &cause))?;
    }
    // One number is left out, so that no checkpoint passes for a place in the new trail.
    Writer::replace(&trail, id, last + 1)?;
    let mut writer = Writer::open(&trail, config.segment_bytes)?;
    writer.append(Record::Source(SourceStart { identity, point, rebuilt: true }))?;
    writer.sync()?;
    let reloads: Vec<_> = others.iter().map(|(apply, _)| *apply).collect();
    let advice = reloads.iter().map(|apply| format!("\nApply {apply} had a table loading or suspended. Once the capture runs: {} apply={apply}", reload_command(process.id, None)));
    let text = format!(
        "{process} will go on after {position}, and each apply after its own checkpoint{}",
        advice.collect::<String>()
    );
    output.result(
        &result_for(process, json!({ "position": position, "applies_to_reload": reloads })),
        text,
    )
}
