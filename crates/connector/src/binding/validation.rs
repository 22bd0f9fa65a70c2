//! Finds the values that a target's table cannot hold, before they are sent. Servers round quietly,
//! and never name the row that they refuse.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use piste_model::{CellState, ColumnBuilder, LogicalType, Rows, text};

use crate::{TableBinding, TargetColumn, TargetDialect, ValueCheck};

impl TableBinding {
    /// The cells that a target of type `T` cannot hold, as row, column and reason, ordered by row.
    /// In a row for which `is_removal` is true, only the cells that find the row count.
    pub fn invalid_values<T: TargetDialect>(
        &self,
        rows: &Rows,
        is_removal: impl Fn(usize) -> bool,
    ) -> Vec<(usize, usize, String)> {
        let mut found = Vec::new();
        let matched = self.match_columns();
        for index in self.writable_columns() {
            let finds_rows = matched.contains(&index);
            let problems =
                self.invalid_values_in::<T>(rows, index, |row| !finds_rows && is_removal(row));
            // The key of a row that is to go may be NULL, since that finds none.
            let counts = |row: usize| !is_removal(row) || !rows.is_null(row, index);
            let problems = problems.into_iter().filter(|(row, _)| counts(*row));
            found.extend(problems.map(|(row, problem)| (row, index, problem)));
        }
        found.sort_by_key(|&(row, ..)| row);
        found
    }

    /// The same for the column at `index` alone, as row and reason, less the rows to pass over.
    pub fn invalid_values_in<T: TargetDialect>(
        &self,
        rows: &Rows,
        index: usize,
        is_passed_over: impl Fn(usize) -> bool,
    ) -> Vec<(usize, String)> {
        let column = &self.table.columns[index];
        let target = &self.columns[index];
        let array = &rows.columns[index];
        let mut checks = Vec::from_iter(size_check(column.logical, array, target));
        checks.extend(T::value_check(column, target, array));
        let nulls_are_valid =
            array.null_count() == 0 || (target.nullable && !rows.has_cell_states());
        if checks.is_empty() && nulls_are_valid {
            return Vec::new();
        }
        let problem = |row| {
            if !array.is_null(row) {
                checks.iter().find_map(|check| check(row))
            } else if let Some(state) = rows.cell_state(row, index) {
                self.cell_state_problem::<T>(index, state)
            } else if target.nullable {
                None
            } else {
                Some("the value is NULL, and the target's column is NOT NULL".into())
            }
        };
        let checked = (0..rows.len()).filter(|&row| !is_passed_over(row));
        checked.filter_map(|row| Some((row, problem(row)?))).collect()
    }

    /// Why the column at `index` cannot take a cell in this state. `None` if it can.
    fn cell_state_problem<T: TargetDialect>(
        &self,
        index: usize,
        state: CellState<'_>,
    ) -> Option<String> {
        let target = &self.columns[index];
        match state {
            CellState::Unchanged => None,
            CellState::Unknown => Some("the source did not give the value".into()),
            CellState::Raw(_) if T::takes_raw(&self.table, &self.table.columns[index], target) => {
                None
            }
            CellState::Raw(_) => Some(format!("{} cannot hold the value", target.sql_type)),
        }
    }
}

/// A check that the target's column has room for a value. `None` if every value of the type fits,
/// or piste does not know the column's type.
fn size_check<'a>(
    logical: LogicalType,
    array: &'a ArrayRef,
    target: &'a TargetColumn,
) -> Option<ValueCheck<'a>> {
    let target_type = target.logical?;
    if target_type.holds(logical) {
        return None;
    }
    let too_large = move || format!("the value is too large for {}", target.sql_type);
    match target_type {
        LogicalType::Text { max_chars } => {
            let max_chars = max_chars? as usize;
            let values = text::column(logical, array);
            Some(Box::new(move |row| {
                let value = values.value(row);
                // Counting characters is slow, and there are never more of them than bytes.
                let fits = value.len() <= max_chars || value.chars().count() <= max_chars;
                if fits { None } else { Some(too_large()) }
            }))
        }
        LogicalType::Binary { max_bytes } => {
            let max_bytes = max_bytes? as usize;
            let values = array.as_binary_opt::<i32>()?;
            Some(Box::new(move |row| {
                if values.value(row).len() <= max_bytes { None } else { Some(too_large()) }
            }))
        }
        _ => {
            let values = text::column(logical, array);
            Some(Box::new(move |row| {
                match ColumnBuilder::new(target_type).push_text(values.value(row)) {
                    Some(()) => None,
                    None => {
                        Some(format!("the value has more digits than {} holds", target.sql_type))
                    }
                }
            }))
        }
    }
}
