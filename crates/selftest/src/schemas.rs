//! Creates and drops the scratch schemas. A signal cuts neither short.

use piste_databases::{Database, SqlSession};
use piste_home::Snowflake;
use piste_model::{Result, TableName};
use piste_ops::output::block_on;
use piste_snowflake::sql::identifier;

use crate::context::Context;

/// Creates all of them, or none. On Snowflake it also fails if the role may not run tasks there.
pub(crate) fn create(context: &Context) -> Result<()> {
    let database = context.database()?;
    let created = in_session(database, async |session| {
        for schema in context.schemas() {
            let create = format!("CREATE SCHEMA {}", database.quote_name(&schema));
            session.query(&create).await.map_err(|error| {
                let advice = format!("Run {}", grant_sql(database));
                error.context("cannot create a scratch schema").config_advice(advice)
            })?;
        }
        match database {
            Database::Snowflake(settings) => check_may_run_tasks(context, settings, session).await,
            Database::SqlServer(_) | Database::Postgres(_) => Ok(()),
        }
    });
    let Err(error) = created else { return Ok(()) };
    if let Err(error) = drop_all(context) {
        tracing::warn!("a scratch schema may be left: {error}");
    }
    Err(error)
}

/// Resumes a task, for which Snowflake demands EXECUTE TASK. SHOW GRANTS would miss a privilege
/// that the role inherits. The task is dropped before it first runs.
async fn check_may_run_tasks(
    context: &Context,
    settings: &Snowflake,
    session: &mut SqlSession,
) -> Result<()> {
    let task = context.quoted_table("privilege_task")?;
    let current = session.query("SELECT CURRENT_WAREHOUSE()").await?;
    let warehouse = identifier(&current.into_iter().flatten().flatten().next().unwrap_or_default());
    let create =
        format!("CREATE TASK {task} WAREHOUSE = {warehouse} SCHEDULE = '60 MINUTES' AS SELECT 1");
    session.query(&create).await?;
    session.query(&format!("ALTER TASK {task} RESUME")).await.map_err(|error| {
        let advice = format!("Run GRANT EXECUTE TASK ON ACCOUNT TO ROLE {};", role_sql(settings));
        error.context("cannot run a task").config_advice(advice)
    })?;
    session.query(&format!("DROP TASK {task}")).await?;
    Ok(())
}

/// The login's role in a GRANT, or a placeholder if it is the user's default.
fn role_sql(settings: &Snowflake) -> String {
    let quote = |role| Database::Snowflake(settings).quote_name(role);
    settings.role.as_deref().map_or("<role>".to_owned(), quote)
}

/// The statement that lets this login create schemas.
fn grant_sql(database: Database<'_>) -> String {
    let quote = |name: &str| database.quote_name(name);
    match database {
        Database::SqlServer(host) => format!("GRANT CREATE SCHEMA TO {};", quote(&host.user)),
        Database::Postgres(host) => {
            format!("GRANT CREATE ON DATABASE {} TO {};", quote(&host.database), quote(&host.user))
        }
        Database::Snowflake(settings) => {
            let role = role_sql(settings);
            format!("GRANT CREATE SCHEMA ON DATABASE {} TO ROLE {role};", quote(&settings.database))
        }
    }
}

/// Drops those that exist, with all that is in them.
pub(crate) fn drop_all(context: &Context) -> Result<()> {
    let database = context.database()?;
    in_session(database, async |session| {
        for schema in context.schemas() {
            let name = database.quote_name(&schema);
            if let Database::SqlServer(_) = database {
                drop_sql_server_tables(database, session, &schema).await?;
                session.query(&format!("DROP SCHEMA IF EXISTS {name}")).await?;
            } else {
                session.query(&format!("DROP SCHEMA IF EXISTS {name} CASCADE")).await?;
            }
        }
        Ok(())
    })
}

/// SQL Server drops only a schema that is empty.
async fn drop_sql_server_tables(
    database: Database<'_>,
    session: &mut SqlSession,
    schema: &str,
) -> Result<()> {
    // Without the hint, anyone's open transaction with DDL would hold this up.
    let list = format!(
        "SELECT name FROM sys.objects WITH (NOLOCK) WHERE type = 'U' AND schema_id = SCHEMA_ID({})",
        database.quote_text(schema)
    );
    for table in session.query(&list).await?.into_iter().flatten().flatten() {
        let table = database.quote_table(&TableName::new(schema, table));
        session.query(&format!("DROP TABLE IF EXISTS {table}")).await?;
    }
    Ok(())
}

/// Logs in, does the work whatever signal comes, and logs out.
pub(crate) fn in_session(
    database: Database<'_>,
    work: impl AsyncFnOnce(&mut SqlSession) -> Result<()>,
) -> Result<()> {
    block_on(async {
        let mut session = database.open_session().await?;
        let outcome = work(&mut session).await;
        session.close().await;
        outcome
    })
}
