//! Collects what a worker has to report, and keeps its status file up to date.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Utc};
use piste_home::{read_json, write_json};
use piste_model::{SentStatement, SlotStatus, SourcePoint, TableId};

use crate::activity::Activity;
use crate::report::{LastError, MergeStatus, Phase, Report, SchemaChangeNote, boot_id};
use crate::trend::Trend;

/// A changed report is written within this time.
const WRITE_INTERVAL: Duration = Duration::from_millis(200);
/// An unchanged report is written again this often, to show that the worker is alive.
const HEARTBEAT: TimeDelta = TimeDelta::seconds(5);
/// The time over which the rate of rows is measured.
const RATE_WINDOW: Duration = Duration::from_secs(10);
/// The time over which the trail's growth is measured.
const DISK_WINDOW: Duration = Duration::from_secs(600);
/// The trail grows and is cleaned up a file at a time, so a shorter measurement says nothing.
const MIN_DISK_SPAN: Duration = Duration::from_secs(60);
/// An idle trail grows a little too, and a longer time is no estimate.
const MAX_DISK_ESTIMATE_SECONDS: f64 = 30.0 * 86_400.0;
/// Changes that reach the store within this time are not reported as waiting for it.
const USUAL_UPLOAD_TIME: TimeDelta = TimeDelta::seconds(2);
const MAX_SCHEMA_CHANGES: usize = 50;
/// A table that has not changed for this long may be gone, and is forgotten at the next start.
const MAX_LAST_CHANGE_AGE: TimeDelta = TimeDelta::days(90);

/// What the clones of a [`Reporter`] share.
#[derive(Default)]
struct ReporterState {
    report: Report,
    last_written: Report,
    rows: Trend,
    trail_bytes: Trend,
    /// By the task that has met it.
    store_troubles: BTreeMap<&'static str, String>,
    unstored_since: Option<DateTime<Utc>>,
}

impl ReporterState {
    /// The report to write, if it has changed or a heartbeat is due. It then counts as written.
    fn take_due_report(&mut self, now: DateTime<Utc>) -> Option<Report> {
        self.rows.record(Instant::now(), self.report.activity.rows(), RATE_WINDOW);
        self.report.rows_per_second = self.rows.slope().unwrap_or(0.0).ceil() as u64;
        self.report.unstored_since =
            self.unstored_since.filter(|&since| now - since > USUAL_UPLOAD_TIME);

        // These change with every poll, even one with the same outcome, so they cause no write.
        self.last_written.caught_up_at = self.report.caught_up_at;
        self.last_written.active_at = self.report.active_at;
        self.last_written.seconds_until_disk_full = self.report.seconds_until_disk_full;

        let has_changed = self.report != self.last_written;
        let heartbeat_is_due = now - self.last_written.written_at > HEARTBEAT;
        if !has_changed && !heartbeat_is_due {
            return None;
        }
        for (table, counts) in &self.report.activity.0 {
            if self.last_written.activity.0.get(table).copied().unwrap_or_default() != *counts {
                self.report.last_changes.insert(table.clone(), now);
            }
        }
        self.report.written_at = now;
        self.last_written.clone_from(&self.report);
        Some(self.report.clone())
    }
}

/// A worker's handle on its status file. Its methods change memory, and a task does the writing.
#[derive(Clone)]
pub struct Reporter {
    path: PathBuf,
    state: Arc<Mutex<ReporterState>>,
    /// Held during a write, so that an older report never replaces a newer one.
    writing: Arc<Mutex<()>>,
}

impl Reporter {
    /// Starts a new report, with those facts from the last run's that are still true.
    pub(crate) fn new(path: PathBuf) -> Self {
        let mut previous: Report = read_json(&path).ok().flatten().unwrap_or_default();
        let now = Utc::now();
        previous.last_changes.retain(|_, time| now - *time < MAX_LAST_CHANGE_AGE);
        let report = Report {
            pid: std::process::id(),
            caught_up_at: previous.caught_up_at,
            last_error: previous.last_error,
            last_changes: previous.last_changes,
            schema_changes: previous.schema_changes,
            source_retention: previous.source_retention,
            slot: previous.slot,
            started: Some(now),
            active_at: now,
            ..Report::default()
        };
        let state = ReporterState { report, ..ReporterState::default() };
        Self { path, state: Arc::new(Mutex::new(state)), writing: Arc::default() }
    }

    fn lock(&self) -> MutexGuard<'_, ReporterState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sets the phase and its reason. Returns whether either has changed.
    pub fn set_phase(&self, phase: Phase, message: Option<String>) -> bool {
        let report = &mut self.lock().report;
        let has_changed = report.phase != phase || report.message != message;
        if has_changed
            && phase != Phase::Starting
            && let Some(message) = &message
        {
            report.last_error =
                Some(LastError { time: Utc::now(), message: message.clone(), recovered: None });
        }
        report.phase = phase;
        report.message = message;
        if phase != Phase::Running {
            report.caught_up = false;
        }
        has_changed
    }

