//! Finds the row that a target's error seems to be about. No I/O.

use piste_connector::TableBinding;
use piste_model::RowClue;

use crate::transform::step::Step;

/// The number of that row in the step. Only a trial of it shows whether the target refuses it.
pub(super) fn suspected_row(clue: &RowClue, step: &Step, binding: &TableBinding) -> Option<usize> {
    match clue {
        RowClue::Index(row) => Some(*row).filter(|&row| row < step.rows()),
        RowClue::Values(values) => most_similar_row(values, step, binding),
    }
}

/// The first row with the most of these values in its key, or in all columns if it has no key.
/// Not all need to be equal, since a target spells some types in its own way, and cuts long values.
fn most_similar_row(values: &[String], step: &Step, binding: &TableBinding) -> Option<usize> {
    let table = &binding.table;
    let mut wanted = Vec::new();
    for (index, column) in binding.columns.iter().enumerate() {
        if table.is_keyless() || table.key.contains(&index) {
            let place = binding.existing.columns.iter().position(|own| own.name == column.name)?;
            wanted.push((index, values.get(place)?));
        }
    }
    let rows =
        step.chunks.iter().flat_map(|chunk| (0..chunk.ops.len()).map(move |row| (chunk, row)));
    let mut best_row = None;
    let mut most_equal = 0;
    for (number, (chunk, row)) in rows.enumerate() {
        let is_equal = |&&(index, value): &&(usize, &String)| {
            chunk.rows.text(table.columns[index].logical, row, index).as_ref() == Some(value)
        };
        let equal = wanted.iter().filter(is_equal).count();
        if equal > most_equal {
            best_row = Some(number);
            most_equal = equal;
        }
        if equal == wanted.len() {
            break;
        }
    }
    best_row
}
