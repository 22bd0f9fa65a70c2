//! Finds what is worth an alert in the status of a process. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use indicatif::HumanBytes;
use piste_home::{Process, Settings};
use piste_model::SlotStatus;

use crate::state::State;
use crate::status::ProcessStatus;

/// This many failures in a row are worth an alert, even if each is a transient error.
const FAILURES_BEFORE_ALERT: u32 = 5;
const MAX_LAG_AFTER_FLUSH: Duration = Duration::from_secs(900);
const DISK_WARNING_SECONDS: f64 = 3600.0;
const PURGE_WARNING_SECONDS: f64 = 6.0 * 3600.0;
/// More WAL than this, kept for a replication slot, is worth an alert.
const SLOT_WARNING_BYTES: u64 = 10 << 30;

/// One thing that is wrong with a process.
pub(crate) struct Alert {
    pub(crate) headline: String,
    pub(crate) details: String,
}

/// The alerts of one process, each under a key that stays the same for as long as it lasts.
pub(crate) type Alerts = BTreeMap<String, Alert>;

/// Lists all that is wrong with the process now.
pub(crate) fn find_alerts(status: &ProcessStatus, max_lag: Duration) -> Alerts {
    let mut finder =
        AlertFinder { process: status.process, label: status.label(), alerts: Alerts::new() };
    // A slot harms the source whether or not the capture was stopped on purpose.
    if let Some(details) = status.slot.as_ref().and_then(describe_slot_trouble) {
        finder.add("slot", "has trouble with its replication slot", details);
    }
    if !status.stopped_on_purpose {
        finder.check_state(status);
        finder.check_tables_and_problems(status);
        finder.check_limits(status, max_lag);
    }
    finder.alerts
}

/// The lag that is worth an alert, unless the operator has set one.
pub fn default_max_lag(settings: &Settings) -> Duration {
    MAX_LAG_AFTER_FLUSH + settings.seconds("flushinterval").unwrap_or_default()
}

/// The alerts about lag, disk space and the source's log, in words. None makes a process unhealthy.
pub fn limit_warnings(status: &ProcessStatus, max_lag: Duration) -> Vec<String> {
    let mut alerts = find_alerts(status, max_lag);
    let found = ["slot", "purge", "disk", "lag"].into_iter().filter_map(|key| alerts.remove(key));
    found.map(|alert| format!("{}. {}", alert.headline, alert.details)).collect()
}

struct AlertFinder {
    process: Process,
    label: String,
    alerts: Alerts,
}

impl AlertFinder {
    /// Adds an alert whose headline is the process's name followed by `predicate`.
    fn add(&mut self, key: &str, predicate: &str, details: String) {
        let headline = format!("{} {predicate}", self.label);
        self.alerts.insert(key.to_owned(), Alert { headline, details });
    }

    fn check_state(&mut self, status: &ProcessStatus) {
        let message = status.message.clone().unwrap_or_default();
        let run_command = format!("piste run {}", self.process.selector());
        match status.state {
            State::Failed => {
                let details = format!("{message}\nOnce that is fixed, run {run_command}");
                self.add("down", "has failed", details);
            }
            State::Dead => {
                let details =
                    format!("It ended without a message, as after SIGKILL. Run {run_command}");
                self.add("down", "has died", details);
            }
            State::Stalled => self.add("stalled", "makes no progress", message),
            State::Retrying if status.failures >= FAILURES_BEFORE_ALERT => {
                self.add("retrying", "keeps failing", message);
            }
            _ => {}
        }
    }

    fn check_tables_and_problems(&mut self, status: &ProcessStatus) {
        for suspended in &status.suspended {
            let key = format!("suspended {}", suspended.table);
            let predicate = format!("has suspended {}", suspended.table);
            self.add(&key, &predicate, suspended.reason.clone());
        }
        for problem in &status.problems {
            // The problem that a process has failed of is in the alert about that failure.
            if Some(problem) == status.message.as_ref() {
                continue;
            }
            // A count that grows is no new problem.
            self.add(&without_numbers(problem), "needs an operator", problem.clone());
        }
    }

    fn check_limits(&mut self, status: &ProcessStatus, max_lag: Duration) {
        let max_lag = max_lag.as_secs_f64();
        if let Some(lag) = status.lag_seconds
            && lag > max_lag
            && status.pid.is_some()
        {
            let details = format!("Its lag is {lag:.0} s, and the limit {max_lag:.0} s.");
            self.add("lag", "is behind", details);
        }
        if let Some(seconds_left) = status.seconds_until_disk_full
            && seconds_left < DISK_WARNING_SECONDS
        {
            let minutes = seconds_left / 60.0;
            let details = format!("At this rate it pauses in {minutes:.0} minutes.");
            self.add("disk", "is running out of disk", details);
        }
        // A short retention alone is no alert: the lag must have used up over half of it.
        if let Some(seconds_left) = status.seconds_until_purge
            && seconds_left < PURGE_WARNING_SECONDS
            && status.lag_seconds.is_some_and(|lag| lag > seconds_left)
        {
            let minutes = seconds_left / 60.0;
            let details = format!("The source may purge unread changes in {minutes:.0} minutes.");
            self.add("purge", "may lose changes", details);
        }
    }
}

