//! The parameters and traits of `dbtype=mssql`.

use crate::database_type::{
    CONNECTTIMEOUT, ConnectionKind, Constraint, DBNAME, IOTIMEOUT, PASSWORD, SERVER, SourceTraits,
    TLSCA, USER, port,
};
use crate::{DatabaseType, MSSQL, Parameter, ValueType};

pub(crate) const DATABASE_TYPE: DatabaseType = DatabaseType {
    name: MSSQL,
    other_names: &["sqlserver", "sql server", "sql-server", "sql_server"],
    title: "SQL Server",
    connection: ConnectionKind::Host { needs_password: true, takes_several_hosts: false },
    connection_parameters: &[
        SERVER,
        port("1433"),
        Parameter::new("browserport", ValueType::Integer(1, 65_535)).default("1434"),
        DBNAME,
        USER,
        PASSWORD,
        Parameter::new("token", ValueType::Secret),
        Parameter::new("tls", ValueType::Choice(&["verify", "strict", "trust", "off"]))
            .default("verify"),
        TLSCA,
        Parameter::new("tlsname", ValueType::Text),
        CONNECTTIMEOUT,
        IOTIMEOUT,
    ],
    variables: &[],
    apply_parameters: &[],
    defaults: &[("ddlprocessing", "native")],
    constraints: &[Constraint::NotBoth("password", "token")],
    source: Some(SourceTraits {
        capture_parameters: &[
            Parameter::new("acceptreplsize", ValueType::SWITCH).default("0"),
            Parameter::new("acceptcodepage", ValueType::SWITCH).default("0"),
            Parameter::new("partitionswitch", ValueType::SWITCH).default("1"),
        ],
        effects_of_capturing: EFFECTS_OF_CAPTURING,
        checks_side_effects_on_prepare: true,
    }),
    // That is the name of one of its roles.
    public_schema: Some("dbo"),
    can_be_promoted: true,
    has_merge_controller: false,
    has_removal_options: false,
};

const EFFECTS_OF_CAPTURING: &[&str] = &[
    "TRUNCATE, renaming a column and changing the primary key are refused while CDC is on; \
     piste release lifts it for a migration.",
    "DDL on the table needs db_ddladmin. Online index operations, online ALTER COLUMN before \
     SQL Server 2025, and WRITETEXT are not supported.",
    "Rows that a partition switch moves are not captured. piste reloads the table if it sees the \
     switch, which it may not if the other table is dropped at once. partitionswitch=0 has the \
     server refuse a switch of a partitioned table.",
    "The load of a table without a key locks it for an instant.",
    "Writes of values above the server option 'max text repl size' fail, unless that is -1.",
    "piste prepare database=source turns ALLOW_SNAPSHOT_ISOLATION on, unless it is given \
     snapshotisolation=0. Changed rows then grow by 14 bytes, and their old versions use tempdb.",
    "The log cannot be truncated beyond what the capture job has read.",
];
