//! The capture loop: from a [`Source`] to a trail. It knows no database.
//!
//! The trail is its only checkpoint. After any failure it recovers the trail and goes on from there.
//!
//! `session` is the loop, and the place to start reading. It owns the other parts and lends them
//! to each other: the `recorder` holds the source and the trail's writer, `discovery` compares the
//! source's tables with the trail's, the `executor` acts on the differences, and `loads` copies
//! whole tables. `plan`, `define`, `drift`, `reloads` and `table_records` decide, and do no I/O.
//!
//! With a store, `stored` runs the `uploader` and the `relay` of requests beside that loop.
//!
//! A *watermark* is an id that the capture commits in the source. When it arrives in the change
//! stream, all that was committed before it has been read.

mod barriers;
mod ddl_notes;
mod define;
mod discovery;
mod disk_space;
mod drift;
mod executor;
mod findings;
#[cfg(test)]
mod fixtures;
mod follow;
mod gap;
mod loads;
mod plan;
mod projector;
mod recorder;
mod relay;
mod reloads;
mod schema_changes;
mod session;
mod startup;
mod stored;
mod table_records;
mod uploader;
mod uploads;

pub use define::{followed_table, projections};
pub use findings::{unloaded_notice, unloaded_notice_before_start, unused_load_masks};
pub use gap::{
    advise_recovery_by_reload, is_full_reload_requested, is_reload_requested, read_position,
    stored_gap,
};
use piste_connector::Source;
use piste_home::CaptureConfig;
use piste_model::{Error, ErrorScope, Result};
use piste_ops::Worker;
use piste_trail::Writer;
pub use plan::first_tables_to_capture;
pub use stored::run_with_store;
use uuid::Uuid;

use crate::recorder::Recorder;
use crate::session::CaptureSession;
use crate::startup::LastAttempt;
use crate::uploads::Uploads;

/// Captures until the worker is stopped, or with `--once` until it has caught up. It connects
/// again after a transient error. `connect` is given the trail's identity.
pub async fn run<S: Source>(
    worker: &Worker,
    config: &CaptureConfig,
    connect: impl AsyncFn(Uuid) -> Result<S>,
) -> Result<()> {
    worker.home.forget_store(config.id)?;
    run_sessions(worker, config, None, &connect).await
}

async fn run_sessions<S: Source>(
    worker: &Worker,
    config: &CaptureConfig,
    uploads: Option<&Uploads>,
    connect: &impl AsyncFn(Uuid) -> Result<S>,
) -> Result<()> {
    let trail = worker.home.trail(config.id);
    let run_session = async |last_attempt| {
        let mut writer = Writer::open(&trail, config.segment_bytes)?;
        if let Some(uploads) = uploads {
            uploads.note_written(writer.sync()?, writer.last_needed_seq());
        }
        let mut source = connect(writer.trail_id()).await?;
        // The capture that this one has displaced may be cut off from the store, or its host dead.
        if uploads.is_some_and(Uploads::owns_store)
            && let Err(error) = source.end_other_reader().await
        {
            tracing::warn!("cannot end the session of an earlier capture: {error}");
        }
        let recorder = Recorder::new(worker, config, source, writer, uploads);
        let session = CaptureSession::start(recorder, last_attempt).await?;
        session.run().await
    };
    let mut last_attempt = LastAttempt::Other;
    let mut remaining_problems = Vec::new();
    let attempt = async || loop {
        let error = match worker.unless_stopped(run_session(last_attempt)).await {
            Ok(Some(problems)) => {
                remaining_problems = problems;
                return Ok(());
            }
            Ok(None) => return Ok(()),
            Err(error) => error,
        };
        last_attempt = LastAttempt::ended_by(&error);
        if error.scope != ErrorScope::Gap {
            return Err(error);
        }
        // Opening the trail again cuts off a transaction that the failure has left unfinished.
        let mut writer = Writer::open(&trail, config.segment_bytes)?;
        if writer.state().gap.is_some() {
            return Err(error);
        }
        gap::store(&mut writer, &error)?;
        // A reload that is already requested may get the next session past the gap.
        if !is_reload_requested(&worker.home, config.id)? {
            return Err(error);
        }
    };
    worker.retry(attempt).await?;
    Error::all(remaining_problems)
}
