//! Readies a database to be a source or a target, or prints the SQL with which a DBA does so.

use piste_connector::{PrepareMode, exceptions_table};
use piste_model::{Error, Result};

use crate::cdc::{self, WATERMARK_INSTANCE};
use crate::connection::{Connection, LockTimeout};
use crate::limits::database_refusal;
use crate::readiness::SourceReadiness;
use crate::server::Server;
use crate::target::{SqlServerTarget, create_sql};
use crate::{schemas, sql};

/// On a managed server nobody is sysadmin, and the provider's procedure enables CDC instead.
const RDS_ENABLE_CDC: &str = "msdb.dbo.rds_cdc_enable_db";
const CLOUD_SQL_ENABLE_CDC: &str = "msdb.dbo.gcloudsql_cdc_enable_db";

const CREATE_SCHEMA: &str = "IF SCHEMA_ID(N'piste') IS NULL EXEC (N'CREATE SCHEMA piste');";
const NEEDS_DB_OWNER: &str = "This needs db_owner. script=1 prints the SQL for a DBA";
const NEEDS_SYSADMIN: &str = "This needs sysadmin on a server of your own, and db_owner on a managed \
                              one. script=1 prints the SQL for a DBA";

/// One step in preparing a source, after CDC is enabled for the database.
struct SourceStep {
    is_done: fn(&SourceReadiness) -> bool,
    /// What the step has done, for the operator.
    report: &'static str,
    /// Safe to repeat.
    sql: String,
}

/// Whether preparing a source turns ALLOW_SNAPSHOT_ISOLATION on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SnapshotIsolation {
    Allow,
    LeaveAsItIs,
}

/// One object that a target needs.
struct TargetStep {
    /// An expression that is NULL while the object is missing.
    id_sql: &'static str,
    /// What the step has done, for the operator.
    report: &'static str,
    /// Safe to repeat.
    sql: String,
}

/// Does what a source still lacks, and returns what that was. For a script, it only returns the
/// SQL.
pub async fn prepare_source(
    server: &Server,
    mode: PrepareMode,
    snapshots: SnapshotIsolation,
) -> Result<Vec<String>> {
    if mode == PrepareMode::Script {
        return Ok(source_script(&ScriptUser::of(server), snapshots));
    }
    let connection = &mut server.connect().await?;
    let readiness = SourceReadiness::read(connection).await?;
    Error::all(database_refusal(connection).await?)?;
    announce_side_effects(connection, &readiness, snapshots).await?;
    let mut reports = Vec::new();
    if !readiness.has_cdc {
        let enabled = enable_cdc(connection).await;
        enabled.map_err(|error| error.context("cannot enable CDC").advice(NEEDS_SYSADMIN))?;
        reports.push("enabled CDC on the database".to_owned());
    }
    for step in source_steps(server.database(), snapshots) {
        if !(step.is_done)(&readiness) {
            let done = connection.call_cdc_procedure(&step.sql, LockTimeout::Long).await;
            done.map_err(|error| error.advice(NEEDS_DB_OWNER))?;
            reports.push(step.report.to_owned());
        }
    }
    Ok(reports)
}

/// Does what a target still lacks, and returns what that was. For a script, it only returns the
/// SQL.
pub async fn prepare_target(server: &Server, mode: PrepareMode) -> Result<Vec<String>> {
    if mode == PrepareMode::Script {
        return Ok(target_script(&ScriptUser::of(server)));
    }
    let connection = &mut server.connect().await?;
    let mut reports = Vec::new();
    for step in target_steps() {
        let exists = connection.finds_id(&format!("SELECT {}", step.id_sql), &[]).await?;
        if !exists {
            let created = connection.batch(&step.sql).await;
            created.map_err(|error| error.config_advice(NEEDS_DB_OWNER))?;
            reports.push(step.report.to_owned());
        }
    }
    Ok(reports)
}

/// Says why the login cannot prepare a source that is not prepared, if it cannot.
pub async fn check_may_prepare_source(server: &Server) -> Result<Option<Error>> {
    let connection = &mut server.connect().await?;
    let roles = "SELECT IS_SRVROLEMEMBER(N'sysadmin'), IS_MEMBER(N'db_owner')";
    let roles = connection.row(roles, &[]).await?;
    let [is_sysadmin, is_owner] =
        [roles.optional::<i32>(0)?, roles.optional(1)?].map(|role| role == Some(1));
    let advice = if is_sysadmin {
        return Ok(None);
    } else if !SourceReadiness::read(connection).await?.has_cdc && !is_managed(connection).await? {
        NEEDS_SYSADMIN
    } else if is_owner {
        return Ok(None);
    } else {
        NEEDS_DB_OWNER
    };
    Ok(Some(Error::config(format!("{} may not enable CDC", server.user())).advice(advice)))
}

