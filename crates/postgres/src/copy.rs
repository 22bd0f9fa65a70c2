//! COPY's text format, in both directions: a line for each row, with tabs between its cells. Rows
//! go in its binary format instead where that is exact.

pub(crate) mod binary;
pub(crate) mod binary_reader;
mod binary_writer;
mod numeric;

use arrow_array::Array;
use piste_connector::WriteBatch;
use piste_model::{
    CellState, Column, Error, LogicalType, Result, Rows, RowsBuilder, TableDef, text,
};

use self::binary_writer::Form;
use crate::sql;

const NULL_CELL: &str = "\\N";
const MAX_VALUE_BYTES: usize = 512 << 20;
/// What a message says of a value that is over [`MAX_VALUE_BYTES`].
pub(crate) const TOO_LARGE: &str = "is larger than 512 MiB, which is the most piste reads";
pub(crate) const NOT_UTF8: &str = "is not valid UTF-8";
/// A message shows at most this much of each cell of a key.
const MAX_SHOWN_BYTES: usize = 60;
/// Rows are encoded and sent in parts of about this size, so that the server need not wait for more.
const PART_BYTES: usize = 256 << 10;

/// The data of a COPY FROM STDIN: a write batch's rows, with only some of their columns. They are
/// picked and encoded as they are sent, so that a batch is never in memory twice.
pub(crate) struct Input {
    types: Vec<LogicalType>,
    pieces: Vec<Piece>,
    columns: Vec<usize>,
    /// The binary form of each of those columns. `None` if the rows go as text.
    forms: Option<Vec<Form>>,
}

/// Which of a batch's rows a COPY takes.
pub(crate) enum Picks {
    All,
    /// For each row of each piece: whether it is taken.
    Only(Vec<Vec<bool>>),
}

struct Piece {
    rows: Rows,
    is_picked: Vec<bool>,
}

impl Input {
    /// `sql_types` has the type on the server of each of the batch's columns.
    pub(crate) fn new(
        batch: &WriteBatch,
        picks: Picks,
        columns: &[usize],
        sql_types: &[String],
    ) -> Self {
        let form = |&index: &usize| Form::of(batch, index, &sql_types[index]);
        let picks = match picks {
            Picks::All => batch.pieces.iter().map(|rows| vec![true; rows.len()]).collect(),
            Picks::Only(picks) => picks,
        };
        let pieces = batch.pieces.iter().cloned().zip(picks);
        Self {
            types: batch.types.clone(),
            pieces: pieces.map(|(rows, is_picked)| Piece { rows, is_picked }).collect(),
            columns: columns.to_vec(),
            forms: columns.iter().map(form).collect(),
        }
    }

    /// What ends the COPY statement.
    pub(crate) fn options(&self) -> &'static str {
        if self.forms.is_some() { " (FORMAT binary)" } else { "" }
    }

    /// Encodes the rows a part at a time.
    pub(crate) fn encoded(&self) -> impl Iterator<Item = Vec<u8>> + Send {
        let encode_part = |(rows, picked): (&Rows, Vec<usize>)| match &self.forms {
            Some(forms) => binary_writer::encode(rows, &picked, &self.columns, forms),
            None => encode(rows, &picked, &self.types, &self.columns),
        };
        let in_binary = |bytes: &[u8]| self.forms.is_some().then(|| bytes.to_vec());
        let rows = self.pieces.iter().flat_map(Piece::parts).map(encode_part);
        in_binary(binary::HEADER).into_iter().chain(rows).chain(in_binary(binary::TRAILER))
    }
}

impl Piece {
    /// The rows, with the numbers of the picked ones in each part.
    fn parts(&self) -> impl Iterator<Item = (&Rows, Vec<usize>)> {
        let Self { rows, is_picked } = self;
        let part_rows = (PART_BYTES * rows.len() / rows.bytes().max(1)).max(1);
        let mut picked = (0..rows.len()).filter(|&row| is_picked[row]);
        std::iter::from_fn(move || {
            let part: Vec<_> = picked.by_ref().take(part_rows).collect();
            (!part.is_empty()).then_some((rows, part))
        })
    }
}

/// The lines for these columns of the picked rows.
fn encode(rows: &Rows, picked: &[usize], types: &[LogicalType], columns: &[usize]) -> Vec<u8> {
    let mut writers = Vec::with_capacity(columns.len());
    for &index in columns {
        let array = &rows.columns[index];
        writers.push((index, types[index], array.nulls(), text::writer(types[index], array)));
    }
    let mut out = String::new();
    let mut unescaped = String::new();
    for &row in picked {
        for (index, logical, nulls, write) in &writers {
            if nulls.is_some_and(|nulls| nulls.is_null(row)) {
                match rows.cell_state(row, *index) {
                    Some(CellState::Raw(raw)) => escape(raw, &mut out),
                    _ => out.push_str(NULL_CELL),
                }
            } else if may_need_escaping(logical) {
                unescaped.clear();
                write(row, &mut unescaped);
                escape(&unescaped, &mut out);
            } else {
                if matches!(logical, LogicalType::Binary { .. }) {
                    out.push_str("\\\\x");
                }
                write(row, &mut out);
            }
            out.push('\t');
        }
        out.pop();
        out.push('\n');
    }
    out.into_bytes()
}

