//! The stores that a home's processes use, as commands see them, and the status of all in them.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use piste_home::{Home, Process, ProcessKind, Settings, SharedPipeline, StoreSettings};
use piste_model::Result;
use piste_store::{Pipeline, Store};

use crate::retention::{bytes_of, describe_retention_holds};
use crate::status::{ProcessStatus, Status, StoreStatus};

/// What has been read of a store serves for this long, since each request costs money.
const MAX_AGE: Duration = Duration::from_secs(2);
const CACHE_BYTES: u64 = 64 << 20;

/// One reading of a store. The pipeline is `None` if there is no trail yet.
struct Reading {
    settings: StoreSettings,
    pipeline: Result<Option<Arc<Pipeline>>>,
    time: Instant,
}

/// Opens each store when it is first needed, and keeps it open.
pub struct Stores {
    home: Home,
    readings: Mutex<Vec<Reading>>,
}

impl Stores {
    pub fn new(home: &Home) -> Self {
        Self { home: home.local(), readings: Mutex::default() }
    }

    /// The home with only its own files.
    pub fn home(&self) -> &Home {
        &self.home
    }

    fn pipeline(&self, settings: &StoreSettings) -> Result<Option<Arc<Pipeline>>> {
        let mut readings = self.readings.lock().unwrap_or_else(PoisonError::into_inner);
        let index = readings.iter().position(|reading| reading.settings == *settings);
        let earlier = index.map(|index| readings.swap_remove(index));
        let reading = match earlier {
            Some(earlier) if earlier.time.elapsed() < MAX_AGE => earlier,
            earlier => {
                let pipeline = match earlier.and_then(|earlier| earlier.pipeline.ok().flatten()) {
                    Some(pipeline) => pipeline.refresh().map(|()| Some(pipeline)),
                    None => Store::open(settings).and_then(|store| {
                        store.block_on(Pipeline::for_command(&self.home, &store, CACHE_BYTES))
                    }),
                };
                Reading { settings: settings.clone(), pipeline, time: Instant::now() }
            }
        };
        let pipeline = reading.pipeline.clone();
        readings.push(reading);
        pipeline
    }

    /// The home as a process with these settings sees it. That is the plain home unless the process
    /// has a store with a trail.
    pub fn view_for(&self, kind: ProcessKind, settings: &Settings) -> Result<Home> {
        let Some(store) = self.home.store_for(kind, settings)? else {
            return Ok(self.home.clone());
        };
        let Some(pipeline) = self.pipeline(&store)? else { return Ok(self.home.clone()) };
        pipeline.require_name(settings.capture_name().unwrap_or(pipeline.name()))?;
        Ok(self.home.with_pipeline(pipeline))
    }

    /// The same for a process that is prepared here.
    pub fn view_of(&self, process: Process) -> Result<Home> {
        self.view_for(process.kind, &self.home.settings(process)?)
    }

    /// A view of each store that has a trail, with the store's settings.
    pub fn views(&self) -> Result<Vec<(StoreSettings, Home)>> {
        let mut views: Vec<(StoreSettings, Home)> = Vec::new();
        for process in self.home.processes()? {
            // Settings that cannot be read name no store.
            if let Ok(Some(store)) = self.home.store_of(process)
                && views.iter().all(|(other, _)| other.url != store.url)
            {
                views.extend(
                    Some(self.view_of(process)?)
                        .filter(Home::has_pipeline)
                        .map(|view| (store, view)),
                );
            }
        }
        Ok(views)
    }

    /// The status of the selected processes, here and elsewhere, each with the view that it is in.
    pub fn statuses(
        &self,
        is_selected: impl Fn(&Process) -> bool,
    ) -> Result<Vec<(Home, ProcessStatus)>> {
        let mut statuses = Vec::new();
        let mut urls = Vec::new();
        for process in self.home.processes()? {
            // The status reports settings that cannot be read.
            let store = self.home.store_of(process).ok().flatten();
            let view = if store.is_some() { self.view_of(process) } else { Ok(self.home.clone()) };
            let (view, failure) =
                view.map_or_else(|error| (self.home.clone(), Some(error)), |view| (view, None));
            let mut shown = Vec::from_iter(view.elsewhere(process).is_none().then_some(process));
            if let Some(store) =
                store.filter(|store| view.has_pipeline() && !urls.contains(&store.url))
            {
                shown.extend(
                    view.processes()?.into_iter().filter(|&other| view.elsewhere(other).is_some()),
                );
                urls.push(store.url);
            }
            for process in shown.into_iter().filter(&is_selected) {
                let mut status = self.status_in(&view, process);
                if let Some(failure) = &failure {
                    status.healthy = false;
                    status.problems.push(format!(
                        "its lag, and the processes on other hosts, are not known: {failure}"
                    ));
                }
                statuses.push((view.clone(), status));
            }
        }
        statuses.sort_by_key(|(_, status)| status.process);
        Ok(statuses)
    }

    fn status_in(&self, view: &Home, process: Process) -> ProcessStatus {
        if process.kind != ProcessKind::Capture || !view.has_pipeline() {
            return ProcessStatus::of(view, process);
        }
        let is_here = view.elsewhere(process).is_none();
        let mut status = ProcessStatus::of(if is_here { &self.home } else { view }, process);
        match store_status(view, process.id) {
            Ok(store) => status.store = store,
            Err(error) => {
                status.healthy = false;
                status.problems.push(error.to_string());
            }
        }
        status
    }

    /// The status of the selected processes. One with more than `max_lag` is unhealthy.
    pub fn status(
        &self,
        is_selected: impl Fn(&Process) -> bool,
        max_lag: Option<Duration>,
    ) -> Result<Status> {
        let mut processes: Vec<_> =
            self.statuses(is_selected)?.into_iter().map(|(_, status)| status).collect();
        if let Some(max_lag) = max_lag {
            processes.iter_mut().for_each(|status| status.check_lag(max_lag));
        }
        let healthy = !processes.is_empty() && processes.iter().all(|status| status.healthy);
        Ok(Status { healthy, processes })
    }
}

fn store_status(view: &Home, capture: u32) -> Result<Option<StoreStatus>> {
    let trail = view.trail(capture);
    let Some(end) = trail.end()? else { return Ok(None) };
    let segments = trail.segments(&end)?;
    Ok(Some(StoreStatus {
        url: trail.directory().display().to_string(),
        bytes: bytes_of(&trail, &segments)?,
        files: segments.len(),
        held_by: describe_retention_holds(view, capture, &end)?,
    }))
}
