//! Publishes loads on a second connection, so that the other tables go on meanwhile.
//!
//! To publish a load is to move its rows from the scratch table into the table. That is one
//! transaction, which may take long. It must happen once, and it cannot write the apply's
//! checkpoint, which the first connection keeps moving. So it has a second checkpoint:
//!
//! 1. The second connection claims its checkpoint, which fences off any earlier attempt.
//! 2. The first connection commits a new id for the attempt, in the state of each table.
//! 3. The second connection publishes the tables, and stores that id in the same transaction.
//! 4. The first connection commits that the tables go on.
//!
//! An apply that starts between 2 and 4 takes step 1, and the stored id tells it whether 3 happened.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use piste_connector::{CheckpointStore, Closer, Connection, StoredCheckpoint, Target};
use piste_model::{
    Checkpoint, CommitId, Error, Loading, Result, Seq, Suspension, SuspensionCause, TableDef,
    TableId, TableName, TableState,
};
use tokio::task::{JoinError, JoinSet};
use tokio::time::timeout;
use uuid::Uuid;

use crate::context::Context;
use crate::failure::BatchFailure;
use crate::failure_handling::handle_batch_failure;
use crate::transform::changed_keys::changed_keys;
use crate::write::batch_writer::BatchWriter;
use crate::write::job::Job;
use crate::write::refused_commit::{blame_refused_commit, tables_of};

/// How long the other tables wait for the second connection. A full pool never gives one.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Whether the second connection may be publishing the table's load, or may have published it.
pub(crate) fn is_being_published(state: &TableState) -> bool {
    state.ended_load().is_some_and(|ended| ended.attempt.is_some())
}

/// The tables whose loads are to be published, each with its load.
fn due_loads(checkpoint: &Checkpoint) -> impl Iterator<Item = (TableId, &Loading)> {
    checkpoint.tables.iter().filter_map(|(&table, state)| {
        let loading = state.active_load()?;
        // New settings may not fit the load, which is found out when their columns are added.
        let is_due = loading.is_ready_to_publish() && !checkpoint.is_due_for_new_columns(table);
        is_due.then_some((table, loading))
    })
}

/// Has a table stay at the checkpoint until its load is published, and catch up after that.
/// `target` is its name in the target.
pub(crate) fn wait_for_publishing(
    checkpoint: &mut Checkpoint,
    table: &TableDef,
    target: &TableName,
) {
    let suspension = Suspension {
        name: table.name.clone(),
        target: target.clone(),
        reason: format!("{} waits until its load is published", table.name),
        applied_through: checkpoint.seq,
        state_to_resume: checkpoint.state(table.id).clone(),
        failed_at: checkpoint.seq,
        resuming: true,
        cause: SuspensionCause::Publishing,
    };
    checkpoint.set_state(table.id, TableState::Suspended(Box::new(suspension)));
}

/// The last record that the table has taken.
fn place_of(checkpoint: &Checkpoint, table: TableId) -> Seq {
    match checkpoint.state(table) {
        TableState::Suspended(suspension) => suspension.applied_through,
        _ => checkpoint.seq,
    }
}

/// Names the attempt in the state of each table whose load is due.
fn begin_attempt(checkpoint: &mut Checkpoint, attempt: Uuid) {
    let due: Vec<_> = due_loads(checkpoint).map(|(table, _)| table).collect();
    for table in due {
        if let Some(state) = checkpoint.tables.get_mut(&table)
            && let TableState::Loading(loading) = state.unsuspended_mut()
            && let Some(ended) = &mut loading.ended
        {
            ended.attempt = Some(attempt);
        }
    }
}

/// Lets the tables of the `committed` attempt go on. Those of any other are due again.
fn end_attempt(checkpoint: &mut Checkpoint, committed: Option<Uuid>) {
    for (table, mut state) in checkpoint.tables.clone() {
        let own_state = state.unsuspended_mut();
        let TableState::Loading(loading) = own_state else { continue };
        let Some(ended) = &mut loading.ended else { continue };
        if ended.attempt.take().is_some_and(|attempt| Some(attempt) == committed) {
            let overlap = ended.overlap.clone();
            *own_state = loading.next_state(overlap);
        }
        checkpoint.set_state(table, state);
    }
}

/// How far the attempt of this process has come.
enum Attempt {
    None,
    Running(JoinSet<Result<Uuid, BatchFailure>>),
    /// With its id if it has committed. The apply's checkpoint does not show that yet.
    Ended(Result<Uuid, BatchFailure>),
}

/// Runs one attempt at a time. It lasts as long as the apply's first connection.
pub(crate) struct Publisher<T> {
    attempt: Attempt,
    /// Present while the second connection is open.
    closer: Option<Closer<T>>,
}

