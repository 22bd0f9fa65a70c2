//! Reads one change table in pages of bounded size.

use futures_util::TryStreamExt;
use piste_model::{Error, Op, Result, Rows};

use super::stream::Followed;
use crate::connection::{Connection, Row};
use crate::decode::{Cell, Decoder, is_null};
use crate::lsn::Lsn;
use crate::sql;
use crate::types::{is_large, is_legacy_large, select_list_as_declared};

/// The columns before the table's own in a page's query.
const LEADING_COLUMNS: usize = 5;
/// The two rows of an update share their [`ChangeKey`], and no page ends between them.
const ROWS_PER_KEY: i64 = 2;

const DELETE: i32 = 1;
const INSERT: i32 = 2;
const OLD_ROW: i32 = 3;
const NEW_ROW: i32 = 4;

/// The order of changes, across tables too. By `seqval` alone, `SET id = id + 1` loses rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ChangeKey {
    pub(crate) commit: Lsn,
    command: i32,
    seqval: Lsn,
}

impl ChangeKey {
    pub(crate) fn first_after(commit: Lsn) -> Self {
        Self { commit: commit.successor(), command: i32::MIN, seqval: Lsn::default() }
    }

    fn of(row: &Row) -> Result<Self> {
        let command = row.optional(1)?.ok_or_else(|| {
            Error::config("the change table has no __$command_id values: update SQL Server")
        })?;
        Ok(Self {
            commit: Lsn::from_bytes(row.get(0)?)?,
            command,
            seqval: Lsn::from_bytes(row.get(2)?)?,
        })
    }
}

/// How many rows to ask for so that an answer has about the bytes wanted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizer {
    row_bytes: usize,
}

impl Sizer {
    pub(crate) fn new(table: &piste_model::TableDef) -> Self {
        let guess = if table.columns.iter().any(is_large) { 64 << 10 } else { 1 << 10 };
        Self { row_bytes: guess }
    }

    pub(crate) fn rows_in(self, bytes: usize) -> i64 {
        (bytes / self.row_bytes).max(1) as i64
    }

    /// Believes in larger rows at once, and in smaller ones step by step.
    pub(crate) fn saw(&mut self, rows: usize, bytes: usize) {
        if let Some(row_bytes) = bytes.checked_div(rows) {
            self.row_bytes = row_bytes.max(self.row_bytes / 8).max(1);
        }
    }
}

pub(crate) struct Page {
    pub(crate) keys: Vec<ChangeKey>,
    pub(crate) ops: Vec<u8>,
    pub(crate) rows: Rows,
    /// The first change that did not fit.
    pub(crate) more_from: Option<ChangeKey>,
}

pub(crate) fn page_sql(table: &piste_model::TableDef, instance: &str) -> String {
    format!(
        "SELECT TOP (@P5) t.__$start_lsn, t.__$command_id, t.__$seqval, t.__$operation, \
           t.__$update_mask, {} FROM {} AS t \
         WHERE t.__$start_lsn >= @P1 AND t.__$start_lsn <= @P4 AND (t.__$start_lsn > @P1 \
           OR (t.__$start_lsn = @P1 AND t.__$command_id > @P2) \
           OR (t.__$start_lsn = @P1 AND t.__$command_id = @P2 AND t.__$seqval >= @P3)) \
         ORDER BY t.__$start_lsn, t.__$command_id, t.__$seqval, t.__$operation",
        select_list_as_declared(&table.columns),
        sql::change_table(instance)
    )
}

