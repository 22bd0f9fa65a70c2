//! One table of the simulated target, and what statements do to it.

use piste_connector::{Alteration, ExistingTable, RowCounts, TargetColumn, WorkTableLayout};
use piste_model::{Column, Error, ErrorScope, Result, TableDef, TableId, WriteMode};

use crate::source::Row;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TargetTable {
    /// The trail's table that it was created for. `None` for a table that is not piste's.
    pub(crate) owner: Option<TableId>,
    /// The source's table whose rows it holds.
    pub(crate) object: i64,
    /// A commit has said that it is loading. Until then, no checkpoint speaks for it.
    pub(crate) is_in_checkpoint: bool,
    /// Each has the id of the source's column whose values it holds.
    pub(crate) columns: Vec<Column>,
    pub(crate) key: Vec<String>,
    pub(crate) is_keyless: bool,
    pub(crate) mode: WriteMode,
    /// If it keeps its past: the times as of which it was loaded.
    pub(crate) load_times: Vec<String>,
    pub(crate) rows: Vec<Row>,
}

fn table_error(message: String) -> Error {
    Error::data(message).within(ErrorScope::Table)
}

fn key_names(table: &TableDef) -> Vec<String> {
    table.declared_key().iter().map(|&index| table.columns[index].name.clone()).collect()
}

/// One row of a change, with the cells in the order of the table's definition.
struct Change<'a> {
    letter: &'a str,
    cells: Row,
    /// False if it lacks unchanged cells, since the row that has them is missing.
    is_whole: bool,
    has_unchanged_cells: bool,
}

impl TargetTable {
    pub(crate) fn new(table: &TableDef, owner: Option<TableId>) -> Self {
        Self {
            owner,
            object: table.object,
            is_in_checkpoint: false,
            columns: table.columns.clone(),
            key: key_names(table),
            is_keyless: table.is_keyless(),
            mode: table.write_mode,
            load_times: Vec::new(),
            rows: Vec::new(),
        }
    }

    pub(super) fn describe(&self) -> ExistingTable {
        let column = |column: &Column| TargetColumn {
            name: column.name.clone(),
            sql_type: column.native.clone(),
            logical: Some(column.logical),
            nullable: column.nullable,
            ..TargetColumn::default()
        };
        let columns = self.columns.iter().map(column).collect();
        ExistingTable { columns, key: self.key.clone(), ..ExistingTable::default() }
    }

    pub(super) fn index_of(&self, name: &str) -> Result<usize> {
        let index = self.columns.iter().position(|column| column.name == name);
        index.ok_or_else(|| table_error(format!("column {name} does not exist")))
    }

    /// Where each of the definition's columns is.
    pub(super) fn indices(&self, table: &TableDef) -> Result<Vec<usize>> {
        table.columns.iter().map(|column| self.index_of(&column.name)).collect()
    }

    /// From now on it holds the rows of this definition, which may be of a rebuilt table.
    pub(super) fn bind(&mut self, table: &TableDef) -> Result<()> {
        if self.object != table.object {
            self.object = table.object;
            self.load_times.clear();
            self.is_keyless = table.is_keyless();
            for (column, index) in table.columns.iter().zip(self.indices(table)?) {
                self.columns[index].id = column.id;
                self.columns[index].may_be_unchanged = column.may_be_unchanged;
            }
        }
        Ok(())
    }

    /// Every alteration but dropping and renaming the table.
    pub(super) fn alter(&mut self, table: &TableDef, alteration: &Alteration) -> Result<()> {
        match alteration {
            Alteration::AddColumn(index, fill) => {
                let column = &table.columns[*index];
                if self.index_of(&column.name).is_err() {
                    self.columns.push(Column { nullable: true, ..column.clone() });
                    for row in &mut self.rows {
                        row.push(None);
                    }
                }
                if fill.is_some() {
                    let index = self.index_of(&column.name)?;
                    self.rows.iter_mut().for_each(|row| row[index] = fill.clone());
                }
            }
            Alteration::DropColumn(name) => {
                let index = self.index_of(name)?;
                self.columns.remove(index);
                for row in &mut self.rows {
                    row.remove(index);
                }
            }
            Alteration::RenameColumn(from, to) => {
                let index = self.index_of(from)?;
                self.columns[index].name = to.clone();
            }
            Alteration::SetNullable { column: index, nullable } => {
                let index = self.index_of(&table.columns[*index].name)?;
                self.columns[index].nullable = *nullable;
            }
            Alteration::DropKey => self.key.clear(),
            Alteration::AddKey => self.key = key_names(table),
            other => return Err(Error::config(format!("no workload leads to {other:?}"))),
        }
        // A replica has another mode once it has the column that marks past rows.
        let marker = table.write_mode.marker();
        if marker.is_some_and(|marker| self.index_of(&marker.default_name()).is_ok()) {
            self.mode = table.write_mode;
        }
        Ok(())
    }

