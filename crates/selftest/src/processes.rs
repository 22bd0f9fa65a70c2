//! The record of what a run has started, from which it can be cleaned up or aborted.

use std::path::Path;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use piste_home::{Home, Process};
use piste_model::ErrorClass;

/// A child process that another thread may kill.
pub(crate) type SharedChild = Arc<Mutex<Child>>;

#[derive(Default)]
pub(crate) struct Processes {
    /// Those that may have put objects of their own in the database.
    workers: Mutex<Vec<(Home, Process)>>,
    children: Mutex<Vec<SharedChild>>,
}

/// Locks a mutex whose value a panic cannot leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The command that removes a process of a temporary home.
pub(crate) fn removal_command(home: &Home, process: Process) -> String {
    format!("piste remove {} --home {}", process.selector(), home.root().display())
}

impl Processes {
    /// Notes a process that is to be removed at the end.
    pub(crate) fn remove_later(&self, home: &Home, process: Process) {
        lock(&self.workers).push((home.clone(), process));
    }

    pub(crate) fn workers(&self) -> Vec<(Home, Process)> {
        lock(&self.workers).clone()
    }

    pub(crate) fn spawn(&self, command: &mut Command) -> std::io::Result<SharedChild> {
        let mut children = lock(&self.children);
        let child = Arc::new(Mutex::new(command.spawn()?));
        children.push(child.clone());
        Ok(child)
    }

    /// Kills the children, says how to remove what is left, and exits without asking the server.
    pub(crate) fn abort(&self, schemas: &[String], folder: &Path) -> ! {
        // This lock is held until the exit, so that no other child starts.
        let children = lock(&self.children);
        for child in children.iter() {
            kill(child);
        }
        let mut steps = Vec::new();
        for (home, process) in self.workers() {
            if home.is_prepared(process) {
                steps.push(format!("Run {}", removal_command(&home, process)));
            }
        }
        for schema in schemas {
            steps.push(format!("Drop the schema {schema}, if it exists"));
        }
        steps.push(format!("Delete the folder {}", folder.display()));
        tracing::error!("piste: the self-test has not cleaned up. Do so:\n{}", steps.join("\n"));
        std::process::exit(ErrorClass::Transient.exit_code().into())
    }
}

/// Ends a child as SIGKILL does, and waits for that.
pub(crate) fn kill(child: &SharedChild) {
    let mut child = lock(child);
    // Neither call has anything to do if the process has ended.
    let _ = child.kill();
    let _ = child.wait();
}
