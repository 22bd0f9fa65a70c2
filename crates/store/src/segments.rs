//! Closed segments in the store, whose names say all that is needed to find a place in them.

use std::collections::BTreeMap;

use bytes::Bytes;
use chrono::{DateTime, Utc};
use piste_model::{Result, Seq};
use piste_trail::DAMAGED_SEGMENT_ADVICE;

use crate::bucket::Listed;
use crate::piece::{Claim, StoredEnd};
use crate::store::Store;

pub(crate) const FOLDER: &str = "segments";

/// A segment's object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoredSegment {
    pub(crate) number: u64,
    /// The piece with which the capture that has stored it claimed the trail.
    pub(crate) claim: u64,
    pub(crate) first_seq: Seq,
    pub(crate) created: DateTime<Utc>,
    pub(crate) bytes: u64,
}

impl StoredSegment {
    pub(crate) fn key(&self) -> String {
        let Self { number, claim, first_seq, created, .. } = self;
        format!("{FOLDER}/{number:010}_{claim}_{first_seq}_{}", created.timestamp_micros())
    }

    fn parse(object: &Listed) -> Option<Self> {
        let [number, claim, first_seq, created] = object.name.split('_').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            number: number.parse().ok()?,
            claim: claim.parse().ok()?,
            first_seq: first_seq.parse().ok()?,
            created: DateTime::from_timestamp_micros(created.parse().ok()?)?,
            bytes: object.bytes,
        })
    }

    /// Whether its capture was displaced before any piece went past it. Then it is no part of the
    /// trail, and the next capture writes that segment anew.
    pub(crate) fn is_void(&self, claims: &[Claim]) -> bool {
        claims.iter().any(|later| later.piece > self.claim && later.segment <= self.number)
    }
}

/// Picks the closed segments of the trail out of a listing.
pub(crate) fn closed_segments(
    listed: &[StoredSegment],
    claims: &[Claim],
    end: &StoredEnd,
) -> BTreeMap<u64, StoredSegment> {
    let mut closed = listed.to_vec();
    closed.retain(|segment| {
        (end.oldest_segment..end.segment).contains(&segment.number) && !segment.is_void(claims)
    });
    // Of two, the later capture's counts, also where its claim is no longer listed.
    closed.sort_by_key(|segment| segment.claim);
    closed.into_iter().map(|segment| (segment.number, segment)).collect()
}

impl Store {
    /// The segments' objects from this number on, void ones included.
    pub(crate) async fn segments_from(&self, number: u64) -> Result<Vec<StoredSegment>> {
        let objects = self.list(FOLDER, &format!("{number:010}")).await?;
        Ok(objects.iter().filter_map(StoredSegment::parse).collect())
    }

    pub(crate) async fn segment(&self, segment: &StoredSegment) -> Result<Option<Bytes>> {
        self.read(&segment.key(), DAMAGED_SEGMENT_ADVICE).await
    }
}

#[cfg(test)]
#[test]
fn a_displaced_captures_segment_never_stands_in_for_a_missing_one() {
    let segment = |number, claim| StoredSegment {
        number,
        claim,
        first_seq: 1,
        created: DateTime::UNIX_EPOCH,
        bytes: 0,
    };
    let claims = [Claim { piece: 1, segment: 0 }, Claim { piece: 9, segment: 2 }];
    let end = StoredEnd {
        trail: uuid::Uuid::nil(),
        seq: 0,
        segment: 4,
        first_seq: 0,
        created: DateTime::UNIX_EPOCH,
        offset: 0,
        checksum: 0,
        first_piece: 0,
        oldest_segment: 1,
    };
    let listed = [segment(1, 1), segment(2, 9), segment(2, 1), segment(3, 1), segment(4, 9)];
    let closed: Vec<_> = closed_segments(&listed, &claims, &end).into_values().collect();
    assert_eq!(closed, [segment(1, 1), segment(2, 9)]);
}
