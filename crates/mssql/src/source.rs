//! The source: polls CDC's change tables, and gives their rows in commit order.
//!
//! - `stream` is the loop. It reads one `window` of `commits` after another, a `page` of each
//!   change table at a time, and has the `guard` check for gaps before it hands anything on.
//! - The `examiner` finds DDL, from the catalogue, the `ddl_history` and a `table_diff`. `schema`
//!   turns that into schema changes.
//! - The `registry` creates and drops capture `instances`. That takes locks and waits for the
//!   capture `job`, so it runs in tasks beside the stream: `enabler`, `addition` and `releaser`.
//! - `load` reads whole tables.

mod added_columns;
mod addition;
mod commits;
mod context;
mod current_table;
mod ddl_history;
mod discovery;
mod enabler;
mod examiner;
mod fork;
mod guard;
mod instances;
mod job;
mod key_order;
mod listing;
mod load;
mod page;
mod polled_table;
mod reconnect;
mod registry;
mod releaser;
mod row_size;
mod schema;
mod source_state;
mod stream;
mod table_diff;
mod watermarks;
mod window;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use piste_connector::{
    Confirmed, Continuity, Event, FollowedTable, Health, Inspection, ReadPosition, Source,
    TableToCapture,
};
use piste_home::CaptureConfig;
use piste_model::{Error, Position, Result, SourcePoint, TableName};
use uuid::Uuid;

use self::context::SourceContext;
use self::current_table::CurrentTable;
use self::discovery::CdcCatalog;
use self::enabler::Enabler;
use self::fork::{Lineage, RecoveryFork};
use self::listing::{Entries, Presence};
use self::load::TableLoader;
use self::reconnect::Reconnects;
use self::registry::instances_if_readable;
use self::releaser::Releaser;
use self::source_state::SourceState;
use self::stream::ChangeStream;
use crate::catalog::{self, ObjectId};
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::server::Server;
use crate::{limits, readiness, sql, watermark_table};

/// The stream waits this long for tables that join it. Slower ones join at a later round.
const ENABLING_PATIENCE: Duration = Duration::from_secs(1);

/// A connection to a SQL Server source, on behalf of one trail.
pub struct CdcSource {
    context: Arc<SourceContext>,
    connection: Connection,
    enabler: Enabler,
    releaser: Releaser,
    /// `None` until the first `follow`.
    stream: Option<ChangeStream>,
    /// The recovery fork that the trail has on record.
    stored_fork: Option<Uuid>,
}

impl CdcSource {
    pub async fn connect(server: &Server, config: &CaptureConfig, trail: Uuid) -> Result<Self> {
        let context = Arc::new(SourceContext::new(server, config, trail));
        Ok(Self {
            connection: server.connect().await?,
            enabler: Enabler::new(context.clone()),
            releaser: Releaser::new(context.clone()),
            context,
            stream: None,
            stored_fork: None,
        })
    }

    /// Replaces the connection after an error that a retry may get past. Gives any other back.
    async fn reconnect(&mut self, error: Error, reconnects: &mut Reconnects) -> Result<()> {
        self.connection = reconnects.after(error, &self.context.server).await?;
        Ok(())
    }

    /// Reads each table's definition. One that is locked, gone or renamed has a transient error.
    async fn current_tables(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<CurrentTable>>> {
        let mut reconnects = Reconnects::default();
        loop {
            match read_current_tables(&mut self.connection, tables).await {
                Err(error) => self.reconnect(error, &mut reconnects).await?,
                outcome => return outcome,
            }
        }
    }

    /// Tells the registry what the trail reads. Returns whether that may have left an instance unused.
    fn set_followed(&mut self, tables: &[FollowedTable]) -> Result<bool> {
        let instances = tables.iter().map(|table| Ok(SourceState::of(table)?.instance));
        self.enabler.end_reservations();
        Ok(self.context.registry.set_followed(instances.collect::<Result<_>>()?))
    }
}

async fn read_current_tables(
    connection: &mut Connection,
    tables: &[TableToCapture],
) -> Result<Vec<Result<CurrentTable>>> {
    let ids: Vec<_> = tables.iter().map(|table| table.object as ObjectId).collect();
    let entries = Entries::read(connection, &ids).await?;
    let mut described = catalog::describe_unlocked(connection, &ids).await?;
    let current_table = |table: &TableToCapture| {
        let id = table.object as ObjectId;
        let name = &table.name;
        match (entries.presence(id), described.tables.remove(&id)) {
            (Presence::Present(entry), Some(definition)) if entry.name == *name => {
                Ok(CurrentTable::new(table, definition))
            }
            (presence, _) if presence == Presence::Locked || described.locked.contains(&id) => {
                Err(Error::transient(format!(
                    "{name} is locked by a transaction that creates or alters it"
                )))
            }
            _ => Err(Error::transient(format!("{name} was dropped or renamed meanwhile"))),
        }
    };
    Ok(tables.iter().map(current_table).collect())
}

#[async_trait]
impl Source for CdcSource {
    type Catalog = CdcCatalog;
    type Loader = TableLoader;

    const KEEP_ONLY_DISCARDS_CHANGES: bool = true;

