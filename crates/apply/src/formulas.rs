//! Has the target work out the values that rules give as its functions, for a whole batch at once.

use arrow_array::new_null_array;
use piste_connector::{Lookup, Target, WriteBatch};
use piste_model::{
    CellState, Error, Result, Role, Rows, RowsBuilder, TableDef, Term, encode_cell_states,
};
use piste_netchange::{NetOp, NetRows};

use crate::Route;
use crate::batch::Piece;

/// Rows for a question: the cells of columns that it does not need are null, so they cost nothing.
pub(crate) fn asked(rows: &Rows, needed: impl Fn(usize) -> bool) -> NetRows {
    let sources: Vec<_> =
        (0..rows.columns.len()).map(|index| needed(index).then_some(index)).collect();
    let column = |(column, source): (&arrow_array::ArrayRef, &Option<usize>)| {
        source.map_or_else(|| new_null_array(column.data_type(), rows.len()), |_| column.clone())
    };
    let rows = Rows {
        cell_states: rows.cell_states_for(&sources),
        columns: rows.columns.iter().zip(&sources).map(column).collect(),
    };
    NetRows {
        ops: vec![NetOp::Update; rows.len()],
        seqs: vec![0; rows.len()],
        rows,
        pre_image_keys: None,
    }
}

/// Fills in the formulas of the projection's rows.
pub(crate) async fn compute(
    target: &impl Target,
    route: &Route,
    pieces: &mut [Piece],
    send: impl Fn(WriteBatch) -> WriteBatch,
) -> Result<()> {
    let table = &route.projection.table;
    let chunks: Vec<_> = pieces
        .iter()
        .map(|piece| asked(&piece.changes.rows, |index| table.columns[index].role == Role::Input))
        .collect();
    let parcel = send(WriteBatch::question(table, &chunks));
    let count = parcel.rows();
    let mut reply = target
        .look_up(Lookup::Formulas(table), parcel)
        .await
        .map_err(|error| error.context(format!("working out the values of {}", table.name)))?;
    if reply.len() != count {
        return Err(Error::data(format!(
            "a value of {} is no function that gives one result for each row",
            table.name
        )));
    }
    reply.sort_unstable_by_key(|&(ordinal, _)| ordinal);
    let mut answers = reply.as_slice();
    for piece in pieces {
        let rows = &mut piece.changes.rows;
        *rows = filled(table, rows, answers.split_off(..rows.len()).unwrap_or_default());
    }
    Ok(())
}

fn filled(table: &TableDef, rows: &Rows, answers: &[(usize, Vec<Option<String>>)]) -> Rows {
    let (mut result, mut parts) = (rows.clone(), Vec::new());
    for (index, column) in table.columns.iter().enumerate() {
        let Role::Formula(terms) = &column.role else { continue };
        let inputs: Vec<_> = (0..table.columns.len())
            .filter(|&other| terms.contains(&Term::Input(table.columns[other].id)))
            .collect();
        let mut built = RowsBuilder::new(std::slice::from_ref(column));
        for (row, (_, texts)) in answers.iter().enumerate() {
            let cell_states: Vec<_> =
                inputs.iter().map(|&input| rows.cell_state(row, input)).collect();
            match cell_states.iter().flatten().next() {
                None => built.push_text(0, texts.get(parts.len()).and_then(Option::as_deref)),
                Some(_) if cell_states.iter().all(|state| *state == Some(CellState::Unchanged)) => {
                    built.push_cell_state(0, CellState::Unchanged)
                }
                Some(_) => built.push_cell_state(0, CellState::Unknown),
            }
            built.end_row();
        }
        let built = built.finish();
        result.columns[index] = built.columns[0].clone();
        parts.push((index, built));
    }
    result.cell_states = encode_cell_states(rows.len(), |row, out| {
        rows.cell_states_of(row).for_each(|(column, state)| state.encode(column, out));
        parts.iter().for_each(|(column, part)| {
            part.cell_states_of(row).for_each(|(_, state)| state.encode(*column, out))
        });
    });
    result
}
