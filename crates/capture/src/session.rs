//! One connection's worth of capturing.

use std::collections::HashMap;
use std::time::Duration;

use piste_connector::{Event, Source};
use piste_home::{CaptureConfig, Process, Wish};
use piste_model::{Changes, Error, Position, Result, SourcePoint, TableId};
use piste_ops::{Phase, Worker, describe_holders, free_bytes};
use piste_rules::Projection;
use piste_trail::{Record, Writer};
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use crate::define::projections;
use crate::loads::Loads;
use crate::survey::Survey;

/// While there is a backlog of changes, loads get the trail for this long between two reads.
const LOAD_TURN: Duration = Duration::from_millis(50);
/// While a mark is awaited, polls are at most this far apart.
const EAGER_POLL: Duration = Duration::from_millis(200);
/// How often the position is recorded and confirmed, and requests are looked for.
const CHORE_INTERVAL: Duration = Duration::from_millis(500);

/// Work that waits until all that was committed at some moment is in the trail, new tables too.
pub(crate) struct Barrier {
    /// `None` once it has come through.
    pub(crate) mark: Option<Uuid>,
    /// A survey has begun since.
    pub(crate) surveyed: bool,
    purpose: Purpose,
}

enum Purpose {
    Once,
    Request(Uuid, Wish),
    /// A load has failed. That stands unless its table's definition turns out to have changed.
    Failure(TableId, u32, Error),
}

pub(crate) struct Session<'a, S: Source> {
    pub(crate) worker: &'a Worker,
    pub(crate) config: &'a CaptureConfig,
    pub(crate) source: S,
    pub(crate) writer: Writer,
    pub(crate) survey: Survey,
    pub(crate) barriers: Vec<Barrier>,
    loads: Loads<S::Loader>,
    /// By table: the version that they are for, and what turns the source's rows into the trail's.
    projections: HashMap<TableId, (u32, Vec<Projection>)>,
    /// How far the source has been read, if the trail does not say so yet.
    unrecorded: Option<SourcePoint>,
    seen_requests: Vec<Uuid>,
    chores_due: Instant,
}

impl<'a, S: Source> Session<'a, S> {
    pub(crate) async fn start(
        worker: &'a Worker,
        config: &'a CaptureConfig,
        source: S,
        writer: Writer,
    ) -> Result<Self> {
        let mut session = Self {
            worker,
            config,
            source,
            writer,
            survey: Survey::new(),
            barriers: Vec::new(),
            loads: Loads::new(config, worker.reporter.clone()),
            projections: HashMap::new(),
            unrecorded: None,
            seen_requests: Vec::new(),
            chores_due: Instant::now(),
        };
        session.begin().await?;
        let state = session.writer.state();
        tracing::info!(
            "capturing {} tables after {}",
            state.tables.len(),
            state.point.clone().unwrap_or_default().position
        );
        worker.reporter.starts_at(state.point.clone());
        if worker.once {
            session.await_all(Purpose::Once).await?;
        }
        Ok(session)
    }

    pub(crate) async fn run(mut self) -> Result<()> {
        self.chores().await?;
        loop {
            let caught_up = self.read_source().await?;
            if self.survey().await? {
                self.lift_barriers().await?;
            }
            self.loads.begin_due(&mut self.writer, || self.source.loader())?;
            let awaiting = !self.barriers.is_empty()
                || !self.loads.are_done()
                || self.survey.pending.is_some();
            if self.worker.once && !awaiting && self.survey.due > Instant::now() {
                self.chores().await?;
                self.worker.reporter.set_caught_up(true);
                return Error::all(self.problems());
            }
            let pause = match (caught_up, awaiting || self.worker.once) {
                (false, _) if self.loads.are_done() => Duration::ZERO,
                (false, _) => LOAD_TURN,
                (true, true) => self.config.poll_delay.min(EAGER_POLL),
                (true, false) => self.config.poll_delay,
            };
            self.pause_until(Instant::now() + pause, caught_up).await?;
        }
    }

    pub(crate) async fn mark(&mut self) -> Result<Uuid> {
        let mark = Uuid::new_v4();
        self.source.mark(mark).await.map(|()| mark)
    }

