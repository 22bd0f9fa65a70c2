//! A home's view of one pipeline whose trail is in a store, with its processes on other hosts.
//!
//! In such a view the capture's trail is the store's, and a process that runs *elsewhere* has the
//! settings, status and position of its record in the store. All else is the home's own.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use piste_model::{Result, Seq};
use piste_trail::Trail;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::catalog::Subject;
use crate::files::read_json;
use crate::layout::Home;
use crate::position::LocalPosition;
use crate::process::{Process, ProcessKind};
use crate::requests::Request;
use crate::settings::Settings;

/// A worker whose record is older than this has died, or cannot reach the store.
const MAX_RECORD_AGE: TimeDelta = TimeDelta::seconds(60);

/// What a capture or an apply tells the other hosts about itself. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessRecord {
    #[serde(flatten)]
    pub process: Process,
    pub host: String,
    /// As in [`Home::id`].
    pub home: Uuid,
    pub written: DateTime<Utc>,
    /// The worker was running when it wrote this.
    pub running: bool,
    pub stopped_on_purpose: bool,
    /// As in [`crate::Flag::Promoted`].
    pub promoted: bool,
    /// As in [`Settings::database_identity`].
    pub database: String,
    pub settings: Vec<(String, String)>,
    /// The content of its status file. `None` if it has never run.
    pub status: Option<serde_json::Value>,
    pub position: Option<LocalPosition>,
    /// As in [`Home::comparison_hold`].
    pub comparison_hold: Option<Seq>,
}

impl ProcessRecord {
    pub fn is_running_at(&self, now: DateTime<Utc>) -> bool {
        self.running && now - self.written < MAX_RECORD_AGE
    }
}

/// A process that runs elsewhere.
#[derive(Clone)]
pub struct RemoteProcess {
    pub record: Arc<ProcessRecord>,
    /// They cannot be used to log in, unless the home has its own for that capture.
    pub settings: Settings,
}

/// What a store has of one pipeline. Methods that return a `Result` ask the store, and block.
pub trait SharedPipeline: Debug + Send + Sync {
    /// The id that its capture has in this view.
    fn capture(&self) -> u32;

    fn trail(&self) -> Trail;

    /// The processes that run elsewhere, as of the last refresh.
    fn elsewhere(&self) -> Arc<BTreeMap<Process, RemoteProcess>>;

    /// Brings the trail and the records up to date.
    fn refresh(&self) -> Result<()>;

    /// The requests that wait in the store for the capture.
    fn requests(&self) -> Result<Vec<Request>>;

    fn send_request(&self, request: &Request) -> Result<()>;

    fn has_request(&self, id: Uuid) -> Result<bool>;

    fn discard_request(&self, id: Uuid) -> Result<()>;

    /// As in [`Home::applied_by_removed`], by the identity of the target.
    fn applied_by_removed(&self, database: &str) -> Seq;
}

/// This machine's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Home {
    /// The same home, as it sees a pipeline in a store.
    #[must_use]
    pub fn with_pipeline(&self, pipeline: Arc<dyn SharedPipeline>) -> Self {
        Self { shared: Some(pipeline), ..self.clone() }
    }

    /// The same home with only its own files.
    #[must_use]
    pub fn local(&self) -> Self {
        Self { shared: None, ..self.clone() }
    }

    pub fn has_pipeline(&self) -> bool {
        self.shared.is_some()
    }

    /// Reads the store again, if this is a view of one.
    pub fn refresh(&self) -> Result<()> {
        self.shared.as_ref().map_or(Ok(()), |shared| shared.refresh())
    }

    pub(crate) fn remote(&self, process: Process) -> Option<RemoteProcess> {
        self.shared.as_ref()?.elsewhere().get(&process).cloned()
    }

    /// The record of a process that runs elsewhere. `None` for any other.
    pub fn elsewhere(&self, process: Process) -> Option<Arc<ProcessRecord>> {
        self.remote(process).map(|remote| remote.record)
    }

    /// The pipeline of this process, if it is the capture of this view.
    pub(crate) fn pipeline_of(&self, process: Process) -> Option<&dyn SharedPipeline> {
        self.shared.as_deref().filter(|shared| process == Process::capture(shared.capture()))
    }

    /// The pipeline through which requests reach this process, if it is a capture elsewhere.
    pub(crate) fn way_to(&self, process: Process) -> Option<&dyn SharedPipeline> {
        self.pipeline_of(process).filter(|_| self.remote(process).is_some())
    }

    /// The content of a process's status file. `None` if it has never run.
    pub fn read_status<T: DeserializeOwned>(&self, process: Process) -> Result<Option<T>> {
        let Some(record) = self.elsewhere(process) else {
            return read_json(&self.status_file(process));
        };
        let status = record.status.as_ref().map(T::deserialize).transpose();
        status.map_err(|cause| {
            piste_model::Error::data(format!("the record of {process} is damaged: {cause}"))
        })
    }

    /// The settings in a record. They cannot be used to log in.
    pub fn settings_in(&self, record: &ProcessRecord) -> Settings {
        self.new_settings(Subject::Process(record.process.kind)).into_copy_of(record)
    }

    /// How this home sees the process of a record in the store of this capture. `None` if that
    /// process is the home's own.
    pub fn as_remote(
        &self,
        capture_name: &str,
        record: ProcessRecord,
    ) -> Result<Option<(Process, RemoteProcess)>> {
        let home = self.local();
        let mut process = record.process;
        if process.kind == ProcessKind::Capture {
            process.id = home.find_capture(capture_name)?.unwrap_or(process.id);
        }
        let is_of_pipeline = |own: &Settings| {
            own.capture_name().is_some_and(|name| name.eq_ignore_ascii_case(capture_name))
        };
        let own = if home.is_prepared(process) {
            Some(home.settings(process)?).filter(is_of_pipeline)
        } else {
            None
        };
        if let Some(own) = &own {
            let has_other_target = process.kind == ProcessKind::Apply
                && own.database_identity().is_ok_and(|database| database != record.database);
            if has_other_target
                || home.drawn_id()? == Some(record.home)
                || home.is_running(process)?
            {
                return Ok(None);
            }
        }
        let settings = own
            .filter(|_| process.kind == ProcessKind::Capture)
            .unwrap_or_else(|| home.settings_in(&record));
        Ok(Some((process, RemoteProcess { record: Arc::new(record), settings })))
    }
}
