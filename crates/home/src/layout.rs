//! The home folder, and where each file is in it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use piste_machine::{Disk, DiskFile, Machine, RealMachine};
use piste_model::{Error, Result};
use piste_trail::Trail;

use crate::database_type::DatabaseTypes;
use crate::database_types;
use crate::files::create_directory;
use crate::process::Process;
use crate::shared::SharedPipeline;

/// The folder that holds the configuration and state of a set of processes.
#[derive(Clone, Debug)]
pub struct Home {
    pub(crate) root: PathBuf,
    pub(crate) machine: Arc<dyn Machine>,
    pub(crate) database_types: DatabaseTypes,
    /// Present in a view of a pipeline that is in a store.
    pub(crate) shared: Option<Arc<dyn SharedPipeline>>,
}

impl Home {
    /// Decides which folder is the home. It need not exist yet.
    ///
    /// `given` comes from `--home` or `PISTE_HOME`; without it, the user's data directory serves.
    pub fn locate(given: Option<PathBuf>) -> Result<Self> {
        let root = given.or_else(|| Some(dirs::data_dir()?.join("piste")));
        let root = root.ok_or_else(|| Error::config("no home folder: set PISTE_HOME or --home"))?;
        let root = std::path::absolute(&root).map_err(|cause| Error::file("use", &root, &cause))?;
        Ok(Self {
            root,
            machine: Arc::new(RealMachine),
            database_types: database_types::ALL,
            shared: None,
        })
    }

    /// The same home with its trails, positions and requests on another machine's disk.
    /// Configuration and locks stay real files.
    #[must_use]
    pub fn on(&self, machine: Arc<dyn Machine>) -> Self {
        Self { machine, ..self.clone() }
    }

    pub fn machine(&self) -> &dyn Machine {
        self.machine.as_ref()
    }

    pub(crate) fn disk(&self) -> &dyn Disk {
        self.machine.disk()
    }

    /// The types of database that its processes may have.
    pub fn database_types(&self) -> DatabaseTypes {
        self.database_types
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn config_directory(&self) -> PathBuf {
        self.root.join("config")
    }

    pub fn config_file(&self, process: Process) -> PathBuf {
        self.config_directory().join(process.file_stem() + ".toml")
    }

    pub(crate) fn state_root(&self) -> PathBuf {
        self.root.join("state")
    }

    /// For a process that runs elsewhere, this is a folder that does not exist.
    pub fn state_directory(&self, process: Process) -> PathBuf {
        if self.remote(process).is_some() {
            return self.state_root().join("elsewhere");
        }
        self.state_root().join(process.file_stem())
    }

    pub fn status_file(&self, process: Process) -> PathBuf {
        self.state_directory(process).join("status.json")
    }

    /// Where a worker that piste has started writes its log.
    pub fn log_file(&self, process: Process) -> PathBuf {
        self.root.join("logs").join(process.file_stem() + ".log")
    }

    /// Where the supervisor records its restarts, and the alerts that it has sent.
    pub fn supervisor_file(&self) -> PathBuf {
        self.state_root().join("watch.json")
    }

    /// A new file without a name in the home, which is gone once it is closed.
    pub fn temporary_file(&self) -> Result<Box<dyn DiskFile>> {
        let folder = self.state_root();
        create_directory(self.disk(), &folder)?;
        self.disk().temporary(&folder).map_err(|cause| Error::file("write in", &folder, &cause))
    }

    pub fn trail(&self, capture: u32) -> Trail {
        if let Some(shared) = self.shared.as_ref().filter(|shared| shared.capture() == capture) {
            return shared.trail();
        }
        let directory = self.state_directory(Process::capture(capture)).join("trail");
        Trail::on(self.machine.clone(), directory)
    }
}
