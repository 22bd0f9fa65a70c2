//! The steps that compare one table's rows: a first reading, and a second of the rows in doubt.

use piste_apply_loop::SubsetJudge;
use piste_connector::TargetAdmin;
use piste_home::RequestKind;
use piste_model::{Result, Seq};
use piste_ops::control;

use crate::compared_table::ComparedTable;
use crate::comparison::{ApplyProgress, Comparison};
use crate::key_filter::KeyFilter;
use crate::observation::{Cells, Observation, SeenIn, decode_cells};
use crate::reading::{Reading, SourceDetail};
use crate::repair::RepairBuilder;
use crate::report::{Difference, TableReport};
use crate::trail_changes::{TrailChanges, TrailContent};
use crate::verdict::{ChangingRows, Mismatch, Verdict, VerdictRules, find_mismatch};

/// What a pass does about a row that differs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OnDifference {
    Report,
    /// Report it, and have the apply fix it.
    Repair,
}

/// How a pass has ended.
pub(crate) enum PassOutcome {
    /// The table has been compared through this sequence number.
    ComparedThrough(Seq),
    /// It was truncated, reloaded or redefined meanwhile, so the pass does not count.
    TableReplaced,
}

/// One attempt to compare the rows of a table.
pub(crate) struct TablePass<'a, T> {
    pub(crate) comparison: &'a Comparison<'a, T>,
    pub(crate) table: &'a ComparedTable,
    /// Present if the table has only a subset of the source's rows.
    pub(crate) subset: Option<&'a SubsetJudge<'a, T>>,
    /// For an incremental comparison: only rows that have changed after this number count.
    pub(crate) since: Option<Seq>,
    pub(crate) on_difference: OnDifference,
}

/// Rows that have changes in a part of the trail, and that are to be judged once those are applied.
struct ChangedRows {
    filter: KeyFilter,
    after: Seq,
    through: Seq,
}

