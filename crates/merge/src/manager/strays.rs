//! Finds merge objects by their labels, where the registry does not know them: after its state was
//! lost, or its source was registered anew with other suffixes.

use std::collections::BTreeSet;

use piste_model::Result;

use super::Manager;
use super::backups::backup_time;
use crate::deployment::Deployment;
use crate::label::Label;
use crate::names::{ObjectKind, ObjectName, SchemaName};

impl Manager<'_> {
    /// Finds a staging table's objects of one kind that have other names than its deployment gives.
    pub(super) async fn find_strays(
        &mut self,
        deployment: &Deployment,
        kind: ObjectKind,
    ) -> Result<Vec<ObjectName>> {
        let staging = deployment.table();
        let staging_name = staging.to_string();
        let is_of_table = |name: &str| name == staging_name;
        let mut found = self.find_labelled(&staging.parent, kind, is_of_table).await?;
        let wanted = deployment.objects(kind);
        found.retain(|object| !wanted.contains(object));
        Ok(found)
    }

    /// Drops a table's tasks, views and streams that have other names than its deployment gives.
    pub(super) async fn drop_strays(&mut self, deployment: &Deployment) -> Result<()> {
        for kind in ObjectKind::WITHOUT_DATA {
            for object in self.find_strays(deployment, kind).await? {
                self.drop_object(kind, &object).await?;
            }
        }
        Ok(())
    }

    /// Drops the tasks, views and streams whose labels say that they serve this staging table.
    pub(super) async fn drop_labelled_objects_of(&mut self, staging: &ObjectName) -> Result<()> {
        let staging_name = staging.to_string();
        let is_of_table = |name: &str| name == staging_name;
        for kind in ObjectKind::WITHOUT_DATA {
            for object in self.find_labelled(&staging.parent, kind, is_of_table).await? {
                self.drop_object(kind, &object).await?;
            }
        }
        Ok(())
    }

    /// Drops all tasks, views and streams whose labels say that they serve a source.
    pub(super) async fn drop_labelled_objects(&mut self, source: &SchemaName) -> Result<()> {
        let prefix = format!("{source}.");
        for kind in ObjectKind::WITHOUT_DATA {
            for object in self.find_labelled(source, kind, |name| name.starts_with(&prefix)).await?
            {
                self.drop_object(kind, &object).await?;
            }
        }
        Ok(())
    }

    /// Finds the merge objects of one kind, in a source and its custom schemas, whose label names
    /// a staging table that `is_wanted`.
    async fn find_labelled(
        &mut self,
        source: &SchemaName,
        kind: ObjectKind,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<ObjectName>> {
        let mut found = Vec::new();
        for (object, label) in self.list_labelled(source, kind).await? {
            if is_wanted(&label.staging_table) && is_in_use(&object, &label) {
                found.push(object);
            }
        }
        Ok(found)
    }

    /// Lists piste's objects of one kind in a source and its custom schemas, backups included.
    pub(super) async fn list_labelled(
        &mut self,
        source: &SchemaName,
        kind: ObjectKind,
    ) -> Result<Vec<(ObjectName, Label)>> {
        let mut schemas = BTreeSet::from([source.clone()]);
        for custom in self.registry.source(source)?.settings.custom_schemas() {
            schemas.insert(source.sibling(custom.name));
        }
        let mut labelled = Vec::new();
        for schema in schemas {
            for (name, listed) in self.catalog.list(kind, &schema).await? {
                labelled.extend(listed.label.clone().map(|label| (schema.object(name), label)));
            }
        }
        Ok(labelled)
    }

    /// Says of each of a source's merge tables whose staging table is gone that nothing fills it.
    pub(super) async fn find_abandoned_merge_tables(
        &mut self,
        source: &SchemaName,
    ) -> Result<Vec<String>> {
        let mut notices = Vec::new();
        for (table, label) in self.list_labelled(source, ObjectKind::Table).await? {
            let Some(staging) = label.staging_table_in(source) else { continue };
            if is_in_use(&table, &label)
                && self.catalog.find(ObjectKind::Table, &staging).await?.is_none()
            {
                notices.push(format!(
                    "{table} is no longer merged, since its staging table {staging} is gone. \
                     If that has moved to another schema, run piste-merge register-source for it. \
                     Otherwise drop the merge table, its task, views and stream when you no longer \
                     need its rows"
                ));
            }
        }
        Ok(notices)
    }
}

/// Whether a labelled object is no backup. A backup has the merge table's label for a moment, and
/// keeps it after a kill.
pub(super) fn is_in_use(object: &ObjectName, label: &Label) -> bool {
    !label.is_backup && backup_time(&object.name).is_none()
}
