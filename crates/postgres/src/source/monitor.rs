//! Watches the server beside the stream, and does there what has to wait for a lock.

use std::sync::Arc;
use std::time::Duration;

use piste_connector::Health;
use piste_model::{Error, Result};
use tokio::time::{Instant, sleep};

use super::shared::Shared;
use super::slot::Slot;
use crate::catalog::{LOGS_GENERATED_COLUMNS, queries};
use crate::client::{Client, is_lock_failure};
use crate::install::Trigger;
use crate::{sql, standbys};

const INTERVAL: Duration = Duration::from_secs(1);
/// Looking at a large publication takes at most this share of the time.
const DUTY_CYCLE: u32 = 20;

/// A failure here is no news: the stream has lost its connection too, or the next round succeeds.
pub(super) async fn run(shared: Arc<Shared>) {
    let mut pause = INTERVAL;
    loop {
        sleep(pause).await;
        let round = async {
            let mut client = shared.take_connection().await?;
            let started = Instant::now();
            look(&shared, &mut client).await?;
            let took = started.elapsed();
            change_locked_tables(&shared, &mut client).await?;
            shared.give_back(client);
            Ok::<_, Error>(took)
        };
        match round.await {
            Ok(took) => pause = INTERVAL.max(took * DUTY_CYCLE),
            Err(error) => tracing::debug!("cannot look at the source: {error}"),
        }
    }
}

/// Keeps the publication harmless, and notes the server's health. It waits for no lock.
pub(super) async fn look(shared: &Shared, client: &mut Client) -> Result<()> {
    let mut health =
        Health { problems: protect_writes(shared, client).await?, ..Health::default() };
    let trigger = Trigger::of(client).await?;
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
    let held_back = match slot.is_some_and(|slot| slot.failover) {
        true => standbys::holding_back(client).await?,
        false => None,
    };
    health.notices.extend(standbys::synchronous_warning(client).await?);
    shared.with(|state| {
        state.health = health;
        state.held_back = held_back;
    });
    Ok(())
}

/// Takes each table out of the publication whose writes would fail in it. The event trigger does
/// that at once, but it may be missing, and pg_upgrade to 18 brings this about with no DDL.
async fn protect_writes(shared: &Shared, client: &mut Client) -> Result<Vec<Error>> {
    let publication = &shared.publication;
    let mut problems = Vec::new();
    if client.version >= LOGS_GENERATED_COLUMNS
        && publication.version(client).await?.is_some_and(|now| !now.has_generated_columns)
    {
        let alter =
            format!("SET LOCAL lock_timeout = '1ms'; {}", publication.publish_generated_sql());
        // If this is refused, a table that needs it is named below, or when it is adopted.
        match client.run(&alter).await {
            Err(error) if error.is_transient() && !is_lock_failure(&error) => return Err(error),
            _ => {}
        }
    }
    for (object, table) in publication.blocked_tables(client, None).await? {
        match publication.drop_table(client, &table).await {
            Ok(true) => {
                tracing::warn!("{table} has no usable replica identity, and is no longer published");
            }
            Ok(false) => {
                shared.with(|state| state.to_unpublish.insert(object, table));
            }
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => problems.push(error.context(format!(
                "the application's UPDATEs and DELETEs on {table} fail, as it has no usable replica identity"
            ))),
        }
    }
    Ok(problems)
}

/// Tries again what the stream's own connection would have had to wait for. A wait of over a
/// second is what makes autovacuum give way. The lock that it waits for blocks no read or write.
async fn change_locked_tables(shared: &Shared, client: &mut Client) -> Result<()> {
    let publication = &shared.publication;
    let lock = |table: &str| {
        format!(
            "BEGIN; SET LOCAL lock_timeout = '1500ms'; LOCK TABLE ONLY {table} IN SHARE UPDATE EXCLUSIVE MODE"
        )
    };
    for (object, table) in shared.with(|state| state.to_unpublish.clone()) {
        let locked = client.run(&lock(&table)).await;
        // The table may be wanted again by now, and then its adoption waits for this lock.
        let is_due = shared.with(|state| state.to_unpublish.contains_key(&object));
        let dropped =
            locked.is_ok() && is_due && client.run(&publication.drop_sql(&table)).await.is_ok();
        client.run(if dropped { "COMMIT" } else { "ROLLBACK" }).await?;
        if !locked.is_err_and(|error| is_lock_failure(&error)) {
            shared.with(|state| state.to_unpublish.remove(&object));
        }
    }
    for (object, table) in shared.with(|state| state.to_publish.clone()) {
        let add = format!("{}; {}", lock(&sql::table(&table)), publication.add_sql(&table, None));
        // Whatever else is wrong, the next adoption says.
        let is_harmless = client.run(&add).await.is_ok()
            && publication.blocked_tables(client, Some(&queries::oids([object]))).await?.is_empty();
        client.run(if is_harmless { "COMMIT" } else { "ROLLBACK" }).await?;
    }
    Ok(())
}
