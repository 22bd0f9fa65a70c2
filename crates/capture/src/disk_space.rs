//! Checks that the trail's disk has `minfreebytes` free.

use piste_connector::Source;
use piste_model::{Error, Result};
use piste_ops::{describe_retention_holds, free_bytes};

use crate::gap::trail_end;
use crate::recorder::Recorder;

/// Reports the free space. If it is too little, returns what to tell the operator about the pause.
pub(crate) fn shortage(recorder: &mut Recorder<'_, impl Source>) -> Result<Option<Error>> {
    let worker = recorder.worker;
    let capture = recorder.config.id;
    let min_free = recorder.config.min_free_bytes;
    let free = free_bytes(&worker.home, capture)?;
    worker.reporter.set_spare_bytes(free.saturating_sub(min_free));
    if free >= min_free {
        return Ok(None);
    }
    let end = recorder.writer.sync()?;
    let retention_holds = match describe_retention_holds(&worker.home, capture, &end)? {
        Some(applies) => format!("The trail is held by {applies}"),
        None => "No apply holds old trail files".to_owned(),
    };
    let source_meanwhile = match recorder.source.health().retention {
        Some(retention) => {
            let purge_time = (trail_end(recorder.state()).time + retention).format("%F %T");
            format!("may purge the changes that are still needed from {purge_time} UTC on")
        }
        None => "keeps its log meanwhile, until its own disk or its limit for that is reached"
            .to_owned(),
    };
    Ok(Some(Error::transient(format!(
        "paused, because the trail's disk has less than minfreebytes={min_free} free. \
         {retention_holds}. The source {source_meanwhile}"
    ))))
}
