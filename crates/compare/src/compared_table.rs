//! One table as both ends have it, and its rows in a form that is equal across databases.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arrow_array::Array;
use piste_apply_loop::{Route, Routes, SubsetJudge, bind_table, column_of};
use piste_connector::{Subset, TableBinding, TargetAdmin};
use piste_model::{CellState, LogicalType, Result, Rows, TableDef, TableName, WriteMode, text};
use piste_rules::Projection;
use piste_trail::Definition;

use crate::canonical::canonical;
use crate::comparison::{Comparison, MergeView};
use crate::current_rows::{marking_columns, without_past};
use crate::observation::{Cells, NOT_GIVEN};
use crate::report::{TableReport, TableResult};
use crate::structure::{JudgedColumns, compare_columns};

const NO_VIEW: &str = "no merge process has deployed a view for it";

/// A table whose rows can be compared, with the way from the source's columns to the target's.
pub(crate) struct ComparedTable {
    /// The table as the trail defines it.
    pub(crate) definition: Definition,
    /// The steps from the source's rows to the trail's.
    capture_projections: Vec<Projection>,
    /// The way from the trail's rows to the target's.
    pub(crate) route: Arc<Route>,
    /// What is read from the target: the judged columns, and then those that mark past rows.
    pub(crate) binding: TableBinding,
    /// The judged columns, as indices of the route's.
    pub(crate) judged: Vec<usize>,
    /// The columns that tell rows apart, as indices of the judged ones.
    pub(crate) key: Vec<usize>,
}

/// The same rows, as each end looks them up.
pub(crate) struct Subsets {
    pub(crate) in_source: Subset,
    pub(crate) in_target: Subset,
}

impl ComparedTable {
    /// Pairs the trail's table with the target's, and reports how their structures differ.
    ///
    /// Returns `None` if no row can be compared. The report then says why.
    pub(crate) async fn bind<T: TargetAdmin>(
        comparison: &Comparison<'_, T>,
        definition: Definition,
        route: Arc<Route>,
        report: &mut TableReport,
    ) -> Result<Option<Self>> {
        let target = comparison.target;
        let table = &route.table;
        let name_in_target = Routes::new(comparison.apply).catalog_name(&table.name);
        report.target = name_in_target.to_string();
        for drift in &definition.metadata.drift {
            report.structure.push(format!("at the source, {drift}"));
        }
        let Some(existing) = target.describe(&[&table.name]).await?.pop().flatten() else {
            report.structure.push("the target lacks the table".into());
            return Ok(None);
        };
        let JudgedColumns { indices: judged, in_target: mut target_columns } =
            compare_columns(target, &route, &existing, report);

        // A staging table holds changes. Its current rows are in the merge controller's view.
        let scanned_name = if table.is_staging() {
            (comparison.view_of)(&name_in_target)?
        } else {
            MergeView::Named(table.name.clone())
        };
        let (name, key) = match scanned_name_and_key(&definition, &route, scanned_name, &judged) {
            Ok(both) => both,
            Err((result, reason)) => {
                report.skip_rows(result, reason);
                return Ok(None);
            }
        };
        if !route.subsets.is_empty() && bind_table(target, table, existing.clone()).is_err() {
            report.skip_rows(TableResult::NotJudged, "its subset needs a table that fits");
            return Ok(None);
        }
        let mut columns: Vec<_> =
            judged.iter().map(|&index| table.columns[index].clone()).collect();
        for index in marking_columns(table, route.replica_table.columns.len()) {
            let column = &table.columns[index];
            let Some(found) = column_of(target, &existing, &column.name) else {
                report.structure.push(format!("the target lacks column {}", column.name));
                return Ok(None);
            };
            columns.push(column.clone());
            target_columns.push(found.clone());
        }
        if table.is_staging() {
            report.target = name.to_string();
        }
        let scanned = TableDef { name, key: key.clone(), columns, ..TableDef::clone(table) };
        let binding = TableBinding { table: Arc::new(scanned), existing, columns: target_columns };
        let capture_projections =
            piste_capture_loop::projections(&comparison.capture.mapping, &definition)?;
        Ok(Some(Self { definition, capture_projections, route, binding, judged, key }))
    }

