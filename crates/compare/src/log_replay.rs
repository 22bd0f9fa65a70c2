//! Works out the current rows of a change log, in bounded memory.
//!
//! Its rows are grouped by key, and each key's are replayed in order. A row that changes its key
//! takes its unchanged cells along, and only those rows are kept in memory.

use std::collections::HashMap;
use std::path::Path;

use piste_model::{Error, Meta, Result, Role, Rows, changelog};
use serde::{Deserialize, Serialize};

use crate::compared_table::ComparedTable;
use crate::observation::{Cells, decode_cells, encode_cells};
use crate::spill::Spill;

/// A row's commit time, its sequence number, and its rank among rows that share both.
type Order = (Option<String>, Option<i64>, u8);

/// A cell of a current row.
#[derive(Clone, Serialize, Deserialize)]
enum Cell {
    Digest(u64),
    /// As it was before this change.
    Unchanged,
    /// As it was in the row that has left another key at this place in the order.
    Moved(Order),
}

/// What a row of the log does to one key.
#[derive(Serialize, Deserialize)]
enum Effect {
    Write(Vec<Cell>),
    Delete,
    /// The row gets another key, where some of its cells are needed.
    Move,
}

/// The rows of one change log that have been read so far.
pub(crate) struct LogReplay<'a> {
    table: &'a ComparedTable,
    spill: Spill,
    last_truncation: Option<Order>,
}

impl<'a> LogReplay<'a> {
    pub(crate) fn new(table: &'a ComparedTable, folder: &Path) -> Self {
        Self { table, spill: Spill::new(folder), last_truncation: None }
    }

    /// Takes rows of the log, in any order.
    pub(crate) fn add(&mut self, rows: &Rows) -> Result<()> {
        let table = self.table;
        let columns = &table.binding.table.columns;
        let meta = |row, meta| {
            let index = columns.iter().position(|column| column.role == Role::Meta(meta))?;
            table.cell_text(rows, row, index)
        };
        table.digest_rows(rows, |row, key, digests| {
            let letter = meta(row, Meta::Op).unwrap_or_default();
            let seq = meta(row, Meta::Seq).and_then(|seq| seq.parse().ok());
            let order = (meta(row, Meta::CommittedAt), seq, rank(&letter));
            match letter.as_str() {
                changelog::TRUNCATE => {
                    self.last_truncation = self.last_truncation.take().max(Some(order))
                }
                changelog::DELETE => self.push(&key, &order, &Effect::Delete)?,
                _ => {
                    let old_key = (0..table.route.table.key.len())
                        .map(|place| meta(row, Meta::OldKey(place)));
                    let cells = self.cells(digests, meta(row, Meta::Unchanged));
                    self.push_write(&key, &old_key.collect(), &order, cells)?;
                }
            }
            Ok(())
        })
    }

    /// `unchanged` names the columns that the row has no value for, as a JSON array.
    fn cells(&self, digests: &[u64], unchanged: Option<String>) -> Vec<Cell> {
        let names: Vec<String> =
            unchanged.and_then(|names| serde_json::from_str(&names).ok()).unwrap_or_default();
        let columns = self.table.binding.table.columns.iter().zip(digests);
        columns
            .map(
                |(column, &digest)| {
                    if names.contains(&column.name) {
                        Cell::Unchanged
                    } else {
                        Cell::Digest(digest)
                    }
                },
            )
            .collect()
    }

    fn push_write(
        &mut self,
        key: &Cells,
        old_key: &Cells,
        order: &Order,
        mut cells: Vec<Cell>,
    ) -> Result<()> {
        if old_key.iter().any(Option::is_some) {
            let mut leaving = Effect::Delete;
            for cell in cells.iter_mut().filter(|cell| matches!(cell, Cell::Unchanged)) {
                *cell = Cell::Moved(order.clone());
                leaving = Effect::Move;
            }
            self.push(old_key, order, &leaving)?;
        }
        self.push(key, order, &Effect::Write(cells))
    }

    fn push(&mut self, key: &Cells, order: &Order, effect: &Effect) -> Result<()> {
        let entry = serde_json::to_vec(&(order, effect)).map_err(Error::internal)?;
        self.spill.push(&encode_cells(key)?, &entry)
    }

    /// Calls `visit` with the key and the digests of each current row.
    pub(crate) fn finish(
        mut self,
        mut visit: impl FnMut(&Cells, &[u64]) -> Result<()>,
    ) -> Result<()> {
        let mut replay = KeyReplay {
            is_keyless: self.table.route.table.is_keyless(),
            last_truncation: self.last_truncation,
            moved: HashMap::new(),
        };
        // The first pass finds the cells of the rows that have moved.
        self.spill.for_each_group(&mut |_, entries| replay.rows(entries).map(drop))?;
        self.spill.for_each_group(&mut |key, entries| {
            for cells in replay.rows(entries)? {
                let digests = (0..cells.len()).map(|column| replay.digest(&cells, column));
                visit(&decode_cells(key)?, &digests.collect::<Vec<_>>())?;
            }
            Ok(())
        })
    }
}

/// A truncation comes before the load that it belongs to, and a repair after the last change.
fn rank(letter: &str) -> u8 {
    match letter {
        changelog::TRUNCATE => 0,
        changelog::DELETE => 2,
        changelog::LOAD => 3,
        _ => 1,
    }
}

struct KeyReplay {
    is_keyless: bool,
    last_truncation: Option<Order>,
    /// The cells of the rows that have left a key, by the place of that change in the order.
    moved: HashMap<Order, Vec<Cell>>,
}

impl KeyReplay {
    /// The rows that one key's entries leave: at most one, unless the table is keyless.
    fn rows(&mut self, entries: &[Vec<u8>]) -> Result<Vec<Vec<Cell>>> {
        let decode = |entry: &Vec<u8>| serde_json::from_slice(entry).map_err(Error::internal);
        let mut entries: Vec<(Order, Effect)> =
            entries.iter().map(decode).collect::<Result<_>>()?;
        entries.retain(|(order, _)| Some(order) > self.last_truncation.as_ref());
        entries.sort_by(|(one, _), (other, _)| one.cmp(other));
        let mut rows = Vec::new();
        for (order, effect) in entries {
            match effect {
                Effect::Write(cells) if self.is_keyless => rows.push(cells),
                Effect::Write(mut cells) => {
                    for (cell, earlier) in cells.iter_mut().zip(rows.pop().unwrap_or_default()) {
                        if matches!(cell, Cell::Unchanged) {
                            *cell = earlier;
                        }
                    }
                    rows.push(cells);
                }
                Effect::Delete => _ = rows.pop(),
                Effect::Move => self.moved.extend(rows.pop().map(|cells| (order, cells))),
            }
        }
        Ok(rows)
    }

    /// A cell that no row of the log gives has a digest that equals no value's.
    fn digest<'a>(&'a self, mut cells: &'a [Cell], column: usize) -> u64 {
        // A row has moved at most this often.
        for _ in 0..=self.moved.len() {
            match &cells[column] {
                Cell::Digest(digest) => return *digest,
                Cell::Moved(order) if self.moved.contains_key(order) => cells = &self.moved[order],
                Cell::Moved(_) | Cell::Unchanged => break,
            }
        }
        u64::MAX
    }
}
