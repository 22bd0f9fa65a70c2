//! Takes a batch from the trail's terms to the target's writes, and checks what they report.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use piste_connector::{
    Action, InlineLimits, RowCounts, TableBinding, Target, Write, WriteBatch, exceptions_table,
};
use piste_home::{BatchMode, Policy};
use piste_machine::run_blocking;
use piste_model::{
    Destination, Error, ErrorScope, Op, Result, Rows, RowsBuilder, Seq, SourcePoint, TableId,
};
use piste_netchange::{NetOp, Trust};
use piste_ops::Activity;

use crate::batch::{Batch, LoadStep, Piece};
use crate::conflicts::{Exception, Judge};
use crate::journal::Journal;
use crate::setback::Setback;
use crate::shapes::Shapes;
use crate::steps::{Kind, Step, net};
use crate::unpack::{Unpacked, unpack};
use crate::{Context, Route, formulas, sieve};

const PARALLEL_UPLOADS: usize = 4;
/// The usual reason for rows not to go in bulk.
pub const SHORT_RUN: &str = "fewer rows than bulkthreshold";

/// A write that is ready to go.
pub(crate) struct Job<T: Target> {
    pub(crate) staged: T::Prepared,
    /// `None` for the exceptions.
    step: Option<Step>,
    /// Row counts are not predicted for a table that may hold a key twice.
    checked: bool,
}

impl<T: Target> Job<T> {
    pub(crate) async fn run(&self, target: &T) -> Result<(), Setback> {
        let outcome = target.write(&self.staged).await;
        let Some(step) = &self.step else {
            return Ok(outcome
                .map(drop)
                .map_err(|error| error.context("writing the exceptions table"))?);
        };
        let RowCounts { written, deleted, pre_image_keys } =
            outcome.map_err(|error| Setback::in_step(step, error))?;
        let (writes, deletes, purges) = (
            step.count(|op| !op.removes()),
            step.count(|op| op == NetOp::Delete),
            step.count(|op| op == NetOp::Purge),
        );
        let rows_with_unchanged_cells = || {
            step.chunks
                .iter()
                .map(|chunk| {
                    (0..chunk.ops.len()).filter(|&row| chunk.has_unchanged_cells(row)).count()
                })
                .sum::<usize>()
        };
        tracing::trace!(
            "{}: {:?} of {} rows wrote {written} and deleted {deleted}",
            step.route.table.name,
            step.kind,
            step.rows()
        );
        // A purge that finds its row could hide a delete that does not.
        let deletes_fit = deleted == deletes
            || (deletes == 0 && deleted <= purges)
            || deleted == deletes + purges;
        let as_planned = match step.kind {
            Kind::Journal(_) => written == step.rows(),
            _ => written == writes && deletes_fit,
        };
        if step.rows() == 0
            || !self.checked
            || (as_planned
                && pre_image_keys.is_none_or(|found| found == rows_with_unchanged_cells()))
        {
            return Ok(());
        }
        let error = Error::data(format!(
            "{} holds some key more than once, or something else keeps changing it: {written} rows were written and {deleted} deleted, for {writes} and {deletes}",
            step.route.table.name
        ));
        Err(Setback::Conflict(step.route.clone(), error))
    }
}

/// What a transaction has done, to be believed once it is committed.
#[derive(Default)]
pub(crate) struct Receipt {
    pub(crate) tables: HashSet<TableId>,
    /// They are no longer exact.
    pub(crate) conflicted: HashSet<TableId>,
    /// Table, rows, and why they did not go in bulk.
    pub(crate) counts: Vec<(String, u64, Option<String>)>,
    pub(crate) warnings: Vec<String>,
    pub(crate) activity: Activity,
}

pub(crate) struct Courier<'a, T: Target> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) target: &'a Arc<T>,
    pub(crate) shapes: Shapes,
    pub(crate) receipt: Receipt,
    pub(crate) exceptions: Vec<Exception>,
    pub(crate) journal: Journal<'a>,
    /// The target is known to be wrong, so its row counts cannot be predicted.
    pub(crate) repairing: bool,
    commits: Vec<(Seq, SourcePoint)>,
}

impl<'a, T: Target> Courier<'a, T> {
    pub(crate) fn new(context: &'a Context<'a>, target: &'a Arc<T>) -> Self {
        Self {
            context,
            target,
            shapes: Shapes::default(),
            receipt: Receipt::default(),
            exceptions: Vec::new(),
            journal: Journal::new(context.machine()),
            repairing: false,
            commits: Vec::new(),
        }
    }

