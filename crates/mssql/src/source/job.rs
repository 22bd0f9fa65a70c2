//! Watches SQL Server's capture job, which copies changes from the log to the change tables.
//!
//! An idle database and one whose job has stopped both show no new changes. This tells them apart.

use std::time::{Duration, Instant};

use crate::decode::timestamp_ticks;
use chrono::{TimeDelta, Utc};
use piste_model::{Error, Result};

use crate::cdc;
use crate::connection::{Connection, Row};

const DEFAULT_SCAN_INTERVAL_SECONDS: u64 = 5;
const AZURE_SCAN_INTERVAL_SECONDS: u64 = 40;
/// A running job records a position every five minutes, even in an idle database.
const MAX_SILENCE: Duration = Duration::from_secs(15 * 60);

/// The CDC jobs' settings, and when the capture job last showed progress.
pub(super) struct JobMonitor {
    /// If the last log scan is older than this, the job counts as stopped.
    max_scan_age: Duration,
    last_progress: Instant,
    /// For how long the cleanup job keeps changes, if this login may know.
    pub(super) retention: Option<Duration>,
    /// How far the server's clock is ahead of this machine's.
    pub(super) clock_lead: Option<TimeDelta>,
}

impl JobMonitor {
    pub(super) async fn new(connection: &mut Connection) -> Result<Self> {
        let jobs = connection.rows_unless_refused("EXEC sys.sp_cdc_help_jobs").await?;
        let scan_interval = if cdc::is_azure_sql_database(connection).await? {
            AZURE_SCAN_INTERVAL_SECONDS
        } else {
            job_setting(&jobs, "capture", "pollinginterval")
                .unwrap_or(DEFAULT_SCAN_INTERVAL_SECONDS)
        };
        let retention_minutes = job_setting(&jobs, "cleanup", "retention");
        let now = connection.row("SELECT SYSUTCDATETIME()", &[]).await?;
        let micros = now.cell(0).and_then(timestamp_ticks).map(|ticks| ticks / 10);
        Ok(Self {
            clock_lead: micros
                .map(|micros| TimeDelta::microseconds(micros - Utc::now().timestamp_micros())),
            max_scan_age: Duration::from_secs(3 * scan_interval + 5),
            last_progress: Instant::now(),
            retention: retention_minutes.map(|minutes| Duration::from_secs(minutes * 60)),
        })
    }

    /// Notes that the job has recorded new commits.
    pub(super) fn record_progress(&mut self) {
        self.last_progress = Instant::now();
    }

    /// Returns the error to report if the capture job has stopped.
    pub(super) async fn find_trouble(&self, connection: &mut Connection) -> Result<Option<Error>> {
        let silence = self.last_progress.elapsed();
        let scan_age = last_scan_age(connection, silence).await?;
        if scan_age <= self.max_scan_age && silence <= MAX_SILENCE {
            return Ok(None);
        }
        let sql = "SELECT TOP (1) error_message FROM sys.dm_cdc_errors ORDER BY entry_time DESC";
        let errors = connection.rows_unless_refused(sql).await?;
        let last_error = match errors.last().map(|row| row.text(0)) {
            Some(Ok(message)) => format!(" (its last error: {message})"),
            _ => String::new(),
        };
        Ok(Some(Error::transient(format!(
            "the CDC capture job of database {} is not running, so changes wait in the \
             log{last_error}. Start SQL Server Agent, then EXEC sys.sp_cdc_start_job; \
             nothing is lost",
            connection.database,
        ))))
    }
}

/// One setting of one job, from the rows of `sys.sp_cdc_help_jobs`.
fn job_setting(jobs: &[Row], job_type: &str, setting: &str) -> Option<u64> {
    let job = jobs.iter().find(|job| job.by_name("job_type") == Some(job_type))?;
    job.by_name::<i64>(setting).map(i64::unsigned_abs)
}

/// How long ago the job last scanned the log. That is `silence` if the server knows of no scan, and
/// zero if this login may not ask.
async fn last_scan_age(connection: &mut Connection, silence: Duration) -> Result<Duration> {
    // A scan that has not ended is under way.
    let sql = "SELECT MIN(CASE WHEN end_time >= start_time \
                 THEN DATEDIFF(second, end_time, GETDATE()) ELSE 0 END) \
               FROM sys.dm_cdc_log_scan_sessions WHERE session_id > 0 AND error_count = 0";
    let Some(row) = connection.rows_unless_refused(sql).await?.pop() else {
        return Ok(Duration::ZERO);
    };
    Ok(match row.optional::<i32>(0)? {
        Some(seconds) => Duration::from_secs(seconds.max(0) as u64),
        None => silence,
    })
}
