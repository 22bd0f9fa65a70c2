//! From a table as the source has it to its definition in the trail. No I/O.
//!
//! A table has three forms, which are most often the same:
//!
//! 1. The *source* form is the table as the source has it now.
//! 2. The *unmapped* form is what targets know of that. For a table outside the DDL masks it is
//!    frozen: see [`crate::drift`].
//! 3. The trail's form is what the capture's rules make of the unmapped one.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_connector::FollowedTable;
use piste_home::CaptureConfig;
use piste_model::{Column, Error, LoadOption, LoadPlan, Result, TableDef, TableName};
use piste_rules::{Mapping, Projection};
use piste_trail::{
    CaptureMetadata, CaptureState, CapturedTable, Ddl, Definition, LoadPhase, Pause,
};

use crate::drift::{differences, freeze, shorten};

/// Why a table needs a reload once another object has taken its name.
pub(crate) const REBUILT: &str = "it was rebuilt";

/// The tables whose changes the source is to give.
pub(crate) fn followed_tables(state: &CaptureState) -> Vec<FollowedTable> {
    let definitions = state.tables.values().map(|table| &table.definition);
    definitions.filter(|definition| definition.has_changes()).map(followed_table).collect()
}

/// What the source needs to know of a table in the trail, to read its changes or its rows.
pub fn followed_table(definition: &Definition) -> FollowedTable {
    FollowedTable {
        table: definition.source().clone(),
        source_state: definition.metadata.source_state.clone(),
        schema_fingerprint: definition.metadata.schema_fingerprint.clone(),
    }
}

/// The names that a table goes by: the one that targets know, and the one that the source has.
pub(crate) fn known_names(definition: &Definition) -> [&TableName; 2] {
    [&definition.unmapped().name, &definition.source().name]
}

/// What turns the source's rows into the trail's, step by step.
pub fn projections(mapping: &Mapping, definition: &Definition) -> Result<Vec<Projection>> {
    let source = definition.source();
    let unmapped = definition.unmapped();
    let kept: Vec<_> =
        unmapped.columns.iter().filter_map(|column| source.counterpart(unmapped, column)).collect();
    let mut steps = vec![Projection::selecting(source.clone(), unmapped.clone(), &kept)];
    if let Some(rules) = mapping.project(unmapped)? {
        steps.push(rules);
    }
    Ok(steps)
}

/// Whether a table has got a name under which it is not replicated. If another has taken its old
/// name, as when tables or schemas are swapped, targets go on with that one.
pub(crate) fn leaves_masks(config: &CaptureConfig, from: &TableName, to: &TableName) -> bool {
    from != to && !config.selects(to)
}

/// One load that serves two. Each apply gets the option that was last asked for it.
pub(crate) fn merge_loads(older: LoadPlan, mut newer: LoadPlan) -> LoadPlan {
    let Some(added) = newer.applies.clone() else { return newer };
    let mut merged = older;
    if let Some(applies) = &mut merged.applies {
        applies.extend(added);
    }
    let newest = std::mem::take(&mut newer.exceptions);
    merged.exceptions.retain(|exception| exception.applies != newer.applies);
    merged.exceptions.push(newer);
    merged.exceptions.extend(newest);
    merged
}

/// Why a table is defined anew.
#[derive(Default)]
pub(crate) struct Cause {
    pub(crate) ddl: Ddl,
    pub(crate) load: Option<LoadPlan>,
    pub(crate) needs_reload: Option<String>,
    pub(crate) pause: Option<Pause>,
    /// Its capture has just been enabled. That ends a pause, and what was missing will be loaded.
    pub(crate) capture_enabled: bool,
    /// The targets have its rows already.
    pub(crate) already_loaded: bool,
}

