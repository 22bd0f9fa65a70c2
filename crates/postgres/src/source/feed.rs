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
use tokio::time::{Instant, sleep};

use super::round::{Round, RoundEnd};
use crate::client::{Client, Incoming, Outgoing, connection_failed, server_error};

/// How often the server is told that piste is alive, and how far it has confirmed.
const STATUS_INTERVAL: Duration = Duration::from_millis(400);
/// How many reads may wait for the decoder. That bounds the memory of a backlog.
const MAX_QUEUED_READS: usize = 4;
/// After a read of fewer bytes than this, the reader may pause. The server sends each message by
/// itself, and is slowed by waking a reader for each.
const SMALL_READ_BYTES: usize = 64 << 10;
/// The pause for a rate of at least so many bytes a millisecond. In the longer one, the server's
/// kernel packs many messages into a packet. Below both rates, a pause would only add latency.
const PAUSES: [(u128, Duration); 2] =
    [(4 << 10, Duration::from_millis(16)), (1 << 10, Duration::from_millis(1))];
/// The rate is measured over this long, so that a few transactions close together cause no pause.
const RATE_WINDOW: Duration = Duration::from_millis(50);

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
            received_lsn: AtomicU64::new(0),
        });
        let (sender, reads) = mpsc::channel(MAX_QUEUED_READS);
        let reader = SocketReader { incoming: client.incoming, rate: ReadRate::new() };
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
            status.send(lsn, lsn).await?;
        }
        Ok(())
    }

    /// Has the status updates say that all up to here has arrived.
    pub(super) fn acknowledge(&self, lsn: u64) {
        if let Some(status) = &self.status {
            status.received_lsn.store(lsn, Ordering::Relaxed);
        }
    }
}

/// Sends the server status updates, which keep the connection alive and move the slot.
struct StatusSender {
    outgoing: Mutex<Outgoing>,
    confirmed_lsn: AtomicU64,
    /// It counts only while it is beyond the other.
    received_lsn: AtomicU64,
}

impl StatusSender {
    /// Sends an update at each interval, until the connection fails.
    async fn run(self: Arc<Self>) {
        loop {
            let confirmed = self.confirmed_lsn.load(Ordering::Relaxed);
            let received = self.received_lsn.load(Ordering::Relaxed).max(confirmed);
            // A server that shuts down waits until the flushed position is all that it has sent. If
            // that is zero, it goes by the written one, and the slot stays where it is.
            let flushed = if received > confirmed { 0 } else { confirmed };
            if self.send(received, flushed).await.is_err() {
                return;
            }
            sleep(STATUS_INTERVAL).await;
        }
    }

    /// Sends one update, and asks for a reply. That says how far the server has read, also where
    /// nothing was published.
    async fn send(&self, written: u64, flushed: u64) -> Result<()> {
        const TAG: &[u8] = b"r";
        const NO_CLOCK: &[u8] = &[0; 8];
        const REPLY_WANTED: &[u8] = &[1];
        let [written, flushed] = [written, flushed].map(u64::to_be_bytes);
        // The three positions are those written, flushed and applied.
        let message = [TAG, &written, &flushed, &flushed, NO_CLOCK, REPLY_WANTED].concat();
        self.outgoing.lock().await.copy_data(&message).await
    }
}

/// Reads the stream's messages from the socket.
struct SocketReader {
    incoming: Incoming,
    rate: ReadRate,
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
            let bytes = self.incoming.fill().await?;
            self.rate.note(bytes);
            if let Some(pause) = self.rate.pause.filter(|_| bytes < SMALL_READ_BYTES) {
                sleep(pause).await;
                let more_bytes = self.incoming.fill().now_or_never().transpose()?;
                self.rate.note(more_bytes.unwrap_or(0));
            }
        }
    }
}

/// How fast a stream's bytes arrive.
struct ReadRate {
    window_start: Instant,
    window_bytes: u128,
    /// The pause that suits the last whole window.
    pause: Option<Duration>,
}

impl ReadRate {
    fn new() -> Self {
        Self { window_start: Instant::now(), window_bytes: 0, pause: None }
    }

    fn note(&mut self, bytes: usize) {
        self.window_bytes += bytes as u128;
        let elapsed = self.window_start.elapsed();
        if elapsed >= RATE_WINDOW {
            let rate = self.window_bytes / elapsed.as_millis();
            let pause = PAUSES.iter().find(|(least, _)| rate >= *least).map(|(_, pause)| *pause);
            *self = Self { pause, ..Self::new() };
        }
    }
}
