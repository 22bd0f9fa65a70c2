//! The writes and lookups that run in a target's transaction, and their results.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{Destination, Error, LoadOption, Result, TableDef};

use crate::{TableBinding, WriteBatch};

/// One step of a batch, on one table. A batch's writes are carried out in order, in one
/// transaction.
#[derive(Clone, Debug)]
pub struct Write {
    /// The table that it writes to.
    pub binding: Arc<TableBinding>,
    pub action: Action,
}

/// What a [`Write`] does. It leaves the rows of other sources alone: see [`TableDef::shard`].
#[derive(Clone, Debug)]
pub enum Action {
    /// Removes every row, unseen by readers until the commit.
    Empty(Destination),
    /// Adds rows without looking at those that are there.
    Append(Destination, WriteBatch),
    /// Moves the scratch table's rows into the table: in place of its own, or as upserts.
    Publish(LoadOption),
    /// Carries out each row's [`piste_netchange::NetOp`]. A row whose op does not fit, such as an
    /// insert of a key that is there, is skipped. [`crate::ModeSql`] says what the ops mean in a
    /// table that keeps its past.
    Change(WriteBatch),
    /// Marks every current row as no longer current, in a table that keeps such rows.
    RetireAll(Stamps),
    /// Publishes a load in a table that keeps its past: see [`crate::ModeSql::reconcile`].
    Reconcile(LoadOption, Stamps),
    /// Drops the primary key, unless something may rely on it. Only for a target that
    /// [`crate::TargetDialect::BUILDS_KEYS_AFTER_LOADS`].
    DropKey,
    /// Adds the declared key, unless the table has a primary key. For the same targets.
    BuildKey,
    /// Gives the column at this index the value with this text, or NULL, in every row.
    Fill(usize, Option<String>),
    /// In a history with [`piste_model::Meta::Active`], makes that column say which rows are current.
    FlagCurrent,
}

impl Action {
    /// The rows that it brings to the target, if any.
    pub fn rows(&self) -> Option<&WriteBatch> {
        match self {
            Self::Append(_, rows) | Self::Change(rows) => Some(rows),
            Self::Empty(_)
            | Self::Publish(_)
            | Self::RetireAll(_)
            | Self::Reconcile(..)
            | Self::DropKey
            | Self::BuildKey
            | Self::FlagCurrent
            | Self::Fill(..) => None,
        }
    }
}

/// What the meta columns get from a write that brings no rows: by index, the text of the value.
/// Those that are left out get NULL.
#[derive(Clone, Debug, Default)]
pub struct Stamps {
    /// For a row that becomes current.
    pub added: BTreeMap<usize, String>,
    /// For a row that is no longer current, and for a change log's row that says so of all.
    pub retired: BTreeMap<usize, String>,
}

/// How many of the target's rows a write has touched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RowCounts {
    /// Inserted or updated. Rows that are retired may count here or as deleted.
    pub written: usize,
    pub deleted: usize,
    /// How many rows found the row with their pre-image key, if a statement of its own had to look
    /// up their unchanged cells.
    pub pre_images_found: Option<usize>,
}

/// A query about the rows of a [`WriteBatch`]. Each row of its result starts with the ordinal of
/// the batch's row that it is about.
#[derive(Debug)]
pub enum Lookup<'a> {
    /// For each row that matches any current one in the target's table: how many it matches.
    Matches(&'a TableBinding),
    /// The rows for which this SQL condition is true. Their unchanged cells are taken from the
    /// target's table, by pre-image key.
    Predicate(&'a TableBinding, &'a str),
    /// For each row: the text of each formula's value.
    Formulas(&'a TableDef),
}

/// The rows of a lookup's result: each with its ordinal, and the text of its other cells.
pub type LookupResult = Vec<(usize, Vec<Option<String>>)>;

/// Splits the ordinal, which is the first cell, off each row of text.
pub fn parse_lookup_result(
    rows: impl IntoIterator<Item = Vec<Option<String>>>,
) -> Result<LookupResult> {
    rows.into_iter().map(split_ordinal).collect()
}

fn split_ordinal(mut cells: Vec<Option<String>>) -> Result<(usize, Vec<Option<String>>)> {
    let Some(Ok(ordinal)) = cells.first().and_then(Option::as_deref).map(str::parse) else {
        return Err(Error::internal("the result of a lookup in the target has no row numbers"));
    };
    cells.remove(0);
    Ok((ordinal, cells))
}
