//! Compares an apply's target with the source, while both are being written. It knows no database.
//!
//! Both ends are read into files, grouped by key. Where they differ, the trail says whether the
//! row changed meanwhile. Such a row is read again once the apply has caught up, and must then be
//! in one of the states that the trail shows for it.
//!
//! `run` goes through the tables, and `table_pass` through the steps for one. `verdict` holds the
//! rule by which a row is equal or differs.

mod canonical;
mod compared_table;
mod comparison;
mod current_rows;
mod history;
mod key_filter;
mod log_replay;
mod observation;
mod reading;
mod repair;
mod report;
mod run;
mod selection;
mod spill;
mod structure;
mod table_pass;
mod trail_changes;
mod verdict;

pub use comparison::{Comparison, MergeView, Options};
pub use report::{TableReport, TableResult};
pub use run::{Outcome, Start};
