//! Compares the source's tables with the trail's, the masks and the operator's requests, and
//! decides what has to change. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use piste_connector::{
    CatalogFinding, FollowedTable, ListedTable, SchemaChange, SchemaChangeKind, TableToCapture,
    reload_command,
};
use piste_home::{CaptureConfig, Request, Selection};
use piste_model::{Error, LoadOption, LoadPlan, OpaqueJson, Position, Result, TableDef, TableId};
use piste_rules::Masks;
use piste_trail::{CaptureState, Definition, Pause};
use uuid::Uuid;

use crate::define::{REBUILT, followed_table, known_names, leaves_masks, merge_loads};
use crate::reloads::Reloads;

/// The parameters that select tables. The trail records them, to tell when they have changed.
const MASK_PARAMETERS: [&str; 4] = ["dmlinclude", "dmlexclude", "ddlinclude", "ddlexclude"];

/// What has to change for the trail's tables to be in line with the source's.
#[derive(Default)]
pub(crate) struct Plan {
    /// Schema changes that the change stream has not reported.
    pub(crate) changes: Vec<SchemaChange>,
    pub(crate) to_enable: Vec<TableToEnable>,
    /// Loads for only some applies. The others go on, so the source must leave no gap.
    pub(crate) loads_for_some_applies: Vec<(TableId, LoadPlan)>,
    /// New source states of tables whose definitions stay as they are.
    pub(crate) source_states: BTreeMap<TableId, OpaqueJson>,
    /// The reload requests that this plan carries out.
    pub(crate) requests: Vec<Uuid>,
    /// The mask parameters whose values differ from those in the trail.
    pub(crate) changed_masks: BTreeMap<String, Vec<String>>,
    pub(crate) notices: Vec<String>,
}

/// A table whose capture is to be enabled: for the first time, or to start over with it.
pub(crate) struct TableToEnable {
    pub(crate) table: TableToCapture,
    pub(crate) schema_fingerprint: String,
    pub(crate) load: Option<LoadPlan>,
    pub(crate) reason: EnableReason,
}

/// Why a table's capture is to be enabled.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum EnableReason {
    /// The masks select it, or its first load, and the trail is not up to date with that.
    Selected,
    /// It was created while the DDL masks selected it.
    Created,
    /// An operator has requested its load.
    Requested,
    /// It reloads by itself, for this reason.
    AutoReload(String),
}

/// The tables that a capture with an empty trail would follow.
pub fn first_tables_to_capture(
    config: &CaptureConfig,
    listing: &[ListedTable],
) -> Result<Vec<TableToCapture>> {
    let plan = Plan::new(config, &CaptureState::default(), listing, &[])?;
    Ok(plan.to_enable.into_iter().map(|new| new.table).collect())
}

impl Plan {
    /// Plans for each of the trail's tables, and then for the selected tables that are left.
    pub(crate) fn new(
        config: &CaptureConfig,
        state: &CaptureState,
        listing: &[ListedTable],
        requests: &[Request],
    ) -> Result<Self> {
        let reloads = Reloads::new(state, requests)?;
        let plan = Self {
            requests: reloads.request_ids(),
            changed_masks: changed_masks(config, state),
            ..Self::default()
        };
        let mut planner = TablePlanner { config, state, reloads, plan };
        let claimed_objects = planner.plan_known_tables(listing);
        let recorded_masks = RecordedMasks::of(state)?;
        let mut id = state.last_table_id;
        for listed in listing {
            if !claimed_objects.contains(&listed.object) && config.selects(&listed.name) {
                id += 1;
                planner.plan_unknown_table(id, listed, &recorded_masks);
            }
        }
        Ok(planner.plan)
    }

    /// Whether there is nothing to execute. Partial loads come only with requests.
    pub(crate) fn is_empty(&self) -> bool {
        self.changes.is_empty()
            && self.to_enable.is_empty()
            && self.source_states.is_empty()
            && self.requests.is_empty()
            && self.changed_masks.is_empty()
    }

    /// Has the tables take their changes from this position on, in place of a load.
    pub(crate) fn start_at(&mut self, position: &Position) {
        for new in &mut self.to_enable {
            new.table.since = Some(position.clone());
            new.load = None;
        }
    }

    /// Whether every followed table is reloaded or dropped. Then none needs the changes since the
    /// trail's position, and reading may start from now.
    pub(crate) fn replaces_all(&self, state: &CaptureState) -> bool {
        let mut followed = state.tables.iter().filter(|(_, table)| table.definition.has_changes());
        followed.all(|(&id, _)| self.replaces_rows_of(id) || self.drops(id))
    }

    fn replaces_rows_of(&self, table: TableId) -> bool {
        self.to_enable.iter().any(|new| {
            let replaces_rows = new
                .load
                .as_ref()
                .is_some_and(|load| load.is_for_all_with(LoadOption::replaces_rows));
            new.table.id == table && replaces_rows
        })
    }

    fn drops(&self, table: TableId) -> bool {
        self.changes.iter().any(|change| {
            change.table == table && matches!(change.change_kind, SchemaChangeKind::Dropped)
        })
    }
}

