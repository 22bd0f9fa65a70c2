//! Rows on their way to a target, in the one layout that every work table has.

mod layout;
mod op_counts;

use std::sync::Arc;

use arrow_array::builder::StringBuilder;
use arrow_array::cast::AsArray;
use arrow_array::{Int64Array, StringArray, new_null_array};
use piste_model::{Error, LogicalType, Result, Rows, TableDef, WriteMode, encode_cell_states};
use piste_netchange::{NetOp, NetRows};

pub use self::layout::WorkTableLayout;
pub use self::op_counts::{INSERTS, OpCounts, REMOVALS, UPDATES};

/// The limits of one statement with inline values.
#[derive(Clone, Copy, Debug)]
pub struct InlineLimits {
    pub rows: usize,
    pub bytes: usize,
}

impl InlineLimits {
    /// Cuts tuples into runs that are within the limits. A tuple that is too large stands alone.
    pub fn chunks<T>(self, mut tuples: &[T], size: impl Fn(&T) -> usize) -> Vec<&[T]> {
        let mut chunks = Vec::new();
        while !tuples.is_empty() {
            let mut count = 0;
            let mut bytes = 0;
            for tuple in tuples.iter().take(self.rows) {
                bytes += size(tuple) + ", ".len();
                if bytes > self.bytes {
                    break;
                }
                count += 1;
            }
            let (chunk, rest) = tuples.split_at(count.max(1));
            chunks.push(chunk);
            tuples = rest;
        }
        chunks
    }
}

/// The rows of one write or lookup, with the first columns of a [`WorkTableLayout`].
#[derive(Clone, Debug)]
pub struct WriteBatch {
    /// The type of each column.
    pub types: Vec<LogicalType>,
    /// The rows, in chunks that all have the same columns.
    pub pieces: Vec<Rows>,
    pub op_counts: OpCounts,
    /// Present if the rows are to travel as inline values, and not in bulk.
    pub inline: Option<InlineLimits>,
    /// The table has none of the keys that are inserted, so those rows may simply be appended.
    pub inserts_new_keys: bool,
}

impl WriteBatch {
    fn new(table: &TableDef, pieces: Vec<Rows>, op_counts: OpCounts) -> Self {
        let width = pieces.first().map_or(0, |rows| rows.columns.len());
        let types = WorkTableLayout::columns(table).take(width).map(|(logical, _)| logical);
        Self { types: types.collect(), pieces, op_counts, inline: None, inserts_new_keys: false }
    }

    /// Rows to append, with only the table's own columns.
    pub fn plain(table: &TableDef, pieces: Vec<Rows>) -> Self {
        Self::new(table, pieces, OpCounts::default())
    }

    /// Net changes, each with its operation. The columns for unchanged cells are there only if some
    /// row needs them.
    pub fn changes(table: &TableDef, chunks: &[NetRows]) -> Self {
        let has_unchanged_cells = chunks.iter().any(|chunk| chunk.pre_image_keys.is_some());
        let mut op_counts = OpCounts::default();
        let mut pieces = Vec::with_capacity(chunks.len());
        for chunk in chunks {
            let mut rows = rows_with_ops(table, chunk, &mut op_counts);
            if has_unchanged_cells {
                add_unchanged_cell_columns(table, chunk, &mut rows, &mut op_counts);
            }
            pieces.push(rows);
        }
        Self::new(table, pieces, op_counts)
    }

    /// The rows for a [`crate::Lookup`]: with every column of the layout, and numbered from zero.
    pub fn for_lookup(table: &TableDef, chunks: &[NetRows]) -> Self {
        let mut op_counts = OpCounts::default();
        let mut pieces = Vec::with_capacity(chunks.len());
        let mut next_ordinal = 0;
        for chunk in chunks {
            let mut rows = rows_with_ops(table, chunk, &mut op_counts);
            add_unchanged_cell_columns(table, chunk, &mut rows, &mut op_counts);
            let ordinals = next_ordinal..next_ordinal + rows.len() as i64;
            next_ordinal = ordinals.end;
            rows.columns.push(Arc::new(Int64Array::from_iter_values(ordinals)));
            pieces.push(rows);
        }
        Self::new(table, pieces, op_counts)
    }

    /// For each row of each piece of net changes: whether it is an insert that has all its cells.
    pub fn whole_inserts(&self, layout: WorkTableLayout) -> Result<Vec<Vec<bool>>> {
        let of_piece = |rows: &Rows| {
            let letters = rows.columns[layout.op].as_string_opt::<i32>();
            let letters = letters.ok_or_else(|| Error::internal("a batch has no operations"))?;
            let is_whole_insert = |row| {
                letters.value(row) == WorkTableLayout::letter(NetOp::Insert)
                    && rows.unchanged_columns(row).next().is_none()
            };
            Ok((0..rows.len()).map(is_whole_insert).collect())
        };
        self.pieces.iter().map(of_piece).collect()
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.pieces.iter().map(Rows::len).sum()
    }

