//! Names an apply's scratch tables, and finds those that are no longer needed.
//!
//! A scratch table, in piste's own schema, takes the rows of a load until the load is published.

use std::sync::Arc;

use piste_model::{TableDef, TableId, TableName, WriteMode};

use crate::{ExistingTable, TableBinding};

/// The binding of a table's scratch table, which has this name. Its columns are named by a letter
/// and their index. It has no index, and holds plain rows whatever the table's mode.
pub fn scratch_binding(binding: &TableBinding, name: TableName, letter: char) -> TableBinding {
    let mut table = TableDef {
        name,
        declared_key: None,
        write_mode: WriteMode::Replica,
        ..TableDef::clone(&binding.table)
    };
    let mut columns = binding.columns.clone();
    for (index, (defined, existing)) in table.columns.iter_mut().zip(&mut columns).enumerate() {
        defined.name = format!("{letter}{index}");
        existing.name.clone_from(&defined.name);
        existing.identity = false;
    }
    TableBinding { table: Arc::new(table), existing: ExistingTable::default(), columns }
}

/// The scratch tables of one apply. Each is named by a prefix and the id of its table.
pub struct ScratchTables {
    prefix: String,
    quote: fn(&TableName) -> String,
}

impl ScratchTables {
    /// `prefix` has to be the apply's own. `quote` writes a table's name in the target's dialect.
    pub fn new(prefix: String, quote: fn(&TableName) -> String) -> Self {
        Self { prefix, quote }
    }

    /// The name of a table's scratch table, as it is written in SQL.
    pub fn name(&self, table: TableId) -> String {
        (self.quote)(&self.unquoted_name(table))
    }

    fn unquoted_name(&self, table: TableId) -> TableName {
        TableName::new("piste", format!("{}{table}", self.prefix))
    }

    /// As [`scratch_binding`].
    pub fn binding(&self, binding: &TableBinding, letter: char) -> TableBinding {
        scratch_binding(binding, self.unquoted_name(binding.table.id), letter)
    }

    /// Statements that drop the scratch tables of all but the `loading` tables. `existing` are the
    /// names of the tables in piste's schema, of which the others are left alone.
    pub fn sweep_sql(&self, existing: &[String], loading: &[TableId]) -> Vec<String> {
        let tables = existing.iter().filter_map(|name| self.table_id(name));
        let abandoned = tables.filter(|table| !loading.contains(table));
        abandoned.map(|table| format!("DROP TABLE IF EXISTS {}", self.name(table))).collect()
    }

    /// The table that a scratch table is for. `None` if the name is not that of one of this
    /// apply's.
    fn table_id(&self, name: &str) -> Option<TableId> {
        name.strip_prefix(&self.prefix)?.parse().ok()
    }
}

#[cfg(test)]
#[test]
fn a_sweep_spares_loading_tables_and_other_applies() {
    let scratch = ScratchTables::new("load_a_".into(), TableName::to_string);
    let existing = ["checkpoints", "load_a_1", "load_a_2", "load_a_b_3", "load_b_4"];
    let statements = scratch.sweep_sql(&existing.map(String::from), &[1]);
    assert_eq!(statements, ["DROP TABLE IF EXISTS piste.load_a_2"]);
}
