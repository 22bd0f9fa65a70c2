//! The steps of DDL that a target is asked to take.

use piste_model::{TableDef, TableName};

/// One step of DDL on a table that exists. Numbers are indices into its definition's columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alteration {
    /// Drops the table.
    Drop,
    /// Gives the table this name.
    Rename(TableName),
    /// Adds a column that allows NULL. The existing rows get the value with this text.
    AddColumn(usize, Option<String>),
    /// Drops the column with this name.
    DropColumn(String),
    /// Renames a column from the first name to the second.
    RenameColumn(String, String),
    /// Changes a column's type to the definition's. `keeps_values` means that its values must be kept.
    /// Otherwise a load follows, and values that cannot be cast may be lost.
    Retype { column: usize, keeps_values: bool },
    /// Allows or forbids NULL in a column.
    SetNullable { column: usize, nullable: bool },
    /// Drops the primary key.
    DropKey,
    /// Adds the definition's declared key as the primary key.
    AddKey,
    /// Adds the generated column at this index of the definition's `generated`, if the target can
    /// compute it.
    AddGenerated(usize),
    /// Stops computing a column. If `keeps_values`, it stays with its values. Otherwise it is dropped.
    DropGenerated { name: String, keeps_values: bool },
}

impl Alteration {
    /// The step in words, for a message. It shows no row's value.
    pub fn describe(&self, table: &TableDef) -> String {
        let name = |index: &usize| &table.columns[*index].name;
        match self {
            Self::Drop => "dropping it".into(),
            Self::Rename(new) => format!("renaming it to {new}"),
            Self::AddColumn(column, _) => format!("adding column {}", name(column)),
            Self::DropColumn(column) => format!("dropping column {column}"),
            Self::RenameColumn(from, to) => format!("renaming column {from} to {to}"),
            Self::Retype { column, .. } => format!("retyping column {}", name(column)),
            Self::SetNullable { column, nullable: true } => {
                format!("allowing NULL in column {}", name(column))
            }
            Self::SetNullable { column, nullable: false } => {
                format!("forbidding NULL in column {}", name(column))
            }
            Self::DropKey => "dropping its key".into(),
            Self::AddKey => "adding its key".into(),
            Self::AddGenerated(index) => {
                format!("adding generated column {}", table.generated[*index].column.name)
            }
            Self::DropGenerated { name, .. } => format!("no longer generating column {name}"),
        }
    }
}
