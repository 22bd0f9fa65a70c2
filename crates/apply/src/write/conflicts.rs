//! Takes the rows out of a step that the target cannot take as they are, and follows the policy for
//! each. It works on sets of rows, so the rest of the step stays in bulk.

use std::borrow::Cow;
use std::collections::HashMap;

use piste_connector::{TableBinding, Target};
use piste_home::POSTGRES;
use piste_home::Policy;
use piste_model::{CellState, Destination, Error, Rows, TableDef, WriteMode};
use piste_netchange::{KeyNumbers, NetOp, NetRows, Trust};

use super::exceptions::Exception;
use crate::context::Context;
use crate::failure::{BatchFailure, TableFailure};
use crate::read::batch::SourceCommits;
use crate::retry::RejectedRows;
use crate::transform::lookups::{Lookups, lookup_rows};
use crate::transform::step::{Step, StepKind};

/// Each is followed by the command that reloads the table.
const UNFIT_VALUE_ADVICE: &str = "Widen the target's column, or let a rule with value=cut shorten \
     the value; or fix the row at the source and run";
const SUBSET_ADVICE: &str = "A row that may be new to a subset needs all its values. On \
     PostgreSQL, give the source's table REPLICA IDENTITY FULL, and run";
const REJECTED_ROW_ADVICE: &str = "Change the target's table so that it takes the row; or fix the \
     row at the source and run";
const CONFLICT_ADVICE: &str = "Fix the target's row, or run";

fn seventh_digit_advice(apply: u32) -> String {
    let process = format!("process=apply id={apply}");
    format!(
        "To drop the seventh digit of all times, run piste alter {process} cuttimes=1, then piste stop \
         {process} and piste run {process}; or fix the row at the source and run"
    )
}

/// Why one row cannot simply be written, and the policy for that.
struct Problem<'a> {
    policy: Policy,
    description: &'a str,
    advice: &'a str,
}

/// A row that the target cannot take.
struct BadRow {
    row: usize,
    /// What is wrong with it, or `None` if leaving it out loses nothing.
    description: Option<String>,
    advice: Cow<'static, str>,
}

/// What the target has of one row.
#[derive(Clone, Copy)]
struct Presence {
    has_row: bool,
    /// Whether it has the row from which unchanged cells are to be taken.
    has_pre_image: bool,
}

/// Applies the policies to one step.
pub(super) struct ConflictResolver<'a> {
    context: &'a Context<'a>,
    binding: &'a TableBinding,
    commits: &'a SourceCommits,
    pub(super) exceptions: Vec<Exception>,
    /// Whether some row did not simply go in, even if its policy logs nothing.
    pub(super) has_applied_policy: bool,
}

impl<'a> ConflictResolver<'a> {
    pub(super) fn new(
        context: &'a Context<'a>,
        binding: &'a TableBinding,
        commits: &'a SourceCommits,
    ) -> Self {
        Self { context, binding, commits, exceptions: Vec::new(), has_applied_policy: false }
    }

    /// Does what a policy does for every kind of problem: it fails the table, or logs the row.
    fn report(
        &mut self,
        step: &Step,
        chunk: &NetRows,
        row: usize,
        problem: &Problem<'_>,
    ) -> Result<(), BatchFailure> {
        let Problem { policy, description, advice } = *problem;
        let table = step.route.name();
        let key = step.route.table.describe_row(&chunk.rows, row);
        self.has_applied_policy = true;
        let outcome = match policy {
            Policy::Suspend | Policy::Stop => {
                let reload = self.context.reload_command(table);
                let error =
                    Error::data(format!("{table}, row {key}, {description}. {advice} {reload}"));
                let mut failure = TableFailure::new(&step.route, error);
                failure.policy = Some(policy);
                if policy == Policy::Stop
                    && let Some(commit) = self.commits.of(chunk.seqs[row])
                {
                    failure.transaction = Some(commit.position.clone());
                    failure.error = failure.error.advice(format!(
                        "To skip its whole transaction, run piste reset process=apply id={} lsn={} skip=1",
                        self.context.config.id, commit.position
                    ));
                }
                return Err(failure.into());
            }
            Policy::Ignore => return Ok(()),
            Policy::Log => "the change was skipped",
            Policy::Upsert => "the source's row was written",
            Policy::Duplicate => "the row was added beside it",
        };
        let operation = match (step.kind, chunk.ops[row]) {
            (StepKind::Append(_), _) => "LOAD",
            (_, NetOp::Insert) => "INSERT",
            (_, NetOp::Update | NetOp::Upsert) => "UPDATE",
            (_, NetOp::Delete | NetOp::DeleteIfExists) => "DELETE",
        };
        self.exceptions.push(Exception {
            table: table.to_string(),
            key: Some(key),
            operation,
            seq: chunk.seqs[row],
            error: format!("{description}; {outcome}"),
        });
        Ok(())
    }

