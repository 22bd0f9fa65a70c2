//! Snowflake's pieces of the SQL for tables that keep their past.

use piste_connector::ModeSql;
use piste_model::{LogicalType, TableDef};

use super::TableSql;
use crate::sql::{all_of, literal};

impl ModeSql for TableSql<'_> {
    fn definition(&self) -> &TableDef {
        self.table
    }

    fn target_rows(&self) -> String {
        format!("{} AS T", self.target)
    }

    fn quoted_column(&self, column: usize) -> String {
        self.columns[column].clone()
    }

    fn incoming_value(&self, column: usize) -> String {
        format!("S.C{column}")
    }

    fn constant(&self, column: usize, text: Option<&str>) -> String {
        text.map_or("NULL".to_owned(), |text| self.column_type(column).cast(&literal(text)))
    }

    fn inserted_columns(&self) -> Vec<usize> {
        (0..self.columns.len()).collect()
    }

    fn has_same_key(&self) -> String {
        self.columns_equal(&self.table.key, self.table.key.iter().copied())
    }

    fn has_same_values(&self, columns: &[usize]) -> String {
        let mut conditions = Vec::new();
        for &index in columns {
            let name = &self.columns[index];
            let same_as = |cast| format!("T.{name}{cast} IS NOT DISTINCT FROM S.C{index}{cast}");
            conditions.push(same_as(""));
            // Equal instants are the same value only if their local times are equal too.
            if matches!(self.table.columns[index].logical, LogicalType::TimestampOffset { .. }) {
                conditions.push(same_as("::TIMESTAMP_NTZ(9)"));
            }
        }
        all_of(conditions)
    }

    fn update_rows(&self, assignments: &str, incoming: Option<&str>, condition: &str) -> String {
        let from = incoming.map_or(String::new(), |incoming| format!(" FROM {incoming}"));
        format!("UPDATE {} SET {assignments}{from} WHERE {condition}", self.target_rows())
    }

    fn insert_rows(&self, query: &str) -> Vec<String> {
        vec![self.insert_target().insert(query)]
    }
}
