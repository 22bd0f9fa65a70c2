//! Restarts workers, and notifies channels once of each alert and once of its end.
//!
//! What has been done is kept in a file, so a check from cron goes on where the last one ended.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Child;
use std::time::Duration;

use piste_home::{Flag, Home, Lock, Process, read_json, write_json};
use piste_model::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::alerts::{Alerts, default_max_lag, find_alerts};
use crate::channels::{self, Event, Notification};
use crate::control;
use crate::restart::{RestartHistory, RestartPolicy, StartDecision};
use crate::state::State;
use crate::status::ProcessStatus;

/// Stands between a process on another host and its capture's name, in the supervisor's file.
const IN_PIPELINE: &str = " of ";

/// By the key of each alert: its headline, and the ids of the channels that have got it.
type SentAlerts = BTreeMap<String, (String, BTreeSet<u32>)>;

/// What the supervisor remembers of one process.
#[derive(Default, Serialize, Deserialize)]
struct ProcessHistory {
    #[serde(flatten)]
    restarts: RestartHistory,
    #[serde(rename = "told", default)]
    sent_alerts: SentAlerts,
}

/// The supervisor's file.
#[derive(Default, Serialize, Deserialize)]
struct SupervisorHistory {
    processes: BTreeMap<String, ProcessHistory>,
}

/// One round of checks. It holds the lock on the supervisor's file until it is dropped.
pub struct Supervisor<'a> {
    home: &'a Home,
    max_lag: Option<Duration>,
    history: SupervisorHistory,
    _lock: Lock,
}

impl<'a> Supervisor<'a> {
    /// Waits for the lock, reads the file, and forgets processes that have been removed.
    pub fn open(home: &'a Home, max_lag: Option<Duration>) -> Result<Self> {
        let path = home.supervisor_file();
        let lock = Lock::beside(&path)?;
        let mut history: SupervisorHistory = read_json(&path)?.unwrap_or_default();
        let prepared: Vec<_> = home.processes()?.iter().map(Process::to_string).collect();
        history.processes.retain(|name, it| {
            prepared.contains(name) || (name.contains(IN_PIPELINE) && !it.sent_alerts.is_empty())
        });
        Ok(Self { home, max_lag, history, _lock: lock })
    }

    fn history_of(&mut self, process: Process) -> &mut ProcessHistory {
        self.history.processes.entry(process.to_string()).or_default()
    }

    fn save(&self) -> Result<()> {
        write_json(&self.home.supervisor_file(), &self.history)
    }

    /// Records that these workers end with this supervisor, so that the next one starts them.
    pub fn record_shutdown(&mut self, processes: impl Iterator<Item = Process>) -> Result<()> {
        for process in processes {
            self.history_of(process).restarts.stopped_by_supervisor = true;
        }
        self.save()
    }

    /// Starts or restarts one of the home's processes if that is due, and returns it.
    pub fn start_if_due(&mut self, status: &ProcessStatus) -> Result<Option<Child>> {
        let home = self.home;
        let process = status.process;
        let settings = home.settings(process)?;
        let policy = RestartPolicy {
            keep_stopped: home.has_flag(process, Flag::Stopped)
                || home.has_flag(process, Flag::Promoted),
            autostart: settings.is_on("autostart"),
            max_restarts: settings.number("restartattempts")?,
        };
        let decision = self.history_of(process).restarts.decide(status, &policy);
        if let StartDecision::Restart { attempt } = decision {
            tracing::warn!("{process} has failed; restart {attempt} of {}", policy.max_restarts);
        }
        self.save()?;
        if decision == StartDecision::Leave {
            return Ok(None);
        }
        tracing::info!("starting {process}; its log is {}", home.log_file(process).display());
        Ok(Some(control::spawn(home, process)?))
    }

