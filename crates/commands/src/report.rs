//! `report` counts the changes of each kind that a process has handled, per table, and what an
//! apply has used of its warehouse.

use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use piste_home::{Home, ProcessKind};
use piste_model::{Error, Position, Result, SourcePoint, WarehouseUse};
use piste_ops::output::{Output, table};
use piste_ops::{Activity, ProcessStatus, Stores};
use piste_trail::Record;
use serde_json::{Value, json};

use crate::parameters::Parameters;
use crate::results::json_about;

/// Prints the counts since each process started, or those in a range of the trail.
///
/// It takes words and not parameters, since a range may be written as `from lsn=A until lsn=B`.
pub fn run(home: &Home, words: &[String], output: &mut Output) -> Result<()> {
    let mut parameters = Parameters::parse(&join_range_words(words))?;
    parameters.allow_only(&["process", "id", "fromlsn", "untillsn", "fromtime", "untiltime"])?;
    let range = CommitRange {
        from: RangeEnd::take(&mut parameters, "from")?,
        until: RangeEnd::take(&mut parameters, "until")?,
    };
    let mut results = Vec::new();
    let mut rows = Vec::new();
    let mut warehouse_lines = Vec::new();
    let stores = Stores::new(home);
    for process in parameters.into_processes(home)? {
        if process.kind == ProcessKind::Merge {
            continue;
        }
        let view = stores.view_of(process);
        let remote_view = view.as_ref().ok().filter(|view| view.elsewhere(process).is_some());
        let status = ProcessStatus::of(remote_view.unwrap_or(home), process);
        let (activity, since) = if range.is_given() {
            (count_in_trail(&view?, &status, &range)?, None)
        } else {
            (status.activity, status.started)
        };
        for (table_name, counts) in &activity.0 {
            rows.push([
                process.to_string(),
                table_name.clone(),
                counts.inserts.to_string(),
                counts.updates.to_string(),
                counts.deletes.to_string(),
                counts.ddl.to_string(),
                counts.loaded.to_string(),
            ]);
        }
        // The trail does not show what was sent.
        let warehouse = status.warehouse.filter(|_| !range.is_given());
        if let Some(used) = &warehouse {
            warehouse_lines.push(format!("{process} {}", describe_warehouse_use(used)));
        }
        let warehouse = warehouse.as_ref().map(warehouse_use_as_json);
        let result = json!({ "since": since, "tables": activity, "warehouse": warehouse });
        results.push(json_about(process, result));
    }
    let header = ["PROCESS", "TABLE", "INSERTS", "UPDATES", "DELETES", "DDL", "LOADED"];
    let mut parts = vec![table(header, rows)];
    parts.extend(warehouse_lines);
    output.result(&json!({ "processes": results }), parts.join("\n"))
}

fn warehouse_use_as_json(used: &WarehouseUse) -> Value {
    json!({
        "statements": used.statements,
        "warehouse_statements": used.warehouse_statements,
        "wakes": used.wakes,
        "awake_seconds": used.awake_seconds(),
        "auto_suspend_seconds": used.auto_suspend_seconds,
    })
}

/// A sentence about it, without its subject.
fn describe_warehouse_use(used: &WarehouseUse) -> String {
    let WarehouseUse { statements, warehouse_statements, wakes, .. } = used;
    if *wakes == 0 {
        return format!("has sent {statements} statements, and none has woken the warehouse");
    }
    let setting = match used.auto_suspend_seconds {
        Some(seconds) => format!("AUTO_SUSPEND = {seconds}"),
        None => "it never suspends, so it is billed between them too: set AUTO_SUSPEND".to_owned(),
    };
    let minutes = used.awake_seconds() / 60.0;
    format!(
        "has sent {statements} statements. {warehouse_statements} of them have kept the warehouse \
         awake for {minutes:.1} minutes (wakes: {wakes}; {setting})"
    )
}

/// Joins each word `from` or `until` with the word after it.
fn join_range_words(words: &[String]) -> Vec<String> {
    let mut joined: Vec<String> = Vec::new();
    for word in words {
        match joined.last_mut() {
            Some(last) if ["from", "until"].contains(&last.to_lowercase().as_str()) => {
                last.push_str(word);
            }
            _ => joined.push(word.clone()),
        }
    }
    joined
}

/// A range of the source's commits, with both ends included.
struct CommitRange {
    from: RangeEnd,
    until: RangeEnd,
}

