//! A table as the catalogue describes it, and the definition that piste makes of that.

use piste_connector::{Inspection, TableToCapture};
use piste_home::POSTGRES;
use piste_model::{
    Column, EnumType, Error, Generated, Identity, Partitioning, Result, TableDef, TableId,
    TableName,
};
use serde::{Deserialize, Serialize};

use super::evidence::Evidence;
use crate::types;
use crate::versions::LOGS_GENERATED_COLUMNS;

/// A type's object id and its modifier, as pgoutput gives them.
pub(crate) type TypeId = (u32, i32);

/// One table, read from the JSON of [`super::queries::description`].
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct TableDescription {
    pub(crate) object: i64,
    schema: String,
    table: String,
    #[serde(rename = "stamp")]
    pub(crate) schema_fingerprint: String,
    columns: Vec<Attribute>,
    /// One for each of `columns`.
    pub(crate) extras: Vec<ColumnExtras>,
    /// The ids of the key's columns.
    key: Option<Vec<u32>>,
    pub(crate) leaves: Vec<Leaf>,
    /// One for each of `leaves`, quoted.
    leaf_names: Vec<String>,
    /// The names of the partitions that are foreign tables.
    #[serde(default)]
    foreign_leaves: Vec<String>,
    /// The highest id that a column has had.
    pub(crate) last_column: u32,
    /// The leaves whose replica identity lacks a column of the table's key.
    #[serde(default)]
    miskeyed_leaves: Vec<u32>,
    /// The first version of the event trigger gives none.
    pub(crate) evidence: Option<Evidence>,
    #[serde(default)]
    enums: Vec<EnumType>,
    partitioning: Option<Partitioning>,
}

/// The part of a column that counts for the schema fingerprint.
#[derive(Clone, Debug, Deserialize)]
struct Attribute {
    id: u32,
    name: String,
    /// Its type as declared.
    native: String,
    /// Its type under any domains.
    base: String,
    #[serde(rename = "type")]
    type_id: TypeId,
    nullable: bool,
    generated: bool,
    /// Its values may be stored out of line, and then an update need not log them.
    #[serde(rename = "elidable")]
    may_be_unchanged: bool,
    collation: Option<String>,
}

/// What can change about a column while its rows and their log stay the same.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct ColumnExtras {
    pub(crate) id: u32,
    /// What rows from before the column hold in it.
    pub(crate) missing: Option<String>,
    /// It has a default, of its own or from its domain, or it is an identity column.
    pub(crate) defaulted: bool,
    sequence: Option<Identity>,
    refers_to_identity: bool,
    /// Its NOT NULL is NOT VALID, so older rows may hold NULL.
    #[serde(default)]
    unvalidated: bool,
    generation: Option<Generation>,
}

/// How a generated column is computed.
#[derive(Clone, Debug, Deserialize)]
struct Generation {
    /// Otherwise it is virtual.
    stored: bool,
    /// Reading it locks the table, so it is given only where the table is locked already.
    expression: Option<String>,
    fingerprint: String,
    /// Some partition has an expression of its own, so no one expression gives the column's values.
    #[serde(default)]
    varies: bool,
    /// The ids of the columns that it reads. A system column has a negative one.
    inputs: Vec<i32>,
}

/// A table that holds rows: the described table itself, or one of its partitions.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Leaf {
    pub(crate) object: u32,
    #[serde(rename = "full")]
    has_full_identity: bool,
    /// An index is its replica identity.
    #[serde(rename = "keyed")]
    has_identity_index: bool,
    #[serde(rename = "logged")]
    is_logged: bool,
}

/// What a table's definition has of its generated columns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum GeneratedColumns {
    /// Nothing, as for a table that an earlier release has loaded.
    #[default]
    LeftOut,
    Expressions,
    /// Also the values of those that are stored.
    Values,
}

/// How a description becomes a definition. It is fixed when a table is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ColumnOptions {
    /// Define it without a key, so that each change brings its whole old row.
    pub(crate) keyless: bool,
    #[serde(default)]
    pub(crate) generated: GeneratedColumns,
    /// As in [`Column::money_digits`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) money_digits: Option<u8>,
}

/// Whether every generated column's expression is known.
#[derive(PartialEq, Eq)]
pub(crate) enum Expressions {
    AllKnown,
    SomeUnknown,
}

/// Both halves of one column's description.
#[derive(Clone, Copy)]
struct DescribedColumn<'a> {
    attribute: &'a Attribute,
    extras: &'a ColumnExtras,
}

