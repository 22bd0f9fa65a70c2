//! The source: polls CDC's change tables, and gives their rows in commit order.
//!
//! - `stream` is the loop. It reads one `window` of `commits` after another, a `page` of each
//!   change table at a time, and has the `guard` check for gaps before it hands anything on.
//! - `schema` turns DDL into schema changes, from the `ddl_history` and a `table_diff`.
//! - `registry` creates and drops capture `instances`.
//! - `load` reads whole tables.

mod added_columns;
mod commits;
mod current_table;
mod ddl_history;
mod guard;
mod instances;
mod job;
mod load;
mod page;
mod polled_table;
mod registry;
mod row_size;
mod schema;
mod source_state;
mod stream;
mod table_diff;
mod watermarks;
mod window;

use std::collections::BTreeMap;

use async_trait::async_trait;
use piste_connector::{
    Catalog, Confirmed, Continuity, Event, FollowedTable, Health, Inspection, ListedTable,
    ReadPosition, Source, TableToCapture,
};
use piste_home::CaptureConfig;
use piste_model::{Error, Position, Result, SourcePoint, TableName};
use tokio::sync::Mutex;
use uuid::Uuid;

use self::current_table::CurrentTable;
use self::load::TableLoader;
use self::registry::InstanceRegistry;
use self::stream::ChangeStream;
use crate::catalog::{self, ObjectId};
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::server::Server;
use crate::{cdc, readiness, sql, watermark_table};

/// A connection to a SQL Server source, on behalf of one trail.
pub struct CdcSource {
    server: Server,
    /// The id of the capture process, for the commands that messages suggest.
    capture_id: u32,
    trail: Uuid,
    /// The operator has accepted that CDC limits the size of the application's values.
    accepts_size_limit: bool,
    connection: Connection,
    /// `None` until the first `follow`.
    stream: Option<ChangeStream>,
}

impl CdcSource {
    pub async fn connect(server: &Server, config: &CaptureConfig, trail: Uuid) -> Result<Self> {
        let connection = server.connect().await?;
        Ok(Self {
            server: server.clone(),
            capture_id: config.id,
            trail,
            accepts_size_limit: config.accepts_size_limit,
            connection,
            stream: None,
        })
    }

    fn registry(&mut self) -> InstanceRegistry<'_> {
        InstanceRegistry { connection: &mut self.connection, trail: self.trail }
    }

    /// Reads each table's definition. One that is gone or renamed by now has a transient error.
    async fn current_tables(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<CurrentTable>>> {
        let listed = catalog::list_tables(&mut self.connection).await?;
        let ids: Vec<_> = tables.iter().map(|table| table.object as ObjectId).collect();
        let mut described = catalog::describe_tables(&mut self.connection, &ids).await?;
        let current_table = |table: &TableToCapture| {
            let has_same_name =
                listed.iter().any(|now| now.object == table.object && now.name == table.name);
            match described.remove(&(table.object as ObjectId)) {
                Some(entry) if has_same_name => Ok(CurrentTable::new(table, entry)),
                _ => {
                    let name = &table.name;
                    Err(Error::transient(format!("{name} was dropped or renamed meanwhile")))
                }
            }
        };
        Ok(tables.iter().map(current_table).collect())
    }
}

/// Lists a source's tables over a connection of its own.
pub struct CdcCatalog {
    server: Server,
    /// `None` at first, and after a listing that failed or was cancelled.
    idle_connection: Mutex<Option<Connection>>,
}

#[async_trait]
impl Catalog for CdcCatalog {
    async fn tables(&self, _: &[FollowedTable]) -> Result<Vec<ListedTable>> {
        let mut idle = self.idle_connection.lock().await;
        let mut connection = match idle.take() {
            Some(connection) => connection,
            None => self.server.connect().await?,
        };
        let tables = catalog::list_tables(&mut connection).await?;
        *idle = Some(connection);
        Ok(tables)
    }
}

#[async_trait]
impl Source for CdcSource {
    type Catalog = CdcCatalog;
    type Loader = TableLoader;

