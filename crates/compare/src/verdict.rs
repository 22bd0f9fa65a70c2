//! Decides whether the target is right about one key, from all that was seen of it. No I/O.

use piste_model::Seq;

use crate::observation::{Observation, SeenIn};
use crate::report::DifferenceKind;

/// What a comparison finds for one key.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Equal,
    /// The ends differ, but the apply may only be behind.
    InFlight,
    Differs(Mismatch),
}

/// How the target's rows of one key differ from the source's.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Mismatch {
    pub(crate) kind: DifferenceKind,
    /// How many rows it concerns.
    pub(crate) rows: u64,
    /// The judged columns whose values differ, if the row is at both ends.
    pub(crate) columns: Vec<usize>,
}

/// What to do with a key that differs while it has changes that the apply may not have written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ChangingRows {
    /// Call it [`Verdict::InFlight`], for a later reading to decide.
    Defer,
    /// Call it equal if the target has a state that the source had meanwhile.
    Decide,
}

/// What holds for all keys of one reading.
pub(crate) struct VerdictRules {
    pub(crate) keyless: bool,
    /// The target was read when it had every change through this number, and perhaps more.
    pub(crate) applied: Seq,
    pub(crate) changing_rows: ChangingRows,
}

impl VerdictRules {
    /// Judges one key. Its observations include, in order, every change that either end may have
    /// seen since `applied`.
    pub(crate) fn judge(&self, observations: &[Observation<'_>]) -> Verdict {
        let Some(mismatch) = find_mismatch(observations) else { return Verdict::Equal };
        let changes: Vec<_> = observations.iter().filter(|seen| seen.seq().is_some()).collect();
        let applied_count = changes.partition_point(|change| !change.is_change_after(self.applied));
        if applied_count == changes.len() {
            return Verdict::Differs(mismatch);
        }
        if self.changing_rows == ChangingRows::Defer {
            return Verdict::InFlight;
        }
        let is_explained = if self.keyless {
            surplus(observations).abs() <= range_of_count(&changes[applied_count..])
        } else {
            target_has_possible_state(observations, &changes, applied_count)
        };
        if is_explained { Verdict::Equal } else { Verdict::Differs(mismatch) }
    }
}

fn seen_in<'a, 'b>(
    observations: &'a [Observation<'b>],
    place: SeenIn,
) -> impl Iterator<Item = &'a Observation<'b>> {
    observations.iter().filter(move |seen| seen.seen_in == place)
}

