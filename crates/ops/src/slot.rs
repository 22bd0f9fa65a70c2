//! Keeps the status of a capture's replication slot while the capture is not running.
//!
//! That is when the slot holds back the most WAL, so the supervisor looks at it then.

use std::path::PathBuf;

use chrono::{DateTime, Utc};
use piste_home::{Home, Process, read_json, write_json};
use piste_model::{Result, SlotStatus};
use serde::{Deserialize, Serialize};

use crate::report::Report;

/// A capture's `slot.json`: what the supervisor found in the source, and when.
#[derive(Serialize, Deserialize)]
struct SlotObservation {
    time: DateTime<Utc>,
    slot: Option<SlotStatus>,
}

fn slot_file(home: &Home, capture: Process) -> PathBuf {
    home.state_directory(capture).join("slot.json")
}

/// Stores what the source says of the capture's slot now. `None` means that it has no such slot.
pub fn save_slot_status(home: &Home, capture: Process, slot: Option<SlotStatus>) -> Result<()> {
    write_json(&slot_file(home, capture), &SlotObservation { time: Utc::now(), slot })
}

/// The slot as the supervisor or the capture has seen it, whichever is newer.
pub(crate) fn latest_slot_status(
    home: &Home,
    capture: Process,
    report: &Report,
) -> Result<Option<SlotStatus>> {
    match read_json::<SlotObservation>(&slot_file(home, capture))? {
        Some(observation) if observation.time > report.written_at => Ok(observation.slot),
        _ => Ok(report.slot.clone()),
    }
}
