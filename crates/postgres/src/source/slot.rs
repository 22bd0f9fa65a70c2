//! Replication slots: their state, and making, moving and dropping them.

use std::pin::pin;
use std::time::Duration;

use piste_home::Host;
use piste_model::{Error, Position, Result, SlotStatus};
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::lsn;
use crate::client::{Client, Purpose};

/// A wait is reported, and looked at again, after this long.
pub(super) const WAIT_INTERVAL: Duration = Duration::from_secs(1);
const RELEASE_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// A value, or in words why changes were missed. That is a finding, and no failure of the query
/// that made it, so the caller decides which error it becomes.
pub(crate) type OrGap<T> = Result<T, String>;

/// The name of a trail's slot and publication.
pub fn slot_name(trail: Uuid) -> String {
    format!("piste_{}", trail.simple())
}

/// A row of `pg_replication_slots`. Older versions lack some of its columns.
#[derive(Debug, Deserialize)]
pub(crate) struct Slot {
    slot_name: String,
    confirmed_flush_lsn: Option<String>,
    wal_status: Option<String>,
    /// The bytes of log that the server keeps for it.
    retained: Option<i64>,
    safe_wal_size: Option<i64>,
    #[serde(default)]
    invalidation_reason: Option<String>,
    /// Standbys may keep a copy of it.
    #[serde(default)]
    pub(super) failover: bool,
    /// It is such a copy, which a standby keeps in step with the primary's.
    #[serde(default)]
    pub(super) synced: bool,
    pub(super) temporary: bool,
}

impl Slot {
    /// Looks a slot up, on a primary or a standby.
    pub(crate) async fn named(client: &mut Client, name: &str) -> Result<Option<Self>> {
        let end =
            if client.is_standby { "pg_last_wal_replay_lsn()" } else { "pg_current_wal_lsn()" };
        let sql = format!(
            "SELECT to_jsonb(s) || jsonb_build_object('retained', {end} - restart_lsn) \
             FROM pg_replication_slots s WHERE slot_name = '{name}'"
        );
        Ok(client.json(&sql).await?.pop())
    }

    /// Fails as transient unless the slot is confirmed exactly to this position.
    pub(super) async fn require_at(
        client: &mut Client,
        name: &str,
        position: &Position,
    ) -> Result<()> {
        match Self::named(client, name).await? {
            Some(slot) if slot.confirmed_position()?.as_ref() == Ok(position) => Ok(()),
            _ => Err(Error::transient(format!(
                "the replication slot {name} is no longer at {position}"
            ))),
        }
    }

    fn is_lost(&self) -> bool {
        self.wal_status.as_deref() == Some("lost") || self.invalidation_reason.is_some()
    }

    /// Where it has been confirmed to, or why it is of no use.
    pub(super) fn confirmed_position(&self) -> Result<OrGap<Position>> {
        if let Some(confirmed) = &self.confirmed_flush_lsn
            && !self.is_lost()
        {
            return Ok(Ok(lsn::parse(confirmed)?));
        }
        let cause = match self.invalidation_reason.as_deref() {
            None | Some("wal_removed") => "see max_slot_wal_keep_size",
            Some("idle_timeout") => "see idle_replication_slot_timeout",
            Some("rows_removed") => "see hot_standby_feedback",
            Some("wal_level_insufficient") => "see wal_level",
            Some(other) => other,
        };
        let name = &self.slot_name;
        Ok(Err(format!("the server has invalidated the replication slot {name} ({cause})")))
    }

    /// What `piste status` shows of it.
    pub(crate) fn status(&self) -> SlotStatus {
        let bytes = |size: i64| size.max(0).unsigned_abs();
        let state = match &self.wal_status {
            Some(status) if !self.is_lost() => status,
            _ => "lost",
        };
        SlotStatus {
            name: self.slot_name.clone(),
            state: state.to_owned(),
            retained_bytes: self.retained.map_or(0, bytes),
            safe_bytes: self.safe_wal_size.map(bytes),
            failover: self.failover,
        }
    }
}