    /// What tells the source's rows that belong in the target, if the table has a subset.
    pub(crate) async fn subset_judge<'a, T: TargetAdmin>(
        &self,
        comparison: &Comparison<'a, T>,
    ) -> Result<Option<SubsetJudge<'a, T>>> {
        let Comparison { target, apply, .. } = *comparison;
        if self.route.subsets.is_empty() {
            return Ok(None);
        }
        let binding = bind_table(target, &self.route.table, self.binding.existing.clone())?;
        SubsetJudge::new(target, apply, self.route.clone(), binding).await.map(Some)
    }

    /// Converts the source's rows to the trail's columns.
    pub(crate) fn as_in_trail(&self, source_rows: Rows) -> Rows {
        let mut rows = source_rows;
        for projection in &self.capture_projections {
            rows = projection.rows(&rows);
        }
        rows
    }

    /// Converts the trail's rows to the judged columns of the target.
    pub(crate) fn as_in_target(&self, trail_rows: &Rows) -> Rows {
        let columns: Vec<_> = self.judged.iter().map(|&index| self.route.stored[index]).collect();
        self.route.projection.rows(trail_rows).select(&columns)
    }

    /// Drops the rows that the target shows as deleted or replaced.
    pub(crate) fn without_past(&self, target_rows: Rows) -> Result<Rows> {
        without_past(&self.binding.table, self.judged.len(), target_rows)
    }

    /// The rows that have these values in the first key column, if both ends can look them up.
    pub(crate) fn subsets(&self, values: Vec<String>) -> Option<Subsets> {
        // A row's values may be in the log under an earlier key.
        if self.route.mode == WriteMode::Changelog {
            return None;
        }
        let in_target = self.key[0];
        let in_source = self.unchanged_source_column(in_target)?;
        let column = &self.binding.table.columns[in_target];
        let target_logical = self.binding.columns[in_target].logical?;
        let target_holds_it =
            target_logical.holds(column.logical) || column.logical == LogicalType::Uuid;
        if !can_look_up_by_text(column.logical) || column.retyped || !target_holds_it {
            return None;
        }
        Some(Subsets {
            in_source: Subset { column: in_source, values: values.clone() },
            in_target: Subset { column: in_target, values },
        })
    }

    /// The source's column that a judged one is a copy of, unless a rule changes type or values.
    fn unchanged_source_column(&self, judged_column: usize) -> Option<usize> {
        let logical = self.binding.table.columns[judged_column].logical;
        let mut index = self.route.stored[self.judged[judged_column]];
        let projections = self.capture_projections.iter().chain([&self.route.projection]);
        for projection in projections.rev() {
            let origin = projection.origin(index)?;
            index = projection.source.columns.iter().position(|column| column == origin)?;
            if origin.logical != logical || !projection.reveals(index) {
                return None;
            }
        }
        Some(index)
    }

    /// The text of a cell that was read from the target, as a key has it.
    pub(crate) fn cell_text(&self, rows: &Rows, row: usize, index: usize) -> Option<String> {
        let logical = self.binding.table.columns[index].logical;
        let text = rows.text(logical, row, index)?;
        Some(canonical(logical, &self.binding.columns[index], &text).into_owned())
    }

    /// Calls `visit` with each row's index, its key, and a digest of each of its judged cells.
    pub(crate) fn digest_rows(
        &self,
        rows: &Rows,
        mut visit: impl FnMut(usize, Cells, &[u64]) -> Result<()>,
    ) -> Result<()> {
        let columns = &self.binding.table.columns[..self.judged.len()];
        let texts: Vec<_> = columns
            .iter()
            .zip(&rows.columns)
            .map(|(column, array)| text::column(column.logical, array))
            .collect();
        let cell_text = |row: usize, index: usize| {
            if let Some(CellState::Raw(raw)) = rows.cell_state(row, index) {
                return Some(Cow::Borrowed(raw));
            }
            if texts[index].is_null(row) {
                return None;
            }
            let text = texts[index].value(row);
            Some(canonical(columns[index].logical, &self.binding.columns[index], text))
        };
        let mut digests = Vec::new();
        for row in 0..rows.len() {
            digests.clear();
            for index in 0..columns.len() {
                digests.push(match rows.cell_state(row, index) {
                    Some(CellState::Unchanged | CellState::Unknown) => NOT_GIVEN,
                    _ => digest(cell_text(row, index).as_deref()),
                });
            }
            let key = self.key.iter().map(|&index| cell_text(row, index).map(Cow::into_owned));
            visit(row, key.collect(), &digests)?;
        }
        Ok(())
    }
}

fn digest(cell: Option<&str>) -> u64 {
    let mut hasher = DefaultHasher::new();
    cell.hash(&mut hasher);
    hasher.finish()
}

/// The table or view to read from the target, and its key among the judged columns. The error says
/// why the rows cannot be compared.
fn scanned_name_and_key(
    definition: &Definition,
    route: &Route,
    scanned_name: MergeView,
    judged: &[usize],
) -> Result<(TableName, Vec<usize>), (TableResult, &'static str)> {
    if definition.metadata.schema_only {
        return Err((TableResult::Exempt, "only its DDL is replicated"));
    }
    if !definition.has_changes() {
        return Err((TableResult::NotJudged, "its changes are not being captured"));
    }
    if !route.filters.is_empty() {
        return Err((TableResult::Exempt, "a filter skips some of its changes"));
    }
    let name = match scanned_name {
        MergeView::Named(name) => name,
        MergeView::NotDeployed => return Err((TableResult::Waiting, NO_VIEW)),
        MergeView::NoMergeProcess => return Err((TableResult::NotJudged, NO_VIEW)),
    };
    match key_among(&route.table, judged) {
        Some(key) if !key.is_empty() => Ok((name, key)),
        _ => Err((TableResult::NotJudged, "its key cannot be read from the target")),
    }
}

/// The key's columns as indices of the judged ones, if all are judged. In a keyless table, every
/// column is part of the key.
fn key_among(table: &TableDef, judged: &[usize]) -> Option<Vec<usize>> {
    if table.is_keyless() {
        return Some((0..judged.len()).collect());
    }
    table.key.iter().map(|key| judged.iter().position(|index| index == key)).collect()
}

/// Whether every database finds a value of this type by a literal of its text.
fn can_look_up_by_text(logical: LogicalType) -> bool {
    use LogicalType::{Date, Decimal, Int16, Int32, Int64, Text, Uint8, Uuid};
    matches!(
        logical,
        Uint8 | Int16 | Int32 | Int64 | Decimal { .. } | Date | Uuid | Text { max_chars: Some(_) }
    )
}
