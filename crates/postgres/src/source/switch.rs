//! Switches between streaming and rounds, where the trail has all that was decoded.

use std::sync::Arc;
use std::time::Duration;

use piste_model::{Position, Result};

use super::decoder::Backlog;
use super::feed::Feed;
use super::lsn;
use super::round::{Round, RoundEnd, connect_for_round, give_up_rounds, require_same_server};
use super::round_plan::{SlotPlaces, has_gained, next_round_end};
use super::server::PostgresServer;
use super::shared::SharedContext;
use super::slot::{self, Slot};
use super::stream::ReplicationStream;
use super::stream_start::{begin_replication, connect_sender};
use crate::client::Client;

/// After a round that has gained nothing, a backlog is streamed for this long.
const PAUSE_WITHOUT_GAIN: Duration = Duration::from_secs(60);

/// The parts of a source that a switch needs.
pub(super) struct FeedSwitch<'a> {
    /// It has been connected since the server was proved to continue the trail.
    pub(super) client: &'a mut Client,
    pub(super) shared: &'a Arc<SharedContext>,
    pub(super) server: &'a PostgresServer,
    pub(super) stream: &'a mut ReplicationStream,
}

impl FeedSwitch<'_> {
    /// Starts the next round, or the stream, if that is due. The trail is durable through `point`.
    pub(super) async fn switch_if_due(mut self, point: &Position) -> Result<()> {
        if !self.stream.decoder.has_given_all_through(point) {
            return Ok(());
        }
        if let Some(ended) = self.stream.take_round_end() {
            return self.go_on_after(ended, point).await;
        }
        let has_backlog =
            self.stream.feed.is_stream() && self.stream.backlog() == Backlog::Remaining;
        if !has_backlog || self.round_bytes().is_none() {
            return Ok(());
        }
        let places = self.places(point).await?;
        let end = self.round_bytes().and_then(|bytes| next_round_end(places, bytes, None));
        let Some(end) = end else { return Ok(()) };
        let server = self.server;
        self.leave_stream(point, end).await.map_err(|error| give_up_rounds(server, error))
    }

    /// The parameter `roundbytes`, if a round may start now.
    fn round_bytes(&self) -> Option<u64> {
        let is_held_back = self.shared.with(|state| state.held_back.is_some());
        self.shared.config.round_bytes.filter(|_| self.server.allows_rounds() && !is_held_back)
    }

    async fn places(&mut self, point: &Position) -> Result<SlotPlaces> {
        let sql = format!(
            "SELECT coalesce((SELECT restart_lsn FROM pg_replication_slots WHERE slot_name = '{}'), '0/0'), \
             pg_current_wal_flush_lsn()",
            self.shared.publication.name
        );
        let [restart, log_end] = self.client.row(&sql).await?;
        Ok(SlotPlaces {
            restart: lsn::from_position(&lsn::parse(&restart)?)?,
            reached: lsn::from_position(point)?,
            log_end: lsn::from_position(&lsn::parse(&log_end)?)?,
        })
    }

    async fn leave_stream(&mut self, point: &Position, end: u64) -> Result<()> {
        let client = connect_for_round(self.shared, self.client).await?;
        self.stream.switch_to(Feed::closed(), point.clone());
        slot::wait_until_free(self.client, &self.shared.publication.name).await?;
        self.advance(point).await?;
        self.start_round(client, point, end);
        Ok(())
    }

    async fn go_on_after(&mut self, ended: RoundEnd, point: &Position) -> Result<()> {
        let size = ended.size;
        tracing::debug!("a round has brought {} messages, through {point}", size.messages);
        if !has_gained(size) {
            self.server.avoid_rounds_for(PAUSE_WITHOUT_GAIN);
        }
        let places = self.advance_past_round(point).await?;
        match self.round_bytes().and_then(|bytes| next_round_end(places, bytes, Some(size))) {
            Some(end) => self.start_round(*ended.client, point, end),
            None => self.start_stream(point, lsn::to_position(places.log_end)).await?,
        }
        Ok(())
    }

    /// Moves the slot to a round's end, and its `restart_lsn` as near to that as it goes.
    ///
    /// One call takes `restart_lsn` only to the first possible place in the round, and a second
    /// one to the last. That costs a fraction of what the next round or the stream would spend on
    /// reading this part again.
    async fn advance_past_round(&mut self, point: &Position) -> Result<SlotPlaces> {
        let before = self.places(point).await?;
        self.advance(point).await?;
        let after = self.places(point).await?;
        if after.restart == before.restart {
            return Ok(after);
        }
        self.advance(point).await?;
        self.places(point).await
    }

    /// Moves the slot to a place through which the trail is durable. A failure is transient, since
    /// the next connection finds out what is wrong with the slot.
    async fn advance(&mut self, point: &Position) -> Result<()> {
        let outcome = slot::advance_free(self.client, &self.shared.publication.name, point).await;
        outcome.map_err(|error| give_up_rounds(self.server, error))
    }

    fn start_round(&mut self, client: Client, point: &Position, end: u64) {
        let end = lsn::to_position(end);
        let shared = self.shared.clone();
        let round = Round {
            client,
            shared,
            server: self.server.clone(),
            start: point.clone(),
            end: end.clone(),
        };
        self.stream.switch_to(Feed::of_round(round), end);
    }

    async fn start_stream(&mut self, point: &Position, log_end: Position) -> Result<()> {
        let mut sender = connect_sender(self.shared).await?;
        require_same_server(self.client, &mut sender).await?;
        begin_replication(&mut sender, self.shared, self.server).await?;
        Slot::require_at(self.client, &self.shared.publication.name, point).await?;
        self.stream.switch_to(Feed::of_stream(sender), log_end);
        Ok(())
    }
}
