//! Works out what `piste status` shows for a staging table. None of it needs a warehouse.

use piste_model::{Error, Result};
use piste_ops::MergeStatus;

use super::Manager;
use crate::deployment::{Deployment, TaskState};
use crate::label::LastMerge;
use crate::names::{ObjectKind, SchemaName};

/// How the merges of one table are doing.
pub(crate) struct TableHealth {
    pub(crate) status: MergeStatus,
    /// What needs an operator, if anything.
    pub(crate) problem: Option<Error>,
}

/// What is reported of a source's merge tables, backups and settings whose staging tables have left.
#[derive(Default)]
pub(crate) struct Leftovers {
    pub(crate) problems: Vec<Error>,
    pub(crate) notices: Vec<String>,
}

impl Leftovers {
    pub(crate) fn is_empty(&self) -> bool {
        self.problems.is_empty() && self.notices.is_empty()
    }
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

        let missing_rows = self.find_missing_rows_problem(deployment).await?;
        let task_problem = self.find_task_problem(deployment).await?;
        let rejection = deployment.check_no_rejected_rows(last_merge.rejected_rows).err();
        let schedule =
            crate::schedule::task_schedule(&deployment.settings, deployment.schedule_slot);
        let status = MergeStatus {
            table: deployment.table().to_string(),
            pending_rows,
            last_merge: last_merge.merged_at,
            suspended: deployment.wanted_task_state() == TaskState::Suspended,
            schedule: Some(schedule.trim_matches('\'').to_owned()),
        };
        let outdated_view = self.outdated_view_problem(deployment.table());
        let problems = [missing_rows, rejection, task_problem, outdated_view].into_iter().flatten();
        Ok(TableHealth { status, problem: Error::all(problems).err() })
    }

    pub(crate) async fn find_leftovers(&mut self, source: &SchemaName) -> Result<Leftovers> {
        let mut leftovers = self.report_unclaimed_backups(source).await?;
        leftovers.notices.extend(self.find_abandoned_merge_tables(source).await?);
        leftovers.notices.extend(self.find_unused_table_settings(source).await?);
        Ok(leftovers)
    }

    /// Says of each table that has settings in the file of sources, and that its source lacks, that
    /// those have no effect.
    async fn find_unused_table_settings(&mut self, source: &SchemaName) -> Result<Vec<String>> {
        let file = self.registry.home().merge_sources_file(self.registry.process_id());
        let tables = self.catalog.list(ObjectKind::Table, source).await?;
        let mut notices = Vec::new();
        for name in self.registry.source(source)?.table_settings.keys() {
            if tables.contains_key(name) {
                continue;
            }
            let mut notice = format!(
                "tables.{name} in {} has no effect, since {source} has no table of that name",
                file.display()
            );
            if let Some(shown) = tables.keys().find(|table| table.eq_ignore_ascii_case(name)) {
                notice += &format!(". Write it as Snowflake shows it: {shown}");
            }
            notices.push(notice);
        }
        Ok(notices)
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
