//! Carries out one plan: its steps, and then the recovery that must end with equal tables.

use std::collections::BTreeMap;
use std::time::Duration;

use chrono::TimeDelta;
use piste_home::{Process, RequestKind};
use piste_model::{Error, Result};
use tokio::task::LocalSet;
use tokio::time::sleep;

use crate::bucket::StoreHealth;
use crate::checker::check_converged;
use crate::disk::DiskFault;
use crate::operator::Operator;
use crate::pipeline::{CAPTURE_ID, Environment, Supervisor, apply_process};
use crate::plan::{FOREIGN_NAME, Plan, Step};
use crate::source::SCHEMA;
use crate::target::Contents;

/// Once faults stop, the targets have this many seconds to converge: more than the longest backoff.
const CONVERGENCE_SECONDS: u32 = 150;
/// Tables that are still suspended are resumed again after this many seconds.
const RESUME_SECONDS: u32 = 5;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Outcome {
    pub(crate) violation: Option<String>,
    pub(crate) faults: u64,
    pub(crate) digest: u64,
}

/// An error is the simulator's own, and says nothing of the product.
pub(crate) fn run(plan: &Plan) -> Result<Outcome> {
    // The product draws the jitter of its retries from the thread's generator.
    fastrand::seed(plan.seed);
    let folder = tempfile::tempdir().map_err(Error::transient)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .map_err(Error::transient)?;
    LocalSet::new().block_on(&runtime, async {
        let environment = Environment::new(plan, folder.path())?;
        let world = environment.world.clone();
        let supervisor = Supervisor::new(environment.clone());
        let operator = Operator::new(plan, environment.clone());
        let mut run = Run { environment, supervisor, backups: BTreeMap::new(), operator };
        run.take_steps(plan).await?;
        run.converge().await?;
        run.supervisor.kill_all().await;
        Ok(Outcome { violation: world.violation(), faults: world.faults(), digest: world.digest() })
    })
}

struct Run<'a> {
    environment: Environment,
    supervisor: Supervisor,
    /// By the target's index.
    backups: BTreeMap<usize, Contents>,
    operator: Operator<'a>,
}