fn changed_masks(config: &CaptureConfig, state: &CaptureState) -> BTreeMap<String, Vec<String>> {
    let mut changed = BTreeMap::new();
    for name in MASK_PARAMETERS {
        let values = match config.settings.get(name) {
            Some(masks) => vec![masks.to_owned()],
            None => Vec::new(),
        };
        if state.parameters.get(name) != Some(&values) {
            changed.insert(name.to_owned(), values);
        }
    }
    changed
}

/// The masks that the trail's tables were last brought in line with. A new trail's select nothing.
struct RecordedMasks {
    dml: Selection,
    ddl: Selection,
}

impl RecordedMasks {
    fn of(state: &CaptureState) -> Result<Self> {
        let masks = |name: &str| -> Result<Masks> {
            let text = state.parameters.get(name).map(|values| values.concat());
            text.unwrap_or_default().parse().map_err(Error::config)
        };
        Ok(Self {
            dml: Selection { include: masks("dmlinclude")?, exclude: masks("dmlexclude")? },
            ddl: Selection { include: masks("ddlinclude")?, exclude: masks("ddlexclude")? },
        })
    }
}

/// Builds a [`Plan`], table by table.
struct TablePlanner<'a> {
    config: &'a CaptureConfig,
    state: &'a CaptureState,
    reloads: Reloads,
    plan: Plan,
}

