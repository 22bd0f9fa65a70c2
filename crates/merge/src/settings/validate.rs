//! The rules that a source's settings must keep, each alone and together.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use piste_model::Result;
use piste_snowflake::parse_identifier;

use super::{MIN_STAGING_DAYS, ScheduleUnit, SourceSettings, invalid_setting, parse_flags};
use crate::names::{ObjectKind, SchemaName};

/// Snowflake's longest interval for a task, which is 192 hours.
const MAX_INTERVAL_MINUTES: u32 = 11_520;
const MAX_DAYS: u32 = 36_500;
const MINUTES_PER_DAY: u32 = 1440;
const SECONDS_PER_DAY: u32 = 86_400;

impl SourceSettings {
    /// Fails for the first setting that breaks a rule, and names it.
    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_ranges()?;
        self.validate_schedule()?;
        self.validate_metadata()?;
        self.validate_object_names()
    }

    fn validate_ranges(&self) -> Result<()> {
        let period = self.controller_period_seconds;
        require_range("controller_period_seconds", period, 1..=SECONDS_PER_DAY)?;
        require_range("retention_period", self.retention_period, 1..=MAX_DAYS)?;
        require_range("staging_retention", self.staging_retention, MIN_STAGING_DAYS..=MAX_DAYS)?;
        require_range("statistics_retention", self.statistics_retention, 1..=MAX_DAYS)?;
        require_range("merge_schedule_step", self.merge_schedule_step, 0..=MINUTES_PER_DAY)
    }

    fn validate_schedule(&self) -> Result<()> {
        if !(1..=MAX_INTERVAL_MINUTES).contains(&self.merge_interval_minutes()) {
            return refuse("merge_schedule_time", "must be from 1 minute to 192 hours");
        }
        // A schedule with a step is a cron expression, which repeats daily.
        if self.merge_schedule_step > 0 {
            if self.merge_schedule_type != ScheduleUnit::Hours {
                return refuse("merge_schedule_step", "needs merge_schedule_type hours");
            }
            if !24_u32.is_multiple_of(self.merge_schedule_time) {
                return refuse("merge_schedule_time", "must divide 24 hours when there is a step");
            }
        }
        if self.delta_size == 0 {
            return refuse("delta_size", "must be at least 1");
        }
        Ok(())
    }

    fn validate_metadata(&self) -> Result<()> {
        let order_column = parse_identifier(&self.metadata_timestamp_field);
        if order_column.is_empty() {
            return refuse("metadata_timestamp_field", "must name a column");
        }
        let flag_column = parse_identifier(&self.metadata_change_field);
        if flag_column.is_empty() || flag_column == order_column {
            return refuse("metadata_change_field", "must name a column of its own");
        }
        if parse_flags(&self.insert_flag).is_empty() {
            return refuse("insert_flag", "must have a value");
        }
        let delete_flags = self.delete_flags();
        if delete_flags.is_empty() {
            return refuse("delete_flag", "must have a value");
        }
        if self.write_flags().iter().any(|flag| delete_flags.contains(flag)) {
            return refuse("delete_flag", "shares a value with insert_flag or update_flag");
        }
        Ok(())
    }

    /// Checks that a staging table and its merge objects all get different names.
    fn validate_object_names(&self) -> Result<()> {
        let any_table = SchemaName { database: String::new(), schema: String::new() }.object("");
        let mut names = BTreeSet::from([any_table.clone()]);
        for kind in ObjectKind::ALL {
            let is_new = names.insert(self.object_name(kind, &any_table));
            if !is_new {
                let key = format!("{}_suffix", self.naming(kind).key_prefix);
                return refuse(&key, "would give two objects in one schema the same name");
            }
        }
        Ok(())
    }
}

fn require_range(key: &str, value: u32, allowed: RangeInclusive<u32>) -> Result<()> {
    if allowed.contains(&value) {
        return Ok(());
    }
    refuse(key, &format!("must be at least {} and at most {}", allowed.start(), allowed.end()))
}

fn refuse(key: &str, problem: &str) -> Result<()> {
    Err(invalid_setting(key, problem))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn validate(settings: Value) -> Result<()> {
        serde_json::from_value::<SourceSettings>(settings).unwrap().validate()
    }

    #[test]
    fn the_limits_themselves_are_allowed() {
        for settings in [
            json!({}),
            json!({ "merge_schedule_time": 192 }),
            json!({ "merge_schedule_time": 24, "merge_schedule_step": 1440 }),
            json!({ "view_suffix": "", "view_schema": "reports" }),
            json!({ "update_flag": "" }),
        ] {
            validate(settings).unwrap();
        }
    }

    #[test]
    fn a_broken_rule_names_its_setting() {
        let step_in_minutes = json!({ "merge_schedule_step": 5, "merge_schedule_type": "minutes" });
        for (settings, key) in [
            (json!({ "staging_retention": 29 }), "staging_retention"),
            (json!({ "merge_schedule_time": 0 }), "merge_schedule_time"),
            (json!({ "merge_schedule_time": 193 }), "merge_schedule_time"),
            (json!({ "merge_schedule_time": u32::MAX }), "merge_schedule_time"),
            (json!({ "merge_schedule_time": 5, "merge_schedule_step": 1 }), "merge_schedule_time"),
            (step_in_minutes, "merge_schedule_step"),
            (json!({ "delta_size": 0 }), "delta_size"),
            (json!({ "metadata_change_field": "glchangetime" }), "metadata_change_field"),
            (json!({ "insert_flag": " , " }), "insert_flag"),
            (json!({ "delete_flag": "D,<empty>" }), "delete_flag"),
            (json!({ "view_suffix": "" }), "view_suffix"),
            (json!({ "task_suffix": "_merge" }), "task_suffix"),
        ] {
            let error = validate(settings).unwrap_err();
            assert!(error.to_string().starts_with(&format!("setting {key} ")), "{error}");
        }
    }
}
