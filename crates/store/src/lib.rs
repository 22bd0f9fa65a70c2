//! The trail in object storage, through which processes on different hosts share it.
//!
//! A capture appends numbered *pieces*, each with the next bytes of its open segment, and stores
//! each closed segment whole. A piece can be created only once. So a capture that starts *claims*
//! the trail with a piece of its own, at which the one before it fails. Readers follow the pieces,
//! and fetch a closed segment when they need it. `docs/trail-format.md` gives the layout.

mod appender;
mod bucket;
mod claim;
mod cleanup;
mod cloud;
mod cloud_client;
mod envelope;
mod follower;
mod mirror;
mod piece;
mod pipeline;
mod records;
mod segments;
mod store;

pub use appender::{Appender, DISPLACED};
pub use bucket::{Bucket, Listed};
pub use claim::CaptureIdentity;
pub use pipeline::Pipeline;
pub use store::{Store, UNSUITABLE};

/// The format of the objects that this release writes, and the newest that it reads.
const FORMAT_VERSION: u32 = 1;
