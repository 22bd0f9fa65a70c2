//! Finds, creates, renames and drops single objects, and keeps the cached listings in step.

use piste_model::{Error, Result};

use super::Manager;
use crate::catalog::ListedObject;
use crate::deployment::Deployment;
use crate::label::{Label, LastMerge};
use crate::names::{ObjectKind, ObjectName, SchemaName};
use crate::statistics;

impl Manager<'_> {
    /// Finds one of a deployment's merge objects. `None` if it is missing, or if something that
    /// piste does not manage for this table has its name.
    pub(super) async fn find_managed(
        &mut self,
        deployment: &Deployment,
        kind: ObjectKind,
    ) -> Result<Option<ListedObject>> {
        self.find_managed_as(deployment, kind, &deployment.object(kind)).await
    }

    /// As [`Self::find_managed`], for any of [`Deployment::objects`].
    pub(super) async fn find_managed_as(
        &mut self,
        deployment: &Deployment,
        kind: ObjectKind,
        object: &ObjectName,
    ) -> Result<Option<ListedObject>> {
        let listed = self.catalog.find(kind, object).await?;
        Ok(listed.filter(|listed| listed.belongs_to(deployment.table())))
    }

    /// What a deployment's stream says about the last merge. The counts are zero without a stream.
    pub(super) async fn last_merge(&mut self, deployment: &Deployment) -> Result<LastMerge> {
        let stream = self.find_managed(deployment, ObjectKind::Stream).await?;
        Ok(stream.map(|stream| stream.last_merge()).unwrap_or_default())
    }

    /// Fails if something else has a name that the deployment needs.
    pub(super) async fn check_names_are_free(&mut self, deployment: &Deployment) -> Result<()> {
        for kind in ObjectKind::ALL {
            for object in deployment.objects(kind) {
                self.check_name_is_free(deployment.table(), kind, &object).await?;
            }
        }
        Ok(())
    }

    async fn check_name_is_free(
        &mut self,
        staging: &ObjectName,
        kind: ObjectKind,
        object: &ObjectName,
    ) -> Result<()> {
        // No merge object may share its name with a table or a view either.
        for found_kind in [kind, ObjectKind::Table, ObjectKind::View] {
            let Some(found) = self.catalog.find(found_kind, object).await? else { continue };
            let is_this_object = found_kind == kind && found.belongs_to(staging);
            if !is_this_object {
                return Err(Error::config(format!(
                    "{staging} needs the name {object}, which an object has that piste does \
                     not manage for it. Rename that, or set another suffix"
                )));
            }
        }
        Ok(())
    }

    /// Creates a schema if it is missing.
    pub(super) async fn ensure_schema(&self, schema: &SchemaName) -> Result<()> {
        if self.catalog.has_schema(schema).await? {
            return Ok(());
        }
        self.connection.execute(&format!("CREATE SCHEMA IF NOT EXISTS {}", schema.sql())).await
    }

    /// Creates the table of statistics if it is missing.
    pub(super) async fn ensure_statistics_table(&mut self) -> Result<()> {
        let table = statistics::table_name(&self.connection.database);
        if self.catalog.find(ObjectKind::Table, &table).await?.is_some() {
            return Ok(());
        }
        self.ensure_schema(&table.parent).await?;
        let create =
            format!("CREATE TABLE IF NOT EXISTS {} ({})", table.sql(), statistics::COLUMNS);
        self.connection.execute(&create).await?;
        self.catalog.insert(ObjectKind::Table, &table, ListedObject::default()).await
    }

    /// Creates or replaces a stream or view. `definition` is the SQL after the object's name,
    /// and must make `label` its comment.
    pub(super) async fn create_or_replace(
        &mut self,
        deployment: &Deployment,
        kind: ObjectKind,
        label: Label,
        definition: &str,
    ) -> Result<()> {
        let object = deployment.object(kind);
        let create = format!("CREATE OR REPLACE {} {} {definition}", kind.keyword(), object.sql());
        self.create_object(kind, &object, label, &create).await
    }

    /// Runs a statement that creates an object, with `label` as its comment.
    pub(super) async fn create_object(
        &mut self,
        kind: ObjectKind,
        object: &ObjectName,
        label: Label,
        create: &str,
    ) -> Result<()> {
        let keyword = kind.keyword();
        self.connection.execute(create).await.map_err(|error| {
            let advice = format!("Grant this role CREATE {keyword} on schema {}", object.parent);
            error.context(format!("cannot create {object}")).config_advice(advice)
        })?;
        self.catalog.insert(kind, object, ListedObject::with_label(label)).await
    }

    /// Renames a table. The caller enters the new name in the cached listing.
    pub(super) async fn rename_table(&mut self, from: &ObjectName, to: &ObjectName) -> Result<()> {
        let rename = format!("ALTER TABLE {} RENAME TO {}", from.sql(), to.sql());
        self.connection.execute(&rename).await?;
        self.catalog.remove(ObjectKind::Table, from).await
    }

    /// Drops a deployment's objects of one kind, and returns their names. One that is missing, or
    /// whose name something else has taken, is left out.
    pub(super) async fn drop_managed(
        &mut self,
        deployment: &Deployment,
        kind: ObjectKind,
    ) -> Result<Vec<ObjectName>> {
        let mut dropped = Vec::new();
        for object in deployment.objects(kind) {
            if self.find_managed_as(deployment, kind, &object).await?.is_some() {
                self.drop_object(kind, &object).await?;
                dropped.push(object);
            }
        }
        Ok(dropped)
    }

    /// Drops an object, unless it is a view whose policies must stay.
    pub(super) async fn drop_object(
        &mut self,
        kind: ObjectKind,
        object: &ObjectName,
    ) -> Result<()> {
        if kind == ObjectKind::View && self.ddl_if_protected(object).await?.is_some() {
            tracing::warn!("{object} is not dropped, since it has policies or tags, or is secure");
            return Ok(());
        }
        let drop_object = format!("DROP {} IF EXISTS {}", kind.keyword(), object.sql());
        self.connection.execute(&drop_object).await?;
        self.catalog.remove(kind, object).await
    }
}
