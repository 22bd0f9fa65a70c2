//! Executes a [`Plan`]: enables capture for tables at the source, and writes their definitions to
//! the trail.

use std::collections::HashMap;

use piste_connector::{FollowedTable, Inspection, Source, TableToCapture};
use piste_home::{CaptureConfig, Process, RequestKind};
use piste_model::{Error, LoadPlan, OpaqueJson, Result, TableId};
use piste_trail::{CaptureState, Ddl, Definition, Tables};

use crate::define::{Cause, define, followed_table};
use crate::findings::Findings;
use crate::plan::{EnableReason, Plan, TableToEnable};
use crate::recorder::Recorder;
use crate::table_records::{record_change, record_for_settings};

/// Executes plans. In between, it keeps the statements that created the tables still to be enabled.
#[derive(Default)]
pub(crate) struct PlanExecutor {
    /// By object id.
    creations: HashMap<i64, Creation>,
}

/// A CREATE TABLE that the change stream has reported.
pub(crate) struct Creation {
    pub(crate) statement: String,
    /// The table's schema fingerprint just after it.
    pub(crate) schema_fingerprint: String,
}

impl PlanExecutor {
    /// Keeps the statement for the definition that the table gets when its capture is enabled.
    pub(crate) fn note_creation(&mut self, object: i64, creation: Creation) {
        self.creations.insert(object, creation);
    }

    /// Executes the plan of a capture's first start. There a table that cannot be captured stops
    /// all, since someone is watching.
    pub(crate) async fn execute_first(
        &mut self,
        plan: Plan,
        recorder: &mut Recorder<'_, impl Source>,
        findings: &mut Findings,
    ) -> Result<()> {
        let definitions = self.enable_and_define(&plan.to_enable, recorder).await?;
        let errors = || definitions.iter().filter_map(|outcome| outcome.as_ref().err()).cloned();
        Error::all(errors().filter(|error| !error.is_transient()))?;
        // A table that is locked can join later, unless it needs changes from before that.
        let needs_earlier_changes = plan.to_enable.iter().any(|new| new.table.since.is_some());
        if needs_earlier_changes || definitions.iter().all(Result::is_err) {
            Error::all(errors())?;
        }
        record_plan(plan, definitions, recorder, findings).await
    }

    /// Executes a plan. What cannot be done now goes into `findings`, and is left for the next
    /// round of table discovery.
    pub(crate) async fn execute(
        &mut self,
        plan: Plan,
        recorder: &mut Recorder<'_, impl Source>,
        findings: &mut Findings,
    ) -> Result<()> {
        let definitions = self.enable_and_define(&plan.to_enable, recorder).await?;
        record_plan(plan, definitions, recorder, findings).await
    }

    /// Returns each table's new definition, or why it has none.
    async fn enable_and_define(
        &mut self,
        tables: &[TableToEnable],
        recorder: &mut Recorder<'_, impl Source>,
    ) -> Result<Vec<Result<Definition>>> {
        let outcomes = {
            let Recorder { config, source, writer, .. } = recorder;
            enable_capture(tables, config, writer.state(), source).await?
        };
        let mut definitions = Vec::new();
        for (new, outcome) in tables.iter().zip(outcomes) {
            let definition = outcome
                .and_then(|now| self.define_enabled(new, now, recorder.config, recorder.state()));
            definitions.push(definition);
        }
        Ok(definitions)
    }

    fn define_enabled(
        &mut self,
        new: &TableToEnable,
        now: FollowedTable,
        config: &CaptureConfig,
        state: &CaptureState,
    ) -> Result<Definition> {
        if let EnableReason::AutoReload(reason) = &new.reason {
            tracing::info!("reloading {}, because {reason}", new.table.name);
        }
        let mut ddl = Ddl { created: new.reason == EnableReason::Created, ..Ddl::default() };
        if let Some(creation) = self.creations.remove(&new.table.object) {
            ddl.complete = now.schema_fingerprint == Some(creation.schema_fingerprint);
            ddl.statements.push(creation.statement);
        }
        let cause = Cause {
            ddl,
            load: new.load.clone(),
            capture_enabled: true,
            already_loaded: new.table.since.is_some(),
            ..Cause::default()
        };
        define(config, state.tables.get(&new.table.id), now, cause)
    }
}

/// Has the source log the tables' changes, and returns one outcome for each table.
/// A table whose DDL alone is captured is only inspected.
async fn enable_capture(
    tables: &[TableToEnable],
    config: &CaptureConfig,
    state: &CaptureState,
    source: &mut impl Source,
) -> Result<Vec<Result<FollowedTable>>> {
    let to_inspect: Vec<_> = tables.iter().map(|new| new.table.clone()).collect();
    let inspections = source.inspect(&to_inspect).await?;
    let mut outcomes = Vec::new();
    let mut with_rows = Vec::new();
    let mut indices_with_rows = Vec::new();
    for (index, (new, inspection)) in tables.iter().zip(inspections).enumerate() {
        let outcome = inspection.and_then(|inspection| {
            if config.dml.has(&new.table.name) || new.load.is_some() {
                let takes_over = state.rebuilt_at.is_some() && state.tables.is_empty();
                let is_replicated = takes_over || state.tables.contains_key(&new.table.id);
                Error::all(obstacle(&inspection, is_replicated))?;
                with_rows.push(table_to_capture(new, &inspection, config)?);
                indices_with_rows.push(index);
            }
            warn_of_left_out_columns(new, &inspection);
            Ok(FollowedTable {
                table: inspection.table,
                source_state: OpaqueJson::default(),
                schema_fingerprint: Some(new.schema_fingerprint.clone()),
            })
        });
        outcomes.push(outcome);
    }
    if !with_rows.is_empty() {
        let enabled = source.enable_capture(&with_rows).await?;
        for (index, outcome) in indices_with_rows.into_iter().zip(enabled) {
            outcomes[index] = outcome;
        }
    }
    Ok(outcomes)
}

