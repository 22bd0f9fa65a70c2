//! Collects the rows that have to be read again, so that a few can be looked up.

use std::collections::BTreeSet;

use crate::observation::Cells;

/// Up to this many values are looked up. For more, the whole table is read.
const MAX_VALUES: usize = 5000;

/// Selects rows by the value in their first key column.
pub(crate) enum KeyFilter {
    Values(BTreeSet<String>),
    AllRows,
}

impl KeyFilter {
    pub(crate) fn no_rows() -> Self {
        Self::Values(BTreeSet::new())
    }

    /// Widens the filter to select this key. A NULL, or too many values, widen it to all rows.
    pub(crate) fn add(&mut self, key: &Cells) {
        let Self::Values(values) = self else { return };
        let Some(value) = &key[0] else {
            *self = Self::AllRows;
            return;
        };
        values.insert(value.clone());
        if values.len() > MAX_VALUES {
            *self = Self::AllRows;
        }
    }

    pub(crate) fn selects(&self, key: &Cells) -> bool {
        match self {
            Self::Values(values) => key[0].as_ref().is_some_and(|value| values.contains(value)),
            Self::AllRows => true,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self::Values(values) if values.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(value: usize) -> Cells {
        vec![Some(value.to_string())]
    }

    #[test]
    fn too_many_values_select_all_rows() {
        let mut filter = KeyFilter::no_rows();
        for value in 1..=MAX_VALUES {
            filter.add(&key(value));
        }
        assert!(filter.selects(&key(1)) && !filter.selects(&key(0)));
        filter.add(&key(MAX_VALUES + 1));
        assert!(filter.selects(&key(0)));
    }

    #[test]
    fn a_null_selects_all_rows() {
        let mut filter = KeyFilter::no_rows();
        filter.add(&vec![None]);
        assert!(filter.selects(&key(0)));
    }
}
