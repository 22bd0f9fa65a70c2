//! `recover` rebuilds a capture's lost trail from the checkpoints in its targets.

use piste_capture_loop::advise_recovery_by_reload;
use piste_connector::{CheckpointStore, ReadPosition, Source, Target, reload_command};
use piste_databases::{with_source, with_target};
use piste_home::{CaptureConfig, Home, Process, ProcessKind, RequestKind};
use piste_model::{Checkpoint, Error, LoadOption, Result, SourcePoint, TableState};
use piste_ops::output::{Output, block_on};
use piste_trail::{Record, SourceStart, Writer};
use serde_json::json;
use uuid::Uuid;

use crate::parameters::Parameters;
use crate::processes::result_for;
use crate::requests::capture_state;

pub(crate) fn recover(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut parameters = parameters.allow(&["process", "id", "reload"])?;
    let reloads_all = parameters.take_switch("reload")?;
    let process = parameters.take_prepared(home, ProcessKind::Capture)?;
    let config = home.capture_config(process.id)?;
    let lock = |process| home.lock_process(process).map_err(|error| error.advice("Stop it first"));
    let mut locks = vec![lock(process)?];
    require_no_trail(home, process)?;

    let mut checkpoints = Vec::new();
    for (apply, _) in home.applies_of(config.settings.get("name").unwrap_or_default())? {
        locks.push(lock(Process::apply(apply))?);
        checkpoints.push((apply, read_checkpoint(home, apply)?));
    }
    let can_go_on = |checkpoint: &Checkpoint| {
        let is_live = |state: &TableState| matches!(state, TableState::Live { .. });
        checkpoint.point.is_some() && (reloads_all || checkpoint.tables.values().all(is_live))
    };
    let (usable, unusable): (Vec<_>, Vec<_>) =
        checkpoints.iter().partition(|(_, checkpoint)| can_go_on(checkpoint));
    let points = || usable.iter().filter_map(|(_, checkpoint)| checkpoint.point.as_ref());
    let oldest = points().min_by_key(|point| &point.position);
    let newest = points().max_by_key(|point| &point.position);
    let (Some(oldest), Some(newest), Some((_, first))) = (oldest, newest, usable.first()) else {
        return Err(Error::config(format!(
            "no target of {process} has a checkpoint with all tables loaded, so there is nothing to go on from"
        )));
    };
    let trail_id = first.trail;
    if usable.iter().any(|(_, checkpoint)| checkpoint.trail != trail_id) {
        return Err(Error::config("the targets' checkpoints belong to different trails"));
    }

    let start = if reloads_all {
        let reload =
            RequestKind::Reload { tables: "%.%".into(), option: LoadOption::Truncate, apply: None };
        let start = start_anew(&config, trail_id)?;
        home.request(process, reload)?;
        start
    } else {
        start_after(&config, trail_id, oldest, newest)
            .map_err(|error| advise_recovery_by_reload(error, process.id))?
    };
    let position = if reloads_all { &start.point } else { oldest }.position.clone();
    write_trail(home, &config, trail_id, &checkpoints, start)?;

    let mut text = if reloads_all {
        format!("{process} will go on after {position}, and reload every table")
    } else {
        format!("{process} will go on after {position}, and each apply after its own checkpoint")
    };
    let to_reload: Vec<_> = unusable.iter().map(|(apply, _)| *apply).collect();
    let to_reload = if reloads_all { Vec::new() } else { to_reload };
    for apply in &to_reload {
        let reload = reload_command(process.id, None);
        text += &format!(
            "\nApply {apply} had a table loading or suspended. Once the capture runs: {reload} apply={apply}"
        );
    }
    let result = json!({ "position": position, "applies_to_reload": to_reload });
    output.result(&result_for(process, result), text)
}

/// A rebuilt trail that has no table yet holds nothing, and may be rebuilt again.
fn require_no_trail(home: &Home, process: Process) -> Result<()> {
    let state = capture_state(home, process.id)?;
    let is_just_rebuilt = state.rebuilt_at.is_some() && state.last_table_id == 0;
    if state.source.is_none() || is_just_rebuilt {
        return Ok(());
    }
    Err(Error::config(format!(
        "{process} has a trail. If that is beyond use, move {} away first",
        home.trail(process.id).directory().display()
    )))
}

fn read_checkpoint(home: &Home, apply: u32) -> Result<Checkpoint> {
    let config = &home.apply_config(apply)?;
    let stored = block_on(async {
        with_target!(home, config, connect => {
            let target = connect().await?;
            let stored = target.read_checkpoint().await;
            target.close().await;
            stored
        })
    })?;
    Ok(stored.checkpoint.unwrap_or_default())
}

/// Has the source keep its changes from now on.
fn start_anew(config: &CaptureConfig, trail: Uuid) -> Result<SourceStart> {
    let (identity, point) = block_on(async {
        with_source!(config, connect => connect(trail).await?.start(None).await)
    })?;
    Ok(SourceStart { identity, point, rebuilt: false })
}

/// Checks that the source has every change after the `oldest` checkpoint, and that its history
/// contains the `newest` one.
fn start_after(
    config: &CaptureConfig,
    trail: Uuid,
    oldest: &SourcePoint,
    newest: &SourcePoint,
) -> Result<SourceStart> {
    let check = async {
        with_source!(config, connect => {
            let mut source = connect(trail).await?;
            let (identity, point) = source.start(Some(&oldest.position)).await?;
            // A source that was confirmed further has been through that checkpoint already.
            if point.position <= newest.position {
                let end = ReadPosition {
                    identity: identity.clone(),
                    point: newest.clone(),
                    last_commit: Some(newest.clone()),
                    ..ReadPosition::default()
                };
                source.follow(&end, &[]).await?;
            }
            Ok(SourceStart { identity, point, rebuilt: true })
        })
    };
    block_on(check)
}

fn write_trail(
    home: &Home,
    config: &CaptureConfig,
    trail_id: Uuid,
    checkpoints: &[(u32, Checkpoint)],
    start: SourceStart,
) -> Result<()> {
    for (apply, _) in checkpoints {
        home.forget_position(*apply)?;
    }
    let trail = home.trail(config.id);
    if trail.directory().exists() {
        std::fs::remove_dir_all(trail.directory())
            .map_err(|cause| Error::file("remove", trail.directory(), &cause))?;
    }
    // One number is left out, so that no checkpoint passes for a place in the new trail.
    let last = checkpoints.iter().map(|(_, checkpoint)| checkpoint.seq).max().unwrap_or(0);
    Writer::replace(&trail, trail_id, last + 1)?;
    let mut writer = Writer::open(&trail, config.segment_bytes)?;
    writer.append(Record::Source(start))?;
    writer.sync()?;
    Ok(())
}
