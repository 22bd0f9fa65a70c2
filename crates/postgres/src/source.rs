//! The source: a publication and a slot, both named after the trail.

mod decoder;
mod fields;
mod load;
mod schema;
mod stream;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use async_trait::async_trait;
use chrono::Utc;
pub use decoder::Decoder;
use piste_connector::{Adoption, Event, Inspection, Listed, Source, Tracked, reload_command};
use piste_home::Host;
use piste_model::{Class, Error, Position, Result, SourcePoint, TableName};
use uuid::Uuid;

use self::load::TableLoader;
use self::schema::Binding;
use self::stream::Stream;
use crate::catalog::{self, Described, changed_meanwhile};
use crate::client::Client;
use crate::prepare::{all_at_once, server_problems};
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

/// Names come qualified, and a mark is in the log as soon as it is committed.
async fn connect(host: &Host, extra: &[(&str, &str)]) -> Result<Client> {
    Client::connect(
        host,
        "piste",
        &[&[("search_path", ""), ("synchronous_commit", "local"), ("jit", "off")], extra].concat(),
    )
    .await
}

async fn commit_mark(client: &mut Client, mark: Uuid) -> Result<()> {
    client
        .run(&format!(
            "SELECT pg_logical_emit_message(true, '{MESSAGES}', '{{\"mark\":\"{mark}\"}}'::text)"
        ))
        .await
}

pub struct PostgresSource {
    host: Host,
    /// The id of the capture process, for the way out in messages.
    capture: u32,
    trail: Uuid,
    name: String,
    client: Client,
    stream: Option<Stream>,
    /// What `piste.trails` says.
    noted_change: Option<Position>,
}

impl PostgresSource {
    pub async fn connect(host: &Host, capture: u32, trail: Uuid) -> Result<Self> {
        let client = connect(host, &[]).await?;
        Ok(Self {
            host: host.clone(),
            capture,
            trail,
            name: format!("piste_{}", trail.simple()),
            client,
            stream: None,
            noted_change: None,
        })
    }

    fn gap(&self, cause: impl std::fmt::Display) -> Error {
        Error::data(format!(
            "changes were missed: {cause}. Run {}",
            reload_command(self.capture, None)
        ))
    }

    async fn identity(&mut self) -> Result<String> {
        let sql = "SELECT system_identifier || '/' || (SELECT oid FROM pg_database WHERE datname = current_database()) FROM pg_control_system()";
        self.client.row(sql).await.map(|[identity]| identity)
    }

    /// Where the slot has been confirmed to, or why it is of no use.
    async fn slot(&mut self) -> Result<Result<Position, String>> {
        let sql = format!(
            "SELECT confirmed_flush_lsn, wal_status FROM pg_replication_slots WHERE slot_name = '{}'",
            self.name
        );
        Ok(match self.client.texts(&sql).await?.pop() {
            None => Err(format!(
                "the replication slot {} is gone, as after a failover or a restore",
                self.name
            )),
            Some([confirmed, status]) if confirmed.is_empty() || status == "lost" => Err(format!(
                "the server has invalidated the replication slot {} (see max_slot_wal_keep_size)",
                self.name
            )),
            Some([confirmed, _]) => Ok(parse_lsn(&confirmed)?),
        })
    }

    async fn published(&mut self) -> Result<HashMap<i64, String>> {
        let sql = format!(
            "SELECT prrelid::int8, prrelid::regclass FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE pubname = '{}'",
            self.name
        );
        Ok(self
            .client
            .texts(&sql)
            .await?
            .into_iter()
            .filter_map(|[object, name]| Some((object.parse().ok()?, name)))
            .collect())
    }

    async fn describe(&mut self, tables: &[Adoption]) -> Result<HashMap<i64, Described>> {
        let rows = self
            .client
            .texts(&catalog::describe_sql(tables.iter().map(|table| table.object)))
            .await?;
        rows.iter()
            .map(|[json]| Described::parse(json).map(|described| (described.object, described)))
            .collect()
    }

