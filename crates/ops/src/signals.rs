//! Turns SIGTERM and SIGINT into an orderly stop.

use std::time::Duration;

use piste_model::{Error, Result};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Returns a token that is cancelled when either signal comes.
pub(crate) fn stop_on_signal(runtime: &Runtime) -> Result<CancellationToken> {
    let _context = runtime.enter();
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let mut signals = signal(kind).map_err(Error::transient)?;
        let stop = stop.clone();
        runtime.spawn(async move {
            signals.recv().await;
            tracing::info!("stopping");
            stop.cancel();
        });
    }
    Ok(stop)
}

/// Lets a command end in good order on SIGTERM and SIGINT.
pub struct Signals {
    /// `None` only while this is being dropped.
    runtime: Option<Runtime>,
    stop: CancellationToken,
}

impl Signals {
    /// From now on, the signals no longer kill the process.
    pub fn catch() -> Result<Self> {
        let runtime = Runtime::new().map_err(Error::transient)?;
        let stop = stop_on_signal(&runtime)?;
        Ok(Self { runtime: Some(runtime), stop })
    }

    /// Runs `work` to its end. Returns `None` if a signal comes first.
    pub fn unless_caught<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.runtime.as_ref()?.block_on(self.stop.run_until_cancelled(work))
    }

    /// Waits for a signal for at most this time, and returns whether one has come.
    pub fn came_within(&self, time: Duration) -> bool {
        self.unless_caught(async { tokio::time::sleep(time).await }).is_none()
    }
}

impl Drop for Signals {
    /// Shuts the runtime down, and does not wait for work that blocks.
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
