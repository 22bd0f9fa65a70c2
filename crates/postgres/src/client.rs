//! A thin client on `postgres-protocol`. The usual driver cannot open a replication connection,
//! and piste needs only simple queries and COPY besides.
//!
//! [`Client::connect`] goes through `primary`, which picks the host, `tls`, `login`, and
//! `settings`. After that `connection` runs statements, over the two halves of a socket in `wire`.

mod certificate;
mod connection;
mod errors;
mod login;
mod password;
mod primary;
mod settings;
mod spare;
mod tls;
mod verifier;
mod wire;

pub(crate) use self::connection::*;
pub(crate) use self::errors::{connection_failed, is_lock_failure, server_error, sqlstate};
pub(crate) use self::settings::Purpose;
pub(crate) use self::spare::SpareClient;
pub(crate) use self::wire::{Incoming, Outgoing};
