//! Where a connection starts to read: for the first time, at the trail's end, or anew after a gap.

use std::collections::HashSet;

use piste_connector::Source;
use piste_model::{Error, ErrorScope, Position, Result, TableName};
use piste_trail::{Record, SourceStart, whole_table_checksum};

use crate::discovery::{Discovered, Discovery};
use crate::executor::{PlanExecutor, obstacle};
use crate::findings::Findings;
use crate::follow::follow;
use crate::gap::{advise_recovery_by_reload, detach_tables, is_reload_requested, stored_gap};
use crate::loads::Loads;
use crate::plan::Plan;
use crate::recorder::Recorder;
use crate::reloads::not_reloaded;
use crate::table_records::record_for_settings;

/// A message names at most this many tables.
const MAX_TABLES_NAMED: usize = 5;

/// How the connection before this one ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastAttempt {
    /// The source could not read past some place in its log.
    StuckInLog,
    Other,
}

impl LastAttempt {
    pub(crate) fn ended_by(error: &Error) -> Self {
        if error.scope == ErrorScope::Log { Self::StuckInLog } else { Self::Other }
    }
}

/// The parts of a session that starting the change stream needs.
pub(crate) struct Startup<'s, 'a, S: Source> {
    pub(crate) recorder: &'s mut Recorder<'a, S>,
    pub(crate) discovery: &'s Discovery<S::Catalog>,
    pub(crate) executor: &'s mut PlanExecutor,
    pub(crate) findings: &'s mut Findings,
    pub(crate) loads: &'s mut Loads<S::Loader>,
}

impl<S: Source> Startup<'_, '_, S> {
    /// Brings the trail in line with the settings, and starts the change stream.
    pub(crate) async fn run(mut self, last_attempt: LastAttempt) -> Result<()> {
        let config = self.recorder.config;
        self.recorder.write_tables(record_for_settings(config, self.recorder.state())?)?;
        if self.recorder.state().last_table_id == 0 {
            return self.start_first_time().await;
        }
        let reload_requested = is_reload_requested(&self.recorder.worker.home, config.id)?;
        if let Some(gap) = stored_gap(self.recorder.state()) {
            if !reload_requested {
                return Err(gap);
            }
            return self.start_after_gap(gap).await;
        }
        if last_attempt == LastAttempt::StuckInLog
            && reload_requested
            && self.tables_not_reloaded().await?.is_empty()
        {
            return self.start_over().await;
        }
        let Err(error) = self.follow().await else { return Ok(()) };
        let reload_may_help = !error.is_transient() && error.scope != ErrorScope::Gap;
        if reload_requested && reload_may_help {
            return self.reload_before_following().await;
        }
        Err(error)
    }

    /// Starts a trail that has never had a table.
    async fn start_first_time(&mut self) -> Result<()> {
        let config = self.recorder.config;
        let Discovered { mut plan, listing } = self.discovery.discover_now(self.recorder).await?;
        let state = self.recorder.state();
        let replaces_lost_trail = state.rebuilt_at.is_some();
        let since = if replaces_lost_trail {
            state.point.clone().map(|point| point.position)
        } else {
            config.start.clone()
        };
        // A first start that was cut short keeps its position, and the changes logged since.
        let needs_position = state.source.is_none() || state.gap.is_some();
        if replaces_lost_trail {
            // DDL may have run since the trail was rebuilt.
            let checked = self.recorder.source.start(since.as_ref()).await;
            checked.map_err(|error| advise_recovery_by_reload(error, config.id))?;
        }
        if let Some(position) = &since {
            plan.start_at(position);
        }
        self.check_first_plan(&plan).await?;
        // The position is fixed before capture is enabled for any table, so that no change falls
        // between the two.
        if needs_position {
            self.start_source(since.as_ref()).await?;
        }
        self.executor.execute_first(plan, self.recorder, self.findings).await?;
        self.findings.review_tables(config, self.recorder.state(), &listing, Vec::new());
        self.findings.report(self.recorder, self.loads);
        self.follow().await
    }

