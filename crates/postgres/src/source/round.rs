//! Reads a part of a backlog with one query, or with one for each half of it: a *round*.
//!
//! A replication connection sends each message with a system call of its own, which takes most of
//! the server's time. A query sends the same messages in bulk. It does not move the slot.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use piste_model::{Error, ErrorClass, ErrorScope, Position, Result};
use tokio::sync::mpsc;

use super::feed::Read;
use super::fields::malformed;
use super::lsn;
use super::round_plan::middle_of;
use super::server::PostgresServer;
use super::shared::SharedContext;
use super::slot::{self, Slot};
use super::slot_copy::SlotCopy;
use crate::client::{Client, Purpose};
use crate::copy::binary::RowFrames;

/// The messages are passed on in lots of about this size.
const READ_BYTES: usize = 256 << 10;
/// After a round has failed, a backlog is streamed for this long.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(600);
/// A round fails, and the backlog is streamed, rather than fill more of the server's disk.
const TEMP_FILE_LIMIT: &str = "'2GB'";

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
        let (start, end) = (lsn::from_position(&self.start)?, lsn::from_position(&self.end)?);
        let mut size = RoundSize { log_bytes: end - start, ..RoundSize::default() };
        let (shared, end) = (self.shared.clone(), self.end.clone());
        let Some((middle, mut copy)) = self.halve().await? else {
            self.read_from_slot(&end, sender, &mut size).await?;
            return Ok(size);
        };
        let first_half = self.read_from_slot(&middle, sender, &mut size);
        let second_half = async {
            slot::advance_free(&mut copy.client, &copy.name, &middle).await?;
            gather(&mut copy.client, &shared, &copy.name, &end).await
        };
        // If only the second half fails, the first is still of use.
        let ((), first_data) = tokio::try_join!(first_half, second_half.map(Ok))?;
        pass_on(&mut copy.client, first_data?, sender, &mut size).await?;
        Ok(size)
    }

    /// Where its second half starts, and the slot for that. `None` if one query reads it all.
    async fn halve(&mut self) -> Result<Option<(Position, SlotCopy)>> {
        let middle = middle_of(lsn::from_position(&self.start)?, lsn::from_position(&self.end)?);
        let Some(middle) = middle else { return Ok(None) };
        let copy = SlotCopy::create(&self.shared, &mut self.client).await.unwrap_or_else(|error| {
            tracing::debug!("a round is read without a copy of the slot: {error}");
            None
        });
        Ok(copy.map(|copy| (lsn::to_position(middle), copy)))
    }

    /// Passes on the transactions from the round's start through `end`.
    async fn read_from_slot(
        &mut self,
        end: &Position,
        sender: &mpsc::Sender<Read>,
        size: &mut RoundSize,
    ) -> Result<()> {
        let slot = &self.shared.publication.name;
        let first_data = gather(&mut self.client, &self.shared, slot, end).await?;
        self.check_slot().await?;
        pass_on(&mut self.client, first_data, sender, size).await
    }

    /// Fails if another process has moved the slot, which nothing has held before the query. A copy
    /// was made before that, so this proves where it started too.
    async fn check_slot(&self) -> Result<()> {
        let mut client = self.shared.take_connection().await?;
        Slot::require_at(&mut client, &self.shared.publication.name, &self.start).await?;
        self.shared.give_back(client);
        Ok(())
    }
}

/// Opens a connection for rounds, to the server that `trusted` is connected to.
pub(super) async fn connect_for_round(
    shared: &SharedContext,
    trusted: &mut Client,
) -> Result<Client> {
    let mut client = Client::connect(&shared.host, "piste", Purpose::Query).await?;
    require_same_server(trusted, &mut client).await?;
    // Without it, the server would go on gathering, and keep the slot, after piste has gone.
    client.try_set("client_connection_check_interval", "'2s'").await?;
    if client.is_true("SELECT current_setting('temp_file_limit') = '-1'").await? {
        client.try_set("temp_file_limit", TEMP_FILE_LIMIT).await?;
    }
    Ok(client)
}

/// Fails if a new connection has reached another server, whose history is not proved.
pub(super) async fn require_same_server(trusted: &mut Client, new: &mut Client) -> Result<()> {
    let sql = "SELECT pg_postmaster_start_time()";
    if new.row::<1>(sql).await? == trusted.row(sql).await? {
        return Ok(());
    }
    Err(Error::transient("the source's address now leads to another server"))
}

/// Has the server gather a slot's messages through `end`. Returns the first data, which it sends
/// only then.
async fn gather(
    client: &mut Client,
    shared: &SharedContext,
    slot: &str,
    end: &Position,
) -> Result<Option<Bytes>> {
    let sql = format!(
        "COPY (SELECT data FROM pg_logical_slot_peek_binary_changes('{slot}', '{}', NULL, \
         'proto_version', '1', 'publication_names', '{}', 'messages', 'true')) \
         TO STDOUT (FORMAT binary)",
        lsn::to_text(end)?,
        shared.publication.name
    );
    client.begin_copy(&sql).await?;
    client.copied().await
}

/// Passes on the messages that [`gather`] has asked for, and adds them to `size`.
async fn pass_on(
    client: &mut Client,
    first_data: Option<Bytes>,
    sender: &mpsc::Sender<Read>,
    size: &mut RoundSize,
) -> Result<()> {
    let mut frames = RowFrames::default();
    let mut messages = Vec::new();
    let mut unsent_bytes = 0;
    let mut next = first_data;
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
        next = client.copied().await?;
    }
    send(sender, messages).await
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