/// How many more rows of the key the target has than the source.
fn surplus(observations: &[Observation<'_>]) -> i64 {
    let in_target = seen_in(observations, SeenIn::Target).count() as i64;
    let in_source = seen_in(observations, SeenIn::Source).count() as i64;
    in_target - in_source
}

/// Compares the two ends as they were read, with no regard to the trail.
pub(crate) fn find_mismatch(observations: &[Observation<'_>]) -> Option<Mismatch> {
    let surplus = surplus(observations);
    if surplus != 0 {
        let kind = if surplus > 0 { DifferenceKind::Extra } else { DifferenceKind::Missing };
        return Some(Mismatch { kind, rows: surplus.unsigned_abs(), columns: Vec::new() });
    }
    let source = seen_in(observations, SeenIn::Source).next()?;
    let target = seen_in(observations, SeenIn::Target).next()?;
    let columns: Vec<_> = (0..source.digests.len())
        .filter(|&column| source.digests[column] != target.digests[column])
        .collect();
    if columns.is_empty() {
        return None;
    }
    Some(Mismatch { kind: DifferenceKind::Different, rows: 1, columns })
}

/// How far these changes move the count of a keyless row, from its lowest to its highest.
///
/// Each end may have seen any number of them, so the two counts may differ by that much.
fn range_of_count(changes: &[&Observation<'_>]) -> i64 {
    let mut count: i64 = 0;
    let mut lowest = 0;
    let mut highest = 0;
    for change in changes {
        count += if change.leaves_row() { 1 } else { -1 };
        lowest = lowest.min(count);
        highest = highest.max(count);
    }
    highest - lowest
}

/// Whether the target has the key as it was after the last applied change or some later one.
///
/// The first `applied_count` of `changes` are known to be in the target.
fn target_has_possible_state(
    observations: &[Observation<'_>],
    changes: &[&Observation<'_>],
    applied_count: usize,
) -> bool {
    let states = &changes[applied_count.saturating_sub(1)..];
    let was_ever_absent = states.iter().any(|state| !state.leaves_row());
    // Only a key that was gone for a time can be read in the target twice, or not at all.
    if seen_in(observations, SeenIn::Target).count() != 1 && !was_ever_absent {
        return false;
    }
    let source = seen_in(observations, SeenIn::Source).next();
    // A cell that no change gives has been the same all along, unless another row took the key.
    let is_constant =
        |column| changes.iter().all(|change| change.leaves_row() && !change.gives(column));
    let cell_agrees = |state: &Observation<'_>, target: &Observation<'_>, column: usize| {
        if state.gives(column) {
            return state.digests[column] == target.digests[column];
        }
        match source {
            Some(source) if is_constant(column) => source.digests[column] == target.digests[column],
            _ => true,
        }
    };
    let row_agrees = |state: &Observation<'_>, target: &Observation<'_>| {
        state.leaves_row()
            && (0..target.digests.len()).all(|column| cell_agrees(state, target, column))
    };
    seen_in(observations, SeenIn::Target)
        .all(|target| states.iter().any(|state| row_agrees(state, target)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observation::NOT_GIVEN;
    use crate::report::DifferenceKind::{Different, Extra, Missing};

    /// A row of two columns, and where it was seen.
    type Row = (SeenIn, [u64; 2]);

    const DECIDE: VerdictRules =
        VerdictRules { keyless: false, applied: 2, changing_rows: ChangingRows::Decide };

    fn judge(rules: &VerdictRules, rows: &[Row]) -> Verdict {
        let encoded: Vec<_> =
            rows.iter().map(|(place, digests)| Observation::encode(*place, digests, &[])).collect();
        let observations: Vec<_> =
            encoded.iter().map(|bytes| Observation::decode(bytes, 2).unwrap()).collect();
        rules.judge(&observations)
    }

    /// A change that sets the first column to its sequence number, and does not give the second.
    fn write(seq: Seq) -> Row {
        (SeenIn::Trail { seq, exists: true }, [seq, NOT_GIVEN])
    }

    fn delete(seq: Seq) -> Row {
        (SeenIn::Trail { seq, exists: false }, [seq, NOT_GIVEN])
    }

    fn differs(kind: DifferenceKind, rows: u64, columns: &[usize]) -> Verdict {
        Verdict::Differs(Mismatch { kind, rows, columns: columns.to_vec() })
    }

    #[test]
    fn a_busy_row_must_be_in_a_state_that_it_has_had_since_the_apply_passed_it() {
        let verdict = |rules: &VerdictRules, in_target: &[[u64; 2]]| {
            let mut rows = vec![(SeenIn::Source, [4, 9])];
            rows.extend(in_target.iter().map(|&row| (SeenIn::Target, row)));
            rows.extend((1..=4).map(write));
            judge(rules, &rows)
        };
        for state in [2, 3, 4] {
            assert_eq!(verdict(&DECIDE, &[[state, 9]]), Verdict::Equal);
        }
        let defer = VerdictRules { changing_rows: ChangingRows::Defer, ..DECIDE };
        assert_eq!(verdict(&defer, &[[1, 9]]), Verdict::InFlight);
        assert_eq!(verdict(&DECIDE, &[[1, 9]]), differs(Different, 1, &[0]));
        assert_eq!(verdict(&DECIDE, &[[3, 8]]), differs(Different, 1, &[0, 1]));
        assert_eq!(verdict(&DECIDE, &[]), differs(Missing, 1, &[]));
        assert_eq!(verdict(&DECIDE, &[[3, 9], [3, 9]]), differs(Extra, 1, &[]));
    }

    #[test]
    fn rows_that_move_to_a_key_in_turn_each_bring_their_own_unchanged_cells() {
        let rows =
            [(SeenIn::Source, [3, 9]), (SeenIn::Target, [1, 8]), write(1), delete(2), write(3)];
        assert_eq!(judge(&VerdictRules { applied: 1, ..DECIDE }, &rows), Verdict::Equal);
    }

    #[test]
    fn the_count_of_a_keyless_row_may_differ_by_as_much_as_it_has_moved() {
        let keyless = VerdictRules { keyless: true, ..DECIDE };
        let verdict = |in_source: usize| {
            let mut rows = vec![(SeenIn::Source, [1, 1]); in_source];
            rows.extend([write(2), write(3), write(4), delete(5)]);
            judge(&keyless, &rows)
        };
        assert_eq!(verdict(2), Verdict::Equal);
        assert_eq!(verdict(3), differs(Missing, 3, &[]));
    }
}
