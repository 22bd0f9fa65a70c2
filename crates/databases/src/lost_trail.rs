//! Finds out whether a capture without a trail has had one, which its targets would show.

use std::time::Duration;

use piste_connector::{Target, TargetAdmin};
use piste_home::{ApplyConfig, CaptureConfig, Home};
use piste_model::{Checkpoint, Error, Result};
use uuid::Uuid;

use crate::with_target;

/// A capture may start while a target is out of reach, so none is waited for longer than this.
const TARGET_TIMEOUT: Duration = Duration::from_secs(15);

/// A trail that is gone, and that a target has a checkpoint in.
pub struct LostTrail {
    pub id: Uuid,
    capture: u32,
    apply: u32,
}

impl LostTrail {
    /// The error that keeps the capture from starting another trail.
    pub fn error(&self) -> Error {
        let Self { capture, apply, .. } = self;
        Error::config(format!(
            "capture {capture} has no trail, and the target of apply {apply} has a checkpoint in an \
             earlier one. To go on from there, run piste recover id={capture}. To start over, run \
             piste recover id={capture} reload=1. If that checkpoint is another home's, prepare \
             the apply under another id"
        ))
    }
}

/// The checkpoint in the apply's target, if it has stored one.
pub async fn stored_checkpoint(home: &Home, config: &ApplyConfig) -> Result<Option<Checkpoint>> {
    with_target!(home, config, connect => {
        let target = connect().await?;
        let stored = target.stored_checkpoint().await;
        target.close().await;
        stored
    })
}

/// Asks the targets of a capture that has no trail. One that cannot be asked is passed over: its
/// apply will refuse another trail.
pub async fn find_lost_trail(home: &Home, capture: &CaptureConfig) -> Result<Option<LostTrail>> {
    if home.trail(capture.id).end()?.is_some() {
        return Ok(None);
    }
    let name = capture.settings.capture_name().unwrap_or_default();
    for (apply, _) in home.applies_of(name).unwrap_or_default() {
        let Ok(config) = home.apply_config(apply) else { continue };
        let stored = tokio::time::timeout(TARGET_TIMEOUT, stored_checkpoint(home, &config)).await;
        if let Ok(Ok(Some(checkpoint))) = stored
            && checkpoint.point.is_some()
        {
            return Ok(Some(LostTrail { id: checkpoint.trail, capture: capture.id, apply }));
        }
    }
    Ok(None)
}
