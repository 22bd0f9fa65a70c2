//! The part of the registry that users decide, as `config/merge-N.sources.toml` holds it. No I/O.
//!
//! People may edit that file, so its settings get the checks that a command's get.

use std::collections::BTreeMap;

use piste_model::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{RegisteredSource, Registry, TableSettings};
use crate::names::SchemaName;
use crate::settings::SourceSettings;
use crate::settings::overwrite::{OmittedSettings, overwrite};

/// Settings by their keys, not checked yet. Any may be left out.
type GivenSettings = Map<String, Value>;

/// The contents of the file.
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    housekeeping_suspended: bool,
    app: GivenSettings,
    default: GivenSettings,
    #[serde(rename = "source", skip_serializing_if = "Vec::is_empty")]
    sources: Vec<SourceConfig>,
}

/// One source. Its names are as Snowflake's catalogue spells them.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SourceConfig {
    database: String,
    schema: String,
    #[serde(default)]
    suspended: bool,
    /// Those that are left out are as in `default`.
    #[serde(default)]
    settings: GivenSettings,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    tables: BTreeMap<String, TableSettings>,
}

impl Config {
    pub(crate) fn of(registry: &Registry) -> Self {
        let sources = registry.sources.iter().map(|source| SourceConfig {
            database: source.name.database.clone(),
            schema: source.name.schema.clone(),
            suspended: source.suspended,
            settings: by_key(&source.settings),
            tables: source.table_settings.clone(),
        });
        Self {
            housekeeping_suspended: registry.housekeeping_suspended,
            app: by_key(&registry.app),
            default: by_key(&registry.default_settings),
            sources: sources.collect(),
        }
    }

    /// Checks the settings, and returns a registry in which nothing is deployed yet.
    pub(super) fn into_registry(self) -> Result<Registry> {
        let mut registry = Registry::default();
        registry.housekeeping_suspended = self.housekeeping_suspended;
        registry.app = overwrite(&registry.app, &self.app, OmittedSettings::Keep)
            .map_err(|error| error.context("app"))?;
        registry.default_settings = checked(&SourceSettings::default(), &self.default)
            .map_err(|error| error.context("default"))?;

        for source in self.sources {
            let name = SchemaName { database: source.database, schema: source.schema };
            if registry.has_source(&name) {
                return Err(Error::config(format!("the source {name} is there twice")));
            }
            let settings = checked(&registry.default_settings, &source.settings)
                .map_err(|error| error.context(&name))?;
            registry.sources.push(RegisteredSource {
                suspended: source.suspended,
                table_settings: source.tables,
                ..RegisteredSource::new(name, settings)
            });
        }
        registry.check_custom_schemas()?;
        Ok(registry)
    }
}

fn by_key(settings: &impl Serialize) -> GivenSettings {
    json!(settings).as_object().cloned().unwrap_or_default()
}

/// The `given` settings, with those of `base` for the rest.
fn checked(base: &SourceSettings, given: &GivenSettings) -> Result<SourceSettings> {
    let settings = overwrite(base, given, OmittedSettings::Keep)?;
    settings.validate()?;
    Ok(settings)
}