impl<T: Target> Publisher<T> {
    pub(crate) fn new() -> Self {
        Self { attempt: Attempt::None, closer: None }
    }

    /// Whether [`Self::start`] or [`Self::settle`] has something to do.
    pub(crate) fn has_work(&mut self, checkpoint: &Checkpoint) -> bool {
        if let Attempt::Running(task) = &mut self.attempt
            && let Some(outcome) = task.try_join_next()
        {
            self.note_outcome(outcome);
        }
        match self.attempt {
            Attempt::None => due_loads(checkpoint).next().is_some(),
            Attempt::Running(_) => false,
            Attempt::Ended(_) => true,
        }
    }

    pub(crate) fn is_running(&self) -> bool {
        matches!(self.attempt, Attempt::Running(_))
    }

    /// Waits for the running attempt, if there is one. Safe to cancel.
    pub(crate) async fn wait(&mut self) {
        if let Attempt::Running(task) = &mut self.attempt
            && let Some(outcome) = task.join_next().await
        {
            self.note_outcome(outcome);
        }
    }

    fn note_outcome(&mut self, outcome: Result<Result<Uuid, BatchFailure>, JoinError>) {
        self.attempt =
            Attempt::Ended(outcome.unwrap_or_else(|panic| Err(Error::internal(panic).into())));
    }

    /// Ends the second connection, and with it any attempt that is running.
    pub(crate) async fn close(&mut self) {
        self.attempt = Attempt::None;
        if let Some(closer) = self.closer.take() {
            closer.close().await;
        }
    }

    /// Commits what has become of an attempt that has ended, be it this process's or an earlier one's.
    pub(crate) async fn settle(
        &mut self,
        context: &Context<'_>,
        writer: &mut BatchWriter<'_, T>,
    ) -> Result<()> {
        while self.is_unsettled(writer.committer().checkpoint()) {
            if let Err(failure) = self.try_to_settle(writer).await {
                handle_failure(context, writer, failure).await?;
            }
        }
        Ok(())
    }

    fn is_unsettled(&self, checkpoint: &Checkpoint) -> bool {
        match self.attempt {
            Attempt::None => checkpoint.tables.values().any(is_being_published),
            Attempt::Running(_) => false,
            Attempt::Ended(_) => true,
        }
    }

    async fn try_to_settle(&mut self, writer: &mut BatchWriter<'_, T>) -> Result<(), BatchFailure> {
        writer.committer().claim().await?;
        let outcome = match std::mem::replace(&mut self.attempt, Attempt::None) {
            // It may have committed all the same, which the next connection finds out.
            Attempt::Ended(Err(BatchFailure::Fatal(error))) => return Err(error.into()),
            Attempt::Ended(outcome) => outcome.map(Some),
            Attempt::None | Attempt::Running(_) => Ok(self.last_committed_attempt(writer).await?),
        };
        self.close().await;
        let mut checkpoint = writer.committer().checkpoint().clone();
        end_attempt(&mut checkpoint, outcome.as_ref().ok().copied().flatten());
        writer.commit_checkpoint(checkpoint).await?;
        outcome.map(drop)
    }

    async fn last_committed_attempt(
        &mut self,
        writer: &mut BatchWriter<'_, T>,
    ) -> Result<Option<Uuid>> {
        let (_, stored) = self.connect_and_claim(writer).await?;
        Ok(stored.checkpoint.and_then(|checkpoint| checkpoint.request))
    }

    /// Opens the second connection, and makes it the only one that can publish.
    async fn connect_and_claim(
        &mut self,
        writer: &mut BatchWriter<'_, T>,
    ) -> Result<(Connection<T>, StoredCheckpoint)> {
        // They may be the last that the target allows.
        writer.committer().close_spare_connections();
        let connecting = timeout(CONNECT_TIMEOUT, writer.preparer().connect_publisher()).await;
        let no_answer = |_| Error::transient("the target gives no second connection");
        let mut connection = connecting.map_err(no_answer)??;
        self.closer = Some(connection.closer());
        let stored = connection.checkpoints().read_checkpoint().await?;
        connection.checkpoints().abort_predecessor().await?;
        let id = writer.committer().publisher_id_after(stored.id);
        let checkpoint = stored.checkpoint.unwrap_or_default();
        let transaction = connection.begin(stored.id, id, &[], &[]).await?;
        let connection = transaction.commit(&checkpoint).await?;
        Ok((connection, StoredCheckpoint { id, checkpoint: Some(checkpoint) }))
    }

