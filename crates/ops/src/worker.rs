//! Runs a capture, apply or merge controller as a process: its log, lock, retries and exit.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use piste_home::{Flag, Home, Process, ProcessKind, Subject};
use piste_model::{Error, Result};
use piste_store::Store;
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use crate::logging::{LogFile, LogFormat, LogSettings, start_worker};
use crate::publisher::Publisher;
use crate::report::Phase;
use crate::reporter::Reporter;
use crate::samples::{keep_recording, record_sample};
use crate::signals::stop_on_signal;

/// With `--once`, a failure is retried this often before cron is told of it.
const RETRIES_WHEN_ONCE: u32 = 3;
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const FLAG_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a worker that has ended waits for its tasks that block.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long it then waits for the store to take its last record.
const LAST_RECORD_TIMEOUT: Duration = Duration::from_secs(3);

// The arguments that every worker takes. clap would show a doc comment here in their help.
#[derive(clap::Args, Debug)]
pub struct WorkerArgs {
    /// The id that the process was prepared with
    #[arg(long)]
    pub id: u32,
    /// Do everything that was committed at the start, loads included, then exit
    #[arg(long)]
    pub once: bool,
    /// The folder that holds configuration and state [default: the user's data directory]
    #[arg(long, global = true, env = "PISTE_HOME", value_name = "FOLDER")]
    pub home: Option<PathBuf>,
    /// Log to a rotated file under logs/ in the home, and not to stderr
    #[arg(long)]
    pub log_file: bool,
}

impl WorkerArgs {
    /// Takes the process's lock, runs `work`, and leaves its outcome in the status file.
    ///
    /// `work` runs on the calling thread and not as a task, so it may block.
    pub fn run(self, kind: ProcessKind, work: impl AsyncFnOnce(&Worker) -> Result<()>) -> ExitCode {
        let process = Process { kind, id: self.id };
        let home = Home::locate(self.home.clone());
        start_worker(match &home {
            Ok(home) => self.log_settings(home, process),
            Err(_) => LogSettings::default(),
        });
        match home.and_then(|home| self.run_locked(home, process, work)) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                tracing::error!("{error}");
                error.class.exit_code().into()
            }
        }
    }

    /// Reads how the process is to log. If its settings cannot be read, the defaults serve, and
    /// the error is reported once there is a log.
    fn log_settings(&self, home: &Home, process: Process) -> LogSettings {
        let defaults = |_| home.new_settings(Subject::Process(process.kind));
        let settings = home.settings(process).unwrap_or_else(defaults);
        let number = |name| settings.number(name).unwrap_or(0);
        let format = match settings.get("logformat") {
            Some("json") => LogFormat::Json,
            _ => LogFormat::Text,
        };
        let file = self.log_file.then(|| LogFile {
            path: home.log_file(process),
            max_bytes: number("logbytes") as usize,
        });
        LogSettings { debug_level: number("debuglevel") as u8, format, file }
    }

    fn run_locked(
        &self,
        home: Home,
        process: Process,
        work: impl AsyncFnOnce(&Worker) -> Result<()>,
    ) -> Result<()> {
        let runtime = Runtime::new().map_err(Error::transient)?;
        let stop = stop_on_signal(&runtime)?;
        home.require_prepared(process)?;
        let _lock = home.lock_process(process)?;
        home.clear_flag(process, Flag::Stopped)?;
        runtime.spawn(stop_on_flag(home.clone(), process, stop.clone()));
        let worker = Worker { once: self.once, stop, ..Worker::new(home, process) };
        worker.reporter.write();
        runtime.spawn(worker.reporter.clone().keep_writing());
        runtime.spawn(keep_recording(worker.clone()));

        let outcome = runtime.block_on(work(&worker));
        runtime.shutdown_timeout(SHUTDOWN_TIMEOUT);
        worker.report_outcome(&outcome);
        record_sample(&worker.view(), process);
        if let Some(publisher) = worker.sharing().publisher.take()
            && let Err(error) = publisher.publish_end(LAST_RECORD_TIMEOUT)
        {
            tracing::warn!("the other hosts are not told that {process} has ended: {error}");
        }
        outcome?;
        if worker.once && worker.is_stopping() {
            return Err(Error::transient("stopped by a signal before all was done"));
        }
        Ok(())
    }
}

