//! Builds the statements that write one table. No I/O.
//!
//! Incoming rows are aliased `S`, and the target's rows `T`. A `source` is what `S` is selected
//! from: a table's name, or a query in parentheses.

use piste_connector::{
    Action, INSERTS, ModeSql, OpCounts, REMOVALS, Stamps, TableBinding, WriteBatch,
};
use piste_model::{Destination, LoadOption, Result, WriteMode};
use piste_netchange::NetOp;

use super::incoming::{InsertTarget, incoming_values};
use super::script::{CountKind, Script};
use super::table_sql::TableSql;
use crate::copy::Picks;
use crate::sql::{self, list};

/// With fewer, a further round trip costs more than it saves.
const MIN_DIRECT_INSERTS: usize = 500;
/// Every new reader of a table queues behind a wait for the lock that building its key needs.
const KEY_LOCK_TIMEOUT: &str = "1s";
const KEY_IS_DOUBLED: &str = "its key cannot be built, as another session has added rows to it during \
     its load. Reload the table";

/// The statements for an action. `scratch` is the name of the table's scratch table.
pub(super) fn script(binding: &TableBinding, action: &Action, scratch: &str) -> Result<Script> {
    let mut builder = ScriptBuilder {
        sql: &TableSql::new(binding),
        written: binding.writable_columns().collect(),
        script: Script::default(),
    };
    match action {
        Action::Empty(Destination::Table) => builder.delete_all(),
        Action::Empty(Destination::Scratch) => builder.truncate(scratch),
        Action::Append(Destination::Table, batch) => builder.append_to_table(batch),
        Action::Append(Destination::Scratch, batch) => builder.append_to_scratch(batch, scratch),
        Action::Publish(option) => builder.publish(*option, scratch),
        Action::Change(batch) => builder.change(batch)?,
        Action::RetireAll(stamps) => {
            for statement in builder.sql.retire_all(stamps) {
                builder.script.push(statement);
            }
        }
        Action::Reconcile(option, stamps) => builder.reconcile(*option, stamps, scratch),
        Action::DropKey => builder.drop_key(),
        Action::BuildKey => builder.build_key(),
        Action::FlagCurrent => {
            for statement in builder.sql.flag_current() {
                builder.script.push(statement);
            }
        }
        Action::Fill(column, text) => {
            builder.script.push(builder.sql.fill(*column, text.as_deref()))
        }
    }
    Ok(builder.script)
}

/// These columns of the table itself, as what rows are appended to.
fn table_columns<'a>(sql: &'a TableSql<'_>, columns: &'a [usize]) -> InsertTarget<'a> {
    let column_names = list(columns.iter().map(|&index| sql.column_name(index)));
    InsertTarget { quoted_table: &sql.target, column_names, batch_columns: columns }
}

/// Each method that takes `&mut self` adds to the script the statements that do what it says.
struct ScriptBuilder<'a> {
    sql: &'a TableSql<'a>,
    /// The indices of the columns that are written.
    written: Vec<usize>,
    script: Script,
}

