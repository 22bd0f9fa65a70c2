//! The checks that keep a table's DDL or load from harming the rows in the target.

use piste_connector::{ExistingTable, Target};
use piste_home::Policy;
use piste_model::{Error, LoadOption, SuspensionCause, WriteMode};
use piste_rules::preset_markers;

use super::TableDdl;
use crate::context::Context;
use crate::failure::{BatchFailure, TableFailure};
use crate::schema::load_plan::Found;
use crate::schema::meta_columns::check_no_other_past;
use crate::schema::reload_guard::ReloadVerdict;

impl<T: Target> TableDdl<'_, '_, T> {
    /// Refuses a reload that would erase rows which only the target has.
    pub(super) async fn check_reload(&mut self) -> Result<(), BatchFailure> {
        let Some((_, ReloadVerdict::Ask { rows_at_risk })) = &self.load else { return Ok(()) };
        let route = &self.plan.route;
        let reload = self.context.reload_command(route.name());
        let error = Error::data(format!(
            "its reload could erase {rows_at_risk}. Choose: {reload} option=T replaces all its \
             rows, and option=A adds and updates the source's rows and keeps the others"
        ));
        let name = self.plan.first_name.as_ref().unwrap_or(&route.table.name);
        if self.will_be_reloaded
            || self.steps_done().is_some()
            || self.find_rows(name).await? != Found::Rows
        {
            return Ok(());
        }
        let cause = SuspensionCause::UnchosenLoadOption;
        let failure = TableFailure::new(route, error);
        Err(TableFailure { cause, may_skip: false, policy: Some(Policy::Suspend), ..failure }
            .into())
    }

    /// Refuses to drop a table that another apply writes too, with no key to tell their rows apart.
    pub(super) fn check_drop(&self) -> Result<(), BatchFailure> {
        let route = &self.plan.route;
        let is_drop = self.plan.definition.is_none() && !route.mode.keeps_past();
        let Some(other) = self.other_writer.filter(|_| is_drop && !route.table.has_shard()) else {
            return Ok(());
        };
        let error = Error::data(format!(
            "it was dropped at the source, and apply {other} writes {} too. To keep that table, add \
             {}:keep to ddldrop",
            route.table.name,
            route.name()
        ));
        Err(self.failure(error).without_skipping())
    }

    /// Refuses a new key where the write mode cannot keep the table's rows under it.
    pub(super) fn check_key(&self) -> Result<(), BatchFailure> {
        let route = &self.plan.route;
        let reload = self.context.reload_command(route.name());
        let is_reloaded =
            self.will_be_reloaded || self.load_option().is_some_and(LoadOption::replaces_rows);
        let problem = match route.mode {
            _ if !self.plan.changes_key => return Ok(()),
            WriteMode::Staging if !is_reloaded => format!(
                "its key has changed, and the staged rows cannot be merged by the new one. Run {reload}"
            ),
            mode if mode.keeps_past() && !self.gets_new_table() => format!(
                "its key has changed, and its past rows have the old one. Rename the target's \
                 table to keep those, and run {reload} option=R"
            ),
            _ => return Ok(()),
        };
        let failure = self.ddl_failure(Error::data(problem));
        Err(if route.mode.keeps_past() { failure.without_skipping() } else { failure })
    }

    /// Refuses a rename that would let in the rows which a subset keeps out.
    pub(super) fn check_subset(&self) -> Result<(), BatchFailure> {
        let route = &self.plan.route;
        let Some(old) = &self.plan.old else { return Ok(()) };
        let is_kept =
            |condition: &String| route.subsets.iter().any(|it| it.condition == *condition);
        let Some(lost) = old.subsets.iter().find(|subset| !is_kept(&subset.condition)) else {
            return Ok(());
        };
        Err(self.unfit(Error::config(format!(
            "subset={} holds for it under its old name, {}, and not under the new one. Add the \
             new name to the subset's mask, or take the old one out",
            lost.id,
            old.name()
        ))))
    }

    fn gets_new_table(&self) -> bool {
        self.will_be_recreated || self.load_option() == Some(LoadOption::Recreate)
    }

    /// Refuses to treat a table under one write mode while it holds the rows of another.
    pub(super) async fn check_mode(&mut self) -> Result<(), BatchFailure> {
        let plan = self.plan;
        let route = &plan.route;
        let Some(name) = plan.first_name.as_ref().filter(|_| !self.gets_new_table()) else {
            return Ok(());
        };
        if let Some(old) = plan.old.as_ref().filter(|old| old.mode != route.mode) {
            let error = Error::config(format!(
                "writemode gives it the mode {} under its old name, {}, and {} under the new one. \
                 Give both names one mode",
                old.mode,
                old.name(),
                route.mode
            ));
            return Err(self.unfit(error));
        }
        if self.old_markers.is_some()
            && let Some(existing) = self.describe(name).await?
        {
            self.check_no_other_past(&existing)?;
        }
        Ok(())
    }

    pub(super) fn check_no_other_past(&self, existing: &ExistingTable) -> Result<(), BatchFailure> {
        let dialect = self.writer.preparer().dialect();
        let mut markers = self.old_markers.cloned().unwrap_or_default();
        // An implicit load, as after `piste recover`, goes into a table that this apply has written.
        let load = self.plan.load_for(self.context.config.id);
        if self.plan.first_name.is_none() && !load.is_some_and(|load| load.is_implicit) {
            markers.extend(preset_markers());
        }
        check_no_other_past(self.context, dialect, &self.plan.route, existing, Some(&markers))
            .map_err(|error| self.unfit(error))
    }

    /// The failure of a table that the settings do not fit.
    fn unfit(&self, error: Error) -> BatchFailure {
        TableFailure::of_settings(&self.plan.route, error).into()
    }

    /// Refuses to write changes again that a removed apply has written, where they would count twice.
    pub(super) async fn check_not_applied_before(
        &mut self,
        option: Option<LoadOption>,
    ) -> Result<(), BatchFailure> {
        let Context { worker, config, capture, .. } = self.context;
        let route = &self.plan.route;
        let problem = if route.mode.keeps_past() && self.plan.old.is_none() {
            format!(
                "an apply that was removed has written the trail's changes to {}, so they would be \
                 recorded twice. Rename the target's table to keep it",
                route.table.name
            )
        } else if route.table.is_keyless() && option.is_none() {
            format!(
                "{} has no key, and an apply that was removed has written the trail's changes to \
                 it, so its rows would double. Run {}",
                route.name(),
                self.context.reload_command(route.name())
            )
        } else {
            return Ok(());
        };
        if worker.home.applied_by_removed(*capture, &config.connection)? <= self.moment.seq
            || self.find_rows(&route.table.name).await? != Found::Rows
        {
            return Ok(());
        }
        Err(self.failure(Error::data(problem)))
    }
}
