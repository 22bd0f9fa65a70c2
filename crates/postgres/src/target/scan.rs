//! Reads a target's table for `piste compare`.

use piste_connector::{Subset, TableBinding};
use piste_model::{Error, Result, Rows, RowsBuilder};
use tokio::sync::mpsc;

use super::table_sql::own_rows;
use crate::client::Client;
use crate::{copy, sql};

/// A scan sends its rows in pieces of about this size.
const PIECE_BYTES: usize = 4 << 20;

/// Sends a table's rows in pieces, with the types of its definition.
pub(super) async fn scan(
    client: &mut Client,
    binding: &TableBinding,
    subset: Option<&Subset>,
    pieces: mpsc::Sender<Rows>,
) -> Result<()> {
    let column_name = |index: usize| sql::name(&binding.columns[index].name);
    let columns = sql::list((0..binding.columns.len()).map(column_name));
    let from =
        Subset::of_shard(subset, &binding.table, &own_rows(binding), column_name, sql::literal);
    client.begin_copy(&format!("COPY (SELECT {columns} FROM {from}) TO STDOUT")).await?;
    let mut rows = RowsBuilder::new(&binding.table.columns);
    while let Some(line) = client.copied().await? {
        copy::decode(&line, &binding.table, &mut rows)?;
        if rows.bytes >= PIECE_BYTES {
            pieces.send(rows.finish()).await.map_err(Error::transient)?;
        }
    }
    pieces.send(rows.finish()).await.map_err(Error::transient)
}