impl TableDescription {
    pub(crate) fn name(&self) -> TableName {
        TableName::new(&self.schema, &self.table)
    }

    fn all_columns(&self) -> impl Iterator<Item = DescribedColumn<'_>> {
        let halves = self.columns.iter().zip(&self.extras);
        halves.map(|(attribute, extras)| DescribedColumn { attribute, extras })
    }

    /// The columns whose values are taken from the log.
    fn logged_columns(&self, options: ColumnOptions) -> impl Iterator<Item = DescribedColumn<'_>> {
        self.all_columns().filter(move |column| column.is_logged(options))
    }

    pub(crate) fn logged_types(&self, options: ColumnOptions) -> Vec<TypeId> {
        self.logged_columns(options).map(|column| column.attribute.type_id).collect()
    }

    /// Takes the generated columns' expressions that it lacks from the table's earlier definition.
    pub(crate) fn fill_in_expressions(&mut self, earlier: &TableDef) -> Expressions {
        for (attribute, extras) in self.columns.iter().zip(&mut self.extras) {
            let now = extras.generation.as_ref();
            let is_described = now.is_some_and(|now| now.expression.is_some() || now.varies);
            if !attribute.generated || is_described {
                continue;
            }
            let was = earlier.generated.iter().find(|was| {
                let has_same_meaning = now.is_none_or(|now| now.fingerprint == was.fingerprint);
                was.column.id == attribute.id && has_same_meaning
            });
            let Some(was) = was else { return Expressions::SomeUnknown };
            extras.generation = Some(Generation {
                stored: earlier.columns.iter().any(|column| column.id == attribute.id),
                expression: Some(was.expression.clone()),
                fingerprint: was.fingerprint.clone(),
                varies: false,
                inputs: was.inputs.iter().map(|&input| input as i32).collect(),
            });
        }
        Expressions::AllKnown
    }

    /// The table's definition.
    pub(crate) fn to_table(&self, id: TableId, options: ColumnOptions) -> TableDef {
        let columns: Vec<_> =
            self.logged_columns(options).map(|column| column.to_column(options)).collect();
        let key = if options.keyless { None } else { self.key_among(&columns) };
        let generated = if options.generated == GeneratedColumns::LeftOut {
            Vec::new()
        } else {
            self.all_columns().filter_map(|column| column.to_generated(options)).collect()
        };
        TableDef {
            dialect: POSTGRES.into(),
            object: self.object,
            generated,
            enums: self.enums.clone(),
            partitioning: self.partitioning.clone(),
            ..TableDef::new(id, self.name(), columns, key.unwrap_or_default())
        }
    }

    /// The indices of the key's columns, if there is a key and all of it is among these.
    fn key_among(&self, columns: &[Column]) -> Option<Vec<usize>> {
        let index_of = |&id: &u32| columns.iter().position(|column| column.id == id);
        self.key.as_ref()?.iter().map(index_of).collect()
    }

    /// A virtual column, on a server where that forbids REPLICA IDENTITY FULL in a publication.
    fn virtual_column(&self) -> Option<&str> {
        if self.evidence.as_ref()?.version < LOGS_GENERATED_COLUMNS {
            return None;
        }
        let column = self.all_columns().find(|column| column.is_virtual())?;
        Some(&column.attribute.name)
    }

    /// An ALTER TABLE with this action for each leaf that needs it. `None` if none does.
    fn alter_leaves(&self, action: &str, needs_it: impl Fn(&Leaf) -> bool) -> Option<String> {
        let mut statements = Vec::new();
        for (leaf, name) in self.leaves.iter().zip(&self.leaf_names) {
            if needs_it(leaf) {
                statements.push(format!("ALTER TABLE {name} {action};"));
            }
        }
        if statements.is_empty() { None } else { Some(statements.join(" ")) }
    }

    /// Why the table cannot be published, with the statements that correct it.
    /// `table` is its definition.
    pub(crate) fn refusal(&self, table: &TableDef) -> Option<Error> {
        let problem = self.logging_problem(table).or_else(|| self.identity_problem(table))?;
        Some(Error::config(problem))
    }

    /// Why the log does not have the table's changes.
    fn logging_problem(&self, table: &TableDef) -> Option<String> {
        let name = self.name();
        if table.columns.is_empty() {
            return Some(format!("{name} has no column to replicate. List it in dmlexclude"));
        }
        if let Some(leaf) = self.foreign_leaves.first() {
            return Some(format!(
                "{name} has the foreign table {leaf} as a partition, whose changes are not in \
                 the log. Detach that, or list the table in dmlexclude"
            ));
        }
        let sql = self.alter_leaves("SET LOGGED", |leaf| !leaf.is_logged)?;
        Some(format!("{name} is not in the log. List it in dmlexclude, or run: {sql}"))
    }

    /// Why the table's replica identity will not do.
    fn identity_problem(&self, table: &TableDef) -> Option<String> {
        let name = self.name();
        let lacks_identity = |leaf: &Leaf| {
            let index_suffices = leaf.has_identity_index && !table.is_keyless();
            !leaf.has_full_identity && !index_suffices
        };
        let needs_full_identity =
            self.leaves.iter().any(|leaf| leaf.has_full_identity || lacks_identity(leaf));
        if needs_full_identity && let Some(column) = self.virtual_column() {
            return Some(format!(
                "{name} has the virtual generated column {column}, which REPLICA IDENTITY FULL \
                 would include, so publishing it would make the application's UPDATEs and DELETEs \
                 fail. Give it a primary key and REPLICA IDENTITY DEFAULT, or list it in dmlexclude"
            ));
        }
        if let Some(sql) = self.alter_leaves("REPLICA IDENTITY FULL", lacks_identity) {
            return Some(format!(
                "{name} has no usable replica identity, so publishing it would make the \
                 application's UPDATEs and DELETEs fail. Give it a primary key, list it in \
                 dmlexclude, or run: {sql}"
            ));
        }
        let is_miskeyed = |leaf: &Leaf| self.miskeyed_leaves.contains(&leaf.object);
        let sql = self.alter_leaves("REPLICA IDENTITY FULL", is_miskeyed)?;
        Some(format!(
            "{name} has a partition whose replica identity is not the table's key, so the log \
             would not show which row has changed. List it in dmlexclude, or run: {sql}"
        ))
    }

    /// What capturing the table would give. It fails if the table has another name by now.
    pub(crate) fn inspect(
        &self,
        wanted: &TableToCapture,
        options: ColumnOptions,
    ) -> Result<Inspection> {
        if self.name() != wanted.name {
            return Err(changed_meanwhile(wanted));
        }
        let table = self.to_table(wanted.id, options);
        let mut left_out = Vec::new();
        for attribute in &self.columns {
            if table.columns.iter().all(|column| column.id != attribute.id) {
                left_out.push(attribute.name.clone());
            }
        }
        let refusal = self.refusal(&table);
        Ok(Inspection { table: table.into(), left_out, refusal, side_effect: None, risk: None })
    }
}

