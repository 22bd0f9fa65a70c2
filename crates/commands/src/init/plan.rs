//! Works out what `init` will do, and all that stands in its way. It changes nothing.

use std::sync::Arc;

use piste_apply_loop::{Route, Routes};
use piste_connector::UNPREPARED;
use piste_databases::{Database, Role, SnapshotIsolation};
use piste_home::{ApplyConfig, CaptureConfig, Connection, Home, ProcessKind};
use piste_model::{Error, LoadOption, Result, TableDef, TableName};
use piste_ops::output::block_on;

use super::naming::next_id;
use super::request::{Action, InitRequest};
use crate::masks::{unmatched, unmatched_masks};
use crate::problems::{check_new_capture, name_subject};
use crate::tables::{SourceSurvey, survey_source};
use crate::target_survey::{Found, RuleSql, survey_target, tables_with_rows};
use crate::type_notices::type_notices;

/// A notice names at most so many tables.
const MAX_NAMED: usize = 5;

pub(super) struct Plan {
    pub(super) action: Action,
    pub(super) snapshots: SnapshotIsolation,
    pub(super) capture: CaptureConfig,
    pub(super) is_new_capture: bool,
    pub(super) apply: ApplyConfig,
    pub(super) is_new_apply: bool,
    /// As in [`InitRequest`].
    pub(super) is_way_back: bool,
    /// `None` if the source could not be read.
    pub(super) source: Option<SourceSurvey>,
    /// The tables as the trail has them, or will.
    pub(super) tables: Vec<Arc<TableDef>>,
    /// The databases that have to be prepared.
    pub(super) unprepared: Vec<Role>,
    pub(super) notices: Vec<String>,
    pub(super) problems: Vec<Error>,
}

impl Plan {
    pub(super) fn make(home: &Home, request: InitRequest) -> Result<Self> {
        let capture_id =
            request.stored_capture.map_or_else(|| next_id(home, ProcessKind::Capture), Ok)?;
        let apply_id =
            request.stored_apply.map_or_else(|| next_id(home, ProcessKind::Apply), Ok)?;
        let mut plan = Self {
            action: request.action,
            snapshots: request.snapshots,
            capture: request
                .capture
                .capture_config(capture_id)
                .map_err(|error| error.context(Role::Source))?,
            is_new_capture: request.stored_capture.is_none(),
            apply: request
                .apply
                .apply_config(apply_id)
                .map_err(|error| error.context(Role::Target))?,
            is_new_apply: request.stored_apply.is_none(),
            is_way_back: request.is_way_back,
            source: None,
            tables: Vec::new(),
            unprepared: Vec::new(),
            notices: request.notices,
            problems: Vec::new(),
        };
        let source_problems = plan.check_source().unwrap_or_else(|error| vec![error]);
        plan.problems = name_subject(Role::Source, &source_problems);
        if plan.is_new_apply {
            plan.avoid_other_applies(home)?;
            plan.check_readers_of_target(home)?;
        }
        let target_problems = plan.check_target(home).unwrap_or_else(|error| vec![error]);
        plan.problems.extend(name_subject(Role::Target, &target_problems));
        Ok(plan)
    }

    pub(super) fn routes(&self) -> Vec<Arc<Route>> {
        Routes::new(&self.apply).all(&self.tables)
    }

    /// The names of the apply's tables, as the target's catalogue has them.
    pub(super) fn target_names(&self) -> Vec<TableName> {
        let routes = Routes::new(&self.apply);
        routes
            .all(&self.tables)
            .iter()
            .map(|route| routes.catalog_name(&route.table.name))
            .collect()
    }

    pub(super) fn connection(&self, role: Role) -> &Connection {
        match role {
            Role::Source => &self.capture.connection,
            Role::Target => &self.apply.connection,
        }
    }

    fn check_source(&mut self) -> Result<Vec<Error>> {
        let source = block_on(survey_source(&self.capture))?;
        self.tables = source.coming_tables(&self.capture);
        let mut problems = Vec::new();
        for (mask, suggestion) in unmatched(&self.capture.dml.include, &source.listing) {
            let problem = format!("{mask} matches no table that this login can see{suggestion}");
            problems.push(Error::config(problem));
        }
        if problems.is_empty() {
            self.notices.extend(unmatched_masks(&self.capture, &source.listing));
        }
        for table in &source.selected {
            problems.extend(self.capture.mapping.project(&table.inspection.table).err());
        }
        let found = block_on(check_new_capture(&self.capture, &source.selected))?;
        if self.is_new_capture && self.action != Action::Script {
            let names: Vec<_> = source.selected.iter().map(|it| it.listed.name.clone()).collect();
            problems.extend(block_on(
                Database::of(&self.capture.connection)?.check_may_capture(&names),
            )?);
        }
        self.source = Some(source);
        if self.tables.is_empty() && problems.is_empty() {
            problems.push(Error::config("every table is left out"));
        }
        problems.extend(self.without_preparation(Role::Source, found)?);
        Ok(problems)
    }

