//! What comparisons of one apply leave for those that follow, for `--incremental` and `--resume`.

use std::path::{Path, PathBuf};

use piste_home::{Home, Process, read_json, write_json};
use piste_model::{Result, Seq, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::comparison::Options;
use crate::report::TableReport;

/// An apply's `comparison.json`.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ComparisonHistory {
    /// The trail that the sequence numbers belong to.
    trail: Uuid,
    /// Each table's changes through this number have been compared. Sorted by table.
    compared: Vec<(TableId, Seq)>,
    /// The options of a comparison that has not ended, and its reports so far.
    pub(crate) unfinished: Option<(Options, Vec<TableReport>)>,
}

impl ComparisonHistory {
    pub(crate) fn path(home: &Home, apply: Process) -> PathBuf {
        home.state_directory(apply).join("comparison.json")
    }

    /// Reads the file. One that is about another trail does not count.
    pub(crate) fn read(path: &Path, trail: Uuid) -> Result<Self> {
        match read_json::<Self>(path)? {
            Some(history) if history.trail == trail => Ok(history),
            _ => Ok(Self { trail, ..Self::default() }),
        }
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        write_json(path, self)
    }

    pub(crate) fn has_compared_any(&self) -> bool {
        !self.compared.is_empty()
    }

    pub(crate) fn compared_through(&self, table: TableId) -> Option<Seq> {
        let (_, seq) = self.compared.iter().find(|(id, _)| *id == table)?;
        Some(*seq)
    }

    pub(crate) fn set_compared_through(&mut self, table: TableId, seq: Seq) {
        match self.compared.binary_search_by_key(&table, |&(id, _)| id) {
            Ok(index) => self.compared[index] = (table, seq),
            Err(index) => self.compared.insert(index, (table, seq)),
        }
    }
}
