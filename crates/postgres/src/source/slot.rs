//! Replication slots: their state, and making and dropping them.

use std::pin::pin;
use std::time::Duration;

use piste_home::Host;
use piste_model::{Position, Result, SlotStatus};
use serde::Deserialize;

use super::parse_lsn;
use crate::client::{Client, Purpose};

/// From this version on, standbys can keep a copy of a logical slot.
pub(crate) const HAS_FAILOVER_SLOTS: u32 = 17;
/// A wait is reported, and looked at again, after this long.
pub(super) const WAIT_INTERVAL: Duration = Duration::from_secs(1);

/// A row of `pg_replication_slots`. Older versions lack some of its columns.
#[derive(Debug, Deserialize)]
pub(crate) struct Slot {
    slot_name: String,
    confirmed_flush_lsn: Option<String>,
    wal_status: Option<String>,
    retained: Option<i64>,
    safe_wal_size: Option<i64>,
    #[serde(default)]
    invalidation_reason: Option<String>,
    #[serde(default)]
    pub(crate) failover: bool,
    /// A standby keeps it in step with the primary's.
    #[serde(default)]
    pub(crate) synced: bool,
    pub(crate) temporary: bool,
}

impl Slot {
    pub(crate) async fn named(client: &mut Client, name: &str) -> Result<Option<Self>> {
        let end =
            if client.is_standby { "pg_last_wal_replay_lsn()" } else { "pg_current_wal_lsn()" };
        let sql = format!(
            "SELECT to_jsonb(s) || jsonb_build_object('retained', {end} - restart_lsn) FROM pg_replication_slots s WHERE slot_name = '{name}'"
        );
        Ok(client.json(&sql).await?.pop())
    }

    fn is_lost(&self) -> bool {
        self.wal_status.as_deref() == Some("lost") || self.invalidation_reason.is_some()
    }

    /// Where it has been confirmed to, or why it is of no use.
    pub(crate) fn position(&self) -> Result<Result<Position, String>> {
        if let Some(confirmed) = self.confirmed_flush_lsn.as_ref().filter(|_| !self.is_lost()) {
            return parse_lsn(confirmed).map(Ok);
        }
        let cause = match self.invalidation_reason.as_deref() {
            None | Some("wal_removed") => "see max_slot_wal_keep_size",
            Some("idle_timeout") => "see idle_replication_slot_timeout",
            Some("rows_removed") => "see hot_standby_feedback",
            Some("wal_level_insufficient") => "see wal_level",
            Some(other) => other,
        };
        Ok(Err(format!(
            "the server has invalidated the replication slot {} ({cause})",
            self.slot_name
        )))
    }

    pub(crate) fn status(&self) -> SlotStatus {
        let bytes = |size: i64| size.max(0).unsigned_abs();
        let state = if self.is_lost() { None } else { self.wal_status.as_deref() };
        SlotStatus {
            name: self.slot_name.clone(),
            state: state.unwrap_or("lost").to_owned(),
            retained_bytes: self.retained.map_or(0, bytes),
            safe_bytes: self.safe_wal_size.map(bytes),
            failover: self.failover,
        }
    }
}

/// Ends the session that reads the slot. The sender of a capture that has just ended holds it for a moment.
pub(super) async fn release(client: &mut Client, name: &str) -> Result<()> {
    let sql = format!(
        "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots WHERE slot_name = '{name}' AND active"
    );
    client.run(&sql).await
}

pub(super) async fn drop(client: &mut Client, name: &str) -> Result<()> {
    release(client, name).await?;
    let sql = format!(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = '{name}'"
    );
    client.run(&sql).await
}

/// A slot that has just been made, and the connection that made it.
pub(super) struct Created {
    pub(super) connection: Client,
    pub(super) position: Position,
    /// The name of its snapshot, if one was exported. It lasts until the connection's next command.
    pub(super) snapshot: String,
}

/// Runs CREATE_REPLICATION_SLOT with these words. The server first waits for every open transaction
/// that has written, in any database. Meanwhile `watcher` finds out which, and `tell` is told.
pub(super) async fn create<F: Future<Output = Result<()>>>(
    host: &Host,
    words: &str,
    watcher: &mut Client,
    tell: impl Fn(String) -> F,
) -> Result<Created> {
    let mut connection = Client::connect(host, "piste", Purpose::Replication).await?;
    // Without it, the server would go on waiting, and keep the slot, after piste has gone.
    connection.try_set("client_connection_check_interval", "'2s'").await?;
    let [process] = connection.row("SELECT pg_backend_pid()").await?;
    connection.incoming.wait_without_limit();
    let [_, position, snapshot] = {
        let command = format!("CREATE_REPLICATION_SLOT {words}");
        let mut creation = pin!(connection.row(&command));
        let mut told = None;
        loop {
            if let Ok(created) = tokio::time::timeout(WAIT_INTERVAL, &mut creation).await {
                break created?;
            }
            let blockers = transactions(watcher, &format!("pg_blocking_pids({process})")).await?;
            let reason = format!("{blockers} to end, as a snapshot needs that");
            if told.as_ref() != Some(&reason) {
                tell(reason.clone()).await?;
                told = Some(reason);
            }
        }
    };
    Ok(Created { connection, position: parse_lsn(&position)?, snapshot })
}

/// Names the open transactions of the processes in an SQL array.
pub(super) async fn transactions(client: &mut Client, processes: &str) -> Result<String> {
    let sql = format!(
        "SELECT string_agg(format('process %s (user %s, database %s)', pid, usename, datname), ', ' ORDER BY pid)
         FROM pg_stat_activity WHERE pid = ANY ({processes})"
    );
    let [named] = client.row(&sql).await?;
    Ok(match named.as_str() {
        "" => "an open or prepared transaction".to_owned(),
        _ => format!("the open transaction of {named}"),
    })
}
