//! A connection for SQL that comes from outside this crate, with the quoting that such SQL needs.

use piste_model::{Error, Result};
use tiberius::ColumnData;

use crate::connection::{Cell, Connection};
use crate::server::Server;
use crate::sql;

/// A session that runs any batch, and gives its rows as text.
pub struct SqlSession(Connection);

impl SqlSession {
    pub async fn connect(server: &Server) -> Result<Self> {
        Ok(Self(server.connect().await?))
    }

    /// Runs a batch, and returns the rows of all its statements. They may hold only text and `int`.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<Vec<Option<String>>>> {
        let rows = self.0.batch_rows(sql).await?;
        rows.iter().map(|row| row.cells_from(0).map(text_of).collect()).collect()
    }

    pub fn quote_name(name: &str) -> String {
        sql::name(name)
    }

    pub fn quote_text(text: &str) -> String {
        sql::literal(text)
    }
}

fn text_of(cell: &Cell) -> Result<Option<String>> {
    match cell {
        ColumnData::String(text) => Ok(text.as_deref().map(str::to_owned)),
        ColumnData::I32(number) => Ok(number.map(|number| number.to_string())),
        _ => Err(Error::internal("a query has given a column that is neither text nor int")),
    }
}
