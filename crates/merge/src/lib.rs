//! The merge controller: keeps a merge table, stream, view and task for each staging table.
//!
//! A *source* here is a schema of staging tables. A *deployment* is the set of merge objects of one
//! staging table, together with the columns and settings that they were built for.
//!
//! The staging table is the record of truth, and merging a row again changes nothing. So a stream
//! that is lost, or whose table has other columns, is created anew and the whole table is merged.
//!
//! | Modules | Job |
//! |---|---|
//! | `controller`, `commands`, `process` | The ways in: the loop, the commands, and calls from `piste` |
//! | `manager` | Changes objects in Snowflake and records that in the registry |
//! | `connection`, `catalog`, `statistics` | Talk to Snowflake |
//! | `registry`, `locked_registry` | The files that hold the sources, settings and deployments |
//! | `query`, `script`, `schedule` | Build the SQL of a merge. No I/O |
//! | The rest | Names, settings, rules, columns and labels |

mod catalog;
mod commands;
mod completeness;
mod connection;
mod controller;
mod data_type;
mod definition;
mod deployment;
mod field;
#[cfg(test)]
mod fixtures;
mod input;
mod label;
mod locked_registry;
mod manager;
mod names;
mod process;
mod query;
mod registry;
mod rules;
mod schedule;
mod script;
mod settings;
#[cfg(test)]
mod sql_tests;
mod staging;
mod statistics;
mod view_ddl;

pub use commands::{CommandOutput, Commands, Confirmation};
pub use controller::run;
pub use definition::Definition;
pub use input::parse_table_list;
pub use locked_registry::RunMode;
pub use manager::{Manager, Outcome};
pub use names::{ObjectKind, SchemaName};
pub use process::{GRANTS, check, remove, view_of};
pub use settings::SettingsScope;
