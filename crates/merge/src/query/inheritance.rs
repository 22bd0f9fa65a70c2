//! The middle part of the query: it fills each unchanged cell from the row's earlier events.
//!
//! A key's history starts anew where an update moves a row to it. Each such stretch is a `LIFE`,
//! and `CAME` is the order of the update that began it. A cell that no event of its life gives is
//! looked up under the row's old key, in the delete that the same update implies there.

use piste_snowflake::sql::{all_of, list};

use super::{Cte, MergeQuery, value_columns};

impl MergeQuery<'_> {
    /// The expressions `FOLDED` and `WALK`.
    pub(super) fn inheritance_ctes(&self) -> [Cte; 2] {
        let values = self.all_columns().into_iter().map(|column| format!("C{column}"));
        let old_key = self.key_columns.iter().map(|column| format!("O{column}"));
        let unchanged = self.inheriting_columns.iter().map(|column| format!("U{column}"));
        let columns = list(values.chain(old_key).chain(unchanged));
        let walk_name = format!("WALK ({columns}, GONE, CAME, STEPS)");
        [Cte::new("FOLDED", self.folded()), Cte::new(&walk_name, self.walk())]
    }

    /// Selects `HISTORY` with each unchanged cell set to the last value that its life has given.
    /// Afterwards `U` is true only where there was none, and `O` is the key from before the life.
    fn folded(&self) -> String {
        let order = self.order_column;
        let key = value_columns(&self.key_columns);
        let so_far =
            format!("ORDER BY C{order}, GONE ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW");
        let with_lives = format!(
            "SELECT *, SUM(IFF(MOVED, 1, 0)) OVER (PARTITION BY {key} {so_far}) AS LIFE \
             FROM HISTORY"
        );
        let over_life = format!("OVER (PARTITION BY {key}, LIFE {so_far})");

        let last_given = |column, expression: String| {
            format!("LAST_VALUE(IFF(H.U{column}, NULL, {expression})) IGNORE NULLS {over_life}")
        };
        // IGNORE NULLS would also skip a NULL that was given, so that is asked for separately.
        // The answer is itself NULL if no event has given the cell.
        let last_given_is_null = |column| last_given(column, format!("H.C{column} IS NULL"));
        let value = |column| {
            if self.inherits(column) {
                let last_value = last_given(column, format!("H.C{column}"));
                format!("IFF({}, NULL, {last_value})", last_given_is_null(column))
            } else {
                format!("H.C{column}")
            }
        };
        let old_key = |column| format!("FIRST_VALUE(H.O{column}) {over_life}");
        let is_unchanged = |column| format!("{} IS NULL", last_given_is_null(column));
        let rest = format!(
            "GONE, FIRST_VALUE(IFF(H.MOVED, H.C{order}, NULL)) {over_life} AS CAME, \
             ROW_NUMBER() OVER (PARTITION BY {key} ORDER BY C{order} DESC, GONE DESC) = 1 AS NEWEST"
        );
        let columns = self.event_columns(value, old_key, is_unchanged, &rest);
        format!("SELECT {columns} FROM ({with_lives}) AS H")
    }

    /// Selects each key's newest event, and again after each step back to a former key. The row
    /// with the most `STEPS` has the most cells filled.
    fn walk(&self) -> String {
        let columns = self.event_columns(
            |column| format!("C{column}"),
            |column| format!("O{column}"),
            |column| format!("U{column}"),
            "GONE, CAME, 0 AS STEPS",
        );
        let mut query = format!("SELECT {columns} FROM FOLDED WHERE NEWEST");
        if self.is_written_by_apply {
            query += &format!("\n  UNION ALL {}", self.step_to_former_key());
        }
        query
    }

    /// The recursive part of `WALK`: fills the unchanged cells of `W` from `P`, which is the delete
    /// of the row's former key.
    fn step_to_former_key(&self) -> String {
        let value = |column| {
            if self.inherits(column) {
                format!("IFF(W.U{column}, P.C{column}, W.C{column})")
            } else {
                format!("W.C{column}")
            }
        };
        let old_key = |column| format!("P.O{column}");
        let is_unchanged = |column| format!("W.U{column} AND P.U{column}");
        let columns =
            self.event_columns(value, old_key, is_unchanged, "W.GONE, P.CAME, W.STEPS + 1");

        let order = self.order_column;
        let has_former_key = all_of(
            self.key_columns.iter().map(|key| format!("P.C{key} IS NOT DISTINCT FROM W.O{key}")),
        );
        let unchanged: Vec<_> =
            self.inheriting_columns.iter().map(|column| format!("W.U{column}")).collect();
        let has_unchanged_cell = unchanged.join(" OR ");
        format!(
            "SELECT {columns} FROM WALK AS W JOIN FOLDED AS P \
             ON {has_former_key} AND P.C{order} = W.CAME AND P.GONE WHERE {has_unchanged_cell}"
        )
    }
}
