use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use piste_machine::{Disk, Machine, RealMachine};
use piste_model::{Error, Result};
use piste_trail::Trail;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProcessKind {
    #[default]
    Capture,
    Apply,
    Merge,
}

impl fmt::Display for ProcessKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Capture => "capture",
            Self::Apply => "apply",
            Self::Merge => "merge",
        })
    }
}

impl FromStr for ProcessKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.to_lowercase().as_str() {
            "capture" => Ok(Self::Capture),
            "apply" => Ok(Self::Apply),
            "merge" => Ok(Self::Merge),
            _ => {
                Err(Error::usage(format!("process must be capture, apply or merge, not '{text}'")))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Process {
    #[serde(rename = "process")]
    pub kind: ProcessKind,
    pub id: u32,
}

impl Process {
    pub fn capture(id: u32) -> Self {
        Self { kind: ProcessKind::Capture, id }
    }

    pub fn apply(id: u32) -> Self {
        Self { kind: ProcessKind::Apply, id }
    }

    pub fn merge(id: u32) -> Self {
        Self { kind: ProcessKind::Merge, id }
    }

    /// As a command line names it.
    pub fn selector(self) -> String {
        format!("process={} id={}", self.kind, self.id)
    }

    fn file_stem(self) -> String {
        format!("{}-{}", self.kind, self.id)
    }

    pub(crate) fn from_file_stem(stem: &str) -> Option<Self> {
        let (kind, id) = stem.split_once('-')?;
        let process = Self { kind: kind.parse().ok()?, id: id.parse().ok()? };
        (process.file_stem() == stem).then_some(process)
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.id)
    }
}

#[derive(Clone, Debug)]
pub struct Home {
    root: PathBuf,
    machine: Arc<dyn Machine>,
}

impl Home {
    /// `given` comes from `--home` or `PISTE_HOME`; without it, the user's data directory serves.
    pub fn locate(given: Option<PathBuf>) -> Result<Self> {
        let root = given.or_else(|| Some(dirs::data_dir()?.join("piste")));
        let root = root.ok_or_else(|| Error::config("no home folder: set PISTE_HOME or --home"))?;
        let root = std::path::absolute(&root).map_err(|cause| Error::file("use", &root, &cause))?;
        Ok(Self { root, machine: Arc::new(RealMachine) })
    }

    /// The same home with its trails, positions and requests on another machine's disk.
    /// Configuration and locks stay real files.
    #[must_use]
    pub fn on(&self, machine: Arc<dyn Machine>) -> Self {
        Self { root: self.root.clone(), machine }
    }

    pub fn machine(&self) -> &dyn Machine {
        self.machine.as_ref()
    }

    pub(crate) fn disk(&self) -> &dyn Disk {
        self.machine.disk()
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

    pub fn state_directory(&self, process: Process) -> PathBuf {
        self.state_root().join(process.file_stem())
    }

    pub fn status_file(&self, process: Process) -> PathBuf {
        self.state_directory(process).join("status.json")
    }

    /// Where a worker that piste has started writes its log.
    pub fn log_file(&self, process: Process) -> PathBuf {
        self.root.join("logs").join(process.file_stem() + ".log")
    }

    /// What the supervisor and the channels remember.
    pub fn watch_file(&self) -> PathBuf {
        self.state_root().join("watch.json")
    }

    pub fn trail(&self, capture: u32) -> Trail {
        let directory = self.state_directory(Process::capture(capture)).join("trail");
        Trail::on(self.machine.clone(), directory)
    }
}
