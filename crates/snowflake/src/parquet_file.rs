//! Writes rows as the Parquet files that COPY loads.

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

/// The size at which a file is closed. Snowflake loads files of 100 to 250 MB best.
const FILE_BYTES: usize = 200 << 20;
const ROW_GROUP_BYTES: usize = 16 << 20;

/// Encodes a batch as one or more Parquet files, with columns `C0`, `C1`…
pub fn encode(batch: &WriteBatch) -> Result<Vec<Bytes>> {
    write_files(batch).map_err(|cause| Error::data(format!("cannot encode rows: {cause}")))
}

fn write_files(batch: &WriteBatch) -> parquet::errors::Result<Vec<Bytes>> {
    // Growing a buffer would copy it, and capacity that stays unused costs nothing.
    let batch_bytes: usize = batch.pieces.iter().map(Rows::bytes).sum();
    let capacity = batch_bytes.min(FILE_BYTES);

    let mut files = Vec::new();
    let mut open_file: Option<ArrowWriter<Vec<u8>>> = None;
    for piece in &batch.pieces {
        let records = record_batch(&batch.types, piece)?;
        let mut writer = match open_file.take() {
            Some(writer) => writer,
            None => {
                let buffer = Vec::with_capacity(capacity);
                ArrowWriter::try_new_with_options(buffer, records.schema(), writer_options())?
            }
        };
        writer.write(&records)?;
        if writer.in_progress_size() >= ROW_GROUP_BYTES {
            writer.flush()?;
        }
        if writer.bytes_written() >= FILE_BYTES {
            files.push(writer.into_inner()?.into());
        } else {
            open_file = Some(writer);
        }
    }
    if let Some(writer) = open_file {
        files.push(writer.into_inner()?.into());
    }
    Ok(files)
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
