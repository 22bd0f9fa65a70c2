//! The statements of one write or lookup, grouped into round trips.

use crate::copy;

/// A write or a lookup that is ready to run.
#[derive(Default)]
pub struct Script {
    /// The work table that it uses, if any. That has to be empty before it runs.
    pub(super) work_table: Option<WorkTable>,
    pub(super) round_trips: Vec<RoundTrip>,
}

/// A temporary table that takes a batch's rows. Tables with the same column types share one.
pub(super) struct WorkTable {
    pub(super) name: String,
    pub(super) create_sql: String,
}

impl WorkTable {
    pub(super) fn truncate_sql(&self) -> String {
        format!("TRUNCATE {}", self.name)
    }
}

/// Statements that are sent together.
#[derive(Default)]
pub(super) struct RoundTrip {
    pub(super) statements: Vec<Statement>,
    /// The rows for a COPY among the statements.
    pub(super) copy_input: Option<copy::Input>,
}

pub(super) struct Statement {
    pub(super) sql: String,
    pub(super) count_kind: CountKind,
}

/// The field of [`piste_connector::RowCounts`] that a statement's row count belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) enum CountKind {
    Ignored,
    Written,
    Deleted,
    PreImageKeys,
}

impl Script {
    /// Adds a statement whose row count does not matter to the last round trip.
    pub(super) fn push(&mut self, sql: String) {
        self.push_counted(sql, CountKind::Ignored);
    }

    /// Adds a statement to the last round trip.
    pub(super) fn push_counted(&mut self, sql: String, count_kind: CountKind) {
        self.last_round_trip().statements.push(Statement { sql, count_kind });
    }

    /// Adds a COPY FROM STDIN to the last round trip, which can have only one.
    pub(super) fn push_copy(&mut self, sql: String, input: copy::Input, count_kind: CountKind) {
        self.push_counted(sql, count_kind);
        self.last_round_trip().copy_input = Some(input);
    }

    /// Has the statements that follow sent apart from those so far.
    pub(super) fn start_round_trip(&mut self) {
        self.round_trips.push(RoundTrip::default());
    }

    fn last_round_trip(&mut self) -> &mut RoundTrip {
        if self.round_trips.is_empty() {
            self.start_round_trip();
        }
        let last = self.round_trips.len() - 1;
        &mut self.round_trips[last]
    }
}
