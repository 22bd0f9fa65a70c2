//! A target database in memory. It fails the run when an apply breaks the contract of `Target`.

mod changelog;
mod connection;
mod database;
mod table;

pub(crate) use changelog::current_rows;
pub(crate) use connection::TargetConnection;
pub(crate) use database::{Contents, INJECTED, TargetDatabase, TargetFault};
pub(crate) use table::TargetTable;
