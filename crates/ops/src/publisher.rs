//! Keeps a process's record in the store up to date, for the other hosts and for cleanup.

use std::time::Duration;

use piste_home::{
    Flag, Home, LocalPosition, Process, ProcessKind, ProcessRecord, Settings, host_name,
};
use piste_model::{Error, Result, Seq};
use piste_store::{Store, UNSUITABLE};
use tokio::time::{Instant, sleep};

use crate::report::Report;
use crate::reporter::Reporter;

/// A record that has changed is written within this time, and any other at each heartbeat.
const WRITE_INTERVAL: Duration = Duration::from_secs(3);
const HEARTBEAT: Duration = Duration::from_secs(15);

/// Writes the record of one of the home's processes, from its files.
#[derive(Clone)]
pub struct Publisher {
    home: Home,
    process: Process,
    store: Store,
    /// The settings that it runs with, and the identity of their database.
    settings: Vec<(String, String)>,
    database: String,
}

impl Publisher {
    pub fn new(home: &Home, process: Process, settings: &Settings, store: &Store) -> Result<Self> {
        Ok(Self {
            home: home.local(),
            process,
            store: store.clone(),
            settings: settings.shareable()?,
            database: settings.database_identity()?,
        })
    }

    /// The record that the store has of this apply. It fails if that is another apply's, since a
    /// reload in the trail names its apply by the id.
    pub async fn stored_record(&self) -> Result<Option<ProcessRecord>> {
        let Some(record) = self.store.record(self.process).await? else { return Ok(None) };
        if record.database == self.database || record.home == self.home.id()? {
            return Ok(Some(record));
        }
        let (process, url, host) = (self.process, self.store.url(), &record.host);
        Err(Error::config(format!(
            "the trail in {url} has an {process} already, on {host} and with another target"
        ))
        .advice(format!(
            "Give this one another id. If that one is gone for good, run piste remove {} on a \
                 host that has another process of this trail",
            process.selector()
        ))
        .with_code(UNSUITABLE))
    }

    /// Writes the record once.
    pub async fn publish(&self, is_running: bool) -> Result<()> {
        self.store.write_record(&self.record(is_running)?.0).await
    }

    /// The same for a worker that has ended, and must not wait long.
    pub(crate) fn publish_end(&self, limit: Duration) -> Result<()> {
        self.store.block_on(async {
            let outcome = tokio::time::timeout(limit, self.publish(false)).await;
            outcome.map_err(|_| Error::transient("the store does not answer"))?
        })
    }

    /// Writes the record until it is dropped.
    pub async fn keep_publishing(self, reporter: Reporter) {
        let mut written: Option<(Summary, Instant)> = None;
        loop {
            sleep(WRITE_INTERVAL).await;
            let trouble = self.publish_if_due(&mut written).await.err();
            reporter
                .set_store_trouble("writing its record", trouble.map(|error| error.to_string()));
        }
    }

    async fn publish_if_due(&self, written: &mut Option<(Summary, Instant)>) -> Result<()> {
        let (record, summary) = self.record(true)?;
        if written
            .as_ref()
            .is_none_or(|(earlier, time)| *earlier != summary || time.elapsed() >= HEARTBEAT)
        {
            self.store.write_record(&record).await?;
            *written = Some((summary, Instant::now()));
        }
        Ok(())
    }

    fn record(&self, running: bool) -> Result<(ProcessRecord, Summary)> {
        let Self { home, process, .. } = self;
        let report: Option<Report> = home.read_status(*process)?;
        let (position, comparison_hold) = match process.kind {
            ProcessKind::Apply => (home.position(process.id)?, home.comparison_hold(process.id)?),
            _ => (None, None),
        };
        let was_signalled =
            report.as_ref().is_some_and(|report| report.signalled_in_boot.is_some());
        let record = ProcessRecord {
            process: *process,
            host: host_name(),
            home: home.id()?,
            written: home.machine().now(),
            running,
            stopped_on_purpose: was_signalled || home.has_flag(*process, Flag::Stopped),
            promoted: home.has_flag(*process, Flag::Promoted),
            database: self.database.clone(),
            settings: self.settings.clone(),
            status: report
                .as_ref()
                .map(serde_json::to_value)
                .transpose()
                .map_err(Error::internal)?,
            position: position.clone(),
            comparison_hold,
        };
        Ok((
            record,
            Summary { report: report.map(without_steady_changes), position, comparison_hold },
        ))
    }
}

/// What must have changed for a record to be written before its heartbeat.
#[derive(PartialEq)]
struct Summary {
    report: Option<Report>,
    position: Option<LocalPosition>,
    comparison_hold: Option<Seq>,
}

/// Clears what changes even while a pipeline is idle.
fn without_steady_changes(report: Report) -> Report {
    let Report { written_at, caught_up_at, active_at, slot, seconds_until_disk_full, .. } =
        Report::default();
    Report { written_at, caught_up_at, active_at, slot, seconds_until_disk_full, ..report }
}
