//! What the catalogue says about a source's table. The event trigger reports it in the same form.

pub(crate) mod evidence;
pub(crate) mod queries;

use piste_connector::{Inspection, TableToCapture};
use piste_home::POSTGRES;
use piste_model::{Column, Error, Generated, Identity, Result, TableDef, TableId, TableName};
use serde::{Deserialize, Serialize};

use self::evidence::Evidence;
use crate::types;

/// From this version on, the log can carry stored generated columns. It also refuses UPDATE and
/// DELETE on a published table whose replica identity has a generated column that it does not carry.
pub(crate) const LOGS_GENERATED_COLUMNS: u32 = 18;

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Described {
    pub(crate) object: i64,
    schema: String,
    table: String,
    #[serde(rename = "stamp")]
    pub(crate) schema_fingerprint: String,
    columns: Vec<Attribute>,
    pub(crate) extras: Vec<Extra>,
    key: Option<Vec<u32>>,
    pub(crate) leaves: Vec<Leaf>,
    leaf_names: Vec<String>,
    /// The names of the partitions that are foreign tables.
    #[serde(default)]
    foreign_leaves: Vec<String>,
    pub(crate) last_column: u32,
    /// The leaves whose replica identity lacks a column of the table's key.
    #[serde(default)]
    miskeyed_leaves: Vec<u32>,
    /// The first version of the event trigger gives none.
    pub(crate) evidence: Option<Evidence>,
}

#[derive(Clone, Debug, Deserialize)]
struct Attribute {
    id: u32,
    name: String,
    native: String,
    base: String,
    #[serde(rename = "type")]
    kind: (u32, i32),
    nullable: bool,
    generated: bool,
    elidable: bool,
    collation: Option<String>,
}

/// What can change about a column while its rows and their log stay the same.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Extra {
    pub(crate) id: u32,
    /// What rows from before the column hold in it.
    pub(crate) missing: Option<String>,
    pub(crate) defaulted: bool,
    sequence: Option<Identity>,
    refers_to_identity: bool,
    /// Its NOT NULL is NOT VALID, so older rows may hold NULL.
    #[serde(default)]
    unvalidated: bool,
    generation: Option<Generation>,
}

