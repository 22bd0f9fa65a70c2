//! Takes out of a step, as sets, the rows that the target cannot take as they are.

use std::collections::HashMap;

use piste_connector::{Lookup, TableBinding, Target, WriteBatch};
use piste_home::Policy;
use piste_model::{Destination, Error, Result, Rows, Seq};
use piste_netchange::{KeyNumbers, NetOp, NetRows, Trust};

use crate::Context;
use crate::formulas::asked;
use crate::setback::{Setback, fingerprint};
use crate::steps::{Kind, Step};

/// A line of the exceptions table.
pub(crate) struct Exception {
    pub(crate) table: String,
    pub(crate) key: Option<String>,
    pub(crate) operation: &'static str,
    pub(crate) seq: Seq,
    pub(crate) error: String,
}

/// How many rows of the table match each of the parcel's.
pub(crate) async fn matches(
    target: &impl Target,
    shape: &TableBinding,
    parcel: WriteBatch,
) -> Result<Vec<usize>> {
    let mut counts = vec![0; parcel.rows()];
    for (ordinal, cells) in target.look_up(Lookup::Matches(shape), parcel).await? {
        let count = cells.first().and_then(|count| count.as_ref()?.parse().ok());
        counts.get_mut(ordinal).into_iter().for_each(|slot| *slot = count.unwrap_or(1));
    }
    Ok(counts)
}

pub(crate) struct Judge<'a> {
    pub(crate) context: &'a Context<'a>,
    pub(crate) shape: &'a TableBinding,
    pub(crate) exceptions: &'a mut Vec<Exception>,
    /// Some row did not simply go in.
    pub(crate) ruled: bool,
}

