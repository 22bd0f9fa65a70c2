//! Compares the source's tables with the trail's, the masks and the operator's requests. No I/O.

use std::collections::{BTreeMap, HashMap, HashSet};

use piste_connector::{
    Audit, FollowedTable, ListedTable, SchemaChange, SchemaChangeKind, TableToCapture,
};
use piste_home::{CaptureConfig, Request, RequestKind, Selection};
use piste_model::{Error, LoadOption, LoadPlan, Result, TableId, TableName};
use piste_rules::Masks;
use piste_trail::{CaptureState, CapturedTable, Pause};
use uuid::Uuid;

use crate::define::{leaves_schema, renamed, tracked};

const MASKS: [&str; 4] = ["dmlinclude", "dmlexclude", "ddlinclude", "ddlexclude"];

/// A table that the source starts, or starts over, to follow.
pub(crate) struct Intake {
    pub(crate) adoption: TableToCapture,
    pub(crate) schema_fingerprint: String,
    pub(crate) load: Option<LoadPlan>,
    pub(crate) created: bool,
    /// An operator has asked for its load.
    pub(crate) requested: bool,
    /// Why it reloads by itself.
    pub(crate) reason: Option<String>,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(crate) changes: Vec<SchemaChange>,
    pub(crate) intakes: Vec<Intake>,
    /// Loads for some applies. The others go on, so the source must leave no gap.
    pub(crate) loads: Vec<(TableId, LoadPlan)>,
    pub(crate) source_states: BTreeMap<TableId, serde_json::Value>,
    pub(crate) requests: Vec<Uuid>,
    /// The masks, if the trail knows others.
    pub(crate) parameters: BTreeMap<String, Vec<String>>,
    pub(crate) notices: Vec<String>,
}

/// What a capture with an empty trail would follow.
pub fn first_tables_to_capture(
    config: &CaptureConfig,
    listing: &[ListedTable],
) -> Result<Vec<TableToCapture>> {
    let plan = Plan::new(config, &CaptureState::default(), listing, &[])?;
    Ok(plan.intakes.into_iter().map(|intake| intake.adoption).collect())
}

/// The tables that are followed, that the source still has by their names, and whose rows the
/// requests do not replace for every apply.
pub(crate) fn not_reloaded(
    state: &CaptureState,
    is_present: impl Fn(&TableName) -> bool,
    requests: &[Request],
) -> Result<Vec<TableName>> {
    let reloads = Reloads::new(state, requests)?;
    let mut left_out = Vec::new();
    for definition in state.tables.values().map(|table| &table.definition) {
        let names = [&definition.shape().name, &definition.source().name];
        let replaced = reloads
            .plan_for(&names)
            .is_some_and(|plan| plan.applies.is_none() && plan.option.replaces_rows());
        if definition.has_changes() && !replaced && names.iter().any(|name| is_present(name)) {
            left_out.push(definition.shape().name.clone());
        }
    }
    Ok(left_out)
}

/// The reloads that operators have asked for and the trail has not carried out, oldest first.
struct Reloads(Vec<(Uuid, Masks, LoadPlan)>);

impl Reloads {
    fn new(state: &CaptureState, requests: &[Request]) -> Result<Self> {
        let mut reloads = Vec::new();
        for request in requests.iter().filter(|request| !state.requests.contains(&request.id)) {
            if let RequestKind::Reload { tables, option, apply } = &request.action {
                let load = LoadPlan { option: *option, applies: apply.map(|apply| vec![apply]) };
                reloads.push((request.id, tables.parse().map_err(Error::config)?, load));
            }
        }
        Ok(Self(reloads))
    }

    /// The last request's option, for all the applies that any request names.
    fn plan_for(&self, names: &[&TableName]) -> Option<LoadPlan> {
        let matching =
            self.0.iter().filter(|(_, masks, _)| names.iter().any(|name| masks.matches(name)));
        matching.map(|(.., plan)| plan.clone()).reduce(|old, new| LoadPlan {
            applies: old.applies.zip(new.applies).map(|(a, b)| [a, b].concat()),
            ..new
        })
    }
}

impl Plan {
    pub(crate) fn is_empty(&self) -> bool {
        self.changes.is_empty()
            && self.intakes.is_empty()
            && self.source_states.is_empty()
            && self.requests.is_empty()
            && self.parameters.is_empty()
    }

