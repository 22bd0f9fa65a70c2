//! What a target's table can hold. Servers round quietly, and never name the row they refuse.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef};
use piste_model::{CellState, Column, ColumnBuilder, LogicalType, Rows, TableDef, text};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TargetColumn {
    pub name: String,
    /// Its type in the target's SQL.
    pub spelled: String,
    /// The type whose values it holds; `None` for one that piste does not know.
    pub holds: Option<LogicalType>,
    pub nullable: bool,
    /// The server gives it its values, and it cannot be written.
    pub generated: bool,
    /// It can be inserted and not updated.
    pub identity: bool,
    pub collation: Option<String>,
}

/// A table as the target's catalogue describes it.
#[derive(Clone, Debug, Default)]
pub struct TargetSchema {
    pub columns: Vec<TargetColumn>,
    /// The columns of its primary key, or else of a unique one.
    pub key: Vec<String>,
    /// It has a unique index besides.
    pub other_unique: bool,
    /// TRUNCATE would be refused.
    pub referenced: bool,
}

/// An existing table, with the column for each of a definition's.
#[derive(Debug)]
pub struct TableBinding {
    pub table: Arc<TableDef>,
    pub existing: TargetSchema,
    pub columns: Vec<TargetColumn>,
}

/// Says what is wrong with the value in a row, which is not null.
pub type ValueCheck<'a> = Box<dyn Fn(usize) -> Option<String> + 'a>;

impl TableBinding {
    /// The indices of the columns that are written.
    pub fn written(&self) -> impl Iterator<Item = usize> + Clone {
        (0..self.columns.len()).filter(|&index| !self.columns[index].generated)
    }

    /// The indices of the columns by which rows are found.
    pub fn matched(&self) -> Vec<usize> {
        let identifying = self.table.identifying_columns().into_iter();
        identifying
            .filter(|&index| !self.columns[index].generated || !self.table.is_keyless())
            .collect()
    }

    /// The cells that `T` cannot hold, as row, column and reason. Of a row that `removes`, only
    /// the cells that find it count.
    pub fn invalid_values<T: crate::TargetDialect>(
        &self,
        rows: &Rows,
        removes: impl Fn(usize) -> bool,
    ) -> Vec<(usize, usize, String)> {
        let matched = self.matched();
        let counts = |row, index| !removes(row) || matched.contains(&index);
        let mut found = Vec::new();
        for index in self.written() {
            let (column, target, array) =
                (&self.table.columns[index], &self.columns[index], &rows.columns[index]);
            let checks: Vec<_> = size_check(column.logical, array, target)
                .into_iter()
                .chain(T::value_check(column, target, array))
                .collect();
            if checks.is_empty()
                && (array.null_count() == 0 || target.nullable && !rows.has_cell_states())
            {
                continue;
            }
            let problem = |row| match array.is_null(row).then(|| rows.cell_state(row, index)) {
                None => checks.iter().find_map(|check| check(row)),
                Some(None) => (!target.nullable && !removes(row))
                    .then(|| "the value is NULL, and the target's column is NOT NULL".into()),
                Some(Some(CellState::Unchanged)) => None,
                Some(Some(CellState::Unknown)) => Some("the source did not give the value".into()),
                Some(Some(CellState::Raw(_))) => (!T::takes_raw(&self.table, column, target))
                    .then(|| format!("{} cannot hold the value", target.spelled)),
            };
            found.extend(
                (0..rows.len())
                    .filter(|&row| counts(row, index))
                    .filter_map(|row| Some((row, index, problem(row)?))),
            );
        }
        found.sort_by_key(|&(row, ..)| row);
        found
    }
}

impl TargetColumn {
    /// Whether the column's values arrive unchanged, as far as they fit. `created` is the type
    /// that piste would have given it.
    pub fn suits(&self, column: &Column, created: LogicalType) -> bool {
        use LogicalType::*;
        let Some(holds) = self.holds else {
            return self.spelled.eq_ignore_ascii_case(&column.native);
        };
        match (holds, created) {
            _ if holds.holds(created) || holds.holds(column.logical) => true,
            (Decimal { .. }, _) if column.logical == Number => true,
            (Text { .. }, Text { .. }) | (Binary { .. }, Binary { .. }) => true,
            (Text { .. }, Json | Uuid | Array { .. }) | (Json, Text { .. }) => true,
            _ => holds
                .digits()
                .zip(created.digits())
                .is_some_and(|(holds, needed)| holds.1 >= needed.1),
        }
    }
}

/// `None` if every value of its type fits.
fn size_check<'a>(
    logical: LogicalType,
    array: &'a ArrayRef,
    target: &'a TargetColumn,
) -> Option<ValueCheck<'a>> {
    let holds = target.holds.filter(|holds| !holds.holds(logical))?;
    let too_large =
        move |fits: bool| (!fits).then(|| format!("the value is too large for {}", target.spelled));
    Some(match holds {
        LogicalType::Text { max_chars } => {
            let (values, most) = (text::column(logical, array), max_chars? as usize);
            Box::new(move |row| {
                too_large(
                    values.value(row).len() <= most || values.value(row).chars().count() <= most,
                )
            })
        }
        LogicalType::Binary { max_bytes } => {
            let (values, most) = (array.as_binary_opt::<i32>()?, max_bytes? as usize);
            Box::new(move |row| too_large(values.value(row).len() <= most))
        }
        _ => {
            let values = text::column(logical, array);
            Box::new(move |row| {
                let fits = ColumnBuilder::new(holds).push_text(values.value(row)).is_some();
                (!fits).then(|| format!("the value has more digits than {} holds", target.spelled))
            })
        }
    })
}
