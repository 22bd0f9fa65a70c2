//! The right to write a target's checkpoint, and the commits made with it.

use std::sync::Arc;

use piste_connector::{StoredCheckpoint, Target};
use piste_home::LocalPosition;
use piste_model::{Checkpoint, CommitId, Error, Result, TableDef, TableId, TableState};
use tokio::task::JoinSet;
use uuid::Uuid;

use crate::Context;
use crate::courier::{Job, Receipt};
use crate::setback::Setback;

pub(crate) struct Owner<'a, T: Target> {
    context: &'a Context<'a>,
    target: &'a Arc<T>,
    /// The epoch that this process has claimed, if it has.
    epoch: &'a mut Option<u64>,
    /// Whether this connection has claimed. Until there is work it need not, and idle stays free.
    claimed: bool,
    position: LocalPosition,
    /// The id that the open transaction will commit under.
    open: Option<CommitId>,
    /// At most one commit runs behind the reading and staging of the next batch.
    committing: JoinSet<Result<(LocalPosition, Receipt), Setback>>,
}

impl<'a, T: Target> Owner<'a, T> {
    pub(crate) async fn new(
        context: &'a Context<'a>,
        target: &'a Arc<T>,
        epoch: &'a mut Option<u64>,
        trail: Uuid,
    ) -> Result<Self> {
        let local = context.worker.home.position(context.config.id)?;
        let position = local.filter(|local| local.checkpoint.trail == trail).unwrap_or_else(|| {
            LocalPosition { checkpoint: Checkpoint::start(trail), extends: CommitId::default() }
        });
        let current =
            position.extends != CommitId::default() && target.is_at(position.extends).await?;
        let mut owner = Self {
            context,
            target,
            epoch,
            claimed: false,
            position,
            open: None,
            committing: JoinSet::new(),
        };
        if !current {
            owner.take_over().await?;
        }
        Ok(owner)
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.position.checkpoint
    }

    pub(crate) fn is_committing(&self) -> bool {
        !self.committing.is_empty()
    }

    pub(crate) fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub(crate) fn fence(&self) -> CommitId {
        self.position.extends
    }

    /// Makes this connection the only one that can commit.
    pub(crate) async fn claim(&mut self) -> Result<(), Setback> {
        if self.claimed || self.take_over().await? { Ok(()) } else { Err(Setback::Void) }
    }

    /// True if the target's checkpoint was the expected one.
    async fn take_over(&mut self) -> Result<bool> {
        let stored = self.target.read_checkpoint().await?;
        self.check_right_to(&stored)?;
        let expected = stored.id == self.position.extends;
        let mut checkpoint = self.position.checkpoint.clone();
        if !expected {
            if stored.id.number < self.position.extends.number {
                tracing::warn!(
                    "the target was restored to an earlier state; applying again from there"
                );
            }
            checkpoint = stored.checkpoint.unwrap_or_else(|| Checkpoint::start(checkpoint.trail));
        }
        self.target.abort_predecessor().await?;
        let epoch = self
            .epoch
            .unwrap_or(self.number_after(stored.id.epoch.max(self.position.extends.epoch)));
        let next = CommitId { epoch, ..self.successor(stored.id) };
        self.target.begin(stored.id, next, &[], &[]).await?;
        self.target.commit(next, &checkpoint).await?;
        (*self.epoch, self.claimed) = (Some(epoch), true);
        self.save(LocalPosition { checkpoint, extends: next })?;
        self.sweep().await.map(|()| expected)
    }

    fn check_right_to(&self, stored: &StoredCheckpoint) -> Result<()> {
        let process = self.context.worker.process;
        if stored.checkpoint.as_ref().is_some_and(|c| c.trail != self.position.checkpoint.trail) {
            return Err(Error::config(format!(
                "the target's checkpoint for {process} belongs to another trail: the capture was \
                 prepared anew, or another home has an apply with this id and capture name. \
                 Prepare this apply under another id, or start over with piste remove {}",
                process.selector()
            )));
        }
        if self.epoch.is_some_and(|own| stored.id.epoch > own) {
            return Err(Error::data(format!(
                "another copy of {process} has taken over the target, so this one stops. \
                 Run only one of them"
            )));
        }
        Ok(())
    }

