//! Takes piste's objects out of a source or a target.

use piste_model::{Error, Result, TableName};

use crate::cdc::{self, OWN_INSTANCE_PREFIX, WATERMARK_INSTANCE};
use crate::connection::Connection;
use crate::readiness::SourceReadiness;
use crate::server::Server;
use crate::{catalog, sql};

/// Drops piste's capture instances and tables in a source, and returns the statements that it ran.
///
/// CDC stays on for the database, and so does snapshot isolation: others may have come to use them.
pub async fn remove_source(server: &Server) -> Result<Vec<String>> {
    let connection = &mut server.connect().await?;
    let mut statements = Vec::new();
    let readiness = SourceReadiness::read(connection).await?;
    if readiness.allows_snapshots {
        tracing::warn!(
            "snapshot isolation stays allowed, as others may use it. To turn it off, run: \
             ALTER DATABASE {} SET ALLOW_SNAPSHOT_ISOLATION OFF;",
            crate::sql::name(server.database())
        );
    }
    if readiness.has_cdc {
        let sql = "SELECT SCHEMA_NAME(t.schema_id), t.name, c.capture_instance \
                   FROM cdc.change_tables AS c \
                   JOIN sys.tables AS t ON t.object_id = c.source_object_id";
        for row in connection.rows(sql, &[]).await? {
            let instance = row.text(2)?;
            if is_own_instance(&instance) {
                let table = TableName::new(row.text(0)?, row.text(1)?);
                statements.push(cdc::disable_sql(&table, &instance));
            }
        }
    }
    let is_source_table = |name: &str| ["marks", "instances"].contains(&name);
    statements.extend(drop_own_tables_sql(connection, is_source_table).await?);
    run_all(connection, &statements).await?;
    Ok(statements)
}

/// Drops piste's tables in a target, and returns the statements that it ran.
pub async fn remove_target(server: &Server) -> Result<Vec<String>> {
    let connection = &mut server.connect().await?;
    let sql = "SELECT TOP (1) name FROM piste.disabled WHERE OBJECT_NAME(table_id) IS NOT NULL";
    if let Some(disabled) = connection.rows_unless_refused(sql).await?.first() {
        return Err(Error::config(format!(
            "piste has turned off {} and perhaps more here, and would forget that. \
             Run piste promote first",
            disabled.text(0)?
        )));
    }
    let is_target_table = |name: &str| {
        ["checkpoints", "disabled", "exceptions"].contains(&name) || name.starts_with("load_")
    };
    let statements = drop_own_tables_sql(connection, is_target_table).await?;
    run_all(connection, &statements).await?;
    Ok(statements)
}

/// Whether a capture instance has a name that piste gives.
fn is_own_instance(instance: &str) -> bool {
    let is_numbered = |rest: &str| rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'_');
    instance == WATERMARK_INSTANCE
        || instance.strip_prefix(OWN_INSTANCE_PREFIX).is_some_and(is_numbered)
}

/// Statements that drop some tables of piste's schema, and the schema if no others are left in it.
async fn drop_own_tables_sql(
    connection: &mut Connection,
    should_drop: impl Fn(&str) -> bool,
) -> Result<Vec<String>> {
    let names = catalog::own_table_names(connection).await?;
    let (dropped, kept): (Vec<_>, Vec<_>) = names.iter().partition(|name| should_drop(name));
    let mut statements = Vec::new();
    for name in &dropped {
        statements.push(format!("DROP TABLE piste.{};", sql::name(name)));
    }
    if kept.is_empty() && !dropped.is_empty() {
        statements.push("DROP SCHEMA piste;".to_owned());
    }
    Ok(statements)
}

async fn run_all(connection: &mut Connection, statements: &[String]) -> Result<()> {
    for statement in statements {
        connection.batch(statement).await?;
    }
    Ok(())
}

#[cfg(test)]
#[test]
fn an_instance_that_only_starts_like_ours_is_not_ours() {
    assert!(is_own_instance("piste_marks"));
    assert!(is_own_instance("piste_1234_2"));
    assert!(!is_own_instance("piste_orders"));
    assert!(!is_own_instance("dbo_1234"));
}
