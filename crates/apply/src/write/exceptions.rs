//! The rows of the exceptions table, which logs what an apply did not simply write. No I/O.

use chrono::{DateTime, Utc};
use piste_model::{Rows, RowsBuilder, Seq, TableDef, TableName};

use crate::read::batch::SourceCommits;

/// One row of the exceptions table.
pub(crate) struct Exception {
    pub(super) table: String,
    /// The key of the row concerned, if it is about one row.
    pub(super) key: Option<String>,
    pub(super) operation: &'static str,
    pub(super) seq: Seq,
    pub(super) error: String,
}

impl Exception {
    /// One that is about a table as a whole.
    pub(crate) fn of_table(
        table: &TableName,
        operation: &'static str,
        seq: Seq,
        error: String,
    ) -> Self {
        Self { table: table.to_string(), key: None, operation, seq, error }
    }
}

/// `table` is the exceptions table, and `commits` gives the source position of each change.
pub(super) fn exception_rows(
    table: &TableDef,
    exceptions: Vec<Exception>,
    apply: u32,
    commits: &SourceCommits,
    now: DateTime<Utc>,
) -> Rows {
    // PostgreSQL's text cannot hold the character NUL, which may be the very cause.
    let escaped = |text: String| text.replace('\0', "\\0");
    let apply = apply.to_string();
    let now = now.format("%F %T%.6f").to_string();
    let mut rows = RowsBuilder::new(&table.columns);
    for exception in exceptions {
        let position = commits.of(exception.seq).map(|commit| commit.position.to_string());
        rows.push_texts([
            Some(apply.as_str()),
            Some(&exception.table),
            exception.key.map(escaped).as_deref(),
            Some(exception.operation),
            position.as_deref(),
            Some(&escaped(exception.error)),
            Some(&now),
        ]);
    }
    rows.finish()
}
