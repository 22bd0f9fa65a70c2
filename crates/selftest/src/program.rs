//! Runs one of piste's programs as a child process, and reads its log.

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use piste_home::Home;
use piste_model::{Error, Result};
use tempfile::NamedTempFile;

use crate::context::{Context, POLL_INTERVAL, STEP_TIMEOUT, timed_out};
use crate::processes::{SharedChild, kill, lock};

/// A running program. Dropping it kills the process, as SIGKILL does.
pub(crate) struct Program {
    name: String,
    child: SharedChild,
    /// All that it has printed, on stdout and stderr.
    output: NamedTempFile,
}

impl Program {
    /// Starts the program of this name that lies beside the running one.
    pub(crate) fn start(
        context: &Context,
        home: &Home,
        name: &str,
        arguments: &[&str],
    ) -> Result<Self> {
        let this_program = std::env::current_exe()
            .map_err(|cause| Error::config(format!("cannot find piste's programs: {cause}")))?;
        let path = this_program.with_file_name(name);
        let cannot_log = |cause| Error::file("write a log in", home.root(), &cause);
        let output = NamedTempFile::new_in(home.root()).map_err(cannot_log)?;
        let mut command = Command::new(&path);
        command
            .args(arguments)
            .env("PISTE_HOME", home.root())
            .stdin(Stdio::null())
            .stdout(output.as_file().try_clone().map_err(cannot_log)?)
            .stderr(output.as_file().try_clone().map_err(cannot_log)?)
            // Ctrl-C must not reach the programs that clean up.
            .process_group(0);
        let child = context.processes.spawn(&mut command).map_err(|cause| {
            Error::file("run", &path, &cause).advice("Install piste's four programs in one folder")
        })?;
        Ok(Self { name: name.to_owned(), child, output })
    }

    /// Waits for its end, and returns its output. Fails unless it exits with 0.
    pub(crate) fn finish(self, context: &Context) -> Result<String> {
        let what = format!("the end of {}", self.name);
        let ended = context.wait_for(&what, || Ok(self.exit_status()?.is_some()));
        ended.map_err(|error| self.with_last_message(error))?;
        self.output_if_successful()
    }

    /// As [`Self::finish`], but a signal does not end the wait.
    pub(crate) fn finish_despite_signals(self) -> Result<String> {
        let deadline = Instant::now() + STEP_TIMEOUT;
        while self.exit_status()?.is_none() {
            if Instant::now() > deadline {
                return Err(self.with_last_message(timed_out(&self.name)));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        self.output_if_successful()
    }

    /// Kills it with SIGKILL once `condition` is true. Fails if it ends before that.
    pub(crate) fn kill_when(
        self,
        context: &Context,
        what: &str,
        mut condition: impl FnMut(&Self) -> Result<bool>,
    ) -> Result<()> {
        let waited = context.wait_for(what, || match self.exit_status()? {
            Some(_) => Err(Error::data(format!("{} has ended before {what}", self.name))),
            None => condition(&self),
        });
        waited.map_err(|error| self.with_last_message(error))
    }

    /// What it has printed so far.
    pub(crate) fn output(&self) -> Result<String> {
        let path = self.output.path();
        let bytes = std::fs::read(path).map_err(|cause| Error::file("read", path, &cause))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn exit_status(&self) -> Result<Option<ExitStatus>> {
        lock(&self.child).try_wait().map_err(Error::transient)
    }

    fn output_if_successful(&self) -> Result<String> {
        let status = lock(&self.child).wait().map_err(Error::transient)?;
        if !status.success() {
            let failure = Error::data(format!("{} has ended with {status}", self.name));
            return Err(self.with_last_message(failure));
        }
        self.output()
    }

    /// Adds the last error or warning of a worker, or else the last line of the output.
    fn with_last_message(&self, error: Error) -> Error {
        let output = self.output().unwrap_or_default();
        let last_at = |level| messages(&output, level).last();
        match last_at("ERROR").or(last_at("WARN")).or(output.lines().last()) {
            Some(message) => error.advice(format!("It said: {message}")),
            None => error,
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        kill(&self.child);
    }
}

/// The messages of one level in a worker's log, whose lines have a time, a level and a message.
pub(crate) fn messages<'a>(log: &'a str, level: &'a str) -> impl Iterator<Item = &'a str> {
    log.lines().filter_map(move |line| {
        let (_time, rest) = line.split_once(' ')?;
        Some(rest.trim_start().strip_prefix(level)?.trim_start())
    })
}
