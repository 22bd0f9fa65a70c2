//! Creates and renews the merge objects of staging tables.

use std::collections::BTreeSet;

use piste_model::{Error, Result};

use super::{Manager, Outcome, Reclaim};
use crate::catalog::ListedObject;
use crate::deployment::{Deployment, TaskState};
use crate::label::{Label, LastMerge};
use crate::names::{ObjectKind, ObjectName, SchemaName, parse_name};
use crate::script::MergeTrigger;
use crate::settings::DeleteType;
use crate::staging::StagingTable;

/// What the command `deploy` has done so far.
#[derive(Default)]
struct DeployProgress {
    deployed: Vec<ObjectName>,
    errors: Vec<Error>,
}

impl Manager<'_> {
    /// Deploys with the settings as they are now: everything, a database, a source or a table.
    /// One table's failure does not hold up the others.
    pub async fn deploy_all(
        &mut self,
        database: Option<&str>,
        schema: Option<&str>,
        table: Option<&str>,
    ) -> Result<Outcome> {
        let mut progress = DeployProgress::default();
        for source in self.sources_to_deploy(database, schema)? {
            match table {
                Some(typed) => {
                    let table = source.object(&parse_name("table", typed)?);
                    self.redeploy_and_report(table, &mut progress).await;
                }
                None => self.redeploy_source(&source, &mut progress).await?,
            }
        }
        let outdated =
            progress.deployed.iter().filter_map(|table| self.outdated_view_problem(table));
        Error::all(progress.errors.into_iter().chain(outdated))?;
        Ok(Outcome::new("Deployed", progress.deployed))
    }

    fn sources_to_deploy(
        &self,
        database: Option<&str>,
        schema: Option<&str>,
    ) -> Result<Vec<SchemaName>> {
        let Some(database) = database else { return Ok(self.registry.source_names()) };
        if let Some(schema) = schema {
            let source = self.registry.source(&SchemaName::from_typed(database, schema)?)?;
            return Ok(vec![source.name.clone()]);
        }
        let sources = self.registry.source_names_in(&parse_name("database", database)?);
        if sources.is_empty() {
            return Err(Error::config(format!("no source is registered in {database}")));
        }
        Ok(sources)
    }

    async fn redeploy_source(
        &mut self,
        source: &SchemaName,
        progress: &mut DeployProgress,
    ) -> Result<()> {
        let known_before = self.registry.source(source)?.deployments.clone();
        let problems = self.reconcile(source).await?;
        let known_now = &self.registry.source(source)?.deployments;
        let names: BTreeSet<_> = problems.keys().chain(known_now.keys()).cloned().collect();
        for name in names {
            // Reconciling deploys a new table with the present settings, so it needs no more.
            let is_just_deployed =
                !known_before.contains_key(&name) && !problems.contains_key(&name);
            if is_just_deployed {
                progress.deployed.push(source.object(&name));
            } else {
                self.redeploy_and_report(source.object(&name), progress).await;
            }
        }
        Ok(())
    }

    async fn redeploy_and_report(&mut self, table: ObjectName, progress: &mut DeployProgress) {
        match self.redeploy(&table).await {
            Ok(()) => progress.deployed.push(table),
            Err(error) => progress.errors.push(error),
        }
    }

    /// Deploys a table with its present columns and its source's present settings.
    async fn redeploy(&mut self, table: &ObjectName) -> Result<()> {
        let fields = self.catalog.require_fields(table).await?;
        let staging = StagingTable { name: table.clone(), fields };
        self.follow_rename(&staging).await?;
        let deployment = self.registry.plan_deployment(table, staging.fields)?;
        self.deploy(&deployment).await
    }

    /// Makes a table's merge objects what `new` says, whatever state they are in, and records it.
    pub(super) async fn deploy(&mut self, new: &Deployment) -> Result<()> {
        let staging = new.table();
        if new.staging.is_being_altered() {
            return Err(Error::transient(format!(
                "{staging} is being altered by its apply, and merges wait for that"
            )));
        }
        new.check_cluster_key()?;
        self.check_names_are_free(new).await?;
        self.check_retention(new).await?;
        let old = self.reuse_or_retire_previous(new).await?;
        self.registry.source_mut(&staging.parent)?.record_table_settings(new);
        self.ensure_statistics_table().await?;
        for custom in new.settings.custom_schemas() {
            self.ensure_schema(&staging.parent.sibling(custom.name)).await?;
        }
        // Even a table that the registry does not know may have a task that runs.
        self.set_task_state(new, TaskState::Suspended).await?;
        match &old {
            Some(old) => self.drop_renamed_objects(old, new).await?,
            None => self.drop_strays(new).await?,
        }

        let needs_new_stream = self.needs_new_stream(old.as_ref(), new).await?;
        // The stream comes first: until it has caught up, it shows that a deployment is unfinished.
        if needs_new_stream {
            self.recreate_stream(new).await?;
        }
        self.deploy_merge_table(old.as_ref(), new).await?;
        if needs_new_stream {
            self.catch_up_stream(new).await?;
        }
        // The task comes first, so that merges run even if Snowflake refuses the view.
        self.deploy_task(new).await?;
        let deployed = self.deploy_views(new).await?;
        tracing::debug!("deployed the merge objects of {staging}");
        self.save_deployment(&deployed)
    }

    /// Refuses a table whose view would fail between merges. If it is being merged already, only
    /// warns, so that its merges go on.
    pub(super) async fn check_retention(&mut self, deployment: &Deployment) -> Result<()> {
        let Some(problem) = self.find_retention_problem(deployment).await? else { return Ok(()) };
        let is_registered = self.registry.deployment(deployment.table()).is_some();
        let has_merge_table = self.find_managed(deployment, ObjectKind::Table).await?.is_some();
        if !is_registered && !has_merge_table {
            return Err(Error::config(problem));
        }
        tracing::warn!("{problem}");
        Ok(())
    }

    /// Returns the table's previous deployment, if `new` can go on with its merge table. One that
    /// was for another table of this name, or for another key, is retired.
    async fn reuse_or_retire_previous(&mut self, new: &Deployment) -> Result<Option<Deployment>> {
        let Some(old) = self.registry.deployment(new.table()).cloned() else { return Ok(None) };
        if old.staging.token() != new.staging.token() {
            self.retire(&old, Reclaim::IfRenamed).await?;
            return Ok(None);
        }
        if old.staging.key_identity() == new.staging.key_identity() {
            return Ok(Some(old));
        }
        if !new.staging.is_written_by_apply() {
            return Err(Error::config(format!(
                "{} has another key than its merge table. \
                 Restore the key, or run drop-table and create-table",
                new.table()
            )));
        }
        self.retire(&old, Reclaim::Never).await?;
        Ok(None)
    }

    /// Drops the old task, view and stream where the new settings give them other names.
    async fn drop_renamed_objects(&mut self, old: &Deployment, new: &Deployment) -> Result<()> {
        for kind in ObjectKind::WITHOUT_DATA {
            if old.object(kind) != new.object(kind) {
                self.drop_managed(old, kind).await?;
            }
        }
        Ok(())
    }

    /// Whether the stream must be created anew, and the whole staging table merged.
    async fn needs_new_stream(
        &mut self,
        old: Option<&Deployment>,
        new: &Deployment,
    ) -> Result<bool> {
        let Some(stream) = self.find_managed(new, ObjectKind::Stream).await? else {
            return Ok(true);
        };
        // Rejected rows have left the stream, and only a merge of the whole table tries them again.
        if !stream.is_caught_up() || stream.last_merge().rejected_rows > 0 {
            return Ok(true);
        }
        let reads_rows_alike = old.is_some_and(|old| {
            old.staging == new.staging && old.metadata_columns() == new.metadata_columns()
        });
        // With soft deletes, the merge table must have every delete that a late row could undo.
        let begins_soft_deletes = new.settings.delete_type == DeleteType::Soft
            && old.is_some_and(|old| old.settings.delete_type == DeleteType::Hard);
        let lacks_deletes = begins_soft_deletes && !new.staging.is_written_by_apply();
        if !reads_rows_alike || lacks_deletes {
            return Ok(true);
        }
        let merge_table = self.find_managed(new, ObjectKind::Table).await?;
        Ok(merge_table.is_none())
    }

    /// Replaces the stream with an empty one. [`Self::catch_up_stream`] must follow.
    ///
    /// SHOW_INITIAL_ROWS would not do: such a stream hides later rows until it is consumed.
    pub(super) async fn recreate_stream(&mut self, deployment: &Deployment) -> Result<()> {
        if !deployment.is_enabled(ObjectKind::Stream) {
            return Ok(());
        }
        let label = self.label_for(deployment.table());
        let definition = format!(
            "COPY GRANTS ON TABLE {} APPEND_ONLY = TRUE COMMENT = {}",
            deployment.table().sql(),
            label.literal()
        );
        self.create_or_replace(deployment, ObjectKind::Stream, label, &definition).await
    }

    /// Merges the rows from before a new stream, and labels the stream as caught up. Rows that the
    /// stream has too are merged twice, which does no harm.
    pub(super) async fn catch_up_stream(&mut self, deployment: &Deployment) -> Result<()> {
        if !deployment.is_enabled(ObjectKind::Stream) {
            return Ok(());
        }
        let stream = deployment.object(ObjectKind::Stream);
        let label = self.label_for(deployment.table());
        if self.has_rows(deployment.table()).await? {
            self.connection.merge(deployment, &label, MergeTrigger::Deploy).await?;
            // The merge has written the stream's label.
            self.catalog.invalidate(ObjectKind::Stream, &stream.parent);
            return Ok(());
        }
        let label = Label { last_merge: Some(LastMerge::default()), ..label };
        self.connection.execute(&label.set_on(ObjectKind::Stream, &stream)).await?;
        self.catalog.insert(ObjectKind::Stream, &stream, ListedObject::with_label(label)).await
    }

    /// Whether a table has rows. Snowflake answers this from metadata, with no warehouse.
    pub(super) async fn has_rows(&self, table: &ObjectName) -> Result<bool> {
        let count = format!("SELECT COUNT(*) AS STAGED FROM {}", table.sql());
        // In a dry run of `create-table` the table is missing.
        let Some(result) = self.connection.session.query_if_exists(&count).await? else {
            return Ok(false);
        };
        Ok(result.rows().any(|row| row.get("STAGED") != Some("0")))
    }
}
