//! Reads whole tables with COPY: in key ranges, or from the snapshot of a temporary slot.

use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use piste_connector::{LoadEvent, LoadJob, Loaded, Loader, Scan, Subset};
use piste_home::Host;
use piste_model::{Error, Position, Result, RowsBuilder};
use tokio::sync::{Mutex, MutexGuard};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use super::commit_watermark;
use super::key_order::KeyOrder;
use super::slot::{self, WAIT_INTERVAL};
use crate::catalog::queries::{self, LEAVES, TREE};
use crate::client::{Client, Purpose, is_lock_failure};
use crate::{copy, sql};

const FIRST_RANGE_ROWS: usize = 10_000;
const RANGE_BYTES: usize = 32 << 20;
const WRITER_POLL: Duration = Duration::from_millis(50);

pub struct TableLoader {
    host: Host,
    /// Loads take turns, so that one spare slot is enough.
    slot: Mutex<()>,
}

impl TableLoader {
    pub(super) fn new(host: Host) -> Self {
        Self { host, slot: Mutex::new(()) }
    }
}

#[async_trait]
impl Loader for TableLoader {
    async fn load(&self, job: &LoadJob) -> Result<Loaded> {
        let table = &job.table.table;
        let mut reader = TableReader::open(&self.host, job).await?;
        reader.outwait_writers().await?;
        // Rows from different moments could break a second unique index of the target.
        let needs_snapshot =
            job.snapshot || (reader.has_second_unique_index && job.last_key.is_none());
        let order = match needs_snapshot || table.is_keyless() {
            true => None,
            false => KeyOrder::of(&mut reader.client, table).await?,
        };
        let loaded = match order {
            Some(order) => reader.read_ranges(&order).await.map(|()| Loaded::InRanges)?,
            None if job.last_key.is_some() => {
                return Err(Error::data("its key has no order by which its load could go on"));
            }
            None => Loaded::At(reader.read_snapshot(&self.slot).await?),
        };
        commit_watermark(&mut reader.client, job.watermark).await?;
        Ok(loaded)
    }

    async fn scan(&self, Scan { job, subset }: &Scan) -> Result<()> {
        let mut reader = TableReader::open(&self.host, job).await?;
        let select = reader.select(subset.as_ref());
        reader.begin_copy(&select).await?;
        reader.send_rows(Resumable::No).await.map(drop)
    }
}

#[derive(PartialEq, Eq)]
enum Resumable {
    Yes,
    No,
}

#[derive(Default)]
struct Sent {
    rows: usize,
    bytes: usize,
    last_key: Option<Vec<String>>,
}

/// One job's connection. It says what it waits for, whenever that takes over a second.
struct TableReader<'a> {
    client: Client,
    job: &'a LoadJob,
    /// The table's quoted name, without the tables that inherit from it.
    relation: String,
    has_second_unique_index: bool,
    waits_for: Option<String>,
}

impl<'a> TableReader<'a> {
    async fn open(host: &Host, job: &'a LoadJob) -> Result<Self> {
        let table = &job.table.table;
        let mut client = Client::connect(host, "piste", Purpose::Query).await?;
        client.set(&[("lock_timeout", &WAIT_INTERVAL.as_millis().to_string())]).await?;
        let rows = format!(
            "(SELECT sum(greatest(l.reltuples, pg_stat_get_live_tuples(l.oid), 0))::int8 FROM {LEAVES})"
        );
        let sql = format!(
            "SELECT {}, relkind = 'p', (SELECT count(*) > 1 FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion))
             FROM pg_class c WHERE oid = '{}'",
            queries::with_tree(&rows),
            table.object
        );
        let found = client.texts(&sql).await?.pop();
        let [estimate, is_partitioned, second_unique] =
            found.ok_or_else(|| Error::data("the table is gone"))?;
        job.send(LoadEvent::Estimate(estimate.parse().unwrap_or(0))).await?;
        let only = if is_partitioned == "t" { "" } else { "ONLY " };
        let relation = format!("{only}{}", sql::table(&table.name));
        Ok(Self {
            client,
            job,
            relation,
            has_second_unique_index: second_unique == "t",
            waits_for: None,
        })
    }

    fn select(&self, subset: Option<&Subset>) -> String {
        let columns = &self.job.table.table.columns;
        let name = |index: usize| sql::name(&columns[index].name);
        let rows = Subset::of(subset, &self.relation, name, sql::literal);
        format!("SELECT {} FROM {rows}", sql::list((0..columns.len()).map(name)))
    }

    async fn set_wait(&mut self, reason: Option<String>) -> Result<()> {
        if self.waits_for != reason {
            self.waits_for.clone_from(&reason);
            self.job.send(LoadEvent::Waiting(reason)).await?;
        }
        Ok(())
    }

    /// A query for the rows of `pg_locks` that are held on the table, or on a partition, in this mode.
    fn holders(&self, columns: &str, mode: &str) -> String {
        format!(
            "SELECT {columns} FROM pg_locks WHERE granted AND mode = '{mode}' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
             AND relation IN (SELECT unnest({TREE}) FROM pg_class c WHERE c.oid = '{}')",
            self.job.table.table.object
        )
    }

    async fn note_lock(&mut self) -> Result<()> {
        let processes = format!("ARRAY({})", self.holders("pid", "AccessExclusiveLock"));
        let holders = slot::transactions(&mut self.client, &processes).await?;
        self.set_wait(Some(format!("{holders} to release its lock on the table"))).await
    }

