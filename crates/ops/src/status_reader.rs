//! Builds the status of processes from the files in the home. It asks no worker and no database.

use std::time::Duration;

use chrono::{DateTime, Utc};
use piste_home::{Flag, Home, Process, ProcessKind, Settings};
use piste_model::{Checkpoint, Result, Seq, SourcePoint, TableId, TableName, TableState};
use piste_trail::{End, LoadPhase, Overview, Pause};

use crate::lag::{apply_lag, capture_lag, first_commit_after, seconds_since};
use crate::report::{Report, boot_id};
use crate::retention::{bytes_of, describe_retention_holds, free_bytes};
use crate::slot::latest_slot_status;
use crate::state::{State, read_state};
use crate::status::{ProcessStatus, SuspendedTable, TableLoad, TrailStatus};

/// What an apply's load waits for once all its rows have arrived.
const WAITS_TO_BE_PUBLISHED: &str =
    "the target to replace its rows, which another session's lock can hold up";
/// An error is shown for this long after the recovery from it.
const LAST_ERROR_SECONDS: f64 = 3600.0;
/// A worker that has work, and has finished none of it for longer than this, is stuck.
const MAX_TIME_WITHOUT_PROGRESS: Duration = Duration::from_secs(300);

impl ProcessStatus {
    /// Reads the status of a process. A file that cannot be read makes it unhealthy, and is no
    /// error of the command.
    pub fn of(home: &Home, process: Process) -> Self {
        let host = home.elsewhere(process).map(|record| record.host.clone());
        let mut status = Self { process, host, ..Self::default() };
        let outcome = status.read(home);
        if status.state == State::Running && !status.loads.is_empty() {
            status.state = State::Loading;
        }
        status.healthy = outcome.is_ok()
            && status.problems.is_empty()
            && status.suspended.is_empty()
            && status.state.is_working();
        if let Err(error) = outcome {
            status.message = Some(error.to_string());
        }
        status
    }

    /// Fills in the fields. After an error, those that were read before it stay.
    fn read(&mut self, home: &Home) -> Result<()> {
        let (state, report) = read_state(home, self.process)?;
        self.state = state;
        let is_running = home.is_running(self.process)?;
        self.pid = is_running.then_some(report.pid);

        let settings = home.settings(self.process)?;
        self.copy_settings(&settings);
        self.copy_report(&report);
        if !is_running {
            self.stopped_on_purpose = match home.elsewhere(self.process) {
                Some(record) => record.stopped_on_purpose,
                None => {
                    home.has_flag(self.process, Flag::Stopped)
                        || report.signalled_in_boot == Some(boot_id())
                }
            };
        }
        match self.process.kind {
            ProcessKind::Capture => self.read_capture(home, &report)?,
            ProcessKind::Apply => self.read_apply(home)?,
            ProcessKind::Merge => {
                let pending_rows = self.merges.iter().filter_map(|merge| merge.pending_rows);
                self.backlog = Some(pending_rows.sum());
            }
        }
        self.problems.extend(report.store_trouble.filter(|_| is_running));
        self.problems.extend(report.cleanup_trouble);
        self.check_progress(report.active_at, intended_pause(self.process.kind, &settings));
        Ok(())
    }

    fn copy_settings(&mut self, settings: &Settings) {
        self.name = settings.capture_name().map(str::to_owned);
        self.server = settings.server_name().map(str::to_owned);
        self.dbname = settings.get("dbname").map(str::to_owned);
        self.port = settings.get("port").and_then(|port| port.parse().ok());
    }

    fn copy_report(&mut self, report: &Report) {
        if let Some(start) = &report.start_point {
            self.start_position = Some(start.position.clone());
            self.start_position_time = Some(start.time);
        }
        if self.pid.is_some() {
            if self.process.kind != ProcessKind::Merge {
                self.rows_per_second = Some(report.rows_per_second as f64);
            }
            self.seconds_until_disk_full = report.seconds_until_disk_full.map(|left| left as f64);
        }
        self.started = report.started;
        if report.started.is_some() {
            self.last_activity = Some(report.active_at);
        }
        self.failures = report.failures;
        self.message = report.message.clone();
        let is_old = |recovered| seconds_since(recovered) > LAST_ERROR_SECONDS;
        self.last_error =
            report.last_error.clone().filter(|error| !error.recovered.is_some_and(is_old));
        self.last_changes = report.last_changes.clone();
        self.schema_changes = report.schema_changes.clone();
        self.activity = report.activity.clone();
        self.warehouse = report.warehouse;
        self.merges = report.merges.clone();
        self.problems = report.problems.clone();
        self.notices = report.notices.clone();
        self.tables = report.tables.clone();
    }

