//! Nets a table without a key by counting how many more or fewer there are of each row.

use piste_model::{Result, Rows, TableChanges, TableDef};

use crate::input::{RowRef, is_new_row, rows_per_chunk};
use crate::{KeyNumbers, NetOp, NetRows};

/// One distinct row, and how the batch changes the number of its copies.
struct Balance {
    row: RowRef,
    /// The copies added, less those removed.
    copies: i64,
}

/// One insert or delete for each copy that a row gains or loses. `inputs` are in commit order.
pub(crate) fn net(table: &TableDef, inputs: &[TableChanges]) -> Result<Vec<NetRows>> {
    let mut changes = Vec::new();
    for Balance { row, copies } in balances(table, inputs)? {
        let op = if copies > 0 { NetOp::Insert } else { NetOp::Delete };
        changes.extend(std::iter::repeat_n((op, row), copies.unsigned_abs() as usize));
    }
    let input_rows: Vec<_> = inputs.iter().map(|input| &input.rows).collect();
    let mut chunks = Vec::new();
    for chunk in changes.chunks(rows_per_chunk(inputs)) {
        let picks: Vec<_> = chunk.iter().map(|(_, row)| row.as_pick()).collect();
        chunks.push(NetRows {
            ops: chunk.iter().map(|(op, _)| *op).collect(),
            seqs: chunk.iter().map(|(_, row)| row.seq(inputs)).collect(),
            rows: Rows::gather(&input_rows, &picks)?,
            pre_image_keys: None,
        });
    }
    Ok(chunks)
}

/// The balance of each distinct row, in order of first sight.
fn balances(table: &TableDef, inputs: &[TableChanges]) -> Result<Vec<Balance>> {
    let mut key_numbers = KeyNumbers::new(table)?;
    let mut balances: Vec<Balance> = Vec::new();
    for (input, changes) in inputs.iter().enumerate() {
        for (row, number) in key_numbers.number(&changes.rows)?.into_iter().enumerate() {
            let this_row = RowRef { input: input as u32, row: row as u32 };
            // Distinct rows are numbered 0, 1, 2…, so a new one belongs at the end.
            if number == balances.len() {
                balances.push(Balance { row: this_row, copies: 0 });
            }
            let balance = &mut balances[number];
            if is_new_row(changes, row) {
                balance.copies += 1;
                // Prefer a copy that was added: only those have their formulas computed.
                balance.row = this_row;
            } else {
                balance.copies -= 1;
            }
        }
    }
    Ok(balances)
}
