//! Works out how far a capture or an apply is behind the source, in seconds.

use std::time::Duration;

use chrono::{DateTime, Utc};
use piste_home::{Home, Process};
use piste_model::{Result, Seq, SourcePoint};
use piste_trail::{End, Entry, Record, RecordKind, Trail};

use crate::report::Report;
use crate::state::{State, read_state};

/// A poll that found nothing counts for this long after the next one was due.
const POLL_GRACE: Duration = Duration::from_secs(15);

/// The age of the oldest transaction that the capture may not have read. `None` if it has read
/// nothing yet. `newest` is the last point in its trail.
pub(crate) fn capture_lag(
    home: &Home,
    capture: u32,
    newest: Option<&SourcePoint>,
) -> Result<Option<f64>> {
    let process = Process::capture(capture);
    let (state, report) = read_state(home, process)?;
    let poll_delay = home.settings(process)?.seconds("poolingdelay")?;
    let newest_commit = newest.map(|point| point.time);
    Ok(capture_lag_at(Utc::now(), state, &report, newest_commit, poll_delay))
}

fn capture_lag_at(
    now: DateTime<Utc>,
    state: State,
    report: &Report,
    newest_commit: Option<DateTime<Utc>>,
    poll_delay: Duration,
) -> Option<f64> {
    let complete_until =
        report.caught_up_at.max(newest_commit.map(|time| report.on_own_clock(time)));
    let mut lag = complete_until.map(|time| seconds_between(time, now));
    // What the store lacks has not arrived for any apply.
    let store_lag = report.unstored_since.map(|since| seconds_between(since, now));
    if state != State::Running {
        return larger(lag, store_lag);
    }
    let max_poll_age = (poll_delay + POLL_GRACE).as_secs_f64();
    if report.caught_up && lag.is_some_and(|lag| lag < max_poll_age) {
        lag = Some(0.0);
    }
    // A table whose load waits is as far behind as the wait is long.
    for load in report.loads.values() {
        if let Some((_, since)) = load.waiting {
            lag = larger(lag, Some(seconds_between(since, now)));
        }
    }
    larger(lag, store_lag)
}

/// The lag of an apply for which the transaction of this commit time is the oldest that waits.
pub(crate) fn apply_lag(
    home: &Home,
    capture: u32,
    newest: Option<&SourcePoint>,
    oldest_unapplied: Option<DateTime<Utc>>,
) -> Result<ApplyLag> {
    let (_, capture_report) = read_state(home, Process::capture(capture))?;
    let age = oldest_unapplied.map(|time| seconds_since(capture_report.on_own_clock(time)));
    Ok(ApplyLag::new(capture_lag(home, capture, newest)?, age))
}

/// An apply's lag, and its parts before and after the trail.
#[derive(Debug, PartialEq)]
pub(crate) struct ApplyLag {
    pub(crate) total: Option<f64>,
    pub(crate) source: Option<f64>,
    pub(crate) handling: Option<f64>,
}

impl ApplyLag {
    /// Combines the capture's lag with the age of the oldest transaction that waits in the trail.
    fn new(capture_lag: Option<f64>, oldest_unapplied_age: Option<f64>) -> Self {
        let total = larger(capture_lag, oldest_unapplied_age);
        let handling = total.map(|total| total - capture_lag.unwrap_or(0.0));
        Self { total, source: capture_lag, handling }
    }
}

/// The commit time of the trail's first transaction after this sequence number, if there is one.
pub(crate) fn first_commit_after(
    trail: &Trail,
    end: &End,
    after: Seq,
) -> Result<Option<DateTime<Utc>>> {
    let entry = trail.read_after(end, after)?.next(|kind| kind == RecordKind::Changes)?;
    let Some(Entry { record: Record::Changes(changes), .. }) = entry else { return Ok(None) };
    Ok(changes.transactions.first().map(|transaction| transaction.commit.time))
}

/// The age of a time. One in the future, as another machine's clock may give it, has age zero.
pub(crate) fn seconds_since(then: DateTime<Utc>) -> f64 {
    seconds_between(then, Utc::now())
}

fn seconds_between(then: DateTime<Utc>, now: DateTime<Utc>) -> f64 {
    (now - then).num_milliseconds().max(0) as f64 / 1000.0
}

/// The larger of two lags, of which either may be unknown.
fn larger(one: Option<f64>, other: Option<f64>) -> Option<f64> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.max(other)),
        _ => one.or(other),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::LoadStatus;

    fn at(second: i64) -> DateTime<Utc> {
        DateTime::from_timestamp(second, 0).unwrap()
    }

    /// The lag of a capture that polls each second, and whose newest commit was at second 40.
    fn lag_at(second: i64, state: State, report: &Report) -> Option<f64> {
        capture_lag_at(at(second), state, report, Some(at(40)), Duration::from_secs(1))
    }

    fn caught_up_at(second: i64) -> Report {
        Report { caught_up: true, caught_up_at: Some(at(second)), ..Report::default() }
    }

    #[test]
    fn an_idle_source_gives_no_lag_while_the_capture_keeps_polling() {
        let report = caught_up_at(100);
        assert_eq!(lag_at(115, State::Running, &report), Some(0.0));
        assert_eq!(lag_at(116, State::Running, &report), Some(16.0));
        assert_eq!(lag_at(105, State::Stopped, &report), Some(5.0));
    }

    #[test]
    fn a_capture_with_a_backlog_is_as_far_behind_as_its_newest_commit() {
        let report = Report { caught_up: false, ..caught_up_at(10) };
        assert_eq!(lag_at(43, State::Running, &report), Some(3.0));
        assert_eq!(lag_at(39, State::Running, &report), Some(0.0));
    }

    #[test]
    fn changes_that_the_store_lacks_count_as_lag() {
        let report = Report { unstored_since: Some(at(70)), ..caught_up_at(100) };
        assert_eq!(lag_at(101, State::Running, &report), Some(31.0));
        assert_eq!(lag_at(101, State::Stopped, &report), Some(31.0));
    }

    #[test]
    fn commit_times_count_by_the_sources_clock() {
        let ahead = Report { source_clock_lead: 30, ..Report::default() };
        assert_eq!(lag_at(20, State::Running, &ahead), Some(10.0));
        let behind = Report { source_clock_lead: -3600, ..Report::default() };
        assert_eq!(lag_at(3641, State::Running, &behind), Some(1.0));
    }

    #[test]
    fn a_waiting_load_counts_as_lag_while_the_capture_runs() {
        let mut report = caught_up_at(100);
        let load = LoadStatus { waiting: Some(("a lock".into(), at(70))), ..LoadStatus::default() };
        report.loads.insert(1, load);
        assert_eq!(lag_at(101, State::Running, &report), Some(31.0));
        assert_eq!(lag_at(101, State::Stopped, &report), Some(1.0));
    }

    #[test]
    fn the_lag_of_an_apply_is_split_at_the_trail() {
        let behind = ApplyLag { total: Some(10.0), source: Some(3.0), handling: Some(7.0) };
        assert_eq!(ApplyLag::new(Some(3.0), Some(10.0)), behind);
        let caught_up = ApplyLag { total: Some(3.0), source: Some(3.0), handling: Some(0.0) };
        assert_eq!(ApplyLag::new(Some(3.0), None), caught_up);
    }
}
