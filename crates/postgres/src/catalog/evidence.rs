//! Traces in the catalogue of DDL that changes values and leaves a table's definition as it was.
//!
//! The event trigger reports such DDL. These traces show it when the trigger is missing, was
//! turned off for a while, or has failed. Each event and each round of table discovery compares
//! them with the last.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One table's traces at one moment. The trail stores them under these field names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Evidence {
    /// The server's major version. pg_upgrade writes the whole catalogue anew.
    pub(crate) version: u32,
    /// The same for as long as the event trigger stays on. Absent while it is off, or old.
    trigger: Option<String>,
    /// Changes when the rows are written to new files, as by a conversion, TRUNCATE or VACUUM FULL.
    files: String,
    /// Changes when a partition is attached or detached.
    links: String,
    /// By column id.
    columns: BTreeMap<String, ColumnVersion>,
    /// A digest of each thing that the text of the rows depends on: the labels and fields of the
    /// types that columns are built from, and the expressions of generated columns.
    meanings: BTreeMap<String, String>,
}

/// The state of a column's row in `pg_attribute`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct ColumnVersion {
    /// The transaction that last wrote the column's row in the catalogue.
    xmin: u32,
    /// A digest of what GRANT, VACUUM FULL and a cascading DROP change there with no event.
    flags: String,
    /// The transaction that describes the column has written that row.
    #[serde(default, skip_serializing)]
    fresh: bool,
}

/// Who has read the catalogue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Observer {
    /// The event trigger, after a statement that may have added partitions.
    Trigger {
        has_new_leaves: bool,
    },
    Discovery,
}

impl Evidence {
    /// Why the table's rows may have changed since `earlier` with nothing in the log.
    pub(crate) fn doubt_since(&self, earlier: &Self, observer: Observer) -> Option<&'static str> {
        if self.version != earlier.version {
            return None;
        }
        if let Some(reason) = self.changed_meaning(earlier) {
            return Some(reason);
        }
        let trigger_explains_links = self.trigger_stayed_on(earlier)
            && observer == Observer::Trigger { has_new_leaves: true };
        if self.links != earlier.links && !trigger_explains_links {
            return Some("a partition was attached or detached");
        }
        if self.files != earlier.files && self.has_unexplained_column(earlier, observer) {
            return Some(
                "a column was altered and the table rewritten, with no word from the event trigger",
            );
        }
        None
    }

    fn trigger_stayed_on(&self, earlier: &Self) -> bool {
        self.trigger.is_some() && self.trigger == earlier.trigger
    }

    /// Describes the first of the [`Self::meanings`] that has changed.
    fn changed_meaning(&self, earlier: &Self) -> Option<&'static str> {
        let (subject, _) = self
            .meanings
            .iter()
            .find(|&(subject, now)| earlier.meanings.get(subject).is_some_and(|was| was != now))?;
        Some(match subject.split(' ').next() {
            Some("label") => "a label of an enum that it uses was renamed",
            Some("fields") => "the fields of a type that it uses were changed",
            _ => "the expression of a generated column was changed",
        })
    }

    /// Whether some column's row in the catalogue was written by a statement that piste knows
    /// nothing of.
    fn has_unexplained_column(&self, earlier: &Self, observer: Observer) -> bool {
        let trigger_stayed_on = self.trigger_stayed_on(earlier);
        self.columns.iter().any(|(id, now)| {
            let Some(was) = earlier.columns.get(id) else { return false };
            let is_being_reported = now.fresh && observer != Observer::Discovery;
            let is_explained = trigger_stayed_on && (is_being_reported || now.flags != was.flags);
            now.xmin != was.xmin && !is_explained
        })
    }

    /// Whether it is worth storing in place of `earlier`. New files alone are not: a table may be
    /// truncated every minute.
    pub(crate) fn supersedes(&self, earlier: &Self) -> bool {
        self.version != earlier.version
            || self.trigger != earlier.trigger
            || self.links != earlier.links
            || self.meanings != earlier.meanings
            || !self.column_writers().eq(earlier.column_writers())
    }

    /// Each column's id, and the transaction that last wrote its row.
    fn column_writers(&self) -> impl Iterator<Item = (&String, u32)> {
        self.columns.iter().map(|(id, column)| (id, column.xmin))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evidence(trigger: Option<&str>, files: &str, xmin: u32, flags: &str) -> Evidence {
        let column = ColumnVersion { xmin, flags: flags.into(), fresh: false };
        Evidence {
            version: 17,
            trigger: trigger.map(str::to_owned),
            files: files.into(),
            links: String::new(),
            columns: [("1".to_owned(), column)].into(),
            meanings: [("label 7".to_owned(), "sad".to_owned())].into(),
        }
    }

    #[test]
    fn a_conversion_shows_as_a_changed_column_in_new_files() {
        for trigger in [None, Some("on")] {
            let doubts = |files, xmin| {
                let before = evidence(trigger, "a", 1, "");
                evidence(trigger, files, xmin, "")
                    .doubt_since(&before, Observer::Discovery)
                    .is_some()
            };
            assert_eq!([doubts("b", 1), doubts("a", 2), doubts("b", 2)], [false, false, true]);
        }
    }

    #[test]
    fn changed_flags_explain_a_column_only_while_the_trigger_stayed_on() {
        let doubts = |before, after| {
            let before = evidence(before, "a", 1, "has a missing value");
            evidence(after, "b", 2, "").doubt_since(&before, Observer::Discovery).is_some()
        };
        assert!(!doubts(Some("on"), Some("on")));
        assert!(doubts(Some("on"), Some("on again")));
        assert!(doubts(None, None));
    }

    #[test]
    fn a_new_label_is_stored_and_a_renamed_one_is_a_doubt() {
        let before = evidence(None, "a", 1, "");
        let mut after = before.clone();
        after.meanings.insert("label 8".into(), "glad".into());
        assert!(after.doubt_since(&before, Observer::Discovery).is_none());
        assert!(after.supersedes(&before));
        after.meanings.insert("label 7".into(), "blue".into());
        assert!(after.doubt_since(&before, Observer::Discovery).is_some());
        after.version = 18;
        assert!(after.doubt_since(&before, Observer::Discovery).is_none());
    }
}
