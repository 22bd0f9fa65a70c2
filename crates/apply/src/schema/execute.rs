//! Carries out a record that defines tables, one table after another, and decides what a table's
//! failure means for the rest.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use piste_connector::{Target, TargetDialect};
use piste_home::Policy;
use piste_model::{
    Error, ErrorClass, LoadOption, LoadPlan, Moment, Result, Seq, SuspensionCause, TableDef,
    TableId, TableName, TableState,
};
use piste_trail::{CaptureState, Pause, Tables};

use super::constraints::add_constraints_before_leaving;
use super::name_index::NameIndex;
use super::outdated_names::free_outdated_names;
use super::plan::{NormalizeName, TablePlan, TargetNames, normalize_table_name};
use super::record_plan::plan_record;
use super::reload_guard::{ReloadGuard, ReloadVerdict};
use super::step_count::recount_steps;
use super::table_ddl::{TableDdl, TableOutcome};
use super::taken_names::{HolderPlace, NameHolder, substitute_names, taken_names};
use crate::context::Context;
use crate::failure::{BatchFailure, TableFailure};
use crate::read::batch_reader::BatchReader;
use crate::read::batch_reader::edits::{DefinedTable, RowsOutcome};
use crate::transform::routes::Routes;
use crate::write::batch_writer::BatchWriter;
use crate::write::exceptions::Exception;

/// Carries out the record at `seq`, and moves the reader past it. All before it must be committed.
pub(crate) async fn define_tables<T: Target>(
    context: &Context<'_>,
    reader: &mut BatchReader<'_>,
    writer: &mut BatchWriter<'_, T>,
    names: &mut NameIndex,
    seq: Seq,
    record: &Tables,
) -> Result<(), BatchFailure> {
    let preparer = writer.preparer().clone();
    let normalize_name = |name: &str| preparer.dialect().normalize_name(name);
    names.add_record(&context.routes, &normalize_name, reader.capture_state(), record);
    let plan_with = |routes: &Routes, reader: &BatchReader<'_>| {
        plan_record(context.config, routes, reader, &normalize_name, seq, record)
    };
    let mut plans = plan_with(&context.routes, reader);
    let substitutes = substitute_names(context, reader, &normalize_name, seq, &plans)?;
    if !substitutes.is_empty() {
        reader.add_substitute_names(substitutes);
        context.routes.set_substitutes(&reader.checkpoint().substitute_names);
        plans = plan_with(&context.routes, reader);
    }
    let need_old_rules = recount_steps(context, reader, &plans, plan_with)?;
    let gone = record.defined.iter().filter(|defined| defined.metadata.pause == Some(Pause::Gone));
    for table in gone.map(|gone| gone.table.id).chain(record.kept_in_targets.iter().copied()) {
        add_constraints_before_leaving(context, reader, writer, table).await?;
    }
    let mut defined = Vec::new();
    if !plans.is_empty() {
        writer.commit_checkpoint(reader.checkpoint_to_store()).await?;
        free_outdated_names(reader, writer, &normalize_name, &plans).await?;
        let latest = context.latest_state()?;
        // A table that is defined again later may have a name by then that does not collide.
        let is_final = |table: &&Arc<TableDef>| {
            latest.tables.get(&table.id).is_some_and(|now| now.defined_at <= seq)
        };
        let planned_routes = plans.iter().map(|plan| &plan.route);
        let tables =
            names.possible_namesakes(&normalize_name, reader.capture_state(), planned_routes);
        let final_routes = context.routes.all(tables.into_iter().filter(is_final));
        let dropped = plans.iter().filter_map(TablePlan::kept_after_drop);
        let dropped = dropped.chain(&reader.checkpoint().dropped_tables);
        let dropped_names =
            dropped.map(|name| normalize_table_name(&normalize_name, name)).collect();
        let mut execution = Execution {
            context,
            taken_names: taken_names(context, reader, &normalize_name)?,
            moment: reader.moment_of_definition(seq, record),
            moment_before: reader.moment(),
            reader,
            writer,
            normalize_name: &normalize_name,
            seq,
            latest: &latest,
            final_names: TargetNames::of(&normalize_name, &final_routes),
            guard: ReloadGuard::new(context)?,
            dropped_names,
            need_old_rules,
        };
        defined = execution.run(&plans).await?;
    }
    let abandoned = abandoned_tables(context, reader, record);
    reader.pass_definition(seq, record, defined, abandoned);
    context.routes.set_substitutes(&reader.checkpoint().substitute_names);

    context.worker.reporter.record(|activity| {
        for table in record.changed(|id| reader.earlier_table(id)) {
            if reader.reads(table) {
                activity.of(table).ddl += 1;
            }
        }
    });
    // `piste recover` goes by the target's checkpoint to tell whether it has every definition.
    if record.concerns_tables() {
        writer.store_next_point();
        writer.commit_checkpoint(reader.checkpoint_to_store()).await
    } else {
        writer.start_commit(Vec::new(), reader.checkpoint_to_store()).await
    }
}

