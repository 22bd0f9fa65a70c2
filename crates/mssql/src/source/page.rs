//! Reads change tables in pages of bounded size.

use std::sync::Arc;

use futures_util::TryStreamExt;
use piste_model::{CellState, Column, Error, Op, Result, Rows, TableDef};
use tiberius::ToSql;

use super::row_size::RowSizeEstimate;
use crate::connection::{Cell, Connection, Row};
use crate::decode::{GivenCell, RowDecoder, is_null};
use crate::lsn::Lsn;
use crate::sql;
use crate::types::{change_table_select_list, is_large, is_legacy_large};

// The columns of a page's query.
const COMMIT_COLUMN: usize = 0;
const COMMAND_COLUMN: usize = 1;
const SEQVAL_COLUMN: usize = 2;
const OPERATION_COLUMN: usize = 3;
const UPDATE_MASK_COLUMN: usize = 4;
const FIRST_TABLE_COLUMN: usize = 5;

const PARAMETER_DECLARATIONS: &str =
    "@P1 binary(10), @P2 int, @P3 binary(10), @P4 binary(10), @P5 bigint";
const PARAMETERS_PER_PAGE: usize = 5;
const RESULT_SETS_PER_PAGE: usize = 2;

// The values of `__$operation`. An update is an old row followed by a new one.
const DELETE: i32 = 1;
const INSERT: i32 = 2;
const OLD_ROW: i32 = 3;
const NEW_ROW: i32 = 4;

/// The two rows of an update share their [`ChangeKey`], and no page ends between them.
const MAX_ROWS_PER_KEY: usize = 2;

/// A change's place in the order of all changes, across tables too.
///
/// Ordered by `seqval` alone, without `command`, `SET id = id + 1` would lose rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ChangeKey {
    pub(super) commit: Lsn,
    command: i32,
    seqval: Lsn,
}

impl ChangeKey {
    /// The lowest key that a change of a later commit can have.
    pub(super) fn first_after(commit: Lsn) -> Self {
        Self { commit: commit.successor(), command: i32::MIN, seqval: Lsn::ZERO }
    }

    fn of(row: &Row) -> Result<Self> {
        let command = row.optional(COMMAND_COLUMN)?.ok_or_else(|| {
            Error::config("the change table has no __$command_id values: update SQL Server")
        })?;
        Ok(Self { commit: row.lsn(COMMIT_COLUMN)?, command, seqval: row.lsn(SEQVAL_COLUMN)? })
    }
}

/// Consecutive changes of one table. `keys`, `ops` and `rows` have the same length.
pub(super) struct Page {
    pub(super) keys: Vec<ChangeKey>,
    /// Each is an [`Op`].
    pub(super) ops: Vec<u8>,
    pub(super) rows: Rows,
    /// The size of the rows as they were read.
    bytes: usize,
    /// The first change that did not fit, if any.
    pub(super) next_page_start: Option<ChangeKey>,
}

/// Asks for the changes from `start` on that were committed through `through`, up to about `bytes`.
#[derive(Clone, Copy)]
pub(super) struct PageRequest {
    pub(super) start: ChangeKey,
    pub(super) through: Lsn,
    pub(super) bytes: usize,
}

/// The query for one change table's pages, and what its results have shown of their size.
pub(super) struct PageReader {
    sql: String,
    row_size: RowSizeEstimate,
}

impl PageReader {
    pub(super) fn new(table: &TableDef, instance: &str) -> Self {
        let select = format!(
            "SELECT TOP (@P5) t.__$start_lsn, t.__$command_id, t.__$seqval, t.__$operation, \
               t.__$update_mask, {} FROM {} AS t",
            change_table_select_list(&table.columns),
            sql::change_table(instance)
        );
        let order = "ORDER BY t.__$start_lsn, t.__$command_id, t.__$seqval, t.__$operation";
        // The rest of one commit, and then the later ones. Each is a seek, which one query with an
        // OR over both need not be: it could read a large transaction again for each page.
        let sql = format!(
            "{select} WHERE t.__$start_lsn = @P1 AND t.__$command_id >= @P2 \
               AND (t.__$command_id > @P2 OR t.__$seqval >= @P3) {order}; \
             SET @P5 = @P5 - @@ROWCOUNT; \
             {select} WHERE t.__$start_lsn > @P1 AND t.__$start_lsn <= @P4 {order}"
        );
        Self { sql, row_size: RowSizeEstimate::new(table) }
    }
}

/// One table's part in a round trip.
pub(super) struct PageQuery<'a> {
    pub(super) reader: &'a mut PageReader,
    pub(super) table: &'a Arc<TableDef>,
    /// Each column's bit in the update mask.
    pub(super) mask_ordinals: &'a [usize],
    pub(super) request: PageRequest,
}

