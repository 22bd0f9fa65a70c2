//! Finds the primary among the hosts that `server` lists.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use piste_home::Host;
use piste_model::{Error, Result};
use tokio::time::{Instant, timeout_at};

use super::{Client, Purpose};

/// Once a primary has answered, the other hosts have this long to show that they are a newer one.
const GRACE: Duration = Duration::from_secs(1);

impl Client {
    /// A single host is connected to even if it is a standby.
    pub(crate) async fn connect(host: &Host, application: &str, purpose: Purpose) -> Result<Self> {
        let hosts = host.each();
        if let [only] = &hosts[..] {
            return Self::connect_to(only, application, purpose).await;
        }
        let mut attempts: FuturesUnordered<_> =
            hosts.iter().map(|host| primary_at(host, application, purpose)).collect();
        let mut primaries = Vec::new();
        let mut failures = Vec::new();
        let mut deadline = None;
        loop {
            let attempt = match deadline {
                Some(deadline) => timeout_at(deadline, attempts.next()).await.unwrap_or(None),
                None => attempts.next().await,
            };
            match attempt {
                Some(Ok(primary)) => {
                    primaries.push(primary);
                    deadline.get_or_insert(Instant::now() + GRACE);
                }
                Some(Err(error)) => failures.push(error),
                None => break,
            }
        }
        // A former primary that has come back takes writes too, on an older timeline.
        if let Some((_, client)) = primaries.into_iter().max_by(|one, other| one.0.cmp(&other.0)) {
            return Ok(client);
        }
        // A rejected login is not retried, whatever the other hosts have said.
        failures.sort_by_key(Error::is_transient);
        let all = Error::all(failures).err().unwrap_or_else(|| Error::config("it lists none"));
        Err(all.context("no host in server is the primary"))
    }
}

/// The connection, and its timeline as eight hexadecimal digits.
async fn primary_at(host: &Host, application: &str, purpose: Purpose) -> Result<(String, Client)> {
    let mut client = Client::connect_to(host, application, purpose).await?;
    if client.is_standby {
        return Err(Error::transient(format!("{}:{} is a standby", host.server, host.port)));
    }
    let [timeline] = client.row("SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)").await?;
    Ok((timeline, client))
}
