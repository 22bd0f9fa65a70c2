//! The checkpoint table: one row, which every transaction of an apply updates first and last.
//!
//! The first update is the fence, and takes the table's lock. The last stores the checkpoint and
//! proves that the transaction is still the same one: had it been aborted in between, the later
//! statements would have opened another, unfenced.

use piste_connector::{CHECKPOINT_VERSION, StoredCheckpoint};
use piste_model::{Checkpoint, CommitId, Error, Result};

use crate::client::{ResultSet, SnowflakeSession};
use crate::names::{ObjectNames, PREPARE_ADVICE};
use crate::sql;

/// Reads the checkpoint, and first creates its table if that is missing.
pub(crate) async fn read(
    session: &SnowflakeSession,
    names: &ObjectNames,
) -> Result<StoredCheckpoint> {
    let table = names.checkpoint_table();
    let select = select_sql(&table);
    let result = match session.query_if_exists(&select).await? {
        Some(result) => result,
        None => {
            create_table(session, &table).await?;
            session.query(&select).await?
        }
    };
    parse(&table, &result)
}

/// Reads the checkpoint, if there is one. It creates nothing.
pub(crate) async fn read_if_present(
    session: &SnowflakeSession,
    names: &ObjectNames,
) -> Result<Option<Checkpoint>> {
    let table = names.checkpoint_table();
    let Some(result) = session.query_if_exists(&select_sql(&table)).await? else { return Ok(None) };
    Ok(parse(&table, &result)?.checkpoint)
}

fn select_sql(table: &str) -> String {
    format!("SELECT FORMAT_VERSION, EPOCH, COMMIT_NUMBER, STATE FROM {table}")
}

fn parse(table: &str, result: &ResultSet) -> Result<StoredCheckpoint> {
    let rows: Vec<_> = result.rows().collect();
    let [row] = &rows[..] else {
        return Err(Error::data(format!(
            "the checkpoint table {table} is damaged: it has {} rows. \
             Restore it with its target tables",
            rows.len()
        )));
    };
    let cells = ["FORMAT_VERSION", "EPOCH", "COMMIT_NUMBER", "STATE"].map(|column| row.get(column));
    StoredCheckpoint::parse(table, cells)
}

/// Creates the table and its row in one statement, so that two first starts cannot each add a row.
async fn create_table(session: &SnowflakeSession, table: &str) -> Result<()> {
    let create = format!(
        "CREATE TABLE IF NOT EXISTS {table} AS \
         SELECT {CHECKPOINT_VERSION}::NUMBER(9,0) AS FORMAT_VERSION, 0::NUMBER(18,0) AS EPOCH, \
         0::NUMBER(18,0) AS COMMIT_NUMBER, NULL::VARCHAR(16777216) AS STATE"
    );
    let created = session.execute(&create).await;
    created.map_err(|error| {
        error.context(format!("cannot create {table}")).config_advice(PREPARE_ADVICE)
    })
}

/// Whether the stored commit number is that of `id`. This wakes no warehouse, since Snowflake
/// takes the MAX of a number from its metadata.
pub(crate) async fn is_at(
    session: &SnowflakeSession,
    names: &ObjectNames,
    id: CommitId,
) -> Result<bool> {
    let table = names.checkpoint_table();
    let select = format!("SELECT MAX(COMMIT_NUMBER) AS COMMIT_NUMBER FROM {table}");
    let Some(result) = session.query_if_exists(&select).await? else { return Ok(false) };
    Ok(result.rows().any(|row| row.number("COMMIT_NUMBER").is_ok_and(|stored| stored == id.number)))
}

/// A transaction's first update: moves the checkpoint's id on, if it is still `from`.
pub(crate) async fn fence(
    session: &SnowflakeSession,
    names: &ObjectNames,
    from: CommitId,
    to: CommitId,
) -> Result<()> {
    let assignments = format!("EPOCH = {}, COMMIT_NUMBER = {}", to.epoch, to.number);
    update_if_at(session, names, &assignments, from).await
}

/// A transaction's last update: stores the checkpoint under the id that [`fence`] has set.
pub(crate) async fn store(
    session: &SnowflakeSession,
    names: &ObjectNames,
    id: CommitId,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let state = StoredCheckpoint::state(checkpoint)?;
    let assignment = format!("STATE = {}", sql::literal(&state));
    update_if_at(session, names, &assignment, id).await
}

/// Updates the row. Fails as transient if it has another id than `expected`.
async fn update_if_at(
    session: &SnowflakeSession,
    names: &ObjectNames,
    assignments: &str,
    expected: CommitId,
) -> Result<()> {
    let table = names.checkpoint_table();
    let update = format!(
        "UPDATE {table} SET {assignments} WHERE EPOCH = {} AND COMMIT_NUMBER = {}",
        expected.epoch, expected.number
    );
    let updated_rows = session.query(&update).await?.sum("number of rows updated")?;
    StoredCheckpoint::check_fence(&table, updated_rows as usize)
}

/// Aborts the open transactions on this checkpoint. A dead client's transaction would keep its
/// locks for minutes, or for hours.
pub(crate) async fn abort_transactions(
    session: &SnowflakeSession,
    names: &ObjectNames,
) -> Result<()> {
    let own_name = names.transaction();
    let transactions = session.query("SHOW TRANSACTIONS").await?;
    for row in transactions.rows().filter(|row| row.get("name") == Some(&own_name)) {
        let id = row.number("id")?;
        tracing::info!("aborting transaction {id}, which an earlier run left open");
        let abort = format!("SELECT SYSTEM$ABORT_TRANSACTION({id})");
        // It may have ended by itself since.
        if let Err(refusal) = session.try_query(&abort).await? {
            tracing::warn!("{}", Error::from(refusal));
        }
    }
    Ok(())
}