    /// The indices of the current rows that have the cells' key or, without a key, all of the cells.
    pub(super) fn matches(&self, table: &TableDef, cells: &[Option<String>]) -> Result<Vec<usize>> {
        let indices = self.indices(table)?;
        let compared = if table.is_keyless() { indices.len() } else { 1 };
        // Meta columns come last, and are not compared.
        let compared = compared.min(indices.len() - table.meta_columns().count());
        let is_match = |row: &Row| {
            self.is_current(row)
                && (0..compared).all(|column| row[indices[column]] == cells[column])
        };
        Ok((0..self.rows.len()).filter(|&index| is_match(&self.rows[index])).collect())
    }

    pub(super) fn insert(&mut self, table: &TableDef, cells: &[Option<String>]) -> Result<()> {
        let key = self.key.iter().map(|name| self.index_of(name)).collect::<Result<Vec<_>>>()?;
        let new = self.rows.len();
        self.rows.push(vec![None; self.columns.len()]);
        self.update(table, new, cells)?;
        let has_key = |row: &Row| key.iter().all(|&index| row[index] == self.rows[new][index]);
        if !key.is_empty() && self.rows[..new].iter().any(has_key) {
            return Err(Error::data("duplicate key").within(ErrorScope::Key));
        }
        Ok(())
    }

    /// Adds a row whose key no current row has. A soft table may have it as deleted.
    pub(super) fn insert_or_revive(
        &mut self,
        table: &TableDef,
        cells: &[Option<String>],
    ) -> Result<()> {
        let deleted = self.rows.iter().position(|row| row[0] == cells[0]);
        match deleted.filter(|_| self.mode == WriteMode::Soft) {
            Some(row) => self.update(table, row, cells),
            None => self.insert(table, cells),
        }
    }

    fn update(&mut self, table: &TableDef, row: usize, cells: &[Option<String>]) -> Result<()> {
        for (index, cell) in self.indices(table)?.into_iter().zip(cells) {
            self.rows[row][index] = cell.clone();
        }
        Ok(())
    }

    pub(super) fn upsert(&mut self, table: &TableDef, cells: &[Option<String>]) -> Result<()> {
        match self.matches(table, cells)?.first() {
            Some(&row) if !table.is_keyless() => self.update(table, row, cells),
            _ => self.insert(table, cells),
        }
    }

    /// Takes a row of a work table apart, and looks up its unchanged cells.
    fn resolve<'a>(&self, table: &TableDef, row: &'a Row) -> Result<Change<'a>> {
        let layout = WorkTableLayout::of(table);
        let letter = row[layout.op].as_deref().unwrap_or_default();
        let mut cells = row[..layout.op].to_vec();
        let Some(Some(unchanged)) = row.get(layout.unchanged_list) else {
            return Ok(Change { letter, cells, is_whole: true, has_unchanged_cells: false });
        };
        let old_rows = self.matches(table, &row[layout.pre_image_key..])?;
        if let Some(&old) = old_rows.first() {
            let indices = self.indices(table)?;
            for column in unchanged.split(',').filter_map(|column| column.parse::<usize>().ok()) {
                cells[column] = self.rows[old][indices[column]].clone();
            }
        }
        Ok(Change { letter, cells, is_whole: !old_rows.is_empty(), has_unchanged_cells: true })
    }

    /// Carries out the rows of a work table as sets: removals, then updates and inserts.
    pub(super) fn change(&mut self, table: &TableDef, rows: &[Row]) -> Result<RowCounts> {
        let changes = rows.iter().map(|row| self.resolve(table, row));
        let changes = changes.collect::<Result<Vec<_>>>()?;
        let mut counts = RowCounts::default();
        if changes.iter().any(|change| change.has_unchanged_cells) {
            let found =
                changes.iter().filter(|change| change.has_unchanged_cells && change.is_whole);
            counts.pre_images_found = Some(found.count());
        }
        for change in changes.iter().filter(|change| matches!(change.letter, "D" | "X")) {
            if let Some(&row) = self.matches(table, &change.cells)?.first() {
                self.retire(table, row, &change.cells)?;
                counts.deleted += 1;
            }
        }
        for change in changes.iter().filter(|change| change.is_whole) {
            let found = self.matches(table, &change.cells)?;
            match (change.letter, found.first().filter(|_| !table.is_keyless())) {
                ("U" | "M", Some(&row)) => self.update(table, row, &change.cells)?,
                ("I", _) if self.mode == WriteMode::History => self.insert(table, &change.cells)?,
                ("I" | "M", None) => self.insert_or_revive(table, &change.cells)?,
                _ => continue,
            }
            counts.written += 1;
        }
        Ok(counts)
    }
}
