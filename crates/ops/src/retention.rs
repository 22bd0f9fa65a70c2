//! Finds out which applies still need a trail's files, and deletes the files that none needs.

use chrono::{DateTime, TimeDelta, Utc};
use piste_home::{Home, Process, ProcessKind, ProcessRecord, Retention};
use piste_model::{Error, Result, Seq};
use piste_trail::{End, Trail};

/// What one apply needs of its capture's trail.
struct RetentionHold {
    apply: u32,
    /// It needs the trail after this sequence number.
    after: Seq,
    /// How long it wants the files before that kept.
    retention: Retention,
}

fn read_holds(home: &Home, capture_name: &str, end: &End) -> Result<Vec<RetentionHold>> {
    let mut holds = Vec::new();
    for (apply, settings) in home.applies_of(capture_name)? {
        let mut after = match home.checkpoint_in(apply, end.trail)? {
            Some(checkpoint) => checkpoint.lowest_cursor(),
            None => 0,
        };
        let retention = settings.retention()?;
        if let Some(compared_after) = home.comparison_hold(apply)? {
            after = after.min(compared_after);
        }
        holds.push(RetentionHold { apply, after, retention });
    }
    Ok(holds)
}

/// Says who keeps the oldest files from being deleted; `None` if only the newest is left.
pub fn describe_retention_holds(home: &Home, capture: u32, end: &End) -> Result<Option<String>> {
    let trail = home.trail(capture);
    let segments = trail.segments(end)?;
    let Some(second_segment) = segments.get(1) else { return Ok(None) };
    let settings = home.settings(Process::capture(capture))?;
    if trail.mirror().is_none() && settings.is_given("trailstore") {
        return Ok(Some("the store, until it has those files".into()));
    }
    let holds = read_holds(home, settings.get("name").unwrap_or_default(), end)?;
    Ok(describe_holds(&holds, second_segment.first_seq))
}

/// Names the applies that hold the files before `first_seq`, each with its reason.
fn describe_holds(holds: &[RetentionHold], first_seq: Seq) -> Option<String> {
    if holds.is_empty() {
        return Some("the applies to come, as none is prepared".into());
    }
    let mut reasons = Vec::new();
    for hold in holds {
        let reason = match hold.retention {
            _ if hold.after + 1 < first_seq => "it is behind".to_owned(),
            Retention::Days(0) => continue,
            Retention::Days(days) => format!("cleanuptrail={days}"),
            Retention::Forever => "cleanuptrail=-1".to_owned(),
        };
        reasons.push(format!("apply {} ({reason})", hold.apply));
    }
    if reasons.is_empty() { None } else { Some(reasons.join(", ")) }
}

/// The part of a trail that may be deleted.
#[derive(Debug, PartialEq, Eq)]
struct Deletable {
    through: Seq,
    older_than: TimeDelta,
}

/// What no hold covers. `None` if there is no apply yet, or if one keeps everything.
fn deletable(holds: &[RetentionHold]) -> Option<Deletable> {
    let through = holds.iter().map(|hold| hold.after).min()?;
    match holds.iter().map(|hold| hold.retention).max()? {
        Retention::Days(days) => {
            Some(Deletable { through, older_than: TimeDelta::days(days.into()) })
        }
        Retention::Forever => None,
    }
}

/// Deletes the files that every apply of the capture is past and has kept long enough.
pub fn clean_trail(home: &Home, capture_name: &str, trail: &Trail) -> Result<()> {
    // An apply that is being prepared is either seen here or finds the files already gone.
    let _lock = home.lock_configuration()?;
    // A capture that has a store deletes the files itself, there and on its disk.
    let capture = Process::capture(home.capture_named(capture_name)?);
    if home.settings(capture)?.is_given("trailstore") {
        return Ok(());
    }
    let Some(end) = trail.end()? else { return Ok(()) };
    let holds = read_holds(home, capture_name, &end)?;
    if let Some(Deletable { through, older_than }) = deletable(&holds) {
        trail.delete_through(through, home.machine().now() - older_than)?;
    }
    Ok(())
}

/// What no apply needs of a stored trail: the files through a sequence number, if they were closed
/// before a time. The applies are those of the records, and those of the home that have none yet.
pub fn deletable_in_store(
    home: &Home,
    capture_name: &str,
    end: &End,
    records: &[ProcessRecord],
) -> Result<Option<(Seq, DateTime<Utc>)>> {
    let mut holds = read_holds(home, capture_name, end)?;
    for record in records.iter().filter(|record| record.process.kind == ProcessKind::Apply) {
        let apply = record.process.id;
        let checkpoint = record.position.as_ref().map(|position| &position.checkpoint);
        let in_trail = checkpoint.filter(|checkpoint| checkpoint.trail == end.trail);
        let after = in_trail.map_or(0, |checkpoint| checkpoint.lowest_cursor());
        let after = after.min(record.comparison_hold.unwrap_or(after));
        holds.retain(|hold| hold.apply != apply);
        holds.push(RetentionHold {
            apply,
            after,
            retention: home.settings_in(record).retention()?,
        });
    }
    Ok(deletable(&holds).map(|it| (it.through, home.machine().now() - it.older_than)))
}

/// The size of a trail's files. One may be deleted meanwhile.
pub(crate) fn bytes_of(trail: &Trail, segments: &[piste_trail::SegmentInfo]) -> Result<u64> {
    segments.iter().map(|segment| Ok(trail.segment_size(segment.number)?.unwrap_or(0))).sum()
}

/// The bytes that this user may still write to the disk of the capture's trail.
pub fn free_bytes(home: &Home, capture: u32) -> Result<u64> {
    let trail = home.trail(capture);
    let free = home.machine().disk().free_bytes(trail.directory());
    free.map_err(|cause| Error::file("measure", trail.directory(), &cause))
}

#[cfg(test)]
mod tests {
    use piste_home::Retention::{Days, Forever};

    use super::*;

    fn hold(apply: u32, after: Seq, retention: Retention) -> RetentionHold {
        RetentionHold { apply, after, retention }
    }

    #[test]
    fn the_slowest_apply_and_the_longest_retention_decide() {
        let holds = [hold(1, 90, Days(7)), hold(2, 40, Days(0))];
        let expected = Deletable { through: 40, older_than: TimeDelta::days(7) };
        assert_eq!(deletable(&holds), Some(expected));
    }

    #[test]
    fn nothing_is_deleted_without_an_apply_or_with_one_that_keeps_everything() {
        assert_eq!(deletable(&[]), None);
        assert_eq!(deletable(&[hold(1, 90, Forever), hold(2, 90, Days(999))]), None);
    }

    #[test]
    fn each_apply_that_holds_the_oldest_file_is_named_with_its_reason() {
        let holds = [
            hold(1, 98, Days(3)),
            hold(2, 99, Days(0)),
            hold(3, 99, Days(3)),
            hold(4, 99, Forever),
        ];
        assert_eq!(
            describe_holds(&holds, 100).unwrap(),
            "apply 1 (it is behind), apply 3 (cleanuptrail=3), apply 4 (cleanuptrail=-1)"
        );
        assert_eq!(describe_holds(&holds[1..2], 100), None);
    }
}
