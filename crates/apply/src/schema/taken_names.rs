//! The names in the target that a record cannot give to its tables, because other tables stand at
//! other places in the trail.

use std::collections::HashMap;
use std::ops::Range;

use piste_model::{Result, Seq, SubstituteName, TableId, TableName, TableState};
use piste_trail::RecordKind;

use super::alterations::name_aside;
use super::outdated_names::outdated_names;
use super::plan::{NormalizeName, TablePlan, normalize_table_name};
use crate::context::Context;
use crate::read::batch_reader::BatchReader;

/// A table that has a name in the target, though the record at hand may give that name to another.
pub(super) struct NameHolder {
    pub(super) table: TableId,
    /// Says which table it is, and how to get past it.
    pub(super) explanation: String,
    pub(super) place: HolderPlace,
}

/// Where a table that has a name stands in the trail, compared with the record at hand.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HolderPlace {
    /// It may give up the name when it goes on.
    Behind,
    /// Its own rename has failed.
    Same,
    /// A later record has given it the name.
    Ahead,
}

impl NameHolder {
    pub(super) fn not_renamed(table: TableId, explanation: String) -> Self {
        Self { table, explanation, place: HolderPlace::Same }
    }
}

/// By normalised name: the tables that stand at another place in the trail, or were not renamed.
pub(super) fn taken_names(
    context: &Context<'_>,
    reader: &BatchReader<'_>,
    normalize_name: NormalizeName<'_>,
) -> Result<HashMap<TableName, NameHolder>> {
    let whole = reader.checkpoint_to_store();
    let mut taken = HashMap::new();
    let mut take = |name: &TableName, holder| {
        taken.insert(normalize_table_name(normalize_name, name), holder);
    };
    if reader.is_catching_up() {
        let ahead = context.trail.read_after(&reader.end(), whole.seq)?;
        for route in context.routes.all(ahead.tables()) {
            let id = route.table.id;
            let is_suspended = matches!(whole.state(id), TableState::Suspended(_));
            if !is_suspended && !whole.target_names.contains_key(&id) {
                take(&route.table.name, taken_later_by(id, route.name()));
            }
        }
    }
    for (id, name) in outdated_names(&whole) {
        let explanation = "a table that could not be renamed still has this name".to_owned();
        take(&name, NameHolder::not_renamed(id, explanation));
    }
    for (id, suspension) in whole.suspended() {
        let has_table = whole.target_names.get(&id) != Some(&None);
        if has_table && !reader.catches_up(id) {
            let is_ahead =
                reader.is_catching_up() && suspension.applied_through >= reader.last_read();
            let holder = if is_ahead {
                taken_later_by(id, &suspension.name)
            } else {
                let name = &suspension.name;
                let explanation = if suspension.is_part_of_load() {
                    format!("the table {name} has this name until its load is published")
                } else {
                    format!("the suspended table {name} still has this name")
                };
                NameHolder { table: id, explanation, place: HolderPlace::Behind }
            };
            take(&suspension.target, holder);
        }
    }
    Ok(taken)
}

fn taken_later_by(table: TableId, name: &TableName) -> NameHolder {
    let explanation =
        format!("the table {name} has this name by now. Reload this one to get past that");
    NameHolder { table, explanation, place: HolderPlace::Ahead }
}

/// Other names for those of the record's tables that catch up, and are to get a name that has
/// passed on to another table since. Only a table that keeps its past gets one, as it may skip
/// nothing. Any other gets past the name by its reload or its drop.
pub(super) fn substitute_names(
    context: &Context<'_>,
    reader: &BatchReader<'_>,
    normalize_name: NormalizeName<'_>,
    seq: Seq,
    plans: &[TablePlan<'_>],
) -> Result<Vec<SubstituteName>> {
    let whole = reader.checkpoint_to_store();
    let gets_new_name = |plan: &&TablePlan<'_>| {
        plan.definition.is_some()
            && plan.route.mode.keeps_past()
            && !plan.route.table.has_shard()
            && plan.first_name.as_ref() != Some(&plan.route.table.name)
            && !whole.ddl_steps_done.contains_key(&plan.id())
    };
    let renamed: Vec<_> = plans.iter().filter(gets_new_name).collect();
    if !reader.is_catching_up() || renamed.is_empty() {
        return Ok(Vec::new());
    }
    let normalize = |name: &TableName| normalize_table_name(normalize_name, name);
    let taken = taken_names(context, reader, normalize_name)?;
    let mut substitutes = Vec::new();
    for plan in renamed {
        let name = &plan.route.table.name;
        let wanted = normalize(name);
        let is_held = taken.get(&wanted).is_some_and(|holder| holder.place == HolderPlace::Ahead);
        let is_dropped_later =
            whole.drops.iter().any(|(dropped, at)| *at > seq && normalize(dropped) == wanted);
        // A table that never gives the name up collides with the other, which is an error.
        let is_other = |name: &TableName| normalize(name) != wanted;
        if (is_held || is_dropped_later)
            && gives_up_name(context, plan.id(), seq..whole.seq, is_other)?
        {
            let aside = name_aside(&name.table, plan.id(), seq);
            let substitute = TableName::new(&name.schema, aside);
            substitutes.push(SubstituteName { table: plan.id(), name: name.clone(), substitute });
        }
    }
    Ok(substitutes)
}

/// Whether a record after the first of these numbers, and through the second, drops the table or
/// gives it another name. A still later one may give it the name back.
fn gives_up_name(
    context: &Context<'_>,
    table: TableId,
    records: Range<Seq>,
    is_other: impl Fn(&TableName) -> bool,
) -> Result<bool> {
    let mut reader = context.trail.read_after(&context.trail_end()?, records.start)?;
    while reader.next_through(records.end, |kind| kind == RecordKind::Tables)?.is_some() {
        let route = reader.table(table).and_then(|defined| context.routes.of(defined));
        if route.is_none_or(|route| is_other(&route.table.name)) {
            return Ok(true);
        }
    }
    Ok(false)
}
