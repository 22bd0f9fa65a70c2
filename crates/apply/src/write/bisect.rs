//! Finds the rows that a target rejects, by halving a step in transactions that are rolled back.

use std::ops::Range;

use piste_connector::Target;
use piste_home::Policy;
use piste_model::{Error, ErrorClass, ErrorScope};

use super::batch_writer::BatchWriter;
use crate::failure::BatchFailure;
use crate::retry::{Bisection, RejectedRows};
use crate::transform::step::Step;

/// With more rejected rows than this in one batch, the trouble is the table's.
const MAX_REJECTED_ROWS: usize = 1000;

/// The rows of the step that explain its `error`, or only the first if the `policy` stops at one.
/// Empty if no single row does.
pub(crate) async fn find_rejected_rows<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    step: &Step,
    error: Error,
    policy: Policy,
) -> Result<Bisection, BatchFailure> {
    let finds_all = matches!(policy, Policy::Ignore | Policy::Log);
    let mut rejected = RejectedRows::new();
    let mut suspects = 0..step.rows();
    let mut error = error;
    while let Some((row, reason)) = first_rejected(writer, step, suspects, error).await? {
        for chunk in &step.slice(row..row + 1).chunks {
            rejected.insert(step.row_hash(chunk, 0), reason.to_string());
        }
        if !finds_all || rejected.len() > MAX_REJECTED_ROWS {
            break;
        }
        // One bad row is often the only one. Where there are several, the next is often near.
        let width = if rejected.len() == 1 { step.rows() } else { 1 };
        let Some(next) = next_rejected_range(writer, step, row + 1, width).await? else { break };
        (suspects, error) = next;
    }
    writer.committer().rollback().await?;
    let is_too_many = rejected.len() > MAX_REJECTED_ROWS;
    Ok(if is_too_many { Bisection::TooMany } else { Bisection::Found(rejected) })
}

/// Writes the rows from `start` on, in ranges that double from `width`, until one is rejected.
async fn next_rejected_range<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    step: &Step,
    mut start: usize,
    mut width: usize,
) -> Result<Option<(Range<usize>, Error)>, BatchFailure> {
    while start < step.rows() {
        let rows = start..step.rows().min(start + width);
        if let Some(error) = rejection(writer, step, rows.clone()).await? {
            return Ok(Some((rows, error)));
        }
        start = rows.end;
        width *= 2;
    }
    Ok(None)
}

/// The first rejected row among `rows`, which the target has rejected together with this `error`.
async fn first_rejected<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    step: &Step,
    mut rows: Range<usize>,
    error: Error,
) -> Result<Option<(usize, Error)>, BatchFailure> {
    // Present if exactly these rows have been tried.
    let mut error = Some(error);
    while rows.len() > 1 {
        let middle = rows.start.midpoint(rows.end);
        error = rejection(writer, step, rows.start..middle).await?;
        rows = if error.is_some() { rows.start..middle } else { middle..rows.end };
    }
    if error.is_none() {
        error = rejection(writer, step, rows.clone()).await?;
    }
    Ok(error.map(|error| (rows.start, error)))
}

/// Writes these rows, and returns the error if the target rejects a value in them. Rows that pass
/// stay written, which saves beginning another transaction.
async fn rejection<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    step: &Step,
    rows: Range<usize>,
) -> Result<Option<Error>, BatchFailure> {
    let write = writer.prepare_trial(&step.slice(rows)).await?;
    let transaction = writer.committer().open(std::slice::from_ref(&step.route.table)).await?;
    let Err(error) = transaction.write(&write).await else { return Ok(None) };
    if matches!(error.class, ErrorClass::Transient | ErrorClass::Internal) {
        return Err(BatchFailure::in_table(&step.route, error));
    }
    writer.committer().rollback().await?;
    // Without the steps before it, a part may fail for reasons of its own.
    Ok((error.scope == ErrorScope::Row).then_some(error))
}
