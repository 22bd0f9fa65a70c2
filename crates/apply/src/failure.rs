//! The ways in which a batch can fail.

use std::sync::Arc;

use piste_home::Policy;
use piste_model::{Error, ErrorClass, ErrorScope, Position, SuspensionCause, TableId, TableName};

use crate::transform::route::Route;
use crate::transform::step::{Step, StepKind};

const REJECTED_LOAD_ADVICE: &str = "No policy skips a row of a reload. Change the target's table so \
     that it takes the row; or fix the row at the source, and reload the table again";

/// Why a batch was not committed. [`crate::retry::RetryState`] decides what happens next.
#[derive(Debug)]
pub(crate) enum BatchFailure {
    /// The connection or the process has to start over.
    Fatal(Error),
    /// The target's checkpoint is not the one that the batch was read from.
    CheckpointMoved,
    /// Its rows were written early, and then the batch before it failed.
    EarlierCommitFailed,
    /// Its rows were written early, and another session had to wait for their locks.
    BlockedOthers,
    /// Rows could not be sent in bulk.
    Upload(Error),
    /// Row counts or a unique index show that the table's rows are not the expected ones.
    Conflict(Arc<Route>, Error),
    RowsRejected(Box<RejectedStep>),
    Table(Box<TableFailure>),
    /// One of several statements that ran at the same time has failed. That ends the transaction
    /// for all, so the error may not be the cause.
    InParallel(Error),
}

/// A step in which the target has rejected some value, without saying which.
#[derive(Debug)]
pub(crate) struct RejectedStep {
    pub(crate) step: Step,
    pub(crate) error: Error,
    /// The changes of its table that were written just before it, and are rolled back by now.
    /// Empty for a target with savepoints.
    pub(crate) earlier_steps: Vec<Step>,
}

/// A failure of one table as a whole.
#[derive(Debug)]
pub(crate) struct TableFailure {
    pub(crate) route: Arc<Route>,
    pub(crate) error: Error,
    /// The policy to follow in place of `ontableerror`.
    pub(crate) policy: Option<Policy>,
    /// The name that its target table has just now, or `None` if there is none yet.
    pub(crate) target_name: Option<TableName>,
    pub(crate) cause: SuspensionCause,
    /// Whether `ignore` and `log` may leave the table out of the batch. Otherwise they suspend it.
    pub(crate) may_skip: bool,
    /// The position of the source transaction that is to blame, if one is.
    pub(crate) transaction: Option<Position>,
}

impl TableFailure {
    pub(crate) fn new(route: &Arc<Route>, error: Error) -> Self {
        let target_name = Some(route.table.name.clone());
        let cause = match error.scope {
            ErrorScope::Lock => SuspensionCause::Lock,
            ErrorScope::Privilege => SuspensionCause::Config,
            _ if route.settings_error.is_some() => SuspensionCause::Config,
            _ => SuspensionCause::Data,
        };
        let may_skip = cause == SuspensionCause::Data;
        Self {
            route: route.clone(),
            error,
            policy: None,
            target_name,
            cause,
            may_skip,
            transaction: None,
        }
    }

    /// For a table that the apply's settings do not fit. The next start tries again.
    pub(crate) fn of_settings(route: &Arc<Route>, error: Error) -> Self {
        Self { cause: SuspensionCause::Config, may_skip: false, ..Self::new(route, error) }
    }
}

impl From<Error> for BatchFailure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl From<TableFailure> for BatchFailure {
    fn from(failure: TableFailure) -> Self {
        Self::Table(Box::new(failure))
    }
}

impl BatchFailure {
    /// Classifies an error that came up in work on this table.
    pub(crate) fn in_table(route: &Arc<Route>, error: Error) -> Self {
        match (error.class, error.scope) {
            (_, ErrorScope::Lock) => TableFailure::new(route, error).into(),
            (ErrorClass::Transient | ErrorClass::Internal, _)
            | (ErrorClass::Config, ErrorScope::Process | ErrorScope::Bulk) => Self::Fatal(error),
            _ => TableFailure::new(route, error).into(),
        }
    }

    /// The table that is to blame, if one is.
    pub(crate) fn table(&self) -> Option<TableId> {
        match self {
            Self::Conflict(route, _) => Some(route.table.id),
            Self::RowsRejected(rejected) => Some(rejected.step.route.table.id),
            Self::Table(failure) => Some(failure.route.table.id),
            Self::Fatal(_)
            | Self::CheckpointMoved
            | Self::EarlierCommitFailed
            | Self::BlockedOthers
            | Self::Upload(_)
            | Self::InParallel(_) => None,
        }
    }

    /// What has gone wrong, without what is to be done about it.
    pub(crate) fn into_error(self) -> Error {
        match self {
            Self::CheckpointMoved => Error::transient("the target's checkpoint has moved"),
            Self::EarlierCommitFailed => Error::transient("the batch before this one has failed"),
            Self::BlockedOthers => Error::transient("a batch that waited blocked another session"),
            Self::RowsRejected(rejected) => rejected.error,
            Self::Table(failure) => failure.error,
            Self::Fatal(error)
            | Self::Upload(error)
            | Self::Conflict(_, error)
            | Self::InParallel(error) => error,
        }
    }

    /// The same failure, which no policy may get past by leaving the table out.
    pub(crate) fn without_skipping(mut self) -> Self {
        if let Self::Table(failure) = &mut self {
            failure.may_skip = false;
        }
        self
    }

    /// The same failure, of a step that came after these.
    pub(crate) fn after_steps<'a>(mut self, steps: impl Iterator<Item = &'a Step>) -> Self {
        if let Self::RowsRejected(rejected) = &mut self {
            let table = rejected.step.route.table.id;
            let changes_table = |step: &&Step| {
                step.route.table.id == table && matches!(step.kind, StepKind::Change(_))
            };
            rejected.earlier_steps = steps.filter(changes_table).cloned().collect();
        }
        self
    }

    /// Classifies an error that came up while this table's rows were sent to the target.
    pub(crate) fn in_transfer(route: &Arc<Route>, error: Error) -> Self {
        match error.scope {
            ErrorScope::Bulk => Self::Upload(error),
            _ => Self::in_table(route, error),
        }
    }

    /// Classifies the error of a step's write.
    pub(crate) fn in_step(step: &Step, error: Error) -> Self {
        let error = error_in_step(step, error);
        match error.scope {
            ErrorScope::Key => Self::Conflict(step.route.clone(), error),
            ErrorScope::Row if step.rows() > 0 => {
                let rejected =
                    RejectedStep { step: step.clone(), error, earlier_steps: Vec::new() };
                Self::RowsRejected(Box::new(rejected))
            }
            ErrorScope::Row
                if matches!(step.kind, StepKind::Publish(_) | StepKind::Reconcile(_)) =>
            {
                Self::in_table(&step.route, error.advice(REJECTED_LOAD_ADVICE))
            }
            _ => Self::in_table(&step.route, error),
        }
    }
}

/// The error of a step's write, with the name of its table.
pub(crate) fn error_in_step(step: &Step, error: Error) -> Error {
    error.context(format!("writing {}", step.route.table.name))
}
