//! Reads whole tables with COPY: in key ranges, or from the snapshot of a temporary slot.

mod ranges;

use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use piste_connector::{
    LoadEvent, LoadJob, Loaded, Loader, PieceSender, RowOrder, Scan, Subset, send_key_ranges,
};
use piste_home::Host;
use piste_model::{Error, Position, Result, RowsBuilder};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use self::ranges::{RangeReader, last_key};
use super::key_order::KeyOrder;
use super::messages::commit_watermark;
use super::slot::{self, WAIT_INTERVAL};
use crate::catalog::queries::{self, LEAVES, TREE};
use crate::client::{Client, Purpose, SpareClient, is_lock_failure};
use crate::copy::binary_reader::{BinaryReader, select_list};
use crate::{copy, sql};

const WRITER_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Runs loads and scans, each on a connection of its own.
pub struct TableLoader {
    host: Host,
    /// Held while a load has a temporary slot. Loads take turns, so that one spare slot is enough.
    slot_turn: Mutex<()>,
    /// The connection of the last scan. A login costs more than the scan of a small table.
    scan_client: SpareClient,
}

impl TableLoader {
    pub(super) fn new(host: Host) -> Self {
        Self { host, slot_turn: Mutex::new(()), scan_client: SpareClient::default() }
    }
}

#[async_trait]
impl Loader for TableLoader {
    async fn load(&self, job: &LoadJob) -> Result<Loaded> {
        let table = &job.table.table;
        let mut reader = TableReader::open(&self.host, job).await?;
        reader.wait_for_open_writers().await?;
        let key_order = if job.needs_snapshot(reader.has_second_unique_index) || table.is_keyless()
        {
            None
        } else {
            KeyOrder::of(&mut reader.client, table).await?
        };
        let loaded = match key_order {
            Some(key_order) => {
                let mut ranges = RangeReader::new(reader, key_order);
                send_key_ranges(job, &mut ranges).await?;
                reader = ranges.reader;
                Loaded::InRanges
            }
            None if job.last_key.is_some() => {
                return Err(Error::data("its key has no order by which its load could go on"));
            }
            None => Loaded::At(reader.read_snapshot(&self.slot_turn).await?),
        };
        commit_watermark(&mut reader.client, job.watermark).await?;
        Ok(loaded)
    }

    async fn scan(&self, Scan { job, subset }: &Scan) -> Result<()> {
        let client = self.scan_client.take_or(connect(&self.host)).await?;
        let mut reader = TableReader::on(client, job).await?;
        // As text, so that it does not share a load's decoding.
        let copy = format!("COPY ({}) TO STDOUT", reader.select_sql(subset.as_ref()));
        let decode =
            |line: &[u8], rows: &mut RowsBuilder| copy::decode(line, &job.table.table, rows);
        reader.send_rows(&copy, &mut PieceSender::new(job, RowOrder::Any), decode).await?;
        self.scan_client.put_back(reader.client);
        Ok(())
    }
}

/// A connection on which a wait for a lock ends in time to be reported.
async fn connect(host: &Host) -> Result<Client> {
    let mut client = Client::connect(host, "piste", Purpose::Query).await?;
    client.set(&[("lock_timeout", &WAIT_INTERVAL.as_millis().to_string())]).await?;
    Ok(client)
}

/// One job's connection. It reports what it waits for, whenever that takes over a second.
struct TableReader<'a> {
    client: Client,
    job: &'a LoadJob,
    /// The table's quoted name, without the tables that inherit from it.
    relation: String,
    has_second_unique_index: bool,
    /// What it has last reported to wait for.
    wait_reason: Option<String>,
}

impl<'a> TableReader<'a> {
    /// Connects, and sends the job an estimate of the table's rows.
    async fn open(host: &Host, job: &'a LoadJob) -> Result<Self> {
        Self::on(connect(host).await?, job).await
    }

