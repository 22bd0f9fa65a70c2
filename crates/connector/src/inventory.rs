//! What a database has besides its rows, for `piste promote`.

use piste_model::TableName;

/// A database's sequences, and the objects that piste does not copy.
#[derive(Debug, Default)]
pub struct Inventory {
    pub sequences: Vec<Sequence>,
    pub objects: Vec<SchemaObject>,
}

/// A sequence or an identity, once for each column that it feeds.
#[derive(Clone, Debug)]
pub struct Sequence {
    /// Absent for an identity of SQL Server's.
    pub name: Option<TableName>,
    /// The table and the column, unless only the application uses it.
    pub feeds: Option<(TableName, String)>,
    /// The last value that it has issued. `None` if there is none, or the login may not see it.
    pub last_value: Option<i64>,
    pub is_readable: bool,
}

/// An index, constraint, default, trigger, view or routine.
#[derive(Clone, Debug)]
pub struct SchemaObject {
    /// Such as `index`.
    pub kind: String,
    pub schema: String,
    /// The table that it belongs to, if any.
    pub table: Option<String>,
    /// For a default, the name of its column.
    pub name: String,
}
