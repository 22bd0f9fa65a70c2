//! The home folder: configuration, secrets, locks, positions and requests.
//!
//! Processes share nothing else, so every file here is replaced whole or not at all.

mod channel;
mod config;
mod connection;
mod files;
mod flags;
mod layout;
mod lock;
mod parameters;
mod position;
mod requests;
mod secret;
mod settings;
mod store;

pub use channel::{Channel, Mailer};
pub use config::{
    ApplyConfig, BatchMode, CaptureConfig, Naming, Policies, Policy, Retention, Selection,
};
pub use connection::{Connection, Host, Login, Snowflake, Tls};
pub use files::{read_json, write_json};
pub use flags::Flag;
pub use layout::{Home, Process, ProcessKind};
pub use lock::Lock;
pub use parameters::{MSSQL, POSTGRES, SNOWFLAKE, Subject, nearest, unknown_parameter};
pub use position::LocalPosition;
pub use requests::{Repair, Request, RequestKind};
pub use secret::Secret;
pub use settings::Settings;

#[cfg(test)]
mod tests;