    /// Applies `onbadvalue` to what the columns cannot hold, and to what the target has rejected.
    pub(super) fn remove_bad_values<T: Target>(
        &mut self,
        step: &mut Step,
        rejected: Option<&RejectedRows>,
    ) -> Result<(), BatchFailure> {
        let policy = self.context.config.policies.bad_value;
        for index in 0..step.chunks.len() {
            let chunk = &step.chunks[index];
            let bad_rows = self.bad_rows::<T>(step, chunk, rejected);
            if bad_rows.is_empty() {
                continue;
            }
            let mut keep = vec![true; chunk.ops.len()];
            for BadRow { row, description, advice } in &bad_rows {
                if let Some(description) = description
                    && keep[*row]
                {
                    self.report(step, chunk, *row, &Problem { policy, description, advice })?;
                }
                keep[*row] = false;
            }
            step.chunks[index] = chunk.filter(&keep)?;
        }
        Ok(())
    }

    /// The rows to leave out. One may be listed more than once.
    fn bad_rows<T: Target>(
        &self,
        step: &Step,
        chunk: &NetRows,
        rejected: Option<&RejectedRows>,
    ) -> Vec<BadRow> {
        let mut bad_rows = Vec::new();
        let invalid = self.binding.invalid_values::<T>(&chunk.rows, |row| chunk.ops[row].removes());
        for (row, column, problem) in invalid {
            let name = &step.route.table.columns[column].name;
            // A row that the target cannot hold is not there to be deleted.
            let is_lost = chunk.ops[row] != NetOp::DeleteIfExists;
            let description = is_lost.then(|| format!("column {name}: {problem}"));
            let is_unknown = chunk.rows.cell_state(row, column) == Some(CellState::Unknown);
            let has_subset = !step.route.subsets.is_empty();
            let table = &step.route.table;
            let has_seventh_digit =
                T::DIALECT == POSTGRES && table.columns[column].logical.has_seven_digits();
            let advice = if is_unknown && has_subset {
                SUBSET_ADVICE.into()
            } else if has_seventh_digit && !table.key.contains(&column) {
                seventh_digit_advice(self.context.config.id).into()
            } else {
                UNFIT_VALUE_ADVICE.into()
            };
            bad_rows.push(BadRow { row, description, advice });
        }
        if let Some(rejected) = rejected.filter(|rejected| !rejected.is_empty()) {
            for row in 0..chunk.ops.len() {
                if let Some(reason) = rejected.get(&step.row_hash(chunk, row)) {
                    let description = Some(reason.clone());
                    bad_rows.push(BadRow { row, description, advice: REJECTED_ROW_ADVICE.into() });
                }
            }
        }
        bad_rows
    }

    /// Looks the rows up, and applies the conflict policies. Returns the step that adds duplicates.
    pub(super) async fn resolve_conflicts(
        &mut self,
        lookups: &Lookups<'_, impl Target>,
        step: &mut Step,
    ) -> Result<Step, BatchFailure> {
        let presence = self.look_up(lookups, step).await;
        let presence = presence.map_err(|error| BatchFailure::in_table(&step.route, error))?;
        let mut presence = presence.into_iter();
        let mut duplicates = Step::without_rows(&step.route, StepKind::Append(Destination::Table));
        for index in 0..step.chunks.len() {
            let mut chunk = step.chunks[index].clone();
            let mut keep = vec![true; chunk.ops.len()];
            let mut is_duplicate = vec![false; chunk.ops.len()];
            for (row, presence) in (0..chunk.ops.len()).zip(presence.by_ref()) {
                let Some(problem) = self.conflict(&chunk, row, presence) else { continue };
                keep[row] = false;
                // A replay meets rows that its load has, and an optional delete may find nothing.
                if step.kind == StepKind::Change(Trust::Unknown)
                    || chunk.ops[row] == NetOp::DeleteIfExists
                {
                    continue;
                }
                self.report(step, &chunk, row, &problem)?;
                if problem.policy == Policy::Upsert {
                    chunk.ops[row] = NetOp::Upsert;
                    keep[row] = true;
                }
                is_duplicate[row] = problem.policy == Policy::Duplicate;
            }
            duplicates.chunks.push(chunk.filter(&is_duplicate)?);
            step.chunks[index] = chunk.filter(&keep)?;
        }
        Ok(duplicates)
    }