    /// Whether the table's steps can be made only within the transaction.
    pub(crate) fn must_ask(&self, route: &Route) -> bool {
        route.consults_target()
            || self.context.verdicts.borrow().careful.contains_key(&route.table.id)
    }

    /// Why so many rows do not go in bulk, if they do not.
    fn fallback(&self, parcel: &WriteBatch) -> Option<String> {
        let config = self.context.config;
        let large = || {
            parcel
                .pieces
                .iter()
                .any(|rows| rows.bytes() / rows.len().max(1) > config.chunk_bytes.max(1 << 16))
        };
        match self.context.verdicts.borrow().no_bulk() {
            _ if config.bulk_threshold == 0 => Some("bulkthreshold=0".to_owned()),
            Some(reason) => Some(reason.to_owned()),
            None => {
                (parcel.rows() < config.bulk_threshold && !large()).then(|| SHORT_RUN.to_owned())
            }
        }
    }

    fn addressed(&self, parcel: WriteBatch) -> WriteBatch {
        let limits = InlineLimits {
            rows: self.context.config.chunk_rows,
            bytes: self.context.config.chunk_bytes,
        };
        WriteBatch { inline: self.fallback(&parcel).map(|_| limits), ..parcel }
    }

    /// A stage that cannot be used is a reason to start over without it.
    fn setback(&self, route: &Arc<Route>, error: Error) -> Setback {
        match error.scope == ErrorScope::Bulk
            && self.context.verdicts.borrow_mut().upload_failed(&error)
        {
            true => Setback::Void,
            false if error.scope == ErrorScope::Bulk => Setback::Fatal(error),
            false => Setback::in_table(route, error),
        }
    }

    fn shape(&self, route: &Arc<Route>) -> Result<Arc<TableBinding>, Setback> {
        self.shapes.get(&route.table).map_err(|error| Setback::in_table(route, error))
    }

    /// The table's route, unless it is excluded or `ontableerror` has it skipped.
    fn route(
        &mut self,
        table: &Arc<piste_model::TableDef>,
        seq: Seq,
    ) -> Result<Option<Arc<Route>>> {
        let Some(route) = self.context.routes.of(table)? else { return Ok(None) };
        let first = self.receipt.tables.insert(table.id);
        let Some(error) = self.context.verdicts.borrow().skipped.get(&table.id).cloned() else {
            return Ok(Some(route));
        };
        self.receipt.conflicted.insert(table.id);
        if first && self.context.config.policies.table_error == Policy::Log {
            let error = format!("{error}; the table's changes in this batch were skipped");
            self.exceptions.push(Exception {
                table: table.name.to_string(),
                key: None,
                operation: "TABLE",
                seq,
                error,
            });
        }
        Ok(None)
    }

    /// Maps, computes and filters.
    async fn refine(
        &self,
        route: &Arc<Route>,
        mut pieces: Vec<Piece>,
    ) -> Result<Vec<Piece>, Setback> {
        let (target, send) = (self.target.as_ref(), |parcel| self.addressed(parcel));
        pieces
            .iter_mut()
            .for_each(|piece| piece.changes = route.projection.changes(&piece.changes));
        if route.has_formulas() {
            formulas::compute(target, route, &mut pieces, send)
                .await
                .map_err(|error| self.setback(route, error))?;
        }
        pieces.iter_mut().for_each(|piece| route.keep_stored(&mut piece.changes.rows));
        if !route.filters.is_empty() {
            let shape = self.shape(route)?;
            sieve::sift(target, route, &shape, &mut pieces, send)
                .await
                .map_err(|error| self.setback(route, error))?;
        }
        Ok(pieces)
    }

