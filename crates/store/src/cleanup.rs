//! Deletes what no reader needs from the store. Only the trail's owner does that.

use bytes::Bytes;
use chrono::{DateTime, Utc};
use piste_model::{Result, Seq};

use crate::appender::Appender;
use crate::piece::{self, StoredEnd};
use crate::segments::closed_segments;

impl Appender {
    /// Whether the store has closed segments.
    pub fn has_closed_segments(&self) -> bool {
        self.last.header.end.is_some_and(|end| end.oldest_segment < end.segment)
    }

    /// Lists the pieces, and notes if the open segment lacks some.
    pub(crate) async fn check_pieces(&mut self, end: &StoredEnd) -> Result<Vec<u64>> {
        let numbers = self.store.piece_numbers().await?;
        if let Some(&newest) = numbers.last().filter(|&&newest| newest > self.last.number) {
            self.has_own_piece(newest).await?;
        }
        if (end.first_piece..=self.last.number)
            .any(|number| numbers.binary_search(&number).is_err())
        {
            tracing::warn!(
                "{} has lost pieces of segment {}, which is stored again",
                self.store.url(),
                end.segment
            );
            self.broken_segment = Some(end.segment);
        }
        Ok(numbers)
    }

    /// Deletes the pieces of closed segments. Unless it is the `last` cleanup of this run, it leaves
    /// those that were needed at the one before, as a reader may be a moment behind.
    pub async fn delete_old_pieces(&mut self, is_last: bool) -> Result<()> {
        self.finish_pending().await?;
        let Some(end) = self.last.header.end else { return Ok(()) };
        let mut numbers = self.check_pieces(&end).await?;
        let needed = if is_last { end.first_piece } else { self.needed_at_last_cleanup };
        let claims = &self.last.header.claims;
        numbers
            .retain(|&number| number < needed && claims.iter().all(|claim| claim.piece != number));
        self.store.bucket.delete(numbers.into_iter().map(piece::key).collect()).await?;
        self.needed_at_last_cleanup = end.first_piece;
        Ok(())
    }

    /// Deletes the void segments. With a `limit`, it also deletes those that hold nothing after its
    /// sequence number, and were closed before its time.
    pub async fn delete_segments(&mut self, limit: Option<(Seq, DateTime<Utc>)>) -> Result<()> {
        self.finish_pending().await?;
        let Some(end) = self.last.header.end else { return Ok(()) };
        let mut listed = self.store.segments_from(0).await?;
        let claims = self.last.header.claims.clone();
        // A segment ends where the next starts, and was closed when the next was created.
        let closed = closed_segments(&listed, &claims, &end);
        let starts =
            closed.values().map(|segment| (segment.number, segment.first_seq, segment.created));
        let can_be_oldest = |&(_, first_seq, created): &(u64, Seq, DateTime<Utc>)| {
            limit.is_some_and(|(through, closed_before)| {
                first_seq <= through + 1 && created <= closed_before
            })
        };
        let oldest = starts
            .chain([(end.segment, end.first_seq, end.created)])
            .take_while(can_be_oldest)
            .last();
        let oldest_segment = oldest.map_or(end.oldest_segment, |(number, ..)| number);
        if oldest_segment > end.oldest_segment {
            // Readers learn of it first, and a capture that was displaced gets no further.
            self.add_piece(StoredEnd { oldest_segment, ..end }, Bytes::new(), true).await?;
        }
        listed.retain(|segment| segment.number < oldest_segment || segment.is_void(&claims));
        self.store.bucket.delete(listed.iter().map(|segment| segment.key()).collect()).await
    }
}
