//! A mask, which selects tables by name.

use std::fmt;

use piste_model::TableName;

use crate::pattern::Pattern;

/// `schema.table`, where `%` is any run of characters and letter case is ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mask {
    /// As the operator wrote it, for messages.
    pub(crate) written: String,
    pub(crate) schema: Pattern,
    pub(crate) table: Pattern,
}

impl Mask {
    pub fn matches(&self, name: &TableName) -> bool {
        self.schema.matches(&name.schema) && self.table.matches(&name.table)
    }

    /// Whether it matches a table of some name in this schema.
    pub fn matches_some_of(&self, schema: &str) -> bool {
        self.schema.matches(schema)
    }

    /// Whether it matches the tables of every name in this schema.
    pub fn matches_all_of(&self, schema: &str) -> bool {
        self.schema.matches(schema) && self.table.pieces.iter().all(String::is_empty)
    }

    /// Its schema and its table as patterns for SQL's LIKE, with a backslash as the escape.
    pub fn like_patterns(&self) -> [String; 2] {
        [self.schema.to_like(), self.table.to_like()]
    }
}

impl fmt::Display for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.written)
    }
}
