//! Parses a connection's URL into parameters. No error quotes the URL, which may hold a password.

use connection_string::JdbcString;
use percent_encoding::percent_decode_str;
use piste_model::{Error, Result};
use url::Url;

use crate::database_type::{ConnectionKind, DatabaseType, DatabaseTypes};
use crate::disclosure::{holds_secret_parameter, is_plain_name, names_secret};
use crate::host_list::{parse_host, parse_host_list};
use crate::secret::Secret;
use crate::synonyms::{Pairs, standard_name, value_of};

const JDBC_PREFIX: &str = "jdbc:";
const SNOWFLAKE_DOMAIN: &str = ".snowflakecomputing.com";

/// Whether a text starts like the URL of a database, and not like one of the web.
pub fn is_database_url(text: &str) -> bool {
    let Some((scheme, _)) = text.trim().split_once("://") else { return false };
    let is_scheme = scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+:".contains(c));
    is_scheme && !["", "http", "https"].contains(&scheme.to_lowercase().as_str())
}

/// The parameters that a URL gives, under piste's own names.
pub(crate) fn parse(text: &str, types: DatabaseTypes) -> Result<Pairs> {
    let (scheme, rest) = text.trim().split_once("://").ok_or_else(malformed)?;
    let scheme = scheme.to_lowercase();
    // SQLAlchemy adds its driver, as in `postgresql+psycopg`.
    let product = scheme.trim_start_matches(JDBC_PREFIX).split('+').next().unwrap_or_default();
    let Some(database) = types.iter().find(|database| database.has_name(product)) else {
        return Err(Error::usage("a URL starts with sqlserver://, postgres:// or snowflake://"));
    };
    let has_properties = rest.split_once(';').is_some_and(|(before, after)| {
        let first_name = after.split('=').next().unwrap_or_default();
        let is_login = rest.contains('@')
            && before.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
        !before.contains(['@', '/', '?']) && !is_login && is_plain_name(first_name.trim())
    });
    let mut pairs =
        if has_properties { with_properties(rest)? } else { with_query(rest, database)? };
    if pairs.iter().any(|(name, value)| !names_secret(name) && holds_secret_parameter(value)) {
        return Err(Error::usage("a secret in the URL follows a wrong separator")
            .advice("Put ? before the first NAME=VALUE, and & between them"));
    }
    take_microsofts_tls(&mut pairs)?;
    take_postgres_options(&mut pairs);
    // A URL names the whole address, so a port from before does not stay.
    if database.connection != ConnectionKind::Snowflake && value_of(&pairs, "port").is_none() {
        pairs.push(("port".to_owned(), String::new()));
    }
    pairs.insert(0, ("dbtype".to_owned(), database.name.to_owned()));
    Ok(pairs)
}

fn malformed() -> Error {
    Error::usage("the URL is not of the form TYPE://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE")
        .advice("In a password, write / as %2F, ? as %3F, # as %23 and % as %25")
}

fn decoded(text: &str) -> Result<String> {
    Ok(percent_decode_str(text).decode_utf8().map_err(|_| malformed())?.into_owned())
}

/// Sets a parameter, in place of any earlier value. An empty value sets nothing.
fn set(pairs: &mut Pairs, name: &str, value: String) {
    if !value.is_empty() {
        pairs.retain(|(other, _)| other != name);
        pairs.push((name.to_owned(), value));
    }
}

fn take(pairs: &mut Pairs, name: &str) -> Option<String> {
    let index = pairs.iter().position(|(other, _)| other == name)?;
    Some(pairs.remove(index).1.trim().to_lowercase())
}

