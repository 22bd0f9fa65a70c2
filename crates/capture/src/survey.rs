//! Looks at the source's catalogue from time to time, for what the change stream does not say.
//!
//! The tables are listed beside the stream, which goes on meanwhile. The catalogue runs ahead of
//! the stream. So a plan is carried out only when a mark that follows it has come through, and no
//! schema change has come first.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use piste_connector::{Catalog, FollowedTable, ListedTable, Source};
use piste_home::{Process, Request};
use piste_model::{Error, Result, Seq};
use tokio::task::JoinSet;
use tokio::time::Instant;
use uuid::Uuid;

use crate::define::tracked;
use crate::findings;
use crate::plan::Plan;
use crate::session::Session;

const INTERVAL: Duration = Duration::from_secs(5);
/// Listing a large catalogue takes at most this share of the time.
const DUTY_CYCLE: u32 = 50;
/// After this many tries at a table that is locked, those who wait for the survey go on without it.
const MAX_AWAITED_TRIES: u32 = 4;

pub(crate) struct Survey<C> {
    catalog: Arc<C>,
    /// `None` while a survey is under way and nothing has asked for another.
    due: Option<Instant>,
    stage: Stage,
    task: JoinSet<Result<Vec<ListedTable>>>,
    /// By object: the stamp of a table just after its creation, and the statement.
    pub(crate) creations: HashMap<i64, (String, String)>,
    /// Why tables cannot be captured as they are.
    pub(crate) refusals: Vec<Error>,
    /// Why tables could not be taken on just now, and in how many surveys in a row.
    pub(crate) delays: Vec<Error>,
    tries: u32,
    /// As of the last survey's end. In between, a table may be just about to reload by itself.
    awaited_reloads: Vec<Error>,
    notices: Vec<String>,
    pub(crate) has_ended_once: bool,
}

enum Stage {
    Idle,
    Listing(Begun),
    Listed(Begun, Result<Vec<ListedTable>>),
    /// The plan waits for its mark, which is `None` once it has come through.
    Planned {
        plan: Plan,
        listing: Vec<ListedTable>,
        tables_at: Seq,
        watermark: Option<Uuid>,
    },
}

/// How things stood when a listing began.
struct Begun {
    at: Instant,
    tables_at: Seq,
    requests: Vec<Request>,
}

#[derive(PartialEq, Eq)]
pub(crate) enum SurveyStep {
    /// The trail's tables are in line with the source's, as far as they can be.
    Ended,
    NotEnded,
}

impl<C: Catalog> Survey<C> {
    pub(crate) fn new(catalog: C) -> Self {
        Self {
            catalog: Arc::new(catalog),
            due: Some(Instant::now()),
            stage: Stage::Idle,
            task: JoinSet::new(),
            creations: HashMap::new(),
            refusals: Vec::new(),
            delays: Vec::new(),
            tries: 0,
            awaited_reloads: Vec::new(),
            notices: Vec::new(),
            has_ended_once: false,
        }
    }

    /// Has the next survey begin within this time.
    pub(crate) fn schedule(&mut self, delay: Duration) {
        let at = Instant::now() + delay;
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    pub(crate) fn is_under_way(&self) -> bool {
        !matches!(self.stage, Stage::Idle)
    }

    pub(crate) fn is_due(&self) -> bool {
        !self.is_under_way() && self.due.is_some_and(|due| Instant::now() >= due)
    }

    pub(crate) fn note_marks(&mut self, has_come: impl Fn(&mut Uuid) -> bool) {
        if let Stage::Planned { watermark, .. } = &mut self.stage {
            watermark.take_if(has_come);
        }
    }

    /// Returns when a listing has ended. Safe to cancel.
    pub(crate) async fn listed(&mut self) {
        match self.task.join_next().await {
            Some(outcome) => self.keep_listing(outcome),
            None => std::future::pending().await,
        }
    }

    fn keep_listing(&mut self, outcome: Result<Result<Vec<ListedTable>>, tokio::task::JoinError>) {
        if let Stage::Listing(begun) = std::mem::replace(&mut self.stage, Stage::Idle) {
            self.stage = Stage::Listed(begun, outcome.map_err(Error::data).flatten());
        }
    }
}

impl<S: Source> Session<'_, S> {
    pub(crate) fn requests(&self) -> Result<Vec<Request>> {
        self.worker.home.requests(Process::capture(self.config.id))
    }

    fn known_tables(&self) -> Vec<FollowedTable> {
        self.writer.state().tables.values().map(|table| tracked(&table.definition)).collect()
    }

    /// For a start, when there is no stream yet that would have to wait.
    pub(crate) async fn list_now(&mut self) -> Result<Vec<ListedTable>> {
        self.survey.catalog.tables(&self.known_tables()).await
    }

