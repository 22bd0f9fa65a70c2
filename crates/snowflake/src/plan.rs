//! Turns each write into the statements to run and the files to upload for it. No I/O.

use std::sync::Arc;

use arrow_row::{RowConverter, SortField};
use bytes::Bytes;
use piste_connector::{Action, ModeSql, Stamps, Write, WriteBatch};
use piste_model::{
    Column, Destination, LoadOption, LogicalType, Result, TableDef, WriteMode, text,
};
use uuid::Uuid;

use crate::names::ObjectNames;
use crate::statements::{InsertTarget, KeyRange, TableSql};
use crate::types::ColumnType;
use crate::{parquet_file, sql, wire};

/// A write whose statements are built. It can run once its files are uploaded.
pub struct PreparedWrite {
    pub(crate) table: Arc<TableDef>,
    pub(crate) statements: Vec<Statement>,
    /// The files that are still to be uploaded.
    pub(crate) files: Vec<PendingFile>,
    /// The statements use the table's work table, which must exist before the transaction opens.
    pub(crate) needs_work_table: bool,
    /// The statements publish the table's scratch table, which can be dropped after the commit.
    pub(crate) publishes_scratch_table: bool,
    /// The name of the folder whose files the statements read and leave behind, if there is one.
    pub(crate) folder_to_remove: Option<Uuid>,
}

/// How a MERGE gets at the rows of staged files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileAccess {
    Query,
    /// The stage has no file format, so they are first copied into the work table.
    Copy,
}

/// A Parquet file, and the folder in the stage from which a statement will read it.
pub(crate) struct PendingFile {
    pub(crate) folder: String,
    pub(crate) contents: Bytes,
}

/// One statement of a write.
pub(crate) struct Statement {
    pub(crate) sql: String,
    pub(crate) effect: Effect,
}

/// What a statement does, which says how to read the row counts in its result.
#[derive(Clone, Debug)]
pub(crate) enum Effect {
    /// Its counts are of no interest.
    Uncounted,
    /// It must insert exactly this many rows.
    Inserts { rows: usize, purpose: InsertPurpose },
    /// It inserts, updates or deletes rows of the target.
    ChangesTarget,
    /// It changes the target by the rows of staged files, or not at all if any is missing.
    /// `count_query` tells which, should it have changed nothing.
    MergesFiles { rows: usize, count_query: String },
    /// It updates each row of the work table whose pre-image it finds in the target.
    FillsUnchangedCells,
    /// It saves the duplicates that a keyless delete takes out and puts back.
    SavesDuplicates,
}

/// Why a batch's rows are inserted into a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InsertPurpose {
    /// They stay in the target or scratch table, and count as written.
    Append,
    /// They are the input of later statements.
    FillWorkTable,
}

pub(crate) fn plan_write(
    write: &Write,
    names: &ObjectNames,
    file_access: FileAccess,
) -> Result<PreparedWrite> {
    let table = &write.binding.table;
    let scratch_table = names.scratch_table(table.id);
    let table_sql = TableSql::new(names, table);
    let mut planner = WritePlanner::new(&table_sql, table, names);
    match &write.action {
        Action::Empty(Destination::Table) => planner.delete_all_rows(),
        Action::Empty(Destination::Scratch) => planner.truncate(&scratch_table),
        Action::Append(destination, batch) => {
            let into = match destination {
                Destination::Table => table_sql.insert_target(),
                Destination::Scratch => InsertTarget::numbered(&scratch_table, batch.types.len()),
            };
            planner.insert(&into, batch, InsertPurpose::Append)?;
        }
        Action::Publish(option) => planner.publish(&scratch_table, *option),
        Action::RetireAll(stamps) => {
            for sql in table_sql.retire_all(stamps) {
                planner.push(sql, Effect::Uncounted);
            }
        }
        Action::Reconcile(option, stamps) => planner.reconcile(&scratch_table, *option, stamps),
        // Its keys have no index.
        Action::DropKey | Action::BuildKey => {}
        Action::FlagCurrent => {
            for statement in table_sql.flag_current() {
                planner.push(statement, Effect::Uncounted);
            }
        }
        Action::Fill(column, text) => {
            planner.push(table_sql.fill(*column, text.as_deref()), Effect::Uncounted);
        }
        Action::Change(batch) if table.is_keyless() => planner.change_keyless(batch)?,
        Action::Change(batch) if file_access == FileAccess::Query && can_merge_files(write) => {
            planner.merge_files(batch)?;
        }
        Action::Change(batch) => planner.change_keyed(batch)?,
    }
    Ok(planner.prepared)
}

/// Whether the write is one MERGE over staged files, on a stage that queries can read.
pub(crate) fn can_merge_files(write: &Write) -> bool {
    let Action::Change(batch) = &write.action else { return false };
    batch.inline.is_none() && !batch.op_counts.has_key_changes && !write.binding.table.is_keyless()
}

