//! Reads the catalogue without waiting for other sessions.
//!
//! Until DDL is committed, its table's rows in the system views are locked, and any scan of those
//! views waits for it. A query by id waits only if it asks for that table.

use piste_model::{ErrorScope, Result};

use crate::connection::{Connection, Row};
use crate::sql;

/// The server's id for a table, which survives a rename.
pub(crate) type ObjectId = i32;

/// The most tables that one query asks about. A long IN list is slow to compile.
pub(crate) const IDS_PER_QUERY: usize = 500;

/// What the catalogue shows of some tables.
#[derive(Default)]
pub(crate) struct Unlocked {
    pub(crate) rows: Vec<Row>,
    /// The tables that could not be read.
    pub(crate) locked: Vec<ObjectId>,
}

/// Runs queries, and gives `None` if they meet a lock.
pub(crate) async fn unless_locked(
    connection: &mut Connection,
    sql: &str,
) -> Result<Option<Vec<Row>>> {
    // The setting ends with the call, as that goes through sp_executesql.
    match connection.rows(&format!("SET LOCK_TIMEOUT 0; {sql}"), &[]).await {
        Err(error) if error.scope == ErrorScope::Lock => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Reads about all of these tables that are not locked. `query` takes a list of ids.
pub(crate) async fn read_by_id(
    connection: &mut Connection,
    ids: &[ObjectId],
    query: impl Fn(&str) -> String,
) -> Result<Unlocked> {
    let mut found = Unlocked::default();
    let mut to_read: Vec<_> = ids.chunks(IDS_PER_QUERY).collect();
    while let Some(ids) = to_read.pop() {
        match unless_locked(connection, &query(&id_list(ids))).await? {
            Some(rows) => found.rows.extend(rows),
            None if ids.len() == 1 => found.locked.extend(ids),
            None => {
                let (first_half, second_half) = ids.split_at(ids.len() / 2);
                to_read.extend([first_half, second_half]);
            }
        }
    }
    Ok(found)
}

pub(crate) fn id_list(ids: &[ObjectId]) -> String {
    sql::list(ids.iter().map(ToString::to_string))
}
