//! Runs a capture whose trail is kept in a store: claims that, and uploads beside the loop.

use std::time::Duration;

use piste_connector::Source;
use piste_home::{CaptureConfig, ProcessRecord};
use piste_model::{Error, ErrorScope, Result};
use piste_ops::{Publisher, Worker};
use piste_store::{Appender, CaptureIdentity, DISPLACED, Store};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use crate::relay::RequestRelay;
use crate::run_sessions;
use crate::uploader::{RETRY_INTERVAL, Uploader};
use crate::uploads::{Uploads, Written};

/// After a signal, the rest of the trail gets this long to reach the store.
const LAST_UPLOAD_TIMEOUT: Duration = Duration::from_secs(3);

/// As [`crate::run`]. `check_new_trail` is called if neither the disk nor the store has a trail, and
/// may refuse to start one.
pub async fn run_with_store<S: Source>(
    worker: &Worker,
    config: &CaptureConfig,
    store: &Store,
    check_new_trail: impl AsyncFn() -> Result<()>,
    connect: impl AsyncFn(Uuid) -> Result<S>,
) -> Result<()> {
    let uploads = Uploads::new(worker.reporter.clone());
    let capture = async || run_sessions(worker, config, Some(&uploads), &connect).await;
    let identity = CaptureIdentity::of(&config.settings)?;
    let (owner, trail) = (worker.home.machine().new_id(), worker.home.trail(config.id));
    let claim = async || store.claim(&identity, owner, &trail).await;
    let mut appender = None;
    if trail.end()?.is_some() {
        appender = worker
            .unless_stopped(capture_until_claimed(worker, &uploads, &claim, &capture))
            .await?
            .flatten();
    }

    let publisher = Publisher::new(&worker.home, worker.process, &config.settings, store)?;
    let mut relay =
        RequestRelay::new(worker.home.clone(), worker.process, store.clone(), uploads.clone());
    let mut take_over = async || {
        let appender = match &mut appender {
            Some(appender) => appender,
            None => appender.insert(claim().await?),
        };
        appender.restore_disk().await?;
        if trail.end()?.is_none() {
            let verdict = check_no_apply_has_run(store, config.id).await;
            // An apply may have read the trail of a capture that has taken over since the claim.
            appender.check_ownership().await?;
            verdict?;
            check_new_trail().await?;
        }
        if appender.stored_end().is_some() || trail.end()?.is_none() {
            worker.home.use_store(config.id, store.settings())?;
        }
        if store.settings().read_keys.is_some() {
            store.rewrite_removed_applies().await?;
        }
        publisher.publish(true).await?;
        relay.relay().await
    };
    worker.retry(async || worker.unless_stopped(take_over()).await.map(drop)).await?;
    let Some(appender) = appender.filter(|_| !worker.is_stopping()) else { return Ok(()) };

    // What was noted of a trail that has been replaced since does not count.
    uploads.written.send_replace(Written::default());
    let name = config.settings.capture_name().unwrap_or_default().to_owned();
    let uploader = Uploader::new(
        worker.home.clone(),
        config.id,
        name,
        store.clone(),
        appender,
        uploads.clone(),
    );
    worker.publish_at_end(Some(publisher.clone()));
    let mut publishing = JoinSet::new();
    publishing.spawn(publisher.keep_publishing(worker.reporter.clone()));
    let outcome = capture_and_upload(worker, &uploads, uploader, relay, capture()).await;
    if outcome.as_ref().is_err_and(|error| error.has_code(DISPLACED)) {
        // The record is the other capture's now.
        worker.publish_at_end(None);
    }
    outcome
}

/// Claims the store. While that is out of reach, the capture goes on with the trail on its disk.
/// `None` if that has ended first.
async fn capture_until_claimed(
    worker: &Worker,
    uploads: &Uploads,
    claim: &impl AsyncFn() -> Result<Appender>,
    capture: &impl AsyncFn() -> Result<()>,
) -> Result<Option<Appender>> {
    let claiming = async {
        loop {
            match claim().await {
                Err(error) if error.is_transient() => uploads.set_outage(Some(error)),
                outcome => return outcome,
            }
            sleep(RETRY_INTERVAL).await;
        }
    };
    let capturing = async {
        uploads.until_outage().await;
        capture().await
    };
    tokio::select! {
        biased;
        appender = claiming => appender.map(Some),
        outcome = capturing => match outcome {
            Err(error) if worker.once && error.is_transient() => Err(error),
            // The cause may be that another capture has gone on, and the store has a later trail.
            Err(error) => {
                tracing::warn!("the capture waits for the store, as it cannot go on from its disk: {error}");
                Ok(None)
            }
            Ok(()) => Ok(None),
        },
    }
}

/// Refuses to start a trail in a store whose applies have read an earlier one.
async fn check_no_apply_has_run(store: &Store, capture: u32) -> Result<()> {
    let records = store.records().await?;
    let has_run = |record: &&ProcessRecord| {
        record.position.as_ref().is_some_and(|position| position.checkpoint.point.is_some())
    };
    let Some(record) = records.iter().find(has_run) else { return Ok(()) };
    Err(Error::config(format!(
        "the store {} has no trail, and {} on {} has read an earlier one. To start over, run piste \
         recover id={capture} reload=1, or remove that apply",
        store.url(),
        record.process,
        record.host
    )))
}

/// Runs the loop and the uploads side by side. When the loop ends, the store gets the rest.
async fn capture_and_upload(
    worker: &Worker,
    uploads: &Uploads,
    uploader: Uploader,
    mut relay: RequestRelay,
    capture: impl Future<Output = Result<()>>,
) -> Result<()> {
    let mut task = JoinSet::new();
    task.spawn(uploader.run(worker.once));
    let mut uploaded = async || {
        let outcome = task.join_next().await.and_then(std::result::Result::ok);
        outcome.unwrap_or_else(|| Err(Error::internal("the uploads have panicked")))
    };
    let captured = tokio::select! {
        biased;
        displaced = uploaded() => return displaced,
        captured = capture => captured,
        never = relay.keep_relaying() => match never {},
    };
    let finishing = async {
        let relayed = relay.relay().await;
        uploads.written.send_modify(|written| written.is_final = true);
        uploaded().await.and(relayed)
    };
    let finishing = std::pin::pin!(finishing);
    let finished = finish_in_time(worker, finishing).await;
    match finished {
        // That explains any failure of the loop.
        Err(error) if error.has_code(DISPLACED) => Err(error),
        Err(error) if worker.once && captured.is_ok() => Err(error),
        Err(error) => {
            tracing::warn!("the store may lack the end of the trail until the next start: {error}");
            captured.map_err(|failure| match failure.scope {
                ErrorScope::Gap => failure.advice(
                    "But the store could not be asked, and another capture may have taken over. See \
                     first what piste status says on another host",
                ),
                _ => failure,
            })
        }
        Ok(()) => captured,
    }
}

/// Waits for the last uploads, but only briefly once the worker is to stop.
async fn finish_in_time(
    worker: &Worker,
    mut finishing: impl Future<Output = Result<()>> + Unpin,
) -> Result<()> {
    if worker.unless_stopped(&mut finishing).await?.is_some() {
        return Ok(());
    }
    timeout(LAST_UPLOAD_TIMEOUT, finishing)
        .await
        .map_err(|_| Error::transient("the store does not answer in time"))?
}
