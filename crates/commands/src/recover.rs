//! `recover` rebuilds a capture's lost trail from the checkpoints in its targets.

use piste_capture_loop::advise_recovery_by_reload;
use piste_connector::{ReadPosition, Source, reload_command};
use piste_databases::{stored_checkpoint, with_source};
use piste_home::{CaptureConfig, Home, Process, ProcessKind, RequestKind};
use piste_model::{Checkpoint, Error, Position, Result, SourcePoint};
use piste_ops::output::{Output, block_on};
use piste_store::Store;
use piste_trail::{Record, SourceStart, Writer, whole_table_checksum};
use serde_json::json;
use uuid::Uuid;

use crate::parameters::{ALL_TABLES, Parameters};
use crate::results::json_about;
use crate::tables::{capture_state, source_tables};

/// The checkpoint that one apply has stored in its target.
struct ApplyCheckpoint {
    apply: u32,
    checkpoint: Checkpoint,
    /// Its tables are all live, and were written under the rules that the apply has now.
    is_complete: bool,
}

/// An apply on another host may be further than any of this home's, though never by so much.
const NUMBERS_LEFT_OUT_FOR_STORE: u64 = 1 << 40;

/// How the targets get back in step with the source.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RecoveryMode {
    /// Each goes on after its own checkpoint.
    FromCheckpoints,
    /// Every table is loaded again.
    ReloadAll,
}

/// What the checkpoints say about the lost trail.
struct LostTrail<'a> {
    id: Uuid,
    oldest: &'a SourcePoint,
    newest: &'a SourcePoint,
    /// The applies whose checkpoint is no place to go on from.
    applies_without_checkpoint: Vec<u32>,
}

pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&["process", "id", "reload"])?;
    let mode = if parameters.take_switch("reload")? {
        RecoveryMode::ReloadAll
    } else {
        RecoveryMode::FromCheckpoints
    };
    let process = parameters.take_prepared(home, ProcessKind::Capture)?;
    let config = home.capture_config(process.id)?;
    require_empty_store(&config, mode)?;
    let lock = |process| home.lock_process(process).map_err(|error| error.advice("Stop it first"));
    let mut locks = vec![lock(process)?];

    let mut checkpoints = Vec::new();
    for (apply, _) in home.applies_of(config.settings.get("name").unwrap_or_default())? {
        locks.push(lock(Process::apply(apply))?);
        checkpoints.push(read_checkpoint(home, apply)?);
    }
    let lost = LostTrail::from_checkpoints(process, &checkpoints, mode)?;
    let stray_trail = require_no_trail(home, process, lost.id)?;
    match mode {
        RecoveryMode::FromCheckpoints => {
            let start = block_on(async {
                let start = start_after_checkpoints(&config, &lost).await?;
                let definitions = Some(check_definitions(&config, &checkpoints).await?);
                Ok(SourceStart { definitions, ..start })
            })
            .map_err(|error| advise_recovery_by_reload(error, process.id))?;
            remove_from_source(&config, stray_trail)?;
            write_trail(home, &config, lost.id, &checkpoints, start)?;
            let position = &lost.oldest.position;
            let plan = "each apply after its own checkpoint";
            print(process, position, plan, &lost.applies_without_checkpoint, output)
        }
        RecoveryMode::ReloadAll => {
            remove_from_source(&config, stray_trail)?;
            let start = start_anew(&config, lost.id)?;
            let position = start.point.position.clone();
            let reload = RequestKind::reload(ALL_TABLES.to_owned(), None, None);
            home.request(process, reload)?;
            write_trail(home, &config, lost.id, &checkpoints, start)?;
            print(process, &position, "reload every table", &[], output)
        }
    }
}

