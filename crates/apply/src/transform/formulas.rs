//! Gives a batch's rows the target's columns. The target computes the values that rules give as
//! SQL, for the whole batch at once.

use piste_connector::{Lookup, Target};
use piste_model::{
    CellState, Error, Result, Role, Rows, RowsBuilder, TableDef, Term, encode_cell_states,
};

use super::lookups::{Lookups, lookup_rows};
use super::route::Route;
use crate::read::batch::Piece;

/// A row's ordinal, and the text of each formula's value.
type ComputedRow = (usize, Vec<Option<String>>);

/// Converts pieces with the trail's columns to those of the replica's table.
pub(super) async fn map_columns(
    lookups: &Lookups<'_, impl Target>,
    route: &Route,
    pieces: &mut [Piece],
) -> Result<()> {
    for piece in pieces.iter_mut() {
        piece.changes = route.projection.changes(&piece.changes);
    }
    if route.has_formulas() && pieces.iter().any(|piece| !piece.changes.rows.is_empty()) {
        compute_formulas(lookups, route, pieces).await?;
    }
    for piece in pieces {
        route.keep_stored(&mut piece.changes.rows);
    }
    Ok(())
}

/// Fills in the formula columns of rows that have the projection's columns.
async fn compute_formulas(
    lookups: &Lookups<'_, impl Target>,
    route: &Route,
    pieces: &mut [Piece],
) -> Result<()> {
    let table = &route.projection.table;
    let is_input = |index: usize| table.columns[index].role == Role::Input;
    let inputs: Vec<_> =
        pieces.iter().map(|piece| lookup_rows(&piece.changes.rows, is_input)).collect();
    let mut computed = lookups
        .run(Lookup::Formulas(table), table, &inputs)
        .await
        .map_err(|error| error.context(format!("working out the values of {}", table.name)))?;
    if computed.len() != inputs.iter().map(|chunk| chunk.ops.len()).sum::<usize>() {
        return Err(Error::data(format!(
            "a value of {} is no function that gives one result for each row",
            table.name
        )));
    }
    computed.sort_unstable_by_key(|&(ordinal, _)| ordinal);
    let mut start = 0;
    for piece in pieces {
        let rows = &mut piece.changes.rows;
        let end = start + rows.len();
        *rows = with_values(table, rows, &computed[start..end]);
        start = end;
    }
    Ok(())
}

fn with_values(table: &TableDef, rows: &Rows, computed: &[ComputedRow]) -> Rows {
    let mut result = rows.clone();
    // Each formula's column by its index, in the order of the computed values.
    let mut formulas = Vec::new();
    for (index, column) in table.columns.iter().enumerate() {
        let Role::Formula(terms) = &column.role else { continue };
        let inputs: Vec<_> = (0..table.columns.len())
            .filter(|&other| terms.contains(&Term::Input(table.columns[other].id)))
            .collect();
        let mut values = RowsBuilder::new(std::slice::from_ref(column));
        for (row, (_, texts)) in computed.iter().enumerate() {
            match state_of_result(rows, row, &inputs) {
                Some(state) => values.push_cell_state(0, state),
                None => values.push_text(0, texts.get(formulas.len()).and_then(Option::as_deref)),
            }
            values.end_row();
        }
        let values = values.finish();
        result.columns[index] = values.columns[0].clone();
        formulas.push((index, values));
    }
    result.cell_states = encode_cell_states(rows.len(), |row, out| {
        for (column, state) in rows.cell_states_of(row) {
            state.encode(column, out);
        }
        for (column, values) in &formulas {
            for (_, state) in values.cell_states_of(row) {
                state.encode(*column, out);
            }
        }
    });
    result
}

/// A formula has a value only if all its inputs have. It is unchanged if they all are.
fn state_of_result(rows: &Rows, row: usize, inputs: &[usize]) -> Option<CellState<'static>> {
    let states = || inputs.iter().map(|&input| rows.cell_state(row, input));
    if states().all(|state| state.is_none()) {
        None
    } else if states().all(|state| state == Some(CellState::Unchanged)) {
        Some(CellState::Unchanged)
    } else {
        Some(CellState::Unknown)
    }
}
