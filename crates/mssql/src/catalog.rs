//! Reads tables and their definitions from the system views.

use std::collections::HashMap;

use piste_model::{Column, Generated, Identity, Result};

use crate::connection::{Connection, Row};
pub(crate) use crate::locks::{IDS_PER_QUERY, ObjectId};
use crate::locks::{id_list, read_by_id};
use crate::types::DeclaredType;

// Values of `temporal_type`.
const HISTORY_TABLE: u8 = 1;
const SYSTEM_VERSIONED: u8 = 2;

/// The names of the tables in piste's own schema. It waits for no other session's DDL.
pub(crate) async fn own_table_names(connection: &mut Connection) -> Result<Vec<String>> {
    let sql = "SELECT name FROM sys.tables WITH (NOLOCK) WHERE schema_id = SCHEMA_ID(N'piste')";
    connection.rows(sql, &[]).await?.iter().map(|row| row.text(0)).collect()
}

/// A table's definition, as the catalogue has it.
#[derive(Debug, Default)]
pub(crate) struct CatalogTable {
    /// All columns but the computed ones and a column set.
    pub(crate) columns: Vec<Column>,
    /// The names of the computed columns. CDC gives NULL for these, whatever they hold.
    pub(crate) computed_columns: Vec<String>,
    /// Those of them whose expressions this login may see.
    computed: Vec<Generated>,
    /// What kind of table it is, if CDC refuses that kind.
    pub(crate) refused_kind: Option<&'static str>,
    /// A column that Always Encrypted protects.
    pub(crate) encrypted_column: Option<String>,
    /// The names of the `char`, `varchar` and `text` columns in another code page than the database's.
    pub(crate) other_code_pages: Vec<String>,
    /// The ids of the partitions that hold its rows, in order.
    pub(crate) partitions: Vec<i64>,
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

    /// The computed columns, each with the columns that it reads.
    pub(crate) fn computed(&self) -> Vec<Generated> {
        let with_inputs = |computed: &Generated| {
            let inputs =
                self.columns.iter().filter(|column| mentions(&computed.expression, &column.name));
            Generated { inputs: inputs.map(|column| column.id).collect(), ..computed.clone() }
        };
        self.computed.iter().map(with_inputs).collect()
    }

