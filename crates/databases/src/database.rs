//! Picks the connector for a connection, and answers what only some types of database have.

use std::time::Duration;

use piste_connector::{Inventory, ReadPosition, TargetDialect};
use piste_home::{Connection, Home, Host, MSSQL, POSTGRES, SNOWFLAKE, Snowflake};
use piste_model::{Error, Result, SlotStatus, TableDef, TableName};
use piste_mssql::Server;
use uuid::Uuid;

/// A database of a known type, with the settings that its connector takes.
#[derive(Clone, Copy)]
pub enum Database<'a> {
    SqlServer(&'a Host),
    Postgres(&'a Host),
    Snowflake(&'a Snowflake),
}

impl<'a> Database<'a> {
    /// The database that a connection leads to. This does not connect.
    pub fn of(connection: &'a Connection) -> Result<Self> {
        match connection {
            Connection::Host { dbtype: MSSQL, host } => Ok(Self::SqlServer(host)),
            Connection::Host { dbtype: POSTGRES, host } => Ok(Self::Postgres(host)),
            Connection::Snowflake(settings) => Ok(Self::Snowflake(settings)),
            Connection::Copied(copied) => Err(Error::config(&copied.refusal)),
            Connection::Host { dbtype, .. } => {
                Err(Error::internal(format!("dbtype={dbtype} is declared, but has no connector")))
            }
        }
    }

    /// The type that it would create for each of the table's columns. This does not connect.
    pub fn column_types(self, table: &TableDef) -> Vec<String> {
        let column_type = match self {
            Self::SqlServer(_) => piste_mssql::SqlServerTarget::column_type,
            Self::Postgres(_) => piste_postgres::PostgresTarget::column_type,
            Self::Snowflake(_) => piste_snowflake::SnowflakeTarget::column_type,
        };
        (0..table.columns.len()).map(|index| column_type(table, index).0).collect()
    }

    /// Finds the gap that the trail's capture would stop at, if the source can tell without
    /// reading on.
    pub async fn check_history(
        self,
        capture: u32,
        trail: Uuid,
        position: &ReadPosition,
    ) -> Result<Option<Error>> {
        match self {
            Self::Postgres(host) => {
                piste_postgres::check_history(host, capture, trail, position).await
            }
            Self::SqlServer(_) | Self::Snowflake(_) => Ok(None),
        }
    }

    /// Lists what does not keep a capture from running, but may cost a reload or harm the
    /// application.
    pub async fn source_warnings(self, trail: Option<Uuid>) -> Result<Vec<String>> {
        match self {
            Self::Postgres(host) => piste_postgres::source_warnings(host, trail).await,
            Self::SqlServer(_) | Self::Snowflake(_) => Ok(Vec::new()),
        }
    }

    /// The replication slot for which the source keeps its log until the trail's capture is
    /// removed. `None` if it has no slots.
    pub fn slot_name(self, trail: Uuid) -> Option<String> {
        match self {
            Self::Postgres(_) => Some(piste_postgres::slot_name(trail)),
            Self::SqlServer(_) | Self::Snowflake(_) => None,
        }
    }

    /// Asks the source about the trail's replication slot.
    pub async fn slot_status(self, trail: Uuid) -> Result<Option<SlotStatus>> {
        match self {
            Self::Postgres(host) => piste_postgres::slot_status(host, trail).await,
            Self::SqlServer(_) | Self::Snowflake(_) => Ok(None),
        }
    }

    /// Lists its sequences, and the objects that piste does not copy.
    pub async fn inventory(self) -> Result<Inventory> {
        match self {
            Self::Postgres(host) => piste_postgres::inventory(host).await,
            Self::SqlServer(host) => piste_mssql::inventory(&Server::new(host)).await,
            Self::Snowflake(_) => {
                Err(Error::internal("Snowflake is neither a source nor promoted"))
            }
        }
    }

    /// The view that some merge process keeps for a staging table of this target.
    pub fn merge_view(self, home: &Home, staging: &TableName) -> Result<Option<TableName>> {
        match self {
            Self::Snowflake(settings) => {
                piste_merge_controller::view_of(home, &settings.database, staging)
            }
            Self::SqlServer(_) | Self::Postgres(_) => Ok(None),
        }
    }
}

/// For how many hours a day steady changes can keep a target's warehouse awake, and so billed.
/// `None` for a type of database that has no warehouse.
///
/// It takes the `dbtype` alone, since an apply may be prepared before its connection is complete.
pub fn warehouse_hours_per_day(dbtype: &str, flush_interval: Duration) -> Option<f64> {
    match dbtype {
        SNOWFLAKE => Some(piste_snowflake::hours_awake_per_day(flush_interval)),
        _ => None,
    }
}