impl Run<'_> {
    fn has_failed(&self) -> bool {
        self.environment.world.violation().is_some()
    }

    async fn take_steps(&mut self, plan: &Plan) -> Result<()> {
        if plan.has_foreign_table() {
            for target in &self.environment.targets {
                target.lock().create_foreign(FOREIGN_NAME);
            }
        }
        self.supervisor.start_all().await;
        for (step, millis) in &plan.steps {
            if self.has_failed() {
                return Ok(());
            }
            self.environment.world.record(&format!("{step:?}"));
            self.take_step(step).await?;
            if *millis > 0 {
                sleep(Duration::from_millis(*millis)).await;
                self.end_disk_fault().await;
            }
        }
        self.end_disk_fault().await;
        Ok(())
    }

    async fn end_disk_fault(&mut self) {
        let Environment { world, disk, .. } = &self.environment;
        let fault = disk.lock().fault;
        match fault {
            Some(DiskFault::Full) => disk.lock().fault = None,
            Some(DiskFault::PowerEndsAfter(_)) => {
                self.supervisor.kill_all().await;
                disk.lock().lose_power();
                world.record_fault("the power is lost");
                self.supervisor.start_all().await;
            }
            Some(DiskFault::FailedSync) | None => {}
        }
    }

    /// A request that a faulty disk or store does not take is not made, as the operator is told.
    fn request(&self, process: Process, kind: RequestKind) {
        if self.environment.request(process, kind).is_err() {
            self.environment.world.record("the request is refused");
        }
    }

    async fn take_step(&mut self, step: &Step) -> Result<()> {
        let Environment { world, disk, source, targets, .. } = &self.environment;
        match *step {
            Step::Transaction { seed, changes } => source.lock().transact(seed, changes),
            Step::Ddl(ref ddl) => source.lock().run_ddl(ddl),
            Step::Reload { table, option, apply } => {
                source.lock().was_reloaded_for_all |= apply.is_none();
                let tables = format!("{SCHEMA}.{table}");
                let apply = apply.map(|index| apply_process(index).id);
                self.request(
                    Process::capture(CAPTURE_ID),
                    RequestKind::reload(tables, Some(option), apply),
                );
            }
            Step::Resume(apply) => {
                self.request(apply_process(apply), RequestKind::Resume { tables: "%.%".into() });
            }
            Step::KillCapture { down_millis } => {
                world.record_fault("the capture is killed");
                let down_time = Duration::from_millis(down_millis);
                self.supervisor.restart(Process::capture(CAPTURE_ID), down_time).await;
            }
            Step::KillApply { apply, down_millis } => {
                world.record_fault("an apply is killed");
                let down_time = Duration::from_millis(down_millis);
                self.supervisor.restart(apply_process(apply), down_time).await;
            }
            Step::Disk(fault) => {
                let mut disk = disk.lock();
                // Power that has ended does not come back by itself.
                if !matches!(disk.fault, Some(DiskFault::PowerEndsAfter(_))) {
                    disk.fault = Some(fault);
                }
            }
            Step::BreakSourceConnections => {
                world.record_fault("the source's connections break");
                source.lock().break_connections();
            }
            Step::BreakTargetConnections(apply) => {
                world.record_fault("a target's connections break");
                targets[apply].lock().break_connections();
            }
            Step::Target(apply, fault) => targets[apply].lock().faults.push(fault),
            Step::ToggleConstraint(apply) => targets[apply].lock().has_constraint ^= true,
            Step::BackUpTarget(apply) => {
                self.backups.insert(apply, targets[apply].lock().committed.clone());
            }
            Step::RestoreTarget(apply) => {
                if let Some(backup) = self.backups.get(&apply) {
                    world.record_fault("a target is restored");
                    let mut target = targets[apply].lock();
                    target.break_connections();
                    target.committed = backup.clone();
                }
            }
            Step::StartSecondOwner(apply) => {
                world.record_fault("a second owner starts");
                self.supervisor.start_second_owner(apply_process(apply)).await;
            }
            Step::ChangeSettings(apply) => {
                self.operator.change_settings(&mut self.supervisor, apply).await?;
            }
            Step::Store(health) => self.environment.bucket.set_health(health),
            Step::LoseCapturesDisk => {
                world.record_fault("the capture's disk is lost");
                self.supervisor.lose_disk(Process::capture(CAPTURE_ID)).await;
            }
            Step::LoseAppliesDisk(apply) => {
                world.record_fault("an apply's disk is lost");
                self.supervisor.lose_disk(apply_process(apply)).await;
            }
            Step::StartSecondCapture => {
                world.record_fault("a second capture starts");
                self.supervisor.start_second_capture().await;
            }
            Step::JumpClock { seconds } => {
                world.record_fault("the clock jumps");
                world.jump_clock(TimeDelta::seconds(seconds));
            }
        }
        Ok(())
    }

    /// Ends all faults, and does what an operator would: removes causes, resumes and reloads.
    async fn converge(&mut self) -> Result<()> {
        self.supervisor.kill_second_owner().await;
        let Environment { world, bucket, disk, source, targets, .. } = &self.environment.clone();
        world.record("faults stop");
        bucket.set_health(StoreHealth::Good);
        disk.lock().fault = None;
        for (index, target) in targets.iter().enumerate() {
            let mut target = target.lock();
            target.faults.clear();
            target.has_constraint = false;
            if target.committed.tables.values().any(|table| table.owner.is_none()) {
                target.break_connections();
                target.committed.tables.retain(|_, table| table.owner.is_some());
            }
            if target.may_skip && !target.refused_tables.is_empty() {
                self.operator.reload_all(index)?;
            }
        }
        let mut verdict = Ok(());
        for second in 0..CONVERGENCE_SECONDS {
            if self.has_failed() {
                return Ok(());
            }
            if second % RESUME_SECONDS == 0 {
                for index in 0..targets.len() {
                    self.operator.set_back_if_asked(&mut self.supervisor, index).await?;
                    self.operator.lift_suspensions(index, second)?;
                }
            }
            sleep(Duration::from_secs(1)).await;
            verdict = Ok(());
            for (index, target) in targets.iter().enumerate() {
                let checkpoint = self.operator.checkpoint(index)?;
                let converged =
                    check_converged(&source.lock(), &target.lock(), checkpoint.as_ref());
                verdict = verdict.and(converged);
            }
            if verdict.is_ok() {
                break;
            }
        }
        if let Err(problem) = verdict {
            world.violate(format!("the target does not converge: {problem}"));
        }
        Ok(())
    }
}
