//! What the catalogue says about a source's table. The event trigger reports it in the same form.

use piste_connector::{Adoption, Inspection};
use piste_home::POSTGRES;
use piste_model::{Column, Error, Identity, Result, TableDef, TableId, TableName};
use serde::Deserialize;

use crate::{sql, types};

/// Joins `b.spelled`, the type under any domains of the attribute `a`.
pub(crate) const BASE_TYPE: &str = "CROSS JOIN LATERAL (
      WITH RECURSIVE chain AS (
        SELECT a.atttypid AS id, a.atttypmod AS size, 0 AS depth
        UNION ALL SELECT t.typbasetype, t.typtypmod, depth + 1 FROM chain JOIN pg_catalog.pg_type t ON t.oid = chain.id AND t.typtype = 'd')
      SELECT format_type(id, size) AS spelled FROM chain ORDER BY depth DESC LIMIT 1) b";

/// The table `c` and its partitions. With a join in place of the array, the planner expects a
/// thousand of them, and reads the whole catalogue once for each table.
pub(crate) const TREE: &str =
    "ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid) UNION SELECT c.oid)";

/// The tables that hold the rows of the table `c`, as `l`.
fn leaves() -> String {
    format!("pg_catalog.pg_class l WHERE l.relkind <> 'p' AND l.oid = ANY ({TREE})")
}

/// The sequence that a column owns, or NULL.
fn sequence(table: &str, column: &str) -> String {
    format!(
        "(SELECT jsonb_build_object('seed', s.seqstart, 'increment', s.seqincrement) FROM pg_catalog.pg_depend p
        JOIN pg_catalog.pg_sequence s ON s.seqrelid = p.objid AND p.classid = 'pg_catalog.pg_class'::regclass
        WHERE p.refclassid = 'pg_catalog.pg_class'::regclass AND p.refobjid = {table} AND p.refobjsubid = {column} LIMIT 1)"
    )
}

/// An expression for the definition of the table `c`. A change of it is a change of the table.
pub(crate) fn definition() -> String {
    let leaves = leaves();
    format!(
        "jsonb_build_object(
  'columns', (SELECT coalesce(jsonb_agg(jsonb_build_object(
      'id', a.attnum, 'name', a.attname, 'native', format_type(a.atttypid, a.atttypmod), 'base', b.spelled,
      'type', jsonb_build_array(a.atttypid::int8, a.atttypmod), 'nullable', NOT a.attnotnull, 'generated', a.attgenerated <> '',
      'elidable', a.attlen = -1, 'collation', (SELECT collname FROM pg_catalog.pg_collation WHERE oid = a.attcollation AND collname <> 'default' AND a.attcollation <> (SELECT typcollation FROM pg_catalog.pg_type WHERE oid = a.atttypid))) ORDER BY a.attnum), '[]')
    FROM pg_catalog.pg_attribute a {BASE_TYPE}
    WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
  'key', (SELECT to_jsonb((i.indkey::int2[])[0:i.indnkeyatts - 1]) FROM pg_catalog.pg_index i
    WHERE i.indrelid = c.oid AND i.indimmediate AND CASE c.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END),
  'leaves', (SELECT coalesce(jsonb_agg(jsonb_build_object('object', l.oid::int8, 'full', l.relreplident = 'f', 'logged', l.relpersistence = 'p' AND l.relkind = 'r',
      'keyed', EXISTS (SELECT FROM pg_catalog.pg_index i WHERE i.indrelid = l.oid AND i.indimmediate
        AND CASE l.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END)) ORDER BY l.oid), '[]') FROM {leaves}))"
    )
}

/// An expression for all that [`Described`] reads about the table `c`.
pub(crate) fn description() -> String {
    let (leaves, own) = (leaves(), sequence("c.oid", "a.attnum"));
    let referenced = sequence("k.confrelid", "k.confkey[array_position(k.conkey, a.attnum)]");
    format!(
        "(SELECT d.body || jsonb_build_object('stamp', md5(d.body::text), 'object', c.oid::int8,
  'schema', (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = c.relnamespace), 'table', c.relname,
  'leaf_names', (SELECT coalesce(jsonb_agg(l.oid::regclass::text ORDER BY l.oid), '[]') FROM {leaves}),
  'last_column', c.relnatts,
  'extras', (SELECT coalesce(jsonb_agg(jsonb_build_object('id', a.attnum,
      'missing', CASE WHEN a.atthasmissing THEN (a.attmissingval::text::text[])[1] END,
      'defaulted', a.atthasdef OR a.attidentity <> '' OR (SELECT typdefault IS NOT NULL FROM pg_catalog.pg_type WHERE oid = a.atttypid),
      'sequence', {own},
      'refers_to_identity', EXISTS (SELECT FROM pg_catalog.pg_constraint k
        WHERE k.conrelid = c.oid AND k.contype = 'f' AND {referenced} IS NOT NULL)) ORDER BY a.attnum), '[]')
    FROM pg_catalog.pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped))
  FROM (SELECT {} AS body OFFSET 0) d)",
        definition()
    )
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Described {
    pub(crate) object: i64,
    schema: String,
    table: String,
    pub(crate) stamp: String,
    columns: Vec<Attribute>,
    pub(crate) extras: Vec<Extra>,
    key: Option<Vec<u32>>,
    pub(crate) leaves: Vec<Leaf>,
    leaf_names: Vec<String>,
    pub(crate) last_column: u32,
}

