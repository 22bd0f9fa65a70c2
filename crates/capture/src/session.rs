//! One connection's worth of capturing.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use piste_connector::{Confirmed, Event, Source};
use piste_home::{CaptureConfig, Process, RequestKind};
use piste_model::{Changes, Error, Position, Result, SourcePoint, TableId};
use piste_ops::{Phase, Worker, describe_retention_holds, free_bytes};
use piste_rules::Projection;
use piste_trail::{Progress, Record, Writer};
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;

use crate::define::projections;
use crate::loads::Loads;
use crate::start::LastAttempt;
use crate::survey::{Survey, SurveyStep};

/// While there is a backlog of changes, loads get the trail for this long between two reads.
const LOAD_TURN: Duration = Duration::from_millis(50);
/// While a mark is awaited, polls are at most this far apart.
const EAGER_POLL: Duration = Duration::from_millis(200);
/// An idle source is polled no more often than this, whatever `poolingdelay` says.
const MIN_POLL: Duration = Duration::from_millis(1);
/// How often the position is recorded and confirmed, and requests are looked for.
const CHORE_INTERVAL: Duration = Duration::from_millis(500);

/// Work that waits until all that was committed at some moment is in the trail, new tables too.
pub(crate) struct Barrier {
    /// `None` once it has come through.
    pub(crate) watermark: Option<Uuid>,
    /// A survey has begun since.
    pub(crate) surveyed: bool,
    purpose: Purpose,
}

enum Purpose {
    Once,
    /// The last step of `--once`: what the source has written of its own is to be confirmed too.
    Note,
    Request(Uuid, RequestKind),
    /// A load has failed. That stands unless its table's definition turns out to have changed.
    Failure(TableId, u32, Error),
}

/// What the source has said, and the trail does not say yet.
#[derive(Default)]
pub(crate) struct Unrecorded {
    /// How far it has been read, and the last transaction up to there.
    point: Option<(SourcePoint, Option<SourcePoint>)>,
    pub(crate) source_states: BTreeMap<TableId, serde_json::Value>,
}

pub(crate) struct Session<'a, S: Source> {
    pub(crate) worker: &'a Worker,
    pub(crate) config: &'a CaptureConfig,
    pub(crate) source: S,
    pub(crate) writer: Writer,
    pub(crate) survey: Survey<S::Catalog>,
    pub(crate) barriers: Vec<Barrier>,
    pub(crate) loads: Loads<S::Loader>,
    pub(crate) unrecorded: Unrecorded,
    /// By table: the version that they are for, and what turns the source's rows into the trail's.
    projections: HashMap<TableId, (u32, Vec<Projection>)>,
    seen_requests: Vec<Uuid>,
    chores_due: Instant,
    has_unconfirmed_note: bool,
}

