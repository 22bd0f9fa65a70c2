//! Watches SQL Server's capture job, which copies changes from the log to the change tables.
//!
//! An idle database and one whose job has stopped both show no new changes. This tells them apart.

use std::time::{Duration, Instant};

use chrono::{TimeDelta, Utc};
use piste_model::{Error, Result, TableName};

use super::commits;
use super::instances::Instances;
use crate::catalog::{self, ObjectId};
use crate::cdc;
use crate::connection::{Connection, Row};
use crate::decode::timestamp_ticks;
use crate::errors::unless_refused;
use crate::lsn::Lsn;

const AZURE_SCAN_INTERVAL: Duration = Duration::from_secs(40);
const DEFAULT_SCAN_INTERVAL: Duration = Duration::from_secs(5);
/// While its interval is neither known nor learnt, the job may pause for this long.
const MAX_UNKNOWN_PAUSE: Duration = Duration::from_secs(5 * 60);
/// A running job records a position every five minutes, even in an idle database.
const MAX_SILENCE: Duration = Duration::from_secs(15 * 60);
/// After this much silence a watermark shows whether the job still moves on.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(60);
/// The scans of a busy job follow at once, so one pause between two says little.
const PAUSES_TO_LEARN_FROM: usize = 2;

/// The CDC jobs' settings, and when the capture job last showed progress.
pub(super) struct JobMonitor {
    /// The pause between two scans, if this login may know.
    interval: Option<Duration>,
    observed: ObservedScans,
    /// The newest position that the job has recorded, and since when that is known.
    newest: Lsn,
    last_progress: Instant,
    /// When the first watermark was committed that the job has recorded nothing after.
    waiting_since: Option<Instant>,
    /// For how long the cleanup job keeps changes, if this login may know.
    pub(super) retention: Option<Duration>,
    /// How far the server's clock is ahead of this machine's.
    pub(super) clock_lead: Option<TimeDelta>,
}

/// One scan without an error. Its times are in the server's ticks of 100 ns.
#[derive(Clone, Copy)]
struct Scan {
    start: i64,
    end: i64,
}

/// What the times of successive scans show of the job's interval.
#[derive(Default)]
struct ObservedScans {
    last: Option<Scan>,
    interval: Option<Duration>,
}

impl ObservedScans {
    /// Takes in the scans that the server remembers, oldest first.
    fn note(&mut self, scans: &[Scan]) {
        let mut pauses: Vec<_> = scans.windows(2).map(|pair| pair[1].start - pair[0].end).collect();
        if pauses.len() < PAUSES_TO_LEARN_FROM {
            pauses.clear();
        }
        if let Some((before, now)) =
            self.last.zip(scans.last()).filter(|(before, now)| before.start == now.start)
        {
            if before.end == now.end {
                return;
            }
            // Scans that find nothing may share a row, whose end moves on.
            pauses.push(now.end - before.end);
        }
        self.last = scans.last().copied();
        if let Some(ticks) = pauses.into_iter().max() {
            self.interval =
                Some(Duration::from_micros(ticks.max(0) as u64 / 10).min(MAX_UNKNOWN_PAUSE));
        }
    }
}

/// What the server says of the job's last scan without an error.
enum LastScan {
    /// This login may not ask.
    Unknown,
    /// There has been none since the server started.
    Never,
    UnderWay,
    EndedAgo(Duration),
}

impl JobMonitor {
    pub(super) async fn new(connection: &mut Connection) -> Result<Self> {
        let jobs = read_jobs(connection).await?.unwrap_or_default();
        let interval = if cdc::is_azure_sql_database(connection).await? {
            Some(AZURE_SCAN_INTERVAL)
        } else {
            job_setting(&jobs, "capture", "pollinginterval").map(Duration::from_secs)
        };
        let retention_minutes = job_setting(&jobs, "cleanup", "retention");
        let now = connection.row("SELECT SYSUTCDATETIME()", &[]).await?;
        let micros = now.cell(0).and_then(timestamp_ticks).map(|ticks| ticks / 10);
        Ok(Self {
            interval,
            observed: ObservedScans::default(),
            newest: commits::newest(connection).await?,
            last_progress: Instant::now(),
            waiting_since: None,
            retention: retention_minutes.map(|minutes| Duration::from_secs(minutes * 60)),
            clock_lead: micros
                .map(|micros| TimeDelta::microseconds(micros - Utc::now().timestamp_micros())),
        })
    }

