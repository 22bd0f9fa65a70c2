//! Tells a restore or a forced failover that has lost captured changes from one that has not.
//!
//! Both start a new *recovery fork*: a history that leaves the old one at its *fork point*. CDC
//! reads only what the secondaries have, so after a failover that point is usually past the trail.

use piste_connector::{ReadPosition, reload_command};
use piste_model::{Error, Result};
use uuid::Uuid;

use crate::connection::Connection;
use crate::lsn::Lsn;

/// The key under which the trail's server state has the fork that was last accepted.
const STATE_KEY: &str = "fork";

/// The database's present history.
pub(super) struct RecoveryFork {
    /// `None` where the server hides it. Only the positions then show a restore.
    pub(super) id: Option<Uuid>,
    /// The fork that it has left, and where.
    origin: Option<(Uuid, Lsn)>,
}

/// How a fork relates to the one that a trail was read from.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Lineage {
    /// It is the same, as far as is known.
    Same,
    /// It is a new one that has all of the trail's commits.
    Continues,
    Diverges,
}

impl RecoveryFork {
    /// Fails if CDC is off.
    pub(super) async fn read(connection: &mut Connection, capture_id: u32) -> Result<Self> {
        // On Azure SQL Database, DB_ID() need not be the id in sys.databases.
        let sql = "SELECT is_cdc_enabled FROM sys.databases WHERE name = DB_NAME()";
        let has_cdc: bool = connection.row(sql, &[]).await?.get(0)?;
        if !has_cdc {
            return Err(Error::config(format!(
                "CDC is off in database {}. Run piste prepare database=source. If this capture has \
                 run before, changes were missed: then also run {}",
                connection.database,
                reload_command(capture_id, None)
            )));
        }
        let sql = "SELECT recovery_fork_guid, first_recovery_fork_guid, \
                     CAST(fork_point_lsn AS nvarchar(30)) \
                   FROM sys.database_recovery_status WHERE database_id = DB_ID()";
        let Some(row) = connection.rows_unless_refused(sql).await?.pop() else {
            return Ok(Self { id: None, origin: None });
        };
        let fork_point = row.optional::<&str>(2)?.and_then(Lsn::from_decimal);
        Ok(Self { id: row.optional(0)?, origin: row.optional(1)?.zip(fork_point) })
    }

    /// The database's identity for a new trail. It is all zeros if the fork is hidden.
    pub(super) fn identity(&self) -> String {
        self.id.unwrap_or_default().to_string()
    }

    /// `known` is the fork in which the trail has been read through `position`.
    pub(super) fn lineage(&self, known: Option<Uuid>, position: Lsn) -> Lineage {
        let (Some(known), Some(id)) = (known, self.id) else { return Lineage::Same };
        match self.origin {
            _ if known == id => Lineage::Same,
            Some((parent, fork_point)) if parent == known && fork_point > position => {
                Lineage::Continues
            }
            _ => Lineage::Diverges,
        }
    }
}

/// The fork that a trail was last read from, unless the server has always hidden it.
pub(super) fn known_fork(from: &ReadPosition) -> Option<Uuid> {
    let text = from.server_state[STATE_KEY].as_str().unwrap_or(&from.identity);
    text.parse::<Uuid>().ok().filter(|id| !id.is_nil())
}

/// The server state from which [`known_fork`] gives this one.
pub(super) fn server_state(fork: Uuid) -> serde_json::Value {
    serde_json::json!({ STATE_KEY: fork })
}

#[cfg(test)]
#[test]
fn a_fork_continues_a_trail_only_from_its_own_fork_and_past_its_end() {
    let [old, new, other] = [1, 2, 3].map(|id| Some(Uuid::from_u128(id)));
    let at = |number: &str| Lsn::from_decimal(number).unwrap();
    let fork = RecoveryFork { id: new, origin: old.zip(Some(at("200"))) };
    assert_eq!(fork.lineage(old, at("199")), Lineage::Continues);
    assert_eq!(fork.lineage(old, at("200")), Lineage::Diverges);
    assert_eq!(fork.lineage(other, at("199")), Lineage::Diverges);
    assert_eq!(fork.lineage(None, at("300")), Lineage::Same);
    assert_eq!(RecoveryFork { id: None, origin: None }.lineage(old, at("300")), Lineage::Same);
}
