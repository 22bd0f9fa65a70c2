//! Finds out what it means for the rows in the target when a table's route changes, through a new
//! rule or a name that other rules match. No I/O.

use std::collections::BTreeSet;

use piste_model::{Column, Role, TableDef};
use piste_rules::{Filter, OutdatedValues};

use super::route::Route;

/// Why the rows in the target are not those that the new route would have written.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Outdated {
    pub(crate) cause: String,
    /// The table has to be created anew, since its key or a column's type differs.
    pub(crate) needs_new_table: bool,
    /// As in [`piste_model::NeededReload::may_keep_rows`].
    pub(crate) may_keep_rows: bool,
}

impl Outdated {
    pub(crate) fn because(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), needs_new_table: false, may_keep_rows: false }
    }
}

/// Two routes of one table.
pub(crate) struct RouteChange<'a> {
    pub(crate) old: &'a Route,
    pub(crate) new: &'a Route,
}

impl RouteChange<'_> {
    /// What is outdated after DDL at the source. That DDL has renamed and added columns itself.
    pub(crate) fn outdated_by_ddl(&self) -> Option<Outdated> {
        let old = &self.old.replica_table;
        let new = &self.new.replica_table;
        let cause = self.changed_values(|column| old.counterpart(new, column));
        cause.or_else(|| self.other_rows()).map(Outdated::because)
    }

    /// What is outdated after a change of the rules.
    pub(crate) fn outdated_by_rules(&self) -> Option<Outdated> {
        if self.old.table.name != self.new.table.name {
            return Some(Outdated::because(format!(
                "its rows were written to {}",
                self.old.table.name
            )));
        }
        if key_names(self.old) != key_names(self.new) {
            return Some(Outdated {
                needs_new_table: true,
                ..Outdated::because("its key has changed")
            });
        }
        if let Some(cause) = self.left_shard() {
            return Some(Outdated::because(cause));
        }
        let cause = self.changed_values(|column| self.old_by_name(column));
        let cause = cause.or_else(|| self.other_rows())?;
        let is_retyped = |column: &Column| {
            let was = self.old_by_name(column).map(|index| &self.old.replica_table.columns[index]);
            was.is_some_and(|was| was.logical != column.logical)
        };
        Some(Outdated {
            cause,
            needs_new_table: self.new.replica_table.columns.iter().any(is_retyped),
            may_keep_rows: false,
        })
    }

    /// The names of the columns that only the new route writes.
    pub(crate) fn added_columns(&self) -> BTreeSet<String> {
        &column_names(self.new) - &column_names(self.old)
    }

    /// The names of the columns that only the old route writes.
    pub(crate) fn removed_columns(&self) -> BTreeSet<String> {
        &column_names(self.old) - &column_names(self.new)
    }

    /// Whether a scratch table of the old route fits the new one. Its columns go by position.
    pub(crate) fn keeps_scratch_columns(&self) -> bool {
        // A meta column holds the same under any name.
        let content = |column: &Column| match column.role {
            Role::Meta(_) => (column.id, column.logical, None),
            _ => (column.id, column.logical, Some(column.name.clone())),
        };
        let layout = |table: &TableDef| table.columns.iter().map(content).collect::<Vec<_>>();
        let Self { old, new } = self;
        // Under another mode alone, the table is suspended until that is set back.
        let has_only_other_mode =
            old.mode != new.mode && layout(&old.replica_table) == layout(&new.replica_table);
        has_only_other_mode || layout(&old.table).starts_with(&layout(&new.table))
    }

    fn old_by_name(&self, column: &Column) -> Option<usize> {
        self.old.replica_table.columns.iter().position(|was| was.name == column.name)
    }

    /// Names the first column whose values in the target are outdated or missing.
    fn changed_values(&self, old_index: impl Fn(&Column) -> Option<usize>) -> Option<String> {
        let Self { old, new } = self;
        for (column, &index) in new.replica_table.columns.iter().zip(&new.stored) {
            let was = old_index(column).map(|stored| old.stored[stored]);
            let problem = match new.projection.outdated_values(index, &old.projection, was) {
                Some(OutdatedValues::OtherRule) => {
                    "still has the values from before its rule changed"
                }
                Some(OutdatedValues::Missing) => "has no values in the older rows",
                None => continue,
            };
            return Some(format!("column {} {problem}", column.name));
        }
        None
    }

    /// Names the rows that pass for another source's from now on.
    fn left_shard(&self) -> Option<String> {
        let table = &self.old.table;
        let equals =
            |(index, text): (usize, &str)| format!("{} = {text}", table.columns[index].name);
        let shard: Vec<_> = table.shard().map(equals).collect();
        self.old.has_other_shard_than(self.new).then(|| {
            format!(
                "its rows were written with {}, and those stay until you delete them",
                shard.join(" and ")
            )
        })
    }

    /// Says why the target has not the rows that the new route lets through.
    fn other_rows(&self) -> Option<String> {
        let conditions = |route: &'_ Route| -> BTreeSet<String> {
            route.subsets.iter().map(|subset| subset.condition.clone()).collect()
        };
        if conditions(self.old) != conditions(self.new) {
            return Some("its subset has changed".to_owned());
        }
        self.removed_filter()
    }

    fn removed_filter(&self) -> Option<String> {
        let still_acts = |old: &&Filter| {
            old.ops.iter().all(|op| {
                let skips_as_much = |new: &Filter| {
                    new.ops.contains(op)
                        && (new.condition.is_none() || new.condition == old.condition)
                };
                self.new.filters.iter().any(skips_as_much)
            })
        };
        let removed = self.old.filters.iter().find(|old| !still_acts(old))?;
        Some(format!("it lacks the changes that filter={} has passed over", removed.id))
    }
}

fn column_names(route: &Route) -> BTreeSet<String> {
    route.replica_table.columns.iter().map(|column| column.name.clone()).collect()
}

fn key_names(route: &Route) -> BTreeSet<&str> {
    let table = &route.replica_table;
    table.key.iter().map(|&index| table.columns[index].name.as_str()).collect()
}
