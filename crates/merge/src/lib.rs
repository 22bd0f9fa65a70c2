//! The merge controller: keeps a merge table, stream, view and task for each staging table.
//!
//! Staging is the record of truth. A stream that is lost, or whose table has changed shape, is
//! created anew over all of it: merging a row again changes nothing.

mod backups;
mod catalog;
mod controller;
mod definition;
mod deploy;
#[cfg(test)]
mod fixtures;
mod housekeeping;
mod merging;
mod names;
mod query;
mod registry;
mod schedule;
mod settings;
mod shape;
mod sources;
#[cfg(test)]
mod sql_tests;
mod staging;
mod tables;

pub use controller::run;
pub use definition::Definition;
pub use merging::Statistic;
pub use names::{ObjectKind, SourceName};
use piste_home::{Connection, Home, Process, ProcessKind};
use piste_model::{Error, Result, TableName};
use piste_snowflake::Session;
pub use registry::{Registry, Store};
pub use settings::Scope;

use crate::catalog::Catalog;

/// What the controller's role needs besides that of an apply.
pub const GRANTS: &str = "-- GRANT EXECUTE TASK ON ACCOUNT, and for each source and custom schema:
-- GRANT USAGE, CREATE TABLE, CREATE VIEW, CREATE STREAM, CREATE TASK. The role must own the staging tables.";

/// A login, and the registry under its lock.
pub struct Manager<'a> {
    link: &'a Link,
    catalog: Catalog<'a>,
    store: Store,
}

/// The connection of one merge process.
pub struct Link {
    session: Session,
    database: String,
    warehouse: String,
}

impl Link {
    pub async fn open(home: &Home, id: u32, rehearse: bool) -> Result<Self> {
        let Connection::Snowflake(settings) = home.connection(Process::merge(id))? else {
            return Err(Error::config("the merge controller needs dbtype=snowflake"));
        };
        let session = Session::login(&settings).await?;
        session.set_autocommit(true).await?;
        let warehouse = match &settings.warehouse {
            Some(name) => piste_snowflake::typed_name(name),
            None => value(&session, "CURRENT_WAREHOUSE()").await?.unwrap_or_default(),
        };
        let session = if rehearse { session.rehearsing() } else { session };
        Ok(Self { session, database: settings.database, warehouse })
    }

    pub fn manage(&self, store: Store) -> Manager<'_> {
        Manager { link: self, catalog: Catalog::new(&self.session), store }
    }

    /// Logs out. Returns the statements of a rehearsal.
    pub async fn close(self) -> Option<Vec<String>> {
        self.session.close().await;
        self.session.withheld().await
    }

    async fn run(&self, sql: impl AsRef<str>) -> Result<()> {
        self.session.run(sql.as_ref()).await.map(drop)
    }

    /// Snowflake's clock, in UTC.
    async fn now(&self) -> Result<chrono::NaiveDateTime> {
        let now = value(&self.session, &to_text("SYSDATE()")).await?;
        chrono::NaiveDateTime::parse_from_str(&now.unwrap_or_default(), "%F %T")
            .map_err(Error::transient)
    }
}

/// The one value of `SELECT selection`, which must be text or a whole number.
async fn value(session: &Session, selection: &str) -> Result<Option<String>> {
    Ok(session
        .run(&format!("SELECT {selection}"))
        .await?
        .into_cells()
        .into_iter()
        .flatten()
        .next()
        .flatten())
}

fn to_text(time: &str) -> String {
    format!("TO_CHAR({time}, 'YYYY-MM-DD HH24:MI:SS')")
}

/// Drops the tasks, views and streams of all sources. The tables stay.
pub async fn remove(home: &Home, id: u32) -> Result<()> {
    let store = Store::open(home, id, false)?;
    if store.registry.sources.is_empty() {
        return Ok(());
    }
    let link = Link::open(home, id, false).await?;
    let mut manager = link.manage(store);
    for source in manager.sources_in(None)? {
        manager.remove_source(&source).await?;
    }
    drop(manager);
    link.close().await;
    Ok(())
}

/// The registered sources that this login cannot use.
pub async fn check(home: &Home, id: u32) -> Result<Vec<Error>> {
    let (link, mut problems) = (Link::open(home, id, false).await?, Vec::new());
    for source in Registry::read(home, id)?.sources {
        problems.extend(Catalog::new(&link.session).require_schema(&source.name).await.err());
    }
    link.close().await;
    Ok(problems)
}

/// The view that some merge process keeps for a staging table. Names are as Snowflake has them.
pub fn view_of(home: &Home, dbname: &str, staging: &TableName) -> Result<Option<TableName>> {
    let table = SourceName {
        database: piste_snowflake::typed_name(dbname),
        schema: staging.schema.clone(),
    }
    .object(&staging.table);
    for process in
        home.processes()?.into_iter().filter(|process| process.kind == ProcessKind::Merge)
    {
        if let Some(deployed) = Registry::read(home, process.id)?
            .deployed(&table)
            .filter(|deployed| deployed.has(ObjectKind::View))
        {
            let view = deployed.object(ObjectKind::View);
            return Ok(Some(TableName::new(view.within.schema, view.name)));
        }
    }
    Ok(None)
}
