//! The source: a publication and a slot, both named after the trail.

mod adoption;
mod currency;
mod decoder;
mod fields;
mod following;
mod history;
mod key_order;
mod listing;
mod load;
mod monitor;
mod overlap;
pub(crate) mod publication;
mod schema;
mod shared;
pub(crate) mod slot;
mod source_state;
mod stream;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use chrono::Utc;
use piste_connector::{
    Confirmed, Continuity, Event, FollowedTable, Health, Inspection, ReadPosition, Source,
    TableToCapture,
};
use piste_home::{CaptureConfig, Host};
use piste_model::{Error, ErrorScope, Position, Result, SourcePoint, TableName};
use tokio::task::JoinSet;
use uuid::Uuid;

use self::listing::PostgresCatalog;
use self::load::TableLoader;
use self::publication::Publication;
use self::shared::Shared;
use self::slot::Slot;
use self::stream::Stream;
use crate::check::{all_at_once, server_problems, version_problem};
use crate::client::{Client, Purpose};
use crate::install::Trigger;
use crate::sql;

/// The prefix of the logical messages that carry marks and origins.
pub(crate) const MESSAGES: &str = "piste";

/// A position is the place in the log before which every commit that it covers starts.
fn position(lsn: u64) -> Position {
    Position(lsn.to_be_bytes().to_vec())
}

fn lsn(position: &Position) -> Result<u64> {
    position.0[..]
        .try_into()
        .map(u64::from_be_bytes)
        .map_err(|_| Error::config(format!("{position} is no PostgreSQL position")))
}

fn lsn_text(position: &Position) -> Result<String> {
    lsn(position).map(|lsn| format!("{:X}/{:X}", lsn >> 32, lsn as u32))
}

fn parse_lsn(text: &str) -> Result<Position> {
    text.parse().map_err(Error::data)
}

/// The name of a trail's slot and publication.
pub fn slot_name(trail: Uuid) -> String {
    format!("piste_{}", trail.simple())
}

async fn commit_watermark(client: &mut Client, watermark: Uuid) -> Result<()> {
    client
        .run(&format!(
            "SELECT pg_logical_emit_message(true, '{MESSAGES}', '{{\"mark\":\"{watermark}\"}}'::text)"
        ))
        .await
}

/// Why the server can no longer continue the trail, as far as that shows without reading its log.
pub(crate) async fn visible_gap(
    client: &mut Client,
    trail: Uuid,
    position: &ReadPosition,
) -> Result<Option<String>> {
    let publication = Publication { name: slot_name(trail) };
    Ok(history::check(client, &publication, position).await?.err())
}

/// A source's hosts, and what one connection to them has to tell the next.
#[derive(Clone)]
pub struct PostgresServer {
    host: Host,
    /// The commit of a transaction that the server has failed to send as text.
    unreadable: Arc<Mutex<Option<Position>>>,
}

impl PostgresServer {
    pub fn new(host: &Host) -> Self {
        Self { host: host.clone(), unreadable: Arc::default() }
    }

    fn unreadable(&self) -> Option<Position> {
        self.unreadable.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn set_unreadable(&self, commit: Option<Position>) {
        *self.unreadable.lock().unwrap_or_else(PoisonError::into_inner) = commit;
    }
}

pub struct PostgresSource {
    server: PostgresServer,
    shared: Arc<Shared>,
    trail: Uuid,
    client: Client,
    stream: Option<Stream>,
    monitor: JoinSet<()>,
    /// What `piste.trails` says.
    noted_change: Option<Position>,
}

impl PostgresSource {
    pub async fn connect(
        server: &PostgresServer,
        config: &CaptureConfig,
        trail: Uuid,
    ) -> Result<Self> {
        let client = Client::connect(&server.host, "piste", Purpose::Query).await?;
        version_problem(&client).map_or(Ok(()), Err)?;
        if client.is_standby {
            // It may be about to be promoted.
            return Err(Error::transient(format!(
                "{}:{} is a standby, and a capture reads the primary. List every host in server, and piste finds it",
                client.host.server, client.host.port
            )));
        }
        let publication = Publication { name: slot_name(trail) };
        Ok(Self {
            server: server.clone(),
            shared: Arc::new(Shared::new(config, client.host.clone(), publication)),
            trail,
            client,
            stream: None,
            monitor: JoinSet::new(),
            noted_change: None,
        })
    }

    /// Checks that the slot has all changes after `at`, and returns where to go on.
    async fn start_at(&mut self, at: &Position) -> Result<Position> {
        let publication = &self.shared.publication;
        let slot = Slot::named(&mut self.client, &publication.name).await?;
        let confirmed = slot.map(|slot| slot.position()).transpose()?.and_then(Result::ok);
        let confirmed = confirmed.ok_or_else(|| {
            Error::config("PostgreSQL keeps no changes from before a capture's own slot, so it cannot start at a position. Use startlsn=now")
        })?;
        // The slot is confirmed past the trail's last change only once that is noted.
        if history::had_change_after(&mut self.client, publication, at).await? {
            return Err(Error::data(format!(
                "the source no longer has all changes after {at}: the lost trail held some that no target got"
            )));
        }
        if let Some(doubt) = history::doubt_without_trail(&mut self.client, publication).await? {
            return Err(Error::data(doubt));
        }
        Ok(confirmed.max(at.clone()))
    }

