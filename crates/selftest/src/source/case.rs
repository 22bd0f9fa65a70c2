//! Describes one scratch table of a source: the SQL that makes and changes it, and how it must end.

use piste_databases::Database;
use piste_home::MSSQL;
use piste_model::{LogicalType, Result, TableName};

use crate::context::Context;
use crate::row::Row;

/// Writes SQL for the scratch tables, where the two types of source differ.
pub(super) struct Dialect<'a> {
    pub(super) database: Database<'a>,
    pub(super) dbtype: &'static str,
    schema: String,
}

impl<'a> Dialect<'a> {
    pub(super) fn new(context: &'a Context) -> Result<Self> {
        Ok(Self {
            database: context.database()?,
            dbtype: context.dbtype(),
            schema: context.schema(),
        })
    }

    pub(super) fn is_sql_server(&self) -> bool {
        self.dbtype == MSSQL
    }

    /// The one of two spellings that this source takes.
    pub(super) fn choose<T>(&self, sql_server: T, postgres: T) -> T {
        if self.is_sql_server() { sql_server } else { postgres }
    }

    /// A scratch table's name, quoted and with its schema.
    pub(super) fn table(&self, name: &str) -> String {
        self.database.quote_table(&TableName::new(&self.schema, name))
    }

    /// A case whose table has these columns and constraints, and no rows yet.
    pub(super) fn case(&self, name: &'static str, columns: &str) -> Case {
        let table = self.table(name);
        Case {
            name,
            setup: vec![format!("CREATE TABLE {table} ({columns})")],
            first_rows: Vec::new(),
            statements: Vec::new(),
            last_statements: Vec::new(),
            needs_release: false,
            last_name: Some(name),
            shape: None,
            types: Vec::new(),
            expected: Vec::new(),
            table,
        }
    }
}

/// In its statements, `{table}` stands for the table's quoted name.
pub(super) struct Case {
    /// Names both the check and the table.
    pub(super) name: &'static str,
    table: String,
    /// Runs before the capture first starts.
    pub(super) setup: Vec<String>,
    /// The rows of the first load, if that is checked.
    pub(super) first_rows: Vec<Row>,
    /// Runs after the first load.
    pub(super) statements: Vec<String>,
    /// Runs once SQL Server's capture has read those, and so has its new capture instances.
    pub(super) last_statements: Vec<String>,
    /// The source refuses its `statements` unless the table is released.
    pub(super) needs_release: bool,
    /// What the table is called at the end. `None` if it is dropped.
    pub(super) last_name: Option<&'static str>,
    /// Its last definition, if that is checked, in the form `id key, note text(10), n int not null`.
    pub(super) shape: Option<&'static str>,
    /// The types of its columns, if those are checked.
    pub(super) types: Vec<LogicalType>,
    pub(super) expected: Vec<Row>,
}

impl Case {
    /// Adds a statement that runs before the capture first starts.
    pub(super) fn first(mut self, statement: &str) -> Self {
        self.setup.push(statement.replace("{table}", &self.table));
        self
    }

    /// Adds a statement that runs after the first load.
    pub(super) fn then(mut self, statement: &str) -> Self {
        self.statements.push(statement.replace("{table}", &self.table));
        self
    }

    /// Adds one of the `last_statements`.
    pub(super) fn last(mut self, statement: &str) -> Self {
        self.last_statements.push(statement.replace("{table}", &self.table));
        self
    }

    pub(super) fn with_shape(self, shape: &'static str) -> Self {
        Self { shape: Some(shape), ..self }
    }

    pub(super) fn expecting(self, expected: Vec<Row>) -> Self {
        Self { expected, ..self }
    }
}
