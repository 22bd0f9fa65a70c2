//! The parameters and traits of `dbtype=mssql`.

use crate::database_type::{
    ConnectionKind, DBNAME, IOTIMEOUT, PASSWORD, SERVER, SourceTraits, TLS, TLSCA, USER, port,
};
use crate::{DatabaseType, MSSQL, Parameter, ValueType};

pub(crate) const DATABASE_TYPE: DatabaseType = DatabaseType {
    name: MSSQL,
    title: "SQL Server",
    connection: ConnectionKind::Host { needs_password: true, takes_several_hosts: false },
    connection_parameters: &[SERVER, port("1433"), DBNAME, USER, PASSWORD, TLS, TLSCA, IOTIMEOUT],
    apply_parameters: &[],
    defaults: &[("ddlprocessing", "native")],
    constraints: &[],
    source: Some(SourceTraits {
        capture_parameters: &[Parameter::new("acceptreplsize", ValueType::SWITCH).default("0")],
        effects_of_capturing: EFFECTS_OF_CAPTURING,
        checks_side_effects_on_prepare: true,
    }),
    can_be_promoted: true,
    has_merge_controller: false,
    has_removal_options: false,
};

const EFFECTS_OF_CAPTURING: &[&str] = &[
    "TRUNCATE, renaming a column and changing the primary key are refused while CDC is on; \
     piste release lifts it for a migration.",
    "Rows that a partition switch moves are not captured, so the table is then reloaded.",
    "Writes of values above the server option 'max text repl size' fail, unless that is -1.",
    "piste prepare database=source turns ALLOW_SNAPSHOT_ISOLATION on, unless it is given \
     snapshotisolation=0. Changed rows then grow by 14 bytes, and their old versions use tempdb.",
    "The log cannot be truncated beyond what the capture job has read.",
];
