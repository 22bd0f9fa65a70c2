//! Readies a database to be a source or a target, and takes piste's objects out again.

use piste_connector::exceptions_table;
use piste_model::{Error, Result, TableName};

use crate::connection::{Connection, unless_refused};
use crate::source::{OWN_PREFIX, watermarks};
use crate::target::create_sql;
use crate::{Server, SqlServerTarget, sql};

pub(crate) const AZURE_SQL_DATABASE: i32 = 5;

/// On a managed server nobody is sysadmin, and the provider's procedure stands in.
const MANAGED_PROCEDURES: [&str; 2] =
    ["msdb.dbo.rds_cdc_enable_db", "msdb.dbo.gcloudsql_cdc_enable_db"];

struct Progress {
    cdc: bool,
    snapshots: bool,
    schema: bool,
    watermarks: bool,
    marks_tracked: bool,
    usage: bool,
}

async fn progress(connection: &mut Connection) -> Result<Progress> {
    let sql = "SELECT d.is_cdc_enabled, d.snapshot_isolation_state, SCHEMA_ID(N'piste'), \
                 (SELECT t.is_tracked_by_cdc FROM sys.tables AS t \
                  WHERE t.object_id = OBJECT_ID(N'piste.marks')), \
                 OBJECT_ID(N'piste.instances') \
               FROM sys.databases AS d WHERE d.name = DB_NAME()";
    let row = connection.row(sql, &[]).await?;
    Ok(Progress {
        cdc: row.get(0)?,
        snapshots: row.get::<u8>(1)? == 1,
        schema: row.optional::<i32>(2)?.is_some(),
        watermarks: row.optional::<bool>(3)?.is_some(),
        marks_tracked: row.optional(3)? == Some(true),
        usage: row.optional::<i32>(4)?.is_some(),
    })
}

pub(crate) async fn check_prepared(connection: &mut Connection) -> Result<()> {
    let done = progress(connection).await?;
    let missing = match done {
        Progress { marks_tracked: false, .. } => "CDC on piste.marks",
        Progress { usage: false, .. } => "the table piste.instances",
        Progress { snapshots: false, .. } => "snapshot isolation",
        _ => return Ok(()),
    };
    let database = &connection.database;
    Err(Error::config(format!(
        "database {database} lacks {missing}. Run piste prepare database=source"
    )))
}

/// Whether anything of piste's can be left in the database.
pub(crate) async fn has_usage(connection: &mut Connection) -> Result<bool> {
    progress(connection).await.map(|done| done.cdc && done.usage)
}

pub(crate) async fn engine_edition(connection: &mut Connection) -> Result<i32> {
    connection.row("SELECT CAST(SERVERPROPERTY('EngineEdition') AS int)", &[]).await?.get(0)
}

const CREATE_SCHEMA: &str = "IF SCHEMA_ID(N'piste') IS NULL EXEC (N'CREATE SCHEMA piste');";

