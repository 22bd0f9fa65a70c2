//! Holds the target's connection, and makes each commit conditional on the checkpoint before it.
//!
//! That condition is the fence: of two copies of an apply, only the one that has claimed last can
//! commit. At most one commit runs, in a task of its own, while the next batch is read and prepared.

use std::sync::Arc;
use std::time::Duration;

use piste_connector::{
    CheckpointStore, Connection, ExistingTable, SchemaEditor, StoredCheckpoint, Target, Transaction,
};
use piste_home::LocalPosition;
use piste_model::{Checkpoint, CommitId, Error, Result, TableDef, TableName, TableState};
use tokio::task::JoinSet;
use tokio::time::Instant;
use uuid::Uuid;

use super::job::Job;
use super::parallel::run_jobs;
use super::statistics::CommitStatistics;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::start::other_trail;
use crate::retry::UsedHints;

/// The most that a claim adds to the last number: a second, as numbers count microseconds.
const MAX_RANDOM_STEP: u64 = 1_000_000;
/// While one commit follows another, the position in the home is at most this far behind.
const MAX_UNSAVED_TIME: Duration = Duration::from_millis(250);

/// Who has the connection.
enum State<T> {
    Idle(Connection<T>),
    Open(Transaction<T>),
    Committing(JoinSet<CommitOutcome<T>>),
    /// A failure has left the session in an unknown state.
    Lost,
}

/// All that goes into one commit.
pub(super) struct Commit<T: Target> {
    pub(super) checkpoint: Checkpoint,
    pub(super) jobs: Vec<Job<T>>,
    pub(super) tables_at_once: usize,
    pub(super) statistics: CommitStatistics,
    pub(super) hints: UsedHints,
}

impl<T: Target> Commit<T> {
    /// One that has no rows of the source's.
    pub(super) fn of(checkpoint: Checkpoint, jobs: Vec<Job<T>>) -> Self {
        Self {
            checkpoint,
            jobs,
            tables_at_once: 1,
            statistics: CommitStatistics::default(),
            hints: UsedHints::default(),
        }
    }
}

enum CommitOutcome<T> {
    Committed(Connection<T>, Box<LocalPosition>, Box<CommitStatistics>),
    /// A write has failed, and the transaction is still to be rolled back.
    WriteFailed(Transaction<T>, BatchFailure, UsedHints),
    ConnectionLost(Error),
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
    hints_of_failed_commit: UsedHints,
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
        let state = State::Idle(connection);
        let mut committer = Self {
            context,
            state,
            epoch,
            has_claimed: false,
            position,
            unsaved_since: None,
            hints_of_failed_commit: UsedHints::default(),
        };
        if !is_current {
            committer.take_over().await?;
        }
        Ok(committer)
    }

    /// How far the apply has come, without the commit that may be running.
    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.position.checkpoint
    }

    pub(crate) fn is_committing(&self) -> bool {
        matches!(self.state, State::Committing(_))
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

    /// The connection, once the running commit has given it back.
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
        self.save(LocalPosition { checkpoint, target_commit: self.position.target_commit })
    }

    /// The open transaction, or else a new one that may use these tables.
    pub(super) async fn open(
        &mut self,
        tables: &[Arc<TableDef>],
    ) -> Result<&Transaction<T>, BatchFailure> {
        self.await_commit().await?;
        if !self.is_open() {
            self.claim().await?;
            let id = self.next_id();
            let connection = self.take_idle_connection()?;
            self.state =
                State::Open(connection.begin(self.position.target_commit, id, &[], tables).await?);
        }
        Ok(self.open_transaction()?)
    }

    /// Starts to run the jobs and commit, in the open transaction or else in a new one.
    pub(super) async fn start_commit(&mut self, commit: Commit<T>) -> Result<(), BatchFailure> {
        self.await_running_commit().await?;
        self.claim().await?;
        let fence = self.position.target_commit;
        let id = self.next_id();
        let mut task = JoinSet::new();
        match std::mem::replace(&mut self.state, State::Lost) {
            State::Open(transaction) => task.spawn(run_commit(transaction, commit)),
            State::Idle(connection) => task.spawn(async move {
                let prepared: Vec<_> = commit.jobs.iter().map(Job::prepared).collect();
                match connection.begin(fence, id, &prepared, &[]).await {
                    Ok(transaction) => run_commit(transaction, commit).await,
                    Err(error) => CommitOutcome::ConnectionLost(error),
                }
            }),
            State::Committing(_) | State::Lost => return Err(not_idle().into()),
        };
        self.state = State::Committing(task);
        Ok(())
    }

    /// Waits for the running commit, if there is one, and saves the position. Safe to cancel.
    pub(crate) async fn await_commit(&mut self) -> Result<(), BatchFailure> {
        self.await_commit_unsaved().await?;
        Ok(self.save_position()?)
    }

    /// As [`Self::await_commit`], but it does nothing unless a commit is running.
    pub(super) async fn await_running_commit(&mut self) -> Result<(), BatchFailure> {
        if self.is_committing() { self.await_commit().await } else { Ok(()) }
    }

    /// Saves the position, unless another commit is running and the file is only a moment behind.
    /// Saving takes as long as a small commit, and a start goes by the target's checkpoint.
    pub(crate) fn save_position_if_due(&mut self) -> Result<()> {
        let is_recent = self.unsaved_since.is_some_and(|since| since.elapsed() < MAX_UNSAVED_TIME);
        if is_recent && self.is_committing() { Ok(()) } else { self.save_position() }
    }

    /// As [`Self::await_commit`], for a caller that goes on to [`Self::save_position_if_due`].
    pub(crate) async fn await_commit_unsaved(&mut self) -> Result<(), BatchFailure> {
        let State::Committing(task) = &mut self.state else { return Ok(()) };
        let outcome = task.join_next().await;
        self.state = State::Lost;
        match outcome.ok_or_else(not_idle)?.map_err(Error::internal)? {
            CommitOutcome::Committed(connection, position, statistics) => {
                self.state = State::Idle(connection);
                self.note_commit(*position, *statistics);
                Ok(())
            }
            CommitOutcome::WriteFailed(transaction, failure, hints) => {
                self.hints_of_failed_commit = hints;
                self.state = State::Open(transaction);
                Err(failure)
            }
            CommitOutcome::ConnectionLost(error) => Err(error.into()),
        }
    }

    pub(super) fn take_hints_of_failed_commit(&mut self) -> UsedHints {
        std::mem::take(&mut self.hints_of_failed_commit)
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

    fn next_id(&self) -> CommitId {
        let last = self.position.target_commit;
        CommitId { number: self.number_after(last.number), ..last }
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

/// The task of one commit. It has the connection until it ends.
async fn run_commit<T: Target>(transaction: Transaction<T>, commit: Commit<T>) -> CommitOutcome<T> {
    let Commit { checkpoint, jobs, tables_at_once, statistics, hints } = commit;
    if let Err(failure) = run_jobs(&transaction, &jobs, tables_at_once).await {
        return CommitOutcome::WriteFailed(transaction, failure, hints);
    }
    // Their rows need not stay in memory during the commit.
    drop(jobs);
    let target_commit = transaction.id();
    match transaction.commit(&checkpoint).await {
        Ok(connection) => {
            let position = LocalPosition { checkpoint, target_commit };
            CommitOutcome::Committed(connection, Box::new(position), Box::new(statistics))
        }
        Err(error) => CommitOutcome::ConnectionLost(error),
    }
}
