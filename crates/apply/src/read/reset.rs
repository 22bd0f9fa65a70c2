//! Moves a checkpoint to a source position that an operator gives.

use piste_model::{Checkpoint, Error, Position, Result, Seq, TableState};
use piste_rules::WriteModes;
use piste_trail::{End, Reader, Record, RecordKind, Trail};

/// Moves the checkpoint so that the next transaction is the first at or after `from`. A table that
/// is behind keeps its backlog, except for the transaction at `skipped`.
pub fn reset(
    trail: &Trail,
    end: &End,
    modes: &WriteModes,
    checkpoint: &mut Checkpoint,
    from: &Position,
    skipped: Option<&Position>,
) -> Result<()> {
    let mut reader = trail.read_all(end)?;
    let oldest = reader.state();
    if oldest.last_change.as_ref().is_some_and(|last_deleted| last_deleted >= from) {
        return Err(Error::config(format!(
            "lsn: the trail no longer holds that position; it starts after {}",
            oldest.point.clone().unwrap_or_default().position
        )));
    }
    let are_all_live =
        checkpoint.tables.values().all(|state| matches!(state, TableState::Live { .. }));
    let earlier_seq = find_applied_transaction(&mut reader, checkpoint.seq, from)?;
    if let Some(seq) = earlier_seq.filter(|&seq| seq < checkpoint.seq) {
        if !are_all_live {
            return Err(Error::config(
                "an apply cannot move back while a table is loading or suspended",
            ));
        }
        if let Some(table) = reader.tables().find(|table| modes.of(&table.name).keeps_past()) {
            return Err(Error::config(format!(
                "an apply cannot move back while {} has writemode={}: its changes would be \
                 recorded twice. Reload instead",
                table.name,
                modes.of(&table.name)
            )));
        }
        checkpoint.point = trail.point_at(end, seq)?;
        checkpoint.seq = seq;
    }
    if are_all_live {
        checkpoint.earlier_skips.clear();
    } else if let (Some(start), Some(end)) = (&checkpoint.skip_from, &checkpoint.skip_before) {
        // What lies at or after `from` is to be applied after all.
        checkpoint.earlier_skips.push(start.clone()..end.min(from).clone());
    }
    let first_unapplied = checkpoint.point.as_ref().map(|point| point.position.just_after());
    checkpoint.skip_from = first_unapplied.min(Some(skipped.unwrap_or(from).clone()));
    checkpoint.skip_before = Some(from.clone());
    for table in reader.tables() {
        checkpoint.mark_inexact(table.id);
    }
    Ok(())
}

/// The number before the first transaction at or after `from`, if that one is applied already.
fn find_applied_transaction(
    reader: &mut Reader,
    applied_through: Seq,
    from: &Position,
) -> Result<Option<Seq>> {
    let is_wanted = |kind| matches!(kind, RecordKind::Changes | RecordKind::Tables);
    let mut found = None;
    while let Some(entry) = reader.next_through(applied_through, is_wanted)? {
        match entry.record {
            Record::Changes(changes) if found.is_none() => {
                let mut spans = changes.spans();
                let first = spans.find(|(_, transaction)| transaction.commit.position >= *from);
                found = first.map(|(span, _)| span.start - 1);
            }
            Record::Tables(_) if found.is_some() => {
                return Err(Error::config(
                    "lsn: tables were defined or changed since that position, \
                     and DDL cannot be applied twice. Reload instead",
                ));
            }
            _ => {}
        }
    }
    Ok(found)
}
