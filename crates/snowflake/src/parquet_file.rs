//! Writes rows as the Parquet files that Snowflake reads from the stage.

use arrow_array::RecordBatch;
use arrow_schema::ArrowError;
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use piste_connector::WriteBatch;
use piste_model::{Error, LogicalType, Result, Rows};

use crate::wire;

/// Every cloud takes a file of this size in one request, and one that fails is soon sent again.
/// Only a single row can make a file larger.
const MAX_FILE_BYTES: usize = 64 << 20;
/// Rows are written in slices of about this size in memory, so that a file can end between them.
const SLICE_BYTES: usize = 4 << 20;
/// Room for a file's footer, for lengths that Parquet adds to values, and for encryption's padding.
const SPARE_BYTES: usize = 4 << 20;
const ROW_GROUP_BYTES: usize = 16 << 20;

/// Encodes a batch as one or more Parquet files, with columns `C0`, `C1`…
pub fn encode(batch: &WriteBatch) -> Result<Vec<Bytes>> {
    let files = write_files(batch, MAX_FILE_BYTES - SPARE_BYTES);
    files.map_err(|cause| Error::data(format!("cannot encode rows: {cause}")))
}

fn write_files(batch: &WriteBatch, max_bytes: usize) -> parquet::errors::Result<Vec<Bytes>> {
    // Growing a buffer would copy it, and capacity that stays unused costs nothing.
    let batch_bytes: usize = batch.pieces.iter().map(Rows::bytes).sum();
    let capacity = batch_bytes.min(max_bytes);

    let mut files = Vec::new();
    let mut open_file: Option<ArrowWriter<Vec<u8>>> = None;
    for piece in &batch.pieces {
        let records = record_batch(&batch.types, piece)?;
        for (slice, bytes) in slices(records, SLICE_BYTES.min(max_bytes))? {
            let is_full = |writer: &mut ArrowWriter<_>| {
                writer.bytes_written() + writer.in_progress_size() + bytes > max_bytes
            };
            if let Some(full) = open_file.take_if(is_full) {
                files.push(full.into_inner()?.into());
            }
            let writer = match &mut open_file {
                Some(writer) => writer,
                None => {
                    let buffer = Vec::with_capacity(capacity);
                    let options = writer_options();
                    open_file.insert(ArrowWriter::try_new_with_options(
                        buffer,
                        slice.schema(),
                        options,
                    )?)
                }
            };
            writer.write(&slice)?;
            if writer.in_progress_size() >= ROW_GROUP_BYTES {
                writer.flush()?;
            }
        }
    }
    if let Some(writer) = open_file {
        files.push(writer.into_inner()?.into());
    }
    Ok(files)
}

/// Halves the rows until each part is within `max_bytes`, or is one row. Each comes with its size.
fn slices(records: RecordBatch, max_bytes: usize) -> Result<Vec<(RecordBatch, usize)>, ArrowError> {
    let sizes = records.columns().iter().map(|column| column.to_data().get_slice_memory_size());
    let bytes = sizes.sum::<Result<usize, _>>()?;
    let rows = records.num_rows();
    if bytes <= max_bytes || rows <= 1 {
        return Ok(vec![(records, bytes)]);
    }
    let half = rows / 2;
    let mut parts = slices(records.slice(0, half), max_bytes)?;
    parts.extend(slices(records.slice(half, rows - half), max_bytes)?);
    Ok(parts)
}

/// Converts the rows to the form in which they are sent, and numbers their columns.
fn record_batch(types: &[LogicalType], rows: &Rows) -> Result<RecordBatch, ArrowError> {
    let nullable = true;
    let columns = types.iter().zip(&rows.columns).enumerate().map(|(index, (&logical, values))| {
        (format!("C{index}"), wire::convert(logical, values).values, nullable)
    });
    RecordBatch::try_from_iter_with_nullable(columns)
}

/// The settings for files that are read once and whole.
fn writer_options() -> ArrowWriterOptions {
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        // No reader skips anything, so statistics would only cost time.
        .set_statistics_enabled(EnabledStatistics::None)
        // Pages fit the processor's cache.
        .set_data_page_size_limit(128 << 10)
        // A column that outgrows a small dictionary has too many values to gain from one.
        .set_dictionary_page_size_limit(32 << 10);
    ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true)
}

#[cfg(test)]
mod tests {
    use parquet::file::reader::{FileReader, SerializedFileReader};
    use piste_model::{Column, RowsBuilder, TableDef, TableName};

    use super::*;

    #[test]
    fn one_large_piece_is_cut_into_files_of_at_most_64_mib() {
        const ROWS: usize = 70;
        let columns = vec![Column::new(1, "v", LogicalType::TEXT, "text", true)];
        let table = TableDef::new(1, TableName::new("s", "t"), columns, Vec::new());
        let mut random = fastrand::Rng::with_seed(1);
        let noise: String = (0..1 << 20).map(|_| random.alphanumeric()).collect();
        let mut rows = RowsBuilder::new(&table.columns);
        for row in 0..ROWS {
            rows.push_texts([Some(&noise[row..])]);
        }
        let files = encode(&WriteBatch::plain(&table, vec![rows.finish()])).unwrap();
        assert_eq!(files.len(), 2);
        assert!(files.iter().all(|file| file.len() <= 64 << 20));
        let rows_in =
            |file| SerializedFileReader::new(file).unwrap().metadata().file_metadata().num_rows();
        assert_eq!(files.into_iter().map(rows_in).sum::<i64>(), ROWS as i64);
    }
}
