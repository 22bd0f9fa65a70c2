//! The fenced checkpoint of a target that keeps all its applies in one table, `piste.checkpoints`.
//!
//! Every transaction updates its apply's row twice:
//!
//! 1. At its start it moves the row's commit id on, but only from the id that the apply last saw.
//!    That is the *fence*. It also locks the row, so that no other owner can write meanwhile.
//! 2. At its end it stores the new state, but only under the id that it has set.
//!
//! If either update finds no row, the transaction must not commit. The statements here are the same
//! in every dialect. How they are sent, and how their row counts come back, is up to the connector.

use piste_model::{CommitId, Error, Result};

use crate::checkpoint::{CHECKPOINT_VERSION, StoredCheckpoint, checkpoint_moved};

/// The table of checkpoints. Its columns are `name`, `format_version`, `epoch`, `commit_number` and
/// `state`.
pub const CHECKPOINT_TABLE: &str = "piste.checkpoints";

/// Builds the SQL for one apply's row in [`CHECKPOINT_TABLE`], and interprets the results.
pub struct CheckpointRow {
    name_literal: String,
}

impl CheckpointRow {
    /// `name_literal` is the apply's name, quoted as a literal of the target's dialect.
    pub fn new(name_literal: String) -> Self {
        Self { name_literal }
    }

    /// The WHERE clause that finds the row.
    pub fn where_clause(&self) -> String {
        format!("WHERE name = {}", self.name_literal)
    }

    /// The WHERE clause that finds the row only while it has this commit id.
    fn where_at(&self, CommitId { epoch, number }: CommitId) -> String {
        format!("{} AND epoch = {epoch} AND commit_number = {number}", self.where_clause())
    }

    /// The values of a new row, before its first commit, separated by commas.
    pub fn initial_values(&self) -> String {
        format!("{}, {CHECKPOINT_VERSION}, 0, 0, NULL", self.name_literal)
    }

    /// The update that starts a transaction: it moves the commit id from `fence` to `next`.
    pub fn advance_sql(&self, fence: CommitId, next: CommitId) -> String {
        let CommitId { epoch, number } = next;
        let at_fence = self.where_at(fence);
        format!(
            "UPDATE {CHECKPOINT_TABLE} SET epoch = {epoch}, commit_number = {number} {at_fence}"
        )
    }

    /// The update that ends the transaction `id`. `state_sql` is a literal or a parameter that
    /// holds
    /// [`StoredCheckpoint::state`].
    pub fn store_sql(&self, id: CommitId, state_sql: &str) -> String {
        format!("UPDATE {CHECKPOINT_TABLE} SET state = {state_sql} {}", self.where_at(id))
    }

    pub fn delete_sql(&self) -> String {
        format!("DELETE FROM {CHECKPOINT_TABLE} {}", self.where_clause())
    }

    /// Reads the row's cells, from `format_version` on.
    pub fn parse(cells: [Option<&str>; 4]) -> Result<StoredCheckpoint> {
        StoredCheckpoint::parse(CHECKPOINT_TABLE, cells)
    }

    /// Fails with [`Self::moved_error`] unless one of the two updates has found the row.
    pub fn check_fence(updated_rows: usize) -> Result<()> {
        StoredCheckpoint::check_fence(CHECKPOINT_TABLE, updated_rows)
    }

    /// The transient error for an update that has not found the row.
    pub fn moved_error() -> Error {
        checkpoint_moved(CHECKPOINT_TABLE)
    }
}

#[cfg(test)]
#[test]
fn both_updates_are_conditional_on_the_commit_id() {
    let row = CheckpointRow::new("'apply'".into());
    let fence = CommitId { epoch: 1, number: 2 };
    let next = CommitId { epoch: 3, number: 4 };
    assert_eq!(
        row.advance_sql(fence, next),
        "UPDATE piste.checkpoints SET epoch = 3, commit_number = 4 \
         WHERE name = 'apply' AND epoch = 1 AND commit_number = 2"
    );
    assert_eq!(
        row.store_sql(next, "@P1"),
        "UPDATE piste.checkpoints SET state = @P1 \
         WHERE name = 'apply' AND epoch = 3 AND commit_number = 4"
    );
}
