//! Works out what `piste status` shows for a staging table. None of it needs a warehouse.

use piste_model::{Error, Result};
use piste_ops::MergeStatus;

use super::Manager;
use crate::deployment::{Deployment, TaskState};
use crate::label::LastMerge;
use crate::names::ObjectKind;

/// How the merges of one table are doing.
pub(crate) struct TableHealth {
    pub(crate) status: MergeStatus,
    /// What needs an operator, if anything.
    pub(crate) problem: Option<Error>,
}

impl Manager<'_> {
    pub(crate) async fn table_health(&mut self, deployment: &Deployment) -> Result<TableHealth> {
        let stream = self.find_managed(deployment, ObjectKind::Stream).await?;
        let table = self.catalog.find(ObjectKind::Table, deployment.table()).await?;
        let staging_rows = table.map_or(0, |table| table.rows);

        let mut last_merge = LastMerge::default();
        let mut pending_rows = None;
        if let Some(stream) = stream
            && !stream.is_stale
        {
            last_merge = stream.last_merge();
            pending_rows = Some(self.pending_rows(deployment, staging_rows, &last_merge).await?);
        }

        let task_problem = self.find_task_problem(deployment).await?;
        let rejection = deployment.check_no_rejected_rows(last_merge.rejected_rows).err();
        let status = MergeStatus {
            table: deployment.table().to_string(),
            pending_rows,
            last_merge: last_merge.merged_at,
            suspended: deployment.wanted_task_state() == TaskState::Suspended,
        };
        Ok(TableHealth { status, problem: rejection.or(task_problem) })
    }

    /// Estimates how many rows wait in the stream, by how much the staging table has grown since
    /// the last merge.
    async fn pending_rows(
        &self,
        deployment: &Deployment,
        staging_rows: u64,
        last_merge: &LastMerge,
    ) -> Result<u64> {
        if staging_rows == last_merge.staging_rows {
            return Ok(0);
        }
        // The counts also differ if a row arrived as the merge began, or a writer has deleted rows.
        if !self.connection.stream_has_data(deployment).await? {
            return Ok(0);
        }
        // If the table has shrunk, any of its rows may be new.
        Ok(staging_rows.checked_sub(last_merge.staging_rows).unwrap_or(staging_rows))
    }

    /// The error for a task that should run and that Snowflake has suspended.
    async fn find_task_problem(&mut self, deployment: &Deployment) -> Result<Option<Error>> {
        if deployment.wanted_task_state() == TaskState::Suspended {
            return Ok(None);
        }
        let task = self.find_managed(deployment, ObjectKind::Task).await?;
        if task.is_none_or(|task| task.task_state == TaskState::Started) {
            return Ok(None);
        }
        Ok(Some(Error::data(format!(
            "the task {} is suspended, as Snowflake does after ten failures. \
             Run piste-merge merge to see the cause, then resume-merge",
            deployment.object(ObjectKind::Task)
        ))))
    }
}