/// How a lookup's query gets at a batch's rows.
pub(crate) struct LookupInput {
    /// Runs first. It fills the work table, unless the rows are inline.
    pub(crate) setup: PreparedWrite,
    /// Tables or subqueries that together have the batch's rows.
    pub(crate) sources: Vec<String>,
}

pub(crate) fn plan_lookup(
    table_sql: &TableSql<'_>,
    table: &Arc<TableDef>,
    batch: &WriteBatch,
    names: &ObjectNames,
) -> Result<LookupInput> {
    let mut planner = WritePlanner::new(table_sql, table, names);
    let sources = planner.row_sources(batch)?;
    Ok(LookupInput { setup: planner.prepared, sources })
}

/// A query over inline values.
struct InlineQuery {
    sql: String,
    rows: usize,
}

/// Collects the statements and files of one write.
struct WritePlanner<'a> {
    names: &'a ObjectNames,
    table: &'a TableDef,
    sql: &'a TableSql<'a>,
    prepared: PreparedWrite,
}

impl<'a> WritePlanner<'a> {
    fn new(sql: &'a TableSql<'a>, table: &'a Arc<TableDef>, names: &'a ObjectNames) -> Self {
        let prepared = PreparedWrite {
            table: table.clone(),
            statements: Vec::new(),
            files: Vec::new(),
            needs_work_table: false,
            publishes_scratch_table: false,
            folder_to_remove: None,
        };
        Self { names, table, sql, prepared }
    }

    fn push(&mut self, sql: String, effect: Effect) {
        self.prepared.statements.push(Statement { sql, effect });
    }

    fn delete_all_rows(&mut self) {
        let of_all = || format!("DELETE FROM {}", self.sql.target);
        self.push(self.sql.delete_shard().unwrap_or_else(of_all), Effect::Uncounted);
    }

    fn truncate(&mut self, table: &str) {
        self.push(format!("TRUNCATE TABLE {table}"), Effect::Uncounted);
    }

    /// Moves a finished load from its scratch table into the target.
    fn publish(&mut self, scratch_table: &str, option: LoadOption) {
        let is_append_only = self.table.is_staging();
        if option.replaces_rows() && !is_append_only {
            if option == LoadOption::Delete || self.table.has_shard() {
                self.delete_all_rows();
            } else {
                self.truncate(&self.sql.target);
            }
        }
        let sql = if option.replaces_rows() || self.table.is_keyless() || is_append_only {
            self.sql.insert_from(scratch_table)
        } else {
            let (upserts, op_counts) = self.sql.layout.upserts(scratch_table);
            self.sql.merge(&upserts, &[], &op_counts)
        };
        self.push(sql, Effect::Uncounted);
        self.prepared.publishes_scratch_table = true;
    }

    fn reconcile(&mut self, scratch_table: &str, option: LoadOption, stamps: &Stamps) {
        for sql in self.sql.reconcile(&format!("{scratch_table} AS S"), option, stamps) {
            self.push(sql, Effect::Uncounted);
        }
        self.prepared.publishes_scratch_table = true;
    }

    fn change_keyless(&mut self, batch: &WriteBatch) -> Result<()> {
        let work_table = self.fill_work_table(batch)?;
        let statements = self.sql.delete_keyless(&work_table);
        self.push(statements.save_duplicates, Effect::SavesDuplicates);
        self.push(statements.delete, Effect::ChangesTarget);
        self.push(self.sql.insert_from(&work_table), Effect::ChangesTarget);
        Ok(())
    }

    fn change_keyed(&mut self, batch: &WriteBatch) -> Result<()> {
        let op_counts = &batch.op_counts;
        let sources = if op_counts.has_key_changes {
            // The MERGE sees only the row with the new key, so it cannot fill these cells itself.
            let work_table = self.fill_work_table(batch)?;
            let fill = self.sql.fill_unchanged_cells(&work_table, op_counts);
            self.push(fill, Effect::FillsUnchangedCells);
            vec![work_table]
        } else if self.table.write_mode == WriteMode::History && !is_one_statement(batch) {
            // In a second MERGE, a delete would meet the versions that the first has added.
            vec![self.fill_work_table(batch)?]
        } else {
            self.row_sources(batch)?
        };
        let key_ranges = key_ranges(self.table, batch)?;
        for source in &sources {
            self.push(self.sql.merge(source, &key_ranges, op_counts), Effect::ChangesTarget);
        }
        Ok(())
    }

    fn merge_files(&mut self, batch: &WriteBatch) -> Result<()> {
        let folder_name = Uuid::new_v4();
        let folder = self.add_files(folder_name, batch)?;
        let rows = batch.rows();
        let source = format!("({})", self.sql.select_files(&folder, batch.types.len(), rows));
        let merge = self.sql.merge(&source, &key_ranges(self.table, batch)?, &batch.op_counts);
        let count_query = format!("SELECT COUNT(*) AS N FROM {folder}");
        self.push(merge, Effect::MergesFiles { rows, count_query });
        self.prepared.folder_to_remove = Some(folder_name);
        Ok(())
    }

