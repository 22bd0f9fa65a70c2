//! Applies the JSON object that a user gives to a set of settings.
//!
//! The settings are turned into JSON, changed key by key, and turned back. The JSON type of a
//! setting's default says how its new value is read.

use std::collections::BTreeSet;

use piste_home::did_you_mean;
use piste_model::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::invalid_setting;
use crate::input::parse_bool;
use crate::names::MAX_NAME_CHARS;

/// What happens to the settings that a change does not mention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OmittedSettings {
    Keep,
    ResetToDefault,
}

/// Returns the `current` settings with the `given` keys overwritten. Null resets a key.
pub(crate) fn overwrite<T: Default + Serialize + DeserializeOwned>(
    current: &T,
    given: &Map<String, Value>,
    omitted: OmittedSettings,
) -> Result<T> {
    let defaults = json!(T::default());
    let mut settings = match omitted {
        OmittedSettings::Keep => json!(current),
        OmittedSettings::ResetToDefault => defaults.clone(),
    };
    let mut seen_keys = BTreeSet::new();
    for (typed_key, value) in given {
        let key = typed_key.trim().to_lowercase();
        let Some(default) = defaults.get(&key) else {
            let known_keys = defaults.as_object().into_iter().flat_map(Map::keys);
            let suggestion = did_you_mean(&key, known_keys.map(String::as_str));
            let problem = format!("is unknown in this scope{suggestion}");
            return Err(invalid_setting(typed_key, problem));
        };
        let is_new = seen_keys.insert(key.clone());
        if !is_new {
            return Err(invalid_setting(&key, "is given twice"));
        }
        settings[&key] =
            parse_value(&key, value, default).map_err(|problem| invalid_setting(&key, problem))?;
        // This is tried after each key, so that an error can name the one at fault.
        if let Err(cause) = serde_json::from_value::<T>(settings.clone()) {
            return Err(invalid_setting(&key, format!("is wrong: {cause}")));
        }
    }
    serde_json::from_value(settings).map_err(Error::internal)
}

/// Converts a given value to the type of the setting's default. An error ends a sentence that
/// starts with the setting's name.
fn parse_value(key: &str, value: &Value, default: &Value) -> Result<Value, String> {
    let text = match value {
        Value::Null => return Ok(default.clone()),
        Value::String(text) => text.trim().to_owned(),
        other => other.to_string(),
    };
    if default.is_boolean() {
        let switch =
            parse_bool(value).ok_or_else(|| format!("must be true or false, not {value}"))?;
        return Ok(switch.into());
    }
    if default.is_number() {
        let number: u32 =
            text.parse().map_err(|_| format!("must be a whole number, not {value}"))?;
        return Ok(number.into());
    }
    if !value.is_string() || text.chars().count() > MAX_NAME_CHARS {
        return Err(format!("must be text of up to {MAX_NAME_CHARS} characters"));
    }
    let is_enum = key.ends_with("_type");
    Ok(if is_enum { text.to_lowercase().into() } else { text.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::{DeleteType, ScheduleUnit, SourceSettings};

    fn current() -> SourceSettings {
        SourceSettings { retention_period: 7, delta_size: 5, ..SourceSettings::default() }
    }

    fn changed(given: Value, omitted: OmittedSettings) -> Result<SourceSettings> {
        overwrite(&current(), given.as_object().unwrap(), omitted)
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        let given = json!({
            " Delete_Type ": "SOFT",
            "merge_schedule_type": "minute",
            "merge_schedule_time": " 15 ",
            "clean_up_staging": "On",
            "warehouse": " Small ",
            "retention_period": null,
        });
        let expected = SourceSettings {
            delete_type: DeleteType::Soft,
            merge_schedule_type: ScheduleUnit::Minutes,
            merge_schedule_time: 15,
            clean_up_staging: true,
            warehouse: "Small".into(),
            retention_period: 30,
            ..current()
        };
        assert_eq!(changed(given, OmittedSettings::Keep).unwrap(), expected);
    }

    #[test]
    fn replacing_resets_what_is_not_given() {
        let settings = changed(json!({ "delta_size": 9 }), OmittedSettings::ResetToDefault);
        let expected = SourceSettings { delta_size: 9, ..SourceSettings::default() };
        assert_eq!(settings.unwrap(), expected);
    }

    #[test]
    fn a_refusal_names_the_key() {
        for (given, problem) in [
            (
                json!({ "delta_sise": 1 }),
                "delta_sise is unknown in this scope: did you mean delta_",
            ),
            (json!({ "delta_size": 1, "DELTA_SIZE": 2 }), "delta_size is given twice"),
            (json!({ "delta_size": -1 }), "delta_size must be a whole number"),
            (json!({ "cluster_delete": "maybe" }), "cluster_delete must be true or false"),
            (json!({ "warehouse": 5 }), "warehouse must be text"),
            (json!({ "delete_type": "firm", "delta_size": 1 }), "delete_type is wrong"),
        ] {
            let error = changed(given, OmittedSettings::Keep).unwrap_err();
            assert!(error.to_string().contains(problem), "{error}");
        }
    }
}
