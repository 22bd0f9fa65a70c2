//! The query that reads what a target's tables look like, and the form of its result. No I/O.

use piste_connector::{ExistingTable, TargetColumn};
use piste_model::{Error, Result, TableName};
use serde::Deserialize;

use crate::catalog::queries::{BASE_TYPE, TREE};
use crate::{sql, types};

/// What follows FROM to give, as `i`, the index that finds the rows of the table `c`: its primary
/// key, or else a unique index on plain columns.
pub(super) const KEY_INDEX: &str = "pg_index i WHERE i.indrelid = c.oid AND i.indisunique \
    AND i.indpred IS NULL AND i.indexprs IS NULL ORDER BY i.indisprimary DESC LIMIT 1";

/// A table that exists in the target.
pub(super) struct DescribedTable {
    pub(super) schema: ExistingTable,
    /// If it has triggers, or foreign keys, which are triggers too: the SQL that stops them.
    pub(super) disable_triggers_sql: Option<String>,
}

/// The JSON that [`query`] gives for a table.
#[derive(Deserialize)]
struct TableJson {
    /// NULL for a table without columns.
    columns: Option<Vec<ColumnJson>>,
    key: Option<Vec<String>>,
    #[serde(rename = "unique")]
    unique_indexes: usize,
    /// Whether the key is checked row by row. A replica's session never checks a deferrable one.
    immediate: Option<bool>,
    partitioned: bool,
    #[serde(rename = "firing")]
    fires_triggers: bool,
    #[serde(rename = "deferring")]
    fires_deferred_triggers: bool,
    #[serde(rename = "disabling")]
    disable_triggers_sql: Option<String>,
}

#[derive(Deserialize)]
struct ColumnJson {
    name: String,
    #[serde(rename = "spelled")]
    sql_type: String,
    nullable: bool,
    generated: bool,
    identity: bool,
    collation: Option<String>,
}

impl ColumnJson {
    fn into_column(self) -> TargetColumn {
        let Self { name, sql_type, nullable, generated, identity, collation } = self;
        let logical = Some(types::logical(&sql_type));
        TargetColumn { name, sql_type, logical, nullable, generated, identity, collation }
    }
}

/// A query with one row for each table, in order: its JSON, or NULL if it does not exist.
pub(super) fn query(tables: &[&TableName]) -> String {
    let numbered = |(number, table): (usize, &&TableName)| {
        format!("({number}, {}, {})", sql::literal(&table.schema), sql::literal(&table.table))
    };
    let values = sql::list(tables.iter().enumerate().map(numbered));
    format!(
        "SELECT (SELECT jsonb_build_object(
           'columns', (SELECT jsonb_agg(jsonb_build_object('name', attname, 'spelled', b.spelled, \
               'nullable', NOT attnotnull,
               'generated', attgenerated <> '', 'identity', attidentity = 'a',
               'collation', (SELECT collname FROM pg_collation \
                 WHERE oid = attcollation AND collname <> 'default')) ORDER BY attnum)
             FROM pg_attribute a {BASE_TYPE} \
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
           'key', (SELECT (SELECT jsonb_agg(attname) FROM pg_attribute \
             WHERE attrelid = c.oid AND attnum = ANY (i.indkey)) FROM {KEY_INDEX}),
           'immediate', (SELECT i.indimmediate FROM {KEY_INDEX}),
           'unique', (SELECT count(*) FROM pg_index \
             WHERE indrelid = c.oid AND (indisunique OR indisexclusion)),
           'partitioned', c.relkind = 'p',
           'firing', EXISTS (SELECT FROM pg_trigger \
             WHERE tgenabled IN ('A', 'R') AND tgrelid = ANY ({TREE})),
           'deferring', EXISTS (SELECT FROM pg_trigger \
             WHERE tgenabled IN ('A', 'R') AND tginitdeferred AND tgrelid = ANY ({TREE})),
           'disabling', (SELECT coalesce(string_agg(DISTINCT CASE
               WHEN k.oid IS NULL OR k.contype = 't' \
                 THEN format('ALTER TABLE %s DISABLE TRIGGER %I;', g.tgrelid::regclass, g.tgname)
               WHEN k.conparentid = 0 \
                 THEN format('ALTER TABLE %s DROP CONSTRAINT %I;', \
                   k.conrelid::regclass, k.conname) END, ' '), '')
             FROM pg_trigger g LEFT JOIN pg_constraint k ON k.oid = g.tgconstraint \
             WHERE g.tgenabled = 'O' AND g.tgrelid = ANY ({TREE}) HAVING count(*) > 0))
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace \
         WHERE nspname = t.schema::name AND relname = t.name::name AND relkind IN ('r', 'p'))
         FROM (VALUES {values}) t (number, schema, name) ORDER BY number"
    )
}

/// Reads one row of [`query`], with NULL as an empty text.
pub(super) fn parse(json: &str) -> Result<Option<DescribedTable>> {
    if json.is_empty() {
        return Ok(None);
    }
    let table: TableJson = serde_json::from_str(json).map_err(Error::data)?;
    let key_indexes = if table.key.is_some() { 1 } else { 0 };
    let columns = table.columns.unwrap_or_default();
    let schema = ExistingTable {
        columns: columns.into_iter().map(ColumnJson::into_column).collect(),
        key: table.key.unwrap_or_default(),
        takes_doubled_keys: table.immediate != Some(true),
        has_other_unique_index: table.unique_indexes > key_indexes,
        is_partitioned: table.partitioned,
        fires_triggers: table.fires_triggers,
        fires_deferred_triggers: table.fires_deferred_triggers,
        ..ExistingTable::default()
    };
    Ok(Some(DescribedTable { schema, disable_triggers_sql: table.disable_triggers_sql }))
}
