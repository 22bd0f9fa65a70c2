//! Holds the target's connection, and makes each commit conditional on the checkpoint before it.
//!
//! That condition is the fence: of two copies of an apply, only the one that has claimed last can
//! commit. A commit runs in the [`CommitQueue`], while the next batch is read and prepared.

use std::sync::Arc;
use std::time::Duration;

use piste_connector::{
    CheckpointStore, Connection, ExistingTable, SchemaEditor, StoredCheckpoint, Target, Transaction,
};
use piste_home::LocalPosition;
use piste_model::{Checkpoint, CommitId, Error, Result, TableDef, TableName, TableState};
use tokio::time::Instant;
use uuid::Uuid;

use super::commit::{Commit, CommitIds};
use super::commit_queue::{CommitNotes, CommitQueue, FailureNotes, QueueLimits};
use super::job::Job;
use super::statistics::CommitStatistics;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::start::other_trail;

/// The most that a claim adds to the last number: a second, as numbers count microseconds.
const MAX_RANDOM_STEP: u64 = 1_000_000;
/// While one commit follows another, the position in the home is at most this far behind.
const MAX_UNSAVED_TIME: Duration = Duration::from_millis(250);

/// Who has the connection.
enum State<T> {
    Idle(Connection<T>),
    Open(Transaction<T>),
    /// The queue has it.
    Committing,
    /// A failure has left the session in an unknown state.
    Lost,
}

/// What the target's checkpoint was when this apply claimed it.
#[derive(PartialEq, Eq)]
enum Claimed {
    AsExpected,
    Elsewhere,
}

pub(crate) struct Committer<'a, T> {
    context: &'a Context<'a>,
    state: State<T>,
    /// The epoch that this process has claimed, if it has.
    epoch: &'a mut Option<u64>,
    /// Whether this connection has claimed. Until there is work it need not, so idle costs nothing.
    has_claimed: bool,
    /// How far the apply has come, and the target's last commit.
    position: LocalPosition,
    /// Since when the home's file has been behind `position`, if it is.
    unsaved_since: Option<Instant>,
    queue: CommitQueue<T>,
}

fn not_idle() -> Error {
    Error::internal("the connection to the target is in use or lost")
}

impl<'a, T: Target> Committer<'a, T> {
    pub(super) async fn new(
        context: &'a Context<'a>,
        mut connection: Connection<T>,
        trail: Uuid,
        epoch: &'a mut Option<u64>,
    ) -> Result<Self> {
        let never_committed = CommitId::default();
        let position = match context.worker.home.position(context.config.id)? {
            Some(position) if position.checkpoint.trail == trail => position,
            _ => LocalPosition {
                checkpoint: Checkpoint::start(trail),
                target_commit: never_committed,
            },
        };
        let is_current = position.target_commit != never_committed
            && connection.checkpoints().is_at(position.target_commit).await?;
        let queue = CommitQueue::new(connection.preparer());
        let state = State::Idle(connection);
        let mut committer = Self {
            context,
            state,
            epoch,
            has_claimed: false,
            position,
            unsaved_since: None,
            queue,
        };
        if !is_current {
            committer.take_over().await?;
        }
        Ok(committer)
    }

