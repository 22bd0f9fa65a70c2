//! The statements that bring rows into Snowflake and apply them to a table.

use piste_connector::{INSERTS, ModeSql, OpCounts, REMOVALS};
use piste_model::WriteMode;

use super::{InsertTarget, KeyRange, TableSql};
use crate::sql::list;

impl TableSql<'_> {
    /// Loads the Parquet files in a folder of the stage, and deletes them.
    pub(crate) fn copy(&self, into: &InsertTarget, folder: &str) -> String {
        let values = list(self.values_in_file(into.columns.len()));
        let table = &into.table;
        let columns = into.columns.join(", ");
        // FORCE, because names never repeat and a rolled-back load must not be remembered.
        format!(
            "COPY INTO {table} ({columns}) FROM (SELECT {values} FROM {folder}) \
             FILE_FORMAT = (TYPE = PARQUET USE_VECTORIZED_SCANNER = TRUE NULL_IF = ()) \
             ON_ERROR = ABORT_STATEMENT FORCE = TRUE PURGE = TRUE"
        )
    }

    /// A query that gives the rows of the files in a folder. Snowflake does not report a missing
    /// file, so it gives none unless there are all the `rows`.
    pub(crate) fn select_files(&self, folder: &str, width: usize, rows: usize) -> String {
        let values = self.values_in_file(width).enumerate();
        let columns = list(values.map(|(index, value)| format!("{value} AS C{index}")));
        format!("SELECT {columns} FROM {folder} QUALIFY COUNT(*) OVER () = {rows}")
    }

    /// SQL for the values of a staged file's first `width` columns.
    fn values_in_file(&self, width: usize) -> impl Iterator<Item = String> {
        let types = self.work_column_types().take(width).enumerate();
        types.map(|(index, column_type)| column_type.cast(&format!("$1:C{index}")))
    }

    /// A query that gives inline rows. Each tuple has the work table's first `width` columns.
    pub(crate) fn select_values(&self, tuples: &[String], width: usize) -> String {
        let types = self.work_column_types().take(width).enumerate();
        let columns = list(types.map(|(index, column_type)| {
            // Snowflake calls the columns of VALUES `COLUMN1`, `COLUMN2`…
            let value = column_type.cast(&format!("COLUMN{}", index + 1));
            format!("{value} AS C{index}")
        }));
        format!("SELECT {columns} FROM VALUES {}", tuples.join(", "))
    }

    /// Copies the rows of a work or scratch table into the target, other than deletes.
    pub(crate) fn insert_from(&self, source: &str) -> String {
        let columns = self.incoming_columns();
        let has_no_op = format!("S.C{} IS NULL", self.layout.op);
        let is_insert = self.layout.is(INSERTS);
        let query = format!("SELECT {columns} FROM {source} AS S WHERE {has_no_op} OR {is_insert}");
        self.insert_target().insert(&query)
    }

    /// Copies the values of unchanged cells from the target into the work table. It runs before
    /// the MERGE, which may delete the rows that hold them.
    pub(crate) fn fill_unchanged_cells(&self, work_table: &str, op_counts: &OpCounts) -> String {
        let assignment =
            |&index: &usize| format!("C{index} = {}", self.new_value(index, op_counts));
        let assignments = list(op_counts.unchanged_columns.iter().map(assignment));
        let unchanged_list = self.layout.unchanged_list;
        let target = &self.target;
        let is_pre_image = self.is_pre_image();
        format!(
            "UPDATE {work_table} AS S SET {assignments}, C{unchanged_list} = NULL \
             FROM {target} AS T WHERE {is_pre_image}"
        )
    }

    /// Applies the deletes, updates and inserts in `source`, which has one row per key, or for a
    /// history one delete per key and any number of inserts.
    /// With `key_ranges` Snowflake skips the parts of the target that the batch cannot touch.
    pub(crate) fn merge(
        &self,
        source: &str,
        key_ranges: &[KeyRange],
        op_counts: &OpCounts,
    ) -> String {
        let is_removal = self.layout.is(REMOVALS);
        let is_match = match self.table.write_mode {
            WriteMode::History => format!("{} AND {is_removal}", self.is_same_row()),
            _ => self.has_same_key(),
        };
        let mut sql = format!("MERGE INTO {} AS T USING {source} AS S ON {is_match}", self.target);
        for range in key_ranges {
            let column_type = self.column_type(range.column);
            let min = column_type.cast(&range.min);
            let max = column_type.cast(&range.max);
            sql += &format!(" AND T.{} BETWEEN {min} AND {max}", self.columns[range.column]);
        }
        if op_counts.has(REMOVALS) {
            sql += &self.when_removed(is_removal);
        }
        if op_counts.has(self.overwriting_ops()) {
            let is_update = self.overwrites();
            // Key columns are set too: a timestamp's offset can change while its key stays equal.
            let assignments = list(
                self.columns
                    .iter()
                    .enumerate()
                    .map(|(index, name)| format!("{name} = {}", self.new_value(index, op_counts))),
            );
            sql += &format!(" WHEN MATCHED AND {is_update} THEN UPDATE SET {assignments}");
        }
        if op_counts.has(INSERTS) {
            let is_insert = self.layout.insertable(op_counts);
            let columns = self.columns.join(", ");
            let values = self.incoming_columns();
            sql += &format!(
                " WHEN NOT MATCHED AND {is_insert} THEN INSERT ({columns}) VALUES ({values})"
            );
        }
        sql
    }

    /// The clauses of a MERGE that delete or retire the rows which meet the condition.
    fn when_removed(&self, is_removal: String) -> String {
        if !self.table.write_mode.retires_rows() {
            return format!(" WHEN MATCHED AND {is_removal} THEN DELETE");
        }
        let is_removed = self.and_current(is_removal);
        let retire =
            format!(" WHEN MATCHED AND {is_removed} THEN UPDATE SET {}", self.retirement());
        match self.began_at_its_end() {
            Some(began_at_its_end) => {
                format!(" WHEN MATCHED AND {began_at_its_end} THEN DELETE{retire}")
            }
            None => retire,
        }
    }
}
