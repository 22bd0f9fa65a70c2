//! Collects what a worker has to report, and keeps its status file up to date.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use chrono::{DateTime, TimeDelta, Utc};
use piste_home::{read_json, write_json};
use piste_model::{SentStatement, SlotStatus, SourcePoint, TableId};

use crate::activity::Activity;
use crate::report::{LastError, MergeStatus, Phase, Report, boot_id};
use crate::trend::Trend;

/// A changed report is written within this time.
const WRITE_INTERVAL: Duration = Duration::from_millis(200);
/// An unchanged report is written again this often, to show that the worker is alive.
const HEARTBEAT: TimeDelta = TimeDelta::seconds(5);
/// The time over which the rate of rows is measured.
const RATE_WINDOW: Duration = Duration::from_secs(10);
/// The time over which the use of disk space is measured.
const DISK_WINDOW: Duration = Duration::from_secs(600);
/// Others may write to the same disk, so a shorter measurement says nothing.
const MIN_DISK_SPAN: Duration = Duration::from_secs(60);

/// What the clones of a [`Reporter`] share.
#[derive(Default)]
struct ReporterState {
    report: Report,
    last_written: Report,
    rows: Trend,
    spare_bytes: Trend,
}

impl ReporterState {
    /// The report to write, if it has changed or a heartbeat is due. It then counts as written.
    fn take_due_report(&mut self, now: DateTime<Utc>) -> Option<Report> {
        self.rows.record(Instant::now(), self.report.activity.rows(), RATE_WINDOW);
        self.report.rows_per_second = self.rows.slope().unwrap_or(0.0).ceil() as u64;

        // These change with every poll, even one with the same outcome, so they cause no write.
        self.last_written.caught_up_at = self.report.caught_up_at;
        self.last_written.active_at = self.report.active_at;
        self.last_written.seconds_until_disk_full = self.report.seconds_until_disk_full;

        let has_changed = self.report != self.last_written;
        let heartbeat_is_due = now - self.last_written.written_at > HEARTBEAT;
        if !has_changed && !heartbeat_is_due {
            return None;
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
        let previous: Report = read_json(&path).ok().flatten().unwrap_or_default();
        let now = Utc::now();
        let report = Report {
            pid: std::process::id(),
            caught_up_at: previous.caught_up_at,
            last_error: previous.last_error,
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
            report.last_error = Some(LastError { time: Utc::now(), message: message.clone() });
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

    /// Counts a statement for which the target bills.
    pub fn count_statement(&self, statement: SentStatement) {
        self.lock().report.warehouse.get_or_insert_default().add(statement);
    }

    /// Records how much the capture may still write before it has to pause, and estimates when
    /// that will be.
    pub fn set_spare_bytes(&self, bytes: u64) {
        let mut state = self.lock();
        state.spare_bytes.record(Instant::now(), bytes, DISK_WINDOW);
        state.report.seconds_until_disk_full = match state.spare_bytes.slope_over(MIN_DISK_SPAN) {
            Some(slope) if slope < 0.0 => Some((bytes as f64 / -slope) as u64),
            _ => None,
        };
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
        assert_eq!(report.last_error.as_ref().unwrap().message, "refused");
    }
}
