//! Loads: copies of whole tables into the trail, which run beside the change stream.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use piste_connector::{
    ConnectionBudget, LoadEvent, LoadJob, Loaded, Loader, RateLimiter, reload_command,
};
use piste_home::{CaptureConfig, Home};
use piste_model::{Error, Position, Result, Rows, TableDef, TableId};
use piste_ops::{LoadBar, Reporter, Worker};
use piste_rules::{Mapping, Projection};
use piste_trail::{CaptureState, LoadBegin, LoadEnd, LoadPhase, LoadRows, Record, Writer};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::Instant;
use uuid::Uuid;

use crate::define::{followed_table, projections};
use crate::gap::trail_end;

/// A load that has failed is tried again after this long, and then after twice as long each time.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(30);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(3600);
/// The same after a transient error.
const FIRST_TRANSIENT_DELAY: Duration = Duration::from_millis(500);
const MAX_TRANSIENT_DELAY: Duration = Duration::from_secs(60);
/// So many transient errors in a row are no problem yet, and `--once` waits for the next try.
const MAX_QUIET_FAILURES: u32 = 3;

/// What a load's task reports, after the watermark that identifies the load.
pub(crate) type LoadMessage = (Uuid, LoadEvent);

/// Runs the loads that the trail has planned, each in a task, and writes their rows to the trail.
pub(crate) struct Loads<L> {
    /// The id of the capture process, for the advice in messages.
    capture: u32,
    /// Dropped with its connections once every table has been read.
    loader: Option<Arc<L>>,
    mapping: Mapping,
    /// How many tables may be read at once.
    max_parallel: usize,
    connections: Arc<ConnectionBudget>,
    rate_limiter: Option<Arc<RateLimiter>>,
    /// Some loads wait for their turn. That is assumed until the trail has first been looked at.
    has_queued: bool,
    active: BTreeMap<TableId, ActiveLoad>,
    postponed: BTreeMap<TableId, PostponedLoad>,
    tasks: JoinSet<()>,
    sender: mpsc::Sender<LoadMessage>,
    messages: mpsc::Receiver<LoadMessage>,
    home: Home,
    reporter: Reporter,
}

/// A load that has begun. It ends when its rows are read and its watermark has arrived.
struct ActiveLoad {
    /// As the trail defines it.
    table: Arc<TableDef>,
    projections: Vec<Projection>,
    task: AbortHandle,
    watermark: Uuid,
    /// Present once the watermark has arrived.
    watermark_position: Option<Position>,
    /// Present once all its rows are read.
    loaded: Option<Loaded>,
    rows: u64,
    progress_bar: Option<LoadBar>,
}

/// A load's failure that a retry will not fix, but that a schema change might explain.
pub(crate) struct LoadFailure {
    table: TableId,
    /// The version of the table that was being read.
    version: u32,
    error: Error,
}

/// A load that failed for a reason of its table's own, and waits for a retry. The others go on.
struct PostponedLoad {
    failure: LoadFailure,
    /// How often it has failed since it last sent rows.
    failures: u32,
    retry_at: Instant,
}

impl PostponedLoad {
    fn is_problem(&self) -> bool {
        !self.failure.error.is_transient() || self.failures > MAX_QUIET_FAILURES
    }
}

impl<L: Loader> Loads<L> {
    pub(crate) fn new(config: &CaptureConfig, worker: &Worker) -> Self {
        let (sender, messages) = mpsc::channel(config.load_parallel);
        Self {
            capture: config.id,
            loader: None,
            mapping: config.mapping.clone(),
            max_parallel: config.load_parallel,
            connections: Arc::new(ConnectionBudget::new(config.load_parallel)),
            rate_limiter: config.load_rate.map(|rate| Arc::new(RateLimiter::new(rate))),
            has_queued: true,
            active: BTreeMap::new(),
            postponed: BTreeMap::new(),
            tasks: JoinSet::new(),
            sender,
            messages,
            home: worker.home.clone(),
            reporter: worker.reporter.clone(),
        }
    }

    /// Whether no load is active or queued. Those that are a problem do not count.
    pub(crate) fn are_done(&self) -> bool {
        !self.has_queued
            && self.active.is_empty()
            && self.postponed.values().all(PostponedLoad::is_problem)
    }

