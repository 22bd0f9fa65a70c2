//! The write modes. All that differs between them is decided here. No I/O.

use std::sync::Arc;

use piste_home::{ApplyConfig, BatchMode};
use piste_machine::{Machine, run_blocking};
use piste_model::{Destination, Error, Loading, Result, TableDef, TableName, staging};

use super::changelog::Changelog;
use super::net::net_steps;
use super::route::Route;
use super::step::Step;
use crate::failure::BatchFailure;
use crate::read::batch::{LoadStep, Piece};

/// What an apply makes of a table's changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteMode {
    /// The target's table has the source's current rows.
    Replica,
    /// `applymode=staging`: each change is appended to a staging table, for the merge controller.
    Changelog,
}

impl WriteMode {
    pub(crate) fn of(config: &ApplyConfig) -> Self {
        if config.staging { Self::Changelog } else { Self::Replica }
    }

    /// The table that the target stores for rows of the `current` definition.
    pub(super) fn target_table(
        self,
        current: &Arc<TableDef>,
        source_name: &TableName,
    ) -> Result<Arc<TableDef>> {
        match self {
            Self::Replica => Ok(current.clone()),
            Self::Changelog if current.is_keyless() => Err(Error::config(format!(
                "applymode=staging: {source_name} has no key to merge by. \
                 Exclude it with a rule, or give it a key with one"
            ))),
            Self::Changelog => Ok(Arc::new(staging::extend(current))),
        }
    }

    /// Whether the rows that the target has stay valid when the table gets another key.
    pub(crate) fn can_change_key(self) -> bool {
        match self {
            Self::Replica => true,
            Self::Changelog => false,
        }
    }

    /// Whether an empty target table shows that nobody reads earlier rows of it.
    pub(crate) fn is_empty_table_unused(self) -> bool {
        match self {
            Self::Replica => true,
            // Its merge table may have rows.
            Self::Changelog => false,
        }
    }

    /// What has to happen when the capture begins to read a table whose state is `loading`.
    pub(crate) fn steps_before_load(self, loading: &Loading) -> Vec<LoadStep> {
        let is_restart = loading.generation > 0;
        let uses_scratch = loading.into == Destination::Scratch;
        let mut steps = Vec::new();
        match self {
            Self::Replica if is_restart => steps.push(LoadStep::Clear(loading.into)),
            Self::Replica => {}
            Self::Changelog => {
                // No row is ever taken out of the staging table itself.
                if is_restart && uses_scratch {
                    steps.push(LoadStep::Clear(loading.into));
                }
                if loading.exact && (is_restart || uses_scratch) {
                    steps.push(LoadStep::LogTruncation(loading.into));
                }
            }
        }
        steps
    }

    /// Whether only the last change to each key in a batch counts, so that the others need not
    /// be kept in memory.
    pub(super) fn nets_whole_batch(self, batch_mode: BatchMode) -> bool {
        match self {
            Self::Replica => batch_mode == BatchMode::Net,
            Self::Changelog => false,
        }
    }

    /// The step that writes rows of a load.
    pub(super) fn load_step(
        self,
        changelog: &mut Changelog<'_>,
        route: &Arc<Route>,
        into: Destination,
        pieces: Vec<Piece>,
    ) -> Result<Step> {
        match self {
            Self::Replica => Ok(Step::load(route, into, pieces)),
            Self::Changelog => changelog.step(route, into, pieces),
        }
    }

    /// The steps that write these tables' changes.
    pub(super) async fn change_steps(
        self,
        machine: &dyn Machine,
        changelog: &mut Changelog<'_>,
        batch_mode: BatchMode,
        tables: Vec<(Arc<Route>, Vec<Piece>)>,
    ) -> Result<Vec<Step>, BatchFailure> {
        match self {
            Self::Replica => run_blocking(machine, move || net_steps(batch_mode, tables)).await?,
            Self::Changelog => {
                let mut steps = Vec::new();
                for (route, pieces) in tables {
                    steps.push(changelog.step(&route, Destination::Table, pieces)?);
                }
                Ok(steps)
            }
        }
    }
}