    /// Records that some work has succeeded, so that earlier failures no longer count.
    pub fn progressed(&self) {
        self.set_phase(Phase::Running, None);
        let report = &mut self.lock().report;
        report.active_at = Utc::now();
        report.failures = 0;
        if let Some(error) = &mut report.last_error {
            error.recovered.get_or_insert(report.active_at);
        }
    }

    /// Counts a failed attempt, and returns how many there have been in a row.
    pub(crate) fn count_failure(&self) -> u32 {
        let report = &mut self.lock().report;
        report.failures += 1;
        report.failures
    }

    pub(crate) fn set_stopped_by_signal(&self) {
        self.lock().report.signalled_in_boot = Some(boot_id());
    }

    /// Lets `count` add to the counts of changes per table.
    pub fn record(&self, count: impl FnOnce(&mut Activity)) {
        count(&mut self.lock().report.activity);
    }

    /// Notes DDL that the capture follows. After a retry it may be the same as last time.
    pub fn note_schema_change(&self, table: String, change: String) {
        let notes = &mut self.lock().report.schema_changes;
        let latest = notes.iter().rfind(|note| note.table == table);
        if latest.is_none_or(|latest| latest.change != change) {
            notes.push(SchemaChangeNote { time: Utc::now(), table, change });
            notes.drain(..notes.len().saturating_sub(MAX_SCHEMA_CHANGES));
        }
    }

    /// Counts a statement for which the target bills.
    pub fn count_statement(&self, statement: SentStatement) {
        self.lock().report.warehouse.get_or_insert_default().add(statement);
    }

    /// Records how much the capture may still write before it has to pause, and estimates when
    /// that will be by the growth of its own trail.
    pub fn set_spare_bytes(&self, bytes: u64) {
        let mut state = self.lock();
        let growth = state.trail_bytes.slope_over(MIN_DISK_SPAN).filter(|&growth| growth > 0.0);
        let seconds_left = growth.map(|growth| bytes as f64 / growth);
        state.report.seconds_until_disk_full = seconds_left
            .filter(|&seconds| seconds < MAX_DISK_ESTIMATE_SECONDS)
            .map(|seconds| seconds as u64);
    }

    pub(crate) fn note_trail_bytes(&self, now: Instant, bytes: u64) {
        self.lock().trail_bytes.record(now, bytes, DISK_WINDOW);
    }

    /// Records where this run begins. Only the first point counts: a retry is no new start.
    pub fn starts_at(&self, point: Option<SourcePoint>) {
        let report = &mut self.lock().report;
        if report.start_point.is_none() {
            report.start_point = point;
        }
    }

    /// Records a poll of the source, and whether it left nothing to read.
    pub fn set_caught_up(&self, caught_up: bool) {
        let report = &mut self.lock().report;
        report.caught_up = caught_up;
        report.active_at = Utc::now();
        if caught_up {
            report.caught_up_at = Some(report.active_at);
        }
    }

    /// Replaces the problems and notices, and logs those that are new.
    pub fn set_findings(&self, problems: Vec<String>, notices: Vec<String>) {
        let report = &mut self.lock().report;
        for problem in &problems {
            if !report.problems.contains(problem) {
                tracing::error!("{problem}");
            }
        }
        for notice in &notices {
            if !report.notices.contains(notice) {
                tracing::warn!("{notice}");
            }
        }
        report.problems = problems;
        report.notices = notices;
    }

    /// Records why one of the worker's tasks cannot use the store, or with `None` that it can. Logs
    /// the start and the end of an outage.
    pub fn set_store_trouble(&self, task: &'static str, trouble: Option<String>) {
        let mut state = self.lock();
        match trouble {
            Some(trouble) => state.store_troubles.insert(task, trouble),
            None => state.store_troubles.remove(task),
        };
        let first = state.store_troubles.values().next().cloned();
        match (&state.report.store_trouble, &first) {
            (None, Some(trouble)) => tracing::warn!("{trouble}"),
            (Some(_), None) => tracing::info!("the store can be used again"),
            _ => {}
        }
        state.report.store_trouble = first;
    }

    /// Records why a capture cannot delete old files, or with `None` that it can.
    pub fn set_cleanup_trouble(&self, trouble: Option<String>) {
        let report = &mut self.lock().report;
        if let Some(trouble) = trouble.as_ref().filter(|_| report.cleanup_trouble.is_none()) {
            tracing::error!("{trouble}");
        }
        report.cleanup_trouble = trouble;
    }

    /// Records that the capture's disk has changes that the store lacks, unless it has had some.
    pub fn note_unstored(&self) {
        self.lock().unstored_since.get_or_insert_with(Utc::now);
    }

    /// Records that the store has all that the capture had at this time. `None` means now.
    pub fn set_stored_until(&self, time: Option<DateTime<Utc>>) {
        self.lock().unstored_since = time;
    }

