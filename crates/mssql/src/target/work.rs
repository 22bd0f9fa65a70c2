//! Temporary work tables, and how rows get into them.
//!
//! A row has room for only so many values of the types that they travel in. So a wide table's
//! columns are spread over several work tables, which are joined by row number.

use std::borrow::Cow;
use std::hash::{DefaultHasher, Hash, Hasher};

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrayRef};
use piste_connector::{InlineLimits, WorkTableLayout, WriteBatch};
use piste_model::{LogicalType, Result, TableDef, text};
use tiberius::{ColumnData, ToSql};

use super::types::staged;
use crate::connection::Connection;
use crate::sql::list;

const COLUMNS_PER_PART: usize = 250;
/// The driver refuses a larger value in a bulk load. Text takes two bytes for each of its units.
const MAX_BULK_BYTES: usize = 65_535;
const MAX_PARAMETERS: usize = 2098;
const MAX_VALUES_ROWS: usize = 1000;

pub(super) struct Work {
    name: String,
    types: Vec<&'static str>,
    /// The columns from this one on are the layout's own, and all in the first part.
    flag: usize,
}

impl Work {
    pub(super) fn of(table: &TableDef) -> Self {
        let (types, mut hasher) = (
            WorkTableLayout::columns(table).map(|(logical, _)| staged(logical)).collect::<Vec<_>>(),
            DefaultHasher::new(),
        );
        (&types, table.columns.len()).hash(&mut hasher);
        Self { name: format!("#piste_{:016x}", hasher.finish()), types, flag: table.columns.len() }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    fn parts(&self) -> std::ops::Range<usize> {
        0..self.flag.div_ceil(COLUMNS_PER_PART)
    }

    fn part_of(&self, column: usize) -> usize {
        if column < self.flag { column / COLUMNS_PER_PART } else { 0 }
    }

    /// The alias of the part that has the column.
    pub(super) fn alias(&self, column: usize) -> String {
        Some(self.part_of(column))
            .filter(|&part| part > 0)
            .map_or("S".to_owned(), |part| format!("S{part}"))
    }

    pub(super) fn cell(&self, column: usize) -> String {
        format!("{}.C{column}", self.alias(column))
    }

    pub(super) fn from(&self) -> String {
        let others: String = self
            .parts()
            .skip(1)
            .map(|part| format!(" JOIN {0}_{part} AS S{part} ON S{part}.N = S.N", self.name))
            .collect();
        format!("{}_0 AS S{others}", self.name)
    }

    /// Must be sent as a plain batch, or the tables would end with it.
    pub(super) fn create_sql(&self) -> String {
        let create = |part| {
            let declare = |index: usize| {
                format!(
                    "C{index} {}{} NULL",
                    self.types[index],
                    if self.types[index].starts_with('n') {
                        " COLLATE DATABASE_DEFAULT"
                    } else {
                        ""
                    }
                )
            };
            let columns = list(
                (0..self.types.len()).filter(|&index| self.part_of(index) == part).map(declare),
            );
            format!(
                "IF OBJECT_ID(N'tempdb..{0}_{part}') IS NULL CREATE TABLE {0}_{part} (N bigint NOT NULL, {columns})",
                self.name
            )
        };
        self.parts().map(create).collect::<Vec<_>>().join("; ")
    }

    /// Replaces the rows with the parcel's.
    pub(super) async fn fill(&self, connection: &mut Connection, cargo: &Cargo) -> Result<()> {
        for part in self.parts() {
            let table = format!("{}_{part}", self.name);
            let columns: Vec<_> =
                (0..cargo.width()).filter(|&index| self.part_of(index) == part).collect();
            let names: Vec<_> = std::iter::once("N".to_owned())
                .chain(columns.iter().map(|index| format!("C{index}")))
                .collect();
            let rows = || cargo.rows(&columns);
            let in_bulk = |row: &Vec<ColumnData<'_>>| {
                cargo.inline.is_none() && row.iter().all(|cell| size(cell) <= MAX_BULK_BYTES)
            };
            let mut prelude = format!("TRUNCATE TABLE {table}; ");
            if cargo.inline.is_none() {
                connection.batch(&std::mem::take(&mut prelude)).await?;
                let names: Vec<_> = names.iter().map(String::as_str).collect();
                connection.bulk_load(&table, &names, rows().filter(in_bulk)).await?;
            }
            let others: Vec<_> = rows().filter(|row| !in_bulk(row)).collect();
            let limits = cargo.inline.unwrap_or(InlineLimits { rows: usize::MAX, bytes: 64 << 20 });
            let limits = InlineLimits {
                rows: limits.rows.min(MAX_VALUES_ROWS).min(MAX_PARAMETERS / names.len()),
                ..limits
            };
            for chunk in limits.chunks(&others, |row| row.iter().map(size).sum()) {
                let mut cells = Vec::new();
                let tuples =
                    list(chunk.iter().map(|row| tuple(row, &mut cells)).collect::<Vec<_>>());
                let sql = format!(
                    "{}INSERT INTO {table} ({}) VALUES {tuples}",
                    std::mem::take(&mut prelude),
                    names.join(", ")
                );
                connection
                    .rows(&sql, &cells.iter().map(|cell| cell as &dyn ToSql).collect::<Vec<_>>())
                    .await?;
            }
        }
        Ok(())
    }
}