/// The next version of a table's definition. `earlier` is what the trail has of the table, and
/// `now` is the table as the source has it.
pub(crate) fn define(
    config: &CaptureConfig,
    earlier: Option<&CapturedTable>,
    now: FollowedTable,
    cause: Cause,
) -> Result<Definition> {
    let before = earlier.map(|earlier| &earlier.definition);
    let version = before.map_or(1, |before| before.table.version + 1);
    let source = with_version(&now.table, version);
    let (unmapped, drift) = unmapped_form(config, before, &source, cause.load.as_ref());
    let projection = config.mapping.project(&unmapped)?;
    let table = match (&projection, before) {
        (Some(projection), _) => projection.table.clone(),
        // A table that is renamed out of the rules' reach leaves the trail with the next record.
        (None, Some(before)) => with_version(&before.table, version),
        (None, None) => return Err(Error::config(format!("the rules exclude {}", unmapped.name))),
    };

    let mut ddl = match &projection {
        Some(projection) if !projection.is_plain() => mapped_ddl(&cause.ddl, projection),
        _ => cause.ddl,
    };
    if before.is_some_and(|before| before.metadata.frozen.is_some()) {
        ddl.complete = false;
    }
    let targets_take_ddl = drift.is_empty() && (before.is_some() || ddl.created);

    // Enabling capture starts over with whether the table is paused, and whether it has rows.
    let continued = if cause.capture_enabled { None } else { before };
    let pause = cause.pause.or(continued.and_then(|before| before.metadata.pause));
    let schema_only = match continued {
        Some(before) => before.metadata.schema_only,
        None => !config.dml.has(&source.name),
    };

    let load = if pause.is_none() { next_load(earlier, cause.load) } else { None };
    let load_fixes_targets = load.as_ref().is_some_and(|load| {
        load.is_for_all_with(|option| cause.capture_enabled || option.replaces_rows())
    });
    let needs_reload = if load_fixes_targets {
        None
    } else {
        let outdated =
            || outdated_by_ddl(config, before.filter(|_| !schema_only)?, projection.as_ref()?);
        cause.needs_reload.or_else(|| before?.metadata.needs_reload.clone()).or_else(outdated)
    };
    let was_loaded = before.is_some_and(|before| before.metadata.loaded);

    let metadata = CaptureMetadata {
        source_state: now.source_state,
        schema_fingerprint: now.schema_fingerprint,
        source: (source != table).then(|| source.clone()),
        frozen: (unmapped != source).then_some(unmapped),
        schema_only,
        loaded: was_loaded || cause.already_loaded || load.is_some(),
        needs_reload,
        pause,
        drift,
    };
    Ok(Definition { table, load, ddl: targets_take_ddl.then_some(ddl), metadata })
}

/// Why the targets' rows are wrong, if a rename has brought a column under other rules.
fn outdated_by_ddl(
    config: &CaptureConfig,
    before: &Definition,
    now: &Projection,
) -> Option<String> {
    let was = config.mapping.project(before.unmapped()).ok().flatten()?;
    let is_outdated = |&(index, column): &(usize, &Column)| {
        let old_index = was.table.counterpart(&now.table, column);
        now.outdated_values(index, &was, old_index).is_some()
    };
    let (_, column) = now.table.columns.iter().enumerate().find(is_outdated)?;
    (was.source.object == now.source.object)
        .then(|| format!("other rules now apply to column {}", column.name))
}

fn with_version(table: &TableDef, version: u32) -> Arc<TableDef> {
    Arc::new(TableDef { version, ..table.clone() })
}

/// The table's unmapped form, and how the source's has drifted from that. They are the same if the
/// table is new, if its DDL is followed, or if `load` has every target create it again.
fn unmapped_form(
    config: &CaptureConfig,
    before: Option<&Definition>,
    source: &Arc<TableDef>,
    load: Option<&LoadPlan>,
) -> (Arc<TableDef>, Vec<String>) {
    let is_recreated =
        load.is_some_and(|load| load.is_for_all_with(|option| option == LoadOption::Recreate));
    match before {
        Some(before) if !is_recreated && !config.ddl.has(&before.unmapped().name) => {
            let mut drift = before.metadata.drift.clone();
            drift.extend(differences(before.source(), source));
            shorten(&mut drift);
            (Arc::new(freeze(before, source)), drift)
        }
        _ => (source.clone(), Vec::new()),
    }
}

/// The DDL of a table that rules change. It has no statements, since those may name, and even
/// hold, what the rules keep out of the trail.
fn mapped_ddl(ddl: &Ddl, projection: &Projection) -> Ddl {
    let mut fills = BTreeMap::new();
    for (index, column) in projection.table.columns.iter().enumerate() {
        if let Some(fill) = projection.fill(index, &ddl.fills) {
            fills.insert(column.id, fill);
        }
    }
    Ddl { created: ddl.created, fills, ..Ddl::default() }
}

/// The load that a new definition announces. One that has not ended starts again under the new
/// definition, for the applies that waited for it.
fn next_load(earlier: Option<&CapturedTable>, new: Option<LoadPlan>) -> Option<LoadPlan> {
    let unfinished = match earlier {
        Some(earlier) if earlier.load != LoadPhase::Idle => earlier.definition.load.clone(),
        _ => None,
    };
    match (unfinished, new) {
        (Some(unfinished), Some(new)) => Some(merge_loads(unfinished, new)),
        (unfinished, new) => unfinished.or(new),
    }
}

#[cfg(test)]
mod tests;
