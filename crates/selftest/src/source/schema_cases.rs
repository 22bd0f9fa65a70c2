//! The cases that are about DDL. Most end with a row that only the new definition can take.

use super::case::{Case, Dialect};
use crate::row::Cell::Null;
use crate::row::row;

pub(super) fn all(dialect: &Dialect<'_>) -> Vec<Case> {
    let mut cases = of_columns(dialect);
    cases.extend(of_tables(dialect));
    cases
}

/// A table with one row, `1, '7'`.
fn plain(dialect: &Dialect<'_>, name: &'static str, nullability: &str) -> Case {
    let columns = format!(
        "id int NOT NULL, note varchar(10) {nullability}, CONSTRAINT {name}_key PRIMARY KEY (id)"
    );
    dialect.case(name, &columns).first("INSERT INTO {table} VALUES (1, '7')")
}

/// Marks a case whose DDL SQL Server refuses under CDC.
fn released(dialect: &Dialect<'_>, mut case: Case) -> Case {
    case.needs_release = dialect.is_sql_server();
    case
}

fn of_columns(dialect: &Dialect<'_>) -> Vec<Case> {
    let case = |name| plain(dialect, name, "NULL");
    let alter_note = |sql_server, postgres| {
        format!("ALTER TABLE {{table}} ALTER COLUMN note {}", dialect.choose(sql_server, postgres))
    };
    let rename = dialect.choose(
        "EXEC sp_rename N'{table}.note', N'remark', N'COLUMN'",
        "ALTER TABLE {table} RENAME COLUMN note TO remark",
    );
    vec![
        case("add_column")
            .then("ALTER TABLE {table} ADD added int NULL")
            .then("INSERT INTO {table} VALUES (2, 'b', 8)")
            .with_shape("id int key, note text(10), added int")
            .expecting(vec![row![1, 7, Null], row![2, "b", 8]]),
        case("add_with_default")
            .then("ALTER TABLE {table} ADD added int NOT NULL DEFAULT 5")
            .last("INSERT INTO {table} VALUES (2, 'b', 8)")
            .with_shape("id int key, note text(10), added int not null")
            .expecting(vec![row![1, 7, 5], row![2, "b", 8]]),
        case("drop_column")
            .then("ALTER TABLE {table} DROP COLUMN note")
            .then("INSERT INTO {table} VALUES (2)")
            .with_shape("id int key")
            .expecting(vec![row![1], row![2]]),
        released(dialect, case("rename_column"))
            .then(rename)
            .then("INSERT INTO {table} VALUES (2, 'b')")
            .with_shape("id int key, remark text(10)")
            .expecting(vec![row![1, 7], row![2, "b"]]),
        case("widen_column")
            .then(&alter_note("varchar(30) NULL", "TYPE varchar(30)"))
            .then("INSERT INTO {table} VALUES (2, 'more than ten characters')")
            .with_shape("id int key, note text(30)")
            .expecting(vec![row![1, 7], row![2, "more than ten characters"]]),
        // The change table has no row that the new type cannot hold, which would jam the CDC job.
        case("convert_column")
            .then(&alter_note("int NULL", "TYPE int USING note::int"))
            .then("INSERT INTO {table} VALUES (2, 8)")
            .with_shape("id int key, note int")
            .expecting(vec![row![1, 7], row![2, 8]]),
        plain(dialect, "allow_null", "NOT NULL")
            .then(&alter_note("varchar(10) NULL", "DROP NOT NULL"))
            .then("INSERT INTO {table} VALUES (2, NULL)")
            .with_shape("id int key, note text(10)")
            .expecting(vec![row![1, 7], row![2, Null]]),
        case("forbid_null")
            .then(&alter_note("varchar(10) NOT NULL", "SET NOT NULL"))
            .with_shape("id int key, note text(10) not null")
            .expecting(vec![row![1, 7]]),
    ]
}

fn of_tables(dialect: &Dialect<'_>) -> Vec<Case> {
    let case = |name| plain(dialect, name, "NULL");
    let mut created = case("create_table").expecting(vec![row![1, 7]]);
    created.statements = std::mem::take(&mut created.setup);
    let mut dropped = case("drop_table").then("DROP TABLE {table}");
    dropped.last_name = None;
    let mut renamed = case("rename_table")
        .then(dialect.choose(
            "EXEC sp_rename N'{table}', N'renamed'",
            "ALTER TABLE {table} RENAME TO renamed",
        ))
        .then(&format!("INSERT INTO {} VALUES (2, 'b')", dialect.table("renamed")))
        .expecting(vec![row![1, 7], row![2, "b"]]);
    renamed.last_name = Some("renamed");
    vec![
        created,
        renamed,
        // In one transaction, so that PostgreSQL's table is never without a key.
        released(dialect, plain(dialect, "change_key", "NOT NULL"))
            .then("BEGIN TRANSACTION")
            .then("ALTER TABLE {table} DROP CONSTRAINT change_key_key")
            .then("ALTER TABLE {table} ADD PRIMARY KEY (id, note)")
            .then("COMMIT")
            .then("INSERT INTO {table} VALUES (1, 'same id')")
            .with_shape("id int key, note text(10) key")
            .expecting(vec![row![1, 7], row![1, "same id"]]),
        released(dialect, case("truncate_table"))
            .then("TRUNCATE TABLE {table}")
            .then("INSERT INTO {table} VALUES (2, 'b')")
            .expecting(vec![row![2, "b"]]),
        dropped,
    ]
}
