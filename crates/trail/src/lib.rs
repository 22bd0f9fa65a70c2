//! The trail: numbered, append-only segment files. `docs/trail-format.md` gives every byte.
//!
//! - Readers stop at the durable end, which follows a whole transaction that is synced to disk.
//! - Damage before the durable end is an error. Beyond it, recovery keeps whole transactions.
//! - Each segment opens with the capture's whole state, so it reads without those before it.

mod end;
mod error;
mod frame;
mod outline;
mod payload;
mod planes;
mod reader;
mod record;
mod recovery;
mod retention;
mod segment;
mod state;
mod writer;

pub use end::End;
pub use error::TrailError;
pub use frame::{MAX_FRAME_BYTES, RecordKind};
pub use outline::{FrameMetadata, StoredRows};
pub use payload::Part;
pub use reader::{Entry, Reader, Trail};
pub use record::{
    CaptureMetadata, Ddl, Definition, Deletion, LoadBegin, LoadEnd, LoadRows, Pause, Progress,
    Record, SourceStart, Tables,
};
pub use segment::SegmentInfo;
pub use state::{CaptureState, CapturedTable, LoadPhase};
pub use writer::Writer;

/// The format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 2;

type Result<T, E = TrailError> = std::result::Result<T, E>;
