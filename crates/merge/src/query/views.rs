//! The queries of the view that users read, and of the pending view behind it.

use piste_model::staging::{COMMITTED, DELETE};
use piste_snowflake::sql::{list, literal};

use super::{MergeQuery, Purpose, value_columns};
use crate::field::Field;

impl MergeQuery<'_> {
    /// The view's query: the merge table's rows without pending changes, and the outcome for the
    /// keys that have some.
    pub(crate) fn view(&self) -> String {
        let with_outcome = self.with_outcome(Purpose::View);
        let merge_table = &self.merge_table;
        let outcome_columns = value_columns(&self.all_columns());
        let is_same_key = self.columns_equal("M", "R.C", &self.key_columns);
        let merged_columns =
            list(self.all_columns().into_iter().map(|column| self.merged_cell(column)));

        // `GONE` is NULL only where the join has found no outcome.
        let mut shows_merged_row = "R.GONE IS NULL".to_owned();
        let mut shows_outcome = "NOT REMOVED".to_owned();
        if !self.shows_deleted_rows() {
            shows_merged_row += &format!(" AND NOT ({})", self.merged_row_is_deleted());
            if self.is_written_by_apply {
                shows_merged_row += &format!(" AND NOT ({})", self.merged_row_is_truncated());
            }
            shows_outcome += " AND NOT GONE";
        }
        if let Some(has_marker) = self.staging_has_marker() {
            shows_outcome += &format!(" AND {has_marker}");
        }
        format!(
            "{with_outcome}\n\
             SELECT {merged_columns} FROM {merge_table} AS M \
             LEFT JOIN OUTCOME AS R ON {is_same_key} WHERE {shows_merged_row}\n\
             UNION ALL SELECT {outcome_columns} FROM OUTCOME WHERE {shows_outcome}"
        )
    }

    /// A condition that is always true and reads no row, but does not compile once the apply has
    /// taken the marker away. `None` for an external writer's table.
    ///
    /// It is not in the pending view, which a deployment's merge replaces before this view is new.
    fn staging_has_marker(&self) -> Option<String> {
        if !self.is_written_by_apply {
            return None;
        }
        let marker = self.deployment.staging.marker_for_view()?.sql();
        let staging = &self.staging_table;
        Some(format!("NOT EXISTS (SELECT 1 FROM {staging} WHERE {marker} IS NOT NULL AND 0 = 1)"))
    }

    /// The pending view's query, up to the number that ends it: an order through which every row is
    /// merged. A number that is too low costs time, and changes no result.
    ///
    /// It leaves out the markers, so that it goes on working when a column is added.
    pub(crate) fn pending_view_before_order(&self) -> String {
        let tagged = self.deployment.staging.fields.iter().filter(|field| field.tag().is_some());
        let columns = list(tagged.map(Field::sql));
        let order = self.name(self.order_column);
        format!("SELECT {columns} FROM {} WHERE {order} > ", self.staging_table)
    }

    fn shows_deleted_rows(&self) -> bool {
        self.has_soft_deletes && self.deployment.settings.show_soft_deletes
    }

    /// What the view shows in a column of the merge table `M`. If it shows deleted rows, then those
    /// that a pending truncation deletes look as they will after the merge.
    fn merged_cell(&self, column: usize) -> String {
        let cell = format!("M.{}", self.name(column));
        if !self.is_written_by_apply || !self.shows_deleted_rows() {
            return cell;
        }
        let after_truncation = if column == self.order_column {
            self.last_truncation_in_delta()
        } else if column == self.flag_column {
            literal(DELETE)
        } else if self.fields[column].name == COMMITTED {
            "NULL".to_owned()
        } else {
            return cell;
        };
        let is_truncated = self.merged_row_is_truncated();
        let is_deleted = self.merged_row_is_deleted();
        format!("IFF({is_truncated} AND NOT ({is_deleted}), {after_truncation}, {cell})")
    }

    fn merged_row_is_deleted(&self) -> String {
        self.is_delete(&format!("M.{}", self.name(self.flag_column)))
    }

    fn merged_row_is_truncated(&self) -> String {
        let order = self.name(self.order_column);
        format!("M.{order} < COALESCE({}, 0)", self.last_truncation_in_delta())
    }
}
