//! The mapping rules that a run may have, and what each should make of names.

use piste_model::TableName;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    None,
    MoveSchema,
    RenameKey,
    /// Leaves out the columns that DDL adds.
    ExcludeAdded,
}

impl Rule {
    /// As the parameter `map` has it. Its id leaves room for a new setting's rule, which comes first.
    pub(crate) fn text(self) -> Option<&'static str> {
        match self {
            Self::None => None,
            Self::MoveSchema => Some("2,rule=(shop.%:copy.%)"),
            Self::RenameKey => Some("2,rule=(shop.%.id:shop.%.code)"),
            Self::ExcludeAdded => Some("2,rule=(shop.%.added%:NULL)"),
        }
    }

    pub(crate) fn table_name(self, source: &TableName) -> TableName {
        match self {
            Self::MoveSchema => TableName::new("copy", &source.table),
            _ => source.clone(),
        }
    }

    /// The column's name in the target, or `None` if it is left out.
    pub(crate) fn column_name(self, source: &str) -> Option<&str> {
        match self {
            Self::RenameKey if source == "id" => Some("code"),
            Self::ExcludeAdded if source.starts_with("added") => None,
            _ => Some(source),
        }
    }
}
