//! The settings of the application and of each source. No I/O.
//!
//! Each field's name is the setting's key, and `docs/merge-controller.md` describes them all.

pub(crate) mod overwrite;
mod validate;

use std::fmt::Display;
use std::str::FromStr;

use piste_model::Error;
use piste_snowflake::parse_identifier;
use serde::{Deserialize, Serialize};

use crate::names::{ObjectKind, ObjectName, SchemaName, parse_name};

/// The least number of days for which merged rows stay in a staging table, and also the default.
const MIN_STAGING_DAYS: u32 = 30;

/// Which set of settings a command reads or changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SettingsScope {
    App,
    /// The settings with which a new source starts.
    Default,
    Source(SchemaName),
    /// A source that is named by its schema alone.
    BareSource(String),
}

impl FromStr for SettingsScope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_uppercase().as_str() {
            "APP" => Ok(Self::App),
            "DEFAULT" => Ok(Self::Default),
            _ => match SchemaName::parse(text) {
                Some(name) => Ok(Self::Source(name)),
                None => parse_name("source", text)
                    .map(Self::BareSource)
                    .map_err(|_| "write APP, DEFAULT, SOURCE or DATABASE.SOURCE".to_owned()),
            },
        }
    }
}

/// The settings that hold for all sources. Each preview turns on a feature that is otherwise off.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct AppSettings {
    pub(crate) app_name: String,
    pub(crate) preview_stream_staleness: bool,
    pub(crate) preview_cluster_delete: bool,
    pub(crate) preview_update_entire_line: bool,
    pub(crate) preview_timestamps: bool,
}

impl Default for AppSettings {
    fn default() -> Self {
        Self {
            app_name: "piste".into(),
            preview_stream_staleness: false,
            preview_cluster_delete: false,
            preview_update_entire_line: false,
            preview_timestamps: false,
        }
    }
}

/// The unit of `merge_schedule_time`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ScheduleUnit {
    #[serde(alias = "minute")]
    Minutes,
    #[serde(alias = "hour")]
    Hours,
}

/// What a delete does to its row in the merge table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DeleteType {
    /// The row is removed.
    Hard,
    /// The row stays, with the flag of a delete.
    Soft,
}

/// The settings of one source, or the defaults for new ones.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SourceSettings {
    pub(crate) controller_period_seconds: u32,
    /// Days to keep backups.
    pub(crate) retention_period: u32,
    pub(crate) clean_up_staging: bool,
    /// Days to keep merged rows in a staging table, if `clean_up_staging` is on.
    pub(crate) staging_retention: u32,
    /// Days to keep statistics.
    pub(crate) statistics_retention: u32,
    pub(crate) prevent_stream_staleness: bool,
    /// Empty for the process's own warehouse.
    pub(crate) warehouse: String,
    /// "Historical table" is the settings' name for the merge table.
    pub(crate) historical_tab_suffix: String,
    pub(crate) view_suffix: String,
    pub(crate) stream_suffix: String,
    pub(crate) task_suffix: String,
    pub(crate) historical_tab_schema: String,
    pub(crate) view_schema: String,
    pub(crate) stream_schema: String,
    pub(crate) task_schema: String,
    pub(crate) merge_schedule_time: u32,
    pub(crate) merge_schedule_type: ScheduleUnit,
    /// Minutes by which the tables' merges are staggered.
    pub(crate) merge_schedule_step: u32,
    pub(crate) delete_type: DeleteType,
    pub(crate) show_soft_deletes: bool,
    /// Whether the controller also merges as soon as `delta_size` rows are waiting.
    pub(crate) delta_size_merge: bool,
    pub(crate) delta_size: u64,
    /// Whether rows with the same cluster key replace each other as a group.
    pub(crate) cluster_delete: bool,
    /// Whether a soft delete overwrites the whole row. If not, the row keeps its values.
    pub(crate) update_entire_line: bool,
    /// This and the settings below describe an external writer's tables.
    pub(crate) metadata_timestamp_field: String,
    pub(crate) metadata_change_field: String,
    pub(crate) insert_flag: String,
    pub(crate) update_flag: String,
    pub(crate) delete_flag: String,
}

impl Default for SourceSettings {
    fn default() -> Self {
        Self {
            controller_period_seconds: 60,
            retention_period: 30,
            clean_up_staging: false,
            staging_retention: MIN_STAGING_DAYS,
            statistics_retention: 90,
            prevent_stream_staleness: true,
            warehouse: String::new(),
            historical_tab_suffix: "_MERGE".into(),
            view_suffix: "_VIEW".into(),
            stream_suffix: "_STREAM".into(),
            task_suffix: "_TASK".into(),
            historical_tab_schema: String::new(),
            view_schema: String::new(),
            stream_schema: String::new(),
            task_schema: String::new(),
            merge_schedule_time: 1,
            merge_schedule_type: ScheduleUnit::Hours,
            merge_schedule_step: 0,
            delete_type: DeleteType::Hard,
            show_soft_deletes: false,
            delta_size_merge: false,
            delta_size: 1_000_000,
            cluster_delete: true,
            update_entire_line: true,
            metadata_timestamp_field: "GLCHANGETIME".into(),
            metadata_change_field: "GLDELFLAG".into(),
            insert_flag: "I,<empty>".into(),
            update_flag: "U".into(),
            delete_flag: "D".into(),
        }
    }
}

