//! The writes and lookups that run in a target's transaction, and their results.

use std::sync::Arc;

use piste_model::{Destination, Error, LoadOption, Result, TableDef};

use crate::{TableBinding, WriteBatch};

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
pub fn parse_lookup_result(
    rows: impl IntoIterator<Item = Vec<Option<String>>>,
) -> Result<LookupResult> {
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
