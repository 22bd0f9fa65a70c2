//! Judges a target against the source's history. It compares rows, and knows nothing of netting.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, TimestampMicrosecondArray};
use chrono::{DateTime, TimeDelta, Utc};
use piste_model::{Checkpoint, LogicalType, Role, TableState, WriteMode, text};

use crate::setting::{
    CONSTANT_COLUMN, CONSTANT_VALUE, NewSetting, asks_for_earlier_settings, waits_for_new_mode,
};
use crate::source::{Row, SourceDatabase, SourceTable, lsn_of};
use crate::subset::subset_of;
use crate::target::{INJECTED, TargetDatabase, TargetTable, current_rows, rows_at};

/// An error says what is wrong.
type Verdict = Result<(), String>;

/// The cell of an exception that names its kind, and the kind of a table's skipped batch.
const OPERATION_COLUMN: usize = 3;
const SKIPPED_BATCH: &str = "TABLE";

/// The source as one target should show it.
#[derive(Clone, Copy)]
struct Model<'a> {
    source: &'a SourceDatabase,
    has_subset: bool,
    new_setting: Option<NewSetting>,
}

impl<'a> Model<'a> {
    fn of(source: &'a SourceDatabase, target: &TargetDatabase) -> Self {
        Self { source, has_subset: target.has_subset, new_setting: target.new_setting }
    }

    fn table(&self, whole: &'a SourceTable) -> Cow<'a, SourceTable> {
        let mut table =
            if self.has_subset { Cow::Owned(subset_of(whole)) } else { Cow::Borrowed(whole) };
        while let Some(index) = table.columns.iter().position(|column| self.abandons(&column.name))
        {
            let table = table.to_mut();
            table.columns.remove(index);
            table.rows.iter_mut().for_each(|row| _ = row.remove(index));
        }
        table
    }

    fn abandons(&self, column: &str) -> bool {
        self.new_setting.is_some_and(|setting| setting.abandons(column))
    }

    fn table_at(&self, object: i64, lsn: usize) -> Option<Cow<'a, SourceTable>> {
        Some(self.table(self.source.table_at(object, lsn)?))
    }
}

/// Compares the columns that both tables have, since DDL may be half done.
fn compare_rows(source: &SourceTable, target: &TargetTable) -> Verdict {
    let mut source_indices = Vec::new();
    let mut target_indices = Vec::new();
    for (index, column) in source.columns.iter().enumerate() {
        if let Some(found) = target.columns.iter().position(|other| other.id == column.id) {
            source_indices.push(index);
            target_indices.push(found);
        }
    }
    let sorted = |rows: &[Row], indices: &[usize]| {
        let project = |row: &Row| indices.iter().map(|&index| row[index].clone()).collect();
        let mut rows: Vec<Row> = rows.iter().map(project).collect();
        rows.sort();
        rows
    };
    let expected = sorted(&source.rows, &source_indices);
    let found = sorted(&target.rows, &target_indices);
    let rows = expected.len().max(found.len());
    match (0..rows).find(|&row| expected.get(row) != found.get(row)) {
        None => Ok(()),
        Some(row) => Err(format!(
            "rows differ in {}: the source has {:?} where the target has {:?}",
            source.name,
            expected.get(row),
            found.get(row)
        )),
    }
}

/// Whether the run itself has caused this failure of a table.
pub(crate) fn is_caused_by_run(message: &str) -> bool {
    // Two tables can want one name only beside a table that is not piste's, or is suspended.
    [INJECTED, "already exists", "has this name", "cannot take the source's rows"]
        .iter()
        .any(|cause| message.contains(cause))
        || asks_for_earlier_settings(message)
        || waits_for_new_mode(message)
}

