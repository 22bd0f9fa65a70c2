//! Loads: how a source is asked for all the rows of a table, and how it sends them.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use piste_model::{Error, Position, Result, Rows, TableDef};
use tokio::sync::{Mutex, mpsc};
use tokio::time::Instant;
use uuid::Uuid;

use crate::{ConnectionBudget, FollowedTable, Whose};

/// Rows go to the trail in pieces of about this size.
const PIECE_BYTES: usize = 3 << 20;

/// A cap on the rows per second of all loads that share it.
pub struct RateLimiter {
    rows_per_second: u64,
    /// When the rows that have been let through are paid for.
    free_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(rows_per_second: u64) -> Self {
        Self { rows_per_second, free_at: Mutex::new(Instant::now()) }
    }

    /// Waits for as long as this many rows take at the rate, after the loads that came first.
    async fn wait_for(&self, rows: usize) {
        let cost = Duration::from_secs_f64(rows as f64 / self.rows_per_second as f64);
        let mut free_at = self.free_at.lock().await;
        *free_at = Instant::now().max(*free_at) + cost;
        tokio::time::sleep_until(*free_at).await;
    }
}

/// The rows that have one of these values in a column.
pub struct Subset {
    /// An index into the table's columns.
    pub column: usize,
    pub values: Vec<String>,
}

impl Subset {
    /// What follows FROM to give the rows of `table`, or only the subset of them, aliased `t`.
    ///
    /// `column_name` and `literal` quote in the database's dialect.
    pub fn of(
        subset: Option<&Self>,
        table: &str,
        column_name: impl Fn(usize) -> String,
        literal: impl Fn(&str) -> String,
    ) -> String {
        let conditions = subset.map(|subset| subset.condition(&column_name, &literal));
        rows_where(table, Vec::from_iter(conditions))
    }

    /// The same for a target's table, less the rows of other sources.
    pub fn of_shard(
        subset: Option<&Self>,
        definition: &TableDef,
        table: &str,
        column_name: impl Fn(usize) -> String,
        literal: impl Fn(&str) -> String,
    ) -> String {
        let mut conditions =
            Vec::from_iter(subset.map(|subset| subset.condition(&column_name, &literal)));
        if definition.has_shard() {
            conditions.push(Whose::Own.condition(definition, column_name, literal));
        }
        rows_where(table, conditions)
    }

    fn condition(
        &self,
        column_name: impl Fn(usize) -> String,
        literal: impl Fn(&str) -> String,
    ) -> String {
        let values: Vec<_> = self.values.iter().map(|value| literal(value)).collect();
        format!("{} IN ({})", column_name(self.column), values.join(", "))
    }
}

fn rows_where(table: &str, conditions: Vec<String>) -> String {
    if conditions.is_empty() {
        return format!("{table} AS t");
    }
    format!("(SELECT * FROM {table} WHERE {}) AS t", conditions.join(" AND "))
}

/// A request to read one table, with the channel that its rows go to.
pub struct LoadJob {
    pub table: FollowedTable,
    /// The key after which to go on, as an earlier [`LoadEvent::Rows`] gave it.
    pub last_key: Option<Vec<String>>,
    /// The rows have to come from one snapshot: key ranges will not do.
    pub snapshot: bool,
    /// The watermark to commit; [`Loaded`] says when. It also tells this job's events from others'.
    pub watermark: Uuid,
    pub rate_limiter: Option<Arc<RateLimiter>>,
    /// With this, its ranges are read over as many connections as other loads leave.
    pub connections: Option<Arc<ConnectionBudget>>,
    pub events: mpsc::Sender<(Uuid, LoadEvent)>,
}

impl LoadJob {
    /// Whether the table has to be read from one snapshot, even if its key allows ranges.
    ///
    /// Ranges are read at different moments, and so could together break a second unique index of
    /// the target. A load that has begun in ranges goes on in them all the same.
    pub fn needs_snapshot(&self, has_second_unique_index: bool) -> bool {
        self.snapshot || (has_second_unique_index && self.last_key.is_none())
    }

    /// The most rows to ask the source for at once: half a second's worth under a rate limit.
    pub fn max_rows(&self) -> usize {
        match &self.rate_limiter {
            Some(rate_limiter) => rate_limiter.rows_per_second.div_ceil(2) as usize,
            None => usize::MAX,
        }
    }

    /// Whether this many rows, of this size, should be sent without waiting for more.
    pub fn piece_is_full(&self, rows: usize, bytes: usize) -> bool {
        bytes >= PIECE_BYTES || rows >= self.max_rows()
    }

    /// Sends an event to the capture, within the rate limit.
    ///
    /// It waits while the trail is busy, which bounds the memory of a load.
    pub async fn send(&self, event: LoadEvent) -> Result<()> {
        if let Some(rate_limiter) = &self.rate_limiter
            && let LoadEvent::Rows { rows, .. } = &event
        {
            rate_limiter.wait_for(rows.len()).await;
        }
        let sent = self.events.send((self.watermark, event)).await;
        sent.map_err(|_| Error::transient("the load was given up"))
    }
}

/// A request for one plain query over a table, for a comparison.
pub struct Scan {
    /// Says which table, at what rate, and where its rows go. Its watermark is not committed.
    pub job: LoadJob,
    pub subset: Option<Subset>,
}

/// What a load tells the capture.
#[derive(Debug)]
pub enum LoadEvent {
    /// Roughly how many rows the table has.
    Estimate(u64),
    /// What the load waits for in the source, or `None` once it goes on.
    Waiting(Option<String>),
    /// The next piece of the table.
    Rows {
        rows: Rows,
        /// The key of the last row, if the load can go on from there.
        last_key: Option<Vec<String>>,
    },
    Done(Result<Loaded>),
}

/// How the rows of a finished load relate to the change stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loaded {
    /// Each key was read once, at some moment before the watermark.
    InRanges,
    /// The rows are exactly the table as it was at the watermark.
    AtWatermark,
    /// The rows are exactly the table as it was at this position, which the watermark follows.
    At(Position),
    /// The load cannot go on from its last key, since the source now orders the table differently.
    /// No watermark was committed.
    OutOfOrder,
}

/// Reads whole tables beside the change stream, with the same conversions.
#[async_trait]
pub trait Loader: Send + Sync + 'static {
    /// Sends the rows of the job's table, and commits the job's watermark.
    async fn load(&self, job: &LoadJob) -> Result<Loaded>;

    /// Sends the rows of one query with no order, range or watermark. It shares only the
    /// conversions with `load`, so a row that a load misses shows as a difference.
    async fn scan(&self, scan: &Scan) -> Result<()>;
}
