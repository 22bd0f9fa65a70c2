//! The bounds within which a MERGE reads the staging table and the merge table.
//!
//! Snowflake skips a table's partitions by a constant, and never by a subquery. So the script of a
//! merge first puts the bounds in variables, and the MERGE names those.

use piste_model::staging::{OLD, TRUNCATE};
use piste_snowflake::ColumnType;
use piste_snowflake::sql::all_of;

use super::{MergeQuery, PendingRows};

/// The variables for the order of the first and last row to merge.
pub(super) const LOWEST_ORDER: &str = "lowest_order";
pub(crate) const HIGHEST_ORDER: &str = "highest_order";
/// The variable for the order of the last truncation among those rows. NULL if there is none.
pub(crate) const TRUNCATED_AT: &str = "truncated_at";

/// A variable of the script that holds a bound.
pub(crate) struct Bound {
    pub(crate) variable: String,
    pub(crate) data_type: String,
    /// The aggregate over the rows to merge that gives its value.
    pub(crate) aggregate: String,
}

impl MergeQuery<'_> {
    /// The bound at which the rows to merge begin, as an aggregate over the pending rows.
    pub(crate) fn lowest_order(&self) -> Bound {
        let order = self.name(self.order_column);
        self.bound(LOWEST_ORDER, self.order_column, format!("MIN({order})"))
    }

    /// The other bounds, as aggregates over [`Self::rows_to_merge`].
    pub(crate) fn further_bounds(&self) -> Vec<Bound> {
        let mut bounds = Vec::new();
        if self.is_written_by_apply {
            let order = self.name(self.order_column);
            let flag = self.name(self.flag_column);
            let last_truncation = format!("MAX(IFF({flag} = '{TRUNCATE}', {order}, NULL))");
            bounds.push(self.bound(HIGHEST_ORDER, self.order_column, format!("MAX({order})")));
            bounds.push(self.bound(TRUNCATED_AT, self.order_column, last_truncation));
        }
        for column in self.ranged_columns() {
            let key = self.name(column);
            let (lowest, highest) = match self.companion_name(column, OLD) {
                Some(old_key) => {
                    // LEAST and GREATEST give NULL if either value is NULL.
                    let both = format!("COALESCE({key}, {old_key}), COALESCE({old_key}, {key})");
                    (format!("MIN(LEAST({both}))"), format!("MAX(GREATEST({both}))"))
                }
                None => (format!("MIN({key})"), format!("MAX({key})")),
            };
            bounds.push(self.bound(&format!("lowest_key_{column}"), column, lowest));
            bounds.push(self.bound(&format!("highest_key_{column}"), column, highest));
        }
        bounds
    }

    /// What to select from to get the rows to merge, once [`Self::lowest_order`] is known.
    ///
    /// Of an apply's table that is every row from there on, also if the stream lacks it. A merge
    /// that has waited for another one then cannot take the merge table back to an earlier state.
    pub(crate) fn rows_to_merge(&self, pending: PendingRows) -> String {
        if !self.is_written_by_apply {
            return self.pending_source(pending);
        }
        let order = self.name(self.order_column);
        format!("{} WHERE {order} >= :{LOWEST_ORDER}", self.staging_table)
    }

    /// [`Self::is_in_key_range`] for a row of the merge table `M`.
    pub(super) fn merged_row_is_in_key_range(&self) -> Option<String> {
        self.is_in_key_range(|column| format!("M.{}", self.name(column)))
    }

    /// A condition that a row's key is in the range of the rows to merge. `name` gives the SQL for
    /// a column of the row. `None` if no column of the key has a range.
    pub(super) fn is_in_key_range(&self, name: impl Fn(usize) -> String) -> Option<String> {
        let mut conditions = Vec::new();
        for column in self.ranged_columns() {
            let key = name(column);
            conditions.push(format!(
                "({key} BETWEEN :lowest_key_{column} AND :highest_key_{column} OR {key} IS NULL)"
            ));
        }
        (!conditions.is_empty()).then(|| all_of(conditions))
    }

    /// The columns whose range bounds the merge table. A variable must hold their values exactly,
    /// and compare them as the column does.
    fn ranged_columns(&self) -> Vec<usize> {
        use ColumnType::{Date, Number, TimestampNtz, Varchar};
        let mut columns = self.group_columns().to_vec();
        columns.retain(|&column| {
            let field = &self.fields[column];
            let column_type = ColumnType::parse(&field.data_type);
            let has_plain_order =
                matches!(column_type, Some(Number { .. } | Date | TimestampNtz(_) | Varchar(_)));
            has_plain_order && field.collation.is_none()
        });
        columns
    }

    /// A bound with the type of a column.
    fn bound(&self, variable: &str, column: usize, aggregate: String) -> Bound {
        let data_type = self.fields[column].data_type.clone();
        Bound { variable: variable.to_owned(), data_type, aggregate }
    }
}
