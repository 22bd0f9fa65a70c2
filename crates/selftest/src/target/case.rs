//! Describes one table of a scenario: how it starts, what happens to it, and how it must end.

use piste_home::POSTGRES;
use piste_model::{Column, LoadOption, LogicalType, TableDef, TableName};

use crate::row::Row;
use crate::samples::id_column;

/// One change of a source transaction.
#[derive(Clone)]
pub(super) enum Change {
    Insert(Row),
    Update(Row),
    /// An update that changes the key, or one in a table without a key.
    Replace {
        old: Row,
        new: Row,
    },
    Delete(Row),
    Truncate,
}

/// A table's new definition, and what comes with it.
#[derive(Clone)]
pub(super) struct Redefinition {
    pub(super) table: TableDef,
    /// What the existing rows hold in an added column, with that column's id.
    pub(super) fill: Option<(u32, &'static str)>,
    /// The user's statement, as far as it follows `ALTER TABLE` and the table's name.
    pub(super) alter_clause: Option<&'static str>,
    pub(super) load: Option<(LoadOption, Vec<Row>)>,
}

impl Redefinition {
    pub(super) fn to(table: TableDef) -> Self {
        Self { table, fill: None, alter_clause: None, load: None }
    }

    pub(super) fn with_load(self, option: LoadOption, rows: Vec<Row>) -> Self {
        Self { load: Some((option, rows)), ..self }
    }
}

/// What happens to a table between its first load and its changes.
#[derive(Clone)]
pub(super) enum Event {
    /// It is created only now, and so has had no first load.
    Create(Redefinition),
    Alter(Redefinition),
    /// It is loaded again, without DDL.
    Reload(Redefinition),
    Drop,
}

#[derive(Clone)]
pub(super) struct Case {
    /// Cases of one name make one check.
    pub(super) check: &'static str,
    pub(super) table: TableDef,
    pub(super) first_rows: Vec<Row>,
    pub(super) event: Option<Event>,
    pub(super) changes: Vec<Change>,
    pub(super) expected: Vec<Row>,
}

impl Case {
    /// A table that is loaded with these rows, and keeps them.
    pub(super) fn new(check: &'static str, table: TableDef, rows: Vec<Row>) -> Self {
        let expected = rows.clone();
        Self { check, table, first_rows: rows, event: None, changes: Vec::new(), expected }
    }

    pub(super) fn with_event(self, event: Event) -> Self {
        Self { event: Some(event), ..self }
    }

    pub(super) fn with_changes(self, changes: Vec<Change>) -> Self {
        Self { changes, ..self }
    }

    pub(super) fn expecting(self, expected: Vec<Row>) -> Self {
        Self { expected, ..self }
    }

    /// The definition that its changes and its expected rows follow.
    pub(super) fn last_table(&self) -> &TableDef {
        match &self.event {
            Some(Event::Create(new) | Event::Alter(new) | Event::Reload(new)) => &new.table,
            Some(Event::Drop) | None => &self.table,
        }
    }
}

/// Gives the cases' tables their ids and their schema, and names that start with the `label`.
pub(super) fn place(mut cases: Vec<Case>, schema: &str, label: &str) -> Vec<Case> {
    for (id, case) in (1..).zip(&mut cases) {
        let place_table = |table: &mut TableDef| {
            table.id = id;
            table.object = id.into();
            table.name = TableName::new(schema, format!("{label}_{}", table.name.table));
        };
        place_table(&mut case.table);
        if let Some(Event::Create(new) | Event::Alter(new) | Event::Reload(new)) = &mut case.event {
            place_table(&mut new.table);
            new.table.version = case.table.version + 1;
        }
    }
    cases
}

/// A table of a source of this `dbtype`, whose first column is its key. [`place`] completes it.
pub(super) fn table_of(dialect: &str, name: &str, columns: Vec<Column>) -> TableDef {
    let table = TableDef::new(0, TableName::new("", name), columns, vec![0]);
    TableDef { dialect: dialect.to_owned(), ..table }
}

/// A table with a key `id` and a short text `note`. It is PostgreSQL's, since that source logs
/// every kind of change and of DDL.
pub(super) fn plain_table(name: &str) -> TableDef {
    table_of(POSTGRES, name, vec![id_column(POSTGRES), text_column(2, "note", 10)])
}

/// A [`plain_table`] without a key.
pub(super) fn keyless_table(name: &str) -> TableDef {
    TableDef { key: Vec::new(), ..plain_table(name) }
}

/// A [`plain_table`] with a third column, `body`, which an update may leave out.
pub(super) fn table_with_large_values(name: &str) -> TableDef {
    let body = nullable_column(3, "body", LogicalType::TEXT, "text");
    let mut table = plain_table(name);
    table.columns.push(Column { may_be_unchanged: true, ..body });
    table
}

pub(super) fn text_column(id: u32, name: &str, chars: u32) -> Column {
    let logical = LogicalType::Text { max_chars: Some(chars) };
    nullable_column(id, name, logical, &format!("character varying({chars})"))
}

pub(super) fn nullable_column(id: u32, name: &str, logical: LogicalType, native: &str) -> Column {
    let nullable = true;
    Column::new(id, name, logical, native, nullable)
}
