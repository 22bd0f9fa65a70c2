//! The controller's loop. It makes one pass over each source per controller period, in which it
//! reconciles the source's objects, merges by delta size and reports the status.

use std::collections::BTreeMap;
use std::time::Duration;

use piste_model::{Error, Result};
use piste_ops::{MergeStatus, Worker};
use tokio::time::{Instant, sleep};

use crate::connection::MergeConnection;
use crate::deployment::Deployment;
use crate::label::Label;
use crate::locked_registry::{LockedRegistry, RunMode};
use crate::manager::{Leftovers, Manager, TableProblems};
use crate::names::SchemaName;
use crate::registry::{RegisteredSource, Registry};
use crate::script::MergeTrigger;

/// How often the registry is read, and so how soon a new source or a shorter period is noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Runs the controller until it is stopped. After a transient error it logs in again.
pub async fn run(worker: &Worker) -> Result<()> {
    let mut problems = Vec::new();
    let attempt = async || {
        problems = connect_and_run(worker).await?;
        Ok(())
    };
    worker.retry(attempt).await?;
    // The first problem decides the exit code, and one that needs an operator matters most.
    problems.sort_by_key(Error::is_transient);
    Error::all(problems)
}

/// Returns the problems of the one pass of `--once`, and none if it was stopped.
async fn connect_and_run(worker: &Worker) -> Result<Vec<Error>> {
    let connecting = MergeConnection::open(&worker.home, worker.process.id, RunMode::Live);
    let Some(connection) = worker.unless_stopped(connecting).await? else { return Ok(Vec::new()) };
    let controller = Controller {
        worker,
        connection: &connection,
        last_passes: BTreeMap::new(),
        housekeeping_error: None,
    };
    let outcome = worker.unless_stopped(controller.run()).await;
    connection.close().await;
    Ok(outcome?.unwrap_or_default())
}

/// What one pass over a source has found.
struct SourcePass {
    started_at: Instant,
    tables: Vec<MergeStatus>,
    problems: Vec<Error>,
    /// What is worth knowing, and keeps no merge from running.
    notices: Vec<String>,
    leftovers: Leftovers,
}

/// A merge that is due because `delta_size` rows are waiting.
struct DueMerge {
    deployment: Deployment,
    label: Label,
}

/// The state of the loop, for the life of one connection.
struct Controller<'a> {
    worker: &'a Worker,
    connection: &'a MergeConnection,
    last_passes: BTreeMap<SchemaName, SourcePass>,
    /// Why the last housekeeping failed, if it did.
    housekeeping_error: Option<Error>,
}

