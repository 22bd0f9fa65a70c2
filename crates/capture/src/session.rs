//! The capture's loop, for as long as one connection to the source lasts.

use std::time::Duration;

use piste_connector::{Confirmed, Event, ListedTable, Source};
use piste_home::RequestKind;
use piste_model::{Changes, Error, Position, Result};
use piste_ops::Phase;
use piste_rules::Masks;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use uuid::Uuid;

use crate::barriers::{Barriers, Waiter};
use crate::discovery::{Discovered, Discovery, DiscoveryStep};
use crate::executor::{Creation, PlanExecutor};
use crate::findings::Findings;
use crate::follow::follow;
use crate::gap::trail_end;
use crate::loads::{LoadMessage, Loads};
use crate::projector::Projector;
use crate::recorder::Recorder;
use crate::startup::{LastAttempt, Startup};
use crate::table_records::record_for_release;
use crate::{disk_space, schema_changes};

/// While there is a backlog of changes, loads get the trail for this long between two reads.
const LOAD_TIME_SLICE: Duration = Duration::from_millis(50);
/// While a watermark is awaited, polls are at most this far apart.
const EAGER_POLL: Duration = Duration::from_millis(200);
/// An idle source is polled no more often than this, whatever `poolingdelay` says.
const MIN_POLL: Duration = Duration::from_millis(1);
/// How often the position is recorded and confirmed, and requests are looked for.
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(500);
/// After this many rounds of table discovery have found a table locked, barriers stop waiting for it.
const MAX_DELAYED_ROUNDS: u32 = 4;
/// While barriers wait for the source's schema work, rounds of table discovery are this far apart.
const SCHEMA_WORK_POLL: Duration = Duration::from_millis(500);
/// A source can change to a faster way of reading a backlog only when all is confirmed. So in a
/// backlog the capture waits for its store this often, and at most for this long.
const STORE_WAIT_INTERVAL: Duration = Duration::from_secs(5);
const MAX_STORE_WAIT: Duration = Duration::from_secs(1);

/// Whether the source has more changes to give right now.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Backlog {
    Remaining,
    CaughtUp,
}

/// Reads the source into the trail, and gives table discovery and the loads their turns.
pub(crate) struct CaptureSession<'a, S: Source> {
    recorder: Recorder<'a, S>,
    discovery: Discovery<S::Catalog>,
    executor: PlanExecutor,
    findings: Findings,
    barriers: Barriers,
    loads: Loads<S::Loader>,
    projector: Projector,
    /// The requests that were on disk at the last housekeeping, and are being dealt with.
    seen_requests: Vec<Uuid>,
    housekeeping_due: Instant,
    /// `None` while there is no backlog.
    store_wait_due: Option<Instant>,
    /// A round of table discovery has run to its end on this connection.
    has_discovered_tables: bool,
    /// Confirming a position has written to the source's log. See [`Confirmed::AllButOwnWrite`].
    confirming_has_written: bool,
}

impl<'a, S: Source> CaptureSession<'a, S> {
    /// Works out where to read from, and starts the change stream there.
    pub(crate) async fn start(
        recorder: Recorder<'a, S>,
        last_attempt: LastAttempt,
    ) -> Result<Self> {
        let (worker, config) = (recorder.worker, recorder.config);
        let mut session = Self {
            discovery: Discovery::new(recorder.source.catalog()),
            recorder,
            executor: PlanExecutor::default(),
            findings: Findings::default(),
            barriers: Barriers::default(),
            loads: Loads::new(config, worker),
            projector: Projector::default(),
            seen_requests: Vec::new(),
            housekeeping_due: Instant::now(),
            store_wait_due: Some(Instant::now()),
            has_discovered_tables: false,
            confirming_has_written: false,
        };
        let startup = Startup {
            recorder: &mut session.recorder,
            discovery: &session.discovery,
            executor: &mut session.executor,
            findings: &mut session.findings,
            loads: &mut session.loads,
        };
        let started = startup.run(last_attempt).await;
        // The state of the slot matters most when the capture cannot start.
        if let Some(slot) = session.recorder.source.health().slot {
            worker.reporter.set_source_log(None, Some(slot));
        }
        started?;
        let state = session.recorder.state();
        let position = trail_end(state).position;
        tracing::info!("capturing {} tables after {position}", state.tables.len());
        worker.reporter.starts_at(state.point.clone());
        if worker.once {
            session.add_barrier(Waiter::Once).await?;
        }
        Ok(session)
    }

