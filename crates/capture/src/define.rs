//! From a table as the source has it to its definition in the trail. No I/O.
//!
//! DDL that is not followed *freezes* a table's shape: what targets know of it. Rules map that.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_connector::{FollowedTable, SchemaChange, SchemaChangeKind};
use piste_home::CaptureConfig;
use piste_model::{Column, Error, Generated, LoadOption, LoadPlan, Result, TableDef, TableName};
use piste_rules::{Mapping, Place, Projection};
use piste_trail::{
    CaptureMetadata, CaptureState, CapturedTable, Ddl, Definition, Deletion, LoadPhase, Pause,
    Tables,
};

/// The tables whose changes the source is to give.
pub(crate) fn followed(state: &CaptureState) -> Vec<FollowedTable> {
    state
        .tables
        .values()
        .map(|table| &table.definition)
        .filter(|d| d.has_changes())
        .map(tracked)
        .collect()
}

pub fn tracked(definition: &Definition) -> FollowedTable {
    let CaptureMetadata { source_state, schema_fingerprint, .. } = definition.metadata.clone();
    FollowedTable { table: definition.source().clone(), source_state, schema_fingerprint }
}

/// What turns the source's rows into the trail's, step by step.
pub fn projections(mapping: &Mapping, definition: &Definition) -> Result<Vec<Projection>> {
    let (source, shape) = (definition.source(), definition.shape());
    let kept: Vec<_> =
        shape.columns.iter().filter_map(|column| source.counterpart(shape, column)).collect();
    let frozen = Projection::selecting(source.clone(), shape.clone(), &kept);
    Ok(std::iter::once(frozen).chain(mapping.project(shape)?).collect())
}

/// Why a table is defined anew.
#[derive(Default)]
pub(crate) struct Cause {
    pub(crate) ddl: Ddl,
    pub(crate) load: Option<LoadPlan>,
    pub(crate) needs_reload: Option<String>,
    pub(crate) pause: Option<Pause>,
    /// The source starts over with it, so what was missing will be loaded.
    pub(crate) adopted: bool,
    /// The targets have its rows already.
    pub(crate) loaded: bool,
}

pub(crate) fn define(
    config: &CaptureConfig,
    earlier: Option<&CapturedTable>,
    now: FollowedTable,
    cause: Cause,
) -> Result<Definition> {
    let before = earlier.map(|earlier| &earlier.definition);
    let version = before.map_or(1, |before| before.table.version + 1);
    let source = Arc::new(TableDef { version, ..TableDef::clone(&now.table) });
    let recreated = cause
        .load
        .as_ref()
        .is_some_and(|plan| plan.option == LoadOption::Recreate && plan.applies.is_none());
    let frozen_from = before.filter(|before| !recreated && !config.ddl.has(&before.shape().name));
    let shape =
        frozen_from.map_or_else(|| source.clone(), |before| Arc::new(freeze(before, &source)));
    let mut drift = frozen_from.map(|before| before.metadata.drift.clone()).unwrap_or_default();
    drift.extend(frozen_from.into_iter().flat_map(|before| differences(before.source(), &source)));

    // A table that is renamed out of the rules' reach leaves the trail with the next record.
    let projection = config.mapping.project(&shape)?;
    let table = projection.as_ref().map(|projection| projection.table.clone());
    let table = table.or_else(|| {
        before.map(|before| Arc::new(TableDef { version, ..TableDef::clone(&before.table) }))
    });
    let table = table.ok_or_else(|| Error::config(format!("the rules exclude {}", shape.name)))?;
    let mut ddl = cause.ddl;
    if let Some(projection) = projection.as_ref().filter(|projection| !projection.is_plain()) {
        // The statements may name, and even hold, what the rules keep out of the trail.
        let fill = |(index, column): (usize, &Column)| {
            Some((column.id, projection.fill(index, &ddl.fills)?))
        };
        ddl = Ddl {
            created: ddl.created,
            fills: table.columns.iter().enumerate().filter_map(fill).collect(),
            ..Ddl::default()
        };
    }
    ddl.complete &= before.is_none_or(|before| before.metadata.frozen.is_none());

    let pause =
        cause.pause.or(before.and_then(|before| before.metadata.pause).filter(|_| !cause.adopted));
    let unfinished = earlier
        .filter(|earlier| earlier.load != LoadPhase::Idle)
        .and_then(|earlier| earlier.definition.load.clone());
    let load = merge_plans(unfinished, cause.load).filter(|_| pause.is_none());
    let mended = load.as_ref().is_some_and(|plan| {
        plan.applies.is_none() && (cause.adopted || plan.option.replaces_rows())
    });
    let metadata = CaptureMetadata {
        source_state: now.source_state,
        schema_fingerprint: now.schema_fingerprint,
        source: (source != table).then(|| source.clone()),
        frozen: (shape != source).then_some(shape),
        schema_only: before
            .filter(|_| !cause.adopted)
            .map_or(!config.dml.has(&source.name), |before| before.metadata.schema_only),
        loaded: cause.loaded
            || load.is_some()
            || before.is_some_and(|before| before.metadata.loaded),
        needs_reload: cause
            .needs_reload
            .or(before.and_then(|before| before.metadata.needs_reload.clone()))
            .filter(|_| !mended),
        pause,
        drift,
    };
    let ddl = (metadata.drift.is_empty() && (before.is_some() || ddl.created)).then_some(ddl);
    Ok(Definition { table, load, ddl, metadata })
}