impl PageQuery<'_> {
    fn wanted_rows(&self) -> usize {
        self.reader.row_size.rows_in(self.request.bytes)
    }

    /// The values of the query's parameters, of the types in [`PARAMETER_DECLARATIONS`].
    fn arguments(&self) -> [Box<dyn ToSql>; PARAMETERS_PER_PAGE] {
        let PageRequest { start, through, .. } = self.request;
        // The spare rows finish the last change, and show where the next page starts.
        let limit = self.wanted_rows() + MAX_ROWS_PER_KEY;
        [
            Box::new(start.commit.bytes().to_vec()),
            Box::new(start.command),
            Box::new(start.seqval.bytes().to_vec()),
            Box::new(through.bytes().to_vec()),
            Box::new(limit as i64),
        ]
    }
}

/// Reads a page for each of the queries, in one round trip.
pub(super) async fn read_pages(
    connection: &mut Connection,
    queries: &mut [PageQuery<'_>],
) -> Result<Vec<Page>> {
    let (sql, arguments) = request_for(queries);
    let parameters: Vec<&dyn ToSql> = arguments.iter().map(Box::as_ref).collect();
    let mut rows = connection.stream(&sql, &parameters).await?;
    let mut builders: Vec<_> = queries.iter().map(PageBuilder::new).collect();
    while let Some(row) = rows.try_next().await? {
        let builder = builders.get_mut(row.result_set() / RESULT_SETS_PER_PAGE);
        builder.ok_or_else(|| Error::internal("a row belongs to no page"))?.take_row(row)?;
    }
    let pages = builders.into_iter().map(PageBuilder::finish).collect::<Result<Vec<_>>>()?;
    for (query, page) in queries.iter_mut().zip(&pages) {
        query.reader.row_size.observe(page.rows.len(), page.bytes);
    }
    Ok(pages)
}

/// The SQL and the arguments for a round trip. Several queries are passed as arguments themselves,
/// so that the server compiles each once, whichever others come with it.
fn request_for(queries: &[PageQuery<'_>]) -> (String, Vec<Box<dyn ToSql>>) {
    if let [query] = queries {
        return (query.reader.sql.clone(), query.arguments().into());
    }
    let mut calls = Vec::new();
    let mut arguments: Vec<Box<dyn ToSql>> = Vec::new();
    for query in queries {
        arguments.push(Box::new(query.reader.sql.clone()));
        let text = arguments.len();
        arguments.extend(query.arguments());
        let values = sql::list((text + 1..=arguments.len()).map(|number| format!("@P{number}")));
        calls.push(format!("EXEC sp_executesql @P{text}, N'{PARAMETER_DECLARATIONS}', {values}"));
    }
    (calls.join("; "), arguments)
}

fn unpaired_rows(table: &TableDef, key: ChangeKey) -> Error {
    Error::data(format!("the changes of {} at {} do not pair up", table.name, key.commit))
}

/// Turns a change table's rows into piste's changes.
struct PageBuilder<'a> {
    table: &'a TableDef,
    mask_ordinals: &'a [usize],
    decoder: RowDecoder,
    keys: Vec<ChangeKey>,
    ops: Vec<u8>,
    /// The old row of an update, until its new row comes.
    old_row: Option<Row>,
    request: PageRequest,
    wanted_rows: usize,
    rows_taken: usize,
    last_key: Option<ChangeKey>,
    next_page_start: Option<ChangeKey>,
}

impl<'a> PageBuilder<'a> {
    fn new(query: &PageQuery<'a>) -> Self {
        Self {
            table: query.table,
            mask_ordinals: query.mask_ordinals,
            decoder: RowDecoder::new(query.table),
            keys: Vec::new(),
            ops: Vec::new(),
            old_row: None,
            request: query.request,
            wanted_rows: query.wanted_rows(),
            rows_taken: 0,
            last_key: None,
            next_page_start: None,
        }
    }

    /// Takes the next row of the result, unless the page is complete.
    fn take_row(&mut self, row: Row) -> Result<()> {
        if self.next_page_start.is_some() {
            return Ok(());
        }
        let key = ChangeKey::of(&row)?;
        let starts_change = self.last_key != Some(key) && self.old_row.is_none();
        self.last_key = Some(key);
        let is_full = self.rows_taken >= self.wanted_rows
            || self.decoder.rows.bytes >= 2 * self.request.bytes;
        if starts_change && is_full {
            self.next_page_start = Some(key);
            return Ok(());
        }
        self.rows_taken += 1;
        self.push_row(key, row)
    }

    fn finish(mut self) -> Result<Page> {
        let lacks_new_row = self.old_row.is_some();
        let has_too_many_rows_per_key = self.rows_taken == self.wanted_rows + MAX_ROWS_PER_KEY
            && self.next_page_start.is_none();
        if lacks_new_row || has_too_many_rows_per_key {
            return Err(unpaired_rows(self.table, self.last_key.unwrap_or(self.request.start)));
        }
        Ok(Page {
            keys: self.keys,
            ops: self.ops,
            bytes: self.decoder.rows.bytes,
            rows: self.decoder.rows.finish(),
            next_page_start: self.next_page_start,
        })
    }

    fn push_row(&mut self, key: ChangeKey, row: Row) -> Result<()> {
        match (row.get(OPERATION_COLUMN)?, self.old_row.take()) {
            (INSERT, None) => self.push_change(key, Op::Insert, table_cells(&row).map(Ok)),
            (DELETE, None) => self.push_delete(key, &row),
            (OLD_ROW, None) => {
                self.old_row = Some(row);
                Ok(())
            }
            (NEW_ROW, Some(old)) => self.push_update(key, &old, &row),
            _ => Err(unpaired_rows(self.table, key)),
        }
    }

    /// Appends one change. A cell is a value, or a state in the place of one.
    fn push_change<'c>(
        &mut self,
        key: ChangeKey,
        op: Op,
        cells: impl Iterator<Item = GivenCell<'c>>,
    ) -> Result<()> {
        self.keys.push(key);
        self.ops.push(op as u8);
        self.decoder.push_cells(cells)
    }

    fn push_delete(&mut self, key: ChangeKey, row: &Row) -> Result<()> {
        let cells = table_cells(row).zip(&self.table.columns).map(|(cell, column)| {
            // Servers have been seen to give NULL for a NOT NULL column of a deleted row.
            let is_unknown = is_null(cell) && (!column.nullable || is_legacy_large(column));
            if is_unknown { Err(CellState::Unknown) } else { Ok(cell) }
        });
        self.push_change(key, Op::Delete, cells)
    }

    /// Appends the new row, after the old one if the target needs that to find the row.
    fn push_update(&mut self, key: ChangeKey, old: &Row, new: &Row) -> Result<()> {
        // Bytes are compared: to the server 'a' may equal 'A', but not to a target.
        let differs = |&index: &usize| {
            old.cell(FIRST_TABLE_COLUMN + index) != new.cell(FIRST_TABLE_COLUMN + index)
        };
        if self.table.is_keyless() || self.table.key.iter().any(differs) {
            self.push_old_row(key, old, new)?;
        }
        let mask: &[u8] = new.get(UPDATE_MASK_COLUMN)?;
        let mask_ordinals = self.mask_ordinals;
        let cell_pairs = table_cells(old).zip(table_cells(new));
        let cells = self.table.columns.iter().enumerate().zip(cell_pairs).map(
            |((index, column), (old_cell, new_cell))| {
                // A server may leave out a default that was added after the row was last written.
                if !is_null(new_cell) {
                    Ok(new_cell)
                } else if !is_null(old_cell) && is_unchanged(mask, mask_ordinals, index) {
                    Ok(old_cell)
                } else if column.nullable {
                    Ok(new_cell)
                } else {
                    Err(CellState::Unchanged)
                }
            },
        );
        self.push_change(key, Op::Update, cells)
    }

    /// Appends an update's old row. CDC leaves out its unchanged large values, so those are taken
    /// from the new row.
    fn push_old_row(&mut self, key: ChangeKey, old: &Row, new: &Row) -> Result<()> {
        let mask: &[u8] = new.get(UPDATE_MASK_COLUMN)?;
        let mask_ordinals = self.mask_ordinals;
        let cell_pairs = table_cells(old).zip(table_cells(new));
        let cells = self.table.columns.iter().enumerate().zip(cell_pairs).map(
            |((index, column), (old_cell, new_cell))| {
                if is_large(column) && is_unchanged(mask, mask_ordinals, index) {
                    Ok(new_cell)
                } else {
                    known_old_value(column, old_cell)
                }
            },
        );
        self.push_change(key, Op::Before, cells)
    }
}

