//! The source: a publication and a replication slot, both named after the trail.
//!
//! `stream_start` and `history` prove that the server continues the trail. `stream` then reads the
//! slot, and `decoder` turns its messages into events. `switch` has a backlog read in rounds.
//! `enable` puts tables into the publication.
//! Beside the stream, on connections of their own, run `listing`, `load` and `monitor`.

mod currency;
mod ddl_event;
mod decoder;
mod enable;
mod feed;
mod fields;
pub(crate) mod history;
mod key_order;
mod listing;
mod load;
mod lsn;
mod messages;
mod monitor;
mod overlap;
pub(crate) mod publication;
mod round;
mod round_plan;
pub(crate) mod server;
mod shared;
pub(crate) mod slot;
mod slot_copy;
mod source_state;
pub(crate) mod standbys;
mod stream;
mod stream_start;
mod switch;
mod visibility;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use chrono::Utc;
use piste_connector::{
    Confirmed, Continuity, Event, FollowedTable, Health, Inspection, ReadPosition, Source,
    TableToCapture,
};
use piste_home::CaptureConfig;
use piste_model::{Error, ErrorScope, Position, Result, SourcePoint, TableName};
use tokio::task::JoinSet;
use uuid::Uuid;

use self::enable::CaptureEnabler;
use self::listing::PostgresCatalog;
use self::load::TableLoader;
pub(crate) use self::messages::MESSAGES;
use self::messages::commit_watermark;
use self::publication::Publication;
use self::server::PostgresServer;
use self::shared::SharedContext;
use self::slot::Slot;
use self::stream::ReplicationStream;
use self::stream_start::{StreamStarter, classify_stream_failure, continuity};
use self::switch::FeedSwitch;
use self::visibility::wait_until_visible;
use crate::client::{Client, Purpose};
use crate::event_trigger::TriggerState;
use crate::requirements::{check_version, fail_with_all, server_problems};
use crate::sql;

/// A connection to a PostgreSQL primary, on behalf of one trail.
pub struct PostgresSource {
    server: PostgresServer,
    shared: Arc<SharedContext>,
    trail: Uuid,
    /// For queries. The stream has a connection of its own.
    client: Client,
    stream: Option<ReplicationStream>,
    /// The monitor's task, once a stream has started.
    monitor: JoinSet<()>,
    /// The last change that this connection has written to `piste.trails`.
    noted_change: Option<Position>,
    /// The id of the last transaction with DDL that this connection has waited for.
    awaited_ddl_xid: Option<u32>,
}

impl PostgresSource {
    /// Connects to the primary among the server's hosts. It changes nothing there.
    pub async fn connect(
        server: &PostgresServer,
        config: &CaptureConfig,
        trail: Uuid,
    ) -> Result<Self> {
        let client = Client::connect(server.hosts(), "piste", Purpose::Query).await?;
        check_version(&client)?;
        if client.is_standby {
            // It may be about to be promoted.
            return Err(Error::transient(format!(
                "{}:{} is a standby, and a capture reads the primary. \
                 List every host in server, and piste finds it",
                client.host.server, client.host.port
            )));
        }
        let shared = SharedContext::new(config, client.host.clone(), Publication::of_trail(trail));
        Ok(Self {
            server: server.clone(),
            shared: Arc::new(shared),
            trail,
            client,
            stream: None,
            monitor: JoinSet::new(),
            noted_change: None,
            awaited_ddl_xid: None,
        })
    }

    /// Checks that the slot has all changes after `at`, and returns where to go on.
    async fn start_at(&mut self, at: &Position) -> Result<Position> {
        let client = &mut self.client;
        let publication = &self.shared.publication;
        let confirmed = match Slot::named(client, &publication.name).await? {
            Some(slot) => slot.confirmed_position()?.ok(),
            None => None,
        };
        let Some(confirmed) = confirmed else {
            return Err(Error::config(
                "PostgreSQL keeps no changes from before a capture's own slot, \
                 so it cannot start at a position. Use startlsn=now",
            ));
        };
        // The slot is confirmed past the trail's last change only once that is noted.
        if history::had_change_after(client, publication, at).await? {
            return Err(Error::data(format!(
                "the source no longer has all changes after {at}: \
                 the lost trail held some that no target got"
            )));
        }
        if let Some(doubt) = history::doubt_without_trail(client, publication).await? {
            return Err(Error::data(doubt));
        }
        Ok(confirmed.max(at.clone()))
    }

    /// Makes a new slot in place of any old one, and returns its position.
    async fn start_now(&mut self) -> Result<Position> {
        let shared = &self.shared;
        let client = &mut self.client;
        let name = &shared.publication.name;
        self.stream = None;
        self.server.set_unreadable_commit(None);
        shared.with(|state| state.server_state = None);
        slot::drop(client, name).await?;
        let mut problems = server_problems(client, 1).await?;
        let is_prepared = "SELECT EXISTS (SELECT FROM pg_tables \
                           WHERE schemaname = 'piste' AND tablename = 'trails')";
        if !client.is_true(is_prepared).await? {
            problems.push(Error::config(
                "the database lacks piste's tables. Run piste prepare database=source",
            ));
        }
        fail_with_all(problems)?;
        // Nothing is left behind for a server that cannot be streamed from.
        Client::connect(&shared.host, "piste", Purpose::Replication).await?;
        // Decoding looks the publication up as of each change, so it must be older than the slot.
        shared.publication.ensure(client).await?;
        monitor::check_server(shared, client).await?;
        history::forget_last_change(client, self.trail).await?;
        let report_wait = async |reason| {
            tracing::warn!("the new replication slot waits for {reason}");
            Ok(())
        };
        let arguments = format!("{name} LOGICAL pgoutput NOEXPORT_SNAPSHOT");
        let created = slot::create(&shared.host, &arguments, client, report_wait).await?;
        Ok(created.position)
    }

