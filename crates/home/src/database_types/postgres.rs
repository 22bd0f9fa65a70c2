//! The parameters and traits of `dbtype=postgres`.

use crate::database_type::{
    CONNECTTIMEOUT, ConnectionKind, Constraint, DBNAME, IOTIMEOUT, PASSWORD, SERVER, SourceTraits,
    TLSCA, USER, port,
};
use crate::{DatabaseType, POSTGRES, Parameter, ValueType};

pub(crate) const DATABASE_TYPE: DatabaseType = DatabaseType {
    name: POSTGRES,
    other_names: &["postgresql", "pgsql", "pg"],
    title: "PostgreSQL",
    // The server may trust a connection without a password.
    connection: ConnectionKind::Host { needs_password: false, takes_several_hosts: true },
    connection_parameters: &[
        SERVER,
        port("5432"),
        DBNAME,
        USER,
        PASSWORD,
        Parameter::new("tls", ValueType::Choice(&["verify", "verifyca", "trust", "prefer", "off"]))
            .default("verify"),
        TLSCA,
        Parameter::new("tlscert", ValueType::Path),
        Parameter::new("tlskey", ValueType::Path),
        Parameter::new("channelbinding", ValueType::Choice(&["off", "prefer", "require"]))
            .default("off"),
        CONNECTTIMEOUT,
        IOTIMEOUT,
    ],
    variables: &[
        ("PGHOST", "server"),
        ("PGPORT", "port"),
        ("PGDATABASE", "dbname"),
        ("PGUSER", "user"),
        ("PGSSLMODE", "tls"),
        ("PGSSLROOTCERT", "tlsca"),
        ("PGSSLCERT", "tlscert"),
        ("PGSSLKEY", "tlskey"),
        ("PGCHANNELBINDING", "channelbinding"),
    ],
    apply_parameters: &[
        Parameter::new("identifiers", ValueType::Choice(&["preserve", "lower"]))
            .default("preserve"),
        Parameter::new("cuttimes", ValueType::SWITCH).default("0"),
        Parameter::new("loadwriters", ValueType::Integer(1, 64)).default("2"),
    ],
    defaults: &[],
    constraints: &[Constraint::Needs("tlskey", "tlscert")],
    source: Some(SourceTraits {
        capture_parameters: &[
            Parameter::new("roundbytes", ValueType::Integer(0, 1 << 28)).default("33554432")
        ],
        effects_of_capturing: EFFECTS_OF_CAPTURING,
        checks_side_effects_on_prepare: false,
    }),
    public_schema: None,
    can_be_promoted: true,
    has_merge_controller: false,
    has_removal_options: true,
};

const EFFECTS_OF_CAPTURING: &[&str] = &[
    "The server keeps its log for the replication slot until the capture has read it.",
    "An event trigger records each DDL statement on a published table. \
     It gives a new partition of a table without a key REPLICA IDENTITY FULL.",
    "Without that trigger, a table that loses its key refuses UPDATE and DELETE \
     until a running capture takes it out of the publication.",
    "SET UNLOGGED is refused on a published table, and from PostgreSQL 18 on so is \
     SET EXPRESSION of a virtual column; piste release lifts that for a migration.",
    "A dump holds the trigger and the publication, so restoring it without a superuser \
     gives errors for those. The application's objects are restored all the same.",
];
