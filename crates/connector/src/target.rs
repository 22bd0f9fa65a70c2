use std::sync::Arc;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use piste_model::{
    Checkpoint, Column, CommitId, Destination, Error, LoadOption, LogicalType, Result, Rows,
    TableDef, TableId, TableName,
};
use tokio::sync::mpsc;

use crate::binding::ValueCheck;
use crate::{Subset, TableBinding, TargetColumn, TargetSchema, WriteBatch};

/// The format of the checkpoints that this release writes, and the newest that it reads.
pub const CHECKPOINT_VERSION: u64 = 1;

/// One piece of a batch. A batch's writes are carried out in order, in one transaction.
#[derive(Debug)]
pub struct Write {
    pub shape: Arc<TableBinding>,
    pub action: Action,
}

#[derive(Debug)]
pub enum Action {
    /// Removes every row, unseen by readers until the commit.
    Empty(Destination),
    /// Adds rows without looking at those that are there.
    Append(Destination, WriteBatch),
    /// Moves the scratch table's rows into the table: in place of its own, or as upserts.
    Publish(LoadOption),
    /// Carries out each row's [`piste_netchange::NetOp`]. A row whose op does not fit is passed.
    Change(WriteBatch),
}

/// The target's rows that a write has touched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowCounts {
    pub written: usize,
    pub deleted: usize,
    /// The rows that found their donor, if those had to be looked up first.
    pub pre_image_keys: Option<usize>,
}

/// Each answer has a row's ordinal first.
#[derive(Debug)]
pub enum Lookup<'a> {
    /// For each row that has a match in the table: how many.
    Matches(&'a TableBinding),
    /// The rows for which the condition is true, with unchanged cells taken from their donors.
    Predicate(&'a TableBinding, &'a str),
    /// For each row: the text of each formula's value.
    Formulas(&'a TableDef),
}

pub type LookupResult = Vec<(usize, Vec<Option<String>>)>;

/// Reads rows of text whose first cell is an ordinal.
pub fn reply(rows: impl IntoIterator<Item = Vec<Option<String>>>) -> Result<LookupResult> {
    let split = |mut cells: Vec<Option<String>>| {
        let ordinal = cells
            .drain(..cells.len().min(1))
            .next()
            .flatten()
            .and_then(|ordinal| ordinal.parse().ok());
        ordinal
            .map(|ordinal| (ordinal, cells))
            .ok_or_else(|| Error::data("the target's answer has no row numbers"))
    };
    rows.into_iter().map(split).collect()
}

/// One step of DDL on a table that exists. Numbers are indices of its definition's columns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Alteration {
    Drop,
    Rename(TableName),
    /// It allows NULL, and the existing rows get this value.
    AddColumn(usize, Option<String>),
    DropColumn(String),
    RenameColumn(String, String),
    /// Unless `keeping`, values that cannot be cast may be lost, since a load follows.
    Retype {
        column: usize,
        keeping: bool,
    },
    Nullable(usize, bool),
    DropKey,
    AddKey,
    /// Adds one of the definition's generated columns, if the target can compute it.
    AddGenerated(usize),
    /// The column is no longer computed. It stays with its values if `keeping`, and else goes.
    DropGenerated {
        name: String,
        keeping: bool,
    },
}

impl Alteration {
    /// In words, without any value.
    pub fn describe(&self, table: &TableDef) -> String {
        let name = |index: &usize| &table.columns[*index].name;
        match self {
            Self::Drop => "dropping it".into(),
            Self::Rename(new) => format!("renaming it to {new}"),
            Self::AddColumn(column, _) => format!("adding column {}", name(column)),
            Self::DropColumn(column) => format!("dropping column {column}"),
            Self::RenameColumn(from, to) => format!("renaming column {from} to {to}"),
            Self::Retype { column, .. } => format!("retyping column {}", name(column)),
            Self::Nullable(column, nullable) => format!(
                "{} NULL in column {}",
                if *nullable { "allowing" } else { "forbidding" },
                name(column)
            ),
            Self::DropKey => "dropping its key".into(),
            Self::AddKey => "adding its key".into(),
            Self::AddGenerated(index) => {
                format!("adding generated column {}", table.generated[*index].column.name)
            }
            Self::DropGenerated { name, .. } => format!("no longer generating column {name}"),
        }
    }
}

/// The checkpoint row of a target.
#[derive(Clone, Debug)]
pub struct StoredCheckpoint {
    pub id: CommitId,
    /// `None` before the first commit.
    pub checkpoint: Option<Checkpoint>,
}

impl StoredCheckpoint {
    /// From the row's format version, epoch, commit number and state.
    pub fn parse(table: &str, [version, epoch, number, state]: [Option<&str>; 4]) -> Result<Self> {
        let damaged = |problem: &dyn std::fmt::Display| {
            Error::data(format!(
                "the checkpoint in {table} is damaged: {problem}. Restore it with its target tables"
            ))
        };
        let whole = |text: Option<&str>| {
            text.unwrap_or_default().parse::<u64>().map_err(|cause| damaged(&cause))
        };
        if whole(version)? > CHECKPOINT_VERSION {
            return Err(Error::config(format!(
                "{table} has a format that a newer piste wrote: upgrade piste"
            )));
        }
        let checkpoint =
            state.map(serde_json::from_str).transpose().map_err(|cause| damaged(&cause))?;
        Ok(Self { id: CommitId { epoch: whole(epoch)?, number: whole(number)? }, checkpoint })
    }

    pub fn state(checkpoint: &Checkpoint) -> Result<String> {
        serde_json::to_string(checkpoint).map_err(Error::data)
    }