    /// The batch's steps, in order.
    pub(crate) async fn steps(&mut self, batch: Batch) -> Result<Vec<Step>, Setback> {
        self.commits = batch.commits;
        let (mut steps, mut tables) = (Vec::new(), Vec::new());
        for (table, step) in batch.loads {
            let Some(route) = self.route(&table, 0)? else { continue };
            steps.push(match step {
                LoadStep::Clear(into) => Step::bare(&route, Kind::Empty(into)),
                LoadStep::Publish(option) => Step::bare(&route, Kind::Publish(option)),
                LoadStep::Cut(into) => {
                    let cut = Piece::uniform(
                        &route.current,
                        Rows::nulls(&route.current, 1),
                        Op::Truncate,
                        Trust::Exact,
                    );
                    self.journal.step(&route, into, [cut.changes], &[])?
                }
                LoadStep::Rows(into, rows) => {
                    self.receipt.activity.of(&table).loaded +=
                        rows.iter().map(|rows| rows.len() as u64).sum::<u64>();
                    let pieces = rows
                        .into_iter()
                        .map(|rows| Piece::uniform(&table, rows, Op::Insert, Trust::Exact));
                    let pieces = self.refine(&route, pieces.collect()).await?;
                    match self.context.config.staging {
                        true => self.journal.step(
                            &route,
                            into,
                            pieces.into_iter().map(|piece| piece.changes),
                            &[],
                        )?,
                        false => Step::load(&route, into, pieces),
                    }
                }
            });
        }
        let mut routes = Vec::new();
        for (table, first_seq) in batch.changed.into_values() {
            routes.extend(self.route(&table, first_seq)?.map(|route| (table, route)));
        }
        let config = self.context.config;
        let nets = config.batch_mode == BatchMode::Net && !config.staging;
        let unpacking =
            run_blocking(self.context.machine(), move || unpack(batch.changes, routes, nets));
        let Unpacked { netted, whole, activity } = unpacking.await??;
        self.receipt.activity.add(activity);
        steps.extend(netted);
        for (route, pieces) in whole {
            tables.push((route.clone(), self.refine(&route, pieces).await?));
        }
        if !tables.is_empty() {
            steps.extend(self.change_steps(config.batch_mode, tables).await?);
        }
        Ok(steps)
    }

    async fn change_steps(
        &mut self,
        mode: BatchMode,
        tables: Vec<(Arc<Route>, Vec<Piece>)>,
    ) -> Result<Vec<Step>, Setback> {
        if !self.context.config.staging {
            return run_blocking(self.context.machine(), move || net(mode, tables)).await?;
        }
        let step = |(route, pieces): (Arc<Route>, Vec<Piece>)| {
            let changes = pieces.into_iter().map(|piece| piece.changes);
            Ok(self.journal.step(&route, Destination::Table, changes, &self.commits)?)
        };
        tables.into_iter().map(step).collect()
    }

    /// `delete` has the target's columns already.
    pub(crate) async fn repair_steps(
        &mut self,
        route: &Arc<Route>,
        write: Piece,
        delete: Piece,
    ) -> Result<Vec<Step>, Setback> {
        let written = if write.changes.rows.is_empty() {
            Vec::new()
        } else {
            self.refine(route, vec![write]).await?
        };
        self.change_steps(
            BatchMode::Net,
            vec![(route.clone(), vec![delete]), (route.clone(), written)],
        )
        .await
    }

    /// Applies the policies to a step, and returns what is left to write.
    pub(crate) async fn judge(&mut self, mut step: Step) -> Result<Vec<Step>, Setback> {
        let (shape, id, mut exceptions) =
            (self.shape(&step.route)?, step.route.table.id, Vec::new());
        let mut judge = Judge {
            context: self.context,
            shape: &shape,
            exceptions: &mut exceptions,
            ruled: false,
        };
        judge.screen::<T>(&mut step)?;
        let careful = self.context.verdicts.borrow().careful.contains_key(&id);
        let duplicates = match step.kind {
            Kind::Change(_) if careful && step.rows() > 0 => Some(
                judge
                    .resolve(self.target.as_ref(), &mut step, |parcel| self.addressed(parcel))
                    .await?,
            ),
            _ => None,
        };
        if judge.ruled || !step.route.filters.is_empty() {
            self.receipt.conflicted.insert(id);
        }
        if let Some(first) = exceptions.first() {
            let (table, key, count) =
                (&first.table, first.key.as_deref().unwrap_or_default(), exceptions.len());
            let reload = self.context.reload_command(step.route.name());
            self.receipt.warnings.push(format!("{table}, row {key}: {}. The exceptions table lists {count} such rows of this batch; to be sure of the others, run {reload}", first.error));
        }
        self.exceptions.append(&mut exceptions);
        let has_work =
            |step: &Step| step.rows() > 0 || matches!(step.kind, Kind::Empty(_) | Kind::Publish(_));
        Ok(std::iter::once(step).chain(duplicates).filter(has_work).collect())
    }

