//! The cases that are about DDL. Each ends with a row that only the new definition can take.

use piste_model::{Column, LoadOption, LogicalType, TableDef};

use super::case::Change::Insert;
use super::case::{Case, Event, Redefinition, nullable_column, plain_table, table_of, text_column};
use crate::row::Cell::Null;
use crate::row::{Row, row};
use crate::samples::id_column;

/// A table with the row `1, "7"`, which is altered and then gets the row `inserted`. `kept` is what
/// its first row has become.
fn altered(
    old: TableDef,
    check: &'static str,
    new: Redefinition,
    kept: Row,
    inserted: Row,
) -> Case {
    Case::new(check, old, vec![row![1, 7]])
        .with_event(Event::Alter(new))
        .with_changes(vec![Insert(inserted.clone())])
        .expecting(vec![kept, inserted])
}

/// A plain table with these columns after its key.
fn with_columns(name: &str, columns: &[Column]) -> TableDef {
    let mut table = plain_table(name);
    table.columns.splice(1.., columns.iter().cloned());
    table
}

/// A table whose columns after its key change from `old` to `new`. The rest is as in [`altered`].
fn with_new_columns(
    check: &'static str,
    old: &[Column],
    new: &[Column],
    kept: Row,
    inserted: Row,
) -> Case {
    let new = Redefinition::to(with_columns(check, new));
    altered(with_columns(check, old), check, new, kept, inserted)
}

/// The second column of a plain table.
fn note() -> Column {
    text_column(2, "note", 10)
}

pub(super) fn of_columns() -> Vec<Case> {
    let added = text_column(3, "added", 10);
    let renamed = text_column(2, "new name", 10);
    let required = || Column { nullable: false, ..note() };
    vec![
        with_new_columns("add", &[note()], &[note(), added], row![1, 7, Null], row![2, "b", "c"]),
        add_with_default(),
        with_new_columns("drop", &[note()], &[], row![1], row![2]),
        with_new_columns("rename", &[note()], &[renamed], row![1, 7], row![2, "b"]),
        with_new_columns("allow_null", &[required()], &[note()], row![1, 7], row![2, Null]),
        with_new_columns("forbid_null", &[note()], &[required()], row![1, 7], row![2, "b"]),
    ]
}

pub(super) fn of_types() -> Vec<Case> {
    let longer = text_column(2, "note", 12);
    let number = |precision, scale| {
        let native = format!("numeric({precision},{scale})");
        [nullable_column(2, "note", LogicalType::Decimal { precision, scale }, &native)]
    };
    vec![
        with_new_columns("widen_text", &[note()], &[longer], row![1, 7], row![2, "twelve chars"]),
        with_new_columns(
            "widen_number",
            &number(3, 0),
            &number(6, 2),
            row![1, 7],
            row![2, "1234.56"],
        ),
        convert(),
    ]
}

fn add_with_default() -> Case {
    let check = "add_with_default";
    let mut table = plain_table(check);
    table.columns.push(Column { nullable: false, ..text_column(3, "added", 10) });
    let new = Redefinition { fill: Some((3, "it's")), ..Redefinition::to(table) };
    altered(plain_table(check), check, new, row![1, 7, "it's"], row![2, "b", "c"])
}

/// A change of type that keeps no value, and so comes with a reload.
fn convert() -> Case {
    let check = "convert";
    let table = with_columns(check, &[nullable_column(2, "note", LogicalType::Int32, "integer")]);
    let new = Redefinition::to(table).with_load(LoadOption::Truncate, vec![row![1, 70]]);
    altered(plain_table(check), check, new, row![1, 70], row![2, 80])
}

pub(super) fn of_tables() -> Vec<Case> {
    let create =
        Redefinition::to(plain_table("create")).with_load(LoadOption::Create, vec![row![1, 7]]);
    let created = Case::new("create", plain_table("create"), Vec::new())
        .with_event(Event::Create(create))
        .with_changes(vec![Insert(row![2, "b"])])
        .expecting(vec![row![1, 7], row![2, "b"]]);
    let rename = Redefinition::to(plain_table("new name"));
    let recreate = Redefinition::to(plain_table("recreate"));
    let recreate = recreate.with_load(LoadOption::Recreate, vec![row![2, "b"]]);
    vec![
        created,
        altered(plain_table("rename"), "rename", rename, row![1, 7], row![2, "b"]),
        change_key(),
        Case::new("recreate", plain_table("recreate"), vec![row![1, 7]])
            .with_event(Event::Reload(recreate))
            .expecting(vec![row![2, "b"]]),
        Case::new("drop", plain_table("drop"), vec![row![1, 7]]).with_event(Event::Drop),
    ]
}

fn change_key() -> Case {
    let check = "change_key";
    let mut table = plain_table(check);
    table.columns[1].nullable = false;
    let new = Redefinition::to(TableDef { key: vec![0, 1], ..table.clone() });
    let new = new.with_load(LoadOption::Truncate, vec![row![1, 7]]);
    altered(table, check, new, row![1, 7], row![1, "same id"])
}

/// DDL of a source of the target's own `dbtype`, which is replayed as the user has written it.
pub(super) fn with_statement(dialect: &str) -> Case {
    let check = "add_column";
    let number = |id, name: &str| Column { id, name: name.to_owned(), ..id_column(dialect) };
    let old = table_of(dialect, check, vec![id_column(dialect), number(2, "amount")]);
    let mut table = old.clone();
    table.columns.push(number(3, "added"));
    let new = Redefinition {
        fill: Some((3, "5")),
        alter_clause: Some("ADD added int NOT NULL DEFAULT 5"),
        ..Redefinition::to(table)
    };
    altered(old, check, new, row![1, 7, 5], row![2, 8, 9])
}
