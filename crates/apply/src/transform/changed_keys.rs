//! Finds the keys of the rows that changed while their table was being loaded.
//!
//! Key ranges are read at different moments, so such rows may hold one value of a second unique
//! index twice. Without them, and with their changes replayed in order, the table always holds a
//! part of the rows that the source had at one moment.

use std::ops::Range;
use std::sync::Arc;

use piste_model::{Checkpoint, Error, Op, Seq};
use piste_netchange::{NetRows, Trust};
use piste_trail::{Record, RecordKind};

use super::lookups::lookup_rows;
use super::net::TableNetter;
use super::route::Route;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::batch::Piece;
use crate::read::selection::is_skipped;

/// An optional delete for each key that the changes with these numbers have touched.
pub(crate) fn changed_keys(
    context: &Context<'_>,
    checkpoint: &Checkpoint,
    route: &Arc<Route>,
    numbers: Range<Seq>,
) -> Result<Vec<NetRows>, BatchFailure> {
    let mut netter = TableNetter::new(route)?;
    for_each_change(context, checkpoint, route, numbers, |piece| netter.prepend(piece))?;
    let steps = netter.finish()?;
    let chunks = steps.into_iter().flat_map(|step| step.chunks);
    Ok(chunks.filter(|chunk| !chunk.ops.is_empty()).collect())
}

/// Gives each run of the table's changes as deletes, with only their keys.
fn for_each_change(
    context: &Context<'_>,
    checkpoint: &Checkpoint,
    route: &Route,
    numbers: Range<Seq>,
    mut take: impl FnMut(Piece) -> Result<(), BatchFailure>,
) -> Result<(), BatchFailure> {
    let table = &route.table;
    let reader = context.trail.read_after(&context.trail_end()?, numbers.start - 1);
    let mut reader = reader.map_err(Error::from)?;
    let is_wanted = |kind| kind == RecordKind::Changes;
    while let Some(entry) = reader.next_through(numbers.end - 1, is_wanted).map_err(Error::from)? {
        let Record::Changes(changes) = entry.record else { continue };
        let skip_applies = &context.config.skip_applies;
        let tables = changes
            .tables_without(|transaction| is_skipped(transaction, checkpoint, skip_applies))?;
        for changed in tables.iter().filter(|changed| changed.table == table.id) {
            let has_row: Vec<_> =
                (0..changed.rows.len()).map(|row| !changed.is(row, Op::Truncate)).collect();
            let mut rows = route.projection.changes(&changed.filter(&has_row)?).rows;
            route.keep_stored(&mut rows);
            let keys = lookup_rows(&rows, |column| table.key.contains(&column)).rows;
            take(Piece::uniform(table, keys, Op::Delete, Trust::Unknown))?;
        }
    }
    Ok(())
}
