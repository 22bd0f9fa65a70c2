use std::path::PathBuf;
use std::time::SystemTime;

use piste_model::{LoadOption, Position, Result, Seq, TableId};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::files::{create_directory, if_present, list, read_json_on, write_json_on};
use crate::{Home, Process};

/// What an operator has asked of a worker. The file goes once the worker has carried it out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub id: Uuid,
    pub made: SystemTime,
    pub action: RequestKind,
}

/// `tables` are masks, as they were typed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestKind {
    Reload {
        tables: String,
        option: LoadOption,
        apply: Option<u32>,
    },
    /// Drain the tables, and lift their capture at the source.
    Release {
        tables: String,
    },
    /// Have all that is committed by now in the trail.
    CatchUp,
    Resume {
        tables: String,
    },
    /// Go on with the first transaction at or after this position.
    Reset {
        from: Position,
    },
    Repair(Repair),
}

/// Rows that a target table must gain and lose, as they were at sequence number `as_of`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repair {
    pub table: TableId,
    pub version: u32,
    pub as_of: Seq,
    /// Cells as text: the source's rows, as the trail defines them.
    pub write: Vec<Vec<Option<String>>>,
    /// The target's rows, as the apply's rules define them.
    pub delete: Vec<Vec<Option<String>>>,
}

impl Home {
    fn requests_directory(&self, process: Process) -> PathBuf {
        self.state_directory(process).join("requests")
    }

    /// Creates the folder that requests will come in, so that it can be watched.
    pub fn open_requests(&self, process: Process) -> Result<PathBuf> {
        let directory = self.requests_directory(process);
        create_directory(self.disk(), &directory).map(|()| directory)
    }

    fn request_file(&self, process: Process, id: Uuid) -> PathBuf {
        self.requests_directory(process).join(format!("{id}.json"))
    }

    pub fn request(&self, process: Process, action: RequestKind) -> Result<Uuid> {
        let machine = self.machine();
        let request = Request { id: machine.new_id(), made: machine.now().into(), action };
        write_json_on(self.disk(), &self.request_file(process, request.id), &request)
            .map(|()| request.id)
    }

    pub fn is_waiting(&self, process: Process, id: Uuid) -> bool {
        self.request_file(process, id).exists()
    }

    /// The requests that wait, oldest first.
    pub fn requests(&self, process: Process) -> Result<Vec<Request>> {
        let mut requests: Vec<Request> = Vec::new();
        for path in list(self.disk(), &self.requests_directory(process), "json")? {
            requests.extend(read_json_on(self.disk(), &path)?);
        }
        requests.sort_by_key(|request| request.made);
        Ok(requests)
    }

    pub fn discard_request(&self, process: Process, id: Uuid) -> Result<()> {
        let path = self.request_file(process, id);
        if_present("remove", &path, self.disk().remove(&path)).map(drop)
    }
}
