//! Reads whole tables. Where the database allows snapshot isolation, no read takes a row lock.
//!
//! A keyed table is read in key ranges, each its own short transaction. A table whose key cannot
//! bound a range is read in one transaction, whose view is fixed while a second connection holds
//! the table's lock and writes the watermark. No change to the table can fall between the two, so
//! the watermark's position is exactly the snapshot's.

use std::sync::Arc;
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

use super::current_table::changed_meanwhile;
use super::key_order::{KeyOrder, RangeQueries};
use super::row_size::RowSizeEstimate;
use crate::connection::{Connection, LockTimeout, Parameters, Row};
use crate::decode::RowDecoder;
use crate::readiness::SourceReadiness;
use crate::server::Server;
use crate::types::select_list;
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
    pub(super) async fn take_connection(&self) -> Result<Connection> {
        if let Some(connection) = self.idle_connections.lock().await.pop() {
            return Ok(connection);
        }
        let mut connection = self.server.connect().await?;
        if SourceReadiness::read(&mut connection).await?.allows_snapshots {
            connection.use_snapshots().await?;
        }
        Ok(connection)
    }

    /// Keeps a connection for reuse. One that has failed is dropped instead.
    pub(super) async fn return_connection(&self, connection: Connection) {
        self.idle_connections.lock().await.push(connection);
    }

    /// Sends the table's rows as they were at the job's watermark.
    async fn read_snapshot(&self, job: &LoadJob) -> Result<()> {
        let mut connection = self.open_snapshot_with_retries(job).await?;
        send_unordered(&mut connection, job, None).await?;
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
        reader.use_snapshots().await?;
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

    /// Sends each row of the job's table at least once, in ranges if its key allows that.
    pub(super) async fn read_without_watermark(&self, job: &LoadJob) -> Result<()> {
        let mut connection = self.take_connection().await?;
        match send_ranges(&mut connection, job).await? {
            Some(Loaded::InRanges) => {}
            Some(_) => return Err(changed_meanwhile(&job.table.table)),
            None => send_unordered(&mut connection, job, None).await?,
        }
        self.return_connection(connection).await;
        Ok(())
    }
}

#[async_trait]
impl Loader for TableLoader {
    async fn load(&self, job: &LoadJob) -> Result<Loaded> {
        let mut connection = self.take_connection().await?;
        send_estimate(&mut connection, job).await?;
        let loaded = if job.snapshot { None } else { send_ranges(&mut connection, job).await? };
        if loaded == Some(Loaded::InRanges) {
            watermark_table::commit_watermark(&mut connection, job.watermark).await?;
        }
        self.return_connection(connection).await;
        match loaded {
            Some(loaded) => Ok(loaded),
            None => self.read_snapshot(job).await.map(|()| Loaded::AtWatermark),
        }
    }

    async fn scan(&self, Scan { job, subset }: &Scan) -> Result<()> {
        let mut connection = self.take_connection().await?;
        send_estimate(&mut connection, job).await?;
        send_unordered(&mut connection, job, subset.as_ref()).await?;
        self.return_connection(connection).await;
        Ok(())
    }
}

async fn send_estimate(connection: &mut Connection, job: &LoadJob) -> Result<()> {
    let sql = "SELECT COALESCE(SUM(p.rows), 0) FROM sys.partitions AS p \
               WHERE p.object_id = @P1 AND p.index_id IN (0, 1)";
    let rows: i64 = connection.row(sql, &[&job.table.table.object]).await?.get(0)?;
    job.send(LoadEvent::Estimate(rows.unsigned_abs())).await
}

/// Sends the table's rows, or a subset of them, with one query.
async fn send_unordered(
    connection: &mut Connection,
    job: &LoadJob,
    subset: Option<&Subset>,
) -> Result<()> {
    let table = &job.table.table;
    let column_name = |index: usize| sql::name(&table.columns[index].name);
    let from = Subset::of(subset, &sql::table(&table.name), column_name, sql::literal);
    let sql = format!("SELECT {} FROM {from}", select_list(&table.columns));
    let mut sender = PieceSender::new(job, RowOrder::Any);
    send_rows(connection, table, &sql, &[], &mut sender, None).await?;
    Ok(())
}