    async fn await_all(&mut self, purpose: Purpose) -> Result<()> {
        let mark = Some(self.mark().await?);
        self.barriers.push(Barrier { mark, surveyed: false, purpose });
        Ok(())
    }

    async fn lift_barriers(&mut self) -> Result<()> {
        for barrier in self.barriers.extract_if(.., |barrier| barrier.surveyed).collect::<Vec<_>>()
        {
            match barrier.purpose {
                Purpose::Once => {}
                Purpose::Request(id, Wish::Release { tables }) => self.release(id, &tables).await?,
                Purpose::Request(id, _) => {
                    self.worker.home.discard_request(Process::capture(self.config.id), id)?
                }
                Purpose::Failure(table, version, error) => {
                    if self
                        .writer
                        .state()
                        .tables
                        .get(&table)
                        .is_some_and(|now| now.definition.table.version == version)
                    {
                        return Err(error);
                    }
                }
            }
        }
        if self.barriers.iter().any(|barrier| barrier.mark.is_none()) {
            self.survey.due = Instant::now();
        }
        Ok(())
    }

    /// Reads up to the next end of a transaction that the source reports. True if caught up.
    async fn read_source(&mut self) -> Result<bool> {
        let (reporter, tables_at) = (&self.worker.reporter, self.writer.state().tables_at);
        loop {
            match self.source.next().await? {
                Event::Changes(changes) => {
                    self.unrecorded = None;
                    let changes = self.project(changes)?;
                    tracing::debug!(
                        "read {} changes in {} transactions",
                        changes.count(),
                        changes.transactions.len()
                    );
                    self.writer.append(Record::Changes(changes))?;
                    self.writer.sync()?;
                    reporter.set_caught_up(false);
                }
                Event::Schema(changes) => self.schema_changed(changes).await?,
                Event::Noticed { object, stamp, created_by } => {
                    self.survey
                        .creations
                        .extend(created_by.map(|statement| (object, (stamp, statement))));
                    self.survey.due = Instant::now();
                }
                Event::Reached { point, marks, caught_up } => {
                    self.reached(point, &marks)?;
                    if self.writer.state().tables_at != tables_at {
                        self.settle_schema().await?;
                    }
                    reporter.progressed();
                    reporter.set_caught_up(caught_up);
                    return Ok(caught_up);
                }
                Event::Idle { trouble: None } => {
                    reporter.progressed();
                    reporter.set_caught_up(true);
                    return Ok(true);
                }
                Event::Idle { trouble: Some(trouble) } => {
                    return self.stall(trouble).map(|()| true);
                }
            }
        }
    }

    fn project(&mut self, mut changes: Changes) -> Result<Changes> {
        let skipped = |transaction: &piste_model::Transaction| {
            self.config.skip_applies.made(transaction.origin.as_ref())
        };
        if changes.transactions.iter().any(skipped) {
            changes = changes.without(skipped)?;
        }
        for table in &mut changes.tables {
            let definition =
                self.writer.state().tables.get(&table.table).map(|table| &table.definition);
            let definition = definition.ok_or_else(|| {
                Error::data(format!("the trail does not define table {}", table.table))
            })?;
            let (version, steps) = self.projections.entry(table.table).or_default();
            if *version != definition.table.version {
                (*version, *steps) =
                    (definition.table.version, projections(&self.config.mapping, definition)?);
            }
            steps.iter().for_each(|step| table.rows = step.rows(&table.rows));
            table.version = *version;
            self.worker.reporter.record(|activity| activity.add_changes(&definition.table, table));
        }
        Ok(changes)
    }

    fn reached(&mut self, point: SourcePoint, marks: &[(Uuid, Position)]) -> Result<()> {
        let recorded = self.writer.state().point.as_ref().map(|point| &point.position);
        self.unrecorded =
            (recorded < Some(&point.position) || self.writer.is_open()).then_some(point);
        if self.writer.is_open() {
            self.record_progress()?;
        }
        let came = |awaited: &mut Uuid| marks.iter().any(|(mark, _)| mark == awaited);
        self.survey.pending.iter_mut().for_each(|pending| _ = pending.mark.take_if(came));
        for barrier in &mut self.barriers {
            if barrier.mark.take_if(came).is_some() {
                self.survey.due = Instant::now();
            }
        }
        self.loads.passed(marks, &mut self.writer)?;
        Ok(self.writer.sync().map(drop)?)
    }

