//! The status of a process, from files alone.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use piste_home::{Flag, Home, Process, ProcessKind, read_json};
use piste_model::{Checkpoint, Position, Result, Seq, SlotStatus, SourcePoint, TableState};
use piste_trail::{End, LoadPhase, Record, RecordKind, Trail};
use serde::Serialize;

use crate::report::{LastError, Report, boot};
use crate::{Activity, MergeStatus, Phase, TableCounts, describe_retention_holds, free_bytes};

/// A worker that holds its lock but has not reported for this long is frozen.
const SILENCE: TimeDelta = TimeDelta::seconds(30);
/// A worker that has work, and has finished none of it for this long, is stuck.
const STUCK: Duration = Duration::from_secs(300);
/// A poll that found nothing counts for this long after the next was due.
const FRESH: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It has never run.
    #[default]
    Prepared,
    Starting,
    Loading,
    Running,
    Stalled,
    Retrying,
    Stopped,
    Failed,
    /// It ended without a word, as after SIGKILL.
    Dead,
}

#[derive(Clone, Debug, Serialize)]
pub struct TableLoad {
    pub table: String,
    pub rows: Option<u64>,
    pub estimated_rows: Option<u64>,
    /// What it waits for in the source.
    pub waits_for: Option<String>,
}

#[derive(Serialize)]
pub struct Status {
    /// False if there is no process.
    pub healthy: bool,
    pub processes: Vec<ProcessStatus>,
}

