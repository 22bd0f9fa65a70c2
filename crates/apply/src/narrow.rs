//! Finds the rows that a target refuses, by halving, in transactions that are rolled back.

use std::collections::HashMap;
use std::ops::Range;

use piste_connector::Target;
use piste_model::{CommitId, Error, ErrorScope};

use crate::courier::Courier;
use crate::setback::{Setback, fingerprint};
use crate::steps::Step;

/// With more refused rows than this in one batch, the trouble is the table's.
const MAX_REFUSED: usize = 1000;

struct Prober<'a, T: Target> {
    courier: &'a Courier<'a, T>,
    step: &'a Step,
    fence: CommitId,
    /// Rows that pass stay written, which saves beginning again.
    open: bool,
}

impl<T: Target> Prober<'_, T> {
    async fn refusal(&mut self, rows: Range<usize>) -> Result<Option<Error>, Setback> {
        let (target, (job, _)) =
            (self.courier.target, self.courier.job(self.step.slice(rows)).await?);
        if !std::mem::replace(&mut self.open, true) {
            target
                .begin(self.fence, self.fence, &[], std::slice::from_ref(&self.step.route.table))
                .await?;
        }
        match target.write(&job.staged).await {
            Ok(_) => Ok(None),
            Err(error) if error.is_transient() => Err(error.into()),
            Err(error) => {
                self.open = false;
                target.rollback().await?;
                // Without the steps before it, a part may fail for reasons of its own.
                Ok(Some(error).filter(|error| error.scope == ErrorScope::Row))
            }
        }
    }

    /// The first refused row among `rows`, which are refused together, with the reason.
    async fn first(
        &mut self,
        mut rows: Range<usize>,
        error: Error,
    ) -> Result<Option<(usize, Error)>, Setback> {
        let mut shown = Some(error);
        while rows.len() > 1 {
            let middle = rows.start.midpoint(rows.end);
            shown = self.refusal(rows.start..middle).await?;
            rows = if shown.is_some() { rows.start..middle } else { middle..rows.end };
        }
        let error = if shown.is_some() { shown } else { self.refusal(rows.clone()).await? };
        Ok(error.map(|error| (rows.start, error)))
    }
}

/// The reason for each refused row, or only for the first unless `all`. Empty if no single row
/// explains the `error`.
pub(crate) async fn narrow<T: Target>(
    courier: &Courier<'_, T>,
    fence: CommitId,
    step: &Step,
    error: Error,
    all: bool,
) -> Result<HashMap<u64, String>, Setback> {
    let mut prober = Prober { courier, step, fence, open: false };
    let (mut refused, mut rest, mut error) = (HashMap::new(), 0..step.rows(), Some(error));
    while let Some(shown) = error.take()
        && let Some((row, reason)) = prober.first(rest.clone(), shown).await?
    {
        let chunks = step.slice(row..row + 1).chunks;
        refused.extend(
            chunks
                .iter()
                .map(|chunk| (fingerprint(&step.route.table, &chunk.rows, 0), reason.to_string())),
        );
        rest.start = row + 1;
        if refused.len() > MAX_REFUSED {
            refused.clear();
        } else if all && !rest.is_empty() {
            error = prober.refusal(rest.clone()).await?;
        }
    }
    courier.target.rollback().await?;
    Ok(refused)
}
