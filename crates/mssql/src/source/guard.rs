//! Detects gaps in the change tables, which report none themselves: a restored database, CDC that
//! was turned off, and cleanup that has overtaken the capture.

use std::collections::HashMap;

use piste_connector::{ReadPosition, gap, reload_command};
use piste_model::{Error, Result, TableName};
use uuid::Uuid;

use super::fork::{Lineage, RecoveryFork, known_fork};
use super::listing::{Entries, Presence};
use super::polled_table::PolledTable;
use crate::catalog::ObjectId;
use crate::connection::{Connection, Row};
use crate::lsn::Lsn;

/// The newest commit, and the last one at or before `@P1`; then each instance's oldest position.
const POSITIONS_SQL: &str = "\
    SELECT sys.fn_cdc_get_max_lsn(), (SELECT TOP (1) start_lsn FROM cdc.lsn_time_mapping \
      WHERE start_lsn <= @P1 ORDER BY start_lsn DESC); \
    SELECT object_id, start_lsn FROM cdc.change_tables";

/// Checks that a database still continues a capture's trail.
pub(super) struct GapGuard {
    capture_id: u32,
    /// The recovery fork that is being read, if that is known.
    pub(super) fork: Option<Uuid>,
}

/// What a check has seen.
pub(super) struct Checked {
    /// One for each table.
    pub(super) presences: Vec<Presence>,
    /// The presences show all DDL that was committed through here.
    pub(super) newest: Lsn,
}

/// A table that has lost changes to cleanup.
struct PurgedTable<'a> {
    name: &'a TableName,
    oldest_kept: Lsn,
}

impl GapGuard {
    /// Fails if the database's history has left the trail's. Otherwise says how the two relate.
    pub(super) async fn start(
        connection: &mut Connection,
        capture_id: u32,
        from: &ReadPosition,
    ) -> Result<(Self, Lineage)> {
        let known = known_fork(from);
        let fork = RecoveryFork::read(connection, capture_id).await?;
        let guard = Self { capture_id, fork: fork.id.or(known) };
        match fork.lineage(known, Lsn::from_position(&from.point.position)?) {
            Lineage::Diverges => Err(guard.restored_error("its recovery fork has changed")),
            lineage => Ok((guard, lineage)),
        }
    }

    /// Fails unless the change tables hold every change after `position`.
    ///
    /// Cleanup raises an instance's start before it deletes, so call this after reading.
    pub(super) async fn check(
        &self,
        connection: &mut Connection,
        tables: &[PolledTable],
        position: Lsn,
    ) -> Result<Checked> {
        let fork = RecoveryFork::read(connection, self.capture_id).await?;
        if fork.lineage(self.fork, position) != Lineage::Same {
            // The next start goes by the trail's end, and knows what to do about the loads.
            return Err(Error::transient("the source has failed over, or was restored"));
        }
        let [commit_rows, instance_rows] =
            connection.result_sets(POSITIONS_SQL, &[&position.bytes()]).await?;
        let mut oldest_positions: HashMap<ObjectId, Lsn> = HashMap::new();
        for row in &instance_rows {
            oldest_positions.insert(row.get(0)?, row.optional_lsn(1)?.unwrap_or(Lsn::ZERO));
        }
        // A dropped table takes its instances along, so the tables are read after those.
        let ids: Vec<_> = tables.iter().map(PolledTable::object).collect();
        let entries = Entries::read(connection, &ids).await?;

        let mut presences = Vec::new();
        let mut purged = Vec::new();
        for polled in tables {
            let state = &polled.source_state;
            let presence = entries.presence(polled.object());
            match (oldest_positions.get(&state.change_table), &presence) {
                (_, Presence::Dropped) => {}
                (None, Presence::Locked) => {
                    return Err(Error::transient(format!(
                        "{} is being changed",
                        polled.table.name
                    )));
                }
                (None, Presence::Present(_)) => return Err(self.disabled_error(polled)),
                // An instance that was created after `position` starts later without having lost
                // anything.
                (Some(&oldest_kept), _) => {
                    if oldest_kept > position.successor()
                        && oldest_kept.position() > state.instance_start
                    {
                        purged.push(PurgedTable { name: &polled.table.name, oldest_kept });
                    }
                }
            }
            presences.push(presence);
        }
        if let [first, others @ ..] = purged.as_slice() {
            return Err(self.cleanup_error(first, others.len(), position));
        }
        let [commit_row] = commit_rows.as_slice() else {
            return Err(Error::internal("the query for the newest commit has not one row"));
        };
        Ok(Checked { presences, newest: self.check_position_is_known(commit_row, position)? })
    }

    fn disabled_error(&self, polled: &PolledTable) -> Error {
        let name = &polled.table.name;
        Error::data(format!(
            "changes of {name} were missed: CDC was turned off for it (capture instance {}). \
             Run {}",
            polled.source_state.instance,
            reload_command(self.capture_id, Some(name))
        ))
    }

    /// Fails if the database's history has no commit at `position`, where it should have one.
    /// Returns the newest commit.
    fn check_position_is_known(&self, commit_row: &Row, position: Lsn) -> Result<Lsn> {
        let newest = commit_row.optional_lsn(0)?.unwrap_or(Lsn::ZERO);
        let nearest = commit_row.optional_lsn(1)?;
        if newest < position || nearest.is_some_and(|nearest| nearest != position) {
            return Err(self.restored_error(&format!("it does not know position {position}")));
        }
        Ok(newest)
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
