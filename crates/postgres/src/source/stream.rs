//! Decodes a slot's messages into events, from one feed after another.

use std::time::Duration;

use bytes::Bytes;
use piste_connector::Event;
use piste_model::{Error, Position, Result};
use tokio::time::{Instant, sleep, timeout_at};

use super::decoder::{Backlog, Decoder, HistoryProof, Taken};
use super::feed::{Feed, Read};
use super::round::RoundEnd;

/// Within a backlog, changes gather for this long, which makes for large frames and few syncs.
const LINGER: Duration = Duration::from_millis(100);
/// Changes become an event once they have this size. Within a transaction they may have twice that.
const EVENT_BYTES: usize = 4 << 20;

/// A stream of changes from a slot.
pub(super) struct ReplicationStream {
    pub(super) decoder: Decoder,
    /// The end of the log when the feed began. Until that is reached, silence does not mean an
    /// idle server.
    initial_log_end: Position,
    pub(super) feed: Feed,
    /// The rest of the read that is being decoded.
    undecoded: std::vec::IntoIter<Bytes>,
    /// Why the connection has ended, once every read before that has been taken.
    failure: Option<Error>,
    /// Present once every message of a round has been taken.
    round_end: Option<RoundEnd>,
}

impl ReplicationStream {
    pub(super) fn new(feed: Feed, decoder: Decoder, initial_log_end: Position) -> Self {
        let undecoded = Vec::new().into_iter();
        Self { decoder, initial_log_end, feed, undecoded, failure: None, round_end: None }
    }

    /// Drops what has not been decoded, and goes on with a feed that starts where the decoder is.
    pub(super) fn switch_to(&mut self, feed: Feed, log_end: Position) {
        self.feed = feed;
        self.initial_log_end = log_end;
        self.undecoded = Vec::new().into_iter();
        self.failure = None;
        self.round_end = None;
    }

    /// Whether a round has ended, and all its events have been taken.
    pub(super) fn is_after_round(&self) -> bool {
        self.round_end.is_some()
            && self.decoder.has_given_all_through(&self.decoder.reached().position)
    }

    pub(super) fn take_round_end(&mut self) -> Option<RoundEnd> {
        self.round_end.take()
    }

    /// Reads the part that the trail has already, until the proof has ended or until the deadline.
    pub(super) async fn read_overlap(&mut self, deadline: Instant) -> Result<()> {
        while matches!(self.decoder.proof(), HistoryProof::Pending(_)) {
            if let Some(message) = self.undecoded.as_slice().first() {
                if self.decoder.decode_overlap(message)? == Taken::Yes {
                    self.undecoded.next();
                }
            } else if let Some(failure) = self.failure.clone() {
                return Err(failure);
            } else if timeout_at(deadline, self.wait()).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    fn has_reached_initial_log_end(&self) -> bool {
        self.decoder.reached().position >= self.initial_log_end
    }

    pub(super) fn backlog(&self) -> Backlog {
        if self.decoder.is_behind() || !self.has_reached_initial_log_end() || !self.feed.is_stream()
        {
            Backlog::Remaining
        } else {
            Backlog::CaughtUp
        }
    }

    /// Returns when there is a message to decode, or a failure to report. Safe to cancel.
    pub(super) async fn wait(&mut self) {
        if self.undecoded.len() > 0 || self.failure.is_some() || self.round_end.is_some() {
            return;
        }
        match self.feed.next().await {
            Read::Messages(messages) => self.undecoded = messages.into_iter(),
            Read::RoundEnd(end) => self.round_end = Some(end),
            Read::Failure(error) => self.failure = Some(error),
        }
    }

    /// Decodes until there is an event. It waits only for the rest of a transaction, and briefly
    /// within a backlog. `held_back` is why the server sends nothing, if that is known.
    pub(super) async fn next(&mut self, held_back: Option<Error>) -> Result<Event> {
        let linger_end = Instant::now() + LINGER;
        loop {
            if let Some(event) = self.decoder.take_event() {
                return Ok(event);
            }
            if self.is_event_full() {
                self.decoder.flush(Backlog::Remaining);
            } else if self.decoder.is_past_unreadable() {
                return Ok(self.event_past_unreadable().await);
            } else if let Some(message) = self.undecoded.next() {
                if self.feed.is_stream() {
                    self.decoder.decode(&message)?;
                } else {
                    self.decoder.decode_output(&message)?;
                }
                // A steady stream that publishes little must not keep the capture's watermarks and
                // housekeeping waiting.
                let is_near_end_of_read = self.undecoded.len() < 2;
                if self.decoder.has_new_position()
                    && is_near_end_of_read
                    && Instant::now() > linger_end
                {
                    self.decoder.flush(self.backlog());
                }
            } else if let Some(failure) = self.failure.clone() {
                // The transactions before the one that failed are whole, and need not be read again.
                self.decoder.flush(Backlog::Remaining);
                return self.decoder.take_event().ok_or(failure);
            } else if let Some(end) = &self.round_end {
                self.decoder.end_round(end.position.clone())?;
                return Ok(self.event_at_silence(None));
            } else if self.decoder.is_within_transaction() || self.feed.has_read() {
                self.wait().await;
            } else if self.backlog() == Backlog::CaughtUp {
                return Ok(self.event_at_silence(held_back));
            } else {
                let has_lingered_in_vain = timeout_at(linger_end, self.wait()).await.is_err();
                if has_lingered_in_vain {
                    return Ok(self.event_at_silence(held_back));
                }
            }
        }
    }

    fn is_event_full(&self) -> bool {
        let limit =
            if self.decoder.is_within_transaction() { 2 * EVENT_BYTES } else { EVENT_BYTES };
        self.decoder.buffered_bytes() >= limit
    }

    /// The next event of a decoder that takes no more messages. Once it has none left, it reports
    /// its position, after a pause.
    async fn event_past_unreadable(&mut self) -> Event {
        self.decoder.flush(Backlog::Remaining);
        if let Some(event) = self.decoder.take_event() {
            return event;
        }
        sleep(LINGER).await;
        self.decoder.reached_event(Backlog::Remaining)
    }

    /// The next event when the server has sent nothing more.
    fn event_at_silence(&mut self, held_back: Option<Error>) -> Event {
        let is_amid_backlog = self.decoder.is_behind() && self.decoder.buffered_bytes() > 0;
        let is_caught_up =
            !is_amid_backlog && self.has_reached_initial_log_end() && self.feed.is_stream();
        self.decoder.flush(if is_caught_up { Backlog::CaughtUp } else { Backlog::Remaining });
        match self.decoder.take_event() {
            Some(event) => event,
            None if is_caught_up || held_back.is_some() => Event::Idle { trouble: held_back },
            None => self.decoder.reached_event(Backlog::Remaining),
        }
    }
}
