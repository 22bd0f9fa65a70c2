//! Temporary work tables, and how rows get into them.
//!
//! A row has room for only so many values of the types that they travel in. So a wide table's
//! columns are spread over several *parts*: temporary tables that are joined by the row number `N`.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use piste_connector::{InlineLimits, WorkTableLayout};
use piste_model::{Result, TableDef};
use tiberius::{ColumnData, ToSql};

use super::encoded_rows::EncodedRows;
use super::types::{is_text, transfer_type};
use crate::connection::Connection;
use crate::decode::is_null;
use crate::sql::list;

const COLUMNS_PER_PART: usize = 250;
/// The driver refuses a larger value in a bulk load.
const MAX_BULK_VALUE_BYTES: usize = 65_535;
const MAX_PARAMETERS: usize = 2098;
const MAX_ROWS_PER_INSERT: usize = 1000;
/// The limits of an INSERT of rows that are too large for a bulk load.
const LARGE_ROW_LIMITS: InlineLimits = InlineLimits { rows: usize::MAX, bytes: 64 << 20 };

/// The work table for one list of column types. Tables with the same types share it.
pub(super) struct WorkTable {
    /// Each part's name is this and the part's number.
    name: String,
    /// The type of each column of the [`WorkTableLayout`].
    types: Vec<&'static str>,
    /// How many of the columns are the table's. The layout's own follow, all in the first part.
    table_columns: usize,
}

impl WorkTable {
    pub(super) fn of(table: &TableDef) -> Self {
        let types: Vec<_> =
            WorkTableLayout::columns(table).map(|(logical, _)| transfer_type(logical)).collect();
        let table_columns = table.columns.len();
        let mut hasher = DefaultHasher::new();
        types.hash(&mut hasher);
        table_columns.hash(&mut hasher);
        Self { name: format!("#piste_{:016x}", hasher.finish()), types, table_columns }
    }

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    fn parts(&self) -> Range<usize> {
        0..self.table_columns.div_ceil(COLUMNS_PER_PART)
    }

    fn part_name(&self, part: usize) -> String {
        format!("{}_{part}", self.name)
    }

    fn part_of(&self, column: usize) -> usize {
        if column < self.table_columns { column / COLUMNS_PER_PART } else { 0 }
    }

    /// Those of the first `column_count` columns that are in a part.
    fn columns_in(&self, part: usize, column_count: usize) -> Vec<usize> {
        (0..column_count).filter(|&column| self.part_of(column) == part).collect()
    }

    /// The alias, in [`Self::joined_parts`], of the part that has a column.
    pub(super) fn alias(&self, column: usize) -> String {
        match self.part_of(column) {
            0 => "S".to_owned(),
            part => format!("S{part}"),
        }
    }

    /// A column's value in a row of [`Self::joined_parts`].
    pub(super) fn cell(&self, column: usize) -> String {
        format!("{}.C{column}", self.alias(column))
    }

    /// What follows FROM to give whole rows.
    pub(super) fn joined_parts(&self) -> String {
        let mut sql = format!("{} AS S", self.part_name(0));
        for part in self.parts().skip(1) {
            sql.push_str(&format!(" JOIN {} AS S{part} ON S{part}.N = S.N", self.part_name(part)));
        }
        sql
    }

    /// Statements that create the parts. Send them as a plain batch, or the tables end with them.
    pub(super) fn create_sql(&self) -> String {
        let declare = |column: usize| {
            let sql_type = self.types[column];
            // The default would be the collation of tempdb.
            let collate = if is_text(sql_type) { " COLLATE DATABASE_DEFAULT" } else { "" };
            format!("C{column} {sql_type}{collate} NULL")
        };
        let create = |part| {
            let name = self.part_name(part);
            let columns = list(self.columns_in(part, self.types.len()).into_iter().map(declare));
            format!(
                "IF OBJECT_ID(N'tempdb..{name}') IS NULL \
                 CREATE TABLE {name} (N bigint NOT NULL, {columns})"
            )
        };
        self.parts().map(create).collect::<Vec<_>>().join("; ")
    }

