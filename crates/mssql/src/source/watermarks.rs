//! Reads back what [`crate::watermark_table`] has written, once CDC has recorded it.
//!
//! CDC lags behind commits, so its newest position says nothing of what a reader can already see.
//! A watermark does: when it comes through, so has everything that was committed before it.

use std::collections::BTreeMap;
use std::time::Duration;

use piste_model::{Origin, Position, Result};
use uuid::Uuid;

use super::commits;
use super::job::JobMonitor;
use crate::cdc::WATERMARK_INSTANCE;
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::{sql, watermark_table};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What piste itself has written in a run of commits.
#[derive(Default)]
pub(super) struct OwnWrites {
    /// Each watermark, with the position of its commit.
    pub(super) watermarks: Vec<(Uuid, Position)>,
    /// The commits that an apply has made.
    pub(super) origins: BTreeMap<Lsn, Origin>,
}

/// A watermark that has been committed, to learn when the capture job has come as far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct AwaitedWatermark {
    id: Uuid,
    /// It is recorded after this position.
    after: Lsn,
}

impl AwaitedWatermark {
    pub(super) async fn commit(connection: &mut Connection) -> Result<Self> {
        let after = commits::newest(connection).await?;
        let id = Uuid::new_v4();
        watermark_table::commit_watermark(connection, id).await?;
        Ok(Self { id, after })
    }

    pub(super) async fn is_recorded(&self, connection: &mut Connection) -> Result<bool> {
        let sql = format!(
            "SELECT 1 FROM {} WHERE __$start_lsn > @P1 AND mark = @P2",
            sql::change_table(WATERMARK_INSTANCE)
        );
        Ok(!connection.rows(&sql, &[&self.after.bytes(), &self.id]).await?.is_empty())
    }
}

/// Returns once the capture job has recorded all that was committed before the call.
///
/// Fails as transient if the job is in trouble.
pub(super) async fn wait_for_capture_job(connection: &mut Connection) -> Result<()> {
    let mut job = JobMonitor::new(connection).await?;
    let watermark = AwaitedWatermark::commit(connection).await?;
    job.note_watermark();
    while !watermark.is_recorded(connection).await? {
        if let Some(trouble) = job.find_trouble(connection).await? {
            return Err(trouble);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

/// Reads the watermarks and origins of the commits in a range.
pub(super) async fn own_writes(
    connection: &mut Connection,
    after: Lsn,
    through: Lsn,
) -> Result<OwnWrites> {
    let sql = format!(
        "SELECT mark, apply_id, __$start_lsn FROM {} \
         WHERE __$start_lsn > @P1 AND __$start_lsn <= @P2 AND __$operation = 2",
        sql::change_table(WATERMARK_INSTANCE)
    );
    let mut found = OwnWrites::default();
    for row in connection.rows(&sql, &[&after.bytes(), &through.bytes()]).await? {
        let id: Uuid = row.get(0)?;
        let commit = row.lsn(2)?;
        // A watermark has a negative number in the place of an apply's id.
        if let Ok(apply) = u32::try_from(row.get::<i64>(1)?) {
            found.origins.insert(commit, Origin { home: id, apply });
        } else {
            found.watermarks.push((id, commit.position()));
        }
    }
    Ok(found)
}
