//! The fields that pgoutput's messages are made of.

use std::borrow::Cow;

use chrono::{DateTime, Utc};
use piste_model::{Error, Result};

const MICROS_FROM_1970_TO_2000: i64 = 946_684_800_000_000;

/// Reads the fields of a message in order.
pub(super) struct Fields<'a>(pub(super) &'a [u8]);

pub(super) fn malformed() -> Error {
    Error::data("PostgreSQL sent a replication message that cannot be read")
}

impl<'a> Fields<'a> {
    pub(super) fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).ok_or_else(malformed)
    }

    pub(super) fn number<const BYTES: usize>(&mut self) -> Result<u64> {
        Ok(self.take(BYTES)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    pub(super) fn byte(&mut self) -> Result<u8> {
        self.0.split_off_first().copied().ok_or_else(malformed)
    }

    pub(super) fn oid(&mut self) -> Result<u32> {
        self.number::<4>().map(|number| number as u32)
    }

    pub(super) fn time(&mut self) -> Result<DateTime<Utc>> {
        DateTime::from_timestamp_micros(
            (self.number::<8>()? as i64).saturating_add(MICROS_FROM_1970_TO_2000),
        )
        .ok_or_else(malformed)
    }

    /// A name that is not UTF-8 then matches none that piste knows.
    pub(super) fn name(&mut self) -> Result<Cow<'a, str>> {
        let name = self.take(self.0.iter().position(|&byte| byte == 0).ok_or_else(malformed)?)?;
        self.byte()?;
        Ok(String::from_utf8_lossy(name))
    }

    pub(super) fn sized(&mut self) -> Result<&'a [u8]> {
        self.number::<4>().and_then(|length| self.take(length as usize))
    }

    pub(super) fn tuple(&mut self) -> Result<Vec<Cell<'a>>> {
        let count = self.number::<2>()? as usize;
        let mut cells = Vec::with_capacity(count);
        for _ in 0..count {
            cells.push(match self.byte()? {
                b'n' => Cell::Null,
                b'u' => Cell::Unchanged,
                b't' => str::from_utf8(self.sized()?).map_or(Cell::Unreadable, Cell::Text),
                b'b' => self.sized().map(|_| Cell::Unreadable)?,
                _ => return Err(malformed()),
            });
        }
        Ok(cells)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cell<'a> {
    Null,
    Unchanged,
    Unknown,
    Text(&'a str),
    /// It is not text in UTF-8.
    Unreadable,
}
