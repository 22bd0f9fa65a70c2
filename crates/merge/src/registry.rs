//! The sources, their settings and their deployments, which the commands and the controller share.
//!
//! What users decide is stored as configuration, and what is deployed as state.

mod config;
mod files;
mod legacy;
mod state;

use std::collections::{BTreeMap, BTreeSet};

use chrono::NaiveDateTime;
use piste_home::{Home, nearest};
use piste_model::{Error, Result};
use piste_snowflake::OWN_SCHEMA;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub(crate) use self::config::Config;
pub(crate) use self::files::RegistryFiles;
use self::state::SourceState;
use crate::deployment::Deployment;
use crate::field::Field;
use crate::names::{ObjectName, SchemaName, parse_name};
use crate::settings::overwrite::{OmittedSettings, overwrite};
use crate::settings::{AppSettings, SettingsScope, SourceSettings};
use crate::staging::StagingTable;

/// All that one merge process knows.
#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) app: AppSettings,
    /// The settings with which a new source starts.
    pub(crate) default_settings: SourceSettings,
    pub(crate) sources: Vec<RegisteredSource>,
    /// What is deployed for sources that someone has taken out of the configuration file. It is
    /// kept for when they come back.
    unlisted_sources: Vec<SourceState>,
    pub(crate) housekeeping_suspended: bool,
    /// By Snowflake's clock, in UTC.
    pub(crate) last_housekeeping: Option<NaiveDateTime>,
}

/// A schema of staging tables that the controller looks after.
pub(crate) struct RegisteredSource {
    pub(crate) name: SchemaName,
    pub(crate) settings: SourceSettings,
    /// The merges of its tables are suspended, unless a table's own settings say otherwise.
    pub(crate) suspended: bool,
    /// By the name of the staging table. Most tables have none.
    pub(crate) table_settings: BTreeMap<String, TableSettings>,
    /// By the name of the staging table.
    pub(crate) deployments: BTreeMap<String, Deployment>,
    /// The backups that were the merge tables of staging tables that have vanished, by the staging
    /// table's token. If such a table was only renamed, it gets its merge table back.
    pub(crate) reclaimable_backups: BTreeMap<String, ObjectName>,
    /// The own `suspended` settings of staging tables that have vanished, by the table's token. If
    /// such a table was only renamed, it gets its setting back.
    pub(crate) retired_suspensions: BTreeMap<String, bool>,
    /// The schemas in which it has left backups.
    pub(crate) backup_schemas: BTreeSet<String>,
}

/// What users have decided for one staging table.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TableSettings {
    /// Absent if it is as for the source.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) suspended: Option<bool>,
    #[serde(rename = "cluster", skip_serializing_if = "Vec::is_empty")]
    cluster_key: Vec<String>,
}

impl RegisteredSource {
    /// A source without tables.
    fn new(name: SchemaName, settings: SourceSettings) -> Self {
        Self {
            name,
            settings,
            suspended: false,
            table_settings: BTreeMap::new(),
            deployments: BTreeMap::new(),
            reclaimable_backups: BTreeMap::new(),
            retired_suspensions: BTreeMap::new(),
            backup_schemas: BTreeSet::new(),
        }
    }

    /// Whether the configuration has the merges of a table suspended.
    pub(crate) fn is_suspended(&self, table: &str) -> bool {
        let own = self.table_settings.get(table).and_then(|settings| settings.suspended);
        own.unwrap_or(self.suspended)
    }

    /// Gives a table a `suspended` setting of its own.
    pub(crate) fn set_suspension(&mut self, table: &str, suspended: bool) {
        self.table_settings.entry(table.to_owned()).or_default().suspended = Some(suspended);
    }

    /// The cluster key that the configuration gives a table.
    pub(crate) fn cluster_key(&self, table: &str) -> Vec<String> {
        self.table_settings.get(table).map_or_else(Vec::new, |table| table.cluster_key.clone())
    }

    /// Suspends or resumes one table's merges in the configuration.
    pub(crate) fn record_suspension(&mut self, deployment: &Deployment) {
        let cluster_key = self.cluster_key(&deployment.table().name);
        self.record_table_settings(&Deployment { cluster_key, ..deployment.clone() });
    }

    /// Makes a deployment's suspension and cluster key part of the configuration.
    pub(crate) fn record_table_settings(&mut self, deployment: &Deployment) {
        let table = &deployment.table().name;
        let is_unchanged = self.is_suspended(table) == deployment.suspended
            && self.cluster_key(table) == deployment.cluster_key;
        if is_unchanged {
            return;
        }
        let settings = TableSettings {
            suspended: Some(deployment.suspended).filter(|&own| own != self.suspended),
            cluster_key: deployment.cluster_key.clone(),
        };
        if settings == TableSettings::default() {
            self.table_settings.remove(table);
        } else {
            self.table_settings.insert(table.clone(), settings);
        }
    }

