//! How a process is named: by its kind and an id.

use std::fmt;
use std::str::FromStr;

use piste_model::{Error, Result};
use serde::{Deserialize, Serialize};

/// Which of piste's workers a process runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

/// One capture, apply or merge controller of a home, whether or not it is running.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

    /// The words that name it on a command line.
    pub fn selector(self) -> String {
        format!("process={} id={}", self.kind, self.id)
    }

    /// The name of its files and folders, such as `apply-2`.
    pub(crate) fn file_stem(self) -> String {
        format!("{}-{}", self.kind, self.id)
    }

    /// The process that has exactly this file stem, so none for `Apply-02`.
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
