//! The first stage: gathers trail records into batches. It never uses the target.

pub(crate) mod batch;
pub(crate) mod batch_reader;
pub(crate) mod catch_up;
mod cursor;
pub(crate) mod loads;
mod replay;
pub(crate) mod reset;
pub(crate) mod resumption;
pub(crate) mod rule_changes;
pub(crate) mod selection;
pub(crate) mod start;
