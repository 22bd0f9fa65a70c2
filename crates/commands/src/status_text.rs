//! Puts the status of processes in words: a table, and then lines of detail.

use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use piste_home::Home;
use piste_model::SlotStatus;
use piste_ops::output::table;
use piste_ops::{
    LastError, MergeStatus, ProcessStatus, StoreStatus, TableCounts, TableLoad, TrailStatus,
};

const MAX_LOADS_SHOWN: usize = 8;
/// Of more merge tables than this, one line gives the totals.
const MAX_MERGES_SHOWN: usize = 8;

const HEADER: [&str; 11] = [
    "PROCESS",
    "NAME",
    "STATE",
    "POSITION",
    "SOURCE",
    "HANDLING",
    "LAG",
    "ROWS/S",
    "BACKLOG",
    "SUSPENDED",
    "LAST ERROR (UTC)",
];

pub(crate) fn status_text(home: &Home, processes: &[ProcessStatus]) -> String {
    if processes.is_empty() {
        return format!("No process is prepared in {}", home.root().display());
    }
    let mut lines = vec![table(HEADER, processes.iter().map(summary_row))];
    for status in processes {
        for detail in details(status) {
            lines.push(format!("{}: {detail}", status.label()));
        }
    }
    lines.join("\n")
}

fn summary_row(status: &ProcessStatus) -> [String; HEADER.len()] {
    let last_error = current_error(status).map(|error| error.time.format("%F %T").to_string());
    let cells = [
        Some(status.label()),
        status.name.clone(),
        Some(format!("{:?}", status.state).to_lowercase()),
        status.position.as_ref().map(ToString::to_string),
        status.source_lag_seconds.map(format_seconds),
        status.handling_lag_seconds.map(format_seconds),
        status.lag_seconds.map(format_seconds),
        status.rows_per_second.map(|rate| HumanCount(rate as u64).to_string()),
        status.backlog.map(|rows| HumanCount(rows).to_string()),
        Some(status.suspended.len().to_string()),
        last_error,
    ];
    cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
}

/// What the table has no room for, with that which needs an operator first.
fn details(status: &ProcessStatus) -> Vec<String> {
    let mut lines = describe_problems(status);
    lines.extend(status.notices.iter().cloned());
    if !status.loads.is_empty() {
        lines.push(describe_loads(&status.loads));
    }
    for load in &status.loads {
        if let Some(reason) = &load.waits_for {
            lines.push(format!("the load of {} waits for {reason}", load.table));
        }
    }
    if let Some(slot) = &status.slot {
        lines.push(describe_slot(slot, status));
    }
    if let Some(trail) = &status.trail {
        lines.push(describe_trail(trail, status));
    }
    if let Some(store) = &status.store {
        lines.push(describe_store(store));
    }
    for (table, counts) in &status.tables {
        if let Some(line) = describe_fallbacks(table, counts) {
            lines.push(line);
        }
    }
    if status.merges.len() <= MAX_MERGES_SHOWN {
        lines.extend(status.merges.iter().map(describe_merge));
    } else {
        lines.push(summarize_merges(&status.merges));
    }
    lines
}

/// The last error, unless work has succeeded since.
fn current_error(status: &ProcessStatus) -> Option<&LastError> {
    status.last_error.as_ref().filter(|error| error.recovered.is_none())
}

fn describe_problems(status: &ProcessStatus) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(message) = &status.message {
        lines.push(message.clone());
    }
    lines.extend(status.problems.iter().cloned());
    for suspended in &status.suspended {
        if suspended.resuming {
            lines.push(format!("{} is catching up", suspended.table));
        } else {
            lines.push(suspended.reason.clone());
        }
    }
    // The message of a failed process may be its first problem too.
    lines.dedup();
    if let Some(error) = current_error(status).filter(|error| !lines.contains(&error.message)) {
        lines.push(format!("its last error was: {}", error.message));
    }
    lines
}

/// Names the first few tables that are loading, starting with those whose progress is known.
pub(crate) fn describe_loads(loads: &[TableLoad]) -> String {
    let mut loads: Vec<_> = loads.iter().collect();
    loads.sort_by_key(|load| load.estimated_rows.is_none());
    let mut shown = Vec::new();
    for load in loads.iter().take(MAX_LOADS_SHOWN) {
        let left = match load.seconds_left {
            Some(seconds) => format!(", about {} left", format_seconds(seconds as f64)),
            None => String::new(),
        };
        shown.push(match (load.rows, load.estimated_rows) {
            (Some(rows), Some(total)) => {
                format!("{} ({rows} of about {total} rows{left})", load.table)
            }
            _ => load.table.clone(),
        });
    }
    if loads.len() > MAX_LOADS_SHOWN {
        shown.push(format!("{} more", loads.len() - MAX_LOADS_SHOWN));
    }
    format!("loading {}", shown.join(", "))
}

