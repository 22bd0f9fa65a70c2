//! Carries out the trail records that define tables: a pure plan, and then its DDL.

mod alterations;
mod catalog;
pub(crate) mod constraints;
pub(crate) mod execute;
mod load_plan;
pub(crate) mod meta_columns;
pub(crate) mod name_index;
mod outdated_names;
pub(crate) mod plan;
mod record_plan;
pub(crate) mod reload_guard;
pub(crate) mod rule_columns;
pub(crate) mod rule_queue;
mod shard;
mod step_count;
mod table_ddl;
mod taken_names;
