//! Takes a batch to the target: it has it transformed, applies the policies, and prepares the writes.
//!
//! A batch is usually prepared while the one before it commits. If it needs lookups or trials,
//! or is a part of a large transaction, its transaction is opened first and each step is written at
//! once.

mod binding;
mod steps;
mod trials;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use piste_connector::{
    Action, Connection, PreparedWrite, Preparer, Target, TargetDialect, Write, WriteBatch,
};
use piste_home::Policy;
use piste_model::{Checkpoint, Destination, LoadKey, Loading, Moment, Result, TableDef, TableId};
use piste_netchange::NetRows;
use uuid::Uuid;

use super::commit::Commit;
use super::commit_queue::CommitNotes;
use super::committer::Committer;
use super::exceptions::{Exception, exception_rows};
use super::job::{Conflicts, CountCheck, Job, action_for};
use super::parallel::run_jobs;
use super::refused_commit::{WrittenTables, tables_of};
use super::statistics::{CommitStatistics, RowsWritten};
use crate::bindings::Bindings;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::batch::{Batch, LoadAction, SourceCommits};
use crate::retry::RetryState;
use crate::transform::route::Route;
use crate::transform::stamp::stamps_at;
use crate::transform::step::{Step, StepKind};
use crate::transform::transfer::TransferPolicy;
use crate::transform::transformer::RepairRows;

const PARALLEL_UPLOADS: usize = 8;

/// Writes batches for as long as one connection lasts.
pub(crate) struct BatchWriter<'a, T: Target> {
    context: &'a Context<'a>,
    committer: Committer<'a, T>,
    preparer: Preparer<T>,
    retry: &'a mut RetryState,
    bindings: Bindings,
    /// The last order number that a staging row was given.
    last_order: i64,
    /// The target's checkpoint is to get the next source position, even if no row comes with it.
    stores_next_point: bool,
    /// These four are about the batch that is committed next.
    commits: SourceCommits,
    statistics: CommitStatistics,
    exceptions: Vec<Exception>,
    /// The tables that its transaction has written already.
    written_tables: WrittenTables,
}

impl<'a, T: Target> BatchWriter<'a, T> {
    pub(crate) async fn new(
        context: &'a Context<'a>,
        connection: Connection<T>,
        trail: Uuid,
        epoch: &'a mut Option<u64>,
        retry: &'a mut RetryState,
    ) -> Result<Self> {
        Ok(Self {
            context,
            preparer: connection.preparer(),
            committer: Committer::new(context, connection, trail, epoch).await?,
            retry,
            bindings: Bindings::default(),
            last_order: 0,
            stores_next_point: false,
            commits: SourceCommits::default(),
            statistics: CommitStatistics::default(),
            exceptions: Vec::new(),
            written_tables: WrittenTables::new(),
        })
    }

