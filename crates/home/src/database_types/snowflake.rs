//! The parameters and traits of `dbtype=snowflake`.

use crate::database_type::{
    ConnectionKind, Constraint, DBNAME, NO_DEFAULT, PASSWORD, TLS, TLSCA, USER,
};
use crate::{DatabaseType, Parameter, SNOWFLAKE, ValueType};

pub(crate) const DATABASE_TYPE: DatabaseType = DatabaseType {
    name: SNOWFLAKE,
    other_names: &[],
    title: "Snowflake",
    connection: ConnectionKind::Snowflake,
    connection_parameters: &[
        Parameter::new("account", ValueType::Text).or_variable(),
        Parameter::new("region", ValueType::Text),
        Parameter::new("url", ValueType::Text),
        Parameter::new("warehouse", ValueType::Text).or_variable(),
        Parameter::new("role", ValueType::Text).or_variable(),
        DBNAME,
        USER,
        PASSWORD,
        Parameter::new("authtype", ValueType::Integer(0, 3)),
        Parameter::new("privatekey", ValueType::Secret),
        Parameter::new("privatekeyfile", ValueType::Path),
        Parameter::new("privatekeypassphrase", ValueType::Secret),
        Parameter::new("token", ValueType::Secret),
        Parameter::new("oauthtoken", ValueType::Secret),
        Parameter::new("clientid", ValueType::Text).default("Go/1.17.0"),
        TLS,
        TLSCA,
    ],
    variables: &[],
    apply_parameters: &[
        Parameter::new("identifiers", ValueType::Choice(&["fold", "preserve"])).default("fold"),
        Parameter::new("applymode", ValueType::Choice(&["direct", "staging"])).default("direct"),
        Parameter::new("parallelstatements", ValueType::Integer(1, 64)).default("8"),
    ],
    // Rows go inline if they fit in one statement, however many they are.
    defaults: &[("bulkthreshold", NO_DEFAULT)],
    constraints: &[
        Constraint::NotBoth("privatekey", "privatekeyfile"),
        Constraint::NotBoth("password", "token"),
        only_with_authtype("privatekey", "a private key", "1"),
        only_with_authtype("privatekeyfile", "a private key", "1"),
        only_with_authtype("privatekeypassphrase", "a passphrase", "1"),
        only_with_authtype("token", "token", "2"),
        only_with_authtype("oauthtoken", "oauthtoken", "3"),
        not_for_staging("writemode"),
        not_for_staging("metacolumns"),
        not_for_staging("metanames"),
    ],
    source: None,
    public_schema: None,
    can_be_promoted: false,
    has_merge_controller: true,
    has_removal_options: false,
};

const fn only_with_authtype(
    parameter: &'static str,
    described_as: &'static str,
    value: &'static str,
) -> Constraint {
    Constraint::OnlyWith { parameter, described_as, other: "authtype", value }
}

/// A staging table has columns of its own, and its merge controller has its own settings.
const fn not_for_staging(parameter: &'static str) -> Constraint {
    Constraint::OnlyWith { parameter, described_as: parameter, other: "applymode", value: "direct" }
}
