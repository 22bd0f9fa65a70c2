//! The types of each source, with their extreme values, as tables of related types.

mod postgres;
mod sql_server;

use piste_home::{MSSQL, POSTGRES};
use piste_model::{Column, LogicalType};

use crate::row::{Cell, Row};

/// The ids of a sample table's rows start with these, by how the rows get their values.
pub(crate) const LOADED: usize = 100;
pub(crate) const INSERTED: usize = 200;
pub(crate) const UPDATED: usize = 300;
/// This row is loaded with values, and then set to NULL.
pub(crate) const CLEARED: usize = 400;

/// One value of a type.
#[derive(Clone)]
pub(crate) struct Sample {
    /// As a trail holds it.
    pub(crate) text: String,
    /// The source's SQL for it, if that is not a cast of the text.
    pub(crate) sql: Option<&'static str>,
    /// What it becomes in a target of another type than the source, if not the same.
    pub(crate) converted: Option<&'static str>,
    /// The types of target that cannot hold it.
    unfit_for: &'static [&'static str],
}

impl Sample {
    fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), sql: None, converted: None, unfit_for: &[] }
    }

    fn written_as(self, sql: &'static str) -> Self {
        Self { sql: Some(sql), ..self }
    }

    fn converted_to(self, text: &'static str) -> Self {
        Self { converted: Some(text), ..self }
    }

    fn unfit_for(self, targets: &'static [&'static str]) -> Self {
        Self { unfit_for: targets, ..self }
    }
}

/// A type, and its values.
pub(crate) struct SampleColumn {
    /// As the source's catalogue spells it.
    pub(crate) native: &'static str,
    pub(crate) logical: LogicalType,
    pub(crate) samples: Vec<Sample>,
}

impl SampleColumn {
    fn new(native: &'static str, logical: LogicalType, texts: &[&str]) -> Self {
        Self { native, logical, samples: texts.iter().copied().map(Sample::new).collect() }
    }

    fn and(mut self, sample: Sample) -> Self {
        self.samples.push(sample);
        self
    }
}

/// Related types of one source. As a table they follow a key column `id`.
pub(crate) struct SampleTable {
    /// What the types have in common, which names their check.
    pub(crate) family: &'static str,
    /// The source's `dbtype`.
    pub(crate) dialect: &'static str,
    pub(crate) columns: Vec<SampleColumn>,
}

/// The sample tables of every type of source.
pub(crate) fn tables() -> Vec<SampleTable> {
    let mut tables = Vec::new();
    for (dialect, families) in [(MSSQL, sql_server::families()), (POSTGRES, postgres::families())] {
        for (family, columns) in families {
            tables.push(SampleTable { family, dialect, columns });
        }
    }
    tables
}

/// The key column of a scratch table, as a source of this `dbtype` defines it.
pub(crate) fn id_column(dialect: &str) -> Column {
    let native = if dialect == MSSQL { "int" } else { "integer" };
    let nullable = false;
    Column::new(1, "id", LogicalType::Int32, native, nullable)
}

impl SampleTable {
    /// Leaves out the values that a target of this `dbtype` cannot hold.
    pub(crate) fn fit_to(&mut self, target: &str) {
        for column in &mut self.columns {
            column.samples.retain(|sample| !sample.unfit_for.contains(&target));
        }
    }

    /// The table's columns, with its key first.
    pub(crate) fn definitions(&self) -> Vec<Column> {
        let nullable = true;
        let mut definitions = vec![id_column(self.dialect)];
        for (id, column) in (2..).zip(&self.columns) {
            let name = format!("c{id}");
            definitions.push(Column::new(id, &name, column.logical, column.native, nullable));
        }
        definitions
    }

    /// Rows that together have every value, with ids from `first_id` on. `cell` writes a value.
    pub(crate) fn rows(
        &self,
        first_id: usize,
        cell: impl Fn(&SampleColumn, &Sample) -> Cell,
    ) -> Vec<Row> {
        let count = self.columns.iter().map(|column| column.samples.len()).max().unwrap_or(0);
        let row = |index: usize| {
            let mut row = vec![Cell::from(first_id + index)];
            for column in &self.columns {
                let sample = column.samples.get(index);
                row.push(sample.map_or(Cell::Null, |sample| cell(column, sample)));
            }
            row
        };
        (0..count).map(row).collect()
    }

    /// The rows that the table has when it is loaded.
    pub(crate) fn first_rows(&self, cell: impl Fn(&SampleColumn, &Sample) -> Cell) -> Vec<Row> {
        let mut rows = self.rows(LOADED, &cell);
        rows.extend(self.rows(UPDATED, |_, _| Cell::Null));
        rows.extend(self.rows(CLEARED, &cell).into_iter().take(1));
        rows
    }

    /// The new rows of the updates that follow the load.
    pub(crate) fn updates(&self, cell: impl Fn(&SampleColumn, &Sample) -> Cell) -> Vec<Row> {
        let mut rows = self.rows(UPDATED, cell);
        rows.extend(self.rows(CLEARED, |_, _| Cell::Null).into_iter().take(1));
        rows
    }

    /// The rows that it has after those updates, and after the inserts.
    pub(crate) fn last_rows(&self, cell: impl Fn(&SampleColumn, &Sample) -> Cell) -> Vec<Row> {
        [self.rows(LOADED, &cell), self.rows(INSERTED, &cell), self.updates(&cell)].concat()
    }
}

/// A value as a trail holds it.
pub(crate) fn in_trail(_: &SampleColumn, sample: &Sample) -> Cell {
    Cell::from(sample.text.as_str())
}

/// Text of this length that does not compress, so that a database stores it outside its row.
pub(crate) fn large_text(chars: usize) -> String {
    let mut state: u64 = 1;
    let next_letter = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        char::from(b'a' + ((state >> 33) % 26) as u8)
    };
    (0..chars).map(next_letter).collect()
}

// The values that both sources have.

const MAX_38_DIGITS: &str = "99999999999999999999999999999999999999";
const DECIMALS_38_10: &[&str] = &[
    "-9999999999999999999999999999.9999999999",
    "1234567890123456789012345678.0123456789",
    "0.0000000001",
];
const DECIMALS_38_38: &[&str] = &["-0.12345678901234567890123456789012345678"];
const FLOATS_32: &[&str] =
    &["-3.4028234663852886e38", "1.1754943508222875e-38", "0.10000000149011612"];
const FLOATS_64: &[&str] =
    &["1.7976931348623157e308", "-2.2250738585072014e-308", "0.30000000000000004", "0"];
const DATES: &[&str] = &["0001-01-01", "9999-12-31", "1582-10-10"];
const TIMESTAMPS: &[&str] =
    &["0001-01-01T00:00:00.000001", "9999-12-31T23:59:59.999999", "1969-12-31T23:59:59.999999"];
const UUIDS: &[&str] =
    &["00112233-4455-6677-8899-aabbccddeeff", "ffffffff-ffff-ffff-ffff-ffffffffffff"];
/// Text that passes for NULL, or that a careless writer would trim or take for SQL.
const AWKWARD_TEXTS: &[&str] =
    &["", " a ", r"\N", "NULL", "'\"\\ $$ -- ; ? %", "a\tb\r\nc", "a\\\nb", "é日本語 😀"];
