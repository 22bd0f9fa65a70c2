//! Marks: commits of piste's own, by which it learns how far CDC has come.
//!
//! CDC lags behind commits, so its newest position says nothing of what a reader can already see.

use std::collections::BTreeMap;
use std::time::Duration;

use piste_model::{Origin, Position, Result};
use uuid::Uuid;

use super::job::JobWatch;
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::sql;

pub(crate) const INSTANCE: &str = "piste_marks";
/// In the place of an apply's id, for a mark of a capture's.
const NO_APPLY: i64 = -1;

/// What piste itself has committed in a run of commits.
#[derive(Default)]
pub(super) struct Watermarks {
    pub(super) watermarks: Vec<(Uuid, Position)>,
    pub(super) origins: BTreeMap<Lsn, Origin>,
}

/// The row is deleted at once; CDC still records it.
fn statements(watermark: Uuid, apply: i64) -> String {
    format!(
        "INSERT INTO piste.marks (mark, apply_id) VALUES ('{watermark}', {apply}); DELETE FROM piste.marks WHERE mark = '{watermark}' AND apply_id = {apply}"
    )
}

/// Tells a capture of this database, if there is one, who has made the open transaction.
pub(crate) fn origin_sql(origin: &Origin) -> String {
    format!(
        "IF OBJECT_ID(N'piste.marks') IS NOT NULL BEGIN {} END",
        statements(origin.home, origin.apply.into())
    )
}

/// Writes a mark in the open transaction.
pub(crate) async fn write(connection: &mut Connection, watermark: Uuid) -> Result<()> {
    connection.batch(&statements(watermark, NO_APPLY)).await
}

pub(crate) async fn commit(connection: &mut Connection, watermark: Uuid) -> Result<()> {
    connection.batch("BEGIN TRANSACTION").await?;
    write(connection, watermark).await?;
    connection.batch("COMMIT").await
}

/// Returns once the capture job has recorded all that was committed before the call.
pub(super) async fn catch_up(connection: &mut Connection) -> Result<()> {
    let (watermark, mut job) = (Uuid::new_v4(), JobWatch::new(connection).await?);
    let after = super::window::point_at(connection, None).await?.position.0;
    commit(connection, watermark).await?;
    let sql = format!(
        "SELECT 1 FROM {} WHERE __$start_lsn > @P1 AND mark = @P2",
        sql::change_table(INSTANCE)
    );
    while connection.rows(&sql, &[&after, &watermark]).await?.is_empty() {
        job.trouble(connection).await?.map_or(Ok(()), Err)?;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

pub(super) async fn between(
    connection: &mut Connection,
    after: Lsn,
    through: Lsn,
) -> Result<Watermarks> {
    let sql = format!(
        "SELECT mark, apply_id, __$start_lsn FROM {} WHERE __$start_lsn > @P1 AND __$start_lsn <= @P2 AND __$operation = 2",
        sql::change_table(INSTANCE)
    );
    let mut found = Watermarks::default();
    for row in connection.rows(&sql, &[&after.bytes(), &through.bytes()]).await? {
        let (watermark, commit) = (row.get(0)?, Lsn::from_bytes(row.get(2)?)?);
        match u32::try_from(row.get::<i64>(1)?) {
            Ok(apply) => _ = found.origins.insert(commit, Origin { home: watermark, apply }),
            Err(_) => found.watermarks.push((watermark, commit.position())),
        }
    }
    Ok(found)
}
