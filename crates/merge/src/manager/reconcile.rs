//! Keeps a source's merge objects in step with the staging tables that its schema has.

use std::collections::BTreeMap;

use piste_connector::ExistingTable;
use piste_model::{Error, Result};
use piste_snowflake::catalog::list_columns;

use super::{Manager, TableProblems};
use crate::completeness::Completeness;
use crate::deployment::Deployment;
use crate::names::{ObjectKind, SchemaName};
use crate::staging::StagingTable;

impl Manager<'_> {
    /// Deploys for staging tables that are new or altered, recreates objects that are missing or
    /// stale, and retires the deployments of tables that are gone. One table's failure does not
    /// hold up the others, and is returned among the problems.
    pub(crate) async fn reconcile(&mut self, source: &SchemaName) -> Result<TableProblems> {
        let deployments = self.registry.source(source)?.deployments.clone();
        // A schema that this role cannot see would look empty.
        self.catalog.require_source(source).await?;
        let tables = self.read_unlabelled_tables(source, &deployments).await?;

        // Retiring comes first, since another table may have taken the name of a renamed one.
        for (name, deployment) in &deployments {
            let token = deployment.staging.token();
            let is_still_there = tables.get(name).is_some_and(|table| table.token() == token);
            if !is_still_there {
                self.retire_vanished(deployment, &tables).await?;
            }
        }
        let mut problems = TableProblems::new();
        for (name, table) in tables {
            if let Err(error) = self.reconcile_table(table.clone()).await {
                problems.insert(name, self.explain_failure(&table, error).await?);
            }
        }
        Ok(problems)
    }

    /// Reads the tables in a source that may be staging tables: all but piste's own. Only those
    /// whose columns differ from their deployment's are described one by one.
    async fn read_unlabelled_tables(
        &mut self,
        source: &SchemaName,
        deployments: &BTreeMap<String, Deployment>,
    ) -> Result<BTreeMap<String, StagingTable>> {
        let listing = self.catalog.list(ObjectKind::Table, source).await?;
        let unlabelled = listing.iter().filter(|(_, listed)| listed.label.is_none());
        let names: Vec<_> = unlabelled.map(|(name, _)| name.clone()).collect();
        let listed_columns = list_columns(&self.connection.session, &source.sql()).await?;

        let mut tables = BTreeMap::new();
        for name in names {
            let table = source.object(&name);
            if let Some(deployment) = deployments.get(&name)
                && let Some(listed) = listed_columns.get(&name)
                && has_listed_columns(&deployment.staging, listed)
            {
                tables.insert(name, deployment.staging.clone());
            } else if let Some(fields) = self.catalog.fields(&table).await? {
                tables.insert(name, StagingTable { name: table, fields });
            }
        }
        Ok(tables)
    }

    /// Deploys one table if that is needed. A known table keeps the settings of its deployment.
    async fn reconcile_table(&mut self, table: StagingTable) -> Result<()> {
        let Some(old) = self.registry.deployment(&table.name).cloned() else {
            return self.deploy_if_staging_table(table).await;
        };
        let source = self.registry.source(&table.name.parent)?;
        let new = Deployment {
            suspended: source.is_suspended(&table.name.name),
            cluster_key: source.cluster_key(&table.name.name),
            staging: table.validated(&old.settings)?,
            ..old.clone()
        };
        let kinds_to_renew = self.find_kinds_to_renew(&old).await?;
        if new != old || kinds_to_renew.iter().any(|&kind| kind != ObjectKind::View) {
            self.deploy(&new).await?;
        } else if !kinds_to_renew.is_empty() {
            // The task is left alone. If Snowflake refuses the view at every pass, restarting the
            // task's schedule each time would keep it from ever running.
            self.check_names_are_free(&new).await?;
            let deployed = self.deploy_views(&new).await?;
            self.save_deployment(&deployed)?;
        }
        self.note_reload(&new).await
    }

    /// Deploys for a table that has no deployment, if it has the metadata columns.
    async fn deploy_if_staging_table(&mut self, table: StagingTable) -> Result<()> {
        let settings = &self.registry.source(&table.name.parent)?.settings;
        if table.missing_metadata_column(settings).is_some() {
            return Ok(());
        }
        self.follow_rename(&table).await?;
        let deployment = self.registry.plan_deployment(&table.name, table.fields)?;
        self.deploy(&deployment).await?;
        tracing::info!("found the staging table {}", table.name);
        self.note_reload(&deployment).await
    }

    /// The kinds of a deployment's objects that are missing or stale, or an earlier release's.
    async fn find_kinds_to_renew(&mut self, deployment: &Deployment) -> Result<Vec<ObjectKind>> {
        let is_complete = self.completeness(deployment.table()).await? == Completeness::Complete;
        let mut kinds = Vec::new();
        for kind in ObjectKind::ALL {
            if !deployment.is_enabled(kind) {
                continue;
            }
            for object in deployment.objects(kind) {
                let listed = self.find_managed_as(deployment, kind, &object).await?;
                // A stream is the same in every release, and its rows must not be lost.
                let is_stream = kind == ObjectKind::Stream;
                let was_kept =
                    deployment.has_outdated_view && object == deployment.object(ObjectKind::View);
                if was_kept && self.ddl_if_protected(&object).await?.is_some() {
                    continue;
                }
                match listed {
                    Some(_) if was_kept => tracing::info!("{object} may now be replaced"),
                    Some(listed) if is_stream && listed.is_caught_up() => continue,
                    Some(listed) if !is_stream && !listed.is_outdated() => continue,
                    Some(_) if !is_stream => {
                        tracing::info!("{object} is an earlier release's, and is deployed again");
                    }
                    None if kind == ObjectKind::Table && !is_complete => {
                        tracing::warn!("{object} is missing, and is created anew");
                    }
                    _ => tracing::warn!(
                        "{object} is stale or missing, and is recovered from {}",
                        deployment.table()
                    ),
                }
                kinds.push(kind);
                break;
            }
        }
        Ok(kinds)
    }

    /// Returns the problem to report for a failed statement about a table as it was `seen`.
    ///
    /// That is `error` itself, unless the table has been altered since. A statement fails then, and
    /// the next pass fixes that, so the result is a transient error.
    pub(crate) async fn explain_failure(&self, seen: &StagingTable, error: Error) -> Result<Error> {
        if let Some(fields) = self.catalog.fields(&seen.name).await? {
            let columns =
                fields.iter().map(|field| (field.name.as_str(), field.data_type.as_str()));
            if seen.has_columns(columns) {
                return Ok(error);
            }
        }
        Ok(Error::transient(format!(
            "{} was altered meanwhile, and is deployed again at the next pass",
            seen.name
        )))
    }
}

fn has_listed_columns(table: &StagingTable, listed: &ExistingTable) -> bool {
    let columns = listed.columns.iter();
    table.has_columns(columns.map(|column| (column.name.as_str(), column.sql_type.as_str())))
}
