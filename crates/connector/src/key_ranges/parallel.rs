//! Reads the ranges of one table over several connections.
//!
//! A connection that is free finds the key at which the next range ends, and reads up to there
//! while the others go on from that key. The pieces go to the job in the order of their keys, so
//! the trail is as from one connection, and a load goes on from its last key as usual.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use piste_model::{Error, Result};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::timeout;

use super::{KeyRange, KeyRangeReader, PieceSender, RowOrder, SentRows};
use crate::load::{LoadEvent, LoadJob};

/// A range has about this size, which is less than a piece. One waits in memory for each connection.
const RANGE_BYTES: usize = 2 << 20;
/// A table gets further connections once it has had so many such ranges.
const RANGES_BEFORE_MORE_CONNECTIONS: usize = 2;
/// How often a load looks whether another has left a connection to spare.
const BUDGET_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// After a range's estimated rows, the rest of it is read in parts of this share of them.
const REST_DIVISOR: usize = 16;

/// Counts the connections over which a capture's loads read.
pub struct ConnectionBudget {
    limit: usize,
    in_use: AtomicUsize,
}

/// One connection, which counts until this is dropped.
pub struct CountedConnection<'a>(&'a ConnectionBudget);

impl ConnectionBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, in_use: AtomicUsize::new(0) }
    }

    /// Counts a load's first connection, which it gets in any case. Further ones then make way.
    pub fn take(&self) -> CountedConnection<'_> {
        self.in_use.fetch_add(1, Ordering::Relaxed);
        CountedConnection(self)
    }

    fn take_spare(&self) -> Option<CountedConnection<'_>> {
        let counted = self.take();
        (!self.is_exceeded()).then_some(counted)
    }

    fn is_exceeded(&self) -> bool {
        self.in_use.load(Ordering::Relaxed) > self.limit
    }
}

impl Drop for CountedConnection<'_> {
    fn drop(&mut self) {
        self.0.in_use.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What a range's reader has for the job.
pub(super) enum Queued {
    Piece(LoadEvent),
    /// The range is whole.
    End,
}

impl Queued {
    pub(super) async fn send(self, queue: &mpsc::Sender<Self>) -> Result<()> {
        queue.send(self).await.map_err(|_| Error::transient("the load was given up"))
    }
}

/// The part of the table that no connection has taken yet.
struct Rest {
    after: Vec<String>,
    /// Takes each range's queue, in order. `None` once the last range has been taken.
    ranges: Option<mpsc::Sender<mpsc::Receiver<Queued>>>,
}

/// A range that a connection has taken.
struct TakenRange {
    after: Vec<String>,
    through: Option<Vec<String>>,
    rows: usize,
    queue: mpsc::Sender<Queued>,
}

/// How far the ranges have been handed out.
#[derive(Clone, Copy, Default)]
struct Progress {
    ranges: usize,
    has_last: bool,
}

struct ParallelLoad<'a> {
    job: &'a LoadJob,
    budget: &'a ConnectionBudget,
    rest: Mutex<Rest>,
    progress: watch::Sender<Progress>,
    /// The mean size of a row in the range that was read last.
    row_bytes: AtomicUsize,
}

/// Sends the rows that follow those which `reader` has just sent.
pub(super) async fn send_in_parallel<R: KeyRangeReader>(
    job: &LoadJob,
    budget: &ConnectionBudget,
    reader: &mut R,
    sent: SentRows,
) -> Result<()> {
    let (ranges, queues) = mpsc::channel(budget.limit);
    let after = sent.last_key.ok_or_else(|| Error::internal("a full range has no last key"))?;
    let load = ParallelLoad {
        job,
        budget,
        rest: Mutex::new(Rest { after, ranges: Some(ranges) }),
        progress: watch::Sender::default(),
        row_bytes: AtomicUsize::new(sent.bytes / sent.rows),
    };
    let opening = reader.opening();
    let others =
        try_join_all((1..budget.limit).map(|_| load.read_on_spare_connection::<R>(&opening)));
    let first = async {
        while load.read_next_range(reader).await? {}
        Ok(())
    };
    tokio::try_join!(first, others, pass_on_in_order(job, queues))?;
    Ok(())
}

