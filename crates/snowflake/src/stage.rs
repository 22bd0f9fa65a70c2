//! The stage to which piste uploads its files, and the file format with which queries read them.
//!
//! A query can name no format of its own, unlike a COPY. It takes that of the stage. The stage of
//! an earlier release has none until `piste prepare` is run again.

use piste_model::Result;

use crate::client::SnowflakeSession;
use crate::names::own_stage;

const FILE_FORMAT: &str = "FILE_FORMAT = (TYPE = PARQUET USE_VECTORIZED_SCANNER = TRUE \
    USE_LOGICAL_TYPE = TRUE BINARY_AS_TEXT = FALSE NULL_IF = ())";

pub(crate) fn create_sql(database: &str) -> String {
    format!("CREATE STAGE IF NOT EXISTS {} {FILE_FORMAT}", own_stage(database))
}

pub(crate) fn set_format_sql(database: &str) -> String {
    format!("ALTER STAGE {} SET {FILE_FORMAT}", own_stage(database))
}

/// Whether queries can read piste's files in the stage. `None` if this role sees no such stage.
pub(crate) async fn has_format(session: &SnowflakeSession, database: &str) -> Result<Option<bool>> {
    let describe = format!("DESCRIBE STAGE {}", own_stage(database));
    let Some(properties) = session.query_if_exists(&describe).await? else { return Ok(None) };
    Ok(Some(properties.rows().any(|row| {
        row.get("parent_property") == Some("STAGE_FILE_FORMAT")
            && row.get("property") == Some("TYPE")
            && row.get("property_value") == Some("PARQUET")
    })))
}
