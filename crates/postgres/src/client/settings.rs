//! Makes a session behave the same whatever its role or database has set.
//!
//! Behind a pooler the next transaction may run in another session, and another client may get
//! this one. So there each transaction makes the settings anew, and none outlasts it.

use piste_model::{Error, ErrorClass, Result};

use super::connection::Client;
use super::errors::sqlstate::{PROTOCOL_VIOLATION, QUERY_CANCELED};
use crate::sql;

/// How often the set-up is tried. A role's `statement_timeout` may be short enough to cancel the
/// statement that turns it off.
const MAX_SET_UP_TRIES: usize = 5;

/// Settings that change what a statement means, what a value's text is, or whether it may finish.
const SETTINGS: [(&str, &str); 23] = [
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("default_transaction_isolation", "'read committed'"),
    ("default_transaction_read_only", "off"),
    ("default_transaction_deferrable", "off"),
    ("exit_on_error", "off"),
    ("client_min_messages", "error"),
    ("DateStyle", "'ISO, MDY'"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "'UTC'"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("xmloption", "content"),
    ("lc_monetary", "'C'"),
    ("array_nulls", "on"),
    ("backslash_quote", "safe_encoding"),
    ("quote_all_identifiers", "off"),
    ("transform_null_equals", "off"),
    ("row_security", "off"),
    ("gin_fuzzy_search_limit", "0"),
    ("jit", "off"),
    ("search_path", "pg_catalog, pg_temp"),
];

/// What a connection is for, which decides its settings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Queries in a source, and set-up in any database. Names come qualified.
    Query,
    /// The replication protocol's commands.
    Replication,
    /// Writes to a target. The user's filters and functions run here, so names resolve as the role
    /// has them.
    Target,
}

impl Purpose {
    /// Adds advice to the error with which a pooler refuses a replication login.
    pub(super) fn explain_login_failure(self, error: Error) -> Error {
        if self == Self::Replication && error.has_code(PROTOCOL_VIOLATION) {
            blame_pooler(error)
        } else {
            error
        }
    }
}

fn blame_pooler(error: Error) -> Error {
    error.with_class(ErrorClass::Config).advice(
        "A connection pooler that cannot pass on replication seems to be in between. \
         Connect the capture to the server itself",
    )
}

/// What the session is like before piste has set anything.
struct InitialState {
    process_id: String,
    is_standby: bool,
    database_encoding: String,
    search_path: Vec<String>,
}

/// Finds out whether the server is a standby or behind a pooler, and makes piste's settings.
pub(super) async fn set_up_session(client: &mut Client, purpose: Purpose) -> Result<()> {
    let mut tries = 1;
    loop {
        match try_set_up(client, purpose).await {
            Err(error) if error.has_code(QUERY_CANCELED) && tries < MAX_SET_UP_TRIES => tries += 1,
            outcome => return outcome,
        }
    }
}

async fn try_set_up(client: &mut Client, purpose: Purpose) -> Result<()> {
    client.local_settings = None;
    let initial = read_initial_state(client).await?;
    client.is_standby = initial.is_standby;
    let has_pooler = initial.process_id != client.login_process_id.to_string();
    if has_pooler && purpose == Purpose::Replication {
        // A pooler that does pass replication on gives it a session of its own.
        check_replication_passes(client).await?;
    } else if has_pooler {
        let access = if client.is_standby { "READ ONLY" } else { "READ WRITE" };
        let begin = format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED, {access}");
        client.local_settings = Some(vec![begin]);
    }
    client.set(&settings_for(purpose, client.version, &initial.database_encoding)).await?;
    if purpose == Purpose::Target {
        set_target_search_path(client, initial.search_path).await?;
    }
    if client.is_pooled() {
        refuse_statement_pooling(client).await?;
    }
    Ok(())
}

fn settings_for(
    purpose: Purpose,
    version: u32,
    database_encoding: &str,
) -> Vec<(&'static str, &'static str)> {
    let mut settings = SETTINGS.to_vec();
    if version >= 14 {
        settings.push(("idle_session_timeout", "0"));
    }
    if version >= 17 {
        settings.insert(0, ("transaction_timeout", "0"));
    }
    if purpose != Purpose::Target {
        // A watermark is in the log as soon as it is committed.
        settings.push(("synchronous_commit", "local"));
        // The server would refuse to send bytes that are not UTF-8, and not name their table.
        if database_encoding == "SQL_ASCII" {
            settings.push(("client_encoding", "SQL_ASCII"));
        }
    }
    settings
}

/// Queries the session as it is. That runs under the role's own settings, and leaves none behind.
async fn read_initial_state(client: &mut Client) -> Result<InitialState> {
    let unlimited = if client.version >= 17 { "SET LOCAL transaction_timeout = 0;" } else { "" };
    let sql = format!(
        "{unlimited} SET LOCAL statement_timeout = 0; SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
             SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(), pg_catalog.getdatabaseencoding(),
               pg_catalog.array_to_json(pg_catalog.current_schemas(false))"
    );
    let [process_id, is_standby, database_encoding, schemas] = client.row(&sql).await?;
    Ok(InitialState {
        process_id,
        is_standby: is_standby == "t",
        database_encoding,
        search_path: serde_json::from_str(&schemas).map_err(Error::data)?,
    })
}

async fn check_replication_passes(client: &mut Client) -> Result<()> {
    match client.run("IDENTIFY_SYSTEM").await {
        Err(error) if !error.is_transient() => Err(blame_pooler(error)),
        outcome => outcome,
    }
}

/// Sets the search path: built-in names come first, then the role's schemas, then those with the
/// operators that compare the keys of an extension's types.
async fn set_target_search_path(client: &mut Client, role_schemas: Vec<String>) -> Result<()> {
    let sql = "SELECT DISTINCT nspname FROM pg_opclass o \
               JOIN pg_namespace n ON n.oid = opcnamespace WHERE opcdefault ORDER BY 1";
    let operator_schemas = client.texts::<1>(sql).await?.concat();
    let mut path = vec!["pg_catalog".to_owned()];
    for schema in role_schemas.iter().chain(&operator_schemas) {
        if schema != "pg_catalog" {
            path.push(sql::name(schema));
        }
    }
    client.set(&[("search_path", &sql::list(path))]).await
}

async fn refuse_statement_pooling(client: &mut Client) -> Result<()> {
    match client.run("BEGIN").await {
        Ok(()) => client.run("COMMIT").await,
        Err(error) if error.has_code(PROTOCOL_VIOLATION) => {
            Err(error.with_class(ErrorClass::Config).advice(
                "piste needs transactions: use session or transaction pooling, \
                 or connect to the server itself",
            ))
        }
        Err(error) => Err(error),
    }
}

impl Client {
    /// Makes settings for all later statements. Their values are SQL.
    pub(crate) async fn set(&mut self, settings: &[(&str, &str)]) -> Result<()> {
        let scope = if self.is_pooled() { "LOCAL" } else { "SESSION" };
        let statements: Vec<_> =
            settings.iter().map(|(name, value)| format!("SET {scope} {name} = {value}")).collect();
        self.run(&statements.join("; ")).await?;
        if let Some(local_settings) = &mut self.local_settings {
            local_settings.extend(statements);
        }
        Ok(())
    }

    /// Makes a setting if the server and the role allow it, and says whether they did.
    pub(crate) async fn try_set(&mut self, name: &str, value: &str) -> Result<bool> {
        match self.set(&[(name, value)]).await {
            Ok(()) => Ok(true),
            Err(error) if error.is_transient() => Err(error),
            Err(_) => Ok(false),
        }
    }
}