impl<'a> LostTrail<'a> {
    fn from_checkpoints(
        capture: Process,
        checkpoints: &'a [ApplyCheckpoint],
        mode: RecoveryMode,
    ) -> Result<Self> {
        let mut points = Vec::new();
        let mut trail_ids = Vec::new();
        let mut applies_without_checkpoint = Vec::new();
        for ApplyCheckpoint { apply, checkpoint, is_complete } in checkpoints {
            let tables_can_go_on = mode == RecoveryMode::ReloadAll || *is_complete;
            match &checkpoint.point {
                Some(point) if tables_can_go_on => {
                    points.push(point);
                    trail_ids.push(checkpoint.trail);
                }
                _ => applies_without_checkpoint.push(*apply),
            }
        }
        let oldest = points.iter().min_by_key(|point| &point.position);
        let newest = points.iter().max_by_key(|point| &point.position);
        let (Some(oldest), Some(newest), Some(&id)) = (oldest, newest, trail_ids.first()) else {
            let error = Error::config(format!(
                "no target of {capture} has a checkpoint with all tables loaded under its present \
                 rules, so there is nothing to go on from"
            ));
            if checkpoints.iter().all(|stored| stored.checkpoint.point.is_none()) {
                return Err(error);
            }
            return Err(error.advice(format!(
                "To reload every table, run piste recover id={} reload=1",
                capture.id
            )));
        };
        if trail_ids.iter().any(|&other| other != id) {
            return Err(Error::config("the targets' checkpoints belong to different trails"));
        }
        Ok(Self { id, oldest, newest, applies_without_checkpoint })
    }
}

/// Refuses a capture that still has its trail. A rebuilt trail that has no table yet holds
/// nothing, and may be rebuilt again. So may one that was started in place of the `lost` one, and
/// that no target follows: its id is returned.
fn require_no_trail(home: &Home, process: Process, lost: Uuid) -> Result<Option<Uuid>> {
    let present = home.trail(process.id).end()?.map(|end| end.trail);
    if present.is_some_and(|id| id != lost) {
        return Ok(present);
    }
    let state = capture_state(home, process.id)?;
    let is_just_rebuilt = state.rebuilt_at.is_some() && state.last_table_id == 0;
    if state.source.is_none() || is_just_rebuilt {
        return Ok(None);
    }
    Err(Error::config(format!(
        "{process} has a trail. If that is beyond use, move {} away first",
        home.trail(process.id).directory().display()
    )))
}

/// Refuses to rebuild a trail that a store still has, or one that other hosts' applies may need
/// from an earlier place than this home's do.
fn require_empty_store(config: &CaptureConfig, mode: RecoveryMode) -> Result<()> {
    let Some(store) = config.settings.store()? else { return Ok(()) };
    let store = Store::open(&store)?;
    if store.block_on(store.end())?.is_some() {
        return Err(Error::config(format!(
            "the store {} has the trail, and the capture goes on from there when it starts. If that \
             is beyond use, delete the store's folder first",
            store.url()
        )));
    }
    if mode == RecoveryMode::FromCheckpoints {
        let problem = "with a store, the checkpoints of applies on other hosts are not known";
        return Err(
            Error::config(problem).advice(format!("Run piste recover id={} reload=1", config.id))
        );
    }
    Ok(())
}

/// Reads the checkpoint in the apply's target. It is empty if the apply has stored none.
fn read_checkpoint(home: &Home, apply: u32) -> Result<ApplyCheckpoint> {
    let config = home.apply_config(apply)?;
    let checkpoint = block_on(stored_checkpoint(home, &config))?.unwrap_or_default();
    let has_same_rules =
        checkpoint.rules.as_ref().is_none_or(|rules| *rules == config.recorded_rules());
    Ok(ApplyCheckpoint {
        apply,
        is_complete: checkpoint.is_complete() && has_same_rules,
        checkpoint,
    })
}

/// Takes out of the source what a trail that is given up has put there, such as its slot.
fn remove_from_source(config: &CaptureConfig, trail: Option<Uuid>) -> Result<()> {
    let Some(trail) = trail else { return Ok(()) };
    block_on(async { with_source!(config, connect => connect(trail).await?.remove().await) })
}