    /// Why each postponed load failed.
    pub(crate) fn failures(&self) -> impl Iterator<Item = Error> {
        let problems = self.postponed.values().filter(|postponed| postponed.is_problem());
        problems.map(|postponed| postponed.failure.error.clone())
    }

    /// Gives up the loads that a schema change or a moved row has overtaken.
    fn drop_outdated(&mut self, state: &CaptureState) {
        self.active.retain(|&id, load| {
            let phase = state.tables.get(&id).map(|table| &table.load);
            let is_current = matches!(phase, Some(LoadPhase::Reading { .. }));
            if !is_current {
                load.task.abort();
                self.reporter.forget_load(id);
            }
            is_current
        });
        self.postponed.retain(|id, postponed| {
            state.tables.get(id).is_some_and(|table| {
                let is_same_version = table.definition.table.version == postponed.failure.version;
                is_same_version && table.load != LoadPhase::Idle
            })
        });
    }

    /// Sets a failed load aside until its retry, unless its table has been defined anew meanwhile.
    pub(crate) fn postpone(&mut self, mut failure: LoadFailure, state: &CaptureState) {
        let id = failure.table;
        let Some(table) = state.tables.get(&id) else { return };
        if table.definition.table.version != failure.version {
            return;
        }
        self.active.remove(&id);
        self.reporter.forget_load(id);
        let earlier_failures = self.postponed.get(&id).map_or(0, |last| last.failures);
        let factor = 2_u32.saturating_pow(earlier_failures);
        let delay = if failure.error.is_transient() {
            failure.error = failure.error.advice("The other tables go on, and this one is retried");
            FIRST_TRANSIENT_DELAY.saturating_mul(factor).min(MAX_TRANSIENT_DELAY)
        } else {
            let reload = reload_command(self.capture, Some(&table.definition.unmapped().name));
            failure.error = failure.error.advice(format!(
                "The other tables go on. Once that is corrected, restart the capture or run {reload}"
            ));
            FIRST_RETRY_DELAY.saturating_mul(factor).min(MAX_RETRY_DELAY)
        };
        let retry_at = Instant::now() + delay;
        let failures = earlier_failures + 1;
        self.postponed.insert(id, PostponedLoad { failure, failures, retry_at });
    }

    /// Voids the rows of all unfinished loads, which then begin again.
    pub(crate) fn restart_unfinished(&mut self, writer: &mut Writer) -> Result<()> {
        for (id, load) in std::mem::take(&mut self.active) {
            load.task.abort();
            self.reporter.forget_load(id);
        }
        let mut resumable = Vec::new();
        for (&id, table) in &writer.state().tables {
            if let LoadPhase::Reading { last_key: Some(_), .. } = table.load {
                tracing::info!(
                    "the load of {} starts again, as the source has restarted or failed over",
                    table.definition.table.name
                );
                resumable.push(id);
            }
        }
        resumable.into_iter().try_for_each(|id| void_rows(id, writer))
    }

    /// Begins loads until `loadparallel` tables are being read.
    pub(crate) fn begin_due(
        &mut self,
        writer: &mut Writer,
        new_loader: impl FnOnce() -> L,
    ) -> Result<()> {
        self.drop_outdated(writer.state());
        let due = self.due_tables(writer.state());
        let reading = self.active.values().filter(|load| load.loaded.is_none()).count();
        self.has_queued = reading + due.len() > self.max_parallel;
        if reading == 0 && due.is_empty() {
            self.loader = None;
            return Ok(());
        }
        let loader = self.loader.get_or_insert_with(|| Arc::new(new_loader())).clone();
        let free_turns = self.max_parallel.saturating_sub(reading);
        for id in due.into_iter().take(free_turns) {
            self.begin(id, writer, loader.clone())?;
        }
        Ok(())
    }

