//! `reset` has an apply go on at, or after, a position in the source's log.

use piste_home::{Home, ProcessKind, RequestKind};
use piste_model::{Checkpoint, Error, Position, Result};
use piste_ops::output::Output;
use serde_json::json;

use crate::hosts::view_of_own_apply;
use crate::parameters::Parameters;
use crate::results::json_about;

pub fn run(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&["process", "id", "lsn", "skip"])?;
    let lsn: Position =
        parameters.take_parsed("lsn")?.ok_or_else(|| Error::usage("lsn is missing"))?;
    let skip = parameters.take_switch("skip")?;
    let process = parameters.take_prepared(home, ProcessKind::Apply)?;
    let home = &view_of_own_apply(home, process)?;

    let config = home.apply_config(process.id)?;
    let capture = home.capture_named(&config.capture_name)?;
    let trail = home.trail(capture);
    let Some(end) = trail.end()? else {
        return Err(Error::config("its capture has not written a trail yet"));
    };
    let newest = trail.state(&end)?.point.unwrap_or_default().position;
    let is_of_another_source_type = lsn.0.len() != newest.0.len();
    if lsn > newest || is_of_another_source_type {
        let problem = format!("lsn: the trail has not reached {lsn}; it ends at {newest}");
        return Err(Error::config(problem));
    }

    // This is only a trial, to fail early. The apply does the same from the target's checkpoint.
    let from = if skip { lsn.just_after() } else { lsn.clone() };
    let skipped = skip.then(|| lsn.clone());
    let mut checkpoint = home.checkpoint(process.id)?.unwrap_or(Checkpoint::start(end.trail));
    piste_apply_loop::reset(
        &trail,
        &end,
        &config.write_modes,
        &mut checkpoint,
        &from,
        skipped.as_ref(),
    )?;

    home.request(process, RequestKind::Reset { from, skipped })?;
    let preposition = if skip { "after" } else { "at" };
    let text = format!("Asked {process} to go on {preposition} {lsn}");
    output.result(&json_about(process, json!({ "lsn": lsn, "skip": skip })), text)
}
