//! A table definition, as users give it in JSON. No I/O.

use piste_home::nearest;
use piste_model::{Error, Result};
use serde_json::{Map, Value};

use crate::names::checked;
use crate::settings::truth;
use crate::staging::Field;

const MAX_COLUMNS: usize = 10_000;
const PROPERTIES: [&str; 5] = ["fieldname", "type", "key", "cluster", "comment"];

pub struct Definition {
    pub(crate) fields: Vec<Field>,
    pub(crate) cluster: Vec<String>,
}

/// A type as DESCRIBE spells it.
fn spelled(typed: &str) -> Option<String> {
    let typed = typed.trim().to_uppercase();
    let (name, sizes) = match typed.split_once('(') {
        Some((name, rest)) => (
            name.trim(),
            rest.strip_suffix(')')?
                .split(',')
                .map(|size| size.trim().parse().ok())
                .collect::<Option<Vec<u32>>>()?,
        ),
        None => (typed.as_str(), Vec::new()),
    };
    let sized = |name: &str, default: u32, range: std::ops::RangeInclusive<u32>| match sizes[..] {
        [] => Some(format!("{name}({default})")),
        [size] if range.contains(&size) => Some(format!("{name}({size})")),
        _ => None,
    };
    let bare = |name: &str| sizes.is_empty().then(|| name.to_owned());
    match name {
        "NUMBER" | "DECIMAL" | "DEC" | "NUMERIC" => {
            let (precision, scale) = (*sizes.first().unwrap_or(&38), *sizes.get(1).unwrap_or(&0));
            (sizes.len() <= 2 && (1..=38).contains(&precision) && scale <= precision.min(37))
                .then(|| format!("NUMBER({precision},{scale})"))
        }
        "INT" | "INTEGER" | "BIGINT" | "SMALLINT" | "TINYINT" | "BYTEINT" => bare("NUMBER(38,0)"),
        "FLOAT" | "FLOAT4" | "FLOAT8" | "DOUBLE" | "DOUBLE PRECISION" | "REAL" => bare("FLOAT"),
        "VARCHAR" | "STRING" | "TEXT" | "NVARCHAR" | "NVARCHAR2" | "CHAR VARYING" => {
            sized("VARCHAR", 16_777_216, 1..=134_217_728)
        }
        "CHAR" | "CHARACTER" | "NCHAR" => sized("VARCHAR", 1, 1..=134_217_728),
        "BINARY" | "VARBINARY" => sized("BINARY", 8_388_608, 1..=67_108_864),
        "TIMESTAMP" | "DATETIME" => sized("TIMESTAMP_NTZ", 9, 0..=9),
        "TIME" | "TIMESTAMP_NTZ" | "TIMESTAMP_TZ" | "TIMESTAMP_LTZ" => sized(name, 9, 0..=9),
        "BOOLEAN" | "DATE" | "VARIANT" | "OBJECT" | "ARRAY" | "GEOGRAPHY" | "GEOMETRY" => {
            bare(name)
        }
        _ => None,
    }
}

/// The field, and whether it is part of the cluster key.
fn field(entry: &Value) -> Result<(Field, bool), String> {
    let entry = entry.as_object().ok_or("must be an object with fieldname and type")?;
    let entry: Map<_, _> = entry
        .iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| (key.trim().to_lowercase(), value.clone()))
        .collect();
    if let Some(key) = entry.keys().find(|key| !PROPERTIES.contains(&key.as_str())) {
        return Err(format!(
            "has the unknown property {key}: did you mean {}?",
            nearest(key, PROPERTIES).unwrap_or_default()
        ));
    }
    let text = |key: &str| {
        entry
            .get(key)
            .map(|value| value.as_str().ok_or(format!("must have text as its {key}")))
            .transpose()
    };
    let switch = |key: &str| {
        entry.get(key).map_or(Ok(false), |value| {
            truth(value).ok_or(format!("must have true or false as its {key}"))
        })
    };
    let kind = text("type")?.ok_or("has no type")?;
    let field = Field {
        name: checked("its fieldname", text("fieldname")?.ok_or("has no fieldname")?)
            .map_err(|cause| format!("is refused: {cause}"))?,
        kind: spelled(kind)
            .ok_or(format!("has the type '{kind}', which is no type of Snowflake's"))?,
        key: switch("key")?,
        collation: None,
        comment: text("comment")?.filter(|comment| !comment.is_empty()).map(str::to_owned),
    };
    match switch("cluster")? {
        true if !field.key => Err("is in the cluster key, so it must have key too".to_owned()),
        cluster => Ok((field, cluster)),
    }
}

impl Definition {
    pub fn parse(json: &Value) -> Result<Self> {
        let refused = |problem: String| {
            Error::usage(format!("the table definition {problem}. Nothing was changed"))
        };
        let entries = json.as_array().filter(|entries| (1..=MAX_COLUMNS).contains(&entries.len()));
        let entries = entries
            .ok_or_else(|| refused(format!("must be a JSON array of 1 to {MAX_COLUMNS} fields")))?;
        let (mut definition, mut seen) =
            (Self { fields: Vec::new(), cluster: Vec::new() }, std::collections::HashSet::new());
        for (entry, number) in entries.iter().zip(1..) {
            let name =
                entry["fieldname"].as_str().map(|name| format!(" ({name})")).unwrap_or_default();
            let (field, cluster) = field(entry)
                .map_err(|problem| refused(format!("is wrong: field {number}{name} {problem}")))?;
            if !seen.insert(field.name.clone()) {
                return Err(refused(format!("has the field {} twice", field.name)));
            }
            definition.cluster.extend(cluster.then(|| field.name.clone()));
            definition.fields.push(field);
        }
        match definition.fields.iter().any(|field| field.key) {
            true => Ok(definition),
            false => Err(refused(
                "has no field with \"key\": true, and a table without a key cannot be merged"
                    .into(),
            )),
        }
    }
}
