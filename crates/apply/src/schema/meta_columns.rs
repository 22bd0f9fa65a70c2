//! Gives a table that exists already the meta columns and the key of its write mode.
//!
//! Each step first looks at the catalogue, so all are safe to repeat.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use piste_connector::{
    Action, Alteration, ExistingTable, Preparer, SchemaEditor, Stamps, Target, TargetDialect,
    Write, not_a_table,
};
use piste_home::ApplyConfig;
use piste_model::{Error, Meta, Result, TableDef, WriteMode};

use super::alterations::is_done;
use super::catalog::describe_table;
use crate::bindings::{bind_table, column_of};
use crate::context::Context;
use crate::transform::route::Route;

/// The name of a column until all rows have their value in it. A column that has its own name may
/// mark past rows, and so is never filled again.
fn unfilled_name(meta: Meta) -> String {
    format!("unfilled{}", meta.default_name())
}

/// The table's column that marks the past rows of another write mode than the route's, if any.
pub fn marker_of_other_past(
    config: &ApplyConfig,
    dialect: &impl TargetDialect,
    route: &Route,
    existing: &ExistingTable,
    old_markers: Option<&BTreeSet<String>>,
) -> Option<String> {
    let mut markers = old_markers.cloned().unwrap_or_default();
    for marker in WriteMode::CHOICES.into_iter().filter_map(WriteMode::marker) {
        markers.extend([marker.default_name(), config.meta_names.of(marker)]);
    }
    let is_written = |name: &str| {
        let name = dialect.normalize_column_name(name);
        route.table.columns.iter().any(|column| dialect.normalize_column_name(&column.name) == name)
    };
    markers
        .into_iter()
        .find(|name| !is_written(name) && column_of(dialect, existing, name).is_some())
}

/// Refuses a table with a column that marks the past rows of another write mode. The route's mode
/// would take those rows for current ones.
pub(super) fn check_no_other_past(
    context: &Context<'_>,
    dialect: &impl TargetDialect,
    route: &Route,
    existing: &ExistingTable,
    old_markers: Option<&BTreeSet<String>>,
) -> Result<()> {
    let marker = marker_of_other_past(context.config, dialect, route, existing, old_markers);
    let Some(marker) = marker else { return Ok(()) };
    Err(Error::config(format!(
        "the target's {} has past rows by its column {marker}, and writemode={} would take them \
         for current ones. Set writemode and metanames back; or rename the target's table to keep \
         those rows, and run {} option=R",
        route.table.name,
        route.mode,
        context.reload_command(route.name())
    )))
}

/// The write that corrects [`Meta::Active`], if the table has that column. Rows that were written
/// under other `metanames` have no value in it, or an outdated one.
pub(super) fn current_flags_write(
    dialect: &impl TargetDialect,
    table: &Arc<TableDef>,
    existing: &ExistingTable,
) -> Result<Option<Write>> {
    if table.meta_column(Meta::Active).is_none() {
        return Ok(None);
    }
    let binding = Arc::new(bind_table(dialect, table, existing.clone())?);
    Ok(Some(Write { binding, action: Action::FlagCurrent }))
}

/// The meta columns that the rows of a former replica get a value in, with that value's text.
pub(super) fn known_stamps<'a>(
    table: &'a TableDef,
    stamps: &'a Stamps,
) -> impl Iterator<Item = (usize, &'a String)> {
    // When an earlier row was written is not known.
    let known =
        table.meta_columns().filter(|(_, meta)| !matches!(meta, Meta::SyncedAt | Meta::InsertedAt));
    known.filter_map(|(index, _)| Some((index, stamps.added.get(&index)?)))
}

/// The DDL for one table.
pub(super) struct MetaColumnsDdl<'a, T: Target, S> {
    pub(super) preparer: &'a Preparer<T>,
    pub(super) schema: &'a S,
    pub(super) table: &'a TableDef,
}