    /// The loop. It returns only with `--once`, and then with the problems that are left.
    pub(crate) async fn run(mut self) -> Result<Vec<Error>> {
        let worker = self.recorder.worker;
        self.do_housekeeping().await?;
        let mut is_last_confirmation = false;
        loop {
            let backlog = self.read_source().await?;
            let next_wait =
                self.store_wait_due.unwrap_or_else(|| Instant::now() + HOUSEKEEPING_INTERVAL);
            self.store_wait_due = (backlog == Backlog::Remaining).then_some(next_wait);
            self.advance_discovery().await?;
            self.begin_due_loads()?;
            if worker.once && !self.has_work_under_way() && !self.discovery.is_due() {
                self.recorder.record_progress()?;
                self.recorder.store_all().await?;
                self.do_housekeeping().await?;
                if self.confirming_has_written && !is_last_confirmation {
                    is_last_confirmation = true;
                    self.add_barrier(Waiter::LastConfirmation).await?;
                    continue;
                }
                worker.reporter.set_caught_up(true);
                return Ok(self.findings.problems(&self.recorder.source, &self.loads));
            }
            self.pause_between_reads(backlog).await?;
        }
    }

    fn has_work_under_way(&self) -> bool {
        !self.barriers.is_empty()
            || !self.loads.are_done()
            || self.discovery.is_under_way()
            || self.recorder.source.has_schema_work()
    }

    /// Reads up to the next end of a transaction that the source reports.
    async fn read_source(&mut self) -> Result<Backlog> {
        let mut has_schema_changes = false;
        loop {
            match self.recorder.source.next().await? {
                Event::Changes(changes) => self.write_changes(changes)?,
                Event::Schema(changes) => {
                    has_schema_changes = true;
                    schema_changes::record(&mut self.recorder, changes).await?;
                    self.discovery.schedule_now();
                }
                Event::SourceStateChanged { table, source_state } => {
                    self.recorder.note_source_state(table, source_state);
                }
                Event::UnfollowedTableChanged { object, schema_fingerprint, created_by } => {
                    if let Some(statement) = created_by {
                        let creation = Creation { statement, schema_fingerprint };
                        self.executor.note_creation(object, creation);
                    }
                    self.discovery.schedule_now();
                }
                Event::Reached { point, last_commit, watermarks, caught_up } => {
                    let recorded = self.recorder.state().point.as_ref();
                    let has_advanced = recorded.is_none_or(|was| was.position < point.position);
                    if has_advanced || self.recorder.writer.is_open() {
                        self.recorder.note_point(point, last_commit);
                    }
                    self.end_transaction(&watermarks)?;
                    if has_schema_changes {
                        schema_changes::finish_transaction(&mut self.recorder, &mut self.loads)
                            .await?;
                    }
                    let backlog = if caught_up { Backlog::CaughtUp } else { Backlog::Remaining };
                    if has_advanced || caught_up {
                        self.report_running(backlog);
                    }
                    return Ok(backlog);
                }
                Event::Idle { trouble } => {
                    match trouble {
                        Some(cause) => {
                            // No watermark will arrive, and a release may be what ends the trouble.
                            let releases = self.barriers.take_releases();
                            if releases.is_empty() {
                                self.recorder.stall(cause)?;
                            }
                            self.serve(releases).await?;
                        }
                        None => self.report_running(Backlog::CaughtUp),
                    }
                    return Ok(Backlog::CaughtUp);
                }
            }
        }
    }

    fn write_changes(&mut self, changes: Changes) -> Result<()> {
        let recorder = &mut self.recorder;
        let reporter = &recorder.worker.reporter;
        recorder.forget_point();
        let changes =
            self.projector.project(changes, recorder.config, recorder.state(), reporter)?;
        tracing::debug!(
            "read {} changes in {} transactions",
            changes.count(),
            changes.transactions.len()
        );
        recorder.write_changes(changes)?;
        // A transaction that fails halfway is read again, and so is no progress.
        if !recorder.writer.is_open() {
            reporter.progressed();
        }
        reporter.set_caught_up(false);
        Ok(())
    }

    /// Closes the trail's open transaction, if any, and hands out the watermarks that have arrived.
    fn end_transaction(&mut self, watermarks: &[(Uuid, Position)]) -> Result<()> {
        // The end of a load must not be in the trail before the watermark that covers its rows.
        if self.recorder.writer.is_open()
            || !watermarks.is_empty()
            || self.recorder.has_pending_source_states()
        {
            self.recorder.record_progress()?;
        }
        self.discovery.note_watermarks(watermarks);
        let advanced_barriers = self.barriers.note_watermarks(watermarks);
        if advanced_barriers > 0 {
            self.discovery.schedule_now();
        }
        self.loads.note_watermarks(watermarks, &mut self.recorder.writer)?;
        self.recorder.sync()
    }

