//! Takes a batch through the rules, formulas, filters, subsets and netting.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_connector::{Preparer, Target, TargetDialect};
use piste_home::BatchMode;
use piste_machine::run_blocking;
use piste_model::{Destination, Error, Op, Seq, TableDef, TableId, WriteMode};
use piste_netchange::Trust;
use piste_ops::Activity;

use super::changelog::Inserts;
use super::formulas::map_columns;
use super::lookups::Lookups;
use super::mode::ModeSteps;
use super::net::TableNetter;
use super::route::Route;
use super::row_filter::filter_rows;
use super::step::{Step, StepKind};
use super::subset::Subset;
use crate::bindings::Bindings;
use crate::context::Context;
use crate::failure::BatchFailure;
use crate::read::batch::{LoadAction, Piece, TrailChanges};

/// The rows with which `piste compare --repair` corrects a table.
pub(crate) struct RepairRows {
    /// With the trail's columns.
    pub(crate) write: Piece,
    /// With the target's columns.
    pub(crate) delete: Piece,
}

/// Turns the parts of one batch into steps.
pub(crate) struct Transformer<'a, T> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) bindings: &'a Bindings,
    pub(crate) preparer: &'a Preparer<T>,
    pub(crate) lookups: Lookups<'a, T>,
    pub(crate) modes: ModeSteps<'a>,
    /// Counts what the source has done, for `piste report`.
    pub(crate) activity: &'a mut Activity,
}

impl<T: Target> Transformer<'_, T> {
    pub(crate) async fn load_steps(
        &mut self,
        source: &TableDef,
        route: &Arc<Route>,
        step: LoadAction,
    ) -> Result<Vec<Step>, BatchFailure> {
        match step {
            LoadAction::Clear(into) => Ok(vec![Step::without_rows(route, StepKind::Empty(into))]),
            LoadAction::Publish(option) => {
                Ok(vec![Step::without_rows(route, StepKind::Publish(option))])
            }
            LoadAction::DropKey => Ok(vec![Step::without_rows(route, StepKind::DropKey)]),
            LoadAction::BuildKey => Ok(vec![Step::without_rows(route, StepKind::BuildKey)]),
            LoadAction::ChangeScratch(pieces) => {
                let pieces = self.apply_rules(route, pieces, Destination::Scratch).await?;
                self.modes.scratch_steps(route, pieces)
            }
            LoadAction::LogTruncation(into) => {
                let table = &route.replica_table;
                let row = Piece::uniform(table, route.truncation_row(), Op::Truncate, Trust::Exact);
                Ok(vec![self.modes.staging.step(route, into, vec![row])?])
            }
            LoadAction::Rows(into, loaded) => {
                let mut pieces = Vec::new();
                for rows in loaded {
                    self.activity.of(source).loaded += rows.len() as u64;
                    pieces.push(Piece::uniform(source, rows, Op::Insert, Trust::Exact));
                }
                let pieces = self.apply_rules(route, pieces, into).await?;
                Ok(vec![self.modes.load_step(route, into, pieces)?])
            }
        }
    }

    /// The steps for the changes of these tables. Those of other tables are dropped.
    pub(crate) async fn change_steps(
        &mut self,
        changes: TrailChanges,
        routes: Vec<Arc<Route>>,
    ) -> Result<Vec<Step>, BatchFailure> {
        let batch_mode = self.context.config.batch_mode;
        let mut collectors = BTreeMap::new();
        for route in routes {
            // Only the last change to each key counts, so the others need not be kept in memory.
            let nets_whole_batch = route.mode == WriteMode::Replica && batch_mode == BatchMode::Net;
            let collector = if nets_whole_batch && !route.needs_lookups() {
                Collector::Netting(TableNetter::new(&route)?)
            } else {
                Collector::Keeping(Vec::new())
            };
            collectors.insert(route.table.id, (route, collector));
        }
        let collecting = run_blocking(self.context.machine(), || collect(changes, collectors));
        let Collected { mut steps, kept, activity } = collecting.await??;
        self.activity.add(activity);
        for step in &mut steps {
            self.modes.stamp(step);
        }

        let mut tables = Vec::new();
        for (route, pieces) in kept {
            let pieces = self.apply_rules(&route, pieces, Destination::Table).await?;
            tables.push((route, pieces));
        }
        steps.extend(self.modes.change_steps(batch_mode, tables, Inserts::FromSource).await?);
        Ok(steps)
    }

    pub(crate) async fn repair_steps(
        &mut self,
        route: &Arc<Route>,
        rows: RepairRows,
    ) -> Result<Vec<Step>, BatchFailure> {
        let mut tables = vec![(route.clone(), vec![rows.delete])];
        if !rows.write.changes.rows.is_empty() {
            let written = self.apply_rules(route, vec![rows.write], Destination::Table).await?;
            tables.push((route.clone(), written));
        }
        self.modes.change_steps(BatchMode::Net, tables, Inserts::FromRepair).await
    }

    /// The steps that say of every row that it is gone, as of the change with this number.
    pub(crate) async fn removal_steps(
        &mut self,
        route: &Arc<Route>,
        seq: Seq,
    ) -> Result<Vec<Step>, BatchFailure> {
        let table = &route.replica_table;
        let row = Piece::uniform(table, route.truncation_row(), Op::Truncate, Trust::Unknown);
        let tables = vec![(route.clone(), vec![row.numbered(seq)])];
        self.modes.change_steps(BatchMode::Net, tables, Inserts::FromSource).await
    }

    /// Maps the rows to the target's columns, computes formulas, and leaves out what a filter or a
    /// subset says. `changed` is the table that updates and deletes among them are for.
    async fn apply_rules(
        &self,
        route: &Arc<Route>,
        mut pieces: Vec<Piece>,
        changed: Destination,
    ) -> Result<Vec<Piece>, BatchFailure> {
        let failed = |error| BatchFailure::in_transfer(route, error);
        let Self { context, lookups, .. } = self;
        map_columns(lookups, route, &mut pieces).await.map_err(failed)?;
        if route.filters.is_empty() && route.subsets.is_empty() {
            return Ok(pieces);
        }
        let binding = &self.bindings.get(&route.table).map_err(failed)?;
        if route.subsets.is_empty() {
            return filter_rows(lookups, route, binding, pieces).await.map_err(failed);
        }
        let scratch = (changed == Destination::Scratch)
            .then(|| self.preparer.dialect().scratch_binding(binding));
        let subset = Subset { context, lookups, route, binding, scratch: scratch.as_ref() };
        let in_subset = |error: Error| error.context(format!("the subset of {}", route.name()));
        subset.changes(&pieces).await.map_err(in_subset).map_err(failed)
    }
}