    /// Encodes the batch as files for a new folder of the stage. Returns that as a string literal.
    fn add_files(&mut self, folder_name: Uuid, batch: &WriteBatch) -> Result<String> {
        let folder = self.names.stage_folder(&format!("{folder_name}/"));
        for contents in parquet_file::encode(batch)? {
            self.prepared.files.push(PendingFile { folder: folder.clone(), contents });
        }
        Ok(folder)
    }

    /// Makes the batch's rows available to a query. Returns the tables or subqueries that together
    /// have them.
    fn row_sources(&mut self, batch: &WriteBatch) -> Result<Vec<String>> {
        match self.inline_queries(batch) {
            Some(queries) => {
                Ok(queries.into_iter().map(|query| format!("({})", query.sql)).collect())
            }
            None => Ok(vec![self.fill_work_table(batch)?]),
        }
    }

    /// Replaces the work table's rows with the batch's. Returns that table's name.
    fn fill_work_table(&mut self, batch: &WriteBatch) -> Result<String> {
        let work_table = self.names.work_table(self.table);
        self.prepared.needs_work_table = true;
        self.truncate(&work_table);
        let into = InsertTarget::numbered(&work_table, batch.types.len());
        self.insert(&into, batch, InsertPurpose::FillWorkTable)?;
        Ok(work_table)
    }

    /// Inserts the batch's rows, as inline values or by a COPY of Parquet files.
    fn insert(
        &mut self,
        into: &InsertTarget,
        batch: &WriteBatch,
        purpose: InsertPurpose,
    ) -> Result<()> {
        if let Some(queries) = self.inline_queries(batch) {
            for query in queries {
                self.push(into.insert(&query.sql), Effect::Inserts { rows: query.rows, purpose });
            }
            return Ok(());
        }
        let folder = self.add_files(Uuid::new_v4(), batch)?;
        self.push(self.sql.copy(into, &folder), Effect::Inserts { rows: batch.rows(), purpose });
        Ok(())
    }

    /// The batch's rows as queries that each fit in a statement. `None` if they go in bulk.
    fn inline_queries(&self, batch: &WriteBatch) -> Option<Vec<InlineQuery>> {
        let limits = batch.inline?;
        let tuples = batch.tuples(|_, text| sql::literal(text));
        let queries = limits.chunks(&tuples, String::len).into_iter().map(|chunk| InlineQuery {
            sql: self.sql.select_values(chunk, batch.types.len()),
            rows: chunk.len(),
        });
        Some(queries.collect())
    }
}

fn is_one_statement(batch: &WriteBatch) -> bool {
    batch.inline.is_some_and(|limits| batch.fits(limits))
}

/// The range of the batch's values in each key column that can narrow a MERGE.
fn key_ranges(table: &TableDef, batch: &WriteBatch) -> Result<Vec<KeyRange>> {
    let mut ranges = Vec::new();
    for &index in &table.key {
        let column = &table.columns[index];
        if column.nullable || !sorts_as_in_arrow(column) {
            continue;
        }
        if let Some(range) = key_range(batch, index, column.logical)? {
            ranges.push(range);
        }
    }
    Ok(ranges)
}

/// Whether Snowflake orders a column's values as Arrow orders them in the form that is sent.
fn sorts_as_in_arrow(column: &Column) -> bool {
    // A number that is sent as text may land in a NUMBER column, which orders it otherwise.
    if column.logical == LogicalType::Number {
        return false;
    }
    matches!(
        ColumnType::of(column.logical),
        ColumnType::Number { .. }
            | ColumnType::Date
            | ColumnType::Time(_)
            | ColumnType::TimestampNtz(_)
            | ColumnType::Varchar(_)
    )
}

/// Finds the lowest and highest value in one column of a batch. `None` if it is empty.
fn key_range(batch: &WriteBatch, column: usize, logical: LogicalType) -> Result<Option<KeyRange>> {
    let pieces: Vec<_> =
        batch.pieces.iter().map(|rows| wire::convert(logical, &rows.columns[column])).collect();
    let Some(first_piece) = pieces.first() else { return Ok(None) };
    let wire_type = first_piece.logical;

    // Arrow's row format makes values of any type comparable.
    let converter = RowConverter::new(vec![SortField::new(wire_type.arrow())])?;
    let mut keys = converter.empty_rows(0, 0);
    for piece in &pieces {
        converter.append(&mut keys, std::slice::from_ref(&piece.values))?;
    }
    let (Some(min), Some(max)) = (keys.iter().min(), keys.iter().max()) else { return Ok(None) };
    let extremes = converter.convert_rows([min, max])?;
    let literal = |row| sql::literal(&text::cell(wire_type, &extremes[0], row).unwrap_or_default());
    Ok(Some(KeyRange { column, min: literal(0), max: literal(1) }))
}
