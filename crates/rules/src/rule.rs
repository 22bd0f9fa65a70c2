//! One mapping rule: which tables and columns it matches, and what it makes of them.

use std::cmp::Ordering;

use piste_model::{Role, TableDef, TableName};

use crate::Mask;
use crate::pattern::Pattern;
use crate::types::{self, RuleType};
use crate::value::Value;

/// A mapping rule, written as `ID,rule=(SOURCE:TARGET)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// Rules are tried in the order of their ids.
    pub id: u32,
    pub(crate) tables: Mask,
    pub(crate) subject: Subject,
    /// `None`, which is written as NULL, leaves the subject out.
    pub(crate) target: Option<RuleTarget>,
}

/// What a rule is about, within the tables that it matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Subject {
    Table,
    /// The columns that have a matching name and meet every condition.
    Columns(Pattern, Vec<ColumnCondition>),
    /// A column that the source does not have.
    NewColumn,
}

/// An attribute on the source side of a rule, which a column must have to match.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ColumnCondition {
    /// Its native type matches, with or without the length.
    Type(Pattern),
    /// Its length compares in this way with the number.
    Length(Ordering, u32),
    Key(bool),
    Identity(bool),
    RefersToIdentity(bool),
}

impl ColumnCondition {
    fn holds_for(&self, table: &TableDef, index: usize) -> bool {
        let column = &table.columns[index];
        match self {
            Self::Type(name) => name.matches(column.base_type()) || name.matches(&column.native),
            Self::Length(ordering, length) => {
                types::length_of(column.logical).is_some_and(|own| own.cmp(length) == *ordering)
            }
            Self::Key(wanted) => table.declared_key().contains(&index) == *wanted,
            Self::Identity(wanted) => column.identity.is_some() == *wanted,
            Self::RefersToIdentity(wanted) => column.refers_to_identity == *wanted,
        }
    }
}

/// The target side of a rule: the new names, and the attributes that it sets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RuleTarget {
    pub(crate) table: Mask,
    pub(crate) column: Option<Pattern>,
    pub(crate) column_type: Option<RuleType>,
    pub(crate) length: Option<u32>,
    pub(crate) key: Option<bool>,
    pub(crate) identity: Option<bool>,
    pub(crate) value: Option<Value>,
}

impl Rule {
    /// Whether it matches this column of a table whose name it matches.
    pub(crate) fn matches_column(&self, table: &TableDef, index: usize) -> bool {
        match &self.subject {
            Subject::Table => true,
            Subject::Columns(name, conditions) => {
                let column = &table.columns[index];
                column.role != Role::Input
                    && name.matches(&column.name)
                    && conditions.iter().all(|condition| condition.holds_for(table, index))
            }
            Subject::NewColumn => false,
        }
    }

    pub(crate) fn is_for_whole_table(&self) -> bool {
        self.subject == Subject::Table
    }

    /// Whether it leaves out what it matches.
    pub(crate) fn excludes(&self) -> bool {
        self.target.is_none()
    }

    /// Whether it says `key=1`.
    pub(crate) fn declares_key(&self) -> bool {
        self.target.as_ref().is_some_and(|target| target.key == Some(true))
    }

    /// The name that it gives to a table that it matches. `None` if it excludes.
    pub(crate) fn new_table_name(&self, name: &TableName) -> Option<TableName> {
        let target = &self.target.as_ref()?.table;
        Some(TableName::new(
            target.schema.rename(&self.tables.schema, &name.schema),
            target.table.rename(&self.tables.table, &name.table),
        ))
    }

    /// Checks that the two sides fit each other. The error is for the operator.
    pub(crate) fn validate(&self) -> Result<(), &'static str> {
        let Some(target) = &self.target else {
            return match self.subject {
                Subject::NewColumn => Err("a new column needs a name"),
                Subject::Table | Subject::Columns(..) => Ok(()),
            };
        };
        check_wildcards(&self.tables.schema, &target.table.schema)?;
        check_wildcards(&self.tables.table, &target.table.table)?;
        match (&self.subject, &target.column) {
            (Subject::Table, None) => target.validate_for_table(),
            (Subject::Columns(from, _), Some(to)) => check_wildcards(from, to),
            (Subject::NewColumn, Some(name)) => target.validate_for_new_column(name),
            _ => Err("both sides must be schema.table, or both schema.table.column"),
        }
    }
}

/// Checks that each `%` of the target stands for something. One always can: the whole name.
fn check_wildcards(source: &Pattern, target: &Pattern) -> Result<(), &'static str> {
    if target.wildcards() > source.wildcards().max(1) {
        return Err("the target has more % signs than the source");
    }
    Ok(())
}

impl RuleTarget {
    fn validate_for_table(&self) -> Result<(), &'static str> {
        let needs_column = self.column_type.is_some()
            || self.length.is_some()
            || self.value.is_some()
            || self.key == Some(true)
            || self.identity == Some(true);
        if needs_column {
            return Err(
                "a whole table takes only key=0 and identity=0; name a column for the rest",
            );
        }
        Ok(())
    }

    fn validate_for_new_column(&self, name: &Pattern) -> Result<(), &'static str> {
        if name.wildcards() > 0 {
            return Err("a new column's name cannot hold %");
        }
        let reads_own_value = matches!(self.value, Some(Value::Cut | Value::Hash(None)));
        if self.column_type.is_none() && (self.value.is_none() || reads_own_value) {
            return Err("a new column needs a type or a value");
        }
        if reads_own_value {
            return Err("a new column has no value of its own to cut or hash");
        }
        Ok(())
    }
}
