//! Reads a part of a backlog with one query: a *round*.
//!
//! A replication connection sends each message with a system call of its own, which takes most of
//! the server's time. A query sends the same messages in bulk. It does not move the slot.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use piste_model::{Error, ErrorClass, ErrorScope, Position, Result};
use tokio::sync::mpsc;

use super::feed::Read;
use super::fields::malformed;
use super::lsn;
use super::server::PostgresServer;
use super::shared::SharedContext;
use super::slot::Slot;
use crate::client::Client;
use crate::copy::binary::RowFrames;

/// The messages are passed on in lots of about this size.
const READ_BYTES: usize = 256 << 10;
/// After a round has failed, a backlog is streamed for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(600);

/// A round that is still to be read.
pub(super) struct Round {
    pub(super) client: Client,
    pub(super) shared: Arc<SharedContext>,
    pub(super) server: PostgresServer,
    /// Where the slot is.
    pub(super) start: Position,
    pub(super) end: Position,
}

/// What a round has brought.
pub(super) struct RoundEnd {
    /// It has had every transaction through here.
    pub(super) position: Position,
    pub(super) size: RoundSize,
    /// Its connection, for the next round.
    pub(super) client: Box<Client>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RoundSize {
    /// The bytes of the log between its start and its end.
    pub(super) log_bytes: u64,
    pub(super) messages: u64,
    pub(super) message_bytes: u64,
}

impl Round {
    /// Passes on the round's messages, and then its end or its failure.
    pub(super) async fn run(mut self, sender: mpsc::Sender<Read>) {
        let last = match self.read(&sender).await {
            Ok(size) => {
                Read::RoundEnd(RoundEnd { position: self.end, size, client: Box::new(self.client) })
            }
            // A stream either gets past the cause, or can tell more about it.
            Err(error) => Read::Failure(give_up_rounds(&self.server, error)),
        };
        // It fails only when nobody is left to tell.
        let _ = sender.send(last).await;
    }

    async fn read(&mut self, sender: &mpsc::Sender<Read>) -> Result<RoundSize> {
        let name = &self.shared.publication.name;
        let sql = format!(
            "COPY (SELECT data FROM pg_logical_slot_peek_binary_changes('{name}', '{}', NULL, \
             'proto_version', '1', 'publication_names', '{name}', 'messages', 'true')) \
             TO STDOUT (FORMAT binary)",
            lsn::to_text(&self.end)?
        );
        self.client.begin_copy(&sql).await?;
        // The server has gathered the whole round by the time that its first data arrives.
        let mut next = self.client.copied().await?;
        self.check_slot().await?;

        let log_bytes = lsn::from_position(&self.end)? - lsn::from_position(&self.start)?;
        let mut size = RoundSize { log_bytes, ..RoundSize::default() };
        let mut frames = RowFrames::default();
        let mut messages = Vec::new();
        let mut unsent_bytes = 0;
        while let Some(data) = next {
            if let Some(message) = frames.only_cell(data).ok_or_else(malformed)? {
                size.messages += 1;
                size.message_bytes += message.len() as u64;
                unsent_bytes += message.len();
                messages.push(message);
            }
            if unsent_bytes >= READ_BYTES {
                send(sender, std::mem::take(&mut messages)).await?;
                unsent_bytes = 0;
            }
            next = self.client.copied().await?;
        }
        send(sender, messages).await?;
        Ok(size)
    }

    /// Fails if another process has moved the slot, which nothing has held before the query.
    async fn check_slot(&self) -> Result<()> {
        let mut client = self.shared.take_connection().await?;
        Slot::require_at(&mut client, &self.shared.publication.name, &self.start).await?;
        self.shared.give_back(client);
        Ok(())
    }
}

async fn send(sender: &mpsc::Sender<Read>, messages: Vec<Bytes>) -> Result<()> {
    sender
        .send(Read::Messages(messages))
        .await
        .map_err(|_| Error::transient("the round was given up"))
}

/// Has the next connection stream its backlog. Returns the error with which this one ends.
pub(super) fn give_up_rounds(server: &PostgresServer, error: Error) -> Error {
    server.avoid_rounds_for(PAUSE_AFTER_FAILURE);
    let error = error.context("reading a backlog in rounds").advice("It is streamed instead");
    error.with_class(ErrorClass::Transient).within(ErrorScope::Process)
}