/// The names in the target of the tables that the record takes out of the trail, and that stay.
fn abandoned_tables(
    context: &Context<'_>,
    reader: &BatchReader<'_>,
    record: &Tables,
) -> Vec<TableName> {
    let tables = record.kept_in_targets.iter().filter_map(|&id| reader.earlier_table(id));
    context.routes.all(tables).iter().map(|route| route.table.name.clone()).collect()
}

/// The work on one record.
struct Execution<'e, 'r, 'w, T: Target> {
    context: &'e Context<'e>,
    reader: &'e BatchReader<'r>,
    writer: &'e mut BatchWriter<'w, T>,
    normalize_name: NormalizeName<'e>,
    seq: Seq,
    moment: Moment,
    moment_before: Moment,
    /// The tables as the end of the trail defines them.
    latest: &'e CaptureState,
    taken_names: HashMap<TableName, NameHolder>,
    /// The tables that no later record defines, as far as they have the name of one of this record's.
    final_names: TargetNames<'e>,
    guard: ReloadGuard<'e>,
    /// The normalised names of the tables that the source has dropped by now, and that stay.
    dropped_names: HashSet<TableName>,
    /// The tables whose DDL has begun under other rules, and cannot be ended under these.
    need_old_rules: BTreeSet<TableId>,
}

