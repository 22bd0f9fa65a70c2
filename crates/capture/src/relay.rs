//! Brings requests from other hosts out of the store, and deletes them there once they are done.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use piste_home::{Home, Process};
use piste_model::Result;
use piste_store::Store;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::uploads::Uploads;

const POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A comparison makes one request after another, so for this long after one, polls come faster.
const EAGER_TIME: Duration = Duration::from_secs(30);
const EAGER_POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct RequestRelay {
    home: Home,
    process: Process,
    store: Store,
    uploads: Uploads,
    /// Those of the store's requests that have been left in the home.
    taken: BTreeSet<Uuid>,
    eager_until: Instant,
}

impl RequestRelay {
    pub(crate) fn new(home: Home, process: Process, store: Store, uploads: Uploads) -> Self {
        Self { home, process, store, uploads, taken: BTreeSet::new(), eager_until: Instant::now() }
    }

    /// Relays until it is dropped.
    pub(crate) async fn keep_relaying(&mut self) -> Infallible {
        loop {
            sleep(if Instant::now() < self.eager_until {
                EAGER_POLL_INTERVAL
            } else {
                POLL_INTERVAL
            })
            .await;
            let trouble = self.relay().await.err().map(|error| error.to_string());
            self.uploads.reporter.set_store_trouble("waiting for requests", trouble);
        }
    }

    pub(crate) async fn relay(&mut self) -> Result<()> {
        let ids = self.store.request_ids().await?;
        self.taken.retain(|id| ids.contains(id));
        let waiting = self.home.requests(self.process)?;
        for id in ids {
            if !self.taken.contains(&id) {
                if let Some(request) = self.store.request(id).await? {
                    self.home.leave_request(self.process, &request)?;
                    self.taken.insert(id);
                    self.eager_until = Instant::now() + EAGER_TIME;
                }
            } else if waiting.iter().all(|request| request.id != id) {
                // Until the store has its outcome, a capture that takes over must find the request.
                let end = self.home.trail(self.process.id).end()?;
                self.uploads.store_through(end.map_or(0, |end| end.seq)).await?;
                self.store.discard_request(id).await?;
            }
        }
        Ok(())
    }
}
