//! Reads a staging table as a merge would: it replays the rows in their order.

use std::collections::BTreeMap;

use piste_model::Role;

use super::table::TargetTable;
use crate::source::Row;

/// The column that says whether a cell is unchanged has the id of the cell's, with this bit flipped.
const UNCHANGED_ID_BIT: u32 = 1 << 28;

/// The table of current rows that a staging table stands for.
pub(super) fn merged_rows(table: &TargetTable) -> Result<TargetTable, String> {
    let named = |name: &str| table.columns.iter().position(|column| column.name == name);
    let (Some(operation), Some(order)) = (named("PISTE_OPERATION"), named("PISTE_ORDER")) else {
        return Err("a staging table lacks its bookkeeping columns".into());
    };
    let old_key = table.columns.iter().position(|column| column.name.ends_with("$OLD"));
    let old_key = old_key.ok_or("a staging table has no column for the old key")?;

    let mut changes = BTreeMap::new();
    for row in &table.rows {
        let number = row[order].as_deref().and_then(|number| number.parse::<i64>().ok());
        if changes.insert(number.ok_or("a staging row has no order")?, row).is_some() {
            return Err("two staging rows have the same order".into());
        }
    }
    // By key, which is the first column.
    let mut rows = BTreeMap::new();
    for change in changes.into_values() {
        let key = change[0].clone();
        match change[operation].as_deref() {
            Some("T") => rows.clear(),
            Some("D") => _ = rows.remove(&key),
            Some("I") => _ = rows.insert(key, change.clone()),
            Some("U") => {
                let old = rows.remove(&change[old_key]);
                rows.insert(key, with_unchanged_cells(table, change, old));
            }
            other => return Err(format!("a staging row has the operation {other:?}")),
        }
    }

    let own: Vec<_> = (0..table.columns.len())
        .filter(|&index| table.columns[index].role != Role::Bookkeeping)
        .collect();
    let own_cells = |row: Row| own.iter().map(|&index| row[index].clone()).collect();
    Ok(TargetTable {
        columns: own.iter().map(|&index| table.columns[index].clone()).collect(),
        rows: rows.into_values().map(own_cells).collect(),
        ..table.clone()
    })
}

fn with_unchanged_cells(table: &TargetTable, update: &Row, old: Option<Row>) -> Row {
    let mut row = update.clone();
    let Some(old) = old else { return row };
    for (index, column) in table.columns.iter().enumerate() {
        let flag = table.columns.iter().position(|flag| flag.id == column.id ^ UNCHANGED_ID_BIT);
        let is_unchanged = flag.is_some_and(|flag| update[flag].as_deref() == Some("true"));
        if is_unchanged && column.role != Role::Bookkeeping {
            row[index] = old[index].clone();
        }
    }
    row
}
