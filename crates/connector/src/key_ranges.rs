//! What the loaders of all sources share: reading a table range by range, and sending rows in
//! pieces.
//!
//! A *range* is the result of one query: the next rows by key, after the last key of the range
//! before. It goes to the trail in one or more *pieces*. Each piece carries its last key, so that a
//! load can go on from there after a kill.

mod parallel;

use async_trait::async_trait;
use piste_model::{Result, Rows, RowsBuilder};
use tokio::sync::mpsc;

pub use self::parallel::ConnectionBudget;
use self::parallel::{Queued, send_in_parallel};
use crate::load::{LoadEvent, LoadJob};

/// The first `limit` rows whose key follows `after`, less those whose key follows `through`.
#[derive(Clone, Copy, Debug)]
pub struct KeyRange<'a> {
    pub after: Option<&'a [String]>,
    pub through: Option<&'a [String]>,
    pub limit: usize,
}

/// Runs a source's queries for the ranges of one table, on one connection.
#[async_trait]
pub trait KeyRangeReader: Send + Sized {
    type Opening: Send + Sync;

    /// How many rows the next range should have, at least one. `previous` is the range before,
    /// which was full.
    fn next_range_rows(&mut self, previous: Option<&SentRows>) -> usize;

    /// Sends the range's rows in the order of their keys.
    async fn send_range(&mut self, range: KeyRange<'_>, pieces: &mut PieceSender<'_>)
    -> Result<()>;

    /// Whether it can find a key ahead, and end a range there.
    fn can_split(&self) -> bool;

    /// A later key, about so many rows after this one. `None` near the table's end.
    async fn key_ahead(&mut self, after: &[String], rows: usize) -> Result<Option<Vec<String>>>;

    /// What it takes to open another reader of the same table.
    fn opening(&self) -> Self::Opening;

    /// Opens such a reader, on a connection of its own.
    async fn open(opening: &Self::Opening) -> Result<Self>;

    /// Ends a reader that [`Self::open`] has given.
    async fn close(self) {}
}

/// Sends a job's table range by range, from the job's last key on. A short range is the last.
/// After the first, ranges are read over several connections if the job may have those.
pub async fn send_key_ranges(job: &LoadJob, reader: &mut impl KeyRangeReader) -> Result<()> {
    let mut last_key = job.last_key.clone();
    let mut wanted_rows = reader.next_range_rows(None);
    loop {
        let limit = wanted_rows.min(job.max_rows());
        let mut pieces = PieceSender::new(job, RowOrder::ByKey);
        let range = KeyRange { after: last_key.as_deref(), through: None, limit };
        reader.send_range(range, &mut pieces).await?;
        let sent = pieces.finish();
        if sent.rows < limit {
            return Ok(());
        }
        if let Some(budget) = job.connections.as_deref().filter(|_| reader.can_split()) {
            return send_in_parallel(job, budget, reader, sent).await;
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
    /// Where the pieces wait for those of earlier ranges, if there may be any.
    queue: Option<&'a mpsc::Sender<Queued>>,
}

impl<'a> PieceSender<'a> {
    pub fn new(job: &'a LoadJob, order: RowOrder) -> Self {
        Self { job, order, sent: SentRows::default(), queue: None }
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
        let event = LoadEvent::Rows { rows, last_key: self.sent.last_key.clone() };
        match self.queue {
            Some(queue) => Queued::Piece(event).send(queue).await,
            None => self.job.send(event).await,
        }
    }

    pub fn rows_sent(&self) -> usize {
        self.sent.rows
    }

    pub fn finish(self) -> SentRows {
        self.sent
    }
}

#[cfg(test)]
mod tests;
