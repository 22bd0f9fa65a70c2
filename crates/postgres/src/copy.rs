//! COPY's text format, in both directions.

use arrow_array::Array;
use piste_connector::WriteBatch;
use piste_model::{
    CellState, Column, Error, LogicalType, Result, Rows, RowsBuilder, TableDef, text,
};

use crate::sql;

const MAX_VALUE_BYTES: usize = 512 << 20;
pub(crate) const TOO_LARGE: &str = "is larger than 512 MiB, which is the most piste reads";
pub(crate) const NOT_UTF8: &str = "is not valid UTF-8";

/// A parcel's rows, with only some of their columns.
pub(crate) struct Input {
    types: Vec<LogicalType>,
    pieces: Vec<Rows>,
    columns: Vec<usize>,
}

impl Input {
    pub(crate) fn new(parcel: &WriteBatch, columns: &[usize]) -> Self {
        Self {
            types: parcel.types.clone(),
            pieces: parcel.pieces.clone(),
            columns: columns.to_vec(),
        }
    }

    /// A piece at a time, so that a batch is never in memory as text too.
    pub(crate) fn encoded(&self) -> impl Iterator<Item = Vec<u8>> + Send {
        self.pieces.iter().map(|rows| encode(rows, &self.types, &self.columns))
    }
}

fn encode(rows: &Rows, types: &[LogicalType], columns: &[usize]) -> Vec<u8> {
    let (mut out, mut cell) = (String::new(), String::new());
    let writers: Vec<_> = columns
        .iter()
        .map(|&index| {
            (
                index,
                types[index],
                rows.columns[index].nulls(),
                text::writer(types[index], &rows.columns[index]),
            )
        })
        .collect();
    for row in 0..rows.len() {
        for (index, logical, nulls, write) in &writers {
            match logical {
                _ if nulls.is_some_and(|nulls| nulls.is_null(row)) => {
                    match rows.cell_state(row, *index) {
                        Some(CellState::Raw(raw)) => escape(raw, &mut out),
                        _ => out.push_str("\\N"),
                    }
                }
                LogicalType::Text { .. }
                | LogicalType::Json
                | LogicalType::Variant
                | LogicalType::Array { .. } => {
                    cell.clear();
                    write(row, &mut cell);
                    escape(&cell, &mut out);
                }
                _ => {
                    out.push_str(if matches!(logical, LogicalType::Binary { .. }) {
                        "\\\\x"
                    } else {
                        ""
                    });
                    write(row, &mut out);
                }
            }
            out.push('\t');
        }
        out.pop();
        out.push('\n');
    }
    out.into_bytes()
}

fn escape(mut text: &str, out: &mut String) {
    while let Some(at) = text.bytes().position(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r'))
    {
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

pub(crate) fn is_too_large(column: &Column, text: &str) -> bool {
    if text.len() <= MAX_VALUE_BYTES {
        return false;
    }
    // Bytes come as `\x` and two digits each.
    !matches!(column.logical, LogicalType::Binary { .. }) || text.len() / 2 - 1 > MAX_VALUE_BYTES
}

/// Appends one line's row. After an error the builder is of no further use.
pub(crate) fn decode(line: &[u8], table: &TableDef, rows: &mut RowsBuilder) -> Result<()> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let text = str::from_utf8(line).map_err(|cause| {
        let column = line[..cause.valid_up_to()].iter().filter(|&&byte| byte == b'\t').count();
        unreadable(line, table, column, NOT_UTF8)
    })?;
    let mut cells = text.split('\t');
    for (index, column) in table.columns.iter().enumerate() {
        let cell = cells.next().filter(|&cell| cell != "\\N");
        let unescaped = cell.filter(|cell| cell.contains('\\')).map(unescape);
        let cell = unescaped.as_deref().or(cell);
        if cell.is_some_and(|cell| is_too_large(column, cell)) {
            return Err(unreadable(line, table, index, TOO_LARGE));
        }
        rows.push_text(index, cell);
    }
    rows.end_row();
    Ok(())
}

/// Names the value by its row's key and its column.
fn unreadable(line: &[u8], table: &TableDef, column: usize, problem: &str) -> Error {
    const MAX_SHOWN_BYTES: usize = 60;
    let cells: Vec<_> = line.split(|&byte| byte == b'\t').collect();
    let shown = |&index: &usize| {
        let cell = cells.get(index).copied().unwrap_or_default();
        let start = String::from_utf8_lossy(&cell[..cell.len().min(MAX_SHOWN_BYTES)]);
        format!("{}={start}", table.columns[index].name)
    };
    let row = match table.is_keyless() {
        true => "a row".to_owned(),
        false => format!("row {}", sql::list(table.key.iter().map(shown))),
    };
    let name = table.columns.get(column).map_or("?", |column| &column.name);
    Error::data(format!("{row} has a value in column {name} that {problem}"))
}

fn unescape(cell: &str) -> String {
    let mut characters = cell.chars();
    let next = || {
        let character = characters.next()?;
        Some(match if character == '\\' { characters.next()? } else { return Some(character) } {
            'b' => '\u{8}',
            'f' => '\u{c}',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\u{b}',
            other => other,
        })
    };
    std::iter::from_fn(next).collect()
}
