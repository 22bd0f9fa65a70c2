//! The self-test's own connection, on which it plays the application.

use piste_databases::{SqlSession, TextRow};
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
