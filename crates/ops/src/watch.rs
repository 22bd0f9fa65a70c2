//! Restarts workers, and tells channels of each trouble once and of its end once.
//!
//! What has been done is kept in a file, so a check from cron goes on where the last one ended.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Child;
use std::time::Duration;

use indicatif::HumanBytes;
use piste_home::{Flag, Home, Lock, Process, Settings, read_json, write_json};
use piste_model::{Error, Result, Seq, SlotStatus};
use serde::{Deserialize, Serialize};

use crate::channels::{self, Event, Notification};
use crate::{ProcessStatus, State, control};

/// The lag that counts as trouble, on top of `flushinterval`, unless the operator has set one.
const USUAL_MOST_LAG: f64 = 900.0;
/// This many failures in a row are no longer a hiccup.
const ENDLESS_RETRIES: u32 = 5;
const DISK_WARNING_SECONDS: f64 = 3600.0;
const PURGE_WARNING_SECONDS: f64 = 6.0 * 3600.0;
/// WAL that the source keeps for a slot is worth an alert from this size on.
const SLOT_WARNING_BYTES: u64 = 10 << 30;
const DOWN: &str = "down";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Memory {
    restarts: u32,
    /// Where it stood when it was last restarted.
    sequence: Option<Seq>,
    /// The supervisor has stopped it, to end itself.
    shut_down: bool,
    /// By kind of trouble: what was said, and to which channels.
    told: BTreeMap<String, (String, BTreeSet<u32>)>,
}

#[derive(Default, Serialize, Deserialize)]
struct Memories {
    processes: BTreeMap<String, Memory>,
}

pub struct Watch<'a> {
    home: &'a Home,
    most_lag: Option<Duration>,
    memories: Memories,
    _lock: Lock,
}

impl<'a> Watch<'a> {
    pub fn open(home: &'a Home, most_lag: Option<Duration>) -> Result<Self> {
        let lock = Lock::beside(&home.watch_file())?;
        let mut memories: Memories = read_json(&home.watch_file())?.unwrap_or_default();
        let processes: Vec<_> = home.processes()?.iter().map(Process::to_string).collect();
        memories.processes.retain(|name, _| processes.contains(name));
        Ok(Self { home, most_lag, memories, _lock: lock })
    }

    fn memory(&mut self, process: Process) -> &mut Memory {
        self.memories.processes.entry(process.to_string()).or_default()
    }

    fn save(&self) -> Result<()> {
        write_json(&self.home.watch_file(), &self.memories)
    }

    /// The next supervisor is to start these again.
    pub fn note_shutdown(&mut self, processes: impl Iterator<Item = Process>) -> Result<()> {
        processes.for_each(|process| self.memory(process).shut_down = true);
        self.save()
    }

    /// Starts or restarts the process if that is due, and otherwise notifies.
    pub fn supervise(&mut self, status: &ProcessStatus) -> Result<Option<Child>> {
        let (home, process) = (self.home, status.process);
        let (settings, memory) = (home.settings(process)?, self.memory(process));
        if status.healthy || status.sequence > memory.sequence {
            memory.restarts = 0;
        }
        let (attempts, autostart) =
            (settings.number("restartattempts")?, settings.get("autostart") == Some("1"));
        let starts = match status.state {
            _ if home.has_flag(process, Flag::Stopped)
                || home.has_flag(process, Flag::Promoted) =>
            {
                false
            }
            State::Prepared => autostart,
            State::Stopped => memory.shut_down || (autostart && !status.stopped_on_purpose),
            State::Failed | State::Dead if memory.restarts < attempts => {
                memory.restarts += 1;
                tracing::warn!("{process} has failed; restart {} of {attempts}", memory.restarts);
                true
            }
            _ => false,
        };
        (memory.sequence, memory.shut_down) = (status.sequence, false);
        self.save()?;
        if !starts {
            return self.notify_with(status, &settings).map(|()| None);
        }
        tracing::info!("starting {process}; its log is {}", home.log_file(process).display());
        control::spawn(home, process).map(Some)
    }

    pub fn notify(&mut self, status: &ProcessStatus) -> Result<()> {
        self.notify_with(status, &self.home.settings(status.process)?)
    }

