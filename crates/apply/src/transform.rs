//! The second stage: maps, filters and nets a batch, which gives the steps for the target's tables.
//!
//! It changes nothing in the target. Filters, subsets and formulas are SQL, so the target evaluates those.

pub(crate) mod changed_keys;
mod changelog;
mod formulas;
pub(crate) mod layout;
pub(crate) mod lookups;
pub(crate) mod membership;
pub(crate) mod mode;
mod net;
pub(crate) mod route;
pub(crate) mod route_change;
pub(crate) mod routes;
mod row_filter;
pub(crate) mod rule_sql;
pub(crate) mod staging;
pub(crate) mod stamp;
pub(crate) mod step;
mod subset;
pub(crate) mod transfer;
pub(crate) mod transformer;
mod versions;
