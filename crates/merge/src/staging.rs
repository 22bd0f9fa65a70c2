//! A staging table, and which of its columns describe the change. No I/O.
//!
//! A staging table is written either by an apply, in the layout of [`piste_model::staging`], or by
//! an *external writer*, whose metadata columns the settings name.

use std::collections::BTreeSet;

use piste_model::staging::{DELETE, INSERT, OLD, OPERATION, ORDER, UNCHANGED, UPDATE};
use piste_model::{Error, Result};
use piste_snowflake::parse_identifier;
use piste_snowflake::staging::{CHANGING_MARKER_PREFIX, STABLE_MARKER_PREFIX, VIEW_MARKER_PREFIX};
use serde::{Deserialize, Serialize};

use crate::field::{Field, find_field};
use crate::names::ObjectName;
use crate::settings::SourceSettings;

/// The two columns that describe each change, and the values that stand for the operations.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct MetadataColumns {
    /// The column by which changes are ordered.
    pub(crate) order: String,
    /// The column that holds the operation.
    pub(crate) flag: String,
    /// The values of `flag` for an insert, and then those for an update.
    pub(crate) write_flags: Vec<String>,
    pub(crate) delete_flags: Vec<String>,
}

impl MetadataColumns {
    fn of_apply() -> Self {
        Self {
            order: ORDER.into(),
            flag: OPERATION.into(),
            write_flags: vec![INSERT.into(), UPDATE.into()],
            delete_flags: vec![DELETE.into()],
        }
    }

    pub(crate) fn of_external_writer(settings: &SourceSettings) -> Self {
        Self {
            order: parse_identifier(&settings.metadata_timestamp_field),
            flag: parse_identifier(&settings.metadata_change_field),
            write_flags: settings.write_flags(),
            delete_flags: settings.delete_flags(),
        }
    }
}

/// A table to which changes are appended, with all its columns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct StagingTable {
    #[serde(rename = "table")]
    pub(crate) name: ObjectName,
    pub(crate) fields: Vec<Field>,
}

impl StagingTable {
    pub(crate) fn field(&self, name: &str) -> Option<&Field> {
        find_field(&self.fields, name)
    }

    /// The id that a table of an apply's keeps through renames: the token of its order column.
    /// `None` for an external writer's table.
    pub(crate) fn token(&self) -> Option<String> {
        token_of(&self.fields)
    }

    pub(crate) fn is_written_by_apply(&self) -> bool {
        self.token().is_some()
    }

    pub(crate) fn metadata_columns(&self, settings: &SourceSettings) -> MetadataColumns {
        if self.is_written_by_apply() {
            MetadataColumns::of_apply()
        } else {
            MetadataColumns::of_external_writer(settings)
        }
    }

    /// The column that an apply keeps beside `field`, named with [`OLD`] or [`UNCHANGED`].
    pub(crate) fn companion(&self, field: &Field, suffix: &str) -> Option<&Field> {
        let companion = self.field(&format!("{}{suffix}", field.name));
        companion.filter(|companion| companion.tag().is_some())
    }

    fn is_companion(&self, field: &Field) -> bool {
        [OLD, UNCHANGED].iter().any(|suffix| {
            field.name.strip_suffix(suffix).is_some_and(|name| self.field(name).is_some())
        })
    }

    /// The shape marker of an apply's table, unless DDL is under way.
    pub(crate) fn marker(&self) -> Option<&Field> {
        self.find_marker(STABLE_MARKER_PREFIX)
    }

    /// The marker that the view names. Without a view marker it is the one that any DDL renames.
    pub(crate) fn marker_for_view(&self) -> Option<&Field> {
        self.find_marker(VIEW_MARKER_PREFIX).or_else(|| self.marker())
    }

    /// A source's column may have a name that starts alike, but it has a tag.
    fn find_marker(&self, prefix: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name.starts_with(prefix) && field.tag().is_none())
    }

    /// Whether its apply has begun DDL on it, and not finished.
    pub(crate) fn is_being_altered(&self) -> bool {
        self.find_marker(CHANGING_MARKER_PREFIX).is_some()
    }

    /// The columns that the merge table has too. An apply's table declares no key, so there the
    /// key is the columns that have an old value beside them.
    pub(crate) fn merged_fields(&self) -> Vec<Field> {
        if !self.is_written_by_apply() {
            return self.fields.clone();
        }
        let mut merged = Vec::new();
        for field in &self.fields {
            if field.tag().is_some() && !self.is_companion(field) {
                let is_key = self.companion(field, OLD).is_some();
                merged.push(Field { is_key, ..field.clone() });
            }
        }
        merged
    }

    /// Identifies the key's columns: by token where they have one, so that a rename is no new key.
    pub(crate) fn key_identity(&self) -> BTreeSet<String> {
        let key = self.merged_fields().into_iter().filter(|field| field.is_key);
        key.map(|field| field.tag().map_or(field.name, |tag| tag.token)).collect()
    }

    /// Whether these columns have the same names and types as its own, in the same order.
    pub(crate) fn has_columns<'a>(
        &'a self,
        names_and_types: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> bool {
        let own = self.fields.iter().map(|field| (field.name.as_str(), field.data_type.as_str()));
        own.eq(names_and_types)
    }

    /// A metadata column that it would need to be a staging table, and lacks.
    pub(crate) fn missing_metadata_column(&self, settings: &SourceSettings) -> Option<String> {
        let MetadataColumns { order, flag, .. } = self.metadata_columns(settings);
        [order, flag].into_iter().find(|name| self.field(name).is_none())
    }

    /// Takes the metadata columns out of the key, and refuses the table if it cannot be merged.
    pub(crate) fn validated(mut self, settings: &SourceSettings) -> Result<Self> {
        if let Some(column) = self.missing_metadata_column(settings) {
            return Err(Error::config(format!(
                "{} has no column {column}, which the metadata settings name",
                self.name
            )));
        }
        let metadata = self.metadata_columns(settings);
        for field in &mut self.fields {
            if field.name == metadata.order || field.name == metadata.flag {
                field.is_key = false;
            }
        }
        if !self.merged_fields().iter().any(|field| field.is_key) {
            return Err(Error::config(format!(
                "{} has no key to merge by. \
                 Declare its primary key, which Snowflake does not enforce",
                self.name
            )));
        }
        Ok(self)
    }
}

/// The [`StagingTable::token`] of a table with these columns, which its merge table has too.
pub(crate) fn token_of(fields: &[Field]) -> Option<String> {
    Some(find_field(fields, ORDER)?.tag()?.token)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{apply_table_with_unchanged_cells, external_table};

    #[test]
    fn a_merge_table_lacks_the_companions_and_the_marker() {
        let fields = apply_table_with_unchanged_cells(json!({})).staging.merged_fields();
        let names: Vec<_> = fields.iter().map(|field| field.name.as_str()).collect();
        assert_eq!(names, ["ID", "NOTE", "PISTE_OPERATION", "PISTE_ORDER", "PISTE_COMMITTED"]);
        assert_eq!(crate::field::key_names(&fields), BTreeSet::from([r#""ID""#.to_owned()]));
    }

    #[test]
    fn a_key_of_metadata_columns_alone_is_no_key() {
        let mut staging = external_table(json!({})).staging;
        for field in &mut staging.fields {
            field.is_key = field.name == "GLCHANGETIME";
        }
        let error = staging.validated(&SourceSettings::default()).unwrap_err();
        assert!(error.to_string().contains("has no key to merge by"), "{error}");
    }
}
