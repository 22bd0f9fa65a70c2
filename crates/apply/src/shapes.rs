//! Pairs definitions with the target's tables, and refuses those that would change values.

use std::collections::HashMap;
use std::sync::Arc;

use piste_connector::{TableBinding, Target, TargetSchema};
use piste_model::{Column, Error, ErrorScope, Result, TableDef, TableId, TableName};

use crate::{Context, Route};

pub(crate) fn fold_table(target: &impl Target, name: &TableName) -> TableName {
    TableName::new(target.fold(&name.schema), target.fold(&name.table))
}

/// The column of that name, if the table has it.
pub fn column_of<'a>(
    target: &impl Target,
    existing: &'a TargetSchema,
    name: &str,
) -> Option<&'a piste_connector::TargetColumn> {
    let name = target.fold(name);
    existing.columns.iter().find(|column| target.fold_existing(&column.name) == name)
}

pub fn bind_table<T: Target>(
    target: &T,
    table: &Arc<TableDef>,
    existing: TargetSchema,
) -> Result<TableBinding> {
    let by_name: HashMap<_, _> = existing
        .columns
        .iter()
        .map(|column| (target.fold_existing(&column.name), column))
        .collect();
    let pair = |(index, column): (usize, &Column)| {
        let (own, created) = T::column_type(table, index);
        let &found = by_name
            .get(&target.fold(&column.name))
            .ok_or_else(|| format!("it lacks column {} {own}", column.name))?;
        if !found.generated && found.spelled != own && !found.suits(column, created) {
            return Err(format!(
                "column {} is {}, which would change values that need {own}",
                found.name, found.spelled
            ));
        }
        T::incompatibility(table, index, found)
            .map_or(Ok(found.clone()), |why| Err(format!("column {} {why}", found.name)))
    };
    match table.columns.iter().enumerate().map(pair).collect::<Result<_, String>>() {
        Ok(columns) => Ok(TableBinding { table: table.clone(), existing, columns }),
        Err(problem) => Err(Error::config(format!(
            "the target's {} cannot take the source's rows: {problem}. Alter the table, or reload it with option=R",
            table.name
        ))
        .within(ErrorScope::Table)),
    }
}

/// Refuses tables and columns whose names cannot all be told apart by `fold`.
pub(crate) fn name_collision(fold: impl Fn(&str) -> String, routes: &[Arc<Route>]) -> Result<()> {
    let collision = |what: String| {
        Err(Error::config(format!(
            "{what} would have the same name in the target. Rename or exclude one with a rule or, on Snowflake, set identifiers=preserve"
        )))
    };
    let mut tables = HashMap::new();
    for route in routes {
        if let Some(other) = tables
            .insert((fold(&route.table.name.schema), fold(&route.table.name.table)), route.name())
        {
            return collision(format!("tables {other} and {}", route.name()));
        }
        let mut columns = HashMap::new();
        for name in route.table.columns.iter().map(|column| &column.name) {
            if let Some(other) = columns.insert(fold(name), name) {
                return collision(format!("in {}, columns {other} and {name}", route.name()));
            }
        }
    }
    Ok(())
}

/// Each table is described once, until DDL or a setback.
#[derive(Default)]
pub(crate) struct Shapes(HashMap<(TableId, u32), Result<Arc<TableBinding>>>);

impl Shapes {
    pub(crate) fn lacks(&self, table: &TableDef) -> bool {
        !self.0.contains_key(&(table.id, table.version))
    }

    pub(crate) fn forget(&mut self, table: TableId) {
        self.0.retain(|(id, _), _| *id != table);
    }

    /// No commit may be running.
    pub(crate) async fn learn<T: Target>(
        &mut self,
        target: &T,
        tables: &[&Arc<TableDef>],
    ) -> Result<()> {
        let tables: Vec<_> = tables.iter().filter(|table| self.lacks(table)).collect();
        let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
        for (table, existing) in tables.iter().zip(target.describe(&names).await?) {
            let missing = || {
                Error::config(format!(
                    "the target's {} does not exist, or this login may not use it",
                    table.name
                ))
                .within(ErrorScope::Table)
            };
            let shape = existing
                .ok_or_else(missing)
                .and_then(|existing| bind_table(target, table, existing));
            self.0.insert((table.id, table.version), shape.map(Arc::new));
        }
        Ok(())
    }

    pub(crate) fn get(&self, table: &TableDef) -> Result<Arc<TableBinding>> {
        let shape = self.0.get(&(table.id, table.version)).cloned();
        shape.unwrap_or_else(|| {
            Err(Error::transient(format!("{} has not been described", table.name)))
        })
    }
}

impl Context<'_> {
    /// The tables that the trail defines now.
    pub(crate) fn latest(&self) -> Result<piste_trail::CaptureState> {
        let end = self.trail.end()?.ok_or_else(|| Error::data("the trail was removed"))?;
        Ok(self.trail.state(&end)?)
    }
}
