//! What `piste status` shows. The fields are those of its JSON.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use piste_home::Process;
use piste_model::{Position, Seq, SlotStatus, WarehouseUse};
use serde::Serialize;

use crate::activity::Activity;
use crate::report::{LastError, MergeStatus, SchemaChangeNote, TableCounts};
use crate::state::State;

/// The status of several processes.
#[derive(Serialize)]
pub struct Status {
    /// There is at least one process, and all are healthy.
    pub healthy: bool,
    pub processes: Vec<ProcessStatus>,
}

/// The status of one process. What does not apply to its kind is empty.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ProcessStatus {
    #[serde(flatten)]
    pub process: Process,
    /// The capture's name, which its applies share.
    pub name: Option<String>,
    pub state: State,
    /// It is working, and needs no operator.
    pub healthy: bool,
    /// The machine that it runs on, if that is not this home's.
    pub host: Option<String>,
    /// `None` unless it is running.
    pub pid: Option<u32>,
    /// How far it has come in the source's log.
    pub position: Option<Position>,
    pub position_time: Option<DateTime<Utc>>,
    /// Where the last run began.
    pub start_position: Option<Position>,
    pub start_position_time: Option<DateTime<Utc>>,
    /// The newest position that the capture has read.
    pub latest_position: Option<Position>,
    pub latest_position_time: Option<DateTime<Utc>>,
    /// How far it has come in the trail.
    pub sequence: Option<Seq>,
    /// The age of the oldest source transaction that may not have arrived.
    pub lag_seconds: Option<f64>,
    /// The part of the lag before the trail.
    pub source_lag_seconds: Option<f64>,
    /// The part of the lag after the trail.
    pub handling_lag_seconds: Option<f64>,
    pub rows_per_second: Option<f64>,
    /// The trail's changes that an apply has not written, or the rows that wait for a merge.
    pub backlog: Option<u64>,
    pub seconds_until_disk_full: Option<f64>,
    /// The time until the source may purge changes that the capture has not read.
    pub seconds_until_purge: Option<f64>,
    /// The database's server or account.
    pub server: Option<String>,
    pub port: Option<u16>,
    pub dbname: Option<String>,
    pub started: Option<DateTime<Utc>>,
    pub last_activity: Option<DateTime<Utc>>,
    /// An operator has stopped it, with `piste stop` or a signal.
    pub stopped_on_purpose: bool,
    /// How many attempts have failed in a row.
    pub failures: u32,
    /// It goes an hour after the process has recovered from it.
    pub last_error: Option<LastError>,
    /// The changes that it has handled since it started.
    pub activity: Activity,
    /// What it has used of a target that bills. Only `piste report` shows it.
    #[serde(skip)]
    pub warehouse: Option<WarehouseUse>,
    /// By table: when it last handled a change of it. Only the dashboard shows this and the next.
    #[serde(skip)]
    pub last_changes: BTreeMap<String, DateTime<Utc>>,
    #[serde(skip)]
    pub schema_changes: Vec<SchemaChangeNote>,
    /// The tables whose load has not ended.
    pub loads: Vec<TableLoad>,
    /// Why it is in its state.
    pub message: Option<String>,
    /// What needs an operator while the rest goes on. Any makes the process unhealthy.
    pub problems: Vec<String>,
    /// What is only worth knowing.
    pub notices: Vec<String>,
    pub suspended: Vec<SuspendedTable>,
    pub tables: BTreeMap<String, TableCounts>,
    /// The trail on the disk of a capture of this home.
    pub trail: Option<TrailStatus>,
    pub store: Option<StoreStatus>,
    /// The source's replication slot, as the capture or the supervisor last saw it.
    pub slot: Option<SlotStatus>,
    pub merges: Vec<MergeStatus>,
}

impl ProcessStatus {
    /// Names the process, with its host if that is another.
    pub fn label(&self) -> String {
        match &self.host {
            Some(host) => format!("{} on {host}", self.process),
            None => self.process.to_string(),
        }
    }
}

/// A table whose load has not ended. Only a capture knows its progress.
#[derive(Clone, Debug, Serialize)]
pub struct TableLoad {
    pub table: String,
    /// The rows that have been read.
    pub rows: Option<u64>,
    pub estimated_rows: Option<u64>,
    /// How long the rest takes to read, at the rate so far.
    pub seconds_left: Option<u64>,
    /// What it waits for in the source.
    pub waits_for: Option<String>,
}

/// A table that an apply has stopped writing.
#[derive(Clone, Debug, Serialize)]
pub struct SuspendedTable {
    pub table: String,
    pub reason: String,
    /// An operator has resumed it, and it is catching up.
    pub resuming: bool,
}

/// The disk space that a capture's trail takes.
#[derive(Clone, Debug, Serialize)]
pub struct TrailStatus {
    pub bytes: u64,
    pub files: usize,
    pub free_bytes: u64,
    /// Who keeps the oldest files from being deleted.
    pub held_by: Option<String>,
}

/// The space that a capture's trail takes in its store.
#[derive(Clone, Debug, Serialize)]
pub struct StoreStatus {
    pub url: String,
    pub bytes: u64,
    pub files: usize,
    /// Who keeps the oldest files from being deleted.
    pub held_by: Option<String>,
}
