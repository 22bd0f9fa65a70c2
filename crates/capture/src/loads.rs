//! Loads, which run beside the change stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use piste_connector::{LoadEvent, LoadJob, Loaded, Loader, RateLimiter, reload_command};
use piste_home::{CaptureConfig, Home};
use piste_model::{Error, Position, Result, TableDef, TableId};
use piste_ops::{LoadBar, Reporter, Worker};
use piste_rules::{Mapping, Projection};
use piste_trail::{CaptureState, LoadBegin, LoadEnd, LoadPhase, LoadRows, Record, Writer};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;
use uuid::Uuid;

use crate::define::{projections, tracked};

/// A load that has failed is tried again after this long, and then after twice as long each time.
const FIRST_RETRY: Duration = Duration::from_secs(30);
const MAX_RETRY: Duration = Duration::from_secs(3600);

pub(crate) struct Loads<L> {
    /// The id of the capture process, for the way out in messages.
    capture: u32,
    /// Dropped with its connections once every table has been read.
    loader: Option<Arc<L>>,
    mapping: Mapping,
    parallel: usize,
    rate_limiter: Option<Arc<RateLimiter>>,
    waiting: bool,
    begun: BTreeMap<TableId, Load>,
    failed: BTreeMap<TableId, Failure>,
    tasks: JoinSet<()>,
    sender: mpsc::Sender<(Uuid, LoadEvent)>,
    events: mpsc::Receiver<(Uuid, LoadEvent)>,
    home: Home,
    reporter: Reporter,
}

/// A load ends when its rows are read and its mark has come through the change stream.
struct Load {
    table: Arc<TableDef>,
    projections: Vec<Projection>,
    task: AbortHandle,
    watermark: Uuid,
    marked_at: Option<Position>,
    read: Option<Loaded>,
    rows: u64,
    bar: Option<LoadBar>,
}

/// A load that failed for a reason of its table's own. The other tables go on.
struct Failure {
    version: u32,
    error: Error,
    pause: Duration,
    retry_at: Instant,
}

impl<L: Loader> Loads<L> {
    pub(crate) fn new(config: &CaptureConfig, worker: &Worker) -> Self {
        let (sender, events) = mpsc::channel(config.load_parallel);
        Self {
            capture: config.id,
            loader: None,
            mapping: config.mapping.clone(),
            parallel: config.load_parallel,
            rate_limiter: config.load_rate.map(|rate| Arc::new(RateLimiter::new(rate))),
            waiting: true,
            begun: BTreeMap::new(),
            failed: BTreeMap::new(),
            tasks: JoinSet::new(),
            sender,
            events,
            home: worker.home.clone(),
            reporter: worker.reporter.clone(),
        }
    }

    pub(crate) fn are_done(&self) -> bool {
        !self.waiting && self.begun.is_empty()
    }

    /// Gives up the loads that a schema change or a moved row has overtaken.
    fn drop_outdated(&mut self, state: &CaptureState) {
        self.begun.retain(|id, load| {
            let current = state
                .tables
                .get(id)
                .is_some_and(|table| matches!(table.load, LoadPhase::Reading { .. }));
            if !current {
                load.task.abort();
                self.reporter.forget_load(*id);
            }
            current
        });
        self.failed.retain(|id, failure| {
            state.tables.get(id).is_some_and(|table| {
                table.definition.table.version == failure.version && table.load != LoadPhase::Idle
            })
        });
    }

    /// Sets a load aside until its retry, unless its table has been defined anew meanwhile.
    pub(crate) fn fail(&mut self, id: TableId, version: u32, error: Error, state: &CaptureState) {
        let Some(table) = state.tables.get(&id) else { return };
        if table.definition.table.version != version {
            return;
        }
        self.begun.remove(&id);
        self.reporter.forget_load(id);
        let reload = reload_command(self.capture, Some(&table.definition.shape().name));
        let error = error.advice(format!(
            "The other tables go on. Once that is corrected, restart the capture or run {reload}"
        ));
        let pause = self.failed.get(&id).map_or(FIRST_RETRY, |last| MAX_RETRY.min(2 * last.pause));
        self.failed.insert(id, Failure { version, error, pause, retry_at: Instant::now() + pause });
    }

