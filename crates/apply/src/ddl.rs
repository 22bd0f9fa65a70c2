//! Carries out a record that defines tables. DDL ends a batch.
//!
//! A target may commit each statement by itself, so the checkpoint counts the steps that are done,
//! and each step first looks at the catalogue.

use std::sync::Arc;

use piste_connector::{Alteration, IfExists, NativeDdl, Target, TargetSchema};
use piste_home::Policy;
use piste_model::{
    Destination, Error, ErrorScope, LoadOption, Loading, Result, Seq, TableDef, TableId, TableName,
    TableState,
};
use piste_trail::{CaptureState, Definition, Tables};

use crate::Route;
use crate::alterations;
use crate::conflicts::Exception;
use crate::session::Session;
use crate::setback::Setback;
use crate::shapes::{bind_table, fold_table, name_collision};

/// One table's part of a record.
struct Part<'r> {
    old: Option<Arc<Route>>,
    new: Option<(Arc<Route>, &'r Definition)>,
    /// Each with the name that the table has by then.
    steps: Vec<(TableName, Alteration)>,
    /// The first steps free a name, and come before any other table's later ones.
    early: usize,
    unconstrained: bool,
}

impl Part<'_> {
    /// Without a load that replaces the rows.
    fn rekeys_staging(&self) -> bool {
        let Some((old, (new, definition))) = self.old.as_ref().zip(self.new.as_ref()) else {
            return false;
        };
        let (old, new) = (&old.table, &new.table);
        let old_key = old.key.iter().map(|&index| new.counterpart(old, &old.columns[index]));
        new.is_staging()
            && !old_key.eq(new.key.iter().copied().map(Some))
            && !definition.load.as_ref().is_some_and(|plan| plan.option.replaces_rows())
    }

    fn route(&self) -> Option<&Arc<Route>> {
        self.new.as_ref().map(|(route, _)| route).or(self.old.as_ref())
    }
}

impl<T: Target> Session<'_, '_, T> {
    pub(crate) async fn define(&mut self, seq: Seq, record: &Tables) -> Result<(), Setback> {
        let (latest, parts) = (self.context.latest()?, self.parts(record)?);
        let lasting =
            self.planner.reader().tables().filter(|table| {
                latest.tables.get(&table.id).is_some_and(|now| now.defined_at <= seq)
            });
        name_collision(|name| self.courier.target.fold(name), &self.context.routes.all(lasting)?)?;
        if !parts.is_empty() {
            // The intent is committed first, so that a displaced owner runs no DDL.
            self.store().await?;
        }
        for early in [true, false] {
            for part in &parts {
                let Some(route) = part.route() else { continue };
                self.courier.shapes.forget(route.table.id);
                let outdated = latest
                    .tables
                    .get(&route.table.id)
                    .is_some_and(|now| now.replaced_at(self.context.config.id) > Some(seq));
                let outcome = self.carry_out(part, route, early, outdated).await;
                self.tolerate(outcome, seq, &latest, part)?;
            }
        }
        let checkpoint = &mut self.planner.checkpoint;
        for id in record
            .kept_in_targets
            .iter()
            .chain(record.dropped_in_targets.iter().map(|deleted| &deleted.table))
        {
            if !matches!(checkpoint.state(*id), TableState::Suspended(_)) {
                checkpoint.tables.remove(id);
                checkpoint.unconstrained.remove(id);
            }
        }
        parts
            .iter()
            .filter_map(Part::route)
            .for_each(|route| _ = checkpoint.ddl.remove(&route.table.id));
        checkpoint.seq = seq;
        let changed = record
            .changed(|id| self.planner.reader().earlier(id))
            .filter(|table| self.planner.takes(table));
        self.context
            .worker
            .reporter
            .record(|activity| changed.for_each(|table| activity.of(table).ddl += 1));
        self.planner.defined();
        if parts.is_empty() { self.flush().await } else { self.store().await }
    }

    /// The operator's way out of a definition that fails is to drop or reload the table.
    fn tolerate(
        &mut self,
        outcome: Result<(), Setback>,
        seq: Seq,
        latest: &CaptureState,
        part: &Part<'_>,
    ) -> Result<(), Setback> {
        let Err(Setback::Table(route, error, policy)) = outcome else { return outcome };
        let id = route.table.id;
        let is_first = part.old.is_none()
            && part.new.as_ref().is_some_and(|(_, definition)| definition.ddl.is_none());
        if part.new.is_some()
            && latest
                .tables
                .get(&id)
                .is_none_or(|now| now.replaced_at(self.context.config.id) > Some(seq))
        {
            tracing::warn!("skipping {} until it is defined again: {error}", route.name());
            self.planner.checkpoint.set_state(id, TableState::AwaitingReload);
        } else if is_first {
            // Someone is setting this up, and is better served by an exit code.
            return Err(error.into());
        } else if let table_error @ (Policy::Ignore | Policy::Log) =
            self.context.config.policies.table_error
        {
            self.note((table_error == Policy::Log).then_some(&route), seq, error.to_string());
            self.planner.checkpoint.mark_inexact(id);
        } else {
            return Err(Setback::Table(part.old.clone().unwrap_or(route), error, policy));
        }
        Ok(())
    }

