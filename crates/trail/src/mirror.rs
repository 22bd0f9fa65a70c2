//! A trail that is read from somewhere else than its folder.

use std::fmt::Debug;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use piste_machine::DiskFile;
use piste_model::Error;

use crate::{End, SegmentInfo};

/// Gives the segments of a trail that is kept elsewhere, byte for byte.
pub trait Mirror: Debug + Send + Sync {
    /// How far the trail may be read.
    fn end(&self) -> End;

    /// The numbers that its segments should have.
    fn numbers(&self) -> RangeInclusive<u64>;

    /// The first segment from which on none is missing.
    fn first_after_gaps(&self) -> u64;

    /// What a segment's header says, and its size, without fetching it. `None` if it is missing.
    fn describe(&self, number: u64) -> Option<(SegmentInfo, u64)>;

    /// Where a segment is kept, for messages.
    fn location(&self, number: u64) -> PathBuf;

    /// A segment's bytes. It blocks while they are fetched. `None` if the segment is missing.
    fn open(&self, number: u64) -> Result<Option<Box<dyn DiskFile>>, Error>;

    /// Has `on_change` called whenever the end moves, in place of any earlier function.
    fn watch(&self, on_change: Box<dyn Fn() + Send>);
}