/// Each step's effect, and its SQL, which is safe to repeat.
fn source_steps(database: &str) -> [(&'static str, String); 5] {
    let enable = format!(
        "IF NOT EXISTS (SELECT 1 FROM cdc.change_tables WHERE capture_instance = N'{0}') EXEC sys.sp_cdc_enable_table @source_schema = N'piste', \
         @source_name = N'marks', @role_name = NULL, @capture_instance = N'{0}', @supports_net_changes = 0;",
        watermarks::INSTANCE
    );
    [
        (
            "allowed snapshot isolation",
            format!("ALTER DATABASE {} SET ALLOW_SNAPSHOT_ISOLATION ON;", sql::name(database)),
        ),
        ("created schema piste", CREATE_SCHEMA.into()),
        (
            "created table piste.instances",
            create(
                "instances",
                "trail uniqueidentifier NOT NULL, capture_instance nvarchar(128) NOT NULL, PRIMARY KEY (trail, capture_instance)",
            ),
        ),
        (
            "created table piste.marks",
            create(
                "marks",
                "mark uniqueidentifier NOT NULL, apply_id bigint NOT NULL, PRIMARY KEY (mark, apply_id)",
            ),
        ),
        ("enabled CDC on piste.marks", enable),
    ]
}

fn create(table: &str, columns: &str) -> String {
    format!("IF OBJECT_ID(N'piste.{table}') IS NULL CREATE TABLE piste.{table} ({columns});")
}

/// Does what is not done yet, and returns what that was. With `print`, returns its SQL instead.
pub async fn prepare_source(server: &Server, print: bool) -> Result<Vec<String>> {
    let (steps, user) = (source_steps(server.database()), sql::name(server.user()));
    if print {
        let enable = [
            format!("-- On RDS, run EXEC {} {}; instead of the next line, and on Cloud SQL {}.", MANAGED_PROCEDURES[0], sql::literal(server.database()).replace(['\r', '\n'], " "), MANAGED_PROCEDURES[1]),
            "IF NOT EXISTS (SELECT 1 FROM sys.databases WHERE name = DB_NAME() AND is_cdc_enabled = 1) EXEC sys.sp_cdc_enable_db;".to_owned(),
        ];
        let grants = [
            "SELECT ON SCHEMA::cdc",
            "SELECT, INSERT, DELETE ON SCHEMA::piste",
            "VIEW DATABASE STATE",
            "VIEW DEFINITION",
            "UNMASK",
        ];
        return Ok(enable
            .into_iter()
            .chain(steps.map(|(_, sql)| sql))
            .chain(grants.map(|grant| format!("GRANT {grant} TO {user};")))
            .collect());
    }
    let connection = &mut server.connect().await?;
    let done = progress(connection).await?;
    announce(connection, &done).await?;
    let mut actions = Vec::new();
    let needs = |right: &'static str| {
        move |error: Error| {
            error.advice(format!("This needs {right}. script=1 prints the SQL for a DBA"))
        }
    };
    if !done.cdc {
        let enabled =
            enable_cdc(connection).await.map_err(|error| error.context("cannot enable CDC"));
        enabled
            .map_err(needs("sysadmin on a server of your own, and db_owner on a managed one"))?;
        actions.push("enabled CDC on the database".to_owned());
    }
    for ((action, sql), _) in steps
        .into_iter()
        .zip([done.snapshots, done.schema, done.usage, done.watermarks, done.marks_tracked])
        .filter(|(_, done)| !done)
    {
        connection.batch(&sql).await.map_err(needs("db_owner"))?;
        actions.push(action.to_owned());
    }
    Ok(actions)
}

pub async fn prepare_target(server: &Server, print: bool) -> Result<Vec<String>> {
    let checkpoints = "name nvarchar(100) NOT NULL PRIMARY KEY, format_version int NOT NULL, epoch bigint NOT NULL, commit_number bigint NOT NULL, state nvarchar(max) NULL";
    let disabled = "table_id int NOT NULL, kind nvarchar(10) NOT NULL, name nvarchar(128) NOT NULL";
    let steps = [
        ("SCHEMA_ID(N'piste')", "created schema piste", CREATE_SCHEMA.to_owned()),
        (
            "OBJECT_ID(N'piste.checkpoints')",
            "created table piste.checkpoints",
            create("checkpoints", checkpoints),
        ),
        (
            "OBJECT_ID(N'piste.disabled')",
            "created table piste.disabled",
            create("disabled", disabled),
        ),
        (
            "OBJECT_ID(N'piste.exceptions')",
            "created table piste.exceptions",
            format!("{};", create_sql(&exceptions_table::<SqlServerTarget>())),
        ),
    ];
    if print {
        let (user, rights) = (sql::name(server.user()), "SELECT, INSERT, UPDATE, DELETE, ALTER");
        let grants = [
            format!("GRANT CREATE TABLE TO {user};"),
            format!("GRANT {rights} ON SCHEMA::piste TO {user};"),
            format!("-- For each target schema: GRANT {rights} ON SCHEMA::<schema> TO {user};"),
        ];
        return Ok(steps.map(|(.., sql)| sql).into_iter().chain(grants).collect());
    }
    let (connection, mut actions) = (&mut server.connect().await?, Vec::new());
    for (id, action, sql) in steps {
        if connection.row(&format!("SELECT {id}"), &[]).await?.optional::<i32>(0)?.is_none() {
            connection.batch(&sql).await.map_err(|error| {
                error.config_advice("This needs db_owner. script=1 prints the SQL for a DBA")
            })?;
            actions.push(action.to_owned());
        }
    }
    Ok(actions)
}

pub(crate) fn disable_sql(table: &TableName, instance: &str) -> String {
    let [schema, table, instance] = [&table.schema, &table.table, instance].map(sql::literal);
    format!(
        "EXEC sys.sp_cdc_disable_table @source_schema = {schema}, @source_name = {table}, @capture_instance = {instance};"
    )
}