    /// Notes that a watermark has just been committed, which a working job has to record.
    pub(super) fn note_watermark(&mut self) {
        self.waiting_since.get_or_insert_with(Instant::now);
    }

    /// Whether only a new watermark can show that the job still moves on.
    pub(super) fn needs_heartbeat(&self) -> bool {
        self.waiting_since.is_none() && self.last_progress.elapsed() >= HEARTBEAT_INTERVAL
    }

    /// If the last scan is older than this, the job counts as stopped.
    fn max_scan_age(&self) -> Duration {
        self.interval.or(self.observed.interval).map_or(MAX_UNKNOWN_PAUSE, tolerance_for)
    }

    /// Returns the error to report if the capture job has stopped, fails or does not move on.
    pub(super) async fn find_trouble(
        &mut self,
        connection: &mut Connection,
    ) -> Result<Option<Error>> {
        let newest = commits::newest(connection).await?;
        if newest != self.newest {
            self.newest = newest;
            self.last_progress = Instant::now();
            self.waiting_since = None;
        }
        let silence = self.last_progress.elapsed();
        let waited = self.waiting_since.map_or(Duration::ZERO, |since| since.elapsed());
        let last_scan = self.last_scan(connection).await?;
        let max_age = self.max_scan_age();
        let has_stopped = match last_scan {
            // A job scans as soon as it starts, whatever its interval.
            LastScan::Never => {
                silence > tolerance_for(self.interval.unwrap_or(DEFAULT_SCAN_INTERVAL))
            }
            LastScan::EndedAgo(age) => age > max_age,
            LastScan::Unknown => waited > max_age.max(MAX_UNKNOWN_PAUSE),
            LastScan::UnderWay => waited > max_age.max(MAX_SILENCE),
        };
        if has_stopped {
            return explain_stop(connection, self.interval).await.map(Some);
        }
        let scans_in_vain = matches!(last_scan, LastScan::EndedAgo(_)) && waited > 3 * max_age;
        Ok(scans_in_vain.then(|| {
            Error::transient(format!(
                "the CDC capture job of database {} runs, and does not get to the latest commits. \
                 In an availability group it waits for every secondary, so check those. \
                 {LOG_GROWS}",
                connection.database
            ))
        }))
    }

    async fn last_scan(&mut self, connection: &mut Connection) -> Result<LastScan> {
        let sql = "SELECT start_time, end_time, DATEDIFF(second, CASE WHEN end_time >= start_time THEN end_time END, GETDATE()) \
                   FROM sys.dm_cdc_log_scan_sessions WHERE session_id > 0 AND error_count = 0 \
                   ORDER BY session_id";
        let Some(rows) = unless_refused(connection.rows(sql, &[]).await)? else {
            return Ok(LastScan::Unknown);
        };
        let ended_scan = |row: &Row| {
            let [start, end] = [0, 1].map(|column| row.cell(column).and_then(timestamp_ticks));
            Some(Scan { start: start?, end: end? }).filter(|scan| scan.start <= scan.end)
        };
        self.observed.note(&Vec::from_iter(rows.iter().filter_map(ended_scan)));
        Ok(match rows.last() {
            None => LastScan::Never,
            Some(row) if ended_scan(row).is_none() => LastScan::UnderWay,
            Some(row) => LastScan::EndedAgo(Duration::from_secs(row.get::<i32>(2)?.max(0) as u64)),
        })
    }
}

const LOG_GROWS: &str = "Until then changes wait in the log, which grows";

/// The longest that a job with this interval may be seen not to scan.
fn tolerance_for(interval: Duration) -> Duration {
    3 * interval + Duration::from_secs(5)
}

/// The jobs' settings, from whichever of three places this login may read. `None` if from none.
async fn read_jobs(connection: &mut Connection) -> Result<Option<Vec<Row>>> {
    let columns = "SELECT job_type, pollinginterval, retention";
    let table = if cdc::is_azure_sql_database(connection).await? {
        "cdc.cdc_jobs"
    } else {
        "msdb.dbo.cdc_jobs WHERE database_id = DB_ID()"
    };
    for sql in [&format!("{columns} FROM {table}"), "EXEC sys.sp_cdc_help_jobs"] {
        if let Some(jobs) = unless_refused(connection.rows(sql, &[]).await)? {
            return Ok(Some(jobs));
        }
    }
    Ok(None)
}

