//! Creates, suspends, resumes and reschedules the tasks that merge inside Snowflake.

use piste_model::Result;

use super::{Manager, Outcome};
use crate::catalog::ListedObject;
use crate::deployment::{Deployment, TaskState};
use crate::names::{ObjectKind, ObjectName, SchemaName};
use crate::schedule::task_schedule;
use crate::script::{MergeTrigger, merge_script};

/// The session parameters of each task. It would otherwise get the account's, and not those that
/// piste logs in with.
const TASK_PARAMETERS: &str = "AUTOCOMMIT = TRUE, TRANSACTION_ABORT_ON_ERROR = TRUE, \
    QUOTED_IDENTIFIERS_IGNORE_CASE = FALSE, TIMEZONE = 'UTC'";
/// How long a scheduled merge may take: a day. Under Snowflake's default of an hour, a merge that
/// needs longer would be paid for and cancelled at every run, with ever more rows waiting.
const TASK_TIMEOUT_MS: u32 = 24 * 60 * 60 * 1000;

impl Manager<'_> {
    /// Stops the merges on a schedule and by delta size. Without `tables` it does so for the whole
    /// source, and for the tables that will join it.
    pub async fn suspend_merges(
        &mut self,
        source: &SchemaName,
        tables: &[String],
    ) -> Result<Outcome> {
        let tables = self.set_merge_state(source, tables, TaskState::Suspended).await?;
        Ok(Outcome::new("Suspended", tables))
    }

    /// Undoes [`Self::suspend_merges`].
    pub async fn resume_merges(
        &mut self,
        source: &SchemaName,
        tables: &[String],
    ) -> Result<Outcome> {
        let tables = self.set_merge_state(source, tables, TaskState::Started).await?;
        Ok(Outcome::new("Resumed", tables))
    }

    /// Suspends or resumes merges, in Snowflake and in the registry. Returns the tables.
    async fn set_merge_state(
        &mut self,
        source: &SchemaName,
        tables: &[String],
        state: TaskState,
    ) -> Result<Vec<ObjectName>> {
        let suspended = state == TaskState::Suspended;
        let deployments = self.registry.select_deployments(source, tables)?;
        if tables.is_empty() {
            let source = self.registry.source_mut(source)?;
            source.suspended = suspended;
            source.forget_suspensions_of_tables();
        }
        let mut changed = Vec::new();
        for mut deployment in deployments {
            deployment.suspended = suspended;
            self.restore_task_state(&deployment).await?;
            self.registry.source_mut(source)?.record_suspension(&deployment);
            self.save_deployment(&deployment)?;
            changed.push(deployment.staging.name);
        }
        self.registry.save()?;
        Ok(changed)
    }

    /// Gives the tasks the schedule that the source's settings have now.
    pub async fn reschedule(&mut self, source: &SchemaName, tables: &[String]) -> Result<Outcome> {
        let settings = self.registry.source(source)?.settings.clone();
        let mut rescheduled = Vec::new();
        for mut deployment in self.registry.select_deployments(source, tables)? {
            deployment.settings.merge_schedule_time = settings.merge_schedule_time;
            deployment.settings.merge_schedule_type = settings.merge_schedule_type;
            deployment.settings.merge_schedule_step = settings.merge_schedule_step;
            if let Some(problem) = self.find_retention_problem(&deployment).await? {
                tracing::warn!("{problem}");
            }
            if self.find_managed(&deployment, ObjectKind::Task).await?.is_some() {
                self.alter_task_schedule(&deployment).await?;
            }
            self.save_deployment(&deployment)?;
            rescheduled.push(deployment.staging.name);
        }
        Ok(Outcome::new("Rescheduled", rescheduled))
    }

    /// Sets the schedule of an existing task, which is suspended meanwhile.
    async fn alter_task_schedule(&mut self, deployment: &Deployment) -> Result<()> {
        let task = deployment.object(ObjectKind::Task).sql();
        let schedule = task_schedule(&deployment.settings, deployment.schedule_slot);
        self.set_task_state(deployment, TaskState::Suspended).await?;
        self.connection.execute(&format!("ALTER TASK {task} SET SCHEDULE = {schedule}")).await?;
        self.restore_task_state(deployment).await
    }

    /// Creates a deployment's task, or alters a suspended one, which keeps its grants that way.
    /// Then starts it unless its merges are suspended.
    pub(super) async fn deploy_task(&mut self, deployment: &Deployment) -> Result<()> {
        if !deployment.is_enabled(ObjectKind::Task) {
            return Ok(());
        }
        let label = self.label_for(deployment.table());
        let comment = label.literal();
        let warehouse = self.connection.warehouse_for(deployment);
        let schedule = task_schedule(&deployment.settings, deployment.schedule_slot);
        let has_data = deployment.stream_has_data();
        let statistics_table = self.connection.statistics_table();
        let script = merge_script(deployment, &label, MergeTrigger::Schedule, &statistics_table)?;
        let task = deployment.object(ObjectKind::Task);
        let create = format!(
            "CREATE OR ALTER TASK {} WAREHOUSE = {warehouse} SCHEDULE = {schedule} \
             USER_TASK_TIMEOUT_MS = {TASK_TIMEOUT_MS} {TASK_PARAMETERS} \
             COMMENT = {comment} WHEN {has_data} AS {script}",
            task.sql()
        );
        self.create_object(ObjectKind::Task, &task, label, &create).await?;
        self.restore_task_state(deployment).await
    }

    /// Puts a task in the state that its deployment asks for.
    pub(super) async fn restore_task_state(&mut self, deployment: &Deployment) -> Result<()> {
        self.set_task_state(deployment, deployment.wanted_task_state()).await
    }

    /// Resumes or suspends a task, unless it is missing or in that state already.
    pub(super) async fn set_task_state(
        &mut self,
        deployment: &Deployment,
        task_state: TaskState,
    ) -> Result<()> {
        let Some(listed) = self.find_managed(deployment, ObjectKind::Task).await? else {
            return Ok(());
        };
        if listed.task_state == task_state {
            return Ok(());
        }
        let task = deployment.object(ObjectKind::Task);
        let action = match task_state {
            TaskState::Started => "RESUME",
            TaskState::Suspended => "SUSPEND",
        };
        self.connection
            .execute(&format!("ALTER TASK {} {action}", task.sql()))
            .await
            .map_err(|error| error.config_advice("Grant this role EXECUTE TASK on the account"))?;
        self.catalog.insert(ObjectKind::Task, &task, ListedObject { task_state, ..listed }).await
    }
}
