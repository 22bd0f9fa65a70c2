//! Prepares a table's added columns beside the change stream: gets a capture instance that has
//! them, and scans their values. Until then the table is replicated without them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use piste_model::{Column, Error, Result};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::added_columns::ColumnScan;
use super::context::SourceContext;
use super::current_table::CurrentTable;
use super::instances::{CaptureInstance, Instances};
use super::registry::{InstanceRequest, Reservation};
use super::schema::LastStep;

/// After a failure the work is tried again in this time.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const TRANSIENT_RETRY_PAUSE: Duration = Duration::from_secs(1);
/// So many transient failures in a row are no problem yet.
const MAX_QUIET_FAILURES: u32 = 3;
const PARALLEL_SCANS: usize = 4;

/// The stream's side of the work on one table.
pub(super) struct Addition {
    current: Arc<CurrentTable>,
    columns: Vec<Column>,
    pub(super) reservation: Reservation,
    phase: Phase,
    /// Why the last try has failed, and how many have.
    failure: Option<(Error, u32)>,
    /// `None` until the table's DDL is planned.
    pub(super) step: Option<LastStep>,
}

enum Phase {
    Due(Instant),
    Running(oneshot::Receiver<Result<Prepared>>),
    Prepared(Box<Prepared>),
}

/// What the stream needs to replicate the columns.
pub(super) struct Prepared {
    pub(super) instance: CaptureInstance,
    pub(super) scan: ColumnScan,
}

/// A task's side of the work on one table.
pub(super) struct AdditionJob {
    request: InstanceRequest,
    columns: Vec<Column>,
    outcome: oneshot::Sender<Result<Prepared>>,
}

impl Addition {
    pub(super) fn new(current: Arc<CurrentTable>, columns: Vec<Column>) -> Self {
        let phase = Phase::Due(Instant::now());
        Self {
            current,
            columns,
            reservation: Reservation::default(),
            phase,
            failure: None,
            step: None,
        }
    }

    /// Why the columns have to wait, if an operator should know.
    pub(super) fn obstacle(&self) -> Option<Error> {
        let (error, failures) = self.failure.as_ref()?;
        let column = &self.columns.first()?.name;
        let context =
            format!("column {column} of {} waits to be replicated", self.current.table.name);
        (!error.is_transient() || *failures > MAX_QUIET_FAILURES)
            .then(|| error.clone().context(context))
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.obstacle().is_none()
    }

    /// The job for a task, if a try is due. `in_use` is the instance that the table is read from.
    pub(super) fn start_if_due(&mut self, in_use: &str) -> Option<AdditionJob> {
        if !matches!(self.phase, Phase::Due(time) if time <= Instant::now()) {
            return None;
        }
        let (outcome, receiver) = oneshot::channel();
        self.phase = Phase::Running(receiver);
        let request = InstanceRequest {
            current: self.current.clone(),
            in_use: Some(in_use.to_owned()),
            since: None,
            reservation: Arc::downgrade(&self.reservation),
        };
        Some(AdditionJob { request, columns: self.columns.clone(), outcome })
    }

    /// Takes in the outcome of a try that has ended.
    pub(super) fn collect(&mut self) -> Result<()> {
        let Phase::Running(receiver) = &mut self.phase else { return Ok(()) };
        match receiver.try_recv() {
            Ok(Ok(prepared)) => {
                self.phase = Phase::Prepared(Box::new(prepared));
                self.failure = None;
            }
            Ok(Err(error)) => {
                let pause = if error.is_transient() { TRANSIENT_RETRY_PAUSE } else { RETRY_PAUSE };
                self.phase = Phase::Due(Instant::now() + pause);
                let earlier_failures = self.failure.as_ref().map_or(0, |(_, failures)| *failures);
                self.failure = Some((error, earlier_failures + 1));
            }
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Closed) => {
                return Err(Error::internal("the task for an added column has vanished"));
            }
        }
        Ok(())
    }

    /// The new definition, the step to it and what that needs, once all three are there.
    pub(super) fn ready(&mut self) -> Option<(&CurrentTable, &LastStep, &mut Prepared)> {
        match (&self.step, &mut self.phase) {
            (Some(step), Phase::Prepared(prepared)) => Some((&self.current, step, prepared)),
            _ => None,
        }
    }
}

/// Does the work for some tables, which share one wait for the capture job.
pub(super) async fn prepare(context: Arc<SourceContext>, jobs: Vec<AdditionJob>) {
    let instances = match provide_instances(&context, &jobs).await {
        Ok(instances) => instances,
        Err(error) => vec![Err(error); jobs.len()],
    };
    let scan = |(mut job, instance): (AdditionJob, Result<CaptureInstance>)| {
        let loader = &context.loader;
        async move {
            let scan = async {
                let instance = instance?;
                Ok(Prepared {
                    instance,
                    scan: ColumnScan::run(loader, &job.request.current.table, &job.columns).await?,
                })
            };
            // The stream no longer waits for a table that has changed again.
            tokio::select! {
                outcome = scan => drop(job.outcome.send(outcome)),
                () = job.outcome.closed() => {}
            }
        }
    };
    stream::iter(jobs.into_iter().zip(instances)).for_each_concurrent(PARALLEL_SCANS, scan).await;
}

/// An instance for each job, unless capturing its columns would do harm that is not accepted.
async fn provide_instances(
    context: &SourceContext,
    jobs: &[AdditionJob],
) -> Result<Vec<Result<CaptureInstance>>> {
    let connection = &mut context.server.connect().await?;
    let size_limit = context.unaccepted_size_limit(connection).await?;
    let ids: Vec<_> = jobs.iter().map(|job| job.request.current.object()).collect();
    let existing = Instances::read(connection, &ids).await?;
    let check = |job: &AdditionJob| {
        let current = &job.request.current;
        let harm = size_limit
            .and_then(|limit| current.size_limit_problem(limit, existing.of(current.object())));
        match harm.or_else(|| context.unaccepted_risk(current, &job.columns)) {
            Some(obstacle) => Err(obstacle),
            None => Ok(job.request.clone()),
        }
    };
    context.registry.provide(connection, jobs.iter().map(check).collect()).await
}
