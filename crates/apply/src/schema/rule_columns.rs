//! Adds the columns that a new rule gives a table which exists already, and lets those that it
//! leaves out be NULL. The same for new settings of its meta columns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use piste_connector::{Alteration, Preparer, SchemaEditor, Stamps, Target, Write, not_a_table};
use piste_model::{
    Checkpoint, Column, Destination, Error, ErrorClass, LogicalType, Result, Role, TableDef,
    TableState,
};

use super::alterations::is_done;
use super::catalog::describe_table;
use super::meta_columns::{MetaColumnsDdl, check_no_other_past, current_flags_write, known_stamps};
use super::shard::Shard;
use crate::bindings::{bind_table, column_of};
use crate::context::Context;
use crate::failure::{BatchFailure, TableFailure};
use crate::read::batch_reader::BatchReader;
use crate::transform::route::Route;
use crate::transform::stamp::stamps_at;
use crate::write::batch_writer::BatchWriter;

/// Adds the table's new columns. All that the reader has read must be committed.
pub(crate) async fn add_rule_columns<T: Target>(
    context: &Context<'_>,
    reader: &mut BatchReader<'_>,
    writer: &mut BatchWriter<'_, T>,
    source: &Arc<TableDef>,
) -> Result<(), BatchFailure> {
    writer.commit_checkpoint(reader.checkpoint_to_store()).await?;
    writer.forget_binding(source.id);
    let is_awaiting_reload = *reader.checkpoint().state(source.id) == TableState::AwaitingReload;
    let route = route_to_alter(context, reader.checkpoint(), source);
    let preparer = writer.preparer().clone();
    let names = reader.take_columns_to_add(source.id);
    if let Some(route) = route {
        let schema = writer.committer().connection().await?.schema();
        let failure = |error: Error| {
            let error = error.context(format!("changing {}", route.table.name));
            BatchFailure::in_table(&route, error).without_skipping()
        };
        if let Some(abandoned) = reader.checkpoint().abandoned_columns.get(&source.id) {
            allow_null(&preparer, schema, &route, abandoned).await.map_err(failure)?;
        }
        match add_missing_columns(&preparer, schema, &route, &names).await {
            // The reload may create the table anew, and otherwise says what it lacks.
            Err(error) if is_awaiting_reload && !error.is_transient() => {
                tracing::warn!("changing {}: {error}", route.table.name);
            }
            outcome => outcome.map_err(failure)?,
        }
        let ddl = MetaColumnsDdl { preparer: &preparer, schema, table: &route.table };
        let stamps = stamps_at(&route.table, &reader.moment(), context.machine().now());
        let flags = adapt_meta_columns(context, reader, &ddl, &route, &stamps).await?;
        let fills =
            shard_fills(&preparer, schema, &route, &names, &stamps).await.map_err(failure)?;
        for write in fills.into_iter().chain(flags) {
            writer.commit_ddl_write(&route, write, None).await?;
        }
        if let TableState::Loading(loading) = reader.checkpoint().state(source.id)
            && loading.into == Destination::Scratch
            && loading.generation == 0
        {
            let schema = writer.committer().connection().await?.schema();
            create_scratch_anew(&preparer, schema, &route).await.map_err(failure)?;
        }
    }
    writer.commit_checkpoint(reader.checkpoint_to_store()).await
}

/// Under another name than its own, the target's table is not the one to alter.
pub(super) fn route_to_alter(
    context: &Context<'_>,
    checkpoint: &Checkpoint,
    source: &Arc<TableDef>,
) -> Option<Arc<Route>> {
    context.routes.of(source).filter(|_| !checkpoint.target_names.contains_key(&source.id))
}

/// Gives a load that has not begun a scratch table with the route's columns.
async fn create_scratch_anew<T: Target>(
    preparer: &Preparer<T>,
    schema: &(impl SchemaEditor + Sync),
    route: &Route,
) -> Result<()> {
    let name = &route.table.name;
    let existing = describe_table(schema, name).await?.ok_or_else(|| not_a_table(name))?;
    schema.create_scratch(&bind_table(preparer.dialect(), &route.table, existing)?).await
}

