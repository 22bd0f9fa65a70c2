//! Keeps what the last comparison of each of an apply's tables has found.

use std::collections::BTreeMap;
use std::path::PathBuf;

use chrono::{DateTime, Utc};
use piste_home::{Home, Process, read_json, write_json};
use piste_model::Result;
use serde::{Deserialize, Serialize};

/// An apply's `verdicts.json`.
#[derive(Default, Serialize, Deserialize)]
pub struct Verdicts {
    /// By the table's name in the trail.
    pub tables: BTreeMap<String, Verdict>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub time: DateTime<Utc>,
    /// As in the JSON of `piste compare`.
    pub result: String,
    pub differing_rows: u64,
}

impl Verdict {
    pub fn is_different(&self) -> bool {
        self.result == "different"
    }
}

impl Verdicts {
    fn path(home: &Home, apply: Process) -> PathBuf {
        home.state_directory(apply).join("verdicts.json")
    }

    /// Empty if the apply has never been compared.
    pub fn read(home: &Home, apply: Process) -> Result<Self> {
        Ok(read_json(&Self::path(home, apply))?.unwrap_or_default())
    }

    pub fn write(&self, home: &Home, apply: Process) -> Result<()> {
        write_json(&Self::path(home, apply), self)
    }
}

#[cfg(test)]
#[test]
fn version_1_is_read() {
    let fixture =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/dashboard-v1/verdicts.json");
    let verdicts: Verdicts = read_json(fixture.as_ref()).unwrap().unwrap();
    assert_eq!(verdicts.tables["dbo.t"].differing_rows, 2);
}
