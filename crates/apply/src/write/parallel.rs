//! Runs a transaction's jobs: each table's in order, and different tables at the same time.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use futures_util::{StreamExt, stream};
use piste_connector::{Target, Transaction};
use piste_model::TableName;

use super::job::Job;
use crate::failure::BatchFailure;

/// Writes up to `tables_at_once` tables at a time. It returns only when no statement is running,
/// also after a failure: one that came after the rollback would open another transaction.
pub(super) async fn run_jobs<T: Target>(
    transaction: &Transaction<T>,
    jobs: &[Job<T>],
    tables_at_once: usize,
) -> Result<(), BatchFailure> {
    let mut by_table: BTreeMap<Option<&TableName>, Vec<&Job<T>>> = BTreeMap::new();
    for job in jobs {
        by_table.entry(job.target_table()).or_default().push(job);
    }
    if tables_at_once == 1 || by_table.len() <= 1 {
        for (number, job) in jobs.iter().enumerate() {
            let Err(failure) = job.run(transaction).await else { continue };
            if transaction.has_savepoints() {
                // Its trials can run in place, so they never have to write the earlier steps again.
                return Err(failure);
            }
            return Err(failure.after_steps(jobs[..number].iter().filter_map(Job::step)));
        }
        return Ok(());
    }

    let in_parallel = |failure: BatchFailure| BatchFailure::InParallel(failure.into_error());
    transaction.allow_parallel_writes().await.map_err(BatchFailure::InParallel)?;
    let first_failure = OnceLock::new();
    let mut tables = Vec::new();
    for jobs in by_table.values() {
        tables.push(run_until_failure(transaction, jobs, &first_failure));
    }
    stream::iter(tables).buffer_unordered(tables_at_once).collect::<()>().await;
    first_failure.into_inner().map(in_parallel).map_or(Ok(()), Err)
}

/// Runs one table's jobs in order, until one of them or another table's has failed.
async fn run_until_failure<T: Target>(
    transaction: &Transaction<T>,
    jobs: &[&Job<T>],
    first_failure: &OnceLock<BatchFailure>,
) {
    for job in jobs {
        if first_failure.get().is_some() {
            return;
        }
        if let Err(failure) = job.run(transaction).await {
            first_failure.get_or_init(|| failure);
        }
    }
}
