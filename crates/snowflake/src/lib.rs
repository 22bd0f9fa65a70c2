//! Snowflake as a target: a thin client, bulk staging through Parquet files, and the SQL.

mod alter;
pub mod catalog;
mod checkpoint;
mod client;
mod names;
mod parquet_file;
mod plan;
mod prepare;
pub mod sql;
#[cfg(test)]
mod sql_tests;
pub mod staging;
mod statements;
mod target;
mod types;
mod upload;
mod wire;

pub use alter::retype;
pub use client::{Answer, Row, Session};
pub use names::{own_schema, typed_name};
pub use parquet_file::encode;
pub use prepare::{check_target, hours_awake_per_day, prepare_target, remove_target};
pub use target::SnowflakeTarget;
pub use types::ColumnType;
