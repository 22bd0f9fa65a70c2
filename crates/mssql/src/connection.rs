//! Runs statements on a connection, and reads their rows.

use std::time::Duration;

use futures_util::{Stream, TryStreamExt};
use piste_connector::trace_statement;
use piste_home::Host;
use piste_model::{Error, Result};
use tiberius::{Client, ColumnData, FromSql, ToSql, TokenRow};
use tokio::net::TcpStream;
use tokio_util::compat::Compat;

use crate::errors::{classify, unless_refused};
use crate::lsn::Lsn;
use crate::watchdog::{Watchdog, watch};

pub(crate) type DriverClient = Client<Compat<TcpStream>>;
/// The values of `@P1`, `@P2` and so on.
pub(crate) type Parameters<'a> = &'a [&'a dyn ToSql];
/// One value as the driver gives it.
pub(crate) type Cell = ColumnData<'static>;

/// How long a statement waits for a lock before it fails with a transient error.
#[derive(Clone, Copy)]
pub(crate) enum LockTimeout {
    /// What a new connection has.
    Long,
    /// While piste waits for a table lock, the application's writes queue up behind it.
    Short,
    /// An apply's `locktimeout`.
    Chosen(Duration),
}

impl LockTimeout {
    fn sql(self) -> String {
        let milliseconds = match self {
            Self::Long => 60_000,
            Self::Short => 2000,
            Self::Chosen(time) => time.as_millis(),
        };
        format!("SET LOCK_TIMEOUT {milliseconds}")
    }
}

/// A logged-in session, whose errors are classified and whose statements are traced.
pub(crate) struct Connection {
    client: DriverClient,
    pub(crate) database: String,
    pub(crate) user: String,
    /// Whether the server can say what offset a past time had. `None` until that has been tried.
    pub(crate) knows_time_zone: Option<bool>,
    /// Present if the driver has no timeout.
    pub(crate) watchdog: Option<Watchdog>,
}

impl Connection {
    /// Gives a new session the options that all of piste's statements rely on.
    pub(crate) async fn start(client: DriverClient, settings: &Host) -> Result<Self> {
        let mut connection = Self {
            client,
            database: settings.database.clone(),
            user: settings.user.clone(),
            knows_time_zone: None,
            watchdog: None,
        };
        let options = format!(
            "SET XACT_ABORT ON; SET NOCOUNT ON; SET TEXTSIZE 2147483647; {}",
            LockTimeout::Long.sql()
        );
        connection.batch(&options).await?;
        Ok(connection)
    }

    pub(crate) async fn set_lock_timeout(&mut self, timeout: LockTimeout) -> Result<()> {
        self.batch(&timeout.sql()).await
    }

    /// Has each statement read committed versions of rows, and so wait for no writer.
    pub(crate) async fn use_snapshots(&mut self) -> Result<()> {
        self.batch("SET TRANSACTION ISOLATION LEVEL SNAPSHOT").await
    }

    /// Runs a batch that calls CDC's procedures. They catch errors of their own, which XACT_ABORT
    /// would make fatal.
    pub(crate) async fn call_cdc_procedure(
        &mut self,
        sql: &str,
        timeout: LockTimeout,
    ) -> Result<()> {
        self.batch(&format!("SET XACT_ABORT OFF; {}", timeout.sql())).await?;
        let outcome = self.batch(sql).await;
        let restore =
            format!("IF @@TRANCOUNT > 0 ROLLBACK; SET XACT_ABORT ON; {}", LockTimeout::Long.sql());
        let restored = self.batch(&restore).await;
        outcome.and(restored)
    }

    /// Runs a plain batch. Its SET options, temporary tables and transactions outlast it, which
    /// those of the methods that take parameters do not.
    pub(crate) async fn batch(&mut self, sql: &str) -> Result<()> {
        self.batch_rows(sql).await?;
        Ok(())
    }

    /// Runs a plain batch, and returns the rows of all its statements.
    pub(crate) async fn batch_rows(&mut self, sql: &str) -> Result<Vec<Row>> {
        trace_statement(sql);
        let request = async {
            let answer = self.client.simple_query(sql).await.map_err(classify)?;
            answer.into_row_stream().map_ok(Row).map_err(classify).try_collect().await
        };
        watch(self.watchdog.as_ref(), request).await
    }

    /// Runs statements for their effect.
    pub(crate) async fn execute(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<()> {
        self.rows(sql, parameters).await?;
        Ok(())
    }

    /// Runs statements, and returns the rows of them all.
    pub(crate) async fn rows(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let watchdog = self.watchdog.clone();
        watch(watchdog.as_ref(), async { self.stream(sql, parameters).await?.try_collect().await })
            .await
    }

    /// Runs a query that this login may lack the rights for. A refused one has no rows.
    pub(crate) async fn rows_unless_refused(&mut self, sql: &str) -> Result<Vec<Row>> {
        let rows = unless_refused(self.rows(sql, &[]).await)?;
        Ok(rows.unwrap_or_default())
    }

    /// Runs statements, and returns their last row. Fails if there is none.
    pub(crate) async fn row(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<Row> {
        let row = self.rows(sql, parameters).await?.pop();
        row.ok_or_else(|| Error::config(format!("SQL Server returned no row for: {sql}")))
    }

    /// Runs a query for the id of an object or schema, and says whether it found one.
    pub(crate) async fn finds_id(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<bool> {
        let id = self.row(sql, parameters).await?.optional::<i32>(0)?;
        Ok(id.is_some())
    }

    /// Runs `N` queries in one round trip, and returns the rows of each.
    pub(crate) async fn result_sets<const N: usize>(
        &mut self,
        sql: &str,
        parameters: Parameters<'_>,
    ) -> Result<[Vec<Row>; N]> {
        let mut result_sets = std::array::from_fn(|_| Vec::new());
        for row in self.rows(sql, parameters).await? {
            if let Some(result_set) = result_sets.get_mut(row.result_set()) {
                result_set.push(row);
            }
        }
        Ok(result_sets)
    }

    /// Runs statements, and gives their rows as they arrive.
    ///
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

    /// Adds rows to a table with the bulk protocol.
    ///
    /// The driver cannot recover from a value that it refuses, so none may be over 65,535 bytes.
    pub(crate) async fn bulk_load<'a>(
        &mut self,
        table: &str,
        columns: &[&str],
        rows: impl Iterator<Item = Vec<ColumnData<'a>>>,
    ) -> Result<()> {
        trace_statement(&format!("INSERT BULK {table}"));
        let load = async {
            let mut request =
                self.client.bulk_insert_columns(table, columns).await.map_err(classify)?;
            for cells in rows {
                let mut row = TokenRow::with_capacity(cells.len());
                for cell in cells {
                    row.push(cell);
                }
                request.send(row).await.map_err(classify)?;
            }
            request.finalize().await.map_err(classify)?;
            Ok(())
        };
        watch(self.watchdog.as_ref(), load).await
    }
}

/// One row of a result. Its columns are numbered from zero.
pub(crate) struct Row(tiberius::Row);

impl Row {
    /// Which of a request's queries it is from, counted from zero.
    pub(crate) fn result_set(&self) -> usize {
        self.0.result_index()
    }

    /// The value of a column that may be NULL.
    pub(crate) fn optional<'a, T: FromSql<'a>>(&'a self, column: usize) -> Result<Option<T>> {
        self.0.try_get(column).map_err(classify)
    }

    /// The value of a column. Fails if it is NULL.
    pub(crate) fn get<'a, T: FromSql<'a>>(&'a self, column: usize) -> Result<T> {
        let unexpected =
            || Error::data(format!("SQL Server returned NULL in column {}", column + 1));
        self.optional(column)?.ok_or_else(unexpected)
    }

    pub(crate) fn text(&self, column: usize) -> Result<String> {
        self.get::<&str>(column).map(str::to_owned)
    }

    /// The value of an `int` column that is never negative, such as an id or a count.
    pub(crate) fn unsigned(&self, column: usize) -> Result<u32> {
        self.get::<i32>(column).map(i32::unsigned_abs)
    }

    /// The value of a column by its name. `None` if it is NULL, missing or of another type.
    pub(crate) fn by_name<'a, T: FromSql<'a>>(&'a self, column: &str) -> Option<T> {
        self.0.try_get(column).ok().flatten()
    }

    pub(crate) fn lsn(&self, column: usize) -> Result<Lsn> {
        Lsn::from_bytes(self.get(column)?)
    }

    pub(crate) fn optional_lsn(&self, column: usize) -> Result<Option<Lsn>> {
        self.optional::<&[u8]>(column)?.map(Lsn::from_bytes).transpose()
    }

    pub(crate) fn cell(&self, column: usize) -> Option<&Cell> {
        self.cells_from(column).next()
    }

    pub(crate) fn cells_from(&self, first_column: usize) -> impl Iterator<Item = &Cell> {
        self.0.cells().skip(first_column).map(|(_, cell)| cell)
    }
}
