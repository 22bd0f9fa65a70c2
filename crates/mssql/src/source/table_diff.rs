//! Compares two definitions of a table. No I/O.

use piste_model::{Column, TableDef};

use super::ddl_history::DdlStatement;

pub(super) const PARTITION_SWITCHED: &str = "a partition was switched";

/// A table before and after some DDL.
#[derive(Clone, Copy)]
pub(super) struct TableDiff<'a> {
    pub(super) old: &'a TableDef,
    pub(super) new: &'a TableDef,
}

impl<'a> TableDiff<'a> {
    /// Whether both have the same columns and the same key.
    pub(super) fn is_empty(self) -> bool {
        self.altered_columns().is_empty() && self.added_columns().is_empty() && !self.changes_key()
    }

    /// What a column of the old table is in the new one. `None` if it was dropped.
    fn new_version_of(self, column: &Column) -> Option<&'a Column> {
        self.new.counterpart(self.old, column).map(|index| &self.new.columns[index])
    }

    /// The old and the new version of each column that is in both tables.
    fn remaining_columns(self) -> impl Iterator<Item = (&'a Column, &'a Column)> {
        self.old.columns.iter().filter_map(move |old| Some((old, self.new_version_of(old)?)))
    }

    pub(super) fn added_columns(self) -> Vec<Column> {
        let is_added = |column: &&Column| self.old.counterpart(self.new, column).is_none();
        self.new.columns.iter().filter(is_added).cloned().collect()
    }

    /// The old versions of the columns that were altered or dropped.
    pub(super) fn altered_columns(self) -> Vec<&'a Column> {
        let is_altered = |old: &&Column| match self.new_version_of(old) {
            Some(new) => {
                old.native != new.native
                    || old.nullable != new.nullable
                    || old.collation != new.collation
            }
            None => true,
        };
        self.old.columns.iter().filter(is_altered).collect()
    }

    fn changes_key(self) -> bool {
        let key_ids = |table: &TableDef| -> Vec<u32> {
            table.key.iter().map(|&index| table.columns[index].id).collect()
        };
        key_ids(self.old) != key_ids(self.new)
    }

    /// The computed columns that only one of the two has, or that they compute differently.
    pub(super) fn changed_computed_columns(self) -> Vec<&'a Column> {
        let gone = self.old.generated.iter().filter(|old| !self.new.generated.contains(old));
        let come = self.new.generated.iter().filter(|new| !self.old.generated.contains(new));
        gone.chain(come).map(|computed| &computed.column).collect()
    }

    /// Whether some rows after the change do not fit the old definition.
    pub(super) fn loosens(self) -> bool {
        !TableDiff { old: self.old, new: &self.loosened() }.altered_columns().is_empty()
    }

    /// Why only a reload can follow this change, as far as the two definitions show that.
    pub(super) fn evident_reload_reason(self) -> Option<String> {
        if self.changes_key() {
            return Some("its key was changed".into());
        }
        for (old, new) in self.remaining_columns() {
            if !new.widens(old) || new.collation != old.collation || new.name != old.name {
                return Some(format!("column {} was converted to {}", new.name, new.native));
            }
        }
        match self.added_columns().first() {
            Some(column) if self.new.is_keyless() => Some(format!(
                "column {} was added, and the old rows of its deletes would not show it",
                column.name
            )),
            _ => None,
        }
    }

    /// Why only a reload can follow this change, which `statements` made. `None` if the stream can.
    pub(super) fn reload_reason(self, statements: &[DdlStatement]) -> Option<String> {
        if statements.iter().any(DdlStatement::switches_partition) {
            return Some(PARTITION_SWITCHED.into());
        }
        if let Some(reason) = self.evident_reload_reason() {
            return Some(reason);
        }
        let altered = self.altered_columns();
        // A column that was converted and converted back looks untouched, though its values are
        // not.
        for (_, column) in self.remaining_columns() {
            let converts_it = |ddl: &&DdlStatement| ddl.converts_column && ddl.mentions(column);
            let conversions = statements.iter().filter(converts_it).count();
            let visible_conversions = altered.iter().filter(|old| old.id == column.id).count();
            if conversions > visible_conversions {
                let name = &column.name;
                return Some(format!("column {name} was converted more than its type shows"));
            }
        }
        let added = self.added_columns();
        for column in altered.into_iter().chain(&added) {
            if !statements.iter().any(|ddl| ddl.mentions(column)) {
                return Some(format!("column {} changed at an unknown place", column.name));
            }
        }
        None
    }

    /// The definition that holds every row from before and after the change: the columns that
    /// remain, with their new types, allowing NULL if they do on either side.
    pub(super) fn loosened(self) -> TableDef {
        let loosen = |(old, new): (&Column, &Column)| Column {
            nullable: old.nullable || new.nullable,
            ..new.clone()
        };
        let columns: Vec<_> = self.remaining_columns().map(loosen).collect();
        let new_index = |&old_index: &usize| {
            let id = self.old.columns[old_index].id;
            columns.iter().position(|column| column.id == id)
        };
        let key = self.old.key.iter().filter_map(new_index).collect();
        let kept = self.old.generated.iter().filter(|old| self.new.generated.contains(old));
        TableDef { columns, key, generated: kept.cloned().collect(), ..self.old.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{int, nvarchar, table};
    use crate::lsn::Lsn;

    const ALTER_NAME: &str = "ALTER TABLE orders ALTER COLUMN name nvarchar(40)";

    fn with_name(chars: u32) -> TableDef {
        table(vec![int(1, "id"), nvarchar(2, "name", chars)], &[0])
    }

    fn reload_reason(old: &TableDef, new: &TableDef, texts: &[&str]) -> Option<String> {
        let statement = |text: &&str| DdlStatement {
            change_table: 1,
            at: Lsn::ZERO,
            converts_column: text.contains("ALTER COLUMN"),
            text: (*text).to_owned(),
        };
        let statements: Vec<_> = texts.iter().map(statement).collect();
        TableDiff { old, new }.reload_reason(&statements)
    }

    #[test]
    fn a_wider_type_needs_no_reload_and_a_narrower_one_does() {
        assert_eq!(reload_reason(&with_name(20), &with_name(40), &[ALTER_NAME]), None);
        let reason = reload_reason(&with_name(80), &with_name(40), &[ALTER_NAME]);
        assert_eq!(reason.unwrap(), "column name was converted to nvarchar(40)");
    }

    #[test]
    fn a_conversion_there_and_back_needs_a_reload() {
        let reason = reload_reason(&with_name(40), &with_name(40), &[ALTER_NAME, ALTER_NAME]);
        assert_eq!(reason.unwrap(), "column name was converted more than its type shows");
    }

    #[test]
    fn a_change_without_a_statement_needs_a_reload() {
        let reason = reload_reason(&with_name(20), &with_name(40), &[]);
        assert_eq!(reason.unwrap(), "column name changed at an unknown place");
    }

    #[test]
    fn an_added_column_needs_a_reload_only_without_a_key() {
        let reason = |key| {
            let old = table(vec![int(1, "id")], key);
            let new = table(vec![int(1, "id"), int(2, "amount")], key);
            reload_reason(&old, &new, &["ALTER TABLE orders ADD amount int"])
        };
        assert_eq!(reason(&[0]), None);
        assert!(reason(&[]).unwrap().starts_with("column amount was added"));
    }

    #[test]
    fn the_loosened_table_holds_rows_from_both_sides() {
        let old = table(vec![int(1, "dropped"), int(2, "id"), nvarchar(3, "name", 20)], &[1]);
        let required_name = Column { nullable: false, ..nvarchar(3, "name", 40) };
        let new = table(vec![int(2, "id"), required_name, int(4, "added")], &[0]);
        let expected = table(vec![int(2, "id"), nvarchar(3, "name", 40)], &[0]);
        assert_eq!(TableDiff { old: &old, new: &new }.loosened(), expected);
    }
}
