use std::collections::{BTreeMap, VecDeque};
use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{HumanBytes, HumanCount};
use piste_home::{Home, Process};
use piste_model::{Error, Result};
use piste_ops::output::{Output, table};
use piste_ops::{ProcessStatus, Status, Supervisor, TableLoad, metrics};

use crate::parameters::Parameters;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const MAX_LOADS_SHOWN: usize = 8;
const MAX_ERROR_CHARS: usize = 40;
const SECONDS_CHARTED: usize = 40;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Print again every second, with lag and rate over time
    #[arg(long, conflicts_with_all = ["check", "notify"])]
    watch: bool,
    /// Exit with 1 unless every process is healthy
    #[arg(long)]
    check: bool,
    /// More lag than this, such as 90s or 5m, is unhealthy
    #[arg(long, value_name = "TIME", value_parser = crate::parameters::duration)]
    max_lag: Option<Duration>,
    /// Tell each process's channels of new trouble, and of its end
    #[arg(long)]
    notify: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long, alias = "metrics", conflicts_with = "json")]
    prometheus: bool,
}

pub(crate) fn print(
    home: &Home,
    parameters: Parameters,
    options: &Options,
    output: &mut Output,
) -> Result<()> {
    let (chosen, mut charts) =
        (parameters.allow(&["process", "id"])?.take_selection(home)?, Charts::default());
    loop {
        let status = Status::of(home, &chosen, options.max_lag)?;
        let shown = match (options.prometheus, options.watch) {
            (true, _) => metrics::text(&status.processes)?.trim_end().to_owned(),
            (_, true) => {
                let clear = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
                format!(
                    "{clear}{}\n\n{}",
                    text(home, &status.processes),
                    charts.extended(&status.processes)
                )
            }
            _ => text(home, &status.processes),
        };
        output.result(&status, shown)?;
        output.flush()?;
        output.negative = options.check && !status.healthy;
        if options.notify {
            let mut watch = Supervisor::open(home, options.max_lag)?;
            Error::all(status.processes.iter().filter_map(|process| watch.notify(process).err()))?;
        }
        if !options.watch {
            return Ok(());
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

/// The recent lag and rate of each process.
#[derive(Default)]
struct Charts(BTreeMap<Process, [VecDeque<f64>; 2]>);

impl Charts {
    fn extended(&mut self, all: &[ProcessStatus]) -> String {
        let row = |status: &ProcessStatus| {
            let (series, now) = (
                self.0.entry(status.process).or_default(),
                [status.lag_seconds, status.rows_per_second],
            );
            let [(lags, most_lag), (rates, most_rate)] = [0, 1].map(|index| {
                let values = &mut series[index];
                values.push_back(now[index].unwrap_or(0.0));
                values.drain(..values.len().saturating_sub(SECONDS_CHARTED));
                let most = values.iter().copied().fold(0.0, f64::max);
                let bar = |value: &f64| {
                    "▁▂▃▄▅▆▇█".chars().nth((value / most * 7.0).ceil() as usize).unwrap_or('█')
                };
                (values.iter().map(bar).collect::<String>(), most)
            });
            [status.process.to_string(), lags, time(most_lag), rates, format!("{most_rate:.0}")]
        };
        table(["PROCESS", "LAG OVER TIME", "PEAK", "ROWS/S OVER TIME", "PEAK"], all.iter().map(row))
    }
}

fn text(home: &Home, all: &[ProcessStatus]) -> String {
    if all.is_empty() {
        return format!("No process is prepared in {}", home.root().display());
    }
    let row = |status: &ProcessStatus| {
        let error = status.last_error.as_ref().map(|error| {
            format!(
                "{} {}",
                error.time.format("%F %T"),
                error.message.chars().take(MAX_ERROR_CHARS).collect::<String>()
            )
        });
        let cells = [
            Some(status.process.to_string()),
            status.name.clone(),
            Some(format!("{:?}", status.state).to_lowercase()),
            status.position.as_ref().map(ToString::to_string),
            status.source_lag_seconds.map(time),
            status.handling_lag_seconds.map(time),
            status.lag_seconds.map(time),
            status.rows_per_second.map(|rate| HumanCount(rate as u64).to_string()),
            status.backlog.map(|rows| HumanCount(rows).to_string()),
            Some(status.suspended.len().to_string()),
            error,
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".into()))
    };
    let header = [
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
    let mut lines = vec![table(header, all.iter().map(row))];
    for status in all {
        lines.extend(details(status).iter().map(|line| format!("{}: {line}", status.process)));
    }
    lines.join("\n")
}

fn details(status: &ProcessStatus) -> Vec<String> {
    let suspended = status.suspended.iter().map(|table| {
        if table.resuming {
            format!("{} is catching up", table.table)
        } else {
            table.reason.clone()
        }
    });
    let mut lines: Vec<_> =
        status.message.iter().chain(&status.problems).cloned().chain(suspended).collect();
    lines.dedup();
    lines.extend(status.notices.iter().cloned());
    if !status.loads.is_empty() {
        let mut loads: Vec<_> = status.loads.iter().collect();
        loads.sort_by_key(|load| load.estimated_rows.is_none());
        let mut shown: Vec<_> = loads.into_iter().take(MAX_LOADS_SHOWN).map(load).collect();
        let more = status.loads.len() - shown.len();
        shown.extend((more > 0).then(|| format!("{more} more")));
        lines.push(format!("loading {}", shown.join(", ")));
    }
    for TableLoad { table, waits_for, .. } in &status.loads {
        lines.extend(
            waits_for.iter().map(|reason| format!("the load of {table} waits for {reason}")),
        );
    }
    lines.extend(status.slot.iter().map(|slot| {
        let limit = slot.safe_bytes.map(|safe| format!(", and may keep {} more", HumanBytes(safe)));
        format!(
            "the {}slot {} is {}; the source keeps {} of WAL for it{}{}",
            if slot.failover { "failover " } else { "" },
            slot.name,
            slot.state,
            HumanBytes(slot.retained_bytes),
            limit.unwrap_or_default(),
            if status.pid.is_some() { "" } else { " (when it was last looked at)" }
        )
    }));
    lines.extend(status.trail.iter().map(|trail| {
        let metadata = [
            trail.held_by.as_ref().map(|holders| format!(", held by {holders}")),
            Some(format!("; {} of disk are free", HumanBytes(trail.free_bytes))),
            status
                .seconds_until_disk_full
                .map(|left| format!(", which last {} at this rate", time(left))),
            status.seconds_until_purge.map(|left| {
                format!("; the source keeps unread changes for another {}", time(left))
            }),
        ];
        format!(
            "the trail has {} in {} file{}{}",
            HumanBytes(trail.bytes),
            trail.files,
            if trail.files == 1 { "" } else { "s" },
            metadata.into_iter().flatten().collect::<String>()
        )
    }));
    for (table, counts) in &status.tables {
        // Short runs are meant to go row by row.
        let reasons: Vec<_> = counts
            .fallbacks
            .keys()
            .filter(|reason| *reason != piste_apply_loop::SHORT_RUN)
            .cloned()
            .collect();
        lines.extend((!reasons.is_empty()).then(|| {
            format!(
                "{table}: {} rows in bulk, {} row by row ({})",
                counts.bulk,
                counts.row_by_row,
                reasons.join("; ")
            )
        }));
    }
    lines.extend(status.merges.iter().map(|merge| {
        let pending = merge
            .pending_rows
            .map_or("no stream".into(), |rows| format!("{} pending rows", HumanCount(rows)));
        let last =
            merge.last_merge.as_ref().map_or("not merged since it was deployed".into(), |time| {
                format!("last merged {time} UTC")
            });
        format!(
            "{} has {pending}, {last}{}",
            merge.table,
            if merge.suspended { ", suspended" } else { "" }
        )
    }));
    lines
}

/// In its two largest units.
fn time(seconds: f64) -> String {
    match seconds {
        ..60.0 => format!("{seconds:.1}s"),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64))
            .to_string()
            .split(' ')
            .take(2)
            .collect::<Vec<_>>()
            .join(" "),
    }
}

fn load(load: &TableLoad) -> String {
    match load.rows.zip(load.estimated_rows) {
        Some((rows, all)) => format!("{} ({rows} of about {all} rows)", load.table),
        None => load.table.clone(),
    }
}
