//! The apply's connection, with what has been set up on it.

use std::collections::{HashMap, HashSet};

use piste_model::{Error, ErrorScope, Origin, Result, TableName};

use super::constraints;
use super::encoded_rows::EncodedRows;
use super::work_table::WorkTable;
use crate::connection::Connection;
use crate::watermark_table;

/// A connection that remembers which preparations it need not repeat.
pub(super) struct TargetSession {
    pub(super) connection: Connection,
    /// Tells a capture of this database who has made a transaction.
    origin_sql: String,
    /// The names of the work tables that exist.
    work_tables: HashSet<String>,
    /// The tables whose triggers and foreign keys are known to be off.
    disabled_tables: HashSet<TableName>,
    /// Why those of the open transaction's tables could not be turned off.
    refusals: HashMap<TableName, Error>,
}

impl TargetSession {
    pub(super) fn new(connection: Connection, origin: &Origin) -> Self {
        Self {
            connection,
            origin_sql: watermark_table::origin_sql(origin),
            work_tables: HashSet::new(),
            disabled_tables: HashSet::new(),
            refusals: HashMap::new(),
        }
    }

    /// Replaces a work table's rows, after creating it if need be.
    pub(super) async fn fill(&mut self, work_table: &WorkTable, rows: &EncodedRows) -> Result<()> {
        let is_new = self.work_tables.insert(work_table.name().to_owned());
        if is_new {
            self.connection.batch(&work_table.create_sql()).await?;
        }
        work_table.fill(&mut self.connection, rows).await
    }

    /// Turns off the tables' triggers and foreign keys, unless this session has done so already.
    pub(super) async fn disable_constraints(&mut self, mut tables: Vec<&TableName>) -> Result<()> {
        tables.retain(|table| !self.disabled_tables.contains(table));
        if !tables.is_empty() {
            constraints::disable(&mut self.connection, &tables).await?;
            self.disabled_tables.extend(tables.into_iter().cloned());
        }
        Ok(())
    }

    /// The same before a transaction. A table's failure is kept for its write, so that it stays
    /// with that table.
    pub(super) async fn disable_constraints_or_note(
        &mut self,
        tables: Vec<&TableName>,
    ) -> Result<()> {
        self.refusals.clear();
        match self.disable_constraints(tables.clone()).await {
            Err(error) if keeps_connection(&error) => self.rollback().await?,
            outcome => return outcome,
        }
        for table in tables {
            match self.disable_constraints(vec![table]).await {
                Err(error) if keeps_connection(&error) => {
                    self.rollback().await?;
                    self.refusals.insert(table.clone(), error);
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    pub(super) fn check_constraints_are_off(&self, table: &TableName) -> Result<()> {
        Error::all(self.refusals.get(table).cloned())
    }

    /// Runs batches of DDL on a table as one transaction.
    pub(super) async fn run_ddl(&mut self, table: &TableName, batches: &[String]) -> Result<()> {
        // Filling a new column is an UPDATE, which would fire triggers.
        self.disable_constraints(vec![table]).await?;
        // The DDL may add triggers and foreign keys, which have to be turned off in their turn.
        self.disabled_tables.clear();
        self.connection.batch("BEGIN TRANSACTION").await?;
        for batch in batches {
            if let Err(error) = self.connection.batch(batch).await {
                if keeps_connection(&error) {
                    self.rollback().await?;
                }
                return Err(error);
            }
        }
        self.commit().await
    }

    /// Writes the origin last, since its row is locked until the commit, and both of an apply's
    /// connections write the same one. An error in it ends the batch, as XACT_ABORT is on.
    pub(super) async fn commit(&mut self) -> Result<()> {
        self.connection.batch(&format!("{}; COMMIT", self.origin_sql)).await
    }

    /// Rolls back the open transaction, if there is one.
    pub(super) async fn rollback(&mut self) -> Result<()> {
        // The work tables that the transaction has created go with it.
        self.work_tables.clear();
        self.connection.batch("IF @@TRANCOUNT > 0 ROLLBACK").await
    }
}

/// After any other error the connection is dropped, which rolls back too.
fn keeps_connection(error: &Error) -> bool {
    !error.is_transient() || error.scope == ErrorScope::Lock
}
