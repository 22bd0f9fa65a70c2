//! The ways in which reading or writing a trail fails.

use std::io;
use std::path::{Path, PathBuf};

use piste_model::{Error, Seq};

/// What to do about a segment in a store that is damaged or missing.
pub const DAMAGED_SEGMENT_ADVICE: &str = "Restore that object. Or delete what is left of it and \
     start the apply again, which then names the reload that gets it past the gap";

/// A failure of the trail. It converts into an [`Error`] of the right class.
#[derive(Debug, thiserror::Error)]
pub enum TrailError {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("the trail is damaged: {} at offset {offset}: {problem}", path.display())]
    Damaged { path: PathBuf, offset: u64, problem: String },
    #[error(
        "{} has trail format {version}, which a newer piste wrote: upgrade piste",
        path.display()
    )]
    Newer { path: PathBuf, version: u32 },
    /// Cleanup has deleted what a reader asks for.
    #[error("the trail starts at sequence number {oldest}, and {wanted} is needed")]
    Gone { wanted: Seq, oldest: Seq },
    /// A segment could not be fetched.
    #[error("{0}")]
    Mirror(Error),
    /// A record cannot be encoded.
    #[error("cannot write to the trail: {0}")]
    Unwritable(String),
    /// The caller has appended a record that may not stand within a transaction.
    #[error("cannot write to the trail: a transaction is unfinished")]
    UnfinishedTransaction,
}

impl TrailError {
    pub(crate) fn damaged(path: &Path, offset: u64, problem: impl ToString) -> Self {
        Self::Damaged { path: path.to_owned(), offset, problem: problem.to_string() }
    }

    /// The error for a file that the trail must have.
    pub(crate) fn missing_file(path: &Path) -> Self {
        Self::damaged(path, 0, "the file is missing")
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound)
    }
}

/// For `map_err`: names the file and what was being done to it.
pub(crate) fn io_error(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> TrailError {
    move |cause| TrailError::Io { action, path: path.to_owned(), cause }
}

impl From<TrailError> for Error {
    fn from(error: TrailError) -> Self {
        match &error {
            TrailError::Io { action, path, cause } => Self::file(action, path, cause),
            TrailError::Newer { .. } => Self::config(error),
            TrailError::Mirror(cause) => cause.clone(),
            TrailError::Damaged { path, .. } if path.to_string_lossy().contains("://") => {
                Self::data(error).advice(DAMAGED_SEGMENT_ADVICE)
            }
            TrailError::Damaged { .. } => Self::data(error).advice(
                "Restore the file from a backup, or delete the trail's folder and run \
                 piste recover",
            ),
            TrailError::Gone { .. } | TrailError::Unwritable(_) => Self::data(error),
            TrailError::UnfinishedTransaction => Self::internal(error),
        }
    }
}
