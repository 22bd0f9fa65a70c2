//! Moves a target's identities and sequences past what its rows and the source have used, for
//! `piste promote`.

use piste_connector::Sequence;
use piste_model::{Result, TableName};

use crate::connection::Connection;
use crate::sql;

/// Says what it did. `issued` are the source's, under the target's names.
pub(super) async fn reseed(
    connection: &mut Connection,
    tables: &[&TableName],
    issued: &[Sequence],
) -> Result<Vec<String>> {
    let mut reports = Vec::new();
    for &table in tables {
        reports.extend(reseed_identity(connection, table, issued).await?);
    }
    let sql = "SELECT SCHEMA_NAME(schema_id), name, TRY_CAST(current_value AS bigint), \
               TRY_CAST(increment AS bigint) FROM sys.sequences";
    for row in connection.rows(sql, &[]).await? {
        let name = TableName::new(row.text(0)?, row.text(1)?);
        let source = issued.iter().find(|source| source.name.as_ref() == Some(&name));
        let Some(value) = source.and_then(|source| source.last_value) else {
            reports.push(format!(
                "sequence {name} may issue a used value, as the source's is not known"
            ));
            continue;
        };
        let increment: i64 = row.get(3)?;
        if !is_further(row.optional(2)?, value, increment) {
            let restart = format!(
                "ALTER SEQUENCE {} RESTART WITH {}",
                sql::table(&name),
                value.saturating_add(increment)
            );
            reports.push(run(connection, &restart, &format!("sequence {name}"), value).await?);
        }
    }
    Ok(reports)
}

/// Whether a counter that stands at `own` has gone beyond `value`.
fn is_further(own: Option<i64>, value: i64, increment: i64) -> bool {
    own.is_some_and(|own| if increment > 0 { own > value } else { own < value })
}

/// Inserting a row has moved the identity past that row already.
async fn reseed_identity(
    connection: &mut Connection,
    table: &TableName,
    issued: &[Sequence],
) -> Result<Option<String>> {
    let sql = format!(
        "SELECT name, TRY_CAST(last_value AS bigint), TRY_CAST(increment_value AS bigint) \
         FROM sys.identity_columns WHERE object_id = {}",
        sql::object_id(table)
    );
    let Some(row) = connection.rows(&sql, &[]).await?.pop() else { return Ok(None) };
    let column = row.text(0)?;
    let own: Option<i64> = row.optional(1)?;
    let increment = row.get(2)?;
    let subject = format!("{table}.{column}");
    let feeds = Some((table.clone(), column));
    let source =
        issued.iter().filter(|source| source.feeds == feeds).find_map(|source| source.last_value);
    let Some(value) =
        source.filter(|&value| own != Some(value) && !is_further(own, value, increment))
    else {
        return Ok(Some(format!("reseeded {subject} past its rows")));
    };
    // A table that has never had a row issues the seed itself, and any other the value after it.
    let seed = if own.is_none() { value.saturating_add(increment) } else { value };
    let reseed = format!(
        "DBCC CHECKIDENT ({}, RESEED, {seed}) WITH NO_INFOMSGS",
        sql::literal(&sql::table(table))
    );
    run(connection, &reseed, &subject, value).await.map(Some)
}

/// Runs a statement that may need more rights than an apply has, and says how that went.
async fn run(
    connection: &mut Connection,
    statement: &str,
    subject: &str,
    value: i64,
) -> Result<String> {
    match connection.batch(statement).await {
        Ok(()) => Ok(format!("reseeded {subject} to {value}")),
        Err(error) if error.is_transient() => Err(error),
        Err(error) => Ok(format!(
            "could not move {subject} past {value}: {error}. Have its owner run: {statement}"
        )),
    }
}
