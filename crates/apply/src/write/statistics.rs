//! What a transaction has done, to be reported once it is committed.

use std::collections::HashSet;

use piste_model::TableId;
use piste_ops::{Activity, Reporter};

/// The rows of one write.
pub(super) struct RowsWritten {
    pub(super) table: String,
    pub(super) rows: u64,
    /// Why they did not go in bulk.
    pub(super) inline_reason: Option<String>,
}

#[derive(Default)]
pub(super) struct CommitStatistics {
    /// The tables that the batch has rows for, also if a policy has left those out.
    pub(super) tables: HashSet<TableId>,
    /// The tables in which some row did not simply go in. They are no longer exact.
    pub(super) inexact_tables: HashSet<TableId>,
    pub(super) writes: Vec<RowsWritten>,
    pub(super) warnings: Vec<String>,
    pub(super) activity: Activity,
}

impl CommitStatistics {
    pub(super) fn rows(&self) -> u64 {
        self.writes.iter().map(|write| write.rows).sum()
    }

    pub(super) fn report(self, reporter: &Reporter) {
        for write in self.writes {
            reporter.count(write.table, write.rows, write.inline_reason);
        }
        for warning in &self.warnings {
            tracing::warn!("{warning}");
        }
        reporter.record(|activity| activity.add(self.activity));
    }
}
