//! The two halves of a connection's socket, which read and write the protocol's messages.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use piste_model::{Error, ErrorScope, Result};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

use super::errors::connection_failed;

/// The most that one read makes room for, and that one message of a COPY carries.
pub(super) const BUFFER_BYTES: usize = 256 << 10;
/// The tag of the message that starts replication, which `postgres-protocol` does not know.
const COPY_BOTH_RESPONSE: u8 = b'W';

/// The code of [`silence`]. No server uses it.
const SILENCE: &str = "silence";

/// A TCP stream, with or without TLS.
pub(super) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// Reads the server's messages.
pub(crate) struct Incoming {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: BytesMut,
    timeout: Duration,
}

/// Writes messages to the server.
pub(crate) struct Outgoing {
    socket: WriteHalf<Box<dyn Socket>>,
    timeout: Duration,
}

/// Splits a socket into halves, each of which fails once a read or write takes `timeout`.
pub(super) fn split(socket: Box<dyn Socket>, timeout: Duration) -> (Incoming, Outgoing) {
    let (read_half, write_half) = tokio::io::split(socket);
    let incoming = Incoming { socket: read_half, buffer: BytesMut::new(), timeout };
    let outgoing = Outgoing { socket: write_half, timeout };
    (incoming, outgoing)
}

async fn with_timeout<T>(
    timeout: Duration,
    io: impl Future<Output = std::io::Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(timeout, io).await {
        Ok(outcome) => outcome.map_err(connection_failed),
        Err(_) => Err(silence()),
    }
}

/// The error for a server that has sent nothing for `iotimeout`.
pub(super) fn silence() -> Error {
    connection_failed("the server was silent for iotimeout").with_code(SILENCE)
}

impl Incoming {
    /// Turns the timeout off, for a statement that may rightly wait for long while something else
    /// watches the server.
    pub(crate) fn wait_without_limit(&mut self) {
        self.timeout = Duration::MAX;
    }

    /// The next message, if all of it is in the buffer. The start of replication comes as
    /// [`Message::NoData`].
    pub(crate) fn next_buffered(&mut self) -> Result<Option<Message>> {
        if let [COPY_BOTH_RESPONSE, a, b, c, d, ..] = self.buffer[..] {
            let length_with_tag = u32::from_be_bytes([a, b, c, d]) as usize + 1;
            if self.buffer.len() < length_with_tag {
                return Ok(None);
            }
            self.buffer.advance(length_with_tag);
            return Ok(Some(Message::NoData));
        }
        Message::parse(&mut self.buffer).map_err(connection_failed)
    }

    /// Waits until a whole message is in the buffer. `None` if the server stays silent for too long.
    pub(super) async fn next_unless_silent(&mut self) -> Result<Option<Message>> {
        match self.next().await {
            Err(error) if error.has_code(SILENCE) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Reads from the socket into the buffer once, and returns how many bytes came.
    pub(crate) async fn fill(&mut self) -> Result<usize> {
        let spare_bytes = self.buffer.capacity() - self.buffer.len();
        if spare_bytes < BUFFER_BYTES / 8 {
            self.buffer.reserve(BUFFER_BYTES);
        }
        match with_timeout(self.timeout, self.socket.read_buf(&mut self.buffer)).await? {
            0 => Err(connection_failed("the server closed it")),
            bytes => Ok(bytes),
        }
    }

    /// Waits for the next message.
    pub(super) async fn next(&mut self) -> Result<Message> {
        loop {
            if let Some(message) = self.next_buffered()? {
                return Ok(message);
            }
            self.fill().await?;
        }
    }
}

impl Outgoing {
    /// Sends the message that `encode` writes. That fails for a value that the protocol cannot carry.
    pub(super) async fn send(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut bytes = BytesMut::new();
        encode(&mut bytes).map_err(|cause| Error::data(cause).within(ErrorScope::Row))?;
        let write = async {
            let written = self.socket.write_all(&bytes).await;
            let flushed = self.socket.flush().await;
            written.and(flushed)
        };
        with_timeout(self.timeout, write).await
    }

    pub(crate) async fn copy_data(&mut self, data: &[u8]) -> Result<()> {
        self.send(|out| frontend::CopyData::new(data).map(|message| message.write(out))).await
    }

    pub(super) async fn copy_done(&mut self) -> Result<()> {
        let encode = |out: &mut BytesMut| {
            frontend::copy_done(out);
            Ok(())
        };
        self.send(encode).await
    }
}
