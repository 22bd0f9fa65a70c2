//! What comparisons of one apply leave for those that follow, for `--incremental` and `--resume`.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use piste_home::{Home, Process, read_json, write_json};
use piste_model::{Result, Seq, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::comparison::Options;
use crate::report::TableReport;

/// An interrupted comparison loses at most this much work on the tables that it has finished.
const MAX_UNSAVED_TIME: Duration = Duration::from_secs(1);
/// The reports are saved whenever one in this many is new.
const REPORTS_PER_UNSAVED: usize = 20;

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

/// Decides when an unfinished comparison is saved. The file holds every report, so with many small
/// tables it would cost more to write it for each than to compare them.
pub(crate) struct SaveSchedule {
    saved_reports: usize,
    saved_at: Instant,
}

impl SaveSchedule {
    pub(crate) fn new() -> Self {
        Self { saved_reports: 0, saved_at: Instant::now() }
    }

    /// Whether this many reports are to be saved now. If so, they count as saved.
    pub(crate) fn take_due(&mut self, reports: usize) -> bool {
        let unsaved = reports - self.saved_reports;
        let is_due =
            unsaved * REPORTS_PER_UNSAVED >= reports || self.saved_at.elapsed() >= MAX_UNSAVED_TIME;
        if is_due {
            *self = Self { saved_reports: reports, saved_at: Instant::now() };
        }
        is_due
    }
}
