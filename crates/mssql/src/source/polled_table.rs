//! What the change stream knows of each table that it follows.

use std::sync::Arc;

use piste_connector::{FollowedTable, SchemaChange};
use piste_model::{Error, Result, TableDef};

use super::addition::Addition;
use super::current_table::CurrentTable;
use super::listing::Entry;
use super::page::PageReader;
use super::registry::Reservation;
use super::source_state::SourceState;
use super::watermarks::AwaitedWatermark;
use crate::catalog::ObjectId;
use crate::lsn::Lsn;

/// A followed table, defined as it was at the stream's position.
pub(super) struct PolledTable {
    pub(super) table: Arc<TableDef>,
    pub(super) source_state: SourceState,
    pub(super) reader: PageReader,
    pub(super) examination: Examination,
}

impl PolledTable {
    pub(super) fn new(followed: &FollowedTable) -> Result<Self> {
        let source_state = SourceState::of(followed)?;
        Ok(Self {
            table: followed.table.clone(),
            reader: PageReader::new(&followed.table, &source_state.instance),
            source_state,
            examination: Examination::default(),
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
            && self.source_state.reads_like(&other.source_state)
    }

    /// Where the table's next schema change takes effect, if one is scheduled.
    pub(super) fn next_schema_change(&self) -> Option<Lsn> {
        self.examination.scheduled.first().map(|scheduled| scheduled.at)
    }
}

/// What the catalogue has shown of a table, and what follows from that for the stream.
#[derive(Default)]
pub(super) struct Examination {
    /// The table's entry when its definition was last read.
    pub(super) entry: Option<Entry>,
    /// The definition that was read, if it had to be followed.
    pub(super) current: Option<Arc<CurrentTable>>,
    /// All DDL through here has been dealt with.
    pub(super) through: Option<Lsn>,
    /// The last check could not read the table, because another session is changing it.
    pub(super) is_locked: bool,
    pub(super) planning: Planning,
    /// The schema changes that the stream has not reached, in the order of their positions.
    pub(super) scheduled: Vec<ScheduledChange>,
    /// The work on added columns, until their change is scheduled.
    pub(super) addition: Option<Addition>,
    /// How CDC may damage the table's values.
    pub(super) risk: Option<Error>,
}

impl Examination {
    /// Whether the effect of all the table's DDL so far is known.
    pub(super) fn is_settled(&self) -> bool {
        !self.is_locked && self.planning == Planning::Done
    }

    /// Whether a schema change is on its way, and needs nothing of an operator.
    pub(super) fn has_work(&self) -> bool {
        self.planning != Planning::Done
            || !self.scheduled.is_empty()
            || self.addition.as_ref().is_some_and(Addition::is_under_way)
    }
}

/// How far the way to a table's current definition has been worked out.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Planning {
    /// The history has the statements behind the definition once this watermark is recorded.
    AwaitsHistory(AwaitedWatermark),
    /// The next check can plan.
    Due,
    #[default]
    Done,
}

/// A schema change that comes before the commits from `at` on.
pub(super) struct ScheduledChange {
    pub(super) at: Lsn,
    pub(super) change: SchemaChange,
    /// Keeps the capture instance that the change brings.
    pub(super) _reservation: Option<Reservation>,
}