/// One setting of one job.
fn job_setting(jobs: &[Row], job_type: &str, setting: &str) -> Option<u64> {
    let job = jobs.iter().find(|job| job.by_name("job_type") == Some(job_type))?;
    job.by_name::<i64>(setting).map(i64::unsigned_abs)
}

/// The error for a job that has made no good scan for too long.
async fn explain_stop(connection: &mut Connection, interval: Option<Duration>) -> Result<Error> {
    let job = format!("the CDC capture job of database {}", connection.database);
    let sql = "SELECT TOP (1) error_message FROM sys.dm_cdc_errors AS e WHERE NOT EXISTS \
                 (SELECT 1 FROM sys.dm_cdc_log_scan_sessions AS s \
                  WHERE s.session_id > e.session_id AND s.error_count = 0) \
               ORDER BY session_id DESC, entry_time";
    if let Some(row) = connection.rows_unless_refused(sql).await?.first() {
        let remedy = narrowing_remedy(connection).await?.unwrap_or_else(|| {
            "If a column's type was changed, run piste release begin and piste release end for its \
             table"
                .to_owned()
        });
        let failure = Error::transient(format!("{job} fails: {}", row.text(0)?));
        return Ok(failure.advice(remedy).advice(format!("{LOG_GROWS} until its disk is full")));
    }
    const START: &str = "Start SQL Server Agent, then EXEC sys.sp_cdc_start_job;";
    const ADD: &str = "EXEC sys.sp_cdc_add_job 'capture'; EXEC sys.sp_cdc_add_job 'cleanup';";
    let message = match read_jobs(connection).await? {
        Some(jobs) if job_setting(&jobs, "capture", "pollinginterval").is_none() => {
            format!("{job} does not exist, as after a failover. Run {ADD}")
        }
        Some(_) => format!("{job} is not running. {START}"),
        None => format!("{job} is not running. {START} After a failover, run {ADD}"),
    };
    let stop = Error::transient(message).advice(LOG_GROWS);
    Ok(match interval {
        Some(_) => stop,
        None => stop.advice("If it only has a long interval, grant SELECT on msdb.dbo.cdc_jobs"),
    })
}

/// The statements that drop the instances, whoever owns them, whose rows the job cannot convert.
async fn narrowing_remedy(connection: &mut Connection) -> Result<Option<String>> {
    let sql = "SELECT DISTINCT c.source_object_id, SCHEMA_NAME(o.schema_id), o.name \
               FROM cdc.change_tables AS c \
               JOIN sys.objects AS o WITH (NOLOCK) ON o.object_id = c.source_object_id \
               JOIN sys.columns AS s WITH (NOLOCK) ON s.object_id = c.source_object_id \
               JOIN sys.columns AS t WITH (NOLOCK) ON t.object_id = c.object_id AND t.name = s.name \
               WHERE s.system_type_id <> t.system_type_id OR s.max_length <> t.max_length \
                 OR s.precision <> t.precision OR s.scale <> t.scale";
    let rows = connection.rows_unless_refused(sql).await?;
    let ids = rows.iter().map(|row| row.get(0)).collect::<Result<Vec<ObjectId>>>()?;
    let described = catalog::describe_unlocked(connection, &ids).await?.tables;
    let instances = Instances::read(connection, &ids).await?;
    let mut statements = Vec::new();
    for (row, id) in rows.iter().zip(ids) {
        let Some(table) = described.get(&id) else { continue };
        let name = TableName::new(row.text(1)?, row.text(2)?);
        for instance in instances.of(id) {
            if instance.narrowed_column(&table.columns).is_some() {
                statements.push(cdc::disable_sql(&name, &instance.name));
            }
        }
    }
    Ok((!statements.is_empty()).then(|| {
        format!(
            "A column's new type does not hold its old changes. Have a DBA run: {}",
            statements.join(" ")
        )
    }))
}

#[cfg(test)]
#[test]
fn the_interval_is_learnt_from_the_longest_of_several_pauses() {
    const SECOND: i64 = 10_000_000;
    let scan = |start: i64, end: i64| Scan { start: start * SECOND, end: end * SECOND };
    let mut observed = ObservedScans::default();
    observed.note(&[scan(0, 1), scan(1, 2)]);
    assert_eq!(observed.interval, None);
    observed.note(&[scan(0, 1), scan(1, 2), scan(32, 33)]);
    assert_eq!(observed.interval, Some(Duration::from_secs(30)));
    observed.note(&[scan(32, 73)]);
    assert_eq!(observed.interval, Some(Duration::from_secs(40)));
}
