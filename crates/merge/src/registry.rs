//! The sources, their settings and their deployments: one file, which the commands and the
//! controller share.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use chrono::NaiveDateTime;
use piste_home::{Home, Process, nearest, read_json};
use piste_model::{Error, Result};
use piste_snowflake::OWN_SCHEMA;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::deployment::Deployment;
use crate::field::Field;
use crate::names::{ObjectName, SchemaName, parse_name};
use crate::settings::overwrite::{OmittedSettings, overwrite};
use crate::settings::{AppSettings, SettingsScope, SourceSettings};
use crate::staging::StagingTable;

/// The contents of a merge process's `sources.json`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Registry {
    pub(crate) app: AppSettings,
    /// The settings with which a new source starts.
    #[serde(rename = "default")]
    pub(crate) default_settings: SourceSettings,
    pub(crate) sources: Vec<RegisteredSource>,
    pub(crate) housekeeping_suspended: bool,
    /// By Snowflake's clock, in UTC.
    pub(crate) last_housekeeping: Option<NaiveDateTime>,
}

/// A schema of staging tables that the controller looks after.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RegisteredSource {
    #[serde(flatten)]
    pub(crate) name: SchemaName,
    pub(crate) settings: SourceSettings,
    /// Tables that join it start with their merges suspended.
    pub(crate) suspended: bool,
    /// By the name of the staging table.
    #[serde(rename = "tables")]
    pub(crate) deployments: BTreeMap<String, Deployment>,
    /// The backups that were the merge tables of staging tables that have vanished, by the staging
    /// table's token. If such a table was only renamed, it gets its merge table back.
    #[serde(rename = "retired")]
    pub(crate) reclaimable_backups: BTreeMap<String, ObjectName>,
    /// The schemas in which it has left backups.
    pub(crate) backup_schemas: BTreeSet<String>,
}

impl RegisteredSource {
    /// The lowest slot of the schedule that no table has.
    fn free_schedule_slot(&self) -> u32 {
        let mut slot = 0;
        while self.deployments.values().any(|deployment| deployment.schedule_slot == slot) {
            slot += 1;
        }
        slot
    }
}

impl Registry {
    pub(crate) fn path(home: &Home, id: u32) -> PathBuf {
        home.state_directory(Process::merge(id)).join("sources.json")
    }

    /// Reads the file without taking its lock. The registry is empty if there is no file yet.
    pub(crate) fn read(home: &Home, id: u32) -> Result<Self> {
        Ok(read_json(&Self::path(home, id))?.unwrap_or_default())
    }

    pub(crate) fn has_source(&self, name: &SchemaName) -> bool {
        self.sources.iter().any(|source| source.name == *name)
    }

    pub(crate) fn source(&self, name: &SchemaName) -> Result<&RegisteredSource> {
        self.sources.iter().find(|source| source.name == *name).ok_or_else(|| unregistered(name))
    }

    pub(crate) fn source_mut(&mut self, name: &SchemaName) -> Result<&mut RegisteredSource> {
        let source = self.sources.iter_mut().find(|source| source.name == *name);
        source.ok_or_else(|| unregistered(name))
    }

    pub(crate) fn source_names(&self) -> Vec<SchemaName> {
        self.sources.iter().map(|source| source.name.clone()).collect()
    }

    /// The names of the sources in one database.
    pub(crate) fn source_names_in(&self, database: &str) -> Vec<SchemaName> {
        self.source_names().into_iter().filter(|name| name.database == database).collect()
    }

    /// Adds a source with the default settings and no tables.
    pub(crate) fn add_source(&mut self, name: &SchemaName) -> Result<()> {
        self.sources.push(RegisteredSource {
            name: name.clone(),
            settings: self.default_settings.clone(),
            suspended: false,
            deployments: BTreeMap::new(),
            reclaimable_backups: BTreeMap::new(),
            backup_schemas: BTreeSet::new(),
        });
        self.check_custom_schemas()
    }

