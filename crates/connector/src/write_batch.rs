//! Rows on their way to a target, in the one layout that every work table has.

use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, StringArray};
use piste_model::{CellState, Column, LogicalType, Role, Rows, TableDef, Term, encode_cell_states};
use piste_netchange::{NetOp, NetRows};

/// What each statement of a change is for.
pub const REMOVALS: &[NetOp] = &[NetOp::Delete, NetOp::Purge];
pub const UPDATES: &[NetOp] = &[NetOp::Update, NetOp::Upsert];
pub const INSERTS: &[NetOp] = &[NetOp::Insert, NetOp::Upsert];

/// The numbers of a work table's columns, `C0`, `C1`… The table's own come first.
/// A parcel has as many of them as it needs.
#[derive(Clone, Copy, Debug)]
pub struct WorkTableLayout {
    /// One letter for the row's [`NetOp`].
    pub flag: usize,
    /// The indices of its unchanged cells, as `,3,5,`.
    pub kept: usize,
    /// The first column of the key of the row that has those cells.
    pub donor: usize,
    /// Counts the rows of a question.
    pub ordinal: usize,
}

impl WorkTableLayout {
    pub fn of(table: &TableDef) -> Self {
        let flag = table.columns.len();
        Self { flag, kept: flag + 1, donor: flag + 2, ordinal: flag + 2 + table.key.len() }
    }

    /// For each column, its type and the table's column whose values it takes.
    pub fn columns(table: &TableDef) -> impl Iterator<Item = (LogicalType, Option<usize>)> {
        let own = |index: usize| (table.columns[index].logical, Some(index));
        let notes =
            [Some(1), Some(16_384)].map(|max_chars| (LogicalType::Text { max_chars }, None));
        (0..table.columns.len())
            .map(own)
            .chain(notes)
            .chain(table.key.iter().copied().map(own))
            .chain([(LogicalType::Int64, None)])
    }

    pub fn letter(op: NetOp) -> &'static str {
        match op {
            NetOp::Insert => "I",
            NetOp::Update => "U",
            NetOp::Delete => "D",
            NetOp::Upsert => "M",
            NetOp::Purge => "X",
        }
    }

    /// SQL that is true if the row of `S` is to have one of these done.
    pub fn is(self, ops: &[NetOp]) -> String {
        let letters: Vec<_> = ops.iter().map(|&op| format!("'{}'", Self::letter(op))).collect();
        format!("S.C{} IN ({})", self.flag, letters.join(", "))
    }

    /// SQL that is true if the row of `S` may be inserted: one that lacks cells may not.
    pub fn insertable(self, op_counts: &OpCounts) -> String {
        let whole = if op_counts.kept.is_empty() {
            String::new()
        } else {
            format!(" AND S.C{} IS NULL", self.kept)
        };
        format!("{}{whole}", self.is(INSERTS))
    }

    /// A scratch table as a source of upserts.
    pub fn upserts(self, scratch: &str) -> (String, OpCounts) {
        let columns: String = (0..self.flag).map(|index| format!("C{index}, ")).collect();
        let mut op_counts = OpCounts::default();
        op_counts.counts[NetOp::Upsert as usize] = 1;
        (
            format!(
                "(SELECT {columns}'{}' AS C{} FROM {scratch})",
                Self::letter(NetOp::Upsert),
                self.flag
            ),
            op_counts,
        )
    }

    /// The SQL of each formula, over the rows of `S`. `input` gives an input by its index.
    pub fn formulas(table: &TableDef, input: impl Fn(usize) -> String) -> Vec<(usize, String)> {
        let term = |term: &Term| match term {
            Term::Sql(sql) => sql.clone(),
            Term::Input(id) => table
                .columns
                .iter()
                .position(|column| column.id == *id)
                .map_or("NULL".to_owned(), &input),
        };
        let formula = |(index, column): (usize, &Column)| match &column.role {
            // The line break ends a comment that it may close with.
            Role::Formula(terms) => {
                Some((index, format!("({}\n)", terms.iter().map(term).collect::<String>())))
            }
            _ => None,
        };
        table.columns.iter().enumerate().filter_map(formula).collect()
    }

    /// SQL for a column's value in the row of `S`, or else `inherited` if it is unchanged.
    pub fn value(self, column: usize, op_counts: &OpCounts, inherited: &str) -> String {
        match op_counts.kept.contains(&column) {
            true => format!(
                "CASE WHEN S.C{} LIKE '%,{column},%' THEN {inherited} ELSE S.C{column} END",
                self.kept
            ),
            false => format!("S.C{column}"),
        }
    }
}

/// What the rows of a parcel ask for.
#[derive(Clone, Debug, Default)]
pub struct OpCounts {
    counts: [usize; 5],
    /// The columns that are unchanged in some row, and how many rows have such cells.
    pub kept: Vec<usize>,
    pub rows_with_unchanged_cells: usize,
    /// Some row takes its unchanged cells from a row with another key.
    pub moved: bool,
}

impl OpCounts {
    pub fn count(&self, ops: &[NetOp]) -> usize {
        ops.iter().map(|&op| self.counts[op as usize]).sum()
    }

    pub fn has(&self, ops: &[NetOp]) -> bool {
        self.count(ops) > 0
    }
}

/// The limits of one statement with inline values.
#[derive(Clone, Copy, Debug)]
pub struct InlineLimits {
    pub rows: usize,
    pub bytes: usize,
}

