//! Finds the primary among the hosts that `server` lists.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use piste_home::Host;
use piste_model::{Error, Result};
use tokio::time::{Instant, timeout_at};

use super::connection::Client;
use super::login::connect_to;
use super::settings::Purpose;

/// Once a primary has answered, the other hosts have this long to show that they are a newer one.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

/// A connection to a server that takes writes.
struct Primary {
    client: Client,
    /// Eight hexadecimal digits, so that a later timeline sorts last.
    timeline: String,
}

impl Client {
    /// Connects to the primary among the hosts. A single host is connected to even if it is a
    /// standby. The server shows `application` as the session's `application_name`.
    pub(crate) async fn connect(host: &Host, application: &str, purpose: Purpose) -> Result<Self> {
        let hosts = host.each();
        if let [only] = &hosts[..] {
            return connect_to(only, application, purpose).await;
        }
        let mut attempts: FuturesUnordered<_> =
            hosts.iter().map(|host| connect_if_primary(host, application, purpose)).collect();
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
                    deadline.get_or_insert(Instant::now() + GRACE_PERIOD);
                }
                Some(Err(error)) => failures.push(error),
                None => break,
            }
        }
        // A former primary that has come back takes writes too, on an older timeline.
        match primaries.into_iter().max_by(|one, other| one.timeline.cmp(&other.timeline)) {
            Some(newest) => Ok(newest.client),
            None => Err(no_primary(failures)),
        }
    }
}

async fn connect_if_primary(host: &Host, application: &str, purpose: Purpose) -> Result<Primary> {
    let mut client = connect_to(host, application, purpose).await?;
    if client.is_standby {
        return Err(Error::transient(format!("{}:{} is a standby", host.server, host.port)));
    }
    let [timeline] = client.row("SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)").await?;
    Ok(Primary { client, timeline })
}

/// One error that gives every host's failure.
fn no_primary(mut failures: Vec<Error>) -> Error {
    // The first decides the class. A rejected login is not retried, whatever the others have said.
    failures.sort_by_key(Error::is_transient);
    let cause = match Error::all(failures) {
        Err(all) => all,
        Ok(()) => Error::config("it lists none"),
    };
    cause.context("no host in server is the primary")
}