    fn note(&mut self, route: Option<&Arc<Route>>, seq: Seq, error: String) {
        if let Some(route) = route {
            tracing::warn!("{}: {error}", route.name());
            self.courier.exceptions.push(Exception {
                table: route.name().to_string(),
                key: None,
                operation: "DDL",
                seq,
                error,
            });
        }
    }

    fn parts<'r>(&self, record: &'r Tables) -> Result<Vec<Part<'r>>> {
        let (reader, routes, target) =
            (self.planner.reader(), &self.context.routes, self.courier.target.as_ref());
        let active = |table: &&Arc<TableDef>| {
            self.planner.takes(table)
                && !matches!(self.planner.checkpoint.state(table.id), TableState::Suspended(_))
        };
        let old = |id: TableId| {
            reader
                .earlier(id)
                .filter(active)
                .map(|table| routes.of(table))
                .transpose()
                .map(Option::flatten)
        };
        let mut parts = Vec::new();
        for deleted in &record.dropped_in_targets {
            let kept = |old: &Arc<Route>| {
                self.context.config.on_drop.option_for(old.name()) == Some("keep")
            };
            if let Some(old) = old(deleted.table)?.filter(|old| !kept(old)) {
                parts.push(Part {
                    steps: vec![(old.table.name.clone(), Alteration::Drop)],
                    early: 1,
                    old: Some(old),
                    new: None,
                    unconstrained: false,
                });
            }
        }
        let wanted: Vec<_> = routes
            .all(record.defined.iter().map(|definition| &definition.table))?
            .iter()
            .map(|new| (new.table.id, fold_table(target, &new.table.name)))
            .collect();
        for definition in record.defined.iter().filter(|definition| active(&&definition.table)) {
            let Some(new) = routes.of(&definition.table)? else { continue };
            let mut part = Part {
                old: old(new.table.id)?,
                new: Some((new.clone(), definition)),
                steps: Vec::new(),
                early: 0,
                unconstrained: false,
            };
            if let Some((old, ddl)) = part.old.as_ref().zip(definition.ddl.as_ref()) {
                let (mut name, folded) =
                    (old.table.name.clone(), fold_table(target, &old.table.name));
                if folded != fold_table(target, &new.table.name) {
                    if wanted.iter().any(|(id, other)| *id != new.table.id && *other == folded) {
                        let parked = TableName::new(
                            &name.schema,
                            format!("piste_renaming_{}", new.table.id),
                        );
                        part.steps.push((
                            std::mem::replace(&mut name, parked.clone()),
                            Alteration::Rename(parked),
                        ));
                        part.early = 1;
                    }
                    part.steps.push((name, Alteration::Rename(new.table.name.clone())));
                }
                let (steps, unconstrained) =
                    alterations::between(&old.table, &new.table, |index| {
                        new.projection.fill(*new.stored.get(index)?, &ddl.fills)
                    });
                part.steps.extend(steps.into_iter().map(|step| (new.table.name.clone(), step)));
                part.unconstrained = unconstrained;
            }
            parts.push(part);
        }
        Ok(parts)
    }

    async fn describe(&self, name: &TableName) -> Result<Option<TargetSchema>> {
        Ok(self.courier.target.describe(&[name]).await?.pop().flatten())
    }

    async fn advance(&mut self, table: TableId, done: usize) -> Result<(), Setback> {
        self.planner.checkpoint.ddl.insert(table, done);
        self.store_progress().await
    }

    /// An `outdated` table will be reloaded, so it only has to keep up in name and shape.
    async fn carry_out(
        &mut self,
        part: &Part<'_>,
        route: &Arc<Route>,
        early: bool,
        outdated: bool,
    ) -> Result<(), Setback> {
        let (target, id) = (self.courier.target, route.table.id);
        let failed = |error: Error| {
            Setback::in_table(route, error.context(format!("changing {}", route.table.name)))
        };
        let name = fold_table(target.as_ref(), &route.table.name);
        if let Some((_, holder)) = self.owner.checkpoint().suspended().find(|(other, s)| {
            *other != id && fold_table(target.as_ref(), &s.target) == name && !s.resuming
        }) {
            return Err(failed(Error::data(format!(
                "the suspended table {} still has this name. Resume that one first",
                holder.name
            ))));
        }
        if !early
            && !self.planner.checkpoint.ddl.contains_key(&id)
            && self.replay(part).await.map_err(failed)?
        {
            // A default such as now() has another value here than it had in the source.
            for (name, step) in &part.steps {
                if matches!(step, Alteration::AddColumn(_, Some(_)))
                    && let Some(existing) = self.describe(name).await.map_err(failed)?
                {
                    target.alter(&route.table, &existing, step).await.map_err(failed)?;
                }
            }
            self.advance(id, part.steps.len()).await?;
        }
        if part.rekeys_staging() && !outdated {
            let reload = self.context.reload_command(route.name());
            return Err(failed(Error::data(format!(
                "its key has changed, and the staged rows cannot be merged by the new one. Run {reload}"
            ))));
        }
        let done = self.planner.checkpoint.ddl.get(&id).copied().unwrap_or(0);
        let mut described = None;
        for (number, (name, step)) in part
            .steps
            .iter()
            .enumerate()
            .take(if early { part.early } else { usize::MAX })
            .skip(done)
        {
            let existing = match described.take() {
                Some(existing) => existing,
                None => self.describe(name).await.map_err(failed)?,
            };
            let table = TableDef { name: name.clone(), ..TableDef::clone(&route.table) };
            match existing {
                Some(existing)
                    if alterations::is_done(target.as_ref(), &table, &existing, step) =>
                {
                    described = Some(Some(existing))
                }
                Some(existing) => {
                    tracing::info!("changing {name}: {}", step.describe(&table));
                    // After a crash, this tells its own drop from a table that was missing.
                    if *step == Alteration::Drop {
                        self.advance(id, number).await?;
                    }
                    target.alter(&table, &existing, step).await.map_err(failed)?;
                    self.advance(id, number + 1).await?;
                }
                None if early
                    && *step == Alteration::Drop
                    && !self.planner.checkpoint.ddl.contains_key(&id)
                    && self.context.config.on_drop.option_for(route.name()).is_none() =>
                {
                    self.note(Some(route), 0, "the table to drop is missing in the target".into());
                }
                None => {}
            }
        }
        if let Some((route, definition)) = part.new.as_ref().filter(|_| !early) {
            if !part.steps.is_empty() {
                target.finish_alterations(&route.table).await.map_err(failed)?;
            }
            let state = if outdated {
                Ok(TableState::AwaitingReload)
            } else {
                self.ready(route, definition, part.old.is_some()).await
            };
            let state = state.map_err(|error| Setback::in_table(route, error))?;
            self.planner.checkpoint.set_state(id, state);
            self.planner.checkpoint.unconstrained.extend(part.unconstrained.then_some(id));
        }
        Ok(())
    }

    /// With `ddlprocessing=native`, runs the user's statements. False if the definition must serve.
    async fn replay(&self, part: &Part<'_>) -> Result<bool> {
        let Some((new, Definition { ddl: Some(ddl), metadata, .. })) = &part.new else {
            return Ok(false);
        };
        if !self.context.config.native_ddl
            || new.table.dialect != T::DIALECT
            || ddl.statements.is_empty()
            || metadata.pause.is_some()
        {
            return Ok(false);
        }
        let old = part.old.as_ref().unwrap_or(new);
        let reason = match &ddl.statements[..] {
            _ if !old.projection.is_plain() || !new.projection.is_plain() => {
                "rules map the table".to_owned()
            }
            [statement] if ddl.complete => {
                match self.courier.target.run_native_ddl(&old.table.name, statement).await {
                    Ok(NativeDdl::Ran) => {
                        tracing::info!("replayed the user's statement on {}", old.table.name);
                        return Ok(true);
                    }
                    Ok(NativeDdl::NotRunnable) => {
                        "it is not one statement about this table alone".to_owned()
                    }
                    Err(error) if error.is_transient() => return Err(error),
                    Err(error) => error.to_string(),
                }
            }
            _ => "it is not all that happened to the table".to_owned(),
        };
        tracing::warn!(
            "{}: following the definition, as the user's statement cannot be replayed alone: {reason}",
            new.name()
        );
        Ok(false)
    }

    /// Creates or checks the table, and returns the state in which it goes on.
    async fn ready(
        &self,
        route: &Arc<Route>,
        definition: &Definition,
        known: bool,
    ) -> Result<TableState> {
        let (target, config, table) =
            (self.courier.target.as_ref(), self.context.config, &route.table);
        let earlier = self.planner.checkpoint.state(table.id);
        let created = definition.ddl.as_ref().is_some_and(|ddl| ddl.created);
        let on_create = config.on_create.option_for(route.name()).filter(|_| created);
        let option = match (
            definition.load.as_ref().filter(|plan| plan.is_for(config.id)).map(|plan| plan.option),
            earlier,
        ) {
            (None, TableState::Loading(_)) => return Ok(TableState::AwaitingReload),
            (None, _) if known => return Ok(earlier.clone()),
            (Some(_), _) if on_create.is_some() => Some(if on_create == Some("recreate") {
                LoadOption::Recreate
            } else {
                LoadOption::Append
            }),
            // What an abandoned load has written, or was to replace, must go.
            (Some(option), TableState::Loading(loading))
                if loading.exact && !option.replaces_rows() =>
            {
                Some(LoadOption::Delete)
            }
            (option, _) => option,
        };
        let recreate = option == Some(LoadOption::Recreate) || on_create == Some("recreate");
        let found = if recreate { None } else { self.describe(&table.name).await? };
        let has_rows = found.is_some() && option.is_some() && target.has_rows(&table.name).await?;
        if found.is_none() {
            target.create(table, if recreate { IfExists::Replace } else { IfExists::Keep }).await.map_err(|error| {
                let advice = format!("piste creates no schemas: create {} if it is missing, and let this login create tables in it", self.context.routes.spelled(&table.name).schema);
                error.context(format!("cannot create {}", table.name)).config_advice(advice)
            })?;
        }
        // A staging table may be empty while its merge table is not.
        let in_use = has_rows || (config.staging && found.is_some());
        let existing = if found.is_some() { found } else { self.describe(&table.name).await? };
        let unseen = || {
            Error::config(format!(
                "{} exists in the target, and this login may not use it",
                table.name
            ))
        };
        let shape = bind_table(target, table, existing.ok_or_else(unseen)?)?;
        let Some(option) = option else { return Ok(TableState::Live { exact: false }) };
        if has_rows
            && !option.replaces_rows()
            && option != LoadOption::Append
            && (created || table.is_keyless())
        {
            return Err(Error::data(match created {
                true => format!("{} was created at the source, and its target table has rows already. Choose with ddlcreate={}:skip or :recreate", route.name(), route.name()),
                false => format!(
                    "{} has no key and its target table has rows, so a load could double them. Empty the target table, or choose by reloading it: \
                     option=T replaces its rows and option=A keeps them (:T and :A in loadinclude)",
                    route.name()
                ),
            })
            .within(ErrorScope::Table));
        }
        let into = if in_use || route.upserts { Destination::Scratch } else { Destination::Table };
        if into == Destination::Scratch {
            target.create_scratch(&shape).await?;
        }
        let exact = option.replaces_rows() || into == Destination::Table;
        Ok(TableState::Loading(Loading {
            option,
            into,
            exact,
            generation: 0,
            rows_after: None,
            changes_after: None,
        }))
    }

    /// A table whose rows are complete, and which still lacks constraints.
    pub(crate) fn unconstrained(&self) -> Option<Arc<TableDef>> {
        let (checkpoint, verdicts) = (&self.planner.checkpoint, self.context.verdicts.borrow());
        let live = checkpoint
            .unconstrained
            .iter()
            .filter(|&&id| matches!(checkpoint.state(id), TableState::Live { .. }));
        let tables = live.filter_map(|&id| self.planner.reader().table(id));
        tables
            .filter(|table| self.planner.takes(table))
            .find(|table| !verdicts.unconstrainable.contains(&(table.id, table.version)))
            .cloned()
    }

    /// Rows stay right without constraints, so a refusal is only reported.
    pub(crate) async fn constrain(&mut self, source: &Arc<TableDef>) -> Result<(), Setback> {
        let target = self.courier.target.as_ref();
        self.store().await?;
        self.courier.shapes.forget(source.id);
        let add = async {
            let Some(route) = self.context.routes.of(source)? else { return Ok(()) };
            let Some(existing) = self.describe(&route.table.name).await? else { return Ok(()) };
            for step in alterations::constraints(&route.table)
                .iter()
                .filter(|step| !alterations::is_done(target, &route.table, &existing, step))
            {
                target.alter(&route.table, &existing, step).await?;
            }
            Ok::<_, Error>(())
        };
        match add.await {
            Ok(()) => _ = self.planner.checkpoint.unconstrained.remove(&source.id),
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => {
                tracing::warn!(
                    "{} goes on without its new key or NOT NULL constraints until it is reloaded: {error}",
                    source.name
                );
                self.context
                    .verdicts
                    .borrow_mut()
                    .unconstrainable
                    .insert((source.id, source.version));
            }
        }
        self.store().await
    }
}
