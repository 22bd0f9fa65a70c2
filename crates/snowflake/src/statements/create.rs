//! The statements that create target, work and scratch tables.

use piste_connector::IfExists;

use super::TableSql;
use crate::sql::list;
use crate::staging::{self, ColumnTag};

impl TableSql<'_> {
    pub(crate) fn create_target(&self, if_exists: IfExists) -> String {
        let mut parts = Vec::new();
        for (index, name) in self.columns.iter().enumerate() {
            let declaration = self.column_type(index).declaration();
            let not_null = if self.table.columns[index].nullable { "" } else { " NOT NULL" };
            let comment = self.new_column_comment(None);
            parts.push(format!("{name} {declaration}{not_null}{comment}"));
        }
        if self.table.is_staging() {
            parts.extend(staging::new_marker_columns());
        }
        if let Some(constraint) = self.key_constraint() {
            parts.push(constraint);
        }
        let target = &self.target;
        let parts = list(parts);
        match if_exists {
            IfExists::Replace => format!("CREATE OR REPLACE TABLE {target} ({parts}) COPY GRANTS"),
            IfExists::Keep => format!("CREATE TABLE IF NOT EXISTS {target} ({parts})"),
        }
    }

    /// The constraint that declares the table's key. `None` if it declares none.
    pub(crate) fn key_constraint(&self) -> Option<String> {
        let key = self.table.declared_key();
        if key.is_empty() {
            return None;
        }
        let allows_null = key.iter().any(|&index| self.table.columns[index].nullable);
        let constraint = if allows_null { "UNIQUE" } else { "PRIMARY KEY" };
        let columns = list(key.iter().map(|&index| self.columns[index].clone()));
        Some(format!("{constraint} ({columns})"))
    }

    /// The COMMENT clause of a new column, which is empty except in a staging table. `fill` is the
    /// value that the existing rows get.
    pub(crate) fn new_column_comment(&self, fill: Option<&str>) -> String {
        if self.table.is_staging() { ColumnTag::new(fill).comment_clause() } else { String::new() }
    }

    /// Creates the table that holds a batch's rows. It ends with the session.
    pub(crate) fn create_work_table(&self, name: &str) -> String {
        self.create_numbered_table("TEMPORARY", name)
    }

    /// Creates the table that collects a load's rows. It outlives the session.
    pub(crate) fn create_scratch_table(&self, name: &str) -> String {
        self.create_numbered_table("TRANSIENT", name)
    }

    fn create_numbered_table(&self, lifetime: &str, name: &str) -> String {
        let types = self.work_column_types().enumerate();
        let columns = list(types.map(|(index, column_type)| format!("C{index} {column_type}")));
        format!("CREATE OR REPLACE {lifetime} TABLE {name} ({columns}) DEFAULT_DDL_COLLATION = ''")
    }
}