    /// Tidies up what no commit will use. A connection that never wrote has left nothing.
    pub(crate) async fn sweep(&self) -> Result<()> {
        if !self.claimed {
            return Ok(());
        }
        let loads =
            |state: &TableState| matches!(state, TableState::Loading(_) | TableState::Suspended(_));
        let loading = self.checkpoint().tables.iter().filter(|(_, state)| loads(state));
        self.target.sweep(&loading.map(|(&id, _)| id).collect::<Vec<TableId>>()).await
    }

    /// Moves on over records that needed no write. No commit may be running.
    pub(crate) fn pass(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        if *checkpoint == self.position.checkpoint {
            return Ok(());
        }
        self.save(LocalPosition { checkpoint: checkpoint.clone(), extends: self.position.extends })
    }

    /// Opens the transaction now, for writes that cannot wait for the commit. None may be running.
    pub(crate) async fn open(&mut self, tables: &[Arc<TableDef>]) -> Result<()> {
        if self.open.is_none() {
            let next = self.successor(self.fence());
            self.open = Some(next);
            self.target.begin(self.fence(), next, &[], tables).await?;
        }
        Ok(())
    }

    /// Starts a commit, which [`Self::settle`] waits for. No other may be running.
    pub(crate) fn begin_commit(
        &mut self,
        checkpoint: Checkpoint,
        jobs: Vec<Job<T>>,
        receipt: Receipt,
    ) {
        let (target, fence, open) = (self.target.clone(), self.fence(), self.open.take());
        let extends = open.unwrap_or_else(|| self.successor(fence));
        self.committing.spawn(async move {
            if open.is_none() {
                target
                    .begin(
                        fence,
                        extends,
                        &jobs.iter().map(|job| &job.staged).collect::<Vec<_>>(),
                        &[],
                    )
                    .await?;
            }
            for job in jobs {
                job.run(target.as_ref()).await?;
            }
            target.commit(extends, &checkpoint).await?;
            Ok((LocalPosition { checkpoint, extends }, receipt))
        });
    }

    /// Waits for the running commit, if there is one. Safe to cancel.
    pub(crate) async fn settle(&mut self) -> Result<(), Setback> {
        let Some(outcome) = self.committing.join_next().await else { return Ok(()) };
        let (position, receipt) = outcome.map_err(Error::data)??;
        let (reporter, rows) = (
            &self.context.worker.reporter,
            receipt.counts.iter().map(|count| count.1).sum::<u64>(),
        );
        tracing::debug!(
            "committed {rows} rows of {} tables, through sequence number {}",
            receipt.tables.len(),
            position.checkpoint.seq
        );
        // Each try of some DDL commits the same intent first, which gets nowhere.
        if rows > 0 || position.checkpoint != self.position.checkpoint {
            reporter.progressed();
        }
        self.save(position)?;
        self.context.verdicts.borrow_mut().committed(&receipt.tables, &receipt.conflicted);
        receipt
            .counts
            .into_iter()
            .for_each(|(table, rows, fallback)| reporter.count(table, rows, fallback));
        receipt.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        reporter.record(|activity| activity.add(receipt.activity));
        Ok(())
    }

    /// Commits a checkpoint with no rows but those of `job`.
    pub(crate) async fn store(
        &mut self,
        checkpoint: Checkpoint,
        job: Option<Job<T>>,
    ) -> Result<(), Setback> {
        self.claim().await?;
        self.begin_commit(checkpoint, Vec::from_iter(job), Receipt::default());
        self.settle().await
    }

    pub(crate) async fn rollback(&mut self) -> Result<()> {
        self.open = None;
        if self.claimed { self.target.rollback().await } else { Ok(()) }
    }

    fn save(&mut self, position: LocalPosition) -> Result<()> {
        self.context.worker.home.save_position(self.context.config.id, &position)?;
        self.position = position;
        Ok(())
    }

    fn successor(&self, id: CommitId) -> CommitId {
        CommitId { number: self.number_after(id.number), ..id }
    }

    /// Epochs and commit numbers follow the clock, so a restored target never gives one out twice.
    fn number_after(&self, last: u64) -> u64 {
        self.context.machine().now().timestamp_micros().unsigned_abs().max(last + 1)
    }
}
