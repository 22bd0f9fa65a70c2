//! Places in a trail and in a source's log.

use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// A sequence number, which is a place in a trail: unique, rising, and starting at 1.
/// Zero is "before everything".
pub type Seq = u64;

/// The sizes of a position in bytes: PostgreSQL's LSN has 8, and SQL Server's 10.
const LSN_BYTES: [usize; 2] = [8, 10];

/// A place in a source's log, ordered as unsigned bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position(pub Vec<u8>);

impl Position {
    /// The least position that is greater.
    #[must_use]
    pub fn just_after(&self) -> Self {
        Self([self.0.as_slice(), &[0]].concat())
    }
}

/// Parses what an operator types: `0x` and hexadecimal digits, or an LSN as a database prints it.
impl std::str::FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let digits = match text.split_once('/') {
            Some((high, low)) => format!("{high:0>8}{low:0>8}"),
            None => text.to_lowercase().trim_start_matches("0x").replace(':', ""),
        };
        match hex::decode(digits) {
            Ok(bytes) if LSN_BYTES.contains(&bytes.len()) => Ok(Self(bytes)),
            _ => Err(format!(
                "'{text}' is no position: write it as status shows it, such as \
                 0x000000450000007B0004 or 0/16B3748"
            )),
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0x{}", hex::encode_upper(&self.0))
    }
}

impl From<Position> for String {
    fn from(position: Position) -> Self {
        position.to_string()
    }
}

/// Parses the stored form, which may have any length.
impl TryFrom<String> for Position {
    type Error = hex::FromHexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        hex::decode(text.trim_start_matches("0x")).map(Self)
    }
}

/// A source position and when it was committed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourcePoint {
    pub position: Position,
    pub time: DateTime<Utc>,
}

/// The state of the replication slot for which a source keeps its log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotStatus {
    pub name: String,
    /// As PostgreSQL's `wal_status`: `reserved`, `extended`, `unreserved` or `lost`.
    pub state: String,
    /// How much log the server keeps for it.
    pub retained_bytes: u64,
    /// How much more it may keep before the server gives the slot up, if there is a limit.
    pub safe_bytes: Option<u64>,
    /// Standbys may keep a copy of it.
    pub failover: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_parses_as_either_database_prints_it() {
        let shown = |text: &str| text.parse::<Position>().map(|position| position.to_string());
        assert_eq!(shown("0/16B3748").unwrap(), "0x00000000016B3748");
        assert_eq!(shown("00000045:0000007b:0004").unwrap(), "0x000000450000007B0004");
        assert!(shown("0x0045").is_err());
    }
}
