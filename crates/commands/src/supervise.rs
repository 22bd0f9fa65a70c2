//! `supervise` checks the processes at intervals: it starts them, restarts them and sends alerts.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Child;
use std::time::Duration;

use chrono::Utc;
use piste_dashboard::Access;
use piste_databases::Database;
use piste_home::{Home, Process, ProcessKind};
use piste_model::{Error, Result};
use piste_ops::output::block_on;
use piste_ops::{ProcessStatus, Signals, State, Stores, Supervisor, control, record_sample};

use crate::dashboard::AccessFlags;
use crate::flag_values::{parse_duration, parse_listen_address};
use crate::hosts::record_elsewhere;

/// A source that does not answer must not hold up the restarts.
const SLOT_QUERY_TIMEOUT: Duration = Duration::from_secs(5);

/// The flags of `piste supervise`.
#[derive(clap::Args)]
pub struct SuperviseFlags {
    /// Check once and exit, for cron; the workers run on
    #[arg(long, conflicts_with_all = ["listen", "period"])]
    pub once: bool,
    /// The time between checks
    #[arg(long, alias = "interval", value_name = "TIME", default_value = "5m")]
    #[arg(value_parser = parse_duration)]
    period: Duration,
    /// More lag than this is notified [default: 15m plus flushinterval]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_lag: Option<Duration>,
    /// Serve the dashboard, and Prometheus metrics at /metrics: on a port of loopback, or on ADDRESS:PORT
    #[arg(long, value_name = "PORT", num_args = 0..=1, default_missing_value = "9464")]
    #[arg(value_parser = parse_listen_address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    access: AccessFlags,
}

/// The workers that this supervisor has started.
type Children = BTreeMap<Process, Child>;

/// Checks until a signal comes. Workers that it has started end with it, unless it ran `--once`.
pub fn run(home: &Home, flags: &SuperviseFlags) -> Result<()> {
    let signals = Signals::catch()?;
    if let Some(address) = flags.listen {
        let access = Access { has_open_metrics: true, ..flags.access.access()? };
        let lacks_token = access.lacks_token_for(address);
        let bound_address = piste_dashboard::serve(home, address, access)?;
        tracing::info!("serving metrics on http://{bound_address}/metrics");
        if lacks_token {
            tracing::warn!("beyond loopback, the dashboard is served only with --token");
        } else {
            tracing::info!("the dashboard is at {}", piste_dashboard::url_of(bound_address));
        }
    } else if flags.access.is_given() {
        return Err(Error::usage("--token and --allow-host have an effect only with --listen"));
    }
    let mut children = Children::new();
    let stores = Stores::new(home);
    if flags.once {
        return check_all(&stores, flags.max_lag, &mut children);
    }
    loop {
        if let Err(error) = check_all(&stores, flags.max_lag, &mut children) {
            tracing::error!("{error}");
        }
        let is_stopping = signals.came_within(flags.period);
        children.retain(|_, child| control::is_alive(child));
        if is_stopping {
            return shut_down(home, children);
        }
    }
}

/// Checks each process once. A failure with one does not keep the others from being checked.
fn check_all(stores: &Stores, max_lag: Option<Duration>, children: &mut Children) -> Result<()> {
    let home = stores.home();
    let mut supervisor = Supervisor::open(home, max_lag)?;
    let processes = home.processes()?;
    if processes.is_empty() {
        return Err(Error::config(format!("no process is prepared in {}", home.root().display())));
    }
    let mut errors = Vec::new();
    let mut started = Vec::new();
    for process in processes {
        if is_running_elsewhere(home, process) {
            continue;
        }
        if let Err(error) = refresh_slot_status(home, process) {
            tracing::warn!("{process}: cannot look at its replication slot: {error}");
        }
        let status = ProcessStatus::of(home, process);
        // A running worker records its own.
        if status.pid.is_none() && status.state != State::Prepared {
            record_sample(home, process);
        }
        match supervisor.start_if_due(&status) {
            Ok(Some(child)) => {
                started.push(process);
                children.insert(process, child);
            }
            Ok(None) => {}
            Err(error) => errors.push(error.context(process)),
        }
    }
    for (view, status) in stores.statuses(|process| !started.contains(process))? {
        errors.extend(
            supervisor.notify(&view, &status).map_err(|error| error.context(status.label())).err(),
        );
    }
    // Settings that cannot be read fail both steps.
    errors.dedup_by_key(|error| error.to_string());
    Error::all(errors)
}

/// Whether another host runs the process, so that this one stands by. If the store cannot tell, a
/// worker that is started here takes over only once it can.
fn is_running_elsewhere(home: &Home, process: Process) -> bool {
    let record = || record_elsewhere(home, process).ok().flatten();
    !home.is_running(process).unwrap_or(false)
        && record().is_some_and(|record| record.is_running_at(Utc::now()))
}

/// Stops the workers, and records that the next supervisor is to start them again.
fn shut_down(home: &Home, children: Children) -> Result<()> {
    // A worker gives up its lock a moment before it exits.
    let running =
        children.keys().copied().filter(|&process| home.is_running(process).unwrap_or(true));
    let recorded =
        Supervisor::open(home, None).and_then(|mut supervisor| supervisor.record_shutdown(running));
    control::terminate(children.into_values().collect());
    recorded
}

/// Asks the source about the replication slot of a capture that is stopped or dead.
///
/// A running capture reports its slot itself. One that has failed may have had its login rejected.
fn refresh_slot_status(home: &Home, process: Process) -> Result<()> {
    if process.kind != ProcessKind::Capture || home.is_running(process)? {
        return Ok(());
    }
    let status = ProcessStatus::of(home, process);
    if status.slot.is_none() || !matches!(status.state, State::Stopped | State::Dead) {
        return Ok(());
    }
    let Some(end) = home.trail(process.id).end()? else { return Ok(()) };
    let config = home.capture_config(process.id)?;
    let query = Database::of(&config.connection)?.slot_status(end.trail);
    let slot = block_on(async {
        tokio::time::timeout(SLOT_QUERY_TIMEOUT, query).await.map_err(Error::transient)?
    })?;
    piste_ops::save_slot_status(home, process, slot)
}
