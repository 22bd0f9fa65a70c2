//! Proves that the server's log contains what the trail holds. No I/O.
//!
//! A slot is confirmed only for positions that the trail has, and a restore or a failover takes
//! the slot back with the rest of the server. So the two histories agree up to the slot's position.
//! The stream starts there, and runs over the part that the trail has already. If the last
//! transaction in that part is the trail's last, at the same place and the same microsecond, then
//! the server has all that the trail has, and nothing that the trail lacks.

use piste_connector::ReadPosition;
use piste_model::{Position, SourcePoint};

/// The part of the stream that the trail has already, from the slot's position to the trail's end.
pub(super) struct Overlap {
    /// The slot's position. The server sends no transaction up to here.
    start: Position,
    /// The trail's last transaction. Absent in a trail that an earlier release has written.
    expected: Option<SourcePoint>,
    /// For such a trail: its last change, until that has come by.
    awaited_change: Option<Position>,
    last_seen: Option<SourcePoint>,
}

impl Overlap {
    pub(super) fn new(start: Position, trail: &ReadPosition) -> Self {
        let awaited_change = trail.last_change.clone().filter(|change| *change > start);
        Self { start, expected: trail.last_commit.clone(), awaited_change, last_seen: None }
    }

    /// Notes a transaction that is not empty, and not beyond the trail's end.
    pub(super) fn note_commit(&mut self, commit: SourcePoint) {
        if self.awaited_change.as_ref() == Some(&commit.position) {
            self.awaited_change = None;
        }
        self.last_seen = Some(commit);
    }

    /// Once the stream has reached the trail's end: how the two histories differ, if they do.
    pub(super) fn difference(&self) -> Option<String> {
        let lacks =
            |position| format!("it lacks the transaction at {position}, which the trail has");
        let Some(trail_last) = &self.expected else {
            return self.awaited_change.as_ref().map(lacks);
        };
        // If the slot is past the trail's last transaction, the stream should have had none.
        let expected = (trail_last.position > self.start).then_some(trail_last);
        let seen = self.last_seen.as_ref();
        if seen == expected {
            return None;
        }
        if let Some(expected) = expected
            && seen.is_none_or(|seen| seen.position <= expected.position)
        {
            return Some(lacks(&expected.position));
        }
        Some(format!("it has a transaction at {}, which the trail lacks", seen?.position))
    }
}

#[cfg(test)]
mod tests {
    use chrono::DateTime;

    use super::*;
    use crate::source::lsn::to_position;

    fn commit(lsn: u64, micros: i64) -> SourcePoint {
        SourcePoint {
            position: to_position(lsn),
            time: DateTime::from_timestamp_micros(micros).unwrap(),
        }
    }

    fn differs(slot: u64, trail: &ReadPosition, sent: &[SourcePoint]) -> bool {
        let mut overlap = Overlap::new(to_position(slot), trail);
        for commit in sent {
            overlap.note_commit(commit.clone());
        }
        overlap.difference().is_some()
    }

    #[test]
    fn only_the_same_last_transaction_proves_the_history() {
        let trail = ReadPosition { last_commit: Some(commit(20, 2)), ..ReadPosition::default() };
        assert!(!differs(5, &trail, &[commit(10, 1), commit(20, 2)]));
        assert!(differs(5, &trail, &[commit(10, 1)]), "it is missing");
        assert!(differs(5, &trail, &[commit(20, 3)]), "another is in its place");
        assert!(differs(5, &trail, &[commit(20, 2), commit(30, 3)]), "one more follows it");
        assert!(!differs(20, &trail, &[]));
        assert!(differs(20, &trail, &[commit(30, 3)]), "the trail was idle there");
    }

    #[test]
    fn an_older_trail_is_checked_by_its_last_change() {
        let trail = ReadPosition { last_change: Some(to_position(20)), ..ReadPosition::default() };
        assert!(!differs(5, &trail, &[commit(20, 2), commit(30, 3)]));
        assert!(differs(5, &trail, &[commit(30, 3)]));
        assert!(!differs(20, &trail, &[]));
    }
}
