//! The two places where rules run, and the ids that each gives to the columns that it makes.

use piste_model::Dialect;

/// Where rules are applied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Capture,
    /// In an apply whose target is of this type.
    Apply(Dialect),
}

/// The bits from here up say what made a column. That keeps the ids of columns that rules make
/// clear of the source's, and of those that the other place makes.
const ID_RANGE_SHIFT: u32 = 24;

impl Place {
    /// The id of the new column that this rule adds.
    pub(crate) fn new_column_id(&self, rule_id: u32) -> u32 {
        let range = match self {
            Self::Capture => 1,
            Self::Apply(_) => 3,
        };
        range << ID_RANGE_SHIFT | rule_id
    }

    /// The id of the copy that formulas read of the source's column at this index.
    pub(crate) fn input_column_id(&self, source_index: usize) -> u32 {
        let range = match self {
            Self::Capture => 2,
            Self::Apply(_) => 4,
        };
        range << ID_RANGE_SHIFT | source_index as u32
    }
}
