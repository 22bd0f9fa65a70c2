//! After a failed batch: rolls back, and carries out what [`crate::retry`] decides.

use std::cmp::Ordering;

use piste_connector::Target;
use piste_model::{
    Error, Position, Result, Seq, Suspension, SuspensionCause, TableId, TableName, TableState,
};
use piste_trail::{Record, RecordKind};

use crate::context::Context;
use crate::failure::{BatchFailure, RejectedStep, TableFailure};
use crate::read::resumption::{replaced_at, state_until_reload};
use crate::retry::RetryAction;
use crate::write::batch_writer::BatchWriter;
use crate::write::bisect::find_rejected_rows;
use crate::write::exceptions::Exception;

/// Gets the writer ready for another try from its checkpoint. `read_through` is the last record
/// that had been read when the batch failed.
pub(crate) async fn handle_batch_failure<T: Target>(
    context: &Context<'_>,
    writer: &mut BatchWriter<'_, T>,
    mut failure: BatchFailure,
    read_through: Seq,
) -> Result<()> {
    loop {
        let first_failure = writer.abandon_batch(failure).await;
        let action = writer.retry_state().on_failure(first_failure);
        match carry_out(context, writer, action, read_through).await {
            Ok(()) => return Ok(()),
            Err(BatchFailure::Fatal(error)) => return Err(error),
            Err(next) => failure = next,
        }
    }
}

async fn carry_out<T: Target>(
    context: &Context<'_>,
    writer: &mut BatchWriter<'_, T>,
    mut action: RetryAction,
    read_through: Seq,
) -> Result<(), BatchFailure> {
    loop {
        match action {
            RetryAction::ReadAgain => return Ok(()),
            RetryAction::ReadAgainAfter(pause) => {
                tokio::time::sleep(pause).await;
                return Ok(());
            }
            RetryAction::StopAt(position, error) => {
                // `piste reset` can then skip that transaction alone.
                let committed = writer.committer().checkpoint().seq;
                let Some(limit) = end_before(context, committed, &position)? else {
                    return Err(error.into());
                };
                writer.retry_state().read_limit = Some(limit);
                return Ok(());
            }
            RetryAction::Stop(error) => return Err(error.into()),
            RetryAction::Skip(table) => {
                writer.forget_binding(table);
                return Ok(());
            }
            RetryAction::Suspend(failure) => {
                return suspend(context, writer, *failure, read_through).await;
            }
            RetryAction::Bisect(rejected) => {
                let policy = context.config.policies.bad_value;
                let found = find_rejected_rows(writer, &rejected, policy).await?;
                let RejectedStep { step, error, .. } = *rejected;
                let has_savepoints = writer.preparer().has_savepoints();
                action = writer.retry_state().on_rejected_rows(&step, error, found, has_savepoints);
            }
        }
    }
}

/// The number just before the transaction at `position`, if other transactions lie between the
/// `committed` number and it.
fn end_before(context: &Context<'_>, committed: Seq, position: &Position) -> Result<Option<Seq>> {
    let mut reader = context.trail.read_after(&context.trail_end()?, committed)?;
    let mut has_others = false;
    while let Some(entry) = reader.next(|kind| kind == RecordKind::Changes)? {
        let Record::Changes(changes) = entry.record else { continue };
        for (span, transaction) in changes.spans() {
            match transaction.commit.position.cmp(position) {
                Ordering::Less => has_others = true,
                Ordering::Equal => return Ok(has_others.then_some(span.start - 1)),
                Ordering::Greater => return Ok(None),
            }
        }
    }
    Ok(None)
}

