//! Reads whole tables. Where the database allows snapshot isolation, no read takes a row lock.
//!
//! A keyed table is read in key ranges, each its own short transaction. A table whose key cannot
//! bound a range is read in one transaction, whose view is fixed while a second connection holds
//! the table's lock and writes the watermark. No change to the table can fall between the two, so
//! the watermark's position is exactly the snapshot's.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use piste_connector::{
    KeyRangeReader, LoadEvent, LoadJob, Loaded, Loader, PieceSender, RowOrder, Scan, SentRows,
    Subset, send_key_ranges,
};
use piste_model::{Error, Result, Rows, TableDef, text};
use tiberius::{ColumnData, ToSql};
use tokio::sync::Mutex;

use super::row_size::RowSizeEstimate;
use crate::connection::{Connection, LockTimeout, Parameters, Row};
use crate::decode::RowDecoder;
use crate::readiness::SourceReadiness;
use crate::server::Server;
use crate::types::{key_bound, select_list};
use crate::{sql, watermark_table};

const RANGE_BYTES: usize = 16 << 20;
/// After this long the connection that holds a table's lock is closed, whatever it is doing.
const MAX_LOCK_TIME: Duration = Duration::from_secs(8);
const LOCK_RETRY_PAUSE_SECONDS: [u64; 6] = [1, 2, 4, 8, 15, 30];

/// Runs loads and scans, each on a connection from its own pool.
pub struct TableLoader {
    server: Server,
    idle_connections: Mutex<Vec<Connection>>,
}

impl TableLoader {
    pub(super) fn new(server: Server) -> Self {
        Self { server, idle_connections: Mutex::default() }
    }

    /// A connection that reads under snapshot isolation, if the database allows that.
    async fn take_connection(&self) -> Result<Connection> {
        if let Some(connection) = self.idle_connections.lock().await.pop() {
            return Ok(connection);
        }
        let mut connection = self.server.connect().await?;
        if SourceReadiness::read(&mut connection).await?.allows_snapshots {
            connection.batch("SET TRANSACTION ISOLATION LEVEL SNAPSHOT").await?;
        }
        Ok(connection)
    }

    /// Keeps a connection for reuse. One that has failed is dropped instead.
    async fn return_connection(&self, connection: Connection) {
        self.idle_connections.lock().await.push(connection);
    }

    /// Sends the table's rows as they were at the job's watermark.
    async fn read_snapshot(&self, job: &LoadJob) -> Result<()> {
        let mut connection = self.open_snapshot_with_retries(job).await?;
        let sql = format!("SELECT {}", columns_and_table(&job.table.table, None));
        send_rows(&mut connection, job, &sql, &[], RowOrder::Any).await?;
        connection.batch("COMMIT").await?;
        self.return_connection(connection).await;
        Ok(())
    }

    async fn open_snapshot_with_retries(&self, job: &LoadJob) -> Result<Connection> {
        for seconds in LOCK_RETRY_PAUSE_SECONDS {
            match self.open_snapshot(job).await {
                Err(error) if error.is_transient() => {
                    tracing::warn!(
                        "cannot lock {} for an instant: {error} (trying again in {seconds} s)",
                        job.table.table.name
                    );
                    tokio::time::sleep(Duration::from_secs(seconds)).await;
                }
                outcome => return outcome,
            }
        }
        self.open_snapshot(job).await
    }

    /// Commits the job's watermark, and returns a connection whose open transaction sees the table
    /// as it was at that commit.
    async fn open_snapshot(&self, job: &LoadJob) -> Result<Connection> {
        let table = sql::table(&job.table.table.name);
        let mut locker = self.server.connect().await?;
        if !SourceReadiness::read(&mut locker).await?.allows_snapshots {
            return Err(Error::config(format!(
                "{} can be loaded only from a snapshot, and the database does not allow snapshot \
                 isolation. Run piste prepare database=source without snapshotisolation=0",
                job.table.table.name
            )));
        }
        let mut reader = self.take_connection().await?;
        // An idle connection may be from before the database allowed it.
        reader.batch("SET TRANSACTION ISOLATION LEVEL SNAPSHOT").await?;
        locker.set_lock_timeout(LockTimeout::Short).await?;
        // A snapshot is fixed by its first read, not by BEGIN.
        let begin_and_read = format!("BEGIN TRANSACTION; SELECT TOP (1) 1 FROM {table}");
        // TABLOCK alone would end with the statement.
        let begin_and_lock = format!("{begin_and_read} WITH (TABLOCK, HOLDLOCK)");
        let under_lock = async {
            locker.batch(&begin_and_lock).await?;
            reader.batch(&begin_and_read).await?;
            watermark_table::write_watermark(&mut locker, job.watermark).await?;
            locker.batch("COMMIT").await
        };
        match tokio::time::timeout(MAX_LOCK_TIME, under_lock).await {
            Ok(outcome) => outcome?,
            Err(_) => return Err(Error::transient("the server did not answer in time")),
        }
        Ok(reader)
    }

