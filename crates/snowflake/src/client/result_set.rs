//! Reads a statement's result as text, from either of Snowflake's formats: JSON and Arrow.
//!
//! The first rows come with the reply. The rest are in chunks, which lie in cloud storage.

use std::collections::HashMap;
use std::io::Read;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float64Type, Int8Type, Int16Type, Int32Type, Int64Type};
use arrow_array::{Array, ArrayRef};
use arrow_ipc::reader::StreamReader;
use arrow_schema::DataType;
use base64::prelude::*;
use piste_model::{Error, Result};
use reqwest::Client;
use serde::Deserialize;
use serde_json::Value;

use super::http;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// One row's values. `None` is NULL.
type Cells = Vec<Option<String>>;

/// The `data` of the reply to a query.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct QueryData {
    #[serde(rename = "rowtype")]
    columns: Option<Vec<ColumnInfo>>,
    query_result_format: Option<String>,
    /// The first rows, if the format is JSON.
    rowset: Option<Vec<Cells>>,
    /// The first rows, if the format is Arrow.
    rowset_base64: Option<String>,
    chunks: Option<Vec<Chunk>>,
    /// The headers with which to download a chunk.
    chunk_headers: Option<HashMap<String, String>>,
    /// The key with which storage decrypts the chunks, for a reply that gives no headers.
    #[serde(rename = "qrmk")]
    result_master_key: Option<String>,
}

#[derive(Debug, Deserialize)]
struct ColumnInfo {
    name: String,
}

#[derive(Deserialize)]
struct Chunk {
    url: String,
}

/// A statement's whole result. piste reads only text, whole numbers and floats from Snowflake, and
/// cells of other types read as NULL.
#[derive(Debug, Default)]
pub struct ResultSet {
    columns: Vec<ColumnInfo>,
    rows: Vec<Cells>,
}

impl ResultSet {
    /// Reads the rows in a reply's `data`, and downloads the rest.
    pub(super) async fn read(data: Value, client: &Client) -> Result<Self> {
        let mut pages = ResultPages::new(data, client)?;
        let mut rows = Vec::new();
        while let Some(page) = pages.next().await? {
            rows.extend(page);
        }
        Ok(Self { columns: pages.data.columns.unwrap_or_default(), rows })
    }

    /// The rows, for reading cells by position.
    pub fn into_rows(self) -> Vec<Cells> {
        self.rows
    }

    /// The rows, for reading cells by name.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        self.rows.iter().map(|cells| Row { columns: &self.columns, cells })
    }

    /// Adds up a column of whole numbers. A missing column gives zero, since Snowflake leaves out
    /// the row counts of actions that a statement lacks.
    pub fn sum(&self, column: &str) -> Result<u64> {
        self.rows().filter(|row| row.get(column).is_some()).map(|row| row.number(column)).sum()
    }
}

/// One row of a result. Its columns are found by name, in any case.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    columns: &'a [ColumnInfo],
    cells: &'a Cells,
}

impl<'a> Row<'a> {
    /// A cell's text. `None` if it is NULL or there is no such column.
    pub fn get(self, column: &str) -> Option<&'a str> {
        let index = self.columns.iter().position(|info| info.name.eq_ignore_ascii_case(column))?;
        self.cells.get(index)?.as_deref()
    }

    /// The text of a cell that must have a value.
    pub fn text(self, column: &str) -> Result<&'a str> {
        self.get(column).ok_or_else(|| malformed(format!("it has no {column}")))
    }

    /// The value of a cell that must hold a whole number.
    pub fn number(self, column: &str) -> Result<u64> {
        self.text(column)?.parse().map_err(|_| malformed(format!("{column} is no whole number")))
    }
}

/// A result that is read one chunk at a time.
pub(crate) struct ResultPages {
    data: QueryData,
    /// The rows that came with the reply, until they are taken.
    first_page: Option<Vec<Cells>>,
    remaining_chunks: std::vec::IntoIter<Chunk>,
    client: Client,
}

