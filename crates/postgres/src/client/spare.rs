//! Keeps a connection from one short job for the next.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use piste_model::Result;

use super::Client;

/// After longer than this, a login adds little to the wait, and the connection may have been cut.
const MAX_IDLE_TIME: Duration = Duration::from_secs(1);

/// An idle connection, if there is one, and since when it is idle.
#[derive(Default)]
pub(crate) struct SpareClient(Mutex<Option<(Client, Instant)>>);

impl SpareClient {
    /// The connection that was put back a moment ago, or else a new one from `connect`.
    pub(crate) async fn take_or(
        &self,
        connect: impl Future<Output = Result<Client>>,
    ) -> Result<Client> {
        let spare = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        match spare.filter(|(_, idle_since)| idle_since.elapsed() < MAX_IDLE_TIME) {
            Some((client, _)) => Ok(client),
            None => connect.await,
        }
    }

    /// Takes a connection whose job has ended without an error, outside a transaction.
    pub(crate) fn put_back(&self, client: Client) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some((client, Instant::now()));
    }
}
