//! Lists a source's tables for table discovery, and notices partitions that were switched.
//!
//! A switch logs no rows. It moves a partition, with its id, from one table to another. Rebuilding
//! an index gives new ids too, so only an id that has been seen in two tables counts.

use std::collections::HashMap;

use async_trait::async_trait;
use piste_connector::{Catalog, CatalogFinding, FollowedTable, ListedTable};
use piste_model::{OpaqueJson, Result};
use tokio::sync::Mutex;

use super::listing::{Storage, all_entries, read_storage};
use super::reconnect::Reconnects;
use super::source_state::SourceState;
use super::table_diff::PARTITION_SWITCHED;
use crate::catalog::ObjectId;
use crate::connection::Connection;
use crate::server::Server;

/// By partition id: the table that has the partition.
type Owners = HashMap<i64, ObjectId>;

/// Lists a source's tables over a connection of its own.
pub struct CdcCatalog {
    server: Server,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// `None` at first, and after a listing that failed or was cancelled.
    idle_connection: Option<Connection>,
    /// The table in which each present partition was first seen.
    first_owners: Owners,
}

impl CdcCatalog {
    pub(super) fn new(server: Server) -> Self {
        Self { server, memory: Mutex::default() }
    }
}

#[async_trait]
impl Catalog for CdcCatalog {
    async fn tables(&self, known: &[FollowedTable]) -> Result<Vec<ListedTable>> {
        let mut memory = self.memory.lock().await;
        let mut connection = match memory.idle_connection.take() {
            Some(connection) => connection,
            None => self.server.connect().await?,
        };
        let mut reconnects = Reconnects::default();
        loop {
            match list(&mut connection, known, &mut memory.first_owners).await {
                Ok(tables) => {
                    memory.idle_connection = Some(connection);
                    return Ok(tables);
                }
                Err(error) => connection = reconnects.after(error, &self.server).await?,
            }
        }
    }
}

/// Lists all user tables by name, with estimates of their sizes.
async fn list(
    connection: &mut Connection,
    known: &[FollowedTable],
    first_owners: &mut Owners,
) -> Result<Vec<ListedTable>> {
    let known: HashMap<_, _> =
        known.iter().map(|known| (known.table.object as ObjectId, known)).collect();
    let known_names = known.iter().map(|(&id, known)| (id, &known.table.name)).collect();
    let entries = all_entries(connection, &known_names).await?;
    let storage = read_storage(connection, &Vec::from_iter(entries.keys().copied())).await?;
    let mut owners = Owners::new();
    for (&table, storage) in &storage {
        owners.extend(storage.partitions.iter().map(|&partition| (partition, table)));
    }

    let mut tables = Vec::new();
    for (object, entry) in entries {
        let mut listed = ListedTable {
            name: entry.name,
            object: object.into(),
            rows: 0,
            bytes: 0,
            schema_fingerprint: entry.modify_date,
            finding: CatalogFinding::Unchanged,
        };
        match (storage.get(&object), known.get(&object)) {
            (Some(storage), known) => {
                listed.rows = storage.rows;
                listed.bytes = storage.bytes;
                if let Some(known) = known {
                    listed.finding = judge_partitions(known, storage, &owners, first_owners)?;
                }
            }
            // It is locked. Of unknown size, it must not reload by itself.
            (None, Some(known)) => {
                listed.rows = u64::MAX;
                if let Some(fingerprint) = &known.schema_fingerprint {
                    listed.schema_fingerprint.clone_from(fingerprint);
                }
            }
            (None, None) => {}
        }
        tables.push(listed);
    }
    if tables.iter().all(|listed| storage.contains_key(&(listed.object as ObjectId))) {
        // No table is locked, so a partition without an owner is gone.
        first_owners.retain(|partition, _| owners.contains_key(partition));
    }
    for (partition, table) in owners {
        first_owners.entry(partition).or_insert(table);
    }
    tables.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(tables)
}

/// Compares a followed table's partitions with those that the trail knows of.
fn judge_partitions(
    known: &FollowedTable,
    now: &Storage,
    owners: &Owners,
    first_owners: &Owners,
) -> Result<CatalogFinding> {
    // A table whose DDL alone is captured has no state.
    let Ok(mut state) = SourceState::of(known) else { return Ok(CatalogFinding::Unchanged) };
    if state.partitions == now.partitions {
        return Ok(CatalogFinding::Unchanged);
    }
    let table = known.table.object as ObjectId;
    let is_anothers =
        |owners: &Owners, partition| owners.get(partition).is_some_and(|&owner| owner != table);
    let has_lost_one = state.partitions.iter().any(|partition| is_anothers(owners, partition));
    let mut gained = now
        .partitions
        .iter()
        .filter(|partition| state.partitions.binary_search(partition).is_err());
    if has_lost_one || gained.any(|partition| is_anothers(first_owners, partition)) {
        return Ok(CatalogFinding::NeedsReload(PARTITION_SWITCHED.to_owned()));
    }
    state.partitions.clone_from(&now.partitions);
    Ok(CatalogFinding::SourceStateChanged(OpaqueJson::of(&state)?))
}