    /// Starts the stream and the monitor, once the server is proved to continue the trail.
    async fn start_stream(
        &mut self,
        trail: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Continuity> {
        let starter =
            StreamStarter { client: &mut self.client, shared: &self.shared, server: &self.server };
        let (stream, server_state) = starter.start(trail, tables).await?;
        self.stream = Some(stream);
        if trail.last_commit.is_none() {
            // It gives the next proof a transaction to look for.
            commit_watermark(&mut self.client, Uuid::new_v4()).await?;
        }
        let continuity = continuity(trail, &server_state, tables)?;
        self.shared.with(|state| state.server_state = Some(server_state));
        if self.monitor.is_empty() {
            self.monitor.spawn(monitor::run(self.shared.clone()));
        }
        Ok(continuity)
    }

    /// Once the trail has passed a transaction that could not be read, moves the slot past it too,
    /// and ends this connection, which reads no values, with a transient error.
    async fn skip_unreadable(&mut self, confirmed: &Position) -> Result<()> {
        let stream_is_past =
            self.stream.as_ref().is_some_and(|stream| stream.decoder.is_past_unreadable());
        let trail_is_past =
            self.server.unreadable_commit().is_some_and(|commit| commit <= *confirmed);
        if !stream_is_past || !trail_is_past {
            return Ok(());
        }
        self.stream = None;
        slot::advance(&mut self.client, &self.shared.publication.name, confirmed).await?;
        self.server.set_unreadable_commit(None);
        Err(Error::transient("the capture has passed the transaction that could not be read"))
    }

    fn enabler(&mut self) -> CaptureEnabler<'_> {
        CaptureEnabler {
            client: &mut self.client,
            shared: &self.shared,
            decoder: self.stream.as_ref().map(|stream| &stream.decoder),
        }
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
        self.enabler().inspect(tables).await
    }

    async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>> {
        self.enabler().enable(tables).await
    }

    async fn script(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>> {
        self.enabler().script(tables).await
    }

    async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        self.enabler().disable_all_but(tables).await
    }

    async fn remove(&mut self) -> Result<()> {
        let client = &mut self.client;
        let publication = &self.shared.publication;
        self.stream = None;
        slot::drop(client, &publication.name).await?;
        publication.drop(client).await?;
        if TriggerState::of(client).await?.takes_registrations() {
            publication.unregister(client).await?;
        }
        match history::forget_last_change(client, self.trail).await {
            // The table `piste.trails` may be gone already.
            Err(error) if error.scope == ErrorScope::Table => Ok(()),
            outcome => outcome,
        }
    }

    async fn follow(
        &mut self,
        from: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Continuity> {
        let Some(stream) = &mut self.stream else { return self.start_stream(from, tables).await };
        stream.decoder.follow(tables)?;
        Ok(Continuity::default())
    }

    async fn end_other_reader(&mut self) -> Result<()> {
        slot::end_reader(&mut self.client, &self.shared.publication.name).await
    }

    /// Closes the stream. A server that shuts down waits until each sender's client has confirmed
    /// all that was sent.
    fn pause(&mut self) {
        self.stream = None;
    }

    fn server_state(&self) -> serde_json::Value {
        self.shared.with(|state| serde_json::json!(state.server_state))
    }

    async fn next(&mut self) -> Result<Event> {
        let Some(stream) = &mut self.stream else {
            return Err(Error::internal("no table is being followed"));
        };
        let held_back = self.shared.with(|state| state.held_back.clone());
        let event = stream.next(held_back).await.map_err(|error| {
            let commit = stream.decoder.open_commit();
            classify_stream_failure(error, commit, &self.shared, &self.server)
        })?;
        if let Some(xid) = stream.decoder.last_ddl_xid()
            && self.awaited_ddl_xid.replace(xid) != Some(xid)
        {
            wait_until_visible(&mut self.client, xid).await?;
        }
        Ok(event)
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
        if let Some(last_change) = last_change
            && self.noted_change.as_ref() != Some(last_change)
        {
            history::note_last_change(&mut self.client, self.trail, last_change).await?;
            self.noted_change = Some(last_change.clone());
            confirmed = Confirmed::AllButOwnWrite;
        }
        self.skip_unreadable(point).await?;
        if let Some(stream) = &mut self.stream {
            stream.feed.confirm(lsn::from_position(point)?).await?;
            let client = &mut self.client;
            FeedSwitch { client, shared: &self.shared, server: &self.server, stream }
                .switch_if_due(point)
                .await?;
        }
        Ok(confirmed)
    }

    fn acknowledge(&mut self, point: &Position) -> Result<()> {
        if let Some(stream) = &self.stream {
            stream.feed.acknowledge(lsn::from_position(point)?);
        }
        Ok(())
    }

    fn awaits_confirmation(&self) -> bool {
        self.stream.as_ref().is_some_and(ReplicationStream::is_after_round)
    }

    async fn watermark(&mut self, watermark: Uuid) -> Result<()> {
        commit_watermark(&mut self.client, watermark).await
    }

    fn health(&self) -> Health {
        self.shared.with(|state| state.health.clone())
    }

    fn catalog(&self) -> PostgresCatalog {
        PostgresCatalog::new(self.shared.clone())
    }

    fn loader(&self) -> TableLoader {
        TableLoader::new(self.shared.host.clone())
    }
}
