//! Keeps a new pipeline from harming those of the home that share a database with it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use piste_apply_loop::Routes;
use piste_home::{ApplyConfig, CaptureConfig, Home, ProcessKind};
use piste_model::{Error, Result, TableDef, TableName};

use super::plan::Plan;
use super::request::set_default;
use crate::tables::present_or_coming_tables;

/// A stored apply, with the capture that it reads.
pub(super) struct Pipeline {
    pub(super) capture: CaptureConfig,
    pub(super) apply: ApplyConfig,
}

impl Pipeline {
    /// Those of the home. One whose settings cannot be read cannot run, and is left out.
    pub(super) fn all(home: &Home) -> Result<Vec<Self>> {
        let read = |id| -> Result<Self> {
            let apply = home.apply_config(id)?;
            Ok(Self {
                capture: home.capture_config(home.capture_named(&apply.capture_name)?)?,
                apply,
            })
        };
        let applies = home.processes()?.into_iter().filter(|it| it.kind == ProcessKind::Apply);
        Ok(applies.filter_map(|process| read(process.id).ok()).collect())
    }

    pub(super) fn reads(&self, database: &str) -> bool {
        self.capture.connection.database_identity() == database
    }

    pub(super) fn writes(&self, database: &str) -> bool {
        self.apply.connection.database_identity() == database
    }
}

/// The names that a pipeline uses in its target, as the catalogue has them.
struct UsedNames {
    tables: HashSet<TableName>,
    /// The schemas in which a table of any name may come.
    whole_schemas: HashSet<String>,
}

impl UsedNames {
    fn of(capture: &CaptureConfig, apply: &ApplyConfig, tables: &[Arc<TableDef>]) -> Self {
        let routes = Routes::new(apply);
        let mut used = Self { tables: HashSet::new(), whole_schemas: HashSet::new() };
        for route in routes.all(tables) {
            let name = routes.catalog_name(&route.table.name);
            if capture.dml.include.iter().any(|mask| mask.matches_all_of(&route.name().schema)) {
                used.whole_schemas.insert(name.schema.clone());
            }
            used.tables.insert(name);
        }
        used
    }

    fn common_table(&self, other: &Self) -> Option<String> {
        self.tables.intersection(&other.tables).map(ToString::to_string).min()
    }

    /// A schema in which a table that one source creates may get the name of the other's.
    fn common_schema(&self, other: &Self) -> Option<String> {
        let find = |whole: &Self, some: &Self| {
            let schemas = some.tables.iter().map(|name| &name.schema);
            schemas.filter(|schema| whole.whole_schemas.contains(*schema)).min().cloned()
        };
        find(self, other).or_else(|| find(other, self)).map(|schema| format!("the schema {schema}"))
    }
}

impl Plan {
    /// Says what this pipeline means for those that read its target.
    pub(super) fn check_readers_of_target(&mut self, home: &Home) -> Result<()> {
        let id = self.apply.id;
        let source = self.capture.connection.database_identity();
        let target = self.apply.connection.database_identity();
        for other in Pipeline::all(home)?.iter().filter(|other| other.reads(&target)) {
            let (capture, apply) = (other.capture.id, other.apply.id);
            let passes_on =
                !other.capture.skip_applies.has(id) && !other.apply.skip_applies.has(id);
            if other.writes(&source) && passes_on {
                self.problems.push(Error::config(format!(
                    "apply {apply} would bring this pipeline's changes back to its source. First run \
                     piste alter process=apply id={apply} skiploopback={id}, and restart that apply"
                )));
            } else if !other.writes(&source) && !passes_on {
                self.notices.push(format!(
                    "apply {apply} does not pass on what this pipeline writes, unless capture \
                     {capture} gets skipapply=none"
                ));
            }
        }
        Ok(())
    }

    /// Gives the tables schemas of their own if another database's go, or may come to go, to the
    /// same names.
    pub(super) fn avoid_other_applies(&mut self, home: &Home) -> Result<()> {
        let settings = self.apply.settings.clone();
        // The operator's own rules may be meant to share the table, which a later check judges.
        if !settings.all("map").is_empty() || settings.is_given("mergetables") {
            return Ok(());
        }
        let source = self.capture.connection.database_identity();
        let target = self.apply.connection.database_identity();
        let mut others = Pipeline::all(home)?;
        others.retain(|other| other.writes(&target));
        let mut used = HashMap::new();
        for other in &others {
            let tables = present_or_coming_tables(home, &other.capture)?;
            used.insert(other.apply.id, UsedNames::of(&other.capture, &other.apply, &tables));
        }
        let first_overlap = |plan: &Self| {
            let own = UsedNames::of(&plan.capture, &plan.apply, &plan.tables);
            others.iter().find_map(|other| {
                let theirs = used.get(&other.apply.id)?;
                let later = || own.common_schema(theirs).filter(|_| !other.reads(&source));
                let name = own.common_table(theirs).or_else(later)?;
                Some((
                    other,
                    format!("apply {} writes {name} in this target already", other.apply.id),
                ))
            })
        };
        let Some((other, taken)) = first_overlap(self) else { return Ok(()) };
        if other.reads(&source) {
            let advice = format!(
                "To change that pipeline, use piste alter process=capture id={} or piste alter process=apply \
                 id={}. For a second copy, add schemaprefix=NAME_",
                other.capture.id, other.apply.id
            );
            self.problems
                .push(Error::config(format!("{taken}, from the same source")).advice(advice));
            return Ok(());
        }
        let prefix = format!("{}_", self.apply.capture_name.replace('-', "_"));
        let mut with_prefix = settings;
        set_default(&mut with_prefix, "schemaprefix", &prefix)?;
        self.apply = with_prefix.apply_config(self.apply.id)?;
        if first_overlap(self).is_some() {
            let advice = "Give these tables other schemas with another schemaprefix";
            self.problems.push(Error::config(taken).advice(advice));
        } else {
            self.notices.push(format!("{taken}, so this pipeline gets schemaprefix={prefix}"));
        }
        Ok(())
    }
}