/// What becomes of a table's changes as they are read from the trail's files, latest first.
enum Collector {
    /// They are netted at once, which keeps only the result in memory.
    Netting(TableNetter),
    Keeping(Vec<Piece>),
}

#[derive(Default)]
struct Collected {
    /// Those of the tables that were netted.
    steps: Vec<Step>,
    /// The other tables' changes as the trail has them, in order.
    kept: Vec<(Arc<Route>, Vec<Piece>)>,
    activity: Activity,
}

fn collect(
    changes: TrailChanges,
    mut collectors: BTreeMap<TableId, (Arc<Route>, Collector)>,
) -> Result<Collected, BatchFailure> {
    let mut collected = Collected::default();
    for pieces in changes.latest_first() {
        for mut piece in pieces? {
            let Some((route, collector)) = collectors.get_mut(&piece.changes.table) else {
                continue;
            };
            collected.activity.add_changes(&route.projection.source, &piece.changes);
            match collector {
                Collector::Keeping(pieces) => pieces.push(piece),
                Collector::Netting(netter) => {
                    piece.changes = route.projection.changes(&piece.changes);
                    route.keep_stored(&mut piece.changes.rows);
                    netter.prepend(piece)?;
                }
            }
        }
    }
    for (route, collector) in collectors.into_values() {
        match collector {
            Collector::Netting(netter) => collected.steps.extend(netter.finish()?),
            Collector::Keeping(mut pieces) => {
                pieces.reverse();
                collected.kept.push((route, pieces));
            }
        }
    }
    Ok(collected)
}
