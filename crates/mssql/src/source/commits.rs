//! Reads the commits that the capture job has recorded, from `cdc.lsn_time_mapping`.

use chrono::{DateTime, TimeDelta, Utc};
use piste_model::{Error, Result, SourcePoint};

use crate::connection::{Connection, Row};
use crate::decode::timestamp_ticks;
use crate::lsn::Lsn;

/// The server's offset from UTC just now.
const PRESENT_OFFSET: &str = "DATEPART(TZOFFSET, SYSDATETIMEOFFSET())";

/// The offset that a local time of the server had. It needs SQL Server 2022, or Azure.
fn offset_at(local_time: &str) -> String {
    format!("DATEPART(TZOFFSET, {local_time} AT TIME ZONE CURRENT_TIMEZONE_ID())")
}

/// The columns of a commit. Its time is the server's local time, so it comes with an offset.
async fn commit_columns(connection: &mut Connection) -> Result<String> {
    if connection.knows_time_zone.is_none() {
        let trial = format!("SELECT 1 WHERE {} = {PRESENT_OFFSET}", offset_at("SYSDATETIME()"));
        connection.knows_time_zone =
            Some(!connection.rows_unless_refused(&trial).await?.is_empty());
    }
    if connection.knows_time_zone == Some(true) {
        return Ok(format!(
            "start_lsn, tran_end_time, ISNULL({}, 0), tran_id",
            offset_at("tran_end_time")
        ));
    }
    Ok(format!("start_lsn, tran_end_time, {PRESENT_OFFSET}, tran_id"))
}

#[derive(Clone, Copy)]
pub(super) struct Commit {
    pub(super) lsn: Lsn,
    pub(super) time: DateTime<Utc>,
    /// It is no transaction: the job has noted its position in an idle database.
    pub(super) is_idle_entry: bool,
}

impl Commit {
    /// Reads a row of [`commit_columns`]. A commit without a time gets the present one.
    fn parse(row: &Row) -> Result<Self> {
        let ticks = row.cell(1).and_then(timestamp_ticks);
        let local_time = ticks.and_then(|ticks| DateTime::from_timestamp_micros(ticks / 10));
        let offset = TimeDelta::minutes(row.get::<i32>(2)?.into());
        let time = local_time.map_or_else(Utc::now, |local_time| local_time - offset);
        let is_idle_entry = row.optional::<&[u8]>(3)? == Some(&[0]);
        Ok(Self { lsn: row.lsn(0)?, time, is_idle_entry })
    }

    fn point(self) -> SourcePoint {
        SourcePoint { position: self.lsn.position(), time: self.time }
    }
}

/// The last recorded commit, or the last at or before `limit`.
///
/// Fails if CDC has not reached `limit`, or has cleaned up past it.
pub(super) async fn last_recorded(
    connection: &mut Connection,
    limit: Option<Lsn>,
) -> Result<SourcePoint> {
    let columns = commit_columns(connection).await?;
    let sql = format!(
        "SELECT TOP (1) {columns} FROM cdc.lsn_time_mapping WHERE start_lsn <= @P1 \
         ORDER BY start_lsn DESC; SELECT sys.fn_cdc_get_max_lsn()"
    );
    let upper_bound = limit.unwrap_or(Lsn::MAX);
    let [last, newest] = connection.result_sets(&sql, &[&upper_bound.bytes()]).await?;
    let newest = match newest.first() {
        Some(row) => row.optional_lsn(0)?.unwrap_or(Lsn::ZERO),
        None => Lsn::ZERO,
    };
    let last = last.first().map(Commit::parse).transpose()?;
    match (last, limit) {
        (_, Some(limit)) if limit > newest => Err(Error::config(format!(
            "CDC has not reached position {limit}: its newest is {newest}"
        ))),
        (Some(commit), _) => Ok(commit.point()),
        (None, Some(limit)) => Err(Error::data(format!(
            "the source no longer has the changes after {limit}: CDC cleanup has deleted them"
        ))),
        (None, None) => Ok(SourcePoint { position: Lsn::ZERO.position(), time: Utc::now() }),
    }
}

/// The first `max_commits` recorded commits that lie strictly between two positions.
pub(super) async fn between(
    connection: &mut Connection,
    after: Lsn,
    before: Lsn,
    max_commits: usize,
) -> Result<Vec<Commit>> {
    let columns = commit_columns(connection).await?;
    let sql = format!(
        "SELECT TOP ({max_commits}) {columns} FROM cdc.lsn_time_mapping \
         WHERE start_lsn > @P1 AND start_lsn < @P2 ORDER BY start_lsn"
    );
    let rows = connection.rows(&sql, &[&after.bytes(), &before.bytes()]).await?;
    rows.iter().map(Commit::parse).collect()
}

/// The position of the last recorded commit.
pub(super) async fn newest(connection: &mut Connection) -> Result<Lsn> {
    let row = connection.row("SELECT sys.fn_cdc_get_max_lsn()", &[]).await?;
    Ok(row.optional_lsn(0)?.unwrap_or(Lsn::ZERO))
}
