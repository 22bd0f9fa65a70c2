//! The trail: the log on disk that a capture writes and its applies read.
//!
//! It is a folder of numbered, append-only *segment* files, each a run of compressed *frames*. A
//! frame holds one [`Record`]. `docs/trail-format.md` gives every byte.
//!
//! - Readers stop at the durable [`End`], which follows a whole transaction that is synced to disk.
//! - Damage before the durable end is an error. Beyond it, recovery keeps whole transactions.
//! - Each segment opens with the capture's whole state, so it reads without those before it.

mod encoder;
mod end;
mod error;
mod fields;
mod folder;
mod frame;
mod metadata;
mod mirror;
mod overview;
mod payload;
mod raw;
mod reader;
mod record;
mod recovery;
mod retention;
mod section;
mod segment;
mod shuffle;
mod state;
mod trail;
mod writer;

pub use end::End;
pub use error::{DAMAGED_SEGMENT_ADVICE, TrailError};
pub use frame::{MAX_FRAME_BYTES, RecordKind};
pub use metadata::{FrameMetadata, StoredRows};
pub use mirror::Mirror;
pub use overview::{DefinitionCache, Overview};
pub use payload::Part;
pub use reader::{Entry, Reader};
pub use record::{
    CaptureMetadata, Ddl, Definition, Deletion, LoadBegin, LoadEnd, LoadRows, Pause, Progress,
    Record, SourceStart, Tables,
};
pub use segment::SegmentInfo;
pub use state::{CaptureState, CapturedTable, LoadPhase, whole_table_checksum};
pub use trail::Trail;
pub use writer::Writer;

/// The format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;

type Result<T, E = TrailError> = std::result::Result<T, E>;