    /// Whether the rows surely fit in one statement with inline values, however a target quotes.
    pub fn fits(&self, limits: InlineLimits) -> bool {
        if self.rows() > limits.rows {
            return false;
        }
        let mut bytes = 0;
        for cells in self.texts() {
            bytes += "()".len() + cells.iter().map(longest_literal).sum::<usize>();
            if bytes > limits.bytes {
                return false;
            }
        }
        true
    }

    /// Each row's cells as text.
    pub fn texts(&self) -> impl Iterator<Item = Vec<Option<String>>> {
        self.pieces
            .iter()
            .flat_map(move |rows| (0..rows.len()).map(move |row| self.row_texts(rows, row)))
    }

    fn row_texts(&self, rows: &Rows, row: usize) -> Vec<Option<String>> {
        let columns = self.types.iter().enumerate();
        columns.map(|(column, &logical)| rows.text(logical, row, column)).collect()
    }

    /// Each row as SQL, such as `('1', NULL)`. `literal` writes a value, and should quote even a
    /// number: VALUES would force mixed numbers to one type.
    pub fn tuples(&self, literal: impl Fn(LogicalType, &str) -> String) -> Vec<String> {
        let mut tuples = Vec::with_capacity(self.rows());
        for texts in self.texts() {
            let cells = texts.into_iter().zip(&self.types).map(|(text, &logical)| match text {
                Some(text) => literal(logical, &text),
                None => "NULL".to_owned(),
            });
            let cells: Vec<String> = cells.collect();
            tuples.push(format!("({})", cells.join(", ")));
        }
        tuples
    }
}

/// The most bytes that a cell takes in a list of values, with the separator after it.
fn longest_literal(cell: &Option<String>) -> usize {
    let Some(text) = cell else { return "NULL, ".len() };
    let escaped_bytes = |byte| match byte {
        b'\'' | b'\\' => 2,
        0 => r"\u0000".len(),
        _ => 1,
    };
    "'', ".len() + text.bytes().map(escaped_bytes).sum::<usize>()
}

/// The chunk's rows with a column for their operations, which it also counts. Rows that only serve
/// to find others lack the table's meta columns, and get NULL there.
fn rows_with_ops(table: &TableDef, chunk: &NetRows, op_counts: &mut OpCounts) -> Rows {
    for &op in &chunk.ops {
        op_counts.add_row(op);
    }
    let letters = chunk.ops.iter().map(|&op| WorkTableLayout::letter(op));
    let mut rows = chunk.rows.clone();
    for missing in table.columns.iter().skip(rows.columns.len()) {
        rows.columns.push(new_null_array(&missing.logical.arrow(), rows.len()));
    }
    rows.columns.push(Arc::new(StringArray::from_iter_values(letters)));
    rows
}

/// Adds the columns by which the target finds the values of unchanged cells: the list of those
/// cells, and the pre-image key.
fn add_unchanged_cell_columns(
    table: &TableDef,
    chunk: &NetRows,
    rows: &mut Rows,
    op_counts: &mut OpCounts,
) {
    let keys = chunk.rows.select(&table.key);
    let pre_image_keys = chunk.pre_image_keys.as_ref().unwrap_or(&keys);
    let mut lists = StringBuilder::with_capacity(rows.len(), 0);
    for row in 0..rows.len() {
        let unchanged: Vec<usize> = chunk.rows.unchanged_columns(row).collect();
        if unchanged.is_empty() {
            lists.append_null();
            continue;
        }
        op_counts.add_unchanged_cells(&unchanged);
        // A history's versions are new rows, which only a row of their own can fill.
        if table.write_mode == WriteMode::History || keys_differ(table, &keys, pre_image_keys, row)
        {
            op_counts.has_key_changes = true;
        }
        lists.append_value(column_list(&unchanged));
    }
    rows.columns.push(Arc::new(lists.finish()));
    rows.columns.extend(pre_image_keys.columns.iter().cloned());

    let first_key_column = WorkTableLayout::of(table).pre_image_key;
    rows.cell_states = encode_cell_states(rows.len(), |row, out| {
        for (column, state) in chunk.rows.cell_states_of(row) {
            state.encode(column, out);
        }
        for (column, state) in pre_image_keys.cell_states_of(row) {
            state.encode(first_key_column + column, out);
        }
    });
}