impl<'w, T: Target> Execution<'_, '_, 'w, T> {
    /// First frees the names that are given up, so that other tables can take them.
    async fn run(&mut self, plans: &[TablePlan<'_>]) -> Result<Vec<DefinedTable>, BatchFailure> {
        let mut defined = Vec::new();
        let mut remaining = Vec::new();
        for plan in plans {
            self.writer.forget_binding(plan.id());
            self.writer.retry_state().forget_hints(plan.id());
            // A table that cannot get its new name keeps its old one, unless this record frees that.
            let holder = self.name_holder(plan).map(|holder| holder.table);
            let may_be_freed = plans.iter().any(|other| Some(other.id()) == holder);
            let outcome = match self.check_name_is_free(plan) {
                Err(failure) if !may_be_freed => Err(failure),
                _ => self.check_and_free_name(plan).await,
            };
            match outcome {
                Ok(()) => remaining.push(plan),
                Err(failure) => defined.push(self.go_on_after(failure, plan)?),
            }
            self.note_name(plan, plan.steps_that_free_name);
        }
        for plan in remaining {
            let outcome = match self.check_name_is_free(plan) {
                Ok(()) => self.table_ddl(plan).finish().await,
                Err(failure) => Err(failure),
            };
            defined.push(match outcome {
                Ok(outcome) => DefinedTable {
                    lacks_constraints: plan.leaves_constraints,
                    ..defined_table(plan, outcome)
                },
                Err(failure) => self.go_on_after(failure, plan)?,
            });
            self.note_name(plan, plan.steps.len());
        }
        Ok(defined)
    }

    async fn check_and_free_name(&mut self, plan: &TablePlan<'_>) -> Result<(), BatchFailure> {
        let failure = |error| BatchFailure::from(TableFailure::of_settings(&plan.route, error));
        if plan.definition.is_some() {
            plan.route.check_fit().map_err(failure)?;
            if self.need_old_rules.contains(&plan.id()) {
                return Err(failure(Error::config(
                    "its schema change has begun under another writemode or other rules. \
                     Set them back until it has ended",
                )));
            }
            let is_final =
                self.latest.tables.get(&plan.id()).is_some_and(|now| now.defined_at <= self.seq);
            if is_final && plan.has_new_names() {
                self.final_names.check_differ(&plan.route).map_err(failure)?;
            }
        }
        self.table_ddl(plan).free_name().await
    }

    fn table_ddl<'t>(&'t mut self, plan: &'t TablePlan<'t>) -> TableDdl<'t, 'w, T> {
        let checkpoint = self.reader.checkpoint();
        TableDdl {
            moment: &self.moment,
            moment_before: &self.moment_before,
            old_markers: checkpoint.old_markers.get(&plan.id()),
            will_be_recreated: self.will_be_recreated(plan),
            load: self.load_to_take(plan),
            was_excluded: plan.old.is_none() && self.reader.earlier_table(plan.id()).is_some(),
            was_abandoned: checkpoint.abandoned_tables.contains(&plan.route.table.name),
            needed_reload: checkpoint.needs_reload.get(&plan.id()),
            follows_dropped_table: self
                .dropped_names
                .contains(&normalize_table_name(self.normalize_name, &plan.route.table.name)),
            shared_names: self.shared_names(plan),
            other_writer: self
                .guard
                .other_writers(&plan.route.table.name)
                .first()
                .map(|it| it.apply),
            context: self.context,
            plan,
            state: self.reader.checkpoint().state(plan.id()),
            will_be_reloaded: self.will_be_reloaded(plan.id()) || self.waits_for_drop(plan),
            writer: self.writer,
        }
    }

    /// Those of the table's names, before and after the record, under which another of the trail's
    /// tables or another apply writes too.
    fn shared_names(&self, plan: &TablePlan<'_>) -> Vec<TableName> {
        if !plan.route.table.has_shard() {
            return Vec::new();
        }
        let tables = self.reader.capture_state().tables.values();
        let others = tables.map(|table| &table.definition.table).filter(|it| it.id != plan.id());
        let others = self.context.routes.all(others);
        let normalize = |name| normalize_table_name(self.normalize_name, name);
        let is_shared = |name: &&TableName| {
            let wanted = normalize_table_name(self.normalize_name, name);
            !self.guard.other_writers(name).is_empty()
                || others.iter().any(|other| normalize(&other.table.name) == wanted)
        };
        plan.first_name.iter().chain([&plan.route.table.name]).filter(is_shared).cloned().collect()
    }

    /// Whether a later record replaces the table's rows.
    fn will_be_reloaded(&self, table: TableId) -> bool {
        let now = self.latest.tables.get(&table);
        let has_earlier_past = self.reader.checkpoint().has_earlier_past(table);
        now.is_some_and(|now| self.guard.replaced_at(now, has_earlier_past) > Some(self.seq))
    }

    /// Whether the table has passed over changes because it leaves the trail later. A load that
    /// keeps its rows would then make it live with outdated ones.
    fn waits_for_drop(&self, plan: &TablePlan<'_>) -> bool {
        let load = plan.load_for(self.context.config.id);
        *self.reader.checkpoint().state(plan.id()) == TableState::AwaitingReload
            && !self.latest.tables.contains_key(&plan.id())
            && load.is_some_and(|load| !load.option.replaces_rows())
    }

