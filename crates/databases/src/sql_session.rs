//! Runs plain SQL on any type of database, and quotes names and text for it.

use piste_model::{Result, TableName};
use piste_mssql::Server;
use piste_snowflake::{SnowflakeSession, parse_identifier};

use crate::database::Database;

/// A row of a result. NULL is `None`.
pub type TextRow = Vec<Option<String>>;

/// A session in which each statement commits by itself, unless a transaction was begun.
pub enum SqlSession {
    SqlServer(Box<piste_mssql::SqlSession>),
    Postgres(Box<piste_postgres::SqlSession>),
    Snowflake(Box<SnowflakeSession>),
}

impl SqlSession {
    /// Runs one statement. Its result may hold text and 32-bit integers.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<TextRow>> {
        match self {
            Self::SqlServer(session) => session.query(sql).await,
            Self::Postgres(session) => session.query(sql).await,
            Self::Snowflake(session) => Ok(session.query(sql).await?.into_rows()),
        }
    }

    /// Ends the session, which rolls back its transaction.
    pub async fn close(self) {
        if let Self::Snowflake(session) = self {
            session.close().await;
        }
    }
}

impl Database<'_> {
    pub async fn open_session(self) -> Result<SqlSession> {
        Ok(match self {
            Self::SqlServer(host) => {
                let session = piste_mssql::SqlSession::connect(&Server::new(host)).await?;
                SqlSession::SqlServer(Box::new(session))
            }
            Self::Postgres(host) => {
                SqlSession::Postgres(Box::new(piste_postgres::SqlSession::connect(host).await?))
            }
            Self::Snowflake(settings) => {
                let session = SnowflakeSession::login(settings).await?;
                session.set_autocommit(true).await?;
                SqlSession::Snowflake(Box::new(session))
            }
        })
    }

    /// Quotes a name. In Snowflake it is folded first, as with `identifiers=fold`.
    pub fn quote_name(self, name: &str) -> String {
        match self {
            Self::SqlServer(_) => piste_mssql::SqlSession::quote_name(name),
            Self::Postgres(_) => piste_postgres::SqlSession::quote_name(name),
            Self::Snowflake(_) => piste_snowflake::sql::identifier(&parse_identifier(name)),
        }
    }

    pub fn quote_table(self, table: &TableName) -> String {
        format!("{}.{}", self.quote_name(&table.schema), self.quote_name(&table.table))
    }

    /// Writes text as a string literal.
    pub fn quote_text(self, text: &str) -> String {
        match self {
            Self::SqlServer(_) => piste_mssql::SqlSession::quote_text(text),
            Self::Postgres(_) => piste_postgres::SqlSession::quote_text(text),
            Self::Snowflake(_) => piste_snowflake::sql::literal(text),
        }
    }
}