/// A load that has not ended starts again under the new definition, for those that waited for it.
fn merge_plans(unfinished: Option<LoadPlan>, new: Option<LoadPlan>) -> Option<LoadPlan> {
    match (unfinished, new) {
        (Some(old), Some(new)) => {
            let applies = old.applies.zip(new.applies).map(|(old, new)| [old, new].concat());
            Some(LoadPlan { option: new.option, applies })
        }
        (old, new) => old.or(new),
    }
}

/// The columns that targets know and that are still there, by their old names, and any that the key needs.
fn freeze(before: &Definition, source: &TableDef) -> TableDef {
    let (known, earlier) = (before.shape(), before.source());
    // In a rebuilt table a column is found by the name that it last had in the source.
    let still = known.columns.iter().filter_map(|column| {
        let was = &earlier.columns[earlier.counterpart(known, column)?];
        Some((source.counterpart(earlier, was)?, &column.name))
    });
    let mut kept: Vec<_> = still.collect();
    let new_keys = source.key.iter().filter(|&&key| kept.iter().all(|&(index, _)| index != key));
    kept.extend(new_keys.map(|&key| (key, &source.columns[key].name)).collect::<Vec<_>>());
    TableDef {
        name: known.name.clone(),
        columns: kept
            .iter()
            .map(|&(index, name)| Column { name: name.clone(), ..source.columns[index].clone() })
            .collect(),
        key: source
            .key
            .iter()
            .filter_map(|&key| kept.iter().position(|&(index, _)| index == key))
            .collect(),
        // An expression names columns as the source does, so it holds only while nothing drifts.
        generated: if known == earlier && differences(earlier, source).is_empty() {
            source.generated.clone()
        } else {
            Vec::new()
        },
        ..source.clone()
    }
}

fn differences(old: &TableDef, new: &TableDef) -> Vec<String> {
    let mut found =
        Vec::from_iter((old.name != new.name).then(|| format!("it was renamed to {}", new.name)));
    for column in &old.columns {
        let name = &column.name;
        found.extend(match new.counterpart(old, column).map(|index| &new.columns[index]) {
            None => Some(format!("column {name} was dropped")),
            Some(now) if now.name != *name => {
                Some(format!("column {name} was renamed to {}", now.name))
            }
            Some(now) if now.native != column.native => {
                Some(format!("column {name} is now {}", now.native))
            }
            Some(now) if now.nullable && !column.nullable => {
                Some(format!("column {name} now allows NULL"))
            }
            Some(_) => None,
        });
    }
    let added = new.columns.iter().filter(|column| old.counterpart(new, column).is_none());
    found.extend(added.map(|column| format!("column {} was added", column.name)));
    for was in &old.generated {
        let now = new.generated.iter().find(|now| now.column.name == was.column.name);
        let is_same = |now: &Generated| {
            now.fingerprint == was.fingerprint || now.expression == was.expression
        };
        if !now.is_some_and(is_same) {
            found.push(format!("column {} is no longer computed as it was", was.column.name));
        }
    }
    let key = new.key.iter().map(|&index| old.counterpart(new, &new.columns[index]));
    found.extend(
        (!key.eq(old.key.iter().copied().map(Some))).then(|| "its key was changed".to_owned()),
    );
    found
}

