//! Turns each write into statements and files.

use std::sync::Arc;

use arrow_row::{RowConverter, SortField};
use bytes::Bytes;
use piste_connector::{Action, Write, WriteBatch};
use piste_model::{Destination, LoadOption, Result, TableDef, text};
use uuid::Uuid;

use crate::names::Names;
use crate::statements::{Into, TableSql};
use crate::types::ColumnType;
use crate::{parquet_file, sql, wire};

/// What a statement's row counts mean.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Counted {
    Nothing,
    /// So many rows must arrive: in the write's own table, or in a work table.
    Arrivals {
        rows: usize,
        written: bool,
    },
    Changes,
    Donors,
    /// Twins that a keyless delete takes out and puts back.
    Twins,
}

/// A write that is ready to be carried out.
pub struct Staged {
    pub(crate) table: Arc<TableDef>,
    /// The statements use the table's temporary work table.
    pub(crate) needs_work_table: bool,
    pub(crate) statements: Vec<(String, Counted)>,
    /// The scratch table has served its purpose once this is committed.
    pub(crate) publishes: bool,
    /// Files to upload first, each with its folder in the stage.
    pub(crate) files: Vec<(String, Bytes)>,
}

pub(crate) struct Planner<'a> {
    names: &'a Names,
    table: &'a TableDef,
    pub(crate) sql: TableSql<'a>,
    pub(crate) staged: Staged,
}

pub(crate) fn plan(Write { shape, action }: &Write, names: &Names) -> Result<Staged> {
    let mut planner = Planner::new(names, &shape.table);
    let scratch = names.scratch(shape.table.id);
    match action {
        Action::Empty(Destination::Table) => planner.clear_target("DELETE FROM"),
        Action::Empty(Destination::Scratch) => {
            planner.run(format!("TRUNCATE TABLE {scratch}"), Counted::Nothing)
        }
        Action::Append(Destination::Table, parcel) => {
            planner.append(&planner.sql.target_columns(), parcel, true)?
        }
        Action::Append(Destination::Scratch, parcel) => {
            planner.append(&Into::holding(&scratch, parcel.types.len()), parcel, true)?
        }
        Action::Publish(option) => planner.publish(&scratch, *option),
        Action::Change(parcel) => planner.change(parcel)?,
    }
    Ok(planner.staged)
}

impl<'a> Planner<'a> {
    pub(crate) fn new(names: &'a Names, table: &'a Arc<TableDef>) -> Self {
        let staged = Staged {
            table: table.clone(),
            needs_work_table: false,
            statements: Vec::new(),
            publishes: false,
            files: Vec::new(),
        };
        Self { names, table, sql: TableSql::new(names, table), staged }
    }

    fn run(&mut self, sql: String, counted: Counted) {
        self.staged.statements.push((sql, counted));
    }

    fn clear_target(&mut self, verb: &str) {
        self.run(format!("{verb} {}", self.sql.target), Counted::Nothing);
    }

    fn publish(&mut self, scratch: &str, option: LoadOption) {
        let adds_only = self.table.is_staging();
        if option.replaces_rows() && !adds_only {
            self.clear_target(if option == LoadOption::Delete {
                "DELETE FROM"
            } else {
                "TRUNCATE TABLE"
            });
        }
        let (upserts, op_counts) = self.sql.layout.upserts(scratch);
        let sql = if option.replaces_rows() || self.table.is_keyless() || adds_only {
            self.sql.insert_held(scratch)
        } else {
            self.sql.merge(&upserts, &[], &op_counts)
        };
        self.run(sql, Counted::Nothing);
        self.staged.publishes = true;
    }

