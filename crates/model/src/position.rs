use std::fmt;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// A place in a trail: unique, rising, and starting at 1. Zero is "before everything".
pub type Seq = u64;

/// A place in a source's log, ordered as unsigned bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Position(pub Vec<u8>);

impl Position {
    /// The least position that is greater.
    #[must_use]
    pub fn just_after(&self) -> Self {
        Self([&self.0[..], &[0]].concat())
    }
}

/// As `0x` and hexadecimal digits, or as one of the databases prints it.
impl std::str::FromStr for Position {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let digits = match text.split_once('/') {
            Some((high, low)) => format!("{high:0>8}{low:0>8}"),
            None => text.to_lowercase().trim_start_matches("0x").replace(':', ""),
        };
        let bytes = hex::decode(digits).ok().filter(|bytes| [8, 10].contains(&bytes.len()));
        bytes.map(Self).ok_or_else(|| format!("'{text}' is no position: write it as status shows it, such as 0x000000450000007B0004 or 0/16B3748"))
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

/// The replication slot for which a source keeps its log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotStatus {
    pub name: String,
    /// As PostgreSQL's `wal_status`: `reserved`, `extended`, `unreserved` or `lost`.
    pub state: String,
    /// The log that the server keeps for it.
    pub retained_bytes: u64,
    /// How much more it may keep before the server gives the slot up, if there is a limit.
    pub safe_bytes: Option<u64>,
    /// Standbys may keep a copy of it.
    pub failover: bool,
}
