//! The handles through which an apply uses its [`Target`].
//!
//! A database session does one thing at a time, and DDL must not run in a transaction. So there is
//! one [`Connection`], which cannot be cloned. `begin` turns it into a [`Transaction`], and only a
//! commit or a rollback gives it back. Code that would use the session while a commit runs in
//! another task has nothing to call, and does not compile.

use std::collections::BTreeSet;
use std::sync::Arc;

use piste_model::{
    Checkpoint, CommitId, Error, Result, SentStatement, TableDef, TableId, TableName,
};

use crate::exceptions::exceptions_table;
use crate::target::{CheckpointStore, SchemaEditor, Target, TargetDialect};
use crate::write::{Lookup, LookupResult, RowCounts, Write};
use crate::{ExistingTable, WriteBatch};

/// A target's session while no transaction is open.
pub struct Connection<T> {
    target: Arc<T>,
}

/// The part of a target that may be used at any time, also while a commit runs.
pub struct Preparer<T> {
    target: Arc<T>,
}

/// Ends a target's session, whoever has its [`Connection`] by then.
pub struct Closer<T> {
    target: Arc<T>,
}

/// A write whose rows are encoded, and uploaded if the target takes files.
pub struct PreparedWrite<T: Target> {
    table: Arc<TableDef>,
    prepared: T::Prepared,
}

/// An open transaction. It has the connection, and knows which tables it may use.
pub struct Transaction<T> {
    connection: Connection<T>,
    id: CommitId,
    /// A target gets ready for each table at `begin`, since it can run no DDL afterwards.
    declared: BTreeSet<TableId>,
}

impl<T: Target> Connection<T> {
    pub fn new(target: T) -> Self {
        Self { target: Arc::new(target) }
    }

    pub fn preparer(&self) -> Preparer<T> {
        Preparer { target: self.target.clone() }
    }

    pub fn closer(&self) -> Closer<T> {
        Closer { target: self.target.clone() }
    }

    pub fn checkpoints(&mut self) -> &(impl CheckpointStore + Sync + use<T>) {
        self.target.as_ref()
    }

    pub fn schema(&mut self) -> &(impl SchemaEditor + Sync + use<T>) {
        self.target.as_ref()
    }

    /// Opens a transaction that moves the checkpoint from `fence` to `id`. It may run the
    /// `prepared` writes, and any write or lookup on the `later` tables.
    pub async fn begin(
        self,
        fence: CommitId,
        id: CommitId,
        prepared: &[&PreparedWrite<T>],
        later: &[Arc<TableDef>],
    ) -> Result<Transaction<T>> {
        let writes: Vec<_> = prepared.iter().map(|write| &write.prepared).collect();
        self.target.begin(fence, id, &writes, later).await?;
        let tables = prepared.iter().map(|write| &write.table).chain(later);
        let mut declared: BTreeSet<_> = tables.map(|table| table.id).collect();
        // Rows are only appended to the exceptions table, for which no target has to get ready.
        declared.insert(exceptions_table::<T>().id);
        Ok(Transaction { connection: self, id, declared })
    }
}

impl<T> Clone for Preparer<T> {
    fn clone(&self) -> Self {
        Self { target: self.target.clone() }
    }
}

impl<T: Target> Preparer<T> {
    pub fn dialect(&self) -> &(impl TargetDialect + use<T>) {
        self.target.as_ref()
    }

    /// As [`Target::take_sent_statements`].
    pub fn take_sent_statements(&self) -> Vec<SentStatement> {
        self.target.take_sent_statements()
    }

    /// Opens the connection of [`Target::connect_publisher`].
    pub async fn connect_publisher(&self) -> Result<Connection<T>> {
        Ok(Connection::new(self.target.connect_publisher().await?))
    }

    /// Encodes and uploads the rows. Changes no table.
    pub async fn prepare(&self, write: Write) -> Result<PreparedWrite<T>> {
        let table = write.binding.table.clone();
        let prepared = self.target.prepare(write).await?;
        Ok(PreparedWrite { table, prepared })
    }
}

impl<T: Target> Closer<T> {
    /// Rolls back what is under way and logs out.
    pub async fn close(self) {
        self.target.close().await;
    }
}

impl<T: Target> Transaction<T> {
    /// The id that the checkpoint has once this transaction is committed.
    pub fn id(&self) -> CommitId {
        self.id
    }

    fn require_declared(&self, table: &TableDef) -> Result<()> {
        if self.declared.contains(&table.id) {
            return Ok(());
        }
        Err(Error::internal(format!("{} was not declared when its transaction began", table.name)))
    }

    /// Gets ready for writes to different tables at the same time.
    pub async fn allow_parallel_writes(&self) -> Result<()> {
        self.connection.target.mark_transaction().await
    }

    pub async fn write(&self, write: &PreparedWrite<T>) -> Result<RowCounts> {
        self.require_declared(&write.table)?;
        self.connection.target.write(&write.prepared).await
    }

    /// As [`crate::Transactional::write_trial`].
    pub async fn write_trial(&self, write: &PreparedWrite<T>) -> Result<()> {
        self.require_declared(&write.table)?;
        self.connection.target.write_trial(&write.prepared).await
    }

    /// Runs a query about the given rows. It sees what the transaction has written.
    pub async fn look_up(&self, lookup: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult> {
        let table = match lookup {
            Lookup::Matches(binding) | Lookup::Predicate(binding, _) => &binding.table,
            Lookup::Formulas(table) => table,
        };
        self.require_declared(table)?;
        self.connection.target.look_up(lookup, rows).await
    }

    /// Reads tables from the catalogue, which is no DDL.
    pub async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<ExistingTable>>> {
        self.connection.target.describe(tables).await
    }

    /// Stores the checkpoint and commits. After a failure the outcome is unknown, so the
    /// connection is not given back.
    pub async fn commit(self, checkpoint: &Checkpoint) -> Result<Connection<T>> {
        self.connection.target.commit(self.id, checkpoint).await?;
        Ok(self.connection)
    }

    pub async fn rollback(self) -> Result<Connection<T>> {
        self.connection.target.rollback().await?;
        Ok(self.connection)
    }
}