    fn set_position(&mut self, seq: Seq, point: Option<&SourcePoint>) {
        self.sequence = Some(seq);
        self.position = point.map(|point| point.position.clone());
        self.position_time = point.map(|point| point.time);
    }

    fn set_latest_position(&mut self, point: Option<&SourcePoint>) {
        self.latest_position = point.map(|point| point.position.clone());
        self.latest_position_time = point.map(|point| point.time);
    }

    fn read_capture(&mut self, home: &Home, report: &Report) -> Result<()> {
        let trail = home.trail(self.process.id);
        let Some(end) = trail.end()? else { return Ok(()) };
        let captured = trail.overview(&end)?;
        self.slot = latest_slot_status(home, self.process, report)?;
        if let Some(gap) = &captured.gap {
            self.problems.push(gap.clone());
        }
        self.lag_seconds = capture_lag(home, self.process.id, captured.point.as_ref())?;
        self.source_lag_seconds = self.lag_seconds;
        if let Some(retention) = report.source_retention
            && let Some(lag) = self.lag_seconds
        {
            self.seconds_until_purge = Some((retention as f64 - lag).max(0.0));
        }
        self.set_latest_position(captured.point.as_ref());
        self.set_position(end.seq, captured.point.as_ref());
        if trail.mirror().is_none() {
            self.trail = Some(read_trail_status(home, self.process.id, &end)?);
        }
        self.add_capture_loads(&captured, report);
        Ok(())
    }

    fn add_capture_loads(&mut self, captured: &Overview, report: &Report) {
        for (id, table) in &captured.tables {
            let rows = match table.load {
                LoadPhase::Idle => continue,
                LoadPhase::Planned | LoadPhase::NeedsSnapshot => 0,
                LoadPhase::Reading { rows, .. } => rows,
            };
            let reported = report.loads.get(id);
            let waits_for = match reported.and_then(|load| load.waiting.as_ref()) {
                Some((reason, _)) if self.pid.is_some() => Some(reason.clone()),
                _ => None,
            };
            self.loads.push(TableLoad {
                table: table.definition.table.name.to_string(),
                rows: Some(rows),
                estimated_rows: reported.map(|load| load.estimated_rows),
                seconds_left: reported
                    .filter(|_| self.pid.is_some())
                    .and_then(|load| load.seconds_left),
                waits_for,
            });
        }
    }

    fn read_apply(&mut self, home: &Home) -> Result<()> {
        let Some(capture_name) = &self.name else { return Ok(()) };
        if !home.has_pipeline() && home.store_of(self.process)?.is_some() {
            // The rest needs the trail, which only a view of the store has.
            if let Some(checkpoint) = home.checkpoint(self.process.id)? {
                self.set_position(checkpoint.seq, checkpoint.point.as_ref());
                self.add_stopped_tables(&checkpoint, |_| None);
            }
            return Ok(());
        }
        let capture = home.capture_named(capture_name)?;
        let trail = home.trail(capture);
        let Some(end) = trail.end()? else { return Ok(()) };
        let checkpoint = match home.checkpoint_in(self.process.id, end.trail)? {
            Some(checkpoint) => {
                self.set_position(checkpoint.seq, checkpoint.point.as_ref());
                checkpoint
            }
            None => Checkpoint::start(end.trail),
        };
        let captured = trail.overview(&end)?;
        self.set_latest_position(captured.point.as_ref());
        self.add_apply_loads(&captured, &checkpoint);
        self.add_stopped_tables(&checkpoint, |id| captured.name_of(id));

        let oldest_unapplied = first_commit_after(&trail, &end, checkpoint.applied_through())?;
        let lag = apply_lag(home, capture, captured.point.as_ref(), oldest_unapplied)?;
        self.lag_seconds = lag.total;
        self.source_lag_seconds = lag.source;
        self.handling_lag_seconds = lag.handling;
        self.backlog = Some(match oldest_unapplied {
            Some(_) => end.seq.saturating_sub(checkpoint.applied_through()),
            None => 0,
        });
        Ok(())
    }

