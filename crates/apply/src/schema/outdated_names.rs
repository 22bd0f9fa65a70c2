//! Moves a table out of the way that has kept a name only because its rename has failed.
//!
//! Such a table waits for a reload or has left the trail. Without this, it and the table that wants
//! its name could each wait for the other.

use piste_connector::{Alteration, SchemaEditor, Target};
use piste_model::{Checkpoint, Result, TableDef, TableId, TableName, TableState};

use super::catalog::describe_table;
use super::plan::{NormalizeName, TablePlan, normalize_table_name, temporary_name};
use crate::failure::BatchFailure;
use crate::read::batch_reader::BatchReader;
use crate::write::batch_writer::BatchWriter;

/// The tables that still have a name from before a failed rename, each with that name.
pub(super) fn outdated_names(checkpoint: &Checkpoint) -> Vec<(TableId, TableName)> {
    let mut names = Vec::new();
    for (&id, name) in &checkpoint.target_names {
        let Some(name) = name else { continue };
        let is_renamed_since = matches!(checkpoint.state(id), TableState::Suspended(suspension) if suspension.target != *name);
        if !is_renamed_since {
            names.push((id, name.clone()));
        }
    }
    names
}

/// Frees the outdated names that the plans give to other tables.
pub(super) async fn free_outdated_names<T: Target>(
    reader: &mut BatchReader<'_>,
    writer: &mut BatchWriter<'_, T>,
    normalize_name: NormalizeName<'_>,
    plans: &[TablePlan<'_>],
) -> Result<(), BatchFailure> {
    let checkpoint = reader.checkpoint_to_store();
    for (holder, name) in outdated_names(&checkpoint) {
        let normalized = normalize_table_name(normalize_name, &name);
        let is_wanted = plans.iter().any(|plan| {
            plan.definition.is_some()
                && normalize_table_name(normalize_name, &plan.route.table.name) == normalized
        });
        // Steps that are under way, or planned for this record, go by the name that it has.
        let has_own_steps = checkpoint.ddl_steps_done.contains_key(&holder)
            || plans.iter().any(|plan| plan.id() == holder);
        if !is_wanted || has_own_steps {
            continue;
        }
        let temporary = temporary_name(&name, holder);
        let schema = writer.committer().connection().await?.schema();
        match rename(schema, holder, &name, &temporary).await {
            Ok(()) => reader.note_moved_table(holder, temporary),
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => tracing::warn!("cannot rename {name} to {temporary}: {error}"),
        }
        writer.commit_checkpoint(reader.checkpoint_to_store()).await?;
    }
    Ok(())
}

/// Safe to repeat, as no other table takes the old name before the checkpoint has the new one.
async fn rename(
    schema: &(impl SchemaEditor + Sync),
    id: TableId,
    from: &TableName,
    to: &TableName,
) -> Result<()> {
    let Some(existing) = describe_table(schema, from).await? else { return Ok(()) };
    tracing::warn!("renaming {from} to {to}, since another table has its name in the source now");
    let table = TableDef::new(id, from.clone(), Vec::new(), Vec::new());
    schema.alter(&table, &existing, &Alteration::Rename(to.clone())).await
}
