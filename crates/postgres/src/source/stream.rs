//! The replication connection. It is read and kept alive by tasks of its own, whatever the trail does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use piste_connector::Event;
use piste_model::{Error, Position, Result};
use postgres_protocol::message::backend::Message;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use super::decoder::{Backlog, Decoder, HistoryProof};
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
/// Within a backlog, changes gather for this long, which makes for large frames and few syncs.
const LINGER: Duration = Duration::from_millis(100);
/// Changes become an event once they have this size. Within a transaction they may have twice that.
const EVENT_BYTES: usize = 4 << 20;

/// A stream of changes from a slot.
pub(super) struct ReplicationStream {
    pub(super) decoder: Decoder,
    /// The end of the log when the stream began. Until that is reached, silence does not mean an
    /// idle server.
    initial_log_end: Position,
    /// The messages of each read. A failure comes last.
    reads: mpsc::Receiver<Result<Vec<Bytes>>>,
    /// The rest of the read that is being decoded.
    undecoded: std::vec::IntoIter<Bytes>,
    /// Why the connection has ended, once every read before that has been taken.
    failure: Option<Error>,
    status: Arc<StatusSender>,
    /// They end when this is dropped.
    _tasks: JoinSet<()>,
}

impl ReplicationStream {
    /// Takes over a connection on which replication has started.
    pub(super) fn new(client: Client, decoder: Decoder, initial_log_end: Position) -> Self {
        let status = Arc::new(StatusSender {
            outgoing: Mutex::new(client.outgoing),
            confirmed_lsn: AtomicU64::new(0),
        });
        let (sender, reads) = mpsc::channel(MAX_QUEUED_READS);
        let reader = SocketReader { incoming: client.incoming, pause: READ_PAUSE };
        let mut tasks = JoinSet::new();
        tasks.spawn(reader.run(sender));
        tasks.spawn(status.clone().run());
        Self {
            decoder,
            initial_log_end,
            reads,
            undecoded: Vec::new().into_iter(),
            failure: None,
            status,
            _tasks: tasks,
        }
    }

    /// Reads the part that the trail has already, until the proof has ended or until the deadline.
    pub(super) async fn read_overlap(&mut self, deadline: Instant) -> Result<()> {
        while matches!(self.decoder.proof(), HistoryProof::Pending(_)) {
            if let Some(message) = self.undecoded.next() {
                self.decoder.decode(&message)?;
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

    fn backlog(&self) -> Backlog {
        if self.decoder.is_behind() || !self.has_reached_initial_log_end() {
            Backlog::Remaining
        } else {
            Backlog::CaughtUp
        }
    }

    /// Tells the server that it may forget its log up to here.
    pub(super) async fn confirm(&self, lsn: u64) -> Result<()> {
        let earlier = self.status.confirmed_lsn.swap(lsn, Ordering::Relaxed);
        if earlier != lsn {
            self.status.send().await?;
        }
        Ok(())
    }

    /// Returns when there is a message to decode, or a failure to report. Safe to cancel.
    pub(super) async fn wait(&mut self) {
        if self.undecoded.len() > 0 || self.failure.is_some() {
            return;
        }
        match self.reads.recv().await {
            Some(Ok(messages)) => self.undecoded = messages.into_iter(),
            Some(Err(error)) => self.failure = Some(error),
            None => self.failure = Some(connection_failed("it has ended")),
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
                self.decoder.decode(&message)?;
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
            } else if self.decoder.is_within_transaction() || !self.reads.is_empty() {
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
        let is_caught_up = !is_amid_backlog && self.has_reached_initial_log_end();
        self.decoder.flush(if is_caught_up { Backlog::CaughtUp } else { Backlog::Remaining });
        match self.decoder.take_event() {
            Some(event) => event,
            None if is_caught_up || held_back.is_some() => Event::Idle { trouble: held_back },
            None => self.decoder.reached_event(Backlog::Remaining),
        }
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
    async fn run(mut self, sender: mpsc::Sender<Result<Vec<Bytes>>>) {
        loop {
            let mut messages = Vec::new();
            let outcome = self.read(&mut messages).await;
            let receiver_is_gone = sender.send(Ok(messages)).await.is_err();
            if receiver_is_gone {
                return;
            }
            if let Err(failure) = outcome {
                // It fails only when nobody is left to tell.
                let _ = sender.send(Err(failure)).await;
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
