//! Pairs the columns of a definition with those of the target's table, and refuses a table that
//! would change the values.

use std::collections::HashMap;
use std::sync::Arc;

use piste_connector::{ExistingTable, TableBinding, TargetColumn, TargetDialect};
use piste_model::{Error, ErrorScope, Result, TableDef, TableId};

/// The column of that name, if the table has it.
pub fn column_of<'a>(
    dialect: &impl TargetDialect,
    existing: &'a ExistingTable,
    name: &str,
) -> Option<&'a TargetColumn> {
    let name = dialect.normalize_column_name(name);
    existing.columns.iter().find(|column| dialect.normalize_catalog_name(&column.name) == name)
}

/// Finds the target's column for each of the definition's, and checks that it can take the values.
pub fn bind_table<D: TargetDialect>(
    dialect: &D,
    table: &Arc<TableDef>,
    existing: ExistingTable,
) -> Result<TableBinding> {
    Error::all(existing.refusal.clone())?;
    let mut by_name = HashMap::new();
    for column in &existing.columns {
        by_name.insert(dialect.normalize_catalog_name(&column.name), column);
    }
    let mut columns = Vec::new();
    for (index, column) in table.columns.iter().enumerate() {
        let found = by_name.get(&dialect.normalize_column_name(&column.name)).copied();
        let found = check_column::<D>(table, index, found).map_err(|problem| {
            let remedy = if table.has_shard() {
                "Alter the table, or change the column with a rule. A reload with option=R \
                 creates it anew only if no other source writes it"
            } else {
                "Alter the table, or reload it with option=R"
            };
            let message = format!(
                "the target's {} cannot take the source's rows: {problem}. {remedy}",
                table.name
            );
            Error::config(message).within(ErrorScope::Table)
        })?;
        columns.push(found.clone());
    }
    Ok(TableBinding { table: table.clone(), existing, columns })
}

/// Refuses a table that the server would round values for. Only an apply that starts to write the
/// table asks, since one that has long done so may never meet such a value.
pub fn check_rounds_nothing<D: TargetDialect>(binding: &TableBinding) -> Result<()> {
    let Some(problem) = rounding::<D>(binding) else { return Ok(()) };
    let name = &binding.table.name;
    let message = format!("the target's {name} cannot take the source's rows: {problem}");
    Err(Error::config(message).within(ErrorScope::Table))
}

/// Which column the server would round values for, if any, and what to do about it.
fn rounding<D: TargetDialect>(binding: &TableBinding) -> Option<String> {
    let table = &binding.table;
    let rounds = |&index: &usize| D::rounds_unseen(table, index, &binding.columns[index]);
    let index = binding.writable_columns().find(rounds)?;
    let found = &binding.columns[index];
    Some(format!(
        "column {} is {}, which would change values that need {}. Alter the table, or reload it \
         with option=R",
        found.name,
        found.sql_type,
        D::column_type(table, index).0
    ))
}

/// The error says why the target's column cannot take the values of the column at `index`.
fn check_column<'a, D: TargetDialect>(
    table: &TableDef,
    index: usize,
    found: Option<&'a TargetColumn>,
) -> Result<&'a TargetColumn, String> {
    let column = &table.columns[index];
    let (needed, created) = D::column_type(table, index);
    let Some(found) = found else {
        return Err(format!("it lacks column {} {needed}", column.name));
    };
    if !found.generated && found.sql_type != needed && !found.suits(column, created) {
        return Err(format!(
            "column {} is {}, which would change values that need {needed}",
            found.name, found.sql_type
        ));
    }
    match D::incompatibility(table, index, found) {
        Some(reason) => Err(format!("column {} {reason}", found.name)),
        None => Ok(found),
    }
}

/// A cache of bindings, by table and version. A table is described again after DDL or a failure.
#[derive(Default)]
pub(crate) struct Bindings(HashMap<(TableId, u32), Result<Arc<TableBinding>>>);

impl Bindings {
    pub(crate) fn has(&self, table: &TableDef) -> bool {
        self.0.contains_key(&(table.id, table.version))
    }

    pub(crate) fn forget(&mut self, table: TableId) {
        self.0.retain(|(id, _), _| *id != table);
    }

    /// Binds the table to what the catalogue has said of it. A failure is kept for [`Self::get`].
    pub(crate) fn insert<D: TargetDialect>(
        &mut self,
        dialect: &D,
        table: &Arc<TableDef>,
        existing: Option<ExistingTable>,
    ) {
        let binding = match existing {
            Some(existing) => bind_table(dialect, table, existing).map(Arc::new),
            None => {
                let name = &table.name;
                let message =
                    format!("the target's {name} does not exist, or this login may not use it");
                Err(Error::config(message).within(ErrorScope::Table))
            }
        };
        if let Ok(binding) = &binding
            && let Some(problem) = rounding::<D>(binding)
        {
            tracing::warn!(
                "the target's {} may round values without an error: {problem}",
                table.name
            );
        }
        self.0.insert((table.id, table.version), binding);
    }

    pub(crate) fn get(&self, table: &TableDef) -> Result<Arc<TableBinding>> {
        match self.0.get(&(table.id, table.version)) {
            Some(binding) => binding.clone(),
            None => Err(Error::internal(format!("{} has not been described", table.name))),
        }
    }
}
