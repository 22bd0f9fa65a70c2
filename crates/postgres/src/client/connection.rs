//! Runs statements and COPY on one connection, in the simple query protocol.

use bytes::Bytes;
use fallible_iterator::FallibleIterator;
use futures_util::future::BoxFuture;
use piste_home::Host;
use piste_model::{Error, ErrorClass, ErrorScope, Result};
use postgres_protocol::message::backend::{
    CommandCompleteBody, DataRowBody, Message, ParameterStatusBody,
};
use postgres_protocol::message::frontend;
use serde::de::DeserializeOwned;

use super::errors::{connection_failed, server_error};
use super::settings::Purpose;
use super::wire::{self, BUFFER_BYTES, Incoming, Outgoing, Socket};
use crate::{copy, sql};

/// What the server says of its session when no transaction is open.
const STATUS_IDLE: u8 = b'I';

/// A row of a result, as text. NULL is `None`.
pub(crate) type Cells = Vec<Option<String>>;

/// What one statement gave.
#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) rows: Vec<Cells>,
    /// How many rows it returned or changed.
    pub(crate) count: usize,
}

/// A connection to one server.
pub(crate) struct Client {
    pub(crate) incoming: Incoming,
    pub(crate) outgoing: Outgoing,
    /// The one server that it is connected to.
    pub(crate) host: Host,
    /// The server's major version.
    pub(crate) version: u32,
    pub(crate) is_standby: bool,
    /// The process id that the login gave. A pooler makes one up.
    pub(super) login_process_id: i32,
    /// Behind a pooler: the statements that start each transaction, in place of session settings.
    pub(super) local_settings: Option<Vec<String>>,
    in_transaction: bool,
    /// If present, a silent statement may go on for as long as a session of this name is at work.
    watched_application: Option<String>,
}

impl Client {
    /// A client that has not logged in yet.
    pub(super) fn new(socket: Box<dyn Socket>, host: &Host) -> Self {
        let (incoming, outgoing) = wire::split(socket, host.timeout);
        Self {
            incoming,
            outgoing,
            host: host.clone(),
            version: 0,
            is_standby: false,
            login_process_id: 0,
            local_settings: None,
            in_transaction: false,
            watched_application: None,
        }
    }

    /// Whether a pooler is in between, so that the next transaction may run in another session.
    pub(crate) fn is_pooled(&self) -> bool {
        self.local_settings.is_some()
    }

    pub(crate) fn is_in_transaction(&self) -> bool {
        self.in_transaction
    }

    /// Has a statement that outlasts `iotimeout` go on while the server says that it is running.
    /// `application` is the name that this session has logged in with.
    pub(crate) fn wait_while_working(&mut self, application: &str) {
        self.watched_application = Some(application.to_owned());
    }

    async fn next_message(&mut self) -> Result<Message> {
        let mut was_idle = false;
        loop {
            if let Some(message) = self.incoming.next_unless_silent().await? {
                return Ok(message);
            }
            match &self.watched_application {
                // A statement may end just before the question, so its answer gets one more wait.
                Some(application) if !was_idle => {
                    was_idle = !is_working(&self.host, application).await?
                }
                _ => return Err(wire::silence()),
            }
        }
    }

    /// Sends statements. Behind a pooler the settings go first, unless a transaction has them
    /// already. Returns how many statements those are.
    async fn send_query(&mut self, sql: &str) -> Result<usize> {
        piste_connector::trace_statement(sql);
        match &self.local_settings {
            Some(settings) if !self.in_transaction => {
                let sql = format!("{}; {sql}", settings.join("; "));
                self.outgoing.send(|out| frontend::query(&sql, out)).await?;
                Ok(settings.len())
            }
            _ => {
                self.outgoing.send(|out| frontend::query(sql, out)).await?;
                Ok(0)
            }
        }
    }