    pub(crate) fn failures(&self) -> impl Iterator<Item = Error> {
        self.failed.values().map(|failure| failure.error.clone())
    }

    /// Voids the rows of all unfinished loads, which then begin again.
    pub(crate) fn start_again(&mut self, writer: &mut Writer) -> Result<()> {
        for (id, load) in std::mem::take(&mut self.begun) {
            load.task.abort();
            self.reporter.forget_load(id);
        }
        let state = writer.state();
        let position = state.point.clone().unwrap_or_default().position;
        let mut records = Vec::new();
        for (&id, table) in &state.tables {
            if let LoadPhase::Reading { snapshot, last_key: Some(_), .. } = table.load {
                tracing::info!(
                    "the load of {} starts again, as the source has restarted or failed over",
                    table.definition.table.name
                );
                let generation = table.generation + 1;
                let position = position.clone();
                records.push(LoadBegin { table: id, generation, position, snapshot });
            }
        }
        for begin in records {
            writer.append(Record::LoadBegin(begin))?;
        }
        Ok(())
    }

    /// Begins loads until `parallel` tables are being read.
    pub(crate) fn begin_due(
        &mut self,
        writer: &mut Writer,
        loader: impl FnOnce() -> L,
    ) -> Result<()> {
        self.drop_outdated(writer.state());
        let is_set_aside =
            |id| self.failed.get(id).is_some_and(|failure| Instant::now() < failure.retry_at);
        let due = writer.state().tables.iter().filter(|(id, table)| {
            table.load != LoadPhase::Idle && !self.begun.contains_key(id) && !is_set_aside(*id)
        });
        // Interrupted loads go first: applies hold the trail for them.
        let mut due: Vec<_> =
            due.map(|(&id, table)| (table.load == LoadPhase::Planned, id)).collect();
        due.sort_unstable();
        let reading = self.begun.values().filter(|load| load.read.is_none()).count();
        self.waiting = reading + due.len() > self.parallel;
        if reading + due.len() == 0 {
            self.loader = None;
            return Ok(());
        }
        let loader = self.loader.get_or_insert_with(|| Arc::new(loader())).clone();
        due.into_iter()
            .take(self.parallel.saturating_sub(reading))
            .try_for_each(|(_, id)| self.begin(id, writer, loader.clone()))
    }

    fn begin(&mut self, id: TableId, writer: &mut Writer, loader: Arc<L>) -> Result<()> {
        let state = writer.state();
        let Some(captured) = state.tables.get(&id) else { return Ok(()) };
        let (source, table) = (tracked(&captured.definition), captured.definition.table.clone());
        let projections = projections(&self.mapping, &captured.definition)?;
        let name = source.table.name.to_string();
        let snapshot = matches!(
            captured.load,
            LoadPhase::NeedsSnapshot | LoadPhase::Reading { snapshot: true, .. }
        );
        let (rows, last_key) = match captured.load.clone() {
            LoadPhase::Reading { rows, last_key: last_key @ Some(_), .. } => {
                tracing::info!("resuming the load of {name} after {rows} rows");
                (rows, last_key)
            }
            _ => {
                tracing::info!(
                    "loading {name}{}",
                    if snapshot { " again, from one snapshot" } else { "" }
                );
                let position = state.point.clone().unwrap_or_default().position;
                let snapshot = snapshot || source.table.is_keyless();
                writer.append(Record::LoadBegin(LoadBegin {
                    table: id,
                    generation: captured.generation + 1,
                    position,
                    snapshot,
                }))?;
                (0, None)
            }
        };
        let (watermark, bar) =
            (self.home.machine().new_id(), Some(LoadBar::new("loading", name.clone(), rows)));
        // Replaying changes as upserts needs a key in the trail too.
        let snapshot = snapshot || table.is_keyless();
        let job = LoadJob {
            table: source,
            last_key,
            snapshot,
            watermark,
            rate_limiter: self.rate_limiter.clone(),
            events: self.sender.clone(),
        };
        let task = self.tasks.spawn(async move {
            let outcome = loader.load(&job).await.map_err(|e| e.context(format!("loading {name}")));
            // It fails only when nobody is left to tell.
            let _ = job.send(LoadEvent::Done(outcome)).await;
        });
        self.begun.insert(
            id,
            Load { table, projections, task, watermark, marked_at: None, read: None, rows, bar },
        );
        Ok(())
    }

