//! The settings and files that every part of one apply uses.

use piste_home::ApplyConfig;
use piste_machine::Machine;
use piste_model::{Error, Result, TableName};
use piste_ops::Worker;
use piste_trail::{CaptureState, Trail};

use crate::transform::mode::WriteMode;
use crate::transform::routes::Routes;

/// What stays the same for as long as an apply runs.
pub(crate) struct Context<'a> {
    pub(crate) worker: &'a Worker,
    pub(crate) config: &'a ApplyConfig,
    /// The id of the capture whose trail is read.
    pub(crate) capture: u32,
    pub(crate) trail: Trail,
    pub(crate) mode: WriteMode,
    pub(crate) routes: Routes,
}

impl<'a> Context<'a> {
    pub(crate) fn new(worker: &'a Worker, config: &'a ApplyConfig, capture: u32) -> Self {
        Self {
            worker,
            config,
            capture,
            trail: worker.home.trail(capture),
            mode: WriteMode::of(config),
            routes: Routes::new(config),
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

    /// The tables as the end of the trail defines them.
    pub(crate) fn latest_state(&self) -> Result<CaptureState> {
        let end = self.trail.end()?.ok_or_else(|| Error::data("the trail was removed"))?;
        Ok(self.trail.state(&end)?)
    }

    /// Has `piste status` name the rules and filters that match none of these tables.
    pub(crate) fn report_unused_rules(&self, state: &CaptureState) -> Result<()> {
        let tables: Vec<_> =
            state.tables.values().map(|table| table.definition.table.clone()).collect();
        if !tables.is_empty() {
            self.worker.reporter.set_findings(Vec::new(), self.routes.unused_settings(&tables)?);
        }
        Ok(())
    }
}
