//! SQL Server as a source, through its change data capture (CDC), and as a target.
//!
//! `source` and `target` implement the connector traits, and neither uses the other. `prepare`,
//! `check` and `remove` serve the commands of those names. The other modules are shared by all.

mod catalog;
mod cdc;
mod check;
mod connection;
mod decode;
mod dial;
mod errors;
#[cfg(test)]
mod fixtures;
mod inventory;
mod limits;
mod locks;
mod lsn;
mod prepare;
mod readiness;
mod remove;
mod schemas;
mod server;
mod source;
mod sql;
mod sql_session;
mod target;
mod types;
mod watchdog;
mod watermark_table;

pub use check::{check_source, check_target};
pub use inventory::inventory;
pub use prepare::{SnapshotIsolation, prepare_source, prepare_target};
pub use prepare::{check_may_prepare_source, check_may_prepare_target};
pub use remove::{remove_source, remove_target};
pub use schemas::schema_script;
pub use server::Server;
pub use source::CdcSource;
pub use sql_session::SqlSession;
pub use target::SqlServerTarget;
