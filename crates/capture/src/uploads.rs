//! What the capture's loop and the task that uploads its trail know of each other.

use std::sync::Arc;

use piste_model::{Error, Result, Seq};
use piste_ops::Reporter;
use piste_trail::End;
use tokio::sync::watch;

/// What the loop has put on disk.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Written {
    pub(crate) end: Option<End>,
    /// As in [`piste_trail::Writer::last_needed_seq`], and at most the end's.
    pub(crate) last_needed: Seq,
    /// Something waits until the store has the trail through here.
    pub(crate) awaited: Seq,
    /// The loop has ended.
    pub(crate) is_final: bool,
}

/// What the store has.
#[derive(Clone, Default)]
pub(crate) struct Stored {
    /// `None` also until this capture has claimed the store.
    pub(crate) end: Option<End>,
    pub(crate) segment_to_close: Option<u64>,
    /// Why the last request has failed, if it has.
    pub(crate) outage: Option<Error>,
}

impl Stored {
    pub(crate) fn has(&self, seq: Seq) -> bool {
        self.end.is_some_and(|end| end.seq >= seq)
    }
}

#[derive(Clone)]
pub(crate) struct Uploads {
    pub(crate) written: Arc<watch::Sender<Written>>,
    pub(crate) stored: Arc<watch::Sender<Stored>>,
    pub(crate) reporter: Reporter,
}

impl Uploads {
    pub(crate) fn new(reporter: Reporter) -> Self {
        Self { written: Arc::default(), stored: Arc::default(), reporter }
    }

    pub(crate) fn note_written(&self, end: End, last_needed: Seq) {
        let last_needed = last_needed.min(end.seq);
        self.written.send_if_modified(|written| {
            if !self.has(last_needed) {
                self.reporter.note_unstored();
            }
            let new = Written { end: Some(end), last_needed, ..*written };
            std::mem::replace(written, new) != new
        });
    }

    /// Whether the store has the trail through this number.
    pub(crate) fn has(&self, seq: Seq) -> bool {
        self.stored.borrow().has(seq)
    }

    /// Whether the store has this capture's trail, and answered when it was last asked.
    pub(crate) fn owns_store(&self) -> bool {
        let stored = self.stored.borrow();
        stored.end.is_some() && stored.outage.is_none()
    }

    /// Records the failure of a request, or with `None` the success of one.
    pub(crate) fn set_outage(&self, outage: Option<Error>) {
        let message = outage.as_ref().map(|error| {
            format!("{error}. Meanwhile the capture writes only to its disk, no apply gets those changes, and the source keeps its log")
        });
        self.reporter.set_store_trouble("uploading", message);
        self.stored.send_modify(|stored| stored.outage = outage);
    }

    /// Returns once a request has failed.
    pub(crate) async fn until_outage(&self) {
        // It fails only without a sender, and this is one.
        let _ = self.stored.subscribe().wait_for(|stored| stored.outage.is_some()).await;
    }

    /// Has the trail stored through this number, and waits for that. It fails during an outage.
    pub(crate) async fn store_through(&self, seq: Seq) -> Result<()> {
        self.written.send_modify(|written| written.awaited = seq.max(written.awaited));
        let mut receiver = self.stored.subscribe();
        let stored = receiver.wait_for(|stored| stored.has(seq) || stored.outage.is_some()).await;
        let stored = stored.map_err(Error::internal)?;
        match &stored.outage {
            // The uploads go on being tried, whatever the cause.
            Some(outage) if !stored.has(seq) => Err(Error::transient(outage)),
            _ => Ok(()),
        }
    }
}
