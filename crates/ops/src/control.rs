//! Starts and stops workers, which are the programs beside this one.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use piste_home::{Flag, Home, Process};
use piste_model::{Error, ErrorClass, Result};
use rustix::process::{Pid, Signal, kill_process};

use crate::{ProcessStatus, State};

const STOP_TIMEOUT: Duration = Duration::from_secs(60);
/// A worker that is still starting after this long is taken to be on its way.
const START_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(50);

fn command(home: &Home, process: Process) -> Result<Command> {
    let own = std::env::current_exe()
        .map_err(|cause| Error::config(format!("cannot find piste's programs: {cause}")))?;
    let mut command = Command::new(own.with_file_name(format!("piste-{}", process.kind)));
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

/// Runs the worker with `--once`. Its log goes to stderr.
pub fn run_once(home: &Home, process: Process) -> Result<()> {
    let (mut command, stopped) = (command(home, process)?, home.has_flag(process, Flag::Stopped));
    let status = command.arg("--once").status().map_err(|cause| cannot_start(&command, &cause))?;
    home.set_flag(process, Flag::Stopped, stopped)?;
    status
        .success()
        .then_some(())
        .ok_or_else(|| Error::new(class_of(status), format!("{process} did not finish")))
}

fn class_of(status: std::process::ExitStatus) -> ErrorClass {
    [ErrorClass::Data, ErrorClass::Config]
        .into_iter()
        .find(|class| status.code() == Some(class.exit_code().into()))
        .unwrap_or(ErrorClass::Transient)
}

/// Starts the worker apart from this terminal, and returns once it holds its lock or has ended.
pub(crate) fn spawn(home: &Home, process: Process) -> Result<Child> {
    let (mut command, deadline) = (command(home, process)?, Instant::now() + START_TIMEOUT);
    let spawned =
        command.arg("--log-file").stderr(Stdio::null()).current_dir("/").process_group(0).spawn();
    let mut child = spawned.map_err(|cause| cannot_start(&command, &cause))?;
    while ProcessStatus::of(home, process).pid != Some(child.id())
        && matches!(child.try_wait(), Ok(None))
        && Instant::now() < deadline
    {
        std::thread::sleep(POLL);
    }
    Ok(child)
}

/// Starts the worker, and waits a little for it to work or to fail.
pub fn start(home: &Home, process: Process) -> Result<()> {
    let (mut child, deadline) = (spawn(home, process)?, Instant::now() + START_TIMEOUT);
    loop {
        let (ended, status) =
            (child.try_wait().map_err(Error::transient)?, ProcessStatus::of(home, process));
        if let Some(ended) = ended {
            let reason = status.message.unwrap_or_else(|| {
                format!("it has ended; see {}", home.log_file(process).display())
            });
            return Err(Error::new(class_of(ended), reason));
        } else if (status.state != State::Starting && status.pid.is_some())
            || (status.state == State::Starting && status.message.is_some())
            || Instant::now() > deadline
        {
            return Ok(());
        }
        std::thread::sleep(POLL);
    }
}

/// Stops workers that this process has started.
pub fn terminate(mut children: Vec<Child>) {
    // One that has ended meanwhile needs no signal.
    children.iter().for_each(|child| _ = kill_process(Pid::from_child(child), Signal::TERM));
    children.iter_mut().for_each(|child| _ = child.wait());
}

/// Returns when it has ended. A file says so, since its id may belong to another host or container.
pub fn stop(home: &Home, process: Process) -> Result<()> {
    let deadline = Instant::now() + STOP_TIMEOUT;
    loop {
        if !home.has_flag(process, Flag::Stopped) {
            home.set_flag(process, Flag::Stopped, true)?;
        }
        if !home.is_running(process)? {
            return Ok(());
        } else if Instant::now() > deadline {
            return Err(Error::transient(format!(
                "{process} has not stopped within {} s. It is safe to kill",
                STOP_TIMEOUT.as_secs()
            )));
        }
        std::thread::sleep(POLL);
    }
}

/// Has a worker carry out a request, and starts it for that if it is not running.
pub fn carry_out(home: &Home, process: Process, wish: piste_home::RequestKind) -> Result<()> {
    let request = home.request(process, wish)?;
    while home.is_waiting(process, request) {
        if home.is_running(process)? {
            std::thread::sleep(POLL);
        } else if let Err(error) = run_once(home, process)
            && home.is_waiting(process, request)
        {
            return home.discard_request(process, request).and(Err(error));
        }
    }
    Ok(())
}
