//! The change stream: reads one window after another, and stops for each schema change.
//!
//! Nothing that was read is handed on before a check has shown that there is no gap in it, and that
//! no table's definition has changed unnoticed. After a transient error it goes on where it was.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use piste_connector::{Event, FollowedTable, Health, ReadPosition, SchemaChange, SchemaChangeKind};
use piste_model::{Changes, Error, Position, Result, SourcePoint};
use uuid::Uuid;

use super::context::SourceContext;
use super::examiner::Examiner;
use super::fork::Lineage;
use super::guard::GapGuard;
use super::job::JobMonitor;
use super::listing::Entry;
use super::polled_table::PolledTable;
use super::reconnect::Reconnects;
use super::window::{Probes, Window};
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::readiness::SourceReadiness;
use crate::watermark_table;

/// This much is read between two checks.
const BYTES_PER_CHECK: usize = 8 << 20;
/// While nothing is read, a check runs this often.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The same while the stream waits for a table that is locked.
const HELD_CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// After this long, that wait is reported.
const MAX_QUIET_HOLD: Duration = Duration::from_secs(10);

/// The changes of all followed tables, in commit order.
pub(super) struct ChangeStream {
    context: Arc<SourceContext>,
    connection: Connection,
    tables: Vec<PolledTable>,
    probes: Probes,
    guard: GapGuard,
    examiner: Examiner,
    job: JobMonitor,
    /// Every commit through here has been read and checked.
    point: SourcePoint,
    /// The position of `point`.
    position: Lsn,
    /// A part of the next transaction has been handed on.
    within_transaction: bool,
    window: Option<Window>,
    /// What has been read of the window since the last check.
    unchecked: Vec<Changes>,
    /// Events that are checked, and ready to be handed on.
    ready: VecDeque<Event>,
    /// Watermarks that have been read. They wait for the scheduled schema changes, which may have
    /// a later place than their DDL.
    held_watermarks: Vec<(Uuid, Position)>,
    next_idle_check: Instant,
    /// Since when the stream has stood before DDL on a table that is locked.
    held_since: Option<Instant>,
    /// What to report while the capture job is not running.
    job_trouble: Option<Error>,
}

/// Whether a turn of the stream found anything to do.
enum Turn {
    Busy,
    /// With the cause, if that is not an idle database.
    Idle(Option<Error>),
}

/// Whether more commits are waiting to be read.
#[derive(PartialEq, Eq)]
enum Backlog {
    None,
    Possible,
}

