//! The definition of a table: its name, columns and key.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{LogicalType, Meta, WriteMode};

/// Names a table for the life of a trail, whatever it is called.
pub type TableId = u32;

/// A table's name, with its schema and without quotes.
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
        let is_plain = |part: &str| part.chars().all(|c| c.is_alphanumeric() || c == '_');
        if is_plain(&self.schema) && is_plain(&self.table) {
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

/// How an identity column numbers its rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub seed: i64,
    pub increment: i64,
}

/// A piece of a formula, which is an expression in the target's SQL.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Term {
    Sql(String),
    /// The value of the [`Role::Input`] column with this id.
    Input(u32),
}

/// Where a column's values come from, and whether they are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// An ordinary column: its values travel in the rows, and are stored.
    #[default]
    Copied,
    /// The target computes its values from this expression. Until then its cells are null.
    Formula(Vec<Term>),
    /// It travels only for formulas to read, and is not stored.
    Input,
    /// It describes the change, in a staging table.
    Bookkeeping,
    /// An apply gives it its values, for a write mode or for `metacolumns`.
    Meta(Meta),
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The definition of one column.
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
    /// A foreign key ties it to an identity column.
    #[serde(default, skip_serializing_if = "is_default")]
    pub refers_to_identity: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub collation: Option<String>,
    /// An update may leave its value out, as [`crate::CellState::Unchanged`].
    #[serde(rename = "elidable", default, skip_serializing_if = "is_default")]
    pub may_be_unchanged: bool,
    /// A rule gave the type, and `native` is as the rule spells it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retyped: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub role: Role,
    /// For PostgreSQL's `money` in another currency than dollars: its digits after the point.
    /// The cells show the stored number as dollars and cents, whatever it stands for.
    #[serde(default, skip_serializing_if = "is_default")]
    pub money_digits: Option<u8>,
    /// The text of its value, if a rule has made it a constant of the key. See [`TableDef::shard`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub shard: Option<String>,
}

/// A column that the source computes from others, and that a target of its kind computes too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generated {
    /// The computed column. It is among the table's columns as well if the source logs its values.
    pub column: Column,
    /// What computes it, in the source's SQL.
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
            may_be_unchanged: false,
            retyped: false,
            role: Role::Copied,
            money_digits: None,
            shard: None,
        }
    }

    /// The native type without its length.
    pub fn base_type(&self) -> &str {
        let base = self.native.split_once('(').map_or(self.native.as_str(), |(base, _)| base);
        base.trim_end()
    }

    /// Whether a column that changes from `old` to this keeps every value as it was.
    pub fn widens(&self, old: &Self) -> bool {
        if self.native == old.native {
            return true;
        }
        if !self.logical.holds(old.logical) {
            return false;
        }
        match self.logical {
            LogicalType::Text { .. } | LogicalType::Binary { .. } => {
                // A fixed length pads its values, and `varchar` may lack another type's characters.
                let becomes_varchar = self.base_type() == "varchar" && old.base_type() != "varchar";
                self.has_varying_length() && old.has_varying_length() && !becomes_varchar
            }
            LogicalType::Timestamp { .. } => {
                // The fractions of these types are ticks of 1/300 s, or gain trailing zeros.
                let is_datetime = |column: &Self| column.base_type().ends_with("datetime");
                !is_datetime(self) && !is_datetime(old)
            }
            LogicalType::Json | LogicalType::Array { .. } => false,
            _ => true,
        }
    }

    fn has_varying_length(&self) -> bool {
        ["varchar", "nvarchar", "character varying", "text", "varbinary"]
            .contains(&self.base_type())
    }
}

/// One version of a table's definition.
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
    /// The columns by which rows are found, as indices into `columns`. A table with none is a
    /// multiset of rows.
    pub key: Vec<usize>,
    /// The primary key that a created table gets, if a rule makes it differ from `key`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub declared_key: Option<Vec<usize>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub generated: Vec<Generated>,
    /// The enums that its columns are built from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enums: Vec<EnumType>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub partitioning: Option<Partitioning>,
    /// What the table holds, if this is the definition of a target's table.
    #[serde(skip)]
    pub write_mode: WriteMode,
}