fn describe_slot(slot: &SlotStatus, capture: &ProcessStatus) -> String {
    let SlotStatus { name, state, .. } = slot;
    let kind = if slot.failover { "failover slot" } else { "slot" };
    let retained = HumanBytes(slot.retained_bytes);
    let mut text =
        format!("the {kind} {name} is {state}; the source keeps {retained} of WAL for it");
    if let Some(safe_bytes) = slot.safe_bytes {
        text += &format!(", and may keep {} more", HumanBytes(safe_bytes));
    }
    if capture.pid.is_none() {
        text += " (when it was last looked at)";
    }
    text
}

fn describe_trail(trail: &TrailStatus, capture: &ProcessStatus) -> String {
    let noun = if trail.files == 1 { "file" } else { "files" };
    let mut text = format!("the trail has {} in {} {noun}", HumanBytes(trail.bytes), trail.files);
    if let Some(applies) = &trail.held_by {
        text += &format!(", held by {applies}");
    }
    text += &format!("; {} of disk are free", HumanBytes(trail.free_bytes));
    if let Some(seconds) = capture.seconds_until_disk_full {
        text += &format!(", which last {} at this rate", format_seconds(seconds));
    }
    if let Some(seconds) = capture.seconds_until_purge {
        let time_left = format_seconds(seconds);
        text += &format!("; the source keeps unread changes for another {time_left}");
    }
    text
}

fn describe_store(store: &StoreStatus) -> String {
    let noun = if store.files == 1 { "file" } else { "files" };
    let held =
        store.held_by.as_ref().map(|applies| format!(", held by {applies}")).unwrap_or_default();
    format!(
        "the store {} has {} in {} {noun}{held}",
        store.url,
        HumanBytes(store.bytes),
        store.files
    )
}

/// Says why some of a table's rows have not gone in bulk. `None` if there is no reason to tell.
fn describe_fallbacks(table: &str, counts: &TableCounts) -> Option<String> {
    let mut reasons: Vec<_> = counts.fallbacks.keys().map(String::as_str).collect();
    // Short runs are meant to go row by row.
    reasons.retain(|&reason| !piste_apply_loop::USUAL_INLINE_REASONS.contains(&reason));
    if reasons.is_empty() {
        return None;
    }
    let TableCounts { bulk, row_by_row, .. } = counts;
    Some(format!("{table}: {bulk} rows in bulk, {row_by_row} row by row ({})", reasons.join("; ")))
}

fn summarize_merges(merges: &[MergeStatus]) -> String {
    let pending = HumanCount(merges.iter().filter_map(|merge| merge.pending_rows).sum());
    let suspended = merges.iter().filter(|merge| merge.suspended).count();
    let without_stream = merges.iter().filter(|merge| merge.pending_rows.is_none()).count();
    format!(
        "{} tables have {pending} pending rows; {suspended} are suspended, and {without_stream} \
         have no stream. --json lists them",
        merges.len()
    )
}

fn describe_merge(merge: &MergeStatus) -> String {
    let pending = match merge.pending_rows {
        Some(rows) => format!("{} pending rows", HumanCount(rows)),
        None => "no stream".to_owned(),
    };
    let last_merge = match &merge.last_merge {
        Some(time) => format!("last merged {time} UTC"),
        None => "not merged since it was deployed".to_owned(),
    };
    let suspended = if merge.suspended { ", suspended" } else { "" };
    format!("{} has {pending}, {last_merge}{suspended}", merge.table)
}

/// A time in tenths of a second, or from a minute on in its two largest units.
pub(crate) fn format_seconds(seconds: f64) -> String {
    if seconds < 60.0 {
        return format!("{seconds:.1}s");
    }
    let in_all_units = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    let largest_two: Vec<_> = in_all_units.split(' ').take(2).collect();
    largest_two.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_at_most_two_units() {
        assert_eq!([59.94, 60.0, 3725.0].map(format_seconds), ["59.9s", "1m", "1h 2m"]);
    }

    #[test]
    fn of_many_loads_those_under_way_come_first() {
        let load = |number: u64| TableLoad {
            table: format!("t{number}"),
            rows: Some(5),
            estimated_rows: if number == 9 { Some(20) } else { None },
            seconds_left: (number == 9).then_some(180),
            waits_for: None,
        };
        let loads: Vec<_> = (0..10).map(load).collect();
        assert_eq!(
            describe_loads(&loads),
            "loading t9 (5 of about 20 rows, about 3m left), t0, t1, t2, t3, t4, t5, t6, 2 more"
        );
    }
}
