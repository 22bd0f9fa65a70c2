//! The self-test's own connection, on which it plays the application.

use piste_databases::{Database, SqlSession, TextRow};
use piste_home::{Connection, Snowflake};
use piste_model::{Error, Result};
use piste_ops::output::block_on;

use crate::context::Context;

/// A session whose calls block. Dropping it rolls back its transaction.
pub(crate) struct Session<'a> {
    context: &'a Context,
    /// `None` only while this is being dropped.
    open: Option<SqlSession>,
}

impl<'a> Session<'a> {
    pub(crate) fn open(context: &'a Context) -> Result<Self> {
        let open = context.block_on(context.database()?.open_session())?;
        Ok(Self { context, open: Some(open) })
    }

    /// Logs in to Snowflake with the privileges of this role alone.
    pub(crate) fn open_with_role(context: &'a Context, role: &str) -> Result<Self> {
        let Connection::Snowflake(settings) = &context.connection else {
            return Err(Error::internal("only a login to Snowflake has a role"));
        };
        let settings = Snowflake { role: Some(role.to_owned()), ..settings.clone() };
        let open = context.block_on(Database::Snowflake(&settings).open_session())?;
        let mut session = Self { context, open: Some(open) };
        // Otherwise the user's other roles may add their privileges.
        session.run("USE SECONDARY ROLES NONE")?;
        Ok(session)
    }

    pub(crate) fn query(&mut self, sql: &str) -> Result<Vec<TextRow>> {
        let session = self.open.as_mut().ok_or_else(|| Error::internal("the session is closed"))?;
        self.context.block_on(session.query(sql))
    }

    pub(crate) fn run(&mut self, sql: &str) -> Result<()> {
        self.query(sql)?;
        Ok(())
    }

    /// The first cell of a query's first row. `None` if that is NULL, or there is no row.
    pub(crate) fn value(&mut self, sql: &str) -> Result<Option<String>> {
        Ok(self.query(sql)?.into_iter().flatten().next().flatten())
    }

    /// The number of rows in a table, view or stream, whose name is quoted.
    pub(crate) fn count(&mut self, table: &str) -> Result<usize> {
        let count = self.value(&format!("SELECT COUNT(*) FROM {table}"))?;
        count.unwrap_or_default().parse().map_err(Error::data)
    }

    /// Runs a statement, and returns the server's refusal if there is one. A passing fault is none.
    pub(crate) fn refusal_of(&mut self, sql: &str) -> Result<Option<Error>> {
        match self.run(sql) {
            Ok(()) => Ok(None),
            Err(error) if error.is_transient() => Err(error),
            Err(refusal) => Ok(Some(refusal)),
        }
    }
}

impl Drop for Session<'_> {
    /// Logs out also after a signal. In Snowflake the session's locks would otherwise stay.
    fn drop(&mut self) {
        let Some(session) = self.open.take() else { return };
        let closing = async {
            session.close().await;
            Ok(())
        };
        if let Err(error) = block_on(closing) {
            tracing::warn!("cannot log out: {error}");
        }
    }
}
