//! Gets capture instances for tables that are to join the trail, in a task beside the stream.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use piste_connector::{FollowedTable, TableToCapture};
use piste_model::{Error, Position, Result};
use tokio::task::JoinHandle;

use super::context::SourceContext;
use super::current_table::CurrentTable;
use super::instances::CaptureInstance;
use super::registry::{InstanceRequest, Reservation};
use super::source_state::SourceState;
use crate::catalog::ObjectId;

/// What a task has found for one definition of a table.
struct Provided {
    current: Arc<CurrentTable>,
    instance: Result<CaptureInstance>,
    reservation: Reservation,
}

pub(super) struct Enabler {
    context: Arc<SourceContext>,
    task: Option<JoinHandle<Vec<Provided>>>,
    /// What nobody has taken yet.
    provided: HashMap<ObjectId, Provided>,
    /// For the instances that have been handed out, until the trail has them.
    reservations: Vec<Reservation>,
}

impl Enabler {
    pub(super) fn new(context: Arc<SourceContext>) -> Self {
        Self { context, task: None, provided: HashMap::new(), reservations: Vec::new() }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.task.as_ref().is_some_and(|task| !task.is_finished())
    }

    /// Notes that the trail has all that was handed out, as far as it wants that.
    pub(super) fn end_reservations(&mut self) {
        self.reservations.clear();
    }

    /// Gives each table an instance. One that has none within `patience` gets a transient error,
    /// and its instance from a later call.
    ///
    /// `currents` has the definition of each of `tables`. DDL up to `read_through` is taken to be
    /// part of those definitions.
    pub(super) async fn enable(
        &mut self,
        tables: &[TableToCapture],
        currents: Vec<Result<Arc<CurrentTable>>>,
        read_through: &Position,
        patience: Duration,
    ) -> Result<Vec<Result<FollowedTable>>> {
        self.collect(patience).await?;
        let mut earlier = std::mem::take(&mut self.provided);
        let mut missing = Vec::new();
        for (table, current) in tables.iter().zip(&currents) {
            let Ok(current) = current else { continue };
            match earlier
                .remove(&current.object())
                .filter(|provided| provided.current.table == current.table)
            {
                Some(provided) => drop(self.provided.insert(current.object(), provided)),
                None => missing.push((current.clone(), table.since.clone())),
            }
        }
        if self.task.is_none() && !missing.is_empty() {
            self.task = Some(tokio::spawn(provide(self.context.clone(), missing)));
            self.collect(patience).await?;
        }
        let hand_out = |(table, current): (&TableToCapture, Result<Arc<CurrentTable>>)| {
            self.hand_out(table, current?.as_ref(), read_through)
        };
        Ok(tables.iter().zip(currents).map(hand_out).collect())
    }

    /// Takes in the task's outcome, if it ends in time.
    async fn collect(&mut self, patience: Duration) -> Result<()> {
        let Some(task) = &mut self.task else { return Ok(()) };
        if let Ok(ended) = tokio::time::timeout(patience, task).await {
            self.task = None;
            let provided = ended.map_err(Error::internal)?;
            self.provided
                .extend(provided.into_iter().map(|provided| (provided.current.object(), provided)));
        }
        Ok(())
    }

    fn hand_out(
        &mut self,
        table: &TableToCapture,
        current: &CurrentTable,
        read_through: &Position,
    ) -> Result<FollowedTable> {
        let Some(provided) = self.provided.remove(&current.object()) else {
            return Err(Error::transient(format!("CDC is being enabled on {}", table.name)));
        };
        self.reservations.push(provided.reservation);
        let instance = provided.instance?;
        let needed_after = table.since.as_ref().unwrap_or(read_through).clone();
        let ddl_through = needed_after.max(instance.start(&current.table)?.position());
        let state = instance.source_state(&current.table, table.needs_old_rows, ddl_through)?;
        SourceState { partitions: current.catalog.partitions.clone(), ..state }
            .with_table(&current.table)
    }
}

impl Drop for Enabler {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}

/// Each table comes with the position from which its changes are needed, if that is before now.
async fn provide(
    context: Arc<SourceContext>,
    tables: Vec<(Arc<CurrentTable>, Option<Position>)>,
) -> Vec<Provided> {
    let reservations: Vec<_> = tables.iter().map(|_| Reservation::default()).collect();
    let mut requests = Vec::new();
    for ((current, since), reservation) in tables.iter().cloned().zip(&reservations) {
        requests.push(Ok(InstanceRequest {
            current,
            in_use: None,
            since,
            reservation: Arc::downgrade(reservation),
        }));
    }
    let outcome =
        async { context.registry.provide(&mut context.server.connect().await?, requests).await };
    let instances = outcome.await.unwrap_or_else(|error| vec![Err(error); tables.len()]);
    let provided = tables.into_iter().zip(instances).zip(reservations);
    provided
        .map(|(((current, _), instance), reservation)| Provided { current, instance, reservation })
        .collect()
}
