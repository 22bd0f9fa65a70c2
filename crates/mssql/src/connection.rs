//! The driver, and what its errors mean.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use piste_connector::trace_statement;
use piste_home::{Host, Tls};
use piste_model::{Error, ErrorClass, ErrorScope, Result};
use tiberius::error::Error as DriverError;
use tiberius::{AuthMethod, Client, ColumnData, Config, EncryptionLevel, FromSql, ToSql, TokenRow};
use tokio::net::TcpStream;
use tokio_util::compat::{Compat, TokioAsyncWriteCompatExt};

use crate::lsn::Lsn;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const PACKET_BYTES: u32 = 16_384;
const PATIENT_LOCKS: &str = "SET LOCK_TIMEOUT 60000";
/// While piste waits for a table lock, the application's writes queue up behind it.
const BRIEF_LOCKS: &str = "SET LOCK_TIMEOUT 2000";

const LOGIN_FAILED: u32 = 18456;
const CANNOT_OPEN_DATABASE: u32 = 4060;
const TRANSIENT: &[u32] = &[
    64, 233, 596, 601, 701, 922, 976, 978, 983, 997, 1204, 1205, 1222, 3906, 3956, 3958, 3961,
    4221, 6005, 8645, 9002, 10053, 10054, 10060, 10928, 10929, 17142, 18401, 40143, 40197, 40501,
    40540, 40613, 49918, 49919, 49920,
];
const NOT_ALLOWED: &[u32] = &[
    229,
    230,
    262,
    1088,
    4701,
    8104,
    297,
    300,
    916,
    2760,
    3952,
    5011,
    15151,
    15247,
    18452,
    LOGIN_FAILED,
    18470,
    18486,
    18487,
    18488,
    22902,
    22904,
    22988,
    40615,
];

const BAD_VALUE: &[u32] = &[
    220, 232, 235, 241, 242, 244, 245, 248, 295, 298, 511, 515, 547, 1946, 2628, 6522, 7139, 8114,
    8115, 8134, 8152, 8169, 9400, 9402, 9411, 9420, 9436, 13609,
];

/// Where to connect, and whether that has ever worked.
#[derive(Clone)]
pub struct Server {
    settings: Arc<Host>,
    reached: Arc<AtomicBool>,
}

impl Server {
    pub fn new(settings: &Host) -> Self {
        Self { settings: Arc::new(settings.clone()), reached: Arc::default() }
    }

    pub(crate) fn user(&self) -> &str {
        &self.settings.user
    }

    pub(crate) fn database(&self) -> &str {
        &self.settings.database
    }

    pub(crate) async fn connect(&self) -> Result<Connection> {
        self.connect_as("piste").await
    }

    pub(crate) async fn connect_as(&self, application: &str) -> Result<Connection> {
        let Host { server, port, .. } = self.settings.as_ref();
        let mut config = self.config()?;
        config.application_name(application);
        let client = match open(config.clone(), server, *port).await {
            // Azure's gateway hands each login on to the node that holds the database.
            Err(DriverError::Routing { host, port }) => {
                config.host(&host);
                config.port(port);
                open(config, host.split('\\').next().unwrap_or(&host), port).await
            }
            other => other,
        };
        let client = client.map_err(|cause| self.login_error(cause))?;
        self.reached.store(true, Ordering::Relaxed);
        let mut connection = Connection {
            client,
            database: self.settings.database.clone(),
            user: self.settings.user.clone(),
        };
        connection
            .batch(&format!(
                "SET XACT_ABORT ON; SET NOCOUNT ON; SET TEXTSIZE 2147483647; {PATIENT_LOCKS}"
            ))
            .await?;
        Ok(connection)
    }

