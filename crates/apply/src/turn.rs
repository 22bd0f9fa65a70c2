//! Decides when to read, when to commit and when to wait.

use std::sync::Arc;
use std::time::Duration;

use piste_connector::Target;
use piste_home::{BatchMode, RequestKind};
use piste_model::{Result, Seq, TableDef};
use piste_ops::{Phase, clean_trail};
use piste_trail::Tables;
use tokio::time::{Instant, sleep_until};

use crate::context::Context;
use crate::failure::BatchFailure;
use crate::publisher::{Publisher, wait_for_publishing};
use crate::read::batch_reader::{BatchReader, CycleEnd};
use crate::requests;
use crate::schema::constraints::{add_constraints, table_lacking_constraints};
use crate::schema::execute::define_tables;
use crate::schema::name_index::NameIndex;
use crate::schema::rule_columns::add_rule_columns;
use crate::schema::rule_queue::RuleQueue;
use crate::wake::Wake;
use crate::write::batch_writer::BatchWriter;

const CLEANUP_INTERVAL: Duration = Duration::from_secs(1);
const CLEANUP_RETRY_DELAY: Duration = Duration::from_secs(60);
/// How often an idle apply looks whether its target was put back to an earlier state.
const TARGET_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Why a turn has ended. Either way, all that was read is committed.
pub(crate) enum TurnEnd {
    /// The apply runs with `--once`, and has come to the end of the trail.
    AllApplied,
    /// The next turn starts from the checkpoint, perhaps with other tables.
    Over,
    /// Loads have ended and are to be published, or have been.
    Publish,
    /// The apply runs with `--once`, and cannot go on until a load is published.
    AwaitPublishing,
    /// The apply has to start over with its new settings.
    NewSettings,
}

/// One reading of the trail, from the checkpoint on. It lasts until a batch fails, the set of
/// tables to read changes, or its time is up because other tables have to catch up.
pub(crate) struct Turn<'t, 'a, T: Target> {
    context: &'a Context<'a>,
    reader: &'t mut BatchReader<'a>,
    writer: &'t mut BatchWriter<'a, T>,
    publisher: &'t mut Publisher<T>,
    names: NameIndex,
    rule_queue: RuleQueue,
    has_outdated_notices: bool,
    deadline: Option<Instant>,
    /// Since when the batch has been waiting for `flushinterval`.
    waiting_since: Option<Instant>,
    cleanup_due: Instant,
    target_check_due: Instant,
}

impl<'t, 'a, T: Target> Turn<'t, 'a, T> {
    pub(crate) fn new(
        context: &'a Context<'a>,
        reader: &'t mut BatchReader<'a>,
        writer: &'t mut BatchWriter<'a, T>,
        publisher: &'t mut Publisher<T>,
        length: Option<Duration>,
    ) -> Self {
        let now = Instant::now();
        Self {
            context,
            reader,
            writer,
            publisher,
            names: NameIndex::default(),
            rule_queue: RuleQueue::default(),
            has_outdated_notices: false,
            deadline: length.map(|length| now + length),
            waiting_since: None,
            cleanup_due: now,
            target_check_due: now + TARGET_CHECK_INTERVAL,
        }
    }