    fn change(&mut self, parcel: &WriteBatch) -> Result<()> {
        if self.table.is_keyless() {
            let work = self.fill_work_table(parcel)?;
            let [save_twins, delete] = self.sql.delete_keyless(&work);
            self.run(save_twins, Counted::Twins);
            self.run(delete, Counted::Changes);
            self.run(self.sql.insert_held(&work), Counted::Changes);
            return Ok(());
        }
        let sources = if parcel.op_counts.moved {
            vec![self.fill_work_table(parcel)?]
        } else {
            self.sources(parcel)?
        };
        if parcel.op_counts.moved {
            self.run(self.sql.inherit(&sources[0], &parcel.op_counts), Counted::Donors);
        }
        let bounds = self.key_bounds(parcel)?;
        sources.iter().for_each(|source| {
            self.run(self.sql.merge(source, &bounds, &parcel.op_counts), Counted::Changes)
        });
        Ok(())
    }

    /// Things to select from that together give the parcel's rows.
    pub(crate) fn sources(&mut self, parcel: &WriteBatch) -> Result<Vec<String>> {
        match self.inline(parcel) {
            Some(queries) => {
                Ok(queries.into_iter().map(|(query, _)| format!("({query})")).collect())
            }
            None => Ok(vec![self.fill_work_table(parcel)?]),
        }
    }

    fn fill_work_table(&mut self, parcel: &WriteBatch) -> Result<String> {
        let work = self.names.work(self.table);
        self.staged.needs_work_table = true;
        self.run(format!("TRUNCATE TABLE {work}"), Counted::Nothing);
        self.append(&Into::holding(&work, parcel.types.len()), parcel, false).map(|()| work)
    }

    fn append(&mut self, into: &Into, parcel: &WriteBatch, written: bool) -> Result<()> {
        if let Some(queries) = self.inline(parcel) {
            queries.into_iter().for_each(|(query, rows)| {
                self.run(into.insert(&query), Counted::Arrivals { rows, written })
            });
            return Ok(());
        }
        let folder = self.names.staged(&format!("{}/", Uuid::new_v4()));
        self.staged
            .files
            .extend(parquet_file::encode(parcel)?.into_iter().map(|file| (folder.clone(), file)));
        self.run(self.sql.copy(into, &folder), Counted::Arrivals { rows: parcel.rows(), written });
        Ok(())
    }

    /// The rows as queries over inline values, each with its number of rows; `None` if they go in bulk.
    fn inline(&self, parcel: &WriteBatch) -> Option<Vec<(String, usize)>> {
        let limits = parcel.inline?;
        let tuples = parcel.tuples(|_, text| sql::literal(text));
        let query = |tuples: &[String]| (self.sql.values(tuples, parcel.types.len()), tuples.len());
        Some(limits.chunks(&tuples, String::len).into_iter().map(query).collect())
    }

    /// The lowest and highest value of each key column that Snowflake orders as Arrow does.
    fn key_bounds(&self, parcel: &WriteBatch) -> Result<Vec<(usize, String, String)>> {
        let mut bounds = Vec::new();
        for &index in &self.table.key {
            use ColumnType::*;
            let column = &self.table.columns[index];
            let ordered = matches!(
                ColumnType::of(column.logical),
                Number { .. } | Date | Time(_) | TimestampNtz(_) | Varchar(_)
            );
            // A number that travels as text may land in a NUMBER column, which orders it otherwise.
            if column.nullable || !ordered || column.logical == piste_model::LogicalType::Number {
                continue;
            }
            let converted: Vec<_> = parcel
                .pieces
                .iter()
                .map(|rows| wire::convert(column.logical, &rows.columns[index]))
                .collect();
            let Some(&(logical, _)) = converted.first() else { continue };
            let converter = RowConverter::new(vec![SortField::new(logical.arrow())])?;
            let mut keys = converter.empty_rows(0, 0);
            for (_, array) in &converted {
                converter.append(&mut keys, std::slice::from_ref(array))?;
            }
            let extremes =
                converter.convert_rows(keys.iter().min().into_iter().chain(keys.iter().max()))?;
            let literal =
                |row| sql::literal(&text::cell(logical, &extremes[0], row).unwrap_or_default());
            bounds.push((index, literal(0), literal(1)));
        }
        Ok(bounds)
    }
}
