//! Turns a target's foreign keys and triggers off and on, and finds the constraints in DDL's way.
//!
//! Foreign keys and triggers would act a second time on changes that they have made or checked at
//! the source. `piste.disabled` records those that piste has turned off.

use piste_connector::Alteration;
use piste_model::{ErrorScope, Result, TableDef, TableName};

use crate::catalog::ObjectId;
use crate::connection::{Connection, Row};
use crate::sql::{self, list, object_id};

/// An expression for the quoted name of the table whose id is in the column `table_id`.
const QUOTED_TABLE: &str =
    "QUOTENAME(OBJECT_SCHEMA_NAME(table_id)) + N'.' + QUOTENAME(OBJECT_NAME(table_id))";

/// A foreign key or a trigger.
struct Constraint<'a> {
    table_id: ObjectId,
    /// `key` or `trigger`, as `piste.disabled` stores it.
    kind: &'a str,
    name: &'a str,
    quoted_table: &'a str,
}

impl<'a> Constraint<'a> {
    fn parse(row: &'a Row) -> Result<Self> {
        Ok(Self {
            table_id: row.get(0)?,
            kind: row.get(1)?,
            name: row.get(2)?,
            quoted_table: row.get(3)?,
        })
    }

    fn is_foreign_key(&self) -> bool {
        self.kind == "key"
    }

    fn alter_sql(&self, action: &str) -> String {
        format!("ALTER TABLE {} {action} {}", self.quoted_table, sql::name(self.name))
    }

    /// Turns it off, and records that in the same transaction.
    async fn disable(&self, connection: &mut Connection) -> Result<()> {
        let Self { table_id, kind, name, quoted_table } = self;
        tracing::info!(
            "turning off {kind} {name} of {quoted_table}; piste promote turns it back on"
        );
        let record = format!(
            "INSERT INTO piste.disabled (table_id, kind, name) VALUES ({table_id}, {}, {})",
            sql::literal(kind),
            sql::literal(name)
        );
        let action = if self.is_foreign_key() { "NOCHECK CONSTRAINT" } else { "DISABLE TRIGGER" };
        let alter = self.alter_sql(action);
        connection.batch(&format!("BEGIN TRANSACTION; {record}; {alter}; COMMIT")).await
    }

    /// Turns it back on, deletes its record, and says what it did.
    async fn enable(&self, connection: &mut Connection) -> Result<String> {
        let Self { table_id, kind, name, quoted_table } = self;
        let action =
            if self.is_foreign_key() { "WITH CHECK CHECK CONSTRAINT" } else { "ENABLE TRIGGER" };
        let report = match connection.batch(&self.alter_sql(action)).await {
            Ok(()) => format!("turned {kind} {name} of {quoted_table} back on"),
            Err(error) if error.scope == ErrorScope::Row => {
                connection.batch(&self.alter_sql("CHECK CONSTRAINT")).await?;
                format!(
                    "turned key {name} of {quoted_table} back on for new rows only, \
                     since some rows break it"
                )
            }
            Err(error) => return Err(error),
        };
        let forget = "DELETE FROM piste.disabled WHERE table_id = @P1 AND name = @P2";
        connection.execute(forget, &[table_id, name]).await?;
        Ok(report)
    }
}

/// Turns off the tables' triggers, and the foreign keys from and to them.
pub(super) async fn disable(connection: &mut Connection, tables: &[&TableName]) -> Result<()> {
    let ids = list(tables.iter().map(|table| object_id(table)));
    let sql = format!(
        "SELECT table_id, kind, name, {QUOTED_TABLE} FROM (\
           SELECT parent_object_id AS table_id, N'key' AS kind, name FROM sys.foreign_keys \
           WHERE is_disabled = 0 \
             AND (parent_object_id IN ({ids}) OR referenced_object_id IN ({ids})) \
           UNION ALL SELECT parent_id, N'trigger', name FROM sys.triggers \
           WHERE is_disabled = 0 AND parent_id IN ({ids})) AS active"
    );
    for row in connection.rows(&sql, &[]).await? {
        Constraint::parse(&row)?.disable(connection).await?;
    }
    Ok(())
}

