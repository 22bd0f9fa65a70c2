//! Turns a batch into steps, and applies the policies for conflicts and bad values to them.

use std::sync::Arc;

use piste_connector::Target;
use piste_home::Policy;
use piste_model::{Error, Seq, TableDef};

use super::BatchWriter;
use crate::failure::BatchFailure;
use crate::read::batch::{ChangedTables, LoadAction, TrailChanges};
use crate::transform::lookups::Lookups;
use crate::transform::mode::ModeSteps;
use crate::transform::route::Route;
use crate::transform::staging::StagingRows;
use crate::transform::stamp::Stamper;
use crate::transform::step::{Step, StepKind};
use crate::transform::transfer::TransferPolicy;
use crate::transform::transformer::Transformer;
use crate::write::conflicts::ConflictResolver;
use crate::write::exceptions::Exception;

impl<T: Target> BatchWriter<'_, T> {
    pub(super) fn transformer(&mut self) -> Transformer<'_, T> {
        let transfer = TransferPolicy::new::<T>(self.context.config, self.retry.bulk_pause());
        let machine = self.context.machine();
        let commits = &self.commits;
        Transformer {
            context: self.context,
            bindings: &self.bindings,
            preparer: &self.preparer,
            lookups: Lookups::within(self.committer.transaction(), transfer),
            modes: ModeSteps {
                machine,
                stamper: Stamper { commits, now: machine.now() },
                staging: StagingRows { machine, commits, last_order: &mut self.last_order },
            },
            activity: &mut self.statistics.activity,
        }
    }

    /// The steps for a batch's loads, in order.
    pub(super) async fn load_steps(
        &mut self,
        loads: Vec<(Arc<TableDef>, LoadAction)>,
    ) -> Result<Vec<Step>, BatchFailure> {
        let mut steps = Vec::new();
        for (table, action) in loads {
            // Without the step that empties or publishes, rows would double or a whole load be lost.
            if !matches!(action, LoadAction::Rows(..))
                && let Some(reason) = self.retry.skip_reason(table.id)
                && let Some(route) = self.context.routes.of(&table)
            {
                return Err(BatchFailure::in_table(&route, Error::data(reason)).without_skipping());
            }
            if let Some(route) = self.route_unless_skipped(&table, 0)? {
                steps.extend(self.transformer().load_steps(&table, &route, action).await?);
            }
        }
        Ok(steps)
    }

    /// The steps for a batch's changes, in order.
    pub(super) async fn change_steps(
        &mut self,
        tables: ChangedTables,
        changes: TrailChanges,
    ) -> Result<Vec<Step>, BatchFailure> {
        let mut routes = Vec::new();
        for (table, first_seq) in tables.into_values() {
            routes.extend(self.route_unless_skipped(&table, first_seq)?);
        }
        self.transformer().change_steps(changes, routes).await
    }

    /// The table's route, unless a rule excludes it or `ontableerror` leaves it out of this batch.
    fn route_unless_skipped(
        &mut self,
        table: &Arc<TableDef>,
        seq: Seq,
    ) -> Result<Option<Arc<Route>>, BatchFailure> {
        let Some(route) = self.context.routes.of(table) else { return Ok(None) };
        route.check_fit().map_err(|error| BatchFailure::in_table(&route, error))?;
        let is_first_step = self.statistics.tables.insert(table.id);
        let Some(error) = self.retry.skip_reason(table.id) else { return Ok(Some(route)) };
        self.statistics.inexact_tables.insert(table.id);
        if is_first_step && self.context.config.policies.table_error == Policy::Log {
            let error = format!("{error}; the table's changes in this batch were skipped");
            self.exceptions.push(Exception::of_table(&table.name, "TABLE", seq, error));
        }
        Ok(None)
    }

    /// Applies the policies to a step, and returns what is left to write.
    pub(super) async fn apply_policies(
        &mut self,
        mut step: Step,
    ) -> Result<Vec<Step>, BatchFailure> {
        let route = step.route.clone();
        let id = route.table.id;
        let binding = self.binding(&route)?;
        let mut resolver = ConflictResolver::new(self.context, &binding, &self.commits);
        let rejected = self.retry.hints(id).map(|hints| &hints.rejected_rows);
        resolver.remove_bad_values::<T>(&mut step, rejected)?;
        // A reload would fail at such values too.
        let has_bad_values = !resolver.exceptions.is_empty();
        let purpose =
            if has_bad_values { "once their cause is fixed" } else { "to be sure of the others" };
        let mut duplicates = None;
        if matches!(step.kind, StepKind::Change(_))
            && self.retry.looks_up_first(id)
            && step.rows() > 0
        {
            let lookups = Lookups::within(self.committer.transaction(), self.transfer());
            duplicates = Some(resolver.resolve_conflicts(&lookups, &mut step).await?);
        }
        if resolver.has_applied_policy || !route.filters.is_empty() {
            self.statistics.inexact_tables.insert(id);
        }
        if let Some(first) = resolver.exceptions.first() {
            self.statistics.warnings.push(format!(
                "{}, row {}: {}. The exceptions table lists {} such rows of this batch; \
                 {purpose}, run {}",
                first.table,
                first.key.as_deref().unwrap_or_default(),
                first.error,
                resolver.exceptions.len(),
                self.context.reload_command(route.name())
            ));
        }
        self.exceptions.append(&mut resolver.exceptions);
        // One count of deleted rows cannot show a missing row beside an optional delete.
        let reports_missing_rows = self.context.config.policies.delete_missing != Policy::Ignore;
        let optional_deletes =
            if reports_missing_rows { step.split_off_optional_deletes()? } else { None };
        let steps = optional_deletes.into_iter().chain([step]).chain(duplicates);
        Ok(steps.filter(Step::has_effect).collect())
    }
}