    fn create_publication(&self) -> String {
        format!("CREATE PUBLICATION {} FOR TABLE piste.events;", self.name)
    }

    fn publish(&self, table: &TableName) -> String {
        format!("ALTER PUBLICATION {} ADD TABLE ONLY {};", self.name, sql::table(table))
    }

    fn grant(&self, table: &TableName) -> String {
        let user = sql::name(&self.host.user);
        format!(
            "GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {} TO {user};",
            sql::name(&table.schema),
            sql::table(table)
        )
    }

    async fn drop_slot(&mut self) -> Result<()> {
        self.stream = None;
        // The sender of a capture that has just ended holds the slot for a moment.
        let slot = format!("FROM pg_replication_slots WHERE slot_name = '{}'", self.name);
        self.client.run(&format!("SELECT pg_terminate_backend(active_pid, 5000) {slot} AND active; SELECT pg_drop_replication_slot(slot_name) {slot}")).await
    }

    /// Publishes the table, and reads its definition and the log's position under a lock that keeps DDL out.
    async fn adopt_one(&mut self, adoption: &Adoption, published: bool) -> Result<Tracked> {
        let (name, table) = (&adoption.name, sql::table(&adoption.name));
        if adoption.since.is_some() && !published {
            return Err(Error::data(format!(
                "{name} was not published, so its earlier changes are not to be had. Leave out startlsn, and load it"
            )));
        }
        let publish = if published { String::new() } else { self.publish(name) };
        let describe = catalog::describe_sql(std::iter::once(adoption.object));
        let sql = format!(
            "BEGIN; SET LOCAL lock_timeout = '2s'; LOCK TABLE ONLY {table} IN ACCESS SHARE MODE; {publish} SELECT d.*, pg_current_wal_insert_lsn() FROM ({describe}) d"
        );
        let found = self.client.texts(&sql).await.map_err(|error| match error.scope {
            piste_model::Scope::Table => changed_meanwhile(adoption),
            _ => error
                .context(format!("cannot publish {name}"))
                .config_advice(format!("Have a DBA run: {publish} {}", self.grant(name))),
        });
        let tracked = found.and_then(|mut rows| {
            let [json, now] = rows.pop().ok_or_else(|| changed_meanwhile(adoption))?;
            let described = Described::parse(&json)?;
            described.inspection(adoption)?.refusal.map_or(Ok(()), Err)?;
            // A table that goes on as it is loses none of the changes that are still to be read.
            let unchanged = self
                .stream
                .as_ref()
                .and_then(|stream| stream.decoder.since(&described))
                .filter(|_| published);
            let from = adoption.since.clone().or(unchanged).unwrap_or(parse_lsn(&now)?);
            Binding::track(&described, adoption.id, adoption.keyless, from)
        });
        self.client.run(if tracked.is_ok() { "COMMIT" } else { "ROLLBACK" }).await.and(tracked)
    }
}

#[async_trait]
impl Source for PostgresSource {
    type Loader = TableLoader;

