//! Notices whatever would make the change tables lie: they themselves report nothing.

use std::collections::HashMap;

use piste_connector::{gap, reload_command};
use piste_model::{Error, Result, TableName};

use super::schema::{self, Statement};
use super::stream::Followed;
use crate::catalog::ObjectId;
use crate::connection::{Connection, unless_refused};
use crate::lsn::Lsn;

const CHECKS: &str = "\
    SELECT t.object_id, SCHEMA_NAME(t.schema_id), t.name, CONVERT(nvarchar(23), t.modify_date, 121), c.object_id, c.start_lsn \
    FROM sys.tables AS t LEFT JOIN cdc.change_tables AS c ON c.source_object_id = t.object_id WHERE t.is_ms_shipped = 0; \
    SELECT sys.fn_cdc_get_max_lsn(), (SELECT TOP (1) start_lsn FROM cdc.lsn_time_mapping \
      WHERE start_lsn <= @P1 ORDER BY start_lsn DESC)";

/// What the catalogue says about a followed table. While it stays the same, so does the table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Sighting {
    pub(super) name: TableName,
    modified: String,
    instances: usize,
    /// Its statements that may have changed rows without logging them.
    hazards: usize,
}

/// The database's recovery fork, which a restore changes. Where the server hides that, only the
/// positions show a restore. Fails if CDC is off.
pub(crate) async fn identify(connection: &mut Connection, capture: u32) -> Result<String> {
    // On Azure SQL Database, DB_ID() need not be the id in sys.databases.
    let row = connection
        .row("SELECT is_cdc_enabled FROM sys.databases WHERE name = DB_NAME()", &[])
        .await?;
    if !row.get::<bool>(0)? {
        return Err(Error::config(format!(
            "CDC is off in database {}. Run piste prepare database=source. If this capture has run \
             before, changes were missed: then also run {}",
            connection.database,
            reload_command(capture, None)
        )));
    }
    let sql =
        "SELECT recovery_fork_guid FROM sys.database_recovery_status WHERE database_id = DB_ID()";
    let forks = unless_refused(connection.rows(sql, &[]).await)?.unwrap_or_default();
    let fork = forks.first().map(|row| row.optional::<uuid::Uuid>(0)).transpose()?.flatten();
    Ok(fork.unwrap_or_default().to_string())
}

pub(super) struct Guard {
    pub(super) capture: u32,
    pub(super) identity: String,
}

impl Guard {
    /// Fails unless the change tables hold every change after `position`. Cleanup raises an
    /// instance's start before it deletes, so call this after reading. Gives `None` for a dropped table.
    pub(super) async fn check(
        &self,
        connection: &mut Connection,
        tables: &[Followed],
        position: Lsn,
    ) -> Result<Vec<Option<Sighting>>> {
        let restored = |evidence: String| {
            let cause = format!(
                "the source database was restored or replaced ({evidence}), so the trail no longer continues it"
            );
            gap(self.capture, cause)
        };
        if identify(connection, self.capture).await? != self.identity {
            return Err(restored("its recovery fork has changed".into()));
        }
        let [instances, log] = connection.results(CHECKS, &[&position.bytes()]).await?;
        let hazards = schema::history(connection, true).await?;
        let mut by_table: HashMap<ObjectId, Vec<_>> = HashMap::new();
        for row in &instances {
            by_table.entry(row.get(0)?).or_default().push(row);
        }
        let (mut sightings, mut purged) = (Vec::new(), Vec::new());
        for followed in tables {
            let (name, source_state) = (&followed.table.name, &followed.source_state);
            let Some(rows) = by_table.get(&followed.object()) else {
                sightings.push(None);
                continue;
            };
            let Some(row) = rows
                .iter()
                .find(|row| row.optional(4).is_ok_and(|id| id == Some(source_state.change_table)))
            else {
                return Err(Error::data(format!(
                    "changes of {name} were missed: CDC was turned off for it (capture instance {}). Run {}",
                    source_state.instance,
                    reload_command(self.capture, Some(name))
                )));
            };
            let oldest = row.lsn(5)?.unwrap_or_default();
            purged.extend(
                (oldest > position.successor() && oldest.position() > source_state.from)
                    .then_some((name, oldest)),
            );
            let hazards = hazards
                .iter()
                .filter(|statement: &&Statement| statement.is_news_for(followed))
                .count();
            sightings.push(Some(Sighting {
                name: TableName::new(row.text(1)?, row.text(2)?),
                modified: row.text(3)?,
                instances: rows.len(),
                hazards,
            }));
        }
        if let Some(&(name, oldest)) = purged.first() {
            let others = purged.len() - 1;
            return Err(Error::data(format!(
                "CDC cleanup has deleted changes of {name}{} that were not captured yet: those after \
                 {position} are needed, and the oldest kept is {oldest}. Run {}, and raise the \
                 retention with sys.sp_cdc_change_job",
                if others > 0 { format!(" and {others} more tables") } else { String::new() },
                reload_command(self.capture, Some(name).filter(|_| others == 0))
            )));
        }
        for row in &log {
            let (newest, nearest) = (row.lsn(0)?.unwrap_or_default(), row.lsn(1)?);
            if newest < position || nearest.is_some_and(|nearest| nearest != position) {
                return Err(restored(format!("it does not know position {position}")));
            }
        }
        Ok(sightings)
    }
}
