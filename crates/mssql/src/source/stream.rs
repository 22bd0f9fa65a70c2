//! The change stream: reads one window after another, and stops for each schema change.
//!
//! Nothing that was read is handed on before a check has shown that there is no gap in it, and that
//! no table's definition has changed unnoticed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use piste_connector::{Event, FollowedTable, Health, ReadPosition, SchemaChange, SchemaChangeKind};
use piste_model::{Changes, Error, Position, Result, SourcePoint};
use uuid::Uuid;

use super::guard::GapGuard;
use super::job::JobMonitor;
use super::polled_table::{CatalogVersion, PendingSchemaChanges, PolledTable};
use super::registry::InstanceRegistry;
use super::schema;
use super::window::{Probes, Window};
use crate::connection::Connection;
use crate::lsn::Lsn;

/// This much is read between two checks.
const BYTES_PER_CHECK: usize = 8 << 20;
/// While nothing is read, a check runs this often.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// The changes of all followed tables, in commit order.
pub(super) struct ChangeStream {
    trail: Uuid,
    tables: Vec<PolledTable>,
    probes: Probes,
    guard: GapGuard,
    job: JobMonitor,
    /// Every commit through here has been read and checked.
    point: SourcePoint,
    /// The position of `point`.
    position: Lsn,
    /// A part of the next transaction has been handed on.
    within_transaction: bool,
    window: Option<Window>,
    /// Events that are checked, and ready to be handed on.
    ready: VecDeque<Event>,
    /// Watermarks that have been read. They wait for the pending schema changes, which may have a
    /// later place than their DDL.
    held_watermarks: Vec<(Uuid, Position)>,
    next_idle_check: Instant,
    /// What to report while the capture job is not running.
    job_trouble: Option<Error>,
}

/// What a check has found out about the tables' definitions.
#[derive(PartialEq, Eq)]
enum Definitions {
    Unchanged,
    /// What was read since the last check has to be read again.
    Changed,
}

/// Whether a turn of the stream found anything to do.
enum Turn {
    Busy,
    Idle,
}

/// Whether more commits are waiting to be read.
#[derive(PartialEq, Eq)]
enum Backlog {
    None,
    Possible,
}

/// A table whose entry in the catalogue is not the one that was last examined.
struct StaleTable {
    index: usize,
    /// `None` if it was dropped.
    version: Option<CatalogVersion>,
}

