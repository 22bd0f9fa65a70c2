//! `state/merge-N/sources.json`, in which earlier releases kept the whole registry. No I/O.

use chrono::NaiveDateTime;
use serde::Deserialize;

use super::state::SourceState;
use super::{RegisteredSource, Registry};
use crate::settings::{AppSettings, SourceSettings};

/// The contents of the file.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct LegacyRegistry {
    app: AppSettings,
    default: SourceSettings,
    sources: Vec<LegacySource>,
    housekeeping_suspended: bool,
    last_housekeeping: Option<NaiveDateTime>,
}

#[derive(Deserialize)]
struct LegacySource {
    settings: SourceSettings,
    suspended: bool,
    #[serde(flatten)]
    state: SourceState,
}

impl LegacyRegistry {
    pub(super) fn into_registry(self) -> Registry {
        let mut sources = Vec::new();
        for LegacySource { settings, suspended, state } in self.sources {
            let mut source = RegisteredSource::new(state.name.clone(), settings);
            source.suspended = suspended;
            state.add_to(&mut source);
            source.record_settings_of_all_tables();
            sources.push(source);
        }
        Registry {
            app: self.app,
            default_settings: self.default,
            sources,
            unlisted_sources: Vec::new(),
            housekeeping_suspended: self.housekeeping_suspended,
            last_housekeeping: self.last_housekeeping,
        }
    }
}
