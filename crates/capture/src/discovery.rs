//! Table discovery: lists the source's catalogue from time to time, for what the change stream
//! does not say, such as new tables. Each round ends in a [`Plan`].
//!
//! The tables are listed beside the stream, which goes on meanwhile. The catalogue runs ahead of
//! the stream. So a plan is handed out only when a watermark that follows it has arrived, and no
//! schema change has come first.

use std::sync::Arc;
use std::time::Duration;

use piste_connector::{Catalog, FollowedTable, ListedTable, Source};
use piste_home::Request;
use piste_model::{Error, Position, Result, Seq};
use piste_trail::CaptureState;
use tokio::task::{JoinError, JoinSet};
use tokio::time::Instant;
use uuid::Uuid;

use crate::define::followed_table;
use crate::plan::Plan;
use crate::recorder::Recorder;

/// The least time between two rounds that nothing has asked for.
const INTERVAL: Duration = Duration::from_secs(5);
/// Listing a large catalogue takes at most one part in so many of the time.
const DUTY_CYCLE: u32 = 50;

/// Schedules the rounds of table discovery, and takes each through its phases.
pub(crate) struct Discovery<C> {
    catalog: Arc<C>,
    /// When the next round begins. `None` while one is under way and nothing has asked for another.
    due: Option<Instant>,
    phase: RoundPhase,
    listing_task: JoinSet<Result<Vec<ListedTable>>>,
}

enum RoundPhase {
    Idle,
    Listing(RoundStart),
    Listed(RoundStart, Result<Vec<ListedTable>>),
    Planned {
        discovered: Discovered,
        /// As in [`RoundStart`].
        last_tables_record: Seq,
        /// The watermark that the plan waits for. `None` once it has arrived.
        watermark: Option<Uuid>,
    },
}

/// How things stood when a round began.
struct RoundStart {
    at: Instant,
    /// The last record that changed the trail's tables. A later one makes the round out of date.
    last_tables_record: Seq,
    requests: Vec<Request>,
}

/// The source's tables, and what has to change in the trail because of them.
pub(crate) struct Discovered {
    pub(crate) plan: Plan,
    pub(crate) listing: Vec<ListedTable>,
}

/// What [`Discovery::advance`] has done.
pub(crate) enum DiscoveryStep {
    /// Nothing that the caller has to act on.
    Waiting,
    RoundBegun,
    /// The round has ended with an empty plan.
    UpToDate(Discovered),
    /// The round's plan is now safe to execute.
    PlanReady(Discovered),
}

impl<C: Catalog> Discovery<C> {
    /// The first round is due at once.
    pub(crate) fn new(catalog: C) -> Self {
        Self {
            catalog: Arc::new(catalog),
            due: Some(Instant::now()),
            phase: RoundPhase::Idle,
            listing_task: JoinSet::new(),
        }
    }

    /// Has the next round begin within this time.
    pub(crate) fn schedule(&mut self, delay: Duration) {
        let at = Instant::now() + delay;
        self.due = Some(self.due.map_or(at, |due| due.min(at)));
    }

    /// Has the next round begin as soon as none is under way.
    pub(crate) fn schedule_now(&mut self) {
        self.schedule(Duration::ZERO);
    }

    pub(crate) fn is_under_way(&self) -> bool {
        !matches!(self.phase, RoundPhase::Idle)
    }

    pub(crate) fn is_due(&self) -> bool {
        !self.is_under_way() && self.due.is_some_and(|due| Instant::now() >= due)
    }

    /// Notes the watermarks that have arrived, one of which a plan may be waiting for.
    pub(crate) fn note_watermarks(&mut self, arrived: &[(Uuid, Position)]) {
        if let RoundPhase::Planned { watermark, .. } = &mut self.phase
            && arrived.iter().any(|&(id, _)| Some(id) == *watermark)
        {
            *watermark = None;
        }
    }

