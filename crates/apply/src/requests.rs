//! What operators ask of an apply: to resume tables, to move, and to mend rows.

use std::collections::HashSet;
use std::sync::Arc;

use piste_home::Repair;
use piste_model::{Checkpoint, Error, Op, Position, Result, RowsBuilder, TableDef, TableState};
use piste_netchange::{KeyNumbers, Trust};
use piste_rules::Masks;
use piste_trail::{End, Record, RecordKind};

use crate::batch::Piece;
use crate::{Context, Route};

pub(crate) fn resume_tables(checkpoint: &mut Checkpoint, masks: &str) -> Result<()> {
    let masks: Masks = masks.parse().map_err(Error::config)?;
    for state in checkpoint.tables.values_mut() {
        if let TableState::Suspended(suspension) = state
            && masks.matches(&suspension.name)
        {
            tracing::info!("resuming {}", suspension.name);
            suspension.resuming = true;
        }
    }
    Ok(())
}

/// Moves the checkpoint so that the next transaction is the first at or after `from`.
pub fn reset(
    trail: &piste_trail::Trail,
    end: &End,
    checkpoint: &mut Checkpoint,
    from: &Position,
) -> Result<()> {
    let mut reader = trail.read_all(end)?;
    let (oldest, pruned) = (reader.state().point.clone(), reader.state().last_change.clone());
    if pruned.as_ref().is_some_and(|last| last >= from) {
        return Err(Error::config(format!(
            "lsn: the trail no longer holds that position; it starts after {}",
            oldest.unwrap_or_default().position
        )));
    }
    let mut back_to = None;
    while let Some(entry) = reader.next_through(checkpoint.seq, |kind| {
        matches!(kind, RecordKind::Changes | RecordKind::Tables)
    })? {
        match entry.record {
            Record::Changes(changes) if back_to.is_none() => {
                back_to = changes
                    .spans()
                    .find(|(_, t)| t.commit.position >= *from)
                    .map(|(span, _)| span.start - 1)
            }
            Record::Tables(_) if back_to.is_some() => {
                return Err(Error::config(
                    "lsn: tables were defined or changed since that position, and DDL cannot be applied twice. Reload instead",
                ));
            }
            _ => {}
        }
    }
    if let Some(seq) = back_to.filter(|&seq| seq < checkpoint.seq) {
        if !checkpoint.tables.values().all(|state| matches!(state, TableState::Live { .. })) {
            return Err(Error::config(
                "an apply cannot move back while a table is loading or suspended",
            ));
        }
        (checkpoint.seq, checkpoint.point) = (seq, trail.point_at(end, seq)?);
    }
    checkpoint.skip_before = Some(from.clone());
    reader.tables().for_each(|table| checkpoint.mark_inexact(table.id));
    Ok(())
}

/// A repair's writes, as the trail defines them, and its deletes, as the target does.
/// A key that has changed since the comparison is left to that change.
pub(crate) fn repair_rows(
    context: &Context<'_>,
    end: &End,
    checkpoint: &Checkpoint,
    route: &Route,
    repair: &Repair,
) -> Result<[Piece; 2]> {
    let piece = |table: &Arc<TableDef>, texts: &[Vec<Option<String>>], op: Op| {
        let mut rows = RowsBuilder::new(&table.columns);
        texts.iter().for_each(|cells| rows.push_texts(cells.iter().map(Option::as_deref)));
        Piece::uniform(table, rows.finish(), op, Trust::Replay)
    };
    let (mut write, mut delete) = (
        piece(&route.projection.source, &repair.write, Op::Insert),
        piece(&route.current, &repair.delete, Op::Delete),
    );
    if route.current.is_keyless() {
        return Ok([write, delete]);
    }
    let (mut numbers, mut touched) = (KeyNumbers::new(&route.current)?, HashSet::new());
    let stored = |rows: &piste_model::Rows| route.projection.rows(rows).select(&route.stored);
    let (mut reader, mut truncated) = (context.trail.read_after(end, repair.as_of)?, false);
    while let Some(entry) =
        reader.next_through(checkpoint.seq, |kind| kind == RecordKind::Changes)?
    {
        let Record::Changes(changes) = entry.record else { continue };
        for changes in changes
            .between(0, checkpoint.seq + 1)
            .tables
            .iter()
            .filter(|changes| changes.table == repair.table)
        {
            truncated |= changes.ops.values().contains(&(Op::Truncate as u8));
            touched.extend(numbers.number(&stored(&changes.rows))?);
        }
    }
    for (rows, piece) in
        [(stored(&write.changes.rows), &mut write), (delete.changes.rows.clone(), &mut delete)]
    {
        let untouched: Vec<_> =
            numbers.number(&rows)?.iter().map(|key| !truncated && !touched.contains(key)).collect();
        piece.changes = piece.changes.filter(&untouched)?;
    }
    Ok([write, delete])
}
