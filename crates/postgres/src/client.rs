//! A thin client on `postgres-protocol`. The usual driver cannot open a replication connection,
//! and piste needs only simple queries and COPY besides.

mod login;
mod primary;
mod session;

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use piste_home::Host;
use piste_model::{Error, ErrorClass, ErrorScope, Result};
use postgres_protocol::message::backend::{ErrorResponseBody, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

pub(crate) use self::session::Purpose;
use crate::copy;

const READ_BYTES: usize = 256 << 10;
/// `postgres-protocol` does not know the message that starts replication.
const COPY_BOTH: u8 = b'W';

pub(crate) trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

pub(crate) type Cells = Vec<Option<String>>;

/// What one statement gave.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) rows: Vec<Cells>,
    pub(crate) count: usize,
}

pub(crate) struct Incoming {
    socket: ReadHalf<Box<dyn Socket>>,
    buffer: BytesMut,
    timeout: Duration,
}

pub(crate) struct Outgoing {
    socket: WriteHalf<Box<dyn Socket>>,
    timeout: Duration,
}

pub(crate) struct Client {
    pub(crate) incoming: Incoming,
    pub(crate) outgoing: Outgoing,
    /// The one server that it is connected to.
    pub(crate) host: Host,
    /// The server's major version.
    pub(crate) version: u32,
    pub(crate) is_standby: bool,
    /// The id that the login gave. A pooler makes one up.
    process: i32,
    /// Behind a pooler: the statements that start each transaction, in place of session settings.
    local_settings: Option<Vec<String>>,
    in_transaction: bool,
}

pub(crate) fn lost(cause: impl std::fmt::Display) -> Error {
    Error::transient(format!("connection failed: {cause}"))
}

async fn within<T>(timeout: Duration, io: impl Future<Output = std::io::Result<T>>) -> Result<T> {
    tokio::time::timeout(timeout, io)
        .await
        .map_err(|_| lost("the server was silent for iotimeout"))?
        .map_err(lost)
}

/// Its detail is left out, since that may quote a whole row.
pub(crate) fn refusal(body: &ErrorResponseBody) -> Error {
    let field = |kind| {
        body.fields()
            .find(|field| Ok(field.type_() == kind))
            .ok()
            .flatten()
            .map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned())
    };
    let (code, message) = (field(b'C').unwrap_or_default(), field(b'M').unwrap_or_default());
    let (class, scope) = match (code.get(..2).unwrap_or_default(), code.as_str()) {
        (_, "55006" | "55P03" | "25006" | "25P03") | ("08" | "40" | "53" | "57", _) => {
            (ErrorClass::Transient, ErrorScope::Process)
        }
        (_, "42501" | "3D000") | ("28", _) => (ErrorClass::Config, ErrorScope::Process),
        (_, "3F000" | "42P01") => (ErrorClass::Config, ErrorScope::Table),
        (_, "23505" | "23P01") => (ErrorClass::Data, ErrorScope::Key),
        ("22" | "23" | "P0" | "54", _) => (ErrorClass::Data, ErrorScope::Row),
        _ => (ErrorClass::Data, ErrorScope::Table),
    };
    Error::new(class, format!("{message} (PostgreSQL error {code})")).within(scope).with_code(&code)
}

/// Whether a statement gave up on a lock, or was ended to resolve a deadlock.
pub(crate) fn is_lock_failure(error: &Error) -> bool {
    error.has_code("55P03") || error.has_code("40P01")
}

impl Incoming {
    /// For a statement that may rightly wait for long, while something else watches the server.
    pub(crate) fn wait_without_limit(&mut self) {
        self.timeout = Duration::MAX;
    }

    /// The next message, if all of it has been read.
    pub(crate) fn buffered(&mut self) -> Result<Option<Message>> {
        if let [COPY_BOTH, a, b, c, d, ..] = self.buffer[..] {
            let length = u32::from_be_bytes([a, b, c, d]) as usize + 1;
            return Ok((self.buffer.len() >= length)
                .then(|| self.buffer.advance(length))
                .map(|()| Message::NoData));
        }
        Message::parse(&mut self.buffer).map_err(lost)
    }

