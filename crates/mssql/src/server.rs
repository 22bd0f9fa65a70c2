//! Opens connections to a server, and explains why a login failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use piste_home::{Host, Tls};
use piste_model::{Error, Result};
use tiberius::error::Error as DriverError;
use tiberius::{AuthMethod, Client, Config, EncryptionLevel};
use tokio_util::compat::TokioAsyncWriteCompatExt;

use crate::connection::{Connection, DriverClient};
use crate::dial;
use crate::errors::{CANNOT_OPEN_DATABASE, LOGIN_FAILED, classify, reason_of};
use crate::watchdog::Watchdog;

/// Under TLS the server takes no more than 16,383.
const PACKET_BYTES: u32 = 16_000;
/// The server's error for a Windows login from a domain that it does not trust.
const UNTRUSTED_DOMAIN: u32 = 18452;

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
        let outcome = tokio::time::timeout(self.settings.connect_timeout + interval, start).await;
        outcome.map_err(|_| {
            Error::transient("connection failed: the server did not answer the login")
        })?
    }

    async fn connect_with(&self, mut config: Config) -> Result<Connection> {
        let Host { server, port, sql_server, connect_timeout, .. } = self.settings.as_ref();
        let port = match &sql_server.browser {
            Some(browser) => {
                let port = dial::instance_port(server, browser).await;
                port.map_err(|error| error.context(self.cannot_connect()))?
            }
            None => *port,
        };
        config.port(port);
        let login = match log_in(config.clone(), server, port, *connect_timeout).await {
            // Azure's gateway hands each login on to the node that holds the database.
            Err(DriverError::Routing { host, port }) => {
                let without_instance = host.split('\\').next().unwrap_or(&host);
                config.host(&host);
                config.port(port);
                if sql_server.certificate_name.is_none() {
                    config.hostname_in_certificate(without_instance);
                }
                log_in(config, without_instance, port, *connect_timeout).await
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
        config.database(&settings.database);
        config.authentication(self.authentication()?);
        config.packet_size(PACKET_BYTES);
        config.handshake_timeout(Some(settings.connect_timeout));
        config.command_timeout(Some(settings.timeout));
        let is_strict = settings.sql_server.has_strict_tls;
        config.encryption(if is_strict {
            EncryptionLevel::Strict
        } else {
            EncryptionLevel::Required
        });
        if let Some(name) = &settings.sql_server.certificate_name {
            config.hostname_in_certificate(name);
        }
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

    /// Only a Windows login has a backslash in its name.
    fn authentication(&self) -> Result<AuthMethod> {
        let Host { user, password, sql_server, .. } = self.settings.as_ref();
        Ok(match &sql_server.token {
            Some(token) => AuthMethod::aad_token(token.reveal()?),
            None if user.contains('\\') => AuthMethod::windows(user, password.reveal()?),
            None => AuthMethod::sql_server(user, password.reveal()?),
        })
    }

    pub(crate) fn uses_token(&self) -> bool {
        self.settings.sql_server.token.is_some()
    }

    fn cannot_connect(&self) -> String {
        let Host { server, port, sql_server, .. } = self.settings.as_ref();
        match &sql_server.browser {
            Some(browser) => {
                format!("cannot connect to SQL Server at {server}\\{}", browser.instance)
            }
            None => format!("cannot connect to SQL Server at {server}:{port}"),
        }
    }

    /// Classifies a failed login, and names the settings to check.
    fn login_error(&self, cause: DriverError) -> Error {
        let Host { database, user, password, tls, sql_server, .. } = self.settings.as_ref();
        let error = match (&cause, cause.code()) {
            (_, Some(LOGIN_FAILED | UNTRUSTED_DOMAIN)) => {
                let advice = match &sql_server.token {
                    Some(token) => format!("Check that {} has not expired", token.origin()),
                    None => format!("Check user ({user}) and {}", password.origin()),
                };
                classify(cause).advice(advice)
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
            _ if is_tls_failure(&cause) => {
                Error::config(format!("the TLS handshake failed: {}", reason_of(&cause)))
                    .advice(tls_advice(tls))
            }
            // A server that is starting or stopping does the same, so this stays transient.
            _ if is_cut_handshake(&cause) && !self.has_connected.load(Ordering::Relaxed) => {
                classify(cause).advice(handshake_advice(self.settings.as_ref()))
            }
            _ => classify(cause),
        };
        error.context(self.cannot_connect())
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

/// Whether the server took the connection, and then ended it before the login.
fn is_cut_handshake(cause: &DriverError) -> bool {
    use std::io::ErrorKind::{
        BrokenPipe, ConnectionAborted, ConnectionReset, InvalidData, UnexpectedEof,
    };
    matches!(
        cause,
        DriverError::Io {
            kind: BrokenPipe | ConnectionAborted | ConnectionReset | InvalidData | UnexpectedEof,
            ..
        }
    )
}

fn handshake_advice(settings: &Host) -> &'static str {
    if settings.sql_server.has_strict_tls {
        "If the server is older than 2022 or has no certificate, use tls=verify"
    } else {
        "If the server forces strict encryption, use tls=strict. If it runs on Windows Server \
         2012 R2 or older, it needs TLS 1.2 with an ECDHE and AES-GCM cipher suite"
    }
}

fn tls_advice(tls: &Tls) -> &'static str {
    match tls {
        Tls::Off => "The server demands TLS: use tls=verify or tls=trust",
        _ => {
            "Name a PEM file with the certificate of the server's authority in tlsca, \
             and the server as its certificate does, or give that name in tlsname; or \
             skip the check with tls=trust"
        }
    }
}

async fn log_in(
    config: Config,
    host: &str,
    port: u16,
    connect_timeout: Duration,
) -> tiberius::Result<DriverClient> {
    let socket = dial::connect(host, port, connect_timeout).await?;
    Client::connect(config, socket.compat_write()).await
}
