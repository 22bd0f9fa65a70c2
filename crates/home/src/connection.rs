//! The settings that say how to reach a database, typed and complete.

use std::path::PathBuf;
use std::time::Duration;

use piste_model::{Error, Result};

use crate::POSTGRES;
use crate::database_type::ConnectionKind;
use crate::host_list::{parse_host_list, split_instance};
use crate::layout::Home;
use crate::process::Process;
use crate::secret::Secret;
use crate::settings::Settings;
use crate::settings_copy::CopiedConnection;

/// How a process reaches its database.
#[derive(Clone, Debug)]
pub enum Connection {
    Host {
        dbtype: &'static str,
        host: Host,
    },
    Snowflake(Snowflake),
    /// That of a process on another host, which cannot be opened here.
    Copied(CopiedConnection),
}

impl Connection {
    /// A text that is equal for connections to one database, if they name its server alike.
    pub fn database_identity(&self) -> String {
        match self {
            Self::Host { dbtype, host } => {
                let is_local = host.server.starts_with('/') || host.server == "::1";
                let server = if is_local { "localhost" } else { &host.server };
                let server = server.to_lowercase().replace("127.0.0.1", "localhost");
                // Only PostgreSQL tells the names of databases apart by their letter case.
                let database = if *dbtype == POSTGRES {
                    host.database.clone()
                } else {
                    host.database.to_lowercase()
                };
                let port = match &host.sql_server.browser {
                    Some(browser) => browser.instance.to_lowercase(),
                    None => host.port.to_string(),
                };
                format!("{dbtype}://{server}:{port}/{database}")
            }
            Self::Snowflake(Snowflake { account, url, database, .. }) => {
                let url = url.as_deref().unwrap_or_default();
                format!("snowflake://{account}/{database}?{url}").to_lowercase()
            }
            Self::Copied(copied) => copied.database.clone(),
        }
    }
}

/// Whether a connection is encrypted, and whether the server's certificate is checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tls {
    /// Checked against the system's certificate authorities, and those in the file.
    Verify { authorities: Option<PathBuf> },
    /// Encrypted, with any certificate accepted.
    Trust,
    /// Not encrypted.
    Off,
}

/// A database on a server that is reached by host and port.
#[derive(Clone, Debug)]
pub struct Host {
    /// For PostgreSQL it may list several hosts, which [`Self::each`] gives one by one, or be the
    /// folder of a Unix socket.
    pub server: String,
    pub port: u16,
    pub database: String,
    pub user: String,
    pub password: Secret,
    pub tls: Tls,
    /// The longest wait for one server to accept a connection.
    pub connect_timeout: Duration,
    /// The longest silence in an answer.
    pub timeout: Duration,
    pub sql_server: SqlServerOptions,
    pub postgres: PostgresOptions,
}

/// The ways to reach a server and log in that only PostgreSQL has.
#[derive(Clone, Debug)]
pub struct PostgresOptions {
    /// A server that offers no TLS is used without.
    pub may_be_unencrypted: bool,
    /// A certificate from an authority in `tlsca` may be for any name.
    pub accepts_any_name: bool,
    /// The PEM file with the client's certificate, and the one with its key.
    pub client_certificate: Option<(PathBuf, PathBuf)>,
    pub channel_binding: ChannelBinding,
}

/// Whether a SCRAM login proves that nobody stands between the client and the server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChannelBinding {
    Off,
    /// If the server offers it.
    Prefer,
    /// Any other kind of login is refused.
    Require,
}

/// The ways to reach a server and log in that only SQL Server has.
#[derive(Clone, Debug, Default)]
pub struct SqlServerOptions {
    /// Present if the port is to be asked of SQL Server Browser.
    pub browser: Option<Browser>,
    /// A Microsoft Entra access token, in place of the password.
    pub token: Option<Secret>,
    /// TLS starts with the first byte, as in TDS 8.
    pub has_strict_tls: bool,
    /// The name to expect in the certificate, if that is not the host's.
    pub certificate_name: Option<String>,
}

