//! What the system views say about tables.

use std::collections::HashMap;

use piste_connector::{Audit, ListedTable};
use piste_model::{Column, Identity, Result, TableName};

use crate::connection::{Connection, Row};
use crate::sql;
use crate::types::Declared;

pub(crate) type ObjectId = i32;

/// A long IN list is slow to compile.
pub(crate) const IDS_PER_QUERY: usize = 500;
const PAGE_BYTES: u64 = 8192;
const SYSTEM_VERSIONED: u8 = 2;

pub(crate) async fn tables(connection: &mut Connection) -> Result<Vec<ListedTable>> {
    let sql = "SELECT s.name, t.name, t.object_id, CONVERT(nvarchar(23), t.modify_date, 121) FROM sys.tables AS t \
               JOIN sys.schemas AS s ON s.schema_id = t.schema_id WHERE t.is_ms_shipped = 0 ORDER BY s.name, t.name; \
               SELECT p.object_id, SUM(CASE WHEN a.type = 1 THEN p.rows ELSE 0 END), SUM(a.used_pages) FROM sys.partitions AS p \
               JOIN sys.allocation_units AS a ON a.container_id = p.partition_id WHERE p.index_id IN (0, 1) GROUP BY p.object_id";
    let [tables, sizes] = connection.results(sql, &[]).await?;
    let size = |row: &Row| {
        Ok((
            row.get::<ObjectId>(0)?,
            (row.get::<i64>(1)?.unsigned_abs(), row.get::<i64>(2)?.unsigned_abs() * PAGE_BYTES),
        ))
    };
    let sizes = sizes.iter().map(size).collect::<Result<HashMap<_, _>>>()?;
    let listed = |row: &Row| {
        let object: ObjectId = row.get(2)?;
        let (rows, bytes) = sizes.get(&object).copied().unwrap_or_default();
        Ok(ListedTable {
            name: TableName::new(row.text(0)?, row.text(1)?),
            object: object.into(),
            rows,
            bytes,
            schema_fingerprint: row.text(3)?,
            audit: Audit::Unchanged,
        })
    };
    tables.iter().map(listed).collect()
}

#[derive(Debug, Default)]
pub(crate) struct CatalogTable {
    pub(crate) columns: Vec<Column>,
    /// CDC gives NULL for these, whatever they hold.
    pub(crate) computed: Vec<String>,
    /// It repeats the sparse columns as XML, and CDC refuses it.
    pub(crate) has_column_set: bool,
    /// Some capture instance has it.
    pub(crate) is_tracked: bool,
    /// The ids of the columns that only the server writes, such as a temporal table's period.
    pub(crate) generated: Vec<u32>,
    pub(crate) is_temporal: bool,
    /// A column that this login would read masked.
    pub(crate) masked: Option<String>,
    /// Row-level security may hide rows from a load.
    pub(crate) is_filtered: bool,
    /// The column ids of each unique index, the primary key's first.
    unique: Vec<Vec<u32>>,
}

impl CatalogTable {
    /// The unique indexes over captured columns, as indices into `columns`.
    pub(crate) fn keys(&self) -> impl Iterator<Item = Vec<usize>> {
        let index_of = |id: &u32| self.columns.iter().position(|column| column.id == *id);
        self.unique.iter().filter_map(move |ids| ids.iter().map(index_of).collect())
    }

    /// The primary key; else a unique index, preferably one without NULLs; else none.
    pub(crate) fn best_key(&self) -> Vec<usize> {
        let nullable = |key: &Vec<usize>| key.iter().any(|&index| self.columns[index].nullable);
        self.keys().min_by_key(nullable).unwrap_or_default()
    }
}