    /// How far the apply has come, without the commits that may be running.
    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.position.checkpoint
    }

    pub(crate) fn is_committing(&self) -> bool {
        matches!(self.state, State::Committing)
    }

    pub(crate) fn is_open(&self) -> bool {
        self.transaction().is_some()
    }

    pub(super) fn transaction(&self) -> Option<&Transaction<T>> {
        match &self.state {
            State::Open(transaction) => Some(transaction),
            _ => None,
        }
    }

    /// The transaction that the caller has opened.
    pub(super) fn open_transaction(&self) -> Result<&Transaction<T>> {
        self.transaction().ok_or_else(|| Error::internal("no transaction is open in the target"))
    }

    fn idle_connection(&mut self) -> Result<&mut Connection<T>> {
        match &mut self.state {
            State::Idle(connection) => Ok(connection),
            _ => Err(not_idle()),
        }
    }

    fn take_idle_connection(&mut self) -> Result<Connection<T>> {
        match std::mem::replace(&mut self.state, State::Lost) {
            State::Idle(connection) => Ok(connection),
            _ => Err(not_idle()),
        }
    }

    /// The connection, once the running commits have ended.
    pub(crate) async fn connection(&mut self) -> Result<&mut Connection<T>, BatchFailure> {
        self.await_commit().await?;
        Ok(self.idle_connection()?)
    }

    /// Reads tables from the catalogue, within the open transaction if there is one.
    pub(super) async fn describe(
        &mut self,
        tables: &[&TableName],
    ) -> Result<Vec<Option<ExistingTable>>, BatchFailure> {
        Ok(match self.transaction() {
            Some(transaction) => transaction.describe(tables).await?,
            None => self.connection().await?.schema().describe(tables).await?,
        })
    }

    /// Makes this connection the only one that can commit.
    pub(crate) async fn claim(&mut self) -> Result<(), BatchFailure> {
        if !self.has_claimed && self.take_over().await? == Claimed::Elsewhere {
            return Err(BatchFailure::CheckpointMoved);
        }
        Ok(())
    }

    /// Commits the target's checkpoint under this process's epoch, and goes on from it.
    async fn take_over(&mut self) -> Result<Claimed> {
        let mut connection = self.take_idle_connection()?;
        let stored = connection.checkpoints().read_checkpoint().await?;
        self.check_may_take_over(&stored)?;
        let expected = self.position.target_commit;
        let claimed = if stored.id == expected { Claimed::AsExpected } else { Claimed::Elsewhere };
        if stored.id.number < expected.number {
            tracing::warn!(
                "the target was restored to an earlier state; applying again from there"
            );
        }
        let checkpoint = match claimed {
            Claimed::AsExpected => self.checkpoint().clone(),
            Claimed::Elsewhere => {
                stored.checkpoint.unwrap_or_else(|| Checkpoint::start(self.checkpoint().trail))
            }
        };
        connection.checkpoints().abort_predecessor().await?;
        // An epoch takes no random step, since it has to tell which owner came later.
        let epoch =
            self.epoch.unwrap_or_else(|| self.number_after(stored.id.epoch.max(expected.epoch)));
        let id = CommitId { epoch, number: self.unused_after(stored.id.number) };
        let transaction = connection.begin(stored.id, id, &[], &[]).await?;
        self.state = State::Idle(transaction.commit(&checkpoint).await?);
        *self.epoch = Some(epoch);
        self.has_claimed = true;
        self.save(LocalPosition { checkpoint, target_commit: id })?;
        self.sweep().await?;
        Ok(claimed)
    }

    /// Refuses a checkpoint that belongs to another trail, or to a later copy of this apply.
    fn check_may_take_over(&self, stored: &StoredCheckpoint) -> Result<()> {
        let process = self.context.worker.process;
        if stored.checkpoint.as_ref().is_some_and(|other| other.trail != self.checkpoint().trail) {
            return Err(other_trail(self.context.capture, process.id));
        }
        if self.epoch.is_some_and(|own| stored.id.epoch > own) {
            return Err(Error::data(format!(
                "another copy of {process} has taken over the target, so this one stops. \
                 Run only one of them"
            )));
        }
        Ok(())
    }

    /// Deletes the files and scratch tables that no commit will use.
    pub(crate) async fn sweep(&mut self) -> Result<()> {
        // A connection that never wrote has left nothing.
        if !self.has_claimed {
            return Ok(());
        }
        let mut may_be_loading = Vec::new();
        for (&table, state) in &self.checkpoint().tables {
            if matches!(state, TableState::Loading(_) | TableState::Suspended(_)) {
                may_be_loading.push(table);
            }
        }
        self.idle_connection()?.checkpoints().sweep(&may_be_loading).await
    }

    /// Checks that the target still has the last commit. Each commit does so too, but without this
    /// a restore would show only at the next change.
    pub(crate) async fn check_fence(&mut self) -> Result<(), BatchFailure> {
        self.await_commit().await?;
        let fence = self.position.target_commit;
        if self.idle_connection()?.checkpoints().is_at(fence).await? {
            return Ok(());
        }
        let message = "the target's checkpoint is no longer the one that this apply wrote";
        Err(Error::transient(message).into())
    }

    /// Moves on over records that needed no write. Only the local position changes.
    pub(super) fn advance_locally(&mut self, checkpoint: Checkpoint) -> Result<()> {
        self.idle_connection()?;
        if checkpoint == self.position.checkpoint {
            return Ok(());
        }
        self.save(LocalPosition { checkpoint, target_commit: self.position.target_commit })?;
        self.close_spare_connections_after_loads();
        Ok(())
    }

    /// The open transaction, or else a new one that may use these tables.
    pub(super) async fn open(
        &mut self,
        tables: &[Arc<TableDef>],
    ) -> Result<&Transaction<T>, BatchFailure> {
        self.await_commit().await?;
        if !self.is_open() {
            self.claim().await?;
            let CommitIds { fence, next } = self.next_ids();
            let connection = self.take_idle_connection()?;
            self.state = State::Open(connection.begin(fence, next, &[], tables).await?);
        }
        Ok(self.open_transaction()?)
    }

    /// Waits until a commit of these jobs may start: when no other runs, or when they may begin
    /// early on one of so many connections.
    pub(super) async fn await_turn(
        &mut self,
        jobs: &[Job<T>],
        connections: usize,
    ) -> Result<(), BatchFailure> {
        let limits = QueueLimits { connections, flush_bytes: self.context.config.flush_bytes };
        while self.is_committing() && !self.queue.make_room(jobs, limits).await {
            self.await_oldest_commit().await?;
            self.save_position_if_due()?;
        }
        Ok(())
    }

    /// Starts to run the jobs and commit, in the open transaction or else in a new one. It comes
    /// after [`Self::await_turn`].
    pub(super) async fn start_commit(
        &mut self,
        commit: Commit<T>,
        notes: CommitNotes,
    ) -> Result<(), BatchFailure> {
        self.claim().await?;
        let ids = self.next_ids();
        match std::mem::replace(&mut self.state, State::Lost) {
            State::Open(transaction) => self.queue.start_within(transaction, commit, notes),
            State::Idle(connection) => self.queue.start(connection, ids, commit, notes),
            State::Committing => self.queue.start_early(ids, commit, notes)?,
            State::Lost => return Err(not_idle().into()),
        };
        self.state = State::Committing;
        Ok(())
    }

    /// Commits after all that are running, and waits for that.
    pub(super) async fn commit(&mut self, commit: Commit<T>) -> Result<(), BatchFailure> {
        self.await_commit().await?;
        self.start_commit(commit, CommitNotes::default()).await?;
        self.await_commit().await
    }

    /// Waits for the running commits, if there are any, and saves the position. Safe to cancel.
    pub(crate) async fn await_commit(&mut self) -> Result<(), BatchFailure> {
        while self.is_committing() {
            self.await_oldest_commit().await?;
        }
        Ok(self.save_position()?)
    }

    /// Saves the position, unless another commit is running and the file is only a moment behind.
    /// Saving takes as long as a small commit, and a start goes by the target's checkpoint.
    pub(crate) fn save_position_if_due(&mut self) -> Result<()> {
        let is_recent = self.unsaved_since.is_some_and(|since| since.elapsed() < MAX_UNSAVED_TIME);
        if is_recent && self.is_committing() { Ok(()) } else { self.save_position() }
    }

    /// Waits for the oldest running commit, for a caller that goes on to
    /// [`Self::save_position_if_due`]. Safe to cancel.
    pub(crate) async fn await_oldest_commit(&mut self) -> Result<(), BatchFailure> {
        let outcome = self.queue.next().await;
        if self.queue.is_empty() {
            self.state = self.queue.take_first_connection().map_or(State::Lost, State::Idle);
        }
        let (position, statistics) = outcome?;
        self.note_commit(position, statistics);
        self.close_spare_connections_after_loads();
        Ok(())
    }

    fn close_spare_connections_after_loads(&mut self) {
        if self.checkpoint().tables.values().all(|state| state.active_load().is_none()) {
            self.close_spare_connections();
        }
    }

    /// Ends the further connections over which loads have been written.
    pub(crate) fn close_spare_connections(&mut self) {
        self.queue.close_spare_connections();
    }

    pub(super) fn take_failure_notes(&mut self) -> FailureNotes {
        self.queue.take_failure_notes()
    }

    fn note_commit(&mut self, position: LocalPosition, statistics: CommitStatistics) {
        let reporter = &self.context.worker.reporter;
        let rows = statistics.rows();
        tracing::debug!(
            "committed {rows} rows of {} tables, through sequence number {}",
            statistics.tables.len(),
            position.checkpoint.seq
        );
        // Each try of some DDL commits the same checkpoint first, which is no progress.
        if rows > 0 || position.checkpoint != self.position.checkpoint {
            reporter.progressed();
        }
        self.position = position;
        self.unsaved_since.get_or_insert_with(Instant::now);
        statistics.report(reporter);
    }

    /// Rolls back the open transaction, if there is one.
    pub(super) async fn rollback(&mut self) -> Result<()> {
        self.state = match std::mem::replace(&mut self.state, State::Lost) {
            State::Open(transaction) => State::Idle(transaction.rollback().await?),
            other => other,
        };
        Ok(())
    }

    fn save(&mut self, position: LocalPosition) -> Result<()> {
        self.context.worker.home.save_position(self.context.config.id, &position)?;
        self.position = position;
        self.unsaved_since = None;
        Ok(())
    }

    fn next_ids(&self) -> CommitIds {
        let fence = self.queue.last_id().unwrap_or(self.position.target_commit);
        CommitIds { fence, next: CommitId { number: self.number_after(fence.number), ..fence } }
    }

    /// The id that follows `last` in the apply's second checkpoint.
    pub(crate) fn publisher_id_after(&self, last: CommitId) -> CommitId {
        CommitId { number: self.unused_after(last.number), ..self.position.target_commit }
    }

    /// A number for a claim. It takes a random step, in case the clock was set back too.
    fn unused_after(&self, last: u64) -> u64 {
        let (_, random) = self.context.machine().new_id().as_u64_pair();
        self.number_after(last + random % MAX_RANDOM_STEP)
    }

    /// Epochs and commit numbers follow the clock, so a restored target never gives one out twice.
    fn number_after(&self, last: u64) -> u64 {
        self.context.machine().now().timestamp_micros().unsigned_abs().max(last + 1)
    }
}

impl<T> Committer<'_, T> {
    /// Brings the home's file up to date.
    fn save_position(&mut self) -> Result<()> {
        if self.unsaved_since.is_some() {
            self.context.worker.home.save_position(self.context.config.id, &self.position)?;
            self.unsaved_since = None;
        }
        Ok(())
    }
}

impl<T> Drop for Committer<'_, T> {
    fn drop(&mut self) {
        if self.context.worker.is_stopping()
            && let Err(error) = self.save_position()
        {
            tracing::warn!("{error}");
        }
    }
}
