//! The cases that are about rows: every type, and every kind of change and of load.

use piste_home::POSTGRES;
use piste_model::{LoadOption, LogicalType};

use super::case::Change::{Delete, Insert, Replace, Truncate, Update};
use super::case::{
    Case, Event, Redefinition, keyless_table, nullable_column, plain_table, table_of,
    table_with_large_values,
};
use crate::row::Cell::{self, Null, Unchanged};
use crate::row::row;
use crate::samples::{self, INSERTED, Sample, SampleColumn, SampleTable, in_trail, large_text};

/// More than SQL Server's bulk protocol is given in one piece.
const LARGE_VALUE_BYTES: usize = 70_000;

/// What each write path has to get right, for a target of this `dbtype`.
pub(super) fn for_write_path(target: &str) -> Vec<Case> {
    let mut cases: Vec<_> =
        samples::tables().into_iter().map(|table| of_types(table, target)).collect();
    cases.extend([
        large_values(),
        key_changes(),
        unchanged_values(),
        keyless(),
        truncation(),
        reload("replacing_load", LoadOption::Truncate)
            .expecting(vec![row![2, "new"], row![3, "new"]]),
        reload("appending_load", LoadOption::Append).expecting(vec![
            row![1, "old"],
            row![2, "new"],
            row![3, "new"],
        ]),
    ]);
    cases
}

/// Every value arrives by a load, by an insert and by an update.
fn of_types(mut samples: SampleTable, target: &str) -> Case {
    samples.fit_to(target);
    let SampleTable { family, dialect, .. } = samples;
    let in_target = |column: &SampleColumn, sample: &Sample| match sample.converted {
        Some(converted) if target != dialect => Cell::from(converted),
        // PostgreSQL keeps the instant, and not the offset.
        _ if target == POSTGRES
            && matches!(column.logical, LogicalType::TimestampOffset { .. }) =>
        {
            in_trail(column, sample).normalized(LogicalType::Instant { digits: 6 })
        }
        _ => in_trail(column, sample),
    };
    let table = table_of(dialect, &format!("{dialect}_{family}"), samples.definitions());
    let inserts = samples.rows(INSERTED, in_trail).into_iter().map(Insert);
    let updates = samples.updates(in_trail).into_iter().map(Update);
    Case::new(family, table, samples.first_rows(in_trail))
        .with_changes(inserts.chain(updates).collect())
        .expecting(samples.last_rows(in_target))
}

fn large_values() -> Case {
    let mut table = table_with_large_values("large_values");
    table.columns.push(nullable_column(
        4,
        "bytes",
        LogicalType::Binary { max_bytes: None },
        "bytea",
    ));
    let (text, bytes) = (large_text(LARGE_VALUE_BYTES), "00FF".repeat(LARGE_VALUE_BYTES / 2));
    let large = row![1, "large", text.as_str(), bytes.as_str()];
    Case::new("large_values", table, vec![row![1, "small", "", ""]])
        .with_changes(vec![Update(large.clone())])
        .expecting(vec![large])
}

/// Each key moves to the one that another has just left.
fn key_changes() -> Case {
    let rows = vec![row![1, "a"], row![2, "b"], row![3, "c"]];
    Case::new("key_changes", plain_table("key_changes"), rows)
        .with_changes(vec![
            Delete(row![3, Null]),
            Replace { old: row![2, Null], new: row![3, "b"] },
            Replace { old: row![1, Null], new: row![2, "a"] },
        ])
        .expecting(vec![row![2, "a"], row![3, "b"]])
}

/// Updates that leave a large value out, with and without a change of the key.
pub(super) fn unchanged_values() -> Case {
    let rows = vec![
        row![1, "a", "first"],
        row![2, "b", "second"],
        row![3, "c", "third"],
        row![4, "d", "fourth"],
    ];
    Case::new("unchanged_values", table_with_large_values("unchanged_values"), rows)
        .with_changes(vec![
            Update(row![1, "kept", Unchanged]),
            Replace { old: row![2, Null, Null], new: row![5, "moved", Unchanged] },
            Update(row![3, "cleared", Null]),
            Delete(row![4, Null, Null]),
        ])
        .expecting(vec![
            row![1, "kept", "first"],
            row![5, "moved", "second"],
            row![3, "cleared", Null],
        ])
}

/// A change to one of several equal rows leaves the others alone.
fn keyless() -> Case {
    let rows = vec![row![1, "a"], row![1, "a"], row![1, "a"], row![2, Null], row![2, Null]];
    Case::new("keyless", keyless_table("keyless"), rows)
        .with_changes(vec![
            Delete(row![1, "a"]),
            Replace { old: row![2, Null], new: row![2, "b"] },
            Insert(row![3, "c"]),
            Insert(row![3, "c"]),
        ])
        .expecting(vec![
            row![1, "a"],
            row![1, "a"],
            row![2, Null],
            row![2, "b"],
            row![3, "c"],
            row![3, "c"],
        ])
}

fn truncation() -> Case {
    Case::new("truncation", plain_table("truncation"), vec![row![1, "old"], row![2, "old"]])
        .with_changes(vec![Insert(row![3, "lost"]), Truncate, Insert(row![1, "new"])])
        .expecting(vec![row![1, "new"]])
}

/// A load into a table that has rows, which goes through a scratch table.
fn reload(check: &'static str, option: LoadOption) -> Case {
    let new_rows = vec![row![2, "new"], row![3, "new"]];
    let reload = Redefinition::to(plain_table(check)).with_load(option, new_rows);
    Case::new(check, plain_table(check), vec![row![1, "old"], row![2, "old"]])
        .with_event(Event::Reload(reload))
}

/// Tables of one shape, whose rows differ so that none can pass for another's.
pub(super) fn many_tables(count: usize) -> Vec<Case> {
    let case = |number: usize| {
        let table = table_with_large_values(&number.to_string());
        Case::new("many_tables", table, vec![row![1, "old", number], row![2, "old", number]])
            .with_changes(vec![
                Replace { old: row![1, Null, Null], new: row![3, number, Unchanged] },
                Delete(row![2, Null, Null]),
                Insert(row![4, "new", number]),
            ])
            .expecting(vec![row![3, number, number], row![4, "new", number]])
    };
    (1..=count).map(case).collect()
}
