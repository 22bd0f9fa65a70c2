//! Decides what to do after a batch has failed, and remembers what the next try must do
//! differently. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use piste_home::{Policies, Policy};
use piste_model::{
    Checkpoint, Error, Position, Seq, SuspensionCause, TableDef, TableId, TableState,
};
use tokio::time::Instant;

use crate::failure::{BatchFailure, RejectedStep, TableFailure};
use crate::transform::route::Route;
use crate::transform::step::Step;

/// Conflicts that come up again although the rows were looked up first may be a race with another
/// writer. After this many, they count as a failure of the table.
const MAX_CONFLICTS_AFTER_LOOKUP: u32 = 3;
/// A failure for which no row is to blame is tried this often, after pauses that double.
const MAX_UNEXPLAINED_FAILURES: u32 = 3;
const FIRST_UNEXPLAINED_PAUSE: Duration = Duration::from_millis(250);
/// A table that has met a lock is tried again after pauses that double from the first to the last.
const FIRST_LOCK_PAUSE: Duration = Duration::from_secs(5);
const MAX_LOCK_PAUSE: Duration = Duration::from_secs(120);
/// After this many failed uploads in a row, rows travel as inline values for [`BULK_PAUSE`].
const MAX_FAILED_UPLOADS: u32 = 3;
const BULK_PAUSE: Duration = Duration::from_secs(600);

/// After this many batches within [`PARALLEL_PAUSE`] that fail only in parallel, tables are written
/// one at a time for that long.
const MAX_PARALLEL_FAILURES: usize = 3;
const PARALLEL_PAUSE: Duration = Duration::from_secs(600);
/// After a failure of a batch that ran beside others, loads go over one connection for this long.
const EARLY_WRITES_PAUSE: Duration = Duration::from_secs(60);

/// The target's reason for each row that it rejects, by [`Step::row_hash`].
pub(crate) type RejectedRows = HashMap<u64, String>;

/// What earlier failures have shown about one table.
#[derive(Debug, Default)]
pub(crate) struct TableHints {
    /// Present if its rows are looked up before they are written: how often that has not helped.
    conflicts_after_lookup: Option<u32>,
    pub(crate) rejected_rows: RejectedRows,
    /// Each of its steps is tried within the batch's transaction, before it is written.
    has_trials_in_place: bool,
    /// How often the target has rejected rows together that it takes one by one.
    unexplained_failures: u32,
    /// Present if its part of the next batch is left out: the error for which it is.
    skipped_for: Option<String>,
}

/// The hints that one commit has used. They go with it, and come back only if it fails.
#[derive(Debug, Default)]
pub(crate) struct UsedHints(BTreeMap<TableId, TableHints>);

/// What the apply does about a failure, once it has rolled back.
#[derive(Debug)]
pub(crate) enum RetryAction {
    ReadAgain,
    ReadAgainAfter(Duration),
    /// Read again, and leave this table out of the batch.
    Skip(TableId),
    /// Find the rows of this step that the target rejects, and report them to
    /// [`RetryState::on_rejected_rows`].
    Bisect(Box<RejectedStep>),
    Suspend(Box<TableFailure>),
    /// Give up this connection. A transient error is retried on a new one.
    Stop(Error),
    /// Commit the transactions before the one at this position, and then stop.
    StopAt(Position, Error),
}

/// What the search for rejected rows has found.
pub(crate) enum Bisection {
    Found(RejectedRows),
    /// So many rows are rejected that the trouble is the table's.
    TooMany,
}

/// When a table that this process has suspended is tried again.
struct SuspendedHere {
    /// How often it has met a lock in a row.
    lock_failures: u32,
    retry_at: Option<Instant>,
}

