//! The source: change tables, polled in commit order.

mod guard;
mod instances;
mod job;
mod load;
mod page;
mod schema;
mod stream;
pub(crate) mod watermarks;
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

pub(crate) use self::instances::OWN_PREFIX;
use self::instances::{Candidate, Instances};
use self::load::TableLoader;
use self::stream::Stream;
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::types::is_large;
use crate::{Server, catalog, prepare, sql};

pub struct CdcSource {
    server: Server,
    /// The id of the capture process, for the way out in messages.
    capture: u32,
    trail: Uuid,
    accepts_size_limit: bool,
    connection: Connection,
    stream: Option<Stream>,
}

impl CdcSource {
    pub async fn connect(server: &Server, config: &CaptureConfig, trail: Uuid) -> Result<Self> {
        let connection = server.connect().await?;
        Ok(Self {
            server: server.clone(),
            capture: config.id,
            trail,
            accepts_size_limit: config.accepts_size_limit,
            connection,
            stream: None,
        })
    }

    fn instances(&mut self) -> Instances<'_> {
        Instances { connection: &mut self.connection, trail: self.trail }
    }

    async fn candidates(&mut self, adoptions: &[TableToCapture]) -> Result<Vec<Result<Candidate>>> {
        let listed = catalog::tables(&mut self.connection).await?;
        let ids: Vec<_> =
            adoptions.iter().map(|adoption| adoption.object as catalog::ObjectId).collect();
        let mut shapes = catalog::shapes(&mut self.connection, &ids).await?;
        let candidate = |(adoption, id): (&TableToCapture, _)| {
            let same = listed
                .iter()
                .any(|table| table.object == adoption.object && table.name == adoption.name);
            let gone =
                || Error::transient(format!("{} was dropped or renamed meanwhile", adoption.name));
            let shape = shapes.remove(id).filter(|_| same).ok_or_else(gone)?;
            Ok(Candidate::new(
                adoption.id,
                adoption.name.clone(),
                adoption.object,
                shape,
                adoption.keyless,
            ))
        };
        Ok(adoptions.iter().zip(&ids).map(candidate).collect())
    }
}

pub struct CdcCatalog {
    server: Server,
    connection: Mutex<Option<Connection>>,
}

#[async_trait]
impl Catalog for CdcCatalog {
    async fn tables(&self, _: &[FollowedTable]) -> Result<Vec<ListedTable>> {
        let mut idle = self.connection.lock().await;
        let mut connection = match idle.take() {
            Some(connection) => connection,
            None => self.server.connect().await?,
        };
        let tables = catalog::tables(&mut connection).await?;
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
        let identity = guard::identify(&mut self.connection, self.capture).await?;
        prepare::check_prepared(&mut self.connection).await?;
        let at = at.map(|at| Lsn::from_bytes(&at.0)).transpose().map_err(Error::config)?;
        Ok((identity, window::point_at(&mut self.connection, at).await?))
    }

    async fn objects_named(&mut self, names: &[TableName]) -> Result<BTreeMap<TableName, i64>> {
        let tables = catalog::tables(&mut self.connection).await?.into_iter();
        let named = tables.filter(|table| names.contains(&table.name));
        Ok(named.map(|table| (table.name, table.object)).collect())
    }

    async fn inspect(&mut self, tables: &[TableToCapture]) -> Result<Vec<Result<Inspection>>> {
        let limit =
            prepare::size_limit(&mut self.connection).await?.filter(|_| !self.accepts_size_limit);
        let inspection = |candidate: Candidate| {
            let (table, shape) = (&candidate.table, &candidate.shape);
            if shape.is_filtered {
                tracing::warn!(
                    "{} has row-level security: a load misses the rows that its filter hides from the capture's user",
                    table.name
                );
            }
            let large =
                table.columns.iter().find(|column| is_large(column)).filter(|_| !shape.is_tracked);
            let too_large = large.zip(limit).map(|(column, limit)| {
                Error::config(format!(
                    "with CDC on {}, the application's writes of over {limit} bytes to its column {} would fail (error 7139). \
                     Run EXEC sp_configure 'max text repl size', -1; RECONFIGURE; (on RDS, set it in the parameter group), \
                     or accept that with acceptreplsize=1",
                    table.name, column.name
                ))
            });
            Inspection {
                refusal: candidate.refusal(),
                side_effect: too_large,
                table: candidate.table,
                left_out: candidate.shape.computed,
            }
        };
        Ok(self.candidates(tables).await?.into_iter().map(|found| found.map(inspection)).collect())
    }

    async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>> {
        let read_through = match &self.stream {
            Some(stream) => stream.position().position(),
            None => window::point_at(&mut self.connection, None).await?.position,
        };
        let candidates = self.candidates(tables).await?;
        self.instances().enable_capture(candidates.into_iter().zip(tables), read_through).await
    }

    async fn script(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>> {
        let (user, mut script) = (sql::name(self.server.user()), Vec::new());
        let candidates = self.candidates(tables).await?.into_iter().collect::<Result<Vec<_>>>()?;
        for (candidate, enable) in
            candidates.iter().zip(self.instances().script(&candidates).await?)
        {
            script.extend(enable.into_iter().chain([format!(
                "GRANT SELECT ON {} TO {user};",
                sql::table(&candidate.table.name)
            )]));
        }
        Ok(script)
    }

    async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        let upcoming = self.stream.iter().flat_map(Stream::upcoming).cloned();
        let kept: Vec<_> = tables.iter().cloned().chain(upcoming).collect();
        self.instances().keep_only(&kept).await
    }

    async fn remove(&mut self) -> Result<()> {
        self.instances().keep_only(&[]).await
    }

    async fn follow(
        &mut self,
        from: &ReadPosition,
        tables: &[FollowedTable],
    ) -> Result<Continuity> {
        if let Some(stream) = &mut self.stream {
            stream.follow(tables)?;
        } else {
            let owner = (self.capture, self.trail);
            let stream =
                Stream::start(&mut self.connection, owner, &from.identity, &from.point, tables);
            self.stream = Some(stream.await?);
        }
        Ok(Continuity::default())
    }

    /// The server does not wait for one who polls.
    fn pause(&mut self) {}

    fn notes(&self) -> serde_json::Value {
        serde_json::Value::Null
    }

    async fn next(&mut self) -> Result<Event> {
        self.stream
            .as_mut()
            .ok_or_else(|| Error::data("no table is being followed"))?
            .next(&mut self.connection)
            .await
    }

    /// Change tables can only be polled.
    async fn wait(&mut self) {
        std::future::pending().await
    }

    /// CDC's cleanup goes by time alone.
    async fn confirm(&mut self, _: &Position, _: Option<&Position>) -> Result<Confirmed> {
        Ok(Confirmed::All)
    }

    async fn watermark(&mut self, watermark: Uuid) -> Result<()> {
        watermarks::commit(&mut self.connection, watermark).await
    }

    fn health(&self) -> Health {
        Health {
            problems: self.stream.iter().flat_map(Stream::problems).collect(),
            retention: self.stream.as_ref().and_then(Stream::retention),
            ..Health::default()
        }
    }

    fn catalog(&self) -> CdcCatalog {
        CdcCatalog { server: self.server.clone(), connection: Mutex::default() }
    }

    fn loader(&self) -> TableLoader {
        TableLoader::new(self.server.clone())
    }
}