/// Cancels `stop` once `piste stop` has set the process's flag.
async fn stop_on_flag(home: Home, process: Process, stop: CancellationToken) {
    while !home.has_flag(process, Flag::Stopped) {
        tokio::time::sleep(FLAG_POLL_INTERVAL).await;
    }
    tracing::info!("stopping, as an operator has asked");
    stop.cancel();
}

/// What a running worker knows of its own process.
#[derive(Clone)]
pub struct Worker {
    pub home: Home,
    pub process: Process,
    /// It is to do what was committed at its start, and then exit.
    pub once: bool,
    pub reporter: Reporter,
    stop: CancellationToken,
    sharing: Arc<Mutex<Sharing>>,
}

/// What a worker has of the store, once it uses one.
#[derive(Default)]
struct Sharing {
    view: Option<Home>,
    publisher: Option<Publisher>,
}

impl Worker {
    /// A worker that runs until it is dropped. It holds no lock, and writes no status file.
    pub fn new(home: Home, process: Process) -> Self {
        let reporter = Reporter::new(home.status_file(process));
        Self {
            home,
            process,
            once: false,
            reporter,
            stop: CancellationToken::new(),
            sharing: Arc::default(),
        }
    }

    fn sharing(&self) -> MutexGuard<'_, Sharing> {
        self.sharing.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The same worker in a view of its home, in which its samples are taken from now on.
    #[must_use]
    pub fn in_view(&self, view: Home) -> Self {
        self.sharing().view = Some(view.clone());
        Self { home: view, ..self.clone() }
    }

    pub(crate) fn view(&self) -> Home {
        self.sharing().view.clone().unwrap_or_else(|| self.home.clone())
    }

    /// Sets who writes its record once it has ended. With `None`, nobody does.
    pub fn publish_at_end(&self, publisher: Option<Publisher>) {
        self.sharing().publisher = publisher;
    }

    /// The same store, on which nothing blocks once the worker is to stop.
    pub fn interruptible(&self, store: &Store) -> Store {
        store.interrupted_by(self.stop.clone())
    }

    /// Runs `work` to its end, or returns `None` once the worker is to stop. All work is safe to
    /// cut short.
    pub async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        self.stop.run_until_cancelled(work).await.transpose()
    }

    /// Whether a signal or an operator has asked it to stop.
    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Runs `attempt` again after each transient error. The wait grows until some work succeeds.
    pub async fn retry(&self, mut attempt: impl AsyncFnMut() -> Result<()>) -> Result<()> {
        loop {
            let error = match attempt().await {
                Err(error) if error.is_transient() => error,
                outcome => return outcome,
            };
            let failures = self.reporter.count_failure();
            if self.once && failures > RETRIES_WHEN_ONCE {
                return Err(error);
            }
            // The jitter keeps two owners of one checkpoint from colliding again and again.
            let jitter = 0.75 + fastrand::f64() / 2.0;
            let wait = backoff(failures).mul_f64(jitter);
            tracing::warn!("{error} (trying again in {:.1} s)", wait.as_secs_f64());
            self.reporter.set_phase(Phase::Retrying, Some(error.to_string()));
            if self.stop.run_until_cancelled(tokio::time::sleep(wait)).await.is_none() {
                return Ok(());
            }
        }
    }

    /// Writes the last status file of this run.
    fn report_outcome(&self, outcome: &Result<()>) {
        match outcome {
            Ok(()) => self.reporter.set_phase(Phase::Stopped, None),
            Err(error) => self.reporter.set_phase(Phase::Failed, Some(error.to_string())),
        };
        if self.is_stopping() && !self.once {
            self.reporter.set_stopped_by_signal();
        }
        self.reporter.write();
    }
}

/// How long to wait after this many failures in a row.
fn backoff(failures: u32) -> Duration {
    Duration::from_millis(250 << failures.min(10)).min(MAX_BACKOFF)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_doubles_from_half_a_second_up_to_a_minute() {
        let seconds = [1, 2, 7, 8, u32::MAX].map(|failures| backoff(failures).as_secs_f64());
        assert_eq!(seconds, [0.5, 1.0, 32.0, 60.0, 60.0]);
    }
}
