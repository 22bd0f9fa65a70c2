//! Runs a comparison: selects the tables, compares each, and records how far it has come.

use std::collections::HashSet;

use piste_apply_loop::Routes;
use piste_connector::TargetAdmin;
use piste_home::RequestKind;
use piste_model::{
    Checkpoint, Error, ErrorClass, ErrorScope, Result, Seq, TableId, TableName, TableState,
};
use piste_trail::{CapturedTable, DefinitionCache, End, TrailError};

use crate::compared_table::ComparedTable;
use crate::comparison::Comparison;
use crate::history::{ComparisonHistory, SaveSchedule};
use crate::report::{TableReport, TableResult};
use crate::selection::Selection;
use crate::table_pass::{OnDifference, PassOutcome, TablePass};

/// A table that is redefined or truncated while it is read is started over, up to this often.
const MAX_ATTEMPTS: usize = 3;

/// Where a comparison starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    FromFirstTable,
    /// At the table that a stopped comparison with the same options was in.
    WhereStopped,
}

/// What a comparison has found.
pub struct Outcome {
    pub reports: Vec<TableReport>,
    /// The tables that the capture's masks select and a rule leaves out.
    pub excluded: Vec<TableName>,
}

/// The result of comparing one table.
struct TableOutcome {
    report: TableReport,
    /// The sequence number through which it has been compared, if its rows could be.
    compared_through: Option<Seq>,
}

impl TableOutcome {
    fn without_rows(result: TableResult, reason: &str) -> Self {
        let mut report = TableReport::default();
        report.skip_rows(result, reason);
        Self { report, compared_through: None }
    }
}