struct Parameter<'a>(&'a ColumnData<'a>);

impl ToSql for Parameter<'_> {
    fn to_sql(&self) -> ColumnData<'_> {
        self.0.clone()
    }
}

/// Adds the row's values to `parameters`. The driver would send a NULL with no type, which not
/// every server takes.
fn tuple<'a>(row: &'a [ColumnData<'a>], parameters: &mut Vec<Parameter<'a>>) -> String {
    use ColumnData::{Binary, Bit, F32, F64, I16, I32, I64, U8};
    let term = |cell: &'a ColumnData<'a>| match cell {
        Bit(None)
        | U8(None)
        | I16(None)
        | I32(None)
        | I64(None)
        | F32(None)
        | F64(None)
        | Binary(None)
        | ColumnData::String(None) => "NULL".to_owned(),
        value => {
            parameters.push(Parameter(value));
            format!("@P{}", parameters.len())
        }
    };
    format!("({})", list(row.iter().map(term).collect::<Vec<_>>()))
}

/// At least its bytes on the wire.
fn size(cell: &ColumnData<'_>) -> usize {
    match cell {
        ColumnData::String(Some(text)) => 2 * text.len(),
        ColumnData::Binary(Some(bytes)) => bytes.len(),
        _ => size_of::<i64>(),
    }
}

/// A parcel's rows in the types that they travel in.
pub(super) struct Cargo {
    pieces: Vec<Vec<ArrayRef>>,
    inline: Option<InlineLimits>,
}

impl Cargo {
    pub(super) fn new(parcel: &WriteBatch) -> Self {
        let convert = |(&logical, array): (&LogicalType, &ArrayRef)| match staged(logical) {
            "nvarchar(max)" => std::sync::Arc::new(text::column(logical, array)),
            _ => array.clone(),
        };
        Self {
            pieces: parcel
                .pieces
                .iter()
                .map(|rows| parcel.types.iter().zip(&rows.columns).map(convert).collect())
                .collect(),
            inline: parcel.inline,
        }
    }

    fn width(&self) -> usize {
        self.pieces.first().map_or(0, Vec::len)
    }

    /// Each row's number and its cells in these columns.
    fn rows<'a>(
        &'a self,
        columns: &'a [usize],
    ) -> impl Iterator<Item = Vec<ColumnData<'a>>> + Send {
        let places = self
            .pieces
            .iter()
            .flat_map(|arrays| (0..arrays[0].len()).map(move |row| (arrays, row)));
        places.zip(0..).map(|((arrays, row), number)| {
            std::iter::once(ColumnData::I64(Some(number)))
                .chain(columns.iter().map(|&index| cell(&arrays[index], row)))
                .collect()
        })
    }
}

fn cell(array: &ArrayRef, row: usize) -> ColumnData<'_> {
    fn number<T: ArrowPrimitiveType>(array: &ArrayRef, row: usize) -> Option<T::Native> {
        array.is_valid(row).then(|| array.as_primitive::<T>().value(row))
    }
    let valid = array.is_valid(row);
    match array.data_type() {
        arrow_schema::DataType::Boolean => {
            ColumnData::Bit(valid.then(|| array.as_boolean().value(row)))
        }
        arrow_schema::DataType::UInt8 => ColumnData::U8(number::<UInt8Type>(array, row)),
        arrow_schema::DataType::Int16 => ColumnData::I16(number::<Int16Type>(array, row)),
        arrow_schema::DataType::Int32 => ColumnData::I32(number::<Int32Type>(array, row)),
        arrow_schema::DataType::Int64 => ColumnData::I64(number::<Int64Type>(array, row)),
        arrow_schema::DataType::Float32 => ColumnData::F32(number::<Float32Type>(array, row)),
        arrow_schema::DataType::Float64 => ColumnData::F64(number::<Float64Type>(array, row)),
        arrow_schema::DataType::Binary => {
            ColumnData::Binary(valid.then(|| Cow::Borrowed(array.as_binary::<i32>().value(row))))
        }
        _ => ColumnData::String(valid.then(|| Cow::Borrowed(array.as_string::<i32>().value(row)))),
    }
}