fn table_cells(row: &Row) -> impl Iterator<Item = &Cell> {
    row.cells_from(FIRST_TABLE_COLUMN)
}

/// A cell of an update's old row, unless CDC has not given its value.
fn known_old_value<'a>(column: &Column, cell: &'a Cell) -> GivenCell<'a> {
    // This happens for a default that was added after the row was last written.
    let is_impossible_null = is_null(cell) && !column.nullable;
    if is_legacy_large(column) || is_impossible_null { Err(CellState::Unknown) } else { Ok(cell) }
}

/// Whether the mask shows that an update has left the column at this index as it was.
fn is_unchanged(mask: &[u8], mask_ordinals: &[usize], index: usize) -> bool {
    mask_ordinals.get(index).is_some_and(|&ordinal| ordinal > 0 && !has_bit(mask, ordinal))
}

/// Whether an update mask has a column's bit set. Ordinal 1 is the lowest bit of the *last* byte.
fn has_bit(mask: &[u8], ordinal: usize) -> bool {
    let bit = ordinal.saturating_sub(1);
    mask.iter().rev().nth(bit / 8).is_some_and(|byte| byte >> (bit % 8) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_update_mask_is_read_from_its_end() {
        let set: Vec<_> = (1..=16).filter(|&ordinal| has_bit(&[0x01, 0x04], ordinal)).collect();
        assert_eq!(set, [3, 9]);
    }

    #[test]
    fn query_for_a_page() {
        insta::assert_snapshot!(PageReader::new(&crate::fixtures::orders(), "piste_9_1").sql);
    }
}
