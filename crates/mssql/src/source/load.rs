//! Reads whole tables. Every read is under snapshot isolation, so it takes no row lock.
//!
//! A keyed table is read in key ranges, each its own short transaction. A table whose key cannot
//! bound a range is read in one transaction, whose view is fixed while a second connection holds
//! the table's lock and writes the mark. No change to the table can fall between the two, so the
//! mark's position is exactly the snapshot's.

use std::time::Duration;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use piste_connector::{LoadEvent, LoadJob, Loaded, Loader, Scan, Subset};
use piste_model::{Error, Result, Rows, TableDef, text};
use tiberius::{ColumnData, ToSql};
use tokio::sync::Mutex;

use super::page::Sizer;
use super::watermarks;
use crate::connection::{Connection, Row};
use crate::decode::Decoder;
use crate::types::{key_bound, select_list};
use crate::{Server, sql};

const RANGE_BYTES: usize = 16 << 20;
/// After this long the connection that holds a table's lock is closed, whatever it is doing.
const LONGEST_LOCK: Duration = Duration::from_secs(8);
const LOCK_RETRY_PAUSES: [u64; 6] = [1, 2, 4, 8, 15, 30];

pub struct TableLoader {
    server: Server,
    idle: Mutex<Vec<Connection>>,
}

impl TableLoader {
    pub(crate) fn new(server: Server) -> Self {
        Self { server, idle: Mutex::default() }
    }

    async fn connection(&self) -> Result<Connection> {
        if let Some(connection) = self.idle.lock().await.pop() {
            return Ok(connection);
        }
        let mut connection = self.server.connect().await?;
        connection.batch("SET TRANSACTION ISOLATION LEVEL SNAPSHOT").await?;
        Ok(connection)
    }

    /// A connection whose open transaction sees the table as it was at the job's mark.
    async fn fix_snapshot(&self, job: &LoadJob) -> Result<Connection> {
        let table = sql::table(&job.table.table.name);
        let (mut reader, mut locker) = (self.connection().await?, self.server.connect().await?);
        locker.wait_for_locks_briefly(true).await?;
        let locked = async {
            // TABLOCK alone would end with the statement.
            locker
                .batch(&format!(
                    "BEGIN TRANSACTION; SELECT TOP (1) 1 FROM {table} WITH (TABLOCK, HOLDLOCK)"
                ))
                .await?;
            // A snapshot is fixed by its first read, not by BEGIN.
            reader.batch(&format!("BEGIN TRANSACTION; SELECT TOP (1) 1 FROM {table}")).await?;
            watermarks::write(&mut locker, job.watermark).await?;
            locker.batch("COMMIT").await
        };
        let outcome = tokio::time::timeout(LONGEST_LOCK, locked).await;
        outcome.unwrap_or_else(|_| Err(Error::transient("the server did not answer in time")))?;
        Ok(reader)
    }

    async fn read_snapshot(&self, job: &LoadJob) -> Result<Connection> {
        let table = &job.table.table;
        let mut pauses = LOCK_RETRY_PAUSES.into_iter();
        let mut connection = loop {
            match (self.fix_snapshot(job).await, pauses.next()) {
                (Err(error), Some(seconds)) if error.is_transient() => {
                    tracing::warn!(
                        "cannot lock {} for an instant: {error} (trying again in {seconds} s)",
                        table.name
                    );
                    tokio::time::sleep(Duration::from_secs(seconds)).await;
                }
                (outcome, _) => break outcome?,
            }
        };
        let sql = format!("SELECT {}", selection(job, None));
        send_rows(&mut connection, job, (&sql, &[]), |_, _| None).await?;
        connection.batch("COMMIT").await.map(|()| connection)
    }

    async fn read_ranges(&self, job: &LoadJob, ranges: &Ranges) -> Result<Connection> {
        let table = &job.table.table;
        let mut connection = self.connection().await?;
        let (mut sizer, mut last_key) = (Sizer::new(table), job.last_key.clone());
        loop {
            let limit =
                sizer.rows_in(RANGE_BYTES).min(job.max_rows().try_into().unwrap_or(i64::MAX));
            let mut parameters: Vec<&dyn ToSql> = vec![&limit];
            parameters.extend(last_key.iter().flatten().map(|bound| bound as &dyn ToSql));
            let sql = if last_key.is_some() { &ranges.next } else { &ranges.first };
            let key_of = |row: &Row, rows: &Rows| Some(last_key_of(table, row, rows));
            let sent = send_rows(&mut connection, job, (sql, &parameters), key_of).await?;
            if (sent.rows as i64) < limit {
                return watermarks::commit(&mut connection, job.watermark)
                    .await
                    .map(|()| connection);
            }
            sizer.saw(sent.rows, sent.bytes);
            last_key = sent.last_key;
        }
    }
}