    /// Lists the tables that are suspended or need a reload. `name_of` gives a table's name by now.
    fn add_stopped_tables<'a>(
        &mut self,
        checkpoint: &Checkpoint,
        name_of: impl Fn(TableId) -> Option<&'a TableName>,
    ) {
        // The report has them too, from the time at which the apply last looked.
        self.problems = checkpoint.reload_messages();
        for (id, suspension) in checkpoint.suspended() {
            if suspension.is_part_of_load() {
                continue;
            }
            self.suspended.push(SuspendedTable {
                table: suspension.name.to_string(),
                reason: suspension.error(name_of(id)).to_string(),
                resuming: suspension.resuming,
            });
        }
    }

    /// Lists the tables that the apply is loading, or that have a load ahead of it in the trail.
    fn add_apply_loads(&mut self, captured: &Overview, checkpoint: &Checkpoint) {
        for (&id, table) in &captured.tables {
            // No load of such a table goes on, and the capture's status tells why.
            if matches!(table.definition.metadata.pause, Some(Pause::Gone | Pause::Released)) {
                continue;
            }
            let has_load_ahead = table
                .plans
                .iter()
                .any(|(seq, plan)| *seq > checkpoint.seq && plan.is_for(self.process.id));
            let is_loading = match checkpoint.state(id) {
                TableState::Live { .. } => false,
                TableState::Suspended(suspension) => suspension.is_part_of_load(),
                _ => true,
            };
            if has_load_ahead || is_loading {
                self.loads.push(TableLoad {
                    table: table.definition.table.name.to_string(),
                    rows: None,
                    estimated_rows: None,
                    seconds_left: None,
                    waits_for: checkpoint
                        .state(id)
                        .ended_load()
                        .map(|_| WAITS_TO_BE_PUBLISHED.to_owned()),
                });
            }
        }
    }

    /// Calls the process stalled if work has waited for it, and it has finished none, for too long.
    fn check_progress(&mut self, active_at: DateTime<Utc>, intended_pause: Duration) {
        let own_lag = match self.process.kind {
            ProcessKind::Capture => self.lag_seconds,
            ProcessKind::Apply | ProcessKind::Merge => self.handling_lag_seconds,
        };
        let stuck_seconds = own_lag.unwrap_or(0.0).min(seconds_since(active_at));
        let max_seconds = (MAX_TIME_WITHOUT_PROGRESS + intended_pause).as_secs_f64();
        if self.state == State::Running && stuck_seconds > max_seconds {
            self.state = State::Stalled;
            self.message = Some(format!(
                "it has finished nothing since {} UTC; look for a lock in its database",
                active_at.format("%F %T")
            ));
        }
    }

    /// Calls the process unhealthy if its lag is above the limit.
    pub(crate) fn check_lag(&mut self, max_lag: Duration) {
        let limit = max_lag.as_secs_f64();
        if let Some(lag) = self.lag_seconds
            && lag > limit
        {
            self.healthy = false;
            self.notices.push(format!("its lag of {lag:.1} s is above the limit of {limit} s"));
        }
    }
}

/// How long a worker's settings let it do nothing while changes wait.
fn intended_pause(kind: ProcessKind, settings: &Settings) -> Duration {
    let parameter = match kind {
        ProcessKind::Capture => "poolingdelay",
        ProcessKind::Apply => "flushinterval",
        ProcessKind::Merge => return Duration::ZERO,
    };
    settings.seconds(parameter).unwrap_or_default()
}

fn read_trail_status(home: &Home, capture: u32, end: &End) -> Result<TrailStatus> {
    let trail = home.trail(capture);
    let segments = trail.segments(end)?;
    Ok(TrailStatus {
        bytes: bytes_of(&trail, &segments)?,
        files: segments.len(),
        free_bytes: free_bytes(home, capture)?,
        held_by: describe_retention_holds(home, capture, end)?,
    })
}

#[cfg(test)]
mod tests {
    use chrono::TimeDelta;

    use super::*;

    /// The state of a running apply, from times in seconds.
    fn state_of_apply(handling_lag: f64, idle_time: i64, flush_interval: u64) -> State {
        let mut status = ProcessStatus {
            process: Process::apply(1),
            state: State::Running,
            lag_seconds: Some(9000.0),
            handling_lag_seconds: Some(handling_lag),
            ..ProcessStatus::default()
        };
        let active_at = Utc::now() - TimeDelta::seconds(idle_time);
        status.check_progress(active_at, Duration::from_secs(flush_interval));
        status.state
    }

    #[test]
    fn an_apply_is_stalled_only_if_changes_wait_and_it_finishes_none() {
        assert_eq!(state_of_apply(1000.0, 1000, 0), State::Stalled);
        assert_eq!(state_of_apply(0.0, 1000, 0), State::Running);
        assert_eq!(state_of_apply(1000.0, 1, 0), State::Running);
        assert_eq!(state_of_apply(1000.0, 1000, 900), State::Running);
    }
}