pub(crate) async fn shapes(
    connection: &mut Connection,
    ids: &[ObjectId],
) -> Result<HashMap<ObjectId, CatalogTable>> {
    let mut shapes: HashMap<ObjectId, CatalogTable> = HashMap::new();
    for ids in ids.chunks(IDS_PER_QUERY) {
        let [columns, keys, traits] = connection.results(&shapes_sql(ids), &[]).await?;
        for row in traits {
            let shape = shapes.entry(row.get(0)?).or_default();
            (shape.is_tracked, shape.is_temporal, shape.is_filtered) =
                (row.get(1)?, row.get::<u8>(2)? == SYSTEM_VERSIONED, row.get::<i32>(3)? > 0);
        }
        for row in columns {
            let shape = shapes.entry(row.get(0)?).or_default();
            shape
                .generated
                .extend((row.get::<u8>(15)? != 0).then_some(row.get::<i32>(1)?.unsigned_abs()));
            if row.get::<i32>(16)? == 1 {
                shape.masked = Some(row.text(2)?);
            }
            match (row.get(9)?, row.get(10)?) {
                (_, true) => shape.has_column_set = true,
                (true, _) => shape.computed.push(row.text(2)?),
                _ => shape.columns.push(column(&row)?),
            }
        }
        for row in keys {
            let unique = &mut shapes.entry(row.get(0)?).or_default().unique;
            let column = row.get::<i32>(2)?.unsigned_abs();
            match unique.last_mut() {
                Some(key) if row.get::<u8>(1)? > 1 => key.push(column),
                _ => unique.push(vec![column]),
            }
        }
    }
    Ok(shapes)
}

fn shapes_sql(ids: &[ObjectId]) -> String {
    let ids = sql::list(ids.iter().map(ToString::to_string));
    // Type ids from 256 on are aliases, except those of CLR types, whose base is 240.
    format!(
        "SELECT c.object_id, c.column_id, c.name, \
           COALESCE(TYPE_NAME(CASE WHEN c.system_type_id = 240 OR c.user_type_id < 256 \
             THEN c.user_type_id ELSE c.system_type_id END), N'clr'), \
           c.max_length, c.precision, c.scale, c.is_nullable, c.is_identity, c.is_computed, \
           c.is_column_set, c.collation_name, TRY_CAST(n.seed_value AS bigint), TRY_CAST(n.increment_value AS bigint), \
           (SELECT COUNT(*) FROM sys.foreign_key_columns AS f JOIN sys.identity_columns AS r \
              ON r.object_id = f.referenced_object_id AND r.column_id = f.referenced_column_id \
            WHERE f.parent_object_id = c.object_id AND f.parent_column_id = c.column_id), \
           c.generated_always_type, \
           CASE WHEN c.is_masked = 1 AND HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), N'DATABASE', N'UNMASK') = 0 THEN 1 ELSE 0 END \
         FROM sys.columns AS c LEFT JOIN sys.identity_columns AS n ON n.object_id = c.object_id AND n.column_id = c.column_id \
         WHERE c.object_id IN ({ids}) ORDER BY c.object_id, c.column_id; \
         SELECT i.object_id, k.key_ordinal, k.column_id FROM sys.indexes AS i \
         JOIN sys.index_columns AS k ON k.object_id = i.object_id AND k.index_id = i.index_id \
         WHERE i.object_id IN ({ids}) AND i.is_unique = 1 AND i.has_filter = 0 \
           AND i.is_disabled = 0 AND k.key_ordinal > 0 \
         ORDER BY i.object_id, i.is_primary_key DESC, i.index_id, k.key_ordinal; \
         SELECT t.object_id, t.is_tracked_by_cdc, t.temporal_type, \
           (SELECT COUNT(*) FROM sys.security_predicates AS p JOIN sys.security_policies AS s ON s.object_id = p.object_id \
            WHERE p.target_object_id = t.object_id AND p.predicate_type = 0 AND s.is_enabled = 1) \
         FROM sys.tables AS t WHERE t.object_id IN ({ids})"
    )
}

fn column(row: &Row) -> Result<Column> {
    let declared = Declared {
        name: row.get(3)?,
        max_length: row.get(4)?,
        precision: row.get(5)?,
        scale: row.get(6)?,
    };
    let (logical, native) = declared.resolve();
    let identity = Identity {
        seed: row.optional(12)?.unwrap_or(1),
        increment: row.optional(13)?.unwrap_or(1),
    };
    Ok(Column {
        identity: row.get::<bool>(8)?.then_some(identity),
        refers_to_identity: row.get::<i32>(14)? > 0,
        collation: row.optional::<&str>(11)?.map(str::to_owned),
        ..Column::new(row.get::<i32>(1)?.unsigned_abs(), row.get(2)?, logical, &native, row.get(7)?)
    })
}
