//! A connection for SQL that comes from outside this crate, with the quoting that such SQL needs.

use piste_home::Host;
use piste_model::Result;

use crate::client::{Client, Purpose};
use crate::sql;

/// A session that runs any statements, and gives their rows as text.
pub struct SqlSession(Client);

impl SqlSession {
    pub async fn connect(host: &Host) -> Result<Self> {
        Ok(Self(Client::connect(host, "piste", Purpose::Query).await?))
    }

    /// Runs statements, and returns the rows of them all.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<Vec<Option<String>>>> {
        self.0.rows(sql).await
    }

    pub fn quote_name(name: &str) -> String {
        sql::name(name)
    }

    pub fn quote_text(text: &str) -> String {
        sql::literal(text)
    }
}