    pub(crate) async fn run(mut self, wake: &Wake) -> Result<TurnEnd, BatchFailure> {
        self.context.worker.reporter.set_phase(Phase::Running, None);
        loop {
            self.context.report_statements(self.writer.preparer());
            if let Some(end) = self.between_transactions().await? {
                return Ok(end);
            }
            let cycle_end = self.read_whole_transactions().await?;
            if !matches!(cycle_end, CycleEnd::TablesRecord(..)) {
                self.update_notices()?;
            }
            match cycle_end {
                CycleEnd::TablesRecord(seq, record) => {
                    self.define(seq, &record).await?;
                    // The record may be a reload, which is a way out for a suspended table.
                    if self.reader.checkpoint().suspended().next().is_some() {
                        return Ok(TurnEnd::Over);
                    }
                }
                CycleEnd::UnpublishedLoads(tables) => return self.leave_behind(&tables).await,
                CycleEnd::EndOfTrail => {
                    if let Some(end) = self.at_end_of_trail(wake).await? {
                        return Ok(end);
                    }
                }
                _ if self.is_full() => self.flush().await?,
                _ => {}
            }
            if self.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                self.commit_all().await?;
                return Ok(TurnEnd::Over);
            }
        }
    }

    /// Reads one cycle. A transaction that is too large for that is written in parts on the way.
    async fn read_whole_transactions(&mut self) -> Result<CycleEnd, BatchFailure> {
        loop {
            // Reading has no other await at which a signal could stop it.
            tokio::task::yield_now().await;
            let end = self.reader.read_cycle()?;
            if end != CycleEnd::PartOfTransaction {
                return Ok(end);
            }
            let part = self.reader.take_batch();
            let later = if self.writer.committer().is_open() || part.is_empty() {
                Vec::new()
            } else {
                self.reader.tables_in_rest_of_transaction()?
            };
            self.writer.write_part(part, &later).await?;
        }
    }

    /// Does what needs the batch to end with a whole transaction: columns, constraints, ended
    /// loads, retries and requests. Returns `None` if the turn goes on.
    async fn between_transactions(&mut self) -> Result<Option<TurnEnd>, BatchFailure> {
        while let Some(table) = self.rule_queue.next(self.context, self.reader, self.writer).await?
        {
            self.commit_all().await?;
            add_rule_columns(self.context, self.reader, self.writer, &table).await?;
        }
        while let Some(table) = table_lacking_constraints(self.reader, self.writer.retry_state()) {
            self.commit_all().await?;
            add_constraints(self.context, self.reader, self.writer, &table).await?;
        }
        self.clean_trail_if_due();
        if self.publisher.has_work(self.reader.checkpoint()) {
            self.commit_all().await?;
            return Ok(Some(TurnEnd::Publish));
        }
        if !self.context.worker.once
            && self.writer.retry_state().is_any_retry_due(self.reader.checkpoint())
        {
            self.commit_all().await?;
            return Ok(Some(TurnEnd::Over));
        }
        let Some(request) = requests::next_due(self.context, self.reader)? else { return Ok(None) };
        // A new rule may be the fix for which the table is resumed.
        if matches!(request.action, RequestKind::Resume { .. }) && self.context.has_new_settings() {
            self.commit_all().await?;
            return Ok(Some(TurnEnd::NewSettings));
        }
        // The commit makes the retry state forget which tables have failed.
        let earlier_failure = requests::earlier_failure(self.writer.retry_state(), &request);
        self.commit_all().await?;
        requests::carry_out(self.context, self.reader, self.writer, &request, earlier_failure)
            .await?;
        Ok(Some(TurnEnd::Over))
    }

    fn clean_trail_if_due(&mut self) {
        if Instant::now() < self.cleanup_due || self.context.trail.mirror().is_some() {
            return;
        }
        self.cleanup_due = Instant::now() + CLEANUP_INTERVAL;
        let Context { worker, config, trail, .. } = self.context;
        if let Err(error) = clean_trail(&worker.home, &config.capture_name, trail) {
            self.cleanup_due += CLEANUP_RETRY_DELAY;
            tracing::warn!("no trail file was deleted: {error}");
        }
    }

    async fn define(&mut self, seq: Seq, record: &Tables) -> Result<(), BatchFailure> {
        self.commit_all().await?;
        define_tables(self.context, self.reader, self.writer, &mut self.names, seq, record).await?;
        self.has_outdated_notices = true;
        Ok(())
    }

    /// Notices depend on all tables, so they are worked out once for a run of definitions.
    fn update_notices(&mut self) -> Result<()> {
        if std::mem::take(&mut self.has_outdated_notices) {
            self.context.report_notices(self.reader.capture_state(), self.reader.checkpoint())?;
        }
        Ok(())
    }

    /// Has tables whose loads are still to be published stand still, so that the others go on.
    async fn leave_behind(&mut self, tables: &[Arc<TableDef>]) -> Result<TurnEnd, BatchFailure> {
        self.commit_all().await?;
        if self.context.worker.once {
            return Ok(TurnEnd::AwaitPublishing);
        }
        // Tables that catch up stand still by themselves while they have such a load.
        if !self.reader.is_catching_up() {
            let mut checkpoint = self.reader.checkpoint_to_store();
            for table in tables {
                let route = self.context.routes.of(table);
                let target = route.as_ref().map_or(&table.name, |route| &route.table.name);
                wait_for_publishing(&mut checkpoint, table, target);
            }
            self.writer.commit_checkpoint(checkpoint).await?;
        }
        Ok(TurnEnd::Publish)
    }

    /// Commits or waits, as the settings say. Returns `None` if the turn goes on.
    async fn at_end_of_trail(&mut self, wake: &Wake) -> Result<Option<TurnEnd>, BatchFailure> {
        if self.deadline.is_some() || self.reader.is_limited() {
            self.commit_all().await?;
            return Ok(Some(TurnEnd::Over));
        }
        if !self.context.worker.once {
            self.flush_if_due_and_wait(wake).await?;
            return Ok(None);
        }
        self.commit_all().await?;
        if self.publisher.is_running() {
            return Ok(Some(TurnEnd::AwaitPublishing));
        }
        self.cleanup_due = Instant::now();
        Ok(Some(self.between_transactions().await?.unwrap_or(TurnEnd::AllApplied)))
    }

    /// Whether the batch is to be committed without waiting for more.
    fn is_full(&mut self) -> bool {
        let config = self.context.config;
        self.writer.committer().is_open()
            || config.batch_mode == BatchMode::Transactions
            || self.reader.batch().ends_with_key_drop()
            || self.reader.batch().bytes >= config.flush_bytes
            || self.reader.batch().load_bytes >= T::load_bytes(config.flush_bytes)
    }

    /// When the batch is to be committed, even if it is not full. This starts its wait.
    fn schedule_flush(&mut self, now: Instant) -> Instant {
        let batch = self.reader.batch();
        if batch.is_empty() || !batch.loads.is_empty() || self.writer.retry_state().skips_flush_wait
        {
            return now;
        }
        let waiting_since = *self.waiting_since.get_or_insert(now);
        waiting_since + self.context.config.flush_interval
    }

    async fn flush_if_due_and_wait(&mut self, wake: &Wake) -> Result<(), BatchFailure> {
        let now = Instant::now();
        let flush_time = self.schedule_flush(now);
        // While a commit runs, a batch that is not full keeps gathering.
        let is_due = flush_time <= now && !self.writer.committer().is_committing();
        let has_work = !self.reader.batch().is_empty() || self.writer.committer().is_open();
        if is_due || (has_work && self.is_full()) {
            self.flush().await?;
        }

        let committer = self.writer.committer();
        committer.save_position_if_due()?;
        let is_committing = committer.is_committing();
        if !is_committing && !T::IS_METERED && Instant::now() >= self.target_check_due {
            self.target_check_due = Instant::now() + TARGET_CHECK_INTERVAL;
            committer.check_fence().await?;
        }
        let mut wake_time = Instant::now() + self.context.config.poll_delay;
        if !is_committing && self.waiting_since.is_some() {
            wake_time = wake_time.min(flush_time);
        }
        let is_publishing = self.publisher.is_running();
        tokio::select! {
            biased;
            outcome = committer.await_oldest_commit(), if is_committing => outcome?,
            () = self.publisher.wait(), if is_publishing => {}
            () = wake.changed() => {}
            () = sleep_until(wake_time) => {}
        }
        Ok(self.reader.refresh()?)
    }

    /// Prepares what has been read, and starts to commit it.
    async fn flush(&mut self) -> Result<(), BatchFailure> {
        self.waiting_since = None;
        let prepared = self.writer.prepare_batch(self.reader.take_batch()).await?;
        for table in self.writer.inexact_tables() {
            self.reader.mark_inexact(table);
        }
        self.writer.start_commit(prepared, self.reader.checkpoint_to_store()).await
    }

    /// Commits what has been read, and waits for that.
    async fn commit_all(&mut self) -> Result<(), BatchFailure> {
        self.flush().await?;
        self.writer.committer().await_commit().await
    }
}
