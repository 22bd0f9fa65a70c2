//! The one place that knows every type of database.

use piste_connector::ReadPosition;
pub use piste_home::Connection;
use piste_home::MSSQL;
pub use piste_model::Origin;
use piste_model::{Error, Result, SlotStatus, TableName};
pub use piste_mssql::{CdcSource, Server, SqlServerTarget};
pub use piste_postgres::{PostgresServer, PostgresSource, PostgresTarget, Removal};
pub use piste_snowflake::{SnowflakeTarget, hours_awake_per_day};
use uuid::Uuid;

/// Evaluates `$body` with `$connect`, which takes a trail's identity and gives the capture's source.
#[macro_export]
macro_rules! with_source {
    ($config:expr, $connect:ident => $body:expr) => {
        match &$config.connection {
            $crate::Connection::SqlServer(host) => {
                let server = $crate::Server::new(host);
                let $connect =
                    async |trail| $crate::CdcSource::connect(&server, $config, trail).await;
                $body
            }
            $crate::Connection::Postgres(host) => {
                let server = $crate::PostgresServer::new(host);
                let $connect =
                    async |trail| $crate::PostgresSource::connect(&server, $config, trail).await;
                $body
            }
            $crate::Connection::Snowflake(_) => Err($crate::no_source()),
        }
    };
}

/// Evaluates `$body` with `$connect`, which gives the apply's target.
#[macro_export]
macro_rules! with_target {
    ($home:expr, $config:expr, $connect:ident => $body:expr) => {{
        let origin = $crate::Origin { home: $home.id()?, apply: $config.id };
        match &$config.connection {
            $crate::Connection::SqlServer(host) => {
                let server = $crate::Server::new(host);
                let $connect =
                    async || $crate::SqlServerTarget::connect(&server, $config, &origin).await;
                $body
            }
            $crate::Connection::Postgres(host) => {
                let $connect =
                    async || $crate::PostgresTarget::connect(host, $config, &origin).await;
                $body
            }
            $crate::Connection::Snowflake(settings) => {
                let $connect = async || $crate::SnowflakeTarget::connect(settings, $config).await;
                $body
            }
        }
    }};
}

pub fn no_source() -> Error {
    Error::config("Snowflake cannot be a source")
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Source,
    Target,
}

/// Does what is not done yet, and returns what that was. With `print`, returns its SQL instead.
pub async fn prepare(connection: &Connection, role: Role, print: bool) -> Result<Vec<String>> {
    match (connection, role) {
        (Connection::SqlServer(host), Role::Source) => {
            piste_mssql::prepare_source(&Server::new(host), print).await
        }
        (Connection::SqlServer(host), Role::Target) => {
            piste_mssql::prepare_target(&Server::new(host), print).await
        }
        (Connection::Postgres(host), Role::Source) => {
            piste_postgres::prepare_source(host, print).await
        }
        (Connection::Postgres(host), Role::Target) => {
            piste_postgres::prepare_target(host, print).await
        }
        (Connection::Snowflake(_), Role::Source) => Err(no_source()),
        (Connection::Snowflake(settings), Role::Target) => {
            piste_snowflake::prepare_target(settings, print).await
        }
    }
}

/// All that would keep a process from starting to read these tables, or to create them.
pub async fn check(
    connection: &Connection,
    role: Role,
    tables: &[TableName],
) -> Result<Vec<Error>> {
    let mut schemas: Vec<_> = tables.iter().map(|table| table.schema.as_str()).collect();
    schemas.sort_unstable();
    schemas.dedup();
    match (connection, role) {
        (Connection::SqlServer(host), Role::Source) => {
            piste_mssql::check_source(&Server::new(host), tables).await
        }
        (Connection::SqlServer(host), Role::Target) => {
            piste_mssql::check_target(&Server::new(host), &schemas).await
        }
        (Connection::Postgres(host), Role::Source) => {
            piste_postgres::check_source(host, tables).await
        }
        (Connection::Postgres(host), Role::Target) => {
            piste_postgres::check_target(host, &schemas).await
        }
        (Connection::Snowflake(_), Role::Source) => Err(no_source()),
        (Connection::Snowflake(settings), Role::Target) => {
            piste_snowflake::check_target(settings, &schemas).await
        }
    }
}