impl Judge<'_> {
    /// Carries out the part of a policy that is the same for every event.
    fn rule(
        &mut self,
        step: &Step,
        (chunk, row): (&NetRows, usize),
        policy: Policy,
        problem: &str,
        advice: &str,
    ) -> Result<(), Setback> {
        let (table, key) = (step.route.name(), step.route.table.describe_row(&chunk.rows, row));
        self.ruled = true;
        if matches!(policy, Policy::Suspend | Policy::Stop) {
            let error = Error::data(format!(
                "{table}, row {key}, {problem}. {advice} {}",
                self.context.reload_command(table)
            ));
            return Err(Setback::Table(step.route.clone(), error, Some(policy)));
        }
        let operation = match (step.kind, chunk.ops[row]) {
            (Kind::Load(_), _) => "LOAD",
            (_, NetOp::Insert) => "INSERT",
            (_, NetOp::Update | NetOp::Upsert) => "UPDATE",
            (_, NetOp::Delete | NetOp::Purge) => "DELETE",
        };
        let outcome = match policy {
            Policy::Upsert => "the source's row was written",
            Policy::Duplicate => "the row was added beside it",
            _ => "the change was skipped",
        };
        let exception = Exception {
            table: table.to_string(),
            key: Some(key),
            operation,
            seq: chunk.seqs[row],
            error: format!("{problem}; {outcome}"),
        };
        self.exceptions.extend((policy != Policy::Ignore).then_some(exception));
        Ok(())
    }

    /// Applies `onbadvalue` to what the columns cannot hold, and to what the server has refused.
    pub(crate) fn screen<T: Target>(&mut self, step: &mut Step) -> Result<(), Setback> {
        const ADVICE: &str = "Widen the target's column, or let a rule with value=cut shorten the value; or mend the row at the source and run";
        let (table, verdicts) = (step.route.table.clone(), self.context.verdicts.borrow());
        for index in 0..step.chunks.len() {
            let chunk = &step.chunks[index];
            let invalid_values = self
                .shape
                .invalid_values::<T>(&chunk.rows, |row| chunk.ops[row].removes())
                .into_iter();
            let mut bad: Vec<_> = invalid_values
                .map(|(row, column, problem)| {
                    (row, format!("column {}: {problem}", table.columns[column].name))
                })
                .collect();
            if let Some(refused) = verdicts.refused.get(&table.id) {
                bad.extend((0..chunk.ops.len()).filter_map(|row| {
                    Some((row, refused.get(&fingerprint(&table, &chunk.rows, row))?.clone()))
                }));
            }
            if bad.is_empty() {
                continue;
            }
            let mut keep = vec![true; chunk.ops.len()];
            for (row, problem) in bad {
                // A row that the target cannot hold is not there to be deleted.
                if std::mem::take(&mut keep[row]) && chunk.ops[row] != NetOp::Purge {
                    self.rule(
                        step,
                        (chunk, row),
                        self.context.config.policies.bad_value,
                        &problem,
                        ADVICE,
                    )?;
                }
            }
            step.chunks[index] = chunk.filter(&keep)?;
        }
        Ok(())
    }

    /// Looks the rows up, and applies the conflict policies. Returns the rows to add as duplicates.
    pub(crate) async fn resolve(
        &mut self,
        target: &impl Target,
        step: &mut Step,
        send: impl Fn(WriteBatch) -> WriteBatch,
    ) -> Result<Step, Setback> {
        const ADVICE: &str = "Mend the target's row, or run";
        let (route, policies) = (step.route.clone(), self.context.config.policies);
        let (table, matched) = (&route.table, self.shape.matched());
        let find = async |chunks: Vec<NetRows>| {
            matches(target, self.shape, send(WriteBatch::question(table, &chunks)))
                .await
                .map_err(|error| Setback::in_table(&route, error))
        };
        let own = find(
            step.chunks
                .iter()
                .map(|chunk| asked(&chunk.rows, |index| matched.contains(&index)))
                .collect(),
        )
        .await?;
        let as_donor = |chunk: &NetRows| {
            let pre_image_keys =
                chunk.pre_image_keys.clone().unwrap_or_else(|| chunk.rows.select(&table.key));
            let mut rows = Rows::nulls(table, pre_image_keys.len());
            table
                .key
                .iter()
                .zip(&pre_image_keys.columns)
                .for_each(|(&index, column)| rows.columns[index] = column.clone());
            rows.cell_states = pre_image_keys.cell_states_for(
                &(0..rows.columns.len())
                    .map(|index| table.key.iter().position(|&key| key == index))
                    .collect::<Vec<_>>(),
            );
            asked(&rows, |_| true)
        };
        let rows_with_unchanged_cells =
            step.chunks.iter().any(|chunk| chunk.pre_image_keys.is_some());
        let pre_image_keys = if rows_with_unchanged_cells {
            find(step.chunks.iter().map(as_donor).collect()).await?
        } else {
            own.clone()
        };

        let lenient = step.kind == Kind::Change(Trust::Replay);
        let (mut found, mut numbers, mut taken) =
            (own.into_iter().zip(pre_image_keys), KeyNumbers::new(table)?, HashMap::new());
        let mut duplicates = Step::bare(&route, Kind::Load(Destination::Table));
        for index in 0..step.chunks.len() {
            let mut chunk = step.chunks[index].clone();
            let (mut keep, mut duplicate) = (Vec::new(), Vec::new());
            for ((row, key), (matches, pre_image_keys)) in
                numbers.number(&chunk.rows)?.into_iter().enumerate().zip(found.by_ref())
            {
                let op = chunk.ops[row];
                // Each delete of a keyless row uses up one of its twins.
                let used: &mut usize = taken.entry(key).or_default();
                let present = matches > (*used, *used += usize::from(op.removes())).0;
                let (policy, problem) = match op {
                    _ if chunk.has_unchanged_cells(row) && pre_image_keys == 0 => (
                        policies.update_missing,
                        "the row to update is missing, and the source did not repeat its large values",
                    ),
                    NetOp::Insert if present && !table.is_keyless() => {
                        (policies.insert_conflict, "the key to insert is there already")
                    }
                    NetOp::Update if !present => {
                        (policies.update_missing, "the row to update is missing")
                    }
                    NetOp::Delete | NetOp::Purge if !present => {
                        (policies.delete_missing, "the row to delete is missing")
                    }
                    _ => {
                        keep.push(true);
                        duplicate.push(false);
                        continue;
                    }
                };
                let policy = match policy {
                    _ if lenient || op == NetOp::Purge => Policy::Ignore,
                    Policy::Upsert | Policy::Duplicate
                        if chunk.has_unchanged_cells(row)
                            && (pre_image_keys == 0 || policy == Policy::Duplicate) =>
                    {
                        policies.table_error
                    }
                    other => other,
                };
                if !lenient && op != NetOp::Purge {
                    self.rule(step, (&chunk, row), policy, problem, ADVICE)?;
                }
                chunk.ops[row] = if policy == Policy::Upsert { NetOp::Upsert } else { op };
                keep.push(policy == Policy::Upsert);
                duplicate.push(policy == Policy::Duplicate);
            }
            duplicates.chunks.push(chunk.filter(&duplicate)?);
            step.chunks[index] = chunk.filter(&keep)?;
        }
        Ok(duplicates)
    }
}
