//! The checkpoint as a target stores it.

use piste_model::{Checkpoint, CommitId, Error, Result};

/// The format of the checkpoints that this release writes, and the newest that it reads.
pub const CHECKPOINT_VERSION: u64 = 1;

/// The checkpoint row of a target.
#[derive(Clone, Debug)]
pub struct StoredCheckpoint {
    pub id: CommitId,
    /// `None` before the first commit.
    pub checkpoint: Option<Checkpoint>,
}

impl StoredCheckpoint {
    /// From the row's format version, epoch, commit number and state.
    pub fn parse(table: &str, [version, epoch, number, state]: [Option<&str>; 4]) -> Result<Self> {
        let damaged = |problem: &dyn std::fmt::Display| {
            Error::data(format!(
                "the checkpoint in {table} is damaged: {problem}. Restore it with its target tables"
            ))
        };
        let whole = |text: Option<&str>| {
            text.unwrap_or_default().parse::<u64>().map_err(|cause| damaged(&cause))
        };
        if whole(version)? > CHECKPOINT_VERSION {
            return Err(Error::config(format!(
                "{table} has a format that a newer piste wrote: upgrade piste"
            )));
        }
        let checkpoint =
            state.map(serde_json::from_str).transpose().map_err(|cause| damaged(&cause))?;
        Ok(Self { id: CommitId { epoch: whole(epoch)?, number: whole(number)? }, checkpoint })
    }

    pub fn state(checkpoint: &Checkpoint) -> Result<String> {
        serde_json::to_string(checkpoint).map_err(Error::data)
    }

    /// The outcome of an update of the checkpoint that has touched this many rows.
    pub fn fenced(table: &str, rows: usize) -> Result<()> {
        let moved = || {
            Error::transient(format!("the checkpoint in {table} has moved, so nothing was written"))
        };
        (rows == 1).then_some(()).ok_or_else(moved)
    }
}
