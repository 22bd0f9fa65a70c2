//! Wires each type of database to the workers and the commands.
//!
//! [`Database`] has a variant for each type, and every `match` on it names them all. So once a new
//! type has a variant, the compiler lists what is left to wire.

mod administration;
mod connect;
mod database;
mod lost_trail;
mod sql_session;

pub use administration::Role;
pub use connect::not_a_source;
pub use database::{Database, warehouse_hours_per_day};
pub use lost_trail::{LostTrail, find_lost_trail, stored_checkpoint};
pub use piste_connector::PrepareMode;
pub use piste_mssql::SnapshotIsolation;
pub use piste_postgres::Removal;
pub use sql_session::{SqlSession, TextRow};

/// What the macros expand to, so that their callers need not depend on each connector.
#[doc(hidden)]
pub mod macro_support {
    pub use piste_model::Origin;
    pub use {piste_mssql as mssql, piste_postgres as postgres, piste_snowflake as snowflake};
}
