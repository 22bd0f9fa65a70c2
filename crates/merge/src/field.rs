//! A column of a staging table or a merge table. Table definitions call it a field.

use std::collections::BTreeSet;

use piste_snowflake::catalog::DescribedTable;
use piste_snowflake::sql::{identifier, literal};
use piste_snowflake::staging::ColumnTag;
use serde::{Deserialize, Serialize};

/// The type of the timestamp columns that piste adds to a table.
pub(crate) const TIMESTAMP_TYPE: &str = "TIMESTAMP_NTZ(9)";

/// A column, as Snowflake describes it or as it is to be created.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Field {
    pub(crate) name: String,
    /// As DESCRIBE spells it.
    #[serde(rename = "type")]
    pub(crate) data_type: String,
    #[serde(rename = "key")]
    pub(crate) is_key: bool,
    pub(crate) collation: Option<String>,
    pub(crate) comment: Option<String>,
}

impl Field {
    /// A column outside the key, without a collation or a comment.
    pub(crate) fn new(name: &str, data_type: &str) -> Self {
        Self { name: name.to_owned(), data_type: data_type.to_owned(), ..Self::default() }
    }

    /// The columns of a table that Snowflake has described.
    pub(crate) fn all_of(table: DescribedTable) -> Vec<Self> {
        let mut fields = Vec::new();
        for (column, comment) in table.schema.columns.into_iter().zip(table.comments) {
            fields.push(Self {
                is_key: table.schema.key.contains(&column.name),
                name: column.name,
                data_type: column.sql_type,
                collation: column.collation,
                comment: comment.filter(|comment| !comment.is_empty()),
            });
        }
        fields
    }

    /// Its name, quoted.
    pub(crate) fn sql(&self) -> String {
        identifier(&self.name)
    }

    /// Its definition in CREATE TABLE or ADD COLUMN. Text always names a collation, if only the
    /// empty one, so that it does not get the schema's default.
    pub(crate) fn declaration(&self) -> String {
        let mut declaration = format!("{} {}", self.sql(), self.data_type);
        if self.data_type.starts_with("VARCHAR") {
            let collation = self.collation.as_deref().unwrap_or("");
            declaration += &format!(" COLLATE {}", literal(collation));
        }
        if let Some(comment) = &self.comment {
            declaration += &format!(" COMMENT {}", literal(comment));
        }
        declaration
    }

    /// The tag in its comment. `None` unless an apply has created the column.
    pub(crate) fn tag(&self) -> Option<ColumnTag> {
        ColumnTag::parse(self.comment.as_deref()?)
    }
}

/// The column with this name.
pub(crate) fn find_field<'a>(fields: &'a [Field], name: &str) -> Option<&'a Field> {
    fields.iter().find(|field| field.name == name)
}

/// The quoted names of the key columns.
pub(crate) fn key_names(fields: &[Field]) -> BTreeSet<String> {
    fields.iter().filter(|field| field.is_key).map(Field::sql).collect()
}
