//! Requests to a worker, such as a reload. Each is a file in the worker's state folder.

use std::path::PathBuf;
use std::time::SystemTime;

use piste_model::{LoadOption, LoadPlan, Position, Result, Seq, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::files::{create_directory, if_present, list, read_json_on, write_json_on};
use crate::layout::Home;
use crate::process::Process;
use crate::shared::SharedPipeline;

/// What an operator has asked of a worker. The file goes once the worker has carried it out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub id: Uuid,
    /// When it was made. Requests are carried out in this order.
    pub made: SystemTime,
    pub action: RequestKind,
}

/// What a request asks for. Each `tables` holds masks, as they were typed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestKind {
    /// Have a capture load tables again, for one apply or for all. `is_implicit` is as in
    /// [`LoadPlan`].
    Reload {
        tables: String,
        option: LoadOption,
        apply: Option<u32>,
        #[serde(default)]
        is_implicit: bool,
    },
    /// Have a capture read the tables' last changes, and then disable their capture at the source.
    Release { tables: String },
    /// Have a capture read all that is committed by now, or an apply write what it has gathered.
    #[serde(rename = "catch_up")]
    Drain,
    /// Have an apply lift the suspension of tables.
    Resume { tables: String },
    /// Have an apply go on with the first transaction at or after `from`. `skipped` is the
    /// transaction just before that, if the operator has named it.
    Reset { from: Position, skipped: Option<Position> },
    /// Have an apply fix the differences that a comparison has found.
    Repair(Repair),
}

impl RequestKind {
    /// A reload with the option that an operator has chosen, or else with the usual one.
    pub fn reload(tables: String, option: Option<LoadOption>, apply: Option<u32>) -> Self {
        let plan = option.map_or_else(LoadPlan::implicit_reload, LoadPlan::for_all);
        Self::Reload { tables, option: plan.option, apply, is_implicit: plan.is_implicit }
    }
}

/// Rows that a target table must gain and lose, as they were at sequence number `as_of`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repair {
    pub table: TableId,
    /// The version of the table's definition that the rows follow.
    pub version: u32,
    pub as_of: Seq,
    /// The source's rows to write, with the trail's columns. Cells are text.
    pub write: Vec<Vec<Option<String>>>,
    /// The target's rows to delete, with the columns that the apply's rules give.
    pub delete: Vec<Vec<Option<String>>>,
}

impl Home {
    fn requests_directory(&self, process: Process) -> PathBuf {
        self.state_directory(process).join("requests")
    }

    /// Creates the folder that requests will come in, so that it can be watched.
    pub fn open_requests(&self, process: Process) -> Result<PathBuf> {
        let directory = self.requests_directory(process);
        create_directory(self.disk(), &directory)?;
        Ok(directory)
    }

    fn request_file(&self, process: Process, id: Uuid) -> PathBuf {
        self.requests_directory(process).join(format!("{id}.json"))
    }

    /// Leaves a request for the worker, which need not be running. Returns the request's id.
    pub fn request(&self, process: Process, action: RequestKind) -> Result<Uuid> {
        let machine = self.machine();
        let request = Request { id: machine.new_id(), made: machine.now().into(), action };
        self.leave_request(process, &request)?;
        Ok(request.id)
    }

    /// The same for a request that has been made already.
    pub fn leave_request(&self, process: Process, request: &Request) -> Result<()> {
        // Nobody waits for a reload, so it must outlast the capture's disk.
        let is_reload = matches!(request.action, RequestKind::Reload { .. });
        match if is_reload { self.pipeline_of(process) } else { self.way_to(process) } {
            Some(pipeline) => pipeline.send_request(request),
            None => write_json_on(self.disk(), &self.request_file(process, request.id), request),
        }
    }

    pub fn is_request_pending(&self, process: Process, id: Uuid) -> Result<bool> {
        match self.way_to(process) {
            Some(pipeline) => pipeline.has_request(id),
            None => Ok(self.request_file(process, id).exists()),
        }
    }

    /// The requests that wait, oldest first.
    pub fn requests(&self, process: Process) -> Result<Vec<Request>> {
        let mut requests =
            self.pipeline_of(process).map_or(Ok(Vec::new()), SharedPipeline::requests)?;
        for path in list(self.disk(), &self.requests_directory(process), "json")? {
            // It may have been discarded since the listing.
            if let Some(request) = read_json_on(self.disk(), &path)?
                && !requests.contains(&request)
            {
                requests.push(request);
            }
        }
        requests.sort_by_key(|request| request.made);
        Ok(requests)
    }

    pub fn discard_request(&self, process: Process, id: Uuid) -> Result<()> {
        if let Some(pipeline) = self.way_to(process) {
            return pipeline.discard_request(id);
        }
        let path = self.request_file(process, id);
        if_present("remove", &path, self.disk().remove(&path)).map(drop)
    }
}