    /// By kind, each with a headline and the details.
    fn troubles(
        &self,
        status: &ProcessStatus,
        settings: &Settings,
    ) -> BTreeMap<String, (String, String)> {
        let (message, mut found) = (status.message.clone().unwrap_or_default(), BTreeMap::new());
        let mut add = |kind: &str, headline: &str, details: String| {
            _ = found.insert(kind.to_owned(), (format!("{} {headline}", status.process), details))
        };
        // It harms the source whether or not the capture was stopped on purpose.
        if let Some(details) = status.slot.as_ref().and_then(slot_trouble) {
            add("slot", "has trouble with its replication slot", details);
        }
        match status.state {
            _ if status.stopped_on_purpose => return found,
            State::Failed => add(
                DOWN,
                "has failed",
                format!(
                    "{message}\nOnce that is mended, run piste run {}",
                    status.process.selector()
                ),
            ),
            State::Dead => add(
                DOWN,
                "has died",
                format!(
                    "It ended without a word, as after SIGKILL. Run piste run {}",
                    status.process.selector()
                ),
            ),
            State::Stalled => add("stalled", "makes no progress", message),
            State::Retrying if status.failures >= ENDLESS_RETRIES => {
                add("retrying", "keeps failing", message)
            }
            _ => {}
        }
        for table in &status.suspended {
            add(
                &format!("suspended {}", table.table),
                &format!("has suspended {}", table.table),
                table.reason.clone(),
            );
        }
        // The problem that a process has failed of has been told as that failure.
        for problem in
            status.problems.iter().filter(|&problem| Some(problem) != status.message.as_ref())
        {
            // A count that grows is no new trouble.
            add(
                &problem.replace(|c: char| c.is_ascii_digit(), ""),
                "needs an operator",
                problem.clone(),
            );
        }
        let usual =
            || USUAL_MOST_LAG + settings.seconds("flushinterval").unwrap_or_default().as_secs_f64();
        let most_lag = self.most_lag.map_or_else(usual, |most| most.as_secs_f64());
        if let Some(lag) = status.lag_seconds.filter(|&lag| lag > most_lag && status.pid.is_some())
        {
            add(
                "lag",
                "is behind",
                format!("Its lag is {lag:.0} s, and the limit {most_lag:.0} s."),
            );
        }
        if let Some(left) =
            status.seconds_until_disk_full.filter(|&left| left < DISK_WARNING_SECONDS)
        {
            add(
                "disk",
                "is running out of disk",
                format!("At this rate it pauses in {:.0} minutes.", left / 60.0),
            );
        }
        if let Some(left) = status
            .seconds_until_purge
            .filter(|&left| left < PURGE_WARNING_SECONDS && status.lag_seconds > Some(left))
        {
            add(
                "purge",
                "may lose changes",
                format!("The source may purge unread changes in {:.0} minutes.", left / 60.0),
            );
        }
        found
    }

    /// A channel that cannot be reached is tried again at the next check.
    fn notify_with(&mut self, status: &ProcessStatus, settings: &Settings) -> Result<()> {
        let (home, process, troubles, mut errors) =
            (self.home, status.process, self.troubles(status, settings), Vec::new());
        let mut tell = |channel: u32, event, headline: &str, details: &str| {
            let notification = Notification::new(home, event, Some(process), headline, details);
            let sent = home
                .channel_settings(channel)
                .and_then(|settings| channels::send(&settings.channel()?, &notification));
            sent.map(|()| tracing::info!("told channel {channel}: {headline}"))
                .map_err(|error| errors.push(error.context(format!("channel {channel}"))))
                .is_ok()
        };
        let told = &mut self.memory(process).told;
        for (kind, (headline, details)) in &troubles {
            let (_, heard) =
                told.entry(kind.clone()).or_insert_with(|| (headline.clone(), BTreeSet::new()));
            for channel in settings.channels() {
                if !heard.contains(&channel) && tell(channel, Event::Trouble, headline, details) {
                    heard.insert(channel);
                }
            }
        }
        // Only a process that works, or a run from cron that has ended well, shows that trouble is over.
        if matches!(status.state, State::Running | State::Loading)
            || (status.state == State::Stopped && !status.stopped_on_purpose)
        {
            for (_, (headline, heard)) in
                told.iter_mut().filter(|(kind, _)| !troubles.contains_key(*kind))
            {
                let (recovered, details) =
                    (format!("{process} has recovered"), format!("This is over: {headline}."));
                heard.retain(|&channel| {
                    home.channel_file(channel).exists()
                        && !tell(channel, Event::Recovery, &recovered, &details)
                });
            }
        }
        told.retain(|_, (_, heard)| !heard.is_empty());
        self.save().and(Error::all(errors))
    }
}

fn slot_trouble(slot: &SlotStatus) -> Option<String> {
    let is_near_limit = slot.safe_bytes.is_some_and(|safe| safe < slot.retained_bytes);
    let outlook = match slot.safe_bytes {
        _ if slot.state == "lost" => {
            return Some(format!(
                "The source has given up the slot {}, so every table needs a reload.",
                slot.name
            ));
        }
        _ if !is_near_limit && slot.retained_bytes <= SLOT_WARNING_BYTES => return None,
        Some(safe) => format!(
            "After {} more, the source gives the slot up, and every table needs a reload.",
            HumanBytes(safe)
        ),
        None => {
            "That grows until the capture has read it, or the source's disk is full.".to_owned()
        }
    };
    let retained = HumanBytes(slot.retained_bytes);
    Some(format!("The source keeps {retained} for the slot {}. {outlook}", slot.name))
}
