//! One connection's worth of applying: decides when to read, to stage and to commit.

mod recover;

use std::sync::Arc;
use std::time::Duration;

use piste_connector::Target;
use piste_home::{BatchMode, Request, RequestKind};
use piste_model::{Checkpoint, Error, Result, Seq, TableDef, TableState};
use piste_ops::{Phase, clean_trail};
use piste_trail::{CaptureState, End};
use tokio::time::{Instant, sleep, sleep_until};

use crate::courier::{Courier, Job};
use crate::lane::Lane;
use crate::owner::Owner;
use crate::resume::resume;
use crate::setback::Setback;
use crate::wake::Wake;
use crate::{Context, Cycle, Limits, Planner, requests};

const CLEANUP_INTERVAL: Duration = Duration::from_secs(1);
/// How often an idle apply looks whether its target was put back to an earlier state.
const TARGET_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// While tables catch up, their lane and the main reading take turns of this length.
const LANE_TURN: Duration = Duration::from_secs(2);
const MAIN_TURN: Duration = Duration::from_secs(1);

pub(crate) async fn run<T: Target>(
    context: &Context<'_>,
    target: &Arc<T>,
    epoch: &mut Option<u64>,
) -> Result<()> {
    let Some(first_end) = wait_for_trail(context).await? else { return Ok(()) };
    let mut owner = Owner::new(context, target, epoch, first_end.trail).await?;
    let (config, wake) = (
        context.config,
        Wake::watch(
            context.machine(),
            &[
                context.trail.directory(),
                &context.worker.home.open_requests(context.worker.process)?,
            ],
        ),
    );
    let (mut courier, mut lanes_turn) = (Courier::new(context, target), true);
    tracing::info!("applying after sequence number {}", owner.checkpoint().seq);
    context.worker.reporter.starts_at(owner.checkpoint().point.clone());
    loop {
        let end = context.trail.end()?.filter(|end| end.trail == first_end.trail);
        let end = end.ok_or_else(|| Error::data("the trail was removed or replaced"))?;
        let state = context.trail.state(&end)?;
        report(context, &state)?;
        let whole = resume(context, &end, &state, owner.checkpoint().clone())?;
        owner.pass(&whole)?;
        courier.journal.order = courier.journal.order.max(whole.order);
        let catching_up = Lane::open(&whole);
        let turn = catching_up.is_some().then_some(if lanes_turn { LANE_TURN } else { MAIN_TURN });
        let (lane, checkpoint) = catching_up
            .filter(|_| lanes_turn)
            .map_or((None, whole), |(lane, view)| (Some(lane), view));
        let takes = |table: &TableDef| {
            config.mapping.excluded_by(&table.name).is_none()
                && lane.as_ref().is_none_or(|lane| lane.tables.contains(&table.id))
        };
        let limits = Limits {
            read_bytes: config.read_bytes,
            one_transaction: config.batch_mode == BatchMode::Transactions,
            transaction_bytes: config.max_transaction_bytes,
            load_bytes: config.flush_bytes.max(T::MIN_LOAD_BYTES),
            last: lane.as_ref().map_or(Seq::MAX, |lane| lane.last),
            takes: &takes,
            skip_applies: &config.skip_applies,
            staging: config.staging,
        };
        let mut session = Session {
            context,
            owner: &mut owner,
            courier: &mut courier,
            planner: Planner::new(&context.trail, end, checkpoint, limits)?,
            lane: lane.as_ref(),
            turn_ends: turn.map(|turn| Instant::now() + turn),
            gathering_since: None,
            cleanup_due: Instant::now(),
            target_check_due: Instant::now() + TARGET_CHECK_INTERVAL,
        };
        match session.run(&wake).await {
            Ok(Ending::Done) => break,
            Ok(Ending::TurnOver) => lanes_turn = lane.is_none(),
            Err(setback) => session.recover(setback).await?,
        }
    }
    owner.sweep().await?;
    let suspended =
        owner.checkpoint().suspended().map(|(_, suspension)| Error::data(&suspension.reason));
    Error::all(suspended)
}

