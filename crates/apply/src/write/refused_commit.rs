//! Finds a table to blame when a deferred trigger refuses a commit, whose error names none.
//!
//! Running each table's deferred triggers before the commit would tell exactly. But they would then
//! fire in another order, on which their results may depend.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_connector::{Connection, ExistingTable, SchemaEditor, Target};
use piste_model::{Error, TableId};

use super::job::Job;
use crate::failure::BatchFailure;
use crate::transform::route::Route;

/// The tables that a transaction writes.
pub(crate) type WrittenTables = BTreeMap<TableId, Arc<Route>>;

pub(crate) fn tables_of<T: Target>(jobs: &[Job<T>]) -> WrittenTables {
    jobs.iter()
        .filter_map(Job::step)
        .map(|step| (step.route.table.id, step.route.clone()))
        .collect()
}

/// Blames the first of the tables whose triggers may have refused the commit. If it was another, the
/// next try is refused too, and blames the next.
pub(crate) async fn blame_refused_commit<T: Target>(
    connection: &mut Connection<T>,
    tables: &WrittenTables,
    error: Error,
) -> BatchFailure {
    let names: Vec<_> = tables.values().map(|route| &route.table.name).collect();
    let described = match connection.schema().describe(&names).await {
        Ok(described) => described,
        Err(error) => return error.into(),
    };
    let tables_with = |has: fn(&ExistingTable) -> bool| -> Vec<_> {
        let pairs = tables.values().zip(&described);
        pairs.filter(|(_, found)| found.as_ref().is_some_and(has)).map(|(route, _)| route).collect()
    };
    let mut suspects = tables_with(|table| table.fires_deferred_triggers);
    if suspects.is_empty() {
        // An ordinary trigger may write another table, which has a deferred one.
        suspects = tables_with(|table| table.fires_triggers);
    }
    let error = error.context("committing a batch");
    let Some(first) = suspects.first() else { return error.into() };
    let names: Vec<_> = suspects.iter().map(|route| route.table.name.to_string()).collect();
    let advice = format!(
        "A deferred trigger has refused it, for a change of {}. Change that trigger, or disable it",
        names.join(" or ")
    );
    BatchFailure::in_table(first, error.advice(advice)).without_skipping()
}
