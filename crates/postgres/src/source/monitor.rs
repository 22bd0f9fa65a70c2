//! Watches the server beside the stream, and does there what has to wait for a lock.

use std::sync::Arc;
use std::time::Duration;

use chrono::{TimeDelta, Utc};
use piste_connector::Health;
use piste_model::{Error, Result};
use tokio::time::{Instant, sleep};

use super::publication::{Publication, Unpublished};
use super::shared::SharedContext;
use super::slot::Slot;
use super::standbys;
use crate::catalog::queries;
use crate::client::{Client, is_lock_failure};
use crate::event_trigger::TriggerState;
use crate::sql;
use crate::versions::LOGS_GENERATED_COLUMNS;

/// The least time between two rounds.
const INTERVAL: Duration = Duration::from_secs(1);
/// Checking a large publication takes at most one part in so many of the time.
const DUTY_CYCLE: u32 = 20;

/// The monitor's task, which runs until it is dropped.
///
/// A failure here is no news: the stream has lost its connection too, or the next round succeeds.
pub(super) async fn run(shared: Arc<SharedContext>) {
    let mut pause = INTERVAL;
    loop {
        sleep(pause).await;
        match run_round(&shared).await {
            Ok(check_time) => pause = INTERVAL.max(check_time * DUTY_CYCLE),
            Err(error) => tracing::debug!("cannot look at the source: {error}"),
        }
    }
}

/// Returns how long the check took, without the waits for locks.
async fn run_round(shared: &SharedContext) -> Result<Duration> {
    let mut client = shared.take_connection().await?;
    let started = Instant::now();
    check_server(shared, &mut client).await?;
    let check_time = started.elapsed();
    unpublish_locked_tables(shared, &mut client).await?;
    publish_locked_tables(shared, &mut client).await?;
    shared.give_back(client);
    Ok(check_time)
}

/// Keeps the publication harmless, keeps the event trigger told of the DDL masks, and notes the
/// server's health. It waits for no lock.
pub(super) async fn check_server(shared: &SharedContext, client: &mut Client) -> Result<()> {
    let problems = protect_writes(shared, client).await?;
    let mut health = Health { problems, ..Health::default() };
    health.clock_lead = Some(clock_lead(client).await?);
    let trigger = TriggerState::of(client).await?;
    health.notices.extend(trigger.warning());
    if trigger.takes_registrations() {
        match shared.publication.register(client, &shared.config.ddl).await {
            Err(error) if !error.is_transient() => {
                health.notices.push(format!("cannot register with the event trigger: {error}"));
            }
            Err(error) if is_lock_failure(&error) => {}
            outcome => outcome?,
        }
    }
    let slot = Slot::named(client, &shared.publication.name).await?;
    health.slot = slot.as_ref().map(Slot::status);
    let is_failover_slot = slot.is_some_and(|slot| slot.failover);
    let held_back = if is_failover_slot { standbys::holding_back(client).await? } else { None };
    health.notices.extend(standbys::synchronous_warning(client).await?);
    shared.with(|state| {
        state.health = health;
        state.held_back = held_back;
    });
    Ok(())
}

/// Takes each table out of the publication whose writes would fail in it, and returns a problem for
/// each that has to stay. The event trigger does that at once, but it may be missing, and
/// pg_upgrade to 18 brings this about with no DDL.
async fn protect_writes(shared: &SharedContext, client: &mut Client) -> Result<Vec<Error>> {
    let publication = &shared.publication;
    try_publish_generated_columns(publication, client).await?;
    let mut problems = Vec::new();
    for (object, table) in publication.blocked_tables(client, None).await? {
        match publication.unpublish(client, &table).await {
            Ok(Unpublished::Done) => {
                tracing::warn!(
                    "{table} has no usable replica identity, and is no longer published"
                );
            }
            Ok(Unpublished::Locked) => {
                shared.with(|state| state.to_unpublish.insert(object, table));
            }
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => problems.push(error.context(format!(
                "the application's UPDATEs and DELETEs on {table} fail, \
                 as it has no usable replica identity"
            ))),
        }
    }
    Ok(problems)
}

/// Has the publication publish generated columns, if the server can and it does not yet.
/// If that is refused, a table that needs it is named as a problem, or when its capture is enabled.
async fn try_publish_generated_columns(
    publication: &Publication,
    client: &mut Client,
) -> Result<()> {
    if client.version < LOGS_GENERATED_COLUMNS {
        return Ok(());
    }
    let version = publication.version(client).await?;
    if version.is_none_or(|version| version.has_generated_columns) {
        return Ok(());
    }
    let alter = format!("SET LOCAL lock_timeout = '1ms'; {}", publication.publish_generated_sql());
    match client.run(&alter).await {
        Err(error) if error.is_transient() && !is_lock_failure(&error) => Err(error),
        _ => Ok(()),
    }
}

/// Begins a transaction, and waits for the lock that changing a table's publication needs.
///
/// That lock blocks no read or write. A wait of over a second is what makes autovacuum give way,
/// and the stream's own connection cannot wait that long.
fn begin_and_lock_sql(quoted_table: &str) -> String {
    format!(
        "BEGIN; SET LOCAL lock_timeout = '1500ms'; \
         LOCK TABLE ONLY {quoted_table} IN SHARE UPDATE EXCLUSIVE MODE"
    )
}

/// Tries again to take out the tables that a lock has kept in the publication.
async fn unpublish_locked_tables(shared: &SharedContext, client: &mut Client) -> Result<()> {
    for (object, table) in shared.with(|state| state.to_unpublish.clone()) {
        let lock_outcome = client.run(&begin_and_lock_sql(&table)).await;
        // The table may be wanted again by now, and then enabling it waits for this lock.
        let is_still_unwanted = shared.with(|state| state.to_unpublish.contains_key(&object));
        let mut is_dropped = false;
        if lock_outcome.is_ok() && is_still_unwanted {
            is_dropped = client.run(&shared.publication.drop_table_sql(&table)).await.is_ok();
        }
        client.run(if is_dropped { "COMMIT" } else { "ROLLBACK" }).await?;
        let is_still_locked = lock_outcome.is_err_and(|error| is_lock_failure(&error));
        if !is_still_locked {
            shared.with(|state| state.to_unpublish.remove(&object));
        }
    }
    Ok(())
}

/// Tries again to put in the tables that a lock has kept out of the publication. Whatever else is
/// wrong with one, the next try at enabling it says.
async fn publish_locked_tables(shared: &SharedContext, client: &mut Client) -> Result<()> {
    let publication = &shared.publication;
    for (object, table) in shared.with(|state| state.to_publish.clone()) {
        let lock = begin_and_lock_sql(&sql::table(&table));
        let added = client.run(&format!("{lock}; {}", publication.add_sql(&table, None))).await;
        let mut is_harmless = false;
        if added.is_ok() {
            let only = queries::oids([object]);
            is_harmless = publication.blocked_tables(client, Some(&only)).await?.is_empty();
        }
        client.run(if is_harmless { "COMMIT" } else { "ROLLBACK" }).await?;
    }
    Ok(())
}

/// How far the server's clock is ahead of this machine's.
async fn clock_lead(client: &mut Client) -> Result<TimeDelta> {
    let [micros] = client.row("SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::int8").await?;
    let micros: i64 = micros.parse().map_err(Error::internal)?;
    Ok(TimeDelta::microseconds(micros - Utc::now().timestamp_micros()))
}