fn report(context: &Context<'_>, state: &CaptureState) -> Result<()> {
    let tables: Vec<_> =
        state.tables.values().map(|table| table.definition.table.clone()).collect();
    if !tables.is_empty() {
        context.worker.reporter.set_findings(Vec::new(), context.routes.idle(&tables)?);
    }
    Ok(())
}

async fn wait_for_trail(context: &Context<'_>) -> Result<Option<End>> {
    loop {
        if let Some(end) = context.trail.end()? {
            return Ok(Some(end));
        }
        let message =
            format!("capture {} has not written a trail yet", context.config.capture_name);
        if context.worker.reporter.set_phase(Phase::Starting, Some(message.clone())) {
            tracing::info!("{message}");
        }
        if context.worker.once {
            return Ok(None);
        }
        sleep(Duration::from_millis(200)).await;
    }
}

enum Ending {
    /// `--once` has done all.
    Done,
    /// All is committed, and the next reading starts from the checkpoint.
    TurnOver,
}

pub(crate) struct Session<'s, 'a, T: Target> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) owner: &'s mut Owner<'a, T>,
    pub(crate) courier: &'s mut Courier<'a, T>,
    pub(crate) planner: Planner<'s>,
    lane: Option<&'s Lane>,
    turn_ends: Option<Instant>,
    gathering_since: Option<Instant>,
    cleanup_due: Instant,
    target_check_due: Instant,
}

impl<T: Target> Session<'_, '_, T> {
    async fn run(&mut self, wake: &Wake) -> Result<Ending, Setback> {
        self.context.worker.reporter.set_phase(Phase::Running, None);
        let mut within_transaction = false;
        loop {
            // Reading has no other await at which a signal could stop it.
            tokio::task::yield_now().await;
            if !within_transaction && self.chores().await? {
                return Ok(Ending::TurnOver);
            }
            let cycle = self.planner.cycle()?;
            within_transaction = cycle == Cycle::Part;
            match cycle {
                Cycle::Part => self.send(true).await.map(drop)?,
                Cycle::Tables(seq, tables) => {
                    self.finish().await?;
                    self.define(seq, &tables).await?;
                    report(self.context, self.planner.reader().state())?;
                    // A reload may be the way out for a suspended table.
                    if self.planner.checkpoint.suspended().next().is_some() {
                        return Ok(Ending::TurnOver);
                    }
                }
                Cycle::More if self.is_full() => self.flush().await?,
                Cycle::More => {}
                Cycle::AtEnd if self.turn_ends.is_some() => {
                    return self.finish().await.map(|()| Ending::TurnOver);
                }
                Cycle::AtEnd if self.context.worker.once && self.unconstrained().is_none() => {
                    self.finish().await?;
                    self.cleanup_due = Instant::now();
                    return Ok(if self.chores().await? { Ending::TurnOver } else { Ending::Done });
                }
                Cycle::AtEnd => self.rest(wake).await?,
            }
            if !within_transaction && self.turn_ends.is_some_and(|end| Instant::now() >= end) {
                return self.finish().await.map(|()| Ending::TurnOver);
            }
        }
    }

    /// Runs between transactions. True if a request has changed the checkpoint.
    async fn chores(&mut self) -> Result<bool, Setback> {
        while let Some(table) = self.unconstrained().filter(|_| !self.planner.is_at_definition()) {
            self.finish().await?;
            self.constrain(&table).await?;
        }
        let Context { worker, config, trail, .. } = self.context;
        if Instant::now() >= self.cleanup_due {
            self.cleanup_due = Instant::now() + CLEANUP_INTERVAL;
            if let Err(error) = clean_trail(&worker.home, &config.capture_name, trail) {
                self.cleanup_due += 60 * CLEANUP_INTERVAL;
                tracing::warn!("no trail file was deleted: {error}");
            }
        }
        let is_due = |request: &Request| !matches!(&request.action, RequestKind::Repair(repair) if repair.as_of > self.planner.checkpoint.seq);
        let request = worker
            .home
            .requests(worker.process)?
            .into_iter()
            .find(is_due)
            .filter(|_| self.lane.is_none());
        let Some(request) = request else { return Ok(false) };
        self.finish().await?;
        self.owner.claim().await?;
        if self.planner.checkpoint.request.replace(request.id) != Some(request.id) {
            self.carry_out_request(&request.action).await?;
        }
        Ok(worker.home.discard_request(worker.process, request.id).map(|()| true)?)
    }

