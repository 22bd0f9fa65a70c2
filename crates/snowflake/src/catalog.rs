//! What Snowflake says about tables. None of it needs a warehouse.

use std::collections::HashMap;

use piste_connector::{TargetColumn, TargetSchema};
use piste_model::{Error, Result, TableName};
use serde::Deserialize;

use crate::client::{NO_SUCH_OBJECT, Session};
use crate::names::Names;
use crate::types::ColumnType;

/// For more tables than this, one statement lists their whole schema.
const MAX_DESCRIBED: usize = 8;
/// SHOW cuts its answer off here.
pub const MAX_SHOWN: usize = 10_000;
/// Some accounts refuse a longer listing, and others cut it off.
const TOO_MANY_TO_SHOW: &str = "090153";

fn column(name: &str, spelled: &str, nullable: bool, collation: Option<&str>) -> TargetColumn {
    TargetColumn {
        name: name.to_owned(),
        spelled: spelled.to_owned(),
        holds: ColumnType::parse(spelled).map(ColumnType::holds),
        nullable,
        collation: collation
            .map(|name| name.trim_matches('\'').to_owned())
            .filter(|name| !name.is_empty()),
        ..TargetColumn::default()
    }
}

/// `None` only if Snowflake says that there is no such table. Also gives each column's comment.
pub async fn describe(
    session: &Session,
    table: &str,
) -> Result<Option<(TargetSchema, Vec<Option<String>>)>> {
    let Some(answer) = session.run_if_exists(&format!("DESCRIBE TABLE {table}")).await? else {
        return Ok(None);
    };
    let (mut existing, mut comments) = (TargetSchema::default(), Vec::new());
    for row in answer.rows() {
        let described = row.text("type")?;
        let (spelled, collation) = described
            .split_once(" COLLATE ")
            .map_or((described, None), |(kind, collation)| (kind, Some(collation)));
        existing.columns.push(column(
            row.text("name")?,
            spelled,
            row.text("null?")? == "Y",
            collation,
        ));
        comments.push(row.get("comment").map(str::to_owned));
    }
    let marked = |kind| {
        answer
            .rows()
            .filter(|row| row.get(kind) == Some("Y"))
            .filter_map(|row| row.get("name").map(str::to_owned))
            .collect::<Vec<_>>()
    };
    existing.key = Some(marked("primary key"))
        .filter(|key| !key.is_empty())
        .unwrap_or_else(|| marked("unique key"));
    Ok(Some((existing, comments)))
}

/// With many tables, keys are left out.
pub(crate) async fn describe_all(
    session: &Session,
    names: &Names,
    tables: &[&TableName],
) -> Result<Vec<Option<TargetSchema>>> {
    let mut schemas: HashMap<&str, HashMap<String, TargetSchema>> = HashMap::new();
    let mut described = Vec::new();
    for table in tables {
        if !schemas.contains_key(table.schema.as_str())
            && tables.iter().filter(|other| other.schema == table.schema).count() > MAX_DESCRIBED
        {
            schemas.insert(&table.schema, list(session, &names.schema(table)).await?);
        }
        described.push(
            match schemas
                .get(table.schema.as_str())
                .and_then(|listed| listed.get(&names.target_name(&table.table)))
            {
                Some(existing) => Some(existing.clone()),
                None => describe(session, &names.table(table)).await?.map(|(existing, _)| existing),
            },
        );
    }
    Ok(described)
}

#[derive(Deserialize)]
struct DataType {
    #[serde(rename = "type")]
    kind: String,
    nullable: bool,
    precision: Option<u32>,
    scale: Option<u32>,
    length: Option<u32>,
    collation: Option<String>,
}

/// By table, without keys. Empty if the schema has too many columns to list.
pub async fn list(session: &Session, schema: &str) -> Result<HashMap<String, TargetSchema>> {
    let answer = match session.try_run(&format!("SHOW COLUMNS IN SCHEMA {schema}")).await? {
        Err(refusal)
            if refusal.has_code(&NO_SUCH_OBJECT) || refusal.has_code(&[TOO_MANY_TO_SHOW]) =>
        {
            Default::default()
        }
        outcome => outcome?,
    };
    let mut tables: HashMap<String, TargetSchema> = HashMap::new();
    for row in answer.rows().take_while(|_| answer.rows().size_hint().0 < MAX_SHOWN) {
        let DataType { kind, nullable, precision, scale, length, collation } =
            serde_json::from_str(row.text("data_type")?).map_err(Error::transient)?;
        let (precision, scale, length) =
            (precision.unwrap_or(0), scale.unwrap_or(0), length.unwrap_or(0));
        let spelled = match kind.as_str() {
            "FIXED" => format!("NUMBER({precision},{scale})"),
            "REAL" => "FLOAT".to_owned(),
            "TEXT" => format!("VARCHAR({length})"),
            "BINARY" => format!("BINARY({length})"),
            _ if kind.starts_with("TIME") => format!("{kind}({scale})"),
            _ => kind,
        };
        let table = tables.entry(row.text("table_name")?.to_owned()).or_default();
        table.columns.push(column(
            row.text("column_name")?,
            &spelled,
            nullable,
            collation.as_deref(),
        ));
    }
    Ok(tables)
}