    /// No table needs the changes since the trail's position, so reading may start from now.
    pub(crate) fn replaces_all(&self, state: &CaptureState) -> bool {
        let replaced = |id| {
            self.intakes.iter().any(|i| {
                i.adoption.id == id
                    && i.load.as_ref().is_some_and(|plan| plan.option.replaces_rows())
            })
        };
        let dropped = |id| {
            self.changes.iter().any(|change| {
                change.table == id && matches!(change.change_kind, SchemaChangeKind::Dropped)
            })
        };
        state
            .tables
            .iter()
            .all(|(&id, table)| !table.definition.has_changes() || replaced(id) || dropped(id))
    }

    pub(crate) fn new(
        config: &CaptureConfig,
        state: &CaptureState,
        listing: &[ListedTable],
        requests: &[Request],
    ) -> Result<Self> {
        let reloads = Reloads::new(state, requests)?;
        let requests = reloads.0.iter().map(|(id, ..)| *id).collect();
        let mut planner =
            Planner { config, state, reloads, plan: Self { requests, ..Self::default() } };
        let by_object: HashMap<_, _> =
            listing.iter().map(|listed| (listed.object, listed)).collect();
        let mut claimed: HashSet<_> =
            state.tables.values().map(|table| table.definition.source().object).collect();
        let unclaimed = listing.iter().filter(|listed| !claimed.contains(&listed.object));
        let by_name: HashMap<_, _> = unclaimed.map(|listed| (&listed.name, listed)).collect();
        for table in state.tables.values() {
            let same = by_object.get(&table.definition.source().object).copied();
            let names = [&table.definition.shape().name, &table.definition.source().name];
            let namesake = names.iter().find_map(|name| by_name.get(name)).copied();
            claimed.extend(planner.known(table, same, namesake));
        }
        let earlier = planner.earlier_masks()?;
        let mut id = state.last_table_id;
        for listed in listing
            .iter()
            .filter(|listed| !claimed.contains(&listed.object) && config.selects(&listed.name))
        {
            id += 1;
            planner.unknown(id, listed, &earlier);
        }
        let now = MASKS.map(|name| {
            (name.to_owned(), Vec::from_iter(config.settings.get(name).map(str::to_owned)))
        });
        planner.plan.parameters = now
            .into_iter()
            .filter(|(name, masks)| state.parameters.get(name) != Some(masks))
            .collect();
        Ok(planner.plan)
    }
}

struct Planner<'a> {
    config: &'a CaptureConfig,
    state: &'a CaptureState,
    reloads: Reloads,
    plan: Plan,
}

