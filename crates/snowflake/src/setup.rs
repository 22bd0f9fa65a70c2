//! Creates, checks and removes piste's own objects in a target database.

use piste_connector::{IfExists, PrepareMode, UNPREPARED, exceptions_table};
use piste_home::{Naming, Snowflake};
use piste_model::{Error, ErrorScope, Result};

use crate::client::SnowflakeSession;
use crate::names::{ObjectNames, PREPARE_ADVICE, own_schema, own_stage, quote_setting};
use crate::sql::identifier;
use crate::statements::TableSql;
use crate::target::SnowflakeTarget;
use crate::{schemas, stage};

/// Stands for the role in SQL for an operator, if the settings name none.
pub(crate) const ROLE_PLACEHOLDER: &str = "<role>";
/// What an apply's role needs on the table of exceptions. It describes the table before it writes.
const EXCEPTIONS_PRIVILEGES: &str = "SELECT, INSERT";

/// An object that all applies of a database share.
struct SharedObject {
    /// Its type in SQL, such as `STAGE`.
    keyword: &'static str,
    name: String,
    create: String,
    /// What holds it, in words for a message.
    container: &'static str,
    /// What an apply's role needs on it.
    privileges: &'static str,
}

/// Names for objects that belong to no one apply, so its id and its capture play no part.
fn shared_names(database: &str) -> ObjectNames {
    ObjectNames::new(database, 0, "", Naming::Fold)
}

/// The schema, stage and table of exceptions, in the order in which they are created.
fn shared_objects(database: &str) -> [SharedObject; 3] {
    let schema = own_schema(database);
    let stage = own_stage(database);
    let exceptions = exceptions_table::<SnowflakeTarget>();
    let names = shared_names(database);
    let exceptions = TableSql::new(&names, &exceptions);
    [
        SharedObject {
            keyword: "SCHEMA",
            create: format!("CREATE SCHEMA IF NOT EXISTS {schema}"),
            name: schema,
            container: "the database",
            privileges: "USAGE, CREATE TABLE",
        },
        SharedObject {
            keyword: "STAGE",
            create: stage::create_sql(database),
            name: stage,
            container: "schema PISTE",
            privileges: "READ, WRITE",
        },
        SharedObject {
            keyword: "TABLE",
            create: exceptions.create_target(IfExists::Keep),
            name: exceptions.target,
            container: "schema PISTE",
            privileges: EXCEPTIONS_PRIVILEGES,
        },
    ]
}

/// Creates those of piste's objects that are missing, and returns what it did. For a script
/// it does not connect, and returns the SQL for an administrator to run.
pub async fn prepare_target(settings: &Snowflake, mode: PrepareMode) -> Result<Vec<String>> {
    if mode == PrepareMode::Script {
        let warehouse = settings.warehouse.as_deref();
        return Ok(setup_script(&settings.database, warehouse, settings.role.as_deref()));
    }
    let session = SnowflakeSession::login(settings).await?;
    let actions = create_missing_objects(&session, &settings.database).await;
    session.close().await;
    actions
}

/// The SQL that creates piste's objects and lets an apply's role use them.
pub(crate) fn setup_script(
    database: &str,
    warehouse: Option<&str>,
    role: Option<&str>,
) -> Vec<String> {
    let role = role.map_or(ROLE_PLACEHOLDER.to_owned(), quote_setting);
    let mut script = Vec::new();
    script.push(format!("GRANT USAGE ON DATABASE {} TO ROLE {role};", quote_setting(database)));
    let grant_warehouse = |name: &str| format!("GRANT USAGE ON WAREHOUSE {name} TO ROLE {role};");
    script.push(match warehouse {
        Some(warehouse) => grant_warehouse(&quote_setting(warehouse)),
        None => format!("-- For the user's default warehouse: {}", grant_warehouse("<warehouse>")),
    });
    for SharedObject { keyword, name, create, privileges, .. } in shared_objects(database) {
        script.push(format!("{create};"));
        script.push(format!("GRANT {privileges} ON {keyword} {name} TO ROLE {role};"));
    }
    script.push(format!("{};", stage::set_format_sql(database)));
    for (purpose, grant) in further_grants(&role) {
        script.push(format!("-- For {purpose}: {grant}"));
    }
    script
}