/// Why a table's rows cannot be captured. One that `is_replicated` already goes on despite a risk,
/// of which the source warns.
pub(crate) fn obstacle(inspection: &Inspection, is_replicated: bool) -> Option<Error> {
    if is_replicated {
        inspection.refusal.clone().or_else(|| inspection.side_effect.clone())
    } else {
        inspection.obstacle()
    }
}

/// What to ask of the source for a table.
fn table_to_capture(
    new: &TableToEnable,
    inspection: &Inspection,
    config: &CaptureConfig,
) -> Result<TableToCapture> {
    let projection = config.mapping.project(&inspection.table)?;
    let needs_old_rows = projection.is_some_and(|projection| projection.needs_old_rows);
    Ok(TableToCapture { needs_old_rows, ..new.table.clone() })
}

fn warn_of_left_out_columns(new: &TableToEnable, inspection: &Inspection) {
    if !inspection.left_out.is_empty() {
        tracing::warn!(
            "{}: the log has no values for computed columns. A target of the source's kind \
             computes them, and in any other these are left out: {}",
            new.table.name,
            inspection.left_out.join(", ")
        );
    }
}

/// Writes the plan to the trail. `definitions` has an outcome for each of its tables to enable.
async fn record_plan(
    plan: Plan,
    definitions: Vec<Result<Definition>>,
    recorder: &mut Recorder<'_, impl Source>,
    findings: &mut Findings,
) -> Result<()> {
    let config = recorder.config;
    let mut record = Tables::default();
    if settle_requests(&plan, &definitions, recorder)? == RequestOutcome::Done {
        record.requests = plan.requests;
    }
    let mut failures = Vec::new();
    for outcome in definitions {
        match outcome {
            Ok(definition) => record.defined.push(definition),
            Err(error) => failures.push(error),
        }
    }
    // Until each table that they select is in, the masks count as new.
    if failures.is_empty() {
        record.parameters = plan.changed_masks;
    }
    findings.set_enable_failures(failures);

    for change in plan.changes {
        record_change(config, recorder.state(), change, &mut record)?;
    }
    for (table, load) in plan.loads_for_some_applies {
        record_partial_load(config, recorder.state(), table, load, &mut record)?;
    }
    record.defined.retain(|definition| {
        record.dropped_in_targets.iter().all(|dropped| dropped.table != definition.table.id)
    });
    recorder.write_tables(record)?;
    for (table, source_state) in plan.source_states {
        recorder.note_source_state(table, source_state);
    }
    recorder.record_progress()?;
    recorder.write_tables(record_for_settings(config, recorder.state())?)?;
    recorder.try_disable_unused_capture().await
}

/// Adds a load for some applies to the record, on top of any definition that it has of the table.
fn record_partial_load(
    config: &CaptureConfig,
    state: &CaptureState,
    table: TableId,
    load: LoadPlan,
    record: &mut Tables,
) -> Result<()> {
    let Some(earlier) = state.tables.get(&table) else { return Ok(()) };
    let now = match record.defined.iter().position(|definition| definition.table.id == table) {
        Some(index) => followed_table(&record.defined.remove(index)),
        None => followed_table(&earlier.definition),
    };
    let cause = Cause { load: Some(load), ..Cause::default() };
    record.defined.push(define(config, Some(earlier), now, cause)?);
    Ok(())
}

/// What becomes of a plan's reload requests.
#[derive(PartialEq, Eq)]
enum RequestOutcome {
    /// They count as carried out.
    Done,
    /// All their tables have to wait, so they stay for the next round.
    Deferred,
}

/// Decides whether the plan's requests are done. If only some of their tables have to wait, each
/// of those gets a request of its own, so that the others do not load again and again.
fn settle_requests(
    plan: &Plan,
    definitions: &[Result<Definition>],
    recorder: &Recorder<'_, impl Source>,
) -> Result<RequestOutcome> {
    let mut waiting = Vec::new();
    let mut some_are_done = !plan.loads_for_some_applies.is_empty();
    for (new, outcome) in plan.to_enable.iter().zip(definitions) {
        if new.reason != EnableReason::Requested {
            continue;
        }
        if outcome.as_ref().is_err_and(Error::is_transient) {
            waiting.push(new);
        } else {
            some_are_done = true;
        }
    }
    if !waiting.is_empty() && !some_are_done {
        return Ok(RequestOutcome::Deferred);
    }
    for new in waiting {
        let Some(load) = &new.load else { continue };
        let name = match recorder.state().tables.get(&new.table.id) {
            Some(known) => &known.definition.unmapped().name,
            None => &new.table.name,
        };
        let request = |load: &LoadPlan, apply| {
            let chosen_option = if load.is_implicit { None } else { Some(load.option) };
            let reload = RequestKind::reload(name.mask(), chosen_option, apply);
            recorder.worker.home.request(Process::capture(recorder.config.id), reload)
        };
        request(load, None)?;
        for exception in &load.exceptions {
            for &apply in exception.applies.iter().flatten() {
                request(exception, Some(apply))?;
            }
        }
    }
    Ok(RequestOutcome::Done)
}
