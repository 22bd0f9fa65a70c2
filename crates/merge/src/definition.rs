//! A staging table's definition, as users give it in JSON to `create-table` and `alter-table`.

use std::collections::HashSet;
use std::fmt::Display;

use piste_home::did_you_mean;
use piste_model::{Error, Result};
use serde_json::{Map, Value};

use crate::data_type;
use crate::field::Field;
use crate::input::{parse_bool, read_json_argument};
use crate::names::parse_name;

const MAX_COLUMNS: usize = 10_000;
const PROPERTIES: [&str; 5] = ["fieldname", "type", "key", "cluster", "comment"];

/// The columns that a staging table is to have.
#[derive(Debug)]
pub struct Definition {
    pub(crate) fields: Vec<Field>,
    /// The names of the fields that have `"cluster": true`.
    pub(crate) cluster_key: Vec<String>,
}

impl Definition {
    /// Reads a definition from a command's argument: inline JSON, a file's path, or `-` for stdin.
    pub fn from_argument(argument: &str) -> Result<Self> {
        Self::parse(&read_json_argument(argument)?)
    }

    fn parse(json: &Value) -> Result<Self> {
        let entries = match json.as_array() {
            Some(entries) if (1..=MAX_COLUMNS).contains(&entries.len()) => entries,
            _ => return Err(refused(format!("must be a JSON array of 1 to {MAX_COLUMNS} fields"))),
        };
        let mut definition = Self { fields: Vec::new(), cluster_key: Vec::new() };
        let mut names = HashSet::new();
        for (index, entry) in entries.iter().enumerate() {
            let DefinedField { field, in_cluster_key } = parse_field(entry).map_err(|problem| {
                refused(format!("is wrong: {} {problem}", describe_entry(index, entry)))
            })?;
            let is_new = names.insert(field.name.clone());
            if !is_new {
                return Err(refused(format!("has the field {} twice", field.name)));
            }
            if in_cluster_key {
                definition.cluster_key.push(field.name.clone());
            }
            definition.fields.push(field);
        }
        if !definition.fields.iter().any(|field| field.is_key) {
            return Err(refused(
                "has no field with \"key\": true, and a table without a key cannot be merged",
            ));
        }
        Ok(definition)
    }
}

fn refused(problem: impl Display) -> Error {
    Error::usage(format!("the table definition {problem}. Nothing was changed"))
}

/// Names an entry for a message, as `field 2 (NOTE)`.
fn describe_entry(index: usize, entry: &Value) -> String {
    let number = index + 1;
    match entry["fieldname"].as_str() {
        Some(name) => format!("field {number} ({name})"),
        None => format!("field {number}"),
    }
}

/// One entry of a definition.
struct DefinedField {
    field: Field,
    in_cluster_key: bool,
}

/// Reads one entry. An error ends a sentence that starts with the entry's name.
fn parse_field(entry: &Value) -> Result<DefinedField, String> {
    let properties = Properties::parse(entry)?;
    let typed_type = properties.text("type")?.ok_or("has no type")?;
    let typed_name = properties.text("fieldname")?.ok_or("has no fieldname")?;
    let name =
        parse_name("its fieldname", typed_name).map_err(|cause| format!("is refused: {cause}"))?;
    let data_type = data_type::normalize(typed_type)
        .ok_or_else(|| format!("has the type '{typed_type}', which is no type of Snowflake's"))?;
    let is_key = properties.switch("key")?;
    let comment = properties.text("comment")?.filter(|text| !text.is_empty()).map(str::to_owned);
    let in_cluster_key = properties.switch("cluster")?;
    if in_cluster_key && !is_key {
        return Err("is in the cluster key, so it must have key too".to_owned());
    }
    let field = Field { name, data_type, is_key, collation: None, comment };
    Ok(DefinedField { field, in_cluster_key })
}

/// An entry's properties, with their keys in lower case and without those that are null.
struct Properties(Map<String, Value>);

impl Properties {
    fn parse(entry: &Value) -> Result<Self, String> {
        let entry = entry.as_object().ok_or("must be an object with fieldname and type")?;
        let mut properties = Map::new();
        for (typed_key, value) in entry {
            if value.is_null() {
                continue;
            }
            let key = typed_key.trim().to_lowercase();
            if !PROPERTIES.contains(&key.as_str()) {
                let suggestion = did_you_mean(&key, PROPERTIES);
                return Err(format!("has the unknown property {key}{suggestion}"));
            }
            properties.insert(key, value.clone());
        }
        Ok(Self(properties))
    }

    fn text(&self, key: &str) -> Result<Option<&str>, String> {
        match self.0.get(key) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text)),
            Some(_) => Err(format!("must have text as its {key}")),
        }
    }

    /// A property that is true or false. False if it is absent.
    fn switch(&self, key: &str) -> Result<bool, String> {
        let Some(value) = self.0.get(key) else { return Ok(false) };
        parse_bool(value).ok_or_else(|| format!("must have true or false as its {key}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn properties_are_read_in_any_case() {
        let definition = Definition::parse(&json!([
            { "FieldName": "id", "TYPE": "int", "key": "yes", "cluster": true, "comment": null },
            { "fieldname": "\"note\"", "type": "text(5)", "comment": "it's short" },
        ]))
        .unwrap();
        let declarations: Vec<_> = definition.fields.iter().map(Field::declaration).collect();
        assert_eq!(
            declarations,
            [r#""ID" NUMBER(38,0)"#, r#""note" VARCHAR(5) COLLATE '' COMMENT 'it''s short'"#]
        );
        assert_eq!(definition.cluster_key, ["ID"]);
    }

    #[test]
    fn a_refusal_names_the_field_and_the_problem() {
        let key = json!({ "fieldname": "id", "type": "int", "key": true });
        for (second, problem) in [
            (json!({ "fieldname": "ID", "type": "int" }), "has the field ID twice"),
            (json!({ "fieldname": "a" }), "field 2 (a) has no type"),
            (json!({ "fieldnam": "a", "type": "int" }), "did you mean fieldname?"),
            (json!({ "fieldname": "a", "type": "int", "cluster": 1 }), "must have key too"),
        ] {
            let error = Definition::parse(&json!([key, second])).unwrap_err();
            assert!(error.to_string().contains(problem), "{error}");
        }
    }
}
