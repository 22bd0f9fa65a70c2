//! The home folder: configuration, secrets, locks, positions and requests.
//!
//! Processes share nothing else, so every file here is replaced whole or not at all.
//!
//! [`Settings`] hold the parameters of a process as text, each checked against its [`Parameter`].
//! [`CaptureConfig`] and [`ApplyConfig`] are the same settings, typed and complete. All that is
//! particular to one type of database is declared in its [`DatabaseType`].

mod apply_config;
mod capture_config;
mod catalog;
mod channel;
mod connection;
pub mod database_type;
mod database_types;
mod database_url;
mod disclosure;
mod environment;
mod files;
mod flags;
mod host_list;
mod layout;
mod lock;
mod merge_sources;
mod parameter;
mod parameters;
mod position;
mod process;
mod requests;
mod secret;
mod settings;
mod settings_copy;
mod settings_edit;
mod settings_file;
mod settings_update;
mod shared;
mod spelling;
mod store;
mod store_settings;
mod synonyms;

pub use apply_config::{ApplyConfig, BatchMode, Naming, Policies, Policy, Retention};
pub use capture_config::{CaptureConfig, Selection};
pub use catalog::Subject;
pub use channel::{Channel, Mailer};
pub use connection::{Browser, ChannelBinding, Connection, Host, Login, Snowflake, Tls};
pub use database_type::{DatabaseType, DatabaseTypes, MSSQL, POSTGRES, SNOWFLAKE};
pub use database_url::is_database_url;
pub use disclosure::{check_hides_no_secret, may_hold_secret, shown_name};
pub use files::{read_json, write_json};
pub use flags::Flag;
pub use layout::Home;
pub use lock::Lock;
pub use parameter::{Parameter, ValueType, parse_seconds};
pub use parameters::is_repeated;
pub use position::LocalPosition;
pub use process::{Process, ProcessKind};
pub use requests::{Repair, Request, RequestKind};
pub use secret::Secret;
pub use settings::Settings;
pub use shared::{ProcessRecord, RemoteProcess, SharedPipeline, host_name};
pub use spelling::{did_you_mean, nearest, unknown_parameter};
pub use store_settings::{StoreKind, StoreSettings};
pub use synonyms::standard_name;

#[cfg(test)]
mod tests;
