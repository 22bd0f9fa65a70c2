//! The content of the status file, in which a worker says what only it can know.

use std::collections::BTreeMap;

use chrono::{DateTime, TimeDelta, Utc};
use piste_model::{SlotStatus, SourcePoint, TableId, WarehouseUse};
use serde::{Deserialize, Serialize};

use crate::activity::Activity;

/// What a worker says that it is doing. Readers turn this into a [`crate::State`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Starting,
    Running,
    /// Alive, but something outside keeps it from making progress.
    Stalled,
    Retrying,
    Stopped,
    Failed,
}

/// A worker's `status.json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    pub(crate) pid: u32,
    #[serde(rename = "written")]
    pub(crate) written_at: DateTime<Utc>,
    pub(crate) phase: Phase,
    /// Why it is in that phase.
    pub(crate) message: Option<String>,
    /// The capture's last poll found nothing left to read.
    pub(crate) caught_up: bool,
    /// When a poll last found nothing left to read.
    pub(crate) caught_up_at: Option<DateTime<Utc>>,
    /// The loads that the capture is running.
    pub(crate) loads: BTreeMap<TableId, LoadStatus>,
    /// What needs an operator while the rest goes on.
    pub(crate) problems: Vec<String>,
    /// What is only worth knowing.
    pub(crate) notices: Vec<String>,
    pub(crate) tables: BTreeMap<String, TableCounts>,
    /// For how many seconds the source keeps unread changes.
    pub(crate) source_retention: Option<u64>,
    /// By how many seconds the source's clock is ahead of the capture's.
    pub(crate) source_clock_lead: i64,
    /// The replication slot, as the capture last saw it.
    pub(crate) slot: Option<SlotStatus>,
    pub(crate) merges: Vec<MergeStatus>,
    pub(crate) started: Option<DateTime<Utc>>,
    /// Where in the source's log this run began.
    pub(crate) start_point: Option<SourcePoint>,
    /// When some work last succeeded.
    pub(crate) active_at: DateTime<Utc>,
    /// How many attempts have failed since `active_at`.
    pub(crate) failures: u32,
    pub(crate) last_error: Option<LastError>,
    pub(crate) activity: Activity,
    /// By table: when it last handled a change of it, in this run or an earlier one.
    pub(crate) last_changes: BTreeMap<String, DateTime<Utc>>,
    /// The last of those that the capture has followed, oldest first.
    pub(crate) schema_changes: Vec<SchemaChangeNote>,
    pub(crate) warehouse: Option<WarehouseUse>,
    pub(crate) rows_per_second: u64,
    pub(crate) seconds_until_disk_full: Option<u64>,
    /// Why it cannot use the trail's store just now.
    pub(crate) store_trouble: Option<String>,
    /// Why a capture cannot delete old files from its store.
    pub(crate) cleanup_trouble: Option<String>,
    /// Since when a capture's disk has had changes that its store lacks, if that is some seconds.
    pub(crate) unstored_since: Option<DateTime<Utc>>,
    /// The [`boot_id`] at the time, if a signal has stopped the worker. A shutdown sends signals
    /// too, so the stop counts as deliberate only until the machine boots again.
    #[serde(rename = "signalled_in")]
    pub(crate) signalled_in_boot: Option<String>,
}

impl Report {
    /// Has it stand for this moment. A worker elsewhere reports a change at once, and otherwise
    /// only now and then.
    pub(crate) fn bring_forward(&mut self, now: DateTime<Utc>) {
        let age = now - self.written_at;
        self.written_at = now;
        if self.caught_up {
            self.caught_up_at = self.caught_up_at.map(|time| time + age);
        }
    }

    /// The time that this machine's clock showed when the source's showed `time`.
    pub(crate) fn on_own_clock(&self, time: DateTime<Utc>) -> DateTime<Utc> {
        let lead = TimeDelta::try_seconds(self.source_clock_lead);
        lead.and_then(|lead| time.checked_sub_signed(lead)).unwrap_or(time)
    }
}

/// One table's load, as far as the trail does not show it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LoadStatus {
    pub(crate) estimated_rows: u64,
    pub(crate) seconds_left: Option<u64>,
    /// What it waits for in the source, and since when.
    pub(crate) waiting: Option<(String, DateTime<Utc>)>,
}

/// DDL that a capture has followed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchemaChangeNote {
    /// When the capture met it.
    pub time: DateTime<Utc>,
    pub table: String,
    /// What has changed, in words.
    pub change: String,
}

/// The latest error of a worker, which is kept for a while after it has recovered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastError {
    pub time: DateTime<Utc>,
    pub message: String,
    /// When work first succeeded again.
    #[serde(default)]
    pub recovered: Option<DateTime<Utc>>,
}

/// A staging table, as the merge controller last saw it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MergeStatus {
    pub table: String,
    /// The rows that wait for a merge. `None` if the table has no stream.
    pub pending_rows: Option<u64>,
    /// The time of the last merge, in UTC.
    pub last_merge: Option<String>,
    pub suspended: bool,
    /// Its task's schedule, as Snowflake has it.
    #[serde(default)]
    pub schedule: Option<String>,
}

/// How an apply has written a table's rows since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableCounts {
    pub bulk: u64,
    pub row_by_row: u64,
    /// The rows that went one by one, by reason.
    pub fallbacks: BTreeMap<String, u64>,
}

/// A text that changes each time that the machine boots. Empty where the system has none.
pub(crate) fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}
