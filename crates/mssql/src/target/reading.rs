//! Reads a target's rows back.

use std::sync::Arc;

use futures_util::TryStreamExt;
use piste_connector::{Lookup, LookupResult, Subset, TableBinding};
use piste_model::{Column, Error, Result, Rows, RowsBuilder, TableDef, TableName};
use tokio::sync::mpsc;

use super::statements::as_source;
use crate::connection::{Connection, Row};
use crate::decode::Decoder;
use crate::sql;
use crate::types::select_list;

const SCAN_BYTES: usize = 4 << 20;

fn decoder(columns: &[Column]) -> Decoder {
    Decoder::new(&Arc::new(TableDef::new(0, TableName::new("", ""), columns.to_vec(), Vec::new())))
}

fn texts(columns: &[Column], rows: &Rows, row: usize) -> Vec<Option<String>> {
    columns
        .iter()
        .enumerate()
        .map(|(index, column)| rows.text(column.logical, row, index))
        .collect()
}

/// Each row of the answer has an ordinal, and then these columns or a count.
pub(super) fn reply(
    question: &Lookup<'_>,
    columns: &[Column],
    answer: &[Row],
) -> Result<LookupResult> {
    let mut decoder = decoder(columns);
    answer.iter().try_for_each(|row| decoder.push(row.cells(1).map(Some)))?;
    let values = decoder.rows.finish();
    let reply = |(index, row): (usize, &Row)| {
        let texts = match question {
            Lookup::Matches(_) => vec![Some(row.get::<i64>(1)?.to_string())],
            _ => texts(columns, &values, index),
        };
        Ok((row.get::<i64>(0)? as usize, texts))
    };
    answer.iter().enumerate().map(reply).collect()
}

pub(super) async fn scan(
    mut connection: Connection,
    shape: &TableBinding,
    subset: Option<&Subset>,
    pieces: mpsc::Sender<Rows>,
) -> Result<()> {
    let columns: Vec<_> = shape.columns.iter().map(as_source).collect();
    let from = Subset::of(
        subset,
        &sql::table(&shape.table.name),
        |index| sql::name(&columns[index].name),
        sql::literal,
    );
    let (sql, mut decoder) =
        (format!("SELECT {} FROM {from}", select_list(&columns)), decoder(&columns));
    let mut stream = connection.stream(&sql, &[]).await?;
    loop {
        let row = stream.try_next().await?;
        row.iter().try_for_each(|row| decoder.push(row.cells(0).map(Some)))?;
        if row.is_none() || decoder.rows.bytes >= SCAN_BYTES {
            let (found, mut rows) = (decoder.rows.finish(), RowsBuilder::new(&shape.table.columns));
            (0..found.len()).for_each(|row| {
                rows.push_texts(texts(&columns, &found, row).iter().map(Option::as_deref))
            });
            pieces.send(rows.finish()).await.map_err(Error::transient)?;
        }
        if row.is_none() {
            return Ok(());
        }
    }
}
