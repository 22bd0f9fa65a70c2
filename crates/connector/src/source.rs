use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use piste_model::{
    Changes, Error, Position, Result, SlotStatus, SourcePoint, TableDef, TableId, TableName,
};
use uuid::Uuid;

use crate::Loader;

/// One of the application's tables.
#[derive(Clone, Debug)]
pub struct ListedTable {
    pub name: TableName,
    pub object: i64,
    /// Estimates.
    pub rows: u64,
    pub bytes: u64,
    /// Changes whenever the table's definition does.
    pub schema_fingerprint: String,
    pub audit: Audit,
}

/// What the catalogue shows of a followed table, beyond its definition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Audit {
    #[default]
    Unchanged,
    /// Nothing was missed, and this is its binding from now on.
    SourceStateChanged(serde_json::Value),
    /// Why its rows may have changed in ways that the log does not show.
    Lost(String),
}

/// A table to start following.
#[derive(Clone, Debug)]
pub struct TableToCapture {
    pub id: TableId,
    pub name: TableName,
    pub object: i64,
    /// Define it without a key, so that each change brings its whole old row.
    pub keyless: bool,
    /// Its changes are needed from here on, which may be before now.
    pub since: Option<Position>,
}

#[derive(Clone, Debug)]
pub struct Inspection {
    pub table: Arc<TableDef>,
    /// Columns whose values the source does not log.
    pub left_out: Vec<String>,
    /// Why its changes cannot be captured, and the way out.
    pub refusal: Option<Error>,
    /// What capturing it would do to the application, unless that has been accepted.
    pub side_effect: Option<Error>,
}

/// A table that a source follows.
#[derive(Clone, Debug)]
pub struct FollowedTable {
    pub table: Arc<TableDef>,
    /// The source's own notes on the table. The trail keeps them.
    pub source_state: serde_json::Value,
    /// As in [`ListedTable`], unless the source is sure to report every change of definition itself.
    pub schema_fingerprint: Option<String>,
}

#[derive(Debug)]
pub struct SchemaChange {
    pub table: TableId,
    pub statements: Vec<String>,
    pub change_kind: SchemaChangeKind,
}

#[derive(Debug)]
pub enum SchemaChangeKind {
    /// The changes that follow have this definition.
    Altered {
        now: FollowedTable,
        /// The statements alone made this change.
        complete: bool,
        /// By column id: what the existing rows hold in an added column, if not NULL.
        fills: BTreeMap<u32, String>,
        /// Why some rows hold other values in added columns, which the log will never show.
        unlogged: Option<String>,
    },
    /// Its rows have changed in ways that the log does not show. No more of its changes follow.
    Lost(String),
    Dropped,
}

#[derive(Debug)]
pub enum Event {
    /// The next changes in commit order, checked against gaps. They may be numbered from any base.
    Changes(Changes),
    /// May come within a transaction.
    Schema(Vec<SchemaChange>),
    /// A table has a new binding, and the same definition. May come within a transaction.
    SourceStateChanged { table: TableId, source_state: serde_json::Value },
    /// A table that is not followed was created or changed, and then had this stamp.
    Noticed { object: i64, schema_fingerprint: String, created_by: Option<String> },
    /// Every transaction through `point` has been given, and none is unfinished.
    Reached {
        point: SourcePoint,
        /// As in [`ReadPosition`].
        last_commit: Option<SourcePoint>,
        /// The marks that came by, each with the position of its commit.
        watermarks: Vec<(Uuid, Position)>,
        /// There is nothing more to read for now.
        caught_up: bool,
    },
    /// Nothing is new, and no transaction is unfinished. `trouble` says why, if the cause is not
    /// an idle database.
    Idle { trouble: Option<Error> },
}

/// Where a trail ends, with what it knows of the source's history up to there.
#[derive(Clone, Debug, Default)]
pub struct ReadPosition {
    /// As [`Source::start`] gave it.
    pub identity: String,
    pub point: SourcePoint,
    /// The last transaction that the source has sent, with changes to replicate or without.
    pub last_commit: Option<SourcePoint>,
    /// The last one that had changes to replicate.
    pub last_change: Option<Position>,
    /// As [`Source::notes`] last gave them.
    pub notes: serde_json::Value,
}

