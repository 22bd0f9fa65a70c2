//! The processes of a run: one capture and its applies, each restarted as by a supervisor.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use piste_home::{Home, Process, ProcessKind, Request, RequestKind};
use piste_model::{Error, Result};
use piste_ops::{Publisher, Worker};
use piste_store::Store;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use crate::bucket::MemoryBucket;
use crate::checker::is_caused_by_run;
use crate::disk::MemoryDisk;
use crate::machine::SimulatedMachine;
use crate::plan::{ApplySetup, Parameters, Plan};
use crate::setting::NewSetting;
use crate::source::{STALE_CAPTURE, SourceConnection, SourceDatabase};
use crate::target::{TargetConnection, TargetDatabase};
use crate::world::{Shared, World};

pub(crate) const CAPTURE_ID: u32 = 1;
const RESTART_DELAY: Duration = Duration::from_secs(1);
/// Settings must name a database, though nothing connects to it.
const POSTGRES: &str = "dbtype = 'postgres'\nserver = 'localhost'\nuser = 'x'\n";
const SNOWFLAKE: &str = "dbtype = 'snowflake'\naccount = 'x'\nwarehouse = 'x'\n\
    user = 'x'\npassword = 'x'\nidentifiers = 'preserve'\n";
const CAPTURE_MASKS: &str = "dmlinclude = '%.%'\nddlinclude = '%.%'\nloadinclude = '%.%'\n";
const STORE: &str = "trailstore = 's3://simulated'\n";

/// The apply that writes the target at this index.
pub(crate) fn apply_process(index: usize) -> Process {
    Process::apply(index as u32 + 1)
}

/// What processes run on and connect to.
#[derive(Clone)]
pub(crate) struct Environment {
    pub(crate) world: World,
    /// The applies' home.
    pub(crate) home: Home,
    /// The capture's, and that of its standby. Without a store, both are the applies' too.
    capture_homes: [Home; 2],
    pub(crate) bucket: MemoryBucket,
    store: Option<Store>,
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
        let machine = Arc::new(machine);
        let home_in = |folder| Ok::<_, Error>(Home::locate(Some(folder))?.on(machine.clone()));
        let home = home_in(folder.to_owned())?;
        let (capture_homes, in_store) = if plan.has_store {
            ([home_in(folder.join("first"))?, home_in(folder.join("second"))?], STORE)
        } else {
            ([home.clone(), home.clone()], "")
        };
        let capture =
            format!("{POSTGRES}dbname = 'source'\nname = 'main'\n{CAPTURE_MASKS}{in_store}");
        for home in &capture_homes {
            write_configuration(home, Process::capture(CAPTURE_ID), &capture, &plan.capture)?;
        }
        let bucket = MemoryBucket::new(world.clone());
        let store = capture_homes[0].store_of(Process::capture(CAPTURE_ID))?;
        let store =
            store.map(|settings| Store::on(Arc::new(bucket.clone()), &settings)).transpose()?;
        let mut targets = Vec::new();
        for (index, setup) in plan.applies.iter().enumerate() {
            configure_apply(&home, plan, index, None)?;
            // As `piste prepare` does, so that the trail is kept for it.
            if let Some(store) = &store {
                let process = apply_process(index);
                store.block_on(
                    Publisher::new(&home, process, &home.settings(process)?, store)?.publish(false),
                )?;
            }
            targets.push(Shared::new(TargetDatabase::new(world.clone(), setup)));
        }
        let source = Shared::new(SourceDatabase::new(world.clone()));
        source.lock().has_subset = plan.applies.iter().any(ApplySetup::has_subset);
        source.lock().has_standby_capture = plan.has_store;
        Ok(Self { world, home, capture_homes, bucket, store, disk, source, targets })
    }

    fn home_of(&self, process: Process) -> &Home {
        if process.kind == ProcessKind::Capture { &self.capture_homes[0] } else { &self.home }
    }

    /// Makes a request as an operator on the applies' host does.
    pub(crate) fn request(&self, process: Process, action: RequestKind) -> Result<()> {
        let Some(store) = self.store.as_ref().filter(|_| process.kind == ProcessKind::Capture)
        else {
            return self.home.request(process, action).map(drop);
        };
        let machine = self.home.machine();
        store.block_on(store.send_request(&Request {
            id: machine.new_id(),
            made: machine.now().into(),
            action,
        }))
    }

    async fn run_process(&self, process: Process) -> Result<()> {
        let worker = Worker::new(self.home_of(process).clone(), process);
        if process.kind == ProcessKind::Capture {
            let config = worker.home.capture_config(process.id)?;
            let connect = async |_trail| Ok(SourceConnection::open(&self.source));
            return match &self.store {
                Some(store) => {
                    piste_capture_loop::run_with_store(
                        &worker,
                        &config,
                        store,
                        async || Ok(()),
                        connect,
                    )
                    .await
                }
                None => piste_capture_loop::run(&worker, &config, connect).await,
            };
        }
        let config = self.home.apply_config(process.id)?;
        let target = &self.targets[process.id as usize - 1];
        let connect = async || Ok(TargetConnection::open(target, &self.source));
        match &self.store {
            Some(store) => {
                piste_apply_loop::run_with_store(&worker, &config, store, connect).await.map(drop)
            }
            None => piste_apply_loop::run(&worker, &config, CAPTURE_ID, connect).await.map(drop),
        }
    }

    /// Runs the process until it exits, which fails the run unless the run has caused it.
    async fn run_to_exit(&self, process: Process) {
        let message = match self.run_process(process).await {
            Ok(()) => "no error".to_owned(),
            Err(error) => error.to_string(),
        };
        let message = message.replace(&*self.home.root().to_string_lossy(), "HOME");
        self.world.record(&format!("{process} exits: {message}"));
        let was_displaced =
            message.contains("has taken over the") || message.contains(STALE_CAPTURE);
        if !is_caused_by_run(&message) && !was_displaced {
            self.world.violate(format!("{process} exits without cause: {message}"));
        }
    }
}

