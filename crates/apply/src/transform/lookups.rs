//! Queries about a batch's rows, which the target answers for all of them at once.

use arrow_array::new_null_array;
use piste_connector::{Lookup, LookupResult, TableBinding, Target, Transaction, WriteBatch};
use piste_model::{Error, Result, Rows, TableDef};
use piste_netchange::{NetOp, NetRows};

use super::transfer::TransferPolicy;

/// A row of the batch: the index of its piece, and its index in that.
pub(super) type RowPlace = (usize, usize);

/// Where lookups run.
pub(crate) enum Session<'a, T> {
    /// They see what this has written.
    Transaction(&'a Transaction<T>),
    /// A command's own connection, which writes nothing.
    Reader(&'a T),
    /// The batch is prepared beside a running commit. Such a batch needs no lookup.
    None,
}

/// Runs lookups in the target.
pub(crate) struct Lookups<'a, T> {
    pub(crate) session: Session<'a, T>,
    pub(crate) transfer: TransferPolicy<'a>,
}

impl<'a, T: Target> Lookups<'a, T> {
    /// For an apply, in its open transaction if it has one.
    pub(crate) fn within(
        transaction: Option<&'a Transaction<T>>,
        transfer: TransferPolicy<'a>,
    ) -> Self {
        Self { session: transaction.map_or(Session::None, Session::Transaction), transfer }
    }

    /// Rows that lack the table's last columns, which are its meta columns, get NULL there.
    pub(crate) async fn run(
        &self,
        lookup: Lookup<'_>,
        table: &TableDef,
        chunks: &[NetRows],
    ) -> Result<LookupResult> {
        let mut chunks = chunks.to_vec();
        for chunk in &mut chunks {
            for column in table.columns.iter().skip(chunk.rows.columns.len()) {
                chunk.rows.columns.push(new_null_array(&column.logical.arrow(), chunk.ops.len()));
            }
        }
        let rows = self.transfer.apply_to(WriteBatch::for_lookup(table, &chunks));
        match self.session {
            Session::Transaction(transaction) => transaction.look_up(lookup, rows).await,
            Session::Reader(target) => target.look_up(lookup, rows).await,
            Session::None => Err(Error::internal("a lookup has no transaction")),
        }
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

    /// The same for the rows at these places.
    pub(super) async fn count_matches_at(
        &self,
        binding: &TableBinding,
        pieces: &[&Rows],
        places: &[RowPlace],
    ) -> Result<Vec<usize>> {
        if places.is_empty() {
            return Ok(Vec::new());
        }
        let matched = binding.match_columns();
        let only_matched = |rows: &&Rows| lookup_rows(rows, |index| matched.contains(&index)).rows;
        let pieces: Vec<_> = pieces.iter().map(only_matched).collect();
        let rows = Rows::gather(&pieces.iter().collect::<Vec<_>>(), places)?;
        self.count_matches(binding, &[lookup_rows(&rows, |_| true)]).await
    }
}

/// The indices of the columns that a condition may read: those whose names are in it.
pub(super) fn columns_named_in(condition: &str, table: &TableDef) -> Vec<usize> {
    let condition = condition.to_lowercase();
    let is_named = |&index: &usize| {
        let name = table.columns[index].name.to_lowercase();
        // A quote in a name is doubled in SQL.
        name.split(['"', ']']).all(|part| has_word(&condition, part))
    };
    (0..table.columns.len()).filter(is_named).collect()
}

/// Whether the text has this word, other than as a part of a longer one.
fn has_word(text: &str, word: &str) -> bool {
    let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
    text.match_indices(word).any(|(start, _)| {
        !text[..start].ends_with(is_in_word) && !text[start + word.len()..].starts_with(is_in_word)
    }) || word.is_empty()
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

#[cfg(test)]
#[test]
fn a_condition_names_a_column_only_by_its_whole_name() {
    let table = super::route::tests::table(1, "t");
    assert_eq!(columns_named_in("tenant_id = 7 AND t.\"V\" > 'vv'", &table), [1]);
    assert_eq!(columns_named_in("[id]%2=0", &table), [0]);
}
