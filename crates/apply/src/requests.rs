//! Carries out what operators ask of an apply: to resume tables, to move, and to repair rows.
//!
//! The checkpoint names the last request, so that a request is carried out once even if the apply
//! is killed before it can delete the request's file.

use std::collections::HashSet;
use std::sync::Arc;

use piste_connector::Target;
use piste_home::{Repair, Request, RequestKind};
use piste_model::{Error, Op, Result, Rows, RowsBuilder, TableDef};
use piste_netchange::{KeyNumbers, Trust};
use piste_trail::{Record, RecordKind};

use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::batch::Piece;
use crate::read::batch_reader::BatchReader;
use crate::retry::RetryState;
use crate::transform::route::Route;
use crate::transform::transformer::RepairRows;
use crate::write::batch_writer::BatchWriter;

/// The oldest request that can be carried out now. A repair waits until the apply has come as far
/// as the comparison that it is from.
pub(crate) fn next_due(context: &Context<'_>, reader: &BatchReader<'_>) -> Result<Option<Request>> {
    if reader.is_catching_up() {
        return Ok(None);
    }
    let is_due = |request: &Request| match &request.action {
        RequestKind::Repair(repair) => repair.as_of <= reader.checkpoint().seq,
        _ => true,
    };
    let requests = context.worker.home.requests(context.worker.process)?;
    Ok(requests.into_iter().find(is_due))
}

/// The error of a repair that has been tried, and that `ontableerror` says to skip.
pub(crate) fn earlier_failure(retry: &RetryState, request: &Request) -> Option<String> {
    let RequestKind::Repair(repair) = &request.action else { return None };
    retry.skip_reason(repair.table).map(str::to_owned)
}

/// Does what the request asks, and deletes it. All that the reader has read must be committed.
pub(crate) async fn carry_out<T: Target>(
    context: &Context<'_>,
    reader: &mut BatchReader<'_>,
    writer: &mut BatchWriter<'_, T>,
    request: &Request,
    earlier_failure: Option<String>,
) -> Result<(), BatchFailure> {
    writer.committer().claim().await?;
    if reader.checkpoint().request != Some(request.id) {
        reader.note_request(request.id);
        match &request.action {
            RequestKind::Resume { tables } => {
                reader.resume_tables(&tables.parse().map_err(Error::config)?);
            }
            RequestKind::Reset { from, skipped } => {
                if let Err(refusal) = reader.reset(from, skipped.as_ref()) {
                    tracing::error!("the reset was not carried out: {refusal}");
                }
            }
            RequestKind::Repair(repair) => {
                if let Some(route) = route_to_repair(context, reader, repair) {
                    if let Some(error) = earlier_failure {
                        tracing::error!("{} was not repaired: {error}", route.name());
                    } else {
                        let rows = repair_rows(context, reader, &route, repair)?;
                        writer.write_repair(&route, rows, &reader.moment()).await?;
                    }
                }
            }
            RequestKind::Reload { .. } | RequestKind::Release { .. } | RequestKind::Drain => {}
        }
        writer.commit_checkpoint(reader.checkpoint_to_store()).await?;
    }
    Ok(context.worker.home.discard_request(context.worker.process, request.id)?)
}

/// The route of the repair's table, if that is still live and defined as at the comparison.
fn route_to_repair(
    context: &Context<'_>,
    reader: &BatchReader<'_>,
    repair: &Repair,
) -> Option<Arc<Route>> {
    let is_live = reader.checkpoint().is_live_as_defined(repair.table);
    match reader.table(repair.table) {
        Some(table) if is_live && table.version == repair.version => context.routes.of(table),
        _ => None,
    }
}

fn piece_of_texts(table: &TableDef, texts: &[Vec<Option<String>>], op: Op) -> Piece {
    let mut rows = RowsBuilder::new(&table.columns);
    for cells in texts {
        rows.push_texts(cells.iter().map(Option::as_deref));
    }
    Piece::uniform(table, rows.finish(), op, Trust::Unknown)
}

/// The rows of a repair, without the keys that the source has changed since the comparison.
fn repair_rows(
    context: &Context<'_>,
    reader: &BatchReader<'_>,
    route: &Route,
    repair: &Repair,
) -> Result<RepairRows> {
    let mut write = piece_of_texts(&route.projection.source, &repair.write, Op::Insert);
    let mut delete = piece_of_texts(&route.replica_table, &repair.delete, Op::Delete);
    let as_stored = |rows: &Rows| route.projection.rows(rows).select(&route.stored);
    let applied_through = reader.checkpoint().seq;
    let mut key_numbers = KeyNumbers::new(&route.replica_table)?;
    let mut changed_keys = HashSet::new();
    let mut was_truncated = false;
    let mut since = context.trail.read_after(&reader.end(), repair.as_of)?;
    while let Some(entry) =
        since.next_through(applied_through, |kind| kind == RecordKind::Changes)?
    {
        let Record::Changes(changes) = entry.record else { continue };
        for changes in &changes.between(0, applied_through + 1).tables {
            if changes.table == repair.table {
                was_truncated |= changes.ops.values().contains(&(Op::Truncate as u8));
                changed_keys.extend(key_numbers.number(&as_stored(&changes.rows))?);
            }
        }
    }
    let mut unchanged = |rows: &Rows| -> Result<Vec<bool>> {
        let keys = key_numbers.number(rows)?;
        Ok(keys.iter().map(|key| !was_truncated && !changed_keys.contains(key)).collect())
    };
    write.changes = write.changes.filter(&unchanged(&as_stored(&write.changes.rows))?)?;
    // An extra copy of a keyless row stays one, whatever happens to the equal rows.
    if was_truncated || !route.replica_table.is_keyless() {
        delete.changes = delete.changes.filter(&unchanged(&delete.changes.rows)?)?;
    }
    Ok(RepairRows { write, delete })
}