/// Sends the table's rows range by range. `None` if its key cannot bound a range.
async fn send_ranges(connection: &mut Connection, job: &LoadJob) -> Result<Option<Loaded>> {
    let table = &job.table.table;
    let stored_tag = job.last_key.as_ref().map(|key| key.get(table.key.len()));
    let order = match stored_tag {
        // A load that has begun in the plain order can always go on in it.
        Some(None) => KeyOrder::default(),
        _ => KeyOrder::read(connection, table).await?,
    };
    if stored_tag.is_some_and(|tag| tag != order.tag().as_ref()) {
        return Ok(Some(Loaded::OutOfOrder));
    }
    let Some(queries) = RangeQueries::new(table, &order) else { return Ok(None) };
    let row_size = RowSizeEstimate::new(table);
    let mut reader = RangeReader { connection, job, order: &order, queries, row_size };
    send_key_ranges(job, &mut reader).await?;
    // Splitting or merging a partition may have moved unread rows behind the last key.
    let has_moved_rows =
        order.partitioning.is_some() && KeyOrder::read(connection, table).await? != order;
    Ok(Some(if has_moved_rows { Loaded::OutOfOrder } else { Loaded::InRanges }))
}

/// Runs a table's [`RangeQueries`].
struct RangeReader<'a> {
    connection: &'a mut Connection,
    job: &'a LoadJob,
    order: &'a KeyOrder,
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
        let table = &self.job.table.table;
        let key: Vec<_> = after.into_iter().flatten().take(table.key.len()).collect();
        let first_partition = match &self.queries.partition_of_key {
            Some(sql) if after.is_some() => {
                self.connection.row(sql, &range_parameters(&0, &0, &key)).await?.get(0)?
            }
            _ => 1,
        };
        let last_partition = self.order.partitioning.as_ref().map_or(1, |by| by.partitions);
        let mut sender = PieceSender::new(self.job, RowOrder::ByKey);
        let mut wanted = limit as i64;
        for partition in first_partition..=last_partition {
            let follows_key = after.is_some() && partition == first_partition;
            let sql = if follows_key { &self.queries.next } else { &self.queries.first };
            let top = wanted;
            let parameters = range_parameters(&top, &partition, &key);
            wanted -=
                send_rows(self.connection, table, sql, &parameters, &mut sender, self.order.tag())
                    .await?;
            if wanted == 0 {
                break;
            }
        }
        Ok(sender.finish())
    }
}

/// The parameters that [`RangeQueries`] take.
fn range_parameters<'a>(
    top: &'a i64,
    partition: &'a i32,
    key: &[&'a String],
) -> Vec<&'a dyn ToSql> {
    let mut parameters: Vec<&dyn ToSql> = vec![top, partition];
    parameters.extend(key.iter().map(|&bound| bound as &dyn ToSql));
    parameters
}

/// Runs a query, sends its rows in pieces, and counts them. `tag` is that of their [`KeyOrder`].
async fn send_rows(
    connection: &mut Connection,
    table: &Arc<TableDef>,
    sql: &str,
    parameters: Parameters<'_>,
    sender: &mut PieceSender<'_>,
    tag: Option<String>,
) -> Result<i64> {
    let mut stream = connection.stream(sql, parameters).await?;
    let mut decoder = RowDecoder::new(table);
    let mut count = 0;
    let mut next_row = stream.try_next().await?;
    while let Some(row) = next_row {
        decoder.push_row(&row, 0)?;
        count += 1;
        next_row = stream.try_next().await?;
        if next_row.is_none() || sender.is_full(&decoder.rows) {
            let tagged_key =
                |rows: &Rows| last_key(table, &row, rows).into_iter().chain(tag.clone()).collect();
            sender.send(&mut decoder.rows, tagged_key).await?;
        }
    }
    Ok(count)
}

/// The key of `last_row`, which is the last of `rows`, in the form that a bound takes.
fn last_key(table: &TableDef, last_row: &Row, rows: &Rows) -> Vec<String> {
    let key_text = |&index: &usize| match last_row.cell(index) {
        Some(ColumnData::Binary(Some(bytes))) => hex::encode(bytes),
        // DDL during the load may have let a NULL into what was the key.
        _ => text::cell(table.columns[index].logical, &rows.columns[index], rows.len() - 1)
            .unwrap_or_default(),
    };
    table.key.iter().map(key_text).collect()
}
