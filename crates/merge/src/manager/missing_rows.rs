//! Keeps track of whether a staging table and its merge table together still have every row.

use piste_home::ProcessKind;
use piste_model::staging::{OPERATION, TRUNCATE};
use piste_model::{Error, Result};
use piste_snowflake::sql::literal;

use super::Manager;
use crate::catalog::ListedObject;
use crate::completeness::Completeness;
use crate::deployment::Deployment;
use crate::names::{ObjectKind, ObjectName};
use crate::query::MergeQuery;

impl Manager<'_> {
    /// What a staging table's comment says about its rows.
    pub(super) async fn completeness(&mut self, staging: &ObjectName) -> Result<Completeness> {
        let listed = self.catalog.find(ObjectKind::Table, staging).await?.unwrap_or_default();
        Ok(Completeness::of_comment(&listed.comment))
    }

    /// Changes the note in a staging table's comment, and keeps the rest of that.
    pub(super) async fn set_completeness(
        &mut self,
        staging: &ObjectName,
        completeness: Completeness,
    ) -> Result<()> {
        let listed = self.catalog.find(ObjectKind::Table, staging).await?.unwrap_or_default();
        if Completeness::of_comment(&listed.comment) == completeness {
            return Ok(());
        }
        let comment = completeness.noted_in(&listed.comment);
        let alter = format!("ALTER TABLE {} SET COMMENT = {}", staging.sql(), literal(&comment));
        self.connection.execute(&alter).await?;
        self.catalog.insert(ObjectKind::Table, staging, ListedObject { comment, ..listed }).await
    }

    /// Notes that a staging table is cleaned, if the cleanup of the rows for which `is_expired` is
    /// true will remove any. It also notes a cleanup by an earlier release, which left no note.
    pub(super) async fn note_cleanup(
        &mut self,
        deployment: &Deployment,
        is_expired: &str,
    ) -> Result<()> {
        if self.completeness(deployment.table()).await? != Completeness::Complete {
            return Ok(());
        }
        let query = MergeQuery::new(deployment)?;
        let is_cleaned = self.counts_any(&query.count_expired_rows(is_expired)).await?
            || self.counts_any(&query.count_rows_older_than_staging()).await?;
        if is_cleaned {
            self.set_completeness(deployment.table(), Completeness::Cleaned).await?;
        }
        Ok(())
    }

    /// Notes that rows will be missing, if a merge table is about to be built from a cleaned
    /// staging table.
    pub(super) async fn note_new_merge_table(&mut self, deployment: &Deployment) -> Result<()> {
        let staging = deployment.table();
        if self.completeness(staging).await? == Completeness::Cleaned
            && !self.has_truncation(deployment).await?
        {
            self.note_missing_rows(deployment).await?;
        }
        Ok(())
    }

    /// Notes that a table lacks rows until it is reloaded, and warns of that.
    pub(super) async fn note_missing_rows(&mut self, deployment: &Deployment) -> Result<()> {
        self.set_completeness(deployment.table(), Completeness::NeedsReload).await?;
        tracing::warn!("{}", self.missing_rows_error(deployment)?);
        Ok(())
    }

    /// Takes back the note that rows are missing, once a reload has reached the staging table.
    pub(super) async fn note_reload(&mut self, deployment: &Deployment) -> Result<()> {
        let staging = deployment.table();
        if self.completeness(staging).await? == Completeness::NeedsReload
            && self.has_truncation(deployment).await?
        {
            self.set_completeness(staging, Completeness::Cleaned).await?;
            tracing::info!("{staging} is reloaded, and its view has every row again");
        }
        Ok(())
    }

    /// The problem of a table that lacks rows until it is reloaded, if it does.
    pub(super) async fn find_missing_rows_problem(
        &mut self,
        deployment: &Deployment,
    ) -> Result<Option<Error>> {
        if self.completeness(deployment.table()).await? != Completeness::NeedsReload {
            return Ok(None);
        }
        self.missing_rows_error(deployment).map(Some)
    }

    /// Whether an apply's table holds a truncation, with which a reload starts. No earlier row
    /// counts then, and every later one is there, since a cleanup removes the oldest rows first.
    async fn has_truncation(&self, deployment: &Deployment) -> Result<bool> {
        if !deployment.staging.is_written_by_apply() {
            return Ok(false);
        }
        let staging = deployment.table().sql();
        self.connection.use_warehouse_for(deployment).await?;
        self.counts_any(&format!("COUNT(*) FROM {staging} WHERE {OPERATION} = '{TRUNCATE}'")).await
    }

    /// Whether `SELECT count` gives more than zero.
    async fn counts_any(&self, count: &str) -> Result<bool> {
        Ok(self.connection.select_value(count).await?.is_some_and(|rows| rows != "0"))
    }

    fn missing_rows_error(&self, deployment: &Deployment) -> Result<Error> {
        let staging = deployment.table();
        let merge_table = deployment.object(ObjectKind::Table);
        let problem = Error::data(format!(
            "{staging} needs a reload: {merge_table} and its view lack rows that the staging \
             table no longer has"
        ));
        let ObjectName { parent, name } = staging;
        let schema = &parent.schema;
        if !deployment.staging.is_written_by_apply() {
            let database = &parent.database;
            let id = self.registry.process_id();
            return Ok(problem.advice(format!(
                "Run piste-merge --id {id} truncate-table {database} {schema} {name}, \
                 then have its writer send every row again"
            )));
        }
        let capture = self.only_process_id(ProcessKind::Capture)?;
        let apply = self.only_process_id(ProcessKind::Apply)?;
        Ok(problem.advice(format!(
            "Run piste reload process=capture id={capture} table={schema}.{name} option=T \
             apply={apply}, with the source's name for the table if a rule renames it"
        )))
    }

    /// The id of the home's one process of a kind, or `N` if the operator has to choose.
    fn only_process_id(&self, kind: ProcessKind) -> Result<String> {
        let mut processes = self.registry.home().processes()?;
        processes.retain(|process| process.kind == kind);
        Ok(match processes.as_slice() {
            [process] => process.id.to_string(),
            _ => "N".to_owned(),
        })
    }
}
