//! Reads tables and their definitions from the system views.

use std::collections::HashMap;

use piste_connector::{CatalogFinding, ListedTable};
use piste_model::{Column, Identity, Result, TableName};

use crate::connection::{Connection, Row};
use crate::sql;
use crate::types::DeclaredType;

/// The server's id for a table, which survives a rename.
pub(crate) type ObjectId = i32;

/// The most tables that one query asks about. A long IN list is slow to compile.
pub(crate) const IDS_PER_QUERY: usize = 500;
const PAGE_BYTES: u64 = 8192;
/// The `temporal_type` of a table whose history the server keeps.
const SYSTEM_VERSIONED: u8 = 2;

#[derive(Clone, Copy, Default)]
struct TableSize {
    rows: u64,
    bytes: u64,
}

/// Lists all user tables by name, with estimates of their sizes.
pub(crate) async fn list_tables(connection: &mut Connection) -> Result<Vec<ListedTable>> {
    let sql = "SELECT s.name, t.name, t.object_id, CONVERT(nvarchar(23), t.modify_date, 121) \
               FROM sys.tables AS t JOIN sys.schemas AS s ON s.schema_id = t.schema_id \
               WHERE t.is_ms_shipped = 0 ORDER BY s.name, t.name; \
               SELECT p.object_id, SUM(CASE WHEN a.type = 1 THEN p.rows ELSE 0 END), \
                 SUM(a.used_pages) \
               FROM sys.partitions AS p \
               JOIN sys.allocation_units AS a ON a.container_id = p.partition_id \
               WHERE p.index_id IN (0, 1) GROUP BY p.object_id";
    let [table_rows, size_rows] = connection.result_sets(sql, &[]).await?;

    let mut sizes: HashMap<ObjectId, TableSize> = HashMap::new();
    for row in size_rows {
        let rows = row.get::<i64>(1)?.unsigned_abs();
        let pages = row.get::<i64>(2)?.unsigned_abs();
        sizes.insert(row.get(0)?, TableSize { rows, bytes: pages * PAGE_BYTES });
    }
    let mut tables = Vec::new();
    for row in table_rows {
        let object: ObjectId = row.get(2)?;
        let size = sizes.get(&object).copied().unwrap_or_default();
        tables.push(ListedTable {
            name: TableName::new(row.text(0)?, row.text(1)?),
            object: object.into(),
            rows: size.rows,
            bytes: size.bytes,
            schema_fingerprint: row.text(3)?,
            finding: CatalogFinding::Unchanged,
        });
    }
    Ok(tables)
}

/// The names of the tables in piste's own schema.
pub(crate) async fn own_table_names(connection: &mut Connection) -> Result<Vec<String>> {
    let sql = "SELECT name FROM sys.tables WHERE schema_id = SCHEMA_ID(N'piste')";
    connection.rows(sql, &[]).await?.iter().map(|row| row.text(0)).collect()
}

/// A table's definition, as the catalogue has it.
#[derive(Debug, Default)]
pub(crate) struct CatalogTable {
    /// All columns but the computed ones and a column set.
    pub(crate) columns: Vec<Column>,
    /// The names of the computed columns. CDC gives NULL for these, whatever they hold.
    pub(crate) computed_columns: Vec<String>,
    /// It has a column that repeats the sparse columns as XML, which CDC refuses.
    pub(crate) has_column_set: bool,
    /// It has a capture instance, of piste's or of anyone else's.
    pub(crate) has_cdc: bool,
    /// The ids of the columns that only the server writes, such as a temporal table's period.
    pub(crate) generated_columns: Vec<u32>,
    pub(crate) is_temporal: bool,
    /// A column that this login would read masked.
    pub(crate) masked_column: Option<String>,
    /// A filter may hide rows from a load.
    pub(crate) has_row_level_security: bool,
    /// The column ids of each unique index, the primary key's first.
    unique_indexes: Vec<Vec<u32>>,
}

impl CatalogTable {
    /// The unique indexes over captured columns, as indices into `columns`.
    pub(crate) fn keys(&self) -> impl Iterator<Item = Vec<usize>> {
        let index_of = |id: &u32| self.columns.iter().position(|column| column.id == *id);
        self.unique_indexes.iter().filter_map(move |ids| ids.iter().map(index_of).collect())
    }

    /// The primary key; else a unique index, preferably one without NULLs; else no columns.
    pub(crate) fn best_key(&self) -> Vec<usize> {
        let forbids_null =
            |key: &Vec<usize>| key.iter().all(|&index| !self.columns[index].nullable);
        self.keys().find(forbids_null).or_else(|| self.keys().next()).unwrap_or_default()
    }

    /// Takes in a row of [`properties_sql`].
    fn set_properties(&mut self, row: &Row) -> Result<()> {
        self.has_cdc = row.get(1)?;
        self.is_temporal = row.get::<u8>(2)? == SYSTEM_VERSIONED;
        self.has_row_level_security = row.get::<i32>(3)? > 0;
        Ok(())
    }

    /// Takes in a row of [`columns_sql`].
    fn add_column(&mut self, row: &Row) -> Result<()> {
        let is_computed: bool = row.get(9)?;
        let is_column_set: bool = row.get(10)?;
        let is_generated = row.get::<u8>(15)? != 0;
        let is_masked = row.get::<i32>(16)? == 1;
        if is_generated {
            self.generated_columns.push(row.unsigned(1)?);
        }
        if is_masked {
            self.masked_column = Some(row.text(2)?);
        }
        if is_column_set {
            self.has_column_set = true;
        } else if is_computed {
            self.computed_columns.push(row.text(2)?);
        } else {
            self.columns.push(parse_column(row)?);
        }
        Ok(())
    }

