//! What each write mode makes of a table's changes and loads. No I/O.

use std::sync::Arc;

use piste_home::BatchMode;
use piste_machine::{Machine, run_blocking};
use piste_model::{Destination, Loading, Result, WriteMode};

use super::changelog::{Inserts, changelog_step};
use super::net::net_steps;
use super::route::Route;
use super::staging::StagingRows;
use super::stamp::Stamper;
use super::step::{Step, StepKind};
use super::versions::version_steps;
use crate::failure::BatchFailure;
use crate::read::batch::{LoadAction, Piece};

/// What has to happen when the capture begins to read a table whose state is `loading`.
pub(crate) fn actions_before_load(mode: WriteMode, loading: &Loading) -> Vec<LoadAction> {
    let is_restart = loading.generation > 0;
    let uses_scratch = loading.into == Destination::Scratch;
    let mut steps = Vec::new();
    if mode != WriteMode::Staging {
        if is_restart {
            steps.push(LoadAction::Clear(loading.into));
        }
        return steps;
    }
    // No row is ever taken out of the staging table itself.
    if is_restart && uses_scratch {
        steps.push(LoadAction::Clear(loading.into));
    }
    if loading.discards_earlier_rows() && (is_restart || uses_scratch) {
        steps.push(LoadAction::LogTruncation(loading.into));
    }
    steps
}

/// Makes the steps of one batch, each as its table's mode says.
pub(crate) struct ModeSteps<'a> {
    pub(crate) machine: &'a dyn Machine,
    pub(crate) stamper: Stamper<'a>,
    pub(crate) staging: StagingRows<'a>,
}

impl ModeSteps<'_> {
    /// The step that writes rows of a load.
    pub(super) fn load_step(
        &mut self,
        route: &Arc<Route>,
        into: Destination,
        pieces: Vec<Piece>,
    ) -> Result<Step> {
        if route.mode == WriteMode::Staging {
            return self.staging.step(route, into, pieces);
        }
        let mut step = Step::load(route, into, pieces);
        self.stamp(&mut step);
        Ok(step)
    }

    /// The steps that bring a scratch table up to date with these changes.
    pub(super) fn scratch_steps(
        &self,
        route: &Arc<Route>,
        pieces: Vec<Piece>,
    ) -> Result<Vec<Step>, BatchFailure> {
        let mut steps = net_steps(BatchMode::Net, vec![(route.clone(), pieces)])?;
        for step in &mut steps {
            step.kind = match step.kind {
                StepKind::Empty(_) => StepKind::Empty(Destination::Scratch),
                _ => StepKind::ChangeScratch,
            };
            self.stamp(step);
        }
        Ok(steps)
    }

    /// The steps that write these tables' changes.
    pub(super) async fn change_steps(
        &mut self,
        batch_mode: BatchMode,
        tables: Vec<(Arc<Route>, Vec<Piece>)>,
        inserts: Inserts,
    ) -> Result<Vec<Step>, BatchFailure> {
        let mut steps = Vec::new();
        let mut replicas = Vec::new();
        for (route, pieces) in tables {
            match route.mode {
                WriteMode::Replica => replicas.push((route, pieces)),
                WriteMode::Soft | WriteMode::History => {
                    let versions = version_steps(self.stamper, &route, &pieces);
                    steps.extend(versions.map_err(|error| BatchFailure::in_table(&route, error))?);
                }
                WriteMode::Changelog => {
                    steps.push(changelog_step(self.stamper, &route, &pieces, inserts)?);
                }
                WriteMode::Staging => {
                    steps.push(self.staging.step(&route, Destination::Table, pieces)?)
                }
            }
        }
        if !replicas.is_empty() {
            for mut step in
                run_blocking(self.machine, move || net_steps(batch_mode, replicas)).await??
            {
                self.stamp(&mut step);
                steps.push(step);
            }
        }
        Ok(steps)
    }

    /// Adds the meta columns to a step whose rows are all current.
    pub(super) fn stamp(&self, step: &mut Step) {
        for chunk in &mut step.chunks {
            self.stamper.stamp_current(&step.route.table, chunk);
        }
    }
}

#[cfg(test)]
mod tests {
    use piste_model::{LoadKey, LoadOption};

    use super::*;

    #[test]
    fn a_staging_table_marks_a_reload_even_if_the_table_is_no_longer_exact() {
        let loading = Loading {
            option: LoadOption::Delete,
            into: Destination::Scratch,
            exact: false,
            generation: 0,
            rows_after: None,
            changes_after: None,
            omits_changed_rows: false,
            stays_live: false,
            key: LoadKey::Kept,
            ended: None,
        };
        let actions = actions_before_load(WriteMode::Staging, &loading);
        assert!(matches!(actions[..], [LoadAction::LogTruncation(Destination::Scratch)]));
    }
}
