//! Gives each transaction of a trail a time that is later than that of the one before it.
//!
//! A source's own commit times can be equal, and can even fall. History needs times that order
//! the transactions, so each is its commit time or else a microsecond after the last.

use chrono::{DateTime, SubsecRound, TimeDelta, Utc};
use serde::{Deserialize, Serialize};

use crate::{Position, Seq, SourcePoint};

/// The clock as the records of a trail so far have left it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommitClock {
    /// The last time that was given out.
    time: DateTime<Utc>,
    /// The last transaction, which may go on in the next record.
    transaction: Option<Position>,
    /// The source's latest position, with its own time.
    point: SourcePoint,
}

/// A place in the trail with its time, for something that no source transaction has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Moment {
    pub seq: Seq,
    #[serde(flatten)]
    pub point: SourcePoint,
}

impl CommitClock {
    /// Takes in a transaction, or a further part of the last one, and returns its time.
    pub fn commit(&mut self, commit: &SourcePoint) -> DateTime<Utc> {
        if self.transaction.as_ref() != Some(&commit.position) {
            self.point.clone_from(commit);
            self.transaction.get_or_insert_default().clone_from(&commit.position);
            self.tick();
        }
        self.time
    }

    /// Notes that the source has been read this far. No time is given out.
    pub fn pass(&mut self, point: &SourcePoint) {
        self.point.clone_from(point);
    }

    /// Gives out a time of its own to something that happens between two transactions.
    pub fn tick(&mut self) {
        self.time = self.point.time.trunc_subsecs(6).max(self.time + TimeDelta::microseconds(1));
    }

    /// The last time that was given out, for the record with this number.
    pub fn moment(&self, seq: Seq) -> Moment {
        Moment {
            seq,
            point: SourcePoint { position: self.point.position.clone(), time: self.time },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_rise_with_each_transaction_and_are_the_sources_where_they_can_be() {
        let mut clock = CommitClock::default();
        let mut commit = |position: u8, micros| {
            let time = DateTime::from_timestamp_micros(micros).unwrap();
            clock
                .commit(&SourcePoint { position: Position(vec![position]), time })
                .timestamp_micros()
        };
        let commits = [(1, 100), (1, 100), (2, 100), (3, 90), (4, 200)];
        assert_eq!(
            commits.map(|(position, time)| commit(position, time)),
            [100, 100, 101, 102, 200]
        );
    }
}