    /// The conflict between the row's operation and what the target has, if there is one.
    fn conflict(
        &self,
        chunk: &NetRows,
        row: usize,
        presence: Presence,
    ) -> Option<Problem<'static>> {
        let policies = self.context.config.policies;
        let lacks_cells = chunk.has_unchanged_cells(row);
        let (policy, description) = match chunk.ops[row] {
            _ if lacks_cells && !presence.has_pre_image => (
                policies.update_missing,
                "the row to update is missing, and the source did not repeat its large values",
            ),
            // A new version takes the place of the current one.
            NetOp::Insert if self.binding.table.write_mode == WriteMode::History => return None,
            NetOp::Insert if presence.has_row && !self.binding.table.is_keyless() => {
                (policies.insert_conflict, "the key to insert is there already")
            }
            NetOp::Update if !presence.has_row => {
                (policies.update_missing, "the row to update is missing")
            }
            NetOp::Delete | NetOp::DeleteIfExists if !presence.has_row => {
                (policies.delete_missing, "the row to delete is missing")
            }
            _ => return None,
        };
        // These policies write the whole row, which cannot be done without its unchanged cells.
        let policy = match policy {
            Policy::Upsert if lacks_cells && !presence.has_pre_image => policies.table_error,
            Policy::Duplicate if lacks_cells => policies.table_error,
            other => other,
        };
        Some(Problem { policy, description, advice: CONFLICT_ADVICE })
    }

    /// What the target has of each of the step's rows.
    async fn look_up(
        &self,
        lookups: &Lookups<'_, impl Target>,
        step: &Step,
    ) -> Result<Vec<Presence>, Error> {
        let table = &step.route.table;
        let matched = self.binding.match_columns();
        let rows: Vec<_> = (step.chunks.iter())
            .map(|chunk| lookup_rows(&chunk.rows, |index| matched.contains(&index)))
            .collect();
        let matches = lookups.count_matches(self.binding, &rows).await?;
        let pre_image_matches = if step.chunks.iter().any(|chunk| chunk.pre_image_keys.is_some()) {
            let rows: Vec<_> = step.chunks.iter().map(|chunk| pre_images(table, chunk)).collect();
            lookups.count_matches(self.binding, &rows).await?
        } else {
            matches.clone()
        };

        let mut key_numbers = KeyNumbers::new(table)?;
        // By key: each delete of a keyless row uses up one of the equal rows.
        let mut removed: HashMap<usize, usize> = HashMap::new();
        let mut presence = Vec::with_capacity(matches.len());
        for chunk in &step.chunks {
            for (key, op) in key_numbers.number(&chunk.rows)?.into_iter().zip(&chunk.ops) {
                let ordinal = presence.len();
                let removed = removed.entry(key).or_default();
                presence.push(Presence {
                    has_row: matches[ordinal] > *removed,
                    has_pre_image: pre_image_matches[ordinal] > 0,
                });
                if op.removes() {
                    *removed += 1;
                }
            }
        }
        Ok(presence)
    }
}

/// Rows to look up that have, in the table's key columns, the key that each row had before the batch.
fn pre_images(table: &TableDef, chunk: &NetRows) -> NetRows {
    let keys = match &chunk.pre_image_keys {
        Some(keys) => keys.clone(),
        None => chunk.rows.select(&table.key),
    };
    let mut rows = Rows::nulls(table, keys.len());
    let mut sources = vec![None; rows.columns.len()];
    for (place_in_key, &index) in table.key.iter().enumerate() {
        rows.columns[index] = keys.columns[place_in_key].clone();
        sources[index] = Some(place_in_key);
    }
    rows.cell_states = keys.cell_states_for(&sources);
    lookup_rows(&rows, |_| true)
}
