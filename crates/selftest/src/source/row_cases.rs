//! The cases that are about rows: every type, and every kind of change.

use piste_model::{Error, LogicalType, Result};

use super::case::{Case, Dialect};
use crate::row::Cell::{self, Null};
use crate::row::{Row, row};
use crate::samples::{self, INSERTED, Sample, SampleColumn, SampleTable, in_trail, large_text};

/// Enough to be stored outside the row, and less than SQL Server lets CDC capture by default.
pub(super) const LARGE_VALUE_CHARS: usize = 20_000;
const NOTES: &str = "id int PRIMARY KEY, note varchar(10)";

/// Every value is loaded, inserted and set by an update.
pub(super) fn of_types(dialect: &Dialect<'_>) -> Vec<Case> {
    let own = samples::tables().into_iter().filter(|table| table.dialect == dialect.dbtype);
    own.map(|samples| of_samples(dialect, &samples)).collect()
}

fn of_samples(dialect: &Dialect<'_>, samples: &SampleTable) -> Case {
    let as_sql =
        |column: &SampleColumn, sample: &Sample| Cell::Value(sql_for(dialect, column, sample));
    let columns = samples.definitions();
    let declarations: Vec<_> =
        columns.iter().map(|column| format!("{} {}", column.name, column.native)).collect();
    let mut case =
        dialect.case(samples.family, &format!("{}, PRIMARY KEY (id)", declarations.join(", ")));
    // One statement for each row, or SQL Server would give each column's values one common type.
    let insert = |row: &Row| {
        let values: Vec<_> = row.iter().map(expression).collect();
        format!("INSERT INTO {{table}} VALUES ({})", values.join(", "))
    };
    for row in samples.first_rows(as_sql) {
        case = case.first(&insert(&row));
    }
    for row in samples.rows(INSERTED, as_sql) {
        case = case.then(&insert(&row));
    }
    for row in samples.updates(as_sql) {
        let cells = columns.iter().zip(&row);
        let equations: Vec<_> =
            cells.map(|(column, cell)| format!("{} = {}", column.name, expression(cell))).collect();
        let key = &equations[0];
        let values = equations[1..].join(", ");
        case = case.then(&format!("UPDATE {{table}} SET {values} WHERE {key}"));
    }
    case.types = columns.iter().map(|column| column.logical).collect();
    case.first_rows = samples.first_rows(in_trail);
    case.expecting(samples.last_rows(in_trail))
}

fn sql_for(dialect: &Dialect<'_>, column: &SampleColumn, sample: &Sample) -> String {
    let is_binary = matches!(column.logical, LogicalType::Binary { .. });
    match sample.sql {
        Some(sql) => sql.to_owned(),
        None if is_binary && dialect.is_sql_server() => sample.text.clone(),
        None => format!("CAST({} AS {})", dialect.database.quote_text(&sample.text), column.native),
    }
}

/// The SQL in a cell that holds some.
fn expression(cell: &Cell) -> &str {
    match cell {
        Cell::Value(sql) => sql,
        _ => "NULL",
    }
}

pub(super) fn of_changes(dialect: &Dialect<'_>) -> Vec<Case> {
    vec![
        key_changes(dialect),
        large_values(dialect),
        keyless(dialect),
        added_default(dialect),
        identity(dialect),
        transactions(dialect),
    ]
}

/// On SQL Server one statement moves each key to the one that another leaves.
fn key_changes(dialect: &Dialect<'_>) -> Case {
    let case = dialect
        .case("key_changes", NOTES)
        .first("INSERT INTO {table} VALUES (1, 'a'), (2, 'b'), (3, 'c')")
        .then("DELETE FROM {table} WHERE id = 3");
    let case = if dialect.is_sql_server() {
        case.then("UPDATE {table} SET id = id + 1")
    } else {
        case.then("UPDATE {table} SET id = 3 WHERE id = 2")
            .then("UPDATE {table} SET id = 2 WHERE id = 1")
    };
    case.expecting(vec![row![2, "a"], row![3, "b"]])
}

/// A nullable value outside its row is kept, moved to another key, cleared and deleted.
fn large_values(dialect: &Dialect<'_>) -> Case {
    let text = large_text(LARGE_VALUE_CHARS);
    let body = text.as_str();
    dialect
        .case("large_values", &format!("{NOTES}, body {} NULL", dialect.choose("nvarchar(max)", "text")))
        .first(&format!("INSERT INTO {{table}} VALUES (1, 'a', {})", dialect.database.quote_text(body)))
        .first("INSERT INTO {table} SELECT n, note, body FROM {table}, (VALUES (2), (3), (4)) AS copies (n)")
        .then("UPDATE {table} SET note = 'kept' WHERE id = 1")
        .then("UPDATE {table} SET id = 5 WHERE id = 2")
        .then("UPDATE {table} SET body = NULL WHERE id = 3")
        .then("DELETE FROM {table} WHERE id = 4")
        .expecting(vec![row![1, "kept", body], row![5, "a", body], row![3, "a", Null]])
}

