//! Replays a trail into tables in memory, and judges those. Any conflict is a failure.
//!
//! The self-test changes no table while it is being loaded. So a load has all the changes that
//! the trail gives between its announcement and its end.

use std::collections::BTreeMap;
use std::sync::Arc;

use piste_model::{Column, Error, LogicalType, Op, Result, TableChanges, TableDef, TableId};
use piste_trail::{Definition, Record, Tables, Trail};

use super::case::Case;
use crate::row::{Cell, Row, compare, from_columns};

/// What a target would hold after a trail.
#[derive(Default)]
pub(super) struct Replica {
    tables: BTreeMap<TableId, Table>,
}

struct Table {
    definition: Arc<TableDef>,
    rows: Vec<Row>,
    /// The rows of a load that has not ended.
    loading: Option<Vec<Row>>,
    finished_loads: u32,
    /// It was defined anew with another shape, and targets were not told to follow.
    has_missed_ddl: bool,
    /// The first of its changes since its last load that a target could not have followed.
    problem: Option<Error>,
}

impl Replica {
    pub(super) fn replay(trail: &Trail) -> Result<Self> {
        let mut replica = Self::default();
        let Some(end) = trail.end()? else { return Ok(replica) };
        let mut reader = trail.read_all(&end)?;
        while let Some(entry) = reader.next(|_| true)? {
            replica.take(entry.record)?;
        }
        Ok(replica)
    }

    fn take(&mut self, record: Record) -> Result<()> {
        match record {
            Record::Source(_) | Record::Progress(_) => {}
            Record::Tables(tables) => self.define(tables),
            Record::Changes(changes) => {
                for changed in &changes.tables {
                    let table = self.table(changed.table)?;
                    if table.loading.is_none() && table.problem.is_none() {
                        table.problem = table.change(changed).err();
                    }
                }
            }
            Record::LoadBegin(begin) => self.table(begin.table)?.loading = Some(Vec::new()),
            Record::LoadRows(load, rows) => {
                let table = self.table(load.table)?;
                let rows = from_columns(&table.definition.columns, &rows);
                table.loading.get_or_insert_default().extend(rows);
            }
            Record::LoadEnd(end) => {
                let table = self.table(end.table)?;
                table.rows = table.loading.take().unwrap_or_default();
                table.finished_loads += 1;
                table.problem = None;
            }
        }
        Ok(())
    }

    fn table(&mut self, id: TableId) -> Result<&mut Table> {
        let undefined = || Error::data(format!("the trail has rows of an undefined table, {id}"));
        self.tables.get_mut(&id).ok_or_else(undefined)
    }

    fn define(&mut self, record: Tables) {
        for deletion in record.dropped_in_targets {
            self.tables.remove(&deletion.table);
        }
        for definition in record.defined {
            let table = self.tables.entry(definition.table.id).or_insert_with(|| Table {
                definition: definition.table.clone(),
                rows: Vec::new(),
                loading: None,
                finished_loads: 0,
                has_missed_ddl: false,
                problem: None,
            });
            table.redefine(definition);
        }
    }

    fn find(&self, name: &str) -> Option<&Table> {
        self.tables.values().find(|table| table.definition.name.table == name)
    }

    /// The table of this name, if the trail has it whole.
    fn require(&self, name: &str) -> Result<&Table> {
        let table = self.find(name).ok_or_else(|| Error::data("the trail lacks the table"))?;
        Error::all(table.problem.clone())?;
        if table.has_missed_ddl {
            return Err(Error::data("the trail does not have targets follow the table's DDL"));
        }
        if table.loading.is_some() {
            return Err(Error::data("the table's load has not ended"));
        }
        Ok(table)
    }

    pub(super) fn rows_of(&self, case: &Case) -> Result<&[Row]> {
        Ok(&self.require(case.name)?.rows)
    }

    /// Fails unless the table has the case's types and its first rows.
    pub(super) fn verify_first_load(&self, case: &Case) -> Result<()> {
        let Table { definition, rows, .. } = self.require(case.name)?;
        if definition.columns.len() != case.types.len() {
            return Err(Error::data("the trail lacks some of the table's columns"));
        }
        for (Column { native, logical, .. }, expected) in definition.columns.iter().zip(&case.types)
        {
            if logical != expected {
                return Err(Error::data(format!(
                    "{native} is read as {logical:?}, not {expected:?}"
                )));
            }
        }
        compare(&definition.columns, &case.first_rows, rows)
    }

