//! PostgreSQL as a source, through logical replication with pgoutput, and as a target.
//!
//! `source` and `target` implement the connector traits, over the connections of `client`.
//! `prepare`, `check` and `remove` serve the commands that set a database up, validate it, and take
//! piste out of it again.

mod catalog;
mod check;
mod client;
mod copy;
mod event_trigger;
mod inventory;
mod prepare;
mod remove;
mod requirements;
mod schemas;
mod setup_steps;
mod source;
mod sql;
mod sql_session;
mod target;
mod types;
mod versions;

pub use check::{
    check_history, check_may_publish, check_source, check_target, slot_status, source_warnings,
};
pub use inventory::inventory;
pub use prepare::check_may_prepare;
pub use prepare::{prepare_source, prepare_target};
pub use remove::{Removal, remove_source, remove_target};
pub use schemas::schema_script;
pub use source::PostgresSource;
pub use source::server::PostgresServer;
pub use source::slot::slot_name;
pub use sql_session::SqlSession;
pub use target::PostgresTarget;