/// Parses `user:password@host:port/database?name=value`.
fn with_query(rest: &str, database: &DatabaseType) -> Result<Pairs> {
    // The library takes neither several hosts nor an instance's name, so it gets the word `host`.
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let url = Url::parse(&format!("db://{login}@host{tail}")).map_err(|_| malformed())?;
    // Then a character of the password has ended the host early.
    if url.path().contains('@') || url.fragment().is_some() {
        return Err(malformed());
    }
    let mut pairs = Pairs::new();
    set(&mut pairs, "user", decoded(url.username())?);
    set(&mut pairs, "password", Secret::literal(decoded(url.password().unwrap_or_default())?));
    let mut query = Pairs::new();
    for item in url.query().unwrap_or_default().split('&').filter(|item| !item.is_empty()) {
        let (name, value) =
            item.split_once('=').filter(|(name, _)| is_plain_name(name)).ok_or_else(malformed)?;
        query.push((standard_name(name), decoded(value)?));
    }
    if login.is_empty()
        && hosts.contains(':')
        && query.iter().any(|(name, value)| name != "user" && value.contains('@'))
    {
        return Err(malformed());
    }

    let path = url.path().trim_matches('/');
    if path.contains('/') {
        return Err(Error::usage("the URL's path names more than the database")
            .advice("Leave the schema out: tables keep theirs, unless a rule gives them another"));
    }
    let mut hosts = decoded(hosts)?;
    // Microsoft's driver for Go has the instance in the path, and the database in the query.
    if !path.is_empty()
        && value_of(&query, "dbname").is_some()
        && database.has_parameter("browserport")
    {
        hosts = format!("{hosts}\\{}", decoded(path)?);
    } else {
        set(&mut pairs, "dbname", decoded(path)?);
    }
    set_address(&mut pairs, &hosts, database)?;
    for (name, value) in query {
        set(&mut pairs, &name, value);
    }
    Ok(pairs)
}

fn set_address(pairs: &mut Pairs, hosts: &str, database: &DatabaseType) -> Result<()> {
    if database.connection == ConnectionKind::Snowflake {
        let host = hosts.trim_end_matches(":443");
        if host.contains(':') {
            return Err(malformed());
        }
        set(pairs, "account", host.trim_end_matches(SNOWFLAKE_DOMAIN).to_owned());
    } else if parse_host_list(hosts).is_some() {
        set(pairs, "server", hosts.to_owned());
    } else {
        let host = parse_host(hosts).ok_or_else(malformed)?;
        set(pairs, "server", host.name.to_owned());
        set(pairs, "port", host.port.map(|port| port.to_string()).unwrap_or_default());
    }
    Ok(())
}

/// Parses `host\instance:port;name=value;...`, the form of Microsoft's JDBC driver.
fn with_properties(rest: &str) -> Result<Pairs> {
    let parsed: JdbcString = format!("jdbc:sqlserver://{rest}").parse().map_err(|_| {
        Error::usage("the URL is not of the form sqlserver://HOST:PORT;NAME=VALUE;...")
            .advice("Put braces round a value that has a semicolon or another such character")
    })?;
    let mut pairs = Pairs::new();
    let host = parsed.server_name().unwrap_or_default();
    let server = match parsed.instance_name() {
        Some(instance) => format!("{host}\\{instance}"),
        None => host.to_owned(),
    };
    set(&mut pairs, "server", server);
    set(&mut pairs, "port", parsed.port().map(|port| port.to_string()).unwrap_or_default());
    let mut properties: Vec<_> = parsed.properties().iter().collect();
    properties.sort();
    for (name, value) in properties {
        let name = standard_name(name);
        let value = if name == "password" { Secret::literal(value.clone()) } else { value.clone() };
        set(&mut pairs, &name, value);
    }
    Ok(pairs)
}

/// Takes out those options of PostgreSQL's drivers that ask for what piste does anyway.
fn take_postgres_options(pairs: &mut Pairs) {
    let usual = [
        ("ssl", "true"),
        ("target_session_attrs", "read-write"),
        ("target_session_attrs", "primary"),
    ];
    pairs.retain(|(name, value)| !usual.contains(&(name, &value.to_lowercase())));
}

