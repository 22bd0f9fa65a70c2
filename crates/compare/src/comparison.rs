//! What a comparison works with, and how it waits for the capture and the apply.

use std::time::Duration;

use piste_connector::{Catalog, Loader};
use piste_home::{ApplyConfig, CaptureConfig, Home, Process, RequestKind};
use piste_model::{Checkpoint, Error, Result, Seq, TableName};
use piste_ops::control;
use piste_trail::{End, Trail};
use serde::{Deserialize, Serialize};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// An apply that may be gathering changes is asked to write them after this many polls.
const POLLS_PER_FLUSH_REQUEST: u64 = 10;

/// What the operator has asked a comparison to do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options {
    /// The masks of the tables to compare, as they were typed.
    pub tables: String,
    /// Compare only the rows that have changed since the last comparison.
    pub incremental: bool,
    /// Have the apply fix the differences.
    pub repair: bool,
    /// The most differences to list for a table.
    pub limit: usize,
}

/// One comparison of an apply's target with its capture's source.
pub struct Comparison<'a, T> {
    pub home: &'a Home,
    pub capture: &'a CaptureConfig,
    pub apply: &'a ApplyConfig,
    /// Reads the source's tables.
    pub loader: &'a dyn Loader,
    /// Lists them.
    pub catalog: &'a dyn Catalog,
    pub target: &'a T,
    /// Finds the view that a merge controller keeps for a staging table.
    pub view_of: &'a dyn Fn(&TableName) -> Result<MergeView>,
    pub options: Options,
}

/// Where the current rows of a staging table are.
pub enum MergeView {
    Named(TableName),
    /// A merge process may yet deploy it.
    NotDeployed,
    NoMergeProcess,
}

/// How a wait for the apply has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ApplyProgress {
    CaughtUp,
    /// It is behind, and not running or making no progress.
    Stopped,
}

impl<T> Comparison<'_, T> {
    pub(crate) fn apply_process(&self) -> Process {
        Process::apply(self.apply.id)
    }

    pub(crate) fn trail(&self) -> Trail {
        self.home.trail(self.capture.id)
    }

    /// Where the trail ends now.
    pub(crate) fn trail_end(&self) -> Result<End> {
        let end = self.trail().end()?;
        end.ok_or_else(|| Error::config(format!("capture {} has not run yet", self.capture.id)))
    }

    /// How far the apply has come in the trail now.
    pub(crate) fn checkpoint(&self) -> Result<Checkpoint> {
        let trail_id = self.trail_end()?.trail;
        Ok(self.home.checkpoint_in(self.apply.id, trail_id)?.unwrap_or_default())
    }

    /// Has a worker carry out a request, and runs it once for that if it is stopped.
    pub(crate) async fn request(&self, process: Process, kind: RequestKind) -> Result<()> {
        let home = self.home.clone();
        tokio::task::spawn_blocking(move || control::request_and_wait(&home, process, kind))
            .await
            .map_err(Error::internal)?
    }

    /// Waits until all that the source has committed by now is in the trail. Returns where it ends.
    pub(crate) async fn wait_for_capture(&self) -> Result<Seq> {
        self.request(Process::capture(self.capture.id), RequestKind::Drain).await?;
        Ok(self.trail_end()?.seq)
    }

    /// Waits until the apply has written the trail through `seq`. Only a repair starts the apply.
    pub(crate) async fn wait_for_apply(&self, seq: Seq) -> Result<ApplyProgress> {
        let apply = self.apply_process();
        let may_gather = !self.apply.flush_interval.is_zero();
        let mut polls: u64 = 0;
        while self.checkpoint()?.seq < seq {
            polls += 1;
            let is_running = self.home.is_running(apply)?;
            if is_running && let Err(trouble) = control::check_not_failing(self.home, apply) {
                tracing::warn!("{trouble}");
                return Ok(ApplyProgress::Stopped);
            }
            if !is_running && !self.options.repair {
                return Ok(ApplyProgress::Stopped);
            }
            if !is_running {
                self.run_apply_until(|| Ok(self.checkpoint()?.seq >= seq)).await?;
            } else if may_gather && polls.is_multiple_of(POLLS_PER_FLUSH_REQUEST) {
                self.request(apply, RequestKind::Drain).await?;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(ApplyProgress::CaughtUp)
    }

    /// Runs the stopped apply once. Its failure counts only if it has not done what was wanted, as
    /// it also fails for a table that is suspended.
    pub(crate) async fn run_apply_until(&self, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let home = self.home.clone();
        let apply = self.apply_process();
        let run = tokio::task::spawn_blocking(move || control::run_once(&home, apply));
        let outcome = run.await.map_err(Error::internal)?;
        if is_done()? { Ok(()) } else { outcome }
    }

    /// Waits for the capture, and then for the apply unless that is stopped.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        let captured = self.wait_for_capture().await?;
        self.wait_for_apply(captured).await?;
        Ok(())
    }
}
