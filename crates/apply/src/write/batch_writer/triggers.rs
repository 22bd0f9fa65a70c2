//! The writes that tell whose fault it is when a trigger in the target refuses a batch.

use std::sync::Arc;

use piste_connector::{Action, PreparedWrite, Target};

use super::BatchWriter;
use crate::failure::BatchFailure;
use crate::transform::route::Route;
use crate::transform::step::{Step, StepKind};
use crate::write::job::{CountCheck, Job};

impl<T: Target> BatchWriter<'_, T> {
    /// Notes that the next commit writes this table, in case it has deferred triggers.
    pub(super) fn note_triggers(&mut self, route: &Arc<Route>) -> Result<(), BatchFailure> {
        if self.binding(route)?.existing.fires_triggers {
            self.tables_with_triggers.insert(route.table.id, route.clone());
        }
        Ok(())
    }

    /// The writes that run the deferred triggers of the tables written so far. They have to come
    /// after all others. An error of the commit itself would name no table.
    pub(crate) async fn prepare_deferred_triggers(&mut self) -> Result<Vec<Job<T>>, BatchFailure> {
        let mut jobs = Vec::new();
        for route in std::mem::take(&mut self.tables_with_triggers).values() {
            let step = Step::without_rows(route, StepKind::RunDeferredTriggers);
            let (write, _) = self.prepare_step(&step).await?;
            jobs.push(Job::Step { write, step, count_check: CountCheck::Off });
        }
        Ok(jobs)
    }

    /// A trial that has the step's statements and none of its rows. `None` if the table has no
    /// trigger that could refuse those.
    pub(in crate::write) async fn prepare_trial_without_rows(
        &self,
        step: &Step,
    ) -> Result<Option<PreparedWrite<T>>, BatchFailure> {
        if !self.binding(&step.route)?.existing.fires_triggers {
            return Ok(None);
        }
        let mut write = self.write_for(step)?;
        let (Action::Append(_, rows) | Action::Change(rows)) = &mut write.action else {
            return Ok(None);
        };
        rows.pieces.clear();
        // A list of inline values cannot be empty.
        rows.inline = None;
        let prepared = self.preparer.prepare(write).await;
        Ok(Some(prepared.map_err(|error| BatchFailure::in_transfer(&step.route, error))?))
    }
}