    /// Runs statements in one round trip. A COPY FROM STDIN among them is given `input`.
    pub(crate) async fn run_with(
        &mut self,
        sql: &str,
        input: Option<&copy::Input>,
    ) -> Result<Vec<Outcome>> {
        let added_statements = self.send_query(sql).await?;
        let outcomes = self.read_outcomes(input, None).await?;
        Ok(outcomes.into_iter().skip(added_statements).collect())
    }

    /// Reads until the server is ready for the next query. It then fails with the first error that
    /// the server has sent, which the caller may have read already.
    async fn read_outcomes(
        &mut self,
        input: Option<&copy::Input>,
        mut first_error: Option<Error>,
    ) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::new();
        let mut rows = Vec::new();
        loop {
            let message = match self.next_message().await {
                Ok(message) => message,
                Err(disconnect) => return Err(first_error.map_or(disconnect, as_fatal)),
            };
            match message {
                Message::DataRow(row) => rows.push(cells(&row)?),
                Message::CommandComplete(body) => {
                    let rows = std::mem::take(&mut rows);
                    outcomes.push(Outcome { rows, count: row_count(&body).unwrap_or(0) });
                }
                Message::CopyInResponse(_) => self.send_copy_input(input).await?,
                Message::ErrorResponse(body) if first_error.is_none() => {
                    first_error = Some(server_error(&body));
                }
                Message::BackendKeyData(body) => self.login_process_id = body.process_id(),
                Message::ParameterStatus(body) => self.note_parameter(&body)?,
                Message::ReadyForQuery(body) => {
                    self.in_transaction = body.status() != STATUS_IDLE;
                    return match first_error {
                        Some(error) => Err(error),
                        None => Ok(outcomes),
                    };
                }
                _ => {}
            }
        }
    }

    /// Reads until the server is ready for the next query.
    pub(super) async fn read_until_ready(&mut self) -> Result<()> {
        self.read_outcomes(None, None).await?;
        Ok(())
    }

    /// Reads what follows an error that the server has sent, and returns the error to report.
    async fn read_past_error(&mut self, error: Error) -> Error {
        match self.read_outcomes(None, Some(error)).await {
            Err(error) => error,
            Ok(_) => Error::internal("an error of the server's got lost"),
        }
    }

    async fn send_copy_input(&mut self, input: Option<&copy::Input>) -> Result<()> {
        if let Some(input) = input {
            for piece in input.encoded() {
                for chunk in piece.chunks(BUFFER_BYTES) {
                    self.outgoing.copy_data(chunk).await?;
                }
            }
        }
        self.outgoing.copy_done().await
    }

    fn note_parameter(&mut self, parameter: &ParameterStatusBody) -> Result<()> {
        if parameter.name().is_ok_and(|name| name == "server_version") {
            let version = parameter.value().map_err(connection_failed)?;
            let major = version.split(|c: char| !c.is_ascii_digit()).next();
            self.version = major.and_then(|major| major.parse().ok()).unwrap_or(0);
        }
        Ok(())
    }

    /// Runs statements, and ignores their results.
    pub(crate) async fn run(&mut self, sql: &str) -> Result<()> {
        self.run_with(sql, None).await?;
        Ok(())
    }

    /// The rows of all the statements.
    pub(crate) async fn rows(&mut self, sql: &str) -> Result<Vec<Cells>> {
        let outcomes = self.run_with(sql, None).await?;
        Ok(outcomes.into_iter().flat_map(|outcome| outcome.rows).collect())
    }

    /// The rows of all the statements, with NULL as empty text. Each must have `N` columns.
    pub(crate) async fn texts<const N: usize>(&mut self, sql: &str) -> Result<Vec<[String; N]>> {
        self.rows(sql).await?.into_iter().map(fixed_width).collect()
    }

    /// The last row of the statements, with NULL as empty text. It must have `N` columns.
    pub(crate) async fn row<const N: usize>(&mut self, sql: &str) -> Result<[String; N]> {
        let last = self.rows(sql).await?.pop();
        fixed_width(last.ok_or_else(|| Error::internal("PostgreSQL returned no row"))?)
    }

    /// The value of a query that gives one boolean.
    pub(crate) async fn is_true(&mut self, sql: &str) -> Result<bool> {
        let [value] = self.row(sql).await?;
        Ok(value == "t")
    }

    /// The rows of a query that gives one column of JSON.
    pub(crate) async fn json<T: DeserializeOwned>(&mut self, sql: &str) -> Result<Vec<T>> {
        let unreadable =
            |cause| Error::data(format!("cannot read PostgreSQL's catalogue: {cause}"));
        let mut values = Vec::new();
        for [json] in self.texts(sql).await? {
            values.push(serde_json::from_str(&json).map_err(unreadable)?);
        }
        Ok(values)
    }

    /// Runs COPY TO STDOUT or START_REPLICATION, up to where its data begins.
    pub(crate) async fn begin_copy(&mut self, sql: &str) -> Result<()> {
        self.send_query(sql).await?;
        loop {
            match self.incoming.next().await? {
                Message::CopyOutResponse(_) | Message::NoData => return Ok(()),
                Message::ErrorResponse(body) => {
                    return Err(self.read_past_error(server_error(&body)).await);
                }
                _ => {}
            }
        }
    }

    /// The next row of a COPY TO STDOUT, or `None` at its end.
    pub(crate) async fn copied(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.incoming.next().await? {
                Message::CopyData(body) => return Ok(Some(body.into_bytes())),
                Message::CopyDone => {
                    self.read_until_ready().await?;
                    return Ok(None);
                }
                Message::ErrorResponse(body) => {
                    return Err(self.read_past_error(server_error(&body)).await);
                }
                _ => {}
            }
        }
    }
}

