//! Where a slot's messages come from: a replication connection, or a query for one round. Tasks of
//! their own read them and keep the connection alive, whatever the trail does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use piste_model::{Error, Result};
use postgres_protocol::message::backend::Message;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::round::{Round, RoundEnd};
use crate::client::{Client, Incoming, Outgoing, connection_failed, server_error};

/// How often the server is told that piste is alive, and how far it has confirmed.
const STATUS_INTERVAL: Duration = Duration::from_millis(400);
/// How many reads may wait for the decoder. That bounds the memory of a backlog.
const MAX_QUEUED_READS: usize = 32;
/// After a read of fewer bytes than this, the reader pauses. The server sends each message by
/// itself, and is slowed by waking a reader for each.
const SMALL_READ_BYTES: usize = 64 << 10;
const READ_PAUSE: Duration = Duration::from_millis(1);
/// Above this rate the pause is longer, so that the server's kernel packs many messages into a packet.
const BUSY_BYTES_PER_MS: u128 = 4 << 10;
const BUSY_READ_PAUSE: Duration = Duration::from_millis(16);

/// What a feed's task passes on.
pub(super) enum Read {
    Messages(Vec<Bytes>),
    /// The last of a round.
    RoundEnd(RoundEnd),
    /// The last of any feed.
    Failure(Error),
}

/// One connection's messages.
pub(super) struct Feed {
    reads: mpsc::Receiver<Read>,
    /// Present for a replication connection.
    status: Option<Arc<StatusSender>>,
    /// They end when this is dropped.
    _tasks: JoinSet<()>,
}

impl Feed {
    /// Takes over a connection on which replication has started.
    pub(super) fn of_stream(client: Client) -> Self {
        let status = Arc::new(StatusSender {
            outgoing: Mutex::new(client.outgoing),
            confirmed_lsn: AtomicU64::new(0),
        });
        let (sender, reads) = mpsc::channel(MAX_QUEUED_READS);
        let reader = SocketReader { incoming: client.incoming, pause: READ_PAUSE };
        let mut tasks = JoinSet::new();
        tasks.spawn(reader.run(sender));
        tasks.spawn(status.clone().run());
        Self { reads, status: Some(status), _tasks: tasks }
    }

    pub(super) fn of_round(round: Round) -> Self {
        let (sender, reads) = mpsc::channel(MAX_QUEUED_READS);
        let mut tasks = JoinSet::new();
        tasks.spawn(round.run(sender));
        Self { reads, status: None, _tasks: tasks }
    }

    /// A feed with no connection, which has ended.
    pub(super) fn closed() -> Self {
        Self { reads: mpsc::channel(1).1, status: None, _tasks: JoinSet::new() }
    }

    pub(super) fn is_stream(&self) -> bool {
        self.status.is_some()
    }

    pub(super) fn has_read(&self) -> bool {
        !self.reads.is_empty()
    }

    /// Safe to cancel.
    pub(super) async fn next(&mut self) -> Read {
        self.reads.recv().await.unwrap_or_else(|| Read::Failure(connection_failed("it has ended")))
    }

    /// Tells a replication connection's server that it may forget its log up to here.
    pub(super) async fn confirm(&self, lsn: u64) -> Result<()> {
        if let Some(status) = &self.status
            && status.confirmed_lsn.swap(lsn, Ordering::Relaxed) != lsn
        {
            status.send().await?;
        }
        Ok(())
    }
}

/// Sends the server status updates, which keep the connection alive and move the slot.
struct StatusSender {
    outgoing: Mutex<Outgoing>,
    confirmed_lsn: AtomicU64,
}

impl StatusSender {
    /// Sends an update at each interval, until the connection fails.
    async fn run(self: Arc<Self>) {
        while self.send().await.is_ok() {
            sleep(STATUS_INTERVAL).await;
        }
    }

    /// Sends one update, and asks for a reply. That says how far the server has read, also where
    /// nothing was published.
    async fn send(&self) -> Result<()> {
        const TAG: &[u8] = b"r";
        const NO_CLOCK: &[u8] = &[0; 8];
        const REPLY_WANTED: &[u8] = &[1];
        let lsn = self.confirmed_lsn.load(Ordering::Relaxed).to_be_bytes();
        // The three positions are those written, flushed and applied.
        let message = [TAG, &lsn, &lsn, &lsn, NO_CLOCK, REPLY_WANTED].concat();
        self.outgoing.lock().await.copy_data(&message).await
    }
}

/// Reads the stream's messages from the socket.
struct SocketReader {
    incoming: Incoming,
    /// How long it pauses after a small read.
    pause: Duration,
}

impl SocketReader {
    /// Passes on the messages of each read, and at last the failure that ends them.
    async fn run(mut self, sender: mpsc::Sender<Read>) {
        loop {
            let mut messages = Vec::new();
            let outcome = self.read(&mut messages).await;
            let receiver_is_gone = sender.send(Read::Messages(messages)).await.is_err();
            if receiver_is_gone {
                return;
            }
            if let Err(failure) = outcome {
                // It fails only when nobody is left to tell.
                let _ = sender.send(Read::Failure(failure)).await;
                return;
            }
        }
    }

    /// Reads until there is at least one whole message. On a failure, `messages` has those that
    /// came before it.
    async fn read(&mut self, messages: &mut Vec<Bytes>) -> Result<()> {
        loop {
            while let Some(message) = self.incoming.next_buffered()? {
                match message {
                    Message::CopyData(body) => messages.push(body.into_bytes()),
                    Message::ErrorResponse(body) => return Err(server_error(&body)),
                    Message::CopyDone | Message::CommandComplete(_) => {
                        return Err(connection_failed("the server is shutting down"));
                    }
                    _ => {}
                }
            }
            if !messages.is_empty() {
                return Ok(());
            }
            if self.incoming.fill().await? < SMALL_READ_BYTES {
                self.pause_and_read_more().await?;
            }
        }
    }

    /// Pauses, takes what has come meanwhile, and fits the next pause to that rate.
    async fn pause_and_read_more(&mut self) -> Result<()> {
        sleep(self.pause).await;
        let bytes = match self.incoming.fill().now_or_never() {
            Some(filled) => filled?,
            None => 0,
        };
        let is_busy = bytes as u128 >= BUSY_BYTES_PER_MS * self.pause.as_millis();
        self.pause = if is_busy { BUSY_READ_PAUSE } else { READ_PAUSE };
        Ok(())
    }
}
