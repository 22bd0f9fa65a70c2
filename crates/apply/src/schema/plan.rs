//! Plans the DDL for a record that defines tables. No I/O.
//!
//! The checkpoint counts a table's steps that are done. So the same record and the same checkpoint
//! must always give the same steps under the same rules, also in a later release.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use piste_connector::{Alteration, TargetDialect};
use piste_model::{Error, ErrorScope, LoadPlan, Result, Seq, TableId, TableName};
use piste_trail::Definition;

use super::alterations::TableChange;
use crate::transform::route::Route;

/// Normalises a name as the target does when it compares names.
pub(super) type NormalizeName<'a> = &'a dyn Fn(&str) -> String;

pub(super) fn normalize_table_name(
    normalize_name: NormalizeName<'_>,
    name: &TableName,
) -> TableName {
    TableName::new(normalize_name(&name.schema), normalize_name(&name.table))
}

/// The name under which a table waits until its new one is free.
pub(super) fn temporary_name(name: &TableName, table: TableId) -> TableName {
    TableName::new(&name.schema, format!("piste_renaming_{table}"))
}

/// One step of DDL, with the name that the table has when it is taken.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct PlannedAlteration {
    pub(super) table: TableName,
    pub(super) alteration: Alteration,
}

/// What one record does to one table.
pub(super) struct TablePlan<'r> {
    /// The table before the record. `None` if it is new to this apply.
    pub(super) old: Option<Arc<Route>>,
    /// The table after the record, or before it if it is dropped.
    pub(super) route: Arc<Route>,
    /// Its new definition, or `None` if it is dropped.
    pub(super) definition: Option<&'r Definition>,
    /// The name of its target table before the first step. `None` if there is no such table.
    pub(super) first_name: Option<TableName>,
    pub(super) steps: Vec<PlannedAlteration>,
    /// How many of the first steps free a name. They come before any other table's later steps.
    pub(super) steps_that_free_name: usize,
    /// Whether a key or NOT NULL is left to be added.
    pub(super) leaves_constraints: bool,
    pub(super) changes_key: bool,
}

impl TablePlan<'_> {
    pub(super) fn id(&self) -> TableId {
        self.route.table.id
    }

    /// The name of its target table, if the source has dropped it and that keeps its past.
    pub(super) fn kept_after_drop(&self) -> Option<&TableName> {
        let is_kept = self.definition.is_none() && self.route.mode.keeps_past();
        self.first_name.as_ref().filter(|_| is_kept && !self.route.table.has_shard())
    }

    /// Whether the steps after this many would take a column or its name away. Only a new table
    /// makes up for those: a later definition just adds the columns that are missing.
    pub(super) fn removes_columns_after(&self, steps_done: usize) -> bool {
        use Alteration::{DropColumn, DropGenerated, RenameColumn};
        let mut remaining = self.steps.iter().skip(steps_done);
        remaining.any(|step| {
            matches!(step.alteration, DropColumn(_) | DropGenerated { .. } | RenameColumn(..))
        })
    }

    /// Whether the same row may have another key after the record.
    pub(super) fn changes_key_values(&self) -> bool {
        let converts_key = |step: &PlannedAlteration| match step.alteration {
            Alteration::Retype { column, keeps_values } => {
                !keeps_values && self.route.table.key.contains(&column)
            }
            _ => false,
        };
        self.changes_key || self.steps.iter().any(converts_key)
    }

    /// Whether the record gives the table a name or a column that it has not had.
    pub(super) fn has_new_names(&self) -> bool {
        let Some(old) = &self.old else { return true };
        let names = |route: &'_ Route| {
            route.table.columns.iter().map(|column| column.name.clone()).collect::<Vec<_>>()
        };
        self.first_name.as_ref() != Some(&self.route.table.name) || names(old) != names(&self.route)
    }

    /// The load that the record announces, if this apply is to take it.
    pub(super) fn load_for(&self, apply: u32) -> Option<&LoadPlan> {
        self.definition?.load.as_ref()?.for_apply(apply)
    }

    /// The name of its target table once this many steps are done, if there is such a table.
    pub(super) fn name_after(&self, steps_done: usize) -> Option<TableName> {
        let mut name = self.first_name.clone();
        for step in self.steps.iter().take(steps_done) {
            match &step.alteration {
                Alteration::Rename(new_name) => name = Some(new_name.clone()),
                Alteration::Drop => name = None,
                _ => {}
            }
        }
        name
    }
}

