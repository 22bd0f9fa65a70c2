//! A capture's connection to the simulated source.

use std::collections::{BTreeMap, VecDeque};
use std::sync::MutexGuard;

use async_trait::async_trait;
use piste_connector::{
    Catalog, CatalogFinding, Confirmed, Continuity, Event, FollowedTable, Health, Inspection,
    ListedTable, ReadPosition, Source, TableToCapture,
};
use piste_model::{Error, ErrorScope, OpaqueJson, Position, Result, SourcePoint, TableName};
use uuid::Uuid;

use super::database::{Content, SourceDatabase, SourceTable, lsn_of};
use super::stream::Stream;
use crate::world::{Shared, World};

/// A session in the database. The catalogue and the loads use such sessions too.
#[derive(Clone)]
pub(crate) struct SourceSession {
    pub(super) world: World,
    database: Shared<SourceDatabase>,
    restarts: u32,
}

impl SourceSession {
    fn database(&self) -> Result<MutexGuard<'_, SourceDatabase>> {
        let database = self.database.lock();
        if database.restarts != self.restarts {
            return Err(Error::transient("the connection to the source is lost"));
        }
        Ok(database)
    }

    /// One round trip.
    pub(super) async fn call<T>(&self, work: impl FnOnce(&mut SourceDatabase) -> T) -> Result<T> {
        self.world.delay().await;
        let answer = work(&mut *self.database()?);
        self.world.delay().await;
        Ok(answer)
    }
}

#[async_trait]
impl Catalog for SourceSession {
    async fn tables(&self, _known: &[FollowedTable]) -> Result<Vec<ListedTable>> {
        let listed = |table: &SourceTable| ListedTable {
            name: table.name.clone(),
            object: table.object,
            rows: table.rows.len() as u64,
            bytes: 0,
            schema_fingerprint: table.schema_fingerprint(),
            finding: CatalogFinding::Unchanged,
        };
        self.call(|database| database.tables().map(listed).collect()).await
    }
}

pub(crate) struct SourceConnection {
    session: SourceSession,
    /// `None` before `follow`, and after `pause`.
    stream: Option<Stream>,
}

impl SourceConnection {
    pub(crate) fn open(database: &Shared<SourceDatabase>) -> Self {
        let state = database.lock();
        let session = SourceSession {
            world: state.world.clone(),
            database: database.clone(),
            restarts: state.restarts,
        };
        Self { session, stream: None }
    }
}

/// The error of a capture whose trail another has gone past.
pub(crate) const STALE_CAPTURE: &str = "the source has been confirmed past this trail's end";

fn followed_table(database: &SourceDatabase, wanted: &TableToCapture) -> Result<FollowedTable> {
    let table = database.tables.get(&wanted.object).filter(|table| table.name == wanted.name);
    let table = table.ok_or_else(|| Error::transient(format!("{} is gone", wanted.name)))?;
    Ok(FollowedTable {
        table: table.definition(wanted.id),
        source_state: OpaqueJson::of(&database.last_lsn())?,
        schema_fingerprint: None,
    })
}

fn not_simulated<T>(what: &str) -> Result<T> {
    Err(Error::config(format!("the capture loop has no use for {what}")))
}

#[async_trait]
impl Source for SourceConnection {
    type Catalog = SourceSession;
    type Loader = SourceSession;

    async fn start(&mut self, _at: Option<&Position>) -> Result<(String, SourcePoint)> {
        let now = self.session.call(|database| database.log[database.last_lsn()].point.clone());
        Ok(("simulated".into(), now.await?))
    }

    async fn objects_named(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, i64>> {
        let find = |database: &mut SourceDatabase| {
            let named = database.tables().filter(|table| names.contains(&table.name));
            named.map(|table| (table.name.clone(), table.object)).collect()
        };
        self.session.call(find).await
    }

    async fn inspect(&mut self, tables: &[TableToCapture]) -> Result<Vec<Result<Inspection>>> {
        let inspection = |FollowedTable { table, .. }| Inspection {
            table,
            left_out: Vec::new(),
            refusal: None,
            side_effect: None,
            risk: None,
        };
        let followed_table = self.enable_capture(tables).await?;
        Ok(followed_table.into_iter().map(|table| table.map(inspection)).collect())
    }

    /// The log has every table's changes, so this only reads the definitions.
    async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>> {
        self.session
            .call(|database| tables.iter().map(|new| followed_table(database, new)).collect())
            .await
    }

    async fn script(&mut self, _tables: &[TableToCapture]) -> Result<Vec<String>> {
        not_simulated("a script")
    }

    async fn keep_only(&mut self, _tables: &[FollowedTable]) -> Result<()> {
        self.session.call(|_| ()).await
    }

    async fn remove(&mut self) -> Result<()> {
        not_simulated("a removal")
    }

    async fn follow(
        &mut self,
        from: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Continuity> {
        let facts =
            |database: &mut SourceDatabase| (database.confirmed, database.has_standby_capture);
        let (confirmed, has_standby_capture) = self.session.call(facts).await?;
        let followed = tables.iter().map(|table| (table.table.object, table.clone())).collect();
        if let Some(stream) = &mut self.stream {
            stream.followed = followed;
            return Ok(Continuity::default());
        }
        let lsn = lsn_of(&from.point.position);
        if lsn < confirmed && has_standby_capture {
            // If the store's own trail ends there, the gap is stored and no target converges.
            return Err(Error::data(STALE_CAPTURE).within(ErrorScope::Gap));
        }
        if lsn < confirmed {
            self.session.world.violate(format!(
                "the capture has confirmed commit {confirmed}, and its trail ends at {lsn}"
            ));
        }
        self.stream = Some(Stream { lsn, followed, events: VecDeque::new() });
        Ok(Continuity::default())
    }

    fn pause(&mut self) {
        self.stream = None;
    }

    fn server_state(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    async fn next(&mut self) -> Result<Event> {
        let Some(stream) = &mut self.stream else {
            return not_simulated("a stream that it does not follow");
        };
        self.session.world.delay().await;
        let database = self.session.database()?;
        if stream.events.is_empty() && stream.lsn < database.last_lsn() {
            stream.read(&database);
        }
        Ok(stream.events.pop_front().unwrap_or(Event::Idle { trouble: None }))
    }

    async fn wait(&mut self) {
        let read = self.stream.as_ref().map(|stream| stream.lsn);
        let has_committed = match self.session.database() {
            Ok(database) if read == Some(database.last_lsn()) => database.has_committed.clone(),
            _ => return,
        };
        has_committed.notified().await;
    }

    async fn confirm(&mut self, point: &Position, _last: Option<&Position>) -> Result<Confirmed> {
        let confirm = |database: &mut SourceDatabase| {
            database.confirmed = database.confirmed.max(lsn_of(point));
            Confirmed::All
        };
        self.session.call(confirm).await
    }

    async fn watermark(&mut self, watermark: Uuid) -> Result<()> {
        self.session.call(|database| database.commit(Content::Watermark(watermark))).await
    }

    fn health(&self) -> Health {
        Health::default()
    }

    fn catalog(&self) -> SourceSession {
        self.session.clone()
    }

    fn loader(&self) -> SourceSession {
        self.session.clone()
    }
}
