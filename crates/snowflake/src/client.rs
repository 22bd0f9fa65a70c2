//! A thin client for the protocol that Snowflake's own drivers speak.
//!
//! From the bottom up: `http` retries requests, `connection` logs in and keeps the tokens fresh,
//! `session` runs statements, and `result_set` reads their results.

mod connection;
mod endpoint;
pub(crate) mod http;
mod login;
mod reply;
mod result_set;
mod session;
mod statement_log;
mod timeouts;

pub(crate) use reply::NO_SUCH_OBJECT;
pub use result_set::{ResultSet, Row};
pub use session::SnowflakeSession;
pub(crate) use statement_log::StatementLog;
