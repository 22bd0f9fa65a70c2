//! Drops the capture instances that a trail no longer reads, in a task beside the stream.

use std::sync::Arc;
use std::time::Duration;

use piste_model::Error;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::context::SourceContext;

/// After a transient error the next try waits this long, and then twice as long.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Releaser {
    /// Counts the requests.
    requested: watch::Sender<u64>,
    /// The last request for which a try has ended.
    tried: watch::Receiver<u64>,
    /// Ends the task when it is dropped.
    _task: JoinSet<()>,
}

impl Releaser {
    pub(super) fn new(context: Arc<SourceContext>) -> Self {
        let (requested, requests) = watch::channel(0);
        let (report, tried) = watch::channel(0);
        let mut task = JoinSet::new();
        task.spawn(serve(context, requests, report));
        Self { requested, tried, _task: task }
    }

    /// Has the task release all that the registry does not need.
    pub(super) fn request(&self) {
        self.requested.send_modify(|count| *count += 1);
    }

    pub(super) fn is_busy(&self) -> bool {
        *self.tried.borrow() < *self.requested.borrow()
    }
}

async fn serve(
    context: Arc<SourceContext>,
    mut requests: watch::Receiver<u64>,
    tried: watch::Sender<u64>,
) {
    let mut pause = Duration::MAX;
    // The task ends with its sender.
    while !matches!(tokio::time::timeout(pause, requests.changed()).await, Ok(Err(_))) {
        let request = *requests.borrow_and_update();
        let release =
            async { context.registry.release_unused(&mut context.server.connect().await?).await };
        let failures = release.await.unwrap_or_else(|error| vec![error]);
        for failure in &failures {
            tracing::warn!("{failure}");
        }
        pause = match (failures.iter().any(Error::is_transient), pause) {
            (false, _) => Duration::MAX,
            (true, Duration::MAX) => FIRST_PAUSE,
            (true, last) => MAX_PAUSE.min(2 * last),
        };
        tried.send_replace(request);
    }
}
