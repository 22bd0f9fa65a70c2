//! Prepares a database for piste, checks it, and takes piste's objects out again.

use std::fmt;

use piste_connector::PrepareMode;
use piste_model::{Error, Result, TableName};
use piste_mssql::{Server, SnapshotIsolation};
use piste_postgres::Removal;

use crate::connect::not_a_source;
use crate::database::Database;

/// The end of a pipeline that a database is at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Source,
    Target,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Source => "source",
            Self::Target => "target",
        })
    }
}

impl Database<'_> {
    /// Readies the database for its role. Returns what was done, or the SQL that would do it.
    pub async fn prepare(
        self,
        role: Role,
        mode: PrepareMode,
        snapshots: SnapshotIsolation,
    ) -> Result<Vec<String>> {
        if snapshots == SnapshotIsolation::LeaveAsItIs
            && !matches!((self, role), (Self::SqlServer(_), Role::Source))
        {
            return Err(Error::usage("snapshotisolation is for a SQL Server source only"));
        }
        match (self, role) {
            (Self::SqlServer(host), Role::Source) => {
                piste_mssql::prepare_source(&Server::new(host), mode, snapshots).await
            }
            (Self::SqlServer(host), Role::Target) => {
                piste_mssql::prepare_target(&Server::new(host), mode).await
            }
            (Self::Postgres(host), Role::Source) => {
                piste_postgres::prepare_source(host, mode).await
            }
            (Self::Postgres(host), Role::Target) => {
                piste_postgres::prepare_target(host, mode).await
            }
            (Self::Snowflake(_), Role::Source) => Err(not_a_source()),
            (Self::Snowflake(settings), Role::Target) => {
                piste_snowflake::prepare_target(settings, mode).await
            }
        }
    }

    /// Lists all that would keep a capture from reading these tables, or an apply from creating
    /// them.
    pub async fn check(self, role: Role, tables: &[TableName]) -> Result<Vec<Error>> {
        let mut schemas: Vec<_> = tables.iter().map(|table| table.schema.as_str()).collect();
        schemas.sort_unstable();
        schemas.dedup();
        match (self, role) {
            (Self::SqlServer(host), Role::Source) => {
                piste_mssql::check_source(&Server::new(host), tables).await
            }
            (Self::SqlServer(host), Role::Target) => {
                piste_mssql::check_target(&Server::new(host), &schemas, tables).await
            }
            (Self::Postgres(host), Role::Source) => {
                piste_postgres::check_source(host, tables).await
            }
            (Self::Postgres(host), Role::Target) => {
                piste_postgres::check_target(host, &schemas, tables).await
            }
            (Self::Snowflake(_), Role::Source) => Err(not_a_source()),
            (Self::Snowflake(settings), Role::Target) => {
                piste_snowflake::check_target(settings, &schemas).await
            }
        }
    }

    /// Says why the login cannot prepare a database that is not prepared, as far as that shows
    /// without trying.
    pub async fn check_may_prepare(self, role: Role) -> Result<Option<Error>> {
        match (self, role) {
            (Self::SqlServer(host), Role::Source) => {
                piste_mssql::check_may_prepare_source(&Server::new(host)).await
            }
            (Self::SqlServer(host), Role::Target) => {
                piste_mssql::check_may_prepare_target(&Server::new(host)).await
            }
            (Self::Postgres(host), _) => piste_postgres::check_may_prepare(host).await,
            (Self::Snowflake(_), _) => Ok(None),
        }
    }

    /// Why this login could not start to capture these tables without a DBA, if it could not.
    pub async fn check_may_capture(self, tables: &[TableName]) -> Result<Option<Error>> {
        match self {
            Self::Postgres(host) => piste_postgres::check_may_publish(host, tables).await,
            Self::SqlServer(_) | Self::Snowflake(_) => Ok(None),
        }
    }

    /// The SQL with which a DBA creates a target schema, and lets the login use it.
    pub fn schema_script(self, schema: &str) -> Vec<String> {
        match self {
            Self::SqlServer(host) => piste_mssql::schema_script(&host.user, schema),
            Self::Postgres(host) => piste_postgres::schema_script(host, schema),
            Self::Snowflake(settings) => piste_snowflake::schema_script(settings, schema),
        }
    }

    /// Takes piste's objects out, and returns the statements that did it.
    ///
    /// A type that does not declare `has_removal_options` is removed only by [`Removal::Careful`].
    pub async fn remove(self, role: Role, removal: Removal) -> Result<Vec<String>> {
        match (self, role) {
            (Self::SqlServer(_) | Self::Snowflake(_), _) if removal != Removal::Careful => {
                Err(Error::internal("script or force was accepted for a database that has neither"))
            }
            (Self::SqlServer(host), Role::Source) => {
                piste_mssql::remove_source(&Server::new(host)).await
            }
            (Self::SqlServer(host), Role::Target) => {
                piste_mssql::remove_target(&Server::new(host)).await
            }
            (Self::Postgres(host), Role::Source) => {
                piste_postgres::remove_source(host, removal).await
            }
            (Self::Postgres(host), Role::Target) => {
                piste_postgres::remove_target(host, removal).await
            }
            (Self::Snowflake(_), Role::Source) => Err(not_a_source()),
            (Self::Snowflake(settings), Role::Target) => {
                piste_snowflake::remove_target(settings).await
            }
        }
    }
}
