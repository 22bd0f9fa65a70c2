//! What outlasts one connection to a source.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use piste_home::Host;
use piste_model::Position;
use tokio::time::Instant;

/// A source's hosts, and what one connection to them has to tell the next.
#[derive(Clone)]
pub struct PostgresServer {
    hosts: Host,
    /// The commit of a transaction that the server has failed to send as text. The next stream
    /// passes over it unread, and the tables that it changed are reloaded.
    unreadable_commit: Arc<Mutex<Option<Position>>>,
    /// Until then a backlog is streamed, since a round has failed or has gained nothing.
    no_rounds_until: Arc<Mutex<Option<Instant>>>,
}

impl PostgresServer {
    pub fn new(host: &Host) -> Self {
        Self {
            hosts: host.clone(),
            unreadable_commit: Arc::default(),
            no_rounds_until: Arc::default(),
        }
    }

    pub(super) fn hosts(&self) -> &Host {
        &self.hosts
    }

    pub(super) fn unreadable_commit(&self) -> Option<Position> {
        self.unreadable_commit.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn allows_rounds(&self) -> bool {
        let until = *self.no_rounds_until.lock().unwrap_or_else(PoisonError::into_inner);
        until.is_none_or(|until| Instant::now() >= until) && self.unreadable_commit().is_none()
    }

    pub(super) fn avoid_rounds_for(&self, time: Duration) {
        let mut until = self.no_rounds_until.lock().unwrap_or_else(PoisonError::into_inner);
        *until = Some(Instant::now() + time);
    }

    pub(super) fn set_unreadable_commit(&self, commit: Option<Position>) {
        *self.unreadable_commit.lock().unwrap_or_else(PoisonError::into_inner) = commit;
    }
}
