//! The replication connection. It is read and kept alive by tasks of its own, whatever the trail does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use piste_connector::Event;
use piste_model::{Error, Position, Result};
use postgres_protocol::message::backend::Message;
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout_at};

use super::decoder::{Decoder, Proof};
use crate::client::{Client, Incoming, Outgoing, lost, refusal};

const STATUS_INTERVAL: Duration = Duration::from_millis(400);
/// Reads that wait for the decoder. They bound the memory of a backlog.
const QUEUED_READS: usize = 32;
/// The server sends each message by itself, and is slowed by waking a reader for each.
const SMALL_READ: usize = 64 << 10;
const GATHER: Duration = Duration::from_millis(1);
/// Above this rate the pause is longer, so that the server's kernel packs many messages into a packet.
const FLOOD_BYTES_PER_MS: u128 = 4 << 10;
const GATHER_IN_FLOOD: Duration = Duration::from_millis(16);
/// Within a backlog, changes gather for this long, which makes for large frames and few syncs.
const LINGER: Duration = Duration::from_millis(100);
const EVENT_BYTES: usize = 4 << 20;

struct Feedback {
    outgoing: Mutex<Outgoing>,
    confirmed: AtomicU64,
}

impl Feedback {
    /// The server's reply says how far it has read, also where nothing was published.
    async fn send(&self) -> Result<()> {
        let confirmed = self.confirmed.load(Ordering::Relaxed).to_be_bytes();
        let message = [&b"r"[..], &confirmed, &confirmed, &confirmed, &[0; 8], &[1]].concat();
        self.outgoing.lock().await.copy_data(&message).await
    }
}

pub(super) struct Stream {
    pub(super) decoder: Decoder,
    /// The end of the log when it began. Before it is there, silence does not mean an idle server.
    first_end: Position,
    reads: mpsc::Receiver<Result<Vec<Bytes>>>,
    unread: std::vec::IntoIter<Bytes>,
    failure: Option<Error>,
    feedback: Arc<Feedback>,
    _tasks: JoinSet<()>,
}

impl Stream {
    /// Takes over a connection on which replication has started.
    pub(super) fn new(client: Client, decoder: Decoder, first_end: Position) -> Self {
        let feedback = Arc::new(Feedback {
            outgoing: Mutex::new(client.outgoing),
            confirmed: AtomicU64::new(0),
        });
        let ((sender, reads), mut tasks, ticker) =
            (mpsc::channel(QUEUED_READS), JoinSet::new(), feedback.clone());
        tasks.spawn(async move {
            let (mut incoming, mut pause) = (client.incoming, GATHER);
            loop {
                let (messages, failure) = read(&mut incoming, &mut pause).await;
                if sender.send(Ok(messages)).await.is_err() {
                    return;
                }
                if let Some(failure) = failure {
                    // It fails only when nobody is left to tell.
                    let _ = sender.send(Err(failure)).await;
                    return;
                }
            }
        });
        tasks.spawn(async move {
            while ticker.send().await.is_ok() {
                sleep(STATUS_INTERVAL).await;
            }
        });
        Self {
            decoder,
            first_end,
            reads,
            unread: Vec::new().into_iter(),
            failure: None,
            feedback,
            _tasks: tasks,
        }
    }

    /// Reads on until the proof has ended, or until the deadline.
    pub(super) async fn prove(&mut self, deadline: Instant) -> Result<()> {
        while matches!(self.decoder.proof, Proof::Pending(_)) {
            if let Some(message) = self.unread.next() {
                self.decoder.decode(&message)?;
            } else if let Some(failure) = self.failure.clone() {
                return Err(failure);
            } else if timeout_at(deadline, self.wait()).await.is_err() {
                break;
            }
        }
        Ok(())
    }

    fn has_reached_first_end(&self) -> bool {
        self.decoder.reached().position >= self.first_end
    }

