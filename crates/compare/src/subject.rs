//! One table as both ends have it: its structure, and its rows in a form that is equal across databases.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use piste_apply_loop::{Route, column_of};
use piste_connector::{Subset, TableBinding, TargetAdmin};
use piste_model::{CellState, LogicalType, Result, Role, Rows, TableDef, staging, text};
use piste_rules::Projection;
use piste_trail::Definition;

use crate::verdict::{Cells, NOT_GIVEN};
use crate::{Comparison, TableReport};

pub(crate) struct Subject {
    pub(crate) definition: Definition,
    /// From the source's rows to the trail's.
    steps: Vec<Projection>,
    pub(crate) route: Arc<Route>,
    /// The columns that are judged. After them, for a merge view, comes the operation.
    pub(crate) shape: TableBinding,
    /// The same columns, as indices of the route's.
    pub(crate) judged: Vec<usize>,
    /// Those among them that tell rows apart.
    pub(crate) key: Vec<usize>,
}

impl Subject {
    /// Without a subject, the report says why no row can be compared.
    pub(crate) async fn find<T: TargetAdmin>(
        comparison: &Comparison<'_, T>,
        definition: Definition,
        route: Arc<Route>,
    ) -> Result<(TableReport, Option<Self>)> {
        let (target, table, metadata) = (comparison.target, &route.table, &definition.metadata);
        let spelled = piste_apply_loop::Routes::new(comparison.apply).spelled(&table.name);
        let mut report = TableReport { target: spelled.to_string(), ..TableReport::default() };
        report
            .structure
            .extend(metadata.drift.iter().map(|drift| format!("at the source, {drift}")));
        let Some(existing) = target.describe(&[&table.name]).await?.pop().flatten() else {
            report.structure.push("the target lacks the table".into());
            return Ok((report, None));
        };
        let (mut judged, mut columns) = (Vec::new(), Vec::new());
        for (index, column) in route.current.columns.iter().enumerate() {
            let (own, created) = T::column_type(table, index);
            let Some(found) = column_of(target, &existing, &column.name) else {
                report.structure.push(format!("the target lacks column {} {own}", column.name));
                continue;
            };
            if (found.generated && !route.current.is_generated(index))
                || column.role != Role::Copied
            {
                report.columns_not_judged.push(column.name.clone());
                continue;
            } else if found.spelled != own
                && !found
                    .holds
                    .is_some_and(|holds| holds.holds(created) || holds.holds(column.logical))
            {
                report.structure.push(format!(
                    "column {} is {} in the target, and needs {own}",
                    column.name, found.spelled
                ));
            } else if column.nullable && !found.nullable {
                report
                    .structure
                    .push(format!("column {} allows NULL only at the source", column.name));
            }
            judged.push(index);
            columns.push(found.clone());
        }
        let own: Vec<_> = table.columns.iter().map(|column| target.fold(&column.name)).collect();
        let strays = existing.columns.iter().filter(|found| {
            !found.generated
                && !table.is_staging()
                && !own.contains(&target.fold_existing(&found.name))
        });
        report
            .structure
            .extend(strays.map(|found| format!("the target has the extra column {}", found.name)));

        let key: Option<Vec<_>> = match table.is_keyless() {
            true => Some((0..judged.len()).collect()),
            false => {
                table.key.iter().map(|key| judged.iter().position(|index| index == key)).collect()
            }
        };
        let mut scanned = TableDef {
            columns: judged.iter().map(|&index| table.columns[index].clone()).collect(),
            ..TableDef::clone(table)
        };
        let view = if table.is_staging() {
            (comparison.view_of)(&spelled)?
        } else {
            Some(table.name.clone())
        };
        let reason = match key.filter(|key| !key.is_empty()).zip(view.clone()) {
            _ if !route.filters.is_empty() => "a filter skips some of its changes",
            _ if !definition.has_changes() => "its changes are not being captured",
            None if view.is_none() => "no merge process has deployed a view for it",
            None => "its key cannot be read from the target",
            Some((key, name)) => {
                if let Some(operation) =
                    column_of(target, &existing, staging::OPERATION).filter(|_| table.is_staging())
                {
                    scanned.columns.push(table.columns[route.current.columns.len()].clone());
                    columns.push(operation.clone());
                    report.target = name.to_string();
                }
                let shape = TableBinding {
                    table: Arc::new(TableDef { name, key: key.clone(), ..scanned }),
                    existing,
                    columns,
                };
                let steps =
                    piste_capture_loop::projections(&comparison.capture.mapping, &definition)?;
                return Ok((report, Some(Self { definition, steps, route, shape, judged, key })));
            }
        };
        report.not_judged = Some(reason.to_owned());
        Ok((report, None))
    }

