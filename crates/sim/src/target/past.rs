//! What statements do to a table that keeps its past, and which of its rows are current.

use std::collections::BTreeMap;

use piste_connector::Stamps;
use piste_model::{DROPPED_INFIX, LoadOption, Meta, Result, Role, TableDef, WriteMode};

use super::staging::merged_rows;
use super::table::TargetTable;
use crate::source::Row;

/// The table of current rows that a target's table stands for.
pub(crate) fn current_rows(table: &TargetTable) -> Result<TargetTable, String> {
    match table.mode {
        WriteMode::Staging => merged_rows(table),
        _ => rows_at(table, None),
    }
}

/// The rows that a table shows for an instant, given as text, or else for now.
pub(crate) fn rows_at(table: &TargetTable, instant: Option<&str>) -> Result<TargetTable, String> {
    let has_come = |row: &Row, meta| {
        table.meta(row, meta).is_some_and(|time| instant.is_none_or(|instant| time <= instant))
    };
    let mut rows = table.rows.clone();
    match table.mode {
        WriteMode::Replica | WriteMode::Staging => {}
        WriteMode::Soft => rows.retain(|row| table.is_current(row)),
        WriteMode::History => {
            let is_empty = |row: &Row| {
                let end = table.meta(row, Meta::ValidTo);
                end.is_some() && end <= table.meta(row, Meta::ValidFrom)
            };
            if let Some(row) = rows.iter().find(|row| is_empty(row)) {
                return Err(format!("a version ends before it has begun: {row:?}"));
            }
            rows.retain(|row| has_come(row, Meta::ValidFrom) && !has_come(row, Meta::ValidTo));
        }
        WriteMode::Changelog => {
            rows.retain(|row| has_come(row, Meta::CommittedAt));
            rows = replay_log(table, rows)?;
        }
    }
    Ok(TargetTable { rows, ..table.clone() })
}

/// The rows that a change log leaves. It is in the order in which it was appended.
fn replay_log(table: &TargetTable, log: Vec<Row>) -> Result<Vec<Row>, String> {
    let order = |row: &Row| {
        let seq = table.meta(row, Meta::Seq).and_then(|seq| seq.parse::<u64>().ok());
        (table.meta(row, Meta::CommittedAt).map(str::to_owned), seq)
    };
    let is_change = |row: &Row| table.meta(row, Meta::Op) != Some("L");
    for pair in log.windows(2) {
        // The log may have begun as that of a table without a key, where an update is two rows.
        let is_update =
            [&pair[0], &pair[1]].map(|row| table.meta(row, Meta::Op)) == [Some("D"), Some("I")];
        let is_repeated = !is_update && is_change(&pair[1]) && order(&pair[0]) == order(&pair[1]);
        if order(&pair[0]) > order(&pair[1]) || is_repeated {
            return Err(format!("the log is out of order: {pair:?}"));
        }
    }
    let is_value = |index: &usize| table.columns[*index].role == Role::Copied;
    let identifying: Vec<_> = if table.is_keyless {
        (0..table.columns.len()).filter(is_value).collect()
    } else {
        vec![0]
    };
    // A change lacks a column from its drop on. Before that, the column tells rows apart.
    let mut without_dropped = identifying.clone();
    without_dropped.retain(|&index| !table.is_keyless || !table.is_kept_aside(index));
    let mut rows: Vec<Row> = Vec::new();
    for mut change in log {
        let mut old = change.clone();
        if let Some(old_key) = table.meta(&change, Meta::OldKey(0)) {
            old[0] = Some(old_key.to_owned());
        }
        let letter = table.meta(&change, Meta::Op).unwrap_or_default().to_owned();
        let replaces = letter == "D" || !table.is_keyless;
        let found = [&identifying, &without_dropped].into_iter().find_map(|compared| {
            rows.iter().position(|row| compared.iter().all(|&index| row[index] == old[index]))
        });
        let earlier = found.filter(|_| replaces).map(|index| rows.remove(index));
        if let (Some(earlier), Some(_)) = (earlier, table.meta(&change, Meta::Unchanged)) {
            // A table has one such column, whatever its name was at the time.
            for index in (0..change.len()).filter(|&index| table.columns[index].may_be_unchanged) {
                change[index] = earlier[index].clone();
            }
        }
        match letter.as_str() {
            "T" => rows.clear(),
            "D" => {}
            "I" | "U" | "L" => {
                rows.retain(|row| table.is_keyless || row[0] != change[0]);
                rows.push(change);
            }
            _ => return Err(format!("a row of the log has the operation '{letter}'")),
        }
    }
    Ok(rows)
}

