//! The capture loop: from a [`Source`] to a trail. It knows no database.
//!
//! The trail is its only checkpoint. After any failure it recovers the trail and goes on from there.

mod define;
mod findings;
mod gap;
mod loads;
mod plan;
mod session;
mod start;
mod survey;
mod tables;

pub use define::{projections, tracked};
pub use gap::{advise_recovery_by_reload, is_full_reload_requested, read_position, stored_gap};
use piste_connector::Source;
use piste_home::CaptureConfig;
use piste_model::{Error, ErrorScope, Result};
use piste_ops::Worker;
use piste_trail::Writer;
pub use plan::first_tables_to_capture;
use uuid::Uuid;

use crate::gap::is_reload_requested;
use crate::session::Session;
use crate::start::LastAttempt;

/// `connect` is given the trail's identity.
pub async fn run<S: Source>(
    worker: &Worker,
    config: &CaptureConfig,
    connect: impl AsyncFn(Uuid) -> Result<S>,
) -> Result<()> {
    let trail = worker.home.trail(config.id);
    let session = async |last_attempt| {
        let writer = Writer::open(&trail, config.segment_bytes)?;
        let source = connect(writer.trail_id()).await?;
        Session::start(worker, config, source, writer, last_attempt).await?.run().await
    };
    let mut last_attempt = LastAttempt::Other;
    let mut problems = Vec::new();
    let attempt = async || loop {
        let error = match worker.unless_stopped(session(last_attempt)).await {
            Ok(left) => {
                problems = left.unwrap_or_default();
                return Ok(());
            }
            Err(error) => error,
        };
        last_attempt = if error.scope == ErrorScope::Log {
            LastAttempt::StuckInLog
        } else {
            LastAttempt::Other
        };
        if error.scope != ErrorScope::Gap {
            return Err(error);
        }
        // Opening the trail again cuts off a transaction that the failure has left unfinished.
        let mut writer = Writer::open(&trail, config.segment_bytes)?;
        let is_new = writer.state().gap.is_none();
        if is_new {
            gap::store(&mut writer, &error)?;
        }
        if !is_new || !is_reload_requested(&worker.home, config.id)? {
            return Err(error);
        }
    };
    worker.retry(attempt).await?;
    Error::all(problems)
}
