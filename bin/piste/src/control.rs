//! `run`, `stop` and `supervise`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Child;
use std::time::Duration;

use piste_home::{Flag, Home, Process, ProcessKind};
use piste_model::{Error, Result};
use piste_ops::output::{Output, block_on};
use piste_ops::{ProcessStatus, Signals, State, Supervisor, control, metrics};
use serde_json::json;

use crate::parameters::{Parameters, duration};
use crate::processes::result_for;
use crate::validate;

/// A source that does not answer must not hold up the restarts.
const SLOT_PATIENCE: Duration = Duration::from_secs(5);

fn print(outcomes: &[(Process, &str, Vec<Error>)], output: &mut Output) -> Result<()> {
    let json = |(process, result, problems): &(Process, &str, Vec<Error>)| {
        result_for(
            *process,
            json!({ "result": result, "problems": problems.iter().map(Error::to_string).collect::<Vec<_>>() }),
        )
    };
    let lines = outcomes.iter().map(|(process, result, _)| format!("{process}: {result}"));
    output.result(
        &json!({ "processes": outcomes.iter().map(json).collect::<Vec<_>>() }),
        lines.collect::<Vec<_>>().join("\n"),
    )?;
    output.flush()?;
    validate::conclude(
        outcomes.iter().map(|(process, _, problems)| (process.to_string(), &problems[..])),
    )
}

/// One process that cannot start does not keep the others from it.
pub(crate) fn run(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let mut outcomes = Vec::new();
    for process in parameters.into_processes(home)? {
        if home.is_running(process)? {
            outcomes.push((process, "already running", Vec::new()));
            continue;
        }
        let mut problems = validate::problems(home, process);
        if problems.is_empty() {
            problems.extend(control::start(home, process).err());
        }
        outcomes.push((
            process,
            if problems.is_empty() { "started" } else { "not started" },
            problems,
        ));
    }
    print(&outcomes, output)
}

pub(crate) fn stop(home: &Home, parameters: Parameters, output: &mut Output) -> Result<()> {
    let processes = parameters.into_processes(home)?;
    processes.iter().try_for_each(|&process| home.set_flag(process, Flag::Stopped))?;
    let stopped = |process| match control::stop(home, process) {
        Ok(()) => (process, "stopped", Vec::new()),
        Err(error) => (process, "still running", vec![error]),
    };
    print(&processes.into_iter().map(stopped).collect::<Vec<_>>(), output)
}

#[derive(clap::Args)]
pub(crate) struct Supervision {
    /// Check once and exit, for cron; the workers run on
    #[arg(long, conflicts_with_all = ["listen", "period"])]
    pub(crate) once: bool,
    /// The time between checks
    #[arg(long, alias = "interval", value_name = "TIME", default_value = "5m", value_parser = duration)]
    period: Duration,
    /// More lag than this is notified [default: 15m plus flushinterval]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    max_lag: Option<Duration>,
    /// Serve Prometheus metrics at /metrics: on a port of loopback, or on ADDRESS:PORT
    #[arg(long, value_name = "PORT", num_args = 0..=1, default_missing_value = "9464", value_parser = address)]
    listen: Option<SocketAddr>,
}

fn address(text: &str) -> Result<SocketAddr, String> {
    let port = text.trim().trim_start_matches("localhost").trim_start_matches(':').parse::<u16>();
    port.map(|port| (Ipv4Addr::LOCALHOST, port).into())
        .or(text.trim().parse())
        .map_err(|_| "write a port, or an address and a port such as 0.0.0.0:9464".to_owned())
}

/// Workers that it has started end with it, unless it ran `--once`.
pub(crate) fn supervise(home: &Home, options: &Supervision) -> Result<()> {
    let (signals, mut children) = (Signals::catch()?, BTreeMap::<Process, Child>::new());
    if let Some(address) = options.listen {
        tracing::info!("serving metrics on http://{}/metrics", metrics::serve(home, address)?);
    }
    loop {
        children.retain(|_, child| matches!(child.try_wait(), Ok(None)));
        let outcome = check(home, options, &mut children);
        if options.once {
            return outcome;
        }
        outcome.unwrap_or_else(|error| tracing::error!("{error}"));
        if signals.came_within(options.period) {
            break;
        }
    }
    children.retain(|_, child| matches!(child.try_wait(), Ok(None)));
    // A worker gives up its lock a moment before it exits.
    let running =
        children.keys().copied().filter(|&process| home.is_running(process).unwrap_or(true));
    let noted = Supervisor::open(home, None).and_then(|mut watch| watch.record_shutdown(running));
    control::terminate(children.into_values().collect());
    noted
}

fn check(
    home: &Home,
    options: &Supervision,
    children: &mut BTreeMap<Process, Child>,
) -> Result<()> {
    let (mut watch, processes) = (Supervisor::open(home, options.max_lag)?, home.processes()?);
    let mut errors =
        Vec::from_iter(processes.is_empty().then(|| {
            Error::config(format!("no process is prepared in {}", home.root().display()))
        }));
    for process in processes {
        if let Err(error) = look_at_slot(home, process) {
            tracing::warn!("{process}: cannot look at its replication slot: {error}");
        }
        match watch.supervise(&ProcessStatus::of(home, process)) {
            Ok(child) => children.extend(child.map(|child| (process, child))),
            Err(error) => errors.push(error.context(process)),
        }
    }
    Error::all(errors)
}

/// A running capture reports its slot itself. One that has failed may have had its login rejected.
fn look_at_slot(home: &Home, process: Process) -> Result<()> {
    if process.kind != ProcessKind::Capture || home.is_running(process)? {
        return Ok(());
    }
    let status = ProcessStatus::of(home, process);
    if status.slot.is_none() || !matches!(status.state, State::Stopped | State::Dead) {
        return Ok(());
    }
    let Some(end) = home.trail(process.id).end()? else { return Ok(()) };
    let connection = home.capture_config(process.id)?.connection;
    let slot = block_on(async {
        let look = piste_databases::Database::of(&connection)?.slot_status(end.trail);
        tokio::time::timeout(SLOT_PATIENCE, look).await.map_err(Error::transient)?
    })?;
    piste_ops::save_slot_status(home, process, slot)
}
