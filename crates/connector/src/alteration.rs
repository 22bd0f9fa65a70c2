//! The steps of DDL that a target is asked to take.

use piste_model::{TableDef, TableName};

/// One step of DDL on a table that exists. Numbers are indices of its definition's columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alteration {
    Drop,
    Rename(TableName),
    /// It allows NULL, and the existing rows get this value.
    AddColumn(usize, Option<String>),
    DropColumn(String),
    RenameColumn(String, String),
    /// Unless `keeping`, values that cannot be cast may be lost, since a load follows.
    Retype {
        column: usize,
        keeping: bool,
    },
    Nullable(usize, bool),
    DropKey,
    AddKey,
    /// Adds one of the definition's generated columns, if the target can compute it.
    AddGenerated(usize),
    /// The column is no longer computed. It stays with its values if `keeping`, and else goes.
    DropGenerated {
        name: String,
        keeping: bool,
    },
}

impl Alteration {
    /// In words, without any value.
    pub fn describe(&self, table: &TableDef) -> String {
        let name = |index: &usize| &table.columns[*index].name;
        match self {
            Self::Drop => "dropping it".into(),
            Self::Rename(new) => format!("renaming it to {new}"),
            Self::AddColumn(column, _) => format!("adding column {}", name(column)),
            Self::DropColumn(column) => format!("dropping column {column}"),
            Self::RenameColumn(from, to) => format!("renaming column {from} to {to}"),
            Self::Retype { column, .. } => format!("retyping column {}", name(column)),
            Self::Nullable(column, nullable) => format!(
                "{} NULL in column {}",
                if *nullable { "allowing" } else { "forbidding" },
                name(column)
            ),
            Self::DropKey => "dropping its key".into(),
            Self::AddKey => "adding its key".into(),
            Self::AddGenerated(index) => {
                format!("adding generated column {}", table.generated[*index].column.name)
            }
            Self::DropGenerated { name, .. } => format!("no longer generating column {name}"),
        }
    }
}
