//! Keeps a source's merge objects in step with the staging tables that its schema has.

use std::collections::BTreeMap;

use piste_connector::ExistingTable;
use piste_model::{Error, Result};
use piste_snowflake::catalog::list_columns;

use super::{Manager, Reclaim, TableProblems};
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
                self.retire(deployment, Reclaim::IfRenamed).await?;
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
        let new = Deployment { staging: table.validated(&old.settings)?, ..old.clone() };
        let broken_objects = self.find_broken_objects(&old).await?;
        for &kind in &broken_objects {
            let object = old.object(kind);
            tracing::warn!("{object} is stale or missing, and is recovered from {}", old.table());
        }
        if new != old || !broken_objects.is_empty() {
            self.deploy(&new).await?;
        }
        Ok(())
    }

    /// Deploys for a table that has no deployment, if it has the metadata columns.
    async fn deploy_if_staging_table(&mut self, table: StagingTable) -> Result<()> {
        let settings = &self.registry.source(&table.name.parent)?.settings;
        if table.missing_metadata_column(settings).is_some() {
            return Ok(());
        }
        let deployment = self.registry.plan_deployment(&table.name, table.fields)?;
        self.deploy(&deployment).await?;
        tracing::info!("found the staging table {}", table.name);
        Ok(())
    }

    /// The objects that a deployment should have and lacks, and its stream if that lacks rows.
    async fn find_broken_objects(&mut self, deployment: &Deployment) -> Result<Vec<ObjectKind>> {
        let mut broken = Vec::new();
        for kind in ObjectKind::ALL {
            if !deployment.is_enabled(kind) {
                continue;
            }
            let is_broken = match self.find_managed(deployment, kind).await? {
                Some(listed) => kind == ObjectKind::Stream && !listed.is_caught_up(),
                None => true,
            };
            if is_broken {
                broken.push(kind);
            }
        }
        Ok(broken)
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
