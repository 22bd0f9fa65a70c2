//! A run of commits, whose changes are merged from all busy tables into commit order.

use arrow_array::UInt8Array;
use chrono::{DateTime, TimeDelta, Utc};
use piste_model::{Changes, Error, Op, Result, SourcePoint, TableChanges, Transaction};

use super::page::{self, ChangeKey, Page};
use super::stream::Followed;
use super::watermarks::{self, Watermarks};
use crate::connection::{Connection, Row};
use crate::decode::timestamp_ticks;
use crate::lsn::Lsn;

const COMMITS_PER_WINDOW: usize = 10_000;
/// The pages of all busy tables share this, whatever the size of a transaction.
const WINDOW_BYTES: usize = 32 << 20;
const PAGE_BYTES: std::ops::RangeInclusive<usize> = (32 << 10)..=(8 << 20);

/// Commit times are the server's local time, so they come with its offset.
const COMMIT_COLUMNS: &str = "start_lsn, tran_end_time, DATEPART(TZOFFSET, SYSDATETIMEOFFSET())";

fn commit_of(row: &Row) -> Result<(Lsn, DateTime<Utc>)> {
    let ticks = row.cells(1).next().and_then(timestamp_ticks);
    let local = ticks.and_then(|ticks| DateTime::from_timestamp_micros(ticks / 10));
    let offset = TimeDelta::minutes(row.get::<i32>(2)?.into());
    Ok((Lsn::from_bytes(row.get(0)?)?, local.map_or_else(Utc::now, |local| local - offset)))
}

/// The last recorded commit, or the last at or before `limit`.
pub(crate) async fn point_at(
    connection: &mut Connection,
    limit: Option<Lsn>,
) -> Result<SourcePoint> {
    let sql = format!(
        "SELECT TOP (1) {COMMIT_COLUMNS} FROM cdc.lsn_time_mapping WHERE start_lsn <= @P1 ORDER BY start_lsn DESC; SELECT sys.fn_cdc_get_max_lsn()"
    );
    let [last, newest] = connection.results(&sql, &[&limit.unwrap_or(Lsn::MAX).bytes()]).await?;
    let newest = newest.first().map(|row| row.lsn(0)).transpose()?.flatten().unwrap_or_default();
    let (lsn, time) = match (last.first().map(commit_of).transpose()?, limit) {
        (_, Some(limit)) if limit > newest => {
            return Err(Error::config(format!(
                "CDC has not reached position {limit}: its newest is {newest}"
            )));
        }
        (None, Some(limit)) => {
            return Err(Error::data(format!(
                "the source no longer has the changes after {limit}: CDC cleanup has deleted them"
            )));
        }
        (last, _) => last.unwrap_or((Lsn::default(), Utc::now())),
    };
    Ok(SourcePoint { position: lsn.position(), time })
}

pub(crate) struct Window {
    commits: Vec<(Lsn, DateTime<Utc>)>,
    pub(crate) after: Lsn,
    pub(crate) through: Lsn,
    pub(super) watermarks: Watermarks,
    lanes: Vec<Lane>,
}

/// One busy table's place in the window.
struct Lane {
    table: usize,
    page: Option<Page>,
    /// How many of the page's rows have been handed on.
    taken: usize,
}

impl Window {
    /// The commits between the two that the capture job has recorded; `None` if there are none.
    pub(crate) async fn open(
        connection: &mut Connection,
        after: Lsn,
        before: Lsn,
    ) -> Result<Option<Self>> {
        let sql = format!(
            "SELECT TOP ({COMMITS_PER_WINDOW}) {COMMIT_COLUMNS} FROM cdc.lsn_time_mapping WHERE start_lsn > @P1 AND start_lsn < @P2 ORDER BY start_lsn"
        );
        let commits = connection
            .rows(&sql, &[&after.bytes(), &before.bytes()])
            .await?
            .iter()
            .map(commit_of)
            .collect::<Result<Vec<_>>>()?;
        let Some(&(through, _)) = commits.last() else { return Ok(None) };
        Ok(Some(Self {
            commits,
            after,
            through,
            watermarks: watermarks::between(connection, after, through).await?,
            lanes: Vec::new(),
        }))
    }

