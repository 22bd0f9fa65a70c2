//! What a target database implements: one trait for each role.
//!
//! The apply loop does not call these traits on a shared object. It goes through
//! [`crate::Connection`] and [`crate::Transaction`], whose types decide which call may come when.

use std::sync::Arc;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use piste_model::{
    Checkpoint, Column, CommitId, Error, LogicalType, Result, Rows, SentStatement, TableDef,
    TableId, TableName,
};
use tokio::sync::mpsc;

use crate::{
    Alteration, ExistingTable, Lookup, LookupResult, RowCounts, Sequence, StoredCheckpoint, Subset,
    TableBinding, TargetColumn, ValueCheck, Whose, Write, WriteBatch,
};

/// How a database treats names, types and values. No method does I/O.
pub trait TargetDialect {
    /// The database's `dbtype`.
    const DIALECT: &'static str;
    /// Whether it computes the generated columns of a source of its own kind.
    const COMPUTES_COLUMNS: bool = false;
    /// Whether a table's key can be dropped and added within a transaction, and a load gains by that.
    const BUILDS_KEYS_AFTER_LOADS: bool = false;

    /// How the target spells a name of piste's own.
    fn piste_object_name(name: &str) -> String {
        name.to_owned()
    }

    /// Normalises a name from a table's definition. Names that the target takes for the same one
    /// give the same result.
    fn normalize_name(&self, name: &str) -> String;

    /// The same for the name of a column.
    fn normalize_column_name(&self, name: &str) -> String {
        self.normalize_name(name)
    }

    /// Normalises a name from the target's catalogue, for comparison with [`Self::normalize_name`].
    fn normalize_catalog_name(&self, name: &str) -> String {
        self.normalize_name(name)
    }

    /// The type that a created column gets, and the type whose values that holds.
    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType);

    /// Why an existing column cannot take the values, for reasons that only this database has.
    fn incompatibility(table: &TableDef, column: usize, target: &TargetColumn) -> Option<String>;

    /// Whether the server would round the column's values in a way that no logical type shows.
    fn rounds_unseen(_table: &TableDef, _column: usize, _target: &TargetColumn) -> bool {
        false
    }

    /// A check for values that only this database refuses or changes. `None` if there are none.
    fn value_check<'a>(
        column: &Column,
        target: &'a TargetColumn,
        values: &'a ArrayRef,
    ) -> Option<ValueCheck<'a>>;

    /// A table's scratch table as a table of its own, so that its rows can be changed.
    fn scratch_binding(&self, binding: &TableBinding) -> TableBinding;

    /// Whether the server may be left to parse the text of a raw cell.
    fn takes_raw(_table: &TableDef, _column: &Column, _target: &TargetColumn) -> bool {
        false
    }
}

/// The apply's own objects in the target: its checkpoint, and what an earlier run has left.
#[async_trait]
pub trait CheckpointStore {
    /// Whether a request costs money even when there is nothing to write.
    const IS_METERED: bool = false;

    /// Whether the target's checkpoint is still this one. Costs nothing on a metered target.
    async fn is_at(&self, id: CommitId) -> Result<bool>;

    /// Reads the checkpoint, creating it if need be.
    async fn read_checkpoint(&self) -> Result<StoredCheckpoint>;

    /// Ends the transaction that an earlier run has left open, if there is one.
    async fn abort_predecessor(&self) -> Result<()>;

    /// Deletes uploaded files, and the scratch tables of all but the `loading` tables.
    async fn sweep(&self, loading: &[TableId]) -> Result<()>;
}

/// What creating a table does if one of that name exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfExists {
    Keep,
    Replace,
}

/// What became of a user's own DDL statement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeDdl {
    Ran,
    /// It is not one statement about this table alone, so nothing was run.
    NotRunnable,
}

/// Reads and changes the definitions of tables. DDL never runs in a transaction.
#[async_trait]
pub trait SchemaEditor {
    /// Reads these tables from the catalogue. `None` only if the target says that one is missing.
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<ExistingTable>>>;

    async fn has_rows(&self, table: &TableDef, whose: Whose) -> Result<bool>;

    async fn create(&self, table: &TableDef, if_exists: IfExists) -> Result<()>;

    /// Creates the schema of this table if it is missing, and says whether it was.
    async fn create_schema_of(&self, table: &TableName) -> Result<bool>;

    /// Creates an empty scratch table for a load. Safe to repeat.
    async fn create_scratch(&self, binding: &TableBinding) -> Result<()>;

    /// Takes one step of DDL. If this is cut short, repeating it finishes it.
    /// `existing` is the table as it is now.
    async fn alter(
        &self,
        table: &TableDef,
        existing: &ExistingTable,
        alteration: &Alteration,
    ) -> Result<()>;

    /// Called after the last step of a table's DDL. Safe to repeat.
    async fn finish_alterations(&self, _table: &TableDef) -> Result<()> {
        Ok(())
    }

    /// Adds the definition's enum labels and partitions, where the target's table has such an enum
    /// or is partitioned alike. Safe to repeat.
    async fn add_labels_and_partitions(&self, _table: &TableDef) -> Result<()> {
        Ok(())
    }

    /// Detaches the partitions that the old definition has and the new one lacks, where the target's
    /// table is partitioned as the source's is.
    async fn detach_partitions(&self, _old: &TableDef, _new: &TableDef) -> Result<()> {
        Ok(())
    }

