//! `/api/tables`: each table on its way to each target.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use piste_apply_loop::Routes;
use piste_home::{Home, ProcessKind};
use piste_model::{Checkpoint, Result};
use piste_ops::{Operations, ProcessStatus, Stores, TableLoad, Verdict, Verdicts};
use piste_trail::{CaptureState, Definition, Pause};
use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct Tables {
    tables: Vec<TableRow>,
}

#[derive(Serialize)]
struct TableRow {
    /// The name of the capture.
    pipeline: Option<String>,
    /// `None` while the capture has no apply.
    apply: Option<u32>,
    table: String,
    /// `None` also if a rule excludes it.
    target: Option<String>,
    state: TableStanding,
    /// How far the capture has read it, while it is loading.
    load: Option<TableLoad>,
    /// Since the process started.
    #[serde(flatten)]
    counts: Operations,
    last_change: Option<DateTime<Utc>>,
    comparison: Option<Verdict>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum TableStanding {
    Suspended,
    NeedsReload,
    CatchingUp,
    Loading,
    /// A worker that it needs is not at work.
    Waiting,
    Replicating,
    Released,
    /// The source has dropped it, or only its DDL is followed.
    NotCaptured,
    Excluded,
}

/// What an apply adds to its capture's view of the tables.
struct ApplyView<'a> {
    status: &'a ProcessStatus,
    routes: Routes,
    checkpoint: Checkpoint,
    verdicts: Verdicts,
    loads: HashMap<&'a str, &'a TableLoad>,
}

fn loads_of(status: &ProcessStatus) -> HashMap<&str, &TableLoad> {
    status.loads.iter().map(|load| (load.table.as_str(), load)).collect()
}

impl Tables {
    pub(crate) fn read(stores: &Stores) -> Result<Self> {
        let processes = stores.statuses(|process| process.kind != ProcessKind::Merge)?;
        let (captures, applies): (Vec<_>, Vec<_>) =
            processes.iter().partition(|(_, status)| status.process.kind == ProcessKind::Capture);
        let applies: Vec<_> = applies.into_iter().map(|(_, status)| status).collect();
        let mut tables = Vec::new();
        for (view, capture) in captures {
            // The overview reports a file that cannot be read, and the other pipelines still count.
            tables.extend(rows_of(view, capture, &applies).unwrap_or_default());
        }
        Ok(Self { tables })
    }
}

fn rows_of(
    home: &Home,
    capture: &ProcessStatus,
    applies: &[&ProcessStatus],
) -> Result<Vec<TableRow>> {
    let trail = home.trail(capture.process.id);
    let Some(end) = trail.end()? else { return Ok(Vec::new()) };
    let state = trail.definitions(&end)?;
    let name = capture.name.as_deref().unwrap_or_default();
    let mut views = Vec::new();
    for &status in applies {
        if status.name.as_ref().is_some_and(|other| other.eq_ignore_ascii_case(name))
            && let Ok(config) = home.apply_config(status.process.id)
        {
            views.push(ApplyView {
                status,
                routes: Routes::new(&config),
                checkpoint: home.checkpoint_in(config.id, end.trail)?.unwrap_or_default(),
                verdicts: Verdicts::read(home, status.process).unwrap_or_default(),
                loads: loads_of(status),
            });
        }
    }
    Ok(rows_in(&state, capture, &views))
}

fn rows_in(
    state: &CaptureState,
    capture: &ProcessStatus,
    views: &[ApplyView<'_>],
) -> Vec<TableRow> {
    let loads = loads_of(capture);
    let mut rows = Vec::new();
    for captured in state.tables.values() {
        let definition = &captured.definition;
        let load = loads.get(definition.table.name.to_string().as_str()).copied();
        if views.is_empty() {
            rows.push(TableRow::of_capture(definition, capture, load));
        }
        for view in views {
            rows.push(TableRow::of_capture(definition, capture, load).in_apply(definition, view));
        }
    }
    rows
}

impl TableRow {
    fn of_capture(
        definition: &Definition,
        capture: &ProcessStatus,
        load: Option<&TableLoad>,
    ) -> Self {
        let table = definition.table.name.to_string();
        let metadata = &definition.metadata;
        let state = match metadata.pause {
            Some(Pause::Released) => TableStanding::Released,
            Some(Pause::Gone) => TableStanding::NotCaptured,
            Some(Pause::UntilReloaded) => TableStanding::NeedsReload,
            None if metadata.needs_reload.is_some() => TableStanding::NeedsReload,
            None if metadata.schema_only => TableStanding::NotCaptured,
            None if !capture.state.is_working() => TableStanding::Waiting,
            None => TableStanding::Replicating,
        };
        let mut row = Self {
            pipeline: capture.name.clone(),
            apply: None,
            table,
            target: None,
            state,
            load: load.cloned(),
            counts: Operations::default(),
            last_change: None,
            comparison: None,
        };
        row.take_activity(capture);
        if load.is_some() && matches!(state, TableStanding::Replicating) {
            row.state = TableStanding::Loading;
        }
        row
    }

    fn take_activity(&mut self, status: &ProcessStatus) {
        self.counts = status.activity.0.get(&self.table).copied().unwrap_or_default();
        self.last_change = status.last_changes.get(&self.table).copied();
    }

    fn in_apply(mut self, definition: &Definition, view: &ApplyView<'_>) -> Self {
        use TableStanding::{Loading, Replicating};
        let id = definition.table.id;
        self.apply = Some(view.status.process.id);
        self.take_activity(view.status);
        let Some(route) = view.routes.of(&definition.table) else {
            return Self { state: TableStanding::Excluded, load: None, ..self };
        };
        self.target = Some(view.routes.catalog_name(&route.table.name).to_string());
        self.comparison = view.verdicts.tables.get(&self.table).cloned();
        let is_loading = view.loads.contains_key(self.table.as_str());
        if !is_loading {
            // The capture may be loading it for another apply.
            self.load = None;
        }
        self.state = match (view.checkpoint.state(id), self.state) {
            (piste_model::TableState::Suspended(suspension), _)
                if !suspension.is_part_of_load() =>
            {
                if suspension.resuming {
                    TableStanding::CatchingUp
                } else {
                    TableStanding::Suspended
                }
            }
            _ if view.checkpoint.needs_reload.contains_key(&id) && !is_loading => {
                TableStanding::NeedsReload
            }
            (_, Loading | Replicating) if !view.status.state.is_working() => TableStanding::Waiting,
            (_, Loading | Replicating) if is_loading => Loading,
            (_, Loading) => Replicating,
            (_, state) => state,
        };
        self
    }
}