    pub(crate) fn add_busy_table(&mut self, table: usize) {
        self.lanes.push(Lane { table, page: None, taken: 0 });
    }

    pub(crate) fn reaches_newest_commit(&self) -> bool {
        self.commits.len() < COMMITS_PER_WINDOW
    }

    pub(crate) fn point(&self, commit: Lsn) -> SourcePoint {
        let index = self.commits.partition_point(|(lsn, _)| *lsn < commit);
        let time = self.commits.get(index).map_or_else(Utc::now, |(_, time)| *time);
        SourcePoint { position: commit.position(), time }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.lanes.is_empty()
    }

    /// Reads a page for each table that needs one, and gives all changes that no unread one precedes.
    pub(crate) async fn advance(
        &mut self,
        connection: &mut Connection,
        tables: &mut [Followed],
    ) -> Result<Changes> {
        let bytes =
            (WINDOW_BYTES / self.lanes.len().max(1)).clamp(*PAGE_BYTES.start(), *PAGE_BYTES.end());
        for lane in &mut self.lanes {
            let from = match &lane.page {
                None => Some(ChangeKey::first_after(self.after)),
                Some(page) => page.more_from.filter(|_| lane.taken == page.keys.len()),
            };
            if let Some(from) = from {
                let table =
                    tables.get_mut(lane.table).ok_or_else(|| Error::data("no such table"))?;
                lane.page = Some(page::read(connection, table, (from, self.through), bytes).await?);
                lane.taken = 0;
            }
        }
        let changes = self.merge(tables);
        let unfinished =
            |lane: &Lane, page: &Page| page.more_from.is_some() || lane.taken < page.keys.len();
        self.lanes.retain(|lane| lane.page.as_ref().is_some_and(|page| unfinished(lane, page)));
        Ok(changes)
    }

    fn merge(&mut self, tables: &[Followed]) -> Changes {
        let pages = || self.lanes.iter().filter_map(|lane| Some((lane, lane.page.as_ref()?)));
        let unread = pages().filter_map(|(_, page)| page.more_from).min();
        let mut order = Vec::new();
        for (index, (lane, page)) in pages().enumerate() {
            let rows = page.keys.iter().zip(&page.ops).skip(lane.taken);
            let due = rows.take_while(|(key, _)| unread.is_none_or(|unread| **key < unread));
            order.extend(due.map(|(&key, &op)| (key, index, op)));
        }
        // Stable, so that each table's rows keep their order.
        order.sort_by_key(|&(key, ..)| key);

        let mut seqs = vec![Vec::new(); self.lanes.len()];
        let mut transactions = Vec::new();
        let mut seq = 0;
        for rows in order.chunk_by(|a, b| a.0.commit == b.0.commit) {
            let first = seq;
            for &(_, lane, op) in rows {
                seqs[lane].push(seq);
                seq += u64::from(op != Op::Before as u8);
            }
            let commit = self.point(rows[0].0.commit);
            transactions.push(Transaction {
                changes: seq - first,
                commit,
                origin: self.watermarks.origins.get(&rows[0].0.commit).cloned(),
            });
        }
        let open =
            order.last().zip(unread).is_some_and(|(last, unread)| last.0.commit == unread.commit);

        let mut changed = Vec::new();
        for (lane, seqs) in self.lanes.iter_mut().zip(seqs).filter(|(_, seqs)| !seqs.is_empty()) {
            let (Some(page), table) = (&lane.page, &tables[lane.table].table) else { continue };
            let (from, count) = (lane.taken, seqs.len());
            changed.push(TableChanges {
                table: table.id,
                version: table.version,
                seqs: seqs.into(),
                ops: UInt8Array::from(page.ops[from..from + count].to_vec()),
                rows: page.rows.slice(from, count),
            });
            lane.taken += count;
        }
        Changes { first_seq: 0, transactions, open, tables: changed }
    }
}