    /// Fails with all that cannot be replicated, before anything is changed.
    async fn check_first_plan(&mut self, plan: &Plan) -> Result<()> {
        let config = self.recorder.config;
        let has_ddl_masks = config.ddl.include.iter().next().is_some();
        if plan.to_enable.is_empty() && !has_ddl_masks {
            return Err(Error::config(
                "dmlinclude, less dmlexclude, matches no table of the source",
            ));
        }
        let tables = plan.to_enable.iter().map(|new| &new.table);
        let with_rows: Vec<_> =
            tables.filter(|table| config.dml.has(&table.name)).cloned().collect();
        let mut obstacles = Vec::new();
        let mut checksum = 0_u32;
        for inspection in self.recorder.source.inspect(&with_rows).await? {
            match inspection {
                Ok(inspection) => {
                    if let Some(projection) = config.mapping.project(&inspection.table)? {
                        checksum = checksum.wrapping_add(whole_table_checksum(&projection.table));
                    }
                    let is_replicated = self.recorder.state().rebuilt_at.is_some();
                    obstacles.extend(obstacle(&inspection, is_replicated));
                }
                Err(error) => obstacles.push(error),
            }
        }
        Error::all(obstacles)?;
        if self.recorder.state().expected_definitions.is_some_and(|expected| expected != checksum) {
            let error = Error::data("the source's tables have changed since the trail was rebuilt");
            return Err(advise_recovery_by_reload(error, config.id));
        }
        Ok(())
    }

    /// Has the source keep its changes from this position on, or from now, and records that.
    async fn start_source(&mut self, at: Option<&Position>) -> Result<()> {
        // That may replace the slot of another capture, so this one must own the store.
        self.recorder.store_all().await?;
        let (identity, point) = self.recorder.source.start(at).await?;
        let start = SourceStart { identity, point, rebuilt: false, definitions: None };
        self.recorder.writer.append(Record::Source(start))?;
        self.recorder.sync()
    }

    /// Starts over if the requested reloads cover every table, and otherwise fails with the gap.
    async fn start_after_gap(&mut self, gap: Error) -> Result<()> {
        let left_out = self.tables_not_reloaded().await?;
        if left_out.is_empty() {
            return self.start_over().await;
        }
        Err(gap.advice(format!(
            "The reload has to replace the rows of every table for every apply, \
             and those asked for leave out {}",
            name_some(&left_out)
        )))
    }

    /// The tables whose changes would still be needed after the requested reloads.
    async fn tables_not_reloaded(&self) -> Result<Vec<TableName>> {
        let state = self.recorder.state();
        let listing = self.discovery.list_now(state).await?;
        let present: HashSet<_> = listing.iter().map(|listed| &listed.name).collect();
        not_reloaded(state, |name| present.contains(name), &self.recorder.requests()?)
    }

    /// Gives up the source's history so far, and reloads every table.
    async fn start_over(&mut self) -> Result<()> {
        self.recorder.write_tables(detach_tables(self.recorder.state()))?;
        self.start_source(None).await?;
        let plan = self.discovery.discover_now(self.recorder).await?.plan;
        self.executor.execute(plan, self.recorder, self.findings).await?;
        self.follow().await
    }

    /// Carries out the requested reloads first. For a source that has lost changes of some tables,
    /// which those reloads may cover.
    async fn reload_before_following(&mut self) -> Result<()> {
        let plan = self.discovery.discover_now(self.recorder).await?.plan;
        if plan.replaces_all(self.recorder.state()) {
            self.start_source(None).await?;
        }
        self.executor.execute(plan, self.recorder, self.findings).await?;
        self.follow().await
    }

    async fn follow(&mut self) -> Result<()> {
        follow(self.recorder, self.loads).await
    }
}

/// The first few names, and how many more there are.
pub(crate) fn name_some(names: &[TableName]) -> String {
    let mut shown: Vec<_> = names.iter().take(MAX_TABLES_NAMED).map(ToString::to_string).collect();
    if names.len() > MAX_TABLES_NAMED {
        shown.push(format!("{} more", names.len() - MAX_TABLES_NAMED));
    }
    shown.join(", ")
}
