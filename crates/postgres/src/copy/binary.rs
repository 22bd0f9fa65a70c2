//! The frame of COPY's binary format. After a header, each row has the number of its cells, and
//! each cell its length. The server sends one row a message, the first together with the header.

use bytes::{Buf, Bytes};

/// The signature, no flags and no extension.
pub(super) const HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub(super) const TRAILER: &[u8] = &(-1_i16).to_be_bytes();
/// The length of a cell that is NULL.
pub(super) const NULL_LENGTH: i32 = -1;
/// PostgreSQL counts days and microseconds from the year 2000.
pub(super) const DAYS_FROM_1970_TO_2000: i32 = 10_957;
pub(super) const MICROS_PER_DAY: i64 = 86_400_000_000;
pub(super) const MICROS_FROM_1970_TO_2000: i64 = DAYS_FROM_1970_TO_2000 as i64 * MICROS_PER_DAY;

/// Takes the messages of one COPY apart. Each method gives `None` for a malformed message.
#[derive(Default)]
pub(crate) struct RowFrames {
    is_past_header: bool,
}

impl RowFrames {
    /// The cells of a message's row, or `None` for the trailer.
    pub(super) fn row<'a>(&mut self, mut message: &'a [u8]) -> Option<Option<Cells<'a>>> {
        if !self.is_past_header {
            message = message.strip_prefix(HEADER)?;
            self.is_past_header = true;
        }
        if message == TRAILER {
            return Some(None);
        }
        let (_count, unread) = message.split_first_chunk::<2>()?;
        Some(Some(Cells { unread }))
    }

    /// The same for rows of one cell, which is not NULL.
    pub(crate) fn only_cell(&mut self, mut message: Bytes) -> Option<Option<Bytes>> {
        let Some(mut cells) = self.row(&message)? else { return Some(None) };
        let length = cells.next_cell()??.len();
        if !cells.unread.is_empty() {
            return None;
        }
        message.advance(message.len() - length);
        Some(Some(message))
    }
}

/// The cells of one row that have not been read yet.
#[derive(Clone, Copy)]
pub(super) struct Cells<'a> {
    unread: &'a [u8],
}

impl<'a> Cells<'a> {
    /// The next cell, which is `None` if it is NULL.
    pub(super) fn next_cell(&mut self) -> Option<Option<&'a [u8]>> {
        let (length, rest) = self.unread.split_first_chunk()?;
        self.unread = rest;
        match i32::from_be_bytes(*length) {
            NULL_LENGTH => Some(None),
            length => self.unread.split_off(..usize::try_from(length).ok()?).map(Some),
        }
    }
}
