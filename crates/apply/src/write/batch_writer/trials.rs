//! Prepares trials, and writes a step without its rejected rows and without starting its batch over.

use std::collections::VecDeque;

use piste_connector::{Action, PreparedWrite, Target};

use super::BatchWriter;
use crate::failure::BatchFailure;
use crate::transform::step::Step;
use crate::write::bisect::find_rejected_rows_in_place;
use crate::write::job::CountCheck;

impl<T: Target> BatchWriter<'_, T> {
    /// Tries the step in the open transaction, applies the policies to what is rejected, and writes
    /// the rest.
    pub(super) async fn write_after_trials(
        &mut self,
        step: Step,
        check: CountCheck,
    ) -> Result<(), BatchFailure> {
        let mut unwritten = VecDeque::from(self.apply_policies(step).await?);
        while let Some(step) = unwritten.pop_front() {
            if self.note_rejected_rows(&step).await? {
                for rest in self.apply_policies(step).await?.into_iter().rev() {
                    unwritten.push_front(rest);
                }
            } else {
                // If it is rejected and no row is to blame, the batch fails here.
                self.write_steps(vec![step], check).await?;
            }
        }
        Ok(())
    }

    /// Returns whether trials have found rows of the step that were not known to be rejected.
    async fn note_rejected_rows(&mut self, step: &Step) -> Result<bool, BatchFailure> {
        if step.rows() == 0 {
            return Ok(false);
        }
        let policy = self.context.config.policies.bad_value;
        let rejected = find_rejected_rows_in_place(self, step, policy).await?;
        Ok(self.retry.add_rejected_rows(step.route.table.id, rejected))
    }

    /// Prepares a write that will be rolled back, and so is not counted.
    pub(in crate::write) async fn prepare_trial(
        &self,
        step: &Step,
    ) -> Result<PreparedWrite<T>, BatchFailure> {
        let (write, _) = self.prepare_step(step).await?;
        Ok(write)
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
