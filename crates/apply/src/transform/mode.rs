//! The write modes. All that differs between them is decided here. No I/O.

use std::sync::Arc;

use piste_home::{ApplyConfig, ApplyMode, BatchMode};
use piste_machine::{Machine, run_blocking};
use piste_model::{Destination, Error, Loading, Result, TableDef, TableName, staging};

use super::changelog::Changelog;
use super::net::net_steps;
use super::route::Route;
use super::step::Step;
use crate::failure::BatchFailure;
use crate::read::batch::{LoadAction, Piece};

/// What an apply makes of a table's changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteMode {
    /// The target's table has the source's current rows.
    Direct,
    /// `applymode=staging`: each change is appended to a staging table, for the merge controller.
    Staging,
}

impl WriteMode {
    pub(crate) fn of(config: &ApplyConfig) -> Self {
        match config.apply_mode {
            ApplyMode::Direct => Self::Direct,
            ApplyMode::Staging => Self::Staging,
        }
    }

    /// The table that the target stores in place of `replica_table`.
    pub(super) fn target_table(
        self,
        replica_table: &Arc<TableDef>,
        source_name: &TableName,
    ) -> Result<Arc<TableDef>> {
        match self {
            Self::Direct => Ok(replica_table.clone()),
            Self::Staging if replica_table.is_keyless() => Err(Error::config(format!(
                "applymode=staging: {source_name} has no key to merge by. \
                 Exclude it with a rule, or give it a key with one"
            ))),
            Self::Staging => Ok(Arc::new(staging::extend(replica_table))),
        }
    }

    /// Whether the rows that the target has stay valid when the table gets another key.
    pub(crate) fn can_change_key(self) -> bool {
        match self {
            Self::Direct => true,
            Self::Staging => false,
        }
    }

    /// Whether a load may go straight into an empty target table, as nobody reads earlier rows of it.
    pub(crate) fn may_load_into_empty_table(self) -> bool {
        match self {
            Self::Direct => true,
            // Its merge table may have rows.
            Self::Staging => false,
        }
    }

    /// What has to happen when the capture begins to read a table whose state is `loading`.
    pub(crate) fn actions_before_load(self, loading: &Loading) -> Vec<LoadAction> {
        let is_restart = loading.generation > 0;
        let uses_scratch = loading.into == Destination::Scratch;
        let mut steps = Vec::new();
        match self {
            Self::Direct if is_restart => steps.push(LoadAction::Clear(loading.into)),
            Self::Direct => {}
            Self::Staging => {
                // No row is ever taken out of the staging table itself.
                if is_restart && uses_scratch {
                    steps.push(LoadAction::Clear(loading.into));
                }
                if loading.discards_earlier_rows() && (is_restart || uses_scratch) {
                    steps.push(LoadAction::LogTruncation(loading.into));
                }
            }
        }
        steps
    }

    /// Whether only the last change to each key in a batch counts, so that the others need not
    /// be kept in memory.
    pub(super) fn nets_whole_batch(self, batch_mode: BatchMode) -> bool {
        match self {
            Self::Direct => batch_mode == BatchMode::Net,
            Self::Staging => false,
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
            Self::Direct => Ok(Step::load(route, into, pieces)),
            Self::Staging => changelog.step(route, into, pieces),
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
            Self::Direct => run_blocking(machine, move || net_steps(batch_mode, tables)).await?,
            Self::Staging => {
                let mut steps = Vec::new();
                for (route, pieces) in tables {
                    steps.push(changelog.step(&route, Destination::Table, pieces)?);
                }
                Ok(steps)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use piste_model::LoadOption;

    use super::*;

    #[test]
    fn a_changelog_marks_a_reload_even_if_the_table_is_no_longer_exact() {
        let loading = Loading {
            option: LoadOption::Delete,
            into: Destination::Scratch,
            exact: false,
            generation: 0,
            rows_after: None,
            changes_after: None,
            omits_changed_rows: false,
            ended: None,
        };
        let actions = WriteMode::Staging.actions_before_load(&loading);
        assert!(matches!(actions[..], [LoadAction::LogTruncation(Destination::Scratch)]));
    }
}