/// Commits that the table stays where the last commit has left it.
async fn suspend<T: Target>(
    context: &Context<'_>,
    writer: &mut BatchWriter<'_, T>,
    failure: TableFailure,
    read_through: Seq,
) -> Result<(), BatchFailure> {
    let TableFailure { route, error, target_name, cause, .. } = failure;
    let id = route.table.id;
    let name = route.name();
    let mut reason = suspension_reason(context, name, cause, &error);
    let mut checkpoint = writer.committer().checkpoint().clone();
    let has_past = route.mode.keeps_past() || checkpoint.has_earlier_past(id);
    if has_past && cause == SuspensionCause::Data {
        let fact = if route.mode.keeps_past() {
            format!("It has writemode={}", route.mode)
        } else {
            "It has had another writemode".to_owned()
        };
        reason += &format!(
            ". {fact}, so a reload skips none of its changes unless it has option=R, which \
             destroys all that the table has kept"
        );
    }
    // A new rule has changed a column's type, which a reload into the same table would not mend.
    if checkpoint.needs_reload.get(&id).is_some_and(|needed| needed.needs_new_table) {
        let reload = context.reload_command(name);
        reason = reason.replace(&format!("{reload}."), &format!("{reload} option=R."));
    }
    // A table that fails while it catches up is suspended already, at an earlier place.
    let (applied_through, state_to_resume) = match checkpoint.state(id).clone() {
        TableState::Suspended(earlier) => (earlier.applied_through, earlier.state_to_resume),
        state => (checkpoint.seq, state),
    };
    // A table that fails at its own drop must not be resumed because it has left the trail.
    let has_left_trail = !context.state_at(read_through)?.tables.contains_key(&id);
    let mut failed_at = if has_left_trail { Seq::MAX } else { read_through };
    // A failure at an earlier place must not make the same later record resume the table again.
    if let TableState::Suspended(earlier) = checkpoint.state(id) {
        failed_at = failed_at.max(earlier.failed_at);
    }
    // Nor must a reload that the failed try has known of already.
    if let Some(reload) = known_reload(context, id, has_past, &state_to_resume)? {
        failed_at = failed_at.max(reload);
    }
    let is_news =
        !matches!(checkpoint.state(id), TableState::Suspended(earlier) if earlier.reason == reason);
    if target_name.is_none() {
        checkpoint.target_names.insert(id, None);
    }
    let suspension = Suspension {
        name: name.clone(),
        target: target_name.unwrap_or_else(|| route.table.name.clone()),
        reason: reason.clone(),
        applied_through,
        state_to_resume,
        failed_at,
        resuming: false,
        cause,
    };
    checkpoint.set_state(id, TableState::Suspended(Box::new(suspension)));
    writer.forget_binding(id);
    if is_news {
        writer.log_exception(Exception::of_table(
            name,
            "SUSPEND",
            applied_through + 1,
            error.to_string(),
        ));
    }
    writer.commit_checkpoint(checkpoint).await?;
    tracing::error!("{reason}");
    Ok(())
}

/// The number of the table's last reload, if being resumed for that would leave it in this state.
fn known_reload(
    context: &Context<'_>,
    id: TableId,
    has_past: bool,
    state: &TableState,
) -> Result<Option<Seq>> {
    let latest = context.latest_state()?;
    let table = latest.tables.get(&id);
    let apply = context.config.id;
    let is_known = state_until_reload(state, has_past, table, apply) == *state;
    Ok(replaced_at(table, apply).filter(|_| is_known))
}

/// Says why the table is suspended, and how it goes on.
fn suspension_reason(
    context: &Context<'_>,
    name: &TableName,
    cause: SuspensionCause,
    error: &Error,
) -> String {
    let error = error.clone().context(format!("{name} is suspended"));
    let resume = format!("piste resume id={} table={}", context.config.id, name.shell_mask());
    match cause {
        SuspensionCause::Lock => error.advice("It goes on by itself once the lock is gone"),
        SuspensionCause::UnchosenLoadOption => error,
        SuspensionCause::NameOf(_) => error.advice("It goes on by itself when that table does"),
        _ => error.advice(format!("Once the cause is fixed, run {resume}")),
    }
    .to_string()
}
