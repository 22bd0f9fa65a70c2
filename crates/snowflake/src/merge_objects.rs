//! Recognises the merge controller's objects, which an apply must not adopt or replace.
//!
//! A source table may have the name of one, such as `ORDERS_MERGE`. Each has a label as its comment.

use std::collections::HashMap;

use piste_model::{Error, ErrorScope, Result, TableName};
use serde::Deserialize;

use crate::client::SnowflakeSession;
use crate::names::ObjectNames;
use crate::sql::literal;

/// The kinds of object that cannot share a name with a table, as SHOW calls them.
const KINDS: [&str; 3] = ["TABLES", "VIEWS", "STREAMS"];

/// The fields that the controller's labels have in every release.
#[derive(Deserialize)]
struct Label {
    #[serde(rename = "piste")]
    _version: u32,
    #[serde(rename = "of")]
    staging_table: String,
}

/// The comments of some objects in one schema, by the object's name.
pub(crate) type Comments = HashMap<String, String>;

/// Reads the comments of a schema's tables.
pub(crate) async fn list_table_comments(
    session: &SnowflakeSession,
    schema: &str,
) -> Result<Comments> {
    show(session, &format!("SHOW TABLES IN SCHEMA {schema}")).await
}

/// Says why an apply must leave the object of this name alone, if it is the controller's. `listed`
/// has the comments that are known already.
pub(crate) async fn find_refusal(
    session: &SnowflakeSession,
    names: &ObjectNames,
    table: &TableName,
    listed: Option<&Comments>,
) -> Result<Option<Error>> {
    let name = names.fold(&table.table);
    if let Some(comment) = listed.and_then(|comments| comments.get(&name)) {
        return Ok(refusal(table, comment));
    }
    // The pattern only narrows the listing, so a wildcard can stand for any odd character.
    let pattern = literal(&name.replace(|c: char| !c.is_ascii_alphanumeric(), "_"));
    let schema = names.schema(table);
    for kind in KINDS {
        let found =
            show(session, &format!("SHOW {kind} LIKE {pattern} IN SCHEMA {schema}")).await?;
        if let Some(comment) = found.get(&name) {
            return Ok(refusal(table, comment));
        }
    }
    Ok(None)
}

async fn show(session: &SnowflakeSession, statement: &str) -> Result<Comments> {
    let mut comments = Comments::new();
    let Some(result) = session.query_if_exists(statement).await? else { return Ok(comments) };
    for row in result.rows() {
        let comment = row.get("comment").unwrap_or_default();
        comments.insert(row.text("name")?.to_owned(), comment.to_owned());
    }
    Ok(comments)
}

/// The error for an object with this comment. `None` if the comment is no label.
fn refusal(table: &TableName, comment: &str) -> Option<Error> {
    let Label { staging_table, .. } = serde_json::from_str(comment).ok()?;
    let message = format!(
        "the target's {table} belongs to the merge controller, which keeps it for \
         {staging_table}. Give the table another name with a rule, and reload it. Or set another \
         suffix with piste-merge update-settings, run piste-merge deploy, and resume the table"
    );
    Some(Error::config(message).within(ErrorScope::Table))
}
