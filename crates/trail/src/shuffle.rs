//! Stores fixed-width values byte by byte: all first bytes, then all second bytes, and so on.
//!
//! High bytes seldom differ, so Zstandard finds a few long matches in place of one per value. That
//! makes the trail smaller, and both writing and reading it faster.

use std::ops::Range;

const WIDTHS: [usize; 3] = [4, 8, 16];
/// A smaller batch gains nothing.
const MIN_ROWS: usize = 32;
/// Before each IPC message: a marker and the message's length.
const PREFIX_BYTES: usize = 8;

/// Turns the values of an Arrow IPC stream into planes. `None` if the stream is malformed.
pub(crate) fn split(stream: &mut [u8]) -> Option<()> {
    rearrange(stream, |values, planes| {
        let (first, second) = planes.split_at_mut(values.len() / 2);
        for ((pair, first), second) in values.as_chunks::<2>().0.iter().zip(first).zip(second) {
            [*first, *second] = *pair;
        }
    })
}

/// Undoes [`split`].
pub(crate) fn join(stream: &mut [u8]) -> Option<()> {
    rearrange(stream, |planes, values| {
        let (first, second) = planes.split_at(values.len() / 2);
        for ((pair, first), second) in
            values.as_chunks_mut::<2>().0.iter_mut().zip(first).zip(second)
        {
            *pair = [*first, *second];
        }
    })
}

/// Transposes by one `riffle` for each doubling of the width, as that compiles to vector code.
fn rearrange(stream: &mut [u8], riffle: impl Fn(&[u8], &mut [u8])) -> Option<()> {
    let mut scratch = Vec::new();
    for (range, width) in fixed_width_buffers(stream)? {
        let buffer = stream.get_mut(range)?;
        scratch.resize(scratch.len().max(buffer.len()), 0);
        let scratch = &mut scratch[..buffer.len()];
        for _ in 0..width.ilog2() / 2 {
            riffle(buffer, scratch);
            riffle(scratch, buffer);
        }
        if width.ilog2() % 2 == 1 {
            riffle(buffer, scratch);
            buffer.copy_from_slice(scratch);
        }
    }
    Some(())
}

/// Known by their length alone: a value for each row, or an offset for each and one more.
fn fixed_width_buffers(stream: &[u8]) -> Option<Vec<(Range<usize>, usize)>> {
    let batch_start = message(stream, 0)?.end;
    let header = message(stream, batch_start)?;
    let batch =
        arrow_ipc::root_as_message(stream.get(header.clone())?).ok()?.header_as_record_batch()?;
    let rows = usize::try_from(batch.length())
        .ok()
        .filter(|&rows| (MIN_ROWS..stream.len()).contains(&rows));
    let Some(rows) = rows else { return Some(Vec::new()) };
    let fixed = |buffer: &arrow_ipc::Buffer| {
        let length = usize::try_from(buffer.length()).ok()?;
        let width = WIDTHS
            .into_iter()
            .find(|width| length == rows * width)
            .or((length == (rows + 1) * 4).then_some(4))?;
        let start = header.end.checked_add(buffer.offset().try_into().ok()?)?;
        Some((start..start.checked_add(length)?, width))
    };
    Some(batch.buffers()?.iter().filter_map(fixed).collect())
}

fn message(stream: &[u8], start: usize) -> Option<Range<usize>> {
    let [_, _, _, _, length @ ..] = *stream.get(start..)?.first_chunk::<PREFIX_BYTES>()?;
    let start = start + PREFIX_BYTES;
    Some(start..start + u32::from_le_bytes(length) as usize)
}
