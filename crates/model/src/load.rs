//! How a load, the copying of a table's existing rows, treats the target.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// What an initial load does with a target table that exists. A missing one is always created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LoadOption {
    /// No option was written: as `Append`, but never onto the rows of a keyless table.
    Unstated,
    /// `A`: keeps the rows that are there.
    Append,
    /// `T`: truncates the table.
    Truncate,
    /// `D`: deletes its rows.
    Delete,
    /// `C`: asks for nothing more than that a missing table is created.
    Create,
    /// `R`: drops the table and creates it again.
    Recreate,
}

impl LoadOption {
    /// Whether the target's old rows are removed.
    pub fn replaces_rows(self) -> bool {
        matches!(self, Self::Truncate | Self::Delete | Self::Recreate)
    }
}

impl FromStr for LoadOption {
    type Err = String;

    fn from_str(letter: &str) -> Result<Self, String> {
        match letter.trim().to_ascii_uppercase().as_str() {
            "A" => Ok(Self::Append),
            "T" => Ok(Self::Truncate),
            "D" => Ok(Self::Delete),
            "C" => Ok(Self::Create),
            "R" => Ok(Self::Recreate),
            _ => Err(format!("'{letter}' is no load option: write one of A, T, D, C and R")),
        }
    }
}

/// A load that a table's definition announces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadPlan {
    pub option: LoadOption,
    /// The ids of the applies that take it; absent means all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub applies: Option<Vec<u32>>,
    /// No operator has chosen the option. An apply then spares rows that only its target has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_implicit: bool,
    /// What was asked for single applies, where it differs from the above. The last that names an
    /// apply holds for it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exceptions: Vec<LoadPlan>,
}

impl LoadPlan {
    /// A load for every apply, with an option that an operator has chosen.
    pub fn for_all(option: LoadOption) -> Self {
        Self { option, applies: None, is_implicit: false, exceptions: Vec::new() }
    }

    /// The reload that piste makes unless an operator chooses another.
    pub fn implicit_reload() -> Self {
        Self { is_implicit: true, ..Self::for_all(LoadOption::Truncate) }
    }

    /// The plan as it holds for the apply with this id, if that takes the load.
    pub fn for_apply(&self, apply: u32) -> Option<&Self> {
        let exception = self.exceptions.iter().rev().find(|exception| exception.is_for(apply));
        exception.or(self.is_for(apply).then_some(self))
    }

    /// Whether an operator has asked for a new table, and has named the applies. Nothing less
    /// makes a table give up the past that it keeps.
    pub fn destroys_past(&self) -> bool {
        self.option == LoadOption::Recreate && self.applies.is_some()
    }

    /// Whether every apply takes the load, each with an option of this kind.
    pub fn is_for_all_with(&self, is_of_kind: impl Fn(LoadOption) -> bool) -> bool {
        self.applies.is_none()
            && is_of_kind(self.option)
            && self.exceptions.iter().all(|exception| is_of_kind(exception.option))
    }

    /// Whether the apply with this id takes the load.
    pub fn is_for(&self, apply: u32) -> bool {
        self.applies.as_ref().is_none_or(|ids| ids.contains(&apply))
    }
}
