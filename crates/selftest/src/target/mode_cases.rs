//! The cases of the write modes that keep a table's past, and of a subset.
//!
//! Each expected row ends in the mode's marker: whether it is deleted, its operation, or [`CLOSED`].

use piste_model::LoadOption;

use super::case::Change::{Delete, Insert, Update};
use super::case::{Case, Event, Redefinition, plain_table, table_with_large_values};
use super::read_back::CLOSED;
use crate::row::Cell::{Null, Unchanged};
use crate::row::{Row, row};

/// The apply's parameters for the cases' tables.
pub(super) const PARAMETERS: [(&str, &str); 2] = [
    ("writemode", "%.%soft:soft,%.%history:history,%.%:changelog"),
    ("subset", r#"1,rule=(%.%subset;"note <> 'out'")"#),
];

/// The cases of changes to rows, and those of the reloads that follow on the same tables.
pub(super) fn changes_and_reloads() -> (Vec<Case>, Vec<Case>) {
    [soft(), changelog(), history(), subset()].into_iter().unzip()
}

/// Row 1 is updated and keeps its large value, row 2 is deleted, and row 4 is inserted.
fn changed(check: &'static str, expected: Vec<Row>) -> Case {
    let rows = vec![row![1, "a", "first"], row![2, "b", "second"], row![3, "c", "third"]];
    Case::new(check, table_with_large_values(check), rows)
        .with_changes(vec![
            Update(row![1, "kept", Unchanged]),
            Delete(row![2, Null, Null]),
            Insert(row![4, "d", "fourth"]),
        ])
        .expecting(expected)
}

/// Goes on from [`changed`]. The load has row 1 as it is and row 3 changed, lacks row 4, and
/// adds row 5. Then row 6 is inserted.
fn reloaded(check: &'static str, earlier: &Case, expected: Vec<Row>) -> Case {
    let rows = vec![row![1, "kept", "first"], row![3, "other", "third"], row![5, "e", "fifth"]];
    reload(check, earlier, rows)
        .with_changes(vec![Insert(row![6, "f", "sixth"])])
        .expecting(expected)
}

fn reload(check: &'static str, earlier: &Case, rows: Vec<Row>) -> Case {
    let load = Redefinition::to(earlier.table.clone()).with_load(LoadOption::Truncate, rows);
    Case::new(check, earlier.table.clone(), Vec::new()).with_event(Event::Reload(load))
}

fn soft() -> (Case, Case) {
    let case = changed(
        "soft",
        vec![
            row![1, "kept", "first", "false"],
            row![2, "b", "second", "true"],
            row![3, "c", "third", "false"],
            row![4, "d", "fourth", "false"],
        ],
    );
    let after_reload = vec![
        row![1, "kept", "first", "false"],
        row![2, "b", "second", "true"],
        row![3, "other", "third", "false"],
        row![4, "d", "fourth", "true"],
        row![5, "e", "fifth", "false"],
        row![6, "f", "sixth", "false"],
    ];
    let reload = reloaded("soft_reload", &case, after_reload);
    (case, reload)
}

fn changelog() -> (Case, Case) {
    let case = changed(
        "changelog",
        vec![
            row![1, "a", "first", "L"],
            row![2, "b", "second", "L"],
            row![3, "c", "third", "L"],
            row![1, "kept", Null, "U"],
            row![2, Null, Null, "D"],
            row![4, "d", "fourth", "I"],
        ],
    );
    let appended = vec![
        row![Null, Null, Null, "T"],
        row![1, "kept", "first", "L"],
        row![3, "other", "third", "L"],
        row![5, "e", "fifth", "L"],
        row![6, "f", "sixth", "I"],
    ];
    let reload = reloaded("changelog_reload", &case, [case.expected.clone(), appended].concat());
    (case, reload)
}

fn history() -> (Case, Case) {
    let case = changed(
        "history",
        vec![
            row![1, "a", "first", CLOSED],
            row![1, "kept", "first", Null],
            row![2, "b", "second", CLOSED],
            row![3, "c", "third", Null],
            row![4, "d", "fourth", Null],
        ],
    );
    let after_reload = vec![
        row![1, "a", "first", CLOSED],
        row![1, "kept", "first", Null],
        row![2, "b", "second", CLOSED],
        row![3, "c", "third", CLOSED],
        row![3, "other", "third", Null],
        row![4, "d", "fourth", CLOSED],
        row![5, "e", "fifth", Null],
        row![6, "f", "sixth", Null],
    ];
    let reload = reloaded("history_reload", &case, after_reload);
    (case, reload)
}

/// Rows move out of the subset of a change log, move in, stay in and stay out.
fn subset() -> (Case, Case) {
    let rows = vec![row![1, "in"], row![2, "out"], row![3, "in"]];
    let case = Case::new("subset", plain_table("subset"), rows)
        .with_changes(vec![
            Update(row![1, "out"]),
            Update(row![2, "moved in"]),
            Update(row![3, "still in"]),
            Insert(row![4, "out"]),
        ])
        .expecting(vec![
            row![1, "in", "L"],
            row![3, "in", "L"],
            row![1, Null, "D"],
            row![2, "moved in", "I"],
            row![3, "still in", "U"],
        ]);
    // The load takes row 3 out of the subset, so its delete is not logged.
    let appended = vec![row![Null, Null, "T"], row![2, "loaded", "L"], row![2, Null, "D"]];
    let reload = reload("subset_reload", &case, vec![row![2, "loaded"], row![3, "out"]])
        .with_changes(vec![Delete(row![2, Null]), Delete(row![3, Null])])
        .expecting([case.expected.clone(), appended].concat());
    (case, reload)
}
