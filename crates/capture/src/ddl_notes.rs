//! Puts the DDL that a record of tables stands for in words. It quotes no statement.

use piste_model::{Column, TableDef};
use piste_trail::{CaptureState, Tables};

/// Each table that DDL has changed, with what has changed. The record must not be in `state` yet.
pub(crate) fn describe_ddl(record: &Tables, state: &CaptureState) -> Vec<(String, String)> {
    let earlier = |id| state.tables.get(&id).map(|table| &table.definition.table);
    let is_dropped = |id| record.dropped_in_targets.iter().any(|deletion| deletion.table == id);
    let mut notes = Vec::new();
    for table in record.changed(earlier) {
        let change = match earlier(table.id) {
            _ if is_dropped(table.id) => "dropped".to_owned(),
            Some(old) => differences(old, table),
            None => "created".to_owned(),
        };
        notes.push((table.name.to_string(), change));
    }
    notes
}

fn differences(old: &TableDef, new: &TableDef) -> String {
    let mut changes = Vec::new();
    if old.name != new.name {
        changes.push(format!("renamed from {}", old.name));
    }
    for column in &new.columns {
        match old.counterpart(new, column) {
            Some(index) => changes.extend(column_differences(&old.columns[index], column)),
            None => changes.push(format!("added column {} {}", column.name, column.native)),
        }
    }
    for column in old.columns.iter().filter(|column| new.counterpart(old, column).is_none()) {
        changes.push(format!("dropped column {}", column.name));
    }
    let key_ids =
        |table: &TableDef| Vec::from_iter(table.key.iter().map(|&index| table.columns[index].id));
    if key_ids(old) != key_ids(new) {
        changes.push("changed the key".to_owned());
    }
    if changes.is_empty() { "altered".to_owned() } else { changes.join(", ") }
}

fn column_differences(old: &Column, new: &Column) -> Vec<String> {
    let name = &new.name;
    let mut changes = Vec::new();
    if old.name != *name {
        changes.push(format!("renamed column {} to {name}", old.name));
    }
    if old.native != new.native {
        changes.push(format!("changed column {name} from {} to {}", old.native, new.native));
    }
    if old.nullable != new.nullable {
        changes.push(format!(
            "{} NULL in column {name}",
            if new.nullable { "allowed" } else { "forbade" }
        ));
    }
    changes
}
