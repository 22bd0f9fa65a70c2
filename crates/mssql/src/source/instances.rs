//! Capture instances: finding, creating and dropping the change table of each source table.
//!
//! `piste.instances` records which trail reads which instance. One that piste created is dropped
//! when no trail reads it; any other is left alone.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use piste_connector::{FollowedTable, TableToCapture};
use piste_home::MSSQL;
use piste_model::{Column, Error, Position, Result, TableDef, TableId, TableName};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::watermarks;
use crate::catalog::{self, CatalogTable, ObjectId};
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::types::{is_large, is_legacy_large};
use crate::{prepare, sql};

pub(crate) const OWN_PREFIX: &str = "piste_";
const INSTANCES_PER_TABLE: usize = 2;

/// What the trail remembers of a table's capture instance.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SourceState {
    pub(crate) instance: String,
    /// Differs if an instance of the same name is created again.
    pub(crate) change_table: ObjectId,
    /// The instance's first position when it was adopted. Cleanup overwrites the server's record.
    pub(crate) from: Position,
    /// DDL through this position is part of the definition.
    pub(crate) ddl_through: Position,
    /// So is the later DDL at these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) followed: Vec<Position>,
    /// Each column's bit in the update mask, if any column is large.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) ordinals: Vec<usize>,
    /// It is defined without a key, whatever it has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) keyless: bool,
}

impl SourceState {
    pub(crate) fn of(tracked: &FollowedTable) -> Result<Self> {
        Self::deserialize(&tracked.source_state).map_err(|_| {
            Error::config(format!(
                "the trail's {} was not captured from SQL Server",
                tracked.table.name
            ))
        })
    }
}

pub(super) struct Instance {
    pub(super) name: String,
    change_table: ObjectId,
    /// `None` until the capture job has seen it.
    pub(super) from: Option<Position>,
    /// By the source column's id: its name and its bit in the update mask.
    captured: HashMap<u32, (String, usize)>,
    columns: Vec<Column>,
}

impl Instance {
    pub(super) fn captures(&self, table: &TableDef) -> bool {
        table.columns.iter().all(|column| {
            self.captured.get(&column.id).is_some_and(|(name, _)| *name == column.name)
                && self.columns.iter().any(|c| c.name == column.name && c.logical == column.logical)
        })
    }

    /// Whether it has every change after this position.
    fn covers(&self, since: Option<&Position>) -> bool {
        let next = since
            .and_then(|since| Lsn::from_bytes(&since.0).ok())
            .map(|since| since.successor().position());
        self.from.is_some() && self.from <= next
    }

    pub(super) fn track(
        &self,
        table: &Arc<TableDef>,
        keyless: bool,
        ddl_through: Position,
    ) -> Result<FollowedTable> {
        let ordinal = |column: &Column| self.captured.get(&column.id).map_or(0, |c| c.1);
        let source_state = SourceState {
            instance: self.name.clone(),
            change_table: self.change_table,
            from: self.from.clone().ok_or_else(|| changed_meanwhile(table))?,
            ddl_through,
            followed: Vec::new(),
            ordinals: table
                .columns
                .iter()
                .map(ordinal)
                .filter(|_| table.columns.iter().any(is_large))
                .collect(),
            keyless,
        };
        Ok(FollowedTable {
            table: table.clone(),
            source_state: serde_json::to_value(source_state).map_err(Error::data)?,
            schema_fingerprint: None,
        })
    }
}

pub(super) fn changed_meanwhile(table: &TableDef) -> Error {
    Error::transient(format!("{} changed meanwhile", table.name))
}

/// The instances of each source table, piste's own first.
pub(super) async fn list(connection: &mut Connection) -> Result<HashMap<ObjectId, Vec<Instance>>> {
    let sql = "SELECT source_object_id, object_id, capture_instance, \
                 sys.fn_cdc_get_min_lsn(capture_instance) FROM cdc.change_tables; \
               SELECT object_id, column_id, column_name, column_ordinal FROM cdc.captured_columns";
    let [tables, columns] = connection.results(sql, &[]).await?;
    let mut captured: HashMap<ObjectId, HashMap<_, _>> = HashMap::new();
    for row in columns {
        let column = (row.text(2)?, row.get::<i32>(3)?.unsigned_abs() as usize);
        if let Some(id) = row.optional::<i32>(1)? {
            captured.entry(row.get(0)?).or_default().insert(id.unsigned_abs(), column);
        }
    }
    let ids = tables.iter().map(|row| row.get(1)).collect::<Result<Vec<_>>>()?;
    let mut shapes = catalog::shapes(connection, &ids).await?;
    let mut instances: HashMap<ObjectId, Vec<Instance>> = HashMap::new();
    for (row, change_table) in tables.iter().zip(ids) {
        let of_table = instances.entry(row.get(0)?).or_default();
        of_table.push(Instance {
            name: row.text(2)?,
            change_table,
            from: row.lsn(3)?.filter(|&lsn| lsn != Default::default()).map(|lsn| lsn.position()),
            captured: captured.remove(&change_table).unwrap_or_default(),
            columns: shapes.remove(&change_table).unwrap_or_default().columns,
        });
        of_table.sort_by_key(|instance| !instance.name.starts_with(OWN_PREFIX));
    }
    Ok(instances)
}