    pub fn set_merges(&self, merges: Vec<MergeStatus>) {
        self.lock().report.merges = merges;
    }

    /// Records how the source keeps unread changes: for a time, or for a replication slot.
    /// `None` changes nothing.
    pub fn set_source_log(&self, retention: Option<Duration>, slot: Option<SlotStatus>) {
        let report = &mut self.lock().report;
        if let Some(retention) = retention {
            report.source_retention = Some(retention.as_secs());
        }
        if slot.is_some() {
            report.slot = slot;
        }
    }

    /// Records how far the source's clock is ahead of this machine's, in whole seconds. Less than
    /// that cannot be told from the time that asking takes.
    pub fn set_source_clock_lead(&self, lead: TimeDelta) {
        self.lock().report.source_clock_lead = (lead.as_seconds_f64()).round() as i64;
    }

    /// Counts committed rows, which went in bulk unless there is a `fallback` reason.
    pub fn count(&self, table: String, rows: u64, fallback: Option<String>) {
        let report = &mut self.lock().report;
        let counts = report.tables.entry(table).or_default();
        match fallback {
            Some(reason) => {
                counts.row_by_row += rows;
                *counts.fallbacks.entry(reason).or_default() += rows;
            }
            None => counts.bulk += rows,
        }
    }

    pub fn set_load_estimate(&self, table: TableId, rows: u64) {
        self.lock().report.loads.entry(table).or_default().estimated_rows = rows;
    }

    pub fn set_load_time_left(&self, table: TableId, time: Option<Duration>) {
        self.lock().report.loads.entry(table).or_default().seconds_left =
            time.map(|time| time.as_secs());
    }

    /// Records what a load waits for in the source, or with `None` that it goes on. A wait that
    /// follows another counts from the start of the first.
    pub fn set_load_wait(&self, table: TableId, reason: Option<String>) {
        let report = &mut self.lock().report;
        let load = report.loads.entry(table).or_default();
        let since = match &load.waiting {
            Some((_, since)) => *since,
            None => Utc::now(),
        };
        load.waiting = reason.map(|reason| (reason, since));
    }

    pub fn forget_load(&self, table: TableId) {
        self.lock().report.loads.remove(&table);
    }

    /// Keeps the file up to date until the runtime shuts down.
    pub(crate) async fn keep_writing(self) {
        loop {
            let reporter = self.clone();
            if tokio::task::spawn_blocking(move || reporter.write()).await.is_err() {
                return;
            }
            tokio::time::sleep(WRITE_INTERVAL).await;
        }
    }

    /// Writes the file if it is out of date. If that fails, replication goes on without it.
    pub(crate) fn write(&self) {
        let _one_at_a_time = self.writing.lock();
        let Some(report) = self.lock().take_due_report(Utc::now()) else { return };
        if let Err(error) = write_json(&self.path, &report) {
            tracing::warn!("{error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reporter() -> Reporter {
        Reporter { path: PathBuf::new(), state: Arc::default(), writing: Arc::default() }
    }

    #[test]
    fn a_report_is_written_when_it_changes_and_at_each_heartbeat() {
        let reporter = reporter();
        let start = Utc::now();
        let is_due_after = |seconds| {
            reporter.lock().take_due_report(start + TimeDelta::seconds(seconds)).is_some()
        };

        reporter.set_caught_up(true);
        assert!(is_due_after(0));
        reporter.set_caught_up(true);
        assert!(!is_due_after(1));
        reporter.set_caught_up(false);
        assert!(is_due_after(2));
        assert!(!is_due_after(7));
        assert!(is_due_after(8));
    }

    #[test]
    fn the_last_error_outlives_the_recovery() {
        let reporter = reporter();
        assert!(reporter.set_phase(Phase::Retrying, Some("refused".into())));
        assert!(!reporter.set_phase(Phase::Retrying, Some("refused".into())));
        assert_eq!(reporter.count_failure(), 1);
        reporter.set_phase(Phase::Starting, Some("waiting for the trail".into()));
        reporter.progressed();

        let report = &reporter.lock().report;
        assert_eq!(report.failures, 0);
        assert_eq!(report.message, None);
        let error = report.last_error.as_ref().unwrap();
        assert_eq!((error.message.as_str(), error.recovered), ("refused", Some(report.active_at)));
    }

    #[test]
    fn the_disk_lasts_by_the_trails_growth_whatever_others_write() {
        let reporter = reporter();
        let start = Instant::now();
        let seconds_left = |second, trail_bytes, spare_bytes| {
            reporter.note_trail_bytes(start + Duration::from_secs(second), trail_bytes);
            reporter.set_spare_bytes(spare_bytes);
            reporter.lock().report.seconds_until_disk_full
        };
        assert_eq!(seconds_left(0, 500, 9_000_000), None);
        assert_eq!(seconds_left(100, 500, 5_000), None);
        assert_eq!(seconds_left(200, 2_500, 3_000), Some(300));
    }
}
