//! The statements that delete rows from a table without a key.
//!
//! Snowflake cannot delete one of several equal rows. So the duplicates that are to stay are first
//! saved in the work table. Then all copies are deleted, and the saved ones are inserted again
//! together with the batch's own inserts.

use piste_connector::REMOVALS;
use piste_model::LogicalType;

use super::{InsertTarget, KeylessDelete, TableSql};
use crate::sql::{all_of, list};

/// A value that must be equal for two rows to be duplicates, as SQL over each of the two tables.
struct ComparedValue {
    in_target: String,
    in_work_table: String,
}

impl TableSql<'_> {
    /// Deletes one row of the target for each delete in the work table.
    pub(crate) fn delete_keyless(&self, work_table: &str) -> KeylessDelete {
        let target = &self.target;
        let compared = self.compared_values();
        let deletes = self.counted_deletes(work_table, &compared);
        let is_duplicate =
            all_of(compared.iter().enumerate().map(|(index, value)| {
                format!("{} IS NOT DISTINCT FROM S.G{index}", value.in_target)
            }));

        let columns = list(self.columns.iter().map(|column| format!("T.{column}")));
        let groups = list((0..compared.len()).map(|index| format!("S.G{index}")));
        let remaining_duplicates = format!(
            "SELECT {columns} FROM {target} AS T JOIN {deletes} ON {is_duplicate} \
             QUALIFY ROW_NUMBER() OVER (PARTITION BY {groups} ORDER BY S.N) > S.N"
        );
        let into = InsertTarget::numbered(work_table, self.columns.len());
        KeylessDelete {
            save_duplicates: into.insert(&remaining_duplicates),
            delete: format!("DELETE FROM {target} AS T USING {deletes} WHERE {is_duplicate}"),
        }
    }

    fn compared_values(&self) -> Vec<ComparedValue> {
        let mut values = Vec::new();
        for index in self.table.identifying_columns() {
            let in_target = format!("T.{}", self.columns[index]);
            let in_work_table = format!("C{index}");
            if matches!(self.table.columns[index].logical, LogicalType::TimestampOffset { .. }) {
                // Equal instants are duplicates only if their local times are equal too.
                values.push(ComparedValue {
                    in_target: format!("{in_target}::TIMESTAMP_NTZ(9)"),
                    in_work_table: format!("{in_work_table}::TIMESTAMP_NTZ(9)"),
                });
            }
            values.push(ComparedValue { in_target, in_work_table });
        }
        values
    }

    /// A subquery `S` of the distinct rows to delete: their values `G0`, `G1`…, and how many
    /// copies `N` are to go.
    fn counted_deletes(&self, work_table: &str, compared: &[ComparedValue]) -> String {
        let numbered = compared.iter().enumerate();
        let selected =
            list(numbered.map(|(index, value)| format!("{} AS G{index}", value.in_work_table)));
        let grouped = list(compared.iter().map(|value| value.in_work_table.clone()));
        let is_delete = self.layout.is(REMOVALS);
        format!(
            "(SELECT {selected}, COUNT(*) AS N FROM {work_table} AS S \
             WHERE {is_delete} GROUP BY {grouped}) AS S"
        )
    }
}
