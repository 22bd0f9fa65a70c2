//! What the loaders of all sources share: reading a table range by range, and sending rows in
//! pieces.
//!
//! A *range* is the result of one query: the next rows by key, after the last key of the range
//! before. It goes to the trail in one or more *pieces*. Each piece carries its last key, so that a
//! load can go on from there after a kill.

use async_trait::async_trait;
use piste_model::{Result, Rows, RowsBuilder};

use crate::load::{LoadEvent, LoadJob};

/// Runs a source's queries for the ranges of one table.
#[async_trait]
pub trait KeyRangeReader: Send {
    /// How many rows the next range should have, at least one. `previous` is the range before,
    /// which was full.
    fn next_range_rows(&mut self, previous: Option<&SentRows>) -> usize;

    /// Sends the first `limit` rows whose key follows `after`, with [`RowOrder::ByKey`].
    async fn send_range(&mut self, after: Option<&[String]>, limit: usize) -> Result<SentRows>;
}

/// Sends a job's table range by range, from the job's last key on. A short range is the last.
pub async fn send_key_ranges(job: &LoadJob, reader: &mut impl KeyRangeReader) -> Result<()> {
    let mut last_key = job.last_key.clone();
    let mut wanted_rows = reader.next_range_rows(None);
    loop {
        let limit = wanted_rows.min(job.max_rows());
        let sent = reader.send_range(last_key.as_deref(), limit).await?;
        if sent.rows < limit {
            return Ok(());
        }
        wanted_rows = reader.next_range_rows(Some(&sent));
        last_key = sent.last_key;
    }
}

/// The order of a query's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowOrder {
    /// A load can go on after any of them.
    ByKey,
    Any,
}

/// What one query has sent.
#[derive(Debug, Default)]
pub struct SentRows {
    pub rows: usize,
    pub bytes: usize,
    /// The key of the last row, if the rows are in key order and there are any.
    pub last_key: Option<Vec<String>>,
}

/// Sends the rows of one query to a job, piece by piece.
pub struct PieceSender<'a> {
    job: &'a LoadJob,
    order: RowOrder,
    sent: SentRows,
}

impl<'a> PieceSender<'a> {
    pub fn new(job: &'a LoadJob, order: RowOrder) -> Self {
        Self { job, order, sent: SentRows::default() }
    }

    /// Whether the rows that have gathered should be sent now.
    pub fn is_full(&self, piece: &RowsBuilder) -> bool {
        self.job.piece_is_full(piece.len(), piece.bytes)
    }

    /// Sends the rows that have gathered, if any, and leaves the builder empty.
    ///
    /// `last_key` gives the key of the last of them, in the form that the source takes it back.
    pub async fn send(
        &mut self,
        piece: &mut RowsBuilder,
        last_key: impl FnOnce(&Rows) -> Vec<String>,
    ) -> Result<()> {
        if piece.is_empty() {
            return Ok(());
        }
        self.sent.rows += piece.len();
        self.sent.bytes += piece.bytes;
        let rows = piece.finish();
        if self.order == RowOrder::ByKey {
            self.sent.last_key = Some(last_key(&rows));
        }
        self.job.send(LoadEvent::Rows { rows, last_key: self.sent.last_key.clone() }).await
    }

    pub fn finish(self) -> SentRows {
        self.sent
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use piste_model::{TableDef, TableName};
    use tokio::sync::mpsc;
    use uuid::Uuid;

    use super::*;
    use crate::{FollowedTable, RateLimiter};

    /// A table with the keys 1 to 10, which asks for two rows at first and then doubles that.
    #[derive(Default)]
    struct TenRows {
        /// The key after which each range started, and its limit.
        requests: Vec<(usize, usize)>,
    }

    #[async_trait]
    impl KeyRangeReader for TenRows {
        fn next_range_rows(&mut self, previous: Option<&SentRows>) -> usize {
            previous.map_or(2, |sent| 2 * sent.rows)
        }

        async fn send_range(&mut self, after: Option<&[String]>, limit: usize) -> Result<SentRows> {
            let after = after.map_or(0, |key| key[0].parse().unwrap());
            self.requests.push((after, limit));
            let last = (after + limit).min(10);
            Ok(SentRows { rows: last - after, bytes: 0, last_key: Some(vec![last.to_string()]) })
        }
    }

    fn job() -> LoadJob {
        let table = Arc::new(TableDef::new(1, TableName::new("s", "t"), Vec::new(), Vec::new()));
        let source_state = serde_json::Value::Null;
        LoadJob {
            table: FollowedTable { table, source_state, schema_fingerprint: None },
            last_key: None,
            snapshot: false,
            watermark: Uuid::nil(),
            rate_limiter: None,
            events: mpsc::channel(1).0,
        }
    }

    fn requests_of(job: &LoadJob) -> Vec<(usize, usize)> {
        let mut reader = TenRows::default();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(send_key_ranges(job, &mut reader)).unwrap();
        reader.requests
    }

    #[test]
    fn each_range_starts_after_the_last_key_until_one_is_short() {
        assert_eq!(requests_of(&job()), [(0, 2), (2, 4), (6, 8)]);
    }

    #[test]
    fn an_interrupted_load_goes_on_and_a_full_range_is_never_the_last() {
        let job = LoadJob { last_key: Some(vec!["8".into()]), ..job() };
        assert_eq!(requests_of(&job), [(8, 2), (10, 4)]);
    }

    #[test]
    fn a_rate_limit_caps_the_ranges() {
        let job = LoadJob { rate_limiter: Some(Arc::new(RateLimiter::new(6))), ..job() };
        assert_eq!(requests_of(&job), [(0, 2), (2, 3), (5, 3), (8, 3)]);
    }
}
