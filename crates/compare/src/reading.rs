//! Reads one table from the source, the target and the trail, and groups what it sees by key.

use std::cell::RefCell;
use std::path::Path;
use std::sync::Arc;

use piste_apply_loop::{Membership, SubsetJudge};
use piste_connector::{LoadEvent, LoadJob, RateLimiter, Scan, TargetAdmin};
use piste_model::{Error, Result, Rows, Seq, WriteMode};
use piste_ops::LoadBar;
use tokio::sync::mpsc;
use uuid::Uuid;

use crate::compared_table::{ComparedTable, Subsets};
use crate::comparison::Comparison;
use crate::key_filter::KeyFilter;
use crate::log_replay::LogReplay;
use crate::observation::{Cells, Observation, SeenIn, encode_cells};
use crate::spill::Spill;
use crate::trail_changes::{TrailChanges, TrailContent};

/// How much of each of the source's rows a reading keeps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SourceDetail {
    Digests,
    /// The values too, which a repair writes to the target.
    WholeRows,
}

/// The rows of both ends as they were read at one time, and the changes that may explain them.
pub(crate) struct Reading<'a> {
    table: &'a ComparedTable,
    /// Both ends are read at once, in one task.
    spill: RefCell<Spill>,
    filter: KeyFilter,
    /// The target had every change through this number when the reading began.
    pub(crate) applied: Seq,
}

impl<'a> Reading<'a> {
    /// Reads the rows that the filter selects, from the source and the target at once.
    pub(crate) async fn of_both_ends<T: TargetAdmin>(
        comparison: &Comparison<'_, T>,
        table: &'a ComparedTable,
        subset: Option<&SubsetJudge<'_, T>>,
        filter: KeyFilter,
        detail: SourceDetail,
    ) -> Result<Self> {
        let folder = comparison.home.state_directory(comparison.apply_process());
        let spill = Spill::new(&folder);
        let subsets = match &filter {
            KeyFilter::Values(values) => table.subsets(values.iter().cloned().collect()),
            KeyFilter::AllRows => None,
        };
        let (source_subset, target_subset) = match subsets {
            Some(Subsets { in_source, in_target }) => (Some(in_source), Some(in_target)),
            None => (None, None),
        };
        let applied = comparison.checkpoint()?.seq;
        let reading = Self { table, spill: RefCell::new(spill), filter, applied };

        let (source_sender, source_receiver) = mpsc::channel(1);
        let (target_sender, target_receiver) = mpsc::channel(1);
        let job = LoadJob {
            table: piste_capture_loop::followed_table(&table.definition),
            last_key: None,
            snapshot: false,
            watermark: Uuid::new_v4(),
            rate_limiter: comparison.capture.load_rate.map(|rate| Arc::new(RateLimiter::new(rate))),
            connections: None,
            events: source_sender,
        };
        // The block owns the job, so that its channel closes when the scan ends.
        let scan_source =
            async move { comparison.loader.scan(&Scan { job, subset: source_subset }).await };
        tokio::try_join!(
            scan_source,
            reading.receive_source_rows(source_receiver, subset, detail),
            comparison.target.scan(&table.binding, target_subset.as_ref(), target_sender),
            reading.receive_target_rows(target_receiver, &folder),
        )
        .map_err(|error| error.context(format!("reading {}", table.route.name())))?;
        Ok(reading)
    }

    async fn receive_source_rows(
        &self,
        mut events: mpsc::Receiver<(Uuid, LoadEvent)>,
        subset: Option<&SubsetJudge<'_, impl TargetAdmin>>,
        detail: SourceDetail,
    ) -> Result<()> {
        let name = self.table.route.name();
        let mut bar = LoadBar::new("comparing", name.to_string(), 0);
        while let Some((_, event)) = events.recv().await {
            match event {
                LoadEvent::Estimate(rows) => bar.expect_rows(rows),
                LoadEvent::Rows { rows, .. } => {
                    bar.add_rows(rows.len() as u64);
                    let mut rows = self.table.as_in_trail(rows);
                    if let Some(subset) = subset {
                        let memberships = subset.memberships(&[&rows]).await?.concat();
                        let may_be_in = memberships.iter().map(|row| *row != Membership::Out);
                        rows = rows.filter(&may_be_in.collect::<Vec<_>>())?;
                    }
                    self.add_source_rows(&rows, detail)?;
                }
                LoadEvent::Waiting(Some(reason)) => {
                    tracing::info!("reading {name} waits for {reason}");
                }
                LoadEvent::Waiting(None) | LoadEvent::Done(_) => {}
            }
        }
        Ok(())
    }

    fn add_source_rows(&self, trail_rows: &Rows, detail: SourceDetail) -> Result<()> {
        self.table.digest_rows(&self.table.as_in_target(trail_rows), |row, key, digests| {
            let row_json = match detail {
                SourceDetail::Digests => Vec::new(),
                SourceDetail::WholeRows => self.row_as_json(trail_rows, row)?,
            };
            self.add(&key, SeenIn::Source, digests, &row_json)
        })
    }

    fn row_as_json(&self, trail_rows: &Rows, row: usize) -> Result<Vec<u8>> {
        let mut cells = Cells::new();
        for (index, column) in self.table.definition.table.columns.iter().enumerate() {
            cells.push(trail_rows.text(column.logical, row, index));
        }
        encode_cells(&cells)
    }

    async fn receive_target_rows(
        &self,
        mut pieces: mpsc::Receiver<Rows>,
        folder: &Path,
    ) -> Result<()> {
        if self.table.route.mode == WriteMode::Changelog {
            let mut log = LogReplay::new(self.table, folder);
            while let Some(rows) = pieces.recv().await {
                log.add(&rows)?;
            }
            return log.finish(|key, digests| self.add(key, SeenIn::Target, digests, &[]));
        }
        while let Some(rows) = pieces.recv().await {
            let rows = self.table.without_past(rows)?;
            self.table.digest_rows(&rows, |_, key, digests| {
                self.add(&key, SeenIn::Target, digests, &[])
            })?;
        }
        Ok(())
    }

    /// Adds the table's changes in a part of the trail.
    pub(crate) async fn add_changes(
        &self,
        changes: TrailChanges<'_, impl TargetAdmin>,
        after: Seq,
        through: Seq,
    ) -> Result<TrailContent> {
        changes
            .visit(after, through, |key, seen_in, digests| self.add(key, seen_in, digests, &[]))
            .await
    }

    fn add(&self, key: &Cells, seen_in: SeenIn, digests: &[u64], row_json: &[u8]) -> Result<()> {
        if !self.filter.selects(key) {
            return Ok(());
        }
        let observation = Observation::encode(seen_in, digests, row_json);
        self.spill.borrow_mut().push(&encode_cells(key)?, &observation)
    }

    /// Calls `visit` with each key, as JSON, and all that was seen of it.
    pub(crate) fn for_each_key(
        &self,
        mut visit: impl FnMut(&[u8], &[Observation<'_>]) -> Result<()>,
    ) -> Result<()> {
        let columns = self.table.judged.len();
        self.spill.borrow_mut().for_each_group(&mut |key_json, entries| {
            let mut observations = Vec::with_capacity(entries.len());
            for entry in entries {
                let decoded = Observation::decode(entry, columns);
                observations
                    .push(decoded.ok_or_else(|| Error::internal("a spilled row is short"))?);
            }
            visit(key_json, &observations)
        })
    }
}