/// Returns the write that is still needed, if any.
async fn adapt_meta_columns<T: Target>(
    context: &Context<'_>,
    reader: &mut BatchReader<'_>,
    ddl: &MetaColumnsDdl<'_, T, impl SchemaEditor + Sync>,
    route: &Arc<Route>,
    stamps: &Stamps,
) -> Result<Option<Write>, BatchFailure> {
    let table = &route.table;
    let checkpoint = reader.checkpoint();
    let old_markers = checkpoint.old_markers.get(&table.id);
    if old_markers.is_none() && route.meta_names().is_empty() {
        return Ok(None);
    }
    let failure = |error: Error| match error.class {
        ErrorClass::Config => TableFailure::of_settings(route, error).into(),
        _ => BatchFailure::in_table(route, error).without_skipping(),
    };
    let Some(existing) = describe_table(ddl.schema, &table.name).await.map_err(failure)? else {
        return Ok(None);
    };
    let renames = checkpoint.columns_to_rename.get(&table.id).map_or(&[][..], Vec::as_slice);
    let existing = ddl.rename(existing, renames).await.map_err(failure)?;
    let is_in_other_load = match checkpoint.state(table.id) {
        // Its reload sees to the rest.
        TableState::AwaitingReload => return Ok(None),
        TableState::Loading(loading) if loading.stays_live != route.mode.keeps_past() => true,
        TableState::Loading(_) | TableState::Replaying { .. } => ddl.lacks_columns(&existing),
        _ => false,
    };
    check_no_other_past(context, ddl.preparer.dialect(), route, &existing, old_markers)
        .map_err(failure)?;
    if is_in_other_load {
        return Err(failure(Error::config(format!(
            "the load of {} has begun under another writemode, metacolumns or metanames. \
             Set them back until it has ended",
            route.name()
        ))));
    }
    let existing = ddl.adapt(existing, stamps).await.map_err(failure)?;
    reader.note_adapted(table.id);
    current_flags_write(ddl.preparer.dialect(), table, &existing).map_err(failure)
}

/// Takes NOT NULL off the named columns, or new rows would be refused.
async fn allow_null<T: Target>(
    preparer: &Preparer<T>,
    schema: &(impl SchemaEditor + Sync),
    route: &Route,
    names: &BTreeSet<String>,
) -> Result<()> {
    let Some(existing) = describe_table(schema, &route.table.name).await? else {
        return Ok(());
    };
    for name in names {
        let Some(found) = column_of(preparer.dialect(), &existing, name) else { continue };
        if found.nullable || found.generated || existing.key.contains(&found.name) {
            continue;
        }
        // The route no longer has the column, so the step gets a definition of that one alone.
        let logical = found.logical.unwrap_or(LogicalType::TEXT);
        let columns = vec![Column::new(0, name, logical, &found.sql_type, true)];
        let table = TableDef::new(route.table.id, route.table.name.clone(), columns, Vec::new());
        let step = Alteration::SetNullable { column: 0, nullable: true };
        tracing::info!("changing {}: {}", table.name, step.describe(&table));
        schema.alter(&table, &existing, &step).await?;
    }
    Ok(())
}

/// The constant that a rule gives the column at this index, if any.
fn constant_of(route: &Route, column: usize) -> Option<String> {
    route.projection.fill(*route.stored.get(column)?, &BTreeMap::new())
}

/// The writes that give this source's rows their constants in the named columns, where the table
/// may have other sources' rows too. If the mode's marker is named, the table was a replica, and
/// they also get these stamps in place of those that another source's apply has given all rows.
async fn shard_fills<T: Target>(
    preparer: &Preparer<T>,
    schema: &(impl SchemaEditor + Sync),
    route: &Route,
    names: &BTreeSet<String>,
    stamps: &Stamps,
) -> Result<Vec<Write>> {
    let table = &route.table;
    let mut writes = Vec::new();
    if table.has_shard()
        && let Some(existing) = describe_table(schema, &table.name).await?
    {
        let shard = Shard { dialect: preparer.dialect(), table, existing: &existing };
        for (index, column) in table.columns.iter().enumerate() {
            let is_due = shard.exists() && column.shard.is_none() && names.contains(&column.name);
            if let Some(text) = constant_of(route, index).filter(|_| is_due) {
                writes.push(shard.fill(column.clone(), Some(text))?);
            }
        }
        let was_replica = route.marker_name().is_some_and(|marker| {
            names.contains(&marker) && column_of(preparer.dialect(), &existing, &marker).is_some()
        });
        for (index, text) in known_stamps(table, stamps).filter(|_| was_replica) {
            writes.push(shard.fill(table.columns[index].clone(), Some(text.clone()))?);
        }
    }
    Ok(writes)
}

/// Adds those of the named columns that the target's table lacks. It fills in constants, unless the
/// table may have other sources' rows.
pub(super) async fn add_missing_columns<T: Target>(
    preparer: &Preparer<T>,
    schema: &(impl SchemaEditor + Sync),
    route: &Route,
    names: &BTreeSet<String>,
) -> Result<()> {
    let table = &route.table;
    let Some(existing) = describe_table(schema, &table.name).await? else {
        return Ok(());
    };
    let may_be_shared = Shard { dialect: preparer.dialect(), table, existing: &existing }.exists();
    for (index, column) in table.columns.iter().enumerate() {
        // A staging table has further columns for each of the source's, and those are added too.
        let is_stored = index < route.stored.len();
        if matches!(column.role, Role::Meta(_)) || (is_stored && !names.contains(&column.name)) {
            continue;
        }
        let constant = constant_of(route, index).filter(|_| !may_be_shared);
        let step = Alteration::AddColumn(index, constant);
        if !is_done(preparer.dialect(), table, &existing, &step) {
            tracing::info!("changing {}: {}", table.name, step.describe(table));
            schema.alter(table, &existing, &step).await?;
        }
    }
    schema.finish_alterations(table).await
}
