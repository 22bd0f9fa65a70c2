//! A prepared write, and the check of the row counts that the target reports for it.

use piste_connector::{
    Action, PreparedWrite, RowCounts, Stamps, TableBinding, Target, Transaction, WriteBatch,
};
use piste_model::{Destination, Error, TableName, WriteMode};
use piste_netchange::{NetOp, NetRows, Trust};

use crate::failure::BatchFailure;
use crate::transform::step::{Step, StepKind};
use crate::transform::transfer::TransferPolicy;

/// Whether a write's row counts must be those of its step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CountCheck {
    Strict,
    /// The table is known to be wrong, or may hold a key twice.
    Off,
}

/// A write that is ready to run.
pub(crate) enum Job<T: Target> {
    Step { write: PreparedWrite<T>, step: Step, count_check: CountCheck },
    Exceptions(PreparedWrite<T>),
}

impl<T: Target> Job<T> {
    pub(crate) fn prepared(&self) -> &PreparedWrite<T> {
        match self {
            Self::Step { write, .. } | Self::Exceptions(write) => write,
        }
    }

    pub(super) fn step(&self) -> Option<&Step> {
        match self {
            Self::Step { step, .. } => Some(step),
            Self::Exceptions(_) => None,
        }
    }

    /// The table that it is for, which several of the trail's may share. `None` for the exceptions.
    pub(super) fn target_table(&self) -> Option<&TableName> {
        self.step().map(|step| &step.route.table.name)
    }

    /// Whether it only adds the rows of a load, which may be written before earlier batches.
    pub(super) fn can_run_early(&self) -> bool {
        let Self::Step { write, step, .. } = self else { return false };
        matches!(step.kind, StepKind::Append(_)) && write.can_run_early()
    }

    /// The size of its step's rows.
    pub(super) fn bytes(&self) -> usize {
        let Self::Step { step, .. } = self else { return 0 };
        step.chunks.iter().map(|chunk| chunk.rows.bytes()).sum()
    }

    pub(crate) async fn run(&self, transaction: &Transaction<T>) -> Result<(), BatchFailure> {
        self.check(transaction.write(self.prepared()).await)
    }

    /// Judges what the target has answered to its write.
    pub(super) fn check(&self, outcome: Result<RowCounts, Error>) -> Result<(), BatchFailure> {
        let Self::Step { step, count_check, .. } = self else {
            outcome.map_err(|error| error.context("writing the exceptions table"))?;
            return Ok(());
        };
        let counts = outcome.map_err(|error| BatchFailure::in_step(step, error))?;
        let table = &step.route.table.name;
        let RowCounts { written, deleted, .. } = counts;
        tracing::trace!(
            "{table}: {:?} of {} rows wrote {written} and deleted {deleted}",
            step.kind,
            step.rows()
        );
        if *count_check == CountCheck::Off || step.rows() == 0 || are_as_expected(step, counts) {
            return Ok(());
        }
        let writes = step.count(|op| !op.removes());
        let deletes = step.count(|op| op == NetOp::Delete);
        let error = Error::data(format!(
            "{table} holds some key more than once, or something else keeps changing it: \
             {written} rows were written and {deleted} deleted, for {writes} and {deletes}"
        ));
        Err(BatchFailure::Conflict(step.route.clone(), error))
    }
}

fn are_as_expected(step: &Step, counts: RowCounts) -> bool {
    let writes = step.count(|op| !op.removes());
    let rows_fit = match step.kind {
        StepKind::ChangeScratch => return true,
        StepKind::AppendToChangelog(_) => counts.written == step.rows(),
        // A target may count a retired row as written.
        _ if step.route.mode.retires_rows() => {
            let retired = (counts.written + counts.deleted).checked_sub(writes);
            counts.written >= writes && retired.is_some_and(|retired| deletes_fit(step, retired))
        }
        _ => counts.written == writes && deletes_fit(step, counts.deleted),
    };
    rows_fit && counts.pre_images_found.is_none_or(|found| found == rows_with_unchanged_cells(step))
}

/// Each plain delete must find its row, and an optional one may.
fn deletes_fit(step: &Step, deleted: usize) -> bool {
    let deletes = step.count(|op| op == NetOp::Delete);
    let optional = step.count(|op| op == NetOp::DeleteIfExists);
    (deletes..=deletes + optional).contains(&deleted)
}

fn rows_with_unchanged_cells(step: &Step) -> usize {
    let count = |chunk: &NetRows| {
        (0..chunk.ops.len()).filter(|&row| chunk.has_unchanged_cells(row)).count()
    };
    step.chunks.iter().map(count).sum()
}

/// Whether a step's inserts may meet keys that are there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Conflicts {
    NoneSeen,
    Seen,
}

/// What the target is to do for a step in its own table, or in its scratch table.
pub(super) fn action_for(
    step: &Step,
    binding: &TableBinding,
    conflicts: Conflicts,
    transfer: TransferPolicy<'_>,
) -> Action {
    let table = binding.table.as_ref();
    let chunks: Vec<_> =
        step.chunks.iter().filter(|chunk| !chunk.ops.is_empty()).cloned().collect();
    let append = |into| {
        let pieces = chunks.iter().map(|chunk| chunk.rows.clone()).collect();
        Action::Append(into, transfer.apply_to(WriteBatch::plain(table, pieces)))
    };
    let change = |inserts_new_keys| {
        let batch = WriteBatch { inserts_new_keys, ..WriteBatch::changes(table, &chunks) };
        Action::Change(transfer.apply_to(batch))
    };
    match step.kind {
        StepKind::RetireAll => Action::RetireAll(Stamps::clone(&step.stamps)),
        StepKind::Reconcile(option) => Action::Reconcile(option, Stamps::clone(&step.stamps)),
        StepKind::ChangeScratch => change(false),
        StepKind::DropKey => Action::DropKey,
        StepKind::BuildKey => Action::BuildKey,
        StepKind::Empty(into) => Action::Empty(into),
        StepKind::Publish(option) => Action::Publish(option),
        StepKind::Append(into) | StepKind::AppendToChangelog(into) => append(into),
        StepKind::Change(trust) => {
            // If another writer has added such a key all the same, the target has to refuse it.
            let is_exact = trust == Trust::Exact && conflicts == Conflicts::NoneSeen;
            let keys_are_new =
                table.is_keyless() || (is_exact && !binding.existing.takes_doubled_keys);
            // A soft table may still have a deleted row with the key.
            if keys_are_new && table.write_mode != WriteMode::Soft && has_only_whole_inserts(step) {
                // The target then need not be scanned.
                return append(Destination::Table);
            }
            change(keys_are_new && table.write_mode == WriteMode::Replica)
        }
    }
}

fn has_only_whole_inserts(step: &Step) -> bool {
    let is_whole = |chunk: &NetRows| chunk.ops.is_empty() || chunk.pre_image_keys.is_none();
    step.count(|op| op != NetOp::Insert) == 0 && step.chunks.iter().all(is_whole)
}
