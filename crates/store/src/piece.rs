//! A piece: the next bytes of the trail's open segment, and what the store holds up to there.

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::{StreamExt, TryStreamExt, stream};
use piste_model::{Error, Result, Seq};
use piste_trail::End;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::claim::CaptureIdentity;
use crate::store::{Store, UNSUITABLE};

pub(crate) const FOLDER: &str = "pieces";
const READS_AT_ONCE: usize = 16;
const DAMAGE_ADVICE: &str = "Delete what is left of that object. A capture that still has its disk \
     then stores the segment whole. Otherwise restore the object, or delete the store's folder and \
     run piste recover with reload=1";

/// What a piece says besides its bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Header {
    /// Drawn by each start of a capture.
    pub(crate) owner: Uuid,
    pub(crate) host: String,
    pub(crate) capture: CaptureIdentity,
    /// The latest claims, ending with the owner's.
    pub(crate) claims: Vec<Claim>,
    /// It brings no change, so readers need not look for more at once.
    pub(crate) idle: bool,
    /// `None` until the first of the trail is stored.
    pub(crate) end: Option<StoredEnd>,
}

/// The start of one capture's time as the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) piece: u64,
    /// The segment that was open then, or zero.
    pub(crate) segment: u64,
}

/// How far the stored trail goes. That is always between two transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StoredEnd {
    pub(crate) trail: Uuid,
    pub(crate) seq: Seq,
    /// The open segment, and what its own header says.
    pub(crate) segment: u64,
    pub(crate) first_seq: Seq,
    pub(crate) created: DateTime<Utc>,
    /// Its size so far, and the checksum of all those bytes.
    pub(crate) offset: u64,
    pub(crate) checksum: u32,
    /// The piece that has its first bytes.
    pub(crate) first_piece: u64,
    /// The segments before this one may have been deleted.
    pub(crate) oldest_segment: u64,
}

impl StoredEnd {
    pub(crate) fn in_trail(&self) -> End {
        End { trail: self.trail, segment: self.segment, offset: self.offset, seq: self.seq }
    }

    /// The checksum of the open segment, once these bytes follow.
    pub(crate) fn checksum_with(&self, bytes: &[u8]) -> u32 {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.checksum);
        hasher.update(bytes);
        hasher.finalize()
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub(crate) number: u64,
    pub(crate) header: Header,
    /// They end at the header's offset. A claim has none.
    pub(crate) bytes: Bytes,
}

pub(crate) fn key(number: u64) -> String {
    format!("{FOLDER}/{number:020}")
}

impl Store {
    /// The numbers of the pieces, rising.
    pub(crate) async fn piece_numbers(&self) -> Result<Vec<u64>> {
        Ok(self
            .list(FOLDER, "")
            .await?
            .iter()
            .filter_map(|object| object.name.parse().ok())
            .collect())
    }

    pub(crate) async fn piece(&self, number: u64) -> Result<Option<Piece>> {
        let Some(content) = self.read(&key(number), DAMAGE_ADVICE).await? else { return Ok(None) };
        let parts = content
            .split_first_chunk()
            .and_then(|(length, rest)| rest.split_at_checked(u32::from_le_bytes(*length) as usize));
        let (json, bytes) = parts.ok_or_else(|| self.damaged_piece(number, "it is cut short"))?;
        let header =
            serde_json::from_slice(json).map_err(|cause| self.damaged_piece(number, cause))?;
        Ok(Some(Piece { number, header, bytes: content.slice_ref(bytes) }))
    }

    /// The piece with the highest number. `None` if no capture has claimed the store.
    pub(crate) async fn last_piece(&self) -> Result<Option<Piece>> {
        let Some(&number) = self.piece_numbers().await?.last() else { return Ok(None) };
        self.piece(number).await?.map(Some).ok_or_else(|| self.moved_on())
    }

    /// Returns false if there is a piece of that number.
    pub(crate) async fn create_piece(&self, piece: &Piece) -> Result<bool> {
        let key = key(piece.number);
        let json = serde_json::to_vec(&piece.header).map_err(Error::internal)?;
        let length = (json.len() as u32).to_le_bytes();
        self.bucket.create(&key, self.envelope.seal(&key, &[&length, &json, &piece.bytes])?).await
    }

    /// The bytes of these pieces, and then of `last`. They belong to the segment that it ends in.
    pub(crate) async fn bytes_through(&self, first: u64, last: &Piece) -> Result<Vec<u8>> {
        let read = |number| async move { Ok::<_, Error>((number, self.piece(number).await?)) };
        let mut pieces = stream::iter(first..last.number).map(read).buffered(READS_AT_ONCE);
        let mut bytes = Vec::new();
        while let Some((number, piece)) = pieces.try_next().await? {
            match piece {
                Some(piece) => bytes.extend_from_slice(&piece.bytes),
                None => return Err(self.explain_missing(number).await?),
            }
        }
        bytes.extend_from_slice(&last.bytes);
        Ok(bytes)
    }

    /// The open segment, as far as `last` has it.
    pub(crate) async fn open_segment(&self, last: &Piece, end: &StoredEnd) -> Result<Vec<u8>> {
        let bytes = self.bytes_through(end.first_piece, last).await?;
        if bytes.len() as u64 != end.offset || crc32fast::hash(&bytes) != end.checksum {
            return Err(
                self.damaged_piece(last.number, "it does not continue the pieces before it")
            );
        }
        Ok(bytes)
    }

    /// The error for a piece that is not there. Cleanup deletes those of a closed segment.
    async fn explain_missing(&self, number: u64) -> Result<Error> {
        let end = self.last_piece().await?.and_then(|last| last.header.end);
        Ok(match end {
            Some(end) if end.first_piece > number => self.moved_on(),
            _ => self.damaged_piece(number, "it is missing"),
        })
    }

    pub(crate) fn moved_on(&self) -> Error {
        Error::transient(format!("the store {} has changed while it was read", self.url()))
    }

    pub(crate) fn damaged_piece(&self, number: u64, problem: impl std::fmt::Display) -> Error {
        self.damaged(&key(number), problem, DAMAGE_ADVICE)
    }

    /// The name of the capture that has claimed the store, if one has.
    pub async fn capture_name(&self) -> Result<Option<String>> {
        Ok(self.last_piece().await?.map(|last| last.header.capture.name))
    }

    /// Fails if a capture of another name has claimed the store.
    pub async fn require_capture_name(&self, name: &str) -> Result<()> {
        self.capture_name().await?.map_or(Ok(()), |stored| self.check_names(&stored, name))
    }

    pub(crate) fn check_names(&self, stored: &str, wanted: &str) -> Result<()> {
        if stored.eq_ignore_ascii_case(wanted) {
            return Ok(());
        }
        let problem = format!(
            "the store {} has the trail of the capture {stored}, and not of {wanted}",
            self.url()
        );
        Err(Error::config(problem).with_code(UNSUITABLE))
    }

    /// How far the stored trail goes. `None` if there is none.
    pub async fn end(&self) -> Result<Option<End>> {
        Ok(self.last_piece().await?.and_then(|last| last.header.end).map(|end| end.in_trail()))
    }
}
