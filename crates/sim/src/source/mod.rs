//! A source database in memory. Like PostgreSQL with piste's trigger, it logs its DDL.

mod connection;
mod database;
mod loader;
mod stream;
mod workload;

pub(crate) use connection::{STALE_CAPTURE, SourceConnection};
pub(crate) use database::{Row, SourceDatabase, SourceTable, lsn_of};
pub(crate) use workload::{Ddl, REFUSED_VALUE, SCHEMA};