    /// The deployment of a staging table, if it has one.
    pub(crate) fn deployment(&self, table: &ObjectName) -> Option<&Deployment> {
        self.source(&table.parent).ok()?.deployments.get(&table.name)
    }

    /// The deployment of a table that a user has named. Fails if it has none.
    pub(crate) fn require_deployment(
        &self,
        source: &SchemaName,
        typed: &str,
    ) -> Result<Deployment> {
        let deployments = &self.source(source)?.deployments;
        let name = parse_name("table", typed)?;
        if let Some(deployment) = deployments.get(&name) {
            return Ok(deployment.clone());
        }
        let mut message = format!("{source}.{name} is no staging table that piste manages");
        if let Some(suggestion) = nearest(&name, deployments.keys().map(String::as_str)) {
            message += &format!(": did you mean {suggestion}?");
        }
        Err(Error::config(message))
    }

    /// The deployments of all of a source's tables.
    pub(crate) fn deployments(&self, source: &SchemaName) -> Result<Vec<Deployment>> {
        Ok(self.source(source)?.deployments.values().cloned().collect())
    }

    /// The deployments of the tables that a user has named, or of all if the list is empty.
    pub(crate) fn select_deployments(
        &self,
        source: &SchemaName,
        typed_tables: &[String],
    ) -> Result<Vec<Deployment>> {
        if typed_tables.is_empty() {
            return self.deployments(source);
        }
        typed_tables.iter().map(|typed| self.require_deployment(source, typed)).collect()
    }

    /// The deployment that a staging table with these columns gets under its source's present
    /// settings. A table that has one already keeps its cluster key, slot and suspension.
    pub(crate) fn plan_deployment(
        &self,
        table: &ObjectName,
        fields: Vec<Field>,
    ) -> Result<Deployment> {
        let source = self.source(&table.parent)?;
        let staging = StagingTable { name: table.clone(), fields }.validated(&source.settings)?;
        let previous = source.deployments.get(&table.name);
        Ok(Deployment {
            staging,
            settings: source.settings.effective(&self.app),
            has_timestamps: self.app.preview_timestamps,
            cluster_key: previous.map_or_else(Vec::new, |previous| previous.cluster_key.clone()),
            schedule_slot: match previous {
                Some(previous) => previous.schedule_slot,
                None => source.free_schedule_slot(),
            },
            suspended: previous.map_or(source.suspended, |previous| previous.suspended),
            dropped: BTreeSet::new(),
        })
    }

    /// A scope's settings, as JSON.
    pub(crate) fn settings(&self, scope: &SettingsScope) -> Result<Value> {
        Ok(match scope {
            SettingsScope::App => json!(self.app),
            SettingsScope::Default => json!(self.default_settings),
            SettingsScope::Source(name) => json!(self.source(name)?.settings),
        })
    }

    /// Overwrites the given keys of a scope. After an error the registry must not be saved.
    pub(crate) fn change_settings(
        &mut self,
        scope: &SettingsScope,
        given: &Map<String, Value>,
        omitted: OmittedSettings,
    ) -> Result<()> {
        let settings = match scope {
            SettingsScope::App => {
                self.app = overwrite(&self.app, given, omitted)?;
                return Ok(());
            }
            SettingsScope::Default => &mut self.default_settings,
            SettingsScope::Source(name) => &mut self.source_mut(name)?.settings,
        };
        *settings = overwrite(settings, given, omitted)?;
        settings.validate()?;

        // Of two sources that clash, the check blames the later. So the changed one goes last, and
        // the message names the setting that has just been given.
        if let SettingsScope::Source(changed) = scope {
            self.sources.sort_by_key(|source| source.name == *changed);
        }
        self.check_custom_schemas()?;
        self.sources.sort_by_key(|source| source.name.clone());
        Ok(())
    }

