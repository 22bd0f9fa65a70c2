//! Finds the rows that a target rejects, by writing parts of a step in *trials* that are undone. It
//! cuts the step at the row that an error names, or else in halves. Either way, a row is blamed only
//! once the target has rejected it alone.

use std::ops::Range;

use piste_connector::Target;
use piste_home::Policy;
use piste_model::{Error, ErrorClass, ErrorScope};

use super::batch_writer::BatchWriter;
use super::row_clue::suspected_row;
use crate::failure::{BatchFailure, RejectedStep, TableFailure, error_in_step};
use crate::retry::{Bisection, RejectedRows};
use crate::transform::step::Step;

/// With more rejected rows than this in one batch, the trouble is the table's.
const MAX_REJECTED_ROWS: usize = 1000;
/// Where errors name their rows, a long range takes no more trials than a short one. So the next
/// range is this many times as long as the gap between the last two rejected rows.
const GAPS_PER_RANGE: usize = 4;

const REFUSED_STATEMENT_ADVICE: &str = "A trigger refuses the statement even without rows. Change \
     the trigger, or disable it";

/// Rows that the target has rejected together.
struct Rejection {
    rows: Range<usize>,
    error: Error,
}

/// What a trial finds in the table.
#[derive(Clone, Copy)]
enum Start<'a> {
    /// Whatever the trials before it have left, which saves beginning another transaction.
    AsLeft,
    /// What the step itself has found: the committed rows, after these steps.
    AfterSteps(&'a [Step]),
    /// All that the open transaction has written before the step. That transaction goes on.
    InPlace,
}

/// The step whose rows are tried.
#[derive(Clone, Copy)]
struct Trials<'a> {
    step: &'a Step,
    start: Start<'a>,
}

/// The rows of the step that explain its error, or only the first if the `policy` stops at one.
/// Empty if no single row does.
pub(crate) async fn find_rejected_rows<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    RejectedStep { step, error, earlier_steps }: &RejectedStep,
    policy: Policy,
) -> Result<Bisection, BatchFailure> {
    // It may have got a trigger since it was last described.
    writer.forget_binding(step.route.table.id);
    writer.bind(std::slice::from_ref(&step.route)).await?;
    let trials = Trials { step, start: Start::AsLeft };
    let found = search(writer, trials, error.clone(), policy).await?;
    if writer.preparer().has_savepoints() {
        // If that is not enough, the next try has its trials in place.
        return Ok(found);
    }
    // A bad row passes if the row that it changes, or takes cells from, is not there.
    let may_have_lacked_rows =
        !earlier_steps.is_empty() || step.chunks.iter().any(|chunk| chunk.pre_image_keys.is_some());
    if may_have_lacked_rows && matches!(&found, Bisection::Found(rows) if rows.is_empty()) {
        let trials = Trials { step, start: Start::AfterSteps(earlier_steps) };
        return search(writer, trials, error.clone(), policy).await;
    }
    Ok(found)
}

/// The same for a step that is about to be written in the open transaction. With too many
/// rejected rows, the table fails.
pub(super) async fn find_rejected_rows_in_place<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    step: &Step,
    policy: Policy,
) -> Result<RejectedRows, BatchFailure> {
    let write = writer.prepare_trial(step).await?;
    let transaction = writer.committer().open_transaction()?;
    let Err(error) = transaction.write_trial(&write).await else {
        transaction.undo_trials().await?;
        return Ok(RejectedRows::new());
    };
    if error.scope != ErrorScope::Row {
        return Err(BatchFailure::in_step(step, error));
    }
    let trials = Trials { step, start: Start::InPlace };
    match search(writer, trials, error.clone(), policy).await? {
        Bisection::Found(rows) => Ok(rows),
        Bisection::TooMany => {
            Err(TableFailure::new(&step.route, error_in_step(step, error)).into())
        }
    }
}

async fn search<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    trials: Trials<'_>,
    error: Error,
    policy: Policy,
) -> Result<Bisection, BatchFailure> {
    let step = trials.step;
    let finds_all = matches!(policy, Policy::Ignore | Policy::Log);
    let mut rejected = RejectedRows::new();
    let mut suspects = Rejection { rows: 0..step.rows(), error };
    let mut start = 0;
    while let Some(Rejection { rows, error }) = first_rejected(writer, trials, suspects).await? {
        let row = step.slice(rows.clone());
        require_statement_passes(writer, &row, trials.start).await?;
        for chunk in &row.chunks {
            rejected.insert(step.row_hash(chunk, 0), error.to_string());
        }
        if !finds_all || rejected.len() > MAX_REJECTED_ROWS {
            break;
        }
        // One bad row is often the only one. Where there are several, they are often evenly spread.
        let gap = rows.end - start;
        let width = match error.row_clue() {
            _ if rejected.len() == 1 => step.rows(),
            // In a run of bad rows, a longer range would only have to be cut again.
            Some(_) if gap > 1 => gap * GAPS_PER_RANGE,
            _ => gap,
        };
        start = rows.end;
        let Some(next) = next_rejected_range(writer, trials, start, width).await? else { break };
        suspects = next;
    }
    undo_trials(writer, trials.start).await?;
    let is_too_many = rejected.len() > MAX_REJECTED_ROWS;
    Ok(if is_too_many { Bisection::TooMany } else { Bisection::Found(rejected) })
}

