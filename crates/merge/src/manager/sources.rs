//! The commands that act on sources and databases, and that drop a source's merge objects.

use piste_model::{Error, Result};
use piste_snowflake::parse_identifier;
use piste_snowflake::sql::identifier;

use super::{Manager, Outcome};
use crate::deployment::Deployment;
use crate::names::{ObjectKind, SchemaName, parse_name};

impl Manager<'_> {
    /// Starts looking after a schema, which is created if it is missing. Safe to repeat: a source
    /// keeps its settings.
    pub async fn register_source(&mut self, name: &SchemaName) -> Result<Outcome> {
        if !self.registry.has_source(name) {
            self.registry.add_source(name)?;
        }
        self.ensure_schema(name).await?;
        self.registry.save()?;
        Ok(Outcome::new("Registered", [name]))
    }

    /// Drops a source's tasks, views and streams, and forgets it. Its staging tables, merge tables
    /// and backups stay.
    pub async fn remove_source(&mut self, name: &SchemaName) -> Result<Outcome> {
        let is_unlisted = self.registry.unlisted_source_names().any(|unlisted| unlisted == name);
        if is_unlisted {
            self.registry.add_source(name)?;
        }
        let mut removed = Vec::new();
        if self.registry.has_source(name) {
            self.allow_dropping_policies();
            self.drop_objects(name, None, None).await?;
            self.drop_labelled_objects(name).await?;
            self.registry.sources.retain(|source| source.name != *name);
            self.registry.save()?;
            removed.push(name);
        }
        Ok(Outcome::new("Removed", removed))
    }

    /// Drops a source's objects of one kind, or else its tasks, views and streams, until the next
    /// `deploy`. With `name`, which is an object's or its staging table's, only those of one table.
    pub async fn drop_objects(
        &mut self,
        source: &SchemaName,
        kind: Option<ObjectKind>,
        name: Option<&str>,
    ) -> Result<Outcome> {
        self.allow_dropping_policies();
        let kinds = match kind {
            Some(kind) => vec![kind],
            None => ObjectKind::WITHOUT_DATA.to_vec(),
        };
        let deployments = match name {
            Some(typed) => self.deployments_with_object(source, &kinds, typed)?,
            None => self.registry.deployments(source)?,
        };
        let mut dropped = Vec::new();
        for mut deployment in deployments {
            deployment.dropped.extend(&kinds);
            self.save_deployment(&deployment)?;
            // A task that loses its stream must stop.
            self.restore_task_state(&deployment).await?;
            for &kind in &kinds {
                dropped.extend(self.drop_managed(&deployment, kind).await?);
            }
        }
        Ok(Outcome::new("Dropped", dropped))
    }

    /// Finds the deployments whose staging table, or whose object of one of these kinds, has this
    /// name. Fails if there are none.
    fn deployments_with_object(
        &self,
        source: &SchemaName,
        kinds: &[ObjectKind],
        typed: &str,
    ) -> Result<Vec<Deployment>> {
        let name = parse_name("name", typed)?;
        let mut deployments = self.registry.deployments(source)?;
        deployments.retain(|deployment| {
            let names_object = kinds.iter().any(|&kind| deployment.object(kind).name == name);
            names_object || deployment.table().name == name
        });
        if deployments.is_empty() {
            return Err(Error::config(format!(
                "piste manages no such object named {name} for {source}, so nothing was dropped"
            )));
        }
        Ok(deployments)
    }

    pub async fn create_database(&mut self, database: &str) -> Result<Outcome> {
        let name = parse_name("database", database)?;
        let create = format!("CREATE DATABASE IF NOT EXISTS {}", identifier(&name));
        self.connection.execute(&create).await?;
        Ok(Outcome::new("Created", [name]))
    }

    /// Removes the sources in a database, and drops it with everything in it.
    pub(crate) async fn delete_database(&mut self, database: &str) -> Result<Outcome> {
        let name = parse_name("database", database)?;
        if name == parse_identifier(&self.connection.database) {
            return Err(Error::config(format!(
                "{name} is this process's dbname, and holds its statistics. Alter dbname first"
            )));
        }
        for source in self.registry.source_names_in(&name) {
            self.remove_source(&source).await?;
        }
        self.connection.execute(&format!("DROP DATABASE IF EXISTS {}", identifier(&name))).await?;
        Ok(Outcome::new("Dropped", [name]))
    }
}
