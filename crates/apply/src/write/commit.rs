//! The task of one commit: it runs a batch's jobs and stores the checkpoint, in one transaction.

use std::time::Duration;

use piste_connector::{Connection, EarlyTransaction, Target, Transaction};
use piste_model::{Checkpoint, CommitId, Error};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::job::Job;
use super::parallel::run_jobs;
use super::refused_commit::{WrittenTables, blame_refused_commit};
use crate::failure::BatchFailure;

/// How often a transaction that waits for its turn asks whether it blocks another session.
const BLOCKING_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What one transaction does.
pub(super) struct Commit<T: Target> {
    pub(super) checkpoint: Checkpoint,
    pub(super) jobs: Vec<Job<T>>,
    /// Every table that the transaction writes. One of them is blamed if the commit is refused.
    pub(super) tables: WrittenTables,
    pub(super) tables_at_once: usize,
}

/// How a commit moves the id of the target's checkpoint.
#[derive(Clone, Copy)]
pub(super) struct CommitIds {
    pub(super) fence: CommitId,
    pub(super) next: CommitId,
}

pub(super) enum CommitOutcome<T> {
    Committed(Connection<T>, Box<Checkpoint>),
    /// A write has failed, and the transaction is rolled back.
    WriteFailed(Connection<T>, BatchFailure),
    /// The same for a failure after which the connection is of no use.
    WriteFailedFatally(Error),
    /// It may or may not have committed.
    ConnectionLost(Error),
}

impl<T: Target> Commit<T> {
    pub(super) async fn run(self, connection: Connection<T>, ids: CommitIds) -> CommitOutcome<T> {
        let prepared: Vec<_> = self.jobs.iter().map(Job::prepared).collect();
        match connection.begin(ids.fence, ids.next, &prepared, &[]).await {
            Ok(transaction) => self.run_within(transaction).await,
            Err(error) => CommitOutcome::ConnectionLost(error),
        }
    }

    /// Runs so many of its first jobs at once, and the rest once the commit before it has succeeded.
    pub(super) async fn run_early(
        mut self,
        connection: Connection<T>,
        ids: CommitIds,
        early_jobs: usize,
        earlier_success: oneshot::Receiver<()>,
    ) -> CommitOutcome<T> {
        let transaction = match connection.begin_early().await {
            Ok(transaction) => transaction,
            Err(error) => return CommitOutcome::ConnectionLost(error),
        };
        let later_jobs = self.jobs.split_off(early_jobs);
        let early_jobs = std::mem::replace(&mut self.jobs, later_jobs);
        if let Err(failure) = write_early(&transaction, early_jobs).await {
            return roll_back_after(failure, transaction.rollback()).await;
        }
        if let Err(failure) = await_earlier_commit(&transaction, earlier_success).await {
            return roll_back_after(failure, transaction.rollback()).await;
        }
        let prepared: Vec<_> = self.jobs.iter().map(Job::prepared).collect();
        match transaction.pass_fence(ids.fence, ids.next, &prepared).await {
            Ok(transaction) => self.run_within(transaction).await,
            Err(error) => CommitOutcome::ConnectionLost(error),
        }
    }

    pub(super) async fn run_within(self, transaction: Transaction<T>) -> CommitOutcome<T> {
        let Self { checkpoint, jobs, tables, tables_at_once } = self;
        if let Err(failure) = run_jobs(&transaction, &jobs, tables_at_once).await {
            return roll_back_after(failure, transaction.rollback()).await;
        }
        // Their rows need not stay in memory during the commit.
        drop(jobs);
        match transaction.commit_unless_refused(&checkpoint).await {
            Ok((connection, None)) => CommitOutcome::Committed(connection, Box::new(checkpoint)),
            Ok((mut connection, Some(refusal))) => {
                match blame_refused_commit(&mut connection, &tables, refusal).await {
                    BatchFailure::Fatal(error) => CommitOutcome::WriteFailedFatally(error),
                    failure => CommitOutcome::WriteFailed(connection, failure),
                }
            }
            Err(error) => CommitOutcome::ConnectionLost(error),
        }
    }
}

async fn write_early<T: Target>(
    transaction: &EarlyTransaction<T>,
    jobs: Vec<Job<T>>,
) -> Result<(), BatchFailure> {
    for job in jobs {
        job.check(transaction.write(job.prepared()).await)?;
    }
    Ok(())
}

/// Waits until the commit before this transaction has succeeded. That one may be waiting for a lock
/// of this one, be it through a third session, and the target cannot see such a deadlock.
async fn await_earlier_commit<T: Target>(
    transaction: &EarlyTransaction<T>,
    mut earlier_success: oneshot::Receiver<()>,
) -> Result<(), BatchFailure> {
    loop {
        match timeout(BLOCKING_POLL_INTERVAL, &mut earlier_success).await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(_has_failed)) => return Err(BatchFailure::EarlierCommitFailed),
            Err(_) if transaction.blocks_others().await? => {
                return Err(BatchFailure::BlockedOthers);
            }
            Err(_) => {}
        }
    }
}

async fn roll_back_after<T>(
    failure: BatchFailure,
    rollback: impl Future<Output = Result<Connection<T>, Error>>,
) -> CommitOutcome<T> {
    if let BatchFailure::Fatal(error) = failure {
        return CommitOutcome::WriteFailedFatally(error);
    }
    match rollback.await {
        Ok(connection) => CommitOutcome::WriteFailed(connection, failure),
        Err(error) => CommitOutcome::WriteFailedFatally(error),
    }
}