    async fn carry_out_request(&mut self, wish: &RequestKind) -> Result<(), Setback> {
        let (context, end) = (self.context, self.planner.end());
        match wish {
            RequestKind::Resume { tables } => {
                requests::resume_tables(&mut self.planner.checkpoint, tables)?
            }
            RequestKind::Reset { from } => {
                if let Err(refusal) =
                    requests::reset(&context.trail, &end, &mut self.planner.checkpoint, from)
                {
                    tracing::error!("the reset was not carried out: {refusal}");
                }
            }
            RequestKind::Repair(repair) => {
                let live =
                    matches!(self.planner.checkpoint.state(repair.table), TableState::Live { .. });
                let source = self
                    .planner
                    .reader()
                    .table(repair.table)
                    .filter(|table| live && table.version == repair.version);
                if let Some(route) =
                    source.map(|table| context.routes.of(table)).transpose()?.flatten()
                {
                    let [write, delete] = requests::repair_rows(
                        context,
                        &end,
                        &self.planner.checkpoint,
                        &route,
                        repair,
                    )?;
                    self.courier
                        .shapes
                        .learn(self.courier.target.as_ref(), &[&route.table])
                        .await?;
                    self.owner.open(&[route.table.clone(), route.projection.table.clone()]).await?;
                    let steps = self.courier.repair_steps(&route, write, delete).await?;
                    self.courier.repairing = true;
                    let written = self.write_now(steps).await;
                    self.courier.repairing = false;
                    written?;
                }
            }
            RequestKind::Reload { .. } | RequestKind::Release { .. } | RequestKind::CatchUp => {}
        }
        self.store().await
    }

    fn is_full(&self) -> bool {
        let config = self.context.config;
        self.owner.is_open()
            || config.batch_mode == BatchMode::Transactions
            || self.planner.batch().bytes >= config.flush_bytes
    }

    /// At the end of the trail: commits what is due, or waits for something to happen.
    async fn rest(&mut self, wake: &Wake) -> Result<(), Setback> {
        let (config, batch, now) = (self.context.config, self.planner.batch(), Instant::now());
        let due = match batch.is_empty() || !batch.loads.is_empty() || self.context.overdue.get() {
            true => now,
            false => *self.gathering_since.get_or_insert(now) + config.flush_interval,
        };
        // While a commit runs, a batch that is not full keeps gathering.
        if (due <= now && !self.owner.is_committing())
            || (self.is_full() && !batch.is_empty())
            || self.owner.is_open()
        {
            self.flush().await?;
        }
        let committing = self.owner.is_committing();
        if !committing && !T::IS_METERED && Instant::now() >= self.target_check_due {
            self.check_target().await?;
        }
        let look_again = Instant::now() + config.poll_delay;
        let waiting = !committing && self.gathering_since.is_some();
        tokio::select! {
            biased;
            outcome = self.settle(), if committing => outcome?,
            () = wake.changed() => {}
            () = sleep_until(if waiting { look_again.min(due) } else { look_again }) => {}
        }
        Ok(self.planner.refresh()?)
    }

    /// Each commit makes this check too. Without it, a restore would show only at the next change.
    async fn check_target(&mut self) -> Result<()> {
        self.target_check_due = Instant::now() + TARGET_CHECK_INTERVAL;
        if self.courier.target.is_at(self.owner.fence()).await? {
            return Ok(());
        }
        Err(Error::transient("the target's checkpoint is no longer the one that this apply wrote"))
    }

    async fn settle(&mut self) -> Result<(), Setback> {
        if self.owner.is_committing() {
            self.owner.settle().await?;
            self.context.overdue.set(false);
        }
        Ok(())
    }

