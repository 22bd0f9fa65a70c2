//! Gets past a transient error on one connection, so that the loads on the others need not stop.

use std::time::Duration;

use piste_model::{Error, Result};

use crate::connection::Connection;
use crate::server::Server;

const PAUSES: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1600)];

/// Counts the failures of one piece of work.
#[derive(Default)]
pub(super) struct Reconnects(usize);

impl Reconnects {
    /// A new connection on which to try again. Gives the error back if it is not transient, or has
    /// come too often.
    pub(super) async fn after(&mut self, error: Error, server: &Server) -> Result<Connection> {
        let Some(&pause) = PAUSES.get(self.0).filter(|_| error.is_transient()) else {
            return Err(error);
        };
        self.0 += 1;
        tracing::warn!("{error} (trying again on a new connection)");
        tokio::time::sleep(pause).await;
        server.connect().await
    }
}