/// What earlier failures have shown. It outlives connections.
pub(crate) struct RetryState {
    policies: Policies,
    tables: BTreeMap<TableId, TableHints>,
    /// The table versions whose constraints the target has refused.
    refused_constraints: HashSet<(TableId, u32)>,
    suspended_here: BTreeMap<TableId, SuspendedHere>,
    /// Present while the transactions before one that stops the apply are committed: their end.
    pub(crate) read_limit: Option<Seq>,
    failed_uploads: u32,
    /// Why nothing goes in bulk, and since when.
    bulk_pause: Option<(String, Instant)>,
    /// A batch has failed, so the next need not wait for `flushinterval` once more.
    pub(crate) skips_flush_wait: bool,
    /// A batch has failed, so its tables are written one at a time.
    is_serial_try: bool,
    /// When batches have failed in parallel, and not when they were tried again.
    parallel_failures: Vec<Instant>,
    /// Since when loads have gone over one connection, after a failure.
    early_writes_pause: Option<Instant>,
    /// How often a run with `--once` has come to the trail's end.
    pub(crate) finished_rounds: u32,
}

impl RetryState {
    pub(crate) fn new(policies: Policies) -> Self {
        Self {
            policies,
            tables: BTreeMap::new(),
            refused_constraints: HashSet::new(),
            suspended_here: BTreeMap::new(),
            read_limit: None,
            failed_uploads: 0,
            bulk_pause: None,
            skips_flush_wait: false,
            is_serial_try: false,
            parallel_failures: Vec::new(),
            early_writes_pause: None,
            finished_rounds: 0,
        }
    }

    pub(crate) fn hints(&self, table: TableId) -> Option<&TableHints> {
        self.tables.get(&table)
    }

    /// Whether the table's rows are looked up before they are written, to find its conflicts.
    pub(crate) fn looks_up_first(&self, table: TableId) -> bool {
        self.hints(table).is_some_and(|hints| hints.conflicts_after_lookup.is_some())
    }

    /// Whether each of the table's steps is tried before it is written, to find its rejected rows.
    pub(crate) fn has_trials_in_place(&self, table: TableId) -> bool {
        self.hints(table).is_some_and(|hints| hints.has_trials_in_place)
    }

    /// The error for which the table's part of the next batch is left out, if it is.
    pub(crate) fn skip_reason(&self, table: TableId) -> Option<&str> {
        self.hints(table)?.skipped_for.as_deref()
    }

    /// Why nothing goes in bulk for now.
    pub(crate) fn bulk_pause(&self) -> Option<&str> {
        let (reason, since) = self.bulk_pause.as_ref()?;
        (since.elapsed() < BULK_PAUSE).then_some(reason)
    }

    /// How many tables of the next batch are written at the same time, if the settings allow `most`.
    pub(crate) fn tables_at_once(&self, most: usize) -> usize {
        let is_paused = self.parallel_failures.len() >= MAX_PARALLEL_FAILURES
            && self.parallel_failures.last().is_some_and(|last| last.elapsed() < PARALLEL_PAUSE);
        if self.is_serial_try || is_paused { 1 } else { most }
    }

    /// Over how many connections loads are written, if the settings allow `most`.
    pub(crate) fn load_writers(&self, most: usize) -> usize {
        let is_paused =
            self.early_writes_pause.is_some_and(|since| since.elapsed() < EARLY_WRITES_PAUSE);
        if is_paused { 1 } else { most }
    }

    /// For when a batch has failed beside others. They may be in each other's way, and the work of
    /// the later ones is lost each time.
    pub(crate) fn pause_early_writes(&mut self) {
        tracing::info!(
            "a batch was rolled back, so loads are written over one connection for {} seconds",
            EARLY_WRITES_PAUSE.as_secs()
        );
        self.early_writes_pause = Some(Instant::now());
    }

    /// Notes that a batch is about to be committed, so that the one after it is no second try.
    pub(crate) fn end_try(&mut self) {
        self.skips_flush_wait = false;
        self.is_serial_try = false;
    }

