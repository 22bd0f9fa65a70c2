//! Detects gaps in the change tables, which report none themselves: a restored database, CDC that
//! was turned off, and cleanup that has overtaken the capture.

use std::collections::HashMap;

use piste_connector::{gap, reload_command};
use piste_model::{Error, Result, TableName};
use uuid::Uuid;

use super::ddl_history;
use super::polled_table::{CatalogVersion, PolledTable};
use crate::catalog::ObjectId;
use crate::connection::{Connection, Row};
use crate::lsn::Lsn;

/// Two queries. The first has a row for each capture instance of each table, and one for each table
/// that has none. The second gives the newest commit, and the last one at or before `@P1`.
const CHECK_SQL: &str = "\
    SELECT t.object_id, SCHEMA_NAME(t.schema_id), t.name, \
      CONVERT(nvarchar(23), t.modify_date, 121), c.object_id, c.start_lsn \
    FROM sys.tables AS t LEFT JOIN cdc.change_tables AS c ON c.source_object_id = t.object_id \
    WHERE t.is_ms_shipped = 0; \
    SELECT sys.fn_cdc_get_max_lsn(), (SELECT TOP (1) start_lsn FROM cdc.lsn_time_mapping \
      WHERE start_lsn <= @P1 ORDER BY start_lsn DESC)";

/// Returns the id of the database's recovery fork, which a restore changes. Fails if CDC is off.
///
/// Where the server hides the fork the id is all zeros, and only the positions show a restore.
pub(super) async fn database_identity(
    connection: &mut Connection,
    capture_id: u32,
) -> Result<String> {
    // On Azure SQL Database, DB_ID() need not be the id in sys.databases.
    let sql = "SELECT is_cdc_enabled FROM sys.databases WHERE name = DB_NAME()";
    let has_cdc: bool = connection.row(sql, &[]).await?.get(0)?;
    if !has_cdc {
        return Err(Error::config(format!(
            "CDC is off in database {}. Run piste prepare database=source. If this capture has run \
             before, changes were missed: then also run {}",
            connection.database,
            reload_command(capture_id, None)
        )));
    }
    let sql =
        "SELECT recovery_fork_guid FROM sys.database_recovery_status WHERE database_id = DB_ID()";
    let fork = match connection.rows_unless_refused(sql).await?.first() {
        Some(row) => row.optional::<Uuid>(0)?,
        None => None,
    };
    Ok(fork.unwrap_or(Uuid::nil()).to_string())
}

/// Checks that a database still continues a capture's trail.
pub(super) struct GapGuard {
    pub(super) capture_id: u32,
    /// What [`database_identity`] gave when the trail began.
    pub(super) identity: String,
}

/// A table that has lost changes to cleanup.
struct PurgedTable<'a> {
    name: &'a TableName,
    oldest_kept: Lsn,
}

impl GapGuard {
    /// Fails unless the change tables hold every change after `position`. Returns each table's
    /// version in the catalogue, or `None` for one that was dropped.
    ///
    /// Cleanup raises an instance's start before it deletes, so call this after reading.
    pub(super) async fn check(
        &self,
        connection: &mut Connection,
        tables: &[PolledTable],
        position: Lsn,
    ) -> Result<Vec<Option<CatalogVersion>>> {
        if database_identity(connection, self.capture_id).await? != self.identity {
            return Err(self.restored_error("its recovery fork has changed"));
        }
        let [instance_rows, commit_rows] =
            connection.result_sets(CHECK_SQL, &[&position.bytes()]).await?;
        let risky_ddl = ddl_history::risky(connection).await?;
        let mut rows_by_table: HashMap<ObjectId, Vec<&Row>> = HashMap::new();
        for row in &instance_rows {
            rows_by_table.entry(row.get(0)?).or_default().push(row);
        }

        let mut versions = Vec::new();
        let mut purged = Vec::new();
        for polled in tables {
            let Some(rows) = rows_by_table.get(&polled.object()) else {
                versions.push(None);
                continue;
            };
            let state = &polled.source_state;
            let row = self.row_of_instance(polled, rows)?;
            let oldest_kept = row.optional_lsn(5)?.unwrap_or(Lsn::ZERO);
            // An instance that was created after `position` starts later without having lost
            // anything.
            if oldest_kept > position.successor() && oldest_kept.position() > state.instance_start {
                purged.push(PurgedTable { name: &polled.table.name, oldest_kept });
            }
            versions.push(Some(CatalogVersion {
                name: TableName::new(row.text(1)?, row.text(2)?),
                modify_date: row.text(3)?,
                capture_instances: rows.len(),
                risky_statements: risky_ddl.iter().filter(|ddl| ddl.is_new_for(state)).count(),
            }));
        }
        if let [first, others @ ..] = purged.as_slice() {
            return Err(self.cleanup_error(first, others.len(), position));
        }
        for row in &commit_rows {
            self.check_position_is_known(row, position)?;
        }
        Ok(versions)
    }

    /// Finds, among a table's rows, that of the instance which it is read from.
    fn row_of_instance<'r>(&self, polled: &PolledTable, rows: &[&'r Row]) -> Result<&'r Row> {
        for &row in rows {
            if row.optional(4)? == Some(polled.source_state.change_table) {
                return Ok(row);
            }
        }
        let name = &polled.table.name;
        Err(Error::data(format!(
            "changes of {name} were missed: CDC was turned off for it (capture instance {}). \
             Run {}",
            polled.source_state.instance,
            reload_command(self.capture_id, Some(name))
        )))
    }

    /// Fails if the database's history has no commit at `position`, where it should have one.
    fn check_position_is_known(&self, commit_row: &Row, position: Lsn) -> Result<()> {
        let newest = commit_row.optional_lsn(0)?.unwrap_or(Lsn::ZERO);
        let nearest = commit_row.optional_lsn(1)?;
        if newest < position || nearest.is_some_and(|nearest| nearest != position) {
            return Err(self.restored_error(&format!("it does not know position {position}")));
        }
        Ok(())
    }

    fn restored_error(&self, evidence: &str) -> Error {
        let cause = format!(
            "the source database was restored or replaced ({evidence}), \
             so the trail no longer continues it"
        );
        gap(self.capture_id, cause)
    }

    fn cleanup_error(&self, first: &PurgedTable<'_>, other_tables: usize, position: Lsn) -> Error {
        let PurgedTable { name, oldest_kept } = *first;
        let others = if other_tables > 0 {
            format!(" and {other_tables} more tables")
        } else {
            String::new()
        };
        let only_table = if other_tables == 0 { Some(name) } else { None };
        Error::data(format!(
            "CDC cleanup has deleted changes of {name}{others} that were not captured yet: those \
             after {position} are needed, and the oldest kept is {oldest_kept}. Run {}, and raise \
             the retention with sys.sp_cdc_change_job",
            reload_command(self.capture_id, only_table)
        ))
    }
}
