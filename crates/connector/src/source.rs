//! What the capture asks of a source database: its tables, and its stream of changes.
//!
//! A table is *followed* once capture is enabled for it and [`Source::follow`] has been given it.
//! An *object* is the source's own id for a table, as in [`TableDef::object`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use chrono::TimeDelta;
use piste_model::{
    Changes, Error, OpaqueJson, Position, Result, SlotStatus, SourcePoint, TableDef, TableId,
    TableName,
};
use uuid::Uuid;

use crate::Loader;

/// One of the application's tables, as table discovery finds it in the catalogue.
#[derive(Clone, Debug)]
pub struct ListedTable {
    pub name: TableName,
    pub object: i64,
    /// Estimates of its size.
    pub rows: u64,
    pub bytes: u64,
    /// Changes whenever the table's definition does.
    pub schema_fingerprint: String,
    pub finding: CatalogFinding,
}

/// What the catalogue shows to have happened to a followed table, other than to its definition.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum CatalogFinding {
    #[default]
    Unchanged,
    /// Nothing was missed, and this is its [`FollowedTable::source_state`] from now on.
    SourceStateChanged(OpaqueJson),
    /// Its rows may have changed in ways that the log does not show, for this reason.
    NeedsReload(String),
}

/// A table for which capture is to be enabled.
#[derive(Clone, Debug)]
pub struct TableToCapture {
    pub id: TableId,
    pub name: TableName,
    pub object: i64,
    /// Define it without a key, so that each change brings its whole old row.
    pub needs_old_rows: bool,
    /// Its changes are needed from here on, which may be before now.
    pub since: Option<Position>,
}

/// What capturing a table would mean, found out without changing anything.
#[derive(Clone, Debug)]
pub struct Inspection {
    pub table: Arc<TableDef>,
    /// The names of the columns whose values the source does not log.
    pub left_out: Vec<String>,
    /// Why its changes cannot be captured, and what to do about it.
    pub refusal: Option<Error>,
    /// What capturing it would do to the application, unless the operator has accepted that.
    pub side_effect: Option<Error>,
    /// How its changes may arrive wrong, unless the operator has accepted that. A table that is
    /// replicated already goes on, with a warning.
    pub risk: Option<Error>,
}

impl Inspection {
    /// Why the table may not join a trail.
    pub fn obstacle(&self) -> Option<Error> {
        self.refusal.clone().or_else(|| self.side_effect.clone()).or_else(|| self.risk.clone())
    }
}

/// A table that a source follows.
#[derive(Clone, Debug)]
pub struct FollowedTable {
    pub table: Arc<TableDef>,
    /// What the source needs to find the table's changes again. The trail keeps it, and only the
    /// source reads it.
    pub source_state: OpaqueJson,
    /// As in [`ListedTable`], unless the source is sure to report every change of definition
    /// itself.
    pub schema_fingerprint: Option<String>,
}

/// DDL that the source has found in its log, as it concerns one followed table.
#[derive(Debug)]
pub struct SchemaChange {
    pub table: TableId,
    /// What the user ran, as far as the source knows.
    pub statements: Vec<String>,
    pub change_kind: SchemaChangeKind,
}

/// What a [`SchemaChange`] has done to its table.
#[derive(Debug)]
pub enum SchemaChangeKind {
    /// Its definition has changed, and the changes that follow have the new one.
    Altered {
        /// The table after the change.
        now: FollowedTable,
        /// The statements alone made this change.
        complete: bool,
        /// By column id: what the existing rows hold in an added column, if not NULL.
        fills: BTreeMap<u32, String>,
        /// Why some rows hold other values in added columns, which the log will never show.
        unlogged: Option<String>,
    },
    /// Its rows have changed in ways that the log does not show, for this reason. No more of its
    /// changes follow.
    NeedsReload(String),
    Dropped,
}

/// One item of a source's stream, as [`Source::next`] gives it.
#[derive(Debug)]
pub enum Event {
    /// The next changes in commit order. The source has checked that none is missing before them.
    /// Their sequence numbers may start anywhere: the trail gives its own.
    Changes(Changes),
    /// DDL on followed tables. It may come within a transaction.
    Schema(Vec<SchemaChange>),
    /// A table has a new [`FollowedTable::source_state`], and the same definition. It may come
    /// within a transaction.
    SourceStateChanged { table: TableId, source_state: OpaqueJson },
    /// A table that is not followed was created or changed, and then had this fingerprint.
    /// `created_by` is the statement that created it.
    UnfollowedTableChanged { object: i64, schema_fingerprint: String, created_by: Option<String> },
    /// Every transaction through `point` has been given, and none is unfinished.
    Reached {
        point: SourcePoint,
        /// As in [`ReadPosition`].
        last_commit: Option<SourcePoint>,
        /// The watermarks that were read, each with the position of its commit.
        watermarks: Vec<(Uuid, Position)>,
        /// There is nothing more to read for now.
        caught_up: bool,
    },
    /// Nothing is new, and no transaction is unfinished. `trouble` says why, if the cause is not
    /// an idle database.
    Idle { trouble: Option<Error> },
}

/// Where reading goes on: the end of the trail, and what it knows of the source's history up to
/// there.
#[derive(Clone, Debug, Default)]
pub struct ReadPosition {
    /// The database's identity, as [`Source::start`] gave it.
    pub identity: String,
    pub point: SourcePoint,
    /// The last transaction that the source has sent, with changes to replicate or without.
    pub last_commit: Option<SourcePoint>,
    /// The last transaction that had changes to replicate.
    pub last_change: Option<Position>,
    /// The source's state for the server, as [`Source::server_state`] last gave it.
    pub server_state: serde_json::Value,
}

