//! Which source transactions an apply takes, and how far their changes are trusted. No I/O.

use piste_model::{Checkpoint, Transaction};
use piste_netchange::Trust;
use piste_rules::ApplyIds;

/// Whether the transaction is left out: an operator has moved past it, or an apply whose work is
/// not passed on has made it.
pub(crate) fn is_skipped(
    transaction: &Transaction,
    checkpoint: &Checkpoint,
    skip_applies: &ApplyIds,
) -> bool {
    let position = &transaction.commit.position;
    let is_in_skipped_range = checkpoint.skip_before.as_ref().is_some_and(|end| position < end)
        && checkpoint.skip_from.as_ref().is_none_or(|start| position >= start);
    let was_skipped_earlier = checkpoint.earlier_skips.iter().any(|range| range.contains(position));
    is_in_skipped_range || was_skipped_earlier || skip_applies.made(transaction.origin.as_ref())
}

/// The trust in the changes of a table, by the `exact` of its state.
pub(super) fn trust_of(exact: bool) -> Trust {
    if exact { Trust::Exact } else { Trust::Inexact }
}