    /// Whether a table that is suspended for this cause is to be tried again now.
    pub(crate) fn is_retry_due(&self, table: TableId, cause: SuspensionCause) -> bool {
        match (cause, self.suspended_here.get(&table)) {
            (SuspensionCause::Data | SuspensionCause::UnchosenLoadOption, _) => false,
            (SuspensionCause::Publishing | SuspensionCause::NameOf(_), _) => false,
            (_, None) => true,
            (SuspensionCause::Lock, Some(here)) => {
                here.retry_at.is_none_or(|time| time <= Instant::now())
            }
            (SuspensionCause::Setup | SuspensionCause::Config, Some(_)) => false,
        }
    }

    /// Whether some suspended table of the checkpoint is to be tried again now.
    pub(crate) fn is_any_retry_due(&self, checkpoint: &Checkpoint) -> bool {
        let mut waiting = checkpoint.suspended().filter(|(_, suspension)| !suspension.resuming);
        waiting.any(|(table, suspension)| self.is_retry_due(table, suspension.cause))
    }

    /// Forgets the pauses of the tables that are no longer suspended.
    pub(crate) fn forget_resumed(&mut self, checkpoint: &Checkpoint) {
        self.suspended_here
            .retain(|&table, _| matches!(checkpoint.state(table), TableState::Suspended(_)));
    }

    /// Ends all pauses after locks.
    pub(crate) fn end_lock_pauses(&mut self) {
        self.suspended_here.retain(|_, here| here.retry_at.is_none());
    }

    fn note_suspension(&mut self, table: TableId, cause: SuspensionCause) {
        let earlier = self.suspended_here.get(&table).map_or(0, |here| here.lock_failures);
        let here = if cause == SuspensionCause::Lock {
            let pause = FIRST_LOCK_PAUSE.saturating_mul(2_u32.saturating_pow(earlier));
            let retry_at = Some(Instant::now() + pause.min(MAX_LOCK_PAUSE));
            SuspendedHere { lock_failures: earlier + 1, retry_at }
        } else {
            SuspendedHere { lock_failures: 0, retry_at: None }
        };
        self.suspended_here.insert(table, here);
    }

    pub(crate) fn were_constraints_refused(&self, table: &TableDef) -> bool {
        self.refused_constraints.contains(&(table.id, table.version))
    }

    pub(crate) fn note_refused_constraints(&mut self, table: &TableDef) {
        self.refused_constraints.insert((table.id, table.version));
    }

    /// Takes out the hints for the tables of a batch that is about to be committed, so that the
    /// next batch starts without them. Only a table with a conflict is looked up again.
    pub(crate) fn take_used_hints(
        &mut self,
        tables: &HashSet<TableId>,
        inexact_tables: &HashSet<TableId>,
    ) -> UsedHints {
        let used: BTreeMap<_, _> =
            self.tables.extract_if(.., |id, _| tables.contains(id)).collect();
        for (&id, hints) in &used {
            if hints.conflicts_after_lookup.is_some() && inexact_tables.contains(&id) {
                self.tables.entry(id).or_default().conflicts_after_lookup = Some(0);
            }
        }
        // A table that was to be skipped may not be in the batch after all.
        self.forget_skips();
        self.failed_uploads = 0;
        UsedHints(used)
    }

    /// For a table that is defined anew, of which earlier failures say nothing.
    pub(crate) fn forget_hints(&mut self, table: TableId) {
        self.tables.remove(&table);
    }

    /// Puts back the hints of a commit that has failed.
    pub(crate) fn restore(&mut self, hints: UsedHints) {
        self.tables.extend(hints.0);
    }

    pub(crate) fn on_failure(&mut self, failure: BatchFailure) -> RetryAction {
        self.skips_flush_wait = true;
        self.is_serial_try = true;
        if failure.table().is_some() {
            // That explains them.
            self.parallel_failures.clear();
        }
        match failure {
            BatchFailure::InParallel(error) => self.on_parallel_failure(&error),
            BatchFailure::Fatal(error) => {
                self.forget_skips();
                RetryAction::Stop(error)
            }
            BatchFailure::CheckpointMoved => {
                self.forget_skips();
                RetryAction::ReadAgain
            }
            BatchFailure::EarlierCommitFailed | BatchFailure::BlockedOthers => {
                RetryAction::ReadAgain
            }
            BatchFailure::Upload(error) => self.on_failed_upload(error),
            BatchFailure::Conflict(route, error) => {
                let hints = self.tables.entry(route.table.id).or_default();
                let conflicts = hints.conflicts_after_lookup.map_or(0, |earlier| earlier + 1);
                hints.conflicts_after_lookup = Some(conflicts);
                if conflicts < MAX_CONFLICTS_AFTER_LOOKUP {
                    return RetryAction::ReadAgain;
                }
                self.on_unexplained_failure(&route, error)
            }
            BatchFailure::RowsRejected(rejected) => RetryAction::Bisect(rejected),
            BatchFailure::Table(failure) => self.on_table_failure(failure),
        }
    }

