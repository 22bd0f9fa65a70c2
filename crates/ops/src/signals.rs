//! Turns SIGTERM and SIGINT into an orderly stop.

use std::time::Duration;

use piste_model::{Error, Result};
use tokio::runtime::Runtime;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Returns a token that is cancelled when either signal comes.
pub(crate) fn stop_on_signal(runtime: &Runtime) -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        cancel_on(runtime, kind, stop.clone())?;
    }
    Ok(stop)
}

fn cancel_on(runtime: &Runtime, kind: SignalKind, stop: CancellationToken) -> Result<()> {
    let _context = runtime.enter();
    let mut signals = signal(kind).map_err(Error::transient)?;
    runtime.spawn(async move {
        signals.recv().await;
        tracing::info!("stopping");
        stop.cancel();
    });
    Ok(())
}

/// Whether this process was started with SIGHUP ignored, as by `nohup`.
fn ignores_hangup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = digits.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok());
    let hangup_bit = 1 << (SignalKind::hangup().as_raw_value() - 1);
    ignored.is_some_and(|ignored| ignored & hangup_bit != 0)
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

    /// As [`Self::catch`], for a command that has much to clean up. SIGHUP stops it too, unless
    /// that is ignored. A SIGINT after the stop calls `abort`, on another thread.
    pub fn catch_for_cleanup(abort: impl FnOnce() + Send + 'static) -> Result<Self> {
        let runtime = Runtime::new().map_err(Error::transient)?;
        let stop = stop_on_signal(&runtime)?;
        if !ignores_hangup() {
            cancel_on(&runtime, SignalKind::hangup(), stop.clone())?;
        }
        let stopped = stop.clone().cancelled_owned();
        runtime.spawn(async move {
            stopped.await;
            let Ok(mut interrupts) = signal(SignalKind::interrupt()) else { return };
            tracing::info!("cleaning up. Another Ctrl-C exits at once, and names what is left");
            interrupts.recv().await;
            abort();
        });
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