impl ResultPages {
    pub(super) fn new(data: Value, client: &Client) -> Result<Self> {
        let mut data: QueryData = serde_json::from_value(data).map_err(malformed)?;
        let mut first_page = data.rowset.take().unwrap_or_default();
        if let Some(encoded) = data.rowset_base64.take()
            && !encoded.is_empty()
        {
            let stream = BASE64_STANDARD.decode(encoded).map_err(malformed)?;
            first_page.extend(arrow_rows(&stream)?);
        }
        let remaining_chunks = data.chunks.take().unwrap_or_default().into_iter();
        Ok(Self { data, first_page: Some(first_page), remaining_chunks, client: client.clone() })
    }

    /// The next rows, or `None` at the end.
    pub(crate) async fn next(&mut self) -> Result<Option<Vec<Cells>>> {
        if let Some(page) = self.first_page.take() {
            return Ok(Some(page));
        }
        let Some(chunk) = self.remaining_chunks.next() else { return Ok(None) };
        let bytes = self.download(&chunk).await?;
        let page = match self.data.query_result_format.as_deref() {
            Some("arrow") => arrow_rows(&bytes)?,
            _ => json_rows(&bytes)?,
        };
        Ok(Some(page))
    }

    /// Fetches and decompresses a chunk. Storage gets the chunk's key, never the session's token.
    async fn download(&self, chunk: &Chunk) -> Result<Vec<u8>> {
        let headers = self.download_headers();
        let build = |_attempt| {
            let mut request = self.client.get(&chunk.url);
            for (name, value) in &headers {
                request = request.header(name, value);
            }
            Ok(request)
        };
        let response = http::send(http::RETRIES, build).await?;
        if !response.status.is_success() {
            return Err(malformed(format!("its storage answered {}", response.status)));
        }
        if !response.body.starts_with(&GZIP_MAGIC) {
            return Ok(response.body.into());
        }
        let mut decompressed = Vec::new();
        let mut decoder = flate2::read::MultiGzDecoder::new(&response.body[..]);
        decoder.read_to_end(&mut decompressed).map_err(malformed)?;
        Ok(decompressed)
    }

    fn download_headers(&self) -> HashMap<String, String> {
        if let Some(headers) = &self.data.chunk_headers
            && !headers.is_empty()
        {
            return headers.clone();
        }
        let Some(key) = &self.data.result_master_key else { return HashMap::new() };
        HashMap::from([
            ("x-amz-server-side-encryption-customer-algorithm".into(), "AES256".into()),
            ("x-amz-server-side-encryption-customer-key".into(), key.clone()),
        ])
    }
}

fn malformed(cause: impl std::fmt::Display) -> Error {
    Error::transient(format!("cannot read Snowflake's result: {cause}"))
}

/// Parses a JSON chunk, which is an array of rows without its outer brackets.
fn json_rows(chunk: &[u8]) -> Result<Vec<Cells>> {
    let array = [b"[", chunk, b"]"].concat();
    serde_json::from_slice(&array).map_err(malformed)
}

/// Parses an Arrow IPC stream.
fn arrow_rows(stream: &[u8]) -> Result<Vec<Cells>> {
    let mut rows = Vec::new();
    for batch in StreamReader::try_new(stream, None).map_err(malformed)? {
        let batch = batch.map_err(malformed)?;
        let cells = |row| batch.columns().iter().map(|column| arrow_cell(column, row)).collect();
        rows.extend((0..batch.num_rows()).map(cells));
    }
    Ok(rows)
}

/// The text of one cell. A NUMBER comes in the narrowest type that holds the chunk's values.
fn arrow_cell(column: &ArrayRef, row: usize) -> Option<String> {
    if column.is_null(row) {
        return None;
    }
    Some(match column.data_type() {
        DataType::Utf8 => column.as_string::<i32>().value(row).to_owned(),
        DataType::Int8 => column.as_primitive::<Int8Type>().value(row).to_string(),
        DataType::Int16 => column.as_primitive::<Int16Type>().value(row).to_string(),
        DataType::Int32 => column.as_primitive::<Int32Type>().value(row).to_string(),
        DataType::Int64 => column.as_primitive::<Int64Type>().value(row).to_string(),
        DataType::Float64 => format!("{:?}", column.as_primitive::<Float64Type>().value(row)),
        DataType::Decimal128(..) => column.as_primitive::<Decimal128Type>().value_as_string(row),
        _ => return None,
    })
}
