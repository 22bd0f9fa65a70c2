//! SQL Server as a source, through its change data capture (CDC), and as a target.

mod catalog;
mod check;
mod connection;
mod decode;
#[cfg(test)]
mod fixtures;
mod lsn;
mod prepare;
mod source;
mod sql;
mod target;
mod types;

pub use check::{check_source, check_target};
pub use connection::Server;
pub use prepare::{prepare_source, prepare_target, remove_source, remove_target};
pub use source::CdcSource;
pub use target::SqlServerTarget;
