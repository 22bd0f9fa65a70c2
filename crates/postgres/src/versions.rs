//! The major versions of PostgreSQL at which something changes for a source.

pub(crate) const OLDEST_SOURCE: u32 = 14;

/// From this version on, standbys can keep a copy of a logical slot.
pub(crate) const HAS_FAILOVER_SLOTS: u32 = 17;

/// From this version on, the log can carry stored generated columns. It also refuses UPDATE and
/// DELETE on a published table whose replica identity has a generated column that it does not carry.
pub(crate) const LOGS_GENERATED_COLUMNS: u32 = 18;
