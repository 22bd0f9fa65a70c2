//! The settings that an operator may give an apply in the middle of a run.

use piste_model::WriteMode;

use crate::plan::Parameters;

pub(crate) const CONSTANT_COLUMN: &str = "tag";
pub(crate) const CONSTANT_VALUE: &str = "7";
/// How the names of the columns that DDL adds begin.
const ADDED_PREFIX: &str = "added";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NewSetting {
    /// Replicas start to keep their past.
    Mode(WriteMode),
    /// A rule gives every table a column with a constant.
    Constant,
    /// A rule leaves out the columns that DDL adds. Those that are there keep their old values.
    ExcludeAdded,
}

impl NewSetting {
    pub(crate) fn parameters(self) -> Parameters {
        match self {
            Self::Mode(mode) => vec![("writemode", mode.name()), ("metacolumns", "committed_at")],
            Self::Constant => vec![("map", "1,rule=(%.%.NULL:%.%.tag,type=int,value=7)")],
            Self::ExcludeAdded => vec![("map", "1,rule=(shop.%.added%:NULL)")],
        }
    }

    /// Whether the source's column with this name is no longer written.
    pub(crate) fn abandons(self, column: &str) -> bool {
        self == Self::ExcludeAdded && column.starts_with(ADDED_PREFIX)
    }
}

/// Whether a suspended table asks for the earlier settings, until its load or its DDL has ended.
pub(crate) fn asks_for_earlier_settings(reason: &str) -> bool {
    reason.contains("Set them back until")
}

/// Whether a suspended table has the past rows of a mode that has been set back.
pub(crate) fn waits_for_new_mode(reason: &str) -> bool {
    reason.contains("has past rows by its column")
}