    /// Replaces the work table's rows.
    pub(super) async fn fill(&self, connection: &mut Connection, rows: &EncodedRows) -> Result<()> {
        for part in self.parts() {
            let columns = self.columns_in(part, rows.column_count());
            fill_part(connection, &self.part_name(part), &columns, rows).await?;
        }
        Ok(())
    }
}

/// Replaces the rows of one part, which has these columns.
async fn fill_part(
    connection: &mut Connection,
    table: &str,
    columns: &[usize],
    rows: &EncodedRows,
) -> Result<()> {
    let mut names = vec!["N".to_owned()];
    names.extend(columns.iter().map(|index| format!("C{index}")));
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let truncate = format!("TRUNCATE TABLE {table}; ");
    if let Some(limits) = rows.inline {
        let all_rows: Vec<_> = rows.numbered_rows(columns).collect();
        return insert_inline(connection, truncate, table, &names, &all_rows, limits).await;
    }
    connection.batch(&truncate).await?;
    let fits_bulk_load =
        |row: &Vec<ColumnData<'_>>| row.iter().all(|cell| wire_bytes(cell) <= MAX_BULK_VALUE_BYTES);
    connection.bulk_load(table, &names, rows.numbered_rows(columns).filter(fits_bulk_load)).await?;
    let large_rows: Vec<_> =
        rows.numbered_rows(columns).filter(|row| !fits_bulk_load(row)).collect();
    insert_inline(connection, String::new(), table, &names, &large_rows, LARGE_ROW_LIMITS).await
}

/// Inserts rows as parameters. The SQL in `prefix` shares the round trip of the first INSERT.
async fn insert_inline(
    connection: &mut Connection,
    mut prefix: String,
    table: &str,
    column_names: &[&str],
    rows: &[Vec<ColumnData<'_>>],
    mut limits: InlineLimits,
) -> Result<()> {
    limits.rows = limits.rows.min(MAX_ROWS_PER_INSERT).min(MAX_PARAMETERS / column_names.len());
    for chunk in limits.chunks(rows, |row| row.iter().map(wire_bytes).sum()) {
        let mut parameters = Vec::new();
        let tuples = list(chunk.iter().map(|row| values_tuple(row, &mut parameters)));
        let sql =
            format!("{prefix}INSERT INTO {table} ({}) VALUES {tuples}", column_names.join(", "));
        prefix.clear();
        let parameters: Vec<_> = parameters.iter().map(|cell| cell as &dyn ToSql).collect();
        connection.execute(&sql, &parameters).await?;
    }
    Ok(())
}

/// Lets a cell be passed as a parameter.
struct CellParameter<'a>(&'a ColumnData<'a>);

impl ToSql for CellParameter<'_> {
    fn to_sql(&self) -> ColumnData<'_> {
        self.0.clone()
    }
}

/// A row for a VALUES clause, such as `(@P3, NULL, @P4)`. Its values are added to `parameters`.
///
/// The driver would send a NULL with no type, which not every server takes.
fn values_tuple<'a>(row: &'a [ColumnData<'a>], parameters: &mut Vec<CellParameter<'a>>) -> String {
    let mut terms = Vec::with_capacity(row.len());
    for cell in row {
        if is_null(cell) {
            terms.push("NULL".to_owned());
        } else {
            parameters.push(CellParameter(cell));
            terms.push(format!("@P{}", parameters.len()));
        }
    }
    format!("({})", terms.join(", "))
}

/// An upper bound for a value's size on the wire. Text takes two bytes for each of its units.
fn wire_bytes(cell: &ColumnData<'_>) -> usize {
    match cell {
        ColumnData::String(Some(text)) => 2 * text.len(),
        ColumnData::Binary(Some(bytes)) => bytes.len(),
        _ => size_of::<i64>(),
    }
}
