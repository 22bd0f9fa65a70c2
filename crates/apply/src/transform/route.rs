//! How one version of one of the trail's tables gets to the target.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{
    Error, LogicalType, Meta, Result, Role, Rows, RowsBuilder, SubstituteName, TableDef, TableName,
    WriteMode,
};
use piste_rules::{Filter, Projection, RowSubset};

/// A table of the trail, with the rules that map it and the table that it becomes in the target.
#[derive(Debug)]
pub struct Route {
    /// The table after the rules. It still has the inputs of formulas.
    pub projection: Projection,
    pub mode: WriteMode,
    /// The table as the target stores it.
    pub table: Arc<TableDef>,
    /// The same table as a replica would have it, without the columns that a write mode adds.
    pub replica_table: Arc<TableDef>,
    /// The indices of the projection's columns that are stored.
    pub stored: Vec<usize>,
    pub filters: Vec<Filter>,
    /// The table has only the rows that are in all of these.
    pub subsets: Vec<RowSubset>,
    /// It is in `mergetables`, so its inserts are upserts.
    pub upserts: bool,
    /// Why the settings cannot be used for this table, if they cannot. Of the other fields, only
    /// the names and the mode then hold.
    pub(crate) settings_error: Option<Error>,
}

impl Route {
    /// Its name in the trail, which masks and commands use.
    pub fn name(&self) -> &TableName {
        &self.projection.source.name
    }

    /// The same route, under the substitute for its name in the target if it has one.
    pub(super) fn with_substitute(self, substitutes: &[SubstituteName]) -> Self {
        let is_own = |it: &&SubstituteName| it.table == self.table.id && it.name == self.table.name;
        match substitutes.iter().find(is_own) {
            Some(own) => self.with_target_name(&own.substitute),
            None => self,
        }
    }

    pub(super) fn with_target_name(mut self, name: &TableName) -> Self {
        for table in [&mut self.table, &mut self.replica_table] {
            Arc::make_mut(table).name = name.clone();
        }
        self
    }

    /// Fails if the apply's settings cannot be used for this table.
    pub fn check_fit(&self) -> Result<()> {
        Error::all(self.settings_error.clone())
    }

    /// The name of each of its meta columns.
    pub(crate) fn meta_names(&self) -> BTreeMap<Meta, String> {
        let table = &self.table;
        table
            .meta_columns()
            .map(|(index, meta)| (meta, table.columns[index].name.clone()))
            .collect()
    }

    pub(crate) fn has_formulas(&self) -> bool {
        self.table.columns.iter().any(|column| matches!(column.role, Role::Formula(_)))
    }

    /// The condition of its subsets, if it has any.
    pub(crate) fn subset_condition(&self) -> Option<String> {
        // The line break ends a comment that a condition may close with.
        let enclosed = self.subsets.iter().map(|subset| format!("({}\n)", subset.condition));
        let enclosed: Vec<_> = enclosed.collect();
        (!enclosed.is_empty()).then(|| enclosed.join(" AND "))
    }

    /// Whether the rows of both can be told apart, should they go into one table.
    pub(crate) fn has_other_shard_than(&self, other: &Self) -> bool {
        self.mode == other.mode && self.has_other_constants_than(other)
    }

    /// Whether both have constants in the same key columns, and not the same ones.
    pub(crate) fn has_other_constants_than(&self, other: &Self) -> bool {
        let (own, others) = (self.shard_values(), other.shard_values());
        own.keys().eq(others.keys()) && own != others
    }

    /// The shard's values by column, in one spelling for all that a target may take for equal.
    fn shard_values(&self) -> BTreeMap<String, String> {
        let table = &self.replica_table;
        let row = self.truncation_row();
        let named = |(index, given): (usize, &str)| {
            let column = &table.columns[index];
            let text = row.text(column.logical, 0, index).unwrap_or_else(|| given.to_owned());
            let text = match column.logical {
                LogicalType::Decimal { scale: 1.., .. } => {
                    text.trim_end_matches('0').trim_end_matches('.')
                }
                _ => text.trim_end(),
            };
            (column.name.to_lowercase(), text.to_lowercase())
        };
        table.shard().map(named).collect()
    }

    /// The name of the column that tells past rows from current ones, if its mode has one.
    pub(crate) fn marker_name(&self) -> Option<String> {
        self.meta_names().remove(&self.mode.marker()?)
    }

    /// The one row of a truncation, which has no value but those of the shard.
    pub(crate) fn truncation_row(&self) -> Rows {
        let columns = &self.replica_table.columns;
        let mut row = RowsBuilder::new(columns);
        row.push_texts(columns.iter().map(|column| column.shard.as_deref()));
        row.finish()
    }

    /// Drops the columns that were only the inputs of formulas.
    pub(crate) fn keep_stored(&self, rows: &mut Rows) {
        if self.stored.len() < self.projection.table.columns.len() {
            *rows = rows.select(&self.stored);
        }
    }

    /// Whether the target has to evaluate SQL on its changes before they can be netted.
    pub(crate) fn needs_lookups(&self) -> bool {
        self.has_formulas() || !self.filters.is_empty() || !self.subsets.is_empty()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use piste_model::{Column, LogicalType, TableId};
    use piste_rules::{Mapping, Place};

    use super::*;

    /// A table `s.name` with the key `id` and the column `v`.
    pub(crate) fn table(id: TableId, name: &str) -> TableDef {
        let key = Column::new(1, "id", LogicalType::Int64, "bigint", false);
        let value = Column::new(2, "v", LogicalType::TEXT, "text", true);
        TableDef::new(id, TableName::new("s", name), vec![key, value], vec![0])
    }

    /// The route of [`table`] under no rule.
    pub(crate) fn route(id: TableId, name: &str) -> Arc<Route> {
        let table = Arc::new(table(id, name));
        let projection = Mapping::new(Vec::new(), Place::Apply("postgres".into()))
            .project(&table)
            .unwrap()
            .unwrap();
        Arc::new(Route {
            mode: WriteMode::Replica,
            projection,
            table: table.clone(),
            replica_table: table,
            stored: vec![0, 1],
            filters: Vec::new(),
            subsets: Vec::new(),
            upserts: false,
            settings_error: None,
        })
    }
}
