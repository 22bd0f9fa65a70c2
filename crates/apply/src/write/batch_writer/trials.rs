//! Writes a step without the rows that the target rejects, and without starting its batch over.

use std::collections::VecDeque;

use piste_connector::Target;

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
}