    /// A transaction that wrote to the table before it was published has no changes in the stream, and
    /// one that is in the trail may not be visible yet. So the load starts after those that are open.
    async fn outwait_writers(&mut self) -> Result<()> {
        let writers = self.holders("virtualtransaction, coalesce(pid, 0)", "RowExclusiveLock");
        let mut open: Vec<[String; 2]> = self.client.texts(&writers).await?;
        let mut report_at = Instant::now() + WAIT_INTERVAL;
        while !open.is_empty() {
            if Instant::now() >= report_at {
                let processes =
                    format!("ARRAY[{}]", sql::list(open.iter().map(|[_, process]| process)));
                let writers = slot::transactions(&mut self.client, &processes).await?;
                self.set_wait(Some(format!("{writers} to end, as it has written to the table")))
                    .await?;
                report_at = Instant::now() + WAIT_INTERVAL;
            }
            sleep(WRITER_POLL).await;
            let still = self.client.texts(&writers).await?;
            open.retain(|transaction| still.contains(transaction));
        }
        self.set_wait(None).await
    }

    async fn begin_copy(&mut self, select: &str) -> Result<()> {
        loop {
            match self.client.begin_copy(&format!("COPY ({select}) TO STDOUT")).await {
                Err(error) if is_lock_failure(&error) && !self.client.is_in_transaction() => {
                    self.note_lock().await?;
                }
                Err(error) => return Err(error),
                Ok(()) => return self.set_wait(None).await,
            }
        }
    }

    /// Only the server compares keys.
    async fn read_ranges(&mut self, order: &KeyOrder) -> Result<()> {
        let (job, select) = (self.job, self.select(None));
        let table = &job.table.table;
        let mut last_key = job.last_key.clone();
        let mut limit = FIRST_RANGE_ROWS;
        loop {
            limit = limit.min(job.max_rows());
            let literals = |key: Vec<String>| -> Vec<String> {
                let cells = key.iter().zip(&table.key);
                cells.map(|(text, &index)| sql::value(table.columns[index].logical, text)).collect()
            };
            self.begin_copy(&order.range(&select, last_key.map(literals).as_deref(), limit))
                .await?;
            let sent = self.send_rows(Resumable::Yes).await?;
            if sent.rows < limit {
                return Ok(());
            }
            last_key = sent.last_key;
            limit = (RANGE_BYTES / (sent.bytes / sent.rows).max(1)).max(1);
        }
    }

    /// Sends the rows as they were at the returned position.
    async fn read_snapshot(&mut self, slot: &Mutex<()>) -> Result<Position> {
        // A rewrite between the snapshot and the lock would show the table as empty.
        let same_files = queries::with_tree(&format!(
            "NOT EXISTS (SELECT FROM {LEAVES} AND l.relkind = 'r' AND l.relfilenode IS DISTINCT FROM pg_relation_filenode(l.oid))"
        ));
        let lock = format!(
            "LOCK TABLE {} IN ACCESS SHARE MODE; SELECT coalesce(bool_and({same_files}), true) FROM pg_class c WHERE c.oid = '{}'",
            self.relation, self.job.table.table.object
        );
        let position = loop {
            let position = self.fix_snapshot(slot).await?;
            match self.client.is_true(&lock).await {
                Ok(true) => break position,
                Ok(false) => self.client.run("ROLLBACK").await?,
                Err(error) if is_lock_failure(&error) => {
                    self.client.run("ROLLBACK").await?;
                    self.note_lock().await?;
                }
                Err(error) => return Err(error),
            }
        };
        self.begin_copy(&self.select(None)).await?;
        self.send_rows(Resumable::No).await?;
        self.client.run("COMMIT").await?;
        Ok(position)
    }

    /// Opens a transaction that sees the database as it was at the returned position.
    async fn fix_snapshot(&mut self, slot: &Mutex<()>) -> Result<Position> {
        let _turn = self.take_turn(slot).await?;
        let name = format!("piste_load_{}", Uuid::new_v4().simple());
        let words = format!("{name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT");
        let (job, host) = (self.job, self.client.host.clone());
        let tell = |reason| job.send(LoadEvent::Waiting(Some(reason)));
        let mut created = slot::create(&host, &words, &mut self.client, tell).await?;
        if self.waits_for.is_none() {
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

    async fn take_turn<'m>(&mut self, slot: &'m Mutex<()>) -> Result<MutexGuard<'m, ()>> {
        let mut turn = pin!(slot.lock());
        if let Ok(turn) = timeout(WAIT_INTERVAL, &mut turn).await {
            return Ok(turn);
        }
        self.set_wait(Some("another load to get its snapshot".to_owned())).await?;
        Ok(turn.await)
    }

    /// Reads a COPY that has begun to its end.
    async fn send_rows(&mut self, resumable: Resumable) -> Result<Sent> {
        let (job, table) = (self.job, &self.job.table.table);
        let mut builder = RowsBuilder::new(&table.columns);
        let mut sent = Sent::default();
        loop {
            let line = self.client.copied().await?;
            if let Some(line) = &line {
                copy::decode(line, table, &mut builder)?;
            }
            if !builder.is_empty()
                && (line.is_none() || job.piece_is_full(builder.len(), builder.bytes))
            {
                sent.rows += builder.len();
                sent.bytes += builder.bytes;
                let rows = builder.finish();
                let last = |&index: &usize| {
                    rows.text(table.columns[index].logical, rows.len() - 1, index)
                        .unwrap_or_default()
                };
                sent.last_key =
                    (resumable == Resumable::Yes).then(|| table.key.iter().map(last).collect());
                job.send(LoadEvent::Rows { rows, last_key: sent.last_key.clone() }).await?;
            }
            if line.is_none() {
                return Ok(sent);
            }
        }
    }
}