    async fn start(&mut self, at: Option<&Position>) -> Result<(String, SourcePoint)> {
        self.stream = None;
        Error::all(limits::database_refusal(&mut self.connection).await?)?;
        let identity =
            RecoveryFork::read(&mut self.connection, self.context.capture_id).await?.identity();
        readiness::check_prepared(&mut self.connection).await?;
        let at = at.map(Lsn::from_position).transpose().map_err(Error::config)?;
        let point = commits::last_recorded(&mut self.connection, at).await?;
        Ok((identity, point))
    }

    async fn objects_named(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, i64>> {
        let mut reconnects = Reconnects::default();
        let entries = loop {
            match listing::all_entries(&mut self.connection, &HashMap::new()).await {
                Ok(entries) => break entries,
                Err(error) => self.reconnect(error, &mut reconnects).await?,
            }
        };
        let named = entries.into_iter().filter(|(_, entry)| names.contains(&entry.name));
        Ok(named.map(|(object, entry)| (entry.name, object.into())).collect())
    }

    async fn inspect(&mut self, tables: &[TableToCapture]) -> Result<Vec<Result<Inspection>>> {
        let currents = self.current_tables(tables).await?;
        let context = &self.context;
        let connection = &mut self.connection;
        Error::all(limits::database_refusal(connection).await?)?;
        let size_limit = context.unaccepted_size_limit(connection).await?;
        let instances =
            instances_if_readable(connection, &Vec::from_iter(currents.iter().flatten())).await?;
        let inspect = |current: CurrentTable| {
            if current.catalog.has_row_level_security {
                tracing::warn!(
                    "{} has row-level security: a load misses the rows that its filter hides \
                     from the capture's user",
                    current.table.name
                );
            }
            let existing = instances.of(current.object());
            Inspection {
                refusal: current.refusal(),
                side_effect: size_limit
                    .and_then(|limit| current.size_limit_problem(limit, existing)),
                risk: context.unaccepted_risk(&current, &current.table.columns),
                table: current.table,
                left_out: current.catalog.computed_columns,
            }
        };
        Ok(currents.into_iter().map(|current| current.map(inspect)).collect())
    }

    async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>> {
        let (read_through, patience) = match &self.stream {
            // To make room, the instance that the stream reads may be dropped.
            Some(stream) if tables.iter().any(|table| stream.awaits_columns(table.object)) => {
                (stream.position().position(), Duration::MAX)
            }
            Some(stream) => (stream.position().position(), ENABLING_PATIENCE),
            None => {
                (commits::last_recorded(&mut self.connection, None).await?.position, Duration::MAX)
            }
        };
        let currents = self.current_tables(tables).await?;
        let currents = currents.into_iter().map(|current| current.map(Arc::new)).collect();
        self.enabler.enable(tables, currents, &read_through, patience).await
    }

    async fn script(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>> {
        let currents =
            self.current_tables(tables).await?.into_iter().collect::<Result<Vec<_>>>()?;
        let user = sql::name(self.context.server.user());
        self.context.registry.script(&mut self.connection, &currents, &user).await
    }

    async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        self.set_followed(tables)?;
        let connection = &mut self.context.server.connect().await?;
        Error::all(self.context.registry.release_unused(connection).await?)
    }

    async fn start_to_keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        if self.set_followed(tables)? {
            self.releaser.request();
        }
        Ok(())
    }

    fn has_schema_work(&self) -> bool {
        self.enabler.is_busy()
            || self.releaser.is_busy()
            || self.stream.as_ref().is_some_and(ChangeStream::has_schema_work)
    }

    async fn remove(&mut self) -> Result<()> {
        self.keep_only(&[]).await
    }

    async fn follow(
        &mut self,
        from: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Continuity> {
        self.stored_fork = fork::known_fork(from);
        if let Some(stream) = &mut self.stream {
            stream.set_tables(tables)?;
            return Ok(Continuity::default());
        }
        let (stream, lineage) = ChangeStream::start(&self.context, from, tables).await?;
        self.stream = Some(stream);
        Ok(Continuity { restarted: lineage == Lineage::Continues, ..Continuity::default() })
    }

    /// There is nothing to stop: the server never waits for a client that polls.
    fn pause(&mut self) {}

    fn server_state(&self) -> serde_json::Value {
        let new_fork = self
            .stream
            .as_ref()
            .and_then(ChangeStream::fork)
            .filter(|&fork| Some(fork) != self.stored_fork);
        new_fork.map_or(serde_json::Value::Null, fork::server_state)
    }

    async fn next(&mut self) -> Result<Event> {
        match &mut self.stream {
            Some(stream) => stream.next().await,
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
        // A watermark that is committed twice does no harm.
        let mut reconnects = Reconnects::default();
        while let Err(error) =
            watermark_table::commit_watermark(&mut self.connection, watermark).await
        {
            self.reconnect(error, &mut reconnects).await?;
        }
        self.stream.iter_mut().for_each(ChangeStream::note_watermark);
        Ok(())
    }

    fn health(&self) -> Health {
        let Some(stream) = &self.stream else { return Health::default() };
        stream.health()
    }

    fn catalog(&self) -> CdcCatalog {
        CdcCatalog::new(self.context.server.clone())
    }

    fn loader(&self) -> TableLoader {
        TableLoader::new(self.context.server.clone())
    }
}
