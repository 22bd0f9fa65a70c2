//! `/api/overview`: the pipelines, their problems, recent schema changes and the merge tables.

use chrono::{DateTime, Utc};
use piste_apply_loop::tables_in_trail;
use piste_home::{Home, Process, ProcessKind};
use piste_model::{Result, TableName};
use piste_ops::{MergeStatus, ProcessStatus, SchemaChangeNote, State, Stores};
use serde::Serialize;

use crate::problems::{Problem, home_flag, problems_of};

#[derive(Serialize)]
pub(crate) struct Overview {
    time: DateTime<Utc>,
    home: String,
    /// What a command needs at its end in order to act on this home.
    home_flag: String,
    pipelines: Vec<Pipeline>,
    /// The most severe first.
    problems: Vec<Problem>,
    /// The newest first.
    schema_changes: Vec<SchemaChange>,
    merge_controllers: Vec<MergeController>,
}

/// A capture, and the applies that read it.
#[derive(Serialize)]
struct Pipeline {
    name: Option<String>,
    /// `None` if applies name a capture that does not exist.
    capture: Option<Node>,
    applies: Vec<Node>,
}

/// One process, as the diagram shows it.
#[derive(Serialize)]
struct Node {
    #[serde(flatten)]
    process: Process,
    /// The machine that it runs on, if that is another.
    host: Option<String>,
    /// The product's name.
    database: Option<&'static str>,
    server: Option<String>,
    dbname: Option<String>,
    state: State,
    healthy: bool,
    lag_seconds: Option<f64>,
    rows_per_second: Option<f64>,
    backlog: Option<u64>,
    loading_tables: usize,
    suspended_tables: usize,
    store: Option<String>,
    trail_bytes: Option<u64>,
    free_bytes: Option<u64>,
    retained_bytes: Option<u64>,
}

#[derive(Serialize)]
struct SchemaChange {
    /// The name of the capture.
    pipeline: Option<String>,
    #[serde(flatten)]
    note: SchemaChangeNote,
}

#[derive(Serialize)]
struct MergeController {
    #[serde(flatten)]
    node: Node,
    tables: Vec<MergeStatus>,
}

impl Overview {
    pub(crate) fn read(stores: &Stores) -> Result<Self> {
        let home = stores.home();
        let mut overview = Self {
            time: Utc::now(),
            home: home.root().display().to_string(),
            home_flag: home_flag(home),
            pipelines: Vec::new(),
            problems: Vec::new(),
            schema_changes: Vec::new(),
            merge_controllers: Vec::new(),
        };
        // Captures come first.
        for (view, status) in stores.statuses(|_| true)? {
            let home = &view;
            let has_messages = !status.healthy || !status.notices.is_empty();
            let tables = if has_messages {
                table_names(home, &status).unwrap_or_default()
            } else {
                Vec::new()
            };
            overview.problems.extend(problems_of(home, &status, &tables));
            overview.add(Node::of(home, &status), status);
        }
        overview.problems.sort_by_key(|problem| problem.severity);
        overview.schema_changes.sort_by_key(|change| change.note.time);
        overview.schema_changes.reverse();
        Ok(overview)
    }

    fn add(&mut self, node: Node, status: ProcessStatus) {
        let name = status.name;
        match status.process.kind {
            ProcessKind::Capture => {
                let notes = status.schema_changes.into_iter();
                self.schema_changes
                    .extend(notes.map(|note| SchemaChange { pipeline: name.clone(), note }));
                self.pipelines.push(Pipeline { name, capture: Some(node), applies: Vec::new() });
            }
            ProcessKind::Apply => {
                let lower = |name: &Option<String>| name.as_deref().map(str::to_lowercase);
                match self
                    .pipelines
                    .iter_mut()
                    .find(|pipeline| lower(&pipeline.name) == lower(&name))
                {
                    Some(pipeline) => pipeline.applies.push(node),
                    None => {
                        self.pipelines.push(Pipeline { name, capture: None, applies: vec![node] })
                    }
                }
            }
            ProcessKind::Merge => {
                self.merge_controllers.push(MergeController { node, tables: status.merges })
            }
        }
    }
}

/// The names of the tables in the process's trail. `None` if there is none that can be read.
fn table_names(home: &Home, status: &ProcessStatus) -> Option<Vec<TableName>> {
    let capture = home.capture_config(home.capture_named(status.name.as_ref()?).ok()?).ok()?;
    let tables = tables_in_trail(home, &capture).ok()?;
    Some(tables.iter().map(|table| table.name.clone()).collect())
}

impl Node {
    fn of(home: &Home, status: &ProcessStatus) -> Self {
        let database_type =
            home.settings(status.process).and_then(|settings| settings.database_type());
        Self {
            process: status.process,
            host: status.host.clone(),
            database: database_type.ok().map(|database| database.title),
            server: status.server.clone(),
            dbname: status.dbname.clone(),
            state: status.state,
            healthy: status.healthy,
            lag_seconds: status.lag_seconds,
            rows_per_second: status.rows_per_second,
            backlog: status.backlog,
            loading_tables: status.loads.len(),
            suspended_tables: status.suspended.len(),
            store: status.store.as_ref().map(|store| store.url.clone()),
            trail_bytes: status
                .store
                .as_ref()
                .map(|store| store.bytes)
                .or(status.trail.as_ref().map(|trail| trail.bytes)),
            free_bytes: status.trail.as_ref().map(|trail| trail.free_bytes),
            retained_bytes: status.slot.as_ref().map(|slot| slot.retained_bytes),
        }
    }
}
