//! Decides what state a process is in, from its lock and its status file.

use chrono::{DateTime, TimeDelta, Utc};
use piste_home::{Home, Process};
use piste_model::Result;
use serde::Serialize;

use crate::report::{Phase, Report};

/// A worker that holds its lock but has not reported for longer than this is frozen.
const MAX_SILENCE: TimeDelta = TimeDelta::seconds(30);

/// The state of a process, as `piste status` shows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It has never run.
    #[default]
    Prepared,
    Starting,
    /// It is running, and some table's load has not ended.
    Loading,
    Running,
    /// It is alive, and makes no progress.
    Stalled,
    /// It has had a transient error, and will try again.
    Retrying,
    Stopped,
    /// It has exited with an error.
    Failed,
    /// It ended without writing its status, as after SIGKILL.
    Dead,
}

impl State {
    /// Whether it is running, with or without loads.
    pub fn is_working(self) -> bool {
        matches!(self, Self::Running | Self::Loading)
    }
}

/// Reads the state of a process and its last report, which is empty if it has never run.
pub(crate) fn read_state(home: &Home, process: Process) -> Result<(State, Report)> {
    // With the lock read before the file, a worker that ends in between is not taken for dead.
    let is_running = home.is_running(process)?;
    let Some(mut report) = home.read_status::<Report>(process)? else {
        let state = if is_running { State::Starting } else { State::Prepared };
        return Ok((state, Report::default()));
    };
    match home.elsewhere(process) {
        Some(_) if is_running => report.bring_forward(Utc::now()),
        Some(record) if record.running => {
            let since = record.written.format("%F %T");
            report.message = Some(format!(
                "it has not reported since {since} UTC, so it has died or cannot reach the store"
            ));
        }
        _ => {}
    }
    let state = if is_running {
        state_while_running(&mut report, Utc::now())
    } else {
        state_after_exit(report.phase)
    };
    Ok((state, report))
}

fn state_after_exit(last_phase: Phase) -> State {
    match last_phase {
        Phase::Stopped => State::Stopped,
        Phase::Failed => State::Failed,
        Phase::Starting | Phase::Running | Phase::Stalled | Phase::Retrying => State::Dead,
    }
}

/// The state of a worker that holds its lock. If it is frozen, the report's message then says so.
fn state_while_running(report: &mut Report, now: DateTime<Utc>) -> State {
    match report.phase {
        // A report of an end is the previous run's.
        Phase::Starting | Phase::Stopped | Phase::Failed => State::Starting,
        _ if now - report.written_at > MAX_SILENCE => {
            report.message = Some(format!("it has not reported since {}", report.written_at));
            State::Stalled
        }
        Phase::Running => State::Running,
        Phase::Stalled => State::Stalled,
        Phase::Retrying => State::Retrying,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state_after_silence(phase: Phase, seconds: i64) -> State {
        let mut report = Report { phase, ..Report::default() };
        let now = report.written_at + TimeDelta::seconds(seconds);
        state_while_running(&mut report, now)
    }

    #[test]
    fn a_worker_that_has_stopped_reporting_is_stalled() {
        assert_eq!(state_after_silence(Phase::Running, 30), State::Running);
        assert_eq!(state_after_silence(Phase::Running, 31), State::Stalled);
    }

    #[test]
    fn the_old_report_of_a_restarted_worker_does_not_count() {
        assert_eq!(state_after_silence(Phase::Failed, 3600), State::Starting);
    }
}
