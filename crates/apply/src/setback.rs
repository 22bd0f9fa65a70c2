//! Why a batch did not go through, and what the next attempt knows because of that.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use piste_home::Policy;
use piste_model::{Error, ErrorClass, ErrorScope, Rows, TableDef, TableId};
use tokio::time::Instant;

use crate::Route;
use crate::steps::Step;

/// A stage that fails this often in a row is taken to be unusable, for this long.
const UPLOAD_ATTEMPTS: u32 = 3;
const BULK_PAUSE: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(crate) enum Setback {
    /// The connection or the process has to start over.
    Fatal(Error),
    /// What was planned from the last known checkpoint no longer holds.
    Void,
    /// Row counts or a unique index show a conflict.
    Conflict(Arc<Route>, Error),
    /// The target has refused some value of the step.
    Refused(Step, Error),
    /// `ontableerror` decides, unless another policy has.
    Table(Arc<Route>, Error, Option<Policy>),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

impl Setback {
    pub(crate) fn in_table(route: &Arc<Route>, error: Error) -> Self {
        match (error.class, error.scope) {
            (ErrorClass::Transient, _)
            | (ErrorClass::Config, ErrorScope::Process | ErrorScope::Bulk) => Self::Fatal(error),
            _ => Self::Table(route.clone(), error, None),
        }
    }

    pub(crate) fn in_step(step: &Step, error: Error) -> Self {
        let error = error.context(format!("writing {}", step.route.table.name));
        match error.scope {
            ErrorScope::Key => Self::Conflict(step.route.clone(), error),
            ErrorScope::Row if step.rows() > 0 => Self::Refused(step.clone(), error),
            _ => Self::in_table(&step.route, error),
        }
    }
}

#[derive(Default)]
pub(crate) struct Verdicts {
    /// Tables whose rows are looked up before they are written, and how often that has not helped.
    pub(crate) careful: HashMap<TableId, u32>,
    /// The server's reason for each row that it refuses, by [`fingerprint`].
    pub(crate) refused: HashMap<TableId, HashMap<u64, String>>,
    /// Tables whose part of the next batch is left out, with the error.
    pub(crate) skipped: HashMap<TableId, String>,
    /// Tables whose constraints could not be added.
    pub(crate) unconstrainable: HashSet<(TableId, u32)>,
    failed_uploads: u32,
    no_bulk: Option<(String, Instant)>,
}

impl Verdicts {
    /// Why nothing goes in bulk for now.
    pub(crate) fn no_bulk(&self) -> Option<&str> {
        self.no_bulk
            .as_ref()
            .filter(|(_, since)| since.elapsed() < BULK_PAUSE)
            .map(|(reason, _)| reason.as_str())
    }

    /// True if it is time to go on without bulk.
    pub(crate) fn upload_failed(&mut self, error: &Error) -> bool {
        self.failed_uploads += 1;
        let give_up = !error.is_transient() || self.failed_uploads >= UPLOAD_ATTEMPTS;
        if give_up && self.no_bulk().is_none() {
            tracing::warn!("going row by row for {} minutes: {error}", BULK_PAUSE.as_secs() / 60);
            self.no_bulk = Some((error.to_string(), Instant::now()));
        }
        give_up
    }

    /// A table stays careful for as long as each batch has a conflict.
    pub(crate) fn committed(&mut self, written: &HashSet<TableId>, conflicted: &HashSet<TableId>) {
        self.careful.retain(|table, _| conflicted.contains(table) || !written.contains(table));
        self.careful.values_mut().for_each(|failures| *failures = 0);
        self.refused.retain(|table, _| !written.contains(table));
        self.skipped.retain(|table, _| !written.contains(table));
        self.failed_uploads = 0;
    }
}

/// Names a row by its content, which stays the same however batches are cut.
pub(crate) fn fingerprint(table: &TableDef, rows: &Rows, row: usize) -> u64 {
    let mut hasher = DefaultHasher::new();
    // A formula may give another value each time.
    let copied = table
        .columns
        .iter()
        .enumerate()
        .filter(|(_, column)| column.role == piste_model::Role::Copied);
    copied.for_each(|(index, column)| rows.text(column.logical, row, index).hash(&mut hasher));
    hasher.finish()
}