/// Turns back on what [`disable`] has turned off for these tables, and returns what it did.
pub(super) async fn enable(
    connection: &mut Connection,
    tables: &[&TableName],
) -> Result<Vec<String>> {
    let mut ids: Vec<_> = tables.iter().map(|table| object_id(table)).collect();
    // An IN list may not be empty.
    ids.push("0".to_owned());
    let ids = list(ids);
    let sql = format!(
        "SELECT table_id, kind, name, {QUOTED_TABLE} FROM piste.disabled AS d \
         WHERE EXISTS (SELECT 1 FROM sys.foreign_keys AS k \
             WHERE k.parent_object_id = d.table_id AND k.name = d.name COLLATE CATALOG_DEFAULT \
               AND (k.parent_object_id IN ({ids}) OR k.referenced_object_id IN ({ids}))) \
           OR EXISTS (SELECT 1 FROM sys.triggers AS t \
             WHERE t.parent_id = d.table_id AND t.name = d.name COLLATE CATALOG_DEFAULT \
               AND t.parent_id IN ({ids}))"
    );
    let mut reports = Vec::new();
    for row in connection.rows(&sql, &[]).await? {
        reports.push(Constraint::parse(&row)?.enable(connection).await?);
    }
    Ok(reports)
}

/// Statements that drop the constraints and indexes in the way of an alteration.
///
/// DDL has to name them, and only the catalogue knows their names.
pub(super) async fn drop_dependents_sql(
    connection: &mut Connection,
    table: &TableDef,
    alteration: &Alteration,
) -> Result<Vec<String>> {
    match alteration {
        Alteration::Drop => drop_references_sql(connection, &table.name).await,
        Alteration::DropColumn(column) => drop_default_sql(connection, &table.name, column).await,
        Alteration::Retype { column, .. } => {
            drop_default_sql(connection, &table.name, &table.columns[*column].name).await
        }
        Alteration::DropKey => Ok(vec![drop_key_sql(connection, &table.name).await?]),
        _ => Ok(Vec::new()),
    }
}

/// Statements that drop the foreign keys to a table.
pub(super) async fn drop_references_sql(
    connection: &mut Connection,
    table: &TableName,
) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT {QUOTED_TABLE}, name FROM (SELECT parent_object_id AS table_id, name \
           FROM sys.foreign_keys WHERE referenced_object_id = {}) AS k",
        object_id(table)
    );
    let rows = connection.rows(&sql, &[]).await?;
    rows.iter().map(|row| Ok(drop_constraint_sql(row.get(0)?, row.get(1)?))).collect()
}

/// The statement that drops a column's default, if it has one.
async fn drop_default_sql(
    connection: &mut Connection,
    table: &TableName,
    column: &str,
) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT d.name FROM sys.default_constraints AS d JOIN sys.columns AS c \
           ON c.object_id = d.parent_object_id AND c.column_id = d.parent_column_id \
         WHERE c.object_id = {} AND c.name = @P1",
        object_id(table)
    );
    let rows = connection.rows(&sql, &[&column]).await?;
    rows.iter().map(|row| Ok(drop_constraint_sql(&sql::table(table), row.get(0)?))).collect()
}

/// The statement that drops a table's primary key, or else its first unique constraint or index.
async fn drop_key_sql(connection: &mut Connection, table: &TableName) -> Result<String> {
    let sql = format!(
        "SELECT TOP (1) name, CAST(is_primary_key AS int) + CAST(is_unique_constraint AS int) \
         FROM sys.indexes WHERE object_id = {} AND is_unique = 1 AND has_filter = 0 \
         ORDER BY is_primary_key DESC, index_id",
        object_id(table)
    );
    let row = connection.row(&sql, &[]).await?;
    let name = row.get(0)?;
    let is_constraint = row.get::<i32>(1)? > 0;
    if is_constraint {
        Ok(drop_constraint_sql(&sql::table(table), name))
    } else {
        Ok(format!("DROP INDEX {} ON {}", sql::name(name), sql::table(table)))
    }
}

fn drop_constraint_sql(quoted_table: &str, constraint: &str) -> String {
    format!("ALTER TABLE {quoted_table} DROP CONSTRAINT {}", sql::name(constraint))
}