    /// Has every table tried again, as the checkpoint may be past the batch that was to be skipped.
    fn forget_skips(&mut self) {
        for hints in self.tables.values_mut() {
            hints.skipped_for = None;
        }
    }

    /// Notes rows that the target rejects, and returns whether any of them is new.
    pub(crate) fn add_rejected_rows(&mut self, table: TableId, found: RejectedRows) -> bool {
        let rejected = &mut self.tables.entry(table).or_default().rejected_rows;
        let known = rejected.len();
        rejected.extend(found);
        rejected.len() > known
    }

    /// Goes on after [`RetryAction::Bisect`]. If that has found no new row, no row is to blame.
    pub(crate) fn on_rejected_rows(
        &mut self,
        step: &Step,
        error: Error,
        bisection: Bisection,
        can_try_in_place: bool,
    ) -> RetryAction {
        let Bisection::Found(found) = bisection else {
            return self.on_table_failure(Box::new(TableFailure::new(&step.route, error)));
        };
        let table = step.route.table.id;
        let had_rows = self.hints(table).is_some_and(|hints| !hints.rejected_rows.is_empty());
        let has_new_rows = self.add_rejected_rows(table, found);
        let hints = self.tables.entry(table).or_default();
        // A search after a rollback lacks the batch's earlier changes. And if many of its steps have
        // rejected rows, to start the batch over for each would take quadratic time.
        if can_try_in_place && !hints.has_trials_in_place && (had_rows || !has_new_rows) {
            hints.has_trials_in_place = true;
            return RetryAction::ReadAgain;
        }
        if has_new_rows {
            return RetryAction::ReadAgain;
        }
        let pause = FIRST_UNEXPLAINED_PAUSE * 2_u32.pow(hints.unexplained_failures);
        if hints.unexplained_failures + 1 < MAX_UNEXPLAINED_FAILURES {
            hints.unexplained_failures += 1;
            return RetryAction::ReadAgainAfter(pause);
        }
        self.on_unexplained_failure(&step.route, error)
    }

    /// Nothing shows that the table's changes are wrong, so they are never skipped.
    fn on_unexplained_failure(&mut self, route: &Arc<Route>, error: Error) -> RetryAction {
        self.on_table_failure(Box::new(TableFailure {
            may_skip: false,
            ..TableFailure::new(route, error)
        }))
    }

    fn on_table_failure(&mut self, failure: Box<TableFailure>) -> RetryAction {
        let id = failure.route.table.id;
        match failure.policy.unwrap_or(self.policies.table_error) {
            Policy::Ignore | Policy::Log if failure.may_skip => {
                let hints = self.tables.entry(id).or_default();
                hints.conflicts_after_lookup = None;
                hints.skipped_for = Some(failure.error.to_string());
                RetryAction::Skip(id)
            }
            Policy::Suspend | Policy::Ignore | Policy::Log => {
                self.tables.remove(&id);
                self.note_suspension(id, failure.cause);
                RetryAction::Suspend(failure)
            }
            Policy::Stop | Policy::Upsert | Policy::Duplicate => match failure.transaction {
                Some(position) => RetryAction::StopAt(position, failure.error),
                None => RetryAction::Stop(failure.error),
            },
        }
    }