    pub(crate) fn committer(&mut self) -> &mut Committer<'a, T> {
        &mut self.committer
    }

    pub(crate) fn preparer(&self) -> &Preparer<T> {
        &self.preparer
    }

    pub(crate) fn retry_state(&mut self) -> &mut RetryState {
        self.retry
    }

    /// Has the table described again before it is next written.
    pub(crate) fn forget_binding(&mut self, table: TableId) {
        self.bindings.forget(table);
    }

    /// Adds a row to the exceptions table, with the next commit.
    pub(crate) fn log_exception(&mut self, exception: Exception) {
        self.exceptions.push(exception);
    }

    /// The tables in which some row of the prepared batch does not simply go in.
    pub(crate) fn inexact_tables(&self) -> impl Iterator<Item = TableId> {
        self.statistics.inexact_tables.iter().copied()
    }

    /// Has the next source position committed to the target. After DDL, that is the end of its
    /// transaction.
    pub(crate) fn store_next_point(&mut self) {
        self.stores_next_point = true;
    }

    /// Takes the checkpoint from which the next batch is read.
    pub(crate) fn start_at(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.last_order = self.last_order.max(checkpoint.last_staging_order);
        self.committer.advance_locally(checkpoint.clone())
    }

    /// The checkpoint with the last order number, which never goes back.
    fn with_last_order(&self, checkpoint: Checkpoint) -> Checkpoint {
        let last_staging_order = self.last_order.max(checkpoint.last_staging_order);
        Checkpoint { last_staging_order, ..checkpoint }
    }

    /// Writes a part of a large transaction, whose other parts change the `later` tables.
    pub(crate) async fn write_part(
        &mut self,
        part: Batch,
        later: &[Arc<TableDef>],
    ) -> Result<(), BatchFailure> {
        if part.is_empty() {
            return Ok(());
        }
        let routes = self.context.routes.all(part.tables().chain(later));
        self.open(&routes).await?;
        self.commits = part.commits;
        // The lookups for a table's changes must see the rows of its load.
        let (scratch_changes, loads) = (part.loads.into_iter())
            .partition(|(_, action)| matches!(action, LoadAction::ChangeScratch(_)));
        for actions in [loads, scratch_changes] {
            let steps = self.load_steps(actions).await?;
            self.write_at_once(steps, CountCheck::Strict).await?;
        }
        let steps = self.change_steps(part.changed, part.changes).await?;
        self.write_at_once(steps, CountCheck::Strict).await
    }

    /// Gets a batch ready for [`Self::start_commit`]. Returns the writes that are still to run.
    pub(crate) async fn prepare_batch(
        &mut self,
        batch: Batch,
    ) -> Result<Vec<Job<T>>, BatchFailure> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let routes = self.context.routes.all(batch.tables());
        let needs_transaction =
            |route: &Arc<Route>| route.needs_lookups() || self.needs_earlier_steps(route);
        if self.committer.is_open() || routes.iter().any(needs_transaction) {
            self.write_part(batch, &[]).await?;
            return Ok(Vec::new());
        }
        self.committer.claim().await?;
        self.bind(&routes).await?;
        self.commits = batch.commits;
        let mut steps = self.load_steps(batch.loads).await?;
        steps.extend(self.change_steps(batch.changed, batch.changes).await?);
        let mut to_write = Vec::new();
        for step in steps {
            to_write.extend(self.apply_policies(step).await?);
        }
        self.prepare_steps(to_write, CountCheck::Strict).await
    }

    /// Writes the rows in a transaction, which the next commit ends.
    pub(crate) async fn write_repair(
        &mut self,
        route: &Arc<Route>,
        mut rows: RepairRows,
        moment: &Moment,
    ) -> Result<(), BatchFailure> {
        self.open(std::slice::from_ref(route)).await?;
        if route.table.meta_columns().next().is_some() {
            self.commits = SourceCommits::at(moment);
            rows.write = rows.write.numbered(moment.seq);
            rows.delete = rows.delete.numbered(moment.seq);
        }
        let steps = self.transformer().repair_steps(route, rows).await?;
        self.write_at_once(steps, CountCheck::Off).await
    }

    /// Commits that the source has dropped a table which keeps its past, as the first step of
    /// that DDL.
    pub(crate) async fn commit_removal(
        &mut self,
        route: &Arc<Route>,
        moment: &Moment,
    ) -> Result<(), BatchFailure> {
        self.open(std::slice::from_ref(route)).await?;
        self.commits = SourceCommits::at(moment);
        let steps = self.transformer().removal_steps(route, moment.seq).await?;
        self.write_steps(steps, CountCheck::Strict).await?;
        self.forget_binding(route.table.id);
        self.commit_ddl_progress(route.table.id, 0).await
    }

    /// The write that publishes a table's load. It may run on either of the apply's connections.
    pub(crate) async fn prepare_publishing(
        &mut self,
        route: &Arc<Route>,
        load: &Loading,
    ) -> Result<Job<T>, BatchFailure> {
        let now = self.context.machine().now();
        let step = match load.reconciliation() {
            Some(reconciliation) => Step {
                stamps: Box::new(stamps_at(&route.table, &reconciliation.end, now)),
                ..Step::without_rows(route, StepKind::Reconcile(load.option))
            },
            None if load.key == LoadKey::Dropped => Step::without_rows(route, StepKind::BuildKey),
            None => Step::without_rows(route, StepKind::Publish(load.option)),
        };
        let (write, _) = self.prepare_step(&step).await?;
        if step.kind == StepKind::BuildKey {
            self.forget_binding(route.table.id);
        }
        Ok(Job::Step { write, step, count_check: CountCheck::Off })
    }

    /// The write that deletes these keys from a table's scratch table, if that is needed.
    pub(crate) async fn prepare_scratch_deletes(
        &mut self,
        route: &Arc<Route>,
        keys: Vec<NetRows>,
    ) -> Result<Option<Job<T>>, BatchFailure> {
        if keys.is_empty() {
            return Ok(None);
        }
        let step = Step { chunks: keys, ..Step::without_rows(route, StepKind::ChangeScratch) };
        let (write, _) = self.prepare_step(&step).await?;
        Ok(Some(Job::Step { write, step, count_check: CountCheck::Off }))
    }

    /// Starts to commit the prepared batch. If there is nothing to write, the target is left alone.
    pub(crate) async fn start_commit(
        &mut self,
        mut jobs: Vec<Job<T>>,
        checkpoint: Checkpoint,
    ) -> Result<(), BatchFailure> {
        jobs.extend(self.prepare_exceptions().await?);
        let connections = self.retry.load_writers(self.context.config.load_writers);
        self.committer.await_turn(&jobs, connections).await?;
        let checkpoint = self.with_last_order(checkpoint);
        let statistics = std::mem::take(&mut self.statistics);
        let hints = self.retry.take_used_hints(&statistics.tables, &statistics.inexact_tables);
        let tables_at_once = self.tables_at_once();
        self.retry.end_try();
        let has_moved = checkpoint.position() != self.committer.checkpoint().position();
        let must_store_point = self.stores_next_point && has_moved;
        if has_moved {
            self.stores_next_point = false;
        }
        let has_work =
            !jobs.is_empty() || self.committer.is_open() || !statistics.inexact_tables.is_empty();
        if !has_work && !must_store_point {
            return Ok(self.committer.advance_locally(checkpoint)?);
        }
        let commit = Commit { tables_at_once, ..self.commit_of(checkpoint, jobs) };
        self.committer.start_commit(commit, CommitNotes { statistics, hints }).await
    }

    /// The commit of what is written so far, and of these jobs. It writes one table at a time.
    fn commit_of(&mut self, checkpoint: Checkpoint, jobs: Vec<Job<T>>) -> Commit<T> {
        let mut tables = std::mem::take(&mut self.written_tables);
        tables.extend(tables_of(&jobs));
        Commit { checkpoint, jobs, tables, tables_at_once: 1 }
    }

    fn tables_at_once(&self) -> usize {
        self.retry.tables_at_once(self.context.config.parallel_statements)
    }

    /// Commits this checkpoint, with the exceptions so far and what the open transaction has written.
    ///
    /// It fails if another copy of the apply has taken over, so call it before any DDL too.
    pub(crate) async fn commit_checkpoint(
        &mut self,
        checkpoint: Checkpoint,
    ) -> Result<(), BatchFailure> {
        self.committer.claim().await?;
        let jobs = Vec::from_iter(self.prepare_exceptions().await?);
        let checkpoint = self.with_last_order(checkpoint);
        let commit = self.commit_of(checkpoint, jobs);
        self.committer.commit(commit).await
    }

    /// Commits only how many steps of a table's DDL are done.
    pub(crate) async fn commit_ddl_progress(
        &mut self,
        table: TableId,
        steps_done: usize,
    ) -> Result<(), BatchFailure> {
        let mut checkpoint = self.committer.checkpoint().clone();
        checkpoint.ddl_steps_done.insert(table, steps_done);
        let commit = self.commit_of(checkpoint, Vec::new());
        self.committer.commit(commit).await
    }

    /// Commits a write that stands for a step of DDL, and how many steps are done with it, if
    /// those are counted.
    pub(crate) async fn commit_ddl_write(
        &mut self,
        route: &Arc<Route>,
        write: Write,
        steps_done: Option<usize>,
    ) -> Result<(), BatchFailure> {
        let write = self.preparer.prepare(write).await;
        let write =
            write.map_err(|error| BatchFailure::in_table(route, error).without_skipping())?;
        let step = Step::without_rows(route, StepKind::Empty(Destination::Table));
        let job = Job::Step { write, step, count_check: CountCheck::Off };
        let mut checkpoint = self.committer.checkpoint().clone();
        checkpoint.ddl_steps_done.extend(steps_done.map(|steps| (route.table.id, steps)));
        let commit = self.commit_of(checkpoint, vec![job]);
        let outcome = self.committer.commit(commit).await;
        outcome.map_err(BatchFailure::without_skipping)
    }

    /// Ends all that is under way after a failure. Returns the failure to act on: that of the
    /// running commit if it fails too, since that batch comes first.
    pub(crate) async fn abandon_batch(&mut self, failure: BatchFailure) -> BatchFailure {
        let failure = match self.committer.await_commit().await {
            Ok(()) => failure,
            Err(earlier_failure) => earlier_failure,
        };
        let notes = self.committer.take_failure_notes();
        self.retry.restore(notes.hints);
        if notes.was_beside_others {
            self.retry.pause_early_writes();
        }
        self.statistics = CommitStatistics::default();
        self.exceptions.clear();
        self.written_tables.clear();
        if !matches!(failure, BatchFailure::Fatal(_))
            && let Err(error) = self.committer.rollback().await
        {
            return error.into();
        }
        failure
    }

    /// Opens a transaction for these tables, unless one is open.
    async fn open(&mut self, routes: &[Arc<Route>]) -> Result<(), BatchFailure> {
        self.committer.claim().await?;
        self.bind(routes).await?;
        let mut tables = Vec::new();
        for route in routes {
            // Formulas are computed from the projection's columns.
            tables.extend([route.table.clone(), route.projection.table.clone()]);
        }
        self.committer.open(&tables).await?;
        Ok(())
    }

    fn transfer(&self) -> TransferPolicy<'_> {
        TransferPolicy::new::<T>(self.context.config, self.retry.bulk_pause())
    }

    /// Whether the table's steps are looked up or tried, once those before them are written.
    fn needs_earlier_steps(&self, route: &Route) -> bool {
        let table = route.table.id;
        self.retry.looks_up_first(table) || self.retry.has_trials_in_place(table)
    }

    /// Writes in the open transaction, so that each step's lookups see what those before it have done.
    async fn write_at_once(
        &mut self,
        steps: Vec<Step>,
        check: CountCheck,
    ) -> Result<(), BatchFailure> {
        let mut waiting = Vec::new();
        for step in steps {
            if self.needs_earlier_steps(&step.route) {
                self.write_steps(std::mem::take(&mut waiting), check).await?;
            }
            if self.retry.has_trials_in_place(step.route.table.id) {
                self.write_after_trials(step, check).await?;
            } else {
                waiting.extend(self.apply_policies(step).await?);
            }
        }
        self.write_steps(waiting, check).await?;
        if let Some(job) = self.prepare_exceptions().await? {
            job.run(self.committer.open_transaction()?).await?;
        }
        Ok(())
    }

    async fn write_steps(
        &mut self,
        steps: Vec<Step>,
        check: CountCheck,
    ) -> Result<(), BatchFailure> {
        self.written_tables
            .extend(steps.iter().map(|step| (step.route.table.id, step.route.clone())));
        let jobs = self.prepare_steps(steps, check).await?;
        run_jobs(self.committer.open_transaction()?, &jobs, self.tables_at_once()).await
    }

    /// Encodes and uploads the steps' rows, several at a time. Changes no table.
    async fn prepare_steps(
        &mut self,
        steps: Vec<Step>,
        check: CountCheck,
    ) -> Result<Vec<Job<T>>, BatchFailure> {
        let preparing = stream::iter(&steps).map(|step| self.prepare_step(step));
        let prepared: Vec<_> = preparing.buffered(PARALLEL_UPLOADS).try_collect().await?;
        let allows_duplicates = self.context.config.policies.insert_conflict == Policy::Duplicate;
        let mut jobs = Vec::new();
        for (step, (write, inline_reason)) in steps.into_iter().zip(prepared) {
            if step.rows() > 0 {
                let table = step.route.name().to_string();
                let rows = step.rows() as u64;
                self.statistics.writes.push(RowsWritten { table, rows, inline_reason });
            }
            let may_hold_duplicates =
                allows_duplicates && self.retry.looks_up_first(step.route.table.id);
            let count_check = if may_hold_duplicates { CountCheck::Off } else { check };
            jobs.push(Job::Step { write, step, count_check });
        }
        Ok(jobs)
    }

    /// Encodes and uploads one step's rows. If they travel as inline values, it gives the reason.
    async fn prepare_step(
        &self,
        step: &Step,
    ) -> Result<(PreparedWrite<T>, Option<String>), BatchFailure> {
        let write = self.write_for(step)?;
        let inline_reason =
            write.action.rows().and_then(|rows| self.transfer().inline_reason(rows));
        let inline_reason = inline_reason.map(str::to_owned);
        let prepared = self.preparer.prepare(write).await;
        let prepared = prepared.map_err(|error| BatchFailure::in_transfer(&step.route, error))?;
        Ok((prepared, inline_reason))
    }

    fn write_for(&self, step: &Step) -> Result<Write, BatchFailure> {
        let has_conflicts = self.retry.looks_up_first(step.route.table.id);
        let conflicts = if has_conflicts { Conflicts::Seen } else { Conflicts::NoneSeen };
        let mut binding = self.binding(&step.route)?;
        if step.kind == StepKind::ChangeScratch {
            binding = Arc::new(self.preparer.dialect().scratch_binding(&binding));
        }
        let action = action_for(step, &binding, conflicts, self.transfer());
        Ok(Write { binding, action })
    }

    /// The write that logs the exceptions so far, if there are any.
    async fn prepare_exceptions(&mut self) -> Result<Option<Job<T>>, BatchFailure> {
        if self.exceptions.is_empty() {
            return Ok(None);
        }
        let binding = self.bind_exceptions_table().await?;
        let table = binding.table.clone();
        let exceptions = std::mem::take(&mut self.exceptions);
        let now = self.context.machine().now();
        let rows = exception_rows(&table, exceptions, self.context.config.id, &self.commits, now);
        let rows = self.transfer().apply_to(WriteBatch::plain(&table, vec![rows]));
        let write = Write { binding, action: Action::Append(Destination::Table, rows) };
        Ok(Some(Job::Exceptions(self.preparer.prepare(write).await?)))
    }
}