    pub(crate) async fn plan_now(&mut self) -> Result<(Plan, Vec<ListedTable>)> {
        let requests = self.requests()?;
        let listing = self.list_now().await?;
        Ok((Plan::new(self.config, self.writer.state(), &listing, &requests)?, listing))
    }

    /// Takes the survey a step further.
    pub(crate) async fn survey(&mut self) -> Result<SurveyStep> {
        if let Some(outcome) = self.survey.task.try_join_next() {
            self.survey.keep_listing(outcome);
        }
        let tables_at = self.writer.state().tables_at;
        match std::mem::replace(&mut self.survey.stage, Stage::Idle) {
            Stage::Listed(begun, listing) if begun.tables_at == tables_at => {
                self.survey.schedule(INTERVAL.max(begun.at.elapsed() * DUTY_CYCLE));
                return self.plan(&begun, listing?).await;
            }
            Stage::Planned { plan, listing, tables_at: planned_at, watermark: None }
                if planned_at == tables_at =>
            {
                return self.finish_survey(plan, &listing).await;
            }
            // A schema change has come first.
            Stage::Listed(_, listing) => {
                listing?;
                self.survey.schedule(Duration::ZERO);
            }
            Stage::Planned { watermark: None, .. } => self.survey.schedule(Duration::ZERO),
            unchanged => self.survey.stage = unchanged,
        }
        if self.survey.is_due() {
            self.begin_listing()?;
        }
        Ok(SurveyStep::NotEnded)
    }

    fn begin_listing(&mut self) -> Result<()> {
        for barrier in &mut self.barriers {
            barrier.surveyed |= barrier.watermark.is_none();
        }
        let tables_at = self.writer.state().tables_at;
        let begun = Begun { at: Instant::now(), tables_at, requests: self.requests()? };
        let catalog = self.survey.catalog.clone();
        let known = self.known_tables();
        self.survey.task.spawn(async move { catalog.tables(&known).await });
        self.survey.stage = Stage::Listing(begun);
        self.survey.due = None;
        Ok(())
    }

    async fn plan(&mut self, begun: &Begun, listing: Vec<ListedTable>) -> Result<SurveyStep> {
        let plan = Plan::new(self.config, self.writer.state(), &listing, &begun.requests)?;
        if plan.is_empty() {
            self.survey.refusals.clear();
            self.survey.delays.clear();
            self.survey.tries = 0;
            self.survey.has_ended_once = true;
            self.note_listing(&listing, plan.notices);
            return Ok(SurveyStep::Ended);
        }
        let watermark = Some(self.watermark().await?);
        self.survey.stage = Stage::Planned { plan, listing, tables_at: begun.tables_at, watermark };
        Ok(SurveyStep::NotEnded)
    }

    async fn finish_survey(&mut self, plan: Plan, listing: &[ListedTable]) -> Result<SurveyStep> {
        let notices = plan.notices.clone();
        self.record_progress()?;
        let tables_at = self.writer.state().tables_at;
        self.carry_out(plan).await?;
        self.follow().await?;
        if self.writer.state().tables_at != tables_at {
            self.survey.schedule(Duration::ZERO);
            return Ok(SurveyStep::NotEnded);
        }
        self.survey.tries = if self.survey.delays.is_empty() { 0 } else { self.survey.tries + 1 };
        self.note_listing(listing, notices);
        if (1..MAX_AWAITED_TRIES).contains(&self.survey.tries) {
            self.survey.schedule(Duration::from_millis(500 << self.survey.tries));
            return Ok(SurveyStep::NotEnded);
        }
        self.survey.has_ended_once = true;
        Ok(SurveyStep::Ended)
    }

    pub(crate) fn note_listing(&mut self, listing: &[ListedTable], mut notices: Vec<String>) {
        notices.extend(findings::notices(self.config, self.writer.state(), listing));
        self.survey.notices = notices;
        self.survey.awaited_reloads = findings::problems(self.config, self.writer.state(), listing);
        self.report();
    }

    /// What needs an operator while the rest goes on. What is worth a retry comes last.
    pub(crate) fn problems(&self) -> Vec<Error> {
        let mut problems = self.survey.refusals.clone();
        problems.extend(self.source.health().problems);
        problems.extend(self.survey.awaited_reloads.iter().cloned());
        problems.extend(self.loads.failures());
        // A lock that is gone by the second try is no news.
        if self.survey.tries > 1 {
            problems.extend(self.survey.delays.iter().cloned());
        }
        problems.sort_by_key(Error::is_transient);
        problems
    }

    pub(crate) fn report(&self) {
        let health = self.source.health();
        let problems = self.problems().iter().map(Error::to_string).collect();
        let notices = [self.survey.notices.clone(), health.notices].concat();
        self.worker.reporter.set_findings(problems, notices);
        self.worker.reporter.set_source_log(health.retention, health.slot);
    }
}
