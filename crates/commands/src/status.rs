//! `status` prints the state, position, lag, rate and backlog of processes.

use std::io::IsTerminal;
use std::time::Duration;

use piste_home::Home;
use piste_model::{Error, Result};
use piste_ops::output::Output;
use piste_ops::{ProcessStatus, Status, Stores, Supervisor, metrics};

use crate::flag_values::parse_duration;
use crate::parameters::Parameters;
use crate::status_chart::Charts;
use crate::status_text::status_text;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// The flags of `piste status`.
#[derive(clap::Args)]
pub struct StatusFlags {
    /// Print again every second, with lag and rate over time
    #[arg(long, conflicts_with_all = ["check", "notify"])]
    watch: bool,
    /// Exit with 1 unless every process is healthy
    #[arg(long)]
    check: bool,
    /// More lag than this, such as 90s or 5m, is unhealthy
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_lag: Option<Duration>,
    /// Tell each process's channels of new trouble, and of its end
    #[arg(long)]
    notify: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long, alias = "metrics", conflicts_with = "json")]
    prometheus: bool,
}

pub fn run(
    home: &Home,
    parameters: Parameters,
    flags: &StatusFlags,
    output: &mut Output,
) -> Result<()> {
    let selection = parameters.into_selection()?;
    let stores = Stores::new(home);
    if let Some(process) = selection.only()
        && !home.is_prepared(process)
        && stores.views()?.iter().all(|(_, view)| view.elsewhere(process).is_none())
    {
        home.require_prepared(process)?;
    }
    let mut charts = Charts::default();
    loop {
        let status = stores.status(|process| selection.has(process), flags.max_lag)?;
        let text = if flags.prometheus {
            metrics::text(&status.processes)?.trim_end().to_owned()
        } else if flags.watch {
            watch_screen(home, &status, &mut charts)
        } else {
            status_text(home, &status.processes)
        };
        output.result(&status, text)?;
        output.flush()?;
        output.negative = flags.check && !status.healthy;
        if flags.notify {
            notify(home, &stores.statuses(|process| selection.has(process))?, flags.max_lag)?;
        }
        if !flags.watch {
            return Ok(());
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}

/// The status with the charts below it, which on a terminal replaces the last one.
fn watch_screen(home: &Home, status: &Status, charts: &mut Charts) -> String {
    let clear = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    let summary = status_text(home, &status.processes);
    let charts = charts.add_and_draw(&status.processes);
    format!("{clear}{summary}\n\n{charts}")
}

/// Sends each process's alerts. A failure with one does not hold back those of the others.
fn notify(
    home: &Home,
    statuses: &[(Home, ProcessStatus)],
    max_lag: Option<Duration>,
) -> Result<()> {
    let mut supervisor = Supervisor::open(home, max_lag)?;
    let mut errors = Vec::new();
    for (view, status) in statuses {
        if let Err(error) = supervisor.notify(view, status) {
            errors.push(error);
        }
    }
    Error::all(errors)
}
