//! Nets a table without a key by counting how many more or fewer there are of each row.

use piste_model::{Result, Rows, TableChanges, TableDef};

use crate::keys::KeyNumbers;
use crate::{NetOp, NetRows, RowRef, chunk_rows, writes};

pub(crate) fn net(table: &TableDef, sources: &[TableChanges]) -> Result<Vec<NetRows>> {
    let balances = balances(table, sources)?;
    let copies = balances.iter().flat_map(|&(row, balance)| {
        let op = if balance > 0 { NetOp::Insert } else { NetOp::Delete };
        std::iter::repeat_n((op, row), balance.unsigned_abs() as usize)
    });
    let rows: Vec<_> = sources.iter().map(|source| &source.rows).collect();
    let gather = |chunk: &[(NetOp, RowRef)]| {
        let (ops, picks): (_, Vec<_>) = chunk.iter().map(|(op, row)| (*op, row.pick())).unzip();
        let seqs = chunk.iter().map(|(_, row)| row.seq(sources)).collect();
        Ok(NetRows { ops, seqs, rows: Rows::gather(&rows, &picks)?, pre_image_keys: None })
    };
    copies.collect::<Vec<_>>().chunks(chunk_rows(sources)).map(gather).collect()
}

fn balances(table: &TableDef, sources: &[TableChanges]) -> Result<Vec<(RowRef, i64)>> {
    let (mut numbers, mut balances) = (KeyNumbers::new(table)?, Vec::new());
    for (changes, source) in sources.iter().zip(0..) {
        for (number, row) in numbers.number(&changes.rows)?.into_iter().zip(0..) {
            let adds = writes(changes, row as usize);
            let (here, change) = (RowRef { source, row }, if adds { 1 } else { -1 });
            match balances.get_mut(number) {
                // Only a row that was added has its formulas worked out.
                Some((shown, balance)) => {
                    (*shown, *balance) = (if adds { here } else { *shown }, *balance + change)
                }
                None => balances.push((here, change)),
            }
        }
    }
    Ok(balances)
}
