//! After a failed batch: rolls back, and carries out what [`crate::retry`] decides.

use piste_connector::Target;
use piste_model::{Result, Seq, Suspension, TableState};

use crate::context::Context;
use crate::failure::{BatchFailure, TableFailure};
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
            RetryAction::Stop(error) => return Err(error.into()),
            RetryAction::Skip(table) => {
                writer.forget_binding(table);
                return Ok(());
            }
            RetryAction::Suspend(failure) => {
                return suspend(context, writer, *failure, read_through).await;
            }
            RetryAction::Bisect(step, error) => {
                let policy = context.config.policies.bad_value;
                let found = find_rejected_rows(writer, &step, error.clone(), policy).await?;
                action = writer.retry_state().on_rejected_rows(&step, error, found);
            }
        }
    }
}

/// SourceCommits that the table stays where the last commit has left it.
async fn suspend<T: Target>(
    context: &Context<'_>,
    writer: &mut BatchWriter<'_, T>,
    failure: TableFailure,
    read_through: Seq,
) -> Result<(), BatchFailure> {
    let TableFailure { route, error, target_name, .. } = failure;
    let id = route.table.id;
    let name = route.name();
    let reason = format!(
        "{name} is suspended: {}. Once the cause is fixed, run piste resume id={} table={}",
        error.to_string().trim_end_matches('.'),
        context.config.id,
        name.shell_mask()
    );
    let mut checkpoint = writer.committer().checkpoint().clone();
    // A table that fails while it catches up is suspended already, at an earlier place.
    let (applied_through, state_to_resume) = match checkpoint.state(id).clone() {
        TableState::Suspended(earlier) => (earlier.applied_through, earlier.state_to_resume),
        state => (checkpoint.seq, state),
    };
    if target_name.is_none() {
        checkpoint.target_names.insert(id, None);
    }
    let suspension = Suspension {
        name: name.clone(),
        target: target_name.unwrap_or_else(|| route.table.name.clone()),
        reason: reason.clone(),
        applied_through,
        state_to_resume,
        failed_at: read_through,
        resuming: false,
    };
    checkpoint.set_state(id, TableState::Suspended(Box::new(suspension)));
    writer.forget_binding(id);
    writer.log_exception(Exception::of_table(
        name,
        "SUSPEND",
        applied_through + 1,
        error.to_string(),
    ));
    writer.commit_checkpoint(checkpoint).await?;
    tracing::error!("{reason}");
    Ok(())
}
