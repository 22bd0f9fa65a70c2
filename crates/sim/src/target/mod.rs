//! A target database in memory. It fails the run when an apply breaks the contract of `Target`.

mod connection;
mod database;
mod past;
mod staging;
mod table;

pub(crate) use connection::TargetConnection;
pub(crate) use database::{Contents, INJECTED, TargetDatabase, TargetFault};
pub(crate) use past::{current_rows, rows_at};
pub(crate) use table::TargetTable;
