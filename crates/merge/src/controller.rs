//! The loop that looks after each source once per controller period.

use std::collections::BTreeMap;
use std::time::Duration;

use piste_model::{Error, Result};
use piste_ops::{MergeStatus, Worker};
use tokio::time::{Instant, sleep};

use crate::merging::{Trigger, rejection};
use crate::names::{ObjectKind, SourceName};
use crate::registry::{Deployed, Registry, Store};
use crate::{Link, Manager, value};

/// How soon a new source or a shorter period is noticed.
const TICK: Duration = Duration::from_millis(500);

/// What the last look at a source found.
struct Look {
    at: Instant,
    tables: Vec<MergeStatus>,
    problems: Vec<Error>,
}

pub async fn run(worker: &Worker) -> Result<()> {
    let attempt = async || {
        let Some(link) =
            worker.unless_stopped(Link::open(&worker.home, worker.process.id, false)).await?
        else {
            return Ok(());
        };
        let outcome = worker.unless_stopped(Controller { worker, link: &link }.run()).await;
        link.close().await;
        outcome.map(drop)
    };
    worker.retry(attempt).await
}

struct Controller<'a> {
    worker: &'a Worker,
    link: &'a Link,
}

impl Controller<'_> {
    async fn manage(&self) -> Result<Manager<'_>> {
        let (home, id) = (self.worker.home.clone(), self.worker.process.id);
        let store = tokio::task::spawn_blocking(move || Store::open(&home, id, false))
            .await
            .map_err(Error::transient)?;
        Ok(self.link.manage(store?))
    }

    async fn run(&self) -> Result<()> {
        let (mut looks, mut untidy, reporter) =
            (BTreeMap::<SourceName, Look>::new(), None, &self.worker.reporter);
        loop {
            let (sources, mut looked) =
                (Registry::read(&self.worker.home, self.worker.process.id)?.sources, false);
            looks.retain(|name, _| sources.iter().any(|source| source.name == *name));
            for source in &sources {
                let period = Duration::from_secs(source.settings.controller_period_seconds.into());
                if looks.get(&source.name).is_none_or(|look| look.at.elapsed() >= period) {
                    let (at, mut tables) = (Instant::now(), Vec::new());
                    let problems = match self.look_after(&source.name, &mut tables).await {
                        Err(error) if error.is_transient() => return Err(error),
                        outcome => outcome.unwrap_or_else(|error| vec![error]),
                    };
                    looks.insert(source.name.clone(), Look { at, tables, problems });
                    looked = true;
                }
            }
            if looked && self.manage().await?.housekeeping_is_due().await? {
                let outcome = self.manage().await?.housekeeping().await;
                outcome.iter().flatten().for_each(|line| tracing::info!("housekeeping {line}"));
                untidy = outcome.err().map(|error| error.context("housekeeping"));
            }
            let (passing, lasting): (Vec<_>, Vec<_>) = looks
                .values()
                .flat_map(|look| &look.problems)
                .chain(&untidy)
                .partition(|error| error.is_transient());
            let idle = sources
                .is_empty()
                .then(|| "no source is registered: run piste-merge register-source".to_owned());
            reporter.set_findings(
                lasting.iter().map(ToString::to_string).collect(),
                passing.iter().map(ToString::to_string).chain(idle).collect(),
            );
            reporter.set_merges(looks.values().flat_map(|look| look.tables.clone()).collect());
            reporter.progressed();
            if self.worker.once {
                return Error::all(lasting.into_iter().cloned());
            }
            sleep(TICK).await;
        }
    }

    async fn look_after(
        &self,
        source: &SourceName,
        tables: &mut Vec<MergeStatus>,
    ) -> Result<Vec<Error>> {
        let mut manager = self.manage().await?;
        let mut problems = manager.reconcile(source).await?;
        let (settings, mut due) =
            (manager.store.registry.source(source)?.settings.clone(), Vec::new());
        for deployed in manager.store.registry.chosen(source, &[])? {
            let name = &deployed.staging.table;
            let may_merge = settings.delta_size_merge
                && !deployed.suspended
                && !problems.contains_key(&name.name);
            if may_merge
                && manager.status(&deployed).await?.0.pending_rows >= Some(settings.delta_size)
            {
                due.push((manager.label(name), deployed));
            }
        }
        if !due.is_empty() {
            // Commands need not wait for a long merge.
            drop(manager);
            let mut failed = Vec::new();
            for (label, deployed) in due {
                tracing::info!("merging {}, which has reached delta_size", deployed.staging.table);
                let outcome = self.link.merge(&deployed, &label, Trigger::DeltaSize).await;
                failed.extend(outcome.err().map(|error| (deployed.staging, error)));
            }
            manager = self.manage().await?;
            for (staging, error) in failed {
                let problem = manager.unless_overtaken(&staging, error).await?;
                problems.insert(staging.table.name, problem);
            }
        }
        for deployed in manager.store.registry.chosen(source, &[])? {
            let (status, problem) = manager.status(&deployed).await?;
            tables.push(status);
            problem.into_iter().for_each(|problem| {
                _ = problems.entry(deployed.staging.table.name.clone()).or_insert(problem)
            });
        }
        Ok(problems.into_values().collect())
    }
}

impl Manager<'_> {
    /// From metadata alone. Also gives what needs an operator.
    async fn status(&mut self, deployed: &Deployed) -> Result<(MergeStatus, Option<Error>)> {
        let (table, stream) = (
            &deployed.staging.table,
            self.own(deployed, ObjectKind::Stream).await?.filter(|stream| !stream.stale),
        );
        let (rows, tally) = (
            self.catalog.find(ObjectKind::Table, table).await?.unwrap_or_default().rows,
            stream.clone().unwrap_or_default().tally(),
        );
        let pending_rows = match stream {
            None => None,
            Some(_) if rows == tally.staged => Some(0),
            // The counts also differ if a row arrived as the merge began, or a loader has deleted rows.
            Some(_) => Some(
                match value(&self.link.session, &format!("IFF({}, 1, 0)", deployed.has_data()))
                    .await?
                    .as_deref()
                {
                    Some("0") => 0,
                    _ => rows.checked_sub(tally.staged).unwrap_or(rows),
                },
            ),
        };
        let halted = deployed.merges_by_itself()
            && self.own(deployed, ObjectKind::Task).await?.is_some_and(|task| !task.started);
        let problem = rejection(deployed, tally.rejected).or(halted.then(|| Error::data(format!(
            "the task {} is suspended, as Snowflake does after ten failures. Run piste-merge merge to see the cause, then resume-merge",
            deployed.object(ObjectKind::Task)
        ))));
        Ok((
            MergeStatus {
                table: table.to_string(),
                pending_rows,
                last_merge: tally.merged_at,
                suspended: !deployed.merges_by_itself(),
            },
            problem,
        ))
    }
}
