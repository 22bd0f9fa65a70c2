use std::path::PathBuf;
use std::time::Duration;

use piste_model::Result;

use crate::parameters::{MSSQL, SNOWFLAKE};
use crate::{Secret, Settings};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tls {
    /// Against the system's certificate authorities, and those in the file.
    Verify {
        authorities: Option<PathBuf>,
    },
    Trust,
    Off,
}

/// A database on a server that is reached by host and port.
#[derive(Clone, Debug)]
pub struct Host {
    /// For PostgreSQL it may list several hosts, which [`Self::each`] gives one by one.
    pub server: String,
    pub port: u16,
    pub database: String,
    pub user: String,
    pub password: Secret,
    pub tls: Tls,
    /// The longest silence in an answer.
    pub timeout: Duration,
}

impl Host {
    pub fn each(&self) -> Vec<Self> {
        let Some(list) = host_list(&self.server) else { return vec![self.clone()] };
        let one = |(server, port): (&str, Option<u16>)| Self {
            server: server.to_owned(),
            port: port.unwrap_or(self.port),
            ..self.clone()
        };
        list.into_iter().map(one).collect()
    }
}

/// Reads `one:5433, other, [::1]:5434`. `None` for anything but such a list of two or more.
pub(crate) fn host_list(text: &str) -> Option<Vec<(&str, Option<u16>)>> {
    fn entry(text: &str) -> Option<(&str, Option<u16>)> {
        let (name, port) = match text.rsplit_once(':') {
            Some((name, port)) if !name.contains(':') || name.ends_with(']') => {
                (name, Some(port.parse().ok().filter(|&port| port > 0)?))
            }
            _ => (text, None),
        };
        let name = name.trim_start_matches('[').trim_end_matches(']');
        // Digits alone are a port after a comma, as SQL Server's tools write it.
        let is_name =
            !name.contains(['\\', '/', ' ']) && !name.bytes().all(|byte| byte.is_ascii_digit());
        is_name.then_some((name, port))
    }
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(entry).collect::<Option<Vec<_>>>().filter(|list| list.len() > 1)
}

#[derive(Clone, Debug)]
pub enum Login {
    Password(Secret),
    KeyPair(Secret),
    AccessToken(Secret),
}

#[derive(Clone, Debug)]
pub struct Snowflake {
    pub account: String,
    pub region: Option<String>,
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

#[derive(Clone, Debug)]
pub enum Connection {
    SqlServer(Host),
    Postgres(Host),
    Snowflake(Snowflake),
}

impl Settings {
    pub fn connection(&self) -> Result<Connection> {
        let dbtype: String = self.required("dbtype")?;
        let tls = self.tls()?;
        Ok(if dbtype != SNOWFLAKE {
            let kind = if dbtype == MSSQL { Connection::SqlServer } else { Connection::Postgres };
            kind(Host {
                server: self.required("server")?,
                port: self.required("port")?,
                database: self.required("dbname")?,
                user: self.required("user")?,
                // PostgreSQL may trust the connection without one.
                password: if dbtype == MSSQL {
                    self.secret("password")?
                } else {
                    Secret::parse("password", self.get("password").unwrap_or_default())
                },
                tls,
                timeout: self.seconds("iotimeout")?,
            })
        } else {
            Connection::Snowflake(Snowflake {
                account: self.required("account")?,
                region: self.optional("region")?,
                url: self.optional("url")?,
                warehouse: self.optional("warehouse")?,
                role: self.optional("role")?,
                database: self.required("dbname")?,
                user: self.required("user")?,
                login: self.login()?,
                client_id: self.required("clientid")?,
                tls,
            })
        })
    }

    pub(crate) fn tls(&self) -> Result<Tls> {
        Ok(match self.get("tls") {
            Some("trust") => Tls::Trust,
            Some("off") => Tls::Off,
            _ => Tls::Verify { authorities: self.optional("tlsca")? },
        })
    }

    fn login(&self) -> Result<Login> {
        Ok(match (self.required("authtype")?, self.optional("privatekeyfile")?) {
            (0, _) => Login::Password(self.secret("password")?),
            (1, Some(path)) => Login::KeyPair(Secret::in_file("privatekeyfile", path)),
            (1, None) => Login::KeyPair(
                self.secret("privatekey")
                    .map_err(|_| self.missing("privatekey or privatekeyfile"))?,
            ),
            _ => Login::AccessToken(self.secret("password")?),
        })
    }
}
