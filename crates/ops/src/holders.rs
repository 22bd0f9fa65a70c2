//! Who needs a trail's files, and the deletion of those that nobody needs.

use chrono::TimeDelta;
use piste_home::{Home, Process, Retention};
use piste_model::{Error, Result, Seq};
use piste_trail::{End, Trail};

struct Holder {
    apply: u32,
    /// It needs the trail after this sequence number.
    after: Seq,
    /// `-1` is for ever.
    keep_days: i32,
}

fn holders(home: &Home, capture_name: &str, end: &End) -> Result<Vec<Holder>> {
    let holder = |(apply, settings): (u32, piste_home::Settings)| {
        let checkpoint = home.position(apply)?.map(|position| position.checkpoint);
        let after = checkpoint.filter(|c| c.trail == end.trail).map_or(0, |c| c.lowest_cursor());
        let keep_days = match settings.retention()? {
            Retention::Days(days) => days.into(),
            Retention::Forever => -1,
        };
        Ok(Holder {
            apply,
            after: after.min(home.comparison_hold(apply)?.unwrap_or(Seq::MAX)),
            keep_days,
        })
    };
    home.applies_of(capture_name)?.into_iter().map(holder).collect()
}

/// Says who keeps the oldest files from being deleted; `None` if only the newest is left.
pub fn describe_retention_holds(home: &Home, capture: u32, end: &End) -> Result<Option<String>> {
    let segments = home.trail(capture).segments(end)?;
    let Some(second) = segments.get(1) else { return Ok(None) };
    let settings = home.settings(Process::capture(capture))?;
    let holders = holders(home, settings.get("name").unwrap_or_default(), end)?;
    let reason = |holder: &Holder| match holder.keep_days {
        _ if holder.after + 1 < second.first_seq => {
            Some(format!("apply {} (it is behind)", holder.apply))
        }
        0 => None,
        days => Some(format!("apply {} (cleanuptrail={days})", holder.apply)),
    };
    let reasons: Vec<_> = holders.iter().filter_map(reason).collect();
    Ok(if holders.is_empty() {
        Some("the applies to come, as none is prepared".into())
    } else {
        (!reasons.is_empty()).then(|| reasons.join(", "))
    })
}

/// Deletes the files that every apply of the capture is past and has kept long enough.
pub fn clean_trail(home: &Home, capture_name: &str, trail: &Trail) -> Result<()> {
    // An apply that is being prepared is either seen here or finds the files already gone.
    let _lock = home.lock_configuration()?;
    let Some(end) = trail.end()? else { return Ok(()) };
    let holders = holders(home, capture_name, &end)?;
    let days = holders
        .iter()
        .try_fold(0, |most, holder| (holder.keep_days >= 0).then(|| holder.keep_days.max(most)));
    if let Some((through, days)) = holders.iter().map(|holder| holder.after).min().zip(days) {
        trail.delete_through(through, home.machine().now() - TimeDelta::days(days.into()))?;
    }
    Ok(())
}

/// The bytes that this user may still write to the home's disk.
pub fn free_bytes(home: &Home, capture: u32) -> Result<u64> {
    let trail = home.trail(capture);
    let free = home.machine().disk().free_bytes(trail.directory());
    free.map_err(|cause| Error::file("measure", trail.directory(), &cause))
}