impl<T: TargetAdmin> Comparison<'_, T> {
    /// Compares the selected tables, and returns a report on each.
    pub async fn run(&self, start: Start) -> Result<Outcome> {
        let path = ComparisonHistory::path(self.home, self.apply_process());
        let mut history = ComparisonHistory::read(&path, self.trail_end()?.trail)?;
        let mut reports = match start {
            Start::FromFirstTable => Vec::new(),
            Start::WhereStopped => self.reports_of_stopped_comparison(&mut history)?,
        };
        if self.options.incremental && !history.has_compared_any() {
            return Err(Error::config(
                "--incremental needs an earlier comparison. Run one without it first",
            ));
        }
        if self.options.repair {
            self.wait_for_earlier_repairs().await?;
        }
        let Selection { in_trail: tables, not_captured, excluded } = self.select_tables().await?;

        let routes = Routes::new(self.apply);
        let mut definitions = DefinitionCache::default();
        let mut saves = SaveSchedule::new();
        let resumed: HashSet<_> = reports.iter().map(|report| report.table.clone()).collect();
        for (index, table) in tables.iter().enumerate() {
            let name = table.name.to_string();
            if resumed.contains(&name) {
                continue;
            }
            if saves.take_due(reports.len()) {
                history.unfinished = Some((self.options.clone(), reports.clone()));
                history.write(&path)?;
            }
            tracing::info!("comparing {name} ({} of {})", index + 1, tables.len());
            let since =
                if self.options.incremental { history.compared_through(table.id) } else { None };
            let outcome = self.compare_and_repair(&routes, &mut definitions, table.id, since).await;
            let mut outcome = match outcome {
                Err(error)
                    if matches!(error.scope, ErrorScope::Table | ErrorScope::Privilege)
                        && !error.is_transient() =>
                {
                    TableOutcome::without_rows(
                        TableResult::NotJudged,
                        &format!("it cannot be read: {error}"),
                    )
                }
                outcome => outcome?,
            };
            outcome.report.conclude();
            if let Some(seq) = outcome.compared_through {
                history.set_compared_through(table.id, seq);
            }
            reports.push(TableReport { table: name, ..outcome.report });
        }
        history.unfinished = None;
        history.write(&path)?;
        for name in not_captured {
            let reason = "the masks select it, and it is not captured. piste status says why";
            let report = TableOutcome::without_rows(TableResult::NotJudged, reason).report;
            reports.push(TableReport { table: name.to_string(), ..report });
        }
        Ok(Outcome { reports, excluded })
    }

    fn reports_of_stopped_comparison(
        &self,
        history: &mut ComparisonHistory,
    ) -> Result<Vec<TableReport>> {
        match history.unfinished.take() {
            Some((options, reports)) if options == self.options => Ok(reports),
            _ => Err(Error::usage("--resume: no comparison with these options was stopped")),
        }
    }

    /// Waits until the apply has no repair left to do, which would otherwise be made twice.
    async fn wait_for_earlier_repairs(&self) -> Result<()> {
        let apply = self.apply_process();
        let are_done = || {
            let pending = self.home.requests(apply)?;
            Ok(!pending.iter().any(|request| matches!(request.action, RequestKind::Repair(_))))
        };
        while !are_done()? {
            if self.home.is_running(apply)? {
                self.request(apply, RequestKind::Drain).await?;
            } else {
                self.run_apply_until(are_done).await?;
            }
        }
        Ok(())
    }

    /// Compares one table. After a repair it compares again, and reports what is left.
    async fn compare_and_repair(
        &self,
        routes: &Routes,
        definitions: &mut DefinitionCache,
        id: TableId,
        since: Option<Seq>,
    ) -> Result<TableOutcome> {
        let needs_trail_after = since.unwrap_or(self.checkpoint()?.seq);
        let _hold = self.home.hold_for_comparison(self.apply.id, needs_trail_after)?;
        let on_difference =
            if self.options.repair { OnDifference::Repair } else { OnDifference::Report };
        let first = self.compare_table(routes, definitions, id, since, on_difference).await?;
        if first.report.repaired == 0 {
            return Ok(first);
        }
        let mut second =
            self.compare_table(routes, definitions, id, since, OnDifference::Report).await?;
        let still_differing = second.report.differing_rows();
        second.report.repaired = first.report.repaired.saturating_sub(still_differing);
        Ok(second)
    }

    /// Compares one table's rows, or with `since` those that have changed after that number.
    async fn compare_table(
        &self,
        routes: &Routes,
        definitions: &mut DefinitionCache,
        id: TableId,
        mut since: Option<Seq>,
        on_difference: OnDifference,
    ) -> Result<TableOutcome> {
        for _ in 0..MAX_ATTEMPTS {
            let end = self.trail_end()?;
            let checkpoint = self.checkpoint()?;
            let Some(captured) = definitions.at(&self.trail(), &end)?.tables.get(&id).cloned()
            else {
                return Ok(TableOutcome::without_rows(
                    TableResult::Waiting,
                    "it was dropped meanwhile",
                ));
            };
            let Some(route) = routes.of(&captured.definition.table) else {
                return Ok(TableOutcome::without_rows(TableResult::Exempt, "a rule excludes it"));
            };
            if let Some(since) = since {
                self.require_trail_after(&end, since)?;
            }
            if let Some(outcome) = why_not_live(&captured, &checkpoint) {
                return Ok(outcome);
            }
            route.check_fit()?;

            let mut report = TableReport::default();
            let table = ComparedTable::bind(self, captured.definition, route, &mut report).await?;
            let Some(table) = table else {
                return Ok(TableOutcome { report, compared_through: None });
            };
            let subset = table.subset_judge(self).await?;
            let subset = subset.as_ref();
            let pass = TablePass { comparison: self, table: &table, subset, since, on_difference };
            let outcome = match pass.run(&mut report).await {
                // A merge view gets a new column only at the merge controller's next pass.
                Err(error) if table.route.table.is_staging() && error.class == ErrorClass::Data => {
                    let reason =
                        format!("its view is not up to date with its staging table: {error}");
                    return Ok(TableOutcome::without_rows(TableResult::Waiting, &reason));
                }
                outcome => outcome?,
            };
            if let PassOutcome::ComparedThrough(seq) = outcome {
                return Ok(TableOutcome { report, compared_through: Some(seq) });
            }
            // The table was replaced, so the next attempt compares all of its rows.
            since = None;
            self.catch_up().await?;
        }
        Ok(TableOutcome::without_rows(
            TableResult::Waiting,
            "it keeps being truncated or redefined",
        ))
    }

    fn require_trail_after(&self, end: &End, since: Seq) -> Result<()> {
        if let Err(TrailError::Gone { .. }) = self.trail().read_after(end, since) {
            return Err(Error::config(format!(
                "--incremental needs the trail since the last comparison, and those files are \
                 deleted. Compare without it, and set cleanuptrail of {} to -1 or to more days \
                 than lie between comparisons",
                self.apply_process()
            )));
        }
        Ok(())
    }
}

/// Says why the target's table is not being kept up to date, or `None` if it is.
fn why_not_live(captured: &CapturedTable, checkpoint: &Checkpoint) -> Option<TableOutcome> {
    let waiting = |reason| Some(TableOutcome::without_rows(TableResult::Waiting, reason));
    match checkpoint.state(captured.definition.table.id) {
        TableState::Suspended(suspension) if suspension.resuming => waiting("it is catching up"),
        TableState::Suspended(_) => {
            Some(TableOutcome::without_rows(TableResult::NotJudged, "it is suspended"))
        }
        _ if checkpoint.seq < captured.defined_at => {
            waiting("the apply has not reached its latest definition")
        }
        TableState::Live { .. } => None,
        _ if captured.definition.metadata.pause.is_some() => Some(TableOutcome::without_rows(
            TableResult::NotJudged,
            "its changes are not being captured",
        )),
        _ => waiting("it is being loaded"),
    }
}
