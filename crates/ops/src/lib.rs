//! The life of a worker process, and what operators see of it.
//!
//! A *worker* is a running capture, apply or merge controller. [`WorkerArgs::run`] starts one, and
//! its [`Reporter`] keeps a status file up to date. [`ProcessStatus`] joins that file with the
//! trail and the stored positions. The [`Supervisor`] restarts workers and sends alerts.

mod activity;
mod alerts;
pub mod channels;
pub mod control;
mod lag;
mod logging;
mod manual;
pub mod metrics;
pub mod output;
mod progress;
mod publisher;
mod report;
mod reporter;
mod restart;
mod retention;
mod samples;
mod signals;
mod slot;
mod state;
mod status;
mod status_reader;
mod stores;
mod supervisor;
mod trend;
mod verdicts;
mod worker;

pub use activity::{Activity, Operations};
pub use alerts::{default_max_lag, limit_warnings};
pub use logging::{LogFormat, start_command, start_service};
pub use manual::parse_arguments;
pub use progress::LoadBar;
pub use publisher::Publisher;
pub use report::{LastError, MergeStatus, Phase, SchemaChangeNote, TableCounts};
pub use reporter::Reporter;
pub use retention::{clean_trail, deletable_in_store, describe_retention_holds, free_bytes};
pub use samples::{Sample, record_sample};
pub use signals::Signals;
pub use slot::save_slot_status;
pub use state::State;
pub use status::{ProcessStatus, Status, StoreStatus, TableLoad, TrailStatus};
pub use stores::Stores;
pub use supervisor::Supervisor;
pub use verdicts::{Verdict, Verdicts};
pub use worker::{Worker, WorkerArgs};
