//! The stream has a transaction once its commit is in the log. Other sessions see it only when it
//! has ended, which may take as long as a synchronous standby takes to answer. The catalogue must
//! not be read in between, or it would lack DDL that the trail has.

use std::time::Duration;

use piste_model::Result;
use tokio::time::{Instant, sleep};

use crate::client::Client;

/// The wait has a limit, because the standby may be down, or may be the capture itself.
const MAX_WAIT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Waits until queries see the committed transaction that has this id.
pub(super) async fn wait_until_visible(client: &mut Client, xid: u32) -> Result<()> {
    // A transaction holds the lock on its own id until it is visible.
    let is_running = format!(
        "SELECT EXISTS (SELECT FROM pg_locks WHERE transactionid = '{xid}' AND mode = 'ExclusiveLock')"
    );
    let deadline = Instant::now() + MAX_WAIT;
    while client.is_true(&is_running).await? {
        if Instant::now() >= deadline {
            tracing::warn!(
                "transaction {xid} has committed DDL and has not ended. Check the synchronous standbys"
            );
            break;
        }
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