/// After a commit, every live table equals the source as it was at the checkpoint.
pub(crate) fn check_commit(
    source: &SourceDatabase,
    target: &mut TargetDatabase,
    checkpoint: &Checkpoint,
) -> Verdict {
    for (id, suspension) in checkpoint.suspended() {
        // A load that was given up leaves rows, which the next one must be told to replace.
        let asks_for_option = checkpoint.needs_reload.contains_key(&id)
            && suspension.reason.contains("a load could double them");
        if !suspension.is_part_of_load()
            && !asks_for_option
            && !is_caused_by_run(&suspension.reason)
        {
            return Err(format!("a table is suspended without cause: {}", suspension.reason));
        }
    }
    if let Some(needed) = checkpoint.needs_reload.values().next()
        && target.new_setting.is_none()
    {
        return Err(format!("a table needs a reload without cause: {}", needed.cause));
    }
    let is_skip = |row: &&Row| row[OPERATION_COLUMN].as_deref() == Some(SKIPPED_BATCH);
    let skips = target.committed.exceptions.iter().filter(is_skip);
    let skips = skips.filter(|row| format!("{row:?}").contains("the write is refused")).count();
    if skips > target.refused_writes {
        return Err(format!(
            "batches are skipped untried: {skips} for {} refused writes",
            target.refused_writes
        ));
    }
    let lsn = checkpoint.point.as_ref().map_or(0, |point| lsn_of(&point.position));
    let model = Model::of(source, target);
    for table in target.committed.tables.values_mut() {
        let Some(id) = table.owner else { continue };
        let state = checkpoint.state(id);
        table.is_in_checkpoint |= matches!(state, TableState::Loading(_));
        let may_lack_rows = (target.may_skip && target.refused_tables.contains(&id))
            || checkpoint.needs_reload.contains_key(&id);
        // Its drop retires its rows, and the position of that comes later.
        // The capture also drops a rewritten table that loses its name to another before its reload.
        let is_being_dropped = table.mode.keeps_past()
            && (source.table_at(table.object, source.last_lsn()).is_none()
                || !source.rewrites(table.object, source.last_lsn()).is_empty())
            && current_rows(table)?.rows.is_empty();
        if table.is_in_checkpoint
            && !is_being_dropped
            && matches!(state, TableState::Live { .. })
            && !may_lack_rows
        {
            check_live_table(model, table, lsn)
                .map_err(|problem| format!("{problem}, at commit {lsn}"))?;
        }
    }
    Ok(())
}

fn check_live_table(model: Model<'_>, table: &TargetTable, lsn: usize) -> Verdict {
    let table = &current_rows(table)?;
    let Some(expected) = model.table_at(table.object, lsn) else {
        // It was dropped, and that DDL comes next.
        return Ok(());
    };
    // A table whose rows were rewritten stands still until its reload begins.
    let stands_still = model.source.rewrites(table.object, lsn).into_iter().any(|rewrite| {
        let before = model.table_at(table.object, rewrite - 1);
        before.is_some_and(|before| compare_rows(&before, table).is_ok())
    });
    if stands_still { Ok(()) } else { compare_rows(&expected, table) }
}

fn time_text(time: DateTime<Utc>) -> String {
    let times: ArrayRef = Arc::new(TimestampMicrosecondArray::from(vec![time.timestamp_micros()]));
    text::cell(LogicalType::Instant { digits: 6 }, &times, 0).unwrap_or_default()
}

/// For each instant since a table was loaded, it shows the rows that the source had then. A soft
/// table still has their keys.
fn check_past(model: Model<'_>, table: &TargetTable) -> Verdict {
    let source = model.source;
    let mut load_times = table.load_times.as_slice();
    if source.was_reloaded_for_all {
        load_times = &load_times[load_times.len().saturating_sub(1)..];
    }
    for lsn in 0..=source.last_lsn() {
        // Commits come on whole milliseconds, and piste sets those of one apart by microseconds.
        if lsn < source.last_lsn() && source.time_of(lsn + 1) == source.time_of(lsn) {
            continue;
        }
        let after = |lsn| time_text(source.time_of(lsn) + TimeDelta::microseconds(900));
        let instant = after(lsn);
        let rewritten = source.rewrites(table.object, lsn).last().map(|&lsn| after(lsn));
        let is_loaded =
            load_times.iter().any(|time| *time <= instant && Some(time) > rewritten.as_ref());
        let Some(expected) = model.table_at(table.object, lsn).filter(|_| is_loaded) else {
            continue;
        };
        if table.mode != WriteMode::Soft {
            compare_rows(&expected, &rows_at(table, Some(&instant))?)
                .map_err(|problem| format!("{problem}, for the past commit {lsn}"))?;
        } else if let Some(lost) =
            expected.rows.iter().find(|row| table.rows.iter().all(|kept| kept[0] != row[0]))
        {
            return Err(format!("{} has lost the row {lost:?} of commit {lsn}", expected.name));
        }
    }
    Ok(())
}