#[derive(Clone, Debug, Deserialize)]
struct Generation {
    stored: bool,
    /// Reading it locks the table, so it is given only where the table is locked already.
    expression: Option<String>,
    fingerprint: String,
    /// Some partition has an expression of its own, so no one expression gives the column's values.
    #[serde(default)]
    varies: bool,
    /// A system column has a negative number.
    inputs: Vec<i32>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Leaf {
    pub(crate) object: u32,
    full: bool,
    keyed: bool,
    logged: bool,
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

impl Described {
    pub(crate) fn name(&self) -> TableName {
        TableName::new(&self.schema, &self.table)
    }

    fn attributes(&self) -> impl Iterator<Item = (&Attribute, &Extra)> {
        self.columns.iter().zip(&self.extras)
    }

    fn logged(&self, layout: ColumnOptions) -> impl Iterator<Item = (&Attribute, &Extra)> {
        self.attributes().filter(move |(attribute, extra)| {
            let is_stored = extra.generation.as_ref().is_some_and(|generation| generation.stored);
            !attribute.generated || (is_stored && layout.generated == GeneratedColumns::Values)
        })
    }

    /// Each logged column's type and modifier, as pgoutput gives them.
    pub(crate) fn types(&self, layout: ColumnOptions) -> Vec<(u32, i32)> {
        self.logged(layout).map(|(attribute, _)| attribute.kind).collect()
    }

    /// Takes the expressions that it lacks from the table's earlier definition. False if one is
    /// not there either.
    pub(crate) fn recall_expressions(&mut self, earlier: &TableDef) -> bool {
        let generated = self.columns.iter().zip(&mut self.extras).filter(|(own, _)| own.generated);
        for (attribute, extra) in generated {
            if extra.generation.as_ref().is_some_and(|now| now.expression.is_some() || now.varies) {
                continue;
            }
            let was = earlier.generated.iter().find(|was| {
                let same_meaning = |now: &Generation| now.fingerprint == was.fingerprint;
                was.column.id == attribute.id && extra.generation.as_ref().is_none_or(same_meaning)
            });
            let Some(was) = was else { return false };
            extra.generation = Some(Generation {
                stored: earlier.columns.iter().any(|column| column.id == attribute.id),
                expression: Some(was.expression.clone()),
                fingerprint: was.fingerprint.clone(),
                varies: false,
                inputs: was.inputs.iter().map(|&input| input as i32).collect(),
            });
        }
        true
    }

    pub(crate) fn table(&self, id: TableId, layout: ColumnOptions) -> TableDef {
        let column = |(attribute, extra): (&Attribute, &Extra)| Column {
            identity: extra.sequence,
            refers_to_identity: extra.refers_to_identity,
            collation: attribute.collation.clone(),
            elidable: attribute.elidable,
            money_digits: layout.money_digits.filter(|_| attribute.is_money()),
            ..Column::new(
                attribute.id,
                &attribute.name,
                types::logical(&attribute.base),
                &attribute.native,
                attribute.nullable || extra.unvalidated,
            )
        };
        let generated = |(attribute, extra): (&Attribute, &Extra)| {
            let generation = extra.generation.clone().filter(|generation| !generation.varies)?;
            let inputs = generation.inputs.iter().map(|&input| input.try_into().ok());
            Some(Generated {
                column: column((attribute, extra)),
                inputs: inputs.collect::<Option<_>>()?,
                expression: generation.expression?,
                fingerprint: generation.fingerprint,
            })
        };
        let columns: Vec<_> = self.logged(layout).map(column).collect();
        let key = self
            .key
            .iter()
            .flatten()
            .filter(|_| !layout.keyless)
            .map(|&id| columns.iter().position(|column| column.id == id));
        let key = key.collect::<Option<_>>().unwrap_or_default();
        let described = self.attributes().filter(|_| layout.generated != GeneratedColumns::LeftOut);
        TableDef {
            dialect: POSTGRES.into(),
            object: self.object,
            generated: described.filter_map(generated).collect(),
            ..TableDef::new(id, self.name(), columns, key)
        }
    }

    /// A virtual column, on a server where that forbids REPLICA IDENTITY FULL in a publication.
    fn virtual_column(&self) -> Option<&str> {
        self.evidence.as_ref().filter(|evidence| evidence.version >= LOGS_GENERATED_COLUMNS)?;
        let is_virtual = |extra: &Extra| extra.generation.as_ref().is_some_and(|own| !own.stored);
        let found = self.attributes().find(|(_, extra)| is_virtual(extra));
        found.map(|(attribute, _)| attribute.name.as_str())
    }

    /// Why the table cannot be published, with the statements that correct it.
    pub(crate) fn refusal(&self, table: &TableDef) -> Option<Error> {
        let name = self.name();
        let statements = |lacks: &dyn Fn(&Leaf) -> bool, action: &str| {
            let leaves = self.leaves.iter().zip(&self.leaf_names).filter(|(leaf, _)| lacks(leaf));
            let sql: Vec<_> =
                leaves.map(|(_, name)| format!("ALTER TABLE {name} {action};")).collect();
            (!sql.is_empty()).then(|| sql.join(" "))
        };
        let lacks_identity = |leaf: &Leaf| !leaf.full && (!leaf.keyed || table.is_keyless());
        let is_miskeyed = |leaf: &Leaf| self.miskeyed_leaves.contains(&leaf.object);
        let needs_full = self.leaves.iter().any(|leaf| leaf.full || lacks_identity(leaf));
        let problem = if table.columns.is_empty() {
            format!("{name} has no column to replicate. List it in dmlexclude")
        } else if let Some(leaf) = self.foreign_leaves.first() {
            format!(
                "{name} has the foreign table {leaf} as a partition, whose changes are not in the log. Detach that, or list the table in dmlexclude"
            )
        } else if let Some(sql) = statements(&|leaf| !leaf.logged, "SET LOGGED") {
            format!("{name} is not in the log. List it in dmlexclude, or run: {sql}")
        } else if let Some(column) = self.virtual_column().filter(|_| needs_full) {
            format!(
                "{name} has the virtual generated column {column}, which REPLICA IDENTITY FULL would include, so publishing it would make the application's UPDATEs and DELETEs fail. Give it a primary key and REPLICA IDENTITY DEFAULT, or list it in dmlexclude"
            )
        } else if let Some(sql) = statements(&lacks_identity, "REPLICA IDENTITY FULL") {
            format!(
                "{name} has no usable replica identity, so publishing it would make the application's UPDATEs and DELETEs fail. Give it a primary key, list it in dmlexclude, or run: {sql}"
            )
        } else {
            let sql = statements(&is_miskeyed, "REPLICA IDENTITY FULL")?;
            format!(
                "{name} has a partition whose replica identity is not the table's key, so the log would not show which row has changed. List it in dmlexclude, or run: {sql}"
            )
        };
        Some(Error::config(problem))
    }

    pub(crate) fn inspection(
        &self,
        adoption: &TableToCapture,
        layout: ColumnOptions,
    ) -> Result<Inspection> {
        if self.name() != adoption.name {
            return Err(changed_meanwhile(adoption));
        }
        let table = self.table(adoption.id, layout);
        let is_left_out = |own: &&Attribute| table.columns.iter().all(|column| column.id != own.id);
        let left_out =
            self.columns.iter().filter(is_left_out).map(|own| own.name.clone()).collect();
        Ok(Inspection {
            refusal: self.refusal(&table),
            side_effect: None,
            table: table.into(),
            left_out,
        })
    }
}

impl Extra {
    /// Whether it describes this column, and the source computes that.
    pub(crate) fn is_generated(&self, column: &Column) -> bool {
        self.id == column.id && self.generation.is_some()
    }
}

impl Attribute {
    fn is_money(&self) -> bool {
        self.base.trim_end_matches("[]") == "money"
    }
}

pub(crate) fn changed_meanwhile(adoption: &TableToCapture) -> Error {
    Error::transient(format!("{} was dropped or renamed meanwhile", adoption.name))
}