/// One of PostgreSQL's enums.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EnumType {
    pub name: TableName,
    /// In their order.
    pub labels: Vec<String>,
}

/// How a PostgreSQL table is split into partitions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partitioning {
    /// What follows PARTITION BY. An expression in it shows as a question mark.
    pub key: String,
    /// Its newest partitions, oldest first. A target needs only those that it lacks.
    pub partitions: Vec<Partition>,
}

/// A partition of a table, or of another partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    pub name: TableName,
    /// Absent if that is the table itself.
    pub parent: Option<TableName>,
    /// The values that it takes, as in `FOR VALUES IN (1)`.
    pub bound: String,
    /// As in [`Partitioning`], if it has partitions of its own.
    pub key: Option<String>,
    /// Whether it is in the schema of its table.
    pub is_beside_table: bool,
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
            enums: Vec::new(),
            partitioning: None,
            write_mode: WriteMode::Replica,
        }
    }

    /// It as a shared value, which is `origin` itself if the two are equal. Most tables go through
    /// the rules unchanged, and with thousands of them the copies would add up.
    pub fn share_with(self, origin: &Arc<Self>) -> Arc<Self> {
        if self == **origin { origin.clone() } else { Arc::new(self) }
    }

    pub fn is_keyless(&self) -> bool {
        self.key.is_empty()
    }

    /// The columns that tell this source's rows from those of others in the target's table, each
    /// with the text of its value. The rows that have these values are the source's *shard*.
    pub fn shard(&self) -> impl Iterator<Item = (usize, &str)> {
        let columns = self.columns.iter().enumerate();
        columns.filter_map(|(index, column)| Some((index, column.shard.as_deref()?)))
    }

    /// Whether other sources may have rows in the target's table.
    pub fn has_shard(&self) -> bool {
        self.shard().next().is_some()
    }

    /// Whether the column at this index is one that the source computes, and logs too.
    pub fn is_generated(&self, column: usize) -> bool {
        self.generated.iter().any(|generated| generated.column.id == self.columns[column].id)
    }

    /// The primary key that a created table gets.
    pub fn declared_key(&self) -> &[usize] {
        self.declared_key.as_deref().unwrap_or(&self.key)
    }

    /// Whether the key that finds rows needs an index besides that of the declared key.
    pub fn needs_key_index(&self) -> bool {
        let is_served = self.write_mode == WriteMode::History && !self.declared_key().is_empty();
        self.declared_key.is_some() && !self.is_keyless() && !is_served
    }

    /// The columns that tell rows apart: the key, or all that the source gives.
    pub fn identifying_columns(&self) -> Vec<usize> {
        if !self.is_keyless() {
            return self.key.clone();
        }
        (0..self.columns.len()).filter(|&index| self.columns[index].role == Role::Copied).collect()
    }

    /// Finds a column of `other`, another version of this table, and gives its index here.
    /// It goes by id, or by name if the table was dropped and created again in between.
    pub fn counterpart(&self, other: &Self, column: &Column) -> Option<usize> {
        if self.object == other.object {
            self.columns.iter().position(|own| own.id == column.id)
        } else {
            self.columns.iter().position(|own| own.name == column.name)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_longer_text_of_varying_length_keeps_every_value() {
        let text = |base: &str, length| {
            let logical = LogicalType::Text { max_chars: Some(length) };
            Column::new(1, "c", logical, &format!("{base}({length})"), true)
        };
        assert!(text("varchar", 20).widens(&text("varchar", 10)));
        assert!(text("nvarchar", 10).widens(&text("varchar", 10)));
        assert!(!text("varchar", 5).widens(&text("varchar", 10)));
        assert!(!text("varchar", 20).widens(&text("nvarchar", 10)));
        assert!(!text("char", 20).widens(&text("char", 10)));
    }

    #[test]
    fn a_name_is_quoted_for_the_shell_only_if_it_needs_it() {
        assert_eq!(TableName::new("dbo", "order_1").shell_mask(), "dbo.order_1");
        assert_eq!(TableName::new("dbo", "it's [x]").shell_mask(), r"'[dbo].[it'\''s [x]]]'");
    }
}
