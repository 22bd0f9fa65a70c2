//! Makes a capture the one that writes a store's trail, and brings its disk in line with that.

use bytes::Bytes;
use piste_home::{Settings, host_name};
use piste_model::{Error, Result};
use piste_trail::Trail;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::appender::Appender;
use crate::piece::{Claim, Header, Piece, StoredEnd};
use crate::store::{Store, UNSUITABLE};

/// So many claims are listed in each piece, and are never deleted. A displaced capture that has
/// long been silent must still find its next number taken.
const KEPT_CLAIMS: usize = 100;
/// A capture that is writing takes the next number a few times a second, so it may win a few times.
const MAX_TRIES: usize = 50;

/// What two captures must have in common for one to take over from the other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaptureIdentity {
    pub(crate) name: String,
    /// As in [`Settings::database_identity`].
    database: String,
    /// The operator has said that another address in the store is that of the same database.
    #[serde(skip)]
    accepts_other_address: bool,
}

impl CaptureIdentity {
    pub fn of(settings: &Settings) -> Result<Self> {
        Ok(Self {
            name: settings.resolved("name")?.ok_or_else(|| Error::config("name is not set"))?,
            database: settings.database_identity()?,
            accepts_other_address: settings.is_on("trailtakeover"),
        })
    }
}

impl Store {
    /// Fails if this capture, with this trail on its disk, must not take the store over.
    pub async fn check_claim(&self, capture: &CaptureIdentity, trail: &Trail) -> Result<()> {
        self.check_conditional_writes().await?;
        self.piece_to_follow(capture, trail).await.map(drop)
    }

    async fn piece_to_follow(
        &self,
        capture: &CaptureIdentity,
        trail: &Trail,
    ) -> Result<Option<Piece>> {
        let Some(last) = self.last_piece().await? else {
            if !self.segments_from(0).await?.is_empty() && self.piece_numbers().await?.is_empty() {
                return Err(self.damaged(
                    crate::piece::FOLDER,
                    "all are missing",
                    "Restore them, or delete the store's folder",
                ));
            }
            return Ok(None);
        };
        self.check_may_follow(&last.header, capture, trail)?;
        Ok(Some(last))
    }

    fn check_may_follow(
        &self,
        last: &Header,
        capture: &CaptureIdentity,
        trail: &Trail,
    ) -> Result<()> {
        let url = self.url();
        let unsuitable = |problem: String| Err(Error::config(problem).with_code(UNSUITABLE));
        let (name, database) = (&last.capture.name, &last.capture.database);
        let ends = last.end.zip(trail.end()?);
        let has_same_trail = ends.is_some_and(|(stored, own)| stored.trail == own.trail);
        // A copy of the source has the same name and identity, so only its address tells it apart.
        let is_same_source =
            *database == capture.database || capture.accepts_other_address || has_same_trail;
        let is_same_name = name.eq_ignore_ascii_case(&capture.name);
        if !is_same_name || !is_same_source {
            let way_in = if is_same_name {
                ". If that is this very database under another address, add trailtakeover=1"
            } else {
                ""
            };
            return unsuitable(format!(
                "the store {url} belongs to the capture {name} of {database}, and this is {} of {}. \
                 Give each capture a folder of its own in trailstore{way_in}",
                capture.name, capture.database
            ));
        }
        if let Some((_, own)) = ends
            && !has_same_trail
            && trail.state(&own)?.source.is_some()
        {
            return unsuitable(format!(
                "the store {url} has another trail than this capture's disk. To go on with the \
                 store's, move {} away. To go on with the disk's, give trailstore an empty folder",
                trail.directory().display()
            ));
        }
        Ok(())
    }

    /// Takes the trail over from whichever capture has it. `owner` is the same for each try of one
    /// process. [`Appender::restore_disk`] comes next.
    pub async fn claim(
        &self,
        capture: &CaptureIdentity,
        owner: Uuid,
        trail: &Trail,
    ) -> Result<Appender> {
        self.check_conditional_writes().await?;
        let mut last = self.piece_to_follow(capture, trail).await?;
        for _ in 0..MAX_TRIES {
            // A try that was reported as failed has succeeded.
            if let Some(own) = last.take_if(|last| last.header.owner == owner) {
                return Ok(Appender::new(self.clone(), trail.clone(), own));
            }
            let claim = claim_after(last.as_ref(), capture, owner);
            let other = if self.create_piece(&claim).await? {
                Some(claim)
            } else {
                self.piece(claim.number).await?
            };
            let other = other.ok_or_else(|| self.moved_on())?;
            self.check_may_follow(&other.header, capture, trail)?;
            last = Some(other);
        }
        Err(Error::transient(format!("another capture keeps writing to {} first", self.url())))
    }
}

fn claim_after(last: Option<&Piece>, capture: &CaptureIdentity, owner: Uuid) -> Piece {
    let number = last.map_or(1, |last| last.number + 1);
    let end = last.and_then(|last| last.header.end);
    let mut claims = last.map(|last| last.header.claims.clone()).unwrap_or_default();
    claims.push(Claim { piece: number, segment: end.map_or(0, |end| end.segment) });
    claims.drain(..claims.len().saturating_sub(KEPT_CLAIMS));
    let header =
        Header { owner, host: host_name(), capture: capture.clone(), claims, idle: false, end };
    Piece { number, header, bytes: Bytes::new() }
}

impl Appender {
    /// Replaces the trail on disk with the store's open segment, unless it continues the store's.
    /// Nothing may be writing it.
    pub async fn restore_disk(&mut self) -> Result<()> {
        let Some(stored) = self.last.header.end else { return Ok(()) };
        if self.disk_continues(&stored)? {
            return self.check_pieces(&stored).await.map(drop);
        }
        let segment = self.store.open_segment(&self.last, &stored).await?;
        tracing::info!(
            "going on from the trail in {}, after sequence number {}",
            self.store.url(),
            stored.seq
        );
        Ok(self.trail.restore(&stored.in_trail(), &segment)?)
    }

    /// A segment opens with the time of its creation and the sum of all records before it. So two
    /// trails with the same open segment have the same history.
    fn disk_continues(&self, stored: &StoredEnd) -> Result<bool> {
        let Some(end) = self.trail.end()? else { return Ok(false) };
        let is_long_enough = end.trail == stored.trail
            && end.file_position() >= stored.in_trail().file_position()
            && self.trail.segment_size(stored.segment)? >= Some(stored.offset);
        Ok(is_long_enough
            && crc32fast::hash(&self.trail.segment_bytes(stored.segment, 0..stored.offset)?)
                == stored.checksum)
    }
}
