//! Builds the statements that write one table. No I/O.
//!
//! Incoming rows are aliased `S`, and the target's rows `T`.

use piste_connector::{
    Action, INSERTS, ModeSql, OpCounts, REMOVALS, Stamps, TableBinding, UPDATES, WorkTableLayout,
};
use piste_model::{Destination, LoadOption, LogicalType, WriteMode};
use piste_netchange::NetOp;

use super::table_sql::{TableSql, not_distinct};
use super::types;
use crate::sql::list;

/// The field of [`piste_connector::RowCounts`] that a row count belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) enum CountKind {
    Written,
    Deleted,
    PreImageKeys,
}

/// Statements for one round trip.
#[derive(Default)]
pub(super) struct Script {
    pub(super) statements: Vec<String>,
    /// The result has one row, with one number, for each of these.
    pub(super) count_kinds: Vec<CountKind>,
}

impl Script {
    fn push(&mut self, statement: String) {
        self.statements.push(statement);
    }

    /// Adds a statement, and has the number of rows that it touches returned.
    fn push_counted(&mut self, statement: String, kind: CountKind) {
        self.push(statement);
        self.push_count_query("SELECT @@ROWCOUNT".to_owned(), kind);
    }

    fn push_count_query(&mut self, query: String, kind: CountKind) {
        self.push(query);
        self.count_kinds.push(kind);
    }
}

/// The statements for an action. `scratch` is the quoted name of the table's scratch table.
pub(super) fn script(binding: &TableBinding, action: &Action, scratch: &str) -> Script {
    let mut sql = TableSql::new(binding);
    if let Action::Publish(_) | Action::Reconcile(..) = action {
        sql = sql.reading_scratch(scratch);
    }
    let mut builder = ScriptBuilder { sql: &sql, script: Script::default() };
    match action {
        Action::Empty(Destination::Table) => builder.delete_all(),
        Action::Empty(Destination::Scratch) => builder.truncate(scratch),
        Action::Append(Destination::Table, _) => builder.insert_all(),
        Action::Append(Destination::Scratch, _) => builder.append_to_scratch(scratch),
        Action::Publish(option) => builder.publish(*option, scratch),
        Action::Change(batch) => builder.change(&batch.op_counts),
        Action::RetireAll(stamps) => builder.script.statements.extend(sql.retire_all(stamps)),
        Action::Reconcile(option, stamps) => builder.reconcile(*option, stamps, scratch),
        // Its tables keep their keys, by which their rows are stored.
        Action::DropKey | Action::BuildKey => {}
        Action::FlagCurrent => builder.script.statements.extend(sql.flag_current()),
        Action::Fill(column, text) => builder.script.push(sql.fill(*column, text.as_deref())),
    }
    builder.script
}

/// Each method adds to the script the statements that do what it says.
struct ScriptBuilder<'a> {
    sql: &'a TableSql<'a>,
    script: Script,
}