    pub(crate) fn as_in_trail(&self, source: Rows) -> Rows {
        self.steps.iter().fold(source, |rows, step| step.rows(&rows))
    }

    pub(crate) fn as_in_target(&self, trail: &Rows) -> Rows {
        self.route
            .projection
            .rows(trail)
            .select(&self.judged.iter().map(|&index| self.route.stored[index]).collect::<Vec<_>>())
    }

    /// A merge view may show deleted rows.
    pub(crate) fn without_deleted(&self, rows: Rows) -> Result<Rows> {
        let Some(operations) = rows.columns.get(self.judged.len()) else { return Ok(rows) };
        rows.filter(
            &text::column(LogicalType::TEXT, operations)
                .iter()
                .map(|operation| operation != Some(staging::DELETE))
                .collect::<Vec<_>>(),
        )
    }

    /// The rows with these values in the first key column, for the source and for the target, if
    /// both can look them up.
    pub(crate) fn subsets(&self, values: Vec<String>) -> Option<[Subset; 2]> {
        use LogicalType::*;
        let column = &self.shape.table.columns[self.key[0]];
        let mut index = self.route.stored[self.judged[self.key[0]]];
        for step in self.steps.iter().chain([&self.route.projection]).rev() {
            let origin = step.origin(index).filter(|origin| origin.logical == column.logical)?;
            index = step
                .source
                .columns
                .iter()
                .position(|other| other == origin)
                .filter(|&index| step.reveals(index))?;
        }
        let comparable = matches!(
            column.logical,
            Uint8
                | Int16
                | Int32
                | Int64
                | Decimal { .. }
                | Date
                | Uuid
                | Text { max_chars: Some(_) }
        );
        (comparable
            && !column.retyped
            && self.shape.columns[self.key[0]]
                .holds
                .is_some_and(|holds| holds.holds(column.logical) || column.logical == Uuid))
        .then(|| {
            [
                Subset { column: index, values: values.clone() },
                Subset { column: self.key[0], values },
            ]
        })
    }

    /// Gives each row's key and a digest of each cell.
    pub(crate) fn digest(
        &self,
        rows: &Rows,
        mut take: impl FnMut(usize, Cells, &[u64]) -> Result<()>,
    ) -> Result<()> {
        let columns = &self.shape.table.columns[..self.judged.len()];
        let texts: Vec<_> = columns
            .iter()
            .zip(&rows.columns)
            .map(|(column, array)| text::column(column.logical, array))
            .collect();
        let mut digests = Vec::new();
        for row in 0..rows.len() {
            let cell = |index: usize| match rows.cell_state(row, index) {
                Some(CellState::Raw(raw)) => Some(Cow::Borrowed(raw)),
                _ => arrow_array::Array::is_valid(&texts[index], row)
                    .then(|| self.canonical(index, texts[index].value(row))),
            };
            digests.clear();
            digests.extend((0..columns.len()).map(|index| {
                let mut hasher = DefaultHasher::new();
                cell(index).hash(&mut hasher);
                if matches!(
                    rows.cell_state(row, index),
                    Some(CellState::Unchanged | CellState::Unknown)
                ) {
                    NOT_GIVEN
                } else {
                    hasher.finish()
                }
            }));
            take(
                row,
                self.key.iter().map(|&index| cell(index).map(Cow::into_owned)).collect(),
                &digests,
            )?;
        }
        Ok(())
    }

    /// Without what the target's type does not keep: the layout of JSON, and a number's trailing zeros.
    fn canonical<'a>(&self, index: usize, text: &'a str) -> Cow<'a, str> {
        let target = &self.shape.columns[index];
        match (self.shape.table.columns[index].logical, target.holds) {
            (_, Some(LogicalType::Json)) if target.spelled != "json" => {
                canonical_json(text).map_or(text.into(), Cow::Owned)
            }
            (LogicalType::Number, Some(LogicalType::Decimal { .. })) if text.contains('.') => {
                text.trim_end_matches('0').trim_end_matches('.').into()
            }
            _ => text.into(),
        }
    }
}

fn canonical_json(text: &str) -> Option<String> {
    fn plain_numbers(value: &mut serde_json::Value) {
        match value {
            serde_json::Value::Array(items) => items.iter_mut().for_each(plain_numbers),
            serde_json::Value::Object(fields) => fields.values_mut().for_each(plain_numbers),
            _ if value.is_f64() => value
                .as_f64()
                .filter(|number| number.fract() == 0.0 && number.abs() < 1e15)
                .into_iter()
                .for_each(|whole| *value = (whole as i64).into()),
            _ => {}
        }
    }
    let mut value: serde_json::Value = serde_json::from_str(text).ok()?;
    value.sort_all_objects();
    plain_numbers(&mut value);
    Some(value.to_string())
}
