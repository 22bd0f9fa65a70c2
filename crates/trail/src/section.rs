//! Sections, the pieces of a frame's decoded payload.
//!
//! A section is its length in 8 bytes, 8 zero bytes, its content, and zeros up to a multiple of 16.

use std::ops::Range;

/// Contents start on multiples of this, so that Arrow can use their arrays in place.
pub(crate) const ALIGNMENT: usize = 16;
/// The size of what precedes a section's content.
const PREFIX_BYTES: usize = ALIGNMENT;

/// Appends a section, whose content `write_content` appends.
pub(crate) fn write<E>(
    out: &mut Vec<u8>,
    write_content: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
) -> Result<(), E> {
    let start = out.len();
    out.resize(start + PREFIX_BYTES, 0);
    write_content(out)?;
    let length = (out.len() - start - PREFIX_BYTES) as u64;
    out[start..start + size_of::<u64>()].copy_from_slice(&length.to_le_bytes());
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    Ok(())
}

/// Where the content of the first section is.
pub(crate) fn first(payload: &[u8]) -> Result<Range<usize>, &'static str> {
    at(payload, 0)
}

/// Where the content is of the section that follows the content at `previous`.
pub(crate) fn after(payload: &[u8], previous: &Range<usize>) -> Result<Range<usize>, &'static str> {
    at(payload, previous.end.next_multiple_of(ALIGNMENT))
}

/// Splits a payload into its first section, with its padding, and all the others.
pub(crate) fn split_first(payload: &[u8]) -> Result<(&[u8], &[u8]), &'static str> {
    let content = first(payload)?;
    Ok(payload.split_at(content.end.next_multiple_of(ALIGNMENT)))
}

fn at(payload: &[u8], offset: usize) -> Result<Range<usize>, &'static str> {
    const TOO_LONG: &str = "a section is longer than its frame";
    let length = payload.get(offset..).and_then(<[u8]>::first_chunk).ok_or(TOO_LONG)?;
    let start = offset + PREFIX_BYTES;
    let end = start.checked_add(u64::from_le_bytes(*length) as usize).ok_or(TOO_LONG)?;
    let padded_end = end.checked_next_multiple_of(ALIGNMENT).ok_or(TOO_LONG)?;
    if padded_end > payload.len() {
        return Err(TOO_LONG);
    }
    Ok(start..end)
}
