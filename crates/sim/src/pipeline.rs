//! The processes of a run: one capture and its applies, each restarted as by a supervisor.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use piste_home::{Home, Process, ProcessKind};
use piste_model::{Error, Result};
use piste_ops::Worker;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use crate::checker::is_caused_by_run;
use crate::disk::MemoryDisk;
use crate::machine::SimulatedMachine;
use crate::plan::{ApplySetup, Parameters, Plan};
use crate::source::{SourceConnection, SourceDatabase};
use crate::target::{TargetConnection, TargetDatabase};
use crate::world::{Shared, World};

pub(crate) const CAPTURE_ID: u32 = 1;
const RESTART_DELAY: Duration = Duration::from_secs(1);
/// Settings must name a database, though nothing connects to it.
const POSTGRES: &str = "dbtype = 'postgres'\nserver = 'localhost'\nuser = 'x'\n";
const SNOWFLAKE: &str = "dbtype = 'snowflake'\naccount = 'x'\nwarehouse = 'x'\n\
    user = 'x'\npassword = 'x'\nidentifiers = 'preserve'\n";
const CAPTURE_MASKS: &str = "dmlinclude = '%.%'\nddlinclude = '%.%'\nloadinclude = '%.%'\n";

/// The apply that writes the target at this index.
pub(crate) fn apply_process(index: usize) -> Process {
    Process::apply(index as u32 + 1)
}

/// What processes run on and connect to.
#[derive(Clone)]
pub(crate) struct Environment {
    pub(crate) world: World,
    pub(crate) home: Home,
    pub(crate) disk: Shared<MemoryDisk>,
    pub(crate) source: Shared<SourceDatabase>,
    pub(crate) targets: Vec<Shared<TargetDatabase>>,
}

impl Environment {
    /// The configuration goes into real files under `folder`.
    pub(crate) fn new(plan: &Plan, folder: &Path) -> Result<Self> {
        let world = World::new(plan.seed);
        let disk = Shared::new(MemoryDisk::new(world.clone()));
        let machine =
            SimulatedMachine { world: world.clone(), disk: disk.clone(), private_folder: None };
        let home = Home::locate(Some(folder.to_owned()))?.on(Arc::new(machine));
        let capture = format!("{POSTGRES}dbname = 'source'\nname = 'main'\n{CAPTURE_MASKS}");
        write_configuration(&home, Process::capture(CAPTURE_ID), &capture, &plan.capture)?;
        let mut targets = Vec::new();
        for (index, setup) in plan.applies.iter().enumerate() {
            // With these settings an apply writes several tables at the same time.
            let is_snowflake = setup.is_staging() || index > 0;
            let connection = if is_snowflake { SNOWFLAKE } else { POSTGRES };
            let apply = format!("{connection}dbname = 'target{index}'\ncapturename = 'main'\n");
            write_configuration(&home, apply_process(index), &apply, &setup.parameters)?;
            targets.push(Shared::new(TargetDatabase::new(world.clone(), setup)));
        }
        let source = Shared::new(SourceDatabase::new(world.clone()));
        source.lock().has_subset = plan.applies.iter().any(ApplySetup::has_subset);
        Ok(Self { world, home, disk, source, targets })
    }

    async fn run_process(&self, process: Process) -> Result<()> {
        let worker = Worker::new(self.home.clone(), process);
        if process.kind == ProcessKind::Capture {
            let config = self.home.capture_config(process.id)?;
            let connect = async |_trail| Ok(SourceConnection::open(&self.source));
            return piste_capture_loop::run(&worker, &config, connect).await;
        }
        let config = self.home.apply_config(process.id)?;
        let target = &self.targets[process.id as usize - 1];
        let connect = async || Ok(TargetConnection::open(target, &self.source));
        piste_apply_loop::run(&worker, &config, CAPTURE_ID, connect).await.map(drop)
    }

    /// Runs the process until it exits, which fails the run unless the run has caused it.
    async fn run_to_exit(&self, process: Process) {
        let message = match self.run_process(process).await {
            Ok(()) => "no error".to_owned(),
            Err(error) => error.to_string(),
        };
        let message = message.replace(&*self.home.root().to_string_lossy(), "HOME");
        self.world.record(&format!("{process} exits: {message}"));
        if !is_caused_by_run(&message) && !message.contains("has taken over the target") {
            self.world.violate(format!("{process} exits without cause: {message}"));
        }
    }
}

fn write_configuration(
    home: &Home,
    process: Process,
    fixed: &str,
    drawn: &Parameters,
) -> Result<()> {
    let mut text = fixed.to_owned();
    for (name, value) in drawn {
        let is_repeated = ["map", "subset"].contains(name);
        let value = if is_repeated { format!("['{value}']") } else { format!("'{value}'") };
        text.push_str(&format!("{name} = {value}\n"));
    }
    let path = home.config_file(process);
    let folder = path.parent().unwrap_or(home.root());
    fs::create_dir_all(folder)
        .and_then(|()| fs::write(&path, text))
        .map_err(|cause| Error::file("write", &path, &cause))
}

pub(crate) struct Supervisor {
    environment: Environment,
    running: BTreeMap<Process, JoinHandle<()>>,
    second_owner: Option<JoinHandle<()>>,
}

impl Supervisor {
    pub(crate) fn new(environment: Environment) -> Self {
        Self { environment, running: BTreeMap::new(), second_owner: None }
    }

    fn processes(&self) -> Vec<Process> {
        let applies = (0..self.environment.targets.len()).map(apply_process);
        applies.chain([Process::capture(CAPTURE_ID)]).collect()
    }

    /// Drops the process at whichever await it has come to.
    async fn kill(&self, task: Option<JoinHandle<()>>) {
        let Some(task) = task else { return };
        task.abort();
        if task.await.is_err_and(|error| error.is_panic()) {
            self.environment.world.violate("a process has panicked".into());
        }
    }

    /// Kills the process if it runs, and starts it after this time.
    pub(crate) async fn restart(&mut self, process: Process, down_time: Duration) {
        let task = self.running.remove(&process);
        self.kill(task).await;
        let environment = self.environment.clone();
        let task = spawn_local(async move {
            sleep(down_time).await;
            loop {
                environment.run_to_exit(process).await;
                sleep(RESTART_DELAY).await;
            }
        });
        self.running.insert(process, task);
    }

    pub(crate) async fn start_all(&mut self) {
        for process in self.processes() {
            self.restart(process, Duration::ZERO).await;
        }
    }

    pub(crate) async fn kill_all(&mut self) {
        self.kill_second_owner().await;
        for task in std::mem::take(&mut self.running).into_values() {
            self.kill(Some(task)).await;
        }
    }

    pub(crate) async fn kill_second_owner(&mut self) {
        let task = self.second_owner.take();
        self.kill(task).await;
    }

    /// Starts another copy of an apply, with a position of its own. Nothing restarts it.
    pub(crate) async fn start_second_owner(&mut self, process: Process) {
        self.kill_second_owner().await;
        let mut environment = self.environment.clone();
        environment.home = environment.home.on(Arc::new(SimulatedMachine {
            world: environment.world.clone(),
            disk: environment.disk.clone(),
            private_folder: Some(environment.home.state_directory(process)),
        }));
        self.second_owner =
            Some(spawn_local(async move { environment.run_to_exit(process).await }));
    }
}
