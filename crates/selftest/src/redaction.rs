//! Keeps the connection's secrets out of the report, also where a server's message repeats one.

use piste_home::{Connection, Login, Secret};

/// Knows the values of a connection's secrets.
pub(crate) struct Redactor(Vec<String>);

impl Redactor {
    pub(crate) fn of(connection: &Connection) -> Self {
        let values = secrets(connection).into_iter().filter_map(|secret| secret.reveal().ok());
        let trimmed = values.map(|value| value.trim().to_owned());
        Self(trimmed.filter(|value| !value.is_empty()).collect())
    }

    pub(crate) fn redact(&self, text: &str) -> String {
        self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, "********"))
    }
}

fn secrets(connection: &Connection) -> Vec<&Secret> {
    match connection {
        Connection::Host { host, .. } => {
            [&host.password].into_iter().chain(&host.sql_server.token).collect()
        }
        Connection::Copied(_) => Vec::new(),
        Connection::Snowflake(settings) => match &settings.login {
            Login::Password(secret) | Login::AccessToken(secret) | Login::OAuth(secret) => {
                vec![secret]
            }
            Login::KeyPair { key, passphrase } => [key].into_iter().chain(passphrase).collect(),
        },
    }
}
