//! Queries about a batch's rows, which the target answers for all of them at once.

use arrow_array::new_null_array;
use piste_connector::{Lookup, LookupResult, TableBinding, Target, Transaction, WriteBatch};
use piste_model::{Error, Result, Rows, TableDef};
use piste_netchange::{NetOp, NetRows};

use super::transfer::TransferPolicy;

/// Runs lookups in the open transaction, so that they see what it has written.
pub(crate) struct Lookups<'a, T> {
    /// `None` while a batch is prepared beside a running commit. Such a batch needs no lookup.
    pub(crate) transaction: Option<&'a Transaction<T>>,
    pub(crate) transfer: TransferPolicy<'a>,
}

impl<T: Target> Lookups<'_, T> {
    pub(crate) async fn run(
        &self,
        lookup: Lookup<'_>,
        table: &TableDef,
        chunks: &[NetRows],
    ) -> Result<LookupResult> {
        let transaction =
            self.transaction.ok_or_else(|| Error::internal("a lookup has no transaction"))?;
        let rows = self.transfer.apply_to(WriteBatch::for_lookup(table, chunks));
        transaction.look_up(lookup, rows).await
    }

    /// How many rows of the table match each of these.
    pub(crate) async fn count_matches(
        &self,
        binding: &TableBinding,
        chunks: &[NetRows],
    ) -> Result<Vec<usize>> {
        let mut counts = vec![0; chunks.iter().map(|chunk| chunk.ops.len()).sum()];
        for (ordinal, cells) in self.run(Lookup::Matches(binding), &binding.table, chunks).await? {
            let count = cells.first().and_then(|count| count.as_ref()?.parse().ok());
            let (Some(slot), Some(count)) = (counts.get_mut(ordinal), count) else {
                return Err(Error::internal("a count of matching rows is malformed"));
            };
            *slot = count;
        }
        Ok(counts)
    }
}

/// Rows to look up. Cells of columns that are not needed become null, so they cost nothing to send.
pub(crate) fn lookup_rows(rows: &Rows, is_needed: impl Fn(usize) -> bool) -> NetRows {
    let mut columns = Vec::new();
    let mut sources = Vec::new();
    for (index, column) in rows.columns.iter().enumerate() {
        if is_needed(index) {
            columns.push(column.clone());
            sources.push(Some(index));
        } else {
            columns.push(new_null_array(column.data_type(), rows.len()));
            sources.push(None);
        }
    }
    NetRows {
        ops: vec![NetOp::Update; rows.len()],
        seqs: vec![0; rows.len()],
        rows: Rows { cell_states: rows.cell_states_for(&sources), columns },
        pre_image_keys: None,
    }
}