impl ScriptBuilder<'_> {
    /// TRUNCATE would lock readers out, and reset the identity.
    fn delete_all(&mut self) {
        let of_all = || format!("DELETE FROM {}", self.sql.target);
        self.script.push(self.sql.delete_shard().unwrap_or_else(of_all));
    }

    fn truncate(&mut self, table: &str) {
        self.script.push(format!("TRUNCATE TABLE {table}"));
    }

    fn append_to_scratch(&mut self, scratch: &str) {
        let TableSql { binding, incoming_rows, incoming_values, .. } = self.sql;
        let names = list(binding.writable_columns().map(|index| format!("C{index}")));
        let values = list(binding.writable_columns().map(|index| &incoming_values[index]));
        let insert =
            format!("INSERT INTO {scratch} ({names}) SELECT {values} FROM {incoming_rows}");
        self.script.push_counted(insert, CountKind::Written);
    }

    /// Moves the scratch table's rows into the table, and drops it.
    fn publish(&mut self, option: LoadOption, scratch: &str) {
        let sql = self.sql;
        if option.replaces_rows() {
            self.delete_all();
        }
        if option.replaces_rows() || sql.table.is_keyless() {
            self.insert_all();
        } else {
            let (_, op_counts) = sql.layout.upserts(scratch);
            self.change(&op_counts);
        }
        self.script.push(format!("DROP TABLE {scratch}"));
    }

    fn reconcile(&mut self, option: LoadOption, stamps: &Stamps, scratch: &str) {
        let statements = self.sql.reconcile(&self.sql.incoming_rows, option, stamps);
        self.script.statements.extend(statements);
        self.script.push(format!("DROP TABLE {scratch}"));
    }

    /// Carries out each incoming row's operation: deletes, then updates, then inserts.
    ///
    /// A unique index is checked after each statement, so rows may swap values within the one
    /// UPDATE.
    fn change(&mut self, op_counts: &OpCounts) {
        let updated_identity = self.updated_identity(op_counts);
        let reinserts_unchanged_cells =
            updated_identity.is_some() && !op_counts.unchanged_columns.is_empty();
        if op_counts.has_key_changes || reinserts_unchanged_cells {
            self.resolve_unchanged_cells(op_counts);
        }
        if op_counts.has(REMOVALS) {
            if self.sql.table.is_keyless() {
                self.delete_by_values();
            } else {
                self.remove_by_key();
            }
        }
        if let Some(identity) = updated_identity {
            self.delete_where_identity_changes(identity, op_counts);
        }
        if op_counts.has(self.sql.overwriting_ops()) {
            self.update(op_counts);
        }
        if op_counts.has(INSERTS) || updated_identity.is_some() {
            self.insert_missing(op_counts);
        }
    }

    /// The identity column that these rows may update, if any: one that is not part of the key.
    fn updated_identity(&self, op_counts: &OpCounts) -> Option<usize> {
        if !op_counts.has(UPDATES) {
            return None;
        }
        let TableSql { binding, table, .. } = self.sql;
        binding
            .writable_columns()
            .find(|index| binding.columns[*index].identity && !table.key.contains(index))
    }

    /// Copies unchanged cells into the work table, before a row that holds them can be deleted.
    fn resolve_unchanged_cells(&mut self, op_counts: &OpCounts) {
        let sql = self.sql;
        let joined = sql.join_on(&sql.is_pre_image());
        for &index in &op_counts.unchanged_columns {
            let part = sql.work_table.alias(index);
            let transfer_type = types::transfer_type(sql.table.columns[index].logical);
            let value = format!("CAST({} AS {transfer_type})", sql.target_value(index));
            let is_unchanged = sql.is_unchanged(index);
            self.script.push(format!(
                "UPDATE {part} SET C{index} = {value} {joined} WHERE {is_unchanged}"
            ));
        }
        let mark_resolved = format!("UPDATE S SET C{} = NULL {joined}", sql.layout.unchanged_list);
        self.script.push_counted(mark_resolved, CountKind::PreImageKeys);
    }

    /// Deletes or retires the rows that the incoming ones remove.
    fn remove_by_key(&mut self) {
        let sql = self.sql;
        let rows = format!("{} WHERE {}", sql.join_on(&sql.is_same_row()), sql.layout.is(REMOVALS));
        if !sql.table.write_mode.retires_rows() {
            return self.script.push_counted(format!("DELETE T {rows}"), CountKind::Deleted);
        }
        if let Some(began_at_its_end) = sql.began_at_its_end() {
            let delete = format!("DELETE T {rows} AND {began_at_its_end}");
            self.script.push_counted(delete, CountKind::Deleted);
        }
        let retire = format!("UPDATE T SET {} {rows}", sql.retirement());
        self.script.push_counted(retire, CountKind::Deleted);
    }

    /// Deletes from a keyless table as many copies of each row as the incoming rows remove.
    fn delete_by_values(&mut self) {
        let sql = self.sql;
        let TableSql { target, incoming_rows, .. } = sql;
        let is_removal = sql.layout.is(REMOVALS);
        let target_terms = sql.whole_target_row();
        let incoming_terms = sql.whole_incoming_row();
        let with_aliases = |terms: &[String]| {
            list(terms.iter().enumerate().map(|(number, term)| format!("{term} AS K{number}")))
        };
        let aliases_in = |table: &str| -> Vec<String> {
            (0..target_terms.len()).map(|number| format!("{table}.K{number}")).collect()
        };
        let numbered_copies = format!(
            "SELECT {}, ROW_NUMBER() OVER (PARTITION BY {} ORDER BY (SELECT 1)) AS twin \
             FROM {target} AS T \
             WHERE EXISTS (SELECT 1 FROM {incoming_rows} WHERE {is_removal} AND {})",
            with_aliases(&target_terms),
            list(&target_terms),
            sql.is_same_row()
        );
        let removal_counts = format!(
            "SELECT {0}, COUNT(*) AS twins \
             FROM (SELECT {1} FROM {incoming_rows} WHERE {is_removal}) AS R GROUP BY {0}",
            list(aliases_in("R")),
            with_aliases(&incoming_terms),
        );
        let delete = format!(
            "DELETE X FROM ({numbered_copies}) AS X JOIN ({removal_counts}) AS D ON {} \
             WHERE X.twin <= D.twins",
            not_distinct(&aliases_in("X"), &aliases_in("D"))
        );
        self.script.push_counted(delete, CountKind::Deleted);
    }

    /// Deletes the rows that get a new identity value, and turns their updates into upserts.
    ///
    /// An identity cannot be updated, so such a row is inserted anew.
    fn delete_where_identity_changes(&mut self, identity: usize, op_counts: &OpCounts) {
        let sql = self.sql;
        let changed_rows = format!(
            "{} WHERE {} AND {} <> {}",
            sql.join_on(&sql.is_same_row()),
            sql.layout.is(UPDATES),
            sql.target_value(identity),
            sql.incoming_values[identity]
        );
        if op_counts.has(&[NetOp::Update]) {
            let flag = sql.layout.op;
            let upsert = WorkTableLayout::letter(NetOp::Upsert);
            self.script.push(format!("UPDATE S SET C{flag} = '{upsert}' {changed_rows}"));
        }
        self.script.push(format!("DELETE T {changed_rows}"));
    }

    /// Updates the rows that exist. If there is no column to set, it only counts them.
    fn update(&mut self, op_counts: &OpCounts) {
        let sql = self.sql;
        let mut assignments = Vec::new();
        for index in sql.binding.writable_columns() {
            // An offset can change while the key stays equal.
            let has_offset =
                matches!(sql.table.columns[index].logical, LogicalType::TimestampOffset { .. });
            let may_change = !sql.table.key.contains(&index) || has_offset;
            if may_change && !sql.binding.columns[index].identity {
                let value = sql.new_value(index, op_counts);
                assignments.push(format!("{} = {value}", sql.column_name(index)));
            }
        }
        let rows = format!("{} WHERE {}", sql.join_on(&sql.has_same_key()), sql.overwrites());
        if assignments.is_empty() {
            self.script.push_count_query(format!("SELECT COUNT(*) {rows}"), CountKind::Written);
        } else {
            let update = format!("UPDATE T SET {} {rows}", list(assignments));
            self.script.push_counted(update, CountKind::Written);
        }
    }

    /// Inserts the rows that ask for it, except those whose key the table has.
    fn insert_missing(&mut self, op_counts: &OpCounts) {
        let sql = self.sql;
        let mut condition = sql.layout.insertable(op_counts);
        if !sql.table.is_keyless() && sql.table.write_mode != WriteMode::History {
            let existing =
                format!("SELECT 1 FROM {} AS T WHERE {}", sql.target, sql.has_same_key());
            condition.push_str(&format!(" AND NOT EXISTS ({existing})"));
        }
        self.insert_where(&condition);
    }

    fn insert_all(&mut self) {
        self.insert_where("1 = 1");
    }

    fn insert_where(&mut self, condition: &str) {
        let TableSql { binding, incoming_rows, incoming_values, .. } = self.sql;
        let values = list(binding.writable_columns().map(|index| &incoming_values[index]));
        let query = format!("SELECT {values} FROM {incoming_rows} WHERE {condition}");
        for statement in self.sql.insert_rows(&query) {
            if statement.starts_with("INSERT") {
                self.script.push_counted(statement, CountKind::Written);
            } else {
                self.script.push(statement);
            }
        }
    }
}