    async fn start(&mut self, at: Option<&Position>) -> Result<(String, SourcePoint)> {
        let (identity, slot) = (self.identity().await?, self.slot().await?);
        if let Some(at) = at {
            let sql =
                format!("SELECT last_change FROM piste.trails WHERE trail = '{}'", self.trail);
            let confirmed = slot.map_err(|_| Error::config("PostgreSQL keeps no changes from before a capture's own slot, so it cannot start at a position. Use startlsn=now"))?;
            // The slot is confirmed past the trail's last change only once that is noted.
            if self
                .client
                .texts(&sql)
                .await?
                .iter()
                .any(|[last]| parse_lsn(last).is_ok_and(|last| last > *at))
            {
                return Err(Error::data(format!(
                    "the source no longer has all changes after {at}: the lost trail held some that no target got"
                )));
            }
            return Ok((
                identity,
                SourcePoint { position: confirmed.max(at.clone()), time: Utc::now() },
            ));
        }
        self.drop_slot().await?;
        let mut problems = server_problems(&mut self.client, &self.host, 1).await?;
        let sql = format!(
            "SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = '{}'), EXISTS (SELECT FROM pg_tables WHERE schemaname = 'piste' AND tablename = 'trails')",
            self.name
        );
        let [has_publication, prepared] = self.client.row(&sql).await?;
        problems.extend((prepared != "t").then(|| {
            Error::config("the database lacks piste's tables. Run piste prepare database=source")
        }));
        all_at_once(problems)?;
        // Decoding looks the publication up as of each change, so it must be older than the slot.
        if has_publication != "t" {
            let create = self.create_publication();
            self.client
                .run(&create)
                .await
                .map_err(|error| error.config_advice(format!("Have a DBA run: {create}")))?;
        }
        let [start] = self
            .client
            .row(&format!(
                "SELECT lsn FROM pg_create_logical_replication_slot('{}', 'pgoutput')",
                self.name
            ))
            .await?;
        Ok((identity, SourcePoint { position: parse_lsn(&start)?, time: Utc::now() }))
    }

    async fn tables(&mut self) -> Result<Vec<Listed>> {
        let sql = format!(
            "SELECT n.nspname, c.relname, c.oid::int8, size.rows, size.bytes, md5({}::text) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
             CROSS JOIN LATERAL (SELECT sum(greatest(l.reltuples, pg_stat_get_live_tuples(l.oid), 0))::int8 AS rows, sum(l.relpages::int8) * 8192 AS bytes
               FROM pg_class l WHERE l.relkind = 'r' AND l.oid = ANY ({})) size
             WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't' AND n.nspname NOT IN ('pg_catalog', 'information_schema')
               AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e') ORDER BY 1, 2",
            catalog::definition(),
            catalog::TREE
        );
        let (rows, published) = (self.client.texts(&sql).await?, self.published().await?);
        let listed = |[schema, table, object, rows, bytes, stamp]: [String; 6]| {
            let object = object.parse().unwrap_or(0);
            // Taking a table out of the publication silences it as surely as any DDL.
            let stamp = if published.contains_key(&object) {
                stamp
            } else {
                format!("{stamp}, unpublished")
            };
            Listed {
                name: TableName::new(schema, table),
                object,
                rows: rows.parse().unwrap_or(0),
                bytes: bytes.parse().unwrap_or(0),
                stamp,
            }
        };
        Ok(rows.into_iter().map(listed).collect())
    }

    async fn inspect(&mut self, tables: &[Adoption]) -> Result<Vec<Result<Inspection>>> {
        let described = self.describe(tables).await?;
        Ok(tables
            .iter()
            .map(|table| {
                described
                    .get(&table.object)
                    .ok_or_else(|| changed_meanwhile(table))?
                    .inspection(table)
            })
            .collect())
    }

    async fn adopt(&mut self, tables: &[Adoption]) -> Result<Vec<Result<Tracked>>> {
        let (published, mut adopted) = (self.published().await?, Vec::new());
        for adoption in tables {
            adopted.push(self.adopt_one(adoption, published.contains_key(&adoption.object)).await);
        }
        Ok(adopted)
    }

    async fn script(&mut self, tables: &[Adoption]) -> Result<Vec<String>> {
        let published = self.published().await?;
        let mut script = Vec::from_iter(published.is_empty().then(|| self.create_publication()));
        for table in tables {
            script.extend(
                (!published.contains_key(&table.object)).then(|| self.publish(&table.name)),
            );
            script.push(self.grant(&table.name));
        }
        Ok(script)
    }