impl ScriptBuilder<'_> {
    fn push_join(&mut self, statement: String, count_kind: CountKind) {
        self.sql.push_join(&mut self.script, statement, count_kind);
    }

    /// TRUNCATE would wait for every reader, and show an empty table to those whose snapshot is older.
    fn delete_all(&mut self) {
        let of_all = || format!("DELETE FROM {}", self.sql.rows);
        self.script.push(self.sql.delete_shard().unwrap_or_else(of_all));
    }

    fn truncate(&mut self, table: &str) {
        self.script.push(format!("TRUNCATE {table}"));
    }

    /// The query for the name of the table's primary key.
    fn key_name_sql(&self) -> String {
        let table = sql::literal(&self.sql.target);
        format!(
            "SELECT conname FROM pg_constraint WHERE conrelid = {table}::regclass AND contype = 'p'"
        )
    }

    /// A database with a publication keeps the key, which its subscribers or captures need.
    fn drop_key(&mut self) {
        let drop = sql::literal(&format!("ALTER TABLE {} DROP CONSTRAINT ", self.sql.target));
        let block = format!(
            "DECLARE key name := ({}); BEGIN \
             IF key IS NOT NULL AND NOT EXISTS (SELECT FROM pg_publication) THEN EXECUTE {drop} || quote_ident(key); END IF; \
             EXCEPTION WHEN dependent_objects_still_exist THEN NULL; END",
            self.key_name_sql()
        );
        self.script.push(format!("DO {}", sql::literal(&block)));
    }

    fn build_key(&mut self) {
        let columns =
            list(self.sql.table.declared_key().iter().map(|&index| self.sql.column_name(index)));
        let block = format!(
            "DECLARE usual text := current_setting('lock_timeout'); BEGIN IF NOT EXISTS ({}) THEN \
             SET LOCAL lock_timeout = '{KEY_LOCK_TIMEOUT}'; ALTER TABLE {} ADD PRIMARY KEY ({columns}); \
             PERFORM set_config('lock_timeout', usual, true); END IF; \
             EXCEPTION WHEN unique_violation THEN RAISE unique_violation USING MESSAGE = '{KEY_IS_DOUBLED}'; END",
            self.key_name_sql(),
            self.sql.target
        );
        self.script.push(format!("DO {}", sql::literal(&block)));
    }

    fn append_to_table(&mut self, batch: &WriteBatch) {
        let target = table_columns(self.sql, &self.written);
        self.sql.incoming.append(&mut self.script, batch, &target, CountKind::Written);
    }

    fn append_to_scratch(&mut self, batch: &WriteBatch, scratch: &str) {
        let target = InsertTarget::numbered(scratch, &self.written);
        self.sql.incoming.append(&mut self.script, batch, &target, CountKind::Written);
    }

    /// Moves the scratch table's rows into the table, and drops it.
    fn publish(&mut self, option: LoadOption, scratch: &str) {
        let sql = self.sql;
        if option.replaces_rows() {
            self.delete_all();
        }
        if option.replaces_rows() || sql.table.is_keyless() {
            self.script.push(self.insert_sql(scratch, "true"));
        } else {
            let (upserts, op_counts) = sql.layout.upserts(scratch);
            self.apply_operations(&upserts, &op_counts);
        }
        self.script.push(format!("DROP TABLE {scratch}"));
    }

    fn reconcile(&mut self, option: LoadOption, stamps: &Stamps, scratch: &str) {
        for statement in self.sql.reconcile(&format!("{scratch} AS S"), option, stamps) {
            self.push_join(statement, CountKind::Ignored);
        }
        self.script.push(format!("DROP TABLE {scratch}"));
    }

    /// Many new rows go straight into the table, which takes the server half as long as through
    /// the work table.
    fn change(&mut self, batch: &WriteBatch) -> Result<()> {
        let incoming = &self.sql.incoming;
        let has_many_inserts = batch.op_counts.count(&[NetOp::Insert]) >= MIN_DIRECT_INSERTS;
        let goes_by_copy = batch.inline.is_none() && incoming.fit_work_table();
        if batch.inserts_new_keys && has_many_inserts && goes_by_copy {
            return self.change_and_append(batch);
        }
        let source = if batch.op_counts.has_key_changes {
            incoming.fill_work_table(&mut self.script, batch)
        } else {
            incoming.select_source(&mut self.script, batch)
        };
        self.change_by_joins(&source, &batch.op_counts);
        Ok(())
    }

    fn change_and_append(&mut self, batch: &WriteBatch) -> Result<()> {
        let incoming = &self.sql.incoming;
        let inserts = batch.whole_inserts(self.sql.layout)?;
        let invert = |piece: &Vec<bool>| piece.iter().map(|is_insert| !is_insert).collect();
        let others = Picks::Only(inserts.iter().map(invert).collect());
        let mut op_counts = batch.op_counts.clone();
        let insert_count = inserts.iter().flatten().filter(|&&is_insert| is_insert).count();
        op_counts.remove_rows(NetOp::Insert, insert_count);

        let work_table = incoming.copy_to_work_table(&mut self.script, batch, others);
        self.change_by_joins(&work_table, &op_counts);
        self.script.start_round_trip();
        let table = table_columns(self.sql, &self.written);
        incoming.copy(&mut self.script, batch, Picks::Only(inserts), &table, CountKind::Written);
        Ok(())
    }

    /// If some row's key has changed, `source` has to be the work table.
    fn change_by_joins(&mut self, source: &str, op_counts: &OpCounts) {
        if op_counts.has_key_changes {
            self.resolve_unchanged_cells(source, op_counts);
        }
        self.apply_operations(source, op_counts);
    }

    /// Copies unchanged cells into the work table, before a row that holds them can be deleted.
    fn resolve_unchanged_cells(&mut self, work_table: &str, op_counts: &OpCounts) {
        let sql = self.sql;
        let assign = |&index: &usize| format!("C{index} = {}", sql.new_value(index, op_counts));
        let assignments = list(op_counts.unchanged_columns.iter().map(assign));
        let update = format!(
            "UPDATE {work_table} AS S SET {assignments}, C{} = NULL FROM {} AS T WHERE {}",
            sql.layout.unchanged_list,
            sql.rows,
            sql.is_pre_image()
        );
        self.push_join(update, CountKind::PreImageKeys);
    }

    /// Carries out each incoming row's operation: deletes, then updates, then inserts.
    fn apply_operations(&mut self, source: &str, op_counts: &OpCounts) {
        if op_counts.has(REMOVALS) {
            self.remove(source);
        }
        if op_counts.has(self.sql.overwriting_ops()) {
            let update = if self.can_update_in_place() {
                self.update_sql(source, op_counts)
            } else {
                self.delete_and_reinsert_sql(source, op_counts)
            };
            self.push_join(update, CountKind::Written);
        }
        if op_counts.has(INSERTS) {
            self.push_join(self.insert_missing_sql(source, op_counts), CountKind::Written);
        }
    }

    /// Deletes or retires the rows that the incoming ones remove.
    fn remove(&mut self, source: &str) {
        let sql = self.sql;
        if sql.table.is_keyless() {
            return self.push_join(self.delete_by_values_sql(source), CountKind::Deleted);
        }
        let incoming = format!("{source} AS S");
        let is_removed = format!("{} AND {}", sql.layout.is(REMOVALS), sql.is_same_row());
        let delete = format!("DELETE FROM {} AS T USING {incoming} WHERE {is_removed}", sql.rows);
        if !sql.table.write_mode.retires_rows() {
            return self.push_join(delete, CountKind::Deleted);
        }
        if let Some(began_at_its_end) = sql.began_at_its_end() {
            self.push_join(format!("{delete} AND {began_at_its_end}"), CountKind::Deleted);
        }
        let retire = sql.update_rows(&sql.retirement(), Some(&incoming), &is_removed);
        self.push_join(retire, CountKind::Deleted);
    }

    /// What follows USING or FROM to pair `T` with the incoming rows that overwrite it.
    fn overwriting(&self, source: &str) -> String {
        format!("{source} AS S WHERE {} AND {}", self.sql.overwrites(), self.sql.has_same_key())
    }

    /// Deletes from a keyless table as many copies of each row as the incoming rows remove.
    fn delete_by_values_sql(&self, source: &str) -> String {
        let sql = self.sql;
        let target = &sql.rows;
        let removal_counts = format!(
            "SELECT {} AS whole, count(*) AS copies FROM {source} AS S WHERE {} GROUP BY 1",
            sql.whole_incoming_row(),
            sql.layout.is(REMOVALS)
        );
        let numbered_copies = format!(
            "SELECT T.tableoid, T.ctid, copies, row_number() OVER (PARTITION BY whole) AS copy \
             FROM {target} AS T JOIN ({removal_counts}) AS S ON {} = whole",
            sql.whole_target_row()
        );
        format!(
            "DELETE FROM {target} WHERE (tableoid, ctid) IN \
             (SELECT X.tableoid, X.ctid FROM ({numbered_copies}) AS X WHERE copy <= copies)"
        )
    }

    /// The written columns that are not part of the key.
    fn updated_columns(&self) -> Vec<usize> {
        self.written.iter().copied().filter(|index| !self.sql.table.key.contains(index)).collect()
    }

    /// Whether a plain UPDATE will do. It needs a column to set, and cannot set an identity.
    ///
    /// Nor can it let rows swap values under a unique index, which is checked row by row.
    fn can_update_in_place(&self) -> bool {
        let TableBinding { table, existing, columns } = self.sql.binding;
        let has_same_key = table.key.len() == existing.key.len()
            && table.key.iter().all(|&index| existing.key.contains(&columns[index].name));
        let has_other_key = !existing.key.is_empty() && !has_same_key;
        let updates_unique_values = existing.has_other_unique_index || has_other_key;
        let updated = self.updated_columns();
        let updates_identity = updated.iter().any(|&index| columns[index].identity);
        !updated.is_empty() && !updates_unique_values && !updates_identity
    }

    fn update_sql(&self, source: &str, op_counts: &OpCounts) -> String {
        let sql = self.sql;
        let assign =
            |index| format!("{} = {}", sql.column_name(index), sql.new_value(index, op_counts));
        let assignments = list(self.updated_columns().into_iter().map(assign));
        format!("UPDATE {} AS T SET {assignments} FROM {}", sql.rows, self.overwriting(source))
    }

    /// Updates rows by deleting them and inserting their new versions.
    fn delete_and_reinsert_sql(&self, source: &str, op_counts: &OpCounts) -> String {
        let TableSql { binding, target, rows, .. } = self.sql;
        let mut names = Vec::new();
        let mut values = Vec::new();
        for &index in &self.written {
            names.push(self.sql.column_name(index));
            values.push(self.sql.new_value(index, op_counts));
        }
        // Columns that only the target has keep their values.
        for column in &binding.existing.columns {
            if !column.generated && !binding.columns.contains(column) {
                names.push(sql::name(&column.name));
                values.push(format!("T.{}", sql::name(&column.name)));
            }
        }
        let names = list(names);
        let values = list(values.iter().enumerate().map(|(n, value)| format!("{value} AS V{n}")));
        let matching = self.overwriting(source);
        // The count makes all the rows leave before any returns, so that they can swap unique
        // values.
        format!(
            "WITH old AS (DELETE FROM {rows} AS T USING {matching} RETURNING {values}) \
             INSERT INTO {target} ({names}) OVERRIDING SYSTEM VALUE \
             SELECT * FROM old WHERE (SELECT count(*) FROM old) > 0"
        )
    }

    /// Inserts the rows that ask for it, except those whose key the table has.
    fn insert_missing_sql(&self, source: &str, op_counts: &OpCounts) -> String {
        let sql = self.sql;
        let mut condition = sql.layout.insertable(op_counts);
        if !sql.table.is_keyless() && sql.table.write_mode != WriteMode::History {
            let existing = format!("SELECT FROM {} AS T WHERE {}", sql.rows, sql.has_same_key());
            condition.push_str(&format!(" AND NOT EXISTS ({existing})"));
        }
        self.insert_sql(source, &condition)
    }

    fn insert_sql(&self, source: &str, condition: &str) -> String {
        format!(
            "INSERT INTO {} ({}) OVERRIDING SYSTEM VALUE \
             SELECT {} FROM {source} AS S WHERE {condition}",
            self.sql.target,
            table_columns(self.sql, &self.written).column_names,
            incoming_values(&self.written)
        )
    }
}
