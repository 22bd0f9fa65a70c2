//! Carries an apply's staging table's merge table and suspension along when it is renamed, or moved
//! to another source. The merge table may have rows that the staging table no longer has.
//!
//! Such a table is known by its [token](StagingTable::token), which its merge table has too.

use std::collections::BTreeMap;

use piste_model::Result;

use super::strays::is_in_use;
use super::{Manager, Reclaim};
use crate::deployment::Deployment;
use crate::names::{ObjectKind, ObjectName};
use crate::staging::{StagingTable, token_of};

/// A merge table that the registry does not know, and whose staging table has another name now.
struct LostMergeTable {
    name: ObjectName,
    /// The staging table's earlier name. `None` if the merge table has become a backup.
    former_staging_name: Option<ObjectName>,
}

impl Manager<'_> {
    /// Retires the deployment of a table that is not among its source's `tables` under its name. If
    /// its apply has only created it anew, as for a reload with `option=R`, it stays suspended.
    pub(super) async fn retire_vanished(
        &mut self,
        deployment: &Deployment,
        tables: &BTreeMap<String, StagingTable>,
    ) -> Result<()> {
        self.retire(deployment, Reclaim::IfRenamed).await?;
        let Some(token) = deployment.staging.token() else { return Ok(()) };
        let ObjectName { parent, name } = deployment.table();
        let is_renamed = tables.values().any(|table| table.token().as_ref() == Some(&token));
        let is_name_taken = tables.get(name).is_some_and(StagingTable::is_written_by_apply);
        let source = self.registry.source_mut(parent)?;
        if is_name_taken
            && !is_renamed
            && let Some(&suspended) = source.retired_suspensions.get(&token)
        {
            source.set_suspension(name, suspended);
            self.registry.save()?;
        }
        Ok(())
    }

    /// Prepares the deployment of a table that may have had another name. Its source then has its
    /// suspension, and has its merge table among the reclaimable backups.
    pub(super) async fn follow_rename(&mut self, table: &StagingTable) -> Result<()> {
        let Some(token) = table.token() else { return Ok(()) };
        let has_token =
            |deployment: &&Deployment| deployment.staging.token().as_ref() == Some(&token);
        if self.registry.deployment(&table.name).filter(has_token).is_some() {
            return Ok(());
        }
        let sources = self.registry.sources.iter();
        let deployments = sources.flat_map(|source| source.deployments.values());
        let same_tables: Vec<_> = deployments.filter(has_token).cloned().collect();
        for former in same_tables {
            if self.has_moved_away(former.table(), &token).await? {
                self.retire(&former, Reclaim::IfRenamed).await?;
            }
        }

        let mut merge_table = None;
        let mut suspension = None;
        for name in self.registry.source_names_in(&table.name.parent.database) {
            let source = self.registry.source_mut(&name)?;
            merge_table = source.reclaimable_backups.remove(&token).or(merge_table);
            suspension = source.retired_suspensions.remove(&token).or(suspension);
        }
        if merge_table.is_none()
            && let Some(lost) = self.find_lost_merge_table(table, &token).await?
        {
            merge_table = Some(lost.name);
            if let Some(former_name) = lost.former_staging_name {
                suspension = self.give_up_name(&former_name).await?.or(suspension);
            }
        }

        let source = self.registry.source_mut(&table.name.parent)?;
        if let Some(merge_table) = merge_table {
            source.reclaimable_backups.insert(token, merge_table);
        }
        if let Some(suspended) = suspension {
            source.set_suspension(&table.name.name, suspended);
        }
        Ok(())
    }

    /// Whether the table with this token no longer has this name. A clone has its original's token,
    /// and must not take the original's merge table.
    async fn has_moved_away(&self, name: &ObjectName, token: &str) -> Result<bool> {
        match self.catalog.fields(name).await? {
            Some(fields) => Ok(token_of(&fields).as_deref() != Some(token)),
            // In a schema that this role cannot see, every table looks missing.
            None => self.catalog.has_schema(&name.parent).await,
        }
    }

    /// Looks for a renamed table's merge table by the labels, in all sources of its database.
    async fn find_lost_merge_table(
        &mut self,
        table: &StagingTable,
        token: &str,
    ) -> Result<Option<LostMergeTable>> {
        let key = table.key_identity();
        let mut backup = None;
        for source in self.registry.source_names_in(&table.name.parent.database) {
            for (name, label) in self.list_labelled(&source, ObjectKind::Table).await? {
                let Some(staging) = label.staging_table_in(&source) else { continue };
                let has_same_key = label.rules.as_ref().is_some_and(|rules| rules.key == key);
                if !has_same_key {
                    continue;
                }
                let is_own = staging == table.name;
                if is_own && is_in_use(&name, &label) {
                    return Ok(None);
                }
                let fields = self.catalog.fields(&name).await?.unwrap_or_default();
                let has_same_token = token_of(&fields).as_deref() == Some(token);
                if !has_same_token || !(is_own || self.has_moved_away(&staging, token).await?) {
                    continue;
                }
                if is_in_use(&name, &label) {
                    return Ok(Some(LostMergeTable { name, former_staging_name: Some(staging) }));
                }
                if label.is_backup {
                    backup = Some(LostMergeTable { name, former_staging_name: None });
                }
            }
        }
        Ok(backup)
    }

    /// Drops the task, views and stream that a table has left under its former name, and returns
    /// the `suspended` setting that it had there. What another table now uses is left alone.
    async fn give_up_name(&mut self, former_name: &ObjectName) -> Result<Option<bool>> {
        if self.registry.deployment(former_name).is_some() {
            return Ok(None);
        }
        self.drop_labelled_objects_of(former_name).await?;
        if self.catalog.find(ObjectKind::Table, former_name).await?.is_some() {
            return Ok(None);
        }
        let source = self.registry.source_mut(&former_name.parent)?;
        let settings = source.table_settings.remove(&former_name.name);
        Ok(settings.and_then(|settings| settings.suspended))
    }
}
