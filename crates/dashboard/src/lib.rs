//! The dashboard: a page that is built into the program, and the JSON that it shows.
//!
//! It only reads the home's files. `server` answers the requests that `access` lets through, with
//! what `overview`, `tables` and `history` have read. The page itself is in the folder `page`.

mod access;
mod commands;
mod history;
mod overview;
mod problems;
mod server;
mod tables;

pub use access::Access;
pub use server::{serve, url_of};