impl<'a, S: Source> Session<'a, S> {
    pub(crate) async fn start(
        worker: &'a Worker,
        config: &'a CaptureConfig,
        source: S,
        writer: Writer,
        last_attempt: LastAttempt,
    ) -> Result<Self> {
        let mut session = Self {
            worker,
            config,
            survey: Survey::new(source.catalog()),
            source,
            writer,
            barriers: Vec::new(),
            loads: Loads::new(config, worker),
            unrecorded: Unrecorded::default(),
            projections: HashMap::new(),
            seen_requests: Vec::new(),
            chores_due: Instant::now(),
            has_unconfirmed_note: false,
        };
        let begun = session.begin(last_attempt).await;
        // The state of the slot matters most when the capture cannot start.
        if let Some(slot) = session.source.health().slot {
            worker.reporter.set_source_log(None, Some(slot));
        }
        begun?;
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

    /// Returns only with `--once`, and then with the problems that are left.
    pub(crate) async fn run(mut self) -> Result<Vec<Error>> {
        self.chores().await?;
        let mut is_last_round = false;
        loop {
            let caught_up = self.read_source().await?;
            if self.survey().await? == SurveyStep::Ended {
                self.lift_barriers().await?;
            }
            self.loads.begin_due(&mut self.writer, || self.source.loader())?;
            let awaiting =
                !self.barriers.is_empty() || !self.loads.are_done() || self.survey.is_under_way();
            if self.worker.once && !awaiting && !self.survey.is_due() {
                self.chores().await?;
                if self.has_unconfirmed_note && !is_last_round {
                    is_last_round = true;
                    self.await_all(Purpose::Note).await?;
                    continue;
                }
                self.worker.reporter.set_caught_up(true);
                return Ok(self.problems());
            }
            let pause = match (caught_up, awaiting || self.worker.once) {
                (false, _) if self.loads.are_done() => Duration::ZERO,
                (false, _) => LOAD_TURN,
                (true, true) => self.config.poll_delay.clamp(MIN_POLL, EAGER_POLL),
                (true, false) => self.config.poll_delay.max(MIN_POLL),
            };
            self.pause_for(pause, caught_up).await?;
        }
    }

    pub(crate) async fn watermark(&mut self) -> Result<Uuid> {
        let watermark = self.worker.home.machine().new_id();
        self.source.watermark(watermark).await.map(|()| watermark)
    }

    async fn await_all(&mut self, purpose: Purpose) -> Result<()> {
        let watermark = Some(self.watermark().await?);
        self.barriers.push(Barrier { watermark, surveyed: false, purpose });
        Ok(())
    }

    async fn lift_barriers(&mut self) -> Result<()> {
        for barrier in self.barriers.extract_if(.., |barrier| barrier.surveyed).collect::<Vec<_>>()
        {
            match barrier.purpose {
                Purpose::Once | Purpose::Note => {}
                Purpose::Request(id, RequestKind::Release { tables }) => {
                    self.release(id, &tables).await?
                }
                Purpose::Request(id, _) => {
                    self.worker.home.discard_request(Process::capture(self.config.id), id)?
                }
                Purpose::Failure(table, version, error) => {
                    self.loads.fail(table, version, error, self.writer.state());
                }
            }
        }
        if self.barriers.iter().any(|barrier| barrier.watermark.is_none()) {
            self.survey.schedule(Duration::ZERO);
        }
        Ok(())
    }

    /// Reads up to the next end of a transaction that the source reports. True if caught up.
    async fn read_source(&mut self) -> Result<bool> {
        let reporter = &self.worker.reporter;
        let mut has_schema_changes = false;
        loop {
            match self.source.next().await? {
                Event::Changes(changes) => {
                    self.unrecorded.point = None;
                    let changes = self.project(changes)?;
                    tracing::debug!(
                        "read {} changes in {} transactions",
                        changes.count(),
                        changes.transactions.len()
                    );
                    self.writer.append(Record::Changes(changes))?;
                    self.writer.sync()?;
                    // A transaction that fails halfway is read again, and so is no progress.
                    if !self.writer.is_open() {
                        reporter.progressed();
                    }
                    reporter.set_caught_up(false);
                }
                Event::Schema(changes) => {
                    has_schema_changes = true;
                    self.schema_changed(changes).await?;
                }
                Event::SourceStateChanged { table, source_state } => {
                    self.unrecorded.source_states.insert(table, source_state);
                }
                Event::Noticed { object, schema_fingerprint, created_by } => {
                    self.survey.creations.extend(
                        created_by.map(|statement| (object, (schema_fingerprint, statement))),
                    );
                    self.survey.schedule(Duration::ZERO);
                }
                Event::Reached { point, last_commit, watermarks, caught_up } => {
                    let known = self.writer.state().point.as_ref().map(|known| &known.position);
                    let advanced = known < Some(&point.position);
                    if advanced || self.writer.is_open() {
                        self.unrecorded.point = Some((point, last_commit));
                    }
                    self.reached(&watermarks)?;
                    if has_schema_changes {
                        self.settle_schema().await?;
                    }
                    if advanced || caught_up {
                        self.report_reading(caught_up);
                    }
                    return Ok(caught_up);
                }
                Event::Idle { trouble: None } => {
                    self.report_reading(true);
                    return Ok(true);
                }
                Event::Idle { trouble: Some(trouble) } => {
                    return self.stall(trouble).map(|()| true);
                }
            }
        }
    }

    /// Earlier failures are forgotten only once all of a connection's work has succeeded.
    /// Otherwise one that comes a moment after each start would never count as repeated.
    fn report_reading(&self, caught_up: bool) {
        let reporter = &self.worker.reporter;
        if caught_up && self.survey.has_ended_once {
            reporter.progressed();
        }
        reporter.set_phase(Phase::Running, None);
        reporter.set_caught_up(caught_up);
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

    fn reached(&mut self, watermarks: &[(Uuid, Position)]) -> Result<()> {
        // The end of a load must not be in the trail before the mark that vouches for its rows.
        if self.writer.is_open()
            || !watermarks.is_empty()
            || !self.unrecorded.source_states.is_empty()
        {
            self.record_progress()?;
        }
        let has_come =
            |awaited: &mut Uuid| watermarks.iter().any(|(watermark, _)| watermark == awaited);
        self.survey.note_marks(has_come);
        self.barriers.retain_mut(|barrier| {
            !matches!(barrier.purpose, Purpose::Note)
                || barrier.watermark.take_if(has_come).is_none()
        });
        for barrier in &mut self.barriers {
            if barrier.watermark.take_if(has_come).is_some() {
                self.survey.schedule(Duration::ZERO);
            }
        }
        self.loads.passed(watermarks, &mut self.writer)?;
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
        let state = self.writer.state();
        let Unrecorded { point, source_states } = std::mem::take(&mut self.unrecorded);
        let notes = self.source.notes();
        let source_notes = (!notes.is_null() && notes != state.source_notes).then_some(notes);
        if point.is_some() || !source_states.is_empty() || source_notes.is_some() {
            let recorded = || (state.point.clone().unwrap_or_default(), state.last_commit.clone());
            let (point, last_commit) = point.unwrap_or_else(recorded);
            let progress = Progress { point, last_commit, source_notes, source_states, gap: None };
            self.writer.append(Record::Progress(progress))?;
        }
        Ok(self.writer.sync().map(drop)?)
    }

    async fn chores(&mut self) -> Result<()> {
        self.record_progress()?;
        let state = self.writer.state();
        let position = state.point.clone().unwrap_or_default().position;
        let confirmed = self.source.confirm(&position, state.last_change.as_ref()).await?;
        self.has_unconfirmed_note |= confirmed == Confirmed::AllButOwnNote;
        let requests = self.requests()?;
        let seen = std::mem::replace(
            &mut self.seen_requests,
            requests.iter().map(|request| request.id).collect(),
        );
        for request in requests.into_iter().filter(|request| !seen.contains(&request.id)) {
            match request.action {
                RequestKind::Reload { .. } => self.survey.schedule(Duration::ZERO),
                wish => self.await_all(Purpose::Request(request.id, wish)).await?,
            }
        }
        self.report();
        self.wait_for_disk().await?;
        self.chores_due = Instant::now() + CHORE_INTERVAL;
        Ok(())
    }

    async fn wait_for_disk(&mut self) -> Result<()> {
        let mut paused = false;
        while let Some(shortage) = self.shortage()? {
            self.source.pause();
            paused = true;
            self.stall(shortage)?;
            self.report();
            sleep(CHORE_INTERVAL).await;
        }
        if paused { self.follow().await } else { Ok(()) }
    }

    fn shortage(&mut self) -> Result<Option<Error>> {
        let (home, config) = (&self.worker.home, self.config);
        let free = free_bytes(home, config.id)?;
        self.worker.reporter.set_spare_bytes(free.saturating_sub(config.least_free_bytes));
        if free >= config.least_free_bytes {
            return Ok(None);
        }
        let holders = describe_retention_holds(home, config.id, &self.writer.sync()?)?;
        let holders = holders.map_or("No apply holds old trail files".into(), |holders| {
            format!("The trail is held by {holders}")
        });
        let since = self.writer.state().point.clone().unwrap_or_default().time;
        let purge = match self.source.health().retention {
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

    /// Writes load rows for this long, or until an idle source or the survey has something new.
    async fn pause_for(&mut self, pause: Duration, idle: bool) -> Result<()> {
        if Instant::now() >= self.chores_due {
            self.chores().await?;
        }
        let deadline = Instant::now() + pause;
        // However short the pause, loads get a turn in it.
        let mut waits = !pause.is_zero();
        while waits && !(self.survey.is_due() && self.loads.are_done()) {
            tokio::select! {
                biased;
                event = self.loads.next_event() => {
                    let (watermark, event) = event?;
                    if let Some((table, version, error)) = self.loads.record(watermark, event, &mut self.writer)? {
                        self.await_all(Purpose::Failure(table, version, error)).await?;
                    }
                    self.loads.begin_due(&mut self.writer, || self.source.loader())?;
                }
                () = self.source.wait(), if idle => break,
                () = self.survey.listed() => break,
                () = sleep_until(deadline.min(self.chores_due)) => {}
            }
            if Instant::now() >= self.chores_due {
                self.chores().await?;
            }
            waits = Instant::now() < deadline;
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