/// The text without its words that are numbers or times. Digits within a name stay.
fn without_numbers(text: &str) -> String {
    let is_number =
        |word: &str| word.trim_start_matches('(').starts_with(|c: char| c.is_ascii_digit());
    text.split(' ').filter(|word| !is_number(word)).collect::<Vec<_>>().join(" ")
}

/// Says what is wrong with a replication slot that is lost, near its limit or very large.
fn describe_slot_trouble(slot: &SlotStatus) -> Option<String> {
    let name = &slot.name;
    if slot.state == "lost" {
        let loss = format!("The source has given up the slot {name}");
        return Some(format!("{loss}, so every table needs a reload."));
    }
    let is_near_limit = slot.safe_bytes.is_some_and(|safe| safe < slot.retained_bytes);
    if !is_near_limit && slot.retained_bytes <= SLOT_WARNING_BYTES {
        return None;
    }
    let consequence = match slot.safe_bytes {
        Some(safe) => format!(
            "After {} more, the source gives the slot up, and every table needs a reload.",
            HumanBytes(safe)
        ),
        None => {
            "That grows until the capture has read it, or the source's disk is full.".to_owned()
        }
    };
    let retained = HumanBytes(slot.retained_bytes);
    Some(format!("The source keeps {retained} for the slot {name}. {consequence}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(status: &ProcessStatus) -> Vec<String> {
        find_alerts(status, Duration::from_secs(900)).into_keys().collect()
    }

    fn running() -> ProcessStatus {
        ProcessStatus { state: State::Running, pid: Some(1), ..ProcessStatus::default() }
    }

    fn slot(retained_bytes: u64, safe_bytes: Option<u64>) -> SlotStatus {
        let name = "piste_1".into();
        SlotStatus { name, state: "reserved".into(), retained_bytes, safe_bytes, failover: false }
    }

    #[test]
    fn digits_in_a_name_tell_problems_apart_and_counts_do_not() {
        let problems = ["s.t1 lacks 5 rows", "s.t1 lacks 70 rows", "s.t2 lacks 5 rows"];
        let status = ProcessStatus { problems: problems.map(str::to_owned).into(), ..running() };
        assert_eq!(keys(&status), ["s.t1 lacks rows", "s.t2 lacks rows"]);
    }

    #[test]
    fn a_few_transient_errors_are_no_alert() {
        let retrying = |failures| ProcessStatus { state: State::Retrying, failures, ..running() };
        assert!(keys(&retrying(4)).is_empty());
        assert_eq!(keys(&retrying(5)), ["retrying"]);
    }

    #[test]
    fn a_problem_keeps_its_key_while_its_count_grows() {
        let with = |problem: &str| ProcessStatus { problems: vec![problem.into()], ..running() };
        assert_eq!(keys(&with("9 tables wait")).len(), 1);
        assert_eq!(keys(&with("9 tables wait")), keys(&with("12 tables wait")));
    }

    #[test]
    fn the_cause_of_a_failure_is_not_a_second_alert() {
        let status = ProcessStatus {
            state: State::Failed,
            message: Some("a gap".into()),
            problems: vec!["a gap".into()],
            lag_seconds: Some(5000.0),
            ..ProcessStatus::default()
        };
        assert_eq!(keys(&status), ["down"]);
    }

    #[test]
    fn a_capture_that_was_stopped_on_purpose_alerts_only_of_its_slot() {
        let status = ProcessStatus {
            state: State::Dead,
            stopped_on_purpose: true,
            slot: Some(slot(11 << 30, None)),
            ..ProcessStatus::default()
        };
        assert_eq!(keys(&status), ["slot"]);
    }

    #[test]
    fn a_purge_is_an_alert_once_half_of_the_retention_is_used_up() {
        let with_lag = |lag| ProcessStatus {
            lag_seconds: Some(lag),
            seconds_until_purge: Some(600.0 - lag),
            ..running()
        };
        assert!(keys(&with_lag(299.0)).is_empty());
        assert_eq!(keys(&with_lag(301.0)), ["purge"]);
    }

    #[test]
    fn a_small_slot_is_an_alert_only_near_its_limit_or_when_lost() {
        assert_eq!(describe_slot_trouble(&slot(1024, None)), None);
        assert_eq!(describe_slot_trouble(&slot(1024, Some(1024))), None);
        assert!(describe_slot_trouble(&slot(1024, Some(1000))).unwrap().contains("After 1000 B"));
        let lost = SlotStatus { state: "lost".into(), ..slot(0, None) };
        assert!(describe_slot_trouble(&lost).unwrap().contains("has given up"));
    }
}