fn may_need_escaping(logical: &LogicalType) -> bool {
    use LogicalType::*;
    matches!(logical, Text { .. } | Json | Variant | Array { .. })
}

fn escape(mut text: &str, out: &mut String) {
    let is_special = |byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r');
    while let Some(at) = text.bytes().position(is_special) {
        out.push_str(&text[..at]);
        out.push_str(match text.as_bytes()[at] {
            b'\\' => "\\\\",
            b'\t' => "\\t",
            b'\n' => "\\n",
            _ => "\\r",
        });
        text = &text[at + 1..];
    }
    out.push_str(text);
}

fn unescape(cell: &str) -> String {
    let mut text = String::with_capacity(cell.len());
    let mut characters = cell.chars();
    while let Some(character) = characters.next() {
        if character != '\\' {
            text.push(character);
        } else if let Some(escaped) = characters.next() {
            text.push(match escaped {
                'b' => '\u{8}',
                'f' => '\u{c}',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'v' => '\u{b}',
                other => other,
            });
        }
    }
    text
}

/// Whether the value that this text stands for is over [`MAX_VALUE_BYTES`].
pub(crate) fn is_too_large(column: &Column, text: &str) -> bool {
    if text.len() <= MAX_VALUE_BYTES {
        return false;
    }
    match column.logical {
        // Bytes come as `\x` and two digits each.
        LogicalType::Binary { .. } => text.len() / 2 - 1 > MAX_VALUE_BYTES,
        _ => true,
    }
}

/// Appends one line's row. After an error the builder is of no further use.
pub(crate) fn decode(line: &[u8], table: &TableDef, rows: &mut RowsBuilder) -> Result<()> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let text = str::from_utf8(line).map_err(|cause| {
        let column = line[..cause.valid_up_to()].iter().filter(|&&byte| byte == b'\t').count();
        unreadable_value(line, table, column, NOT_UTF8)
    })?;
    let mut cells = text.split('\t');
    for (index, column) in table.columns.iter().enumerate() {
        let unescaped;
        let value = match cells.next() {
            None | Some(NULL_CELL) => None,
            Some(cell) if cell.contains('\\') => {
                unescaped = unescape(cell);
                Some(unescaped.as_str())
            }
            Some(cell) => Some(cell),
        };
        if value.is_some_and(|value| is_too_large(column, value)) {
            return Err(unreadable_value(line, table, index, TOO_LARGE));
        }
        rows.push_text(index, value);
    }
    rows.end_row();
    Ok(())
}

/// The error for a value that cannot be read. It names the value by its row's key and its column.
fn unreadable_value(line: &[u8], table: &TableDef, column: usize, problem: &str) -> Error {
    let cells: Vec<_> = line.split(|&byte| byte == b'\t').collect();
    let text = |index: usize| cells.get(index).copied().unwrap_or_default().to_vec();
    value_error(table, text, column, problem)
}

/// The same for a row whose cells have these texts, by their indices.
fn value_error(
    table: &TableDef,
    text: impl Fn(usize) -> Vec<u8>,
    column: usize,
    problem: &str,
) -> Error {
    let shown = |&index: &usize| {
        let cell = text(index);
        let start = String::from_utf8_lossy(&cell[..cell.len().min(MAX_SHOWN_BYTES)]);
        format!("{}={start}", table.columns[index].name)
    };
    let row = if table.is_keyless() {
        "a row".to_owned()
    } else {
        format!("row {}", sql::list(table.key.iter().map(shown)))
    };
    let name = table.columns.get(column).map_or("?", |column| &column.name);
    Error::data(format!("{row} has a value in column {name} that {problem}"))
}

#[cfg(test)]
mod tests {
    use piste_model::TableName;

    use super::*;

    const TYPES: [LogicalType; 3] =
        [LogicalType::Int32, LogicalType::TEXT, LogicalType::Binary { max_bytes: None }];

    fn table() -> TableDef {
        let column = |(id, logical)| Column::new(id, &format!("c{id}"), logical, "", true);
        let columns = (1..).zip(TYPES).map(column).collect();
        TableDef::new(1, TableName::new("s", "t"), columns, vec![0])
    }

    #[test]
    fn lines_survive_decoding_and_encoding() {
        let lines = ["1\ta\\tb\\nc\\\\N\t\\\\x00ff\n", "2\t\\N\t\\N\n"];
        let table = table();
        let mut builder = RowsBuilder::new(&table.columns);
        for line in lines {
            decode(line.as_bytes(), &table, &mut builder).unwrap();
        }
        let rows = builder.finish();
        assert_eq!(rows.text(LogicalType::TEXT, 0, 1).as_deref(), Some("a\tb\nc\\N"));
        assert_eq!(rows.text(LogicalType::TEXT, 1, 1), None);
        let encoded = String::from_utf8(encode(&rows, &[0, 1], &TYPES, &[0, 1, 2])).unwrap();
        assert_eq!(encoded.to_lowercase(), lines.concat().to_lowercase());
    }

    #[test]
    fn a_value_that_is_not_utf8_is_named_by_its_key_and_column() {
        let table = table();
        let mut builder = RowsBuilder::new(&table.columns);
        let error = decode(b"7\t\xff\t\\N\n", &table, &mut builder).unwrap_err();
        assert_eq!(error.to_string(), "row c1=7 has a value in column c2 that is not valid UTF-8");
    }
}
