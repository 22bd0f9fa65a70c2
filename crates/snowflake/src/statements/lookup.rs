//! The queries behind each [`piste_connector::Lookup`]. Each result starts with a row's ordinal.

use piste_connector::{OpCounts, TargetColumn, WorkTableLayout, current_log_rows};
use piste_model::LogicalType;

use super::TableSql;
use crate::sql::{list, literal};
use crate::types::ColumnType;

impl TableSql<'_> {
    /// Counts the target's rows that each row of `source` matches, if it matches any.
    pub(crate) fn count_matches(&self, source: &str) -> String {
        if let Some(query) = current_log_rows(self, &format!("{source} AS S")) {
            return query;
        }
        let ordinal = self.layout.ordinal;
        let target = &self.target;
        let is_same_row = self.is_same_row();
        format!(
            "SELECT S.C{ordinal}, COUNT(*) FROM {source} AS S \
             JOIN {target} AS T ON {is_same_row} GROUP BY S.C{ordinal}"
        )
    }

    /// Finds the rows of `source` for which a filter's condition is true. Unchanged cells take
    /// their values from the target.
    pub(crate) fn evaluate_predicate(
        &self,
        source: &str,
        op_counts: &OpCounts,
        condition: &str,
        target_columns: &[TargetColumn],
    ) -> String {
        let ordinal = self.layout.ordinal;
        let named_value = |index: usize| {
            let mut value = self.new_value(index, op_counts);
            if let Some(collation) = target_columns.get(index).and_then(|it| it.collation.as_ref())
            {
                value = format!("({value}) COLLATE {}", literal(collation));
            }
            format!("{value} AS {}", self.columns[index])
        };
        let columns = list(self.table.incoming_columns().map(named_value));
        let mut rows = format!("SELECT S.C{ordinal} AS PISTE_ROW, {columns} FROM {source} AS S");
        if !op_counts.unchanged_columns.is_empty() {
            rows += &format!(" LEFT JOIN {} AS T ON {}", self.target, self.is_pre_image());
        }
        format!("SELECT PISTE_ROW FROM ({rows}) AS {} WHERE {condition}", self.alias)
    }

    /// Computes the table's formulas for each row of `source`, as text.
    pub(crate) fn evaluate_formulas(&self, source: &str) -> String {
        let formulas = WorkTableLayout::formulas(self.table, |index| format!("S.C{index}"));
        let values = list(formulas.into_iter().map(|(index, formula)| {
            let result_type = match self.table.columns[index].logical {
                // Cutting text to its length here would hide a value that is too long.
                LogicalType::Text { .. } => ColumnType::of(LogicalType::TEXT),
                logical => ColumnType::of(logical),
            };
            result_type.to_text(&format!("({formula}::{result_type})"))
        }));
        format!("SELECT S.C{}, {values} FROM {source} AS S", self.layout.ordinal)
    }
}
