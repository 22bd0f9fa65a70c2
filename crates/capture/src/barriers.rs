//! Work that waits until all that was committed at some moment is in the trail, new tables too.
//!
//! A barrier is a watermark, followed by one whole round of table discovery that began after the
//! watermark arrived.

use piste_home::RequestKind;
use piste_model::Position;
use uuid::Uuid;

use crate::loads::LoadFailure;

/// What waits behind a barrier.
pub(crate) enum Waiter {
    /// The end of a run with `--once`.
    Once,
    /// The last step of `--once`: what the source has written to its own log is to be read and
    /// confirmed too. This needs no table discovery, so it ends with its watermark.
    LastConfirmation,
    /// An operator's request.
    Request { id: Uuid, kind: RequestKind },
    /// A load has failed. That stands unless its table's definition turns out to have changed.
    FailedLoad(LoadFailure),
}

/// What a barrier waits for next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaiting {
    Watermark(Uuid),
    DiscoveryStart,
    DiscoveryEnd,
}

struct Barrier {
    awaiting: Awaiting,
    waiter: Waiter,
}

/// The barriers that have not been passed, oldest first.
#[derive(Default)]
pub(crate) struct Barriers(Vec<Barrier>);

impl Barriers {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a barrier for a watermark that has just been committed.
    pub(crate) fn add(&mut self, watermark: Uuid, waiter: Waiter) {
        self.0.push(Barrier { awaiting: Awaiting::Watermark(watermark), waiter });
    }

    /// Notes the watermarks that have arrived. Returns how many barriers now need a round of table
    /// discovery because of them.
    pub(crate) fn note_watermarks(&mut self, arrived: &[(Uuid, Position)]) -> usize {
        let has_arrived = |barrier: &Barrier| {
            arrived.iter().any(|&(id, _)| barrier.awaiting == Awaiting::Watermark(id))
        };
        self.0.retain(|barrier| {
            let ends_with_watermark = matches!(barrier.waiter, Waiter::LastConfirmation);
            !(ends_with_watermark && has_arrived(barrier))
        });
        let mut advanced = 0;
        for barrier in &mut self.0 {
            if has_arrived(barrier) {
                barrier.awaiting = Awaiting::DiscoveryStart;
                advanced += 1;
            }
        }
        advanced
    }

    /// Notes that a round of table discovery has begun.
    pub(crate) fn note_discovery_start(&mut self) {
        for barrier in &mut self.0 {
            if barrier.awaiting == Awaiting::DiscoveryStart {
                barrier.awaiting = Awaiting::DiscoveryEnd;
            }
        }
    }

    /// Once a round of table discovery has ended: removes the barriers that waited for that.
    pub(crate) fn take_passed(&mut self) -> Vec<Waiter> {
        let passed = self.0.extract_if(.., |barrier| barrier.awaiting == Awaiting::DiscoveryEnd);
        passed.map(|barrier| barrier.waiter).collect()
    }

    /// Removes the barriers of releases, whatever they wait for.
    pub(crate) fn take_releases(&mut self) -> Vec<Waiter> {
        let is_release = |barrier: &mut Barrier| {
            matches!(barrier.waiter, Waiter::Request { kind: RequestKind::Release { .. }, .. })
        };
        self.0.extract_if(.., is_release).map(|barrier| barrier.waiter).collect()
    }

    /// Whether some barrier's watermark has arrived, and no round has begun since.
    pub(crate) fn need_discovery(&self) -> bool {
        self.0.iter().any(|barrier| barrier.awaiting == Awaiting::DiscoveryStart)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WATERMARK: Uuid = Uuid::from_u128(1);

    #[test]
    fn a_round_that_began_before_the_watermark_does_not_count() {
        let mut barriers = Barriers::default();
        barriers.add(WATERMARK, Waiter::Once);
        barriers.note_discovery_start();
        assert_eq!(barriers.note_watermarks(&[(WATERMARK, Position::default())]), 1);
        assert!(barriers.take_passed().is_empty());
        assert!(barriers.need_discovery());

        barriers.note_discovery_start();
        assert_eq!(barriers.take_passed().len(), 1);
        assert!(barriers.is_empty());
    }

    #[test]
    fn the_last_confirmation_needs_only_its_own_watermark() {
        let mut barriers = Barriers::default();
        barriers.add(WATERMARK, Waiter::LastConfirmation);
        barriers.note_watermarks(&[(Uuid::from_u128(2), Position::default())]);
        assert!(!barriers.is_empty());

        assert_eq!(barriers.note_watermarks(&[(WATERMARK, Position::default())]), 0);
        assert!(barriers.is_empty());
    }
}
