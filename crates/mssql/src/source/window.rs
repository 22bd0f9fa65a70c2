//! A window: a run of commits, whose changes are merged from all change tables into commit order.

use std::collections::{BTreeSet, HashMap};

use arrow_array::UInt8Array;
use chrono::Utc;
use piste_model::{Changes, Error, Op, Result, Seq, SourcePoint, TableChanges, Transaction};

use super::commits::{self, Commit};
use super::page::{ChangeKey, Page, PageQuery, PageRequest, read_pages};
use super::polled_table::PolledTable;
use super::watermarks::{self, OwnWrites};
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::sql;

const MAX_COMMITS: usize = 10_000;
/// The pages of all tables share this, whatever the size of a transaction.
const WINDOW_BYTES: usize = 32 << 20;
const MIN_PAGE_BYTES: usize = 32 << 10;
const MAX_PAGE_BYTES: usize = 8 << 20;
const PAGES_PER_ROUND_TRIP: usize = 50;
/// One query asks this many change tables whether they have changes.
const TABLES_PER_PROBE: usize = 500;

/// Queries that find which tables have changes in a range, with one index seek for each table.
///
/// Their text seldom changes, so the server compiles each once. The hint keeps it from doing so
/// again whenever one of the tables has new statistics.
pub(super) struct Probes(Vec<String>);

impl Probes {
    pub(super) fn new(tables: &[PolledTable]) -> Self {
        let probe = |(index, polled): (usize, &PolledTable)| {
            format!(
                "SELECT {index} WHERE EXISTS \
                 (SELECT 1 FROM {} WHERE __$start_lsn > @P1 AND __$start_lsn <= @P2)",
                sql::change_table(&polled.source_state.instance)
            )
        };
        let selects: Vec<_> = tables.iter().enumerate().map(probe).collect();
        let unite = |selects: &[String]| selects.join(" UNION ALL ") + " OPTION (KEEPFIXED PLAN)";
        Self(selects.chunks(TABLES_PER_PROBE).map(unite).collect())
    }
}

/// The commits that are being read, and how far each table with changes in them has been read.
pub(super) struct Window {
    commits: Vec<Commit>,
    after: Lsn,
    through: Lsn,
    pub(super) own_writes: OwnWrites,
    pub(super) has_passed_a_check: bool,
    /// One for each table that still has changes to give.
    cursors: Vec<TableCursor>,
}

/// One table's place in the window.
struct TableCursor {
    /// An index into the stream's tables.
    table: usize,
    /// `None` until the first page is read.
    page: Option<Page>,
    /// How many of the page's rows have been handed on.
    rows_taken: usize,
}

impl TableCursor {
    /// Where the page to read now starts. `None` if rows are left in this one, or it is the last.
    fn page_to_read(&self, window_start: Lsn) -> Option<ChangeKey> {
        match &self.page {
            None => Some(ChangeKey::first_after(window_start)),
            Some(page) if self.rows_taken == page.keys.len() => page.next_page_start,
            Some(_) => None,
        }
    }

    fn has_more(&self) -> bool {
        let has_more =
            |page: &Page| page.next_page_start.is_some() || self.rows_taken < page.keys.len();
        self.page.as_ref().is_none_or(has_more)
    }

    /// Takes the page's next rows, one for each of `seqs`.
    fn take(&mut self, polled: &PolledTable, seqs: Vec<Seq>) -> Result<TableChanges> {
        let Some(page) = &self.page else {
            return Err(Error::internal("changes were merged from a table that was not read"));
        };
        let first = self.rows_taken;
        let count = seqs.len();
        self.rows_taken += count;
        Ok(TableChanges {
            table: polled.table.id,
            version: polled.table.version,
            seqs: seqs.into(),
            ops: UInt8Array::from(page.ops[first..first + count].to_vec()),
            rows: page.rows.slice(first, count),
        })
    }
}

/// One row of some page, as the merge sorts it.
struct MergedRow {
    key: ChangeKey,
    /// An index into the window's cursors.
    cursor: usize,
    op: u8,
}

impl Window {
    /// Opens a window on the recorded commits between two positions. `None` if there are none.
    pub(super) async fn open(
        connection: &mut Connection,
        after: Lsn,
        before: Lsn,
        probes: &Probes,
    ) -> Result<Option<Self>> {
        let commits = commits::between(connection, after, before, MAX_COMMITS).await?;
        let Some(last_commit) = commits.last() else { return Ok(None) };
        let through = last_commit.lsn;
        let own_writes = watermarks::own_writes(connection, after, through).await?;
        let mut cursors = Vec::new();
        let watermarks: BTreeSet<_> = own_writes.watermarks.iter().map(|(_, at)| at).collect();
        let has_no_changes =
            |commit: &Commit| commit.is_idle_entry || watermarks.contains(&commit.lsn.position());
        let probes = if commits.iter().all(has_no_changes) { &[] } else { probes.0.as_slice() };
        for probe in probes {
            for row in connection.rows(probe, &[&after.bytes(), &through.bytes()]).await? {
                let table = row.unsigned(0)? as usize;
                cursors.push(TableCursor { table, page: None, rows_taken: 0 });
            }
        }
        Ok(Some(Self { commits, after, through, own_writes, has_passed_a_check: false, cursors }))
    }

