//! Wakes an idle apply.

use std::path::Path;
use std::sync::Arc;

use piste_machine::{DirectoryWatch, Machine};
use piste_trail::Trail;
use tokio::sync::Notify;

/// Tells an idle apply that the capture has published more, or that a request has come.
pub(crate) struct Wake {
    signal: Arc<Notify>,
    _watch: Option<DirectoryWatch>,
}

impl Wake {
    pub(crate) fn watch(machine: &dyn Machine, trail: &Trail, requests: &Path) -> Self {
        let signal = Arc::new(Notify::new());
        let on_change = || {
            let signal = signal.clone();
            Box::new(move || signal.notify_one())
        };
        let mut directories = vec![requests];
        match trail.mirror() {
            Some(mirror) => mirror.watch(on_change()),
            None => directories.push(trail.directory()),
        }
        let watch = machine.watch(&directories, on_change());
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