    fn record_settings_of_all_tables(&mut self) {
        for deployment in self.deployments.clone().values() {
            self.record_table_settings(deployment);
        }
    }

    /// Has every table's merges suspended or not as the source's are.
    pub(crate) fn forget_suspensions_of_tables(&mut self) {
        self.table_settings.retain(|_, settings| {
            settings.suspended = None;
            *settings != TableSettings::default()
        });
    }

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
    /// Reads the files without taking their lock. The registry is empty if there are none yet.
    pub(crate) fn read(home: &Home, id: u32) -> Result<Self> {
        RegistryFiles::new(home, id).read()
    }

    /// The sources that have deployments, and that the configuration lacks.
    pub(crate) fn unlisted_source_names(&self) -> impl Iterator<Item = &SchemaName> {
        self.unlisted_sources.iter().map(|state| &state.name)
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

    /// Adds a source with the default settings. One that was unlisted gets its tables back.
    pub(crate) fn add_source(&mut self, name: &SchemaName) -> Result<()> {
        let mut source = RegisteredSource::new(name.clone(), self.default_settings.clone());
        if let Some(index) = self.unlisted_sources.iter().position(|state| state.name == *name) {
            self.unlisted_sources.remove(index).add_to(&mut source);
            source.record_settings_of_all_tables();
        }
        self.sources.push(source);
        self.check_custom_schemas()
    }

    /// Finds the one source that has this schema, in whichever database.
    fn source_with_schema(&self, schema: &str) -> Result<SchemaName> {
        let mut names = self.source_names();
        names.retain(|name| name.schema == schema);
        match names.as_slice() {
            [name] => Ok(name.clone()),
            [] => Err(Error::usage(format!(
                "no source is named {schema}. Write APP, DEFAULT, SOURCE or DATABASE.SOURCE"
            ))),
            several => {
                let names: Vec<_> = several.iter().map(SchemaName::to_string).collect();
                let choices = names.join(" or ");
                Err(Error::usage(format!("several sources are named {schema}. Write {choices}")))
            }
        }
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
    /// settings. A table that has one already keeps its slot.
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
            cluster_key: source.cluster_key(&table.name),
            schedule_slot: match previous {
                Some(previous) => previous.schedule_slot,
                None => source.free_schedule_slot(),
            },
            suspended: source.is_suspended(&table.name),
            dropped: BTreeSet::new(),
            has_outdated_view: false,
        })
    }

    /// A scope's settings, as JSON.
    pub(crate) fn settings(&self, scope: &SettingsScope) -> Result<Value> {
        Ok(match scope {
            SettingsScope::App => json!(self.app),
            SettingsScope::Default => json!(self.default_settings),
            SettingsScope::Source(name) => json!(self.source(name)?.settings),
            SettingsScope::BareSource(schema) => {
                json!(self.source(&self.source_with_schema(schema)?)?.settings)
            }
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
            SettingsScope::BareSource(schema) => {
                let scope = SettingsScope::Source(self.source_with_schema(schema)?);
                return self.change_settings(&scope, given, omitted);
            }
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
    fn a_legacy_registry_is_split_with_nothing_lost() {
        let backup = json!({ "database": "DWH", "schema": "A", "name": "T_BAK_20240101000000" });
        let orders = Deployment { cluster_key: vec!["ID".into()], ..external_table(json!({})) };
        let state_of_source = json!({
            "database": "DWH",
            "schema": "A",
            "tables": { "ORDERS": orders },
            "retired": { "0123": backup },
            "backup_schemas": ["A"],
        });
        let mut source = state_of_source.clone();
        source["settings"] = json!({ "delete_type": "soft" });
        source["suspended"] = json!(true);
        let stored = json!({
            "app": { "app_name": "ours" },
            "default": { "delta_size": 5 },
            "sources": [source],
            "housekeeping_suspended": true,
            "last_housekeeping": "2024-01-02T03:04:05",
        });
        let legacy: legacy::LegacyRegistry = serde_json::from_value(stored).unwrap();
        let registry = legacy.into_registry();

        let state =
            json!({ "sources": [state_of_source], "last_housekeeping": "2024-01-02T03:04:05" });
        assert_eq!(json!(state::State::of(&registry)), state);
        let configured = Config::of(&registry).into_registry().unwrap();
        let source = configured.source(&schema("dwh.a")).unwrap();
        assert_eq!(source.settings, registry.sources[0].settings);
        assert_eq!(source.cluster_key("ORDERS"), ["ID"]);
        assert!(!source.is_suspended("ORDERS"));
        assert!(source.is_suspended("NEW"));
        assert!(configured.housekeeping_suspended);
        assert_eq!(configured.app.app_name, "ours");
        assert_eq!(configured.default_settings.delta_size, 5);
    }
}