    /// Hands the batch to the target. Returns the writes that can wait for the commit.
    async fn send(&mut self, unfinished: bool) -> Result<Vec<Job<T>>, Setback> {
        let batch = self.planner.take_batch();
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        self.context.overdue.set(true);
        self.owner.claim().await?;
        let ahead = if unfinished && !self.owner.is_open() {
            self.planner.tables_ahead()?
        } else {
            Vec::new()
        };
        let routes = self.context.routes.all(batch.tables().chain(&ahead))?;
        let at_once = unfinished
            || self.owner.is_open()
            || routes.iter().any(|route| self.courier.must_ask(route));
        if at_once || routes.iter().any(|route| self.courier.shapes.lacks(&route.table)) {
            self.settle().await?;
            self.courier
                .shapes
                .learn(
                    self.courier.target.as_ref(),
                    &routes.iter().map(|route| &route.table).collect::<Vec<_>>(),
                )
                .await?;
        }
        if at_once {
            self.owner
                .open(
                    &routes
                        .iter()
                        .flat_map(|route| [route.table.clone(), route.projection.table.clone()])
                        .collect::<Vec<_>>(),
                )
                .await?;
            let steps = self.courier.steps(batch).await?;
            return self.write_now(steps).await.map(|()| Vec::new());
        }
        let mut judged = Vec::new();
        for step in self.courier.steps(batch).await? {
            judged.extend(self.courier.judge(step).await?);
        }
        self.courier.stage(judged).await
    }

    /// Within the open transaction, so that each step is judged by what those before it have done.
    async fn write_now(&mut self, steps: Vec<crate::steps::Step>) -> Result<(), Setback> {
        for step in steps {
            let judged = self.courier.judge(step).await?;
            for job in self.courier.stage(judged).await? {
                job.run(self.courier.target).await?;
            }
        }
        match self.courier.stage_exceptions().await? {
            Some(job) => job.run(self.courier.target).await,
            None => Ok(()),
        }
    }

    /// The checkpoint as the target is to store it.
    fn whole_checkpoint(&self) -> Checkpoint {
        let own = &self.planner.checkpoint;
        let whole = self.lane.map_or_else(|| own.clone(), |lane| lane.whole(own));
        Checkpoint { order: self.courier.journal.order, ..whole }
    }

    /// Stages what has gathered and starts to commit it.
    pub(crate) async fn flush(&mut self) -> Result<(), Setback> {
        self.gathering_since = None;
        let sent = self.send(false).await;
        // Even if staging failed, the batch before it is to arrive.
        self.settle().await?;
        let mut jobs = sent?;
        jobs.extend(self.courier.stage_exceptions().await?);
        let receipt = std::mem::take(&mut self.courier.receipt);
        receipt.conflicted.iter().for_each(|&table| self.planner.checkpoint.mark_inexact(table));
        if jobs.is_empty() && !self.owner.is_open() && receipt.conflicted.is_empty() {
            self.context.overdue.set(false);
            self.owner.pass(&self.whole_checkpoint())?;
        } else {
            self.owner.begin_commit(self.whole_checkpoint(), jobs, receipt);
        }
        Ok(())
    }

    async fn finish(&mut self) -> Result<(), Setback> {
        self.flush().await?;
        self.settle().await
    }

    /// Commits the checkpoint as it is, with the exceptions so far.
    pub(crate) async fn store(&mut self) -> Result<(), Setback> {
        self.owner.claim().await?;
        let job = self.courier.stage_exceptions().await?;
        self.owner.store(self.whole_checkpoint(), job).await
    }

    /// Commits only how far the DDL under way has come. Tables' states change with the whole record.
    pub(crate) async fn store_progress(&mut self) -> Result<(), Setback> {
        self.owner
            .store(
                Checkpoint {
                    ddl: self.planner.checkpoint.ddl.clone(),
                    ..self.owner.checkpoint().clone()
                },
                None,
            )
            .await
    }
}