    /// As [`Self::open`], on a connection from [`connect`].
    async fn on(mut client: Client, job: &'a LoadJob) -> Result<Self> {
        let table = &job.table.table;
        let estimated_rows = queries::with_tree(&format!(
            "(SELECT sum(greatest(l.reltuples, pg_stat_get_live_tuples(l.oid), 0))::int8 \
              FROM {LEAVES})"
        ));
        let sql = format!(
            "SELECT {estimated_rows}, relkind = 'p', (SELECT count(*) > 1 FROM pg_index \
               WHERE indrelid = c.oid AND (indisunique OR indisexclusion))
             FROM pg_class c WHERE oid = '{}'",
            table.object
        );
        let found = client.texts(&sql).await?.pop();
        let [estimate, is_partitioned, has_second_unique_index] =
            found.ok_or_else(|| Error::data("the table is gone"))?;
        // The estimate is NULL for a partitioned table that has no partitions.
        job.send(LoadEvent::Estimate(estimate.parse().unwrap_or(0))).await?;
        let only = if is_partitioned == "t" { "" } else { "ONLY " };
        Ok(Self {
            client,
            job,
            relation: format!("{only}{}", sql::table(&table.name)),
            has_second_unique_index: has_second_unique_index == "t",
            wait_reason: None,
        })
    }

    /// The query for all the table's rows, or for a subset of them.
    fn select_sql(&self, subset: Option<&Subset>) -> String {
        let columns = &self.job.table.table.columns;
        let column_name = |index: usize| sql::name(&columns[index].name);
        let from = Subset::of(subset, &self.relation, column_name, sql::literal);
        format!("SELECT {} FROM {from}", sql::list((0..columns.len()).map(column_name)))
    }

    /// Tells the job what it waits for, or with `None` that it goes on, unless it knows.
    async fn report_wait(&mut self, reason: Option<String>) -> Result<()> {
        if self.wait_reason != reason {
            self.wait_reason.clone_from(&reason);
            self.job.send(LoadEvent::Waiting(reason)).await?;
        }
        Ok(())
    }

    /// A query for these columns of the locks in this mode on the table, or on a partition.
    fn locks_sql(&self, columns: &str, mode: &str) -> String {
        format!(
            "SELECT {columns} FROM pg_locks WHERE granted AND mode = '{mode}' \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
             AND relation IN (SELECT unnest({TREE}) FROM pg_class c WHERE c.oid = '{}')",
            self.job.table.table.object
        )
    }

    /// Reports the transactions whose locks keep the table from being read.
    async fn report_lock_wait(&mut self) -> Result<()> {
        let processes = format!("ARRAY({})", self.locks_sql("pid", "AccessExclusiveLock"));
        let blockers = slot::transactions(&mut self.client, &processes).await?;
        self.report_wait(Some(format!("{blockers} to release its lock on the table"))).await
    }

    /// Waits until the transactions that have written to the table so far have ended.
    ///
    /// One that wrote to the table before it was published has no changes in the stream, and one
    /// that is in the trail may not be visible yet. The load has to see both.
    async fn wait_for_open_writers(&mut self) -> Result<()> {
        let writers_sql =
            self.locks_sql("virtualtransaction, coalesce(pid, 0)", "RowExclusiveLock");
        let mut awaited: Vec<[String; 2]> = self.client.texts(&writers_sql).await?;
        let mut next_report = Instant::now() + WAIT_INTERVAL;
        while !awaited.is_empty() {
            if Instant::now() >= next_report {
                let processes = sql::list(awaited.iter().map(|[_, process]| process));
                let writers =
                    slot::transactions(&mut self.client, &format!("ARRAY[{processes}]")).await?;
                let reason = format!("{writers} to end, as it has written to the table");
                self.report_wait(Some(reason)).await?;
                next_report = Instant::now() + WAIT_INTERVAL;
            }
            sleep(WRITER_POLL_INTERVAL).await;
            let still_open = self.client.texts(&writers_sql).await?;
            awaited.retain(|transaction| still_open.contains(transaction));
        }
        self.report_wait(None).await
    }

    /// Sends the rows as they were at the returned position.
    async fn read_snapshot(&mut self, slot_turn: &Mutex<()>) -> Result<Position> {
        let position = self.open_locked_snapshot(slot_turn).await?;
        let query =
            format!("SELECT {} FROM {} AS t", select_list(&self.job.table.table), self.relation);
        self.send_binary(&query, &mut PieceSender::new(self.job, RowOrder::Any)).await?;
        self.client.run("COMMIT").await?;
        Ok(position)
    }

