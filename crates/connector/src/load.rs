use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use piste_model::{Error, Position, Result, Rows};
use tokio::sync::{Mutex, mpsc};
use tokio::time::Instant;
use uuid::Uuid;

use crate::FollowedTable;

/// Rows go to the trail in pieces of about this size.
const PIECE_BYTES: usize = 4 << 20;

/// A cap on the rows per second of all loads that share it.
pub struct RateLimiter {
    rate: u64,
    free_at: Mutex<Instant>,
}

impl RateLimiter {
    pub fn new(rate: u64) -> Self {
        Self { rate, free_at: Mutex::new(Instant::now()) }
    }

    async fn wait_for(&self, rows: usize) {
        let mut free_at = self.free_at.lock().await;
        *free_at =
            Instant::now().max(*free_at) + Duration::from_secs_f64(rows as f64 / self.rate as f64);
        tokio::time::sleep_until(*free_at).await;
    }
}

/// The rows that have one of these values in a column.
pub struct Subset {
    pub column: usize,
    pub values: Vec<String>,
}

impl Subset {
    /// Something to select from: `table` itself, or else the subset of it, as `t`.
    pub fn of(
        subset: Option<&Self>,
        table: &str,
        name: impl Fn(usize) -> String,
        literal: impl Fn(&str) -> String,
    ) -> String {
        let Some(Self { column, values }) = subset else { return format!("{table} AS t") };
        let values: Vec<_> = values.iter().map(|value| literal(value)).collect();
        format!("(SELECT * FROM {table} WHERE {} IN ({})) AS t", name(*column), values.join(", "))
    }
}

pub struct LoadJob {
    pub table: FollowedTable,
    /// Go on after this key, as an earlier [`LoadEvent::Rows`] gave it.
    pub last_key: Option<Vec<String>>,
    /// Key ranges will not do.
    pub snapshot: bool,
    /// The mark to commit; [`Loaded`] says when. It also tells this job's events from others'.
    pub watermark: Uuid,
    pub rate_limiter: Option<Arc<RateLimiter>>,
    pub events: mpsc::Sender<(Uuid, LoadEvent)>,
}

/// One plain query over a table, for a comparison.
pub struct Scan {
    /// Says which table, at what pace, and where its rows go. Its mark is not committed.
    pub job: LoadJob,
    pub subset: Option<Subset>,
}

impl LoadJob {
    /// The most rows to ask the source for at once.
    pub fn max_rows(&self) -> usize {
        self.rate_limiter
            .as_ref()
            .map_or(usize::MAX, |rate_limiter| rate_limiter.rate.div_ceil(2) as usize)
    }

    pub fn piece_is_full(&self, rows: usize, bytes: usize) -> bool {
        bytes >= PIECE_BYTES || rows >= self.max_rows()
    }

    /// Waits while the trail is busy, which bounds the memory of a load.
    pub async fn send(&self, event: LoadEvent) -> Result<()> {
        if let (Some(rate_limiter), LoadEvent::Rows { rows, .. }) = (&self.rate_limiter, &event) {
            rate_limiter.wait_for(rows.len()).await;
        }
        self.events
            .send((self.watermark, event))
            .await
            .map_err(|_| Error::transient("the load was given up"))
    }
}

#[derive(Debug)]
pub enum LoadEvent {
    /// Roughly how many rows the table has.
    Estimate(u64),
    /// What the load waits for in the source, or `None` once it goes on.
    Waiting(Option<String>),
    Rows {
        rows: Rows,
        last_key: Option<Vec<String>>,
    },
    Done(Result<Loaded>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loaded {
    /// Each key was read once, at some moment before the mark.
    InRanges,
    /// The rows are exactly the table as it was at the mark.
    AtWatermark,
    /// The rows are exactly the table as it was at this position, which the mark follows.
    At(Position),
}

/// Reads whole tables beside the change stream, with the same conversions.
#[async_trait]
pub trait Loader: Send + Sync + 'static {
    async fn load(&self, job: &LoadJob) -> Result<Loaded>;

    /// Sends the rows of one query with no order, range or mark. It shares only the conversions
    /// with `load`, so a row that a load misses shows as a difference.
    async fn scan(&self, scan: &Scan) -> Result<()>;
}
