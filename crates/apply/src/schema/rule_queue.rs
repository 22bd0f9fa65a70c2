//! Decides which table is brought in line with new rules or settings next.

use std::collections::BTreeSet;
use std::sync::Arc;

use piste_connector::Target;
use piste_model::{TableDef, TableId, TableState};

use super::catalog::describe_table;
use super::rule_columns::route_to_alter;
use crate::bindings::column_of;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::batch_reader::BatchReader;
use crate::write::batch_writer::BatchWriter;

/// The tables of one turn that lack the columns of new rules or settings.
#[derive(Default)]
pub(crate) struct RuleQueue {
    /// The definitions, by table and version, whose table or columns the target did not have. Their
    /// next DDL may have begun just before a crash, so the new columns wait until it has ended.
    postponed: BTreeSet<(TableId, u32)>,
}

impl RuleQueue {
    /// The next table that can be altered now.
    ///
    /// This commits nothing, since a commit would end the second try of a batch that has failed.
    pub(crate) async fn next<T: Target>(
        &mut self,
        context: &Context<'_>,
        reader: &BatchReader<'_>,
        writer: &mut BatchWriter<'_, T>,
    ) -> Result<Option<Arc<TableDef>>, BatchFailure> {
        while let Some(table) = self.first_due(reader) {
            if !must_wait(context, reader, writer, &table).await? {
                return Ok(Some(table));
            }
            self.postponed.insert((table.id, table.version));
        }
        Ok(None)
    }

    fn first_due(&self, reader: &BatchReader<'_>) -> Option<Arc<TableDef>> {
        if reader.is_at_definition() {
            return None;
        }
        let checkpoint = reader.checkpoint();
        let is_due = |table: &&Arc<TableDef>| {
            let is_suspended = matches!(checkpoint.state(table.id), TableState::Suspended(_));
            let is_postponed = self.postponed.contains(&(table.id, table.version));
            let is_free = !is_suspended && !is_postponed;
            is_free && reader.reads(table) && checkpoint.is_due_for_new_columns(table.id)
        };
        checkpoint.columns_to_add.keys().filter_map(|&id| reader.table(id)).find(is_due).cloned()
    }
}

/// Whether the target lacks the table, or one of its columns that is neither new nor a meta column.
async fn must_wait<T: Target>(
    context: &Context<'_>,
    reader: &BatchReader<'_>,
    writer: &mut BatchWriter<'_, T>,
    source: &Arc<TableDef>,
) -> Result<bool, BatchFailure> {
    let checkpoint = reader.checkpoint();
    let state = checkpoint.state(source.id);
    // No DDL begins before a load is published, and that waits for these columns.
    if *state == TableState::AwaitingReload || state.ended_load().is_some() {
        return Ok(false);
    }
    let Some(route) = route_to_alter(context, checkpoint, source) else { return Ok(false) };
    let schema = writer.committer().connection().await?.schema();
    let existing = describe_table(schema, &route.table.name).await;
    let failure = |error| BatchFailure::in_table(&route, error).without_skipping();
    let Some(existing) = existing.map_err(failure)? else { return Ok(true) };
    let new_names = checkpoint.columns_to_add.get(&source.id);
    let is_new = |name: &String| new_names.is_some_and(|names| names.contains(name));
    let dialect = writer.preparer().dialect();
    let mut names = route.replica_table.columns.iter().map(|column| &column.name);
    Ok(names.any(|name| !is_new(name) && column_of(dialect, &existing, name).is_none()))
}
