//! The task that copies the trail to its store, and deletes what is no longer needed.

use std::time::Duration;

use chrono::{TimeDelta, Utc};
use piste_home::{Home, Process};
use piste_model::{Error, Result};
use piste_ops::deletable_in_store;
use piste_store::{Appender, DISPLACED, Store};
use tokio::time::{Instant, sleep, timeout_at};

use crate::uploads::{Uploads, Written};

/// The least time between two pieces: if something waits for the next, if that has changes, and if
/// it only moves an idle source's position on.
const AWAITED_INTERVAL: Duration = Duration::from_millis(50);
const BUSY_INTERVAL: Duration = Duration::from_millis(200);
const IDLE_INTERVAL: Duration = Duration::from_secs(30);
/// A capture that takes over may need this one to let go of the source, so it looks this often.
const OWNERSHIP_INTERVAL: Duration = Duration::from_secs(2);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(30);
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The home's applies go over from the capture's disk to the store within this time.
const SWITCH_TIME: TimeDelta = TimeDelta::seconds(15);

pub(crate) struct Uploader {
    home: Home,
    capture: u32,
    name: String,
    store: Store,
    appender: Appender,
    uploads: Uploads,
    appended_at: Instant,
    ownership_due: Instant,
    cleanup_due: Instant,
}

impl Uploader {
    pub(crate) fn new(
        home: Home,
        capture: u32,
        name: String,
        store: Store,
        appender: Appender,
        uploads: Uploads,
    ) -> Self {
        let now = Instant::now();
        let uploader = Self {
            home,
            capture,
            name,
            store,
            appender,
            uploads,
            appended_at: now,
            ownership_due: now + OWNERSHIP_INTERVAL,
            cleanup_due: now + CLEANUP_INTERVAL,
        };
        uploader.report_stored();
        uploader.uploads.set_outage(None);
        uploader
    }

    /// Runs until the loop has ended and all is stored, or until another capture has taken over.
    /// With `cleans_at_end`, as for a run from cron, it cleans up before it returns.
    pub(crate) async fn run(mut self, cleans_at_end: bool) -> Result<()> {
        let mut receiver = self.uploads.written.subscribe();
        loop {
            let written = *receiver.borrow_and_update();
            if written.is_final {
                return self.finish(cleans_at_end).await;
            }
            let append_due = self.append_due(&written);
            let next_due = self
                .ownership_due
                .min(self.cleanup_due)
                .min(append_due.unwrap_or(self.cleanup_due));
            if Instant::now() < next_due {
                // Neither the time nor a change is a failure.
                let _ = timeout_at(next_due, receiver.changed()).await;
                continue;
            }
            match self.do_due_work(append_due).await {
                Err(error) if error.has_code(DISPLACED) => return Err(error),
                Err(error) => {
                    self.uploads.set_outage(Some(error));
                    sleep(RETRY_INTERVAL).await;
                }
                Ok(()) => self.uploads.set_outage(None),
            }
        }
    }

    /// When the next piece is due. `None` if the store has all.
    fn append_due(&self, written: &Written) -> Option<Instant> {
        let Some(stored) = self.appender.stored_end() else {
            return written.end.map(|_| self.appended_at);
        };
        let interval = if written.awaited > stored.seq {
            AWAITED_INTERVAL
        } else if written.last_needed > stored.seq || written.end?.segment > stored.segment {
            BUSY_INTERVAL
        } else if written.end?.seq > stored.seq {
            IDLE_INTERVAL
        } else {
            return None;
        };
        Some(self.appended_at + interval)
    }

    async fn do_due_work(&mut self, append_due: Option<Instant>) -> Result<()> {
        if append_due.is_some_and(|due| due <= Instant::now()) {
            self.append().await?;
        } else if self.ownership_due <= Instant::now() {
            self.appender.check_ownership().await?;
            self.report_stored();
        }
        self.ownership_due = Instant::now() + OWNERSHIP_INTERVAL;
        if self.cleanup_due <= Instant::now() {
            self.cleanup_due = Instant::now() + CLEANUP_INTERVAL;
            self.clean_or_report(false).await?;
        }
        Ok(())
    }

    async fn append(&mut self) -> Result<()> {
        let (started, written) = (Utc::now(), *self.uploads.written.borrow());
        let segment = self.appender.stored_end().map(|end| end.segment);
        self.appended_at = Instant::now();
        self.appender.append(written.last_needed).await?;
        self.report_stored();
        if self.uploads.has(written.last_needed) {
            // The loop cannot note more meanwhile.
            self.uploads.written.send_if_modified(|now| {
                self.uploads
                    .reporter
                    .set_stored_until((!self.uploads.has(now.last_needed)).then_some(started));
                false
            });
        }
        if self.appender.stored_end().map(|end| end.segment) != segment {
            // The next cleanup reports a failure.
            let _ = self.clean_disk();
        }
        Ok(())
    }

    fn report_stored(&self) {
        self.uploads.stored.send_modify(|stored| {
            stored.end = self.appender.stored_end();
            stored.segment_to_close = self.appender.segment_to_close();
        });
    }

    async fn finish(mut self, cleans: bool) -> Result<()> {
        let end = self.home.trail(self.capture).end()?;
        while self.appender.stored_end().map(|stored| stored.file_position())
            < end.map(|end| end.file_position())
        {
            self.append().await?;
        }
        self.appender.check_ownership().await?;
        if cleans { self.clean_or_report(true).await } else { Ok(()) }
    }

    /// Files that are not deleted are no reason to stop uploading.
    async fn clean_or_report(&mut self, is_last: bool) -> Result<()> {
        let failure = self.clean(is_last).await.err();
        self.report_stored();
        let message = failure
            .as_ref()
            .filter(|error| !error.is_transient())
            .map(|error| format!("no file of the trail is deleted: {error}"));
        Error::all(failure.filter(|error| error.has_code(DISPLACED)))?;
        self.uploads.reporter.set_cleanup_trouble(message);
        Ok(())
    }

    async fn clean(&mut self, is_last: bool) -> Result<()> {
        self.clean_disk()?;
        self.appender.delete_old_pieces(is_last).await?;
        if let Some(end) =
            self.appender.stored_end().filter(|_| self.appender.has_closed_segments())
        {
            let limit =
                deletable_in_store(&self.home, &self.name, &end, &self.store.records().await?)?;
            self.appender.delete_segments(limit).await?;
        }
        Ok(())
    }

    /// Deletes from the disk the segments that the store has, once no apply reads them there.
    fn clean_disk(&self) -> Result<()> {
        let Self { home, capture, .. } = self;
        let trail = home.trail(*capture);
        let Some((stored, end)) = self.appender.stored_end().zip(trail.end()?) else {
            return Ok(());
        };
        if stored.segment == end.segment {
            home.use_store(*capture, self.store.settings())?;
        }
        let Some(since) = home.store_in_use_since(*capture, self.store.settings())? else {
            return Ok(());
        };
        if home.machine().now() - since < SWITCH_TIME {
            for (apply, _) in home.applies_of(&self.name)? {
                if home.is_running(Process::apply(apply))? {
                    return Ok(());
                }
            }
        }
        Ok(trail.delete_before(stored.segment)?)
    }
}