/// Writes the rows from `start` on, in ranges that double from `width`, until one is rejected.
async fn next_rejected_range<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    trials: Trials<'_>,
    mut start: usize,
    mut width: usize,
) -> Result<Option<Rejection>, BatchFailure> {
    let step = trials.step;
    while start < step.rows() {
        let end = step.rows().min(start + width);
        if let Some(rejection) = try_rows(writer, trials, start..end).await? {
            return Ok(Some(rejection));
        }
        start = end;
        width *= 2;
    }
    Ok(None)
}

/// The first of the `suspects` that the target rejects alone.
async fn first_rejected<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    trials: Trials<'_>,
    suspects: Rejection,
) -> Result<Option<Rejection>, BatchFailure> {
    let step = trials.step;
    let mut rows = suspects.rows.clone();
    let mut named = named_row(writer, step, &suspects)?;
    // Present if exactly `rows` have been tried.
    let mut rejection = Some(suspects);
    while rows.len() > 1 {
        let followed = named.filter(|row| rows.contains(row));
        let cut = match followed {
            // First the rows before it, and then itself.
            Some(row) => row.max(rows.start + 1),
            None => rows.start.midpoint(rows.end),
        };
        rejection = try_rows(writer, trials, rows.start..cut).await?;
        let Some(rejection) = &rejection else {
            rows.start = cut;
            continue;
        };
        rows.end = cut;
        // An error may name the last bad row each time, so every other cut is in the middle.
        named = if followed.is_some() { None } else { named_row(writer, step, rejection)? };
    }
    match rejection {
        Some(rejection) => Ok(Some(rejection)),
        None => try_rows(writer, trials, rows).await,
    }
}

/// The number in the step of the row that the rejection's error names, if it names one.
fn named_row<T: Target>(
    writer: &BatchWriter<'_, T>,
    step: &Step,
    Rejection { rows, error }: &Rejection,
) -> Result<Option<usize>, BatchFailure> {
    let Some(clue) = error.row_clue() else { return Ok(None) };
    let binding = writer.binding(&step.route)?;
    let row = suspected_row(clue, &step.slice(rows.clone()), &binding);
    Ok(row.map(|row| rows.start + row))
}

/// Writes these rows, to see whether the target rejects a value in them.
async fn try_rows<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    Trials { step, start }: Trials<'_>,
    rows: Range<usize>,
) -> Result<Option<Rejection>, BatchFailure> {
    if !matches!(start, Start::AsLeft) {
        undo_trials(writer, start).await?;
    }
    let mut earlier_writes = Vec::new();
    if let Start::AfterSteps(earlier_steps) = start {
        for earlier in earlier_steps {
            earlier_writes.push(writer.prepare_trial(earlier).await?);
        }
    }
    let write = writer.prepare_trial(&step.slice(rows.clone())).await?;
    let transaction = writer.committer().open(std::slice::from_ref(&step.route.table)).await?;
    for earlier in &earlier_writes {
        if let Err(error) = transaction.write(earlier).await {
            require_refusal(step, &error)?;
            return Ok(None);
        }
    }
    let Err(error) = transaction.write_trial(&write).await else { return Ok(None) };
    require_refusal(step, &error)?;
    // Without the steps before it, a part may fail for reasons of its own.
    let is_about_row = error.scope == ErrorScope::Row;
    if !transaction.has_savepoints() || !is_about_row {
        undo_trials(writer, start).await?;
    }
    Ok(is_about_row.then_some(Rejection { rows, error }))
}

/// Runs the statements that would write this `row`, but with no rows. Fails if the target refuses
/// them, since a statement-level trigger is then to blame, and not the row.
async fn require_statement_passes<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    row: &Step,
    start: Start<'_>,
) -> Result<(), BatchFailure> {
    let Some(write) = writer.prepare_trial_without_rows(row).await? else { return Ok(()) };
    let transaction = writer.committer().open(std::slice::from_ref(&row.route.table)).await?;
    let Err(error) = transaction.write_trial(&write).await else { return Ok(()) };
    require_refusal(row, &error)?;
    if error.scope != ErrorScope::Row {
        return Ok(undo_trials(writer, start).await?);
    }
    let error = error_in_step(row, error).advice(REFUSED_STATEMENT_ADVICE);
    Err(BatchFailure::in_table(&row.route, error).without_skipping())
}

async fn undo_trials<T: Target>(
    writer: &mut BatchWriter<'_, T>,
    start: Start<'_>,
) -> Result<(), Error> {
    match start {
        Start::InPlace => writer.committer().open_transaction()?.undo_trials().await,
        Start::AsLeft | Start::AfterSteps(_) => writer.committer().rollback().await,
    }
}

/// Fails for an error that says nothing about the rows.
fn require_refusal(step: &Step, error: &Error) -> Result<(), BatchFailure> {
    if matches!(error.class, ErrorClass::Transient | ErrorClass::Internal) {
        return Err(BatchFailure::in_table(&step.route, error.clone()));
    }
    Ok(())
}
