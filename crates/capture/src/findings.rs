//! What the capture tells its operator about tables, while it goes on with the rest.
//!
//! A *problem* needs the operator, and fails a run with `--once`. A *notice* is only worth knowing.

use std::sync::Arc;

use piste_connector::{ListedTable, Source, reload_command};
use piste_home::CaptureConfig;
use piste_model::{Error, TableDef, TableName};
use piste_trail::{CaptureState, Definition, Pause};

use crate::loads::Loads;
use crate::recorder::Recorder;
use crate::startup::name_some;

/// The problems and notices that table discovery has found.
#[derive(Default)]
pub(crate) struct Findings {
    /// Why tables cannot be captured as they are.
    refusals: Vec<Error>,
    /// The transient errors, such as locks, that kept capture from being enabled for tables.
    delays: Vec<Error>,
    /// How many rounds of table discovery in a row have ended with delays.
    delayed_rounds: u32,
    /// The tables that wait for a reload, as of the last round's end. In between, a table may be
    /// just about to reload by itself.
    awaited_reloads: Vec<Error>,
    notices: Vec<String>,
}

impl Findings {
    /// Replaces the reasons why capture could not be enabled for tables. Logs each new delay.
    pub(crate) fn set_enable_failures(&mut self, failures: Vec<Error>) {
        let (delays, refusals): (Vec<_>, _) = failures.into_iter().partition(Error::is_transient);
        for delay in &delays {
            let is_known = self.delays.iter().any(|known| known.to_string() == delay.to_string());
            if !is_known {
                tracing::warn!("{delay} (trying again)");
            }
        }
        self.delays = delays;
        self.refusals = refusals;
    }

    /// For a round that has found no table to enable.
    pub(crate) fn clear_enable_failures(&mut self) {
        self.refusals.clear();
        self.delays.clear();
        self.delayed_rounds = 0;
    }

    /// Counts a round that has ended, and returns how many in a row have had delays.
    pub(crate) fn count_round(&mut self) -> u32 {
        self.delayed_rounds = if self.delays.is_empty() { 0 } else { self.delayed_rounds + 1 };
        self.delayed_rounds
    }

    /// Works out anew what there is to say about the trail's tables and the source's.
    pub(crate) fn review_tables(
        &mut self,
        config: &CaptureConfig,
        state: &CaptureState,
        listing: &[ListedTable],
        plan_notices: Vec<String>,
    ) {
        self.notices = plan_notices;
        self.awaited_reloads.clear();
        for table in state.tables.values() {
            self.notices.extend(table_notice(config, &table.definition));
            self.awaited_reloads.extend(awaited_reload(config, &table.definition, listing));
        }
        self.notices.extend(unloaded_notice(config, state));
        self.notices.extend(unused_masks(config, listing));
        self.notices.extend(unused_rules(config, state, listing));
    }

    /// All the capture's problems: these, the source's and the loads'. Transient ones come last.
    pub(crate) fn problems<S: Source>(&self, source: &S, loads: &Loads<S::Loader>) -> Vec<Error> {
        let mut problems = self.refusals.clone();
        problems.extend(source.health().problems);
        problems.extend(self.awaited_reloads.iter().cloned());
        problems.extend(loads.failures());
        // A lock that is gone by the second try is no news.
        if self.delayed_rounds > 1 {
            problems.extend(self.delays.iter().cloned());
        }
        problems.sort_by_key(Error::is_transient);
        problems
    }

    /// Publishes all problems and notices, and the state of the source's log, for `piste status`.
    pub(crate) fn report<S: Source>(&self, recorder: &Recorder<'_, S>, loads: &Loads<S::Loader>) {
        let health = recorder.source.health();
        let problems = self.problems(&recorder.source, loads);
        let problems = problems.iter().map(Error::to_string).collect();
        let notices = [self.notices.clone(), health.notices].concat();
        let reporter = &recorder.worker.reporter;
        reporter.set_findings(problems, notices);
        reporter.set_source_log(health.retention, health.slot);
        if let Some(lead) = health.clock_lead {
            reporter.set_source_clock_lead(lead);
        }
    }
}

/// The notice about the trail's tables that are replicated without a first load.
pub fn unloaded_notice(config: &CaptureConfig, state: &CaptureState) -> Option<String> {
    let definitions = state.tables.values().map(|table| &table.definition);
    let unloaded = definitions.filter(|table| table.has_changes() && !table.metadata.loaded);
    describe_unloaded(config, unloaded.map(|table| table.unmapped().name.clone()).collect())
}