/// The result of checking that the source continues the trail. Its history contains the trail's,
/// and this says what it may have lost beyond the trail's end.
#[derive(Debug, Default)]
pub struct Continuity {
    /// The server has restarted or failed over, so unfinished loads may hold rows that it has lost.
    pub restarted: bool,
    /// The tables whose definition was read in the part of its history that may be lost.
    pub tables_to_reload: Vec<TableId>,
}

/// How much of its log the source counts as read, after [`Source::confirm`].
#[derive(Debug, PartialEq, Eq)]
pub enum Confirmed {
    All,
    /// Confirming has written to the source's log. Until that is read and confirmed too, the
    /// database sees unread changes, and PostgreSQL refuses an upgrade.
    AllButOwnWrite,
}

/// What a source finds out about itself while it is read, for `piste status`.
#[derive(Clone, Debug, Default)]
pub struct Health {
    /// What an operator has to fix while replication goes on.
    pub problems: Vec<Error>,
    /// What is only worth knowing.
    pub notices: Vec<String>,
    /// For how long the database keeps changes that nobody has read.
    pub retention: Option<Duration>,
    pub slot: Option<SlotStatus>,
    /// How far the server's clock, which gives the commit times, is ahead of this machine's.
    pub clock_lead: Option<TimeDelta>,
}

/// Lists a source's tables over a connection of its own, so that the change stream need not wait.
#[async_trait]
pub trait Catalog: Send + Sync + 'static {
    /// Lists all tables by name. Those that the masks select, and the `known` ones, also have their
    /// sizes, fingerprints and findings. It may find a gap, as [`Source::follow`] does.
    async fn tables(&self, known: &[FollowedTable]) -> Result<Vec<ListedTable>>;
}

/// A connection to a source database, on behalf of one trail.
#[async_trait]
pub trait Source: Send {
    type Catalog: Catalog;
    type Loader: Loader;

    /// Whether `keep_only` also discards the changes that the database has logged for other tables.
    const KEEP_ONLY_DISCARDS_CHANGES: bool = false;

    /// Has the database keep its changes from now on, or checks that it has those after `at`.
    /// Returns its identity, which changes when it is restored or replaced, and the place where
    /// reading starts.
    async fn start(&mut self, at: Option<&Position>) -> Result<(String, SourcePoint)>;

    /// The objects of the tables that have these names now.
    async fn objects_named(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, i64>>;

    /// Finds out, for each table, whether and how it can be captured. It changes nothing.
    /// A table that is gone or renamed by now has a transient error.
    async fn inspect(&mut self, tables: &[TableToCapture]) -> Result<Vec<Result<Inspection>>>;

    /// Has the database log these tables' changes. Safe to repeat.
    /// A table that is locked has a transient error.
    async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>>;

    /// The SQL with which a DBA can do those steps of `start` and `enable_capture` that need
    /// privileges.
    async fn script(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>>;

    /// Undoes `enable_capture` for all but these tables, as far as no other trail needs it.
    async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()>;

    /// As `keep_only`, but it may go on beside the stream after it has returned.
    async fn start_to_keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        self.keep_only(tables).await
    }

    /// Whether work on tables' definitions is under way beside the stream.
    fn has_schema_work(&self) -> bool {
        false
    }

    /// Undoes `start` and `enable_capture`.
    async fn remove(&mut self) -> Result<()>;

    /// Starts to read after `from`. If changes since then are lost, this or `next` fails, within
    /// [`piste_model::ErrorScope::Gap`] if that concerns every table.
    /// Called again after [`Event::Reached`] or [`Event::Idle`], it only changes the tables.
    async fn follow(&mut self, from: &ReadPosition, tables: &[FollowedTable])
    -> Result<Continuity>;

    /// Ends the session of another capture of this trail, if the database lets only one read.
    async fn end_other_reader(&mut self) -> Result<()> {
        Ok(())
    }

    /// Stops reading until the next `follow`, so that the server need not wait for this capture.
    fn pause(&mut self);

    /// The source's state for the server, which the trail keeps for the next `follow`.
    /// Null if it has nothing new.
    fn server_state(&self) -> serde_json::Value;

    /// The next event. It waits only for the rest of a transaction, and otherwise gives
    /// [`Event::Idle`].
    async fn next(&mut self) -> Result<Event>;

    /// Returns when `next` has something new, if the source can tell. Safe to cancel.
    async fn wait(&mut self);

    /// Tells the database that it may discard its log through `point`, as the trail holds all that
    /// durably. The trail's last change, of rows or of tables, is at `last_change`.
    async fn confirm(
        &mut self,
        point: &Position,
        last_change: Option<&Position>,
    ) -> Result<Confirmed>;

    /// Tells the database that all through `point` has arrived, though it may not be confirmed for
    /// some time. A server that shuts down need not wait then.
    fn acknowledge(&mut self, _point: &Position) -> Result<()> {
        Ok(())
    }

    /// Whether it reads no further until `confirm` is called for all that it has given.
    fn awaits_confirmation(&self) -> bool {
        false
    }

    /// Commits a watermark in the source, which `next` reports after all that was committed before
    /// this call. That tells the capture when its stream has caught up with this moment.
    async fn watermark(&mut self, watermark: Uuid) -> Result<()>;

    fn health(&self) -> Health;

    /// A handle for table discovery, which can run while the stream is read.
    fn catalog(&self) -> Self::Catalog;

    /// A handle for loads, which can run while the stream is read.
    fn loader(&self) -> Self::Loader;
}
