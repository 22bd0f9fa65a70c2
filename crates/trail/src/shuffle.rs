//! The byte shuffle, which Parquet calls byte-stream split. It stores a buffer of fixed-width
//! values as all their first bytes, then all their second bytes, and so on.
//!
//! High bytes seldom differ, so Zstandard finds a few long matches in place of one per value. That
//! makes the trail smaller, and both writing and reading it faster.

use std::ops::Range;

/// The widths, in bytes, of the values that are shuffled.
const WIDTHS: [usize; 3] = [4, 8, 16];
/// The width of the offsets of a text or binary column.
const OFFSET_WIDTH: usize = 4;
/// A smaller batch gains nothing.
const MIN_ROWS: usize = 32;
/// Before each IPC message: a continuation marker and the message's length.
const PREFIX_BYTES: usize = 8;

/// Shuffles the buffers of an Arrow IPC stream in place. `None` if the stream is malformed.
pub(crate) fn shuffle(stream: &mut [u8]) -> Option<()> {
    transpose_buffers(stream, deinterleave)
}

/// Undoes [`shuffle`].
pub(crate) fn unshuffle(stream: &mut [u8]) -> Option<()> {
    transpose_buffers(stream, interleave)
}

/// Copies the bytes at even offsets to the first half of `to`, and the others to its second half.
fn deinterleave(from: &[u8], to: &mut [u8]) {
    let (pairs, _) = from.as_chunks::<2>();
    let (evens, odds) = to.split_at_mut(from.len() / 2);
    for ((pair, even), odd) in pairs.iter().zip(evens).zip(odds) {
        // As one number, so that the compiler packs many at a time.
        let both = u16::from_le_bytes(*pair);
        *even = both as u8;
        *odd = (both >> 8) as u8;
    }
}

/// Undoes [`deinterleave`].
fn interleave(from: &[u8], to: &mut [u8]) {
    let (evens, odds) = from.split_at(to.len() / 2);
    let (pairs, _) = to.as_chunks_mut::<2>();
    for ((pair, even), odd) in pairs.iter_mut().zip(evens).zip(odds) {
        *pair = [*even, *odd];
    }
}

/// Runs `pass` over each fixed-width buffer, once for each doubling of its width. That comes to the
/// same as moving each byte straight to its place, and compiles to vector code.
fn transpose_buffers(stream: &mut [u8], pass: impl Fn(&[u8], &mut [u8])) -> Option<()> {
    let mut scratch = Vec::new();
    for (range, width) in fixed_width_buffers(stream)? {
        let buffer = stream.get_mut(range)?;
        if scratch.len() < buffer.len() {
            scratch.resize(buffer.len(), 0);
        }
        let scratch = &mut scratch[..buffer.len()];
        let passes = width.ilog2();
        for _ in 0..passes / 2 {
            pass(buffer, scratch);
            pass(scratch, buffer);
        }
        if passes % 2 == 1 {
            pass(buffer, scratch);
            buffer.copy_from_slice(scratch);
        }
    }
    Some(())
}

/// The buffers of the stream's one batch that are shuffled: where each is, and its values' width.
fn fixed_width_buffers(stream: &[u8]) -> Option<Vec<(Range<usize>, usize)>> {
    let schema_message = message_at(stream, 0)?;
    let batch_message = message_at(stream, schema_message.end)?;
    let body_start = batch_message.end;
    let message = arrow_ipc::root_as_message(stream.get(batch_message)?).ok()?;
    let batch = message.header_as_record_batch()?;
    let rows = match usize::try_from(batch.length()) {
        // The upper bound keeps a wrong count from overflowing.
        Ok(rows) if (MIN_ROWS..stream.len()).contains(&rows) => rows,
        _ => return Some(Vec::new()),
    };
    let locate = |buffer: &arrow_ipc::Buffer| {
        let length = usize::try_from(buffer.length()).ok()?;
        let width = value_width(length, rows)?;
        let offset = usize::try_from(buffer.offset()).ok()?;
        let start = body_start.checked_add(offset)?;
        Some((start..start.checked_add(length)?, width))
    };
    Some(batch.buffers()?.iter().filter_map(locate).collect())
}

/// The width of a buffer's values, which is told from its length alone: it has a value for each
/// row, or an offset for each and one more. `None` for any other buffer.
fn value_width(buffer_bytes: usize, rows: usize) -> Option<usize> {
    if buffer_bytes == (rows + 1) * OFFSET_WIDTH {
        return Some(OFFSET_WIDTH);
    }
    WIDTHS.into_iter().find(|width| buffer_bytes == rows * width)
}

/// Where the IPC message is whose prefix starts at `offset`, without the body that may follow it.
fn message_at(stream: &[u8], offset: usize) -> Option<Range<usize>> {
    let [_, _, _, _, length @ ..] = *stream.get(offset..)?.first_chunk::<PREFIX_BYTES>()?;
    let start = offset + PREFIX_BYTES;
    Some(start..start + u32::from_le_bytes(length) as usize)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow_array::{ArrayRef, Int64Array, RecordBatch};
    use arrow_ipc::writer::StreamWriter;

    use super::*;

    /// A stream of one column, in which each value's bytes are 1 to 8.
    fn stream_of(rows: usize) -> Vec<u8> {
        let value = i64::from_le_bytes([1, 2, 3, 4, 5, 6, 7, 8]);
        let column: ArrayRef = Arc::new(Int64Array::from_value(value, rows));
        let batch = RecordBatch::try_from_iter([("c0", column)]).unwrap();
        let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
        writer.write(&batch).unwrap();
        writer.into_inner().unwrap()
    }

    #[test]
    fn all_first_bytes_come_before_all_second_bytes() {
        let mut stream = stream_of(32);
        shuffle(&mut stream).unwrap();
        let expected: Vec<u8> = (1..=8).flat_map(|byte| [byte; 32]).collect();
        assert!(stream.windows(expected.len()).any(|window| window == expected));
        unshuffle(&mut stream).unwrap();
        assert_eq!(stream, stream_of(32));
    }

    #[test]
    fn a_small_batch_is_left_as_it_is() {
        let mut stream = stream_of(31);
        shuffle(&mut stream).unwrap();
        assert_eq!(stream, stream_of(31));
    }
}
