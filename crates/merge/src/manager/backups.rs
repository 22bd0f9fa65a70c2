//! Makes and expires backups. A merge table's rows are never thrown away without one.
//!
//! A backup is a table beside the merge table, named `STAGING_TABLE_BAK_TIMESTAMP`.

use chrono::{NaiveDateTime, TimeDelta};
use piste_model::Result;

use super::{Manager, Reclaim};
use crate::catalog::ListedObject;
use crate::deployment::Deployment;
use crate::label::Label;
use crate::names::{ObjectKind, ObjectName, SchemaName};
use crate::rules::MergeRules;

const NAME_INFIX: &str = "_BAK_";
const NAME_TIME_FORMAT: &str = "%Y%m%d%H%M%S";

impl Manager<'_> {
    /// Clones the merge table. Returns the backup's name.
    pub(super) async fn back_up(&mut self, deployment: &Deployment) -> Result<ObjectName> {
        let table = deployment.object(ObjectKind::Table);
        let backup = self.reserve_backup_name(deployment).await?;
        let clone = format!("CREATE TABLE {} CLONE {}", backup.sql(), table.sql());
        self.connection.execute(&clone).await?;
        let label = self.backup_label(deployment);
        self.connection.execute(&label.set_on(ObjectKind::Table, &backup)).await?;
        tracing::info!("the backup of {table} is {backup}");
        Ok(backup)
    }

    /// Ends a deployment: drops its task, view and stream, turns its merge table into a backup, and
    /// takes it out of the registry. Returns the backup's name, unless there was no merge table.
    pub(super) async fn retire(
        &mut self,
        deployment: &Deployment,
        reclaim: Reclaim,
    ) -> Result<Option<ObjectName>> {
        for kind in ObjectKind::WITHOUT_DATA {
            self.drop_managed(deployment, kind).await?;
        }
        let backup = match self.find_managed(deployment, ObjectKind::Table).await? {
            Some(_) => Some(self.turn_into_backup(deployment, reclaim).await?),
            None => None,
        };
        let staging = deployment.table();
        let source = self.registry.source_mut(&staging.parent)?;
        source.deployments.remove(&staging.name);
        let settings = source.table_settings.remove(&staging.name).unwrap_or_default();
        if reclaim == Reclaim::IfRenamed
            && let Some(token) = deployment.staging.token()
            && let Some(suspended) = settings.suspended
        {
            source.retired_suspensions.insert(token, suspended);
        }
        self.registry.save()?;
        Ok(backup)
    }

    /// Renames the merge table, so that it becomes a backup. Returns the new name.
    pub(super) async fn turn_into_backup(
        &mut self,
        deployment: &Deployment,
        reclaim: Reclaim,
    ) -> Result<ObjectName> {
        let backup = self.reserve_backup_name(deployment).await?;
        let mut label = self.backup_label(deployment);
        if reclaim == Reclaim::IfRenamed
            && let Some(token) = deployment.staging.token()
        {
            let source = self.registry.source_mut(&deployment.table().parent)?;
            source.reclaimable_backups.insert(token, backup.clone());
            self.registry.save()?;
            label.rules = Some(MergeRules::of(deployment));
        }
        let table = deployment.object(ObjectKind::Table);
        self.rename_table(&table, &backup).await?;
        self.connection.execute(&label.set_on(ObjectKind::Table, &backup)).await?;
        tracing::info!("{table} becomes the backup {backup}");
        Ok(backup)
    }

    /// Makes a backup of another staging table's merge table, which has the name that this
    /// deployment needs. It keeps its `rules`, so that its own staging table can find it again.
    pub(super) async fn set_aside_for_other_table(
        &mut self,
        deployment: &Deployment,
        rules: Option<MergeRules>,
    ) -> Result<()> {
        let backup = self.turn_into_backup(deployment, Reclaim::Never).await?;
        let label = Label { rules, ..self.backup_label(deployment) };
        self.connection.execute(&label.set_on(ObjectKind::Table, &backup)).await?;
        self.catalog.insert(ObjectKind::Table, &backup, ListedObject::with_label(label)).await
    }

    /// Picks a free name for a backup of the merge table, and enters it in the cached listing.
    /// It also records the schema, so that housekeeping looks there.
    async fn reserve_backup_name(&mut self, deployment: &Deployment) -> Result<ObjectName> {
        let staging = deployment.table();
        let schema = deployment.object(ObjectKind::Table).parent;
        let mut time = self.connection.now().await?;
        self.registry.source_mut(&staging.parent)?.backup_schemas.insert(schema.schema.clone());
        self.registry.save()?;
        loop {
            let timestamp = time.format(NAME_TIME_FORMAT);
            let backup = schema.object(&format!("{}{NAME_INFIX}{timestamp}", staging.name));
            if self.catalog.find(ObjectKind::Table, &backup).await?.is_none() {
                let listed = ListedObject::with_label(self.backup_label(deployment));
                self.catalog.insert(ObjectKind::Table, &backup, listed).await?;
                return Ok(backup);
            }
            time += TimeDelta::seconds(1);
        }
    }

    fn backup_label(&self, deployment: &Deployment) -> Label {
        Label { is_backup: true, ..self.label_for(deployment.table()) }
    }

    /// Drops a source's backups that were made before `cutoff`, and returns their names. One that
    /// a moved staging table has yet to claim is kept.
    pub(super) async fn drop_expired_backups(
        &mut self,
        source: &SchemaName,
        cutoff: NaiveDateTime,
    ) -> Result<Vec<ObjectName>> {
        let mut needed = self.find_unclaimed_backups(source).await?;
        needed.retain(|backup| backup.moved_table.is_some());
        let mut dropped = Vec::new();
        let registered = self.registry.source(source)?;
        let mut schemas = registered.backup_schemas.clone();
        // After a loss of the state, that record lacks the earlier backups.
        for deployment in registered.deployments.values() {
            schemas.insert(deployment.object(ObjectKind::Table).parent.schema);
        }
        for schema in schemas {
            let schema = source.sibling(schema);
            let tables = self.catalog.list(ObjectKind::Table, &schema).await?;
            for (name, listed) in tables {
                let is_expired = backup_time(name).is_some_and(|made_at| made_at < cutoff);
                let backup = schema.object(name);
                let is_needed = needed.iter().any(|needed| needed.name == backup);
                if listed.is_backup() && is_expired && !is_needed {
                    self.connection.execute(&format!("DROP TABLE {}", backup.sql())).await?;
                    dropped.push(backup);
                }
            }
        }
        let source = self.registry.source_mut(source)?;
        source.reclaimable_backups.retain(|_, backup| !dropped.contains(backup));
        Ok(dropped)
    }
}

/// When a backup was made, according to its name.
pub(super) fn backup_time(name: &str) -> Option<NaiveDateTime> {
    let (_, timestamp) = name.rsplit_once(NAME_INFIX)?;
    NaiveDateTime::parse_from_str(timestamp, NAME_TIME_FORMAT).ok()
}