    /// Takes in a row of [`properties_sql`].
    fn set_properties(&mut self, row: &Row) -> Result<()> {
        self.has_cdc = row.get(1)?;
        self.is_temporal = row.get::<u8>(2)? == SYSTEM_VERSIONED;
        self.has_row_level_security = row.get::<i32>(3)? > 0;
        let is_set = |column| row.by_name(column) == Some(true);
        let kinds = [
            (row.get::<u8>(2)? == HISTORY_TABLE, "the history of a temporal table"),
            (row.get::<i32>(4)? > 0, "a clustered columnstore table"),
            (is_set("is_memory_optimized"), "a memory-optimized table"),
            (is_set("is_external"), "an external table"),
            (is_set("is_node") || is_set("is_edge"), "a graph table"),
            (row.by_name::<u8>("ledger_type").is_some_and(|kind| kind != 0), "a ledger table"),
        ];
        self.refused_kind = kinds.into_iter().find(|(applies, _)| *applies).map(|(_, kind)| kind);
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
        if row.optional::<i32>(17)?.is_some() {
            self.encrypted_column = Some(row.text(2)?);
        }
        if is_column_set {
            self.has_column_set = true;
        } else if is_computed {
            self.computed_columns.push(row.text(2)?);
            self.computed.extend(parse_computed(row)?);
        } else {
            if row.get::<i32>(18)? == 1 {
                self.other_code_pages.push(row.text(2)?);
            }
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
    let mut rows = Vec::new();
    for ids in ids.chunks(IDS_PER_QUERY) {
        rows.extend(connection.rows(&describe_sql(&id_list(ids)), &[]).await?);
    }
    parse_tables(&rows)
}

/// The definitions of some tables, of which others are locked by DDL that is not committed.
pub(crate) struct Described {
    pub(crate) tables: HashMap<ObjectId, CatalogTable>,
    pub(crate) locked: Vec<ObjectId>,
}

/// As [`describe_tables`], but it waits for no lock, and also reads their partitions.
pub(crate) async fn describe_unlocked(
    connection: &mut Connection,
    ids: &[ObjectId],
) -> Result<Described> {
    let query = |ids: &str| format!("{}; {}", describe_sql(ids), partitions_sql(ids));
    let found = read_by_id(connection, ids, query).await?;
    Ok(Described { tables: parse_tables(&found.rows)?, locked: found.locked })
}

fn describe_sql(ids: &str) -> String {
    [columns_sql(ids), unique_indexes_sql(ids), properties_sql(ids)].join("; ")
}

fn parse_tables(rows: &[Row]) -> Result<HashMap<ObjectId, CatalogTable>> {
    let mut tables: HashMap<ObjectId, CatalogTable> = HashMap::new();
    for row in rows {
        let table = tables.entry(row.get(0)?).or_default();
        match row.result_set() {
            0 => table.add_column(row)?,
            1 => table.add_index_column(row)?,
            2 => table.set_properties(row)?,
            _ => table.partitions.push(row.get(1)?),
        }
    }
    Ok(tables)
}

/// A query with one row for each column of the tables.
fn columns_sql(ids: &str) -> String {
    // 65001 is UTF-8, which holds the characters of every code page.
    let database_code_page = "CAST(COLLATIONPROPERTY(\
        CAST(DATABASEPROPERTYEX(DB_NAME(), 'Collation') AS nvarchar(128)), 'CodePage') AS int)";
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
             THEN 1 ELSE 0 END, \
           c.encryption_type, \
           CASE WHEN c.system_type_id IN (35, 167, 175) AND {database_code_page} <> 65001 \
             AND CAST(COLLATIONPROPERTY(c.collation_name, 'CodePage') AS int) <> {database_code_page} \
             THEN 1 ELSE 0 END, \
           x.definition, x.is_persisted \
         FROM sys.columns AS c LEFT JOIN sys.identity_columns AS n \
           ON n.object_id = c.object_id AND n.column_id = c.column_id \
         LEFT JOIN sys.computed_columns AS x \
           ON x.object_id = c.object_id AND x.column_id = c.column_id \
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

/// A query with one row for each table. Older servers lack some of the last columns.
fn properties_sql(ids: &str) -> String {
    format!(
        "SELECT t.object_id, t.is_tracked_by_cdc, t.temporal_type, \
           (SELECT COUNT(*) FROM sys.security_predicates AS p \
            JOIN sys.security_policies AS s ON s.object_id = p.object_id \
            WHERE p.target_object_id = t.object_id AND p.predicate_type = 0 AND s.is_enabled = 1), \
           (SELECT COUNT(*) FROM sys.indexes AS i WHERE i.object_id = t.object_id AND i.type = 5), \
           t.* \
         FROM sys.tables AS t WHERE t.object_id IN ({ids})"
    )
}

fn partitions_sql(ids: &str) -> String {
    format!(
        "SELECT object_id, partition_id FROM sys.partitions \
         WHERE object_id IN ({ids}) AND index_id IN (0, 1) ORDER BY partition_id"
    )
}

/// Whether a name occurs in some SQL as a whole word.
pub(crate) fn mentions(sql: &str, name: &str) -> bool {
    let text = sql.to_lowercase();
    let name = name.to_lowercase().replace(']', "]]");
    let is_word_character = |character: char| character.is_alphanumeric() || character == '_';
    text.match_indices(&name).any(|(start, _)| {
        let before = &text[..start];
        let after = &text[start + name.len()..];
        !before.ends_with(is_word_character) && !after.starts_with(is_word_character)
    })
}

/// The computed column that a row of [`columns_sql`] describes, without its inputs. `None` if the
/// login may not see its expression.
fn parse_computed(row: &Row) -> Result<Option<Generated>> {
    let Some(definition) = row.optional::<&str>(19)? else { return Ok(None) };
    let storage = if row.optional(20)? == Some(true) { " PERSISTED" } else { "" };
    let expression = format!("{definition}{storage}");
    let column = parse_column(row)?;
    Ok(Some(Generated { column, fingerprint: expression.clone(), expression, inputs: Vec::new() }))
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