/// The settings that say what the merge objects of one kind are called.
struct NamingSettings<'a> {
    /// What the keys of the two settings have before `_suffix` and `_schema`.
    key_prefix: &'static str,
    suffix: &'a str,
    /// Empty for the staging table's own schema.
    schema: &'a str,
}

/// A schema other than the source's own that is to hold some of its merge objects.
pub(crate) struct CustomSchema {
    /// The key of the setting that names it.
    pub(crate) setting: String,
    pub(crate) name: String,
}

impl SourceSettings {
    /// The time between two scheduled merges of a table.
    pub(crate) fn merge_interval_minutes(&self) -> u32 {
        match self.merge_schedule_type {
            ScheduleUnit::Minutes => self.merge_schedule_time,
            ScheduleUnit::Hours => self.merge_schedule_time.saturating_mul(60),
        }
    }

    /// The flags with which an external writer marks an insert, and then those for an update.
    pub(crate) fn write_flags(&self) -> Vec<String> {
        [parse_flags(&self.insert_flag), parse_flags(&self.update_flag)].concat()
    }

    /// The flags with which an external writer marks a delete.
    pub(crate) fn delete_flags(&self) -> Vec<String> {
        parse_flags(&self.delete_flag)
    }

    fn naming(&self, kind: ObjectKind) -> NamingSettings<'_> {
        let (key_prefix, suffix, schema) = match kind {
            ObjectKind::Table => {
                ("historical_tab", &self.historical_tab_suffix, &self.historical_tab_schema)
            }
            ObjectKind::View => ("view", &self.view_suffix, &self.view_schema),
            ObjectKind::Stream => ("stream", &self.stream_suffix, &self.stream_schema),
            ObjectKind::Task => ("task", &self.task_suffix, &self.task_schema),
        };
        NamingSettings { key_prefix, suffix, schema }
    }

    /// The name of one of a staging table's merge objects.
    pub(crate) fn object_name(&self, kind: ObjectKind, staging_table: &ObjectName) -> ObjectName {
        let naming = self.naming(kind);
        let name = format!("{}{}", staging_table.name, naming.suffix.to_uppercase());
        if naming.schema.is_empty() {
            staging_table.parent.object(&name)
        } else {
            staging_table.parent.sibling(parse_identifier(naming.schema)).object(&name)
        }
    }

    pub(crate) fn custom_schemas(&self) -> Vec<CustomSchema> {
        let mut schemas = Vec::new();
        for kind in ObjectKind::ALL {
            let naming = self.naming(kind);
            if !naming.schema.is_empty() {
                schemas.push(CustomSchema {
                    setting: format!("{}_schema", naming.key_prefix),
                    name: parse_identifier(naming.schema),
                });
            }
        }
        schemas
    }

    /// The settings as they take effect: without the features whose preview is off.
    pub(crate) fn effective(&self, app: &AppSettings) -> Self {
        Self {
            prevent_stream_staleness: self.prevent_stream_staleness && app.preview_stream_staleness,
            cluster_delete: self.cluster_delete && app.preview_cluster_delete,
            update_entire_line: self.update_entire_line && app.preview_update_entire_line,
            ..self.clone()
        }
    }
}

/// Splits a list of flags at its commas. `<empty>` stands for the empty flag.
fn parse_flags(list: &str) -> Vec<String> {
    let mut flags = Vec::new();
    for flag in list.split(',').map(str::trim) {
        if flag.eq_ignore_ascii_case("<empty>") {
            flags.push(String::new());
        } else if !flag.is_empty() {
            flags.push(flag.to_owned());
        }
    }
    flags
}

fn invalid_setting(key: &str, problem: impl Display) -> Error {
    Error::usage(format!("setting {key} {problem}. Nothing was changed"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_word_empty_gives_an_empty_flag() {
        assert_eq!(parse_flags(" I, ,<EMPTY>,,n "), ["I", "", "n"]);
    }

    #[test]
    fn objects_take_their_suffix_and_schema() {
        let settings = SourceSettings {
            view_suffix: "_now".into(),
            view_schema: "reports".into(),
            ..SourceSettings::default()
        };
        let orders = SchemaName::parse("dwh.sales").unwrap().object("ORDERS");
        let name = |kind| settings.object_name(kind, &orders).to_string();
        assert_eq!(name(ObjectKind::View), "DWH.REPORTS.ORDERS_NOW");
        assert_eq!(name(ObjectKind::Table), "DWH.SALES.ORDERS_MERGE");
    }

    #[test]
    fn a_feature_needs_both_its_setting_and_its_preview() {
        let app = AppSettings {
            preview_cluster_delete: true,
            preview_update_entire_line: true,
            ..AppSettings::default()
        };
        let settings = SourceSettings { update_entire_line: false, ..SourceSettings::default() };
        let effective = settings.effective(&app);
        assert!(effective.cluster_delete);
        assert!(!effective.update_entire_line);
        assert!(!effective.prevent_stream_staleness);
    }
}