/// The grants on objects whose names only the operator knows, each with what it is for.
fn further_grants(role: &str) -> [(&'static str, String); 5] {
    let grant = |what: &str| format!("GRANT {what} TO ROLE {role};");
    [
        ("each target schema", grant("USAGE, CREATE TABLE ON SCHEMA <schema>")),
        ("each table that exists already", grant_writing_sql("<table>", role)),
        ("each table that exists already, to follow DDL too", grant_ownership_sql("<table>", role)),
        (
            "each schema of a merge controller",
            grant(
                "USAGE, CREATE TABLE, CREATE STREAM, CREATE VIEW, CREATE TASK ON SCHEMA <schema>",
            ),
        ),
        ("a merge controller", grant("EXECUTE TASK ON ACCOUNT")),
    ]
}

/// The SQL that lets a role write a table which it does not own.
pub(crate) fn grant_writing_sql(table: &str, role: &str) -> String {
    format!("GRANT SELECT, INSERT, UPDATE, DELETE, TRUNCATE ON TABLE {table} TO ROLE {role};")
}

/// The SQL that makes a role the owner of a table, and leaves other roles their privileges.
pub(crate) fn grant_ownership_sql(table: &str, role: &str) -> String {
    format!("GRANT OWNERSHIP ON TABLE {table} TO ROLE {role} COPY CURRENT GRANTS;")
}

async fn create_missing_objects(session: &SnowflakeSession, database: &str) -> Result<Vec<String>> {
    let mut actions = Vec::new();
    for SharedObject { keyword, name, create, container, .. } in shared_objects(database) {
        // Looking first means that a role that only repeats this needs no right to create.
        if session.query_if_exists(&format!("DESCRIBE {keyword} {name}")).await?.is_some() {
            continue;
        }
        session.execute(&create).await.map_err(|error| {
            error.config_advice(format!("Grant this role CREATE {keyword} on {container}"))
        })?;
        actions.push(format!("created {} {name}", keyword.to_lowercase()));
    }
    actions.extend(set_stage_format(session, database).await?);
    Ok(actions)
}

/// Gives the stage of an earlier release its file format, and says so. It works without one too.
async fn set_stage_format(session: &SnowflakeSession, database: &str) -> Result<Option<String>> {
    if stage::has_format(session, database).await? != Some(false) {
        return Ok(None);
    }
    let alter = stage::set_format_sql(database);
    match session.execute(&alter).await {
        Ok(()) => Ok(Some(format!("set the file format of stage {}", own_stage(database)))),
        Err(error) if error.is_transient() => Err(error),
        Err(error) => {
            tracing::warn!("{}", error.advice(format!("Have the stage's owner run {alter};")));
            Ok(None)
        }
    }
}

/// Drops what piste has made in schema PISTE, and returns the statements that it ran. The schema
/// stays, since dropping it would take everything else in it too.
pub async fn remove_target(settings: &Snowflake) -> Result<Vec<String>> {
    let session = SnowflakeSession::login(settings).await?;
    let statements = drop_own_objects(&session, &settings.database).await;
    session.close().await;
    statements
}

async fn drop_own_objects(session: &SnowflakeSession, database: &str) -> Result<Vec<String>> {
    let schema = own_schema(database);
    let show = format!("SHOW TABLES IN SCHEMA {schema}");
    let Some(tables) = session.query_if_exists(&show).await? else { return Ok(Vec::new()) };

    let mut statements = Vec::new();
    for name in tables.rows().filter_map(|row| row.get("name")) {
        if name.starts_with("APPLY_") || name == "EXCEPTIONS" || name == "MERGE_STATISTICS" {
            statements.push(format!("DROP TABLE {schema}.{}", identifier(name)));
        }
    }
    statements.push(format!("DROP STAGE IF EXISTS {}", own_stage(database)));
    for statement in &statements {
        session.execute(statement).await?;
    }
    Ok(statements)
}

/// Lists all that keeps an apply from starting, and from creating tables in these schemas.
pub async fn check_target(settings: &Snowflake, schemas: &[&str]) -> Result<Vec<Error>> {
    let session = SnowflakeSession::login(settings).await?;
    let problems = find_problems(&session, settings, schemas).await;
    session.close().await;
    problems
}

async fn find_problems(
    session: &SnowflakeSession,
    settings: &Snowflake,
    schemas: &[&str],
) -> Result<Vec<Error>> {
    let stage = format!("DESCRIBE STAGE {}", own_stage(&settings.database));
    if session.query_if_exists(&stage).await?.is_none() {
        let problem = format!(
            "STAGE {} does not exist, or this role may not use it",
            own_stage(&settings.database)
        );
        return Ok(vec![Error::config(problem).advice(PREPARE_ADVICE).with_code(UNPREPARED)]);
    }
    let role = settings.role.as_deref().unwrap_or(ROLE_PLACEHOLDER);
    let exceptions = check_exceptions_table(session, &settings.database, role).await;
    let mut problems = Vec::from_iter(exceptions.err());
    problems.extend(schemas::check(session, settings, schemas).await?);
    Ok(problems)
}

/// Fails if an apply could not describe the table of exceptions, and would stop at its first one.
/// It only warns where an apply has run already, since that one works until then.
async fn check_exceptions_table(
    session: &SnowflakeSession,
    database: &str,
    role: &str,
) -> Result<()> {
    let table = shared_names(database).table(&exceptions_table::<SnowflakeTarget>().name);
    let grant = format!("GRANT {EXCEPTIONS_PRIVILEGES} ON TABLE {table} TO ROLE {role};");
    let problem = match session.query_if_exists(&format!("DESCRIBE TABLE {table}")).await {
        Ok(Some(_)) => return Ok(()),
        Ok(None) => Error::config(format!("{table} does not exist, or this role may not use it"))
            .advice(format!("Run piste prepare database=target, or {grant}")),
        Err(error) if error.scope == ErrorScope::Privilege => {
            error.context(format!("cannot describe {table}")).advice(format!("Run {grant}"))
        }
        Err(error) => return Err(error),
    };
    if !has_checkpoints(session, database).await? {
        return Err(problem);
    }
    tracing::warn!("{}", problem.context("an apply will stop at its first exception"));
    Ok(())
}

/// Whether this role sees the checkpoint table of any apply.
async fn has_checkpoints(session: &SnowflakeSession, database: &str) -> Result<bool> {
    let show = format!("SHOW TABLES LIKE 'APPLY_%' IN SCHEMA {}", own_schema(database));
    let tables = session.query_if_exists(&show).await?;
    Ok(tables.is_some_and(|tables| tables.rows().len() > 0))
}
