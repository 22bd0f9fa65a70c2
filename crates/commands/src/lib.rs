//! The commands of the `piste` program, one in each public module.
//!
//! A command takes the home, the `name=value` words of its command line as [`Parameters`], and the
//! output to print its result on. One that has flags of its own declares them beside its code.

mod apply_checks;
pub mod channel;
pub mod compare;
pub mod dashboard;
pub mod database;
pub mod init;
pub mod prepare;
pub mod promote;
mod promote_inventory;
pub mod recover;
pub mod release;
pub mod reload;
pub mod remove;
pub mod report;
pub mod reset;
pub mod resume;
pub mod run;
pub mod selftest;
pub mod show;
pub mod status;
pub mod supervise;
pub mod trail;
pub mod validate;

mod flag_values;
mod hosts;
mod masks;
mod parameters;
mod prepare_checks;
mod preview_apply;
mod preview_capture;
mod problems;
mod remove_stored;
mod request;
mod results;
mod script;
mod status_chart;
mod status_text;
mod store_checks;
mod tables;
mod target_survey;
mod trail_dump;
mod type_notices;

pub use parameters::Parameters;