impl TablePlanner<'_> {
    /// Plans for each of the trail's tables. Returns the objects that they have or go on with.
    fn plan_known_tables(&mut self, listing: &[ListedTable]) -> HashSet<i64> {
        let definitions = || self.state.tables.values().map(|table| &table.definition);
        let mut matched_objects: HashSet<_> =
            definitions().map(|known| known.source().object).collect();
        let by_object: HashMap<_, _> =
            listing.iter().map(|listed| (listed.object, listed)).collect();
        let unclaimed = listing.iter().filter(|listed| !matched_objects.contains(&listed.object));
        let unclaimed_by_name: HashMap<_, _> =
            unclaimed.map(|listed| (&listed.name, listed)).collect();
        for definition in definitions() {
            let same_object = by_object.get(&definition.source().object).copied();
            let names = known_names(definition);
            let same_name = names.iter().find_map(|name| unclaimed_by_name.get(name)).copied();
            if let Some(object) = self.plan_known_table(definition, same_object, same_name) {
                matched_objects.insert(object);
            }
        }
        matched_objects
    }

    /// Plans for one of the trail's tables, and returns the object that it goes on with.
    /// `same_object` is the table itself, and `same_name` an unknown one that has its name.
    fn plan_known_table(
        &mut self,
        definition: &Definition,
        same_object: Option<&ListedTable>,
        same_name: Option<&ListedTable>,
    ) -> Option<i64> {
        let id = definition.table.id;
        let pause = definition.metadata.pause;
        let requested = self.reloads.load_for(&known_names(definition));
        // A paused table has missed changes, so every apply needs its load.
        let reloads_for_all =
            requested.as_ref().is_some_and(|load| load.applies.is_none() || pause.is_some());
        let has_left_masks = same_object
            .is_some_and(|same| leaves_masks(self.config, &definition.unmapped().name, &same.name));
        let goes_by_name = reloads_for_all || has_left_masks || pause.is_some();
        let listed =
            if goes_by_name { same_name.or(same_object) } else { same_object.or(same_name) };
        let Some(listed) = listed else {
            if pause != Some(Pause::Gone) {
                self.add_change(id, SchemaChangeKind::Dropped);
            }
            return None;
        };
        if definition.metadata.schema_only {
            self.plan_schema_only_table(definition, listed);
        } else if reloads_for_all {
            self.enable(id, listed, requested, EnableReason::Requested);
        } else if pause == Some(Pause::Released) {
            // The user's migration is under way.
        } else {
            self.plan_table_with_rows(definition, listed, requested);
        }
        Some(listed.object)
    }

    /// A table whose DDL alone is captured is defined anew whenever anything about it has changed.
    fn plan_schema_only_table(&mut self, definition: &Definition, listed: &ListedTable) {
        let is_stale = unlogged_change(definition, listed).is_some()
            || definition.metadata.needs_reload.is_some();
        let is_renamed = listed.name != definition.source().name;
        let rows_are_selected = self.config.dml.has(&definition.unmapped().name);
        if is_stale || is_renamed || rows_are_selected {
            let load = self.first_load(definition);
            self.enable(definition.table.id, listed, load, EnableReason::Selected);
        }
    }

    /// Plans for a table whose rows are replicated. `load_for_some_applies` is requested for some applies.
    fn plan_table_with_rows(
        &mut self,
        definition: &Definition,
        listed: &ListedTable,
        load_for_some_applies: Option<LoadPlan>,
    ) {
        let id = definition.table.id;
        let metadata = &definition.metadata;
        let unlogged = unlogged_change(definition, listed);
        let limit = self.config.auto_reload_rows;
        let may_auto_reload = limit > 0 && listed.rows <= limit;
        if may_auto_reload && let Some(reason) = metadata.needs_reload.as_deref().or(unlogged) {
            let reason = EnableReason::AutoReload(reason.to_owned());
            self.enable(id, listed, Some(LoadPlan::implicit_reload()), reason);
            return;
        }
        if let Some(reason) = unlogged
            && metadata.pause != Some(Pause::UntilReloaded)
        {
            self.add_change(id, SchemaChangeKind::NeedsReload(reason.to_owned()));
            return;
        }
        let source = definition.source();
        let is_renamed = listed.object == source.object && listed.name != source.name;
        if is_renamed {
            self.add_change(id, rename(definition, listed));
        } else if metadata.pause.is_none() {
            if let Some(load) = self.first_load(definition) {
                self.enable(id, listed, Some(load), EnableReason::Selected);
                return;
            }
            if let CatalogFinding::SourceStateChanged(source_state) = &listed.finding {
                self.plan.source_states.insert(id, source_state.clone());
            }
        }
        if let Some(load) = load_for_some_applies {
            self.plan.loads_for_some_applies.push((id, load));
        }
    }

    /// The load that `loadinclude` asks for, unless the table has had one.
    fn first_load(&self, definition: &Definition) -> Option<LoadPlan> {
        if definition.metadata.loaded {
            return None;
        }
        self.config.load_option(&definition.unmapped().name).map(LoadPlan::for_all)
    }

    /// Plans for a table that the masks select and the trail does not have.
    fn plan_unknown_table(&mut self, id: TableId, listed: &ListedTable, recorded: &RecordedMasks) {
        let config = self.config;
        let name = &listed.name;
        let dml_has_widened = config.dml.has(name) && !recorded.dml.has(name);
        let ddl_has_widened = config.ddl.has(name) && !recorded.ddl.has(name);
        // If the masks would have selected it before, it was created since.
        let is_created = recorded.dml.has(name) || !(dml_has_widened || ddl_has_widened);
        if let Some(load) = self.reloads.load_for(&[name]) {
            self.enable(id, listed, Some(load), EnableReason::Requested);
        } else if !is_created {
            let load = config.load_option(name).map(LoadPlan::for_all);
            self.enable(id, listed, load, EnableReason::Selected);
        } else if config.ddl.has(name) {
            let load = LoadPlan::for_all(LoadOption::Unstated);
            self.enable(id, listed, Some(load), EnableReason::Created);
        } else {
            let reload = reload_command(config.id, Some(name));
            self.plan.notices.push(format!(
                "{name} is new and outside the DDL masks, so it is not replicated. \
                 To add it, run {reload}"
            ));
        }
    }

    /// Plans to enable a table's capture. It is loaded, for every apply, only if its rows are
    /// replicated.
    fn enable(
        &mut self,
        id: TableId,
        listed: &ListedTable,
        load: Option<LoadPlan>,
        reason: EnableReason,
    ) {
        let known = self.state.tables.get(&id);
        let replicated_rows = known.is_some_and(|table| !table.definition.metadata.schema_only);
        let replicates_rows = replicated_rows || self.config.dml.has(&listed.name);
        let load = match load {
            // An option that erases rows, and was chosen for one apply, was not chosen for the others.
            Some(load) if replicates_rows && load.option.replaces_rows() => {
                Some(merge_loads(LoadPlan::implicit_reload(), load))
            }
            Some(load) if replicates_rows => Some(LoadPlan { applies: None, ..load }),
            _ => None,
        };
        let table = TableToCapture {
            id,
            name: listed.name.clone(),
            object: listed.object,
            needs_old_rows: false,
            since: None,
        };
        let schema_fingerprint = listed.schema_fingerprint.clone();
        self.plan.to_enable.push(TableToEnable { table, schema_fingerprint, load, reason });
    }

    fn add_change(&mut self, table: TableId, change_kind: SchemaChangeKind) {
        self.plan.changes.push(SchemaChange { table, statements: Vec::new(), change_kind });
    }
}

/// Why the table may have changed in ways that the change stream has not shown.
fn unlogged_change<'a>(definition: &Definition, listed: &'a ListedTable) -> Option<&'a str> {
    if listed.object != definition.source().object {
        return Some(REBUILT);
    }
    if let CatalogFinding::NeedsReload(reason) = &listed.finding {
        return Some(reason);
    }
    let recorded = definition.metadata.schema_fingerprint.as_ref();
    let is_redefined = recorded.is_some_and(|recorded| *recorded != listed.schema_fingerprint);
    is_redefined.then_some("its definition changed at an unknown place")
}

/// The schema change that gives the table its listed name, and changes nothing else.
fn rename(definition: &Definition, listed: &ListedTable) -> SchemaChangeKind {
    let table = TableDef { name: listed.name.clone(), ..TableDef::clone(definition.source()) };
    let now = FollowedTable { table: Arc::new(table), ..followed_table(definition) };
    SchemaChangeKind::Altered { now, complete: false, fills: BTreeMap::new(), unlogged: None }
}

#[cfg(test)]
mod tests;