    async fn start(&mut self, at: Option<&Position>) -> Result<(String, SourcePoint)> {
        self.stream = None;
        let identity = guard::database_identity(&mut self.connection, self.capture_id).await?;
        readiness::check_prepared(&mut self.connection).await?;
        let at = at.map(Lsn::from_position).transpose().map_err(Error::config)?;
        let point = commits::last_recorded(&mut self.connection, at).await?;
        Ok((identity, point))
    }

    async fn objects_named(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, i64>> {
        let tables = catalog::list_tables(&mut self.connection).await?;
        let named = tables.into_iter().filter(|table| names.contains(&table.name));
        Ok(named.map(|table| (table.name, table.object)).collect())
    }

    async fn inspect(&mut self, tables: &[TableToCapture]) -> Result<Vec<Result<Inspection>>> {
        let size_limit = cdc::value_size_limit(&mut self.connection).await?;
        let unaccepted_limit = if self.accepts_size_limit { None } else { size_limit };
        let inspect = |current: CurrentTable| {
            if current.catalog.has_row_level_security {
                tracing::warn!(
                    "{} has row-level security: a load misses the rows that its filter hides \
                     from the capture's user",
                    current.table.name
                );
            }
            Inspection {
                refusal: current.refusal(),
                side_effect: unaccepted_limit.and_then(|limit| current.size_limit_problem(limit)),
                table: current.table,
                left_out: current.catalog.computed_columns,
            }
        };
        let current_tables = self.current_tables(tables).await?;
        Ok(current_tables.into_iter().map(|current| current.map(inspect)).collect())
    }

    async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>> {
        let read_through = match &self.stream {
            Some(stream) => stream.position().position(),
            None => commits::last_recorded(&mut self.connection, None).await?.position,
        };
        let current_tables = self.current_tables(tables).await?;
        self.registry().enable_capture(tables, current_tables, &read_through).await
    }

    async fn script(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>> {
        let current_tables = self.current_tables(tables).await?;
        let current_tables = current_tables.into_iter().collect::<Result<Vec<_>>>()?;
        let user = sql::name(self.server.user());
        self.registry().script(&current_tables, &user).await
    }

    async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        let mut needed = tables.to_vec();
        if let Some(stream) = &self.stream {
            needed.extend(stream.pending_definitions().cloned());
        }
        self.registry().keep_only(&needed).await
    }

    async fn remove(&mut self) -> Result<()> {
        self.registry().keep_only(&[]).await
    }

    async fn follow(
        &mut self,
        from: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Continuity> {
        if let Some(stream) = &mut self.stream {
            stream.set_tables(tables)?;
        } else {
            let connection = &mut self.connection;
            let stream =
                ChangeStream::start(connection, self.capture_id, self.trail, from, tables).await?;
            self.stream = Some(stream);
        }
        Ok(Continuity::default())
    }

    /// There is nothing to stop: the server never waits for a client that polls.
    fn pause(&mut self) {}

    fn server_state(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    async fn next(&mut self) -> Result<Event> {
        match &mut self.stream {
            Some(stream) => stream.next(&mut self.connection).await,
            None => Err(Error::internal("the source was read before it followed any table")),
        }
    }

    /// Never returns, since change tables can only be polled.
    async fn wait(&mut self) {
        std::future::pending().await
    }

    /// There is nothing to tell the server: CDC's cleanup goes by time alone.
    async fn confirm(&mut self, _: &Position, _: Option<&Position>) -> Result<Confirmed> {
        Ok(Confirmed::All)
    }

    async fn watermark(&mut self, watermark: Uuid) -> Result<()> {
        watermark_table::commit_watermark(&mut self.connection, watermark).await
    }

    fn health(&self) -> Health {
        let Some(stream) = &self.stream else { return Health::default() };
        stream.health()
    }

    fn catalog(&self) -> CdcCatalog {
        CdcCatalog { server: self.server.clone(), idle_connection: Mutex::default() }
    }

    fn loader(&self) -> TableLoader {
        TableLoader::new(self.server.clone())
    }
}
