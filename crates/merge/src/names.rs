//! The names of schemas and objects in Snowflake, and the kinds of merge object.

use std::fmt;
use std::str::FromStr;

use piste_model::{Error, Result};
use piste_snowflake::parse_identifier;
use piste_snowflake::sql::identifier;
use serde::{Deserialize, Serialize};

pub(crate) const MAX_NAME_CHARS: usize = 255;

/// Turns a name as a user typed it into the name in Snowflake's catalogue. It is folded, unless it
/// is in double quotes or could not do without them. `what` says in an error which name is meant.
pub(crate) fn parse_name(what: &str, typed: &str) -> Result<String> {
    let name = parse_identifier(typed.trim());
    if !(1..=MAX_NAME_CHARS).contains(&name.chars().count()) {
        return Err(Error::usage(format!(
            "{what} must be a name of 1 to {MAX_NAME_CHARS} characters"
        )));
    }
    Ok(name)
}

/// [`parse_name`] for each of a list.
pub(crate) fn parse_names(what: &str, typed: &[String]) -> Result<Vec<String>> {
    typed.iter().map(|name| parse_name(what, name)).collect()
}

/// A name as a word of a shell command, from which [`parse_name`] gives it back.
pub(crate) fn as_argument(name: &str) -> String {
    if name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_') {
        return name.to_owned();
    }
    format!("'{}'", identifier(name).replace('\'', r"'\''"))
}

/// A schema and its database, as Snowflake's catalogue spells them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SchemaName {
    pub(crate) database: String,
    pub(crate) schema: String,
}

impl SchemaName {
    /// Reads the two names as a user typed them.
    pub fn from_typed(database: &str, schema: &str) -> Result<Self> {
        let database = parse_name("database", database)?;
        let schema = parse_name("source", schema)?;
        Ok(Self { database, schema })
    }

    /// Reads `DATABASE.SCHEMA`, where a part that holds a dot is in double quotes.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut in_quotes = false;
        for (index, character) in text.char_indices() {
            if character == '"' {
                in_quotes = !in_quotes;
            } else if character == '.' && !in_quotes {
                return Self::from_typed(&text[..index], &text[index + 1..]).ok();
            }
        }
        None
    }

    /// The full name, quoted.
    pub(crate) fn sql(&self) -> String {
        format!("{}.{}", identifier(&self.database), identifier(&self.schema))
    }

    /// The two words that name it in a command of `piste-merge`.
    pub(crate) fn as_arguments(&self) -> String {
        format!("{} {}", as_argument(&self.database), as_argument(&self.schema))
    }

    /// Another schema in the same database.
    pub(crate) fn sibling(&self, schema: String) -> Self {
        Self { database: self.database.clone(), schema }
    }

    /// An object in this schema.
    pub(crate) fn object(&self, name: &str) -> ObjectName {
        ObjectName { parent: self.clone(), name: name.to_owned() }
    }
}

impl fmt::Display for SchemaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.database, self.schema)
    }
}

/// The full name of a table, stream, view or task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ObjectName {
    /// The schema that holds it.
    #[serde(flatten)]
    pub(crate) parent: SchemaName,
    pub(crate) name: String,
}

impl ObjectName {
    /// The full name, quoted.
    pub(crate) fn sql(&self) -> String {
        format!("{}.{}", self.parent.sql(), identifier(&self.name))
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.parent, self.name)
    }
}

/// A type of object in Snowflake. Each staging table gets one merge object of each type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ObjectKind {
    Task,
    View,
    Stream,
    Table,
}

impl ObjectKind {
    pub(crate) const ALL: [Self; 4] = [Self::Table, Self::Stream, Self::View, Self::Task];
    /// The kinds that hold no data, in the order in which they are dropped.
    pub(crate) const WITHOUT_DATA: [Self; 3] = [Self::Task, Self::View, Self::Stream];

    /// Its name in SQL.
    pub(crate) fn keyword(self) -> &'static str {
        match self {
            Self::Task => "TASK",
            Self::View => "VIEW",
            Self::Stream => "STREAM",
            Self::Table => "TABLE",
        }
    }
}

/// Reads the kinds that an operator may drop, which a table is not.
impl FromStr for ObjectKind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_named = |kind: &Self| kind.keyword().eq_ignore_ascii_case(text.trim());
        let kind = Self::WITHOUT_DATA.into_iter().find(is_named);
        kind.ok_or_else(|| "write view, stream or task".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dot_in_quotes_does_not_end_the_database() {
        let name = SchemaName::parse(r#""my.dwh".sales"#).unwrap();
        assert_eq!(name.sql(), r#""my.dwh"."SALES""#);
        assert_eq!(SchemaName::parse(r#""my.dwh""#), None);
        assert_eq!(SchemaName::parse("dwh."), None);
    }
}
