//! The checkpoint table: one row, which every transaction of an apply updates first and last.
//!
//! The first update is the fence, and takes the table's lock. The last stores the checkpoint and
//! proves that the transaction is still the same one: had it been aborted in between, the later
//! statements would have opened another, unfenced.

use piste_connector::{CHECKPOINT_VERSION, StoredCheckpoint};
use piste_model::{Checkpoint, CommitId, Error, Result};

use crate::client::Session;
use crate::names::Names;
use crate::sql;

pub(crate) const NOT_PREPARED: &str = "Run piste prepare database=target, and grant this role USAGE and CREATE TABLE on schema PISTE \
     and READ and WRITE on its stage FILES";

pub(crate) async fn read(session: &Session, names: &Names) -> Result<StoredCheckpoint> {
    let table = names.checkpoint();
    let select = format!("SELECT FORMAT_VERSION, EPOCH, COMMIT_NUMBER, STATE FROM {table}");
    let answer = match session.run_if_exists(&select).await? {
        Some(answer) => answer,
        None => {
            // Created with its row, so that two first starts cannot each add one.
            let create = format!(
                "CREATE TABLE IF NOT EXISTS {table} AS SELECT {CHECKPOINT_VERSION}::NUMBER(9,0) AS FORMAT_VERSION, \
                 0::NUMBER(18,0) AS EPOCH, 0::NUMBER(18,0) AS COMMIT_NUMBER, NULL::VARCHAR(16777216) AS STATE"
            );
            session.run(&create).await.map_err(|error| {
                error.context(format!("cannot create {table}")).config_advice(NOT_PREPARED)
            })?;
            session.run(&select).await?
        }
    };
    let rows: Vec<_> = answer.rows().collect();
    let [row] = &rows[..] else {
        return Err(Error::data(format!(
            "the checkpoint table {table} is damaged: it has {} rows. Restore it with its target tables",
            rows.len()
        )));
    };
    StoredCheckpoint::parse(
        &table,
        ["FORMAT_VERSION", "EPOCH", "COMMIT_NUMBER", "STATE"].map(|column| row.get(column)),
    )
}

/// Snowflake answers MAX of a number from its metadata, without a warehouse.
pub(crate) async fn is_at(session: &Session, names: &Names, id: CommitId) -> Result<bool> {
    let sql = format!("SELECT MAX(COMMIT_NUMBER) AS COMMIT_NUMBER FROM {}", names.checkpoint());
    let answer = session.run_if_exists(&sql).await?;
    Ok(answer.is_some_and(|answer| {
        answer.rows().any(|row| row.number("COMMIT_NUMBER").ok() == Some(id.number))
    }))
}

pub(crate) async fn fence(
    session: &Session,
    names: &Names,
    from: CommitId,
    to: CommitId,
) -> Result<()> {
    update(session, names, &format!("EPOCH = {}, COMMIT_NUMBER = {}", to.epoch, to.number), from)
        .await
}

pub(crate) async fn store(
    session: &Session,
    names: &Names,
    id: CommitId,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let state = StoredCheckpoint::state(checkpoint)?;
    update(session, names, &format!("STATE = {}", sql::literal(&state)), id).await
}

async fn update(session: &Session, names: &Names, set: &str, at: CommitId) -> Result<()> {
    let table = names.checkpoint();
    let sql = format!(
        "UPDATE {table} SET {set} WHERE EPOCH = {} AND COMMIT_NUMBER = {}",
        at.epoch, at.number
    );
    StoredCheckpoint::fenced(
        &table,
        session.run(&sql).await?.total("number of rows updated")? as usize,
    )
}
