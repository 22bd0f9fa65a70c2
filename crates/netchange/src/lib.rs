//! Netting: reduces the changes of one table to at most one change per row. No I/O.
//!
//! The [`Batcher`] takes changes from the latest back, so the first that it sees of a key is the
//! one that counts. It copies that row once and lets go of the others, and so holds only its
//! result.

mod batcher;
mod input;
mod keyed;
mod keyless;
mod keys;
mod net;
mod seen_keys;
mod window;

pub use batcher::Batcher;
pub use keys::KeyNumbers;
pub use net::{NetChanges, NetOp, NetRows, Trust};

#[cfg(test)]
mod tests;