/// A table as the catalogue has it now.
pub(super) struct Candidate {
    pub(super) table: Arc<TableDef>,
    pub(super) shape: CatalogTable,
}

impl Candidate {
    pub(super) fn new(
        id: TableId,
        name: TableName,
        object: i64,
        shape: CatalogTable,
        keyless: bool,
    ) -> Self {
        let key = if keyless { Vec::new() } else { shape.best_key() };
        Self {
            table: Arc::new(TableDef {
                dialect: MSSQL.into(),
                object,
                ..TableDef::new(id, name, shape.columns.clone(), key)
            }),
            shape,
        }
    }

    pub(super) fn object(&self) -> ObjectId {
        self.table.object as ObjectId
    }

    pub(super) fn refusal(&self) -> Option<Error> {
        if let Some(column) = &self.shape.masked {
            return Some(Error::config(format!(
                "column {column} of {} would be read masked. GRANT UNMASK to the capture's user, or list the table in dmlexclude",
                self.table.name
            )));
        }
        let column = self
            .table
            .columns
            .iter()
            .find(|column| is_legacy_large(column) && self.table.is_keyless())?;
        Some(Error::config(format!(
            "CDC does not say which row was deleted from {}, which has no key and whose column {} is {}. \
             Add a key, change the column to a (max) type, or list the table in dmlexclude",
            self.table.name, column.name, column.native
        )))
    }

    /// The name for a new instance beside these, and the statement that creates it.
    fn enabling(&self, taken: &[Instance]) -> Result<(String, String)> {
        let TableDef { name, columns, .. } = self.table.as_ref();
        let mut names =
            (1..=INSTANCES_PER_TABLE).map(|slot| format!("{OWN_PREFIX}{}_{slot}", self.object()));
        let Some(instance) = names.find(|own| {
            taken.len() < INSTANCES_PER_TABLE && taken.iter().all(|other| other.name != *own)
        }) else {
            let taken: Vec<_> = taken.iter().map(|instance| instance.name.as_str()).collect();
            return Err(Error::config(format!(
                "SQL Server allows {name} two capture instances, and neither of {} has all its columns. \
                 piste drops only its own: have the other's owner drop it with sys.sp_cdc_disable_table",
                taken.join(" and ")
            )));
        };
        let listed = self.shape.has_column_set.then(|| {
            sql::literal(&sql::list(columns.iter().map(|column| sql::name(&column.name))))
        });
        let sql = format!(
            "EXEC sys.sp_cdc_enable_table @source_schema = {}, @source_name = {}, @role_name = NULL, @capture_instance = N'{instance}', @supports_net_changes = 0{};",
            sql::literal(&name.schema),
            sql::literal(&name.table),
            listed.map(|listed| format!(", @captured_column_list = {listed}")).unwrap_or_default()
        );
        Ok((instance, sql))
    }
}

/// One trail's use of capture instances.
pub(super) struct Instances<'a> {
    pub(super) connection: &'a mut Connection,
    pub(super) trail: Uuid,
}

