//! Cells that hold neither a value nor NULL, and how a row lists them.
//!
//! A row's list is a run of entries: the column's index in two bytes, a tag in one, and for a raw
//! cell a length in four and the text. The trail stores these bytes as they are.

use arrow_array::BinaryArray;
use arrow_array::builder::BinaryBuilder;

const TAG_UNCHANGED: u8 = 1;
const TAG_UNKNOWN: u8 = 2;
const TAG_RAW: u8 = 3;

/// The state of a cell that is neither a value nor NULL. Its slot in the column is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellState<'a> {
    /// An update left it alone, and the source did not repeat it.
    Unchanged,
    /// The source does not say what it was.
    Unknown,
    /// A value that the column's Arrow type cannot hold, as text.
    Raw(&'a str),
}

impl CellState<'_> {
    /// Appends an entry for this state of `column` to one row's list.
    pub fn encode(self, column: usize, out: &mut Vec<u8>) {
        out.extend((column as u16).to_le_bytes());
        match self {
            Self::Unchanged => out.push(TAG_UNCHANGED),
            Self::Unknown => out.push(TAG_UNKNOWN),
            Self::Raw(text) => {
                out.push(TAG_RAW);
                out.extend((text.len() as u32).to_le_bytes());
                out.extend(text.as_bytes());
            }
        }
    }
}

/// Iterates over one row's cell states, each with its column's index.
/// It stops at a malformed entry.
#[derive(Clone, Debug)]
pub struct CellStates<'a> {
    unread: &'a [u8],
}

impl<'a> CellStates<'a> {
    pub(crate) fn new(encoded: &'a [u8]) -> Self {
        Self { unread: encoded }
    }

    /// Whether every entry is well formed and names one of the first `columns` columns.
    pub(crate) fn are_valid(mut self, columns: usize) -> bool {
        let in_range = self.all(|(column, _)| column < columns);
        in_range && self.unread.is_empty()
    }
}

impl<'a> Iterator for CellStates<'a> {
    type Item = (usize, CellState<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        let (&[low, high, tag], rest) = self.unread.split_first_chunk()?;
        let (state, rest) = match tag {
            TAG_UNCHANGED => (CellState::Unchanged, rest),
            TAG_UNKNOWN => (CellState::Unknown, rest),
            TAG_RAW => {
                let (length, rest) = rest.split_first_chunk()?;
                let (text, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
                (CellState::Raw(str::from_utf8(text).ok()?), rest)
            }
            _ => return None,
        };
        self.unread = rest;
        let column = usize::from(u16::from_le_bytes([low, high]));
        Some((column, state))
    }
}

/// Builds the cell states of `rows` rows. `write` is called with each row's index, and appends that
/// row's entries with [`CellState::encode`].
pub fn encode_cell_states(rows: usize, mut write: impl FnMut(usize, &mut Vec<u8>)) -> BinaryArray {
    let mut builder = BinaryBuilder::with_capacity(rows, 0);
    let mut encoded = Vec::new();
    for row in 0..rows {
        encoded.clear();
        write(row, &mut encoded);
        append_row(&mut builder, &encoded);
    }
    builder.finish()
}

/// Appends one row's list, or null if it is empty.
#[inline]
pub(crate) fn append_row(builder: &mut BinaryBuilder, encoded: &[u8]) {
    if encoded.is_empty() {
        builder.append_null();
    } else {
        builder.append_value(encoded);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn states_are_stored_as_the_trail_format_says() {
        let states =
            [(1, CellState::Unchanged), (2, CellState::Unknown), (256, CellState::Raw("NaN"))];
        let mut encoded = Vec::new();
        for (column, state) in states {
            state.encode(column, &mut encoded);
        }
        assert_eq!(encoded, b"\x01\0\x01\x02\0\x02\0\x01\x03\x03\0\0\0NaN");
        assert_eq!(CellStates::new(&encoded).collect::<Vec<_>>(), states);

        assert!(CellStates::new(&encoded).are_valid(257));
        assert!(!CellStates::new(&encoded).are_valid(256));
        assert!(!CellStates::new(&encoded[..encoded.len() - 1]).are_valid(257));
    }
}