/// A table of current rows has what a new setting gives it.
fn check_new_setting(setting: Option<NewSetting>, table: &TargetTable) -> Verdict {
    match setting {
        Some(NewSetting::Mode(mode)) if table.mode != mode => Err(format!("is not {mode}")),
        Some(NewSetting::Constant) => {
            let index = table.columns.iter().position(|column| column.name == CONSTANT_COLUMN);
            let index = index.ok_or("lacks the constant's column")?;
            match table.rows.iter().find(|row| row[index].as_deref() != Some(CONSTANT_VALUE)) {
                Some(row) => Err(format!("lacks the constant in {row:?}")),
                None => Ok(()),
            }
        }
        _ => Ok(()),
    }
}

/// The target has the source's tables as they are now, and no others of piste's.
/// `checkpoint` is how far its apply has come.
pub(crate) fn check_converged(
    source: &SourceDatabase,
    target: &TargetDatabase,
    checkpoint: Option<&Checkpoint>,
) -> Verdict {
    let contents = &target.committed;
    let model = Model::of(source, target);
    if let Some(checkpoint) = checkpoint {
        if let Some(needed) = checkpoint.needs_reload.values().next() {
            return Err(needed.message.clone());
        }
        for (id, state) in &checkpoint.tables {
            if !matches!(state, TableState::Live { .. }) {
                return Err(format!("table {id} is not live: {state:?}"));
            }
        }
    }
    for expected in source.tables() {
        let name = target.rule.table_name(&expected.name);
        let found = contents.tables.get(&name).ok_or_else(|| format!("{name} is missing"))?;
        let may_lack_rows =
            target.may_skip && found.owner.is_some_and(|id| target.refused_tables.contains(&id));
        if !may_lack_rows {
            check_past(model, found)?;
        }
        // A key that the target has refused is only reported, and tried again at the next start.
        let may_lack_key = found.owner.is_some_and(|id| {
            target.refused_tables.contains(&id)
                && checkpoint.is_some_and(|checkpoint| checkpoint.unconstrained.contains(&id))
        });
        if expected.is_keyed
            && !may_lack_key
            && found.mode == WriteMode::Replica
            && found.key.is_empty()
            && !may_lack_rows
        {
            return Err(format!("{name} has no key"));
        }
        let mut found = current_rows(found)?;
        check_new_setting(model.new_setting, &found)
            .map_err(|problem| format!("{name} {problem}"))?;
        let expected = model.table(expected);
        let mut wanted = BTreeMap::new();
        for column in &expected.columns {
            if let Some(name) = target.rule.column_name(&column.name) {
                wanted.insert(name, column.id);
            }
        }
        // Columns go by name this time, as a reader of the target would compare.
        for column in &mut found.columns {
            let id = wanted.remove(column.name.as_str());
            let is_of_setting = column.name == CONSTANT_COLUMN || model.abandons(&column.name);
            if is_of_setting
                || matches!(column.role, Role::Meta(_))
                || (id.is_none() && found.mode.keeps_past())
            {
                continue;
            }
            column.id = id.ok_or_else(|| format!("{name} has the column {}", column.name))?;
        }
        if let Some(column) = wanted.keys().next() {
            return Err(format!("{name} lacks the column {column}"));
        }
        compare_rows(&expected, &found)?;
    }
    for (name, table) in &contents.tables {
        let Some(id) = table.owner else { continue };
        let is_kept = table.mode.keeps_past() && current_rows(table)?.rows.is_empty();
        let may_be_left = is_kept || (target.may_skip && target.refused_tables.contains(&id));
        if !may_be_left
            && source.tables().all(|expected| target.rule.table_name(&expected.name) != *name)
        {
            return Err(format!("{name} is left over"));
        }
    }
    Ok(())
}
