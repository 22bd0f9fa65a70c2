//! Runs an apply that reads its trail from a store: follows that, and keeps its record there.

use std::sync::Arc;
use std::time::Duration;

use piste_connector::Target;
use piste_home::{ApplyConfig, Flag, ProcessKind, SharedPipeline, StoreSettings};
use piste_model::{Error, Result};
use piste_ops::{Phase, Publisher, Worker};
use piste_store::{Pipeline, Store};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::run::{RunEnd, run};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// As [`run`], for the trail in this store.
pub async fn run_with_store<T: Target>(
    worker: &Worker,
    config: &ApplyConfig,
    store: &Store,
    connect: impl AsyncFn() -> Result<T>,
) -> Result<RunEnd> {
    let publisher = Publisher::new(&worker.home, worker.process, &config.settings, store)?;
    worker
        .retry(async || {
            worker.unless_stopped(join(worker, config, store, &publisher)).await.map(drop)
        })
        .await?;
    if worker.is_stopping() {
        return Ok(RunEnd::Done);
    }
    worker.publish_at_end(Some(publisher.clone()));
    let mut publishing = JoinSet::new();
    publishing.spawn(publisher.keep_publishing(worker.reporter.clone()));

    let store = &worker.interruptible(store);
    let mut pipeline = None;
    let open = async || {
        pipeline = worker.unless_stopped(wait_for_trail(worker, config, store)).await?.flatten();
        Ok(())
    };
    worker.retry(open).await?;
    let Some(pipeline) = pipeline else { return Ok(RunEnd::Done) };
    pipeline.require_name(&config.capture_name)?;
    let capture = pipeline.capture();
    let worker = &worker.in_view(worker.home.with_pipeline(pipeline.clone()));
    worker.home.check_apply(config)?;

    let mut following = JoinSet::new();
    if !worker.once {
        let reporter = worker.reporter.clone();
        let report = move |outage: Option<&Error>| {
            reporter.set_store_trouble("following", outage.map(Error::to_string))
        };
        following.spawn(async move { pipeline.follow(report).await });
    }
    tokio::select! {
        biased;
        Some(failure) = following.join_next() => Err(failure.unwrap_or_else(Error::internal)),
        outcome = run(worker, config, capture, connect) => outcome,
    }
}

/// Writes the apply's first record, which keeps the files that it needs from being deleted.
async fn join(
    worker: &Worker,
    config: &ApplyConfig,
    store: &Store,
    publisher: &Publisher,
) -> Result<()> {
    store.require_capture_name(&config.capture_name).await?;
    let home = &worker.home;
    let stored = publisher.stored_record().await?;
    if stored.as_ref().is_some_and(|record| record.promoted) {
        home.set_flag(worker.process, Flag::Promoted)?;
    }
    // A position may be ahead of the target's checkpoint, and the files in between deleted.
    if let Some(record) = stored
        && let Some(position) = &record.position
        && (record.home != home.id()? || home.position(config.id)?.is_none())
    {
        home.save_position(config.id, position)?;
    }
    publisher.publish(true).await
}

/// Waits until a capture has stored a trail. With `--once` it returns `None` instead.
async fn wait_for_trail(
    worker: &Worker,
    config: &ApplyConfig,
    store: &Store,
) -> Result<Option<Arc<Pipeline>>> {
    loop {
        if let Some(pipeline) =
            Pipeline::for_worker(&worker.home, store, config.cache_bytes).await?
        {
            return Ok(Some(pipeline));
        }
        let message = format!(
            "capture {} has not stored a trail in {} yet",
            config.capture_name,
            store.url()
        );
        if worker.home.checkpoint(config.id)?.is_some_and(|own| own.seq > 0) {
            return Err(Error::transient(format!("{message}, though this apply has read one"))
                .advice("Check trailstore on both"));
        }
        if worker.reporter.set_phase(Phase::Starting, Some(message.clone())) {
            tracing::info!("{message}");
        }
        if worker.once {
            return Ok(None);
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Runs `work` until the home's capture begins or ceases to use a store, and this apply with it.
pub async fn while_store_stays(
    worker: &Worker,
    config: &ApplyConfig,
    store: Option<&StoreSettings>,
    work: impl Future<Output = Result<RunEnd>>,
) -> Result<RunEnd> {
    let watching = async {
        // Settings that cannot be read just now change nothing.
        let is_same = || {
            worker
                .home
                .store_for(ProcessKind::Apply, &config.settings)
                .map_or(true, |now| now.as_ref() == store)
        };
        while is_same() {
            sleep(POLL_INTERVAL).await;
        }
        tracing::info!("starting again, as the capture's trailstore has changed");
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        () = watching => Ok(RunEnd::NewSettings),
    }
}
