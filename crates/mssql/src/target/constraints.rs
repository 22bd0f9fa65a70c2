//! Foreign keys and triggers, which would act a second time on changes that they have made or
//! checked at the source. `piste.disabled` records those that piste has turned off.

use piste_model::{Result, TableName};

use super::ddl::object_id;
use crate::connection::{Connection, Row};
use crate::sql::{self, list};

const TABLE: &str =
    "QUOTENAME(OBJECT_SCHEMA_NAME(table_id)) + N'.' + QUOTENAME(OBJECT_NAME(table_id))";

/// Turns off the tables' triggers, and the foreign keys from and to them.
pub(super) async fn disable(connection: &mut Connection, tables: &[&TableName]) -> Result<()> {
    let ids = list(tables.iter().map(|table| object_id(table)));
    let sql = format!(
        "SELECT table_id, kind, name, {TABLE} FROM (\
           SELECT parent_object_id AS table_id, N'key' AS kind, name FROM sys.foreign_keys \
           WHERE is_disabled = 0 AND (parent_object_id IN ({ids}) OR referenced_object_id IN ({ids})) \
           UNION ALL SELECT parent_id, N'trigger', name FROM sys.triggers WHERE is_disabled = 0 AND parent_id IN ({ids})) AS active"
    );
    for row in connection.rows(&sql, &[]).await? {
        let (id, kind, name, table): (i32, &str, &str, &str) =
            (row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?);
        tracing::info!("turning off {kind} {name} of {table}; piste promote turns it back on");
        let record = format!(
            "INSERT INTO piste.disabled (table_id, kind, name) VALUES ({id}, {}, {})",
            sql::literal(kind),
            sql::literal(name)
        );
        let action = if kind == "key" { "NOCHECK CONSTRAINT" } else { "DISABLE TRIGGER" };
        connection
            .batch(&format!(
                "BEGIN TRANSACTION; {record}; ALTER TABLE {table} {action} {}; COMMIT",
                sql::name(name)
            ))
            .await?;
    }
    Ok(())
}

/// Turns back on what [`disable`] has turned off for these tables, and returns what it did.
pub(super) async fn restore(
    connection: &mut Connection,
    tables: &[&TableName],
) -> Result<Vec<String>> {
    let ids = list(tables.iter().map(|table| object_id(table)).chain(["0".to_owned()]));
    let sql = format!(
        "SELECT table_id, kind, name, {TABLE} FROM piste.disabled AS d WHERE \
           EXISTS (SELECT 1 FROM sys.foreign_keys AS k WHERE k.parent_object_id = d.table_id AND k.name = d.name COLLATE CATALOG_DEFAULT AND (k.parent_object_id IN ({ids}) OR k.referenced_object_id IN ({ids}))) \
           OR EXISTS (SELECT 1 FROM sys.triggers AS t WHERE t.parent_id = d.table_id AND t.name = d.name COLLATE CATALOG_DEFAULT AND t.parent_id IN ({ids}))"
    );
    let mut done = Vec::new();
    for row in connection.rows(&sql, &[]).await? {
        let (id, kind, name, table): (i32, &str, &str, &str) =
            (row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?);
        let alter = |action: &str| format!("ALTER TABLE {table} {action} {}", sql::name(name));
        done.push(match connection.batch(&alter(if kind == "key" { "WITH CHECK CHECK CONSTRAINT" } else { "ENABLE TRIGGER" })).await {
            Ok(()) => format!("turned {kind} {name} of {table} back on"),
            Err(error) if error.scope == piste_model::ErrorScope::Row => {
                connection.batch(&alter("CHECK CONSTRAINT")).await?;
                format!("turned key {name} of {table} back on for new rows only, since some rows break it")
            }
            Err(error) => return Err(error),
        });
        connection
            .rows("DELETE FROM piste.disabled WHERE table_id = @P1 AND name = @P2", &[&id, &name])
            .await?;
    }
    Ok(done)
}

/// The statements that drop the foreign keys to a table.
pub(super) async fn drop_table(
    connection: &mut Connection,
    table: &TableName,
) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT {TABLE}, name FROM (SELECT parent_object_id AS table_id, name FROM sys.foreign_keys WHERE referenced_object_id = {}) AS k",
        object_id(table)
    );
    let statement = |row: &Row| {
        Ok(format!("ALTER TABLE {} DROP CONSTRAINT {}", row.text(0)?, sql::name(row.get(1)?)))
    };
    connection.rows(&sql, &[]).await?.iter().map(statement).collect()
}