/// The same for a target.
pub async fn check_may_prepare_target(server: &Server) -> Result<Option<Error>> {
    let may_create = schemas::may_create(&mut server.connect().await?).await?;
    let refusal = || Error::config(format!("{} may not create piste's schema", server.user()));
    Ok((!may_create).then(|| refusal().advice(NEEDS_DB_OWNER)))
}

fn source_steps(database: &str, snapshots: SnapshotIsolation) -> Vec<SourceStep> {
    let instance_columns = "trail uniqueidentifier NOT NULL, \
                            capture_instance nvarchar(128) NOT NULL, \
                            PRIMARY KEY (trail, capture_instance)";
    let watermark_columns =
        "mark uniqueidentifier NOT NULL, apply_id bigint NOT NULL, PRIMARY KEY (mark, apply_id)";
    let capture_watermarks = format!(
        "IF NOT EXISTS (SELECT 1 FROM cdc.change_tables \
           WHERE capture_instance = N'{WATERMARK_INSTANCE}') \
         EXEC sys.sp_cdc_enable_table @source_schema = N'piste', @source_name = N'marks', \
           @role_name = NULL, @capture_instance = N'{WATERMARK_INSTANCE}', \
           @supports_net_changes = 0;"
    );
    let mut steps = Vec::new();
    if snapshots == SnapshotIsolation::Allow {
        steps.push(SourceStep {
            is_done: |readiness| readiness.allows_snapshots,
            report: "allowed snapshot isolation",
            sql: format!("ALTER DATABASE {} SET ALLOW_SNAPSHOT_ISOLATION ON;", sql::name(database)),
        });
    }
    steps.extend([
        SourceStep {
            is_done: |readiness| readiness.has_schema,
            report: "created schema piste",
            sql: CREATE_SCHEMA.to_owned(),
        },
        SourceStep {
            is_done: |readiness| readiness.has_instances_table,
            report: "created table piste.instances",
            sql: create_own_table_sql("instances", instance_columns),
        },
        SourceStep {
            is_done: |readiness| readiness.has_watermark_table,
            report: "created table piste.marks",
            sql: create_own_table_sql("marks", watermark_columns),
        },
        SourceStep {
            is_done: |readiness| readiness.watermark_table_has_cdc,
            report: "enabled CDC on piste.marks",
            sql: capture_watermarks,
        },
    ]);
    steps
}

fn target_steps() -> [TargetStep; 4] {
    let checkpoint_columns = "name nvarchar(100) NOT NULL PRIMARY KEY, \
                              format_version int NOT NULL, epoch bigint NOT NULL, \
                              commit_number bigint NOT NULL, state nvarchar(max) NULL";
    let disabled_columns =
        "table_id int NOT NULL, kind nvarchar(10) NOT NULL, name nvarchar(128) NOT NULL";
    [
        TargetStep {
            id_sql: "SCHEMA_ID(N'piste')",
            report: "created schema piste",
            sql: CREATE_SCHEMA.to_owned(),
        },
        TargetStep {
            id_sql: "OBJECT_ID(N'piste.checkpoints')",
            report: "created table piste.checkpoints",
            sql: create_own_table_sql("checkpoints", checkpoint_columns),
        },
        TargetStep {
            id_sql: "OBJECT_ID(N'piste.disabled')",
            report: "created table piste.disabled",
            sql: create_own_table_sql("disabled", disabled_columns),
        },
        TargetStep {
            id_sql: "OBJECT_ID(N'piste.exceptions')",
            report: "created table piste.exceptions",
            sql: format!("{};", create_sql(&exceptions_table::<SqlServerTarget>())),
        },
    ]
}

fn create_own_table_sql(table: &str, columns: &str) -> String {
    format!("IF OBJECT_ID(N'piste.{table}') IS NULL CREATE TABLE piste.{table} ({columns});")
}

/// Who a script gives rights to, and in which database.
struct ScriptUser<'a> {
    database: &'a str,
    name: &'a str,
    /// It is an identity in Microsoft Entra, and has no login.
    is_external: bool,
}

impl<'a> ScriptUser<'a> {
    fn of(server: &'a Server) -> Self {
        Self { database: server.database(), name: server.user(), is_external: server.uses_token() }
    }

    /// The lines with which a script starts, so that it prepares no other database.
    fn opening(&self) -> Vec<String> {
        let name = sql::name(self.name);
        let origin = if self.is_external {
            "FROM EXTERNAL PROVIDER".to_owned()
        } else {
            format!("FOR LOGIN {name}")
        };
        let create =
            format!("IF USER_ID({}) IS NULL CREATE USER {name} {origin};", sql::literal(self.name));
        vec![format!("USE {};", sql::name(self.database)), create]
    }
}

