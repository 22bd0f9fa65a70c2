use arrow_array::RecordBatch;
use bytes::Bytes;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use piste_connector::WriteBatch;
use piste_model::{Error, Result, Rows};

use crate::wire;

/// Snowflake loads files of 100 to 250 MB best.
const FILE_BYTES: usize = 200 << 20;
const ROW_GROUP_BYTES: usize = 16 << 20;

/// The Parquet files that carry a parcel to Snowflake, with columns `C0`, `C1`…
pub fn encode(parcel: &WriteBatch) -> Result<Vec<Bytes>> {
    write(parcel).map_err(|cause| Error::data(format!("cannot encode rows: {cause}")))
}

fn write(parcel: &WriteBatch) -> parquet::errors::Result<Vec<Bytes>> {
    // Growing a file would copy it, and room that stays unused costs nothing.
    let room = parcel.pieces.iter().map(Rows::bytes).sum::<usize>().min(FILE_BYTES);
    let mut files = Vec::new();
    let mut open: Option<ArrowWriter<Vec<u8>>> = None;
    for piece in &parcel.pieces {
        let columns = parcel
            .types
            .iter()
            .zip(&piece.columns)
            .map(|(&logical, array)| wire::convert(logical, array))
            .enumerate();
        let batch = RecordBatch::try_from_iter_with_nullable(
            columns.map(|(i, c)| (format!("C{i}"), c.1, true)),
        )?;
        let mut writer = match open.take() {
            Some(writer) => writer,
            None => ArrowWriter::try_new_with_options(
                Vec::with_capacity(room),
                batch.schema(),
                options(),
            )?,
        };
        writer.write(&batch)?;
        if writer.in_progress_size() >= ROW_GROUP_BYTES {
            writer.flush()?;
        }
        if writer.bytes_written() >= FILE_BYTES {
            files.push(writer.into_inner()?.into());
        } else {
            open = Some(writer);
        }
    }
    files.extend(open.map(ArrowWriter::into_inner).transpose()?.map(Bytes::from));
    Ok(files)
}

/// A file is read once and whole, so statistics would only cost time. A column that outgrows a
/// small dictionary has too many values to gain from one. Pages fit the processor's cache.
fn options() -> ArrowWriterOptions {
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_data_page_size_limit(128 << 10)
        .set_dictionary_page_size_limit(32 << 10);
    ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true)
}