impl ChangeStream {
    /// Starts to read after `from`. Fails if changes since then are lost.
    pub(super) async fn start(
        connection: &mut Connection,
        capture_id: u32,
        trail: Uuid,
        from: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Self> {
        let tables = tables.iter().map(PolledTable::new).collect::<Result<Vec<_>>>()?;
        let position = Lsn::from_position(&from.point.position)?;
        let guard = GapGuard { capture_id, identity: from.identity.clone() };
        guard.check(connection, &tables, position).await?;
        let job = JobMonitor::new(connection).await?;
        let job_trouble = job.find_trouble(connection).await?;
        Ok(Self {
            trail,
            probes: Probes::new(&tables),
            tables,
            guard,
            job,
            point: from.point.clone(),
            position,
            within_transaction: false,
            window: None,
            ready: VecDeque::new(),
            held_watermarks: Vec::new(),
            next_idle_check: Instant::now(),
            job_trouble,
        })
    }

    /// Replaces the followed tables. One that stays as it is keeps its pending schema changes.
    pub(super) fn set_tables(&mut self, tables: &[FollowedTable]) -> Result<()> {
        let mut previous = std::mem::take(&mut self.tables);
        for followed in tables {
            let mut polled = PolledTable::new(followed)?;
            if let Some(index) = previous.iter().position(|old| old.is_same_as(&polled)) {
                polled = PolledTable { table: polled.table, ..previous.swap_remove(index) };
            }
            self.tables.push(polled);
        }
        self.probes = Probes::new(&self.tables);
        Ok(())
    }

    /// The last commit that has been read and checked.
    pub(super) fn position(&self) -> Lsn {
        self.position
    }

    pub(super) fn health(&self) -> Health {
        Health {
            problems: self.problems(),
            retention: self.job.retention,
            clock_lead: self.job.clock_lead,
            ..Health::default()
        }
    }

    /// The definitions that pending schema changes will bring, with their capture instances.
    pub(super) fn pending_definitions(&self) -> impl Iterator<Item = &FollowedTable> {
        let scheduled = self.tables.iter().flat_map(|polled| &polled.pending.changes);
        scheduled.filter_map(|scheduled| match &scheduled.change.change_kind {
            SchemaChangeKind::Altered { now, .. } => Some(now),
            _ => None,
        })
    }

    /// Why added columns are waiting to be replicated.
    fn problems(&self) -> Vec<Error> {
        self.tables.iter().filter_map(|polled| polled.pending.obstacle.clone()).collect()
    }

    pub(super) async fn next(&mut self, connection: &mut Connection) -> Result<Event> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(event);
            }
            let check_is_due = self.window.is_none() && Instant::now() >= self.next_idle_check;
            if check_is_due && self.check(connection).await? == Definitions::Changed {
                continue;
            }
            match self.take_turn(connection).await {
                Ok(Turn::Busy) => {}
                Ok(Turn::Idle) => return Ok(Event::Idle { trouble: self.job_trouble.clone() }),
                Err(error) if error.is_transient() => return Err(error),
                // The server says only that a table or column is not there. The catalogue shows
                // why.
                Err(error) => {
                    if self.check(connection).await? == Definitions::Unchanged {
                        return Err(error);
                    }
                }
            }
        }
    }

    /// Does the next thing: reads commits up to the next schema change, makes that change, or hands
    /// on the watermarks that have waited for it.
    async fn take_turn(&mut self, connection: &mut Connection) -> Result<Turn> {
        let next_schema_change = self.next_schema_change();
        if self.window.is_none() {
            let before = next_schema_change.unwrap_or(Lsn::MAX);
            self.window = Window::open(connection, self.position, before, &self.probes).await?;
        }
        if self.window.is_some() {
            let changes = self.read_window(connection).await?;
            if self.check(connection).await? == Definitions::Unchanged {
                self.accept(changes, next_schema_change)?;
            }
        } else if let Some(at) = next_schema_change {
            let changes = self.take_schema_changes_at(at);
            self.change_schema(changes)?;
        } else if !self.held_watermarks.is_empty() {
            self.report_position(Backlog::None);
        } else {
            return Ok(Turn::Idle);
        }
        Ok(Turn::Busy)
    }

    /// Reads on in the open window, until it ends or a check is due.
    async fn read_window(&mut self, connection: &mut Connection) -> Result<Vec<Changes>> {
        let mut read = Vec::new();
        let mut bytes = 0;
        while let Some(window) = &mut self.window
            && !window.is_finished()
            && bytes < BYTES_PER_CHECK
        {
            let changes = window.advance(connection, &mut self.tables).await?;
            if changes.count() > 0 {
                bytes += changes.bytes();
                read.push(changes);
            }
        }
        Ok(read)
    }

    /// Queues changes that have passed a check, and moves the stream's position past them.
    ///
    /// `window_limit` is the schema change that was pending when they were read.
    fn accept(&mut self, read: Vec<Changes>, window_limit: Option<Lsn>) -> Result<()> {
        self.job.record_progress();
        self.job_trouble = None;
        for changes in read {
            self.within_transaction = changes.open;
            if let Some(commit) = changes.last_commit() {
                self.point = commit.clone();
            }
            self.ready.push_back(Event::Changes(changes));
        }
        if let Some(window) = self.window.take_if(|window| window.is_finished()) {
            self.within_transaction = false;
            self.point = window.end();
            let is_caught_up = window.reaches_newest_commit() && window_limit.is_none();
            self.held_watermarks.extend(window.own_writes.watermarks);
            self.report_position(if is_caught_up { Backlog::None } else { Backlog::Possible });
        }
        self.position = Lsn::from_position(&self.point.position)?;
        Ok(())
    }

    /// Queues an [`Event::Reached`], with the watermarks unless a schema change is pending.
    fn report_position(&mut self, backlog: Backlog) {
        let watermarks = match self.next_schema_change() {
            Some(_) => Vec::new(),
            None => std::mem::take(&mut self.held_watermarks),
        };
        self.ready.push_back(Event::Reached {
            point: self.point.clone(),
            last_commit: None,
            watermarks,
            caught_up: backlog == Backlog::None,
        });
    }

    /// Fails if there is a gap. Otherwise it looks at the capture job, and for changed definitions.
    async fn check(&mut self, connection: &mut Connection) -> Result<Definitions> {
        let versions = self.guard.check(connection, &self.tables, self.position).await?;
        self.next_idle_check = Instant::now() + IDLE_CHECK_INTERVAL;
        if self.window.is_none() {
            self.job_trouble = self.job.find_trouble(connection).await?;
        }
        let mut stale = Vec::new();
        for (index, version) in versions.into_iter().enumerate() {
            if version.is_none() || version != self.tables[index].examined_version {
                stale.push(StaleTable { index, version });
            }
        }
        if stale.is_empty() {
            return Ok(Definitions::Unchanged);
        }
        self.examine(connection, stale).await
    }

    /// Finds out what has happened to the stale tables, and queues or schedules their changes.
    async fn examine(
        &mut self,
        connection: &mut Connection,
        stale: Vec<StaleTable>,
    ) -> Result<Definitions> {
        let renames_and_drops = self.renames_and_drops(&stale)?;
        let tables: Vec<_> = stale.iter().map(|table| &self.tables[table.index]).collect();
        // A table may be stale and yet unchanged: an index rebuild moves its modify_date too.
        if renames_and_drops.is_empty() && schema::are_unchanged(connection, &tables).await? {
            for table in stale {
                self.record_examination(table, PendingSchemaChanges::default());
            }
            return Ok(Definitions::Unchanged);
        }
        if self.within_transaction {
            return Err(Error::transient(
                "a table's definition changed while a large transaction was being read",
            ));
        }
        self.window = None;
        if renames_and_drops.is_empty() {
            let registry = &mut InstanceRegistry { connection, trail: self.trail };
            let pending = schema::find_pending_changes(registry, &tables).await?;
            for (table, pending) in stale.into_iter().zip(pending) {
                self.record_examination(table, pending);
            }
        } else {
            // A rename or a drop has no position. Rows follow the table's id, so any place will do.
            self.examine_all_at_next_turn();
            self.change_schema(renames_and_drops)?;
        }
        Ok(Definitions::Changed)
    }

    fn renames_and_drops(&self, stale: &[StaleTable]) -> Result<Vec<SchemaChange>> {
        let mut changes = Vec::new();
        for StaleTable { index, version } in stale {
            let polled = &self.tables[*index];
            match version {
                None => changes.push(schema::dropped(polled)),
                Some(version) if version.name != polled.table.name => {
                    changes.push(schema::renamed(polled, &version.name)?);
                }
                Some(_) => {}
            }
        }
        Ok(changes)
    }

    fn record_examination(&mut self, table: StaleTable, pending: PendingSchemaChanges) {
        let polled = &mut self.tables[table.index];
        polled.examined_version = table.version;
        polled.pending = pending;
    }

    /// Forgets all pending schema changes, which may hold old names, so that they are planned anew.
    fn examine_all_at_next_turn(&mut self) {
        self.next_idle_check = Instant::now();
        for polled in &mut self.tables {
            polled.examined_version = None;
            polled.pending = PendingSchemaChanges::default();
        }
    }

    /// Where the first pending schema change of any table takes effect.
    fn next_schema_change(&self) -> Option<Lsn> {
        self.tables.iter().filter_map(PolledTable::next_schema_change).min()
    }

    fn take_schema_changes_at(&mut self, at: Lsn) -> Vec<SchemaChange> {
        let mut changes = Vec::new();
        for polled in &mut self.tables {
            if polled.next_schema_change() == Some(at) {
                changes.push(polled.pending.changes.remove(0).change);
            }
        }
        changes
    }

    /// Makes schema changes take effect at the stream's position, and queues their event. A table
    /// that is dropped or needs a reload is no longer followed.
    fn change_schema(&mut self, changes: Vec<SchemaChange>) -> Result<()> {
        for change in &changes {
            let index = self.tables.iter().position(|polled| polled.table.id == change.table);
            let Some(index) = index else { continue };
            let old = self.tables.remove(index);
            if let SchemaChangeKind::Altered { now, .. } = &change.change_kind {
                let mut altered = PolledTable::new(now)?;
                altered.examined_version = old.examined_version;
                altered.pending = old.pending;
                self.tables.insert(index, altered);
            }
        }
        self.probes = Probes::new(&self.tables);
        self.ready.push_back(Event::Schema(changes));
        self.report_position(Backlog::Possible);
        Ok(())
    }
}
