//! PostgreSQL as a source, through logical replication with pgoutput, and as a target.

mod catalog;
mod check;
mod client;
mod copy;
mod install;
mod prepare;
mod remove;
mod source;
mod sql;
mod standbys;
mod target;
mod types;

pub use check::{check_history, check_source, check_target, slot_status, source_warnings};
pub use prepare::{prepare_source, prepare_target};
pub use remove::{Removal, remove_source, remove_target};
pub use source::{PostgresServer, PostgresSource, slot_name};
pub use target::PostgresTarget;
