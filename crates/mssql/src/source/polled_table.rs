//! What the change stream knows of each table that it follows.

use std::sync::Arc;

use piste_connector::{FollowedTable, SchemaChange};
use piste_model::{Error, Result, TableDef, TableName};

use super::page::PageReader;
use super::source_state::SourceState;
use crate::catalog::ObjectId;
use crate::lsn::Lsn;

/// A followed table, defined as it was at the stream's position.
pub(super) struct PolledTable {
    pub(super) table: Arc<TableDef>,
    pub(super) source_state: SourceState,
    pub(super) reader: PageReader,
    /// What the catalogue showed when `pending` was worked out. `None` if that is yet to be done.
    pub(super) examined_version: Option<CatalogVersion>,
    pub(super) pending: PendingSchemaChanges,
}

impl PolledTable {
    pub(super) fn new(followed: &FollowedTable) -> Result<Self> {
        let source_state = SourceState::of(followed)?;
        Ok(Self {
            table: followed.table.clone(),
            reader: PageReader::new(&followed.table, &source_state.instance),
            source_state,
            examined_version: None,
            pending: PendingSchemaChanges::default(),
        })
    }

    pub(super) fn object(&self) -> ObjectId {
        self.table.object as ObjectId
    }

    /// Whether both are the same table, with the same name and columns, read in the same way.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self.table.id == other.table.id
            && self.table.name == other.table.name
            && self.table.columns == other.table.columns
            && self.source_state == other.source_state
    }

    /// Where the table's next schema change takes effect, if one is pending.
    pub(super) fn next_schema_change(&self) -> Option<Lsn> {
        self.pending.changes.first().map(|scheduled| scheduled.at)
    }
}

/// A cheap summary of a table's entry in the catalogue. While it stays the same, so does the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct CatalogVersion {
    pub(super) name: TableName,
    pub(super) modify_date: String,
    pub(super) capture_instances: usize,
    /// How many new statements may have changed its rows without logging them.
    pub(super) risky_statements: usize,
}

/// A table's schema changes that the catalogue shows, and that the stream has not reached.
#[derive(Default)]
pub(super) struct PendingSchemaChanges {
    /// In the order of their positions.
    pub(super) changes: Vec<ScheduledChange>,
    /// Why an added column has to wait.
    pub(super) obstacle: Option<Error>,
}

/// A schema change that comes before the commits from `at` on.
pub(super) struct ScheduledChange {
    pub(super) at: Lsn,
    pub(super) change: SchemaChange,
}
