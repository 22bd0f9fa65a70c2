//! Drift: DDL on a table outside the DDL masks, which targets do not follow. No I/O.
//!
//! The table is then *frozen*: the trail goes on with the columns and names that targets know.

use piste_model::{Column, Generated, TableDef};
use piste_trail::Definition;

const MAX_DIFFERENCES: usize = 10;

/// A column of a frozen table.
struct KeptColumn<'a> {
    /// Its index in the source's table.
    index: usize,
    /// Its name in targets.
    name: &'a str,
}

/// The source's table as targets know it: the columns that they have and that are still there, by
/// their old names, and any that the key needs.
pub(crate) fn freeze(before: &Definition, source: &TableDef) -> TableDef {
    let known = before.unmapped();
    let earlier_source = before.source();
    let mut kept = Vec::new();
    for column in &known.columns {
        // In a rebuilt table a column is found by the name that it last had in the source.
        if let Some(earlier) = earlier_source.counterpart(known, column)
            && let Some(index) =
                source.counterpart(earlier_source, &earlier_source.columns[earlier])
        {
            kept.push(KeptColumn { index, name: &column.name });
        }
    }
    let mut key = Vec::new();
    for &index in &source.key {
        if let Some(position) = kept.iter().position(|column| column.index == index) {
            key.push(position);
        } else {
            key.push(kept.len());
            kept.push(KeptColumn { index, name: &source.columns[index].name });
        }
    }
    let columns = kept
        .iter()
        .map(|kept| Column { name: kept.name.to_owned(), ..source.columns[kept.index].clone() })
        .collect();
    // An expression names columns as the source does, so it holds only while nothing drifts.
    let has_drifted = known != earlier_source || !differences(earlier_source, source).is_empty();
    let generated = if has_drifted { Vec::new() } else { source.generated.clone() };
    TableDef { name: known.name.clone(), columns, key, generated, ..source.clone() }
}

/// What has changed between two versions of a table, in words for the operator.
pub(crate) fn differences(old: &TableDef, new: &TableDef) -> Vec<String> {
    let mut found = Vec::new();
    if old.name != new.name {
        found.push(format!("it was renamed to {}", new.name));
    }
    for column in &old.columns {
        let now = new.counterpart(old, column).map(|index| &new.columns[index]);
        if let Some(difference) = column_difference(column, now) {
            found.push(format!("column {} {difference}", column.name));
        }
    }
    for column in &new.columns {
        if old.counterpart(new, column).is_none() {
            found.push(format!("column {} was added", column.name));
        }
    }
    for generated in &old.generated {
        if !computes_alike(new, generated) {
            found.push(format!("column {} is no longer computed as it was", generated.column.name));
        }
    }
    let new_key_in_old = new.key.iter().map(|&index| old.counterpart(new, &new.columns[index]));
    let old_key = old.key.iter().map(|&index| Some(index));
    if !new_key_in_old.eq(old_key) {
        found.push("its key was changed".to_owned());
    }
    found
}

/// Keeps a table's list of differences from growing with every statement.
pub(crate) fn shorten(drift: &mut Vec<String>) {
    if drift.len() > MAX_DIFFERENCES {
        drift.truncate(MAX_DIFFERENCES);
        drift.push("and more".to_owned());
    }
}

fn column_difference(was: &Column, now: Option<&Column>) -> Option<String> {
    let Some(now) = now else { return Some("was dropped".to_owned()) };
    if now.name != was.name {
        Some(format!("was renamed to {}", now.name))
    } else if now.native != was.native {
        Some(format!("is now {}", now.native))
    } else if now.nullable && !was.nullable {
        Some("now allows NULL".to_owned())
    } else {
        None
    }
}

/// Whether the table has a generated column of this one's name and meaning.
fn computes_alike(table: &TableDef, was: &Generated) -> bool {
    let now = table.generated.iter().find(|now| now.column.name == was.column.name);
    now.is_some_and(|now| now.fingerprint == was.fingerprint || now.expression == was.expression)
}