    /// Whether the window took all the commits that there were, and was not cut short by its size.
    pub(super) fn reaches_newest_commit(&self) -> bool {
        self.commits.len() < MAX_COMMITS
    }

    /// The position of its last commit.
    pub(super) fn through(&self) -> Lsn {
        self.through
    }

    /// The window's last commit.
    pub(super) fn end(&self) -> SourcePoint {
        self.point_of(self.through)
    }

    fn point_of(&self, lsn: Lsn) -> SourcePoint {
        let index = self.commits.partition_point(|commit| commit.lsn < lsn);
        let time = self.commits.get(index).map_or_else(Utc::now, |commit| commit.time);
        SourcePoint { position: lsn.position(), time }
    }

    pub(super) fn is_finished(&self) -> bool {
        self.cursors.is_empty()
    }

    /// Reads a page for each table that needs one, and gives the changes that no unread one
    /// precedes.
    pub(super) async fn advance(
        &mut self,
        connection: &mut Connection,
        tables: &mut [PolledTable],
    ) -> Result<Changes> {
        let share = WINDOW_BYTES / self.cursors.len().max(1);
        let bytes = share.clamp(MIN_PAGE_BYTES, MAX_PAGE_BYTES);
        let mut unread: HashMap<_, _> = tables.iter_mut().enumerate().collect();
        let mut cursors = Vec::new();
        let mut queries = Vec::new();
        for cursor in &mut self.cursors {
            let Some(start) = cursor.page_to_read(self.after) else { continue };
            let Some(PolledTable { reader, table, source_state, .. }) =
                unread.remove(&cursor.table)
            else {
                return Err(Error::internal("a window has a table that is not followed"));
            };
            let request = PageRequest { start, through: self.through, bytes };
            let mask_ordinals = &source_state.mask_ordinals;
            queries.push(PageQuery { reader, table, mask_ordinals, request });
            cursors.push(cursor);
        }
        let mut pages = Vec::new();
        for queries in queries.chunks_mut(PAGES_PER_ROUND_TRIP) {
            pages.extend(read_pages(connection, queries).await?);
        }
        for (cursor, page) in cursors.into_iter().zip(pages) {
            cursor.page = Some(page);
            cursor.rows_taken = 0;
        }
        let changes = self.merge(tables)?;
        self.cursors.retain(TableCursor::has_more);
        Ok(changes)
    }

    /// Takes from the pages all the rows that no unread change precedes, and numbers them.
    fn merge(&mut self, tables: &[PolledTable]) -> Result<Changes> {
        let pages = self.cursors.iter().filter_map(|cursor| cursor.page.as_ref());
        let first_unread = pages.filter_map(|page| page.next_page_start).min();
        let merged = self.rows_before(first_unread);

        let mut seqs_by_cursor = vec![Vec::new(); self.cursors.len()];
        let mut transactions = Vec::new();
        let mut seq = 0;
        for rows in merged.chunk_by(|a, b| a.key.commit == b.key.commit) {
            let first_seq = seq;
            for row in rows {
                seqs_by_cursor[row.cursor].push(seq);
                // An update's old row shares its number with the new row.
                if row.op != Op::Before as u8 {
                    seq += 1;
                }
            }
            let commit = rows[0].key.commit;
            transactions.push(Transaction {
                changes: seq - first_seq,
                commit: self.point_of(commit),
                origin: self.own_writes.origins.get(&commit).copied(),
            });
        }
        let open = match (merged.last(), first_unread) {
            (Some(last), Some(unread)) => last.key.commit == unread.commit,
            _ => false,
        };

        let mut changed_tables = Vec::new();
        for (cursor, seqs) in self.cursors.iter_mut().zip(seqs_by_cursor) {
            if !seqs.is_empty() {
                changed_tables.push(cursor.take(&tables[cursor.table], seqs)?);
            }
        }
        Ok(Changes { first_seq: 0, transactions, open, tables: changed_tables })
    }

    /// The rows that are left in the pages and come before `limit`, in commit order.
    fn rows_before(&self, limit: Option<ChangeKey>) -> Vec<MergedRow> {
        let mut merged = Vec::new();
        for (index, cursor) in self.cursors.iter().enumerate() {
            let Some(page) = &cursor.page else { continue };
            for (&key, &op) in page.keys.iter().zip(&page.ops).skip(cursor.rows_taken) {
                if limit.is_some_and(|limit| key >= limit) {
                    break;
                }
                merged.push(MergedRow { key, cursor: index, op });
            }
        }
        // The sort is stable, so each table's rows keep their order.
        merged.sort_by_key(|row| row.key);
        merged
    }
}