    /// The tables whose loads could begin now. Interrupted ones come first, because applies hold
    /// the trail for them.
    fn due_tables(&self, state: &CaptureState) -> Vec<TableId> {
        let is_postponed =
            |id| self.postponed.get(&id).is_some_and(|load| Instant::now() < load.retry_at);
        let mut interrupted = Vec::new();
        let mut planned = Vec::new();
        for (&id, table) in &state.tables {
            if table.load == LoadPhase::Idle || self.active.contains_key(&id) || is_postponed(id) {
                continue;
            }
            if table.load == LoadPhase::Planned {
                planned.push(id);
            } else {
                interrupted.push(id);
            }
        }
        interrupted.append(&mut planned);
        interrupted
    }

    /// Spawns a table's load. It goes on after the last key in the trail, if there is one, and
    /// otherwise begins a new generation.
    fn begin(&mut self, id: TableId, writer: &mut Writer, loader: Arc<L>) -> Result<()> {
        let state = writer.state();
        let Some(captured) = state.tables.get(&id) else {
            return Err(Error::internal(format!(
                "table {id} is due to load, but not in the trail"
            )));
        };
        let followed = followed_table(&captured.definition);
        let table = captured.definition.table.clone();
        let projections = projections(&self.mapping, &captured.definition)?;
        let name = followed.table.name.to_string();
        let needs_snapshot = matches!(
            captured.load,
            LoadPhase::NeedsSnapshot | LoadPhase::Reading { snapshot: true, .. }
        );
        let (rows, last_key) = match captured.load.clone() {
            LoadPhase::Reading { rows, last_key: Some(last_key), .. } => {
                tracing::info!("resuming the load of {name} after {rows} rows");
                (rows, Some(last_key))
            }
            _ => {
                let manner = if needs_snapshot { " again, from one snapshot" } else { "" };
                tracing::info!("loading {name}{manner}");
                writer.append(Record::LoadBegin(LoadBegin {
                    table: id,
                    generation: captured.generation + 1,
                    position: trail_end(state).position,
                    snapshot: needs_snapshot || followed.table.is_keyless(),
                }))?;
                (0, None)
            }
        };
        let watermark = self.home.machine().new_id();
        let progress_bar = Some(LoadBar::new("loading", name.clone(), rows));
        let has_several_connections = self.max_parallel > 1 && self.rate_limiter.is_none();
        let job = LoadJob {
            table: followed,
            last_key,
            // Replaying changes as upserts needs a key in the trail too.
            snapshot: needs_snapshot || table.is_keyless(),
            watermark,
            rate_limiter: self.rate_limiter.clone(),
            connections: has_several_connections.then(|| self.connections.clone()),
            events: self.sender.clone(),
        };
        let connections = self.connections.clone();
        let task = self.tasks.spawn(async move {
            let counted = connections.take();
            let outcome = loader.load(&job).await;
            drop(counted);
            let outcome = outcome.map_err(|error| error.context(format!("loading {name}")));
            // It fails only when nobody is left to tell.
            let _ = job.send(LoadEvent::Done(outcome)).await;
        });
        let load = ActiveLoad {
            table,
            projections,
            task,
            watermark,
            watermark_position: None,
            loaded: None,
            rows,
            progress_bar,
        };
        self.active.insert(id, load);
        Ok(())
    }

    /// Waits for a load to report. Safe to cancel.
    pub(crate) async fn next_message(&mut self) -> Result<LoadMessage> {
        loop {
            let joined = tokio::select! {
                biased;
                Some(message) = self.messages.recv() => return Ok(message),
                Some(joined) = self.tasks.join_next() => joined,
            };
            if let Err(error) = joined
                && error.is_panic()
            {
                return Err(Error::internal(error));
            }
        }
    }