impl<T: TargetAdmin> TablePass<'_, T> {
    /// Compares the rows, and adds what it finds to the report.
    pub(crate) async fn run(&self, report: &mut TableReport) -> Result<PassOutcome> {
        let applied_at_start = self.comparison.checkpoint()?.seq;
        match self.since {
            Some(since) => self.compare_changed_since(since, applied_at_start, report).await,
            None => self.compare_all(applied_at_start, report).await,
        }
    }

    async fn compare_all(
        &self,
        applied_at_start: Seq,
        report: &mut TableReport,
    ) -> Result<PassOutcome> {
        let done = PassOutcome::ComparedThrough(applied_at_start);
        let reading = self.read(KeyFilter::AllRows).await?;
        let mut any_differs = false;
        reading.for_each_key(|_, observations| {
            let in_source = observations.iter().filter(|seen| seen.seen_in == SeenIn::Source);
            report.rows += in_source.count() as u64;
            any_differs |= find_mismatch(observations).is_some();
            Ok(())
        })?;
        if !any_differs {
            return Ok(done);
        }

        // Either end may have seen any change that the source has committed by now.
        let through = self.comparison.wait_for_capture().await?;
        let content = reading.add_changes(self.changes(), applied_at_start, through).await?;
        if content == TrailContent::TableReplaced {
            return Ok(PassOutcome::TableReplaced);
        }
        let in_flight = self.judge_keys(&reading, ChangingRows::Defer, |_| true, report).await?;
        drop(reading);
        if in_flight.is_empty() {
            return Ok(done);
        }
        if self.comparison.wait_for_apply(through).await? == ApplyProgress::Stopped {
            return Ok(done);
        }
        let changed = ChangedRows { filter: in_flight, after: applied_at_start, through };
        self.compare_changed(changed, ChangingRows::Decide, report).await
    }

    async fn compare_changed_since(
        &self,
        since: Seq,
        applied_at_start: Seq,
        report: &mut TableReport,
    ) -> Result<PassOutcome> {
        let through = self.comparison.trail_end()?.seq;
        let mut filter = KeyFilter::no_rows();
        let add_key = |key: &Cells, _, _: &[u64]| {
            filter.add(key);
            Ok(())
        };
        let all_changes = TrailChanges { subset: None, ..self.changes() };
        let content = all_changes.visit(since, through, add_key).await?;
        if content == TrailContent::TableReplaced {
            return Ok(PassOutcome::TableReplaced);
        }
        if filter.is_empty() {
            return Ok(PassOutcome::ComparedThrough(applied_at_start));
        }
        let changing_rows = match self.comparison.wait_for_apply(through).await? {
            ApplyProgress::CaughtUp => ChangingRows::Decide,
            ApplyProgress::Stopped => ChangingRows::Defer,
        };
        let changed = ChangedRows { filter, after: since, through };
        self.compare_changed(changed, changing_rows, report).await
    }

    /// Reads the changed rows at both ends, and judges them.
    async fn compare_changed(
        &self,
        changed: ChangedRows,
        changing_rows: ChangingRows,
        report: &mut TableReport,
    ) -> Result<PassOutcome> {
        let ChangedRows { filter, after, through } = changed;
        let reading = self.read(filter).await?;
        let captured = self.comparison.wait_for_capture().await?;
        if reading.add_changes(self.changes(), after, captured).await?
            == TrailContent::TableReplaced
        {
            return Ok(PassOutcome::TableReplaced);
        }
        // The filter may select more rows than have changed in that part of the trail.
        let has_changed = |observations: &[Observation<'_>]| {
            observations.iter().any(|seen| seen.seq().is_some_and(|seq| seq <= through))
        };
        report.behind = 0;
        self.judge_keys(&reading, changing_rows, has_changed, report).await?;
        Ok(PassOutcome::ComparedThrough(through.min(reading.applied)))
    }

    fn changes(&self) -> TrailChanges<'_, T> {
        TrailChanges { comparison: self.comparison, table: self.table, subset: self.subset }
    }

    async fn read(&self, filter: KeyFilter) -> Result<Reading<'_>> {
        let detail = match self.on_difference {
            OnDifference::Report => SourceDetail::Digests,
            OnDifference::Repair => SourceDetail::WholeRows,
        };
        Reading::of_both_ends(self.comparison, self.table, self.subset, filter, detail).await
    }

    /// Judges the selected keys of a reading, reports those that differ, and has them repaired if
    /// that was asked for. Returns the keys whose verdict was deferred.
    async fn judge_keys(
        &self,
        reading: &Reading<'_>,
        changing_rows: ChangingRows,
        is_selected: impl Fn(&[Observation<'_>]) -> bool,
        report: &mut TableReport,
    ) -> Result<KeyFilter> {
        let apply = self.comparison.apply_process();
        let keyless = self.table.route.table.is_keyless();
        let rules = VerdictRules { keyless, applied: reading.applied, changing_rows };
        let mut in_flight = KeyFilter::no_rows();
        let mut repairs = RepairBuilder::new(self.table, reading.applied);
        reading.for_each_key(|key_json, observations| {
            if !is_selected(observations) {
                return Ok(());
            }
            let source = observations.iter().find(|seen| seen.seen_in == SeenIn::Source);
            // A comparison of all rows has counted them in its first reading.
            if self.since.is_some() && source.is_some() {
                report.rows += 1;
            }
            let mismatch = match rules.judge(observations) {
                Verdict::Equal => return Ok(()),
                Verdict::InFlight => {
                    report.behind += 1;
                    in_flight.add(&decode_cells(key_json)?);
                    return Ok(());
                }
                Verdict::Differs(mismatch) => mismatch,
            };
            self.report_mismatch(key_json, &mismatch, report)?;

            // The count of a keyless row that is changing is not known.
            let is_changing = observations.iter().any(|seen| seen.is_change_after(rules.applied));
            if self.on_difference == OnDifference::Repair && !is_changing {
                repairs.add(key_json, &mismatch, source)?;
                report.repaired += mismatch.rows;
                if repairs.is_full() {
                    // This closure cannot await, so it blocks. Nothing else runs meanwhile.
                    let request = RequestKind::Repair(repairs.take());
                    control::request_and_wait(self.comparison.home, apply, request)?;
                }
            }
            Ok(())
        })?;
        if !repairs.is_empty() {
            self.comparison.request(apply, RequestKind::Repair(repairs.take())).await?;
        }
        Ok(in_flight)
    }

    /// Counts the mismatch, and lists it unless the report has as many as were asked for.
    fn report_mismatch(
        &self,
        key_json: &[u8],
        mismatch: &Mismatch,
        report: &mut TableReport,
    ) -> Result<()> {
        report.count(mismatch.kind, mismatch.rows);
        if report.differences.len() >= self.comparison.options.limit {
            return Ok(());
        }
        let column_name = |index: usize| self.table.binding.table.columns[index].name.clone();
        let mut key = serde_json::Map::new();
        for (&index, value) in self.table.key.iter().zip(decode_cells(key_json)?) {
            key.insert(column_name(index), value.into());
        }
        let columns = mismatch.columns.iter().map(|&index| column_name(index)).collect();
        let difference = Difference { kind: mismatch.kind, key, count: mismatch.rows, columns };
        report.differences.push(difference);
        Ok(())
    }
}