#[derive(Clone, Debug, Deserialize)]
struct Attribute {
    id: u32,
    name: String,
    native: String,
    base: String,
    #[serde(rename = "type")]
    kind: (u32, i32),
    nullable: bool,
    generated: bool,
    elidable: bool,
    collation: Option<String>,
}

/// What can change about a column while its rows and their log stay the same.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Extra {
    pub(crate) id: u32,
    /// What rows from before the column hold in it.
    pub(crate) missing: Option<String>,
    pub(crate) defaulted: bool,
    sequence: Option<Identity>,
    refers_to_identity: bool,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Leaf {
    pub(crate) object: u32,
    full: bool,
    keyed: bool,
    logged: bool,
}

impl Described {
    pub(crate) fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json)
            .map_err(|cause| Error::data(format!("cannot read a table's description: {cause}")))
    }

    pub(crate) fn name(&self) -> TableName {
        TableName::new(&self.schema, &self.table)
    }

    fn logged(&self) -> impl Iterator<Item = (&Attribute, &Extra)> {
        self.columns.iter().zip(&self.extras).filter(|(attribute, _)| !attribute.generated)
    }

    /// Each logged column's type and modifier, as pgoutput gives them.
    pub(crate) fn types(&self) -> Vec<(u32, i32)> {
        self.logged().map(|(attribute, _)| attribute.kind).collect()
    }

    pub(crate) fn table(&self, id: TableId, keyless: bool) -> TableDef {
        let column = |(attribute, extra): (&Attribute, &Extra)| Column {
            identity: extra.sequence,
            refers_to_identity: extra.refers_to_identity,
            collation: attribute.collation.clone(),
            elidable: attribute.elidable,
            ..Column::new(
                attribute.id,
                &attribute.name,
                types::logical(&attribute.base),
                &attribute.native,
                attribute.nullable,
            )
        };
        let columns: Vec<_> = self.logged().map(column).collect();
        let key = self
            .key
            .iter()
            .flatten()
            .filter(|_| !keyless)
            .map(|&id| columns.iter().position(|column| column.id == id));
        let key = key.collect::<Option<_>>().unwrap_or_default();
        TableDef {
            dialect: POSTGRES.into(),
            object: self.object,
            ..TableDef::new(id, self.name(), columns, key)
        }
    }

    /// Why the table cannot be published, with the statements that mend it.
    pub(crate) fn refusal(&self, table: &TableDef) -> Option<Error> {
        let name = self.name();
        let statements = |lacks: &dyn Fn(&Leaf) -> bool, action: &str| {
            let leaves = self.leaves.iter().zip(&self.leaf_names).filter(|(leaf, _)| lacks(leaf));
            Some(
                leaves
                    .map(|(_, name)| format!("ALTER TABLE {name} {action};"))
                    .collect::<Vec<_>>()
                    .join(" "),
            )
            .filter(|sql| !sql.is_empty())
        };
        let problem = if table.columns.is_empty() {
            format!("{name} has no column to replicate. List it in dmlexclude")
        } else if let Some(sql) = statements(&|leaf| !leaf.logged, "SET LOGGED") {
            format!("{name} is not in the log. List it in dmlexclude, or run: {sql}")
        } else {
            let sql = statements(
                &|leaf| !leaf.full && (!leaf.keyed || table.is_keyless()),
                "REPLICA IDENTITY FULL",
            )?;
            format!(
                "{name} has no usable replica identity, so publishing it would make the application's UPDATEs and DELETEs fail. Give it a primary key, list it in dmlexclude, or run: {sql}"
            )
        };
        Some(Error::config(problem))
    }

    pub(crate) fn inspection(&self, adoption: &Adoption) -> Result<Inspection> {
        if self.name() != adoption.name {
            return Err(changed_meanwhile(adoption));
        }
        let table = self.table(adoption.id, adoption.keyless);
        let left_out = self
            .columns
            .iter()
            .filter(|attribute| attribute.generated)
            .map(|attribute| attribute.name.clone())
            .collect();
        Ok(Inspection { refusal: self.refusal(&table), harm: None, table: table.into(), left_out })
    }
}

pub(crate) fn changed_meanwhile(adoption: &Adoption) -> Error {
    Error::transient(format!("{} was dropped or renamed meanwhile", adoption.name))
}

/// A query for the descriptions of these tables.
pub(crate) fn describe_sql(objects: impl Iterator<Item = i64>) -> String {
    format!(
        "SELECT {} FROM pg_catalog.pg_class c WHERE c.oid = ANY ('{{{}}}'::oid[])",
        description(),
        sql::list(objects.map(|object| object.to_string()))
    )
}
