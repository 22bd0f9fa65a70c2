//! Snowflake as a target: a thin client, bulk loading through Parquet files, and the SQL.
//!
//! A write goes through three steps. `plan` turns it into statements and Parquet files, `upload`
//! puts the files in piste's stage, and `execute` runs the statements in the apply's transaction.
//! The merge controller uses the client, the catalogue and the quoting too.

mod alter;
pub mod catalog;
mod checkpoint;
mod client;
mod execute;
mod merge_objects;
mod names;
mod parquet_file;
mod plan;
mod retype;
mod schemas;
mod setup;
pub mod sql;
#[cfg(test)]
mod sql_tests;
mod stage;
mod stage_probe;
mod staged_files;
pub mod staging;
mod statements;
mod target;
mod types;
mod upload;
mod warehouse;
mod wire;

pub use client::{ResultSet, Row, SnowflakeSession};
pub use names::{OWN_SCHEMA, own_schema, parse_identifier};
pub use parquet_file::encode;
pub use retype::{INTERIM_SUFFIX, OnCastFailure, retype_column};
pub use schemas::schema_script;
pub use setup::{check_target, prepare_target, remove_target};
pub use stage_probe::{describe_stage_storage, is_purged_before_commit};
pub use target::SnowflakeTarget;
pub use types::ColumnType;
pub use warehouse::hours_awake_per_day;