    /// Fails unless the table has its expected rows, and has them from the change stream.
    pub(super) fn verify_stream(&self, case: &Case) -> Result<()> {
        let table = self.require(case.name)?;
        if table.finished_loads > 1 {
            return Err(Error::data("the capture has reloaded the table, which hides its changes"));
        }
        compare(&table.definition.columns, &case.expected, &table.rows)
    }

    /// Fails unless the table has its last name, shape and rows. Says so if that took a reload.
    pub(super) fn verify_ddl(&self, case: &Case) -> Result<String> {
        if case.last_name != Some(case.name) && self.find(case.name).is_some() {
            return Err(Error::data("a target would still have a table of this name"));
        }
        let Some(name) = case.last_name else { return Ok(String::new()) };
        let table = self.require(name)?;
        let shape = shape_of(&table.definition);
        if let Some(expected) = case.shape.filter(|expected| *expected != shape) {
            return Err(Error::data(format!("the trail has ({shape}) and not ({expected})")));
        }
        compare(&table.definition.columns, &case.expected, &table.rows)?;
        Ok(if table.finished_loads > 1 { "by a reload".into() } else { String::new() })
    }
}

impl Table {
    /// Moves the rows to a new definition.
    fn redefine(&mut self, definition: Definition) {
        let old = &self.definition;
        let new = definition.table;
        let has_changed = old.name != new.name || shape_of(old) != shape_of(&new);
        self.has_missed_ddl |= has_changed && definition.ddl.is_none();
        let fills = definition.ddl.map(|ddl| ddl.fills).unwrap_or_default();
        for row in &mut self.rows {
            let cell = |column: &Column| match old.counterpart(&new, column) {
                Some(index) => row[index].clone(),
                None => fills.get(&column.id).cloned().map_or(Cell::Null, Cell::Value),
            };
            *row = new.columns.iter().map(cell).collect();
        }
        self.definition = new;
        if definition.load.is_some() {
            self.loading = Some(Vec::new());
        }
        if let Some(reason) = definition.metadata.needs_reload {
            self.problem = Some(Error::data(format!("the table needs a reload: {reason}")));
        }
    }

    fn change(&mut self, changes: &TableChanges) -> Result<()> {
        let rows = from_columns(&self.definition.columns, &changes.rows);
        let mut old_row = None;
        for (row, &op) in rows.into_iter().zip(changes.ops.values()) {
            match Op::from_byte(op).ok_or_else(|| Error::data("a change has no known operation"))? {
                Op::Insert => self.insert(row)?,
                Op::Before => old_row = Some(row),
                Op::Update => {
                    let old = self.remove(old_row.take().as_ref().unwrap_or(&row))?;
                    let keep = |(new, old)| if new == Cell::Unchanged { old } else { new };
                    self.insert(row.into_iter().zip(old).map(keep).collect())?;
                }
                Op::Delete => drop(self.remove(&row)?),
                Op::Truncate => self.rows.clear(),
            }
        }
        Ok(())
    }

    fn position(&self, row: &Row) -> Option<usize> {
        let columns = self.definition.identifying_columns();
        self.rows.iter().position(|other| columns.iter().all(|&index| other[index] == row[index]))
    }

    fn insert(&mut self, row: Row) -> Result<()> {
        if !self.definition.is_keyless() && self.position(&row).is_some() {
            return Err(Error::data(format!("the trail adds row {}, which is there", row[0])));
        }
        self.rows.push(row);
        Ok(())
    }

    fn remove(&mut self, row: &Row) -> Result<Row> {
        let missing =
            || Error::data(format!("the trail changes row {}, which is not there", row[0]));
        let index = self.position(row).ok_or_else(missing)?;
        Ok(self.rows.remove(index))
    }
}

/// A definition in the form of [`Case::shape`].
fn shape_of(table: &TableDef) -> String {
    let describe = |(index, column): (usize, &Column)| {
        let type_name = match column.logical {
            LogicalType::Int32 => "int".to_owned(),
            LogicalType::Text { max_chars: Some(chars) } => format!("text({chars})"),
            _ => column.native.clone(),
        };
        let constraint = match column.nullable {
            _ if table.key.contains(&index) => " key",
            true => "",
            false => " not null",
        };
        format!("{} {type_name}{constraint}", column.name)
    };
    table.columns.iter().enumerate().map(describe).collect::<Vec<_>>().join(", ")
}