/// Whether two sets of rows, which have only the table's key columns, differ in this row.
fn keys_differ(table: &TableDef, left: &Rows, right: &Rows, row: usize) -> bool {
    table.key.iter().enumerate().any(|(column, &table_column)| {
        let logical = table.columns[table_column].logical;
        left.text(logical, row, column) != right.text(logical, row, column)
    })
}

/// Indices as `,3,5,`, so that LIKE can find each between two commas.
fn column_list(columns: &[usize]) -> String {
    let mut list = String::from(",");
    for column in columns {
        list.push_str(&column.to_string());
        list.push(',');
    }
    list
}

#[cfg(test)]
mod tests {
    use piste_model::{CellState, Column, RowsBuilder, TableName};
    use piste_netchange::NetOp;

    use super::*;

    fn table() -> TableDef {
        let columns = vec![
            Column::new(1, "id", LogicalType::Int32, "int", false),
            Column::new(2, "body", LogicalType::TEXT, "text", true),
        ];
        TableDef::new(1, TableName::new("s", "t"), columns, vec![0])
    }

    /// An insert of row 1, and an update of row 2 that leaves its body unchanged.
    fn chunk(table: &TableDef, pre_image_key: &str) -> NetRows {
        let mut rows = RowsBuilder::new(&table.columns);
        rows.push_texts([Some("1"), Some("new")]);
        rows.push_text(0, Some("2"));
        rows.push_cell_state(1, CellState::Unchanged);
        rows.end_row();
        let mut keys = RowsBuilder::new(&table.columns[..1]);
        keys.push_texts([None]);
        keys.push_texts([Some(pre_image_key)]);
        NetRows {
            ops: vec![NetOp::Insert, NetOp::Update],
            seqs: vec![1, 2],
            rows: rows.finish(),
            pre_image_keys: Some(keys.finish()),
        }
    }

    #[test]
    fn a_lookup_has_every_column_and_numbers_its_rows_across_chunks() {
        let table = table();
        let batch = WriteBatch::for_lookup(&table, &[chunk(&table, "2"), chunk(&table, "9")]);
        assert_eq!(
            batch.tuples(|_, text| format!("'{text}'")),
            [
                "('1', 'new', 'I', NULL, NULL, '0')",
                "('2', NULL, 'U', ',1,', '2', '1')",
                "('1', 'new', 'I', NULL, NULL, '2')",
                "('2', NULL, 'U', ',1,', '9', '3')",
            ]
        );
    }

    #[test]
    fn unchanged_cells_are_counted_and_shape_the_sql() {
        let table = table();
        let counts = WriteBatch::changes(&table, &[chunk(&table, "2")]).op_counts;
        assert_eq!(counts.rows_with_unchanged_cells, 1);
        assert!(!counts.has_key_changes);
        assert!(WriteBatch::changes(&table, &[chunk(&table, "9")]).op_counts.has_key_changes);

        let layout = WorkTableLayout::of(&table);
        assert_eq!(layout.insertable(&counts), "S.C2 IN ('I', 'M') AND S.C3 IS NULL");
        assert_eq!(layout.value(0, &counts, "T.id"), "S.C0");
        assert_eq!(
            layout.value(1, &counts, "T.body"),
            "CASE WHEN S.C3 LIKE '%,1,%' THEN T.body ELSE S.C1 END"
        );
        assert_eq!(layout.upserts("scratch").0, "(SELECT C0, C1, 'M' AS C2 FROM scratch)");
    }

    #[test]
    fn rows_fit_exactly_if_they_make_one_chunk() {
        let table = table();
        let mut rows = RowsBuilder::new(&table.columns);
        rows.push_texts([Some("1"), Some("it's")]);
        rows.push_texts([Some("22"), None]);
        let batch = WriteBatch::plain(&table, vec![rows.finish()]);
        let tuples = batch.tuples(|_, text| format!("'{}'", text.replace('\'', "''")));
        for (rows, bytes) in
            [1, 2].into_iter().flat_map(|rows| (0..40).map(move |bytes| (rows, bytes)))
        {
            let limits = InlineLimits { rows, bytes };
            assert_eq!(batch.fits(limits), limits.chunks(&tuples, String::len).len() == 1);
        }
    }

    #[test]
    fn inline_chunks_keep_both_limits_and_never_drop_a_large_tuple() {
        let sizes = [1, 1, 1, 1, 50, 4, 4];
        let chunks = InlineLimits { rows: 3, bytes: 10 }.chunks(&sizes, |&size| size);
        assert_eq!(chunks, [&[1, 1, 1][..], &[1], &[50], &[4], &[4]]);
    }
}