    /// Reports that the capture is reading.
    ///
    /// Earlier failures are forgotten only once all of a connection's work has succeeded.
    /// Otherwise one that comes a moment after each start would never count as repeated.
    fn report_running(&self, backlog: Backlog) {
        let reporter = &self.recorder.worker.reporter;
        let is_caught_up = backlog == Backlog::CaughtUp;
        if is_caught_up && self.has_discovered_tables {
            reporter.progressed();
        }
        reporter.set_phase(Phase::Running, None);
        reporter.set_caught_up(is_caught_up);
    }

    /// Takes table discovery a step further, and acts on what it finds.
    async fn advance_discovery(&mut self) -> Result<()> {
        match self.discovery.advance(&mut self.recorder).await? {
            DiscoveryStep::Waiting => {}
            DiscoveryStep::RoundBegun => self.barriers.note_discovery_start(),
            DiscoveryStep::UpToDate(Discovered { plan, listing }) => {
                self.findings.clear_enable_failures();
                self.report_tables(&listing, plan.notices);
                self.end_discovery_round().await?;
            }
            DiscoveryStep::PlanReady(discovered) => self.execute_plan(discovered).await?,
        }
        Ok(())
    }

    /// Executes a round's plan. If that changes tables, or finds one locked, another round follows
    /// before any barrier is passed.
    async fn execute_plan(&mut self, Discovered { plan, listing }: Discovered) -> Result<()> {
        let notices = plan.notices.clone();
        self.recorder.record_progress()?;
        let tables_at = self.recorder.state().last_tables_record;
        self.executor.execute(plan, &mut self.recorder, &mut self.findings).await?;
        follow(&mut self.recorder, &mut self.loads).await?;
        if self.recorder.state().last_tables_record != tables_at {
            self.discovery.schedule_now();
            return Ok(());
        }
        let delayed_rounds = self.findings.count_round();
        self.report_tables(&listing, notices);
        if (1..MAX_DELAYED_ROUNDS).contains(&delayed_rounds) {
            self.discovery.schedule(Duration::from_millis(500 << delayed_rounds));
            return Ok(());
        }
        self.end_discovery_round().await
    }

    fn report_tables(&mut self, listing: &[ListedTable], plan_notices: Vec<String>) {
        let recorder = &self.recorder;
        self.findings.review_tables(recorder.config, recorder.state(), listing, plan_notices);
        self.findings.report(recorder, &self.loads);
    }

    /// Does the work that has waited for the trail's tables to be in line with the source's, as
    /// far as they can be.
    async fn end_discovery_round(&mut self) -> Result<()> {
        self.has_discovered_tables = true;
        if self.recorder.source.has_schema_work() {
            if !self.barriers.is_empty() {
                self.discovery.schedule(SCHEMA_WORK_POLL);
            }
            return Ok(());
        }
        let passed = self.barriers.take_passed();
        self.serve(passed).await?;
        if self.barriers.need_discovery() {
            self.discovery.schedule_now();
        }
        Ok(())
    }

    /// Does the work that has waited behind barriers.
    async fn serve(&mut self, waiters: Vec<Waiter>) -> Result<()> {
        for waiter in waiters {
            match waiter {
                Waiter::Once | Waiter::LastConfirmation => {}
                Waiter::Request { id, kind } => {
                    if let RequestKind::Release { tables } = kind {
                        self.release(&tables).await?;
                    }
                    self.recorder.answer_request(id).await?;
                }
                Waiter::FailedLoad(failure) => self.loads.postpone(failure, self.recorder.state()),
            }
        }
        Ok(())
    }

    async fn add_barrier(&mut self, waiter: Waiter) -> Result<()> {
        let watermark = self.recorder.commit_watermark().await?;
        self.barriers.add(watermark, waiter);
        Ok(())
    }

    /// Carries out `piste release`. The tables' changes are all in the trail by now, so the source
    /// may stop logging them.
    async fn release(&mut self, masks: &str) -> Result<()> {
        let masks: Masks = masks.parse().map_err(Error::config)?;
        let recorder = &mut self.recorder;
        recorder.record_progress()?;
        recorder.write_tables(record_for_release(recorder.config, recorder.state(), &masks)?)?;
        follow(recorder, &mut self.loads).await?;
        recorder.disable_unused_capture().await?;
        self.discovery.schedule_now();
        Ok(())
    }

    fn begin_due_loads(&mut self) -> Result<()> {
        let Recorder { source, writer, .. } = &mut self.recorder;
        self.loads.begin_due(writer, || source.loader())
    }

    async fn handle_load_message(&mut self, message: LoadMessage) -> Result<()> {
        if let Some(failure) = self.loads.handle(message, &mut self.recorder.writer)? {
            self.add_barrier(Waiter::FailedLoad(failure)).await?;
        }
        self.begin_due_loads()
    }

