//! Changes the trail's tables: as a survey has planned, as the source reports, or on request.

use std::collections::BTreeMap;
use std::time::Duration;

use piste_connector::{FollowedTable, SchemaChange, SchemaChangeKind, Source, TableToCapture};
use piste_home::{Process, RequestKind};
use piste_model::{Error, Result};
use piste_trail::{Ddl, Definition, Pause, Record, Tables};
use uuid::Uuid;

use crate::define::{Cause, define, followed, leaves_schema, record_change, remap, tracked};
use crate::plan::{Intake, Plan};
use crate::session::Session;

impl<S: Source> Session<'_, S> {
    /// At the first start, a table that cannot be captured stops all, since someone is watching.
    pub(crate) async fn carry_out_first(&mut self, plan: Plan) -> Result<()> {
        let adopted = self.define_intakes(&plan.intakes).await?;
        let errors = || adopted.iter().filter_map(|outcome| outcome.clone().err());
        Error::all(errors().filter(|error| !error.is_transient()))?;
        // A table that is locked can join later, unless it needs changes from before that.
        let needs_earlier_changes = plan.intakes.iter().any(|new| new.adoption.since.is_some());
        if needs_earlier_changes || adopted.iter().all(Result::is_err) {
            Error::all(errors())?;
        }
        self.record_plan(plan, adopted).await
    }

    /// What cannot be done now is left for the next survey, and noted in this one.
    pub(crate) async fn carry_out(&mut self, plan: Plan) -> Result<()> {
        let adopted = self.define_intakes(&plan.intakes).await?;
        self.record_plan(plan, adopted).await
    }

    async fn record_plan(&mut self, plan: Plan, adopted: Vec<Result<Definition>>) -> Result<()> {
        let mut record = Tables::default();
        if self.pass_on_requests(&plan, &adopted)? {
            record.requests = plan.requests;
        }
        let mut errors = Vec::new();
        for outcome in adopted {
            match outcome {
                Ok(definition) => record.defined.push(definition),
                Err(error) => errors.push(error),
            }
        }
        // Until each table that they select is in, the masks count as new.
        if errors.is_empty() {
            record.parameters = plan.parameters;
        }
        let (delays, refusals): (Vec<_>, _) = errors.into_iter().partition(Error::is_transient);
        for delay in &delays {
            if self.survey.delays.iter().all(|known| known.to_string() != delay.to_string()) {
                tracing::warn!("{delay} (trying again)");
            }
        }
        self.survey.delays = delays;
        self.survey.refusals = refusals;

        for change in plan.changes {
            record_change(self.config, self.writer.state(), change, false, &mut record)?;
        }
        for (id, load) in plan.loads {
            let Some(earlier) = self.writer.state().tables.get(&id) else { continue };
            let changed = record
                .defined
                .iter()
                .position(|definition| definition.table.id == id)
                .map(|index| record.defined.remove(index));
            let now = tracked(changed.as_ref().unwrap_or(&earlier.definition));
            let cause = Cause { load: Some(load), ..Cause::default() };
            record.defined.push(define(self.config, Some(earlier), now, cause)?);
        }
        record.defined.retain(|definition| {
            record.dropped_in_targets.iter().all(|deleted| deleted.table != definition.table.id)
        });
        self.write_tables(record)?;
        self.unrecorded.source_states.extend(plan.source_states);
        self.record_progress()?;
        self.write_tables(remap(self.config, self.writer.state())?)?;
        self.tidy_source().await
    }

    /// Whether the plan's requests are done with. If only some of their tables had to wait, each
    /// of those gets a request of its own, so that the others do not load again and again.
    fn pass_on_requests(&self, plan: &Plan, adopted: &[Result<Definition>]) -> Result<bool> {
        let requested = plan.intakes.iter().zip(adopted).filter(|(intake, _)| intake.requested);
        let (waiting, others): (Vec<_>, Vec<_>) =
            requested.partition(|(_, outcome)| outcome.as_ref().is_err_and(Error::is_transient));
        if !waiting.is_empty() && others.is_empty() && plan.loads.is_empty() {
            return Ok(false);
        }
        for (Intake { adoption, load, .. }, _) in waiting {
            let Some(load) = load else { continue };
            let known = self.writer.state().tables.get(&adoption.id);
            let name = known.map_or(&adoption.name, |table| &table.definition.shape().name);
            let reload =
                RequestKind::Reload { tables: name.mask(), option: load.option, apply: None };
            self.worker.home.request(Process::capture(self.config.id), reload)?;
        }
        Ok(true)
    }

    async fn define_intakes(&mut self, intakes: &[Intake]) -> Result<Vec<Result<Definition>>> {
        let mut definitions = Vec::new();
        for (intake, adopted) in intakes.iter().zip(self.enable_capture(intakes).await?) {
            definitions.push(adopted.and_then(|now| self.define_intake(intake, now)));
        }
        Ok(definitions)
    }

    fn define_intake(&mut self, intake: &Intake, now: FollowedTable) -> Result<Definition> {
        if let Some(reason) = &intake.reason {
            tracing::info!("reloading {}, because {reason}", intake.adoption.name);
        }
        let creation = self.survey.creations.remove(&intake.adoption.object);
        let complete = creation.as_ref().is_some_and(|(schema_fingerprint, _)| {
            Some(schema_fingerprint) == now.schema_fingerprint.as_ref()
        });
        let ddl = Ddl {
            created: intake.created,
            statements: Vec::from_iter(creation.map(|(_, sql)| sql)),
            complete,
            ..Ddl::default()
        };
        let cause = Cause {
            ddl,
            load: intake.load.clone(),
            adopted: true,
            loaded: intake.adoption.since.is_some(),
            ..Cause::default()
        };
        define(self.config, self.writer.state().tables.get(&intake.adoption.id), now, cause)
    }

    /// Tables whose DDL alone is captured are only looked at.
    async fn enable_capture(&mut self, intakes: &[Intake]) -> Result<Vec<Result<FollowedTable>>> {
        let adoptions: Vec<_> = intakes.iter().map(|intake| intake.adoption.clone()).collect();
        let (mut outcomes, mut wanted) = (Vec::new(), Vec::<(usize, TableToCapture)>::new());
        for (intake, found) in intakes.iter().zip(self.source.inspect(&adoptions).await?) {
            let (name, index) = (&intake.adoption.name, outcomes.len());
            let has_rows = self.config.dml.has(name) || intake.load.is_some();
            outcomes.push(found.and_then(|found| {
                if has_rows {
                    found.refusal.or(found.side_effect).map_or(Ok(()), Err)?;
                    let keyless = self.config.mapping.project(&found.table)?.is_some_and(|mapped| mapped.needs_old_rows);
                    wanted.push((index, TableToCapture { keyless, ..intake.adoption.clone() }));
                }
                if !found.left_out.is_empty() {
                    tracing::warn!("{name}: the log has no values for computed columns, so these are left out: {}", found.left_out.join(", "));
                }
                Ok(FollowedTable { table: found.table, source_state: serde_json::Value::Null, schema_fingerprint: Some(intake.schema_fingerprint.clone()) })
            }));
        }
        let (indices, wanted): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        if !wanted.is_empty() {
            indices
                .into_iter()
                .zip(self.source.enable_capture(&wanted).await?)
                .for_each(|(index, adopted)| outcomes[index] = adopted);
        }
        Ok(outcomes)
    }

    /// What the source may stop logging is of no use any more, so a refusal is no failure.
    pub(crate) async fn tidy_source(&mut self) -> Result<()> {
        match self.source.keep_only(&followed(self.writer.state())).await {
            Err(error) if !error.is_transient() => tracing::warn!("{error}"),
            outcome => outcome?,
        }
        Ok(())
    }

    fn count_ddl(&self, record: &Tables) {
        let changed = record
            .changed(|id| self.writer.state().tables.get(&id).map(|table| &table.definition.table));
        self.worker
            .reporter
            .record(|activity| changed.for_each(|table| activity.of(table).ddl += 1));
    }

    pub(crate) fn write_tables(&mut self, record: Tables) -> Result<()> {
        if record != Tables::default() {
            self.count_ddl(&record);
            self.writer.append(Record::Tables(record))?;
            self.writer.sync()?;
        }
        // A request that the trail shows was carried out, perhaps just before a crash.
        let process = Process::capture(self.config.id);
        self.writer
            .state()
            .requests
            .iter()
            .try_for_each(|&done| self.worker.home.discard_request(process, done))
    }

    pub(crate) async fn schema_changed(&mut self, changes: Vec<SchemaChange>) -> Result<()> {
        let state = self.writer.state();
        let name_of = |change: &SchemaChange| {
            state.tables.get(&change.table).map(|table| table.definition.source().name.clone())
        };
        let vacates_name = |change: &SchemaChange| match (&change.change_kind, name_of(change)) {
            (SchemaChangeKind::Altered { now, .. }, Some(name)) => {
                leaves_schema(self.config, &name, &now.table.name)
            }
            (kind, _) => matches!(kind, SchemaChangeKind::Dropped),
        };
        let drops = changes.iter().filter(|change| vacates_name(change));
        let dropped: Vec<_> = drops.filter_map(name_of).collect();
        let namesakes = match dropped.is_empty() {
            true => BTreeMap::new(),
            false => self.source.objects_named(&dropped).await?,
        };
        let is_unknown = |object: &i64| {
            state.tables.values().all(|table| table.definition.source().object != *object)
        };
        let mut record = Tables::default();
        for mut change in changes {
            let namesake = name_of(&change).and_then(|name| namesakes.get(&name));
            let name_is_taken = namesake.is_some_and(is_unknown);
            if name_is_taken && vacates_name(&change) {
                change.change_kind = SchemaChangeKind::Dropped;
            }
            self.unrecorded.source_states.remove(&change.table);
            record_change(self.config, state, change, name_is_taken, &mut record)?;
        }
        self.count_ddl(&record);
        self.writer.append_within(record)?;
        self.survey.schedule(Duration::ZERO);
        Ok(())
    }

    /// After a transaction with DDL has ended.
    pub(crate) async fn settle_schema(&mut self) -> Result<()> {
        let record = remap(self.config, self.writer.state())?;
        if record != Tables::default() {
            self.write_tables(record)?;
            self.follow().await?;
        }
        self.tidy_source().await
    }

    /// The tables' changes are all in the trail, so the source may stop logging them.
    pub(crate) async fn release(&mut self, request: Uuid, masks: &str) -> Result<()> {
        let masks: piste_rules::Masks = masks.parse().map_err(Error::config)?;
        self.record_progress()?;
        let tables = self
            .writer
            .state()
            .tables
            .values()
            .filter(|table| masks.matches(&table.definition.shape().name));
        let release = |table: &piste_trail::CapturedTable| {
            define(
                self.config,
                Some(table),
                tracked(&table.definition),
                Cause { pause: Some(Pause::Released), ..Cause::default() },
            )
        };
        self.write_tables(Tables {
            defined: tables.map(release).collect::<Result<_>>()?,
            ..Tables::default()
        })?;
        self.follow().await?;
        self.source.keep_only(&followed(self.writer.state())).await?;
        self.survey.schedule(Duration::ZERO);
        self.worker.home.discard_request(Process::capture(self.config.id), request)
    }
}
