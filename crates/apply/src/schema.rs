//! Carries out the trail records that define tables: a pure plan, and then its DDL.

mod alterations;
pub(crate) mod constraints;
pub(crate) mod execute;
mod load_plan;
mod plan;
mod table_ddl;
