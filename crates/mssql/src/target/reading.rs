//! Reads rows back from a target: the results of lookups, and whole tables for a comparison.

use std::sync::Arc;

use futures_util::TryStreamExt;
use piste_connector::{Lookup, LookupResult, Subset, TableBinding};
use piste_model::{Column, Error, Result, Rows, RowsBuilder, TableDef, TableName};
use tokio::sync::mpsc;

use super::types::as_source_column;
use crate::connection::{Connection, Row};
use crate::decode::RowDecoder;
use crate::sql;
use crate::types::select_list;

/// A scan sends its rows in pieces of about this size.
const PIECE_BYTES: usize = 4 << 20;

/// Reads a lookup's rows. Each has an ordinal, and then a count or the `value_columns`.
pub(super) fn lookup_result(
    lookup: &Lookup<'_>,
    value_columns: &[Column],
    rows: &[Row],
) -> Result<LookupResult> {
    let mut decoder = decoder_for(value_columns);
    for row in rows {
        decoder.push_row(row, 1)?;
    }
    let values = decoder.rows.finish();
    let mut result = Vec::with_capacity(rows.len());
    for (index, row) in rows.iter().enumerate() {
        let ordinal = row.get::<i64>(0)? as usize;
        let texts = match lookup {
            Lookup::Matches(_) => vec![Some(row.get::<i64>(1)?.to_string())],
            _ => row_texts(value_columns, &values, index),
        };
        result.push((ordinal, texts));
    }
    Ok(result)
}

/// Sends a table's rows in pieces, with the types of its definition.
pub(super) async fn scan(
    mut connection: Connection,
    binding: &TableBinding,
    subset: Option<&Subset>,
    pieces: mpsc::Sender<Rows>,
) -> Result<()> {
    let columns: Vec<_> = binding.columns.iter().map(as_source_column).collect();
    let column_name = |index: usize| sql::name(&columns[index].name);
    let table = &binding.table;
    let from = Subset::of_shard(subset, table, &sql::table(&table.name), column_name, sql::literal);
    let sql = format!("SELECT {} FROM {from}", select_list(&columns));
    let mut decoder = decoder_for(&columns);
    let mut stream = connection.stream(&sql, &[]).await?;
    while let Some(row) = stream.try_next().await? {
        decoder.push_row(&row, 0)?;
        if decoder.rows.bytes >= PIECE_BYTES {
            let piece = convert_rows(&decoder.rows.finish(), &columns, &binding.table.columns);
            pieces.send(piece).await.map_err(Error::transient)?;
        }
    }
    let last_piece = convert_rows(&decoder.rows.finish(), &columns, &binding.table.columns);
    pieces.send(last_piece).await.map_err(Error::transient)
}

/// Gives rows the types of other columns, by way of their text.
fn convert_rows(rows: &Rows, from: &[Column], to: &[Column]) -> Rows {
    let mut converted = RowsBuilder::new(to);
    for row in 0..rows.len() {
        converted.push_texts(row_texts(from, rows, row).iter().map(Option::as_deref));
    }
    converted.finish()
}

fn decoder_for(columns: &[Column]) -> RowDecoder {
    let unnamed = TableDef::new(0, TableName::new("", ""), columns.to_vec(), Vec::new());
    RowDecoder::new(&Arc::new(unnamed))
}

fn row_texts(columns: &[Column], rows: &Rows, row: usize) -> Vec<Option<String>> {
    let text = |(index, column): (usize, &Column)| rows.text(column.logical, row, index);
    columns.iter().enumerate().map(text).collect()
}