impl Planner<'_> {
    fn earlier_masks(&self) -> Result<[Selection; 2]> {
        let masks = |name: &str| {
            self.state
                .parameters
                .get(name)
                .map(|masks| masks.concat())
                .unwrap_or_default()
                .parse()
                .map_err(Error::config)
        };
        let selection = |include, exclude| {
            Ok::<_, Error>(Selection { include: masks(include)?, exclude: masks(exclude)? })
        };
        Ok([selection(MASKS[0], MASKS[1])?, selection(MASKS[2], MASKS[3])?])
    }

    fn take_in(
        &mut self,
        id: TableId,
        listed: &ListedTable,
        option: Option<LoadOption>,
        created: bool,
    ) {
        let load = option.filter(|_| {
            self.config.dml.has(&listed.name)
                || self.state.tables.get(&id).is_some_and(|t| !t.definition.metadata.schema_only)
        });
        let adoption = TableToCapture {
            id,
            name: listed.name.clone(),
            object: listed.object,
            keyless: false,
            since: None,
        };
        self.plan.intakes.push(Intake {
            adoption,
            schema_fingerprint: listed.schema_fingerprint.clone(),
            load: load.map(|option| LoadPlan { option, applies: None }),
            created,
            requested: false,
            reason: None,
        });
    }

    fn take_in_on_request(
        &mut self,
        id: TableId,
        listed: &ListedTable,
        option: Option<LoadOption>,
    ) {
        self.take_in(id, listed, option, false);
        if let Some(intake) = self.plan.intakes.last_mut() {
            intake.requested = true;
        }
    }

    fn change(&mut self, table: TableId, change_kind: SchemaChangeKind) {
        self.plan.changes.push(SchemaChange { table, statements: Vec::new(), change_kind });
    }

    /// `same` is the table's own object, and `namesake` an unknown one that has its name.
    /// Returns the object that it goes on with.
    fn known(
        &mut self,
        table: &CapturedTable,
        same: Option<&ListedTable>,
        namesake: Option<&ListedTable>,
    ) -> Option<i64> {
        let (definition, config) = (&table.definition, self.config);
        let (id, metadata, name) =
            (definition.table.id, &definition.metadata, &definition.shape().name);
        let requested = self.reloads.plan_for(&[name, &definition.source().name]);
        let for_all = requested
            .as_ref()
            .is_some_and(|plan| plan.applies.is_none() || metadata.pause.is_some());
        let has_left = same.is_some_and(|same| leaves_schema(config, name, &same.name));
        let Some(listed) = namesake
            .filter(|_| for_all || has_left || metadata.pause.is_some())
            .or(same)
            .or(namesake)
        else {
            if metadata.pause != Some(Pause::Gone) {
                self.change(id, SchemaChangeKind::Dropped);
            }
            return None;
        };
        let rebuilt = listed.object != definition.source().object;
        let restamped = metadata
            .schema_fingerprint
            .as_ref()
            .is_some_and(|schema_fingerprint| *schema_fingerprint != listed.schema_fingerprint);
        let lost = match &listed.audit {
            _ if rebuilt => Some("it was rebuilt"),
            Audit::Lost(reason) => Some(reason.as_str()),
            _ if restamped => Some("its definition changed at an unknown place"),
            _ => None,
        };
        let stale = lost.is_some() || metadata.needs_reload.is_some();
        let first_load = config.load_option(name).filter(|_| !metadata.loaded);
        if metadata.schema_only {
            if stale || listed.name != definition.source().name || config.dml.has(name) {
                self.take_in(id, listed, first_load, false);
            }
        } else if for_all {
            self.take_in_on_request(id, listed, requested.map(|plan| plan.option));
        } else if metadata.pause == Some(Pause::Released) {
            // The user's migration is under way.
        } else if stale && listed.rows <= config.auto_reload_rows && config.auto_reload_rows > 0 {
            self.take_in(id, listed, Some(LoadOption::Truncate), false);
            if let Some(intake) = self.plan.intakes.last_mut() {
                intake.reason = metadata.needs_reload.clone().or(lost.map(str::to_owned));
            }
        } else if let Some(reason) = lost.filter(|_| metadata.pause != Some(Pause::UntilReloaded)) {
            self.change(id, SchemaChangeKind::Lost(reason.to_owned()));
        } else if listed.name != definition.source().name && !rebuilt {
            let now = FollowedTable {
                table: renamed(definition.source(), &listed.name),
                ..tracked(definition)
            };
            self.change(
                id,
                SchemaChangeKind::Altered {
                    now,
                    complete: false,
                    fills: BTreeMap::new(),
                    unlogged: None,
                },
            );
            self.plan.loads.extend(requested.map(|plan| (id, plan)));
        } else if first_load.is_some() && metadata.pause.is_none() {
            self.take_in(id, listed, first_load, false);
        } else {
            self.plan.loads.extend(requested.map(|plan| (id, plan)));
            if let (Audit::SourceStateChanged(source_state), None) = (&listed.audit, metadata.pause)
            {
                self.plan.source_states.insert(id, source_state.clone());
            }
        }
        Some(listed.object)
    }

    fn unknown(&mut self, id: TableId, listed: &ListedTable, earlier: &[Selection; 2]) {
        let (config, name) = (self.config, &listed.name);
        let widened = [&config.dml, &config.ddl]
            .iter()
            .zip(earlier)
            .any(|(now, earlier)| now.has(name) && !earlier.has(name));
        match self.reloads.plan_for(&[name]) {
            Some(plan) => self.take_in_on_request(id, listed, Some(plan.option)),
            // The masks would have selected it before, so it was created since.
            None if earlier[0].has(name) || !widened => match config.ddl.has(name) {
                true => self.take_in(id, listed, Some(LoadOption::Unstated), true),
                false => self.plan.notices.push(format!(
                    "{name} is new and outside the DDL masks, so it is not replicated. To add it, run {}",
                    piste_connector::reload_command(config.id, Some(name))
                )),
            },
            None => self.take_in(id, listed, config.load_option(name), false),
        }
    }
}
