//! Reads a store's pieces in order, and so keeps a mirror's end up to date.

use std::sync::Arc;

use piste_home::Home;
use piste_model::{Error, Result};

use crate::mirror::{StoreMirror, new_file, write_at};
use crate::piece::{Header, Piece, StoredEnd};
use crate::segments::closed_segments;
use crate::store::Store;

/// After an error any method may be called again.
pub(crate) struct Follower {
    pub(crate) mirror: Arc<StoreMirror>,
    /// The last piece that the mirror has.
    number: u64,
}

impl Follower {
    /// Starts at the store's last piece. Also returns the name of its capture. `None` if the store
    /// has no trail.
    pub(crate) async fn start(
        store: &Store,
        home: &Home,
        cache_bytes: u64,
    ) -> Result<Option<(Self, String)>> {
        let Some(last) = store.last_piece().await? else { return Ok(None) };
        let Some(end) = last.header.end else { return Ok(None) };
        let open = new_file(home, &store.open_segment(&last, &end).await?)?;
        let listed = if end.oldest_segment < end.segment {
            store.segments_from(end.oldest_segment).await?
        } else {
            Vec::new()
        };
        let closed = closed_segments(&listed, &last.header.claims, &end);
        let mirror =
            Arc::new(StoreMirror::new(store.clone(), home.clone(), cache_bytes, end, open, closed));
        Ok(Some((Self { mirror, number: last.number }, last.header.capture.name)))
    }

    /// Takes the next piece, if there is one, and returns its header. That is one cheap request, but it
    /// cannot tell a piece that is still to come from one that is gone.
    pub(crate) async fn take_next(&mut self) -> Result<Option<Header>> {
        let Some(piece) = self.mirror.store.piece(self.number + 1).await? else { return Ok(None) };
        self.go_to(&piece).await?;
        Ok(Some(piece.header))
    }

    /// Lists the pieces, and goes to the last.
    pub(crate) async fn catch_up(&mut self) -> Result<()> {
        let store = &self.mirror.store;
        let Some(&number) = store.piece_numbers().await?.last() else {
            return Err(self.went_back());
        };
        if number == self.number {
            return Ok(());
        }
        let piece = store.piece(number).await?.ok_or_else(|| store.moved_on())?;
        self.go_to(&piece).await
    }

    fn went_back(&self) -> Error {
        Error::transient(format!(
            "the store {} has less of the trail than it had",
            self.mirror.store.url()
        ))
    }

    fn forked(&self) -> Error {
        Error::data(format!("the trail in {} was replaced", self.mirror.store.url()))
            .advice("Start this process again")
    }

    async fn go_to(&mut self, piece: &Piece) -> Result<()> {
        let store = &self.mirror.store;
        let (old, file) = self.mirror.open_segment();
        let end = piece.header.end.ok_or_else(|| self.went_back())?;
        if end.trail != old.trail {
            return Err(self.forked());
        }
        if end.in_trail().file_position() < old.in_trail().file_position() {
            return Err(self.went_back());
        }
        if end.segment > old.segment {
            self.change_segment(piece, end).await?;
        } else {
            // The pieces get new numbers if the capture stores its trail again.
            let has_same_numbers = end.first_piece == old.first_piece && piece.number > self.number;
            let bytes = if has_same_numbers {
                store.bytes_through(self.number + 1, piece).await?
            } else {
                store.open_segment(piece, &end).await?.split_off(old.offset as usize)
            };
            if old.offset + bytes.len() as u64 != end.offset
                || old.checksum_with(&bytes) != end.checksum
            {
                return Err(self.forked());
            }
            write_at(&file, &bytes, old.offset)?;
            self.mirror.move_end(end);
        }
        self.number = piece.number;
        Ok(())
    }

    /// Goes on in a later segment. A reader may be in the one that was open, so that gets its rest.
    async fn change_segment(&self, piece: &Piece, end: StoredEnd) -> Result<()> {
        let store = &self.mirror.store;
        let (old, file) = self.mirror.open_segment();
        let open = new_file(self.mirror.home(), &store.open_segment(piece, &end).await?)?;
        let closed =
            closed_segments(&store.segments_from(old.segment).await?, &piece.header.claims, &end);
        let mut is_whole = end.segment == old.segment + 1 && end.first_seq == old.seq + 1;
        // If it is gone, a reader that needs its rest finds that the next segment starts too late.
        if !is_whole
            && let Some(stored) = closed.get(&old.segment)
            && let Some(bytes) = store.segment(stored).await?
        {
            let parts = bytes.split_at_checked(old.offset as usize);
            let (_, rest) = parts
                .filter(|(known, _)| crc32fast::hash(known) == old.checksum)
                .ok_or_else(|| self.forked())?;
            write_at(&file, rest, old.offset)?;
            is_whole = true;
        }
        self.mirror.change_segment(end, open, closed, is_whole);
        Ok(())
    }
}