/// Checks that the source's tables are defined as the targets last knew them. The new trail starts
/// from today's definitions, so any DDL in between would be lost. Returns their checksum.
async fn check_definitions(config: &CaptureConfig, checkpoints: &[ApplyCheckpoint]) -> Result<u32> {
    let mut checksum = 0_u32;
    for table in source_tables(config).await? {
        if let Some(projection) = config.mapping.project(&table.inspection.table)? {
            checksum = checksum.wrapping_add(whole_table_checksum(&projection.table));
        }
    }
    for ApplyCheckpoint { apply, checkpoint, is_complete } in checkpoints {
        match checkpoint.definitions {
            _ if checkpoint.point.is_none() || !is_complete => {}
            Some(known) if known == checksum => {}
            Some(_) => {
                return Err(Error::data(format!(
                    "the source's tables are not defined as the target of apply {apply} last knew \
                     them, so it has missed DDL or a load"
                )));
            }
            None => tracing::warn!(
                "the checkpoint of apply {apply} is from an earlier release, and cannot show whether \
                 the target has missed DDL. Run piste compare id={apply} once it has caught up"
            ),
        }
    }
    Ok(checksum)
}

/// Has the source keep its changes from now on.
fn start_anew(config: &CaptureConfig, trail: Uuid) -> Result<SourceStart> {
    let (identity, point) = block_on(async {
        with_source!(config, connect => connect(trail).await?.start(None).await)
    })?;
    Ok(SourceStart { identity, point, rebuilt: false, definitions: None })
}

/// Checks that the source has every change after the oldest checkpoint, and that its history
/// contains the newest one.
async fn start_after_checkpoints(
    config: &CaptureConfig,
    lost: &LostTrail<'_>,
) -> Result<SourceStart> {
    with_source!(config, connect => {
        let mut source = connect(lost.id).await?;
        let (identity, point) = source.start(Some(&lost.oldest.position)).await?;
        // A source that was confirmed further has been through that checkpoint already.
        if point.position <= lost.newest.position {
            let end = ReadPosition {
                identity: identity.clone(),
                point: lost.newest.clone(),
                last_commit: Some(lost.newest.clone()),
                ..ReadPosition::default()
            };
            source.follow(&end, &[]).await?;
        }
        Ok(SourceStart { identity, point, rebuilt: true, definitions: None })
    })
}

/// Replaces what is left of the trail with one that has the same identity and begins at `start`.
fn write_trail(
    home: &Home,
    config: &CaptureConfig,
    trail_id: Uuid,
    checkpoints: &[ApplyCheckpoint],
    start: SourceStart,
) -> Result<()> {
    for stored in checkpoints {
        home.forget_position(stored.apply)?;
    }
    let trail = home.trail(config.id);
    if trail.directory().exists() {
        std::fs::remove_dir_all(trail.directory())
            .map_err(|cause| Error::file("remove", trail.directory(), &cause))?;
    }
    // One number is left out, so that no checkpoint passes for a place in the new trail.
    let last = checkpoints.iter().map(|stored| stored.checkpoint.seq).max().unwrap_or(0);
    let left_out =
        if config.settings.is_given("trailstore") { NUMBERS_LEFT_OUT_FOR_STORE } else { 1 };
    Writer::replace(&trail, trail_id, last + left_out)?;
    let mut writer = Writer::open(&trail, config.segment_bytes)?;
    writer.append(Record::Source(start))?;
    writer.sync()?;
    Ok(())
}

/// Says where the capture will go on, what else will happen, and which applies need a reload.
fn print(
    process: Process,
    position: &Position,
    plan: &str,
    applies_to_reload: &[u32],
    output: &mut Output,
) -> Result<()> {
    let mut text = format!("{process} will go on after {position}, and {plan}");
    let reload = reload_command(process.id, None);
    for apply in applies_to_reload {
        text += &format!(
            "\nApply {apply} had a table that was not complete. \
             Once the capture runs: {reload} apply={apply}"
        );
    }
    let result = json!({ "position": position, "applies_to_reload": applies_to_reload });
    output.result(&json_about(process, result), text)
}
