//! Reads the definitions of tables from Snowflake. None of it needs a warehouse.

use std::collections::HashMap;

use piste_connector::{ExistingTable, TargetColumn};
use piste_model::{Error, Result, TableName};
use serde::Deserialize;

use crate::client::{NO_SUCH_OBJECT, ResultSet, SnowflakeSession};
use crate::merge_objects::{Comments, find_refusal, list_table_comments};
use crate::names::ObjectNames;
use crate::sql::literal;
use crate::types::ColumnType;

/// The most tables of one schema to describe one by one. For more, one SHOW lists the schema.
const MAX_SINGLE_DESCRIBES: usize = 8;
/// The number of rows at which SHOW cuts its result off.
pub const MAX_SHOW_ROWS: usize = 10_000;
/// The error code with which some accounts refuse a longer listing, where others cut it off.
const TOO_MANY_TO_SHOW: &str = "090153";

/// The result of `DESCRIBE TABLE`.
#[derive(Debug, Default)]
pub struct DescribedTable {
    pub schema: ExistingTable,
    /// The comment on each of the schema's columns, in the same order.
    pub comments: Vec<Option<String>>,
}

impl DescribedTable {
    pub(crate) fn column(&self, name: &str) -> Option<&TargetColumn> {
        self.schema.columns.iter().find(|column| column.name == name)
    }

    pub(crate) fn comment(&self, column_name: &str) -> Option<&str> {
        let index = self.schema.columns.iter().position(|column| column.name == column_name)?;
        self.comments[index].as_deref()
    }
}

/// Reads a table's columns and key. `None` only if Snowflake says that there is no such table.
pub async fn describe_table(
    session: &SnowflakeSession,
    table: &str,
) -> Result<Option<DescribedTable>> {
    let Some(result) = session.query_if_exists(&format!("DESCRIBE TABLE {table}")).await? else {
        return Ok(None);
    };
    let mut described = DescribedTable::default();
    for row in result.rows() {
        let declaration = row.text("type")?;
        let (data_type, collation) = match declaration.split_once(" COLLATE ") {
            Some((data_type, collation)) => (data_type, Some(collation)),
            None => (declaration, None),
        };
        let name = row.text("name")?;
        let nullable = row.text("null?")? == "Y";
        described.schema.columns.push(target_column(name, data_type, nullable, collation));
        described.comments.push(row.get("comment").map(str::to_owned));
    }
    described.schema.key = columns_flagged(&result, "primary key");
    if described.schema.key.is_empty() {
        described.schema.key = columns_flagged(&result, "unique key");
    }
    Ok(Some(described))
}

/// The names of the columns for which DESCRIBE has `Y` under this heading.
fn columns_flagged(description: &ResultSet, heading: &str) -> Vec<String> {
    let flagged = description.rows().filter(|row| row.get(heading) == Some("Y"));
    flagged.filter_map(|row| row.get("name")).map(str::to_owned).collect()
}

/// Describes each of these tables. If many are in one schema, their keys are left out. One that
/// belongs to the merge controller may not be adopted.
pub(crate) async fn describe_tables(
    session: &SnowflakeSession,
    names: &ObjectNames,
    tables: &[&TableName],
) -> Result<Vec<Option<ExistingTable>>> {
    let mut listings: HashMap<&str, HashMap<String, ExistingTable>> = HashMap::new();
    let mut comments: HashMap<&str, Comments> = HashMap::new();
    let mut described = Vec::new();
    for table in tables {
        let schema = table.schema.as_str();
        if !listings.contains_key(schema) {
            let tables_in_schema = tables.iter().filter(|other| other.schema == schema).count();
            if tables_in_schema > MAX_SINGLE_DESCRIBES {
                let quoted_schema = names.schema(table);
                let listing = list_columns(session, &quoted_schema).await?;
                // A schema with too many columns to list may have too many tables too.
                if !listing.is_empty() {
                    comments.insert(schema, list_table_comments(session, &quoted_schema).await?);
                }
                listings.insert(schema, listing);
            }
        }
        let listed =
            listings.get(schema).and_then(|listing| listing.get(&names.fold(&table.table)));
        let mut found = match listed {
            Some(listed) => Some(listed.clone()),
            None => describe_table(session, &names.table(table)).await?.map(|table| table.schema),
        };
        if let Some(existing) = &mut found {
            existing.adoption_refusal =
                find_refusal(session, names, table, comments.get(schema)).await?;
        }
        described.push(found);
    }
    Ok(described)
}