    /// Makes a new slot, and returns its position.
    async fn start_now(&mut self) -> Result<Position> {
        let (shared, client) = (&self.shared, &mut self.client);
        let name = &shared.publication.name;
        self.stream = None;
        self.server.set_unreadable(None);
        shared.with(|state| state.notes = None);
        slot::drop(client, name).await?;
        let mut problems = server_problems(client, 1).await?;
        if !client.is_true("SELECT EXISTS (SELECT FROM pg_tables WHERE schemaname = 'piste' AND tablename = 'trails')").await? {
            problems.push(Error::config("the database lacks piste's tables. Run piste prepare database=source"));
        }
        all_at_once(problems)?;
        // Nothing is left behind for a server that cannot be streamed from.
        Client::connect(&shared.host, "piste", Purpose::Replication).await?;
        // Decoding looks the publication up as of each change, so it must be older than the slot.
        shared.publication.ensure(client).await?;
        monitor::look(shared, client).await?;
        client.run(&format!("DELETE FROM piste.trails WHERE trail = '{}'", self.trail)).await?;
        let tell = async |reason| {
            tracing::warn!("the new replication slot waits for {reason}");
            Ok(())
        };
        let words = format!("{name} LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        Ok(slot::create(&shared.host, &words, client, tell).await?.position)
    }
}

#[async_trait]
impl Source for PostgresSource {
    type Catalog = PostgresCatalog;
    type Loader = TableLoader;

    async fn start(&mut self, at: Option<&Position>) -> Result<(String, SourcePoint)> {
        let position = match at {
            Some(at) => self.start_at(at).await?,
            None => self.start_now().await?,
        };
        let identity = history::identity(&mut self.client).await?;
        Ok((identity, SourcePoint { position, time: Utc::now() }))
    }

    async fn objects_named(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, i64>> {
        let pair = |name: &TableName| {
            format!("({}::name, {}::name)", sql::literal(&name.schema), sql::literal(&name.table))
        };
        let sql = format!(
            "SELECT jsonb_build_array(jsonb_build_object('schema', nspname, 'table', relname), c.oid::int8)
             FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
             WHERE (nspname, relname) IN (VALUES {}) AND relkind IN ('r', 'p') AND NOT relispartition",
            sql::list(names.iter().map(pair))
        );
        Ok(self.client.json(&sql).await?.into_iter().collect())
    }

    async fn inspect(&mut self, tables: &[TableToCapture]) -> Result<Vec<Result<Inspection>>> {
        self.inspect_tables(tables).await
    }

    async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>> {
        self.adopt_tables(tables).await
    }

    async fn script(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>> {
        self.script_for(tables).await
    }

    async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        self.unpublish_others(tables).await
    }

    async fn remove(&mut self) -> Result<()> {
        let (client, name) = (&mut self.client, &self.shared.publication.name);
        self.stream = None;
        slot::drop(client, name).await?;
        let drop = format!("DROP PUBLICATION IF EXISTS {name};");
        let dropped = client.run(&drop).await;
        dropped.map_err(|error| error.config_advice(format!("Have a DBA run: {drop}")))?;
        if Trigger::of(client).await?.takes_registrations() {
            client
                .run(&format!(
                    "SELECT piste.register('{name}'::name, '{{}}'::text[], '{{}}'::text[])"
                ))
                .await?;
        }
        match client.run(&format!("DELETE FROM piste.trails WHERE trail = '{}'", self.trail)).await
        {
            Err(error) if error.scope == ErrorScope::Table => Ok(()),
            outcome => outcome,
        }
    }

    async fn follow(
        &mut self,
        from: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Continuity> {
        match &mut self.stream {
            Some(stream) => stream.decoder.follow(tables).map(|()| Continuity::default()),
            None => self.start_stream(from, tables).await,
        }
    }

    /// A server that shuts down waits until each sender's client has confirmed all that was sent.
    fn pause(&mut self) {
        self.stream = None;
    }

    fn notes(&self) -> serde_json::Value {
        self.shared.with(|state| serde_json::json!(state.notes))
    }

    async fn next(&mut self) -> Result<Event> {
        let stream =
            self.stream.as_mut().ok_or_else(|| Error::data("no table is being followed"))?;
        let held_back = self.shared.with(|state| state.held_back.clone());
        let event = stream.next(held_back).await;
        let commit = stream.decoder.open_commit().filter(|_| event.is_err()).cloned();
        event.map_err(|error| self.explain(error, commit.as_ref()))
    }

    async fn wait(&mut self) {
        match &mut self.stream {
            Some(stream) => stream.wait().await,
            None => std::future::pending().await,
        }
    }

    async fn confirm(
        &mut self,
        point: &Position,
        last_change: Option<&Position>,
    ) -> Result<Confirmed> {
        let mut confirmed = Confirmed::All;
        if let Some(last) = last_change.filter(|&last| self.noted_change.as_ref() != Some(last)) {
            let (trail, last_text) = (self.trail, lsn_text(last)?);
            self.client.run(&format!("INSERT INTO piste.trails VALUES ('{trail}', '{last_text}') ON CONFLICT (trail) DO UPDATE SET last_change = excluded.last_change WHERE trails.last_change < excluded.last_change")).await?;
            self.noted_change = Some(last.clone());
            confirmed = Confirmed::AllButOwnNote;
        }
        self.leave_unreadable(point).await?;
        if let Some(stream) = &self.stream {
            stream.confirm(lsn(point)?).await?;
        }
        Ok(confirmed)
    }

    async fn watermark(&mut self, watermark: Uuid) -> Result<()> {
        commit_watermark(&mut self.client, watermark).await
    }

    fn health(&self) -> Health {
        self.shared.with(|state| state.health.clone())
    }

    fn catalog(&self) -> PostgresCatalog {
        PostgresCatalog(self.shared.clone())
    }

    fn loader(&self) -> TableLoader {
        TableLoader::new(self.shared.host.clone())
    }
}
