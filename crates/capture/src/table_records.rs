//! Builds the trail's [`Tables`] records: for a schema change, for changed settings, and for a
//! release. No I/O.

use piste_connector::{SchemaChange, SchemaChangeKind};
use piste_home::CaptureConfig;
use piste_model::{Error, Result};
use piste_rules::{Mapping, Masks, Place};
use piste_trail::{CaptureState, CapturedTable, Ddl, Definition, Deletion, Pause, Tables};

use crate::define::{Cause, define, followed_table};

/// The parameter that holds the capture's rules.
const RULES_PARAMETER: &str = "map";

/// Adds to the record what one of the source's schema changes does to the trail's tables.
pub(crate) fn record_change(
    config: &CaptureConfig,
    state: &CaptureState,
    change: SchemaChange,
    record: &mut Tables,
) -> Result<()> {
    let SchemaChange { table, statements, change_kind } = change;
    let Some(earlier) = state.tables.get(&table) else { return Ok(()) };
    let name = &earlier.definition.unmapped().name;
    let follows_ddl = config.ddl.has(name);
    let mut cause = Cause { ddl: Ddl { statements, ..Ddl::default() }, ..Cause::default() };
    let now = match change_kind {
        SchemaChangeKind::Altered { now, complete, fills, unlogged } => {
            cause.ddl.complete = complete;
            cause.ddl.fills = fills;
            if follows_ddl {
                cause.needs_reload = unlogged;
            }
            now
        }
        SchemaChangeKind::NeedsReload(reason) => {
            cause.pause = Some(Pause::UntilReloaded);
            cause.needs_reload = Some(reason);
            followed_table(&earlier.definition)
        }
        SchemaChangeKind::Dropped if follows_ddl => {
            tracing::info!("{name} was dropped");
            record.dropped_in_targets.push(Deletion { table, statements: cause.ddl.statements });
            return Ok(());
        }
        SchemaChangeKind::Dropped => {
            cause.pause = Some(Pause::Gone);
            followed_table(&earlier.definition)
        }
    };
    let definition = define(config, Some(earlier), now, cause)?;
    tracing::info!("the schema of {name} has changed");
    for (&other_id, other) in &state.tables {
        // A table that waits for a reload has lost its name to this one, so nothing of it is left.
        let is_displaced = other_id != table
            && other.definition.metadata.pause.is_some()
            && other.definition.table.name == definition.table.name;
        if is_displaced {
            record.dropped_in_targets.push(Deletion { table: other_id, statements: Vec::new() });
        }
    }
    record.defined.push(definition);
    Ok(())
}

/// The record that brings the trail's tables in line with the masks and rules, as far as that needs
/// nothing from the source. It is empty if they are in line already.
pub(crate) fn record_for_settings(config: &CaptureConfig, state: &CaptureState) -> Result<Tables> {
    let rules = config.settings.all(RULES_PARAMETER);
    let recorded_rules = state.parameters.get(RULES_PARAMETER).cloned().unwrap_or_default();
    let recorded_mapping = parse_rules(&recorded_rules)?;
    let rules_have_changed = rules != recorded_rules;
    let mut record = Tables::default();
    for (&id, table) in &state.tables {
        if !is_still_selected(config, &table.definition) {
            tracing::info!("{} is no longer selected", table.definition.unmapped().name);
            record.kept_in_targets.push(id);
        } else if rules_have_changed
            && let Some(definition) = define_for_new_rules(config, table, &recorded_mapping)?
        {
            record.defined.push(definition);
        }
    }
    if rules_have_changed {
        record.parameters.insert(RULES_PARAMETER.to_owned(), rules);
    }
    Ok(record)
}

fn parse_rules(rules: &[String]) -> Result<Mapping> {
    let parsed: Result<_, _> = rules.iter().map(|rule| rule.parse()).collect();
    Ok(Mapping::new(parsed.map_err(Error::config)?, Place::Capture))
}

/// Whether the masks select all that the trail takes of the table.
fn is_still_selected(config: &CaptureConfig, definition: &Definition) -> bool {
    let name = &definition.unmapped().name;
    config.selects(name) && (definition.metadata.schema_only || config.dml.has(name))
}

/// The table's definition under the current rules, if they give it other rows than the old ones.
fn define_for_new_rules(
    config: &CaptureConfig,
    table: &CapturedTable,
    old_mapping: &Mapping,
) -> Result<Option<Definition>> {
    let unmapped = table.definition.unmapped();
    let Some(projection) = config.mapping.project(unmapped)? else { return Ok(None) };
    if let Ok(Some(old_projection)) = old_mapping.project(unmapped)
        && old_projection.gives_same_rows(&projection)
    {
        return Ok(None);
    }
    let mut cause = Cause::default();
    if !table.definition.metadata.schema_only {
        cause.needs_reload = Some("its rules have changed".to_owned());
    }
    if projection.needs_old_rows {
        cause.pause = Some(Pause::UntilReloaded);
    }
    define(config, Some(table), followed_table(&table.definition), cause).map(Some)
}

/// The record that pauses the tables that `piste release` names.
pub(crate) fn record_for_release(
    config: &CaptureConfig,
    state: &CaptureState,
    masks: &Masks,
) -> Result<Tables> {
    let mut record = Tables::default();
    for table in state.tables.values() {
        if masks.matches(&table.definition.unmapped().name) {
            let cause = Cause { pause: Some(Pause::Released), ..Cause::default() };
            record.defined.push(define(
                config,
                Some(table),
                followed_table(&table.definition),
                cause,
            )?);
        }
    }
    Ok(record)
}
