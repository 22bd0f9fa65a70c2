//! Where a connection starts to read: for the first time, at the trail's end, or anew after a gap.

use std::collections::HashSet;

use piste_connector::{SchemaChange, SchemaChangeKind, Source};
use piste_model::{Error, Position, Result, TableName};
use piste_trail::{Record, SourceStart, Tables};

use crate::define::{followed, record_change, remap};
use crate::gap::{
    advise_recovery_by_reload, detach_tables, is_reload_requested, read_position, stored_gap,
};
use crate::plan::{Plan, not_reloaded};
use crate::session::Session;

const MAX_TABLES_NAMED: usize = 5;

/// How the connection before this one ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LastAttempt {
    /// The source could not read past some place in its log.
    StuckInLog,
    Other,
}

impl<S: Source> Session<'_, S> {
    pub(crate) async fn begin(&mut self, last_attempt: LastAttempt) -> Result<()> {
        self.write_tables(remap(self.config, self.writer.state())?)?;
        if self.writer.state().last_table_id == 0 {
            return self.begin_first().await;
        }
        let reload_requested = is_reload_requested(&self.worker.home, self.config.id)?;
        if let Some(gap) = stored_gap(self.writer.state()) {
            if !reload_requested {
                return Err(gap);
            }
            return match self.tables_not_reloaded().await? {
                Some(names) => Err(gap.advice(format!(
                    "The reload has to replace the rows of every table for every apply, and those asked for leave out {names}"
                ))),
                None => self.start_over().await,
            };
        }
        if last_attempt == LastAttempt::StuckInLog
            && reload_requested
            && self.tables_not_reloaded().await?.is_none()
        {
            return self.start_over().await;
        }
        match self.follow().await {
            Err(error)
                if reload_requested
                    && !error.is_transient()
                    && error.scope != piste_model::ErrorScope::Gap =>
            {
                self.reload_before_following().await
            }
            outcome => outcome,
        }
    }

    async fn begin_first(&mut self) -> Result<()> {
        let (mut plan, listing) = self.plan_now().await?;
        let state = self.writer.state();
        let start = if state.rebuilt_at.is_some() {
            state.point.clone().map(|point| point.position)
        } else {
            self.config.start.clone()
        };
        // A first start that was cut short keeps its position, and the changes logged since.
        let needs_position = state.source.is_none() || state.gap.is_some();
        if state.rebuilt_at.is_some() {
            // DDL may have run since the trail was rebuilt.
            let checked = self.source.start(start.as_ref()).await;
            checked.map_err(|error| advise_recovery_by_reload(error, self.config.id))?;
        }
        self.check_first(&mut plan, start.as_ref()).await?;
        // The position is fixed before any table is adopted, so that no change falls between the two.
        if needs_position {
            self.start_source(start.as_ref()).await?;
        }
        self.carry_out_first(plan).await?;
        self.note_listing(&listing, Vec::new());
        self.follow().await
    }

    /// Names all that cannot be replicated, before anything is changed.
    async fn check_first(&mut self, plan: &mut Plan, since: Option<&Position>) -> Result<()> {
        if plan.intakes.is_empty() && self.config.ddl.include.iter().next().is_none() {
            return Err(Error::config(
                "dmlinclude, less dmlexclude, matches no table of the source",
            ));
        }
        for intake in &mut plan.intakes {
            intake.adoption.since = since.cloned();
            intake.load.take_if(|_| since.is_some());
        }
        let adoptions = plan.intakes.iter().map(|intake| intake.adoption.clone());
        let with_rows: Vec<_> =
            adoptions.filter(|adoption| self.config.dml.has(&adoption.name)).collect();
        let inspected = self.source.inspect(&with_rows).await?;
        Error::all(inspected.into_iter().filter_map(|found| {
            found.map_or_else(Some, |found| found.refusal.or(found.side_effect))
        }))
    }

    async fn start_source(&mut self, at: Option<&Position>) -> Result<()> {
        let (identity, point) = self.source.start(at).await?;
        self.writer.append(Record::Source(SourceStart { identity, point, rebuilt: false }))?;
        self.writer.sync()?;
        Ok(())
    }

    /// Names the tables whose changes would still be needed after the reloads that are asked for.
    async fn tables_not_reloaded(&mut self) -> Result<Option<String>> {
        let listing = self.list_now().await?;
        let present: HashSet<_> = listing.iter().map(|listed| &listed.name).collect();
        let is_present = |name: &TableName| present.contains(name);
        let names = not_reloaded(self.writer.state(), is_present, &self.requests()?)?;
        let mut shown: Vec<_> =
            names.iter().take(MAX_TABLES_NAMED).map(ToString::to_string).collect();
        if names.len() > shown.len() {
            shown.push(format!("{} more", names.len() - shown.len()));
        }
        Ok((!shown.is_empty()).then(|| shown.join(", ")))
    }

    /// Gives up the source's history so far, and reloads every table.
    async fn start_over(&mut self) -> Result<()> {
        self.write_tables(detach_tables(self.writer.state()))?;
        self.start_source(None).await?;
        let (plan, _) = self.plan_now().await?;
        self.carry_out(plan).await?;
        self.follow().await
    }

    /// The source has lost changes of some tables, and the reloads that are asked for may cover them.
    async fn reload_before_following(&mut self) -> Result<()> {
        let (plan, _) = self.plan_now().await?;
        if plan.replaces_all(self.writer.state()) {
            self.start_source(None).await?;
        }
        self.carry_out(plan).await?;
        self.follow().await
    }

    /// Has the source give the changes of the trail's tables, from the trail's end on.
    pub(crate) async fn follow(&mut self) -> Result<()> {
        let state = self.writer.state();
        let continuity = self.source.follow(&read_position(state), &followed(state)).await?;
        if continuity.restarted {
            self.loads.start_again(&mut self.writer)?;
        }
        if !continuity.unproved.is_empty() {
            let mut record = Tables::default();
            for table in continuity.unproved {
                let change_kind = SchemaChangeKind::Lost(
                    "the server restarted just as its capture began".to_owned(),
                );
                let change = SchemaChange { table, statements: Vec::new(), change_kind };
                record_change(self.config, self.writer.state(), change, false, &mut record)?;
            }
            self.write_tables(record)?;
            let state = self.writer.state();
            self.source.follow(&read_position(state), &followed(state)).await?;
        }
        // The source's notes name the restarted server, so they are stored last.
        self.record_progress()
    }
}