/// The gap that the trail's capture would stop at, where a source can tell without reading on.
pub async fn check_history(
    connection: &Connection,
    capture: u32,
    trail: Uuid,
    position: &ReadPosition,
) -> Result<Option<Error>> {
    match connection {
        Connection::Postgres(host) => {
            piste_postgres::check_history(host, capture, trail, position).await
        }
        Connection::SqlServer(_) | Connection::Snowflake(_) => Ok(None),
    }
}

/// What does not keep a capture from running, and may cost a reload or harm the application.
pub async fn source_warnings(connection: &Connection, trail: Option<Uuid>) -> Result<Vec<String>> {
    match connection {
        Connection::Postgres(host) => piste_postgres::source_warnings(host, trail).await,
        Connection::SqlServer(_) | Connection::Snowflake(_) => Ok(Vec::new()),
    }
}

/// The replication slot for which the source keeps its log until the trail's capture is removed.
pub fn slot_name(connection: &Connection, trail: Uuid) -> Option<String> {
    matches!(connection, Connection::Postgres(_)).then(|| piste_postgres::slot_name(trail))
}

pub async fn slot_status(connection: &Connection, trail: Uuid) -> Result<Option<SlotStatus>> {
    match connection {
        Connection::Postgres(host) => piste_postgres::slot_status(host, trail).await,
        Connection::SqlServer(_) | Connection::Snowflake(_) => Ok(None),
    }
}

/// Takes piste's objects out, and returns the statements that did it.
pub async fn remove(connection: &Connection, role: Role, removal: Removal) -> Result<Vec<String>> {
    match (connection, role) {
        (Connection::SqlServer(_) | Connection::Snowflake(_), _) if removal != Removal::Careful => {
            Err(Error::usage("remove takes script and force only with dbtype=postgres"))
        }
        (Connection::SqlServer(host), Role::Source) => {
            piste_mssql::remove_source(&Server::new(host)).await
        }
        (Connection::SqlServer(host), Role::Target) => {
            piste_mssql::remove_target(&Server::new(host)).await
        }
        (Connection::Postgres(host), Role::Source) => {
            piste_postgres::remove_source(host, removal).await
        }
        (Connection::Postgres(host), Role::Target) => {
            piste_postgres::remove_target(host, removal).await
        }
        (Connection::Snowflake(_), Role::Source) => Err(no_source()),
        (Connection::Snowflake(settings), Role::Target) => {
            piste_snowflake::remove_target(settings).await
        }
    }
}

/// What capturing a table does to the application that uses it.
pub fn effects_of_capturing(dbtype: &str) -> &'static [&'static str] {
    if dbtype == MSSQL {
        &[
            "TRUNCATE, renaming a column and changing the primary key are refused while CDC is on; piste release lifts it for a migration.",
            "Rows that a partition switch moves are not captured, so the table is then reloaded.",
            "Writes of values above the server option 'max text repl size' fail, unless that is -1.",
            "The log cannot be truncated beyond what the capture job has read.",
        ]
    } else {
        &[
            "The server keeps its log for the replication slot until the capture has read it.",
            "An event trigger records each DDL statement on a published table. It gives a new partition of a table without a key REPLICA IDENTITY FULL.",
            "Without that trigger, a table that loses its key refuses UPDATE and DELETE until a running capture takes it out of the publication.",
            "SET UNLOGGED is refused on a published table, and from PostgreSQL 18 on so is SET EXPRESSION of a virtual column; piste release lifts that for a migration.",
            "A dump holds the trigger and the publication, so restoring it without a superuser gives errors for those. The application's objects are restored all the same.",
        ]
    }
}