    /// Waits for a load to report. Safe to cancel.
    pub(crate) async fn next_event(&mut self) -> Result<(Uuid, LoadEvent)> {
        loop {
            tokio::select! {
                biased;
                Some(event) = self.events.recv() => return Ok(event),
                Some(ended) = self.tasks.join_next() => if let Some(panic) = ended.err().filter(|error| error.is_panic()) {
                    return Err(Error::data(panic));
                },
            }
        }
    }

    /// Returns a failure that a schema change might explain, with its table and version.
    pub(crate) fn record(
        &mut self,
        watermark: Uuid,
        event: LoadEvent,
        writer: &mut Writer,
    ) -> Result<Option<(TableId, u32, Error)>> {
        self.drop_outdated(writer.state());
        let Some((&id, load)) = self.begun.iter_mut().find(|(_, load)| load.watermark == watermark)
        else {
            return Ok(None);
        };
        match event {
            LoadEvent::Estimate(estimated_rows) => {
                load.bar.iter().for_each(|bar| bar.expect_rows(estimated_rows));
                self.reporter.set_load_estimate(id, estimated_rows);
            }
            LoadEvent::Waiting(reason) => {
                if let Some(reason) = &reason {
                    tracing::info!("the load of {} waits for {reason}", load.table.name);
                }
                self.reporter.set_load_wait(id, reason);
            }
            LoadEvent::Rows { rows, last_key } => {
                let count = rows.len() as u64;
                // The last key must not reach the trail if the rules hide it.
                let last_key = last_key.filter(|_| {
                    load.projections
                        .iter()
                        .all(|step| step.source.key.iter().all(|&key| step.reveals(key)))
                });
                let rows = load.projections.iter().fold(rows, |rows, step| step.rows(&rows));
                writer.append(Record::LoadRows(
                    LoadRows { table: id, version: load.table.version, last_key },
                    rows,
                ))?;
                load.rows += count;
                self.reporter.record(|activity| activity.of(&load.table).loaded += count);
                load.bar.iter_mut().for_each(|bar| bar.add_rows(count));
            }
            LoadEvent::Done(Err(error)) if !error.is_transient() => {
                return Ok(Some((id, load.table.version, error)));
            }
            LoadEvent::Done(outcome) => {
                (load.read, load.bar) = (Some(outcome?), None);
                self.end_due(writer)?;
            }
        }
        Ok(None)
    }

    /// Notes marks that the trail has passed.
    pub(crate) fn passed(
        &mut self,
        watermarks: &[(Uuid, Position)],
        writer: &mut Writer,
    ) -> Result<()> {
        self.drop_outdated(writer.state());
        for (watermark, position) in watermarks {
            if let Some(load) = self.begun.values_mut().find(|load| load.watermark == *watermark) {
                load.marked_at = Some(position.clone());
            }
        }
        self.end_due(writer)
    }

    fn end_due(&mut self, writer: &mut Writer) -> Result<()> {
        let ended = |_: &TableId, load: &mut Load| load.read.is_some() && load.marked_at.is_some();
        for (id, load) in self.begun.extract_if(.., ended) {
            let snapshot = match load.read {
                Some(Loaded::At(position)) => Some(position),
                Some(Loaded::AtWatermark) => load.marked_at,
                _ => None,
            };
            writer.append(Record::LoadEnd(LoadEnd { table: id, snapshot }))?;
            self.reporter.forget_load(id);
            tracing::info!("loaded {}: {} rows", load.table.name, load.rows);
        }
        Ok(())
    }
}