    async fn keep_only(&mut self, tables: &[Tracked]) -> Result<()> {
        let kept: HashSet<_> = tables.iter().map(|tracked| tracked.table.object).collect();
        for (_, name) in self
            .published()
            .await?
            .into_iter()
            .filter(|(object, name)| !kept.contains(object) && name != "piste.events")
        {
            let unpublish = format!("ALTER PUBLICATION {} DROP TABLE ONLY {name};", self.name);
            let outcome =
                self.client.run(&format!("SET LOCAL lock_timeout = '2s'; {unpublish}")).await;
            outcome.map_err(|error| {
                Error::new(Class::Config, error)
                    .context(format!("{name} is still published"))
                    .advice(format!("Have a DBA run: {unpublish}"))
            })?;
        }
        Ok(())
    }

    async fn remove(&mut self) -> Result<()> {
        self.drop_slot().await?;
        let drop = format!("DROP PUBLICATION IF EXISTS {};", self.name);
        self.client
            .run(&drop)
            .await
            .map_err(|error| error.config_advice(format!("Have a DBA run: {drop}")))?;
        match self
            .client
            .run(&format!("DELETE FROM piste.trails WHERE trail = '{}'", self.trail))
            .await
        {
            Err(error) if error.scope == piste_model::Scope::Table => Ok(()),
            outcome => outcome,
        }
    }

    async fn follow(
        &mut self,
        identity: &str,
        from: &SourcePoint,
        tables: &[Tracked],
    ) -> Result<()> {
        if let Some(stream) = &mut self.stream {
            return stream.decoder.follow(tables);
        }
        let [now] = self.client.row("SELECT pg_current_wal_insert_lsn()").await?;
        let cause = match self.slot().await? {
            _ if self.identity().await? != identity || parse_lsn(&now)? < from.position => {
                Some("the source database was restored or replaced".to_owned())
            }
            Err(cause) => Some(cause),
            Ok(confirmed) if confirmed > from.position => Some(format!(
                "the slot has been confirmed through {confirmed}, and the trail ends at {}",
                from.position
            )),
            Ok(_) if self.published().await?.is_empty() => {
                Some(format!("the publication {} was dropped", self.name))
            }
            Ok(_) => None,
        };
        cause.map_or(Ok(()), |cause| Err(self.gap(cause)))?;
        let mut decoder = Decoder::new(from.clone());
        decoder.follow(tables)?;
        self.stream = Some(
            Stream::start(
                connect(&self.host, &[("replication", "database")]).await?,
                &self.name,
                decoder,
            )
            .await?,
        );
        Ok(())
    }

    async fn next(&mut self) -> Result<Event> {
        self.stream.as_mut().ok_or_else(|| Error::data("no table is being followed"))?.next().await
    }

    async fn wait(&mut self) {
        match &mut self.stream {
            Some(stream) => stream.wait().await,
            None => std::future::pending().await,
        }
    }

    async fn confirm(&mut self, point: &Position, last_change: Option<&Position>) -> Result<()> {
        if let Some(last) = last_change.filter(|&last| self.noted_change.as_ref() != Some(last)) {
            let (trail, last_text) = (self.trail, lsn_text(last)?);
            self.client.run(&format!("INSERT INTO piste.trails VALUES ('{trail}', '{last_text}') ON CONFLICT (trail) DO UPDATE SET last_change = excluded.last_change WHERE trails.last_change < excluded.last_change")).await?;
            self.noted_change = Some(last.clone());
        }
        match &self.stream {
            Some(stream) => stream.confirm(lsn(point)?).await,
            None => Ok(()),
        }
    }

    async fn mark(&mut self, mark: Uuid) -> Result<()> {
        commit_mark(&mut self.client, mark).await
    }

    fn problems(&self) -> Vec<Error> {
        Vec::new()
    }

    fn retention(&self) -> Option<Duration> {
        None
    }

    fn loader(&self) -> TableLoader {
        TableLoader::new(self.host.clone())
    }
}
