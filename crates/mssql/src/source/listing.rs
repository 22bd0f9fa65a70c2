//! Lists a source's tables, also while other sessions' DDL locks some of them.

use std::collections::{BTreeSet, HashMap};

use piste_model::{Result, TableName};

use crate::catalog::ObjectId;
use crate::connection::{Connection, Row};
use crate::locks::{read_by_id, unless_locked};

const PAGE_BYTES: u64 = 8192;
const ENTRY_COLUMNS: &str = "SELECT t.object_id, SCHEMA_NAME(t.schema_id), t.name, \
                             CONVERT(nvarchar(23), t.modify_date, 121) FROM sys.tables AS t";

/// A table's row in `sys.tables`. While it stays the same, so does the table's definition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) name: TableName,
    pub(super) modify_date: String,
}

/// What the catalogue says of a table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Presence {
    Present(Entry),
    /// DDL on it is not committed yet.
    Locked,
    Dropped,
}

/// The entries of some tables, and perhaps of others.
#[derive(Default)]
pub(super) struct Entries {
    present: HashMap<ObjectId, Entry>,
    locked: BTreeSet<ObjectId>,
}

fn parse_entries(rows: &[Row]) -> Result<HashMap<ObjectId, Entry>> {
    let parse = |row: &Row| {
        let name = TableName::new(row.text(1)?, row.text(2)?);
        Ok((row.get(0)?, Entry { name, modify_date: row.text(3)? }))
    };
    rows.iter().map(parse).collect()
}

impl Entries {
    /// Reads these tables' entries: with one scan if nothing is locked, and otherwise by id.
    pub(super) async fn read(connection: &mut Connection, ids: &[ObjectId]) -> Result<Self> {
        let present = scan(connection).await?.unwrap_or_default();
        Self { present, locked: BTreeSet::new() }.complete(connection, ids).await
    }

    /// Asks by id for those of these tables that have no entry yet. A scan may pass over a row
    /// that is being moved, and a table that counts as dropped is dropped in the targets.
    async fn complete(mut self, connection: &mut Connection, ids: &[ObjectId]) -> Result<Self> {
        let missing: Vec<_> =
            ids.iter().copied().filter(|id| !self.present.contains_key(id)).collect();
        let query = |ids: &str| format!("{ENTRY_COLUMNS} WHERE t.object_id IN ({ids})");
        let found = read_by_id(connection, &missing, query).await?;
        self.present.extend(parse_entries(&found.rows)?);
        self.locked.extend(found.locked);
        Ok(self)
    }

    pub(super) fn presence(&self, table: ObjectId) -> Presence {
        match self.present.get(&table) {
            Some(entry) => Presence::Present(entry.clone()),
            None if self.locked.contains(&table) => Presence::Locked,
            None => Presence::Dropped,
        }
    }
}

/// The entries of all user tables. `None` if some table is locked.
async fn scan(connection: &mut Connection) -> Result<Option<HashMap<ObjectId, Entry>>> {
    let sql = format!("{ENTRY_COLUMNS} WHERE t.is_ms_shipped = 0");
    unless_locked(connection, &sql).await?.as_deref().map(parse_entries).transpose()
}

/// The entries of all user tables. A locked one has its name in `known`, or else the one that the
/// open transaction has given it.
pub(super) async fn all_entries(
    connection: &mut Connection,
    known: &HashMap<ObjectId, &TableName>,
) -> Result<HashMap<ObjectId, Entry>> {
    let mut ids: BTreeSet<_> = known.keys().copied().collect();
    let mut uncommitted = HashMap::new();
    let present = scan(connection).await?;
    if present.is_none() {
        let sql = format!("{ENTRY_COLUMNS} WITH (NOLOCK) WHERE t.is_ms_shipped = 0");
        uncommitted = parse_entries(&connection.rows(&sql, &[]).await?)?;
        ids.extend(uncommitted.keys());
    }
    let entries = Entries { present: present.unwrap_or_default(), locked: BTreeSet::new() };
    let Entries { mut present, locked } =
        entries.complete(connection, &Vec::from_iter(ids)).await?;
    for id in locked {
        let known_entry =
            known.get(&id).map(|&name| Entry { name: name.clone(), modify_date: String::new() });
        present.extend(known_entry.or(uncommitted.remove(&id)).map(|entry| (id, entry)));
    }
    Ok(present)
}

/// Where a table's rows are, and an estimate of their size.
#[derive(Default)]
pub(super) struct Storage {
    pub(super) rows: u64,
    pub(super) bytes: u64,
    /// The ids of its partitions, in order.
    pub(super) partitions: Vec<i64>,
}

/// The storage of those of these tables that are not locked.
pub(super) async fn read_storage(
    connection: &mut Connection,
    ids: &[ObjectId],
) -> Result<HashMap<ObjectId, Storage>> {
    let query = |filter: &str| {
        format!(
            "SELECT p.object_id, p.partition_id, MAX(p.rows), SUM(a.used_pages) \
             FROM sys.partitions AS p \
             JOIN sys.allocation_units AS a ON a.container_id = p.partition_id \
             WHERE p.index_id IN (0, 1){filter} GROUP BY p.object_id, p.partition_id \
             ORDER BY p.partition_id"
        )
    };
    let rows = match unless_locked(connection, &query("")).await? {
        Some(rows) => rows,
        None => {
            let by_id = |ids: &str| query(&format!(" AND p.object_id IN ({ids})"));
            read_by_id(connection, ids, by_id).await?.rows
        }
    };
    let mut tables: HashMap<ObjectId, Storage> = HashMap::new();
    for row in rows {
        let storage = tables.entry(row.get(0)?).or_default();
        storage.partitions.push(row.get(1)?);
        storage.rows += row.get::<i64>(2)?.unsigned_abs();
        storage.bytes += row.get::<i64>(3)?.unsigned_abs() * PAGE_BYTES;
    }
    Ok(tables)
}
