//! The handles through which an apply uses its [`Target`].
//!
//! A database session does one thing at a time, and DDL must not run in a transaction. So there is
//! one [`Connection`] for it, which cannot be cloned. `begin` turns it into a [`Transaction`], and only a
//! commit or a rollback gives it back. Code that would use the session while a commit runs in
//! another task has nothing to call, and does not compile.

use std::collections::BTreeSet;
use std::sync::Arc;

use piste_model::{
    Checkpoint, CommitId, Error, ErrorScope, Result, SentStatement, TableDef, TableId, TableName,
};

use crate::exceptions::exceptions_table;
use crate::target::{CheckpointStore, SchemaEditor, Target, TargetDialect};
use crate::write::{Action, Lookup, LookupResult, RowCounts, Write};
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
    can_run_early: bool,
}

/// An open transaction that has not passed the fence yet. It can only append rows, and not commit.
pub struct EarlyTransaction<T> {
    connection: Connection<T>,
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
        Ok(Transaction::new(self, id, tables))
    }

    /// As [`crate::Transactional::begin_early`].
    pub async fn begin_early(self) -> Result<EarlyTransaction<T>> {
        self.target.begin_early().await?;
        Ok(EarlyTransaction { connection: self })
    }
}

impl<T: Target> PreparedWrite<T> {
    /// Whether it only appends rows, with no effect that depends on those which are there.
    pub fn can_run_early(&self) -> bool {
        self.can_run_early
    }
}

impl<T: Target> EarlyTransaction<T> {
    pub async fn write(&self, write: &PreparedWrite<T>) -> Result<RowCounts> {
        if !write.can_run_early {
            return Err(Error::internal(format!("{} is changed too early", write.table.name)));
        }
        self.connection.target.write(&write.prepared).await
    }

    /// As [`crate::Transactional::blocks_others`].
    pub async fn blocks_others(&self) -> Result<bool> {
        self.connection.target.blocks_others().await
    }

    /// Moves the checkpoint from `fence` to `id`. The transaction may then run the `prepared` writes.
    pub async fn pass_fence(
        self,
        fence: CommitId,
        id: CommitId,
        prepared: &[&PreparedWrite<T>],
    ) -> Result<Transaction<T>> {
        let writes: Vec<_> = prepared.iter().map(|write| &write.prepared).collect();
        self.connection.target.pass_fence(fence, id, &writes).await?;
        Ok(Transaction::new(self.connection, id, prepared.iter().map(|write| &write.table)))
    }

    pub async fn rollback(self) -> Result<Connection<T>> {
        self.connection.target.rollback().await?;
        Ok(self.connection)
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

    /// As [`crate::Transactional::has_savepoints`].
    pub fn has_savepoints(&self) -> bool {
        self.target.has_savepoints()
    }

    /// As [`Target::take_sent_statements`].
    pub fn take_sent_statements(&self) -> Vec<SentStatement> {
        self.target.take_sent_statements()
    }

    /// Opens the connection of [`Target::connect_publisher`].
    pub async fn connect_publisher(&self) -> Result<Connection<T>> {
        Ok(Connection::new(self.target.connect_publisher().await?))
    }

    /// Opens the connection of [`Target::connect_load_writer`].
    pub async fn connect_load_writer(&self) -> Result<Connection<T>> {
        Ok(Connection::new(self.target.connect_load_writer().await?))
    }

    /// Encodes and uploads the rows. Changes no table.
    pub async fn prepare(&self, write: Write) -> Result<PreparedWrite<T>> {
        let table = write.binding.table.clone();
        let can_run_early =
            matches!(write.action, Action::Append(..)) && !write.binding.existing.fires_triggers;
        let prepared = self.target.prepare(write).await?;
        Ok(PreparedWrite { table, prepared, can_run_early })
    }
}

impl<T: Target> Closer<T> {
    /// Rolls back what is under way and logs out.
    pub async fn close(self) {
        self.target.close().await;
    }
}

impl<T: Target> Transaction<T> {
    fn new<'a>(
        connection: Connection<T>,
        id: CommitId,
        tables: impl Iterator<Item = &'a Arc<TableDef>>,
    ) -> Self {
        let mut declared: BTreeSet<_> = tables.map(|table| table.id).collect();
        // Rows are only appended to the exceptions table, for which no target has to get ready.
        declared.insert(exceptions_table::<T>().id);
        Self { connection, id, declared }
    }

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

    /// As [`crate::Transactional::has_savepoints`].
    pub fn has_savepoints(&self) -> bool {
        self.connection.target.has_savepoints()
    }

    /// As [`crate::Transactional::write_trial`].
    pub async fn write_trial(&self, write: &PreparedWrite<T>) -> Result<()> {
        self.require_declared(&write.table)?;
        self.connection.target.write_trial(&write.prepared).await
    }

    /// As [`crate::Transactional::undo_trials`].
    pub async fn undo_trials(&self) -> Result<()> {
        self.connection.target.undo_trials().await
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

    /// The same, except for an error in [`ErrorScope::Commit`]. That is given back with the
    /// connection, after a rollback.
    pub async fn commit_unless_refused(
        self,
        checkpoint: &Checkpoint,
    ) -> Result<(Connection<T>, Option<Error>)> {
        match self.connection.target.commit(self.id, checkpoint).await {
            Ok(()) => Ok((self.connection, None)),
            Err(error) if error.scope == ErrorScope::Commit => {
                Ok((self.rollback().await?, Some(error)))
            }
            Err(error) => Err(error),
        }
    }

    pub async fn rollback(self) -> Result<Connection<T>> {
        self.connection.target.rollback().await?;
        Ok(self.connection)
    }
}