    /// Sends the table's rows range by range, and then commits the job's watermark.
    async fn read_ranges(&self, job: &LoadJob, queries: RangeQueries) -> Result<()> {
        let mut connection = self.take_connection().await?;
        let row_size = RowSizeEstimate::new(&job.table.table);
        let mut reader = RangeReader { connection: &mut connection, job, queries, row_size };
        send_key_ranges(job, &mut reader).await?;
        watermark_table::commit_watermark(&mut connection, job.watermark).await?;
        self.return_connection(connection).await;
        Ok(())
    }
}

#[async_trait]
impl Loader for TableLoader {
    async fn load(&self, job: &LoadJob) -> Result<Loaded> {
        let table = &job.table.table;
        let mut connection = self.take_connection().await?;
        let statistics = TableStatistics::read(&mut connection, table).await?;
        self.return_connection(connection).await;
        job.send(LoadEvent::Estimate(statistics.rows)).await?;

        let needs_snapshot = job.needs_snapshot(statistics.has_second_unique_index);
        if !needs_snapshot && let Some(queries) = RangeQueries::new(table) {
            self.read_ranges(job, queries).await?;
            Ok(Loaded::InRanges)
        } else {
            self.read_snapshot(job).await?;
            Ok(Loaded::AtWatermark)
        }
    }

    async fn scan(&self, Scan { job, subset }: &Scan) -> Result<()> {
        let table = &job.table.table;
        let mut connection = self.take_connection().await?;
        let statistics = TableStatistics::read(&mut connection, table).await?;
        job.send(LoadEvent::Estimate(statistics.rows)).await?;
        let sql = format!("SELECT {}", columns_and_table(table, subset.as_ref()));
        send_rows(&mut connection, job, &sql, &[], RowOrder::Any).await?;
        self.return_connection(connection).await;
        Ok(())
    }
}

struct TableStatistics {
    /// An estimate.
    rows: u64,
    has_second_unique_index: bool,
}

impl TableStatistics {
    async fn read(connection: &mut Connection, table: &TableDef) -> Result<Self> {
        let sql = "SELECT COALESCE(SUM(p.rows), 0), \
                     (SELECT COUNT(*) FROM sys.indexes WHERE object_id = @P1 AND is_unique = 1) \
                   FROM sys.partitions AS p WHERE p.object_id = @P1 AND p.index_id IN (0, 1)";
        let row = connection.row(sql, &[&table.object]).await?;
        let rows = row.get::<i64>(0)?.unsigned_abs();
        let unique_indexes = row.unsigned(1)?;
        Ok(Self { rows, has_second_unique_index: unique_indexes > 1 })
    }
}

/// What follows SELECT in a query for a table's rows: `columns FROM table AS t`.
fn columns_and_table(table: &TableDef, subset: Option<&Subset>) -> String {
    let column_name = |index: usize| sql::name(&table.columns[index].name);
    let from = Subset::of(subset, &sql::table(&table.name), column_name, sql::literal);
    format!("{} FROM {from}", select_list(&table.columns))
}

/// The queries for a table's key ranges. Only the server compares keys.
struct RangeQueries {
    /// For the first `@P1` rows.
    first: String,
    /// For the `@P1` rows after the key in `@P2` and on.
    next: String,
}