/// Makes the plans for the tables of one record.
pub(super) struct SchemaPlanner<'a> {
    pub(super) normalize_name: NormalizeName<'a>,
    /// As in [`piste_model::Checkpoint::target_names`].
    pub(super) target_names: &'a BTreeMap<TableId, Option<TableName>>,
    /// The routes of all the tables that the record defines.
    pub(super) defined: &'a [Arc<Route>],
    /// The number of the record.
    pub(super) seq: Seq,
}

impl SchemaPlanner<'_> {
    fn plan_without_steps<'r>(
        &self,
        old: Option<Arc<Route>>,
        route: Arc<Route>,
        definition: Option<&'r Definition>,
    ) -> TablePlan<'r> {
        let first_name = match self.target_names.get(&route.table.id) {
            Some(actual) => actual.clone(),
            None => old.as_ref().map(|old| old.table.name.clone()),
        };
        TablePlan {
            old,
            route,
            definition,
            first_name,
            steps: Vec::new(),
            steps_that_free_name: 0,
            leaves_constraints: false,
            changes_key: false,
        }
    }

    pub(super) fn plan_drop<'r>(&self, old: Arc<Route>) -> TablePlan<'r> {
        let mut plan = self.plan_without_steps(Some(old.clone()), old, None);
        if let Some(table) = plan.first_name.clone().filter(|_| !plan.route.mode.keeps_past()) {
            plan.steps.push(PlannedAlteration { table, alteration: Alteration::Drop });
            plan.steps_that_free_name = 1;
        }
        plan
    }

    pub(super) fn plan_definition<'r>(
        &self,
        old: Option<Arc<Route>>,
        new: Arc<Route>,
        definition: &'r Definition,
    ) -> TablePlan<'r> {
        let mut plan = self.plan_without_steps(old.clone(), new.clone(), Some(definition));
        let (Some(old), Some(name)) = (old, plan.first_name.clone()) else { return plan };
        if definition.ddl.is_some() || self.target_names.contains_key(&plan.id()) {
            self.plan_rename(&mut plan, name);
        }
        let change = TableChange { old: &old.table, new: &new.table, seq: self.seq };
        plan.changes_key = change.changes_key();
        if let Some(ddl) = &definition.ddl {
            let fill = |index: usize| new.projection.fill(*new.stored.get(index)?, &ddl.fills);
            for alteration in change.steps(fill) {
                plan.steps.push(PlannedAlteration { table: new.table.name.clone(), alteration });
            }
            plan.leaves_constraints = change.leaves_constraints();
        }
        plan
    }

    fn plan_rename(&self, plan: &mut TablePlan<'_>, mut name: TableName) {
        let new_name = plan.route.table.name.clone();
        let normalized = normalize_table_name(self.normalize_name, &name);
        if normalized == normalize_table_name(self.normalize_name, &new_name) {
            return;
        }
        let is_wanted_by_other = self.defined.iter().any(|other| {
            other.table.id != plan.id()
                && normalize_table_name(self.normalize_name, &other.table.name) == normalized
        });
        if is_wanted_by_other {
            let temporary = temporary_name(&name, plan.id());
            plan.steps.push(PlannedAlteration {
                table: name,
                alteration: Alteration::Rename(temporary.clone()),
            });
            plan.steps_that_free_name = 1;
            name = temporary;
        }
        plan.steps
            .push(PlannedAlteration { table: name, alteration: Alteration::Rename(new_name) });
    }
}

