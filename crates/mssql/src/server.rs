//! Opens connections to a server, and explains why a login failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use piste_home::{Host, Tls};
use piste_model::{Error, Result};
use socket2::{SockRef, TcpKeepalive};
use tiberius::error::Error as DriverError;
use tiberius::{AuthMethod, Client, Config, EncryptionLevel};
use tokio::net::TcpStream;
use tokio_util::compat::TokioAsyncWriteCompatExt;

use crate::connection::{Connection, DriverClient};
use crate::errors::{CANNOT_OPEN_DATABASE, LOGIN_FAILED, classify};
use crate::watchdog::Watchdog;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// After this much silence, the system starts to check that the server is still there.
const KEEPALIVE_TIME: Duration = Duration::from_secs(30);
const PACKET_BYTES: u32 = 16_384;

/// A database to connect to.
#[derive(Clone)]
pub struct Server {
    settings: Arc<Host>,
    /// Whether a login has ever succeeded, on this value or on a clone of it.
    has_connected: Arc<AtomicBool>,
}

impl Server {
    pub fn new(settings: &Host) -> Self {
        Self { settings: Arc::new(settings.clone()), has_connected: Arc::default() }
    }

    pub(crate) fn user(&self) -> &str {
        &self.settings.user
    }

    pub(crate) fn database(&self) -> &str {
        &self.settings.database
    }

    pub(crate) async fn connect(&self) -> Result<Connection> {
        let mut config = self.driver_config()?;
        config.application_name("piste");
        self.connect_with(config).await
    }

    /// Connects for statements that may work for longer than `iotimeout`. The server shows the
    /// `application` as the session's program.
    pub(crate) async fn connect_for_long_work(&self, application: &str) -> Result<Connection> {
        let interval = self.settings.timeout;
        let mut config = self.driver_config()?;
        config.application_name(application);
        config.command_timeout(None);
        let start = async {
            let mut connection = self.connect_with(config).await?;
            let session_id = connection.row("SELECT CAST(@@SPID AS int)", &[]).await?.get(0)?;
            connection.watchdog = Some(Watchdog { server: self.clone(), session_id, interval });
            Ok(connection)
        };
        let outcome = tokio::time::timeout(CONNECT_TIMEOUT + interval, start).await;
        outcome.map_err(|_| {
            Error::transient("connection failed: the server did not answer the login")
        })?
    }

    async fn connect_with(&self, mut config: Config) -> Result<Connection> {
        let Host { server, port, .. } = self.settings.as_ref();
        let login = match log_in(config.clone(), server, *port).await {
            // Azure's gateway hands each login on to the node that holds the database.
            Err(DriverError::Routing { host, port }) => {
                config.host(&host);
                config.port(port);
                let without_instance = host.split('\\').next().unwrap_or(&host);
                log_in(config, without_instance, port).await
            }
            other => other,
        };
        let client = login.map_err(|cause| self.login_error(cause))?;
        self.has_connected.store(true, Ordering::Relaxed);
        Connection::start(client, &self.settings).await
    }

    fn driver_config(&self) -> Result<Config> {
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
            Tls::Verify { authorities: Some(path) } => {
                let bundle =
                    std::fs::read(path).map_err(|cause| Error::file("read tlsca", path, &cause))?;
                config.trust_cert_ca_bundle(bundle);
            }
            Tls::Trust => config.trust_cert(),
            Tls::Off => config.encryption(EncryptionLevel::NotSupported),
        }
        Ok(config)
    }

    /// Classifies a failed login, and names the settings to check.
    fn login_error(&self, cause: DriverError) -> Error {
        let Host { server, port, database, user, password, tls, .. } = self.settings.as_ref();
        let error = match (&cause, cause.code()) {
            (_, Some(LOGIN_FAILED)) => {
                classify(cause).advice(format!("Check user ({user}) and {}", password.origin()))
            }
            // During a failover a database cannot be opened for a moment; a misspelled one never.
            (_, Some(CANNOT_OPEN_DATABASE)) if self.has_connected.load(Ordering::Relaxed) => {
                Error::transient(classify(cause))
            }
            (_, Some(CANNOT_OPEN_DATABASE)) => Error::config(classify(cause))
                .advice(format!("Check dbname ({database}), and that {user} is a user in it")),
            (DriverError::Protocol(message), _) if message.contains("encryption") => Error::config(
                "the server does not offer TLS. Give it a certificate, or use tls=off",
            ),
            _ if is_tls_failure(&cause) => Error::config(&cause).advice(tls_advice(tls)),
            _ => classify(cause),
        };
        error.context(format!("cannot connect to SQL Server at {server}:{port}"))
    }
}

/// Whether a login failed in the TLS handshake.
///
/// The driver turns every TLS failure into text, and most of them into I/O errors.
fn is_tls_failure(cause: &DriverError) -> bool {
    match cause {
        DriverError::Tls(_) => true,
        DriverError::Io { .. } => cause.to_string().to_lowercase().contains("certificate"),
        _ => false,
    }
}

fn tls_advice(tls: &Tls) -> &'static str {
    match tls {
        Tls::Off => "The server demands TLS: use tls=verify or tls=trust",
        _ => {
            "Name a PEM file with the certificate of the server's authority in tlsca, \
             and the server as its certificate does; or skip the check with tls=trust"
        }
    }
}

async fn log_in(config: Config, host: &str, port: u16) -> tiberius::Result<DriverClient> {
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect((host, port))).await;
    let socket = connected.map_err(std::io::Error::from)??;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_TIME))?;
    Client::connect(config, socket.compat_write()).await
}
