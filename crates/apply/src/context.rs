//! The settings and files that every part of one apply uses.

use std::sync::{Arc, Mutex, PoisonError};

use piste_connector::{Preparer, Target};
use piste_home::ApplyConfig;
use piste_machine::Machine;
use piste_model::{Checkpoint, Result, Seq, TableName};
use piste_ops::Worker;
use piste_trail::{CaptureState, DefinitionCache, End, Trail};

use crate::neighbors::{Neighbors, tables_in_trail};
use crate::read::rule_changes::abandoned_column_notices;
use crate::read::start::lost_trail;
use crate::transform::routes::Routes;

/// What stays the same for as long as an apply runs.
pub(crate) struct Context<'a> {
    pub(crate) worker: &'a Worker,
    pub(crate) config: &'a ApplyConfig,
    /// The id of the capture whose trail is read.
    pub(crate) capture: u32,
    pub(crate) trail: Trail,
    pub(crate) routes: Routes,
    latest: Mutex<DefinitionCache>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(worker: &'a Worker, config: &'a ApplyConfig, capture: u32) -> Self {
        Self {
            worker,
            config,
            capture,
            trail: worker.home.trail(capture),
            routes: Routes::new(config),
            latest: Mutex::default(),
        }
    }

    pub(crate) fn machine(&self) -> &'a dyn Machine {
        self.worker.home.machine()
    }

    /// The command that reloads a table for this apply alone.
    pub(crate) fn reload_command(&self, table: &TableName) -> String {
        let reload = piste_connector::reload_command(self.capture, Some(table));
        format!("{reload} apply={}", self.config.id)
    }

    /// The tables as the end of the trail defines them. See [`DefinitionCache::at`].
    pub(crate) fn latest_state(&self) -> Result<Arc<CaptureState>> {
        let end = self.trail_end()?;
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(latest.at(&self.trail, &end)?)
    }

    /// The tables as the records through this number define them.
    pub(crate) fn state_at(&self, seq: Seq) -> Result<CaptureState> {
        Ok(self.trail.read_after(&self.trail_end()?, seq)?.state().clone())
    }

    pub(crate) fn trail_end(&self) -> Result<End> {
        self.trail.end()?.ok_or_else(|| lost_trail(self.capture))
    }

    /// Has `piste status` show the rules that match nothing, and what the home's other pipelines
    /// mean for this one.
    pub(crate) fn report_notices(
        &self,
        state: &CaptureState,
        checkpoint: &Checkpoint,
    ) -> Result<()> {
        let tables: Vec<_> =
            state.tables.values().map(|table| table.definition.table.clone()).collect();
        if tables.is_empty() {
            return Ok(());
        }
        let home = &self.worker.home;
        let neighbors = Neighbors::of(home, self.config)?;
        let mut notices = self.routes.unused_settings(&tables);
        notices.extend(abandoned_column_notices(&tables, checkpoint));
        notices
            .extend(neighbors.shared_table_warning(&tables, |capture| {
                tables_in_trail(&home.local(), capture)
            })?);
        notices.extend(neighbors.broken_chain());
        self.worker.reporter.set_findings(checkpoint.reload_messages(), notices);
        Ok(())
    }

    /// Has `piste report` show the statements that were sent since the last call.
    pub(crate) fn report_statements<T: Target>(&self, preparer: &Preparer<T>) {
        for statement in preparer.take_sent_statements() {
            self.worker.reporter.count_statement(statement);
        }
    }

    /// Whether the stored settings are no longer those that the apply runs with.
    pub(crate) fn has_new_settings(&self) -> bool {
        let stored = self.worker.home.apply_config(self.config.id);
        stored.is_ok_and(|stored| stored.settings != self.config.settings)
    }
}