/// Writes the settings of the apply at this index: those of the plan, and a further one.
pub(crate) fn configure_apply(
    home: &Home,
    plan: &Plan,
    index: usize,
    new_setting: Option<NewSetting>,
) -> Result<()> {
    let setup = &plan.applies[index];
    // With these settings an apply writes several tables at the same time.
    let is_snowflake = setup.is_staging() || index > 0;
    let connection = if is_snowflake { SNOWFLAKE } else { POSTGRES };
    let in_store = if plan.has_store { STORE } else { "" };
    let fixed = format!("{connection}dbname = 'target{index}'\ncapturename = 'main'\n{in_store}");
    let mut parameters = setup.parameters.clone();
    parameters.extend(new_setting.into_iter().flat_map(NewSetting::parameters));
    write_configuration(home, apply_process(index), &fixed, &parameters)
}

fn write_configuration(
    home: &Home,
    process: Process,
    fixed: &str,
    drawn: &Parameters,
) -> Result<()> {
    let mut text = fixed.to_owned();
    let mut values = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in drawn {
        values.entry(*name).or_default().push(format!("'{value}'"));
    }
    for (name, values) in values {
        let list = values.join(", ");
        let is_repeated = ["map", "subset"].contains(&name);
        let value = if is_repeated { format!("[{list}]") } else { list };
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
    /// The capture on the host that is no longer meant to run it.
    earlier_capture: Option<JoinHandle<()>>,
    /// Counts the moves of the capture, so that a loop of restarts knows when it is to end.
    capture_moves: Shared<u32>,
}

impl Supervisor {
    pub(crate) fn new(environment: Environment) -> Self {
        Self {
            environment,
            running: BTreeMap::new(),
            second_owner: None,
            earlier_capture: None,
            capture_moves: Shared::new(0),
        }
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
        let moves = self.capture_moves.clone();
        let moves_at_start = *moves.lock();
        let task = spawn_local(async move {
            sleep(down_time).await;
            while process.kind != ProcessKind::Capture || *moves.lock() == moves_at_start {
                environment.run_to_exit(process).await;
                sleep(RESTART_DELAY).await;
            }
        });
        self.running.insert(process, task);
    }

    /// Kills the process, and starts it again with only its configuration.
    pub(crate) async fn lose_disk(&mut self, process: Process) {
        let task = self.running.remove(&process);
        self.kill(task).await;
        self.environment
            .disk
            .lock()
            .wipe(&self.environment.home_of(process).state_directory(process));
        self.restart(process, Duration::ZERO).await;
    }

    /// Starts the capture on its other host. The first goes on until it exits.
    pub(crate) async fn start_second_capture(&mut self) {
        let capture = Process::capture(CAPTURE_ID);
        let on_other_host =
            std::mem::replace(&mut self.earlier_capture, self.running.remove(&capture));
        self.kill(on_other_host).await;
        *self.capture_moves.lock() += 1;
        self.environment.capture_homes.reverse();
        self.restart(capture, Duration::ZERO).await;
    }

    pub(crate) async fn start_all(&mut self) {
        for process in self.processes() {
            self.restart(process, Duration::ZERO).await;
        }
    }

    pub(crate) async fn kill_all(&mut self) {
        self.kill_second_owner().await;
        let earlier_capture = self.earlier_capture.take();
        self.kill(earlier_capture).await;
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
