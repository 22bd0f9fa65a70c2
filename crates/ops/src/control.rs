//! Starts and stops workers, whose programs lie in the same folder as the running one.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use piste_home::{Flag, Home, Process, ProcessKind, RequestKind, read_json, write_json};
use piste_model::{Error, ErrorClass, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::report::{Phase, Report};
use crate::state::{State, read_state};
use crate::status::ProcessStatus;

const STOP_TIMEOUT: Duration = Duration::from_secs(60);
/// A capture that is stalled still carries out a release, which may be what ends the stall.
const RELEASE_GRACE: Duration = Duration::from_secs(10);
/// A worker that is still starting after this long is taken to have started well.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// A command waits for a worker through this many of its retries.
const MAX_AWAITED_FAILURES: u32 = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const STORE_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The code of the error for a worker that cannot use its store.
pub const STORE_OUTAGE: &str = "store outage";

fn worker_command(home: &Home, process: Process) -> Result<Command> {
    let this_program = std::env::current_exe()
        .map_err(|cause| Error::config(format!("cannot find piste's programs: {cause}")))?;
    let mut command = Command::new(this_program.with_file_name(format!("piste-{}", process.kind)));
    command
        .args(["--id", &process.id.to_string()])
        .arg("--home")
        .arg(home.root())
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    Ok(command)
}

fn cannot_start(command: &Command, cause: &std::io::Error) -> Error {
    Error::file("run", command.get_program().as_ref(), cause)
        .advice("Install piste's four programs in one folder")
}

/// The class of the error that a worker has exited with.
fn error_class_of(exit: ExitStatus) -> ErrorClass {
    for class in [ErrorClass::Data, ErrorClass::Config] {
        if exit.code() == Some(class.exit_code().into()) {
            return class;
        }
    }
    ErrorClass::Transient
}

/// Runs the worker with `--once`, and waits for it. Its log goes to stderr.
pub fn run_once(home: &Home, process: Process) -> Result<()> {
    let mut command = worker_command(home, process)?;
    let was_stopped = home.has_flag(process, Flag::Stopped);
    let exit = command.arg("--once").status().map_err(|cause| cannot_start(&command, &cause))?;
    // A worker clears the flag as it starts, but a stopped worker must stay stopped.
    if was_stopped {
        home.set_flag(process, Flag::Stopped)?;
    } else {
        home.clear_flag(process, Flag::Stopped)?;
    }
    if !exit.success() {
        return Err(Error::new(error_class_of(exit), format!("{process} did not finish")));
    }
    Ok(())
}

/// Starts the worker apart from this terminal, and returns once it holds its lock or has ended.
pub(crate) fn spawn(home: &Home, process: Process) -> Result<Child> {
    let mut command = worker_command(home, process)?;
    if let Some(Ok(file)) = std::env::var_os("PGPASSFILE").map(std::path::absolute) {
        command.env("PGPASSFILE", file);
    }
    command.arg("--log-file").stderr(Stdio::null()).current_dir("/").process_group(0);
    let deadline = Instant::now() + START_TIMEOUT;
    let mut child = command.spawn().map_err(|cause| cannot_start(&command, &cause))?;
    while ProcessStatus::of(home, process).pid != Some(child.id())
        && is_alive(&mut child)
        && Instant::now() < deadline
    {
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(child)
}

pub fn is_alive(child: &mut Child) -> bool {
    matches!(child.try_wait(), Ok(None))
}

/// Starts the worker, and waits a little for it to work or to fail.
pub fn start(home: &Home, process: Process) -> Result<()> {
    let mut child = spawn(home, process)?;
    let deadline = Instant::now() + START_TIMEOUT;
    loop {
        let exit = child.try_wait().map_err(Error::transient)?;
        let status = ProcessStatus::of(home, process);
        if let Some(exit) = exit {
            let see_log = || format!("it has ended; see {}", home.log_file(process).display());
            return Err(Error::new(error_class_of(exit), status.message.unwrap_or_else(see_log)));
        }
        if has_started(&status) || Instant::now() > deadline {
            return Ok(());
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Has `piste status` show why a worker that has run before cannot start now.
pub fn note_refused_start(home: &Home, process: Process, cause: &Error) -> Result<()> {
    let _lock = home.lock_process(process)?;
    let path = home.status_file(process);
    let Some(report) = read_json::<Report>(&path)? else { return Ok(()) };
    write_json(&path, &Report { phase: Phase::Failed, message: Some(cause.to_string()), ..report })
}

/// Whether the worker is past its start, or has said what its start is waiting for.
fn has_started(status: &ProcessStatus) -> bool {
    match status.state {
        State::Starting => status.message.is_some(),
        _ => status.pid.is_some(),
    }
}

/// Stops workers that this process has started, and waits for them.
pub fn terminate(children: Vec<Child>) {
    for child in &children {
        // One that has ended meanwhile needs no signal.
        let _ = kill_process(Pid::from_child(child), Signal::TERM);
    }
    for mut child in children {
        let _ = child.wait();
    }
}

/// Asks a worker to stop, and returns when it has ended.
///
/// It is asked through a file, since its process id may belong to another host or container.
pub fn stop(home: &Home, process: Process) -> Result<()> {
    let deadline = Instant::now() + STOP_TIMEOUT;
    loop {
        if !home.has_flag(process, Flag::Stopped) {
            home.set_flag(process, Flag::Stopped)?;
        }
        if !home.is_running(process)? {
            return Ok(());
        }
        if Instant::now() > deadline {
            let seconds = STOP_TIMEOUT.as_secs();
            let problem = format!("{process} has not stopped within {seconds} s");
            return Err(Error::transient(problem).advice("It is safe to kill"));
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Fails if a running worker keeps failing or is stalled, so that nobody waits for it without end.
pub fn check_not_failing(home: &Home, process: Process) -> Result<()> {
    let (state, report) = read_state(home, process)?;
    if let Some(trouble) = report.store_trouble {
        return Err(Error::transient(format!("{process} makes no progress: {trouble}"))
            .with_code(STORE_OUTAGE));
    }
    let keeps_failing = state == State::Retrying && report.failures > MAX_AWAITED_FAILURES;
    if keeps_failing || state == State::Stalled {
        let cause = report.message.unwrap_or_else(|| "it is silent".to_owned());
        return Err(Error::transient(format!("{process} makes no progress: {cause}")));
    }
    Ok(())
}

/// Sends a request to a worker, and blocks until it is done. A stopped worker is run once for it,
/// unless it is another host's.
pub fn request_and_wait(home: &Home, process: Process, kind: RequestKind) -> Result<()> {
    let grace =
        if matches!(kind, RequestKind::Release { .. }) { RELEASE_GRACE } else { Duration::ZERO };
    let judged_from = Instant::now() + grace;
    let request = home.request(process, kind)?;
    while home.is_request_pending(process, request)? {
        let outcome = match (home.is_running(process)?, home.elsewhere(process)) {
            (true, record) => {
                if record.is_some() {
                    std::thread::sleep(STORE_POLL_INTERVAL);
                    home.refresh()?;
                } else {
                    std::thread::sleep(POLL_INTERVAL);
                }
                if Instant::now() < judged_from { Ok(()) } else { check_not_failing(home, process) }
            }
            (false, Some(record)) => Err(Error::config(format!("{process} is not running"))
                .advice(format!(
                    "Start it on {}, where it last ran, or on another host",
                    record.host
                ))),
            (false, None) => run_once(home, process),
        };
        if let Err(error) = outcome
            && home.is_request_pending(process, request)?
        {
            home.discard_request(process, request)?;
            return Err(error);
        }
    }
    // The store has all that a capture has written for the request.
    if process.kind == ProcessKind::Capture { home.refresh() } else { Ok(()) }
}