impl<T: Target, S: SchemaEditor + Sync> MetaColumnsDdl<'_, T, S> {
    /// Takes a step unless it is done, and returns the table as it is afterwards.
    async fn take(
        &self,
        table: &TableDef,
        existing: ExistingTable,
        step: Alteration,
    ) -> Result<ExistingTable> {
        if is_done(self.preparer.dialect(), table, &existing, &step) {
            return Ok(existing);
        }
        tracing::info!("changing {}: {}", table.name, step.describe(table));
        self.schema.alter(table, &existing, &step).await?;
        describe_table(self.schema, &table.name).await?.ok_or_else(|| not_a_table(&table.name))
    }

    /// Gives meta columns their new names, or none if one of those is taken. `names` is as in
    /// [`piste_model::Checkpoint::columns_to_rename`].
    pub(super) async fn rename(
        &self,
        mut existing: ExistingTable,
        names: &[(String, String)],
    ) -> Result<ExistingTable> {
        let find = |name: &str| {
            column_of(self.preparer.dialect(), &existing, name).map(|found| &found.name)
        };
        let mut steps = Vec::new();
        let mut matched: Vec<(&String, &String)> = Vec::new();
        for (old, new) in names {
            // Several pairs may stand for one column. The first whose old name exists counts, as a
            // later name may be that of another column, for which the rename was refused.
            let is_matched = matched.iter().any(|&(from, to)| from == old || to == new);
            if is_matched || find(old).is_none() {
                continue;
            }
            matched.push((old, new));
            if find(new).is_none() || find(new) == find(old) {
                steps.push(Alteration::RenameColumn(old.clone(), new.clone()));
            } else if self.table.columns.iter().any(|column| column.name == *new) {
                return Err(Error::config(format!(
                    "metanames: {old} cannot be renamed, since the table has a column {new} too. \
                     Set metanames back, or choose a name that is free"
                )));
            }
        }
        for step in steps {
            existing = self.take(self.table, existing, step).await?;
        }
        Ok(existing)
    }

    /// Whether the table lacks a meta column.
    pub(super) fn lacks_columns(&self, existing: &ExistingTable) -> bool {
        self.table.meta_columns().any(|(index, _)| !self.has_column(existing, index))
    }

    fn has_column(&self, existing: &ExistingTable, index: usize) -> bool {
        column_of(self.preparer.dialect(), existing, &self.table.columns[index].name).is_some()
    }

    /// Makes the table fit its mode. If it was a replica, its rows count as loaded with these stamps.
    pub(super) async fn adapt(
        &self,
        mut existing: ExistingTable,
        stamps: &Stamps,
    ) -> Result<ExistingTable> {
        let table = self.table;
        let marker = table.write_mode.marker().and_then(|marker| table.meta_column(marker));
        let was_replica = marker.is_some_and(|marker| !self.has_column(&existing, marker));
        if was_replica {
            existing = self.loosen(existing).await?;
        }
        // The marker comes last, since it says that all this is done.
        let others = table.meta_columns().filter(|(index, _)| Some(*index) != marker);
        let marker = table.meta_columns().filter(|(index, _)| Some(*index) == marker);
        let fills: BTreeMap<_, _> = known_stamps(table, stamps).filter(|_| was_replica).collect();
        for (index, meta) in others.chain(marker) {
            let fill = fills.get(&index).copied();
            existing = self.add_column(existing, index, meta, fill).await?;
        }
        // An interrupted change to another mode may have left such columns.
        for (meta, _) in Meta::NAMED {
            existing =
                self.take(table, existing, Alteration::DropColumn(unfilled_name(meta))).await?;
        }
        if table.write_mode == WriteMode::History {
            existing = self.take(table, existing, Alteration::AddKey).await?;
        }
        Ok(existing)
    }

    /// Takes away the key and the NOT NULL constraints that past rows would break.
    async fn loosen(&self, mut existing: ExistingTable) -> Result<ExistingTable> {
        let table = self.table;
        if table.write_mode != WriteMode::Soft {
            existing = self.take(table, existing, Alteration::DropKey).await?;
        }
        for column in (0..table.columns.len()).filter(|&index| table.columns[index].nullable) {
            let step = Alteration::SetNullable { column, nullable: true };
            existing = self.take(table, existing, step).await?;
        }
        Ok(existing)
    }

    async fn add_column(
        &self,
        mut existing: ExistingTable,
        index: usize,
        meta: Meta,
        fill: Option<&String>,
    ) -> Result<ExistingTable> {
        if fill.is_none() || self.has_column(&existing, index) {
            // `metacolumns` has left a replica's loaded rows without a value in it.
            let step = Alteration::AddColumn(index, fill.cloned());
            return self.take(self.table, existing, step).await;
        }
        let mut unfilled = self.table.clone();
        let name = std::mem::replace(&mut unfilled.columns[index].name, unfilled_name(meta));
        existing =
            self.take(&unfilled, existing, Alteration::AddColumn(index, fill.cloned())).await?;
        self.take(self.table, existing, Alteration::RenameColumn(unfilled_name(meta), name)).await
    }
}
