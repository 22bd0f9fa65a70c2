//! Reads a table's key ranges. Only the server compares keys.

use std::sync::Arc;

use async_trait::async_trait;
use piste_connector::{
    KeyRange, KeyRangeReader, LoadJob, Loaded, PieceSender, SentRows, send_key_ranges,
};
use piste_model::{Result, Rows, TableDef, text};
use tiberius::{ColumnData, ToSql};

use super::{TableLoader, send_rows};
use crate::connection::{Connection, Row};
use crate::decode::RowDecoder;
use crate::source::key_order::{KeyOrder, RangeQueries};
use crate::source::row_size::RowSizeEstimate;

const RANGE_BYTES: usize = 16 << 20;

/// Sends the table's rows range by range, and gives the connection back. The outcome is `None` if
/// the table's key cannot bound a range.
pub(super) async fn send_ranges(
    loader: &TableLoader,
    mut connection: Connection,
    job: &LoadJob,
) -> Result<(Connection, Option<Loaded>)> {
    let table = &job.table.table;
    let stored_tag = job.last_key.as_ref().map(|key| key.get(table.key.len()));
    let order = match stored_tag {
        // A load that has begun in the plain order can always go on in it.
        Some(None) => KeyOrder::default(),
        _ => KeyOrder::read(&mut connection, table).await?,
    };
    if stored_tag.is_some_and(|tag| tag != order.tag().as_ref()) {
        return Ok((connection, Some(Loaded::OutOfOrder)));
    }
    let Some(queries) = RangeQueries::new(table, &order) else { return Ok((connection, None)) };
    let ranges = TableRanges { loader, job, order: &order, queries: &queries };
    let mut reader = RangeReader { connection, ranges, row_size: RowSizeEstimate::new(table) };
    send_key_ranges(job, &mut reader).await?;
    let mut connection = reader.connection;
    // Splitting or merging a partition may have moved unread rows behind the last key.
    let has_moved_rows =
        order.partitioning.is_some() && KeyOrder::read(&mut connection, table).await? != order;
    Ok((connection, Some(if has_moved_rows { Loaded::OutOfOrder } else { Loaded::InRanges })))
}

/// What all the connections for one table have in common.
#[derive(Clone, Copy)]
struct TableRanges<'a> {
    loader: &'a TableLoader,
    job: &'a LoadJob,
    order: &'a KeyOrder,
    queries: &'a RangeQueries,
}

/// Runs a table's [`RangeQueries`].
struct RangeReader<'a> {
    connection: Connection,
    ranges: TableRanges<'a>,
    row_size: RowSizeEstimate,
}

#[async_trait]
impl<'a> KeyRangeReader for RangeReader<'a> {
    type Opening = TableRanges<'a>;

    fn next_range_rows(&mut self, previous: Option<&SentRows>) -> usize {
        if let Some(sent) = previous {
            self.row_size.observe(sent.rows, sent.bytes);
        }
        self.row_size.rows_in(RANGE_BYTES)
    }

    async fn send_range(
        &mut self,
        range: KeyRange<'_>,
        pieces: &mut PieceSender<'_>,
    ) -> Result<()> {
        let TableRanges { job, order, queries, .. } = self.ranges;
        let table = &job.table.table;
        let columns_of = |key: Option<&'_ [String]>| {
            key.into_iter().flatten().take(table.key.len()).cloned().collect::<Vec<_>>()
        };
        let bounds = [columns_of(range.after), columns_of(range.through)].concat();
        let first_partition = match &queries.partition_of_key {
            Some(sql) if range.after.is_some() => {
                self.connection.row(sql, &range_parameters(&0, &0, &bounds)).await?.get(0)?
            }
            _ => 1,
        };
        let last_partition = order.partitioning.as_ref().map_or(1, |by| by.partitions);
        let mut wanted = range.limit as i64;
        for partition in first_partition..=last_partition {
            let sql = match (range.after, range.through) {
                (Some(_), Some(_)) => &queries.next_through,
                (Some(_), None) if partition == first_partition => &queries.next,
                _ => &queries.first,
            };
            let top = wanted;
            let parameters = range_parameters(&top, &partition, &bounds);
            let is_wanted = |row: &Row| {
                Ok(range.through.is_none() || row.get::<i32>(table.columns.len())? == 1)
            };
            let tagged_key = |row: &Row, rows: &Rows| {
                last_key(table, row, rows).into_iter().chain(order.tag()).collect()
            };
            wanted -= send_rows(
                &mut self.connection,
                table,
                sql,
                &parameters,
                pieces,
                is_wanted,
                tagged_key,
            )
            .await?;
            if wanted == 0 {
                break;
            }
        }
        Ok(())
    }

    /// A key does not tell the place of its row where the order goes partition by partition.
    fn can_split(&self) -> bool {
        self.ranges.order.partitioning.is_none()
    }

    async fn key_ahead(&mut self, after: &[String], rows: usize) -> Result<Option<Vec<String>>> {
        let table = &self.ranges.job.table.table;
        let columns = table.key.iter().map(|&index| table.columns[index].clone()).collect();
        let key = Vec::from_iter(0..table.key.len());
        let key_table = Arc::new(TableDef::new(table.id, table.name.clone(), columns, key));
        let skipped = rows as i64 - 1;
        let parameters = range_parameters(&skipped, &1, &after[..table.key.len()]);
        for sql in &self.ranges.queries.keys_ahead {
            if let Some(row) = self.connection.rows(sql, &parameters).await?.first() {
                let mut decoder = RowDecoder::new(&key_table);
                decoder.push_row(row, 0)?;
                return Ok(Some(last_key(&key_table, row, &decoder.rows.finish())));
            }
        }
        Ok(None)
    }

    fn opening(&self) -> TableRanges<'a> {
        self.ranges
    }

    async fn open(ranges: &TableRanges<'a>) -> Result<Self> {
        let connection = ranges.loader.take_connection().await?;
        Ok(Self {
            connection,
            ranges: *ranges,
            row_size: RowSizeEstimate::new(&ranges.job.table.table),
        })
    }

    async fn close(self) {
        self.ranges.loader.return_connection(self.connection).await;
    }
}

/// The parameters that [`RangeQueries`] take.
fn range_parameters<'a>(
    top: &'a i64,
    partition: &'a i32,
    bounds: &'a [String],
) -> Vec<&'a dyn ToSql> {
    let mut parameters: Vec<&dyn ToSql> = vec![top, partition];
    parameters.extend(bounds.iter().map(|bound| bound as &dyn ToSql));
    parameters
}

/// The key of `last_row`, which is the last of `rows`, in the form that a bound takes.
fn last_key(table: &TableDef, last_row: &Row, rows: &Rows) -> Vec<String> {
    let key_text = |&index: &usize| match last_row.cell(index) {
        Some(ColumnData::Binary(Some(bytes))) => hex::encode(bytes),
        // DDL during the load may have let a NULL into what was the key.
        _ => text::cell(table.columns[index].logical, &rows.columns[index], rows.len() - 1)
            .unwrap_or_default(),
    };
    table.key.iter().map(key_text).collect()
}