    /// Returns when a listing has ended. Safe to cancel.
    pub(crate) async fn wait_for_listing(&mut self) {
        match self.listing_task.join_next().await {
            Some(joined) => self.keep_listing(joined),
            None => std::future::pending().await,
        }
    }

    fn keep_listing(&mut self, joined: Result<Result<Vec<ListedTable>>, JoinError>) {
        if let RoundPhase::Listing(start) = std::mem::replace(&mut self.phase, RoundPhase::Idle) {
            let listing = joined.map_err(Error::internal).flatten();
            self.phase = RoundPhase::Listed(start, listing);
        }
    }

    /// Lists the tables and waits for that. For start-up, when there is no stream to hold up.
    pub(crate) async fn list_now(&self, state: &CaptureState) -> Result<Vec<ListedTable>> {
        self.catalog.tables(&known_tables(state)).await
    }

    /// A whole round at once, with no watermark. For start-up, as [`Self::list_now`].
    pub(crate) async fn discover_now(
        &self,
        recorder: &Recorder<'_, impl Source>,
    ) -> Result<Discovered> {
        let requests = recorder.requests()?;
        let listing = self.list_now(recorder.state()).await?;
        let plan = Plan::new(recorder.config, recorder.state(), &listing, &requests)?;
        Ok(Discovered { plan, listing })
    }

    /// Takes the round one phase further if it can, or begins one that is due.
    pub(crate) async fn advance(
        &mut self,
        recorder: &mut Recorder<'_, impl Source>,
    ) -> Result<DiscoveryStep> {
        if let Some(joined) = self.listing_task.try_join_next() {
            self.keep_listing(joined);
        }
        let current_tables_at = recorder.state().last_tables_record;
        match std::mem::replace(&mut self.phase, RoundPhase::Idle) {
            RoundPhase::Listed(start, listing) => {
                let listing = listing?;
                if start.last_tables_record == current_tables_at {
                    self.schedule(INTERVAL.max(start.at.elapsed() * DUTY_CYCLE));
                    return self.plan(recorder, &start, listing).await;
                }
                // A schema change has come first.
                self.schedule_now();
            }
            RoundPhase::Planned { discovered, last_tables_record, watermark: None } => {
                if last_tables_record == current_tables_at {
                    return Ok(DiscoveryStep::PlanReady(discovered));
                }
                self.schedule_now();
            }
            unchanged => self.phase = unchanged,
        }
        if !self.is_due() {
            return Ok(DiscoveryStep::Waiting);
        }
        self.begin_round(recorder)?;
        Ok(DiscoveryStep::RoundBegun)
    }

    fn begin_round(&mut self, recorder: &Recorder<'_, impl Source>) -> Result<()> {
        let start = RoundStart {
            at: Instant::now(),
            last_tables_record: recorder.state().last_tables_record,
            requests: recorder.requests()?,
        };
        let catalog = self.catalog.clone();
        let known = known_tables(recorder.state());
        self.listing_task.spawn(async move { catalog.tables(&known).await });
        self.phase = RoundPhase::Listing(start);
        self.due = None;
        Ok(())
    }

    /// Makes the round's plan. Unless that is empty, commits the watermark that it waits for.
    async fn plan(
        &mut self,
        recorder: &mut Recorder<'_, impl Source>,
        start: &RoundStart,
        listing: Vec<ListedTable>,
    ) -> Result<DiscoveryStep> {
        let plan = Plan::new(recorder.config, recorder.state(), &listing, &start.requests)?;
        let discovered = Discovered { plan, listing };
        if discovered.plan.is_empty() {
            return Ok(DiscoveryStep::UpToDate(discovered));
        }
        let watermark = Some(recorder.commit_watermark().await?);
        self.phase = RoundPhase::Planned {
            discovered,
            last_tables_record: start.last_tables_record,
            watermark,
        };
        Ok(DiscoveryStep::Waiting)
    }
}

/// All the trail's tables, paused ones too.
fn known_tables(state: &CaptureState) -> Vec<FollowedTable> {
    state.tables.values().map(|table| followed_table(&table.definition)).collect()
}
