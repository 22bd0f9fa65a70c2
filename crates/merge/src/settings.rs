//! The settings of the application and of each source, and what they may be.

use std::collections::BTreeSet;

use piste_home::nearest;
use piste_model::{Error, Result};
use piste_snowflake::typed_name;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::names::{LONGEST_NAME, Object, ObjectKind, SourceName};

/// Snowflake's longest interval for a task.
const MAX_MINUTES: u32 = 11_520;
const MIN_STAGING_DAYS: u32 = 30;
const MAX_DAYS: u32 = 36_500;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    App,
    Default,
    Source(SourceName),
}

impl std::str::FromStr for Scope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_uppercase().as_str() {
            "APP" => Ok(Self::App),
            "DEFAULT" => Ok(Self::Default),
            _ => SourceName::parse(text)
                .map(Self::Source)
                .ok_or_else(|| "write APP, DEFAULT or DATABASE.SCHEMA".to_owned()),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct App {
    pub(crate) app_name: String,
    pub(crate) preview_stream_staleness: bool,
    pub(crate) preview_cluster_delete: bool,
    pub(crate) preview_update_entire_line: bool,
    pub(crate) preview_timestamps: bool,
}

impl Default for App {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Unit {
    #[serde(alias = "minute")]
    Minutes,
    #[serde(alias = "hour")]
    Hours,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum DeleteType {
    Hard,
    Soft,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Settings {
    pub(crate) controller_period_seconds: u32,
    pub(crate) retention_period: u32,
    pub(crate) clean_up_staging: bool,
    pub(crate) staging_retention: u32,
    pub(crate) statistics_retention: u32,
    pub(crate) prevent_stream_staleness: bool,
    pub(crate) warehouse: String,
    pub(crate) historical_tab_suffix: String,
    pub(crate) view_suffix: String,
    pub(crate) stream_suffix: String,
    pub(crate) task_suffix: String,
    pub(crate) historical_tab_schema: String,
    pub(crate) view_schema: String,
    pub(crate) stream_schema: String,
    pub(crate) task_schema: String,
    pub(crate) merge_schedule_time: u32,
    pub(crate) merge_schedule_type: Unit,
    pub(crate) merge_schedule_step: u32,
    pub(crate) delete_type: DeleteType,
    pub(crate) show_soft_deletes: bool,
    pub(crate) delta_size_merge: bool,
    pub(crate) delta_size: u64,
    pub(crate) cluster_delete: bool,
    pub(crate) update_entire_line: bool,
    pub(crate) metadata_timestamp_field: String,
    pub(crate) metadata_change_field: String,
    pub(crate) insert_flag: String,
    pub(crate) update_flag: String,
    pub(crate) delete_flag: String,
}

impl Default for Settings {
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
            merge_schedule_type: Unit::Hours,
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

fn invalid(key: &str, problem: impl std::fmt::Display) -> Error {
    Error::usage(format!("setting {key} {problem}. Nothing was changed"))
}

/// The values in a list of flags.
pub(crate) fn flags(list: &str) -> Vec<String> {
    let flag = |flag: &str| {
        if flag.eq_ignore_ascii_case("<empty>") { String::new() } else { flag.to_owned() }
    };
    list.split(',').map(str::trim).filter(|flag| !flag.is_empty()).map(flag).collect()
}

/// A yes or no as people write it.
pub(crate) fn truth(value: &Value) -> Option<bool> {
    match value.as_str().map_or_else(|| value.to_string(), str::to_lowercase).trim() {
        "true" | "on" | "yes" | "1" => Some(true),
        "false" | "off" | "no" | "0" => Some(false),
        _ => None,
    }
}

/// `base` with the given keys overwritten. Null gives a key its default.
pub(crate) fn overwritten<T: Default + Serialize + DeserializeOwned>(
    base: &T,
    given: &Map<String, Value>,
) -> Result<T> {
    let (mut all, defaults, mut seen) = (json!(base), json!(T::default()), BTreeSet::new());
    for (typed, value) in given {
        let key = typed.trim().to_lowercase();
        let Some(default) = defaults.get(&key) else {
            let near = nearest(
                &key,
                defaults.as_object().into_iter().flat_map(Map::keys).map(String::as_str),
            );
            return Err(invalid(
                typed,
                format!("is unknown in this scope: did you mean {}?", near.unwrap_or_default()),
            ));
        };
        if !seen.insert(key.clone()) {
            return Err(invalid(&key, "is given twice"));
        }
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
        all[&key] = match default {
            _ if value.is_null() => default.clone(),
            Value::Bool(_) => truth(value)
                .ok_or_else(|| invalid(&key, format!("must be true or false, not {value}")))?
                .into(),
            Value::Number(_) => text
                .parse::<u32>()
                .map_err(|_| invalid(&key, format!("must be a whole number, not {value}")))?
                .into(),
            _ if !value.is_string() || text.chars().count() > LONGEST_NAME => {
                return Err(invalid(
                    &key,
                    format!("must be text of up to {LONGEST_NAME} characters"),
                ));
            }
            _ if key.ends_with("_type") => text.to_lowercase().into(),
            _ => text.into(),
        };
        serde_json::from_value::<T>(all.clone())
            .map_err(|cause| invalid(&key, format!("is wrong: {cause}")))?;
    }
    serde_json::from_value(all).map_err(Error::usage)
}

impl Settings {
    pub(crate) fn minutes(&self) -> u32 {
        self.merge_schedule_time.saturating_mul(if self.merge_schedule_type == Unit::Hours {
            60
        } else {
            1
        })
    }

    /// The start of its keys, its suffix, and its custom schema.
    fn placement(&self, kind: ObjectKind) -> (&'static str, &str, &str) {
        match kind {
            ObjectKind::Table => {
                ("historical_tab", &self.historical_tab_suffix, &self.historical_tab_schema)
            }
            ObjectKind::View => ("view", &self.view_suffix, &self.view_schema),
            ObjectKind::Stream => ("stream", &self.stream_suffix, &self.stream_schema),
            ObjectKind::Task => ("task", &self.task_suffix, &self.task_schema),
        }
    }

    pub(crate) fn object(&self, kind: ObjectKind, staging: &Object) -> Object {
        let ((_, suffix, schema), mut within) = (self.placement(kind), staging.within.clone());
        if !schema.is_empty() {
            within.schema = typed_name(schema);
        }
        within.object(&format!("{}{}", staging.name, suffix.to_uppercase()))
    }

    /// Each with its key.
    pub(crate) fn custom_schemas(&self) -> impl Iterator<Item = (String, String)> {
        let placements = ObjectKind::ALL.into_iter().map(|kind| self.placement(kind));
        placements
            .filter(|(_, _, schema)| !schema.is_empty())
            .map(|(key, _, schema)| (format!("{key}_schema"), typed_name(schema)))
    }

    /// The same, with the previews that the application lacks turned off.
    pub(crate) fn within(&self, app: &App) -> Self {
        Self {
            prevent_stream_staleness: self.prevent_stream_staleness && app.preview_stream_staleness,
            cluster_delete: self.cluster_delete && app.preview_cluster_delete,
            update_entire_line: self.update_entire_line && app.preview_update_entire_line,
            ..self.clone()
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let ranges = [
            ("controller_period_seconds", self.controller_period_seconds, 1, 86_400),
            ("retention_period", self.retention_period, 1, MAX_DAYS),
            ("staging_retention", self.staging_retention, MIN_STAGING_DAYS, MAX_DAYS),
            ("statistics_retention", self.statistics_retention, 1, MAX_DAYS),
            ("merge_schedule_step", self.merge_schedule_step, 0, 1440),
        ];
        if let Some((key, _, least, most)) =
            ranges.iter().find(|(_, value, least, most)| !(least..=most).contains(&value))
        {
            return Err(invalid(key, format!("must be at least {least} and at most {most}")));
        }
        let (stepped, deletes) = (self.merge_schedule_step > 0, flags(&self.delete_flag));
        let writes = [flags(&self.insert_flag), flags(&self.update_flag)].concat();
        let (timestamp, change) =
            (typed_name(&self.metadata_timestamp_field), typed_name(&self.metadata_change_field));
        let rules = [
            (
                (1..=MAX_MINUTES).contains(&self.minutes()),
                "merge_schedule_time",
                "must be from 1 minute to 192 hours",
            ),
            (
                !stepped || self.merge_schedule_type == Unit::Hours,
                "merge_schedule_step",
                "needs merge_schedule_type hours",
            ),
            (
                !stepped || 24_u32.is_multiple_of(self.merge_schedule_time),
                "merge_schedule_time",
                "must divide 24 hours when there is a step",
            ),
            (self.delta_size > 0, "delta_size", "must be at least 1"),
            (!timestamp.is_empty(), "metadata_timestamp_field", "must name a column"),
            (
                !change.is_empty() && change != timestamp,
                "metadata_change_field",
                "must name a column of its own",
            ),
            (!flags(&self.insert_flag).is_empty(), "insert_flag", "must have a value"),
            (!deletes.is_empty(), "delete_flag", "must have a value"),
            (
                !deletes.iter().any(|flag| writes.contains(flag)),
                "delete_flag",
                "shares a value with insert_flag or update_flag",
            ),
        ];
        if let Some((_, key, problem)) = rules.iter().find(|(holds, ..)| !holds) {
            return Err(invalid(key, problem));
        }
        let staging = SourceName { database: String::new(), schema: String::new() }.object("");
        let mut taken = BTreeSet::from([staging.clone()]);
        let clash =
            ObjectKind::ALL.into_iter().find(|&kind| !taken.insert(self.object(kind, &staging)));
        clash.map_or(Ok(()), |kind| {
            Err(invalid(
                &format!("{}_suffix", self.placement(kind).0),
                "would give two objects in one schema the same name",
            ))
        })
    }
}
