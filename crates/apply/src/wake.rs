//! Wakes an idle apply.

use std::path::Path;
use std::sync::Arc;

use piste_machine::{DirectoryWatch, Machine};
use tokio::sync::Notify;

/// Tells an idle apply that the capture has published more, or that a request has come.
pub(crate) struct Wake {
    signal: Arc<Notify>,
    _watch: Option<DirectoryWatch>,
}

impl Wake {
    pub(crate) fn watch(machine: &dyn Machine, directories: &[&Path]) -> Self {
        let signal = Arc::new(Notify::new());
        let notified = signal.clone();
        let watch = machine.watch(directories, Box::new(move || notified.notify_one()));
        if let Err(error) = &watch {
            tracing::warn!(
                "cannot watch the trail ({error}); reading it every pollingdelay instead"
            );
        }
        Self { signal, _watch: watch.ok() }
    }

    pub(crate) async fn changed(&self) {
        self.signal.notified().await;
    }
}
