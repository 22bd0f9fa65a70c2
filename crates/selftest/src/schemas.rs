//! Creates and drops the scratch schemas. A signal cuts neither short.

use piste_databases::{Database, SqlSession};
use piste_model::{Result, TableName};
use piste_ops::output::block_on;

use crate::context::Context;

/// Creates all of them, or none.
pub(crate) fn create(context: &Context) -> Result<()> {
    let database = context.database()?;
    let created = in_session(database, async |session| {
        for schema in context.schemas() {
            session.query(&format!("CREATE SCHEMA {}", database.quote_name(&schema))).await?;
        }
        Ok(())
    });
    let Err(error) = created else { return Ok(()) };
    if let Err(error) = drop_all(context) {
        tracing::warn!("a scratch schema may be left: {error}");
    }
    let advice = format!("Run {}", grant_sql(database));
    Err(error.context("cannot create a scratch schema").config_advice(advice))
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
            let role = settings.role.as_deref().map_or("<role>".to_owned(), quote);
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