/// A named instance, and the UDP port of the service that knows its TCP port.
#[derive(Clone, Debug)]
pub struct Browser {
    pub instance: String,
    pub port: u16,
}

impl Host {
    /// One `Host` for each that `server` lists, in its order.
    pub fn each(&self) -> Vec<Self> {
        let Some(list) = parse_host_list(&self.server) else { return vec![self.clone()] };
        let mut hosts = Vec::new();
        for listed in list {
            let port = listed.port.unwrap_or(self.port);
            hosts.push(Self { server: listed.name.to_owned(), port, ..self.clone() });
        }
        hosts
    }
}

/// A database in a Snowflake account.
#[derive(Clone, Debug)]
pub struct Snowflake {
    pub account: String,
    pub region: Option<String>,
    /// Replaces the address that follows from the account and the region.
    pub url: Option<String>,
    pub warehouse: Option<String>,
    pub role: Option<String>,
    pub database: String,
    pub user: String,
    pub login: Login,
    /// The driver whose protocol piste says it speaks, as `name/version`.
    pub client_id: String,
    pub tls: Tls,
}

/// How a user proves who they are to Snowflake.
#[derive(Clone, Debug)]
pub enum Login {
    Password(Secret),
    KeyPair {
        /// The private key, in PEM.
        key: Secret,
        passphrase: Option<Secret>,
    },
    /// A programmatic access token, which Snowflake has issued.
    AccessToken(Secret),
    OAuth(Secret),
}

const LOGIN_SECRETS: [&str; 6] =
    ["password", "privatekey", "privatekeyfile", "token", "oauthtoken", "tlscert"];

/// For each `authtype`, the parameters that ask for it.
const AUTHTYPE_SECRETS: [&[&str]; 4] = [
    &["password"],
    &["privatekey", "privatekeyfile", "privatekeypassphrase"],
    &["token"],
    &["oauthtoken"],
];

impl Settings {
    /// The connection, of the kind that the type of database declares.
    pub fn connection(&self) -> Result<Connection> {
        if let Some(copied) = &self.copied_connection {
            return Ok(Connection::Copied(copied.clone()));
        }
        let database_type = self.database_type()?;
        match database_type.connection {
            ConnectionKind::Host { needs_password, .. } => {
                let host = self.host()?;
                if needs_password && !self.is_given("password") && !self.is_given("token") {
                    return Err(self.missing("password"));
                }
                Ok(Connection::Host { dbtype: database_type.name, host })
            }
            ConnectionKind::Snowflake => Ok(Connection::Snowflake(self.snowflake()?)),
        }
    }

    /// Whether it lacks the password, key or token without which no login can succeed.
    pub fn lacks_secret(&self) -> Result<bool> {
        let needs_secret = match self.database_type()?.connection {
            ConnectionKind::Host { needs_password, .. } => needs_password,
            ConnectionKind::Snowflake => true,
        };
        Ok(needs_secret && !self.has_secret())
    }

    /// Whether it has a password, key, token or certificate to log in with.
    pub fn has_secret(&self) -> bool {
        LOGIN_SECRETS.iter().any(|name| self.is_given(name))
    }

    /// Whether a parameter gives such a thing.
    pub fn is_login_secret(name: &str) -> bool {
        LOGIN_SECRETS.contains(&name)
    }

    /// Which database it leads to, as in [`Connection::database_identity`]. It needs no secret.
    pub fn database_identity(&self) -> Result<String> {
        let mut complete = self.clone();
        if self.lacks_secret()? {
            complete.values.remove("authtype");
            complete.values.remove("privatekeypassphrase");
            complete.values.insert("password", "none".to_owned());
        }
        Ok(complete.connection()?.database_identity())
    }

    fn host(&self) -> Result<Host> {
        let given: String = self.required("server")?;
        let (server, instance) = split_instance(&given);
        Ok(Host {
            server: server.to_owned(),
            sql_server: self.sql_server_options(instance)?,
            postgres: self.postgres_options()?,
            port: self.required("port")?,
            database: self.required("dbname")?,
            user: self.required("user")?,
            password: Secret::parse("password", self.get("password").unwrap_or_default()),
            tls: self.tls()?,
            connect_timeout: self.seconds("connecttimeout")?,
            timeout: self.seconds("iotimeout")?,
        })
    }