    /// Runs a user's statement on this table, wholly or not at all.
    async fn run_native_ddl(&self, table: &TableName, statement: &str) -> Result<NativeDdl>;
}

/// Gets writes ready. This is the only role that works while a commit runs.
#[async_trait]
pub trait WritePreparer {
    /// A write whose rows are encoded and, if the target takes files, uploaded.
    type Prepared: Send + Sync + 'static;

    /// How much of a load gathers for one write. The target has no work until the first.
    fn load_bytes(_flush_bytes: usize) -> usize {
        16 << 20
    }

    /// Encodes and uploads the rows. Changes no table.
    async fn prepare(&self, write: Write) -> Result<Self::Prepared>;
}

/// Writes rows and the checkpoint in one transaction.
#[async_trait]
pub trait Transactional: WritePreparer {
    /// Whether trials run within a savepoint. A transaction then takes more trials after one has
    /// failed, and can go on after [`Self::undo_trials`]. Otherwise only a rollback undoes them.
    fn has_savepoints(&self) -> bool {
        false
    }

    /// Opens a transaction that moves the checkpoint from `fence` to `next`. Fails as transient if
    /// the checkpoint is not at `fence`. The transaction will run the `prepared` writes, and other
    /// writes and lookups only on the `later` tables.
    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        prepared: &[&Self::Prepared],
        later: &[Arc<TableDef>],
    ) -> Result<()>;

    /// Opens a transaction that only appends rows until [`Self::pass_fence`], while those of other
    /// connections still move the checkpoint. Only a target with `loadwriters` allows it.
    async fn begin_early(&self) -> Result<()> {
        Err(has_one_writer())
    }

    /// Whether another session waits for a lock of such a transaction.
    async fn blocks_others(&self) -> Result<bool> {
        Err(has_one_writer())
    }

    /// Moves the checkpoint in such a transaction, which is then as after [`Self::begin`].
    async fn pass_fence(
        &self,
        _fence: CommitId,
        _next: CommitId,
        _prepared: &[&Self::Prepared],
    ) -> Result<()> {
        Err(has_one_writer())
    }

    /// Called before writes to different tables run at the same time, which only a target with
    /// `parallelstatements` allows. `commit` must then prove that the transaction is still this one.
    async fn mark_transaction(&self) -> Result<()> {
        Err(Error::internal("this target takes one write at a time"))
    }

    async fn write(&self, prepared: &Self::Prepared) -> Result<RowCounts>;

    /// Writes only to see whether the rows are refused. A failure undoes the earlier trials too.
    /// Only other trials, [`Self::undo_trials`] and a rollback may follow in the transaction.
    async fn write_trial(&self, prepared: &Self::Prepared) -> Result<()> {
        self.write(prepared).await.map(drop)
    }

    /// Puts the transaction back to where it was before its trials, so that it can go on.
    async fn undo_trials(&self) -> Result<()> {
        Err(Error::internal("this target undoes trials only by a rollback"))
    }

    /// Runs a query about the given rows. It sees what the open transaction has written.
    async fn look_up(&self, lookup: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult>;

    /// Stores the checkpoint under the id that `begin` gave it, and commits.
    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()>;

    /// Ends the transaction, if one is open, also after a failed statement.
    async fn rollback(&self) -> Result<()>;
}

fn has_one_writer() -> Error {
    Error::internal("this target is written over one connection")
}

/// A connection to a target, with all that the apply loop needs.
#[async_trait]
pub trait Target:
    TargetDialect + CheckpointStore + SchemaEditor + Transactional + Send + Sync + 'static
{
    /// Opens the apply's second connection, on which it publishes loads while this one goes on. It
    /// has the same scratch tables, and a checkpoint and predecessors of its own.
    async fn connect_publisher(&self) -> Result<Self>
    where
        Self: Sized;

    /// Opens a further connection with this one's checkpoint, for [`Transactional::begin_early`].
    /// It ends when it is dropped, and counts as a predecessor of the next run.
    async fn connect_load_writer(&self) -> Result<Self>
    where
        Self: Sized,
    {
        Err(has_one_writer())
    }

    /// The statements that both connections have sent since the last call, if the target bills them.
    fn take_sent_statements(&self) -> Vec<SentStatement> {
        Vec::new()
    }

    /// Rolls back what is under way and logs out.
    async fn close(&self);
}

/// What the commands `compare`, `promote` and `remove` need besides.
#[async_trait]
pub trait TargetAdmin: Target {
    /// Gets ready for lookups on these tables outside a transaction.
    async fn prepare_lookups(&self, _tables: &[Arc<TableDef>]) -> Result<()> {
        Ok(())
    }

    /// Sends all of the source's rows in the table, with the definition's types, in pieces of bounded size.
    async fn scan(
        &self,
        binding: &TableBinding,
        subset: Option<&Subset>,
        pieces: mpsc::Sender<Rows>,
    ) -> Result<()>;

    /// The apply's checkpoint, if it has stored one. This creates nothing.
    async fn stored_checkpoint(&self) -> Result<Option<Checkpoint>>;

    /// Turns back on what piste turned off, and moves sequences past the tables' rows and past
    /// what the source has `issued`, which has the target's names. Returns what it did.
    async fn promote(&self, tables: &[Arc<TableDef>], issued: &[Sequence]) -> Result<Vec<String>>;

    /// Drops the apply's own objects. Its target tables stay.
    async fn remove(&self) -> Result<()>;
}
