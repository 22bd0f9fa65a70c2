//! Opens the source or the target that a process's settings name.
//!
//! These are macros because the loops are generic: the code that uses the connection is compiled
//! once for each type of database.

use piste_model::Error;

/// Evaluates `$body`, in which `$connect` is an async closure that opens the capture's source.
///
/// The closure takes the trail's identity. `$body` must give a `Result`, and the macro uses `?`.
#[macro_export]
macro_rules! with_source {
    ($config:expr, $connect:ident => $body:expr) => {{
        use $crate::macro_support::{mssql, postgres};
        match $crate::Database::of(&$config.connection)? {
            $crate::Database::SqlServer(host) => {
                let server = mssql::Server::new(host);
                let $connect =
                    async |trail| mssql::CdcSource::connect(&server, $config, trail).await;
                $body
            }
            $crate::Database::Postgres(host) => {
                let server = postgres::PostgresServer::new(host);
                let $connect =
                    async |trail| postgres::PostgresSource::connect(&server, $config, trail).await;
                $body
            }
            $crate::Database::Snowflake(_) => Err($crate::not_a_source()),
        }
    }};
}

/// Evaluates `$body`, in which `$connect` is an async closure that opens the apply's target.
///
/// The macro uses `?`.
#[macro_export]
macro_rules! with_target {
    ($home:expr, $config:expr, $connect:ident => $body:expr) => {{
        use $crate::macro_support::{Origin, mssql, postgres, snowflake};
        let origin = Origin { home: $home.id()?, apply: $config.id };
        match $crate::Database::of(&$config.connection)? {
            $crate::Database::SqlServer(host) => {
                let server = mssql::Server::new(host);
                let $connect =
                    async || mssql::SqlServerTarget::connect(&server, $config, &origin).await;
                $body
            }
            $crate::Database::Postgres(host) => {
                let $connect =
                    async || postgres::PostgresTarget::connect(host, $config, &origin).await;
                $body
            }
            $crate::Database::Snowflake(settings) => {
                let $connect =
                    async || snowflake::SnowflakeTarget::connect(settings, $config).await;
                $body
            }
        }
    }};
}

/// The error for a source of a type that can only be a target. Settings refuse that, so it is a bug.
pub fn not_a_source() -> Error {
    Error::internal("a type of database that cannot be a source was accepted as one")
}
