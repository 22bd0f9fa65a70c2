//! Finds out, without changing anything, whether the self-test can run, and says what it will do.

use piste_databases::{Database, Role};
use piste_home::{Home, MSSQL, ProcessKind, SNOWFLAKE, Selection};
use piste_model::{Error, Result};

use crate::context::{Context, SCHEMA_PREFIX};
use crate::session::Session;
use crate::shared_tables::show_statistics_sql;

/// What the server was like before the self-test.
pub(crate) struct ServerState {
    pub(crate) version: String,
    /// Snowflake has the table to which every merge adds a row.
    pub(crate) has_merge_statistics: bool,
}

/// Fails if a capture in the user's home may replicate scratch tables to its targets.
pub(crate) fn refuse_if_replicated(context: &Context, home: &Home) -> Result<()> {
    let schema = context.schema();
    // Scratch tables have ordinary names, such as `text`, so any name in the schema counts.
    let reaches_schema = |selection: &Selection| {
        selection.include.iter().any(|mask| mask.matches_some_of(&schema))
            && !selection.exclude.iter().any(|mask| mask.matches_all_of(&schema))
    };
    for process in home.processes()? {
        if process.kind != ProcessKind::Capture {
            continue;
        }
        // One whose settings are incomplete cannot run.
        let Ok(capture) = home.capture_config(process.id) else { continue };
        let is_same_database =
            capture.connection.database_identity() == context.connection.database_identity();
        let has_masks = reaches_schema(&capture.dml) || reaches_schema(&capture.ddl);
        if is_same_database && has_masks {
            return Err(Error::config(format!(
                "{process} may replicate the self-test's scratch tables. Add {SCHEMA_PREFIX}%.% \
                 to its dmlexclude and ddlexclude and restart it, or test in another database"
            )));
        }
    }
    Ok(())
}

/// Fails if a second role is given, and the user cannot work in the database with it.
pub(crate) fn check_second_role(context: &Context) -> Result<()> {
    let Some(role) = &context.second_role else { return Ok(()) };
    if context.dbtype() != SNOWFLAKE {
        return Err(Error::usage("secondrole is for Snowflake only"));
    }
    Session::open_with_role(context, role).map_err(|error| error.context("secondrole"))?;
    Ok(())
}

/// Fails if the database is not prepared for its role, or the login lacks a privilege.
pub(crate) fn inspect_server(context: &Context) -> Result<ServerState> {
    let database = context.database()?;
    let mut problems = context.block_on(database.check(context.role, &[]))?;
    let mut session = Session::open(context)?;
    if let Database::SqlServer(host) = database {
        let name = database.quote_text(&database.quote_name(&host.database));
        let user = database.quote_name(&host.user);
        let (privilege, remedy) = match context.role {
            // Only a member of this role may enable CDC on a table.
            Role::Source => ("CONTROL", format!("ALTER ROLE db_owner ADD MEMBER {user};")),
            Role::Target => ("CREATE TABLE", format!("GRANT CREATE TABLE TO {user};")),
        };
        let query = format!("SELECT HAS_PERMS_BY_NAME({name}, N'DATABASE', N'{privilege}')");
        if session.value(&query)?.as_deref() != Some("1") {
            problems.push(Error::config(format!("the self-test needs a privilege: run {remedy}")));
        }
    }
    Error::all(problems)?;

    let version_query = match database {
        Database::SqlServer(_) => "SELECT CAST(SERVERPROPERTY('ProductVersion') AS nvarchar(128))",
        Database::Postgres(_) => "SELECT current_setting('server_version')",
        Database::Snowflake(_) => "SELECT CURRENT_VERSION()",
    };
    let version = session.value(version_query)?.unwrap_or_default();
    let has_merge_statistics = match database {
        Database::Snowflake(_) => !session.query(&show_statistics_sql())?.is_empty(),
        Database::SqlServer(_) | Database::Postgres(_) => false,
    };
    Ok(ServerState { version, has_merge_statistics })
}

/// Logs all that is about to be created.
pub(crate) fn announce(context: &Context) {
    let run_id = &context.run_id;
    let own_objects = match (context.role, context.dbtype()) {
        (Role::Source, MSSQL) => {
            "CDC capture instances for those tables, and rows in piste.instances and piste.marks"
                .to_owned()
        }
        (Role::Source, _) => "a replication slot, a publication, and rows in schema piste".into(),
        (Role::Target, SNOWFLAKE) => format!(
            "tables and staged files with SELFTEST_{} in their names in schema PISTE, and rows in \
             PISTE.EXCEPTIONS and PISTE.MERGE_STATISTICS, with the latter if it is missing. This \
             keeps the warehouse awake",
            run_id.to_uppercase()
        ),
        (Role::Target, _) => format!(
            "checkpoints and tables with selftest_{run_id} in their names in schema piste, and rows \
             in piste.exceptions"
        ),
    };
    let schemas: Vec<_> = context.schemas().iter().map(|name| format!("schema {name}")).collect();
    tracing::info!(
        "The self-test creates, and removes at its end: {} with scratch tables; {own_objects}. \
         Its own files are in {}.",
        schemas.join(" and "),
        context.folder.path().display()
    );
    if let Some(role) = &context.second_role {
        tracing::info!("Role {role} gets grants in those schemas, and on nothing else.");
    }
}
