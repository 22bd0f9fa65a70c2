//! The part of the registry that says what is deployed, as `state/merge-N/deployments.json` holds
//! it. If that file is lost, the objects in Snowflake are found again by their labels. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use chrono::NaiveDateTime;
use serde::{Deserialize, Serialize};

use super::{RegisteredSource, Registry};
use crate::deployment::Deployment;
use crate::names::{ObjectName, SchemaName};

/// The contents of the file.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct State {
    sources: Vec<SourceState>,
    last_housekeeping: Option<NaiveDateTime>,
}

/// What is deployed for one source. The fields are those of a [`RegisteredSource`].
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SourceState {
    #[serde(flatten)]
    pub(super) name: SchemaName,
    #[serde(rename = "tables")]
    deployments: BTreeMap<String, Deployment>,
    #[serde(rename = "retired")]
    reclaimable_backups: BTreeMap<String, ObjectName>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    retired_suspensions: BTreeMap<String, bool>,
    backup_schemas: BTreeSet<String>,
}

impl State {
    pub(super) fn of(registry: &Registry) -> Self {
        let mut sources: Vec<_> = registry.sources.iter().map(SourceState::of).collect();
        sources.extend_from_slice(&registry.unlisted_sources);
        Self { sources, last_housekeeping: registry.last_housekeeping }
    }

    /// Completes a registry that was read from the configuration.
    pub(super) fn add_to(self, registry: &mut Registry) {
        registry.last_housekeeping = self.last_housekeeping;
        for state in self.sources {
            match registry.sources.iter_mut().find(|source| source.name == state.name) {
                Some(source) => state.add_to(source),
                None => registry.unlisted_sources.push(state),
            }
        }
    }
}

impl SourceState {
    fn of(source: &RegisteredSource) -> Self {
        Self {
            name: source.name.clone(),
            deployments: source.deployments.clone(),
            reclaimable_backups: source.reclaimable_backups.clone(),
            retired_suspensions: source.retired_suspensions.clone(),
            backup_schemas: source.backup_schemas.clone(),
        }
    }

    pub(super) fn add_to(self, source: &mut RegisteredSource) {
        source.deployments = self.deployments;
        source.reclaimable_backups = self.reclaimable_backups;
        source.retired_suspensions = self.retired_suspensions;
        source.backup_schemas = self.backup_schemas;
    }
}
