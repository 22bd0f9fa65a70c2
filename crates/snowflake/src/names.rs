//! What the source's names become in Snowflake, and what piste's own objects are called.

use std::hash::{DefaultHasher, Hash, Hasher};

use piste_connector::WorkTableLayout;
use piste_home::Naming;
use piste_model::{TableDef, TableId, TableName};

use crate::sql;

const OWN_SCHEMA: &str = "PISTE";

/// A database, warehouse or role as a user typed it: folded, unless it is in double quotes.
pub fn typed_name(typed: &str) -> String {
    let quoted = typed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    quoted.map_or_else(|| Naming::Fold.spell(typed), |inner| inner.replace("\"\"", "\""))
}

/// piste's own schema in the database, quoted.
pub fn own_schema(database: &str) -> String {
    format!("{}.{}", sql::name(&typed_name(database)), sql::name(OWN_SCHEMA))
}

pub(crate) fn stage(database: &str) -> String {
    format!("{}.\"FILES\"", own_schema(database))
}

#[derive(Clone, Debug)]
pub(crate) struct Names {
    database: String,
    /// Tells this apply's objects from those of others that write to the database.
    apply: String,
    naming: Naming,
}

impl Names {
    pub(crate) fn new(database: &str, apply: u32, capture_name: &str, naming: Naming) -> Self {
        let apply = format!("APPLY_{apply}_{}", capture_name.to_ascii_uppercase());
        Self { database: database.to_owned(), apply, naming }
    }

    pub(crate) fn target_name(&self, name: &str) -> String {
        self.naming.spell(name)
    }

    pub(crate) fn schema(&self, table: &TableName) -> String {
        let database = sql::name(&typed_name(&self.database));
        format!("{database}.{}", sql::name(&self.target_name(&table.schema)))
    }

    pub(crate) fn table(&self, table: &TableName) -> String {
        format!("{}.{}", self.schema(table), sql::name(&self.target_name(&table.table)))
    }

    pub(crate) fn columns(&self, table: &TableDef) -> Vec<String> {
        table.columns.iter().map(|column| sql::name(&self.target_name(&column.name))).collect()
    }

    pub(crate) fn own_schema(&self) -> String {
        own_schema(&self.database)
    }

    pub(crate) fn own(&self, name: &str) -> String {
        format!("{}.{}", self.own_schema(), sql::name(name))
    }

    /// Each apply has its own, since Snowflake locks whole tables.
    pub(crate) fn checkpoint(&self) -> String {
        self.own(&self.apply)
    }

    /// Transaction names are seen across the account, so this one includes the database.
    pub(crate) fn transaction(&self) -> String {
        format!("PISTE_{}_{}", self.apply, typed_name(&self.database))
    }

    /// `$` cannot occur in a capture's name, so no other apply's objects start like this.
    pub(crate) fn scratch_prefix(&self) -> String {
        format!("{}$LOAD_", self.apply)
    }

    pub(crate) fn scratch(&self, table: TableId) -> String {
        self.own(&format!("{}{table}", self.scratch_prefix()))
    }

    /// A temporary table, which only its session sees. Tables with the same types share one.
    pub(crate) fn work(&self, table: &TableDef) -> String {
        let mut hasher = DefaultHasher::new();
        WorkTableLayout::columns(table).for_each(|(logical, _)| logical.hash(&mut hasher));
        self.own(&format!("WORK_{:016X}", hasher.finish()))
    }

    /// A folder of this apply's in the stage, as a literal.
    pub(crate) fn staged(&self, folder: &str) -> String {
        sql::literal(&format!("@{}/{}/{folder}", stage(&self.database), self.apply))
    }
}
