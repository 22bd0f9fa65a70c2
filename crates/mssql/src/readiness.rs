//! Finds out how much of `piste prepare database=source` has been done in a database.

use piste_model::{Error, Result};

use crate::connection::Connection;

/// Which of the things that a capture needs a database has.
pub(crate) struct SourceReadiness {
    pub(crate) has_cdc: bool,
    pub(crate) allows_snapshots: bool,
    pub(crate) has_schema: bool,
    pub(crate) has_instances_table: bool,
    pub(crate) has_watermark_table: bool,
    pub(crate) watermark_table_has_cdc: bool,
}

impl SourceReadiness {
    pub(crate) async fn read(connection: &mut Connection) -> Result<Self> {
        let sql = "SELECT d.is_cdc_enabled, d.snapshot_isolation_state, SCHEMA_ID(N'piste'), \
                     (SELECT t.is_tracked_by_cdc FROM sys.tables AS t \
                      WHERE t.object_id = OBJECT_ID(N'piste.marks')), \
                     OBJECT_ID(N'piste.instances') \
                   FROM sys.databases AS d WHERE d.name = DB_NAME()";
        let row = connection.row(sql, &[]).await?;
        let watermark_table_cdc: Option<bool> = row.optional(3)?;
        Ok(Self {
            has_cdc: row.get(0)?,
            allows_snapshots: row.get::<u8>(1)? == 1,
            has_schema: row.optional::<i32>(2)?.is_some(),
            has_instances_table: row.optional::<i32>(4)?.is_some(),
            has_watermark_table: watermark_table_cdc.is_some(),
            watermark_table_has_cdc: watermark_table_cdc == Some(true),
        })
    }

    /// Whether the tables that list capture instances exist: CDC's own, and `piste.instances`.
    pub(crate) fn can_list_instances(&self) -> bool {
        self.has_cdc && self.has_instances_table
    }
}

/// Fails unless the database is ready for a capture.
pub(crate) async fn check_prepared(connection: &mut Connection) -> Result<()> {
    let missing = match SourceReadiness::read(connection).await? {
        SourceReadiness { watermark_table_has_cdc: false, .. } => "CDC on piste.marks",
        SourceReadiness { has_instances_table: false, .. } => "the table piste.instances",
        _ => return Ok(()),
    };
    let database = &connection.database;
    let problem = format!("database {database} lacks {missing}. Run piste prepare database=source");
    Err(Error::config(problem).with_code(piste_connector::UNPREPARED))
}
