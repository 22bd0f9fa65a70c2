//! What the source's names become in Snowflake, and what piste's own objects are called.

use std::hash::{DefaultHasher, Hash, Hasher};

use piste_connector::{PUBLISHER_SUFFIX, WorkTableLayout};
use piste_home::Naming;
use piste_model::{TableDef, TableId, TableName};

use crate::sql::{identifier, literal};

/// The schema that holds piste's own objects in each target database.
pub const OWN_SCHEMA: &str = "PISTE";

/// What to tell an operator if piste's own schema or stage is missing or cannot be used.
pub(crate) const PREPARE_ADVICE: &str = "Run piste prepare database=target, and grant this role \
    USAGE and CREATE TABLE on schema PISTE and READ and WRITE on its stage FILES";

/// Turns a name as a user typed it into the name in Snowflake's catalogue. It is folded to upper
/// case, unless it is in double quotes or could not be written without them.
pub fn parse_identifier(typed: &str) -> String {
    match typed.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(between_quotes) => between_quotes.replace("\"\"", "\""),
        None => Naming::Fold.spell(typed),
    }
}

/// Quotes a name from the settings, such as a database, warehouse or role.
pub(crate) fn quote_setting(typed: &str) -> String {
    identifier(&parse_identifier(typed))
}

/// piste's own schema in the database, quoted.
pub fn own_schema(database: &str) -> String {
    format!("{}.{}", quote_setting(database), identifier(OWN_SCHEMA))
}

/// The stage to which piste uploads its files, quoted.
pub(crate) fn own_stage(database: &str) -> String {
    format!("{}.\"FILES\"", own_schema(database))
}

/// The names of all that one apply uses. They are quoted for SQL unless a method says otherwise.
#[derive(Clone, Debug)]
pub(crate) struct ObjectNames {
    /// As it is typed in the settings.
    database: String,
    /// Tells this apply's objects from those of others that write to the database.
    apply_name: String,
    /// Names the checkpoint and the transactions of one of the apply's two connections.
    connection_name: String,
    naming: Naming,
}

impl ObjectNames {
    pub(crate) fn new(database: &str, apply_id: u32, capture_name: &str, naming: Naming) -> Self {
        let apply_name = format!("APPLY_{apply_id}_{}", capture_name.to_ascii_uppercase());
        let connection_name = apply_name.clone();
        Self { database: database.to_owned(), apply_name, connection_name, naming }
    }

    /// The names that the apply's second connection uses.
    pub(crate) fn of_publisher(&self) -> Self {
        let connection_name = format!("{}{}", self.apply_name, PUBLISHER_SUFFIX.to_uppercase());
        Self { connection_name, ..self.clone() }
    }

    /// What a name from the source becomes in Snowflake's catalogue. Not quoted.
    pub(crate) fn fold(&self, name: &str) -> String {
        self.naming.spell(name)
    }

    /// Folds and quotes a name from the source.
    pub(crate) fn quoted(&self, name: &str) -> String {
        identifier(&self.fold(name))
    }

    /// As [`Self::fold`], for a column.
    pub(crate) fn fold_column(&self, name: &str) -> String {
        self.naming.spell_column(name)
    }

    pub(crate) fn quoted_column(&self, name: &str) -> String {
        identifier(&self.fold_column(name))
    }

    /// The schema of a target table, with its database.
    pub(crate) fn schema(&self, table: &TableName) -> String {
        format!("{}.{}", quote_setting(&self.database), self.quoted(&table.schema))
    }

    /// A target table, with its database and schema.
    pub(crate) fn table(&self, table: &TableName) -> String {
        format!("{}.{}", self.schema(table), self.quoted(&table.table))
    }

    pub(crate) fn columns(&self, table: &TableDef) -> Vec<String> {
        table.columns.iter().map(|column| self.quoted_column(&column.name)).collect()
    }

    pub(crate) fn own_schema(&self) -> String {
        own_schema(&self.database)
    }

    fn in_own_schema(&self, name: &str) -> String {
        format!("{}.{}", self.own_schema(), identifier(name))
    }

    /// The table that holds the checkpoint. Each apply has its own, since Snowflake locks whole
    /// tables.
    pub(crate) fn checkpoint_table(&self) -> String {
        self.in_own_schema(&self.connection_name)
    }

    /// The name of this apply's transactions, not quoted. Transaction names are seen across the
    /// account, so it includes the database.
    pub(crate) fn transaction(&self) -> String {
        format!("PISTE_{}_{}", self.connection_name, parse_identifier(&self.database))
    }

    /// How the names of this apply's scratch tables start, not quoted. `$` cannot occur in a
    /// capture's name, so no other apply's objects start like this.
    pub(crate) fn scratch_prefix(&self) -> String {
        format!("{}$LOAD_", self.apply_name)
    }

    /// The table that collects a load's rows until they are published.
    pub(crate) fn scratch_table(&self, table: TableId) -> String {
        self.in_own_schema(&self.scratch_name(table).table)
    }

    /// The same, not quoted and without its database.
    pub(crate) fn scratch_name(&self, table: TableId) -> TableName {
        TableName::new(OWN_SCHEMA, format!("{}{table}", self.scratch_prefix()))
    }

    /// The temporary table that holds a batch's rows while they are merged. Only its session sees
    /// it. Each table has its own, since tables are written at the same time.
    pub(crate) fn work_table(&self, table: &TableDef) -> String {
        let mut hasher = DefaultHasher::new();
        for (logical, _) in WorkTableLayout::columns(table) {
            logical.hash(&mut hasher);
        }
        self.in_own_schema(&format!("WORK_{}_{:016X}", table.id, hasher.finish()))
    }

    /// A folder of this apply's in the stage, as a string literal.
    pub(crate) fn stage_folder(&self, folder: &str) -> String {
        literal(&format!("@{}/{}/{folder}", own_stage(&self.database), self.apply_name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_unquoted_names_are_folded() {
        assert_eq!(parse_identifier("dwh_1"), "DWH_1");
        assert_eq!(parse_identifier("my dwh"), "my dwh");
        assert_eq!(parse_identifier(r#""d""wh""#), r#"d"wh"#);
    }
}
