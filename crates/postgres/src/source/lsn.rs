//! Converts between PostgreSQL's log sequence numbers (LSNs) and piste's positions.
//!
//! A position is the place in the log before which every commit that it covers starts.

use piste_model::{Error, Position, Result};

pub(super) fn to_position(lsn: u64) -> Position {
    Position(lsn.to_be_bytes().to_vec())
}

pub(super) fn from_position(position: &Position) -> Result<u64> {
    let bytes = position.0[..]
        .try_into()
        .map_err(|_| Error::config(format!("{position} is no PostgreSQL position")))?;
    Ok(u64::from_be_bytes(bytes))
}

/// The position as PostgreSQL writes an LSN, such as `16/B374D848`.
pub(super) fn to_text(position: &Position) -> Result<String> {
    let lsn = from_position(position)?;
    Ok(format!("{:X}/{:X}", lsn >> 32, lsn as u32))
}

/// The position of an LSN that PostgreSQL has written.
pub(super) fn parse(text: &str) -> Result<Position> {
    text.parse().map_err(Error::data)
}