/// One end of a range: a position, a time, both or neither.
struct RangeEnd {
    position: Option<Position>,
    time: Option<DateTime<Utc>>,
}

impl RangeEnd {
    /// Takes the parameters `lsn` and `time` with this prefix.
    fn take(parameters: &mut Parameters, prefix: &str) -> Result<Self> {
        let position = parameters.take_parsed(&format!("{prefix}lsn"))?;
        let Some(text) = parameters.take(&format!("{prefix}time")) else {
            return Ok(Self { position, time: None });
        };
        let time = parse_time(&text).ok_or_else(|| {
            Error::usage(format!(
                "{prefix}time must be written as 2026-01-31 23:59:59, in UTC or with an offset, \
                 not '{text}'"
            ))
        })?;
        Ok(Self { position, time: Some(time) })
    }

    fn is_given(&self) -> bool {
        self.position.is_some() || self.time.is_some()
    }
}

impl CommitRange {
    fn is_given(&self) -> bool {
        self.from.is_given() || self.until.is_given()
    }

    fn starts_by(&self, point: &SourcePoint) -> bool {
        self.from.position.as_ref().is_none_or(|from| *from <= point.position)
            && self.from.time.is_none_or(|from| from <= point.time)
    }

    fn contains(&self, point: &SourcePoint) -> bool {
        self.starts_by(point)
            && self.until.position.as_ref().is_none_or(|until| point.position <= *until)
            && self.until.time.is_none_or(|until| point.time <= until)
    }
}

/// Parses a date, with an optional time and offset. Without an offset it is in UTC.
fn parse_time(typed: &str) -> Option<DateTime<Utc>> {
    let text = typed.trim_matches('"').replace('/', "-").replace('T', " ");
    // A day or month that comes first would pass for a year.
    if text.find('-') != Some(4) {
        return None;
    }
    for format in ["%F %T%.f", "%F %H:%M"] {
        if let Ok(time) = NaiveDateTime::parse_from_str(&text, format) {
            return Some(time.and_utc());
        }
    }
    if let Ok(date) = NaiveDate::parse_from_str(&text, "%F") {
        return Some(date.and_hms_opt(0, 0, 0)?.and_utc());
    }
    text.parse().ok()
}

/// Counts the trail's changes in the range, as far as the process has come.
fn count_in_trail(home: &Home, status: &ProcessStatus, range: &CommitRange) -> Result<Activity> {
    let capture = home.capture_named(status.name.as_deref().unwrap_or_default())?;
    let trail = home.trail(capture);
    let mut activity = Activity::default();
    let Some(end) = trail.end()? else { return Ok(activity) };
    let mut reader = trail.read_all(&end)?;
    if let Some(last_deleted) = &reader.state().point
        && range.starts_by(last_deleted)
    {
        return Err(Error::config(format!(
            "the trail starts after {} ({} UTC). \
             Start the range later, or keep files longer with cleanuptrail",
            last_deleted.position,
            last_deleted.time.format("%F %T")
        )));
    }
    let last_seq = status.sequence.unwrap_or(0);
    while let Some(entry) = reader.next_through(last_seq, |_| true)? {
        let is_in_range = reader.state().point.as_ref().is_some_and(|point| range.contains(point));
        match entry.record {
            Record::Changes(changes) => {
                let handled = changes.between(0, last_seq + 1);
                let by_table =
                    handled.tables_without(|transaction| !range.contains(&transaction.commit))?;
                for table_changes in by_table {
                    if let Some(table) = reader.table(table_changes.table) {
                        activity.add_changes(table, &table_changes);
                    }
                }
            }
            Record::LoadRows(load, rows) if is_in_range => {
                if let Some(table) = reader.table(load.table) {
                    activity.of(table).loaded += rows.len() as u64;
                }
            }
            Record::Tables(tables) if is_in_range => {
                for table in tables.changed(|id| reader.earlier(id)) {
                    activity.of(table).ddl += 1;
                }
            }
            _ => {}
        }
    }
    Ok(activity)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_starts_with_its_year_and_is_in_utc_unless_it_has_an_offset() {
        let parsed = |text| parse_time(text).map(|time| time.to_rfc3339());
        for text in ["2026-01-31", "2026/01/31 00:00", "2026-01-31T02:00:00+02:00"] {
            assert_eq!(parsed(text).as_deref(), Some("2026-01-31T00:00:00+00:00"), "{text}");
        }
        assert_eq!(parsed("01/02/26"), None);
    }
}