impl InlineLimits {
    /// Cuts tuples into runs within the limits. One that alone is larger stands alone.
    pub fn chunks<T>(self, mut tuples: &[T], size: impl Fn(&T) -> usize) -> Vec<&[T]> {
        let mut chunks = Vec::new();
        while !tuples.is_empty() {
            let sizes = tuples.iter().take(self.rows).scan(0, |bytes, tuple| {
                *bytes += size(tuple) + ", ".len();
                Some(*bytes)
            });
            let count = sizes.take_while(|&bytes| bytes <= self.bytes).count().max(1);
            chunks.extend(tuples.split_off(..count));
        }
        chunks
    }
}

#[derive(Clone, Debug)]
pub struct WriteBatch {
    pub types: Vec<LogicalType>,
    pub pieces: Vec<Rows>,
    pub op_counts: OpCounts,
    /// Present if the rows are to travel as inline values, and not in bulk.
    pub inline: Option<InlineLimits>,
}

impl WriteBatch {
    fn new(table: &TableDef, pieces: Vec<Rows>, op_counts: OpCounts) -> Self {
        let width = pieces.first().map_or(0, |rows| rows.columns.len());
        Self {
            types: WorkTableLayout::columns(table)
                .take(width)
                .map(|(logical, _)| logical)
                .collect(),
            pieces,
            op_counts,
            inline: None,
        }
    }

    /// Only the table's own columns.
    pub fn plain(table: &TableDef, pieces: Vec<Rows>) -> Self {
        Self::new(table, pieces, OpCounts::default())
    }

    pub fn changes(table: &TableDef, chunks: &[NetRows]) -> Self {
        Self::flagged(table, chunks, false)
    }

    /// With every column of the layout, and the rows numbered from zero.
    pub fn question(table: &TableDef, chunks: &[NetRows]) -> Self {
        Self::flagged(table, chunks, true)
    }

    fn flagged(table: &TableDef, chunks: &[NetRows], numbered: bool) -> Self {
        let wide = numbered || chunks.iter().any(|chunk| chunk.pre_image_keys.is_some());
        let (mut op_counts, mut first) = (OpCounts::default(), 0);
        let piece = |chunk: &NetRows| {
            chunk.ops.iter().for_each(|&op| op_counts.counts[op as usize] += 1);
            let mut rows = chunk.rows.clone();
            rows.columns.push(Arc::new(StringArray::from_iter_values(
                chunk.ops.iter().map(|&op| WorkTableLayout::letter(op)),
            )));
            if wide {
                add_donors(table, chunk, &mut rows, &mut op_counts);
            }
            if numbered {
                rows.columns
                    .push(Arc::new(Int64Array::from_iter_values(first..first + rows.len() as i64)));
                first += rows.len() as i64;
            }
            rows
        };
        let pieces = chunks.iter().map(piece).collect();
        Self::new(table, pieces, op_counts)
    }

    pub fn rows(&self) -> usize {
        self.pieces.iter().map(Rows::len).sum()
    }

    /// Each row's cells as text.
    pub fn texts(&self) -> impl Iterator<Item = Vec<Option<String>>> {
        self.pieces.iter().flat_map(move |rows| {
            let cells = move |row| {
                self.types
                    .iter()
                    .enumerate()
                    .map(|(column, &logical)| rows.text(logical, row, column))
                    .collect()
            };
            (0..rows.len()).map(cells)
        })
    }

    /// Each row as `('1', NULL, ...)`. All are quoted: VALUES would force mixed numbers to one type.
    pub fn tuples(&self, literal: impl Fn(LogicalType, &str) -> String) -> Vec<String> {
        let cell = |(text, &logical): (Option<String>, _)| {
            text.map_or_else(|| "NULL".to_owned(), |text| literal(logical, &text))
        };
        self.texts()
            .map(|cells| {
                format!(
                    "({})",
                    cells.into_iter().zip(&self.types).map(cell).collect::<Vec<_>>().join(", ")
                )
            })
            .collect()
    }
}

fn add_donors(table: &TableDef, chunk: &NetRows, rows: &mut Rows, op_counts: &mut OpCounts) {
    let own = chunk.rows.select(&table.key);
    let pre_image_keys = chunk.pre_image_keys.as_ref().unwrap_or(&own);
    let kept = |row| {
        let unchanged =
            chunk.rows.cell_states_of(row).filter(|(_, state)| *state == CellState::Unchanged);
        let columns: Vec<_> = unchanged.map(|(column, _)| column).collect();
        columns.first()?;
        let key = |keys: &Rows| {
            table
                .key
                .iter()
                .enumerate()
                .map(|(i, &k)| keys.text(table.columns[k].logical, row, i))
                .collect::<Vec<_>>()
        };
        op_counts.moved |= key(pre_image_keys) != key(&own);
        op_counts.rows_with_unchanged_cells += 1;
        op_counts.kept.extend(&columns);
        op_counts.kept.sort_unstable();
        op_counts.kept.dedup();
        Some(columns.iter().fold(",".to_owned(), |list, column| format!("{list}{column},")))
    };
    let kept: ArrayRef = Arc::new((0..rows.len()).map(kept).collect::<StringArray>());
    rows.columns.push(kept);
    rows.columns.extend(pre_image_keys.columns.iter().cloned());
    let first_donor = WorkTableLayout::of(table).donor;
    rows.cell_states = encode_cell_states(rows.len(), |row, out| {
        chunk.rows.cell_states_of(row).for_each(|(column, state)| state.encode(column, out));
        pre_image_keys
            .cell_states_of(row)
            .for_each(|(column, state)| state.encode(first_donor + column, out));
    });
}