/// Adds what the source's schema change does to the record. `name_is_taken`: the source now has
/// some table of this one's name.
pub(crate) fn record_change(
    config: &CaptureConfig,
    state: &CaptureState,
    change: SchemaChange,
    name_is_taken: bool,
    record: &mut Tables,
) -> Result<()> {
    let Some(earlier) = state.tables.get(&change.table) else { return Ok(()) };
    let (known, statements) = (tracked(&earlier.definition), change.statements);
    let name = &earlier.definition.shape().name;
    let paused = |pause, needs_reload, statements| Cause {
        pause: Some(pause),
        needs_reload,
        ddl: Ddl { statements, ..Ddl::default() },
        ..Cause::default()
    };
    let (now, cause) = match change.change_kind {
        SchemaChangeKind::Altered { now, complete, fills, unlogged } => {
            let needs_reload = unlogged.filter(|_| config.ddl.has(name));
            (
                now,
                Cause {
                    ddl: Ddl { created: false, statements, complete, fills },
                    needs_reload,
                    ..Cause::default()
                },
            )
        }
        SchemaChangeKind::Lost(reason) => {
            (known, paused(Pause::UntilReloaded, Some(reason), statements))
        }
        SchemaChangeKind::Dropped if name_is_taken => {
            (known, paused(Pause::UntilReloaded, Some("it was rebuilt".into()), statements))
        }
        SchemaChangeKind::Dropped if config.ddl.has(name) => {
            tracing::info!("{name} was dropped");
            record.dropped_in_targets.push(Deletion { table: change.table, statements });
            return Ok(());
        }
        SchemaChangeKind::Dropped => (known, paused(Pause::Gone, None, statements)),
    };
    let definition = define(config, Some(earlier), now, cause)?;
    tracing::info!("the schema of {name} has changed");
    // A table that waits for a reload has lost its name to this one, so nothing of it is left.
    let displaced = state.tables.iter().filter(|(id, other)| {
        **id != change.table
            && other.definition.metadata.pause.is_some()
            && other.definition.table.name == definition.table.name
    });
    record
        .dropped_in_targets
        .extend(displaced.map(|(&table, _)| Deletion { table, statements: Vec::new() }));
    record.defined.push(definition);
    Ok(())
}

/// The record that brings the trail's tables in line with the masks and rules, as far as that needs
/// nothing from the source.
pub(crate) fn remap(config: &CaptureConfig, state: &CaptureState) -> Result<Tables> {
    let (mut record, rules) = (Tables::default(), config.settings.all("map"));
    let recorded = state.parameters.get("map").cloned().unwrap_or_default();
    let earlier_rules = recorded
        .iter()
        .map(|rule| rule.parse())
        .collect::<Result<_, _>>()
        .map_err(Error::config)?;
    let earlier_mapping = Mapping::new(earlier_rules, Place::Capture);
    for (&id, table) in &state.tables {
        let shape = table.definition.shape();
        if !config.selects(&shape.name)
            || (!config.dml.has(&shape.name) && !table.definition.metadata.schema_only)
        {
            tracing::info!("{} is no longer selected", shape.name);
            record.kept_in_targets.push(id);
        } else if rules != recorded
            && let Some(now) = config.mapping.project(shape)?
            && earlier_mapping
                .project(shape)
                .ok()
                .flatten()
                .is_none_or(|earlier| !earlier.gives_same_rows(&now))
        {
            let needs_reload = (!table.definition.metadata.schema_only)
                .then(|| "its rules have changed".to_owned());
            let cause = Cause {
                needs_reload,
                pause: now.needs_old_rows.then_some(Pause::UntilReloaded),
                ..Cause::default()
            };
            record.defined.push(define(config, Some(table), tracked(&table.definition), cause)?);
        }
    }
    record.parameters = BTreeMap::from_iter((rules != recorded).then(|| ("map".to_owned(), rules)));
    Ok(record)
}

pub(crate) fn renamed(table: &TableDef, name: &TableName) -> Arc<TableDef> {
    Arc::new(TableDef { name: name.clone(), ..table.clone() })
}

/// Whether a table has moved to a schema in which it is not replicated. If another has taken its
/// name, as when schemas are swapped, targets go on with that one.
pub(crate) fn leaves_schema(config: &CaptureConfig, from: &TableName, to: &TableName) -> bool {
    from.schema != to.schema && !config.selects(to)
}