impl RangeQueries {
    /// The key by which the table is read in ranges, if it has one that can bound a range.
    fn new(table: &TableDef) -> Option<Self> {
        let mut names = Vec::new();
        let mut bounds = Vec::new();
        for (&index, parameter) in table.key.iter().zip(2..) {
            let column = &table.columns[index];
            names.push(format!("t.{}", sql::name(&column.name)));
            bounds.push(key_bound(column, &format!("@P{parameter}"))?);
        }
        // This follows from the rest, but the server can seek by it.
        let seek = format!("{} >= {}", names.first()?, bounds.first()?);

        // T-SQL cannot compare rows, so there is a case for each column that may differ first.
        let mut cases = Vec::new();
        let mut equal_so_far = String::new();
        for (name, bound) in names.iter().zip(&bounds) {
            cases.push(format!("({equal_so_far}{name} > {bound})"));
            equal_so_far.push_str(&format!("{name} = {bound} AND "));
        }
        let is_after_key = cases.join(" OR ");

        let select = format!("SELECT TOP (@P1) {}", columns_and_table(table, None));
        let order = format!("ORDER BY {}", sql::list(&names));
        Some(Self {
            first: format!("{select} {order}"),
            next: format!("{select} WHERE {seek} AND ({is_after_key}) {order}"),
        })
    }
}

/// Runs a table's [`RangeQueries`].
struct RangeReader<'a> {
    connection: &'a mut Connection,
    job: &'a LoadJob,
    queries: RangeQueries,
    row_size: RowSizeEstimate,
}

#[async_trait]
impl KeyRangeReader for RangeReader<'_> {
    fn next_range_rows(&mut self, previous: Option<&SentRows>) -> usize {
        if let Some(sent) = previous {
            self.row_size.observe(sent.rows, sent.bytes);
        }
        self.row_size.rows_in(RANGE_BYTES)
    }

    async fn send_range(&mut self, after: Option<&[String]>, limit: usize) -> Result<SentRows> {
        let top = limit as i64;
        let mut parameters: Vec<&dyn ToSql> = vec![&top];
        let sql = match after {
            None => &self.queries.first,
            Some(key) => {
                parameters.extend(key.iter().map(|bound| bound as &dyn ToSql));
                &self.queries.next
            }
        };
        send_rows(self.connection, self.job, sql, &parameters, RowOrder::ByKey).await
    }
}

/// Runs a query, and sends its rows to the job in pieces.
async fn send_rows(
    connection: &mut Connection,
    job: &LoadJob,
    sql: &str,
    parameters: Parameters<'_>,
    order: RowOrder,
) -> Result<SentRows> {
    let table = &job.table.table;
    let mut stream = connection.stream(sql, parameters).await?;
    let mut decoder = RowDecoder::new(table);
    let mut sender = PieceSender::new(job, order);
    let mut next_row = stream.try_next().await?;
    while let Some(row) = next_row {
        decoder.push_row(&row, 0)?;
        next_row = stream.try_next().await?;
        if next_row.is_none() || sender.is_full(&decoder.rows) {
            sender.send(&mut decoder.rows, |rows| last_key(table, &row, rows)).await?;
        }
    }
    Ok(sender.finish())
}

/// The key of `last_row`, which is the last of `rows`, in the form that [`key_bound`] takes.
fn last_key(table: &TableDef, last_row: &Row, rows: &Rows) -> Vec<String> {
    let key_text = |&index: &usize| match last_row.cell(index) {
        Some(ColumnData::Binary(Some(bytes))) => hex::encode(bytes),
        // DDL during the load may have let a NULL into what was the key.
        _ => text::cell(table.columns[index].logical, &rows.columns[index], rows.len() - 1)
            .unwrap_or_default(),
    };
    table.key.iter().map(key_text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{int, nvarchar, table};

    #[test]
    fn queries_for_key_ranges() {
        let table = table(vec![int(1, "a"), int(2, "b"), int(3, "c")], &[2, 0, 1]);
        let queries = RangeQueries::new(&table).unwrap();
        insta::assert_snapshot!(format!("{}\n{}", queries.first, queries.next));
    }

    #[test]
    fn a_table_without_a_key_or_with_nulls_in_it_has_no_ranges() {
        assert!(RangeQueries::new(&table(vec![int(1, "a")], &[])).is_none());
        assert!(RangeQueries::new(&table(vec![nvarchar(1, "a", 5)], &[0])).is_none());
    }
}