    /// Returns how many bytes came.
    pub(crate) async fn fill(&mut self) -> Result<usize> {
        if self.buffer.capacity() - self.buffer.len() < READ_BYTES / 8 {
            self.buffer.reserve(READ_BYTES);
        }
        match within(self.timeout, self.socket.read_buf(&mut self.buffer)).await? {
            0 => Err(lost("the server closed it")),
            bytes => Ok(bytes),
        }
    }

    async fn next(&mut self) -> Result<Message> {
        loop {
            match self.buffered()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            };
        }
    }
}

impl Outgoing {
    async fn send(
        &mut self,
        encode: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut bytes = BytesMut::new();
        encode(&mut bytes).map_err(|cause| Error::data(cause).within(ErrorScope::Row))?;
        within(self.timeout, async {
            self.socket.write_all(&bytes).await.and(self.socket.flush().await)
        })
        .await
    }

    pub(crate) async fn copy_data(&mut self, data: &[u8]) -> Result<()> {
        self.send(|out| frontend::CopyData::new(data).map(|message| message.write(out))).await
    }
}

impl Client {
    fn new(socket: Box<dyn Socket>, host: &Host) -> Self {
        let timeout = host.timeout;
        let (read, write) = tokio::io::split(socket);
        Self {
            incoming: Incoming { socket: read, buffer: BytesMut::new(), timeout },
            outgoing: Outgoing { socket: write, timeout },
            host: host.clone(),
            version: 0,
            is_standby: false,
            process: 0,
            local_settings: None,
            in_transaction: false,
        }
    }

    /// Whether the next transaction may run in another session of the server.
    pub(crate) fn is_pooled(&self) -> bool {
        self.local_settings.is_some()
    }

    pub(crate) fn is_in_transaction(&self) -> bool {
        self.in_transaction
    }

    /// Returns how many statements it has put before those in `sql`.
    async fn send(&mut self, sql: &str) -> Result<usize> {
        piste_connector::trace_statement(sql);
        match self.local_settings.as_ref().filter(|_| !self.in_transaction) {
            Some(settings) => {
                let sql = format!("{}; {sql}", settings.join("; "));
                self.outgoing.send(|out| frontend::query(&sql, out)).await?;
                Ok(settings.len())
            }
            None => self.outgoing.send(|out| frontend::query(sql, out)).await.map(|()| 0),
        }
    }

    /// Runs statements in one round trip. A COPY FROM STDIN among them is given `input`.
    pub(crate) async fn run_with(
        &mut self,
        sql: &str,
        input: Option<&copy::Input>,
    ) -> Result<Vec<Outcome>> {
        let added = self.send(sql).await?;
        Ok(self.outcomes(input, None).await?.into_iter().skip(added).collect())
    }