impl DescribedColumn<'_> {
    fn is_logged(self, options: ColumnOptions) -> bool {
        let is_stored = self.extras.generation.as_ref().is_some_and(|generation| generation.stored);
        !self.attribute.generated || (is_stored && options.generated == GeneratedColumns::Values)
    }

    fn is_virtual(self) -> bool {
        self.extras.generation.as_ref().is_some_and(|generation| !generation.stored)
    }

    fn to_column(self, options: ColumnOptions) -> Column {
        let Self { attribute, extras } = self;
        let logical = types::logical(&attribute.base);
        let nullable = attribute.nullable || extras.unvalidated;
        let is_money = attribute.base.trim_end_matches("[]") == "money";
        Column {
            identity: extras.sequence,
            refers_to_identity: extras.refers_to_identity,
            collation: attribute.collation.clone(),
            may_be_unchanged: attribute.may_be_unchanged,
            money_digits: if is_money { options.money_digits } else { None },
            ..Column::new(attribute.id, &attribute.name, logical, &attribute.native, nullable)
        }
    }

    /// The column as one that a target can compute too. `None` unless it is generated by one known
    /// expression, which reads no system column.
    fn to_generated(self, options: ColumnOptions) -> Option<Generated> {
        let generation = self.extras.generation.as_ref()?;
        if generation.varies {
            return None;
        }
        let inputs = generation.inputs.iter().map(|&input| u32::try_from(input).ok());
        Some(Generated {
            column: self.to_column(options),
            inputs: inputs.collect::<Option<_>>()?,
            expression: generation.expression.clone()?,
            fingerprint: generation.fingerprint.clone(),
        })
    }
}

impl ColumnExtras {
    /// Whether it describes this column, and the source computes that.
    pub(crate) fn is_generated(&self, column: &Column) -> bool {
        self.id == column.id && self.generation.is_some()
    }
}

/// The transient error for a table that is no longer as it was listed.
pub(crate) fn changed_meanwhile(table: &TableToCapture) -> Error {
    Error::transient(format!("{} was dropped or renamed meanwhile", table.name))
}
