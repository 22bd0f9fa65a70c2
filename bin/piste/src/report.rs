//! `report`: how many changes of each kind a process has handled, per table.

use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};
use piste_home::{Home, Process, ProcessKind};
use piste_model::{Error, Position, Result, Seq, SourcePoint};
use piste_ops::output::{Output, table};
use piste_ops::{Activity, ProcessStatus};
use piste_trail::Record;
use serde_json::json;

use crate::parameters::Parameters;
use crate::processes::result_for;

/// Both ends count.
#[derive(Default, PartialEq)]
struct Range {
    positions: [Option<Position>; 2],
    times: [Option<DateTime<Utc>>; 2],
}

fn time(text: &str) -> Option<DateTime<Utc>> {
    let text = text.trim_matches('"').replace('/', "-").replace('T', " ");
    let naive = ["%F %T%.f", "%F %H:%M"]
        .iter()
        .find_map(|form| NaiveDateTime::parse_from_str(&text, form).ok());
    let naive = naive.or_else(|| NaiveDate::parse_from_str(&text, "%F").ok()?.and_hms_opt(0, 0, 0));
    let time = naive.map(|naive| naive.and_utc()).or_else(|| text.parse().ok());
    // A day or month that comes first would pass for a year.
    time.filter(|_| text.find('-') == Some(4))
}

impl Range {
    fn take(parameters: &mut Parameters) -> Result<Self> {
        let mut range = Self::default();
        for (index, end) in ["from", "until"].into_iter().enumerate() {
            let position = parameters.take(&format!("{end}lsn")).map(|text| text.parse());
            range.positions[index] =
                position.transpose().map_err(|cause| Error::usage(format!("{end}lsn: {cause}")))?;
            let wrong = |text| {
                Error::usage(format!(
                    "{end}time must be written as 2026-01-31 23:59:59, in UTC or with an offset, not '{text}'"
                ))
            };
            range.times[index] = parameters
                .take(&format!("{end}time"))
                .map(|text| time(&text).ok_or_else(|| wrong(text)))
                .transpose()?;
        }
        Ok(range)
    }

    fn holds(&self, point: &SourcePoint) -> bool {
        fn within<T: PartialOrd>([from, until]: &[Option<T>; 2], value: &T) -> bool {
            from.as_ref().is_none_or(|from| from <= value)
                && until.as_ref().is_none_or(|until| value <= until)
        }
        within(&self.positions, &point.position) && within(&self.times, &point.time)
    }

    fn read(&self, home: &Home, status: &ProcessStatus) -> Result<Activity> {
        let trail = home.trail(home.capture_named(status.name.as_deref().unwrap_or_default())?);
        let (Some(end), mut activity) = (trail.end()?, Activity::default()) else {
            return Ok(Activity::default());
        };
        let (mut reader, last): (_, Seq) = (trail.read_all(&end)?, status.sequence.unwrap_or(0));
        if let Some(oldest) = reader.state().point.as_ref().filter(|oldest| {
            Self { positions: [self.positions[0].clone(), None], times: [self.times[0], None] }
                .holds(oldest)
        }) {
            return Err(Error::config(format!(
                "the trail starts after {} ({} UTC). Start the range later, or keep files longer with cleanuptrail",
                oldest.position,
                oldest.time.format("%F %T")
            )));
        }
        while let Some(entry) = reader.next_through(last, |_| true)? {
            let in_range = reader.state().point.as_ref().is_some_and(|point| self.holds(point));
            match entry.record {
                Record::Changes(changes) => {
                    for changes in changes
                        .between(0, last + 1)
                        .tables_without(|transaction| !self.holds(&transaction.commit))?
                    {
                        reader
                            .table(changes.table)
                            .into_iter()
                            .for_each(|table| activity.add_changes(table, &changes));
                    }
                }
                Record::LoadRows(load, rows) if in_range => reader
                    .table(load.table)
                    .into_iter()
                    .for_each(|table| activity.of(table).loaded += rows.len() as u64),
                Record::Tables(tables) if in_range => tables
                    .changed(|id| reader.earlier(id))
                    .for_each(|table| activity.of(table).ddl += 1),
                _ => {}
            }
        }
        Ok(activity)
    }
}

/// Also takes a range as `from lsn=A until lsn=B`.
pub(crate) fn print(home: &Home, words: &[String], output: &mut Output) -> Result<()> {
    let mut joined: Vec<String> = Vec::new();
    for word in words {
        match joined
            .last_mut()
            .filter(|last| ["from", "until"].contains(&last.to_lowercase().as_str()))
        {
            Some(last) => *last += word,
            None => joined.push(word.clone()),
        }
    }
    let mut parameters = Parameters::parse(&joined)?.allow(&[
        "process",
        "id",
        "fromlsn",
        "untillsn",
        "fromtime",
        "untiltime",
    ])?;
    let (range, mut results, mut rows) = (Range::take(&mut parameters)?, Vec::new(), Vec::new());
    for process in parameters
        .into_processes(home)?
        .into_iter()
        .filter(|process: &Process| process.kind != ProcessKind::Merge)
    {
        let status = ProcessStatus::of(home, process);
        let (activity, since) = if range == Range::default() {
            (status.activity, status.started)
        } else {
            (range.read(home, &status)?, None)
        };
        rows.extend(activity.0.iter().map(|(name, own)| {
            let [inserts, updates, deletes, ddl, loaded] =
                [own.inserts, own.updates, own.deletes, own.ddl, own.loaded]
                    .map(|count| count.to_string());
            [process.to_string(), name.clone(), inserts, updates, deletes, ddl, loaded]
        }));
        results.push(result_for(process, json!({ "since": since, "tables": activity })));
    }
    output.result(
        &json!({ "processes": results }),
        table(["PROCESS", "TABLE", "INSERTS", "UPDATES", "DELETES", "DDL", "LOADED"], rows),
    )
}
