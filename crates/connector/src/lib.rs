//! What the capture and apply loops ask of a database. The docs of each method are its contract.
//!
//! After a transient error the loops drop the connection and go on from their checkpoint, so no
//! method has to leave it usable then. Any call may also be cut short, as if by a kill.

mod alteration;
mod binding;
mod checkpoint;
mod checkpoint_row;
mod connection;
mod exceptions;
mod inventory;
mod key_ranges;
mod load;
mod log_sql;
mod mode_sql;
mod scratch;
mod setup;
mod shard;
mod source;
mod statement;
mod target;
mod write;
mod write_batch;

pub use alteration::Alteration;
pub use binding::{ExistingTable, TableBinding, TargetColumn, ValueCheck, not_a_table};
pub use checkpoint::{CHECKPOINT_VERSION, PUBLISHER_SUFFIX, StoredCheckpoint};
pub use checkpoint_row::{CHECKPOINT_TABLE, CheckpointRow};
pub use connection::{Closer, Connection, EarlyTransaction, PreparedWrite, Preparer, Transaction};
pub use exceptions::exceptions_table;
pub use inventory::{Inventory, SchemaObject, Sequence};
pub use key_ranges::{
    ConnectionBudget, KeyRange, KeyRangeReader, PieceSender, RowOrder, SentRows, send_key_ranges,
};
pub use load::{LoadEvent, LoadJob, Loaded, Loader, RateLimiter, Scan, Subset};
pub use log_sql::current_log_rows;
pub use mode_sql::ModeSql;
use piste_model::{Error, ErrorScope, TableName};
pub use scratch::{ScratchTables, scratch_binding};
pub use setup::{NEEDS_PASSWORD, PrepareMode, UNPREPARED};
pub use shard::Whose;
pub use source::{
    Catalog, CatalogFinding, Confirmed, Continuity, Event, FollowedTable, Health, Inspection,
    ListedTable, ReadPosition, SchemaChange, SchemaChangeKind, Source, TableToCapture,
};
pub use statement::retarget;
pub use target::{
    CheckpointStore, IfExists, NativeDdl, SchemaEditor, Target, TargetAdmin, TargetDialect,
    Transactional, WritePreparer,
};
pub use write::{Action, Lookup, LookupResult, RowCounts, Stamps, Write, parse_lookup_result};
pub use write_batch::{
    INSERTS, InlineLimits, OpCounts, REMOVALS, UPDATES, WorkTableLayout, WriteBatch,
};

/// The command that loads a table again, or all tables, for the way out in a message.
pub fn reload_command(capture: u32, table: Option<&TableName>) -> String {
    let mask = table.map_or_else(|| "%.%".to_owned(), TableName::shell_mask);
    format!("piste reload process=capture id={capture} table={mask}")
}

/// The error for a source that does not continue the capture's trail.
pub fn gap(capture: u32, cause: impl std::fmt::Display) -> Error {
    Error::data(cause)
        .advice(format!("Run {}", reload_command(capture, None)))
        .within(ErrorScope::Gap)
}

/// Logs a statement that may hold row values, which only the highest debug levels show.
pub fn trace_statement(sql: &str) {
    tracing::trace!(target: "piste_values", "{sql}");
}