impl Instances<'_> {
    /// `read_through`: DDL up to there needs no following.
    pub(super) async fn enable_capture(
        &mut self,
        candidates: impl Iterator<Item = (Result<Candidate>, &TableToCapture)>,
        read_through: Position,
    ) -> Result<Vec<Result<FollowedTable>>> {
        let (mut existing, mut chosen) = (list(self.connection).await?, Vec::new());
        for (candidate, adoption) in candidates {
            let choose = async {
                let candidate = candidate?;
                let existing = existing.remove(&candidate.object()).unwrap_or_default();
                let covers = |instance: &&Instance| {
                    adoption.since.is_none() || instance.covers(adoption.since.as_ref())
                };
                if adoption.since.is_some()
                    && !existing
                        .iter()
                        .filter(covers)
                        .any(|instance| instance.captures(&candidate.table))
                {
                    return Err(Error::data(format!(
                        "CDC does not have all changes of {} since that position. Start without startlsn, and load it",
                        adoption.name
                    )));
                }
                let existing = existing.into_iter().filter(|instance| covers(&instance)).collect();
                self.choose(&candidate, existing, None)
                    .await
                    .map(|instance| (candidate, instance, adoption))
            };
            chosen.push(choose.await);
        }
        // The mark gives the capture job something to record, and so the new instances a position.
        watermarks::catch_up(self.connection).await?;
        let instances = list(self.connection).await?;
        let track = |(candidate, name, adoption): (Candidate, String, &TableToCapture)| {
            let mut all = instances.get(&candidate.object()).into_iter().flatten();
            let instance = all
                .find(|instance| instance.name == name && instance.captures(&candidate.table))
                .ok_or_else(|| changed_meanwhile(&candidate.table))?;
            let through = adoption.since.clone().unwrap_or_else(|| read_through.clone());
            instance.track(
                &candidate.table,
                adoption.keyless,
                through.max(instance.from.clone().unwrap_or_default()),
            )
        };
        Ok(chosen.into_iter().map(|outcome| outcome.and_then(track)).collect())
    }

    /// For each table, the statement that it needs, if any.
    pub(super) async fn script(&mut self, candidates: &[Candidate]) -> Result<Vec<Option<String>>> {
        let existing = if prepare::has_usage(self.connection).await? {
            list(self.connection).await?
        } else {
            HashMap::new()
        };
        let statement = |candidate: &Candidate| {
            let existing = existing.get(&candidate.object()).map_or(&[][..], Vec::as_slice);
            let needed = !existing.iter().any(|instance| instance.captures(&candidate.table));
            needed.then(|| candidate.enabling(existing).map(|(_, sql)| sql)).transpose()
        };
        candidates.iter().map(statement).collect()
    }

    /// Shares an instance that has every column, since each one more slows the source; else adds
    /// one. Of this trail's others, only `reading` is still needed.
    pub(super) async fn choose(
        &mut self,
        candidate: &Candidate,
        mut existing: Vec<Instance>,
        reading: Option<&str>,
    ) -> Result<String> {
        if let Some(instance) = existing.iter().find(|instance| instance.captures(&candidate.table))
        {
            return self.record_use(&instance.name).await.map(|()| instance.name.clone());
        }
        for index in (0..existing.len()).rev() {
            if reading != Some(&existing[index].name)
                && existing.len() == INSTANCES_PER_TABLE
                && self.release(&existing[index].name).await?
            {
                existing.remove(index);
            }
        }
        let (instance, sql) = candidate.enabling(&existing)?;
        self.record_use(&instance).await?;
        tracing::info!("enabling CDC on {}", candidate.table.name);
        let grant = format!(
            "GRANT SELECT ON {} TO {};",
            sql::table(&candidate.table.name),
            sql::name(&self.connection.user)
        );
        let enabled = self
            .run_briefly(&sql)
            .await
            .map_err(|error| error.config_advice(format!("Have a DBA run: {sql} {grant}")));
        enabled
            .map_err(|error| {
                error.context(format!("cannot enable CDC on {}", candidate.table.name))
            })
            .map(|()| instance)
    }

    async fn run_briefly(&mut self, sql: &str) -> Result<()> {
        self.connection.wait_for_locks_briefly(true).await?;
        let outcome = self.connection.batch(sql).await;
        outcome.and(self.connection.wait_for_locks_briefly(false).await)
    }

    async fn record_use(&mut self, instance: &str) -> Result<()> {
        let sql = "IF NOT EXISTS (SELECT 1 FROM piste.instances WHERE trail = @P1 AND capture_instance = @P2) \
                   INSERT INTO piste.instances (trail, capture_instance) VALUES (@P1, @P2)";
        self.connection.rows(sql, &[&self.trail, &instance]).await.map(drop)
    }

    /// Ends the trail's use of an instance. True if that dropped the instance.
    async fn release(&mut self, instance: &str) -> Result<bool> {
        let sql = "SELECT SCHEMA_NAME(t.schema_id), t.name FROM cdc.change_tables AS c \
                   JOIN sys.tables AS t ON t.object_id = c.source_object_id \
                   WHERE c.capture_instance = @P2 AND NOT EXISTS \
                     (SELECT 1 FROM piste.instances WHERE capture_instance = @P2 AND trail <> @P1)";
        let unused = self
            .connection
            .rows(sql, &[&self.trail, &instance])
            .await?
            .pop()
            .filter(|_| instance.starts_with(OWN_PREFIX));
        if let Some(row) = &unused {
            let name = TableName::new(row.text(0)?, row.text(1)?);
            tracing::info!("dropping capture instance {instance} of {name}");
            let sql = prepare::disable_sql(&name, instance);
            self.run_briefly(&sql).await.map_err(|error| {
                error
                    .context(format!("cannot disable CDC on {name}"))
                    .config_advice(format!("Have a DBA run: {sql}"))
            })?;
        }
        let sql = "DELETE FROM piste.instances WHERE trail = @P1 AND capture_instance = @P2";
        self.connection.rows(sql, &[&self.trail, &instance]).await.map(|_| unused.is_some())
    }

    pub(super) async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        if !prepare::has_usage(self.connection).await? {
            return Ok(());
        }
        let kept = tables
            .iter()
            .map(|table| Ok(SourceState::of(table)?.instance))
            .collect::<Result<HashSet<_>>>()?;
        for row in self
            .connection
            .rows("SELECT capture_instance FROM piste.instances WHERE trail = @P1", &[&self.trail])
            .await?
        {
            let instance = row.text(0)?;
            if !kept.contains(&instance) {
                self.release(&instance).await?;
            }
        }
        Ok(())
    }
}
