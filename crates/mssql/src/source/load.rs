//! Reads whole tables. Where the database allows snapshot isolation, no read takes a row lock.
//!
//! A keyed table is read in key ranges, each its own short transaction. A table whose key cannot
//! bound a range is read in one transaction, whose view is fixed while a second connection holds
//! the table's lock and writes the watermark. No change to the table can fall between the two, so
//! the watermark's position is exactly the snapshot's.

mod ranges;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use piste_connector::{LoadEvent, LoadJob, Loaded, Loader, PieceSender, RowOrder, Scan, Subset};
use piste_model::{Error, Result, Rows, TableDef};
use tokio::sync::Mutex;

use self::ranges::send_ranges;
use super::current_table::changed_meanwhile;
use crate::connection::{Connection, LockTimeout, Parameters, Row};
use crate::decode::RowDecoder;
use crate::readiness::SourceReadiness;
use crate::server::Server;
use crate::types::select_list;
use crate::{sql, watermark_table};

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
        let (mut connection, loaded) =
            send_ranges(self, self.take_connection().await?, job).await?;
        match loaded {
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
        let mut loaded = None;
        if !job.snapshot {
            (connection, loaded) = send_ranges(self, connection, job).await?;
        }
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
    send_rows(connection, table, &sql, &[], &mut sender, |_| Ok(true), |_, _| Vec::new()).await?;
    Ok(())
}

/// Runs a query, sends those of its rows that are wanted in pieces, and counts them. `key_of` gives
/// the key of a piece's last row.
async fn send_rows(
    connection: &mut Connection,
    table: &Arc<TableDef>,
    sql: &str,
    parameters: Parameters<'_>,
    pieces: &mut PieceSender<'_>,
    is_wanted: impl Fn(&Row) -> Result<bool>,
    key_of: impl Fn(&Row, &Rows) -> Vec<String>,
) -> Result<i64> {
    let mut stream = connection.stream(sql, parameters).await?;
    let mut decoder = RowDecoder::new(table);
    let mut count = 0;
    let mut last_row = None;
    while let Some(row) = stream.try_next().await? {
        if !is_wanted(&row)? {
            continue;
        }
        decoder.push_row(&row, 0)?;
        count += 1;
        if pieces.is_full(&decoder.rows) {
            pieces.send(&mut decoder.rows, |rows| key_of(&row, rows)).await?;
        }
        last_row = Some(row);
    }
    if let Some(row) = last_row {
        pieces.send(&mut decoder.rows, |rows| key_of(&row, rows)).await?;
    }
    Ok(count)
}
