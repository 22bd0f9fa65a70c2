//! Reads a table's key ranges. Only the server compares keys.

use async_trait::async_trait;
use piste_connector::{KeyRange, KeyRangeReader, LoadJob, PieceSender, SentRows};
use piste_home::Host;
use piste_model::{LogicalType, Result, Rows, RowsBuilder, TableDef};

use super::{TableReader, connect};
use crate::copy::binary_reader::select_list;
use crate::source::key_order::KeyOrder;
use crate::sql;

const FIRST_RANGE_ROWS: usize = 10_000;
const RANGE_BYTES: usize = 32 << 20;

pub(super) struct RangeReader<'job> {
    pub(super) reader: TableReader<'job>,
    key_order: KeyOrder,
    /// The key is an integer, and the last range had at least every other value of it.
    is_dense: bool,
}

impl<'job> RangeReader<'job> {
    pub(super) fn new(reader: TableReader<'job>, key_order: KeyOrder) -> Self {
        Self { reader, key_order, is_dense: false }
    }
}

/// What a further connection for a table needs.
pub(super) struct Opening<'job> {
    host: Host,
    job: &'job LoadJob,
    relation: String,
    key_order: KeyOrder,
}

#[async_trait]
impl<'job> KeyRangeReader for RangeReader<'job> {
    type Opening = Opening<'job>;

    fn next_range_rows(&mut self, previous: Option<&SentRows>) -> usize {
        let Some(sent) = previous else { return FIRST_RANGE_ROWS };
        let row_bytes = (sent.bytes / sent.rows).max(1);
        (RANGE_BYTES / row_bytes).max(1)
    }

    async fn send_range(
        &mut self,
        range: KeyRange<'_>,
        pieces: &mut PieceSender<'_>,
    ) -> Result<()> {
        let table = &self.reader.job.table.table;
        let [after, through] =
            [range.after, range.through].map(|key| key.map(|key| key_literals(table, key)));
        let rows =
            self.key_order.range(&self.reader.select_sql(None), after.as_deref(), range.limit);
        let query = self.key_order.through(&select_list(table), &rows, through.as_deref());
        self.reader.send_binary(&query, pieces).await?;
        let [after, through] = [range.after, range.through].map(|key| integer_key(table, key?));
        self.is_dense = after.zip(through).is_some_and(|(after, through)| {
            after.abs_diff(through) <= 2 * pieces.rows_sent() as u64
        });
        Ok(())
    }

    fn can_split(&self) -> bool {
        true
    }

    async fn key_ahead(&mut self, after: &[String], rows: usize) -> Result<Option<Vec<String>>> {
        let table = &self.reader.job.table.table;
        // To count rows takes the server a quarter as long as to send them.
        let passed_over = integer_key_after(table, after, rows - 1).filter(|_| self.is_dense);
        let (after, rows) = passed_over.as_deref().map_or((after, rows), |key| (key, 1));
        let columns: Vec<_> = table.key.iter().map(|&index| table.columns[index].clone()).collect();
        let names = sql::list(columns.iter().map(|column| sql::name(&column.name)));
        let select = format!("SELECT {names} FROM {} AS t", self.reader.relation);
        let keys = self.key_order.range(&select, Some(&key_literals(table, after)), rows);
        self.reader
            .begin_copy(&format!(
                "COPY (SELECT * FROM ({keys}) AS t OFFSET {}) TO STDOUT",
                rows - 1
            ))
            .await?;

        let key_table = TableDef::new(
            table.id,
            table.name.clone(),
            columns,
            Vec::from_iter(0..table.key.len()),
        );
        let mut found = RowsBuilder::new(&key_table.columns);
        while let Some(line) = self.reader.client.copied().await? {
            crate::copy::decode(&line, &key_table, &mut found)?;
        }
        Ok((!found.is_empty()).then(|| last_key(&key_table, &found.finish())))
    }

    fn opening(&self) -> Opening<'job> {
        let TableReader { client, job, relation, .. } = &self.reader;
        Opening {
            host: client.host.clone(),
            job,
            relation: relation.clone(),
            key_order: self.key_order.clone(),
        }
    }

    async fn open(opening: &Opening<'job>) -> Result<Self> {
        let Opening { host, job, relation, key_order } = opening;
        let client = connect(host).await?;
        let reader = TableReader {
            client,
            job,
            relation: relation.clone(),
            has_second_unique_index: false,
            wait_reason: None,
        };
        Ok(Self::new(reader, key_order.clone()))
    }
}

/// The key of the last of `rows`, as text.
pub(super) fn last_key(table: &TableDef, rows: &Rows) -> Vec<String> {
    let last_row = rows.len() - 1;
    // DDL during the load may have let a NULL into what was the key.
    let key_text = |&index: &usize| {
        rows.text(table.columns[index].logical, last_row, index).unwrap_or_default()
    };
    table.key.iter().map(key_text).collect()
}

/// A key that [`last_key`] gave, as SQL.
fn key_literals(table: &TableDef, key: &[String]) -> Vec<String> {
    let cells = key.iter().zip(&table.key);
    cells.map(|(text, &index)| sql::value(table.columns[index].logical, text)).collect()
}

/// The value of a key that is one integer.
fn integer_key(table: &TableDef, key: &[String]) -> Option<i64> {
    let ([index], [text]) = (table.key.as_slice(), key) else { return None };
    let is_integer =
        matches!(table.columns[*index].logical, LogicalType::Int32 | LogicalType::Int64);
    text.parse().ok().filter(|_| is_integer)
}

/// Such a key plus `steps`, if its column can hold that.
fn integer_key_after(table: &TableDef, key: &[String], steps: usize) -> Option<Vec<String>> {
    let value = integer_key(table, key)?.checked_add(steps.try_into().ok()?)?;
    let is_long = table.columns[*table.key.first()?].logical == LogicalType::Int64;
    (is_long || i32::try_from(value).is_ok()).then(|| vec![value.to_string()])
}
