//! Writes to `piste.marks`, the table through which piste puts its own messages in the log.
//!
//! A row is either a capture's watermark, which shows where a moment falls among the commits, or
//! an apply's origin, which shows who made a transaction.

use piste_model::{Origin, Result};
use uuid::Uuid;

use crate::connection::Connection;

/// The `apply_id` of a watermark. That of an origin is never negative.
const NO_APPLY: i64 = -1;

/// Statements that insert a row and delete it at once. CDC still records it.
fn insert_and_delete_sql(id: Uuid, apply: i64) -> String {
    format!(
        "INSERT INTO piste.marks (mark, apply_id) VALUES ('{id}', {apply}); \
         DELETE FROM piste.marks WHERE mark = '{id}' AND apply_id = {apply}"
    )
}

/// A statement that tells a capture of this database, if any, who has made the open transaction.
pub(crate) fn origin_sql(origin: &Origin) -> String {
    let statements = insert_and_delete_sql(origin.home, origin.apply.into());
    format!("IF OBJECT_ID(N'piste.marks') IS NOT NULL BEGIN {statements} END")
}

/// Writes a watermark in the open transaction.
pub(crate) async fn write_watermark(connection: &mut Connection, watermark: Uuid) -> Result<()> {
    connection.batch(&insert_and_delete_sql(watermark, NO_APPLY)).await
}

/// Writes a watermark in a transaction of its own.
pub(crate) async fn commit_watermark(connection: &mut Connection, watermark: Uuid) -> Result<()> {
    connection.batch("BEGIN TRANSACTION").await?;
    write_watermark(connection, watermark).await?;
    connection.batch("COMMIT").await
}
