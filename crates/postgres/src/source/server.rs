//! What outlasts one connection to a source.

use std::sync::{Arc, Mutex, PoisonError};

use piste_home::Host;
use piste_model::Position;

/// A source's hosts, and what one connection to them has to tell the next.
#[derive(Clone)]
pub struct PostgresServer {
    hosts: Host,
    /// The commit of a transaction that the server has failed to send as text. The next stream
    /// passes over it unread, and the tables that it changed are reloaded.
    unreadable_commit: Arc<Mutex<Option<Position>>>,
}

impl PostgresServer {
    pub fn new(host: &Host) -> Self {
        Self { hosts: host.clone(), unreadable_commit: Arc::default() }
    }

    pub(super) fn hosts(&self) -> &Host {
        &self.hosts
    }

    pub(super) fn unreadable_commit(&self) -> Option<Position> {
        self.unreadable_commit.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn set_unreadable_commit(&self, commit: Option<Position>) {
        *self.unreadable_commit.lock().unwrap_or_else(PoisonError::into_inner) = commit;
    }
}
