//! Reads the fields that pgoutput's messages are made of.

use std::borrow::Cow;

use chrono::{DateTime, Utc};
use piste_model::{Error, Result};

/// PostgreSQL counts time from the year 2000.
const MICROS_FROM_1970_TO_2000: i64 = 946_684_800_000_000;

/// One value of a row in a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cell<'a> {
    Null,
    /// A large value that an update has left as it was, and that was not sent again.
    Unchanged,
    /// A value of an old row that is not in the replica identity, and so was not sent.
    Unknown,
    Text(&'a str),
    /// It is not text in UTF-8.
    Unreadable,
}

/// The error for a message that is cut short, or that makes no sense at its place.
pub(super) fn malformed() -> Error {
    Error::data("PostgreSQL sent a replication message that cannot be read")
}

/// Reads the fields of a message in order.
pub(super) struct FieldReader<'a> {
    unread: &'a [u8],
}

impl<'a> FieldReader<'a> {
    pub(super) fn new(message: &'a [u8]) -> Self {
        Self { unread: message }
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.unread.split_off(..length).ok_or_else(malformed)
    }

    pub(super) fn skip(&mut self, length: usize) -> Result<()> {
        self.take(length)?;
        Ok(())
    }

    /// An unsigned number of so many bytes, the highest first.
    pub(super) fn number<const BYTES: usize>(&mut self) -> Result<u64> {
        Ok(self.take(BYTES)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub(super) fn byte(&mut self) -> Result<u8> {
        self.unread.split_off_first().copied().ok_or_else(malformed)
    }

    /// An object id.
    pub(super) fn oid(&mut self) -> Result<u32> {
        Ok(self.number::<4>()? as u32)
    }

    pub(super) fn time(&mut self) -> Result<DateTime<Utc>> {
        let micros_since_2000 = self.number::<8>()? as i64;
        let micros = micros_since_2000.saturating_add(MICROS_FROM_1970_TO_2000);
        DateTime::from_timestamp_micros(micros).ok_or_else(malformed)
    }

    /// Text that a zero byte ends. Bytes that are not UTF-8 are replaced, so that such a name
    /// matches none that piste knows.
    pub(super) fn name(&mut self) -> Result<Cow<'a, str>> {
        let length = self.unread.iter().position(|&byte| byte == 0).ok_or_else(malformed)?;
        let name = self.take(length)?;
        self.skip(1)?;
        Ok(String::from_utf8_lossy(name))
    }

    /// Bytes that follow their count.
    pub(super) fn counted_bytes(&mut self) -> Result<&'a [u8]> {
        let length = self.number::<4>()?;
        self.take(length as usize)
    }

    /// A row's cells.
    pub(super) fn tuple(&mut self) -> Result<Vec<Cell<'a>>> {
        let count = self.number::<2>()? as usize;
        let mut cells = Vec::with_capacity(count);
        for _ in 0..count {
            cells.push(match self.byte()? {
                b'n' => Cell::Null,
                b'u' => Cell::Unchanged,
                b't' => str::from_utf8(self.counted_bytes()?).map_or(Cell::Unreadable, Cell::Text),
                b'b' => {
                    let _binary = self.counted_bytes()?;
                    Cell::Unreadable
                }
                _ => return Err(malformed()),
            });
        }
        Ok(cells)
    }
}
