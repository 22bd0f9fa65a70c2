//! Carries out the trail records that define tables: a pure plan, and then its DDL.

mod alterations;
pub(crate) mod constraints;
mod eviction;
pub(crate) mod execute;
mod load_plan;
pub(crate) mod plan;
pub(crate) mod reload_guard;
pub(crate) mod rule_columns;
mod table_ddl;
