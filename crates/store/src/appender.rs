//! Copies a capture's trail to the store, for as long as no other capture claims that.

use bytes::Bytes;
use piste_model::{Error, Result, Seq};
use piste_trail::{End, Trail};

use crate::piece::{Header, Piece, StoredEnd};
use crate::segments::StoredSegment;
use crate::store::Store;

/// The code of the error of a capture that another has taken over from.
pub const DISPLACED: &str = "displaced";

/// A long backlog gets a piece after about so many segments, which readers can then start on.
const SEGMENTS_PER_PIECE: u64 = 4;
/// A reader that starts fetches all the open segment's pieces, so that is closed at this many.
const MAX_PIECES_PER_SEGMENT: u64 = 256;

/// The owner's way to write to a store. After an error any method may be called again.
pub struct Appender {
    pub(crate) store: Store,
    pub(crate) trail: Trail,
    /// The last piece in the store.
    pub(crate) last: Piece,
    /// A piece that may or may not have been created. No other content may get its number.
    pending: Option<Piece>,
    /// The segments before this one have been uploaded, though no piece may say so yet.
    uploaded_before: u64,
    /// The open segment, if the store has lost some of its pieces.
    pub(crate) broken_segment: Option<u64>,
    /// The first piece of the segment that was open at the last cleanup.
    pub(crate) needed_at_last_cleanup: u64,
}

impl Appender {
    pub(crate) fn new(store: Store, trail: Trail, claim: Piece) -> Self {
        Self {
            store,
            trail,
            last: claim,
            pending: None,
            uploaded_before: 0,
            broken_segment: None,
            needed_at_last_cleanup: 0,
        }
    }

    /// How far the store has the trail.
    pub fn stored_end(&self) -> Option<End> {
        self.last.header.end.map(|end| end.in_trail())
    }

    /// The store's open segment, if the capture should go on in a new one.
    pub fn segment_to_close(&self) -> Option<u64> {
        let end = self.last.header.end?;
        let has_many_pieces = self.last.number - end.first_piece >= MAX_PIECES_PER_SEGMENT;
        (has_many_pieces || self.broken_segment == Some(end.segment)).then_some(end.segment)
    }

    /// Stores more of the trail, and at most all that is durable on disk. No record after
    /// `last_needed` says more than how far an idle source has been read.
    pub async fn append(&mut self, last_needed: Seq) -> Result<()> {
        self.finish_pending().await?;
        let Some(durable) = self.trail.end()? else { return Ok(()) };
        let stored = self.last.header.end;
        if stored.is_some_and(|stored| stored.in_trail().file_position() >= durable.file_position())
        {
            return Ok(());
        }
        let (first, oldest_segment) = match stored {
            Some(stored) => (stored.segment, stored.oldest_segment),
            None => {
                let oldest = self
                    .trail
                    .segments(&durable)?
                    .first()
                    .map_or(durable.segment, |oldest| oldest.number);
                (oldest, oldest)
            }
        };
        let end = self.trail.first_end_from(first + SEGMENTS_PER_PIECE, &durable)?;
        for number in first.max(self.uploaded_before)..end.segment {
            self.upload_segment(number).await?;
            self.uploaded_before = number + 1;
        }

        let earlier = stored.filter(|stored| stored.segment == end.segment);
        let bytes = self
            .trail
            .segment_bytes(end.segment, earlier.map_or(0, |earlier| earlier.offset)..end.offset)?;
        let info = self.trail.segment(end.segment)?;
        let new_end = StoredEnd {
            trail: end.trail,
            seq: end.seq,
            segment: end.segment,
            first_seq: info.first_seq,
            created: info.created,
            offset: end.offset,
            checksum: earlier
                .map_or_else(|| crc32fast::hash(&bytes), |earlier| earlier.checksum_with(&bytes)),
            first_piece: earlier.map_or(self.last.number + 1, |earlier| earlier.first_piece),
            oldest_segment,
        };
        let is_idle = stored.is_some_and(|stored| stored.seq >= last_needed);
        self.add_piece(new_end, bytes.into(), is_idle).await
    }

    async fn upload_segment(&self, number: u64) -> Result<()> {
        let info = self.trail.segment(number)?;
        let bytes = self.trail.segment_size(number)?.unwrap_or(0);
        let segment = StoredSegment {
            number,
            claim: self.claim()?,
            first_seq: info.first_seq,
            created: info.created,
            bytes,
        };
        let key = segment.key();
        let object =
            self.store.envelope.seal(&key, &[&self.trail.segment_bytes(number, 0..bytes)?])?;
        self.store.bucket.put(&key, object).await
    }

    /// The number of the piece with which this capture has claimed the trail.
    pub(crate) fn claim(&self) -> Result<u64> {
        let own = self.last.header.claims.last();
        own.map(|claim| claim.piece).ok_or_else(|| Error::internal("a piece has no claim"))
    }

    pub(crate) async fn add_piece(
        &mut self,
        end: StoredEnd,
        bytes: Bytes,
        idle: bool,
    ) -> Result<()> {
        let header = Header { idle, end: Some(end), ..self.last.header.clone() };
        self.pending = Some(Piece { number: self.last.number + 1, header, bytes });
        self.finish_pending().await
    }

    pub(crate) async fn finish_pending(&mut self) -> Result<()> {
        let Some(piece) = &self.pending else { return Ok(()) };
        if !self.store.create_piece(piece).await? && !self.has_own_piece(piece.number).await? {
            return Err(self.store.moved_on());
        }
        self.last = Piece { bytes: Bytes::new(), ..piece.clone() };
        self.pending = None;
        Ok(())
    }

    /// Fails if another capture has taken over. One that writes nothing would not notice that.
    pub async fn check_ownership(&mut self) -> Result<()> {
        self.finish_pending().await?;
        self.has_own_piece(self.last.number + 1).await.map(drop)
    }

    /// Whether there is a piece of this number. It fails if that is another capture's.
    pub(crate) async fn has_own_piece(&self, number: u64) -> Result<bool> {
        let other = match self.store.piece(number).await {
            Ok(None) => return Ok(false),
            Ok(Some(piece)) if piece.header.owner == self.last.header.owner => return Ok(true),
            Ok(Some(piece)) => format!("a capture on {}", piece.header.host),
            // This capture can read all that it has written.
            Err(error) if error.has_code(crate::UNSUITABLE) => "another capture".to_owned(),
            Err(error) => return Err(error),
        };
        Err(Error::config(format!("{other} has taken over the trail in {}", self.store.url()))
            .advice("Start this one again only if it is to take the trail back")
            .with_code(DISPLACED))
    }
}