    fn config(&self) -> Result<Config> {
        let settings = &self.settings;
        let mut config = Config::new();
        config.host(&settings.server);
        config.port(settings.port);
        config.database(&settings.database);

        config.authentication(AuthMethod::sql_server(&settings.user, settings.password.reveal()?));
        config.packet_size(PACKET_BYTES);
        config.command_timeout(Some(settings.timeout));
        config.encryption(EncryptionLevel::Required);
        match &settings.tls {
            Tls::Verify { authorities: None } => {}
            Tls::Verify { authorities: Some(path) } => config.trust_cert_ca_bundle(
                std::fs::read(path).map_err(|cause| Error::file("read tlsca", path, &cause))?,
            ),
            Tls::Trust => config.trust_cert(),
            Tls::Off => config.encryption(EncryptionLevel::NotSupported),
        }
        Ok(config)
    }

    fn login_error(&self, cause: DriverError) -> Error {
        let Host { server, port, database, user, password, tls, .. } = self.settings.as_ref();
        let error = match (&cause, cause.code()) {
            (_, Some(LOGIN_FAILED)) => {
                classify(cause).advice(format!("Check user ({user}) and {}", password.origin()))
            }
            // During a failover a database cannot be opened for a moment; a misspelled one never.
            (_, Some(CANNOT_OPEN_DATABASE)) if self.reached.load(Ordering::Relaxed) => {
                Error::transient(classify(cause))
            }
            (_, Some(CANNOT_OPEN_DATABASE)) => Error::config(classify(cause))
                .advice(format!("Check dbname ({database}), and that {user} is a user in it")),
            (DriverError::Protocol(message), _) if message.contains("encryption") => Error::config(
                "the server does not offer TLS. Give it a certificate, or use tls=off",
            ),
            (DriverError::Tls(_) | DriverError::Io { .. }, _) if is_about_certificates(&cause) => {
                Error::config(&cause).advice(match tls {
                    Tls::Off => "The server demands TLS: use tls=verify or tls=trust",
                    _ => {
                        "Name a PEM file with the certificate of the server's authority in tlsca, \
                          and the server as its certificate does; or skip the check with tls=trust"
                    }
                })
            }
            _ => classify(cause),
        };
        error.context(format!("cannot connect to SQL Server at {server}:{port}"))
    }
}

/// The driver turns every TLS failure into text, and most of them into I/O errors.
fn is_about_certificates(cause: &DriverError) -> bool {
    matches!(cause, DriverError::Tls(_)) || cause.to_string().to_lowercase().contains("certificate")
}

async fn open(
    config: Config,
    host: &str,
    port: u16,
) -> tiberius::Result<Client<Compat<TcpStream>>> {
    let socket = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((host, port))).await;
    let socket = socket.map_err(std::io::Error::from)??;
    socket.set_nodelay(true)?;
    Client::connect(config, socket.compat_write()).await
}

fn classify(cause: DriverError) -> Error {
    match cause {
        DriverError::Server(error) => {
            let class = match error.code() {
                code if NOT_ALLOWED.contains(&code) => ErrorClass::Config,
                code if TRANSIENT.contains(&code) || error.class() >= 17 => ErrorClass::Transient,
                // The CDC procedures wrap the error that stopped them in one of their own.
                22830..=22837
                    if ["1205", "1222"].iter().any(|code| error.message().contains(code)) =>
                {
                    ErrorClass::Transient
                }
                _ => ErrorClass::Data,
            };
            let scope = match error.code() {
                _ if class != ErrorClass::Data => ErrorScope::Process,
                2601 | 2627 => ErrorScope::Key,
                code if BAD_VALUE.contains(&code) => ErrorScope::Row,
                _ => ErrorScope::Table,
            };
            Error::new(class, format!("{} (SQL Server error {})", error.message(), error.code()))
                .within(scope)
        }
        DriverError::Io { message, .. } => {
            Error::transient(format!("connection failed: {message}"))
        }
        DriverError::Protocol(_) | DriverError::Tls(_) => Error::transient(cause),
        other => Error::data(other),
    }
}

