//! The note by which a staging table's comment says that it no longer has every row. No I/O.
//!
//! A comment follows its table through renames, and outlasts the home's state. The note comes after
//! whatever else the comment says.

const CLEANED_NOTE: &str = "[piste: merged rows were removed]";
const NEEDS_RELOAD_NOTE: &str = "[piste: the merge table lacks rows]";

/// Where the rows are that were written to a staging table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Completeness {
    /// It has them all, so its merge table can be built anew from it.
    Complete,
    /// Some are only in its merge table.
    Cleaned,
    /// Some are in neither table.
    NeedsReload,
}

impl Completeness {
    pub(crate) fn of_comment(comment: &str) -> Self {
        if comment.contains(NEEDS_RELOAD_NOTE) {
            Self::NeedsReload
        } else if comment.contains(CLEANED_NOTE) {
            Self::Cleaned
        } else {
            Self::Complete
        }
    }

    /// The comment with this note in place of any earlier one.
    pub(crate) fn noted_in(self, comment: &str) -> String {
        let own_text = comment.replace(CLEANED_NOTE, "").replace(NEEDS_RELOAD_NOTE, "");
        let note = match self {
            Self::Complete => "",
            Self::Cleaned => CLEANED_NOTE,
            Self::NeedsReload => NEEDS_RELOAD_NOTE,
        };
        format!("{} {note}", own_text.trim()).trim().to_owned()
    }
}