    /// Starts to publish the loads that are due, unless an attempt is under way. All that has been
    /// read must be committed.
    pub(crate) async fn start(
        &mut self,
        context: &Context<'_>,
        writer: &mut BatchWriter<'_, T>,
    ) -> Result<()> {
        let is_due = due_loads(writer.committer().checkpoint()).next().is_some();
        if is_due
            && matches!(self.attempt, Attempt::None)
            && let Err(failure) = self.try_to_start(context, writer).await
        {
            handle_failure(context, writer, failure).await?;
        }
        Ok(())
    }

    async fn try_to_start(
        &mut self,
        context: &Context<'_>,
        writer: &mut BatchWriter<'_, T>,
    ) -> Result<(), BatchFailure> {
        writer.committer().claim().await?;
        let jobs = prepare_due_loads(context, writer).await?;
        let attempt = context.machine().new_id();
        let mut checkpoint = writer.committer().checkpoint().clone();
        begin_attempt(&mut checkpoint, attempt);
        match self.connect_and_claim(writer).await {
            Ok((connection, stored)) => {
                writer.commit_checkpoint(checkpoint).await?;
                let id = writer.committer().publisher_id_after(stored.id);
                let mut task = JoinSet::new();
                task.spawn(publish(connection, stored.id, id, jobs, attempt));
                self.attempt = Attempt::Running(task);
                Ok(())
            }
            Err(error) => {
                tracing::warn!("the other tables wait while a load is published: {error}");
                self.close().await;
                end_attempt(&mut checkpoint, Some(attempt));
                writer.start_commit(jobs, checkpoint).await?;
                writer.committer().await_commit().await
            }
        }
    }
}

/// The writes that publish the loads that are due. A table that a rule excludes by now has none.
async fn prepare_due_loads<T: Target>(
    context: &Context<'_>,
    writer: &mut BatchWriter<'_, T>,
) -> Result<Vec<Job<T>>, BatchFailure> {
    let checkpoint = &writer.committer().checkpoint().clone();
    let mut by_place: BTreeMap<Seq, Vec<TableId>> = BTreeMap::new();
    let loads: HashMap<_, _> = due_loads(checkpoint).collect();
    for (table, _) in due_loads(checkpoint) {
        by_place.entry(place_of(checkpoint, table)).or_default().push(table);
    }
    let mut routes = Vec::new();
    for (place, tables) in by_place {
        let state = context.state_at(place)?;
        let defined = tables.iter().filter_map(|table| state.tables.get(table));
        routes.extend(context.routes.all(defined.map(|table| &table.definition.table)));
    }
    writer.bind(&routes).await?;
    let mut jobs = Vec::new();
    for route in routes {
        tracing::info!("publishing the load of {}", route.name());
        let load = loads[&route.table.id];
        let omitted = load.ended.as_ref().and_then(|ended| load.changes_to_omit(&ended.overlap));
        if let Some(numbers) = omitted {
            let keys = changed_keys(context, checkpoint, &route, numbers)?;
            jobs.extend(writer.prepare_scratch_deletes(&route, keys).await?);
        }
        jobs.push(writer.prepare_publishing(&route, load).await?);
    }
    Ok(jobs)
}

/// The task of one attempt. A failure that is not fatal has been rolled back.
async fn publish<T: Target>(
    connection: Connection<T>,
    fence: CommitId,
    id: CommitId,
    jobs: Vec<Job<T>>,
    attempt: Uuid,
) -> Result<Uuid, BatchFailure> {
    let prepared: Vec<_> = jobs.iter().map(Job::prepared).collect();
    let transaction = connection.begin(fence, id, &prepared, &[]).await?;
    for job in &jobs {
        if let Err(failure) = job.run(&transaction).await {
            if !matches!(failure, BatchFailure::Fatal(_)) {
                transaction.rollback().await?;
            }
            return Err(failure);
        }
    }
    let checkpoint = Checkpoint { request: Some(attempt), ..Checkpoint::default() };
    match transaction.commit_unless_refused(&checkpoint).await? {
        (_, None) => Ok(attempt),
        (mut connection, Some(refusal)) => {
            Err(blame_refused_commit(&mut connection, &tables_of(&jobs), refusal).await)
        }
    }
}

/// No policy may skip this step, or a whole load would be lost.
async fn handle_failure<T: Target>(
    context: &Context<'_>,
    writer: &mut BatchWriter<'_, T>,
    failure: BatchFailure,
) -> Result<()> {
    let checkpoint = writer.committer().checkpoint();
    let read_through = failure.table().map_or(checkpoint.seq, |table| place_of(checkpoint, table));
    handle_batch_failure(context, writer, failure.without_skipping(), read_through).await
}
