//! Chooses how rows travel to the target: in bulk, or as inline values in a statement. No I/O.

use piste_connector::{InlineLimits, Target, WriteBatch};
use piste_home::ApplyConfig;

const SHORT_RUN: &str = "fewer rows than bulkthreshold";
const FITS_ONE_STATEMENT: &str = "they fit in one statement";
/// The reasons for rows not to go in bulk that are no sign of trouble.
pub const USUAL_INLINE_REASONS: [&str; 2] = [SHORT_RUN, FITS_ONE_STATEMENT];

/// A row above this size, and above the limit for one statement, goes in bulk even if it is alone.
const MIN_LARGE_ROW_BYTES: usize = 1 << 16;

/// With the default `chunkbytes`, this is some dozens of statements.
const MAX_METERED_INLINE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(crate) struct TransferPolicy<'a> {
    pub(crate) config: &'a ApplyConfig,
    /// Why nothing goes in bulk for now.
    pub(crate) bulk_pause: Option<&'a str>,
    /// Each statement costs money, so a large write waits until it can go in bulk.
    pub(crate) is_metered: bool,
}

impl<'a> TransferPolicy<'a> {
    pub(crate) fn new<T: Target>(config: &'a ApplyConfig, bulk_pause: Option<&'a str>) -> Self {
        Self { config, bulk_pause, is_metered: T::IS_METERED }
    }

    /// Why these rows travel as inline values, or `None` if they go in bulk.
    pub(crate) fn inline_reason(&self, rows: &WriteBatch) -> Option<&'a str> {
        if self.config.bulk_threshold == Some(0) {
            return Some("bulkthreshold=0");
        }
        let bytes = || rows.pieces.iter().map(|piece| piece.bytes()).sum::<usize>();
        if self.bulk_pause.is_some() && !(self.is_metered && bytes() > MAX_METERED_INLINE_BYTES) {
            return self.bulk_pause;
        }
        let Some(threshold) = self.config.bulk_threshold else {
            return rows.fits(self.limits()).then_some(FITS_ONE_STATEMENT);
        };
        let is_short = rows.rows() < threshold && !self.has_large_rows(rows);
        is_short.then_some(SHORT_RUN)
    }

    fn limits(&self) -> InlineLimits {
        InlineLimits { rows: self.config.chunk_rows, bytes: self.config.chunk_bytes }
    }

    fn has_large_rows(&self, rows: &WriteBatch) -> bool {
        let max_bytes = self.config.chunk_bytes.max(MIN_LARGE_ROW_BYTES);
        rows.pieces.iter().any(|piece| piece.bytes() / piece.len().max(1) > max_bytes)
    }

    /// Notes in the rows how they are to travel.
    pub(crate) fn apply_to(&self, mut rows: WriteBatch) -> WriteBatch {
        rows.inline = self.inline_reason(&rows).map(|_| self.limits());
        rows
    }
}
