//! The checkpoint table: one row, which every transaction of an apply updates first and last.
//!
//! The first update is the fence, and takes the table's lock. The last stores the checkpoint and
//! proves that the transaction is still the same one: had it been aborted in between, the later
//! statements would have opened another, unfenced.
//!
//! Snowflake does not promise that statements which run at the same time leave a transaction whole.
//! So before those, the transaction writes its own id in front of the stored state. The last update
//! must find it there, and takes it away. A state that is read with such a mark was committed with
//! only a part of its batch.

use piste_connector::{CHECKPOINT_VERSION, StoredCheckpoint};
use piste_model::{Checkpoint, CommitId, Error, Result};

use crate::client::{ResultSet, SnowflakeSession};
use crate::names::{ObjectNames, PREPARE_ADVICE};
use crate::sql;

/// SQL for the mark of the open transaction.
const MARK: &str = "CURRENT_TRANSACTION() || ':'";

/// Whether the open transaction has put its mark in front of the state.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Marked {
    Yes,
    #[default]
    No,
}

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
    if let Some(mark_length) = row.get("STATE").and_then(mark_length) {
        return Err(Error::data(format!(
            "Snowflake has committed a part of a batch by itself, so some changes could be written \
             twice. Set parallelstatements=1, reload this apply's tables, and then run \
             UPDATE {table} SET STATE = SUBSTR(STATE, {});",
            mark_length + 1
        )));
    }
    StoredCheckpoint::parse(table, cells)
}

/// The length of the transaction's mark in front of a state, if there is one.
fn mark_length(state: &str) -> Option<usize> {
    let (id, _) = state.split_once(':')?;
    id.bytes().all(|byte| byte.is_ascii_digit()).then_some(id.len() + 1)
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
    update_row(session, names, &assignments, &is_at_sql(from)).await
}

/// Puts the open transaction's mark in front of the state.
pub(crate) async fn mark(session: &SnowflakeSession, names: &ObjectNames) -> Result<()> {
    let assignment = format!("STATE = {MARK} || STATE");
    update_row(session, names, &assignment, "CURRENT_TRANSACTION() IS NOT NULL").await
}

/// A transaction's last update: stores the checkpoint under the id that [`fence`] has set.
pub(crate) async fn store(
    session: &SnowflakeSession,
    names: &ObjectNames,
    id: CommitId,
    checkpoint: &Checkpoint,
    marked: Marked,
) -> Result<()> {
    let state = StoredCheckpoint::state(checkpoint)?;
    let assignment = format!("STATE = {}", sql::literal(&state));
    let mut condition = is_at_sql(id);
    if marked == Marked::Yes {
        condition += &format!(" AND STARTSWITH(STATE, {MARK})");
    }
    update_row(session, names, &assignment, &condition).await
}

fn is_at_sql(id: CommitId) -> String {
    format!("EPOCH = {} AND COMMIT_NUMBER = {}", id.epoch, id.number)
}

/// Updates the row. Fails as transient if it does not meet the condition.
async fn update_row(
    session: &SnowflakeSession,
    names: &ObjectNames,
    assignments: &str,
    condition: &str,
) -> Result<()> {
    let table = names.checkpoint_table();
    let update = format!("UPDATE {table} SET {assignments} WHERE {condition}");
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