    async fn outcomes(
        &mut self,
        input: Option<&copy::Input>,
        mut error: Option<Error>,
    ) -> Result<Vec<Outcome>> {
        let (mut outcomes, mut rows) = (Vec::new(), Vec::new());
        loop {
            // A fatal error is followed by the end of the connection, and says more than that.
            match self.incoming.next().await.map_err(|lost| {
                error.clone().map_or(lost, |error| {
                    if error.class == ErrorClass::Config {
                        error
                    } else {
                        error.with_class(ErrorClass::Transient).within(ErrorScope::Process)
                    }
                })
            })? {
                Message::DataRow(row) => {
                    let text = |range: std::ops::Range<usize>| {
                        String::from_utf8_lossy(&row.buffer()[range]).into_owned()
                    };
                    rows.push(
                        row.ranges().map(|range| Ok(range.map(text))).collect().map_err(lost)?,
                    );
                }
                Message::CommandComplete(body) => {
                    let count =
                        body.tag().ok().and_then(|tag| tag.rsplit(' ').next()?.parse().ok());
                    outcomes.push(Outcome {
                        rows: std::mem::take(&mut rows),
                        count: count.unwrap_or(0),
                    });
                }
                Message::CopyInResponse(_) => {
                    if let Some(input) = input {
                        for piece in input.encoded() {
                            for chunk in piece.chunks(READ_BYTES) {
                                self.outgoing.copy_data(chunk).await?;
                            }
                        }
                    }
                    self.outgoing
                        .send(|out| {
                            frontend::copy_done(out);
                            Ok(())
                        })
                        .await?;
                }
                Message::ErrorResponse(body) => error = error.or(Some(refusal(&body))),
                Message::BackendKeyData(body) => self.process = body.process_id(),
                Message::ParameterStatus(body)
                    if body.name().is_ok_and(|name| name == "server_version") =>
                {
                    let major =
                        body.value().map_err(lost)?.split(|c: char| !c.is_ascii_digit()).next();
                    self.version = major.and_then(|major| major.parse().ok()).unwrap_or(0);
                }
                Message::ReadyForQuery(body) => {
                    self.in_transaction = body.status() != b'I';
                    return error.map_or(Ok(outcomes), Err);
                }
                _ => {}
            }
        }
    }

    pub(crate) async fn run(&mut self, sql: &str) -> Result<()> {
        self.run_with(sql, None).await.map(drop)
    }

    /// The rows of all the statements.
    pub(crate) async fn rows(&mut self, sql: &str) -> Result<Vec<Cells>> {
        Ok(self.run_with(sql, None).await?.into_iter().flat_map(|outcome| outcome.rows).collect())
    }

    /// Rows of `N` columns, with NULL as empty text.
    pub(crate) async fn texts<const N: usize>(&mut self, sql: &str) -> Result<Vec<[String; N]>> {
        let fixed = |cells: Cells| {
            let mut cells = cells.into_iter();
            std::array::from_fn(|_| cells.next().flatten().unwrap_or_default())
        };
        Ok(self.rows(sql).await?.into_iter().map(fixed).collect())
    }

    pub(crate) async fn row<const N: usize>(&mut self, sql: &str) -> Result<[String; N]> {
        self.texts(sql).await?.pop().ok_or_else(|| Error::data("PostgreSQL returned no row"))
    }

    /// The value of a query that gives one boolean.
    pub(crate) async fn is_true(&mut self, sql: &str) -> Result<bool> {
        Ok(self.row::<1>(sql).await? == ["t"])
    }

    /// The rows of a query that gives one column of JSON.
    pub(crate) async fn json<T: serde::de::DeserializeOwned>(
        &mut self,
        sql: &str,
    ) -> Result<Vec<T>> {
        let parse = |[json]: [String; 1]| {
            serde_json::from_str(&json).map_err(|cause| {
                Error::data(format!("cannot read PostgreSQL's catalogue: {cause}"))
            })
        };
        self.texts(sql).await?.into_iter().map(parse).collect()
    }

    /// Runs COPY TO STDOUT or START_REPLICATION, up to where its data begins.
    pub(crate) async fn begin_copy(&mut self, sql: &str) -> Result<()> {
        self.send(sql).await?;
        loop {
            match self.incoming.next().await? {
                Message::CopyOutResponse(_) | Message::NoData => return Ok(()),
                Message::ErrorResponse(body) => {
                    return self.outcomes(None, Some(refusal(&body))).await.map(drop);
                }
                _ => {}
            }
        }
    }

    /// The next row of a COPY TO STDOUT.
    pub(crate) async fn copied(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.incoming.next().await? {
                Message::CopyData(body) => return Ok(Some(body.into_bytes())),
                Message::CopyDone => return self.outcomes(None, None).await.map(|_| None),
                Message::ErrorResponse(body) => {
                    return self.outcomes(None, Some(refusal(&body))).await.map(|_| None);
                }
                _ => {}
            }
        }
    }
}