    /// Whether a later record drops the table and creates it again.
    fn will_be_recreated(&self, plan: &TablePlan<'_>) -> bool {
        let now = self.latest.tables.get(&plan.id());
        let last_load = now.and_then(|now| now.last_load_for(self.context.config.id));
        last_load.is_some_and(|(seq, load)| {
            seq > self.seq && self.option_of(plan, load) == LoadOption::Recreate
        })
    }

    /// The load's option, unless that would destroy a table's past unasked.
    fn option_of(&self, plan: &TablePlan<'_>, load: &LoadPlan) -> LoadOption {
        let has_past = plan.route.mode.keeps_past()
            || plan.old.as_ref().is_some_and(|old| old.mode.keeps_past())
            || self.reader.checkpoint().has_earlier_past(plan.id());
        match load.option {
            LoadOption::Recreate if has_past && !load.destroys_past() => LoadOption::Truncate,
            option => option,
        }
    }

    /// The record's load for this table, with what may be done about it. One that needs an
    /// operator's choice gives way to a later one.
    fn load_to_take(&self, plan: &TablePlan<'_>) -> Option<(LoadOption, ReloadVerdict)> {
        let apply = self.context.config.id;
        let load = plan.load_for(apply)?;
        let mut verdict = self.guard.verdict(&plan.route, load);
        if verdict == ReloadVerdict::KeepRows && plan.changes_key_values() {
            let rows_at_risk = "the deleted rows that a filter has kept under the old key".into();
            verdict = ReloadVerdict::Ask { rows_at_risk };
        }
        let has_no_table = plan.old.is_some() && plan.first_name.is_none();
        if load.is_implicit && has_no_table && verdict == ReloadVerdict::Replace {
            let rows_at_risk = "the rows of a target table that piste has not written".into();
            verdict = ReloadVerdict::Ask { rows_at_risk };
        }
        let last_load = self.latest.tables.get(&plan.id()).and_then(|now| now.last_load_for(apply));
        let has_later_load = last_load.is_some_and(|(seq, _)| seq > self.seq);
        if has_later_load && matches!(verdict, ReloadVerdict::Ask { .. }) {
            return None;
        }
        Some((self.option_of(plan, load), verdict))
    }

    /// The name that the table has in the target just now, as far as the checkpoint knows.
    fn current_name(&mut self, plan: &TablePlan<'_>) -> Option<TableName> {
        plan.name_after(self.steps_done(plan.id()))
    }

    fn steps_done(&mut self, table: TableId) -> usize {
        self.writer.committer().checkpoint().ddl_steps_done.get(&table).copied().unwrap_or(0)
    }

    /// A table that has not come as far as planned keeps its name from the other tables.
    fn note_name(&mut self, plan: &TablePlan<'_>, planned_steps: usize) {
        let name = self.current_name(plan);
        let id = plan.id();
        if name != plan.first_name {
            self.taken_names.retain(|_, holder| holder.table != id);
        }
        if let Some(name) =
            name.filter(|name| Some(name) != plan.name_after(planned_steps).as_ref())
        {
            let explanation = format!("{} still has this name", plan.route.name());
            let holder = NameHolder::not_renamed(id, explanation);
            self.taken_names.insert(normalize_table_name(self.normalize_name, &name), holder);
        }
    }

    /// The other table that has the name which the plan gives to its own.
    fn name_holder(&self, plan: &TablePlan<'_>) -> Option<&NameHolder> {
        let holder = self
            .taken_names
            .get(&normalize_table_name(self.normalize_name, &plan.route.table.name))?;
        let needs_name = plan.definition.is_some() && !plan.route.table.has_shard();
        (holder.table != plan.id() && needs_name).then_some(holder)
    }

    fn check_name_is_free(&self, plan: &TablePlan<'_>) -> Result<(), BatchFailure> {
        let Some(holder) = self.name_holder(plan) else { return Ok(()) };
        let error = Error::data(&holder.explanation);
        let error = error.context(format!("changing {}", plan.route.table.name));
        let mut failure = TableFailure::new(&plan.route, error);
        if holder.place == HolderPlace::Behind {
            failure.cause = SuspensionCause::NameOf(holder.table);
            failure.may_skip = false;
            failure.policy = Some(Policy::Suspend);
        }
        Err(failure.into())
    }