/// The SQL that prepares a source, and gives a user the rights to capture it.
fn source_script(user: &ScriptUser<'_>, snapshots: SnapshotIsolation) -> Vec<String> {
    let database = user.database;
    // A line break would end the comment.
    let database_literal = sql::literal(database).replace(['\r', '\n'], " ");
    let managed_servers = format!(
        "-- On RDS, run EXEC {RDS_ENABLE_CDC} {database_literal}; instead of the next line, \
         and on Cloud SQL {CLOUD_SQL_ENABLE_CDC}."
    );
    let enable = "IF NOT EXISTS (SELECT 1 FROM sys.databases \
                    WHERE name = DB_NAME() AND is_cdc_enabled = 1) \
                  EXEC sys.sp_cdc_enable_db;";
    let privileges = [
        "SELECT ON SCHEMA::cdc",
        "SELECT, INSERT, DELETE ON SCHEMA::piste",
        "VIEW DATABASE STATE",
        "VIEW DEFINITION",
        "UNMASK",
    ];
    let mut script = user.opening();
    let user = sql::name(user.name);
    script.extend([managed_servers, enable.to_owned()]);
    script.extend(source_steps(database, snapshots).into_iter().map(|step| step.sql));
    script.extend(privileges.map(|privilege| format!("GRANT {privilege} TO {user};")));
    let user = user.replace(['\r', '\n'], " ");
    script.push(format!(
        "-- Optional, to let piste see the jobs' interval and retention: \
         USE msdb; CREATE USER {user}; GRANT SELECT ON dbo.cdc_jobs TO {user};"
    ));
    script
}

/// The SQL that prepares a target, and gives a user the rights to apply to it.
fn target_script(user: &ScriptUser<'_>) -> Vec<String> {
    let mut script = user.opening();
    let user = sql::name(user.name);
    let privileges = "SELECT, INSERT, UPDATE, DELETE, ALTER";
    script.extend(target_steps().map(|step| step.sql));
    script.extend([
        format!("GRANT CREATE TABLE TO {user};"),
        format!("GRANT {privileges} ON SCHEMA::piste TO {user};"),
        format!("-- For each target schema: GRANT {privileges} ON SCHEMA::<schema> TO {user};"),
    ]);
    script
}

/// Logs what the application will notice, before anything is changed.
async fn announce_side_effects(
    connection: &mut Connection,
    readiness: &SourceReadiness,
    snapshots: SnapshotIsolation,
) -> Result<()> {
    if !readiness.allows_snapshots && snapshots == SnapshotIsolation::Allow {
        tracing::info!(
            "Snapshot isolation will be allowed, so that loads take no locks. Changed rows grow by \
             14 bytes and their old versions use tempdb. Turning it on waits for open transactions."
        );
    }
    tracing::info!(
        "A capture turns CDC on for the tables it selects. SQL Server then refuses TRUNCATE, \
         column renames and primary key changes on them, and keeps its log until the capture job \
         has read it. DDL on them needs db_ddladmin. Online index operations, online ALTER COLUMN \
         before SQL Server 2025, and WRITETEXT are not supported on them."
    );
    if let Some(limit) = cdc::value_size_limit(connection).await? {
        tracing::warn!(
            "The application's writes of values over {limit} bytes to those tables will fail \
             (error 7139) unless the server option 'max text repl size' is set to -1."
        );
    }
    Ok(())
}

/// The provider's procedure that enables CDC for a database, if the server has one.
async fn providers_procedure(connection: &mut Connection) -> Result<Option<&'static str>> {
    // Azure SQL Database refuses even to name another database.
    if !cdc::is_azure_sql_database(connection).await? {
        for procedure in [RDS_ENABLE_CDC, CLOUD_SQL_ENABLE_CDC] {
            if connection.finds_id("SELECT OBJECT_ID(@P1)", &[&procedure]).await? {
                return Ok(Some(procedure));
            }
        }
    }
    Ok(None)
}

/// Whether db_owner is enough to enable CDC.
async fn is_managed(connection: &mut Connection) -> Result<bool> {
    Ok(cdc::is_azure_sql_database(connection).await?
        || providers_procedure(connection).await?.is_some())
}

async fn enable_cdc(connection: &mut Connection) -> Result<()> {
    if let Some(procedure) = providers_procedure(connection).await? {
        let database = connection.database.clone();
        return connection.execute(&format!("EXEC {procedure} @P1"), &[&database]).await;
    }
    connection.call_cdc_procedure("EXEC sys.sp_cdc_enable_db", LockTimeout::Long).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn script_for_a_source() {
        let reader = ScriptUser { database: "shop", name: "reader", is_external: false };
        insta::assert_snapshot!(source_script(&reader, SnapshotIsolation::Allow).join("\n"));
    }

    #[test]
    fn script_for_a_target() {
        let writer = ScriptUser { database: "copy", name: "writer", is_external: true };
        insta::assert_snapshot!(target_script(&writer).join("\n"));
    }
}