async fn pass_on_in_order(
    job: &LoadJob,
    mut queues: mpsc::Receiver<mpsc::Receiver<Queued>>,
) -> Result<()> {
    while let Some(mut queue) = queues.recv().await {
        loop {
            match queue.recv().await {
                Some(Queued::Piece(event)) => job.send(event).await?,
                Some(Queued::End) => break,
                // Its reader has failed, and that error ends the load. No later row may be sent.
                None => std::future::pending().await,
            }
        }
    }
    Ok(())
}

impl ParallelLoad<'_> {
    /// Reads ranges for as long as the budget has a connection to spare. A server that refuses
    /// the connection only slows the load.
    async fn read_on_spare_connection<R: KeyRangeReader>(
        &self,
        opening: &R::Opening,
    ) -> Result<()> {
        while let Some(_counted) = self.wait_for_spare().await {
            let mut reader = match R::open(opening).await {
                Ok(reader) => reader,
                Err(error) => {
                    tracing::info!(
                        "{} is read without a further connection: {error}",
                        self.job.table.table.name
                    );
                    return Ok(());
                }
            };
            while !self.budget.is_exceeded() && self.read_next_range(&mut reader).await? {}
            reader.close().await;
        }
        Ok(())
    }

    /// `None` once the last range has been taken.
    async fn wait_for_spare(&self) -> Option<CountedConnection<'_>> {
        let mut progress = self.progress.subscribe();
        loop {
            let Progress { ranges, has_last } = *progress.borrow_and_update();
            if has_last {
                return None;
            }
            if ranges >= RANGES_BEFORE_MORE_CONNECTIONS
                && let Some(counted) = self.budget.take_spare()
            {
                return Some(counted);
            }
            // Either way it looks again.
            let _ = timeout(BUDGET_POLL_INTERVAL, progress.changed()).await;
        }
    }

    /// Returns whether there was a range left.
    async fn read_next_range(&self, reader: &mut impl KeyRangeReader) -> Result<bool> {
        let Some(TakenRange { mut after, through, rows, queue }) = self.take_range(reader).await?
        else {
            return Ok(false);
        };
        // One row more than it had shows that the range has not grown.
        let mut limit = rows + 1;
        loop {
            let mut pieces =
                PieceSender { queue: Some(&queue), ..PieceSender::new(self.job, RowOrder::ByKey) };
            let range = KeyRange { after: Some(&after), through: through.as_deref(), limit };
            reader.send_range(range, &mut pieces).await?;
            let sent = pieces.finish();
            if let Some(row_bytes) = sent.bytes.checked_div(sent.rows) {
                self.row_bytes.store(row_bytes, Ordering::Relaxed);
            }
            match sent.last_key {
                Some(last_key) if sent.rows == limit => after = last_key,
                _ => break,
            }
            if through.is_some() {
                limit = rows / REST_DIVISOR + 1;
            }
        }
        Queued::End.send(&queue).await?;
        Ok(true)
    }

    async fn take_range(&self, reader: &mut impl KeyRangeReader) -> Result<Option<TakenRange>> {
        let mut rest = self.rest.lock().await;
        let Some(ranges) = rest.ranges.take() else { return Ok(None) };
        let rows = (RANGE_BYTES / self.row_bytes.load(Ordering::Relaxed).max(1)).max(1);
        let through = reader.key_ahead(&rest.after, rows).await?;
        // It has room for a piece and the end.
        let (queue, pieces) = mpsc::channel(2);
        ranges.send(pieces).await.map_err(|_| Error::transient("the load was given up"))?;
        let after = std::mem::replace(&mut rest.after, through.clone().unwrap_or_default());
        if through.is_some() {
            rest.ranges = Some(ranges);
        }
        self.progress.send_modify(|progress| {
            *progress = Progress { ranges: progress.ranges + 1, has_last: through.is_none() };
        });
        Ok(Some(TakenRange { after, through, rows, queue }))
    }
}
