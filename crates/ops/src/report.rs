//! The status file, in which a worker says what only it can know.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use piste_home::{read_json, write_json};
use piste_model::{SlotStatus, SourcePoint, TableId};
use serde::{Deserialize, Serialize};

use crate::activity::{Activity, Trend};

/// An unchanged report is written again this often, to show that the worker is alive.
const HEARTBEAT: TimeDelta = TimeDelta::seconds(5);
const RATE_WINDOW: Duration = Duration::from_secs(10);
const DISK_WINDOW: Duration = Duration::from_secs(600);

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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LoadStatus {
    pub(crate) estimated_rows: u64,
    /// What it waits for in the source, and since when.
    pub(crate) waiting: Option<(String, DateTime<Utc>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Report {
    pub(crate) pid: u32,
    pub(crate) written: DateTime<Utc>,
    pub(crate) phase: Phase,
    pub(crate) message: Option<String>,
    /// The capture's last poll found nothing left to read.
    pub(crate) caught_up: bool,
    /// When that was last so.
    pub(crate) caught_up_at: Option<DateTime<Utc>>,
    pub(crate) loads: BTreeMap<TableId, LoadStatus>,
    /// What needs an operator while the rest goes on, and what is only worth knowing.
    pub(crate) problems: Vec<String>,
    pub(crate) notices: Vec<String>,
    pub(crate) tables: BTreeMap<String, TableCounts>,
    /// For how many seconds the source keeps unread changes.
    pub(crate) source_retention: Option<u64>,
    /// As the capture last saw it.
    pub(crate) slot: Option<SlotStatus>,
    pub(crate) merges: Vec<MergeStatus>,
    pub(crate) started: Option<DateTime<Utc>>,
    pub(crate) start_point: Option<SourcePoint>,
    /// When some work last succeeded.
    pub(crate) active_at: DateTime<Utc>,
    /// Since then.
    pub(crate) failures: u32,
    pub(crate) last_error: Option<LastError>,
    pub(crate) activity: Activity,
    pub(crate) rows_per_second: u64,
    pub(crate) seconds_until_disk_full: Option<u64>,
    /// If a signal has stopped it: the machine's boot, since a shutdown sends signals too.
    pub(crate) signalled_in: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastError {
    pub time: DateTime<Utc>,
    pub message: String,
}

pub(crate) fn boot() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

/// A staging table, as the merge controller last saw it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MergeStatus {
    pub table: String,
    /// Absent if it has no stream.
    pub pending_rows: Option<u64>,
    /// In UTC.
    pub last_merge: Option<String>,
    pub suspended: bool,
}

/// How an apply has written a table's rows since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableCounts {
    pub bulk: u64,
    pub row_by_row: u64,
    /// The rows that went one by one, by reason.
    pub fallbacks: BTreeMap<String, u64>,
}

#[derive(Default)]
struct Shared {
    report: Report,
    on_disk: Report,
    rows: Trend,
    spare_bytes: Trend,
}

#[derive(Clone)]
pub struct Reporter {
    path: PathBuf,
    shared: Arc<Mutex<Shared>>,
    writing: Arc<Mutex<()>>,
}

impl Reporter {
    pub(crate) fn new(path: PathBuf) -> Self {
        let Report { caught_up_at, last_error, source_retention, slot, .. } =
            read_json(&path).ok().flatten().unwrap_or_default();
        let (pid, now) = (std::process::id(), Utc::now());
        let report = Report {
            pid,
            caught_up_at,
            last_error,
            source_retention,
            slot,
            started: Some(now),
            active_at: now,
            ..Report::default()
        };
        let shared = Arc::new(Mutex::new(Shared { report, ..Shared::default() }));
        Self { path, shared, writing: Arc::default() }
    }

    fn with<T>(&self, change: impl FnOnce(&mut Shared) -> T) -> T {
        change(&mut self.shared.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Sets the phase, and says whether that or the message is news.
    pub fn set_phase(&self, phase: Phase, message: Option<String>) -> bool {
        self.with(|Shared { report, .. }| {
            let news = (report.phase, &report.message) != (phase, &message);
            if let Some(message) = message.clone().filter(|_| news && phase != Phase::Starting) {
                report.last_error = Some(LastError { time: Utc::now(), message });
            }
            (report.phase, report.message) = (phase, message);
            report.caught_up &= phase == Phase::Running;
            news
        })
    }

    /// Some work has succeeded, so earlier failures no longer count.
    pub fn progressed(&self) {
        self.set_phase(Phase::Running, None);
        self.with(|Shared { report, .. }| (report.active_at, report.failures) = (Utc::now(), 0));
    }

    /// Returns how many failures there have been in a row.
    pub(crate) fn failed(&self) -> u32 {
        self.with(|Shared { report, .. }| {
            report.failures += 1;
            report.failures
        })
    }

    pub(crate) fn signalled(&self) {
        self.with(|shared| shared.report.signalled_in = Some(boot()));
    }

    pub fn record(&self, count: impl FnOnce(&mut Activity)) {
        self.with(|shared| count(&mut shared.report.activity));
    }

    /// How much the capture may still write before it has to pause.
    pub fn set_spare_bytes(&self, bytes: u64) {
        self.with(|Shared { report, spare_bytes, .. }| {
            let shrinking = spare_bytes.slope(bytes, DISK_WINDOW).filter(|&slope| slope < 0.0);
            report.seconds_until_disk_full = shrinking.map(|slope| (bytes as f64 / -slope) as u64);
        });
    }

    /// Only the first counts: a retry is no new start.
    pub fn starts_at(&self, point: Option<SourcePoint>) {
        self.with(|Shared { report, .. }| report.start_point = report.start_point.take().or(point));
    }

    pub fn set_caught_up(&self, caught_up: bool) {
        self.with(|Shared { report, .. }| {
            (report.caught_up, report.active_at) = (caught_up, Utc::now());
            report.caught_up_at = caught_up.then(Utc::now).or(report.caught_up_at);
        });
    }

    /// Logs those that are news.
    pub fn set_findings(&self, problems: Vec<String>, notices: Vec<String>) {
        self.with(|Shared { report, .. }| {
            problems
                .iter()
                .filter(|new| !report.problems.contains(new))
                .for_each(|new| tracing::error!("{new}"));
            notices
                .iter()
                .filter(|new| !report.notices.contains(new))
                .for_each(|new| tracing::warn!("{new}"));
            (report.problems, report.notices) = (problems, notices);
        });
    }

    pub fn set_merges(&self, merges: Vec<MergeStatus>) {
        self.with(|shared| shared.report.merges = merges);
    }

    /// How the source keeps unread changes: for a time, or for a slot. `None` changes nothing.
    pub fn set_source_log(&self, retention: Option<Duration>, slot: Option<SlotStatus>) {
        self.with(|Shared { report, .. }| {
            report.source_retention =
                retention.map(|time| time.as_secs()).or(report.source_retention);
            report.slot = slot.or(report.slot.take());
        });
    }

    /// Counts committed rows, which went in bulk unless there is a `fallback` reason.
    pub fn count(&self, table: String, rows: u64, fallback: Option<String>) {
        self.with(|shared| {
            let counts = shared.report.tables.entry(table).or_default();
            *(if fallback.is_some() { &mut counts.row_by_row } else { &mut counts.bulk }) += rows;
            fallback
                .into_iter()
                .for_each(|reason| *counts.fallbacks.entry(reason).or_default() += rows);
        });
    }

    pub fn set_load_estimate(&self, table: TableId, rows: u64) {
        self.with(|shared| shared.report.loads.entry(table).or_default().estimated_rows = rows);
    }

    /// One wait that follows another counts from the start of the first.
    pub fn set_load_wait(&self, table: TableId, reason: Option<String>) {
        self.with(|shared| {
            let load = shared.report.loads.entry(table).or_default();
            let since = load.waiting.as_ref().map_or_else(Utc::now, |(_, since)| *since);
            load.waiting = reason.map(|reason| (reason, since));
        });
    }

    pub fn forget_load(&self, table: TableId) {
        self.with(|shared| shared.report.loads.remove(&table));
    }

    pub(crate) async fn keep_writing(self) {
        let write = |reporter: Self| tokio::task::spawn_blocking(move || reporter.write());
        while write(self.clone()).await.is_ok() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Writes the file if it is out of date. Replication goes on without it.
    pub(crate) fn write(&self) {
        let _one_at_a_time = self.writing.lock();
        let due = self.with(|Shared { report, on_disk, rows, .. }| {
            report.rows_per_second =
                rows.slope(report.activity.rows(), RATE_WINDOW).unwrap_or(0.0).ceil() as u64;
            // A later poll with the same outcome is no news.
            (on_disk.caught_up_at, on_disk.active_at) = (report.caught_up_at, report.active_at);
            on_disk.seconds_until_disk_full = report.seconds_until_disk_full;
            (report != on_disk || Utc::now() - on_disk.written > HEARTBEAT).then(|| {
                report.written = Utc::now();
                on_disk.clone_from(report);
                report.clone()
            })
        });
        if let Some(Err(error)) = due.map(|report| write_json(&self.path, &report)) {
            tracing::warn!("{error}");
        }
    }
}
