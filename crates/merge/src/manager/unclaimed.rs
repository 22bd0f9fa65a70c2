//! Finds out what has become of the staging tables whose merge tables are now backups. Such a
//! backup may have the only copy of the rows that a cleanup has removed.

use std::collections::BTreeMap;

use piste_model::staging::ORDER;
use piste_model::{Error, Result};
use piste_snowflake::catalog::list_column_comments;
use piste_snowflake::sql::identifier;
use piste_snowflake::staging::ColumnTag;

use super::{Leftovers, Manager};
use crate::names::{ObjectKind, ObjectName, SchemaName};

/// A backup that becomes a merge table again if its staging table turns up in a source.
pub(super) struct UnclaimedBackup {
    pub(super) name: ObjectName,
    /// The name that its staging table had.
    former_table: ObjectName,
    /// Its staging table, if that is still in the database.
    pub(super) moved_table: Option<ObjectName>,
}

impl Manager<'_> {
    /// Lists a source's unclaimed backups. It sends no statement of its own if there are none.
    pub(super) async fn find_unclaimed_backups(
        &mut self,
        source: &SchemaName,
    ) -> Result<Vec<UnclaimedBackup>> {
        let mut backups = Vec::new();
        for (name, label) in self.list_labelled(source, ObjectKind::Table).await? {
            // The label of an earlier release has no rules, and the registry may have been lost.
            let mut recorded = self.registry.source(source)?.reclaimable_backups.values();
            let is_reclaimable = label.rules.is_some() || recorded.any(|backup| *backup == name);
            if label.is_backup
                && is_reclaimable
                && let Some(former_table) = label.staging_table_in(source)
            {
                backups.push(UnclaimedBackup { name, former_table, moved_table: None });
            }
        }
        if backups.is_empty() {
            return Ok(backups);
        }
        let tokens = self.list_tokens(source).await?;
        let mut unclaimed = Vec::new();
        for backup in backups {
            let tables = self.find_staging_tables_of(&backup.name, &tokens).await?;
            if tables.iter().all(|table| self.registry.deployment(table).is_none()) {
                // A table in a source is about to claim the backup, so it goes before any clone.
                let in_source = tables.iter().find(|table| self.registry.has_source(&table.parent));
                let moved_table = in_source.or(tables.first()).cloned();
                unclaimed.push(UnclaimedBackup { moved_table, ..backup });
            }
        }
        Ok(unclaimed)
    }

    /// The token of each table that has one, in the database of a source.
    async fn list_tokens(&self, source: &SchemaName) -> Result<BTreeMap<ObjectName, String>> {
        let database = identifier(&source.database);
        let comments = list_column_comments(&self.connection.session, &database, ORDER).await?;
        let mut tokens = BTreeMap::new();
        for (name, comment) in comments {
            if let Some(tag) = ColumnTag::parse(&comment) {
                tokens.insert(source.sibling(name.schema).object(&name.table), tag.token);
            }
        }
        Ok(tokens)
    }

    /// The tables that have a backup's token, other than merge tables and backups.
    async fn find_staging_tables_of(
        &mut self,
        backup: &ObjectName,
        tokens: &BTreeMap<ObjectName, String>,
    ) -> Result<Vec<ObjectName>> {
        let mut tables = Vec::new();
        for (name, token) in tokens {
            if tokens.get(backup) == Some(token)
                && let Some(listed) = self.catalog.find(ObjectKind::Table, name).await?
                && listed.label.is_none()
            {
                tables.push(name.clone());
            }
        }
        Ok(tables)
    }

    /// Gives a problem for each table that has moved to a schema which is no source, and a notice
    /// for each that is gone.
    pub(super) async fn report_unclaimed_backups(
        &mut self,
        source: &SchemaName,
    ) -> Result<Leftovers> {
        let id = self.registry.process_id();
        let days = self.registry.source(source)?.settings.retention_period;
        let mut leftovers = Leftovers::default();
        for backup in self.find_unclaimed_backups(source).await? {
            let UnclaimedBackup { name, former_table, moved_table } = backup;
            let is_name_taken =
                self.catalog.find(ObjectKind::Table, &former_table).await?.is_some();
            match moved_table {
                Some(table) if !self.registry.has_source(&table.parent) => {
                    leftovers.problems.push(Error::config(format!(
                        "{former_table} has moved to {table}, which is in no source and is not \
                         merged. Its merged rows are kept in {name}. Run piste-merge --id {id} \
                         register-source {}, or drop that backup",
                        table.parent.as_arguments()
                    )));
                }
                None if !is_name_taken => leftovers.notices.push(format!(
                    "{former_table} is gone, and its backup {name} expires at the age of {days} \
                     days. If it has moved to a schema that this role cannot see, grant the role \
                     that schema and run piste-merge --id {id} register-source before then"
                )),
                _ => {}
            }
        }
        Ok(leftovers)
    }
}
