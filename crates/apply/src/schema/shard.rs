//! Definitions and writes that reach only one source's rows in a table that several write. No I/O.

use std::sync::Arc;

use piste_connector::{Action, ExistingTable, TableBinding, TargetDialect, Write};
use piste_model::{Column, Destination, Error, Result, TableDef};

use crate::bindings::column_of;

/// One source's rows in a table of the target.
pub(super) struct Shard<'a, D> {
    pub(super) dialect: &'a D,
    /// With the name that the table has now.
    pub(super) table: &'a TableDef,
    pub(super) existing: &'a ExistingTable,
}

impl<D: TargetDialect> Shard<'_, D> {
    /// Whether the definition has a shard, and the target's table has the columns for that.
    pub(super) fn exists(&self) -> bool {
        let is_there = |(index, _): (usize, &str)| {
            column_of(self.dialect, self.existing, &self.table.columns[index].name).is_some()
        };
        self.table.has_shard() && self.table.shard().all(is_there)
    }

    /// A definition with only the shard's columns, or with none if the target's table lacks those.
    pub(super) fn definition(&self) -> TableDef {
        let mut columns = self.table.columns.clone();
        columns.retain(|column| column.shard.is_some());
        if !self.exists() {
            columns.clear();
        }
        TableDef::new(self.table.id, self.table.name.clone(), columns, Vec::new())
    }

    /// The write that deletes its rows.
    pub(super) fn deletion(&self) -> Result<Write> {
        self.write(self.definition(), Action::Empty(Destination::Table))
    }

    /// The write that gives its rows the value with this text, or NULL, in one column.
    pub(super) fn fill(&self, column: Column, text: Option<String>) -> Result<Write> {
        let mut definition = self.definition();
        let action = Action::Fill(definition.columns.len(), text);
        definition.columns.push(column);
        self.write(definition, action)
    }

    fn write(&self, definition: TableDef, action: Action) -> Result<Write> {
        let found = |column: &Column| {
            let found = column_of(self.dialect, self.existing, &column.name).cloned();
            found.ok_or_else(|| Error::data(format!("column {} is gone", column.name)))
        };
        let columns = definition.columns.iter().map(found).collect::<Result<_>>()?;
        let existing = self.existing.clone();
        let binding = TableBinding { table: Arc::new(definition), existing, columns };
        Ok(Write { binding: Arc::new(binding), action })
    }
}