/// Reads the changes from `from` on that were committed through `through`, up to about `bytes`.
pub(crate) async fn read(
    connection: &mut Connection,
    table: &mut Followed,
    (from, through): (ChangeKey, Lsn),
    bytes: usize,
) -> Result<Page> {
    let wanted = table.sizer.rows_in(bytes);
    let limit = wanted + ROWS_PER_KEY;
    let (commit, seqval) = (from.commit.bytes(), from.seqval.bytes());
    let mut rows = connection
        .stream(&table.page_sql, &[&commit, &from.command, &seqval, &through.bytes(), &limit])
        .await?;
    let mut page = PageBuilder {
        table,
        decoder: Decoder::new(&table.table),
        keys: Vec::new(),
        ops: Vec::new(),
    };
    let (mut taken, mut last_key, mut more_from, mut old_row) = (0, None, None, None);
    while let Some(row) = rows.try_next().await? {
        if more_from.is_some() {
            continue;
        }
        let key = ChangeKey::of(&row)?;
        let full = taken >= wanted || page.decoder.rows.bytes >= 2 * bytes;
        if last_key.replace(key) != Some(key) && full {
            more_from = Some(key);
            continue;
        }
        taken += 1;
        match (row.get(3)?, old_row.take()) {
            (INSERT, None) => page.push(key, Op::Insert, row.cells(LEADING_COLUMNS).map(Some))?,
            (DELETE, None) => page.push_delete(key, &row)?,
            (OLD_ROW, None) => old_row = Some(row),
            (NEW_ROW, Some(old)) => page.push_update(key, &old, &row)?,
            _ => return Err(out_of_order(table, key)),
        }
    }
    if old_row.is_some() || (taken == limit && more_from.is_none()) {
        return Err(out_of_order(table, last_key.unwrap_or(from)));
    }
    let PageBuilder { decoder: Decoder { mut rows, .. }, keys, ops, .. } = page;
    table.sizer.saw(rows.len(), rows.bytes);
    Ok(Page { keys, ops, rows: rows.finish(), more_from })
}

fn out_of_order(table: &Followed, key: ChangeKey) -> Error {
    Error::data(format!("the changes of {} at {} do not pair up", table.table.name, key.commit))
}

struct PageBuilder<'a> {
    table: &'a Followed,
    decoder: Decoder,
    keys: Vec<ChangeKey>,
    ops: Vec<u8>,
}

impl PageBuilder<'_> {
    fn push<'c>(
        &mut self,
        key: ChangeKey,
        op: Op,
        cells: impl Iterator<Item = Option<&'c Cell>>,
    ) -> Result<()> {
        self.keys.push(key);
        self.ops.push(op as u8);
        self.decoder.push(cells)
    }

    fn push_delete(&mut self, key: ChangeKey, row: &Row) -> Result<()> {
        let cells = row.cells(LEADING_COLUMNS).zip(&self.table.table.columns);
        // Servers have been seen to give NULL for a NOT NULL column of a deleted row.
        let known = cells.map(|(cell, column)| {
            Some(cell).filter(|_| !is_null(cell) || (column.nullable && !is_legacy_large(column)))
        });
        self.push(key, Op::Delete, known)
    }

    fn push_update(&mut self, key: ChangeKey, old: &Row, new: &Row) -> Result<()> {
        let Followed { table, source_state, .. } = self.table;
        // Bytes are compared: to the server 'a' may equal 'A', but not to a target.
        let differs = |&index: &usize| {
            old.cells(LEADING_COLUMNS + index).next() != new.cells(LEADING_COLUMNS + index).next()
        };
        if table.is_keyless() || table.key.iter().any(differs) {
            let mask: &[u8] = new.get(4)?;
            let changed = |index| {
                source_state.ordinals.get(index).is_none_or(|&ordinal| has_bit(mask, ordinal))
            };
            let cells =
                old.cells(LEADING_COLUMNS).zip(new.cells(LEADING_COLUMNS)).zip(&table.columns);
            let before = cells.enumerate().map(|(index, ((old, new), column))| match column {
                _ if is_large(column) && !changed(index) => Some(new),
                _ if is_legacy_large(column) => None,
                // As for a default that was added after the row was last written.
                _ if is_null(old) && !column.nullable => None,
                _ => Some(old),
            });
            self.push(key, Op::Before, before)?;
        }
        self.push(key, Op::Update, new.cells(LEADING_COLUMNS).map(Some))
    }
}

/// Ordinal 1 is the lowest bit of the *last* byte.
fn has_bit(mask: &[u8], ordinal: usize) -> bool {
    let bit = ordinal.saturating_sub(1);
    mask.iter().rev().nth(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 1)
}

#[cfg(test)]
#[test]
fn the_update_mask_is_read_from_its_end() {
    let set: Vec<_> = (1..=16).filter(|&ordinal| has_bit(&[0x01, 0x04], ordinal)).collect();
    assert_eq!(set, [3, 9]);
}