    fn is_behind(&self) -> bool {
        self.decoder.is_behind() || !self.has_reached_first_end()
    }

    pub(super) async fn confirm(&self, lsn: u64) -> Result<()> {
        if self.feedback.confirmed.swap(lsn, Ordering::Relaxed) == lsn {
            Ok(())
        } else {
            self.feedback.send().await
        }
    }

    /// Safe to cancel.
    pub(super) async fn wait(&mut self) {
        if self.unread.len() == 0 && self.failure.is_none() {
            match self.reads.recv().await.unwrap_or_else(|| Err(lost("it has ended"))) {
                Ok(messages) => self.unread = messages.into_iter(),
                Err(error) => self.failure = Some(error),
            }
        }
    }

    /// `held_back` is why the server sends nothing, if that is known.
    pub(super) async fn next(&mut self, held_back: Option<Error>) -> Result<Event> {
        let lingers_until = Instant::now() + LINGER;
        loop {
            if let Some(event) = self.decoder.take_event() {
                return Ok(event);
            }
            if self.decoder.bytes()
                >= EVENT_BYTES * if self.decoder.is_within_transaction() { 2 } else { 1 }
            {
                self.decoder.flush(false);
            } else if self.decoder.is_past_unreadable() {
                self.decoder.flush(false);
                if let Some(event) = self.decoder.take_event() {
                    return Ok(event);
                }
                sleep(LINGER).await;
                return Ok(self.decoder.reached_event(false));
            } else if let Some(message) = self.unread.next() {
                self.decoder.decode(&message)?;
                // A steady stream that publishes little must not keep marks and chores waiting.
                if self.decoder.has_just_committed()
                    && self.unread.len() < 2
                    && Instant::now() > lingers_until
                {
                    self.decoder.flush(!self.is_behind());
                }
            } else if let Some(failure) = self.failure.clone() {
                // The transactions before the one that failed are whole, and need not be read again.
                self.decoder.flush(false);
                return self.decoder.take_event().ok_or(failure);
            } else if self.decoder.is_within_transaction() || !self.reads.is_empty() {
                self.wait().await;
            } else if !self.is_behind() || timeout_at(lingers_until, self.wait()).await.is_err() {
                let is_quiet = !self.decoder.is_behind() || self.decoder.bytes() == 0;
                let caught_up = is_quiet && self.has_reached_first_end();
                self.decoder.flush(caught_up);
                return Ok(match self.decoder.take_event() {
                    Some(event) => event,
                    None if caught_up || held_back.is_some() => Event::Idle { trouble: held_back },
                    None => self.decoder.reached_event(false),
                });
            }
        }
    }
}

/// The whole messages of one read, and the failure that follows them, if any does.
async fn read(incoming: &mut Incoming, pause: &mut Duration) -> (Vec<Bytes>, Option<Error>) {
    let mut messages = Vec::new();
    let failure = read_into(&mut messages, incoming, pause).await.err();
    (messages, failure)
}

async fn read_into(
    messages: &mut Vec<Bytes>,
    incoming: &mut Incoming,
    pause: &mut Duration,
) -> Result<()> {
    loop {
        while let Some(message) = incoming.buffered()? {
            match message {
                Message::CopyData(body) => messages.push(body.into_bytes()),
                Message::ErrorResponse(body) => return Err(refusal(&body)),
                Message::CopyDone | Message::CommandComplete(_) => {
                    return Err(lost("the server is shutting down"));
                }
                _ => {}
            }
        }
        if !messages.is_empty() {
            return Ok(());
        }
        if incoming.fill().await? < SMALL_READ {
            sleep(*pause).await;
            let bytes = futures_util::FutureExt::now_or_never(incoming.fill()).transpose()?;
            let floods = bytes.unwrap_or(0) as u128 >= FLOOD_BYTES_PER_MS * pause.as_millis();
            *pause = if floods { GATHER_IN_FLOOD } else { GATHER };
        }
    }
}