impl ChangeStream {
    /// Starts to read after `from`. Fails if changes since then are lost.
    pub(super) async fn start(
        context: &Arc<SourceContext>,
        from: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<(Self, Lineage)> {
        let tables = tables.iter().map(PolledTable::new).collect::<Result<Vec<_>>>()?;
        let position = Lsn::from_position(&from.point.position)?;
        let mut connection = context.server.connect().await?;
        let (guard, lineage) = GapGuard::start(&mut connection, context.capture_id, from).await?;
        guard.check(&mut connection, &tables, position).await?;
        avoid_row_locks(&mut connection).await?;
        let stream = Self {
            context: context.clone(),
            job: JobMonitor::new(&mut connection).await?,
            connection,
            probes: Probes::new(&tables),
            tables,
            guard,
            examiner: Examiner::new(context.clone()),
            point: from.point.clone(),
            position,
            within_transaction: false,
            window: None,
            unchecked: Vec::new(),
            ready: VecDeque::new(),
            held_watermarks: Vec::new(),
            next_idle_check: Instant::now(),
            held_since: None,
            job_trouble: None,
        };
        Ok((stream, lineage))
    }

    /// Replaces the followed tables. One that stays as it is keeps its examination.
    pub(super) fn set_tables(&mut self, tables: &[FollowedTable]) -> Result<()> {
        let mut previous: HashMap<_, _> =
            self.tables.drain(..).map(|old| (old.table.id, old)).collect();
        for followed in tables {
            let mut polled = PolledTable::new(followed)?;
            if let Some(old) =
                previous.remove(&polled.table.id).filter(|old| old.is_same_as(&polled))
            {
                polled = PolledTable { reader: old.reader, examination: old.examination, ..polled };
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

    /// The recovery fork that is being read, if that is known.
    pub(super) fn fork(&self) -> Option<Uuid> {
        self.guard.fork
    }

    /// Notes that a watermark has just been committed, which a working job has to record.
    pub(super) fn note_watermark(&mut self) {
        self.job.note_watermark();
    }

    pub(super) fn has_schema_work(&self) -> bool {
        self.tables.iter().any(|polled| polled.examination.has_work())
    }

    /// Whether this table has columns that its capture instance lacks.
    pub(super) fn awaits_columns(&self, object: i64) -> bool {
        self.tables
            .iter()
            .any(|polled| polled.table.object == object && polled.examination.addition.is_some())
    }

    pub(super) fn health(&self) -> Health {
        let risks = self.tables.iter().filter_map(|polled| polled.examination.risk.as_ref());
        Health {
            problems: self.examiner.problems(&self.tables),
            notices: risks.map(Error::to_string).collect(),
            retention: self.job.retention,
            clock_lead: self.job.clock_lead,
            ..Health::default()
        }
    }

    pub(super) async fn next(&mut self) -> Result<Event> {
        let mut reconnects = Reconnects::default();
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(event);
            }
            match self.take_turn().await {
                Ok(Turn::Busy) => {}
                Ok(Turn::Idle(trouble)) => return Ok(Event::Idle { trouble }),
                Err(error) => {
                    self.connection = reconnects.after(error, &self.context.server).await?;
                    avoid_row_locks(&mut self.connection).await?;
                }
            }
        }
    }

    async fn take_turn(&mut self) -> Result<Turn> {
        if self.window.is_none() {
            self.check_if_due().await?;
            if !self.ready.is_empty() {
                return Ok(Turn::Busy);
            }
        }
        match self.advance().await {
            Err(error) if !error.is_transient() => self.look_for_ddl_behind(error).await,
            outcome => outcome,
        }
    }

    /// Between two windows: checks the job and the tables from time to time, and as soon as some
    /// table's DDL can be planned.
    async fn check_if_due(&mut self) -> Result<()> {
        let can_plan = self.examiner.poll_history(&mut self.connection, &mut self.tables).await?;
        if can_plan {
            self.next_idle_check = Instant::now();
        }
        if Instant::now() >= self.next_idle_check {
            self.check_job().await?;
            self.check().await?;
        }
        Ok(())
    }

    /// After a failed read. The server says only that a table or column is not there, and the
    /// catalogue shows why. The error stands if no table has changed.
    async fn look_for_ddl_behind(&mut self, error: Error) -> Result<Turn> {
        if self.within_transaction {
            self.guard.check(&mut self.connection, &self.tables, self.position).await?;
            return Err(Error::transient(format!(
                "a large transaction was read only in part: {error}"
            )));
        }
        let entries_before = self.examined_entries();
        self.close_window();
        self.check().await?;
        if self.examined_entries() == entries_before { Err(error) } else { Ok(Turn::Busy) }
    }

    /// What the catalogue said of each table when its definition was last read.
    fn examined_entries(&self) -> Vec<Option<Entry>> {
        self.tables.iter().map(|polled| polled.examination.entry.clone()).collect()
    }

    /// Does the next thing: reads commits up to the next schema change, makes that change, or hands
    /// on the watermarks that have waited for it.
    async fn advance(&mut self) -> Result<Turn> {
        if self.window.is_none() {
            self.examiner
                .advance_additions(&mut self.connection, &mut self.tables, self.position)
                .await?;
            let before = self.limit().unwrap_or(Lsn::MAX);
            self.window =
                Window::open(&mut self.connection, self.position, before, &self.probes).await?;
        }
        if self.window.is_some() {
            self.read_window().await?;
            self.check().await?;
            self.accept()?;
        } else if let Some(at) = self.due_schema_change() {
            let changes = self.take_schema_changes_at(at);
            self.change_schema(changes)?;
        } else if !self.held_watermarks.is_empty() && self.next_schema_change().is_none() {
            self.report_position(Backlog::Possible);
        } else {
            return Ok(Turn::Idle(self.trouble()));
        }
        self.held_since = None;
        Ok(Turn::Busy)
    }

    /// Why nothing is new, if the cause is not an idle database.
    fn trouble(&mut self) -> Option<Error> {
        let hold = self.examiner.hold(&self.tables, self.position);
        let Some(locked) = hold.map(|hold| hold.table).filter(|table| table.examination.is_locked)
        else {
            self.held_since = None;
            return self.job_trouble.clone();
        };
        self.next_idle_check = self.next_idle_check.min(Instant::now() + HELD_CHECK_INTERVAL);
        (self.held_since.get_or_insert_with(Instant::now).elapsed() > MAX_QUIET_HOLD).then(|| {
            Error::transient(format!(
                "{} was altered, and its new definition cannot be read until an open transaction \
                 with more DDL on it ends",
                locked.table.name
            ))
        })
    }

    /// Reads on in the open window, until it ends or a check is due.
    async fn read_window(&mut self) -> Result<()> {
        let mut bytes: usize = self.unchecked.iter().map(Changes::bytes).sum();
        while let Some(window) = &mut self.window
            && !window.is_finished()
            && bytes < BYTES_PER_CHECK
        {
            let changes = window.advance(&mut self.connection, &mut self.tables).await?;
            if changes.count() > 0 {
                bytes += changes.bytes();
                self.unchecked.push(changes);
            }
        }
        Ok(())
    }

    /// Queues the changes that have passed a check, and moves the stream's position past them.
    fn accept(&mut self) -> Result<()> {
        for changes in self.unchecked.drain(..) {
            self.within_transaction = changes.open;
            if let Some(commit) = changes.last_commit() {
                self.point = commit.clone();
            }
            self.ready.push_back(Event::Changes(changes));
        }
        self.position = Lsn::from_position(&self.point.position)?;
        if let Some(window) = self.window.take_if(|window| window.is_finished()) {
            self.job_trouble = None;
            self.within_transaction = false;
            self.point = window.end();
            self.position = window.through();
            let is_caught_up = window.reaches_newest_commit() && self.limit().is_none();
            self.held_watermarks.extend(window.own_writes.watermarks);
            self.report_position(if is_caught_up { Backlog::None } else { Backlog::Possible });
        }
        Ok(())
    }

    /// Queues an [`Event::Reached`], with the watermarks unless a schema change is scheduled.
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

    async fn check_job(&mut self) -> Result<()> {
        self.job_trouble = self.job.find_trouble(&mut self.connection).await?;
        if self.job.needs_heartbeat() {
            watermark_table::commit_watermark(&mut self.connection, Uuid::new_v4()).await?;
            self.job.note_watermark();
        }
        Ok(())
    }

    /// Fails if there is a gap. It closes a window that has gone past a change of definition.
    async fn check(&mut self) -> Result<()> {
        let checked = self.guard.check(&mut self.connection, &self.tables, self.position).await?;
        // A window's first check has seen all the DDL that lies in it.
        if self.window.as_ref().is_some_and(|window| window.has_passed_a_check) {
            return Ok(());
        }
        let renames_and_drops =
            self.examiner.examine(&mut self.connection, &mut self.tables, checked).await?;
        if !renames_and_drops.is_empty() {
            // Rows follow the table's id, so any place will do.
            self.close_window();
            self.next_idle_check = Instant::now();
            return self.change_schema(renames_and_drops);
        }
        self.next_idle_check = Instant::now() + IDLE_CHECK_INTERVAL;
        let limit = self.limit();
        match &mut self.window {
            Some(window) if limit.is_some_and(|limit| limit <= window.through()) => {
                self.close_window()
            }
            Some(window) => window.has_passed_a_check = true,
            None => {}
        }
        Ok(())
    }

    /// Forgets what has been read after the stream's position.
    fn close_window(&mut self) {
        self.window = None;
        self.unchecked.clear();
    }

    /// The first commit that may not be read yet.
    fn limit(&self) -> Option<Lsn> {
        let hold = self.examiner.hold(&self.tables, self.position).map(|hold| hold.at);
        hold.into_iter().chain(self.next_schema_change()).min()
    }

    /// Where the first scheduled schema change of any table takes effect.
    fn next_schema_change(&self) -> Option<Lsn> {
        self.tables.iter().filter_map(PolledTable::next_schema_change).min()
    }

    /// The same, unless the stream is held before that.
    fn due_schema_change(&self) -> Option<Lsn> {
        self.next_schema_change().filter(|&at| Some(at) == self.limit())
    }

    /// Takes each table's next change, if it is due at `at` or at the stream's position.
    fn take_schema_changes_at(&mut self, at: Lsn) -> Vec<SchemaChange> {
        let mut changes = Vec::new();
        for polled in &mut self.tables {
            if polled.next_schema_change().is_some_and(|next| next <= at.max(self.position)) {
                changes.push(polled.examination.scheduled.remove(0).change);
            }
        }
        changes
    }

    /// Makes schema changes take effect at the stream's position, and queues their event. A table
    /// that is dropped or needs a reload is no longer followed.
    fn change_schema(&mut self, changes: Vec<SchemaChange>) -> Result<()> {
        let mut has_altered = false;
        for change in &changes {
            let index = self.tables.iter().position(|polled| polled.table.id == change.table);
            let Some(index) = index else { continue };
            let examination = self.tables.remove(index).examination;
            if let SchemaChangeKind::Altered { now, .. } = &change.change_kind {
                self.tables.insert(index, PolledTable { examination, ..PolledTable::new(now)? });
                has_altered = true;
            }
        }
        // A check reads the whole catalogue, so one does for a run of schema changes.
        if has_altered && self.due_schema_change().is_none() {
            self.next_idle_check = Instant::now();
        }
        self.probes = Probes::new(&self.tables);
        self.ready.push_back(Event::Schema(changes));
        self.report_position(Backlog::Possible);
        Ok(())
    }
}

/// Keeps reads of the change tables from waiting behind the capture job or the cleanup, if the
/// database allows that.
async fn avoid_row_locks(connection: &mut Connection) -> Result<()> {
    if SourceReadiness::read(connection).await?.allows_snapshots {
        connection.use_snapshots().await?;
    }
    Ok(())
}