/// A change to one of several equal rows leaves the others alone.
fn keyless(dialect: &Dialect<'_>) -> Case {
    let mut case = dialect.case("keyless", "id int, note varchar(10) NULL");
    if !dialect.is_sql_server() {
        case = case.first("ALTER TABLE {table} REPLICA IDENTITY FULL");
    }
    let delete_one = dialect.choose(
        "DELETE TOP (1) FROM {table} WHERE id = 1",
        "DELETE FROM {table} WHERE ctid = (SELECT ctid FROM {table} WHERE id = 1 LIMIT 1)",
    );
    case.first("INSERT INTO {table} VALUES (1, 'a'), (1, 'a'), (1, 'a'), (2, NULL), (2, NULL)")
        .then(delete_one)
        .then("UPDATE {table} SET note = 'b' WHERE id = 2")
        .expecting(vec![row![1, "a"], row![1, "a"], row![2, "b"], row![2, "b"]])
}

/// The row was last written before its column was added, so only the catalogue has that value.
fn added_default(dialect: &Dialect<'_>) -> Case {
    dialect
        .case("added_default", NOTES)
        .first("INSERT INTO {table} VALUES (1, 'a')")
        .first("ALTER TABLE {table} ADD added int NOT NULL DEFAULT 7")
        .then("UPDATE {table} SET note = 'b'")
        .expecting(vec![row![1, "b", 7]])
}

/// SQL Server may give an identity column another type in its change table. The last row comes
/// from [`transactions`].
fn identity(dialect: &Dialect<'_>) -> Case {
    let identity = dialect.choose("IDENTITY", "GENERATED ALWAYS AS IDENTITY");
    dialect
        .case("identity", &format!("id smallint {identity} PRIMARY KEY, note varchar(10)"))
        .first("INSERT INTO {table} (note) VALUES ('a')")
        .then("INSERT INTO {table} (note) VALUES ('c')")
        .expecting(vec![row![1, "a"], row![2, "c"], row![3, "b"]])
}

/// What is rolled back never shows, be it a whole transaction or a part of one. The transaction
/// that commits writes to another table between two changes of this one.
fn transactions(dialect: &Dialect<'_>) -> Case {
    dialect
        .case("transactions", NOTES)
        .then("BEGIN TRANSACTION")
        .then("INSERT INTO {table} VALUES (1, 'undone')")
        .then("ROLLBACK")
        .then("BEGIN TRANSACTION")
        .then("INSERT INTO {table} VALUES (2, 'new')")
        .then(&format!("INSERT INTO {} (note) VALUES ('b')", dialect.table("identity")))
        .then("UPDATE {table} SET note = 'kept'")
        .then(dialect.choose("SAVE TRANSACTION part", "SAVEPOINT part"))
        .then("INSERT INTO {table} VALUES (3, 'undone')")
        .then(dialect.choose("ROLLBACK TRANSACTION part", "ROLLBACK TO part"))
        .then("COMMIT")
        .expecting(vec![row![2, "kept"]])
}

/// A table that two transactions write to. One is still open when the capture is killed.
pub(super) struct KillCase {
    pub(super) case: Case,
    pub(super) insert_before_kill: String,
    /// The other transaction.
    pub(super) committed_insert: String,
    pub(super) insert_after_kill: String,
}

impl KillCase {
    pub(super) fn new(dialect: &Dialect<'_>) -> Self {
        let name = "interrupted";
        let insert = |values| format!("INSERT INTO {} VALUES ({values})", dialect.table(name));
        let expected = vec![row![1, "before"], row![2, "committed"], row![3, "after"]];
        Self {
            case: dialect.case(name, NOTES).expecting(expected),
            insert_before_kill: insert("1, 'before'"),
            committed_insert: insert("2, 'committed'"),
            insert_after_kill: insert("3, 'after'"),
        }
    }

    /// Fails unless the trail has the committed transaction, and nothing of the open one.
    pub(super) fn verify_rows_at_kill(&self, rows: &[Row]) -> Result<()> {
        if rows != [row![2, "committed"]] {
            return Err(Error::data("the trail has other rows than the one that is committed"));
        }
        Ok(())
    }
}