/// Ends the session that reads the slot. The sender of a capture that has just ended holds it for
/// a moment.
pub(super) async fn end_reader(client: &mut Client, name: &str) -> Result<()> {
    let sql = format!(
        "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots \
         WHERE slot_name = '{name}' AND active"
    );
    client.run(&sql).await
}

/// Drops the slot, if it exists.
pub(super) async fn drop(client: &mut Client, name: &str) -> Result<()> {
    end_reader(client, name).await?;
    let sql = format!(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots \
         WHERE slot_name = '{name}'"
    );
    client.run(&sql).await
}

/// Moves the slot forward without sending the changes on the way.
pub(super) async fn advance(client: &mut Client, name: &str, to: &Position) -> Result<()> {
    end_reader(client, name).await?;
    advance_free(client, name, to).await
}

/// Waits until the sender of a connection that has just been closed has let go of the slot. One
/// that takes long over that is ended.
pub(super) async fn wait_until_free(client: &mut Client, name: &str) -> Result<()> {
    let sql = format!(
        "SELECT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = '{name}' AND active)"
    );
    let deadline = Instant::now() + WAIT_INTERVAL;
    while client.is_true(&sql).await? {
        if Instant::now() >= deadline {
            return end_reader(client, name).await;
        }
        sleep(RELEASE_POLL_INTERVAL).await;
    }
    Ok(())
}

/// As [`advance`], for a slot that nothing reads.
pub(super) async fn advance_free(client: &mut Client, name: &str, to: &Position) -> Result<()> {
    let lsn = lsn::to_text(to)?;
    client.run(&format!("SELECT pg_replication_slot_advance('{name}', '{lsn}')")).await
}

/// A slot that has just been made, and the connection that made it.
pub(super) struct CreatedSlot {
    pub(super) connection: Client,
    pub(super) position: Position,
    /// The name of its snapshot, if one was exported. It lasts until the connection's next command.
    pub(super) snapshot: String,
}

/// Runs CREATE_REPLICATION_SLOT with these arguments.
///
/// The server first waits for every open transaction that has written, in any database. Meanwhile
/// `watcher` finds out which, and `report_wait` is called whenever that changes.
pub(super) async fn create<F: Future<Output = Result<()>>>(
    host: &Host,
    arguments: &str,
    watcher: &mut Client,
    report_wait: impl Fn(String) -> F,
) -> Result<CreatedSlot> {
    let mut connection = Client::connect(host, "piste", Purpose::Replication).await?;
    // Without it, the server would go on waiting, and keep the slot, after piste has gone.
    connection.try_set("client_connection_check_interval", "'2s'").await?;
    let [process] = connection.row("SELECT pg_backend_pid()").await?;
    connection.incoming.wait_without_limit();
    let [_name, position, snapshot, _plugin] = {
        let command = format!("CREATE_REPLICATION_SLOT {arguments}");
        let mut creation = pin!(connection.row(&command));
        let mut reported = None;
        loop {
            if let Ok(created) = tokio::time::timeout(WAIT_INTERVAL, &mut creation).await {
                break created?;
            }
            let blockers = transactions(watcher, &format!("pg_blocking_pids({process})")).await?;
            let reason = format!("{blockers} to end, as a snapshot needs that");
            if reported.as_ref() != Some(&reason) {
                report_wait(reason.clone()).await?;
                reported = Some(reason);
            }
        }
    };
    Ok(CreatedSlot { connection, position: lsn::parse(&position)?, snapshot })
}

/// Names, for a message, the open transactions of the processes in an SQL array.
pub(super) async fn transactions(client: &mut Client, processes: &str) -> Result<String> {
    let sql = format!(
        "SELECT string_agg(format('process %s (user %s, database %s)', pid, usename, datname), ', ' ORDER BY pid)
         FROM pg_stat_activity WHERE pid = ANY ({processes})"
    );
    let [named] = client.row(&sql).await?;
    if named.is_empty() {
        return Ok("an open or prepared transaction".to_owned());
    }
    Ok(format!("the open transaction of {named}"))
}