    /// Decides whether the record goes on although this table's DDL has failed, and how the table
    /// is left. The operator's way past a definition that fails is to drop or reload the table.
    fn go_on_after(
        &mut self,
        failure: BatchFailure,
        plan: &TablePlan<'_>,
    ) -> Result<DefinedTable, BatchFailure> {
        let BatchFailure::Table(failure) = failure else { return Err(failure) };
        let id = plan.id();
        let name = self.current_name(plan);
        let route = plan.old.clone().unwrap_or_else(|| plan.route.clone());
        let mut failure = TableFailure { route, target_name: name.clone(), ..*failure };
        let leave = |state| {
            defined_table(
                plan,
                TableOutcome { state, name: name.clone(), rows: RowsOutcome::Unchanged },
            )
        };
        if matches!(failure.cause, SuspensionCause::Lock | SuspensionCause::NameOf(_)) {
            return Err(failure.into());
        }
        let has_past =
            plan.route.mode.keeps_past() || self.reader.checkpoint().has_earlier_past(id);
        let is_dropped_later = !self.latest.tables.contains_key(&id) && !has_past;
        let needs_new_table =
            plan.removes_columns_after(self.steps_done(id)) || self.need_old_rules.contains(&id);
        let is_replaced_later =
            if needs_new_table { self.will_be_recreated(plan) } else { self.will_be_reloaded(id) };
        if plan.definition.is_some() && (is_dropped_later || is_replaced_later) {
            tracing::warn!(
                "skipping {} until it is defined again: {}",
                plan.route.name(),
                failure.error
            );
            return Ok(leave(TableState::AwaitingReload));
        }
        let is_being_set_up =
            plan.old.is_none() && plan.definition.is_some_and(|first| first.ddl.is_none());
        if is_being_set_up {
            let is_config = failure.error.class == ErrorClass::Config;
            failure.cause =
                if is_config { SuspensionCause::Config } else { SuspensionCause::Setup };
        }
        let recreate = format!("{} option=R", self.context.reload_command(plan.route.name()));
        let is_advised = failure.error.to_string().contains(&recreate);
        if needs_new_table && !is_advised && self.shared_names(plan).is_empty() {
            failure.error = failure
                .error
                .advice(format!("To have piste create the table anew, run {recreate}"));
        }
        // Going on would write to whichever table has the new name.
        let lacks_name = plan.definition.is_some() && name.as_ref() != Some(&plan.route.table.name);
        // Going on would leave the table without the rows of its load.
        let lacks_load = plan.load_for(self.context.config.id).is_some();
        let policy = self.context.config.policies.table_error;
        let may_skip = failure.may_skip && !is_being_set_up && !lacks_name && !lacks_load;
        if !may_skip || !matches!(policy, Policy::Ignore | Policy::Log) {
            return Err(TableFailure { may_skip: false, ..failure }.into());
        }
        if policy == Policy::Log {
            let table = plan.route.name();
            tracing::warn!("{table}: {}", failure.error);
            self.writer.log_exception(Exception::of_table(
                table,
                "DDL",
                self.seq,
                failure.error.to_string(),
            ));
        }
        let mut state = self.reader.checkpoint().state(id).clone();
        state.mark_inexact();
        Ok(leave(state))
    }
}

fn defined_table(plan: &TablePlan<'_>, outcome: TableOutcome) -> DefinedTable {
    DefinedTable {
        id: plan.id(),
        gets_changes: plan.definition.is_some_and(|definition| !definition.metadata.schema_only),
        state: outcome.state,
        lacks_constraints: false,
        defined_name: plan.route.table.name.clone(),
        kept_after_drop: plan.kept_after_drop().filter(|_| outcome.name.is_none()).cloned(),
        actual_name: outcome.name,
        rows: outcome.rows,
    }
}
