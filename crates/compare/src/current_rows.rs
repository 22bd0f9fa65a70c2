//! Tells the current rows of a target's table from the past ones that it also holds.

use piste_model::{LogicalType, Meta, Result, Rows, TableDef, WriteMode, staging, text};

/// The columns that are read besides the judged ones, as indices of the table's.
pub(crate) fn marking_columns(table: &TableDef, replica_columns: usize) -> Vec<usize> {
    let is_needed = |meta: Meta| match table.write_mode {
        WriteMode::Changelog => matches!(
            meta,
            Meta::Op | Meta::Seq | Meta::CommittedAt | Meta::Unchanged | Meta::OldKey(_)
        ),
        mode => mode.marker() == Some(meta),
    };
    match table.write_mode {
        // The operation follows the table's own columns.
        WriteMode::Staging => vec![replica_columns],
        _ => table
            .meta_columns()
            .filter(|(_, meta)| is_needed(*meta))
            .map(|(index, _)| index)
            .collect(),
    }
}

/// Drops the rows that the column at `marker` shows as deleted or replaced.
pub(crate) fn without_past(table: &TableDef, marker: usize, rows: Rows) -> Result<Rows> {
    let is_current: fn(Option<&str>) -> bool = match table.write_mode {
        WriteMode::Replica | WriteMode::Changelog => return Ok(rows),
        WriteMode::Staging => |operation| operation != Some(staging::DELETE),
        // As the apply sees it: a row whose flag is NULL cannot be changed.
        WriteMode::Soft => |deleted| deleted == Some("false"),
        WriteMode::History => |valid_to| valid_to.is_none(),
    };
    let logical: LogicalType = table.columns[marker].logical;
    let marks = text::column(logical, &rows.columns[marker]);
    rows.filter(&marks.iter().map(is_current).collect::<Vec<_>>())
}
