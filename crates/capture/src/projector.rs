//! Applies the capture's rules to changes on their way from the source to the trail.

use std::collections::HashMap;

use piste_home::CaptureConfig;
use piste_model::{Changes, Error, Result, TableId, Transaction};
use piste_ops::Reporter;
use piste_rules::Projection;
use piste_trail::CaptureState;

use crate::define::projections;

/// Turns the source's rows into the trail's. It caches each table's projections.
#[derive(Default)]
pub(crate) struct Projector {
    tables: HashMap<TableId, CachedProjections>,
}

#[derive(Default)]
struct CachedProjections {
    /// The version of the table that they are for. No table has version zero.
    version: u32,
    steps: Vec<Projection>,
}

impl Projector {
    /// Leaves out the transactions that `skipapply` names, projects the rest, and counts them.
    pub(crate) fn project(
        &mut self,
        mut changes: Changes,
        config: &CaptureConfig,
        state: &CaptureState,
        reporter: &Reporter,
    ) -> Result<Changes> {
        let is_skipped =
            |transaction: &Transaction| config.skip_applies.made(transaction.origin.as_ref());
        if changes.transactions.iter().any(is_skipped) {
            changes = changes.without(is_skipped)?;
        }
        for changed in &mut changes.tables {
            let id = changed.table;
            let Some(captured) = state.tables.get(&id) else {
                return Err(Error::internal(format!("the trail does not define table {id}")));
            };
            let definition = &captured.definition;
            let cached = self.tables.entry(id).or_default();
            if cached.version != definition.table.version {
                cached.steps = projections(&config.mapping, definition)?;
                cached.version = definition.table.version;
            }
            for step in &cached.steps {
                changed.rows = step.rows(&changed.rows);
            }
            changed.version = cached.version;
            reporter.record(|activity| activity.add_changes(&definition.table, changed));
        }
        Ok(changes)
    }
}
