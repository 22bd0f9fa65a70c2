use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use piste_home::{Flag, Home, Process, ProcessKind, Settings, Subject};
use piste_model::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::console::{Logging, start_worker};
use crate::{Phase, Reporter};

/// With `--once`, a failure is retried this often before cron is told of it.
const RETRIES_WHEN_ONCE: u32 = 3;
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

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

/// What a running worker knows of its own process.
pub struct Worker {
    pub home: Home,
    pub process: Process,
    pub once: bool,
    pub reporter: Reporter,
    stop: CancellationToken,
}

impl WorkerArgs {
    /// Takes the process's lock, runs `work`, and leaves its outcome in the status file.
    pub fn run(self, kind: ProcessKind, work: impl AsyncFnOnce(&Worker) -> Result<()>) -> ExitCode {
        start_worker(self.logging(Process { kind, id: self.id }));
        match self.run_locked(kind, work) {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => {
                tracing::error!("{error}");
                error.class.exit_code().into()
            }
        }
    }

    /// Settings that cannot be read are reported once there is a log.
    fn logging(&self, process: Process) -> Logging {
        let home = Home::locate(self.home.clone()).ok();
        let settings = home
            .as_ref()
            .and_then(|home| home.settings(process).ok())
            .unwrap_or_else(|| Settings::new(Subject::Process(process.kind)));
        let number = |name| settings.number(name).unwrap_or(0);
        Logging {
            debug_level: number("debuglevel") as u8,
            json: settings.get("logformat") == Some("json"),
            file: home
                .filter(|_| self.log_file)
                .map(|home| (home.log_file(process), number("logbytes") as usize)),
        }
    }

    fn run_locked(
        self,
        kind: ProcessKind,
        work: impl AsyncFnOnce(&Worker) -> Result<()>,
    ) -> Result<()> {
        let (home, process) = (Home::locate(self.home)?, Process { kind, id: self.id });
        let runtime = tokio::runtime::Runtime::new().map_err(Error::transient)?;
        let stop = runtime.block_on(async { stop_on_signal() }).map_err(Error::transient)?;
        home.require_prepared(process)?;
        let _lock = home.lock_process(process)?;
        home.set_flag(process, Flag::Stopped, false)?;
        runtime.spawn(stop_on_flag(home.clone(), process, stop.clone()));
        let worker = Worker { once: self.once, stop, ..Worker::new(home, process) };
        worker.reporter.write();
        runtime.spawn(worker.reporter.clone().keep_writing());

        let mut outcome = runtime.block_on(work(&worker));
        runtime.shutdown_timeout(Duration::from_secs(1));
        match &outcome {
            Ok(()) => worker.reporter.set_phase(Phase::Stopped, None),
            Err(error) => worker.reporter.set_phase(Phase::Failed, Some(error.to_string())),
        };
        if worker.stop.is_cancelled() && !worker.once {
            worker.reporter.signalled();
        }
        worker.reporter.write();
        if outcome.is_ok() && worker.once && worker.stop.is_cancelled() {
            outcome = Err(Error::transient("stopped by a signal before all was done"));
        }
        outcome
    }
}

fn stop_on_signal() -> std::io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signals.recv().await;
            tracing::info!("stopping");
            stop.cancel();
        });
    }
    Ok(stop)
}

/// Lets a command end in good order on SIGTERM and SIGINT.
pub struct Signals {
    runtime: Option<tokio::runtime::Runtime>,
    stop: CancellationToken,
}

impl Signals {
    pub fn catch() -> Result<Self> {
        let runtime = tokio::runtime::Runtime::new().map_err(Error::transient)?;
        let stop = runtime.block_on(async { stop_on_signal() }).map_err(Error::transient)?;
        Ok(Self { runtime: Some(runtime), stop })
    }

    /// `None` if a signal came first.
    pub fn unless_caught<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.runtime.as_ref()?.block_on(self.stop.run_until_cancelled(work))
    }

    pub fn came_within(&self, time: Duration) -> bool {
        self.unless_caught(async { tokio::time::sleep(time).await }).is_none()
    }
}

impl Drop for Signals {
    /// Work that blocks is not waited for.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

async fn stop_on_flag(home: Home, process: Process, stop: CancellationToken) {
    while !home.has_flag(process, Flag::Stopped) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    tracing::info!("stopping, as an operator has asked");
    stop.cancel();
}

impl Worker {
    /// A worker that runs until it is dropped. It holds no lock, and writes no status file.
    pub fn new(home: Home, process: Process) -> Self {
        let reporter = Reporter::new(home.status_file(process));
        Self { home, process, once: false, reporter, stop: CancellationToken::new() }
    }

    /// Runs `work` until it ends or a signal comes. All work is safe to cut short.
    pub async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        self.stop.run_until_cancelled(work).await.transpose()
    }

    pub fn is_stopping(&self) -> bool {
        self.stop.is_cancelled()
    }

    /// Runs `attempt` again after each transient failure, waiting longer while none gets anywhere.
    pub async fn retry(&self, mut attempt: impl AsyncFnMut() -> Result<()>) -> Result<()> {
        loop {
            let error = match attempt().await {
                Err(error) if error.is_transient() => error,
                outcome => return outcome,
            };
            let failures = self.reporter.failed();
            if self.once && failures > RETRIES_WHEN_ONCE {
                return Err(error);
            }
            let backoff = Duration::from_millis(250 << failures.min(10)).min(LONGEST_BACKOFF);
            // The jitter keeps two owners of one checkpoint from colliding again and again.
            let backoff = backoff.mul_f64(0.75 + fastrand::f64() / 2.0);
            tracing::warn!("{error} (trying again in {:.1} s)", backoff.as_secs_f64());
            self.reporter.set_phase(Phase::Retrying, Some(error.to_string()));
            if self.stop.run_until_cancelled(tokio::time::sleep(backoff)).await.is_none() {
                return Ok(());
            }
        }
    }
}
