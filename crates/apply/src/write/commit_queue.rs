//! The commits that are running, each in a task and on a connection of its own.
//!
//! Usually there is one. But one session cannot take a load's rows as fast as they come, so a batch
//! may write those *early*: on a further connection, while the batches before it are still written.
//! All else waits until they have committed, also its fence. So batches commit in order, each with
//! its own rows and its own checkpoint. If one fails, those after it are rolled back.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use piste_connector::{Connection, Preparer, Target, Transaction};
use piste_home::LocalPosition;
use piste_model::{CommitId, Error, Result, TableName};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::commit::{Commit, CommitIds, CommitOutcome};
use super::job::Job;
use super::statistics::CommitStatistics;
use crate::failure::BatchFailure;
use crate::retry::UsedHints;

/// How long the apply waits for a further connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Rows that are less than this share of what a load gathers are not worth a further connection.
const MIN_EARLY_DIVISOR: usize = 4;

/// How many commits may run at the same time, and with how much.
#[derive(Clone, Copy)]
pub(super) struct QueueLimits {
    pub(super) connections: usize,
    /// The parameter `flushbytes`. It bounds what they have in memory besides the rows of loads.
    pub(super) flush_bytes: usize,
}

/// What the apply needs of a commit once that has ended.
#[derive(Default)]
pub(super) struct CommitNotes {
    pub(super) statistics: CommitStatistics,
    pub(super) hints: UsedHints,
}

/// What a failure leaves for the next try.
#[derive(Default)]
pub(super) struct FailureNotes {
    /// Those of the commit whose write has failed.
    pub(super) hints: UsedHints,
    /// That commit ran beside others, which may be the cause.
    pub(super) was_beside_others: bool,
}

struct RunningCommit<T> {
    task: JoinSet<CommitOutcome<T>>,
    id: CommitId,
    notes: CommitNotes,
    has_first_connection: bool,
    is_early: bool,
    /// `None` if its transaction has written before its jobs.
    other_work: Option<OtherWork>,
    /// Gets a message if it succeeds. The commit after it takes this.
    success: Option<oneshot::Receiver<()>>,
}

/// What a commit does besides adding the rows of loads.
struct OtherWork {
    tables: BTreeSet<TableName>,
    bytes: usize,
}

impl OtherWork {
    fn of<T: Target>(jobs: &[Job<T>]) -> Self {
        let others = jobs.iter().filter(|job| !job.can_run_early());
        Self {
            tables: others.clone().filter_map(Job::target_table).cloned().collect(),
            bytes: others.map(Job::bytes).sum(),
        }
    }
}

pub(super) struct CommitQueue<T> {
    preparer: Preparer<T>,
    /// The oldest comes first.
    running: VecDeque<RunningCommit<T>>,
    /// The apply's first connection, once its commit has ended.
    first_connection: Option<Connection<T>>,
    /// The further connections that have no commit just now.
    spare_connections: Vec<Connection<T>>,
    /// The target has not given a further connection, so no more are asked for.
    was_refused: bool,
    /// The first failure, while the commits after it are rolled back.
    failure: Option<BatchFailure>,
    failure_notes: FailureNotes,
}