/// The source's history contains the trail's. This says what may be lost beyond the trail's end.
#[derive(Debug, Default)]
pub struct Continuity {
    /// The server has restarted or failed over, so unfinished loads may hold rows that it has lost.
    pub restarted: bool,
    /// Tables whose definition was read in that part of its history.
    pub unproved: Vec<TableId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Confirmed {
    All,
    /// Confirming has written to the source's log. Until that is read and confirmed too, the
    /// database sees unread changes, and PostgreSQL refuses an upgrade.
    AllButOwnNote,
}

/// What a source finds out about itself while it is followed.
#[derive(Clone, Debug, Default)]
pub struct Health {
    /// What an operator has to do while replication goes on.
    pub problems: Vec<Error>,
    /// What is only worth knowing.
    pub notices: Vec<String>,
    /// For how long the database keeps changes that nobody has read.
    pub retention: Option<Duration>,
    pub slot: Option<SlotStatus>,
}

/// Lists a source's tables over a connection of its own, so that the change stream need not wait.
#[async_trait]
pub trait Catalog: Send + Sync + 'static {
    /// All tables by name. Those that the masks select, and the `known` ones, also have their
    /// sizes, stamps and audits. It may find a gap, as [`Source::follow`] does.
    async fn tables(&self, known: &[FollowedTable]) -> Result<Vec<ListedTable>>;
}

/// A connection on behalf of one trail.
#[async_trait]
pub trait Source: Send {
    type Catalog: Catalog;
    type Loader: Loader;

    /// Has the database keep its changes from now on, or checks that it has those after `at`.
    /// Returns a name that changes when the database is restored or replaced, and that place.
    async fn start(&mut self, at: Option<&Position>) -> Result<(String, SourcePoint)>;

    /// The tables that have these names now, as objects.
    async fn objects_named(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, i64>>;

    /// Changes nothing. A table that is gone or renamed by now has a transient error.
    async fn inspect(&mut self, tables: &[TableToCapture]) -> Result<Vec<Result<Inspection>>>;

    /// Has the database log these tables' changes. Safe to repeat.
    /// A table that is locked has a transient error.
    async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>>;

    /// The SQL with which a DBA does what `start` and `enable_capture` need rights for.
    async fn script(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>>;

    /// Undoes `enable_capture` for all but these tables, as far as no other trail needs it.
    async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()>;

    /// Undoes `start` and `enable_capture`.
    async fn remove(&mut self) -> Result<()>;

    /// Starts to read after `from`. If changes since then are lost, this or `next` fails, within
    /// [`piste_model::ErrorScope::Gap`] if that concerns every table.
    /// Called again after [`Event::Reached`] or [`Event::Idle`], it only changes the tables.
    async fn follow(&mut self, from: &ReadPosition, tables: &[FollowedTable])
    -> Result<Continuity>;

    /// Stops reading until the next `follow`, so that the server need not wait for this capture.
    fn pause(&mut self);

    /// What the trail is to keep about the server, for the next `follow`. Null for nothing new.
    fn notes(&self) -> serde_json::Value;

    /// Waits only for the rest of a transaction.
    async fn next(&mut self) -> Result<Event>;

    /// Returns when `next` has something new, if the source can tell. Safe to cancel.
    async fn wait(&mut self);

    /// The trail holds everything through `point` durably, and its last change is at `last_change`.
    async fn confirm(
        &mut self,
        point: &Position,
        last_change: Option<&Position>,
    ) -> Result<Confirmed>;

    /// Commits a mark, which `next` reports after all that was committed before this call.
    async fn watermark(&mut self, watermark: Uuid) -> Result<()>;

    fn health(&self) -> Health;

    fn catalog(&self) -> Self::Catalog;

    fn loader(&self) -> Self::Loader;
}