    fn on_parallel_failure(&mut self, error: &Error) -> RetryAction {
        tracing::info!("writing the batch again, one table at a time: {error}");
        self.parallel_failures.retain(|time| time.elapsed() < PARALLEL_PAUSE);
        self.parallel_failures.push(Instant::now());
        if self.parallel_failures.len() == MAX_PARALLEL_FAILURES {
            tracing::warn!(
                "writing one table at a time for {} minutes, since batches keep failing in \
                 parallel: {error}. If that goes on, set parallelstatements=1",
                PARALLEL_PAUSE.as_secs() / 60
            );
        }
        RetryAction::ReadAgain
    }

    fn on_failed_upload(&mut self, error: Error) -> RetryAction {
        self.failed_uploads += 1;
        if error.is_transient() && self.failed_uploads < MAX_FAILED_UPLOADS {
            return RetryAction::Stop(error);
        }
        if self.bulk_pause().is_some() {
            let advice = "These rows are too many to go row by row, unless you set bulkthreshold=0";
            return RetryAction::Stop(Error::transient(error).advice(advice));
        }
        tracing::warn!("going row by row for {} minutes: {error}", BULK_PAUSE.as_secs() / 60);
        self.bulk_pause = Some((error.to_string(), Instant::now()));
        RetryAction::ReadAgain
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transform::route::tests::route;

    fn state(table_error: Policy) -> RetryState {
        let other = Policy::Log;
        RetryState::new(Policies {
            insert_conflict: other,
            update_missing: other,
            delete_missing: other,
            bad_value: other,
            table_error,
        })
    }

    fn is_skipped(state: &RetryState) -> bool {
        state.skip_reason(1).is_some()
    }

    #[test]
    fn a_skip_holds_for_one_batch_unless_that_fails() {
        let mut state = state(Policy::Log);
        let failure = BatchFailure::in_table(&route(1, "t"), Error::data("refused"));
        assert!(matches!(state.on_failure(failure), RetryAction::Skip(1)));
        assert!(is_skipped(&state));
        let used = state.take_used_hints(&HashSet::from([1]), &HashSet::from([1]));
        assert!(!is_skipped(&state));
        state.restore(used);
        assert!(is_skipped(&state));
    }

    #[test]
    fn conflicts_that_lookups_do_not_explain_suspend_the_table() {
        let mut state = state(Policy::Suspend);
        let conflict = || BatchFailure::Conflict(route(1, "t"), Error::data("duplicate"));
        for _ in 0..MAX_CONFLICTS_AFTER_LOOKUP {
            assert!(matches!(state.on_failure(conflict()), RetryAction::ReadAgain));
            assert!(state.looks_up_first(1));
        }
        assert!(matches!(state.on_failure(conflict()), RetryAction::Suspend(_)));
    }

    #[test]
    fn an_internal_error_is_never_blamed_on_a_table() {
        let failure = BatchFailure::in_table(&route(1, "t"), Error::internal("broken"));
        assert!(matches!(state(Policy::Ignore).on_failure(failure), RetryAction::Stop(_)));
    }

    #[test]
    fn a_failed_batch_is_tried_serially_and_three_pause_parallel_writes() {
        let mut state = state(Policy::Suspend);
        for tables_in_next_batch in [8, 8, 1] {
            state.on_failure(BatchFailure::InParallel(Error::transient("aborted")));
            assert_eq!(state.tables_at_once(8), 1);
            state.end_try();
            assert_eq!(state.tables_at_once(8), tables_in_next_batch);
        }
    }

    #[test]
    fn uploads_are_retried_before_bulk_is_paused() {
        let mut state = state(Policy::Suspend);
        let upload = || BatchFailure::Upload(Error::transient("timeout"));
        for _ in 1..MAX_FAILED_UPLOADS {
            assert!(matches!(state.on_failure(upload()), RetryAction::Stop(_)));
            assert_eq!(state.bulk_pause(), None);
        }
        assert!(matches!(state.on_failure(upload()), RetryAction::ReadAgain));
        assert_eq!(state.bulk_pause(), Some("timeout"));
    }
}