    /// A worker waits for the trouble to be mended; `--once` could wait for ever.
    fn stall(&self, trouble: Error) -> Result<()> {
        if self.worker.once {
            return Err(trouble);
        }
        if self.worker.reporter.set_phase(Phase::Stalled, Some(trouble.to_string())) {
            tracing::error!("{trouble}");
        }
        Ok(())
    }

    /// An idle position moves on too, or the source's cleanup would overtake it.
    pub(crate) fn record_progress(&mut self) -> Result<()> {
        if let Some(point) = self.unrecorded.take() {
            self.writer.append(Record::Progress(point))?;
        }
        Ok(self.writer.sync().map(drop)?)
    }

    async fn chores(&mut self) -> Result<()> {
        self.record_progress()?;
        let state = self.writer.state();
        self.source
            .confirm(&state.point.clone().unwrap_or_default().position, state.last_change.as_ref())
            .await?;
        let requests = self.worker.home.requests(Process::capture(self.config.id))?;
        let seen = std::mem::replace(
            &mut self.seen_requests,
            requests.iter().map(|request| request.id).collect(),
        );
        for request in requests.into_iter().filter(|request| !seen.contains(&request.id)) {
            match request.action {
                Wish::Reload { .. } => self.survey.due = Instant::now(),
                wish => self.await_all(Purpose::Request(request.id, wish)).await?,
            }
        }
        while let Some(shortage) = self.shortage()? {
            self.stall(shortage)?;
            sleep(CHORE_INTERVAL).await;
        }
        self.chores_due = Instant::now() + CHORE_INTERVAL;
        Ok(())
    }

    fn shortage(&mut self) -> Result<Option<Error>> {
        let (home, config) = (&self.worker.home, self.config);
        let free = free_bytes(home, config.id)?;
        self.worker.reporter.set_spare_bytes(free.saturating_sub(config.least_free_bytes));
        if free >= config.least_free_bytes {
            return Ok(None);
        }
        let holders = describe_holders(home, config.id, &self.writer.sync()?)?;
        let holders = holders.map_or("No apply holds old trail files".into(), |holders| {
            format!("The trail is held by {holders}")
        });
        let since = self.writer.state().point.clone().unwrap_or_default().time;
        let purge = match self.source.retention() {
            Some(retention) => format!(
                "may purge the changes that are still needed from {} UTC on",
                (since + retention).format("%F %T")
            ),
            None => "keeps its log meanwhile, until its own disk or its limit for that is reached"
                .to_owned(),
        };
        Ok(Some(Error::transient(format!(
            "paused, because the trail's disk has less than minfreebytes={} free. {holders}. The source {purge}",
            config.least_free_bytes
        ))))
    }

    /// Writes load rows until the deadline, or until an idle source has more.
    async fn pause_until(&mut self, deadline: Instant, idle: bool) -> Result<()> {
        loop {
            if Instant::now() >= self.chores_due {
                self.chores().await?;
            }
            if Instant::now() >= deadline
                || (self.survey.pending.is_none()
                    && Instant::now() >= self.survey.due
                    && self.loads.are_done())
            {
                break;
            }
            tokio::select! {
                event = self.loads.next_event() => {
                    let (mark, event) = event?;
                    if let Some((table, version, error)) = self.loads.record(mark, event, &mut self.writer)? {
                        self.await_all(Purpose::Failure(table, version, error)).await?;
                    }
                    self.loads.begin_due(&mut self.writer, || self.source.loader())?;
                }
                () = self.source.wait(), if idle => break,
                () = sleep_until(deadline.min(self.chores_due)) => {}
            }
        }
        Ok(self.writer.sync().map(drop)?)
    }
}

impl<S: Source> Drop for Session<'_, S> {
    /// On a signal, what was read is published and need not be read again.
    fn drop(&mut self) {
        if self.worker.is_stopping()
            && !self.writer.is_open()
            && let Err(error) = self.record_progress()
        {
            tracing::warn!("{error}");
        }
    }
}