    /// Acts on what a load has reported. If it has failed for good, returns that failure, which
    /// the caller passes to [`Self::postpone`] once it is clear that no schema change explains it.
    pub(crate) fn handle(
        &mut self,
        (watermark, event): LoadMessage,
        writer: &mut Writer,
    ) -> Result<Option<LoadFailure>> {
        self.drop_outdated(writer.state());
        let sender = self.active.iter_mut().find(|(_, load)| load.watermark == watermark);
        let Some((&id, load)) = sender else { return Ok(None) };
        match event {
            LoadEvent::Estimate(estimated_rows) => {
                if let Some(bar) = &load.progress_bar {
                    bar.expect_rows(estimated_rows);
                }
                self.reporter.set_load_estimate(id, estimated_rows);
            }
            LoadEvent::Waiting(reason) => {
                if let Some(reason) = &reason {
                    tracing::info!("the load of {} waits for {reason}", load.table.name);
                }
                self.reporter.set_load_wait(id, reason);
            }
            LoadEvent::Rows { rows, last_key } => {
                // Only a load that can go on from here has got past its failures.
                if last_key.is_some() {
                    self.postponed.remove(&id);
                }
                load.write_rows(rows, last_key, writer, &self.reporter)?;
            }
            LoadEvent::Done(Err(error)) => {
                let failure = LoadFailure { table: id, version: load.table.version, error };
                if !failure.error.is_transient() {
                    return Ok(Some(failure));
                }
                tracing::warn!("{} (trying again)", failure.error);
                self.postpone(failure, writer.state());
            }
            LoadEvent::Done(Ok(Loaded::OutOfOrder)) => {
                tracing::info!(
                    "the load of {} starts again, as its order has changed",
                    load.table.name
                );
                self.active.remove(&id);
                void_rows(id, writer)?;
            }
            LoadEvent::Done(Ok(loaded)) => {
                load.loaded = Some(loaded);
                load.progress_bar = None;
                self.end_complete(writer)?;
            }
        }
        Ok(None)
    }

    /// Notes the watermarks that the trail has passed, and ends the loads that waited for them.
    pub(crate) fn note_watermarks(
        &mut self,
        arrived: &[(Uuid, Position)],
        writer: &mut Writer,
    ) -> Result<()> {
        self.drop_outdated(writer.state());
        for (watermark, position) in arrived {
            if let Some(load) = self.active.values_mut().find(|load| load.watermark == *watermark) {
                load.watermark_position = Some(position.clone());
            }
        }
        self.end_complete(writer)
    }

    /// Writes the end of each load that has both its rows and its watermark.
    fn end_complete(&mut self, writer: &mut Writer) -> Result<()> {
        for (id, load) in self.active.extract_if(.., |_, load| load.is_complete()) {
            let snapshot = match load.loaded {
                Some(Loaded::At(position)) => Some(position),
                Some(Loaded::AtWatermark) => load.watermark_position,
                _ => None,
            };
            writer.append(Record::LoadEnd(LoadEnd { table: id, snapshot }))?;
            self.reporter.forget_load(id);
            tracing::info!("loaded {}: {} rows", load.table.name, load.rows);
        }
        Ok(())
    }
}

/// Voids the rows that a table's load has sent, so that it begins again.
fn void_rows(id: TableId, writer: &mut Writer) -> Result<()> {
    let state = writer.state();
    let Some(table) = state.tables.get(&id) else { return Ok(()) };
    let LoadPhase::Reading { snapshot, .. } = table.load else { return Ok(()) };
    let generation = table.generation + 1;
    let position = trail_end(state).position;
    writer.append(Record::LoadBegin(LoadBegin { table: id, generation, position, snapshot }))?;
    Ok(())
}

impl ActiveLoad {
    fn is_complete(&self) -> bool {
        self.loaded.is_some() && self.watermark_position.is_some()
    }

    /// Whether the rules let every column of the key into the trail as it is.
    fn reveals_key(&self) -> bool {
        self.projections.iter().all(|step| step.source.key.iter().all(|&key| step.reveals(key)))
    }

    /// Applies the rules to rows that were read, appends them to the trail, and counts them.
    fn write_rows(
        &mut self,
        mut rows: Rows,
        last_key: Option<Vec<String>>,
        writer: &mut Writer,
        reporter: &Reporter,
    ) -> Result<()> {
        let count = rows.len() as u64;
        // The last key must not reach the trail if the rules hide it.
        let last_key = if self.reveals_key() { last_key } else { None };
        for step in &self.projections {
            rows = step.rows(&rows);
        }
        let header = LoadRows { table: self.table.id, version: self.table.version, last_key };
        writer.append(Record::LoadRows(header, rows))?;
        self.rows += count;
        reporter.record(|activity| activity.of(&self.table).loaded += count);
        if let Some(bar) = &mut self.progress_bar {
            bar.add_rows(count);
            reporter.set_load_time_left(self.table.id, bar.time_left());
        }
        Ok(())
    }
}
