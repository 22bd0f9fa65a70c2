//! The state of a capture's replication slot while the capture is not running.
//!
//! That is when the slot holds back the most WAL, so the supervisor looks at it then.

use std::path::PathBuf;

use chrono::{DateTime, Utc};
use piste_home::{Home, Process, read_json, write_json};
use piste_model::{Result, SlotStatus};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct Observation {
    time: DateTime<Utc>,
    slot: Option<SlotStatus>,
}

fn path(home: &Home, capture: Process) -> PathBuf {
    home.state_directory(capture).join("slot.json")
}

pub fn note_slot(home: &Home, capture: Process, slot: Option<SlotStatus>) -> Result<()> {
    write_json(&path(home, capture), &Observation { time: Utc::now(), slot })
}

/// What the supervisor has seen, if that is newer than what the capture has reported.
pub(crate) fn latest(
    home: &Home,
    capture: Process,
    report: &crate::report::Report,
) -> Result<Option<SlotStatus>> {
    let observation = read_json::<Observation>(&path(home, capture))?;
    let newer = observation.filter(|observation| observation.time > report.written);
    Ok(newer.map_or_else(|| report.slot.clone(), |observation| observation.slot))
}