#[async_trait]
impl Loader for TableLoader {
    async fn load(&self, job: &LoadJob) -> Result<Loaded> {
        let mut connection = self.connection().await?;
        let statistics = statistics(&mut connection, job).await?;
        self.idle.lock().await.push(connection);
        job.send(LoadEvent::Estimate(statistics.rows)).await?;
        // Rows from different moments could break a second unique index of the target.
        let snapshot = job.snapshot || (statistics.unique_indexes > 1 && job.last_key.is_none());
        let (connection, loaded) = match Ranges::of(job).filter(|_| !snapshot) {
            Some(ranges) => (self.read_ranges(job, &ranges).await?, Loaded::InRanges),
            None => (self.read_snapshot(job).await?, Loaded::AtWatermark),
        };
        self.idle.lock().await.push(connection);
        Ok(loaded)
    }

    async fn scan(&self, Scan { job, subset }: &Scan) -> Result<()> {
        let mut connection = self.connection().await?;
        job.send(LoadEvent::Estimate(statistics(&mut connection, job).await?.rows)).await?;
        let sql = format!("SELECT {}", selection(job, subset.as_ref()));
        send_rows(&mut connection, job, (&sql, &[]), |_, _| None).await?;
        self.idle.lock().await.push(connection);
        Ok(())
    }
}

struct Statistics {
    rows: u64,
    unique_indexes: i32,
}

async fn statistics(connection: &mut Connection, job: &LoadJob) -> Result<Statistics> {
    let sql = "SELECT COALESCE(SUM(p.rows), 0), (SELECT COUNT(*) FROM sys.indexes WHERE object_id = @P1 AND is_unique = 1) \
               FROM sys.partitions AS p WHERE p.object_id = @P1 AND p.index_id IN (0, 1)";
    let row = connection.row(sql, &[&job.table.table.object]).await?;
    Ok(Statistics { rows: row.get::<i64>(0)?.unsigned_abs(), unique_indexes: row.get(1)? })
}

fn selection(job: &LoadJob, subset: Option<&Subset>) -> String {
    let (table, name) = (sql::table(&job.table.table.name), |index: usize| {
        sql::name(&job.table.table.columns[index].name)
    });
    format!(
        "{} FROM {}",
        select_list(&job.table.table.columns),
        Subset::of(subset, &table, name, sql::literal)
    )
}

/// The queries for a table's first range and for each later one. Only the server compares keys.
struct Ranges {
    first: String,
    next: String,
}

impl Ranges {
    fn of(job: &LoadJob) -> Option<Self> {
        let table = &job.table.table;
        let key = table.key.iter().map(|&index| &table.columns[index]);
        let names: Vec<_> =
            key.clone().map(|column| format!("t.{}", sql::name(&column.name))).collect();
        let bounds = key.zip(2..).map(|(column, number)| key_bound(column, &format!("@P{number}")));
        let bounds = bounds.collect::<Option<Vec<_>>>()?;
        let from_first = format!("{} >= {}", names.first()?, bounds.first()?);
        let beyond = (0..names.len()).map(|decisive| {
            let equal: String =
                (0..decisive).map(|i| format!("{} = {} AND ", names[i], bounds[i])).collect();
            format!("({equal}{} > {})", names[decisive], bounds[decisive])
        });
        let select = format!("SELECT TOP (@P1) {}", selection(job, None));
        let order = format!("ORDER BY {}", sql::list(&names));
        let beyond = beyond.collect::<Vec<_>>().join(" OR ");
        Some(Self {
            first: format!("{select} {order}"),
            next: format!("{select} WHERE {from_first} AND ({beyond}) {order}"),
        })
    }
}

/// The key of `row`, the last of `rows`, as [`key_bound`] takes it.
fn last_key_of(table: &TableDef, row: &Row, rows: &Rows) -> Vec<String> {
    let bound = |&index: &usize| match row.cells(index).next() {
        Some(ColumnData::Binary(Some(bytes))) => hex::encode(bytes),
        _ => text::cell(table.columns[index].logical, &rows.columns[index], rows.len() - 1)
            .unwrap_or_default(),
    };
    table.key.iter().map(bound).collect()
}

#[derive(Default)]
struct Sent {
    rows: usize,
    bytes: usize,
    last_key: Option<Vec<String>>,
}

async fn send_rows(
    connection: &mut Connection,
    job: &LoadJob,
    (sql, parameters): (&str, &[&dyn ToSql]),
    resume_after: impl Fn(&Row, &Rows) -> Option<Vec<String>>,
) -> Result<Sent> {
    let mut stream = connection.stream(sql, parameters).await?;
    let mut decoder = Decoder::new(&job.table.table);
    let mut sent = Sent::default();
    let mut next = stream.try_next().await?;
    while let Some(row) = next {
        decoder.push(row.cells(0).map(Some))?;
        let builder = &mut decoder.rows;
        next = stream.try_next().await?;
        if next.is_none() || job.piece_is_full(builder.len(), builder.bytes) {
            sent.rows += builder.len();
            sent.bytes += builder.bytes;
            let rows = builder.finish();
            sent.last_key = resume_after(&row, &rows);
            job.send(LoadEvent::Rows { rows, last_key: sent.last_key.clone() }).await?;
        }
    }
    Ok(sent)
}
