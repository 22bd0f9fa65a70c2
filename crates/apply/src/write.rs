//! The third stage: applies the policies to a batch's steps, and commits them with the checkpoint.

pub(crate) mod batch_writer;
pub(crate) mod bisect;
mod commit;
mod commit_queue;
pub(crate) mod committer;
mod conflicts;
pub(crate) mod exceptions;
pub(crate) mod job;
mod parallel;
pub(crate) mod refused_commit;
mod row_clue;
mod statistics;