impl<T: Target> CommitQueue<T> {
    pub(super) fn new(preparer: Preparer<T>) -> Self {
        Self {
            preparer,
            running: VecDeque::new(),
            first_connection: None,
            spare_connections: Vec::new(),
            was_refused: false,
            failure: None,
            failure_notes: FailureNotes::default(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    /// The id that the target's checkpoint has once all the running commits have succeeded.
    pub(super) fn last_id(&self) -> Option<CommitId> {
        self.running.back().map(|commit| commit.id)
    }

    /// Starts a commit on the apply's first connection. The queue must be empty.
    pub(super) fn start(
        &mut self,
        connection: Connection<T>,
        ids: CommitIds,
        commit: Commit<T>,
        notes: CommitNotes,
    ) {
        let other_work = Some(OtherWork::of(&commit.jobs));
        let running = RunningCommit::spawn(ids.next, notes, commit.run(connection, ids));
        self.running.push_back(RunningCommit { other_work, ..running });
    }

    /// The same in a transaction that is open.
    pub(super) fn start_within(
        &mut self,
        transaction: Transaction<T>,
        commit: Commit<T>,
        notes: CommitNotes,
    ) {
        let id = transaction.id();
        self.running.push_back(RunningCommit::spawn(id, notes, commit.run_within(transaction)));
    }

    /// Starts a commit behind the running ones, for which [`Self::make_room`] has made room.
    pub(super) fn start_early(
        &mut self,
        ids: CommitIds,
        commit: Commit<T>,
        notes: CommitNotes,
    ) -> Result<()> {
        let has_first_connection = self.first_connection.is_some();
        let connection = self.first_connection.take().or_else(|| self.spare_connections.pop());
        let earlier_success = self.running.back_mut().and_then(|last| last.success.take());
        let (Some(connection), Some(earlier_success)) = (connection, earlier_success) else {
            return Err(Error::internal("a commit starts before its turn"));
        };
        let other_work = Some(OtherWork::of(&commit.jobs));
        let early_jobs = self.early_jobs(&commit.jobs).len();
        let work = commit.run_early(connection, ids, early_jobs, earlier_success);
        let running = RunningCommit::spawn(ids.next, notes, work);
        self.running.push_back(RunningCommit {
            has_first_connection,
            is_early: true,
            other_work,
            ..running
        });
        Ok(())
    }

    /// Gets a connection ready on which these jobs start early. False if they have to wait.
    pub(super) async fn make_room(&mut self, jobs: &[Job<T>], limits: QueueLimits) -> bool {
        if self.running.len() >= limits.connections {
            return false;
        }
        let early_bytes: usize = self.early_jobs(jobs).iter().map(Job::bytes).sum();
        let is_worth_it = early_bytes > T::load_bytes(limits.flush_bytes) / MIN_EARLY_DIVISOR;
        let running_work = self.running.iter().filter_map(|commit| commit.other_work.as_ref());
        let running_bytes: usize = running_work.map(|work| work.bytes).sum();
        let fits = running_bytes + OtherWork::of(jobs).bytes <= limits.flush_bytes;
        is_worth_it && fits && self.find_connection().await
    }

    /// The first jobs, as far as they add a load's rows to tables that no running commit changes in
    /// another way.
    fn early_jobs<'a>(&self, jobs: &'a [Job<T>]) -> &'a [Job<T>] {
        let is_only_loaded = |table: &TableName| {
            let leaves_it = |work: &OtherWork| !work.tables.contains(table);
            self.running.iter().all(|commit| commit.other_work.as_ref().is_some_and(leaves_it))
        };
        let is_early =
            |job: &&Job<T>| job.can_run_early() && job.target_table().is_some_and(is_only_loaded);
        &jobs[..jobs.iter().take_while(is_early).count()]
    }

    /// Opens a further connection, unless one is free. A target that gives none only slows the load.
    async fn find_connection(&mut self) -> bool {
        if self.first_connection.is_some() || !self.spare_connections.is_empty() {
            return true;
        }
        if self.was_refused {
            return false;
        }
        let connecting = timeout(CONNECT_TIMEOUT, self.preparer.connect_load_writer()).await;
        match connecting.unwrap_or_else(|_| Err(Error::transient("the target does not answer"))) {
            Ok(connection) => self.spare_connections.push(connection),
            Err(error) => {
                tracing::info!("loads are written without a further connection: {error}");
                self.was_refused = true;
            }
        }
        !self.was_refused
    }

    /// Ends the further connections that have no commit. The next load may ask for them again.
    pub(super) fn close_spare_connections(&mut self) {
        self.spare_connections.clear();
        self.was_refused = false;
    }

    /// Waits for the oldest commit. If that fails, the queue is empty afterwards. Safe to cancel.
    pub(super) async fn next(&mut self) -> Result<(LocalPosition, CommitStatistics), BatchFailure> {
        while let Some((commit, outcome)) = self.next_outcome().await {
            let RunningCommit { id, notes, has_first_connection, is_early, .. } = commit;
            let was_beside_others = is_early || !self.is_empty();
            match outcome {
                CommitOutcome::Committed(connection, checkpoint) => {
                    self.put_back(connection, has_first_connection);
                    let position = LocalPosition { checkpoint: *checkpoint, target_commit: id };
                    return Ok((position, notes.statistics));
                }
                CommitOutcome::WriteFailed(connection, failure) => {
                    self.put_back(connection, has_first_connection);
                    if self.failure.is_none() {
                        self.failure = Some(failure);
                        self.failure_notes = FailureNotes { hints: notes.hints, was_beside_others };
                    }
                }
                CommitOutcome::WriteFailedFatally(error) => {
                    return Err(self.give_up(error, notes.hints, was_beside_others));
                }
                CommitOutcome::ConnectionLost(error) => {
                    return Err(self.give_up(error, UsedHints::default(), was_beside_others));
                }
            }
        }
        Err(self.failure.take().unwrap_or_else(|| Error::internal("no commit is running").into()))
    }

    async fn next_outcome(&mut self) -> Option<(RunningCommit<T>, CommitOutcome<T>)> {
        let joined = self.running.front_mut()?.task.join_next().await?;
        let outcome =
            joined.unwrap_or_else(|panic| CommitOutcome::ConnectionLost(Error::internal(panic)));
        Some((self.running.pop_front()?, outcome))
    }

    fn put_back(&mut self, connection: Connection<T>, is_first: bool) {
        if is_first {
            self.first_connection = Some(connection);
        } else {
            self.spare_connections.push(connection);
        }
    }

    /// Drops all commits and connections, since the apply has to connect anew.
    fn give_up(&mut self, error: Error, hints: UsedHints, was_beside_others: bool) -> BatchFailure {
        self.running.clear();
        self.first_connection = None;
        self.spare_connections.clear();
        if self.failure.take().is_none() {
            self.failure_notes = FailureNotes { hints, was_beside_others };
        }
        error.into()
    }

    /// The apply's first connection, once the queue is empty. `None` if it is lost.
    pub(super) fn take_first_connection(&mut self) -> Option<Connection<T>> {
        self.first_connection.take()
    }

    pub(super) fn take_failure_notes(&mut self) -> FailureNotes {
        std::mem::take(&mut self.failure_notes)
    }
}

impl<T: Target> RunningCommit<T> {
    /// One on the first connection, beside which no other runs.
    fn spawn(
        id: CommitId,
        notes: CommitNotes,
        work: impl Future<Output = CommitOutcome<T>> + Send + 'static,
    ) -> Self {
        let (tell_success, success) = oneshot::channel();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let outcome = work.await;
            if matches!(outcome, CommitOutcome::Committed(..)) {
                // It fails only when nobody is left to tell.
                let _ = tell_success.send(());
            }
            outcome
        });
        Self {
            task,
            id,
            notes,
            has_first_connection: true,
            is_early: false,
            other_work: None,
            success: Some(success),
        }
    }
}