impl Status {
    pub fn of(
        home: &Home,
        chosen: impl Fn(&Process) -> bool,
        most_lag: Option<Duration>,
    ) -> Result<Self> {
        let mut processes: Vec<_> = home
            .processes()?
            .into_iter()
            .filter(chosen)
            .map(|process| ProcessStatus::of(home, process))
            .collect();
        for status in &mut processes {
            if let Some((lag, most)) =
                status.lag_seconds.zip(most_lag).filter(|(lag, most)| *lag > most.as_secs_f64())
            {
                status.healthy = false;
                status.notices.push(format!(
                    "its lag of {lag:.1} s is above the limit of {} s",
                    most.as_secs_f64()
                ));
            }
        }
        Ok(Self {
            healthy: !processes.is_empty() && processes.iter().all(|status| status.healthy),
            processes,
        })
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct ProcessStatus {
    #[serde(flatten)]
    pub process: Process,
    /// The capture's name, which its applies share.
    pub name: Option<String>,
    pub state: State,
    pub healthy: bool,
    pub pid: Option<u32>,
    pub position: Option<Position>,
    pub position_time: Option<DateTime<Utc>>,
    /// Where the last run began.
    pub start_position: Option<Position>,
    pub start_position_time: Option<DateTime<Utc>>,
    /// The newest that the capture has read.
    pub latest_position: Option<Position>,
    pub latest_position_time: Option<DateTime<Utc>>,
    pub sequence: Option<Seq>,
    /// The age of the oldest source transaction that may not have arrived.
    pub lag_seconds: Option<f64>,
    /// Its parts before and after the trail.
    pub source_lag_seconds: Option<f64>,
    pub handling_lag_seconds: Option<f64>,
    pub rows_per_second: Option<f64>,
    /// The trail's changes that an apply has not written, or the rows that wait for a merge.
    pub backlog: Option<u64>,
    pub seconds_until_disk_full: Option<f64>,
    pub seconds_until_purge: Option<f64>,
    /// The server or account, and the database.
    pub server: Option<String>,
    pub port: Option<u16>,
    pub dbname: Option<String>,
    pub started: Option<DateTime<Utc>>,
    pub last_activity: Option<DateTime<Utc>>,
    pub stopped_on_purpose: bool,
    /// In a row.
    pub failures: u32,
    pub last_error: Option<LastError>,
    /// Since it started.
    pub activity: Activity,
    /// The tables whose load has not ended.
    pub loads: Vec<TableLoad>,
    pub message: Option<String>,
    /// What needs an operator while the rest goes on. Any makes the process unhealthy.
    pub problems: Vec<String>,
    pub notices: Vec<String>,
    pub suspended: Vec<SuspendedTable>,
    pub tables: BTreeMap<String, TableCounts>,
    pub trail: Option<TrailStatus>,
    /// A PostgreSQL source's, as the capture or the supervisor last saw it.
    pub slot: Option<SlotStatus>,
    pub merges: Vec<MergeStatus>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SuspendedTable {
    pub table: String,
    pub reason: String,
    pub resuming: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct TrailStatus {
    pub bytes: u64,
    pub files: usize,
    pub free_bytes: u64,
    pub held_by: Option<String>,
}

impl ProcessStatus {
    /// A file that cannot be read makes the process unhealthy, not the command fail.
    pub fn of(home: &Home, process: Process) -> Self {
        let mut status = Self { process, ..Self::default() };
        let read = status.read(home);
        if status.state == State::Running && !status.loads.is_empty() {
            status.state = State::Loading;
        }
        status.healthy = read.is_ok()
            && status.problems.is_empty()
            && status.suspended.is_empty()
            && matches!(status.state, State::Running | State::Loading);
        status.message = read.err().map(|error| error.to_string()).or(status.message);
        status
    }

    fn read(&mut self, home: &Home) -> Result<()> {
        let (state, report) = state_of(home, self.process)?;
        self.state = state;
        self.pid = home.is_running(self.process)?.then_some(report.pid);
        let (settings, running) = (home.settings(self.process)?, self.pid.is_some());
        let setting =
            |names: &[&str]| names.iter().find_map(|name| settings.get(name)).map(str::to_owned);
        (self.name, self.server, self.dbname) = (
            setting(&["name", "capturename"]),
            setting(&["server", "account"]),
            setting(&["dbname"]),
        );
        self.port = settings.get("port").and_then(|port| port.parse().ok());
        (self.start_position, self.start_position_time) = split(report.start_point.clone());
        self.stopped_on_purpose = !running
            && (home.has_flag(self.process, Flag::Stopped) || report.signalled_in == Some(boot()));
        self.rows_per_second = (running && self.process.kind != ProcessKind::Merge)
            .then_some(report.rows_per_second as f64);
        self.seconds_until_disk_full =
            report.seconds_until_disk_full.filter(|_| running).map(|seconds| seconds as f64);
        (self.started, self.last_activity, self.failures) =
            (report.started, report.started.and(Some(report.active_at)), report.failures);
        let rest = report.clone();
        (self.message, self.last_error, self.activity, self.merges) =
            (rest.message, rest.last_error, rest.activity, rest.merges);
        (self.problems, self.notices, self.tables) = (rest.problems, rest.notices, rest.tables);
        match (self.process.kind, self.name.clone()) {
            (ProcessKind::Capture, _) => self.read_capture(home, &report)?,
            (ProcessKind::Apply, Some(name)) => {
                self.read_apply(home, home.capture_named(&name)?)?
            }
            (ProcessKind::Apply, None) => {}
            (ProcessKind::Merge, _) => {
                self.backlog = Some(self.merges.iter().filter_map(|merge| merge.pending_rows).sum())
            }
        }
        let pause = ["flushinterval", "poolingdelay"]
            .iter()
            .find_map(|name| settings.seconds(name).ok())
            .unwrap_or_default();
        let waiting = if self.process.kind == ProcessKind::Capture {
            self.lag_seconds
        } else {
            self.handling_lag_seconds
        };
        if self.state == State::Running
            && waiting.unwrap_or(0.0).min(seconds_since(report.active_at))
                > (STUCK + pause).as_secs_f64()
        {
            (self.state, self.message) = (
                State::Stalled,
                Some(format!(
                    "it has finished nothing since {} UTC; look for a lock in its database",
                    report.active_at.format("%F %T")
                )),
            );
        }
        Ok(())
    }

    fn set_position(&mut self, seq: Seq, point: Option<SourcePoint>) {
        self.sequence = Some(seq);
        (self.position, self.position_time) = split(point);
    }

    fn read_capture(&mut self, home: &Home, report: &Report) -> Result<()> {
        let trail = home.trail(self.process.id);
        let Some(end) = trail.end()? else { return Ok(()) };
        let state = trail.state(&end)?;
        self.slot = crate::slot::latest(home, self.process, report)?;
        self.problems.extend(state.gap.clone());
        self.lag_seconds = capture_lag(home, self.process.id, state.point.as_ref())?;
        self.source_lag_seconds = self.lag_seconds;
        self.seconds_until_purge = report
            .source_retention
            .zip(self.lag_seconds)
            .map(|(kept, lag)| (kept as f64 - lag).max(0.0));
        (self.latest_position, self.latest_position_time) = split(state.point.clone());
        self.set_position(end.seq, state.point);
        let segments = trail.segments(&end)?;
        self.trail = Some(TrailStatus {
            bytes: segments
                .iter()
                .filter_map(|segment| segment.path.metadata().ok())
                .map(|file| file.len())
                .sum(),
            files: segments.len(),
            free_bytes: free_bytes(home, self.process.id)?,
            held_by: describe_retention_holds(home, self.process.id, &end)?,
        });
        for (id, table) in &state.tables {
            let rows = match table.load {
                LoadPhase::Idle => continue,
                LoadPhase::Planned | LoadPhase::NeedsSnapshot => 0,
                LoadPhase::Reading { rows, .. } => rows,
            };
            let load = report.loads.get(id);
            let waiting = load.and_then(|load| load.waiting.clone()).filter(|_| self.pid.is_some());
            self.loads.push(TableLoad {
                table: table.definition.table.name.to_string(),
                rows: Some(rows),
                estimated_rows: load.map(|load| load.estimated_rows),
                waits_for: waiting.map(|(reason, _)| reason),
            });
        }
        Ok(())
    }

    fn read_apply(&mut self, home: &Home, capture: u32) -> Result<()> {
        let trail = home.trail(capture);
        let Some(end) = trail.end()? else { return Ok(()) };
        let position = home.position(self.process.id)?.map(|position| position.checkpoint);
        let checkpoint = position.filter(|checkpoint| checkpoint.trail == end.trail);
        if let Some(checkpoint) = &checkpoint {
            self.set_position(checkpoint.seq, checkpoint.point.clone());
        }
        let checkpoint = checkpoint.unwrap_or_else(|| Checkpoint::start(end.trail));
        let state = trail.state(&end)?;
        (self.latest_position, self.latest_position_time) = split(state.point.clone());
        for (&id, table) in &state.tables {
            let announced = table
                .plans
                .iter()
                .any(|(seq, plan)| *seq > checkpoint.seq && plan.is_for(self.process.id));
            if announced
                || !matches!(
                    checkpoint.state(id),
                    TableState::Live { .. } | TableState::Suspended(_)
                )
            {
                let table = table.definition.table.name.to_string();
                self.loads.push(TableLoad {
                    table,
                    rows: None,
                    estimated_rows: None,
                    waits_for: None,
                });
            }
        }
        let suspended = checkpoint.suspended().map(|(_, s)| SuspendedTable {
            table: s.name.to_string(),
            reason: s.reason.clone(),
            resuming: s.resuming,
        });
        self.suspended = suspended.collect();
        let (source, oldest) = (
            capture_lag(home, capture, state.point.as_ref())?,
            oldest_unapplied(&trail, &end, checkpoint.seq)?,
        );
        self.lag_seconds = oldest.map(seconds_since).into_iter().chain(source).reduce(f64::max);
        self.source_lag_seconds =
            source.zip(self.lag_seconds).map(|(source, total)| source.min(total));
        self.handling_lag_seconds =
            self.lag_seconds.map(|total| total - self.source_lag_seconds.unwrap_or(0.0));
        self.backlog = Some(oldest.map_or(0, |_| end.seq.saturating_sub(checkpoint.seq)));
        Ok(())
    }
}

fn split(point: Option<SourcePoint>) -> (Option<Position>, Option<DateTime<Utc>>) {
    point.map(|point| (point.position, point.time)).unzip()
}

fn state_of(home: &Home, process: Process) -> Result<(State, Report)> {
    // In this order, a worker that ends in between is not taken for dead.
    let running = home.is_running(process)?;
    let Some(mut report) = read_json::<Report>(&home.status_file(process))? else {
        return Ok((if running { State::Starting } else { State::Prepared }, Report::default()));
    };
    let state = match (running, report.phase) {
        (false, Phase::Stopped) => State::Stopped,
        (false, Phase::Failed) => State::Failed,
        (false, _) => State::Dead,
        (true, Phase::Starting | Phase::Stopped | Phase::Failed) => State::Starting,
        (true, _) if Utc::now() - report.written > SILENCE => {
            report.message = Some(format!("it has not reported since {}", report.written));
            State::Stalled
        }
        (true, Phase::Running) => State::Running,
        (true, Phase::Stalled) => State::Stalled,
        (true, Phase::Retrying) => State::Retrying,
    };
    Ok((state, report))
}

fn capture_lag(home: &Home, capture: u32, point: Option<&SourcePoint>) -> Result<Option<f64>> {
    let ((state, report), delay) = (
        state_of(home, Process::capture(capture))?,
        home.settings(Process::capture(capture))?.seconds("poolingdelay")?,
    );
    let lag = report.caught_up_at.max(point.map(|point| point.time)).map(seconds_since);
    let is_current = |lag: f64| {
        report.caught_up && state == State::Running && lag < (delay + FRESH).as_secs_f64()
    };
    let stream_lag = lag.map(|lag| if is_current(lag) { 0.0 } else { lag });
    // A table whose load waits is as far behind as the wait is long.
    let waits = report.loads.values().filter(|_| state == State::Running);
    let load_lags = waits.filter_map(|load| Some(seconds_since(load.waiting.as_ref()?.1)));
    Ok(stream_lag.into_iter().chain(load_lags).reduce(f64::max))
}

fn oldest_unapplied(trail: &Trail, end: &End, after: Seq) -> Result<Option<DateTime<Utc>>> {
    let entry = trail.read_after(end, after)?.next(|kind| kind == RecordKind::Changes)?;
    Ok(match entry.map(|entry| entry.record) {
        Some(Record::Changes(changes)) => changes.transactions.first().map(|t| t.commit.time),
        _ => None,
    })
}

fn seconds_since(then: DateTime<Utc>) -> f64 {
    (Utc::now() - then).num_milliseconds().max(0) as f64 / 1000.0
}