    /// Tells the process's channels of new alerts, and of those that are over. A channel that
    /// cannot be reached is tried again at the next check.
    pub fn notify(&mut self, view: &Home, status: &ProcessStatus) -> Result<()> {
        let settings = view.settings(status.process)?;
        let max_lag = self.max_lag.unwrap_or_else(|| default_max_lag(&settings));
        let alerts = find_alerts(status, max_lag);
        let (key, channels) = match (&status.host, &status.name) {
            (Some(_), Some(name)) => {
                (format!("{}{IN_PIPELINE}{name}", status.process), self.channels_of_pipeline(name)?)
            }
            _ => (status.process.to_string(), settings.channels()),
        };

        let mut notifier =
            Notifier { home: self.home, process: status.process, errors: Vec::new() };
        let sent = &mut self.history.processes.entry(key).or_default().sent_alerts;
        notifier.send_new_alerts(&alerts, &channels, sent);
        if proves_recovery(status) {
            notifier.send_recoveries(&alerts, sent);
        }
        sent.retain(|_, (_, notified)| !notified.is_empty());
        self.save()?;
        Error::all(notifier.errors)
    }

    /// The channels of the home's own processes in a pipeline, which also hear of those elsewhere.
    fn channels_of_pipeline(&self, capture_name: &str) -> Result<Vec<u32>> {
        let mut channels = BTreeSet::new();
        for process in self.home.processes()? {
            if let Ok(settings) = self.home.settings(process)
                && settings
                    .capture_name()
                    .is_some_and(|name| name.eq_ignore_ascii_case(capture_name))
            {
                channels.extend(settings.channels());
            }
        }
        Ok(channels.into_iter().collect())
    }
}

/// Whether an alert that is no longer found is over. Only a process that works, or a run from
/// cron that has ended well, shows that.
fn proves_recovery(status: &ProcessStatus) -> bool {
    status.state.is_working() || (status.state == State::Stopped && !status.stopped_on_purpose)
}

/// Sends the notifications about one process, and collects the failures to send.
struct Notifier<'a> {
    home: &'a Home,
    process: Process,
    errors: Vec<Error>,
}

impl Notifier<'_> {
    /// Sends each alert to those of the channels that have not got it yet.
    fn send_new_alerts(&mut self, alerts: &Alerts, channels: &[u32], sent: &mut SentAlerts) {
        for (key, alert) in alerts {
            let (_, notified) =
                sent.entry(key.clone()).or_insert((alert.headline.clone(), BTreeSet::new()));
            for &channel in channels {
                if notified.contains(&channel) {
                    continue;
                }
                match self.send(channel, Event::Trouble, &alert.headline, &alert.details) {
                    Ok(()) => {
                        notified.insert(channel);
                    }
                    Err(error) => self.errors.push(error),
                }
            }
        }
    }

    /// Tells the channels that have got an alert, and that still exist, when it is over.
    fn send_recoveries(&mut self, alerts: &Alerts, sent: &mut SentAlerts) {
        let headline = format!("{} has recovered", self.process);
        for (key, (alert_headline, notified)) in sent {
            if alerts.contains_key(key) {
                continue;
            }
            let details = format!("This is over: {alert_headline}.");
            for channel in std::mem::take(notified) {
                if !self.home.channel_file(channel).exists() {
                    continue;
                }
                if let Err(error) = self.send(channel, Event::Recovery, &headline, &details) {
                    self.errors.push(error);
                    notified.insert(channel);
                }
            }
        }
    }

    fn send(&self, channel: u32, event: Event, headline: &str, details: &str) -> Result<()> {
        let notification =
            Notification::new(self.home, event, Some(self.process), headline, details);
        self.home
            .channel_settings(channel)
            .and_then(|settings| channels::send(&settings.channel()?, &notification))
            .map_err(|error| error.context(format!("channel {channel}")))?;
        tracing::info!("told channel {channel}: {headline}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_keeps_its_format() {
        let stored = concat!(
            r#"{"processes":{"apply 1":{"restarts":2,"sequence":7,"shut_down":true,"#,
            r#""told":{"down":["apply 1 has failed",[1,3]]}}}}"#
        );
        let history: SupervisorHistory = serde_json::from_str(stored).unwrap();
        assert_eq!(serde_json::to_string(&history).unwrap(), stored);
    }
}