pub(crate) type Parameters<'a> = &'a [&'a dyn ToSql];

pub(crate) struct Connection {
    client: Client<Compat<TcpStream>>,
    pub(crate) database: String,
    pub(crate) user: String,
}

impl Connection {
    /// Sends a plain batch, whose SET options and transactions outlast it.
    pub(crate) async fn batch(&mut self, sql: &str) -> Result<()> {
        self.batch_rows(sql).await.map(drop)
    }

    pub(crate) async fn batch_rows(&mut self, sql: &str) -> Result<Vec<Row>> {
        trace_statement(sql);
        let answer = self.client.simple_query(sql).await.map_err(classify)?;
        answer.into_row_stream().map_ok(Row).map_err(classify).try_collect().await
    }

    /// The driver cannot recover from a value that it refuses, so none may be over 65,535 bytes.
    pub(crate) async fn bulk_load<'a>(
        &mut self,
        table: &str,
        columns: &[&str],
        rows: impl Iterator<Item = Vec<ColumnData<'a>>>,
    ) -> Result<()> {
        trace_statement(&format!("INSERT BULK {table}"));
        let mut request =
            self.client.bulk_insert_columns(table, columns).await.map_err(classify)?;
        for cells in rows {
            let mut row = TokenRow::with_capacity(cells.len());
            cells.into_iter().for_each(|cell| row.push(cell));
            request.send(row).await.map_err(classify)?;
        }
        request.finalize().await.map(drop).map_err(classify)
    }

    pub(crate) async fn wait_for_locks_briefly(&mut self, briefly: bool) -> Result<()> {
        self.batch(if briefly { BRIEF_LOCKS } else { PATIENT_LOCKS }).await
    }

    /// The rows of each of the `N` statements in `sql`.
    pub(crate) async fn results<const N: usize>(
        &mut self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<[Vec<Row>; N]> {
        let mut results = std::array::from_fn(|_| Vec::new());
        let mut rows = self.stream(sql, parameters).await?;
        while let Some(row) = rows.try_next().await? {
            if let Some(result) = results.get_mut(row.0.result_index()) {
                result.push(row);
            }
        }
        Ok(results)
    }

    /// The rows of all the statements.
    pub(crate) async fn rows(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        self.stream(sql, parameters).await?.try_collect().await
    }

    pub(crate) async fn row(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<Row> {
        let row = self.rows(sql, parameters).await?.pop();
        row.ok_or_else(|| Error::config(format!("SQL Server returned no row for: {sql}")))
    }

    /// The driver reports a server's error at the end, so read the stream to its end.
    pub(crate) async fn stream<'a>(
        &'a mut self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<impl Stream<Item = Result<Row>> + Unpin + use<'a>> {
        trace_statement(sql);
        let answer = self.client.query(sql.to_owned(), parameters).await.map_err(classify)?;
        Ok(answer.into_row_stream().map_ok(Row).map_err(classify))
    }
}

pub(crate) struct Row(tiberius::Row);

impl Row {
    pub(crate) fn optional<'a, T: FromSql<'a>>(&'a self, column: usize) -> Result<Option<T>> {
        self.0.try_get(column).map_err(classify)
    }

    pub(crate) fn get<'a, T: FromSql<'a>>(&'a self, column: usize) -> Result<T> {
        let unexpected =
            || Error::data(format!("SQL Server returned NULL in column {}", column + 1));
        self.optional(column)?.ok_or_else(unexpected)
    }

    pub(crate) fn text(&self, column: usize) -> Result<String> {
        self.get::<&str>(column).map(str::to_owned)
    }

    pub(crate) fn named<'a, T: FromSql<'a>>(&'a self, column: &str) -> Option<T> {
        self.0.try_get(column).ok().flatten()
    }

    pub(crate) fn lsn(&self, column: usize) -> Result<Option<Lsn>> {
        self.optional::<&[u8]>(column)?.map(Lsn::from_bytes).transpose()
    }

    /// The cells from the given column on.
    pub(crate) fn cells(
        &self,
        from: usize,
    ) -> impl Iterator<Item = &tiberius::ColumnData<'static>> {
        self.0.cells().skip(from).map(|(_, cell)| cell)
    }
}

/// For views and procedures that need rights which piste can do without.
pub(crate) fn unless_refused<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is_transient() => Err(error),
        outcome => Ok(outcome.ok()),
    }
}