    /// The outcome of an update of the checkpoint that has touched this many rows.
    pub fn fenced(table: &str, rows: usize) -> Result<()> {
        let moved = || {
            Error::transient(format!("the checkpoint in {table} has moved, so nothing was written"))
        };
        (rows == 1).then_some(()).ok_or_else(moved)
    }
}

/// The table in which every apply of a database logs the rows that it did not simply write.
pub fn exceptions_table<T: Target>() -> TableDef {
    let text = LogicalType::TEXT;
    let columns = [
        ("apply_id", LogicalType::Int64),
        ("table_name", text),
        ("row_key", text),
        ("operation", text),
        ("position", text),
        ("error", text),
        ("error_time", LogicalType::Timestamp { digits: 6 }),
    ];
    let column = |((name, logical), id)| Column::new(id, &T::own_name(name), logical, "", true);
    let name = TableName::new(T::own_name("piste"), T::own_name("exceptions"));
    TableDef::new(0, name, columns.into_iter().zip(1..).map(column).collect(), Vec::new())
}

/// A connection on behalf of one apply. Only `stage` runs beside other calls.
#[async_trait]
pub trait Target: Send + Sync + 'static {
    const DIALECT: &'static str;
    /// Load rows gather up to this, or to `flushbytes` if that is more.
    const MIN_LOAD_BYTES: usize = 16 << 20;
    /// Whether it computes the generated columns of a source of its own kind.
    const COMPUTES_COLUMNS: bool = false;
    /// Whether a request costs money even when there is nothing to write.
    const IS_METERED: bool = false;
    /// A write whose rows are encoded and, if the target has a stage, uploaded.
    type Staged: Send + Sync + 'static;

    /// How the target spells a name of piste's own.
    fn own_name(name: &str) -> String {
        name.to_owned()
    }

    /// The same for all names that mean the same in the target.
    fn fold(&self, name: &str) -> String;

    /// The same for the names that its catalogue gives.
    fn fold_existing(&self, name: &str) -> String {
        self.fold(name)
    }

    /// The type that a created column gets, and the type whose values that holds.
    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType);

    /// Why an existing column will not do, for reasons that only this database has.
    fn incompatibility(table: &TableDef, column: usize, target: &TargetColumn) -> Option<String>;

    /// Finds values that only this database refuses or changes.
    fn check<'a>(
        column: &Column,
        target: &'a TargetColumn,
        values: &'a ArrayRef,
    ) -> Option<ValueCheck<'a>>;

    /// Whether the text of a raw cell may be left to the server.
    fn takes_raw(_table: &TableDef, _column: &Column, _target: &TargetColumn) -> bool {
        false
    }

    /// Whether the target's checkpoint is still this one. Costs nothing on a metered target.
    async fn is_at(&self, id: CommitId) -> Result<bool>;

    /// Reads the checkpoint, creating it if need be.
    async fn checkpoint(&self) -> Result<StoredCheckpoint>;

    /// Ends the transaction that a predecessor left open, if there is one.
    async fn abort_predecessor(&self) -> Result<()>;

    /// Deletes staged files, and the scratch tables of all but the `loading` tables.
    async fn sweep(&self, loading: &[TableId]) -> Result<()>;

    /// Takes the apply's own objects out. Its target tables stay.
    async fn remove(&self) -> Result<()>;

    /// `None` only for a table of which the target says that it is missing.
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<TargetSchema>>>;

    async fn has_rows(&self, table: &TableName) -> Result<bool>;

    /// Creates the table if it is missing, or anew with `replace`. DDL never runs in a transaction.
    async fn create(&self, table: &TableDef, replace: bool) -> Result<()>;

    /// Creates an empty scratch table for a load. Safe to repeat.
    async fn create_scratch(&self, shape: &TableBinding) -> Result<()>;

    /// If this is cut short, repeating it finishes it. `existing` is the table as it is now.
    async fn alter(
        &self,
        table: &TableDef,
        existing: &TargetSchema,
        alteration: &Alteration,
    ) -> Result<()>;

    /// The last step of a table's DDL is done. Safe to repeat.
    async fn altered(&self, _table: &TableDef) -> Result<()> {
        Ok(())
    }

    /// Runs a user's statement on this table, wholly or not at all. False if it cannot run alone.
    async fn replay(&self, table: &TableName, statement: &str) -> Result<bool>;

    /// Encodes and uploads. Changes no table.
    async fn stage(&self, write: Write) -> Result<Self::Staged>;

    /// Opens a transaction that moves the checkpoint from `fence` to `next`, or fails as transient.
    /// Only `staged`, and later writes and questions about `later`, will follow in it.
    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        staged: &[&Self::Staged],
        later: &[Arc<TableDef>],
    ) -> Result<()>;

    async fn write(&self, staged: &Self::Staged) -> Result<RowCounts>;

    /// Sees what the open transaction has written.
    async fn ask(&self, question: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult>;

    /// Stores the checkpoint under the id that `begin` gave it, and commits.
    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()>;

    /// Ends the transaction, if one is open, also after a failed statement.
    async fn rollback(&self) -> Result<()>;

    /// Sends all the table's rows, with the definition's types, in pieces of bounded size.
    async fn scan(
        &self,
        shape: &TableBinding,
        subset: Option<&Subset>,
        pieces: mpsc::Sender<Rows>,
    ) -> Result<()>;

    /// Turns back on what piste turned off, and reseeds identities. Returns what it did.
    async fn promote(&self, tables: &[Arc<TableDef>]) -> Result<Vec<String>>;

    /// Rolls back what is under way and logs out.
    async fn close(&self);
}
