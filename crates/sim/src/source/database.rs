//! The source's tables and log, with every state that it has had.

use std::collections::BTreeMap;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use piste_model::{Column, Op, Position, SourcePoint, TableDef, TableId, TableName};
use tokio::sync::Notify;
use uuid::Uuid;

use crate::world::World;

/// Each cell as text.
pub(crate) type Row = Vec<Option<String>>;

/// The number of a commit, which is its index in the log.
pub(crate) type Lsn = usize;

pub(crate) fn lsn_of(position: &Position) -> Lsn {
    position.0.iter().fold(0, |lsn, &byte| (lsn << 8) | Lsn::from(byte))
}

#[derive(Clone, Debug)]
pub(crate) struct SourceTable {
    pub(crate) object: i64,
    pub(crate) name: TableName,
    /// No two columns of the database have the same id.
    pub(crate) columns: Vec<Column>,
    /// Whether the first column is its key.
    pub(crate) is_keyed: bool,
    pub(crate) rows: Vec<Row>,
}

impl SourceTable {
    pub(super) fn definition(&self, id: TableId) -> Arc<TableDef> {
        let key = if self.is_keyed { vec![0] } else { Vec::new() };
        let table = TableDef::new(id, self.name.clone(), self.columns.clone(), key);
        Arc::new(TableDef { object: self.object, dialect: "postgres".into(), ..table })
    }

    /// Changes whenever the definition does.
    pub(super) fn schema_fingerprint(&self) -> String {
        let columns: Vec<_> = self.columns.iter().map(|column| (column.id, &column.name)).collect();
        format!("{} {columns:?}", self.name)
    }
}

#[derive(Clone, Debug)]
pub(super) struct RowChange {
    pub(super) object: i64,
    pub(super) op: Op,
    /// The old row of an update, if the log has it.
    pub(super) before: Option<Row>,
    pub(super) row: Row,
    /// The index of a large value that an update has left alone, and that the log leaves out.
    pub(super) unchanged: Option<usize>,
}

#[derive(Clone, Debug)]
pub(super) enum SchemaEvent {
    Created,
    /// With the values that existing rows have in added columns, by column id.
    Altered(BTreeMap<u32, String>),
    /// Its rows have changed without a trace in the log.
    Rewritten,
    Dropped,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Changes(Vec<RowChange>),
    /// Each with its table's object id.
    Schema(Vec<(i64, SchemaEvent)>),
    Watermark(Uuid),
}

pub(super) struct Commit {
    pub(super) point: SourcePoint,
    pub(super) content: Content,
    /// The database after this commit, by object id.
    pub(super) tables: BTreeMap<i64, Arc<SourceTable>>,
}

pub(crate) struct SourceDatabase {
    pub(super) world: World,
    pub(super) log: Vec<Commit>,
    /// As they are now, with the changes of the transaction under way.
    pub(super) tables: BTreeMap<i64, Arc<SourceTable>>,
    /// Gives objects, columns and values their numbers.
    pub(super) last_number: u32,
    /// The log through here is confirmed, and cannot be read again.
    pub(super) confirmed: Lsn,
    /// Connections from before the last restart are broken.
    pub(super) restarts: u32,
    pub(super) has_committed: Arc<Notify>,
    /// A reload for every apply was asked for. The trail then lacks the changes to that table which
    /// the capture had not read yet.
    pub(crate) was_reloaded_for_all: bool,
    /// Two captures may take turns on it.
    pub(crate) has_standby_capture: bool,
    /// An apply has a subset, so an update that moves a row into that repeats all its values.
    pub(crate) has_subset: bool,
}

impl SourceDatabase {
    pub(crate) fn new(world: World) -> Self {
        let mut database = Self {
            world,
            log: Vec::new(),
            tables: BTreeMap::new(),
            last_number: 0,
            confirmed: 0,
            restarts: 0,
            has_committed: Arc::default(),
            was_reloaded_for_all: false,
            has_standby_capture: false,
            has_subset: false,
        };
        database.commit(Content::Changes(Vec::new()));
        database
    }

    pub(super) fn commit(&mut self, content: Content) {
        let position = Position((self.log.len() as u64).to_be_bytes().to_vec());
        let point = SourcePoint { position, time: self.world.true_time() };
        self.log.push(Commit { point, content, tables: self.tables.clone() });
        self.has_committed.notify_waiters();
    }

    pub(crate) fn last_lsn(&self) -> Lsn {
        self.log.len() - 1
    }

    pub(crate) fn time_of(&self, lsn: Lsn) -> DateTime<Utc> {
        self.log[lsn].point.time
    }

    pub(crate) fn break_connections(&mut self) {
        self.restarts += 1;
        self.has_committed.notify_waiters();
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &SourceTable> {
        self.tables.values().map(Arc::as_ref)
    }

    pub(crate) fn table_at(&self, object: i64, lsn: Lsn) -> Option<&SourceTable> {
        self.log.get(lsn)?.tables.get(&object).map(Arc::as_ref)
    }

    /// The commits through `lsn` that have changed the table's rows without logging them.
    pub(crate) fn rewrites(&self, object: i64, lsn: Lsn) -> Vec<Lsn> {
        let is_rewrite = |(changed, event): &(i64, SchemaEvent)| {
            *changed == object && matches!(event, SchemaEvent::Rewritten)
        };
        let has_rewrite = |&lsn: &Lsn| match &self.log[lsn].content {
            Content::Schema(events) => events.iter().any(is_rewrite),
            Content::Changes(_) | Content::Watermark(_) => false,
        };
        (0..=lsn).filter(has_rewrite).collect()
    }
}