/// Runs these statements, drops these tables, and the schema if nothing else is left in it.
async fn remove(
    connection: &mut Connection,
    mut statements: Vec<String>,
    own: impl Fn(&str) -> bool,
) -> Result<Vec<String>> {
    let tables = connection
        .rows("SELECT name FROM sys.tables WHERE schema_id = SCHEMA_ID(N'piste')", &[])
        .await?;
    let (own, others): (Vec<_>, Vec<_>) =
        tables.iter().filter_map(|row| row.text(0).ok()).partition(|name| own(name));
    statements.extend(own.iter().map(|name| format!("DROP TABLE piste.{};", sql::name(name))));
    statements
        .extend((others.is_empty() && !own.is_empty()).then(|| "DROP SCHEMA piste;".to_owned()));
    for statement in &statements {
        connection.batch(statement).await?;
    }
    Ok(statements)
}

/// CDC stays on for the database, and so does snapshot isolation: others may have come to use them.
pub async fn remove_source(server: &Server) -> Result<Vec<String>> {
    let (connection, mut statements) = (&mut server.connect().await?, Vec::new());
    if progress(connection).await?.cdc {
        let sql = "SELECT SCHEMA_NAME(t.schema_id), t.name, c.capture_instance FROM cdc.change_tables AS c JOIN sys.tables AS t ON t.object_id = c.source_object_id";
        for row in connection.rows(sql, &[]).await? {
            let (instance, is_own) = (row.text(2)?, |rest: &str| {
                rest == "marks" || rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'_')
            });
            if instance.strip_prefix(OWN_PREFIX).is_some_and(is_own) {
                statements
                    .push(disable_sql(&TableName::new(row.text(0)?, row.text(1)?), &instance));
            }
        }
    }
    remove(connection, statements, |name| ["marks", "instances"].contains(&name)).await
}

pub async fn remove_target(server: &Server) -> Result<Vec<String>> {
    let connection = &mut server.connect().await?;
    let disabled = unless_refused(
        connection
            .rows(
                "SELECT TOP (1) name FROM piste.disabled WHERE OBJECT_NAME(table_id) IS NOT NULL",
                &[],
            )
            .await,
    )?;
    if let Some(row) = disabled.iter().flatten().next() {
        return Err(Error::config(format!(
            "piste has turned off {} and perhaps more here, and would forget that. Run piste promote first",
            row.text(0)?
        )));
    }
    remove(connection, Vec::new(), |name| {
        ["checkpoints", "disabled", "exceptions"].contains(&name) || name.starts_with("load_")
    })
    .await
}

/// The largest value that the application may write to a table with CDC, if there is a limit.
pub(crate) async fn size_limit(connection: &mut Connection) -> Result<Option<i32>> {
    let sql = "SELECT CAST(value_in_use AS int) FROM sys.configurations WHERE name = N'max text repl size (B)'";
    let limit = unless_refused(connection.rows(sql, &[]).await)?
        .unwrap_or_default()
        .first()
        .map(|row| row.get(0))
        .transpose()?;
    Ok(limit.filter(|limit| (0..i32::MAX).contains(limit)))
}

/// Says what the application will notice, before anything is changed.
async fn announce(connection: &mut Connection, done: &Progress) -> Result<()> {
    if !done.snapshots {
        tracing::info!(
            "Snapshot isolation will be allowed, so that loads take no locks. Changed rows grow by \
             14 bytes and their old versions use tempdb. Turning it on waits for open transactions."
        );
    }
    tracing::info!(
        "A capture turns CDC on for the tables it selects. SQL Server then refuses TRUNCATE, column \
         renames and primary key changes on them, and keeps its log until the capture job has read it."
    );
    if let Some(limit) = size_limit(connection).await? {
        tracing::warn!(
            "The application's writes of values over {limit} bytes to those tables will fail \
             (error 7139) unless the server option 'max text repl size' is set to -1."
        );
    }
    Ok(())
}

async fn enable_cdc(connection: &mut Connection) -> Result<()> {
    // Azure SQL Database refuses even to name another database.
    if engine_edition(connection).await? != AZURE_SQL_DATABASE {
        for procedure in MANAGED_PROCEDURES {
            if connection
                .row("SELECT OBJECT_ID(@P1)", &[&procedure])
                .await?
                .optional::<i32>(0)?
                .is_some()
            {
                let database = connection.database.clone();
                return connection
                    .rows(&format!("EXEC {procedure} @P1"), &[&database])
                    .await
                    .map(drop);
            }
        }
    }
    connection.batch("EXEC sys.sp_cdc_enable_db").await
}