    /// Takes out the problems that preparing the database mends, if this login can do that.
    fn without_preparation(&mut self, role: Role, mut problems: Vec<Error>) -> Result<Vec<Error>> {
        if problems.iter().any(|problem| problem.has_code(UNPREPARED)) {
            self.unprepared.push(role);
            problems.retain(|problem| !problem.has_code(UNPREPARED));
            if self.action != Action::Script {
                problems.extend(block_on(
                    Database::of(self.connection(role))?.check_may_prepare(role),
                )?);
            }
        }
        if self.action == Action::Script {
            // The script mends some, and `piste run` lists what is left.
            self.notices.extend(
                problems
                    .drain(..)
                    .map(|problem| format!("Until a DBA acts, in the {role}: {problem}")),
            );
        }
        Ok(problems)
    }

    fn check_target(&mut self, home: &Home) -> Result<Vec<Error>> {
        let routes = self.routes();
        self.notices.extend(type_notices(&self.apply, &routes));
        if !self.tables.is_empty() {
            self.notices.extend(Routes::new(&self.apply).unused_settings(&self.tables));
        }
        let mut problems: Vec<_> =
            routes.iter().filter_map(|route| route.check_fit().err()).collect();
        let is_native = self.apply.settings.is_given("ddlprocessing") && self.apply.native_ddl;
        if is_native && self.apply.settings.get("dbtype") != self.capture.settings.get("dbtype") {
            problems.push(Error::config("ddlprocessing=native needs a source of the same type"));
        }
        let mut missing = self.target_names();
        let database = Database::of(&self.apply.connection)?;
        let is_prepared = !block_on(database.check(Role::Target, &[]))?
            .iter()
            .any(|problem| problem.has_code(UNPREPARED));
        if self.is_new_apply {
            let rule_sql = if is_prepared { RuleSql::Try } else { RuleSql::Skip };
            let survey = survey_target(home, &self.apply, &routes, rule_sql)?;
            missing = survey.missing_tables(&self.apply);
            problems.extend(survey.name_collision);
            problems.extend(survey.refused_sql);
            problems.extend(self.check_existing_tables(home, survey.tables)?);
        }
        let found = block_on(Database::of(&self.apply.connection)?.check(Role::Target, &missing))?;
        problems.extend(self.without_preparation(Role::Target, found)?);
        Ok(problems)
    }

    /// Returns why tables that the target has cannot take their rows, and tells of the others.
    fn check_existing_tables(
        &mut self,
        home: &Home,
        tables: Vec<(Arc<Route>, Found)>,
    ) -> Result<Vec<Error>> {
        let mut problems = Vec::new();
        let (mut recreated, mut replaced, mut kept) = (Vec::new(), Vec::new(), Vec::new());
        let mut may_double = Vec::new();
        for (route, found) in tables {
            let option = match (self.is_new_capture, self.is_way_back) {
                (true, _) => self.capture.load_option(route.name()),
                (false, is_way_back) => (!is_way_back).then_some(LoadOption::Truncate),
            };
            // A first load never drops a table in a mode that keeps its past.
            let may_recreate = !route.mode.keeps_past();
            let option = match option {
                Some(LoadOption::Recreate) if !may_recreate => Some(LoadOption::Truncate),
                other => other,
            };
            let name = route.table.name.to_string();
            match (found, option) {
                (Found::Missing, _) | (Found::Fit, None) => {}
                (_, Some(LoadOption::Recreate)) => recreated.push(name),
                (Found::Unfit(error) | Found::Rounding(error), _)
                    if self.is_new_capture && may_recreate =>
                {
                    problems.push(
                        error.advice(
                            "To have init drop it and create it anew, add loadinclude=%.%:R",
                        ),
                    );
                }
                (Found::Unfit(error) | Found::Rounding(error), _) => problems.push(error),
                (Found::Fit, Some(option)) if option.replaces_rows() => replaced.push(name),
                (Found::Fit, Some(option)) => {
                    kept.push(name);
                    if route.table.is_keyless() && option != LoadOption::Append {
                        may_double.push(route);
                    }
                }
            }
        }
        for (names, outcome) in [
            (recreated, ", and the load DROPS them and creates them anew"),
            (replaced, ", and the load REPLACES their rows"),
            (
                kept,
                ". Their rows stay, but for those that have the key of a loaded one. To replace all \
                 rows, add loadinclude=%.%:T",
            ),
        ] {
            if !names.is_empty() {
                self.notices.push(format!("The target has {} already{outcome}", some_of(names)));
            }
        }
        if !may_double.is_empty() {
            for name in tables_with_rows(home, &self.apply, &may_double)? {
                problems.push(Error::config(format!(
                    "{name} has rows and no key, so a load could double them. Add loadinclude=%.%:T \
                     to replace the rows, or :A to keep them"
                )));
            }
        }
        Ok(problems)
    }
}

fn some_of(mut names: Vec<String>) -> String {
    let more = names.len().saturating_sub(MAX_NAMED);
    names.truncate(MAX_NAMED);
    if more == 0 { names.join(", ") } else { format!("{} and {more} more", names.join(", ")) }
}