/// Reads the columns of every table in a schema, by table name and without keys. The result is
/// empty if the schema is missing or has too many columns to list.
pub async fn list_columns(
    session: &SnowflakeSession,
    schema: &str,
) -> Result<HashMap<String, ExistingTable>> {
    let result = match session.try_query(&format!("SHOW COLUMNS IN SCHEMA {schema}")).await? {
        Ok(result) => result,
        Err(refusal) if refusal.has_code(&NO_SUCH_OBJECT) => return Ok(HashMap::new()),
        Err(refusal) if refusal.has_code(&[TOO_MANY_TO_SHOW]) => return Ok(HashMap::new()),
        Err(refusal) => return Err(refusal.into()),
    };
    if result.rows().len() >= MAX_SHOW_ROWS {
        return Ok(HashMap::new());
    }
    let mut tables: HashMap<String, ExistingTable> = HashMap::new();
    for row in result.rows() {
        let shown: ShownType =
            serde_json::from_str(row.text("data_type")?).map_err(Error::transient)?;
        let table = tables.entry(row.text("table_name")?.to_owned()).or_default();
        let name = row.text("column_name")?;
        let collation = shown.collation.as_deref();
        table.columns.push(target_column(name, &shown.as_described(), shown.nullable, collation));
    }
    Ok(tables)
}

/// Reads the comments on the columns of one name, with their tables and views, in all of a database
/// that the role can see. The result may be incomplete if there are over [`MAX_SHOW_ROWS`].
pub async fn list_column_comments(
    session: &SnowflakeSession,
    database: &str,
    column: &str,
) -> Result<Vec<(TableName, String)>> {
    let show = format!("SHOW COLUMNS LIKE {} IN DATABASE {database}", literal(column));
    let result = match session.try_query(&show).await? {
        Ok(result) => result,
        Err(refusal) if refusal.has_code(&[TOO_MANY_TO_SHOW]) => return Ok(Vec::new()),
        Err(refusal) => return Err(refusal.into()),
    };
    let mut comments = Vec::new();
    for row in result.rows() {
        let table = TableName::new(row.text("schema_name")?, row.text("table_name")?);
        comments.push((table, row.get("comment").unwrap_or_default().to_owned()));
    }
    Ok(comments)
}

/// A column's type as `SHOW COLUMNS` gives it, in JSON.
#[derive(Deserialize)]
struct ShownType {
    #[serde(rename = "type")]
    name: String,
    nullable: bool,
    precision: Option<u32>,
    scale: Option<u32>,
    length: Option<u32>,
    collation: Option<String>,
}

impl ShownType {
    /// The same type as `DESCRIBE TABLE` spells it.
    fn as_described(&self) -> String {
        let precision = self.precision.unwrap_or(0);
        let scale = self.scale.unwrap_or(0);
        let length = self.length.unwrap_or(0);
        match self.name.as_str() {
            "FIXED" => format!("NUMBER({precision},{scale})"),
            "REAL" => "FLOAT".to_owned(),
            "TEXT" => format!("VARCHAR({length})"),
            "BINARY" => format!("BINARY({length})"),
            name if name.starts_with("TIME") => format!("{name}({scale})"),
            name => name.to_owned(),
        }
    }
}

fn target_column(
    name: &str,
    data_type: &str,
    nullable: bool,
    collation: Option<&str>,
) -> TargetColumn {
    let collation = collation.map(|quoted| quoted.trim_matches('\''));
    TargetColumn {
        name: name.to_owned(),
        sql_type: data_type.to_owned(),
        logical: ColumnType::parse(data_type).map(ColumnType::logical),
        nullable,
        // The empty collation compares bytes, as no collation does.
        collation: collation.filter(|name| !name.is_empty()).map(str::to_owned),
        ..TargetColumn::default()
    }
}
