//! The comments by which piste knows its own objects in Snowflake. No I/O.

use piste_snowflake::sql::literal;
use serde::{Deserialize, Serialize};

use crate::names::{ObjectKind, ObjectName, SchemaName};
use crate::rules::MergeRules;

/// The format of the labels, and of the objects that bear them.
///
/// In version 1 merges and views had no constant bounds, and merge tables no rules. In version 2
/// views named no marker. Tasks and views of an earlier version are deployed again.
pub(crate) const LABEL_VERSION: u32 = 3;

/// The comment on a merge object or a backup, stored as JSON.
///
/// The Snowflake target knows a label by its fields `piste` and `of`, and leaves the object alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Label {
    #[serde(rename = "piste")]
    pub(crate) version: u32,
    #[serde(rename = "app")]
    pub(crate) app_name: String,
    /// The full name of the staging table that the object belongs to.
    #[serde(rename = "of")]
    pub(crate) staging_table: String,
    #[serde(rename = "backup", default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_backup: bool,
    /// Only on a merge table, and on a backup that may become one again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) rules: Option<MergeRules>,
    /// Only on a stream. Absent until the rows from before the stream are merged.
    #[serde(flatten)]
    pub(crate) last_merge: Option<LastMerge>,
}

/// What the last merge of a table found. The merge's script writes these fields too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LastMerge {
    /// The number of rows in the staging table.
    #[serde(rename = "staged")]
    pub(crate) staging_rows: u64,
    /// How many rows had an unknown flag or no timestamp, in all merges since the stream is new.
    #[serde(rename = "rejected")]
    pub(crate) rejected_rows: u64,
    /// In UTC. Absent if the table was empty when its stream was created, and has had no merge.
    pub(crate) merged_at: Option<String>,
}

impl Label {
    pub(crate) fn new(app_name: &str, staging_table: &ObjectName) -> Self {
        Self {
            version: LABEL_VERSION,
            app_name: app_name.to_owned(),
            staging_table: staging_table.to_string(),
            is_backup: false,
            rules: None,
            last_merge: None,
        }
    }

    /// The staging table that it names, if that is in this schema.
    pub(crate) fn staging_table_in(&self, source: &SchemaName) -> Option<ObjectName> {
        let name = self.staging_table.strip_prefix(&format!("{source}."))?;
        Some(source.object(name))
    }

    /// The label as a string literal, for a COMMENT clause.
    pub(crate) fn literal(&self) -> String {
        literal(&serde_json::json!(self).to_string())
    }

    /// The statement that makes this the comment of an object.
    pub(crate) fn set_on(&self, kind: ObjectKind, object: &ObjectName) -> String {
        format!("ALTER {} {} SET COMMENT = {}", kind.keyword(), object.sql(), self.literal())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_labels_are_read_and_written_back_unchanged() {
        let of_backup = r#"{"piste":1,"app":"a","of":"D.S.T","backup":true}"#;
        let of_stream =
            r#"{"piste":1,"app":"a","of":"D.S.T","staged":5,"rejected":2,"merged_at":null}"#;
        for stored in [of_backup, of_stream] {
            let label: Label = serde_json::from_str(stored).unwrap();
            assert_eq!(label.literal(), format!("'{stored}'"));
        }
    }
}
