//! Makes a session behave the same whatever its role or database has set.
//!
//! Behind a pooler the next transaction may run in another session, and another client may get
//! this one. So there each transaction makes the settings anew, and none outlasts it.

use piste_model::{Error, ErrorClass, Result};

use super::Client;
use crate::sql;

/// A role's `statement_timeout` may be short enough to cancel the statement that turns it off.
const SET_UP_TRIES: usize = 5;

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Queries in a source, and set-up in any database. Names come qualified.
    Query,
    Replication,
    /// The user's filters and functions run here, so names resolve as the role has them.
    Target,
}

impl Purpose {
    pub(super) fn explain_refusal(self, error: Error) -> Error {
        if self == Self::Replication && error.has_code("08P01") {
            no_replication(error)
        } else {
            error
        }
    }
}

fn no_replication(error: Error) -> Error {
    error.with_class(ErrorClass::Config).advice(
        "A connection pooler that cannot pass on replication seems to be in between. \
         Connect the capture to the server itself",
    )
}

/// What the session is like before piste has set anything.
struct Found {
    process: String,
    encoding: String,
    schemas: Vec<String>,
}

impl Client {
    pub(super) async fn set_up_session(&mut self, purpose: Purpose) -> Result<()> {
        let mut tries = 1;
        loop {
            match self.try_set_up(purpose).await {
                Err(error) if error.has_code("57014") && tries < SET_UP_TRIES => tries += 1,
                outcome => return outcome,
            }
        }
    }

    async fn try_set_up(&mut self, purpose: Purpose) -> Result<()> {
        self.local_settings = None;
        let found = self.look_around().await?;
        let is_pooled = found.process != self.process.to_string();
        if is_pooled && purpose == Purpose::Replication {
            // A pooler that does pass replication on gives it a session of its own.
            let identified = self.run("IDENTIFY_SYSTEM").await;
            identified.map_err(
                |error| if error.is_transient() { error } else { no_replication(error) },
            )?;
        } else if is_pooled {
            let access = if self.is_standby { "READ ONLY" } else { "READ WRITE" };
            let begin = format!("SET TRANSACTION ISOLATION LEVEL READ COMMITTED, {access}");
            self.local_settings = Some(vec![begin]);
        }
        let mut settings = SETTINGS.to_vec();
        if self.version >= 14 {
            settings.push(("idle_session_timeout", "0"));
        }
        if self.version >= 17 {
            settings.insert(0, ("transaction_timeout", "0"));
        }
        if purpose != Purpose::Target {
            // A mark is in the log as soon as it is committed.
            settings.push(("synchronous_commit", "local"));
            // The server would refuse to send bytes that are not UTF-8, and not name their table.
            if found.encoding == "SQL_ASCII" {
                settings.push(("client_encoding", "SQL_ASCII"));
            }
        }
        self.set(&settings).await?;
        if purpose == Purpose::Target {
            self.set_target_search_path(found.schemas).await?;
        }
        if self.is_pooled() {
            self.refuse_statement_pooling().await?;
        }
        Ok(())
    }

    /// It runs under the role's own settings, and leaves none behind.
    async fn look_around(&mut self) -> Result<Found> {
        let unlimited = if self.version >= 17 { "SET LOCAL transaction_timeout = 0;" } else { "" };
        let sql = format!(
            "{unlimited} SET LOCAL statement_timeout = 0; SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
             SELECT pg_catalog.pg_backend_pid(), pg_catalog.pg_is_in_recovery(), pg_catalog.getdatabaseencoding(),
               pg_catalog.array_to_json(pg_catalog.current_schemas(false))"
        );
        let [process, is_standby, encoding, schemas] = self.row(&sql).await?;
        self.is_standby = is_standby == "t";
        let schemas = serde_json::from_str(&schemas).map_err(Error::data)?;
        Ok(Found { process, encoding, schemas })
    }

    /// Built-in names come first, then the role's schemas, then those with the operators that
    /// compare the keys of an extension's types.
    async fn set_target_search_path(&mut self, mut schemas: Vec<String>) -> Result<()> {
        let sql = "SELECT DISTINCT nspname FROM pg_opclass o JOIN pg_namespace n ON n.oid = opcnamespace WHERE opcdefault ORDER BY 1";
        schemas.extend(self.texts::<1>(sql).await?.concat());
        let others = schemas.iter().filter(|schema| *schema != "pg_catalog");
        let path: Vec<_> = others.map(|schema| sql::name(schema)).collect();
        let path = sql::list([vec!["pg_catalog".to_owned()], path].concat());
        self.set(&[("search_path", &path)]).await
    }

    async fn refuse_statement_pooling(&mut self) -> Result<()> {
        match self.run("BEGIN").await {
            Err(error) if error.has_code("08P01") => Err(error.with_class(ErrorClass::Config).advice(
                "piste needs transactions: use session or transaction pooling, or connect to the server itself",
            )),
            Err(error) => Err(error),
            Ok(()) => self.run("COMMIT").await,
        }
    }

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
            Err(error) if !error.is_transient() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}