impl<'a> Controller<'a> {
    /// Makes passes for ever. With `--once` it makes one, and returns the problems that it found.
    async fn run(mut self) -> Result<Vec<Error>> {
        loop {
            let registry = Registry::read(&self.worker.home, self.worker.process.id)?;
            self.last_passes.retain(|name, _| registry.has_source(name));
            let mut made_a_pass = false;
            for source in &registry.sources {
                if self.is_due(source) {
                    let pass = self.make_pass(&source.name).await?;
                    self.last_passes.insert(source.name.clone(), pass);
                    made_a_pass = true;
                }
            }
            if made_a_pass {
                self.confirm_leftovers().await?;
                self.run_housekeeping_if_due().await?;
            }
            self.report(&registry);
            if self.worker.once {
                return Ok(self.problems().cloned().collect());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    fn is_due(&self, source: &RegisteredSource) -> bool {
        let period = Duration::from_secs(source.settings.controller_period_seconds.into());
        self.last_passes.get(&source.name).is_none_or(|pass| pass.started_at.elapsed() >= period)
    }

    /// Waits for the registry's lock, which commands then wait for until the manager is dropped.
    async fn lock_registry(&self) -> Result<Manager<'a>> {
        let home = self.worker.home.clone();
        let id = self.worker.process.id;
        let locking =
            tokio::task::spawn_blocking(move || LockedRegistry::open(&home, id, RunMode::Live));
        let registry = locking.await.map_err(Error::internal)??;
        Ok(Manager::new(self.connection, registry))
    }

    /// Makes one pass over a source. Only a transient error fails it. Any other becomes the pass's
    /// problem, so that the other sources are still looked after.
    async fn make_pass(&self, source: &SchemaName) -> Result<SourcePass> {
        let mut pass = SourcePass {
            started_at: Instant::now(),
            tables: Vec::new(),
            problems: Vec::new(),
            notices: Vec::new(),
            leftovers: Leftovers::default(),
        };
        pass.problems = match self.look_after(source, &mut pass).await {
            Ok(problems) => problems.into_values().collect(),
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => vec![error],
        };
        Ok(pass)
    }

    /// Reconciles a source, runs its merges that are due, and adds each table's status to `pass`.
    async fn look_after(
        &self,
        source: &SchemaName,
        pass: &mut SourcePass,
    ) -> Result<TableProblems> {
        let mut manager = self.lock_registry().await?;
        let mut problems = manager.reconcile(source).await?;

        let due_merges = find_due_merges(&mut manager, source, &problems).await?;
        if !due_merges.is_empty() {
            // The lock is released, so that commands need not wait for a long merge.
            drop(manager);
            let failures = self.run_merges(due_merges).await;
            manager = self.lock_registry().await?;
            for (deployment, error) in failures {
                let problem = manager.explain_failure(&deployment.staging, error).await?;
                problems.insert(deployment.table().name.clone(), problem);
            }
        }

        for deployment in manager.registry.deployments(source)? {
            let health = manager.table_health(&deployment).await?;
            pass.tables.push(health.status);
            pass.notices.extend(manager.find_retention_problem(&deployment).await?);
            if let Some(problem) = health.problem {
                problems.entry(deployment.table().name.clone()).or_insert(problem);
            }
        }
        for (table, problem) in manager.find_unused_protected_views(source).await? {
            problems.entry(table).or_insert(problem);
        }
        pass.leftovers = manager.find_leftovers(source).await?;
        Ok(problems)
    }

    /// Looks again at what seemed left over. A later source's pass may have taken it for a table
    /// that has moved there.
    async fn confirm_leftovers(&mut self) -> Result<()> {
        if self.last_passes.values().all(|pass| pass.leftovers.is_empty()) {
            return Ok(());
        }
        let mut manager = self.lock_registry().await?;
        for (source, pass) in &mut self.last_passes {
            if !pass.leftovers.is_empty() && manager.registry.has_source(source) {
                pass.leftovers = manager.find_leftovers(source).await?;
            }
        }
        Ok(())
    }

    /// Runs each merge, and returns those that failed with their errors.
    async fn run_merges(&self, merges: Vec<DueMerge>) -> Vec<(Deployment, Error)> {
        let mut failures = Vec::new();
        for DueMerge { deployment, label } in merges {
            tracing::info!("merging {}, which has reached delta_size", deployment.table());
            let outcome = self.connection.merge(&deployment, &label, MergeTrigger::DeltaSize).await;
            if let Err(error) = outcome {
                failures.push((deployment, error));
            }
        }
        failures
    }

    async fn run_housekeeping_if_due(&mut self) -> Result<()> {
        let mut manager = self.lock_registry().await?;
        if !manager.housekeeping_is_due().await? {
            return Ok(());
        }
        match manager.housekeeping().await {
            Ok(outcome) => {
                for action in &outcome.objects {
                    tracing::info!("housekeeping {action}");
                }
                self.housekeeping_error = None;
            }
            Err(error) => self.housekeeping_error = Some(error.context("housekeeping")),
        }
        Ok(())
    }

    /// All that was wrong in the last pass over each source, and in the last housekeeping.
    fn problems(&self) -> impl Iterator<Item = &Error> {
        let in_sources = self.last_passes.values().flat_map(|pass| &pass.problems);
        let left_over = self.last_passes.values().flat_map(|pass| &pass.leftovers.problems);
        in_sources.chain(left_over).chain(&self.housekeeping_error)
    }

    /// Publishes what `piste status` shows. A transient error is only a notice there.
    fn report(&self, registry: &Registry) {
        let mut problems = Vec::new();
        let mut notices = Vec::new();
        for error in self.problems() {
            if error.is_transient() {
                notices.push(error.to_string());
            } else {
                problems.push(error.to_string());
            }
        }
        notices.extend(self.last_passes.values().flat_map(|pass| pass.notices.clone()));
        notices.extend(self.last_passes.values().flat_map(|pass| pass.leftovers.notices.clone()));
        for source in registry.unlisted_source_names() {
            let file = self.worker.home.merge_sources_file(self.worker.process.id);
            notices.push(format!(
                "{source} is missing from {}, and its tasks go on unwatched. \
                 Put it back, or run piste-merge remove-source",
                file.display()
            ));
        }
        if registry.sources.is_empty() {
            notices.push("no source is registered: run piste-merge register-source".to_owned());
        }
        let tables = self.last_passes.values().flat_map(|pass| pass.tables.clone()).collect();
        let reporter = &self.worker.reporter;
        reporter.set_findings(problems, notices);
        reporter.set_merges(tables);
        reporter.progressed();
    }
}

/// Finds a source's tables in which `delta_size` rows are waiting, other than those that are
/// suspended or have a problem.
async fn find_due_merges(
    manager: &mut Manager<'_>,
    source: &SchemaName,
    problems: &TableProblems,
) -> Result<Vec<DueMerge>> {
    let settings = &manager.registry.source(source)?.settings;
    if !settings.delta_size_merge {
        return Ok(Vec::new());
    }
    let delta_size = settings.delta_size;
    let mut due = Vec::new();
    for deployment in manager.registry.deployments(source)? {
        if deployment.suspended || problems.contains_key(&deployment.table().name) {
            continue;
        }
        let pending_rows = manager.table_health(&deployment).await?.status.pending_rows;
        if pending_rows.is_some_and(|rows| rows >= delta_size) {
            let label = manager.label_for(deployment.table());
            due.push(DueMerge { deployment, label });
        }
    }
    Ok(due)
}
