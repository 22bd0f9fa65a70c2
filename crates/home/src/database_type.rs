//! How a type of database declares its parameters and what it can do.
//!
//! Settings and commands ask the declaration, and never compare a `dbtype` with a name.

use crate::parameter::{Parameter, ValueType};

/// SQL Server's `dbtype`, which is also the dialect of its tables in a trail.
pub const MSSQL: &str = "mssql";
/// PostgreSQL's `dbtype` and dialect.
pub const POSTGRES: &str = "postgres";
/// Snowflake's `dbtype` and dialect.
pub const SNOWFLAKE: &str = "snowflake";

/// Stands in [`DatabaseType::defaults`] for a parameter that is unset unless it is given.
pub(crate) const NO_DEFAULT: &str = "";

/// All the types of database that a program knows, in the order in which messages name them.
pub type DatabaseTypes = &'static [&'static DatabaseType];

/// All that is particular to one value of `dbtype`, short of the code that talks to the database.
///
/// Every type can be a target. A parameter that is set before `dbtype` may have any value that one
/// of the types allows.
#[derive(Debug, PartialEq, Eq)]
pub struct DatabaseType {
    /// The value of `dbtype`, in lower case.
    pub name: &'static str,
    /// What else `dbtype` and the scheme of a URL may call it, in lower case.
    pub other_names: &'static [&'static str],
    /// The product's name, for messages.
    pub title: &'static str,
    pub connection: ConnectionKind,
    /// What it takes to reach the database and log in.
    pub connection_parameters: &'static [Parameter],
    /// The environment variables that its own programs read, each with the parameter that it gives.
    pub variables: &'static [(&'static str, &'static str)],
    /// Parameters that an apply has only with this type of target.
    pub apply_parameters: &'static [Parameter],
    /// Its own defaults for parameters that every type has, as name and value.
    pub defaults: &'static [(&'static str, &'static str)],
    /// The combinations of its parameters that are refused.
    pub constraints: &'static [Constraint],
    /// `None` if it cannot be a source.
    pub source: Option<SourceTraits>,
    /// The name that the schema `public` gets there, if it cannot have that one.
    pub public_schema: Option<&'static str>,
    /// `piste promote` can hand it to the application.
    pub can_be_promoted: bool,
    /// A merge controller can run on it.
    pub has_merge_controller: bool,
    /// `piste remove database=` takes `script` and `force`.
    pub has_removal_options: bool,
}

impl DatabaseType {
    pub(crate) fn has_name(&self, typed: &str) -> bool {
        let mut names = self.other_names.iter().chain([&self.name]);
        names.any(|name| name.eq_ignore_ascii_case(typed.trim()))
    }

    /// Whether its connections take a parameter of this name.
    pub fn has_parameter(&self, name: &str) -> bool {
        self.connection_parameters.iter().any(|parameter| parameter.name == name)
    }

    /// Whether a parameter of its connections has this among its choices.
    pub(crate) fn has_choice(&self, name: &str, choice: &str) -> bool {
        self.connection_parameters.iter().any(|parameter| {
            parameter.name == name
                && matches!(parameter.value_type, ValueType::Choice(all) if all.contains(&choice))
        })
    }
}

/// What is particular to a type of database as a source.
#[derive(Debug, PartialEq, Eq)]
pub struct SourceTraits {
    /// Parameters that a capture has only with this type of source.
    pub capture_parameters: &'static [Parameter],
    /// What the application will notice of a table that is captured, for `preview=1`.
    pub effects_of_capturing: &'static [&'static str],
    /// Preparing a capture looks into the source, and is refused if capturing a table would make
    /// some of the application's writes fail.
    pub checks_side_effects_on_prepare: bool,
}

/// How a database is reached, and so which [`crate::Connection`] its settings give.
#[derive(Debug, PartialEq, Eq)]
pub enum ConnectionKind {
    /// By host and port, with a user and a password.
    Host {
        needs_password: bool,
        /// `server` may list several hosts, or name the folder of a Unix socket.
        takes_several_hosts: bool,
    },
    /// Through Snowflake's web API.
    Snowflake,
}

impl ConnectionKind {
    /// The parameter that `piste status` shows as the server.
    pub(crate) fn server_parameter(&self) -> &'static str {
        match self {
            Self::Host { .. } => "server",
            Self::Snowflake => "account",
        }
    }

    pub(crate) fn takes_several_hosts(&self) -> bool {
        matches!(self, Self::Host { takes_several_hosts: true, .. })
    }
}

/// A rule about parameters that are each valid alone.
#[derive(Debug, PartialEq, Eq)]
pub enum Constraint {
    /// At most one of the two may be given.
    NotBoth(&'static str, &'static str),
    /// The first may be given only together with the second.
    Needs(&'static str, &'static str),
    /// `parameter` may be given only while `other` is unset or has `value`. The error calls it `described_as`.
    OnlyWith {
        parameter: &'static str,
        described_as: &'static str,
        other: &'static str,
        value: &'static str,
    },
}

// The parameters that several types of database have.

pub const SERVER: Parameter = Parameter::new("server", ValueType::Host).list().or_variable();
pub const DBNAME: Parameter = Parameter::new("dbname", ValueType::Text).or_variable();
pub const USER: Parameter = Parameter::new("user", ValueType::Text).or_variable();
pub const PASSWORD: Parameter = Parameter::new("password", ValueType::Secret);
pub const TLS: Parameter =
    Parameter::new("tls", ValueType::Choice(&["verify", "trust", "off"])).default("verify");
pub const TLSCA: Parameter = Parameter::new("tlsca", ValueType::Path);
pub const CONNECTTIMEOUT: Parameter =
    Parameter::new("connecttimeout", ValueType::WholeSeconds).default("15");
pub const IOTIMEOUT: Parameter =
    Parameter::new("iotimeout", ValueType::WholeSeconds).default("600");

/// The parameter `port`, with this default.
pub const fn port(default: &'static str) -> Parameter {
    Parameter::new("port", ValueType::Integer(1, 65_535)).default(default).or_variable()
}
