//! What `piste compare` and `piste promote` do in a target.

use piste_connector::{Subset, TableBinding};
use piste_model::{Error, Result, Rows, RowsBuilder, TableName};
use tokio::sync::mpsc;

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
    let from = Subset::of(subset, &sql::table(&binding.table.name), column_name, sql::literal);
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

/// Moves the sequences of a table's columns past its rows, and says what it did.
pub(super) async fn reseed_sequences(
    client: &mut Client,
    table: &TableName,
) -> Result<Vec<String>> {
    let quoted_table = sql::table(table);
    let sequences = format!(
        "SELECT attname, s.seqrelid::regclass, \
                   CASE WHEN s.seqincrement > 0 THEN 'max' ELSE 'min' END FROM pg_attribute a
                 JOIN pg_sequence s ON s.seqrelid = pg_get_serial_sequence({0}, attname)::regclass \
                 WHERE attrelid = to_regclass({0}) AND NOT attisdropped AND attnum > 0",
        sql::literal(&quoted_table)
    );
    let mut reports = Vec::new();
    for [column, sequence, max_or_min] in client.texts(&sequences).await? {
        let sequence = sql::literal(&sequence);
        let quoted_column = sql::name(&column);
        let reseed = format!(
            "SELECT setval({sequence}, {max_or_min}({quoted_column})::bigint) FROM {quoted_table} \
             HAVING count({quoted_column}) > 0"
        );
        // There is no row if the column has no values.
        if let Some([value]) = client.texts(&reseed).await?.pop() {
            reports.push(format!("reseeded {table}.{column} to {value}"));
        }
    }
    Ok(reports)
}