/// Asks over a new connection whether a session of this name is running a statement.
fn is_working<'a>(host: &'a Host, application: &'a str) -> BoxFuture<'a, Result<bool>> {
    Box::pin(async move {
        let sql = format!(
            "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = {} \
               AND datname = current_database() AND state = 'active' \
               AND wait_event_type IS DISTINCT FROM 'Client')",
            sql::literal(application)
        );
        Client::connect(host, "piste", Purpose::Query).await?.is_true(&sql).await
    })
}

/// Classes an error after which the server has closed the connection. It says more than the
/// disconnect does. Unless a setting has to change, a new connection may succeed.
fn as_fatal(error: Error) -> Error {
    if error.class == ErrorClass::Config {
        return error;
    }
    error.with_class(ErrorClass::Transient).within(ErrorScope::Process)
}

fn cells(row: &DataRowBody) -> Result<Cells> {
    let text =
        |range: std::ops::Range<usize>| String::from_utf8_lossy(&row.buffer()[range]).into_owned();
    row.ranges().map(|range| Ok(range.map(text))).collect().map_err(connection_failed)
}

/// The number that ends a command's tag, as in `UPDATE 3`. Many commands have none.
fn row_count(body: &CommandCompleteBody) -> Option<usize> {
    let last_word = body.tag().ok()?.rsplit(' ').next()?;
    last_word.parse().ok()
}

/// A row's texts, with NULL as empty text. Any other width means that a query and the code that
/// reads it disagree.
fn fixed_width<const N: usize>(cells: Cells) -> Result<[String; N]> {
    match <[Option<String>; N]>::try_from(cells) {
        Ok(cells) => Ok(cells.map(Option::unwrap_or_default)),
        Err(cells) => Err(Error::internal(format!(
            "a query returned {} columns, and {N} were expected",
            cells.len()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_is_empty_text_and_a_wrong_width_is_an_internal_error() {
        let row = || vec![Some("a".to_owned()), None];
        assert_eq!(fixed_width::<2>(row()).unwrap(), ["a", ""]);
        assert_eq!(fixed_width::<1>(row()).unwrap_err().class, ErrorClass::Internal);
        assert_eq!(fixed_width::<3>(row()).unwrap_err().class, ErrorClass::Internal);
    }
}
