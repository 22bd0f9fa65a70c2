//! The checkpoint as a target stores it: a format version, a commit id, and the state as JSON.

use std::fmt::Display;

use piste_model::{Checkpoint, CommitId, Error, Result};

/// The format of the checkpoints that this release writes, and the newest that it reads.
pub const CHECKPOINT_VERSION: u64 = 1;

/// Makes the name of an apply's second checkpoint out of that of its first. No capture's name has
/// a `$`, so this is no other apply's name.
pub const PUBLISHER_SUFFIX: &str = "$publisher";

/// What a target's checkpoint row holds.
#[derive(Clone, Debug)]
pub struct StoredCheckpoint {
    pub id: CommitId,
    /// `None` before the first commit.
    pub checkpoint: Option<Checkpoint>,
}

impl StoredCheckpoint {
    /// Reads a row's format version, epoch, commit number and state. `table` is for messages.
    pub fn parse(table: &str, [version, epoch, number, state]: [Option<&str>; 4]) -> Result<Self> {
        let damaged = |problem: &dyn Display| {
            Error::data(format!(
                "the checkpoint in {table} is damaged: {problem}. Restore it with its target tables"
            ))
        };
        // A NULL fails as an empty text does.
        let integer = |text: Option<&str>| -> Result<u64> {
            text.unwrap_or_default().parse().map_err(|cause| damaged(&cause))
        };
        if integer(version)? > CHECKPOINT_VERSION {
            return Err(Error::config(format!(
                "{table} has a format that a newer piste wrote: upgrade piste"
            )));
        }
        let checkpoint = match state {
            Some(json) => Some(serde_json::from_str(json).map_err(|cause| damaged(&cause))?),
            None => None,
        };
        let id = CommitId { epoch: integer(epoch)?, number: integer(number)? };
        Ok(Self { id, checkpoint })
    }

    /// The JSON that is stored for a checkpoint.
    pub fn state(checkpoint: &Checkpoint) -> Result<String> {
        serde_json::to_string(checkpoint).map_err(Error::internal)
    }

    /// Checks the fence: fails as transient unless an update that was conditional on the commit id
    /// has touched exactly one row.
    pub fn check_fence(table: &str, rows: usize) -> Result<()> {
        if rows == 1 { Ok(()) } else { Err(checkpoint_moved(table)) }
    }
}

/// The error for a checkpoint that is not where its apply left it.
pub(crate) fn checkpoint_moved(table: &str) -> Error {
    Error::transient(format!("the checkpoint in {table} has moved, so nothing was written"))
}

#[cfg(test)]
mod tests {
    use piste_model::ErrorClass;

    use super::*;

    fn parse(cells: [Option<&str>; 4]) -> Result<StoredCheckpoint> {
        StoredCheckpoint::parse("checkpoints", cells)
    }

    #[test]
    fn a_newer_format_is_not_taken_for_damage() {
        let newer = parse([Some("2"), None, None, Some("anything")]);
        assert_eq!(newer.unwrap_err().class, ErrorClass::Config);
    }

    #[test]
    fn only_the_state_may_be_null() {
        let stored = parse([Some("1"), Some("3"), Some("4"), None]).unwrap();
        assert_eq!(stored.id, CommitId { epoch: 3, number: 4 });
        assert!(stored.checkpoint.is_none());
        assert_eq!(parse([Some("1"), None, Some("4"), None]).unwrap_err().class, ErrorClass::Data);
    }
}
