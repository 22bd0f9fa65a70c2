//! Adds the key and NOT NULL constraints that DDL has left until a table's rows are complete.

use std::sync::Arc;

use piste_connector::{Preparer, SchemaEditor, Target, not_a_table};
use piste_model::{Error, Result, TableDef, TableId, TableState};

use super::alterations::{constraint_steps, is_done};
use super::catalog::describe_table;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::batch_reader::BatchReader;
use crate::retry::RetryState;
use crate::transform::route::Route;
use crate::write::batch_writer::BatchWriter;

/// A table whose rows are complete, and whose constraints are still to be tried.
pub(crate) fn table_lacking_constraints(
    reader: &BatchReader<'_>,
    retry: &RetryState,
) -> Option<Arc<TableDef>> {
    if reader.is_at_definition() {
        return None;
    }
    let checkpoint = reader.checkpoint();
    let is_due = |table: &&Arc<TableDef>| {
        checkpoint.is_live_as_defined(table.id)
            && reader.reads(table)
            && !retry.were_constraints_refused(table)
    };
    checkpoint.unconstrained.iter().filter_map(|&id| reader.table(id)).find(is_due).cloned()
}

/// All that the reader has read must be committed. Rows stay right without constraints, so a
/// refusal is only reported.
pub(crate) async fn add_constraints<T: Target>(
    context: &Context<'_>,
    reader: &mut BatchReader<'_>,
    writer: &mut BatchWriter<'_, T>,
    source: &Arc<TableDef>,
) -> Result<(), BatchFailure> {
    writer.forget_binding(source.id);
    let route = context.routes.of(source);
    let route = route.ok_or_else(|| Error::internal("a table that is read has no route"))?;
    match try_constraints(reader, writer, &route).await? {
        None => reader.note_constraints_added(source.id),
        Some(refusal) => {
            tracing::warn!(
                "{} goes on without its new key or NOT NULL constraints until it is reloaded: {refusal}",
                source.name
            );
            writer.retry_state().note_refused_constraints(source);
        }
    }
    writer.commit_checkpoint(reader.checkpoint_to_store()).await
}

/// Does the same for a table that is excluded or dropped and stays in the target, though its rows
/// are incomplete. No load will end and give it its key.
pub(super) async fn add_constraints_before_leaving<T: Target>(
    context: &Context<'_>,
    reader: &mut BatchReader<'_>,
    writer: &mut BatchWriter<'_, T>,
    id: TableId,
) -> Result<(), BatchFailure> {
    let checkpoint = reader.checkpoint();
    // A suspended table comes by this when it catches up. If its name is outdated, the target's table
    // of its new name is another's.
    let is_due = checkpoint.unconstrained.contains(&id)
        && !matches!(checkpoint.state(id), TableState::Suspended(_))
        && !checkpoint.target_names.contains_key(&id);
    let source = reader.earlier_table(id).filter(|table| is_due && reader.reads(table));
    let Some(route) = source.and_then(|table| context.routes.of(table)) else { return Ok(()) };
    if let Some(refusal) = try_constraints(reader, writer, &route).await? {
        tracing::warn!(
            "{} is no longer replicated, and stays without its key or NOT NULL constraints: \
             {refusal}. Drop it before it is loaded again",
            route.table.name
        );
    }
    // Another table may take the name next, so this must not be tried again.
    reader.note_constraints_added(id);
    writer.commit_checkpoint(reader.checkpoint_to_store()).await
}

/// Commits the checkpoint, and adds the constraints. Returns the target's refusal, if there is one.
async fn try_constraints<T: Target>(
    reader: &BatchReader<'_>,
    writer: &mut BatchWriter<'_, T>,
    route: &Arc<Route>,
) -> Result<Option<Error>, BatchFailure> {
    writer.commit_checkpoint(reader.checkpoint_to_store()).await?;
    let preparer = writer.preparer().clone();
    let schema = writer.committer().connection().await?.schema();
    match add_missing_constraints(&preparer, schema, &route.table).await {
        Err(error) if error.is_transient() => Err(BatchFailure::in_table(route, error)),
        outcome => Ok(outcome.err()),
    }
}

async fn add_missing_constraints<T: Target>(
    preparer: &Preparer<T>,
    schema: &(impl SchemaEditor + Sync),
    table: &TableDef,
) -> Result<()> {
    let existing = describe_table(schema, &table.name).await?;
    let existing = existing.ok_or_else(|| not_a_table(&table.name))?;
    for step in constraint_steps(table) {
        if !is_done(preparer.dialect(), table, &existing, &step) {
            schema.alter(table, &existing, &step).await?;
        }
    }
    Ok(())
}
