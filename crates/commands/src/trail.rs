//! `trail list`, `trail verify` and `trail dump` look into a capture's trail.

use piste_home::{Home, ProcessKind};
use piste_model::{Error, Result, Seq};
use piste_ops::output::{Output, table};
use piste_trail::{End, Record, Trail};
use serde_json::json;

use crate::hosts::find_capture;
use crate::parameters::Parameters;
use crate::trail_dump::dump_entry;

/// The parameters that say whose trail is meant.
const SELECTORS: [&str; 4] = ["process", "id", "name", "capturename"];

/// Lists the trail's segment files.
pub fn list(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&SELECTORS)?;
    let (trail, end) = open(home, parameters)?;
    let segments = trail.segments(&end)?;
    let mut results = Vec::new();
    let mut rows = Vec::new();
    for (index, segment) in segments.iter().enumerate() {
        let file = segment.path.display().to_string();
        let bytes = trail.segment_size(segment.number)?.unwrap_or(0);
        let last_seq = match segments.get(index + 1) {
            Some(next) => next.first_seq - 1,
            None => end.seq,
        };
        results.push(json!({
            "file": file,
            "bytes": bytes,
            "first_seq": segment.first_seq,
            "last_seq": last_seq,
            "created": segment.created,
        }));
        rows.push([
            file,
            bytes.to_string(),
            segment.first_seq.to_string(),
            last_seq.to_string(),
            segment.created.format("%F %T").to_string(),
        ]);
    }
    let result = json!({ "trail": end.trail, "last_seq": end.seq, "segments": results });
    output.result(&result, table(["FILE", "BYTES", "FIRST", "LAST", "CREATED (UTC)"], rows))
}

/// Reads the whole trail, which checks every frame, and counts what it holds.
pub fn verify(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&SELECTORS)?;
    let (trail, end) = open(home, parameters)?;
    let mut reader = trail.read_all(&end)?;
    let first_seq = reader.seq() + 1;
    let last_seq = end.seq;
    let mut change_count = 0;
    let mut load_rows = 0;
    while let Some(entry) = reader.next(|_| true)? {
        match entry.record {
            Record::Changes(changes) => change_count += changes.count(),
            Record::LoadRows(_, rows) => load_rows += rows.len(),
            _ => {}
        }
    }
    let result = json!({
        "first_seq": first_seq,
        "last_seq": last_seq,
        "changes": change_count,
        "load_rows": load_rows,
    });
    let text = format!(
        "The trail is whole: sequence numbers {first_seq} to {last_seq}, \
         {change_count} changes, {load_rows} load rows"
    );
    output.result(&result, text)
}

/// Prints each record, row and change as a line of JSON.
pub fn dump(home: &Home, mut parameters: Parameters, output: &mut Output) -> Result<()> {
    parameters.allow_only(&[&SELECTORS[..], &["from"]].concat())?;
    let from: Option<Seq> = parameters.take_number("from")?;
    let (trail, end) = open(home, parameters)?;
    let mut reader = match from {
        Some(from) => trail.read_after(&end, from.saturating_sub(1).min(end.seq))?,
        None => trail.read_all(&end)?,
    };
    while let Some(entry) = reader.next(|_| true)? {
        dump_entry(&reader, entry, output)?;
    }
    Ok(())
}

/// The trail that the parameters name, or else the only one, and its end.
fn open(home: &Home, mut parameters: Parameters) -> Result<(Trail, End)> {
    if parameters.take_process_kind()? == Some(ProcessKind::Apply) {
        return Err(Error::usage("a trail belongs to a capture: give its id or name"));
    }
    let name = parameters.take("name").or(parameters.take("capturename"));
    let id = parameters.take_number("id")?;
    if id.is_some() && name.is_some() {
        return Err(Error::usage("give id or name, not both"));
    }
    let (view, capture) = find_capture(home, id, name.as_deref())?;
    let trail = view.trail(capture.id);
    match trail.end()? {
        Some(end) => Ok((trail, end)),
        None => Err(Error::config(format!("{capture} has not written a trail yet"))),
    }
}
