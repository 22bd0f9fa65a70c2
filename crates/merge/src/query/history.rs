//! The first part of the query: it gathers every event that bears on a key with pending changes.

use piste_model::staging::{DELETE, OLD, TRUNCATE, UNCHANGED, UPDATE};
use piste_snowflake::sql::{list, literal};

use super::bounds::{HIGHEST_ORDER, LOWEST_ORDER, TRUNCATED_AT};
use super::{Cte, MergeQuery, PendingRows, Purpose, Truncation, value_columns};

impl MergeQuery<'_> {
    /// The expressions up to `HISTORY`.
    pub(super) fn history_ctes(&self, purpose: Purpose) -> Vec<Cte> {
        let delta = if self.is_written_by_apply {
            self.delta_of_apply(purpose)
        } else {
            self.delta_of_external_writer(purpose)
        };
        vec![
            Cte::new("DELTA", delta),
            Cte::new("CHANGED", self.changed()),
            Cte::new("KNOWN", self.known(purpose)),
            Cte::new("HISTORY", self.history(purpose)),
        ]
    }

    /// Selects the pending rows of an apply's table. They are never late, so they are all the rows
    /// after some order.
    fn delta_of_apply(&self, purpose: Purpose) -> String {
        let columns = self.staging_row_as_event();
        let is_valid = self.is_valid_row();
        if purpose == Purpose::View
            && let Some(pending_view) = self.deployment.pending_view()
        {
            return format!("SELECT {columns} FROM {} WHERE {is_valid}", pending_view.sql());
        }
        let staging = &self.staging_table;
        let order = self.name(self.order_column);
        let mut query = format!(
            "SELECT {columns} FROM {staging} \
             WHERE {order} BETWEEN :{LOWEST_ORDER} AND :{HIGHEST_ORDER} AND {is_valid}"
        );
        if let Some(marker) = self.deployment.staging.marker() {
            // Always true. It makes a merge fail once DDL has renamed the marker.
            query += &format!(" AND {} IS NULL", marker.sql());
        }
        query
    }

    /// Selects the pending rows of an external writer's table.
    ///
    /// A late row must not undo a delete. A soft delete is still in the merge table. A hard one is
    /// only in the staging table, so those of the pending keys are added.
    fn delta_of_external_writer(&self, purpose: Purpose) -> String {
        let columns = self.staging_row_as_event();
        let staging = &self.staging_table;
        let source = match purpose {
            Purpose::Merge(pending, _) => self.pending_source(pending),
            Purpose::View => {
                let stream = literal(&self.pending_source(PendingRows::Stream));
                format!("{staging} CHANGES (INFORMATION => APPEND_ONLY) AT (STREAM => {stream})")
            }
        };
        let pending_rows = format!("SELECT {columns} FROM {source} WHERE {}", self.is_valid_row());
        let has_every_row = matches!(purpose, Purpose::Merge(PendingRows::WholeTable, _));
        if self.has_soft_deletes || has_every_row {
            return pending_rows;
        }

        let order = self.name(self.order_column);
        let is_recent = match purpose {
            Purpose::Merge(..) => format!("S.{order} >= :{LOWEST_ORDER}"),
            Purpose::View => format!("S.{order} IS NOT NULL"),
        };
        let is_delete = self.is_delete(&self.name(self.flag_column));
        // The prefix keeps these apart from the staging table's own columns.
        let renamed = |&column: &usize| format!("{} AS PISTE_C{column}", self.name(column));
        let group = list(self.group_columns().iter().map(renamed));
        let is_in_group = self.columns_equal("S", "N.PISTE_C", self.group_columns());
        format!(
            "{pending_rows}\n  \
             UNION ALL SELECT {columns} FROM {staging} AS S \
             JOIN (SELECT DISTINCT {group} FROM {source}) AS N ON {is_in_group} \
             WHERE {is_delete} AND {is_recent}"
        )
    }

    /// The select list that turns a row of the staging table into an event.
    fn staging_row_as_event(&self) -> String {
        let is_delete = self.is_delete(&self.name(self.flag_column));
        // Then a delete's own values are ignored, and it inherits those of the row.
        let deletes_keep_values =
            self.has_soft_deletes && !self.deployment.settings.update_entire_line;

        let value = |column| {
            if deletes_keep_values && self.inherits(column) {
                format!("IFF({is_delete}, NULL, {})", self.name(column))
            } else {
                self.name(column)
            }
        };
        let old_key =
            |column| self.companion_name(column, OLD).unwrap_or_else(|| self.name(column));
        let is_unchanged = |column| {
            let was_left_out = match self.companion_name(column, UNCHANGED) {
                Some(companion) => format!("COALESCE({companion}, FALSE)"),
                None => "FALSE".to_owned(),
            };
            if deletes_keep_values {
                format!("({is_delete} OR {was_left_out})")
            } else {
                was_left_out
            }
        };
        let rest = format!("{is_delete} AS GONE, {} AS MOVED, 1 AS FRESH", self.changes_key());
        self.event_columns(value, old_key, is_unchanged, &rest)
    }

    /// A condition that a staging row is an update that changes the key.
    fn changes_key(&self) -> String {
        if !self.is_written_by_apply {
            return "FALSE".to_owned();
        }
        let mut differences = Vec::new();
        for &column in &self.key_columns {
            if let Some(old_value) = self.companion_name(column, OLD) {
                differences.push(format!("{} IS DISTINCT FROM {old_value}", self.name(column)));
            }
        }
        let flag = self.name(self.flag_column);
        format!("({flag} = '{UPDATE}' AND ({}))", differences.join(" OR "))
    }

    /// Selects the changes of single rows: `DELTA` without its truncations, and with a delete of
    /// the old key for each update that changes a key.
    fn changed(&self) -> String {
        if !self.is_written_by_apply {
            return "SELECT * FROM DELTA".to_owned();
        }
        let flag = self.flag_column;
        let delete_of_old_key = self.implied_delete('O', &format!("C{}", self.order_column));
        format!(
            "SELECT * FROM DELTA WHERE C{flag} <> '{TRUNCATE}'\n  \
             UNION ALL SELECT {delete_of_old_key} FROM DELTA WHERE DELTA.MOVED"
        )
    }

    /// Selects `CHANGED`, and the merge table's rows that a change or a truncation affects. The
    /// view reads the whole merge table anyway, and applies a truncation to the other rows then.
    fn known(&self, purpose: Purpose) -> String {
        let merge_table = &self.merge_table;
        let merged_row = self.merged_row_as_event();
        let group = value_columns(self.group_columns());
        let is_in_group = self.columns_equal("M", "N.C", self.group_columns());
        let mut query = format!(
            "SELECT * FROM CHANGED\n  \
             UNION ALL SELECT {merged_row} FROM {merge_table} AS M \
             JOIN (SELECT DISTINCT {group} FROM CHANGED) AS N ON {is_in_group}"
        );
        if purpose != Purpose::View
            && let Some(is_in_range) = self.merged_row_is_in_key_range()
        {
            query += &format!(" WHERE {is_in_range}");
        }
        if let Purpose::Merge(_, Truncation::Present) = purpose {
            let order = self.name(self.order_column);
            query += &format!(
                "\n  UNION ALL SELECT {merged_row} FROM {merge_table} AS M \
                 WHERE M.{order} < :{TRUNCATED_AT}"
            );
        }
        query
    }

    /// The select list that turns a row of the merge table `M` into an event.
    fn merged_row_as_event(&self) -> String {
        let value = |column| format!("M.{}", self.name(column));
        let is_unchanged = |_| "FALSE".to_owned();
        let is_delete = self.is_delete(&value(self.flag_column));
        let rest = format!("{is_delete} AS GONE, FALSE AS MOVED, 0 AS FRESH");
        self.event_columns(value, value, is_unchanged, &rest)
    }

    /// Selects `KNOWN`, and a delete for each row from before the last truncation. Of events that
    /// are alike in key, order and `GONE` it keeps one.
    fn history(&self, purpose: Purpose) -> String {
        let order = self.order_column;
        let key = value_columns(&self.key_columns);
        let mut events = "SELECT * FROM KNOWN".to_owned();
        if let Some(truncation) = self.last_truncation(purpose) {
            let delete = self.implied_delete('C', &truncation);
            // A row that was deleted before the truncation keeps the time of its own delete.
            events += &format!(
                " UNION ALL SELECT {delete} FROM (SELECT * FROM KNOWN WHERE C{order} < {truncation} \
                 QUALIFY ROW_NUMBER() OVER (PARTITION BY {key} ORDER BY C{order} DESC, GONE) = 1) \
                 AS NEWEST WHERE NOT NEWEST.GONE"
            );
        }
        let tie_breakers = self.tie_breakers();
        format!(
            "SELECT * FROM ({events}) AS E QUALIFY ROW_NUMBER() \
             OVER (PARTITION BY {key}, C{order}, GONE ORDER BY {tie_breakers}) = 1"
        )
    }

    /// The sort order that picks one of two events with the same key and order. In an external
    /// writer's table the greater values win, so that it does not matter which row came first.
    fn tie_breakers(&self) -> String {
        let mut terms = Vec::new();
        if !self.is_written_by_apply {
            for column in self.all_columns() {
                if !self.key_columns.contains(&column) && self.is_comparable(column) {
                    terms.push(format!("C{column} DESC NULLS LAST"));
                }
            }
        }
        terms.push("FRESH".to_owned());
        list(terms)
    }

    /// SQL for the order of the last pending truncation. `None` if there cannot be one.
    fn last_truncation(&self, purpose: Purpose) -> Option<String> {
        match purpose {
            Purpose::Merge(_, Truncation::Present) => Some(format!(":{TRUNCATED_AT}")),
            Purpose::View if self.is_written_by_apply => Some(self.last_truncation_in_delta()),
            Purpose::Merge(_, Truncation::Absent) | Purpose::View => None,
        }
    }

    /// A subquery for the order of the last truncation in `DELTA`. It is NULL if there is none.
    pub(super) fn last_truncation_in_delta(&self) -> String {
        let order = self.order_column;
        let flag = self.flag_column;
        format!("(SELECT MAX(C{order}) FROM DELTA WHERE C{flag} = '{TRUNCATE}')")
    }

    /// The select list of a delete that no row of an apply's table spells out. It inherits the
    /// row's values. It deletes the key in an event's `C` or `O` columns, as `key_prefix` says.
    fn implied_delete(&self, key_prefix: char, order: &str) -> String {
        let value = |column| {
            if self.key_columns.contains(&column) {
                format!("{key_prefix}{column}")
            } else if column == self.order_column {
                order.to_owned()
            } else if column == self.flag_column {
                literal(DELETE)
            } else {
                "NULL".to_owned()
            }
        };
        let old_key = |column| format!("O{column}");
        let is_unchanged = |_| "TRUE".to_owned();
        self.event_columns(value, old_key, is_unchanged, "TRUE AS GONE, FALSE AS MOVED, 1 AS FRESH")
    }
}