/// The same for a capture that has not run yet, and that selects these tables.
pub fn unloaded_notice_before_start<'a>(
    config: &CaptureConfig,
    tables: impl Iterator<Item = &'a TableName>,
) -> Option<String> {
    let unloaded = tables.filter(|name| config.dml.has(name) && config.load_option(name).is_none());
    describe_unloaded(config, unloaded.cloned().collect())
}

fn describe_unloaded(config: &CaptureConfig, names: Vec<TableName>) -> Option<String> {
    if names.is_empty() || config.settings.is_given("startlsn") {
        return None;
    }
    Some(format!(
        "no first load copies the earlier rows of {}. Name them in loadinclude and restart the \
         capture or, if the targets have those rows, say so with startlsn=now",
        name_some(&names)
    ))
}

/// The problem with a table that waits for a reload, which has not started by itself.
fn awaited_reload(
    config: &CaptureConfig,
    definition: &Definition,
    listing: &[ListedTable],
) -> Option<Error> {
    let reason = definition.metadata.needs_reload.as_ref()?;
    let meanwhile = match definition.metadata.pause {
        None => "some of its values are missing",
        Some(Pause::UntilReloaded) => "it is not replicated",
        Some(Pause::Released | Pause::Gone) => return None,
    };
    let name = &definition.unmapped().name;
    let problem =
        Error::data(format!("{name} needs a reload, because {reason}; until then {meanwhile}"));
    let listed = listing.iter().find(|listed| listed.object == definition.source().object);
    let limit = config.auto_reload_rows;
    if limit > 0 && listed.is_some_and(|listed| listed.rows <= limit) {
        return Some(problem.advice("It reloads by itself once it can be captured"));
    }
    let reload = reload_command(config.id, Some(name));
    Some(problem.advice(format!(
        "Only tables of up to autoreloadrows={limit} reload by themselves: run {reload}"
    )))
}

/// The notice about a table that is released, or has drifted from what targets know of it.
fn table_notice(config: &CaptureConfig, definition: &Definition) -> Option<String> {
    let name = &definition.unmapped().name;
    let metadata = &definition.metadata;
    match metadata.pause {
        Some(Pause::Gone) => Some(format!(
            "{name} has drifted: it was dropped at the source, and is outside the DDL masks, \
             so targets keep it"
        )),
        Some(Pause::Released) => Some(format!(
            "{name} is released, and not replicated until piste release end id={} table={}",
            config.id,
            name.shell_mask()
        )),
        _ if metadata.drift.is_empty() => None,
        _ => Some(format!(
            "{name} has drifted: {}. It is outside the DDL masks, so targets keep its shape. \
             To follow, run {} option=R",
            metadata.drift.join(", "),
            reload_command(config.id, Some(name))
        )),
    }
}

/// A notice for each mask that selects no table.
fn unused_masks(config: &CaptureConfig, listing: &[ListedTable]) -> Vec<String> {
    let names = || listing.iter().map(|listed| &listed.name);
    let mut notices = Vec::new();
    for (parameter, selection) in [("dmlinclude", &config.dml), ("ddlinclude", &config.ddl)] {
        for mask in selection.include.iter() {
            if !names().any(|name| mask.matches(name)) {
                notices.push(format!("{parameter}: {mask} matches no table"));
            }
        }
    }
    notices.extend(unused_load_masks(config, listing));
    notices
}

/// A notice for each mask in `loadinclude` that loads no table.
pub fn unused_load_masks(config: &CaptureConfig, listing: &[ListedTable]) -> Vec<String> {
    let mut notices = Vec::new();
    for mask in config.load_include.iter() {
        if !listing.iter().any(|listed| mask.matches(&listed.name) && config.dml.has(&listed.name))
        {
            notices.push(format!("loadinclude: {mask} matches no table that dmlinclude selects"));
        }
    }
    notices
}

/// A notice for each of the capture's rules that matches nothing.
fn unused_rules(
    config: &CaptureConfig,
    state: &CaptureState,
    listing: &[ListedTable],
) -> Vec<String> {
    let mut tables: Vec<_> =
        state.tables.values().map(|table| table.definition.unmapped().clone()).collect();
    for listed in listing {
        // An excluded table is known only by its name.
        if config.mapping.excluded_by(&listed.name).is_some() {
            tables.push(Arc::new(TableDef::new(0, listed.name.clone(), Vec::new(), Vec::new())));
        }
    }
    config.mapping.unused_rules(&tables)
}
