//! What the `piste` command needs to prepare, check and remove a merge process, and to compare.

use piste_home::{Home, ProcessKind};
use piste_model::{Error, Result, TableName};
use piste_snowflake::parse_identifier;

use crate::catalog::Catalog;
use crate::connection::MergeConnection;
use crate::locked_registry::{LockedRegistry, RunMode};
use crate::manager::Manager;
use crate::names::{ObjectKind, SchemaName};
use crate::registry::Registry;

/// The privileges that the controller's role needs besides those of an apply, as SQL comments.
pub const GRANTS: &str = "\
    -- GRANT EXECUTE TASK ON ACCOUNT, and for each source and custom schema:\n\
    -- GRANT USAGE, CREATE TABLE, CREATE VIEW, CREATE STREAM, CREATE TASK. \
    The role must own the staging tables.";

/// Drops the tasks, views and streams of all sources. The tables stay.
pub async fn remove(home: &Home, id: u32) -> Result<()> {
    let registry = LockedRegistry::open(home, id, RunMode::Live)?;
    let mut sources = registry.source_names();
    sources.extend(registry.unlisted_source_names().cloned());
    if sources.is_empty() {
        return Ok(());
    }
    let connection = MergeConnection::open(home, id, RunMode::Live).await?;
    let mut manager = Manager::new(&connection, registry);
    let outcome = async {
        for source in &sources {
            manager.remove_source(source).await?;
        }
        Ok(())
    }
    .await;
    drop(manager);
    connection.close().await;
    outcome
}

/// Logs in, and returns an error for each registered source that this role cannot use.
pub async fn check(home: &Home, id: u32) -> Result<Vec<Error>> {
    let sources = Registry::read(home, id)?.sources;
    let connection = MergeConnection::open(home, id, RunMode::Live).await?;
    let catalog = Catalog::new(&connection.session);
    let mut problems = Vec::new();
    for source in sources {
        if let Err(problem) = catalog.require_source(&source.name).await {
            problems.push(problem);
        }
    }
    connection.close().await;
    Ok(problems)
}

/// Finds the view that some merge process keeps for a staging table. The names of both are as in
/// Snowflake's catalogue, and `dbname` is as in the settings.
pub fn view_of(home: &Home, dbname: &str, staging: &TableName) -> Result<Option<TableName>> {
    let source = SchemaName { database: parse_identifier(dbname), schema: staging.schema.clone() };
    let table = source.object(&staging.table);
    for process in home.processes()? {
        if process.kind != ProcessKind::Merge {
            continue;
        }
        let registry = Registry::read(home, process.id)?;
        if let Some(deployment) = registry.deployment(&table)
            && deployment.is_enabled(ObjectKind::View)
        {
            let view = deployment.object(ObjectKind::View);
            return Ok(Some(TableName::new(view.parent.schema, view.name)));
        }
    }
    Ok(None)
}
