//! What a source shares with the work that runs beside its stream: the listing and the monitor.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use piste_connector::Health;
use piste_home::{CaptureConfig, Host};
use piste_model::{Error, Result, TableName};

use super::history::ServerState;
use super::publication::Publication;
use crate::client::{Client, Purpose};

/// A source's settings, a spare connection, and the state that its tasks exchange.
pub(super) struct SharedContext {
    pub(super) config: CaptureConfig,
    /// The one server that the source is connected to.
    pub(super) host: Host,
    pub(super) publication: Publication,
    /// The connection for the listing and the monitor, while neither has it.
    idle_connection: Mutex<Option<Client>>,
    state: Mutex<SharedState>,
}

/// What the source, the listing and the monitor tell each other.
#[derive(Default)]
pub(super) struct SharedState {
    /// Present once the server is known to continue the trail.
    pub(super) server_state: Option<ServerState>,
    pub(super) health: Health,
    /// Why the server sends nothing, if it waits for a standby.
    pub(super) held_back: Option<Error>,
    /// Tables that a lock has kept out of the publication, by object id.
    pub(super) to_publish: BTreeMap<i64, TableName>,
    /// Tables that a lock has kept in it: their quoted names, by object id.
    pub(super) to_unpublish: BTreeMap<i64, String>,
}

impl SharedContext {
    pub(super) fn new(config: &CaptureConfig, host: Host, publication: Publication) -> Self {
        Self {
            config: config.clone(),
            host,
            publication,
            idle_connection: Mutex::default(),
            state: Mutex::default(),
        }
    }

    /// Reads or changes the state, under its lock.
    pub(super) fn with<T>(&self, access: impl FnOnce(&mut SharedState) -> T) -> T {
        access(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Takes the idle connection, or makes a new one. Give it back only if its work has succeeded.
    pub(super) async fn take_connection(&self) -> Result<Client> {
        let idle = self.idle_connection.lock().unwrap_or_else(PoisonError::into_inner).take();
        match idle {
            Some(client) => Ok(client),
            None => Client::connect(&self.host, "piste", Purpose::Query).await,
        }
    }

    pub(super) fn give_back(&self, client: Client) {
        *self.idle_connection.lock().unwrap_or_else(PoisonError::into_inner) = Some(client);
    }

    /// The error for a server that does not continue this capture's trail.
    pub(super) fn gap(&self, cause: impl std::fmt::Display) -> Error {
        piste_connector::gap(self.config.id, format!("changes were missed: {cause}"))
    }
}