    /// Checks that no custom schema is piste's own, is a source, or serves two sources.
    fn check_custom_schemas(&self) -> Result<()> {
        let mut served_sources: BTreeMap<SchemaName, &SchemaName> = BTreeMap::new();
        for source in &self.sources {
            // Objects that were deployed under earlier settings are still where those put them.
            let deployed = source.deployments.values().map(|deployment| &deployment.settings);
            let all_settings = deployed.chain([&source.settings]);
            for custom in all_settings.flat_map(SourceSettings::custom_schemas) {
                let schema = source.name.sibling(custom.name);
                let served = served_sources.insert(schema.clone(), &source.name);
                let problem = if schema.schema == OWN_SCHEMA {
                    "is piste's own".to_owned()
                } else if self.has_source(&schema) {
                    "is a source".to_owned()
                } else if let Some(other) = served.filter(|&other| *other != source.name) {
                    format!("serves {other} already")
                } else {
                    continue;
                };
                return Err(Error::usage(format!(
                    "setting {} of {}: the schema {schema} {problem}. Nothing was changed",
                    custom.setting, source.name
                )));
            }
        }
        Ok(())
    }
}

fn unregistered(name: &SchemaName) -> Error {
    Error::config(format!("{name} is no source. Run piste-merge register-source first"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::external_table;

    fn schema(name: &str) -> SchemaName {
        SchemaName::parse(name).unwrap()
    }

    fn two_sources() -> Registry {
        let mut registry = Registry::default();
        registry.add_source(&schema("dwh.a")).unwrap();
        registry.add_source(&schema("dwh.b")).unwrap();
        registry
    }

    fn set_view_schema(registry: &mut Registry, source: &str, view_schema: &str) -> Result<()> {
        let scope = SettingsScope::Source(schema(source));
        let given = json!({ "view_schema": view_schema });
        registry.change_settings(&scope, given.as_object().unwrap(), OmittedSettings::Keep)
    }

    #[test]
    fn a_custom_schema_that_is_taken_is_blamed_on_the_changed_source() {
        for (view_schema, problem) in
            [("piste", "is piste's own"), ("b", "is a source"), ("reports", "serves DWH.B already")]
        {
            let mut registry = two_sources();
            set_view_schema(&mut registry, "dwh.b", "reports").unwrap();
            let error = set_view_schema(&mut registry, "dwh.a", view_schema).unwrap_err();
            let message = error.to_string();
            assert!(message.starts_with("setting view_schema of DWH.A"), "{message}");
            assert!(message.contains(problem), "{message}");
        }
    }

    #[test]
    fn a_new_table_takes_the_lowest_free_slot_and_a_known_one_keeps_its_own() {
        let mut registry = two_sources();
        let source = schema("dwh.a");
        let template = external_table(json!({}));
        for (table, schedule_slot) in [("FIRST", 0), ("THIRD", 2)] {
            let deployment = Deployment { schedule_slot, ..template.clone() };
            registry.source_mut(&source).unwrap().deployments.insert(table.into(), deployment);
        }
        let slot = |table| {
            let fields = template.staging.fields.clone();
            registry.plan_deployment(&source.object(table), fields).unwrap().schedule_slot
        };
        assert_eq!(slot("NEW"), 1);
        assert_eq!(slot("THIRD"), 2);
    }

    #[test]
    fn a_stored_source_is_read_and_written_back_unchanged() {
        let backup = json!({ "database": "DWH", "schema": "A", "name": "T_BAK_20240101000000" });
        let stored = json!({
            "app": AppSettings::default(),
            "default": SourceSettings::default(),
            "sources": [{
                "database": "DWH",
                "schema": "A",
                "settings": SourceSettings::default(),
                "suspended": true,
                "tables": { "ORDERS": external_table(json!({})) },
                "retired": { "0123": backup },
                "backup_schemas": ["A"],
            }],
            "housekeeping_suspended": true,
            "last_housekeeping": "2024-01-02T03:04:05",
        });
        let registry: Registry = serde_json::from_value(stored.clone()).unwrap();
        assert_eq!(json!(registry), stored);
    }
}