    /// Takes in a row of [`unique_indexes_sql`].
    fn add_index_column(&mut self, row: &Row) -> Result<()> {
        let key_ordinal: u8 = row.get(1)?;
        let column_id = row.unsigned(2)?;
        match self.unique_indexes.last_mut() {
            Some(index) if key_ordinal > 1 => index.push(column_id),
            _ => self.unique_indexes.push(vec![column_id]),
        }
        Ok(())
    }
}

/// Reads the definitions of these tables. One that does not exist is left out.
pub(crate) async fn describe_tables(
    connection: &mut Connection,
    ids: &[ObjectId],
) -> Result<HashMap<ObjectId, CatalogTable>> {
    let mut tables: HashMap<ObjectId, CatalogTable> = HashMap::new();
    for ids in ids.chunks(IDS_PER_QUERY) {
        let ids = sql::list(ids.iter().map(ToString::to_string));
        let sql = [columns_sql(&ids), unique_indexes_sql(&ids), properties_sql(&ids)].join("; ");
        let [columns, index_columns, properties] = connection.result_sets(&sql, &[]).await?;
        for row in properties {
            tables.entry(row.get(0)?).or_default().set_properties(&row)?;
        }
        for row in columns {
            tables.entry(row.get(0)?).or_default().add_column(&row)?;
        }
        for row in index_columns {
            tables.entry(row.get(0)?).or_default().add_index_column(&row)?;
        }
    }
    Ok(tables)
}

/// A query with one row for each column of the tables.
fn columns_sql(ids: &str) -> String {
    // Type ids from 256 on are aliases, except those of CLR types, whose base is 240.
    format!(
        "SELECT c.object_id, c.column_id, c.name, \
           COALESCE(TYPE_NAME(CASE WHEN c.system_type_id = 240 OR c.user_type_id < 256 \
             THEN c.user_type_id ELSE c.system_type_id END), N'clr'), \
           c.max_length, c.precision, c.scale, c.is_nullable, c.is_identity, c.is_computed, \
           c.is_column_set, c.collation_name, \
           TRY_CAST(n.seed_value AS bigint), TRY_CAST(n.increment_value AS bigint), \
           (SELECT COUNT(*) FROM sys.foreign_key_columns AS f JOIN sys.identity_columns AS r \
              ON r.object_id = f.referenced_object_id AND r.column_id = f.referenced_column_id \
            WHERE f.parent_object_id = c.object_id AND f.parent_column_id = c.column_id), \
           c.generated_always_type, \
           CASE WHEN c.is_masked = 1 \
             AND HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), N'DATABASE', N'UNMASK') = 0 \
             THEN 1 ELSE 0 END \
         FROM sys.columns AS c LEFT JOIN sys.identity_columns AS n \
           ON n.object_id = c.object_id AND n.column_id = c.column_id \
         WHERE c.object_id IN ({ids}) ORDER BY c.object_id, c.column_id"
    )
}

/// A query with one row for each key column of each unique index that covers a whole table.
fn unique_indexes_sql(ids: &str) -> String {
    format!(
        "SELECT i.object_id, k.key_ordinal, k.column_id FROM sys.indexes AS i \
         JOIN sys.index_columns AS k ON k.object_id = i.object_id AND k.index_id = i.index_id \
         WHERE i.object_id IN ({ids}) AND i.is_unique = 1 AND i.has_filter = 0 \
           AND i.is_disabled = 0 AND k.key_ordinal > 0 \
         ORDER BY i.object_id, i.is_primary_key DESC, i.index_id, k.key_ordinal"
    )
}

/// A query with one row for each table.
fn properties_sql(ids: &str) -> String {
    format!(
        "SELECT t.object_id, t.is_tracked_by_cdc, t.temporal_type, \
           (SELECT COUNT(*) FROM sys.security_predicates AS p \
            JOIN sys.security_policies AS s ON s.object_id = p.object_id \
            WHERE p.target_object_id = t.object_id AND p.predicate_type = 0 AND s.is_enabled = 1) \
         FROM sys.tables AS t WHERE t.object_id IN ({ids})"
    )
}

/// The column that a row of [`columns_sql`] describes.
fn parse_column(row: &Row) -> Result<Column> {
    let declared = DeclaredType {
        name: row.get(3)?,
        max_length: row.get(4)?,
        precision: row.get(5)?,
        scale: row.get(6)?,
    };
    let (logical, native) = declared.resolve();
    let nullable = row.get(7)?;
    let mut column = Column::new(row.unsigned(1)?, row.get(2)?, logical, &native, nullable);
    let is_identity: bool = row.get(8)?;
    if is_identity {
        let seed = row.optional(12)?.unwrap_or(1);
        let increment = row.optional(13)?.unwrap_or(1);
        column.identity = Some(Identity { seed, increment });
    }
    column.collation = row.optional::<&str>(11)?.map(str::to_owned);
    column.refers_to_identity = row.get::<i32>(14)? > 0;
    Ok(column)
}

#[cfg(test)]
#[test]
fn the_best_key_has_only_captured_columns_and_preferably_no_nulls() {
    use crate::fixtures::{int, nvarchar};
    let best_key = |unique_indexes| {
        let columns = vec![nvarchar(1, "email", 50), int(3, "number")];
        CatalogTable { columns, unique_indexes, ..CatalogTable::default() }.best_key()
    };
    assert_eq!(best_key(vec![vec![1], vec![3]]), [1]);
    assert_eq!(best_key(vec![vec![2, 3], vec![1]]), [0]);
    assert!(best_key(vec![vec![2]]).is_empty());
}