/// The cells of a row that has only these values of meta columns.
fn stamped(mut cells: Row, table: &TableDef, stamp: &BTreeMap<usize, String>) -> Row {
    for (index, _) in table.meta_columns() {
        cells[index] = stamp.get(&index).cloned();
    }
    cells
}

impl TargetTable {
    pub(super) fn meta<'a>(&self, row: &'a Row, meta: Meta) -> Option<&'a str> {
        row[self.columns.iter().position(|column| column.role == Role::Meta(meta))?].as_deref()
    }

    /// Whether the source has dropped the column.
    pub(crate) fn is_kept_aside(&self, column: usize) -> bool {
        self.columns[column].name.contains(DROPPED_INFIX)
    }

    pub(super) fn is_current(&self, row: &Row) -> bool {
        self.meta(row, Meta::Deleted) != Some("true") && self.meta(row, Meta::ValidTo).is_none()
    }

    /// Removes a current row, or marks it as past with the meta columns of `cells`.
    pub(super) fn retire(&mut self, table: &TableDef, row: usize, cells: &Row) -> Result<()> {
        let end = table.meta_column(Meta::ValidTo).and_then(|index| cells[index].as_deref());
        let began_at_its_end = end.is_some() && self.meta(&self.rows[row], Meta::ValidFrom) == end;
        if !self.mode.retires_rows() || began_at_its_end {
            self.rows.remove(row);
            return Ok(());
        }
        for (index, meta) in table.meta_columns() {
            if meta.changes_on_retirement(self.mode) {
                let column = self.index_of(&table.columns[index].name)?;
                self.rows[row][column] = cells[index].clone();
            }
        }
        Ok(())
    }

    /// Retires the current rows for which `stays` is false. It gets their cells as `table` has them.
    pub(super) fn retire_unless(
        &mut self,
        table: &TableDef,
        stamps: &Stamps,
        stays: impl Fn(&Row) -> bool,
    ) -> Result<()> {
        let indices = self.indices(table)?;
        let end = stamped(vec![None; indices.len()], table, &stamps.retired);
        for row in (0..self.rows.len()).rev() {
            let cells = indices.iter().map(|&index| self.rows[row][index].clone()).collect();
            if self.is_current(&self.rows[row]) && !stays(&cells) {
                self.retire(table, row, &end)?;
            }
        }
        Ok(())
    }

    /// Makes the loaded rows the current ones.
    pub(super) fn reconcile(
        &mut self,
        table: &TableDef,
        loaded: Vec<Row>,
        option: LoadOption,
        stamps: &Stamps,
    ) -> Result<()> {
        let time = table.meta_column(Meta::CommittedAt).and_then(|index| stamps.added.get(&index));
        self.load_times.extend(time.cloned());
        let values = table.columns.len() - table.meta_columns().count();
        if self.mode != WriteMode::Changelog {
            self.retire_unless(table, stamps, |row| {
                match loaded.iter().find(|other| other[0] == row[0]) {
                    Some(other) => other[..values] == row[..values],
                    None => !option.replaces_rows(),
                }
            })?;
        } else if option.replaces_rows() && !self.rows.is_empty() {
            self.insert(table, &stamped(vec![None; table.columns.len()], table, &stamps.retired))?;
        }
        for row in loaded {
            if self.mode == WriteMode::Changelog || self.matches(table, &row)?.is_empty() {
                self.insert_or_revive(table, &stamped(row, table, &stamps.added))?;
            }
        }
        Ok(())
    }
}