    fn action(&self, step: &Step, careful: bool) -> Action {
        let table = &step.route.table;
        let chunks: Vec<_> =
            step.chunks.iter().filter(|chunk| !chunk.ops.is_empty()).cloned().collect();
        let plain = || {
            self.addressed(WriteBatch::plain(
                table,
                chunks.iter().map(|chunk| chunk.rows.clone()).collect(),
            ))
        };
        let only_inserts = || {
            step.count(|op| op != NetOp::Insert) == 0
                && chunks.iter().all(|chunk| chunk.pre_image_keys.is_none())
        };
        match step.kind {
            Kind::Empty(into) => Action::Empty(into),
            Kind::Publish(option) => Action::Publish(option),
            Kind::Load(into) | Kind::Journal(into) => Action::Append(into, plain()),
            // No key can be there yet, so the target need not be scanned.
            Kind::Change(trust)
                if (table.is_keyless() || (trust == Trust::Exact && !careful))
                    && only_inserts() =>
            {
                Action::Append(Destination::Table, plain())
            }
            Kind::Change(_) => Action::Change(self.addressed(WriteBatch::changes(table, &chunks))),
        }
    }

    /// Also says why its rows do not go in bulk.
    pub(crate) async fn job(&self, step: Step) -> Result<(Job<T>, Option<String>), Setback> {
        let careful = self.context.verdicts.borrow().careful.contains_key(&step.route.table.id);
        let action = self.action(&step, careful);
        let fallback = match &action {
            Action::Append(_, parcel) | Action::Change(parcel) => self.fallback(parcel),
            Action::Empty(_) | Action::Publish(_) => None,
        };
        let staged = self.target.prepare(Write { shape: self.shape(&step.route)?, action }).await;
        let staged = staged.map_err(|error| self.setback(&step.route, error))?;
        let checked = !self.repairing
            && (!careful || self.context.config.policies.insert_conflict != Policy::Duplicate);
        Ok((Job { staged, step: Some(step), checked }, fallback))
    }

    pub(crate) async fn stage(&mut self, steps: Vec<Step>) -> Result<Vec<Job<T>>, Setback> {
        let staged: Vec<_> = stream::iter(steps)
            .map(|step| self.job(step))
            .buffered(PARALLEL_UPLOADS)
            .try_collect()
            .await?;
        let counted = |(job, fallback): (Job<T>, _)| {
            let step = job.step.as_ref().filter(|step| step.rows() > 0);
            self.receipt.counts.extend(
                step.map(|step| (step.route.name().to_string(), step.rows() as u64, fallback)),
            );
            job
        };
        Ok(staged.into_iter().map(counted).collect())
    }

    /// The write that logs the exceptions so far, if there are any. Its table is described on the
    /// first use, which no running commit may overlap.
    pub(crate) async fn stage_exceptions(&mut self) -> Result<Option<Job<T>>> {
        if self.exceptions.is_empty() {
            return Ok(None);
        }
        let table = Arc::new(exceptions_table::<T>());
        self.shapes.learn(self.target.as_ref(), &[&table]).await?;
        let shape = self
            .shapes
            .get(&table)
            .map_err(|error| error.advice("Run piste prepare database=target"))?;
        let (apply, now) = (
            self.context.config.id.to_string(),
            self.context.machine().now().format("%F %T%.6f").to_string(),
        );
        let mut rows = RowsBuilder::new(&table.columns);
        for Exception { table, key, operation, seq, error } in std::mem::take(&mut self.exceptions)
        {
            let commit = self.commits.partition_point(|&(first, _)| first <= seq).checked_sub(1);
            let position = commit.map(|index| self.commits[index].1.position.to_string());
            let key = key.map(|key| key.replace('\0', "\\0"));
            rows.push_texts([
                Some(apply.as_str()),
                Some(&table),
                key.as_deref(),
                Some(operation),
                position.as_deref(),
                Some(&error.replace('\0', "\\0")),
                Some(&now),
            ]);
        }
        let action = Action::Append(
            Destination::Table,
            self.addressed(WriteBatch::plain(&table, vec![rows.finish()])),
        );
        Ok(Some(Job {
            staged: self.target.prepare(Write { shape, action }).await?,
            step: None,
            checked: false,
        }))
    }
}
