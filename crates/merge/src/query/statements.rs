//! The last part of the query, and the statements that change tables: the MERGE and the cleanup.

use piste_snowflake::sql::{identifier, list};

use super::{
    Cte, INSERTED_AT, MergeQuery, PendingRows, Purpose, Truncation, UPDATED_AT, value_columns,
};

impl MergeQuery<'_> {
    /// The MERGE that brings the merge table up to date. It leaves alone a row that would stay as
    /// it is.
    pub(crate) fn merge(&self, pending: PendingRows, truncation: Truncation) -> String {
        let mut names = Vec::new();
        let mut values = Vec::new();
        for column in self.all_columns() {
            names.push(self.name(column));
            values.push(format!("R.C{column}"));
        }
        let mut assignments: Vec<_> =
            names.iter().zip(&values).map(|(name, value)| format!("{name} = {value}")).collect();
        if self.deployment.has_timestamps {
            assignments.push(format!("{} = SYSDATE()", identifier(UPDATED_AT)));
            for timestamp in [UPDATED_AT, INSERTED_AT] {
                names.push(identifier(timestamp));
                values.push("SYSDATE()".to_owned());
            }
        }
        let names = list(names);
        let values = list(values);
        let assignments = list(assignments);

        let mut compared = self.all_columns();
        compared.retain(|&column| column == self.order_column || self.is_comparable(column));
        let is_same_row = self.columns_equal("M", "R.C", &compared);
        let mut is_match = self.columns_equal("M", "R.C", &self.key_columns);
        let mut outcome = "SELECT * FROM OUTCOME".to_owned();
        // A truncation reaches every key.
        if truncation == Truncation::Absent
            && let Some(merged_is_in_range) = self.merged_row_is_in_key_range()
            && let Some(is_in_range) = self.is_in_key_range(|column| format!("C{column}"))
        {
            is_match += &format!(" AND {merged_is_in_range}");
            // A row that has arrived since the bounds were found would match none, and be doubled.
            // It stays in the stream for the next merge.
            outcome += &format!(" WHERE {is_in_range}");
        }
        let merge_table = &self.merge_table;
        let with_outcome = self.with_outcome(Purpose::Merge(pending, truncation));
        format!(
            "MERGE INTO {merge_table} AS M USING ({with_outcome}\n\
             {outcome}) AS R ON {is_match}\n\
             WHEN MATCHED AND R.REMOVED THEN DELETE\n\
             WHEN MATCHED AND NOT ({is_same_row}) THEN UPDATE SET {assignments}\n\
             WHEN NOT MATCHED AND NOT R.REMOVED THEN INSERT ({names}) VALUES ({values})"
        )
    }

    /// Deletes the staging rows for which `is_expired` is true, as far as no later merge can need
    /// them. It must not read the stream, since that would consume the stream's rows.
    pub(crate) fn clean_up(&self, is_expired: &str) -> String {
        let staging = &self.staging_table;
        let may_go = format!("{is_expired} AND {}", self.is_valid_row());
        if self.is_written_by_apply {
            // An apply's rows are never late, so all before some order can go.
            return format!("DELETE FROM {staging} WHERE {may_go}");
        }
        // An external writer's deletes stay, so that a late row does not undo them. Another row
        // goes only if the merge table or a delete has got as far in its group.
        let order = self.name(self.order_column);
        let is_delete = self.is_delete(&self.name(self.flag_column));
        let newest = self.newest_order_by_group(&is_delete);
        let is_in_group = self.columns_equal("S", "N.PISTE_C", self.group_columns());
        format!(
            "DELETE FROM {staging} AS S USING ({newest}) AS N \
             WHERE {is_in_group} AND S.{order} <= N.PISTE_NEWEST AND {may_go} AND NOT ({is_delete})"
        )
    }

    /// What to select to count the rows that [`Self::clean_up`] may delete.
    pub(crate) fn count_expired_rows(&self, is_expired: &str) -> String {
        let staging = &self.staging_table;
        let mut may_go = format!("{is_expired} AND {}", self.is_valid_row());
        if !self.is_written_by_apply {
            may_go += &format!(" AND NOT ({})", self.is_delete(&self.name(self.flag_column)));
        }
        format!("COUNT(*) FROM {staging} WHERE {may_go}")
    }

    /// What to select to count the merged rows that are older than all of the staging table's.
    pub(crate) fn count_rows_older_than_staging(&self) -> String {
        let order = self.name(self.order_column);
        let oldest_staged = format!("(SELECT MIN({order}) FROM {})", self.staging_table);
        let merge_table = &self.merge_table;
        format!("COUNT(*) FROM {merge_table} WHERE COALESCE({order} < {oldest_staged}, TRUE)")
    }

    /// Selects each group's highest order among the merged rows and the staging table's deletes.
    /// Its columns start with `PISTE_`, to keep them apart from the staging table's own.
    fn newest_order_by_group(&self, is_delete: &str) -> String {
        let order = self.order_column;
        let group = self.group_columns();
        let numbered = |&column: &usize| format!("{} AS C{column}", self.name(column));
        let columns = list(group.iter().chain([&order]).map(numbered));
        let renamed = list(group.iter().map(|column| format!("C{column} AS PISTE_C{column}")));
        let grouped = value_columns(group);
        let merge_table = &self.merge_table;
        let staging = &self.staging_table;
        format!(
            "SELECT {renamed}, MAX(C{order}) AS PISTE_NEWEST \
             FROM (SELECT {columns} FROM {merge_table} \
             UNION ALL SELECT {columns} FROM {staging} WHERE {is_delete}) AS A GROUP BY {grouped}"
        )
    }

    /// The WITH clause that defines `OUTCOME` and all that it needs.
    pub(super) fn with_outcome(&self, purpose: Purpose) -> String {
        let mut ctes = self.history_ctes(purpose);
        let has_inheritance = !self.inheriting_columns.is_empty();
        if has_inheritance {
            ctes.extend(self.inheritance_ctes());
            ctes.push(self.outcome("WALK", "STEPS DESC"));
        } else {
            // In a tie a delete wins.
            let newest_first = format!("C{} DESC, GONE DESC", self.order_column);
            ctes.push(self.outcome("HISTORY", &newest_first));
        }
        let definitions: Vec<_> =
            ctes.iter().map(|cte| format!("{} AS ({})", cte.name, cte.query)).collect();
        let is_recursive = has_inheritance && self.is_written_by_apply;
        let keyword = if is_recursive { "WITH RECURSIVE" } else { "WITH" };
        format!("{keyword} {}", definitions.join(",\n"))
    }

    /// Defines `OUTCOME`: for each key the row of `source` that is first in `sort_order`, and
    /// whether that is `REMOVED` from the merge table.
    fn outcome(&self, source: &str, sort_order: &str) -> Cte {
        let values = value_columns(&self.all_columns());
        let key = value_columns(&self.key_columns);
        let final_rows = format!(
            "SELECT {values}, GONE FROM {source} \
             QUALIFY ROW_NUMBER() OVER (PARTITION BY {key} ORDER BY {sort_order}) = 1"
        );
        let mut is_removed = if self.has_soft_deletes { "FALSE" } else { "GONE" }.to_owned();
        if !self.cluster_columns.is_empty() {
            // The newest write of a cluster replaces it whole, so the rows that it left out go.
            let order = self.order_column;
            let cluster = value_columns(&self.cluster_columns);
            is_removed += &format!(" OR C{order} < MAX(C{order}) OVER (PARTITION BY {cluster})");
        }
        let query =
            format!("SELECT {values}, GONE, ({is_removed}) AS REMOVED FROM ({final_rows}) AS L");
        Cte::new("OUTCOME", query)
    }
}