    /// Records and confirms the position, takes up new requests, and reports. While the disk is
    /// nearly full, it does not return.
    async fn do_housekeeping(&mut self) -> Result<()> {
        self.recorder.record_progress()?;
        self.wait_for_store_if_due().await?;
        if self.recorder.confirm().await? == Confirmed::AllButOwnWrite {
            self.confirming_has_written = true;
        }
        self.take_up_new_requests().await?;
        self.findings.report(&self.recorder, &self.loads);
        self.wait_for_disk_space().await?;
        self.housekeeping_due = Instant::now() + HOUSEKEEPING_INTERVAL;
        Ok(())
    }

    async fn wait_for_store_if_due(&mut self) -> Result<()> {
        if self.recorder.source.awaits_confirmation() {
            // During an outage this ends the connection, and the next reads on without confirming.
            self.recorder.store_all().await?;
        } else if self.store_wait_due.is_some_and(|due| due <= Instant::now()) {
            // If the store is slow or down, less is confirmed.
            let _ = timeout(MAX_STORE_WAIT, self.recorder.store_all()).await;
        } else {
            return Ok(());
        }
        self.store_wait_due = Some(Instant::now() + STORE_WAIT_INTERVAL);
        Ok(())
    }

    async fn do_housekeeping_if_due(&mut self) -> Result<()> {
        if Instant::now() >= self.housekeeping_due || self.recorder.source.awaits_confirmation() {
            self.do_housekeeping().await?;
        }
        Ok(())
    }

    async fn take_up_new_requests(&mut self) -> Result<()> {
        let requests = self.recorder.requests()?;
        let on_disk = requests.iter().map(|request| request.id).collect();
        let seen_before = std::mem::replace(&mut self.seen_requests, on_disk);
        for request in requests {
            if seen_before.contains(&request.id) {
                continue;
            }
            match request.action {
                RequestKind::Reload { .. } => self.discovery.schedule_now(),
                kind => self.add_barrier(Waiter::Request { id: request.id, kind }).await?,
            }
        }
        Ok(())
    }

    async fn wait_for_disk_space(&mut self) -> Result<()> {
        let mut has_paused = false;
        while let Some(shortage) = disk_space::shortage(&mut self.recorder)? {
            self.recorder.source.pause();
            has_paused = true;
            self.recorder.stall(shortage)?;
            self.findings.report(&self.recorder, &self.loads);
            sleep(HOUSEKEEPING_INTERVAL).await;
        }
        if has_paused {
            follow(&mut self.recorder, &mut self.loads).await?;
        }
        Ok(())
    }

    /// The longest that the next read of the source may be put off.
    fn pause_length(&self, backlog: Backlog) -> Duration {
        let poll_delay = self.recorder.config.poll_delay;
        match backlog {
            Backlog::Remaining if self.loads.are_done() => Duration::ZERO,
            Backlog::Remaining => LOAD_TIME_SLICE,
            Backlog::CaughtUp if self.has_work_under_way() || self.recorder.worker.once => {
                poll_delay.clamp(MIN_POLL, EAGER_POLL)
            }
            Backlog::CaughtUp => poll_delay.max(MIN_POLL),
        }
    }

    /// Writes the loads' rows until the next read is due, or until an idle source or table
    /// discovery has something new.
    async fn pause_between_reads(&mut self, backlog: Backlog) -> Result<()> {
        let pause = self.pause_length(backlog);
        self.do_housekeeping_if_due().await?;
        let deadline = Instant::now() + pause;
        // However short the pause, loads get a turn in it.
        let mut has_time_left = !pause.is_zero();
        while has_time_left {
            if self.discovery.is_due() && self.loads.are_done() {
                break;
            }
            tokio::select! {
                biased;
                message = self.loads.next_message() => self.handle_load_message(message?).await?,
                () = self.recorder.source.wait(), if backlog == Backlog::CaughtUp => break,
                () = self.discovery.wait_for_listing() => break,
                () = sleep_until(deadline.min(self.housekeeping_due)) => {}
            }
            self.do_housekeeping_if_due().await?;
            has_time_left = Instant::now() < deadline;
        }
        self.recorder.sync()
    }
}

impl<S: Source> Drop for CaptureSession<'_, S> {
    /// On a signal, publishes how far the source was read, so that it need not be read again.
    fn drop(&mut self) {
        if self.recorder.worker.is_stopping()
            && !self.recorder.writer.is_open()
            && let Err(error) = self.recorder.record_progress()
        {
            tracing::warn!("{error}");
        }
    }
}
