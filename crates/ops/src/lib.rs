//! The life of a worker process, and what operators see of it.

mod activity;
pub mod channels;
mod console;
pub mod control;
mod holders;
mod manual;
pub mod metrics;
pub mod output;
mod report;
mod slot;
mod status;
mod watch;
mod worker;

pub use activity::Activity;
pub use console::{LoadBar, start_command, start_service};
pub use holders::{clean_trail, describe_retention_holds, free_bytes};
pub use manual::parse_arguments;
pub use report::{MergeStatus, Phase, Reporter, TableCounts};
pub use slot::note_slot;
pub use status::{ProcessStatus, State, Status, TableLoad};
pub use watch::Watch;
pub use worker::{Signals, Worker, WorkerArgs};
