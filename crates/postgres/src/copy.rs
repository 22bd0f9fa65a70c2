//! COPY's text format, in both directions.

use arrow_array::Array;
use piste_connector::Parcel;
use piste_model::{Error, LogicalType, Mark, Result, Rows, RowsBuilder, text};

/// A parcel's rows, with only some of their columns.
pub(crate) struct Input {
    types: Vec<LogicalType>,
    pieces: Vec<Rows>,
    columns: Vec<usize>,
}

impl Input {
    pub(crate) fn new(parcel: &Parcel, columns: &[usize]) -> Self {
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
                    match rows.mark_at(row, *index) {
                        Some(Mark::Raw(raw)) => escape(raw, &mut out),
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

/// Appends one line's row.
pub(crate) fn decode(line: &[u8], rows: &mut RowsBuilder) -> Result<()> {
    let line =
        str::from_utf8(line).map_err(|_| Error::data("PostgreSQL sent text that is not UTF-8"))?;
    let mut cells = line.strip_suffix('\n').unwrap_or(line).split('\t');
    for column in 0..rows.columns.len() {
        match cells.next().filter(|&cell| cell != "\\N") {
            Some(cell) if cell.contains('\\') => rows.push_text(column, Some(&unescape(cell))),
            cell => rows.push_text(column, cell),
        }
    }
    rows.end_row();
    Ok(())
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