    /// Opens a snapshot and locks the table against DDL, and starts over if DDL came between.
    async fn open_locked_snapshot(&mut self, slot_turn: &Mutex<()>) -> Result<Position> {
        // A rewrite between the snapshot and the lock would show the table as empty.
        let has_same_files = queries::with_tree(&format!(
            "NOT EXISTS (SELECT FROM {LEAVES} AND l.relkind = 'r' \
               AND l.relfilenode IS DISTINCT FROM pg_relation_filenode(l.oid))"
        ));
        let lock_and_check = format!(
            "LOCK TABLE {} IN ACCESS SHARE MODE; \
             SELECT coalesce(bool_and({has_same_files}), true) FROM pg_class c WHERE c.oid = '{}'",
            self.relation, self.job.table.table.object
        );
        loop {
            let position = self.open_snapshot(slot_turn).await?;
            match self.client.is_true(&lock_and_check).await {
                Ok(true) => return Ok(position),
                // The table was rewritten.
                Ok(false) => self.client.run("ROLLBACK").await?,
                Err(error) if is_lock_failure(&error) => {
                    self.client.run("ROLLBACK").await?;
                    self.report_lock_wait().await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Opens a transaction that sees the database as it was at the returned position.
    async fn open_snapshot(&mut self, slot_turn: &Mutex<()>) -> Result<Position> {
        let _turn = self.wait_for_turn(slot_turn).await?;
        let name = format!("piste_load_{}", Uuid::new_v4().simple());
        let definition = format!("{name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
        let job = self.job;
        let host = self.client.host.clone();
        let report = |reason| job.send(LoadEvent::Waiting(Some(reason)));
        let mut created = slot::create(&host, &definition, &mut self.client, report).await?;
        // Creating the slot may have reported a wait that `wait_reason` does not know of.
        if self.wait_reason.is_none() {
            job.send(LoadEvent::Waiting(None)).await?;
        }
        let snapshot = sql::literal(&created.snapshot);
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {snapshot}"
        );
        self.client.run(&begin).await?;
        created.connection.run(&format!("DROP_REPLICATION_SLOT {name}")).await?;
        Ok(created.position)
    }

    async fn wait_for_turn<'m>(&mut self, slot_turn: &'m Mutex<()>) -> Result<MutexGuard<'m, ()>> {
        let mut turn = pin!(slot_turn.lock());
        if let Ok(turn) = timeout(WAIT_INTERVAL, &mut turn).await {
            return Ok(turn);
        }
        self.report_wait(Some("another load to get its snapshot".to_owned())).await?;
        Ok(turn.await)
    }

    /// Sends the rows of a query for the table's [`select_list`], in pieces.
    async fn send_binary(&mut self, query: &str, pieces: &mut PieceSender<'_>) -> Result<()> {
        let mut reader = BinaryReader::new(&self.job.table.table);
        let copy = format!("COPY ({query}) TO STDOUT (FORMAT binary)");
        self.send_rows(&copy, pieces, |message, rows| reader.decode(message, rows)).await
    }

    /// Runs a COPY, and sends its rows in pieces. `decode` takes each of its messages.
    async fn send_rows(
        &mut self,
        copy: &str,
        pieces: &mut PieceSender<'_>,
        mut decode: impl FnMut(&[u8], &mut RowsBuilder) -> Result<()>,
    ) -> Result<()> {
        self.begin_copy(copy).await?;
        let table = &self.job.table.table;
        let mut piece = RowsBuilder::new(&table.columns);
        while let Some(message) = self.client.copied().await? {
            decode(&message, &mut piece)?;
            if pieces.is_full(&piece) {
                pieces.send(&mut piece, |rows| last_key(table, rows)).await?;
            }
        }
        pieces.send(&mut piece, |rows| last_key(table, rows)).await
    }

    /// Starts a COPY. Outside a transaction it waits for a lock for as long as that takes.
    async fn begin_copy(&mut self, copy: &str) -> Result<()> {
        loop {
            match self.client.begin_copy(copy).await {
                Ok(()) => return self.report_wait(None).await,
                Err(error) if is_lock_failure(&error) && !self.client.is_in_transaction() => {
                    self.report_lock_wait().await?;
                }
                Err(error) => return Err(error),
            }
        }
    }
}