/// Refuses tables and columns whose names the target cannot tell apart.
pub fn check_names_differ(dialect: &impl TargetDialect, routes: &[Arc<Route>]) -> Result<()> {
    let normalize_name = |name: &str| dialect.normalize_name(name);
    let names = TargetNames::of(&normalize_name, routes);
    routes.iter().try_for_each(|route| names.check_differ(route))
}

/// The names that tables get in the target, to find those that it cannot tell apart.
pub(super) struct TargetNames<'a> {
    normalize_name: NormalizeName<'a>,
    tables: HashMap<TableName, Vec<&'a Route>>,
}

impl<'a> TargetNames<'a> {
    pub(super) fn of(normalize_name: NormalizeName<'a>, routes: &'a [Arc<Route>]) -> Self {
        let mut tables: HashMap<_, Vec<&Route>> = HashMap::new();
        for route in routes {
            tables
                .entry(normalize_table_name(normalize_name, &route.table.name))
                .or_default()
                .push(route);
        }
        Self { normalize_name, tables }
    }

    /// The other tables that get the route's name.
    fn namesakes(&self, route: &Route) -> impl Iterator<Item = &Route> {
        let name = normalize_table_name(self.normalize_name, &route.table.name);
        let all = self.tables.get(&name).into_iter().flatten().copied();
        all.filter(|other| other.table.id != route.table.id)
    }

    /// Refuses a table that has the name of another with no shard of its own, or two columns of one name.
    pub(super) fn check_differ(&self, route: &Route) -> Result<()> {
        let collision = |what: String| {
            let message = format!(
                "{what} would have the same name in the target. \
                 Rename or exclude one with a rule or, on Snowflake, set identifiers=preserve"
            );
            Err(Error::config(message).within(ErrorScope::Table))
        };
        if let Some(other) = self.namesakes(route).find(|other| !route.has_other_shard_than(other))
        {
            if route.has_other_constants_than(other) {
                let message = format!(
                    "tables {} and {} go into one table, with writemode={} and {}. Give them one mode",
                    other.name(),
                    route.name(),
                    other.mode,
                    route.mode
                );
                return Err(Error::config(message).within(ErrorScope::Table));
            }
            return collision(format!("tables {} and {}", other.name(), route.name()));
        }
        let mut columns = HashMap::new();
        for name in route.table.columns.iter().map(|column| &column.name) {
            if let Some(other) = columns.insert((self.normalize_name)(name), name) {
                return collision(format!("in {}, columns {other} and {name}", route.name()));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use piste_trail::Ddl;

    use super::*;
    use crate::transform::route::tests::route;

    fn name(table: &str) -> TableName {
        TableName::new("s", table)
    }

    fn planner<'a>(
        target_names: &'a BTreeMap<TableId, Option<TableName>>,
        defined: &'a [Arc<Route>],
    ) -> SchemaPlanner<'a> {
        SchemaPlanner { seq: 9, normalize_name: &str::to_lowercase, target_names, defined }
    }

    #[test]
    fn a_swapped_table_frees_its_name_first() {
        let defined = [route(1, "b"), route(2, "A")];
        let definition = Definition {
            table: defined[0].table.clone(),
            load: None,
            ddl: Some(Ddl::default()),
            metadata: Default::default(),
        };
        let plan = planner(&BTreeMap::new(), &defined).plan_definition(
            Some(route(1, "a")),
            defined[0].clone(),
            &definition,
        );
        assert_eq!(plan.steps_that_free_name, 1);
        let names = [0, 1, 2].map(|steps_done| plan.name_after(steps_done).unwrap());
        assert_eq!(names, [name("a"), name("piste_renaming_1"), name("b")]);
    }

    #[test]
    fn a_drop_goes_by_the_name_that_the_target_table_really_has() {
        let target_names = [(1, Some(name("before"))), (2, None)].into();
        let planner = planner(&target_names, &[]);
        let drop = PlannedAlteration { table: name("before"), alteration: Alteration::Drop };
        assert_eq!(planner.plan_drop(route(1, "after")).steps, [drop]);
        assert_eq!(planner.plan_drop(route(2, "never_created")).steps, []);
    }
}
