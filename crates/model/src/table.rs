use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{LogicalType, Rows};

/// Names a table for the life of a trail, whatever it is called.
pub type TableId = u32;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub table: String,
}

impl TableName {
    pub fn new(schema: impl Into<String>, table: impl Into<String>) -> Self {
        Self { schema: schema.into(), table: table.into() }
    }

    /// The mask that matches this name alone.
    pub fn mask(&self) -> String {
        format!("[{}].[{}]", self.schema.replace(']', "]]"), self.table.replace(']', "]]"))
    }

    /// The name as a mask that matches it, quoted so that it can be pasted into a shell.
    pub fn shell_mask(&self) -> String {
        let plain = |part: &str| part.chars().all(|c| c.is_alphanumeric() || c == '_');
        if plain(&self.schema) && plain(&self.table) {
            return self.to_string();
        }
        format!("'{}'", self.mask().replace('\'', r"'\''"))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.table)
    }
}

/// Names a type of database, as `dbtype` does. Native types and statements suit only their own.
pub type Dialect = String;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub seed: i64,
    pub increment: i64,
}

/// A piece of an expression in the target's SQL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Term {
    Sql(String),
    /// The id of a [`Role::Input`] column.
    Input(u32),
}

/// Where a column's values come from, and whether they are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Copied,
    /// The target works out its values. Until then its cells are null.
    Formula(Vec<Term>),
    /// Carried only for formulas.
    Input,
    /// It describes the change, in a staging table.
    Bookkeeping,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// The source's own id, which survives a rename.
    pub id: u32,
    pub name: String,
    pub logical: LogicalType,
    /// The type as the source declares it, such as `nvarchar(40)`.
    pub native: String,
    pub nullable: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub identity: Option<Identity>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub refers_to_identity: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub collation: Option<String>,
    /// The source may mark it as unchanged in an update.
    #[serde(default, skip_serializing_if = "is_default")]
    pub elidable: bool,
    /// A rule gave the type, and `native` is as the rule spells it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retyped: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
    /// For PostgreSQL's `money` in another currency than dollars: its digits after the point.
    /// The cells show the stored number as dollars and cents, whatever it stands for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub money_digits: Option<u8>,
}

/// A column that the source computes from others, and that a target of its kind computes too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generated {
    /// It is among the table's columns as well if the source logs its values.
    pub column: Column,
    /// In the source's SQL.
    pub expression: String,
    /// Changes with the expression's meaning, and not with the names in it.
    pub fingerprint: String,
    /// The ids of the columns that it reads.
    pub inputs: Vec<u32>,
}

impl Column {
    pub fn new(id: u32, name: &str, logical: LogicalType, native: &str, nullable: bool) -> Self {
        Self {
            id,
            name: name.to_owned(),
            logical,
            native: native.to_owned(),
            nullable,
            identity: None,
            refers_to_identity: false,
            collation: None,
            elidable: false,
            retyped: false,
            role: Role::Copied,
            money_digits: None,
        }
    }

    /// The native type without its length.
    pub fn base_type(&self) -> &str {
        self.native.split('(').next().unwrap_or_default().trim_end()
    }

    /// Whether a column that changes from `old` to this keeps every value as it was.
    pub fn widens(&self, old: &Self) -> bool {
        use LogicalType::*;
        let padded =
            |column: &Self| ["char", "nchar", "character", "binary"].contains(&column.base_type());
        let varying = |column: &Self| {
            ["varchar", "nvarchar", "character varying", "text", "varbinary"]
                .contains(&column.base_type())
        };
        let same_bytes = self.base_type() == old.base_type() || self.base_type() != "varchar";
        self.native == old.native
            || self.logical.holds(old.logical)
                && match self.logical {
                    Text { .. } | Binary { .. } => {
                        !padded(self) && varying(self) && varying(old) && same_bytes
                    }
                    // Their fractions are ticks of 1/300 s, or gain trailing zeros.
                    Timestamp { .. } => {
                        ![self, old].iter().any(|c| c.base_type().ends_with("datetime"))
                    }
                    Json | Array { .. } => false,
                    _ => true,
                }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableDef {
    pub id: TableId,
    /// Rises each time the table is defined anew.
    pub version: u32,
    pub name: TableName,
    pub dialect: Dialect,
    /// The source's own id. Column ids mean the same only while it stays the same.
    pub object: i64,
    pub columns: Vec<Column>,
    /// Indices into `columns`. A table with none is a multiset of rows.
    pub key: Vec<usize>,
    /// The key of a created table, if a rule makes it differ from the one that finds rows.
    #[serde(default, skip_serializing_if = "is_default")]
    pub declared_key: Option<Vec<usize>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub generated: Vec<Generated>,
}

impl TableDef {
    /// A table that comes from no source.
    pub fn new(id: TableId, name: TableName, columns: Vec<Column>, key: Vec<usize>) -> Self {
        Self {
            id,
            version: 1,
            name,
            dialect: Dialect::new(),
            object: 0,
            columns,
            key,
            declared_key: None,
            generated: Vec::new(),
        }
    }

    pub fn is_keyless(&self) -> bool {
        self.key.is_empty()
    }

    /// Whether the column at this index is one that the source computes, and logs too.
    pub fn is_generated(&self, column: usize) -> bool {
        self.generated.iter().any(|generated| generated.column.id == self.columns[column].id)
    }

    pub fn declared_key(&self) -> &[usize] {
        self.declared_key.as_deref().unwrap_or(&self.key)
    }

    /// The columns that tell rows apart: the key, or all that the source gives.
    pub fn identifying_columns(&self) -> Vec<usize> {
        let copied =
            (0..self.columns.len()).filter(|&index| self.columns[index].role == Role::Copied);
        if self.is_keyless() { copied.collect() } else { self.key.clone() }
    }

    /// The index here of a column of `other`, which is another version of this table.
    pub fn counterpart(&self, other: &Self, column: &Column) -> Option<usize> {
        let rebuilt = self.object != other.object;
        self.columns
            .iter()
            .position(|own| if rebuilt { own.name == column.name } else { own.id == column.id })
    }

    /// Names one row for a message, as `id=7`. A keyless row goes by its first few values.
    pub fn describe_row(&self, rows: &Rows, row: usize) -> String {
        const MAX_CHARS: usize = 60;
        const MAX_KEYLESS_COLUMNS: usize = 4;
        let shown = if self.is_keyless() { MAX_KEYLESS_COLUMNS } else { self.key.len() };
        let describe = |index: usize| {
            let column = &self.columns[index];
            let value = rows.text(column.logical, row, index).unwrap_or_else(|| "NULL".into());
            format!("{}={}", column.name, value.chars().take(MAX_CHARS).collect::<String>())
        };
        let columns = self.identifying_columns().into_iter().take(shown);
        columns.map(describe).collect::<Vec<_>>().join(", ")
    }
}