    fn postgres_options(&self) -> Result<PostgresOptions> {
        let certificate: Option<PathBuf> = self.optional("tlscert")?;
        let key: Option<PathBuf> = self.optional("tlskey")?;
        Ok(PostgresOptions {
            may_be_unencrypted: self.get("tls") == Some("prefer"),
            accepts_any_name: self.get("tls") == Some("verifyca"),
            // One file may hold both.
            client_certificate: certificate.map(|file| (file.clone(), key.unwrap_or(file))),
            channel_binding: match self.get("channelbinding") {
                Some("require") => ChannelBinding::Require,
                Some("prefer") => ChannelBinding::Prefer,
                _ => ChannelBinding::Off,
            },
        })
    }

    /// As in Microsoft's drivers, a port that is given wins over an instance's name.
    fn sql_server_options(&self, instance: Option<&str>) -> Result<SqlServerOptions> {
        let browser = match instance {
            Some(instance) if !self.is_given("port") => {
                Some(Browser { instance: instance.to_owned(), port: self.required("browserport")? })
            }
            _ => None,
        };
        Ok(SqlServerOptions {
            browser,
            token: self.get("token").map(|token| Secret::parse("token", token)),
            has_strict_tls: self.get("tls") == Some("strict"),
            certificate_name: self.optional("tlsname")?,
        })
    }

    fn snowflake(&self) -> Result<Snowflake> {
        Ok(Snowflake {
            account: self.required("account")?,
            region: self.optional("region")?,
            url: self.optional("url")?,
            warehouse: self.optional("warehouse")?,
            role: self.optional("role")?,
            database: self.required("dbname")?,
            user: self.required("user")?,
            login: self.snowflake_login()?,
            client_id: self.required("clientid")?,
            tls: self.tls()?,
        })
    }

    fn snowflake_login(&self) -> Result<Login> {
        Ok(match self.authtype()? {
            0 => Login::Password(self.required_secret("password")?),
            1 => {
                let passphrase = self.required_secret("privatekeypassphrase").ok();
                Login::KeyPair { key: self.private_key()?, passphrase }
            }
            2 if self.is_given("password") => Login::AccessToken(self.required_secret("password")?),
            2 => Login::AccessToken(self.required_secret("token")?),
            _ => Login::OAuth(self.required_secret("oauthtoken")?),
        })
    }

    /// The one that is given, or else the one that the secret asks for.
    fn authtype(&self) -> Result<usize> {
        if let Some(given) = self.optional("authtype")? {
            return Ok(given);
        }
        let given_secret = |(authtype, names): (usize, &&[&'static str])| {
            Some((authtype, *names.iter().find(|name| self.is_given(name))?))
        };
        let given: Vec<_> = AUTHTYPE_SECRETS.iter().enumerate().filter_map(given_secret).collect();
        match given.as_slice() {
            [] => Err(self.missing("privatekeyfile, token, oauthtoken or password")),
            [(authtype, _)] => Ok(*authtype),
            [(_, first), (_, second), ..] => {
                let problem = format!("{first} and {second} are two ways to log in");
                Err(Error::config(problem).advice(format!("Unset one, as with {first}=")))
            }
        }
    }

    fn private_key(&self) -> Result<Secret> {
        if let Some(path) = self.optional("privatekeyfile")? {
            return Ok(Secret::in_file("privatekeyfile", path));
        }
        self.required_secret("privatekey").map_err(|_| self.missing("privatekey or privatekeyfile"))
    }

    pub(crate) fn tls(&self) -> Result<Tls> {
        Ok(match self.get("tls") {
            Some("trust" | "prefer") => Tls::Trust,
            Some("off") => Tls::Off,
            _ => Tls::Verify { authorities: self.optional("tlsca")? },
        })
    }
}

impl Home {
    /// Reads how a prepared process reaches its database.
    pub fn connection(&self, process: Process) -> Result<Connection> {
        self.typed_settings(process, Settings::connection)
    }
}