/// Replaces `encrypt` and `trustServerCertificate` with `tls`.
fn take_microsofts_tls(pairs: &mut Pairs) -> Result<()> {
    let encrypt = take(pairs, "encrypt");
    let trusts = take(pairs, "trustservercertificate");
    let is_trusting = match trusts.as_deref() {
        Some("true" | "yes" | "1") => true,
        Some("false" | "no" | "0") | None => false,
        Some(_) => return Err(Error::usage("trustServerCertificate must be true or false")),
    };
    let tls = match encrypt.as_deref() {
        None if trusts.is_none() => return Ok(()),
        Some("strict") => "strict",
        Some("disable") => "off",
        // Microsoft's drivers still encrypt the login then, and check no certificate.
        Some("false" | "no" | "optional") => "trust",
        Some("true" | "yes" | "mandatory") | None if is_trusting => "trust",
        Some("true" | "yes" | "mandatory") | None => "verify",
        Some(_) => return Err(Error::usage("encrypt must be true, false, strict or disable")),
    };
    set(pairs, "tls", tls.to_owned());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::database_types::ALL;

    fn words(url: &str) -> String {
        let pairs = parse(url, ALL).unwrap();
        let mut words: Vec<_> =
            pairs.iter().map(|(name, value)| format!("{name}={value}")).collect();
        words.sort();
        words.join(" ")
    }

    #[test]
    fn each_drivers_form_gives_the_same_parameters() {
        let expected =
            r"dbname=shop dbtype=mssql password=p@ss port= server=db\SALES tls=trust user=rep";
        for url in [
            r"sqlserver://rep:p%40ss@db\SALES/shop?trustServerCertificate=true",
            " MSSQL://rep:p@ss@db%5CSALES/shop/?encrypt=false\r\n",
            "sqlserver://rep:p@ss@db/SALES?database=shop&tls=trust",
            r"jdbc:sqlserver://db\SALES;databaseName=shop;user=rep;password={p@ss};encrypt=false",
        ] {
            assert_eq!(words(url), expected, "{url}");
        }
    }

    #[test]
    fn postgres_takes_several_hosts_an_address_or_a_socket() {
        assert_eq!(
            words("postgresql+psycopg://a:5433,b/x%20y?sslmode=require"),
            "dbname=x y dbtype=postgres port= server=a:5433,b tls=require"
        );
        assert_eq!(words("postgres://u@[::1]:6"), "dbtype=postgres port=6 server=::1 user=u");
        let socket = "dbname=shop dbtype=postgres port= server=/run/pg";
        assert_eq!(words("postgres:///shop?host=/run/pg"), socket);
        assert_eq!(words("postgres://%2Frun%2Fpg/shop"), socket);
    }

    #[test]
    fn snowflake_has_an_account() {
        assert_eq!(
            words("snowflake://rep@acme-prod.snowflakecomputing.com/DWH?warehouse=LOAD"),
            "account=acme-prod dbname=DWH dbtype=snowflake user=rep warehouse=LOAD"
        );
    }

    #[test]
    fn a_password_in_the_login_is_never_a_reference() {
        assert!(words("postgres://u:cmd:a+b;c=d@h/d").contains("password=literal:cmd:a+b;c=d "));
    }

    #[test]
    fn a_password_after_a_wrong_separator_is_refused_and_not_quoted() {
        for end in [";", "&", "?sslmode=require?", "?sslmode=require ", "?sslrootcert=ca;"] {
            let error = parse(&format!("postgres://u@db/shop{end}Password=hush"), ALL).unwrap_err();
            assert!(!error.to_string().contains("hush"), "{error}");
        }
    }

    #[test]
    fn a_password_that_ends_the_host_early_is_refused_and_not_quoted() {
        for password in ["12/hush", "hush/x", "12#hush", "12?hush", "12?hush=x", "x@y/hush"] {
            let error = parse(&format!("postgres://u:{password}@db/shop"), ALL).unwrap_err();
            assert!(error.to_string().contains("%2F"), "{password}: {error}");
        }
    }
}
