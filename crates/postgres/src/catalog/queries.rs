//! SQL expressions about the table `c` of `pg_class`. None locks a table that is not locked already.
//!
//! A *leaf* is a table that holds rows: a plain table itself, or a partition of a partitioned one.

use crate::sql;
use crate::versions::LOGS_GENERATED_COLUMNS;

/// Joins `b.sql_type`, the type under any domains of the attribute `a`.
pub(crate) const BASE_TYPE: &str = "CROSS JOIN LATERAL (
      WITH RECURSIVE chain AS (
        SELECT a.atttypid AS id, a.atttypmod AS size, 0 AS depth
        UNION ALL SELECT t.typbasetype, t.typtypmod, depth + 1 FROM chain JOIN pg_catalog.pg_type t ON t.oid = chain.id AND t.typtype = 'd')
      SELECT format_type(id, size) AS spelled FROM chain ORDER BY depth DESC LIMIT 1) b";

/// An array of the table and its partitions. `pg_partition_tree` would lock them all.
pub(crate) const TREE: &str = "CASE WHEN c.relkind = 'p' THEN ARRAY(
      WITH RECURSIVE members AS (SELECT c.oid AS id UNION ALL SELECT i.inhrelid FROM members JOIN pg_catalog.pg_inherits i ON i.inhparent = members.id)
      SELECT id FROM members) ELSE ARRAY[c.oid] END";

/// The tables that hold the rows, as `l`. With a join in place of the array `tree.ids`, the planner
/// expects a thousand of them, and reads the whole catalogue once for each table.
pub(crate) const LEAVES: &str =
    "pg_catalog.pg_class l WHERE l.relkind <> 'p' AND l.oid = ANY (tree.ids)";

/// The first object id that is not built in.
const FIRST_OWN_OID: u32 = 16_384;

/// A definition lists this many of a table's newest partitions.
pub(crate) const MAX_PARTITIONS: usize = 200;

/// The names of piste's event triggers, as an SQL list.
pub(crate) const TRIGGERS: &str = "'piste_create', 'piste_ddl', 'piste_drop', 'piste_rewrite'";

/// An expression that changes whenever one of piste's event triggers is turned off. It is NULL
/// while one is off or missing.
pub(crate) fn trigger_state() -> String {
    format!(
        "(SELECT left(md5(string_agg(oid || ' ' || xmin, ',' ORDER BY oid)), 8) FROM pg_catalog.pg_event_trigger
    WHERE evtname IN ({TRIGGERS}) AND evtenabled = 'A' HAVING count(*) = 4)"
    )
}

/// Wraps an expression that uses [`LEAVES`], so that it can stand alone.
pub(crate) fn with_tree(expression: &str) -> String {
    format!("(SELECT {expression} FROM (SELECT {TREE} AS ids OFFSET 0) tree)")
}

/// The sequence that a column owns, or NULL.
fn sequence(table: &str, column: &str) -> String {
    format!(
        "(SELECT jsonb_build_object('seed', s.seqstart, 'increment', s.seqincrement) FROM pg_catalog.pg_depend p
        JOIN pg_catalog.pg_sequence s ON s.seqrelid = p.objid AND p.classid = 'pg_catalog.pg_class'::regclass
        WHERE p.refclassid = 'pg_catalog.pg_class'::regclass AND p.refobjid = {table} AND p.refobjsubid = {column} LIMIT 1)"
    )
}

/// The condition that the index `i` is the key of the table.
pub(crate) const KEY_INDEX: &str = "i.indrelid = c.oid AND i.indimmediate AND CASE c.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END";

/// The condition that the index `r` is the replica identity of the leaf `l`.
const IDENTITY_INDEX: &str = "r.indrelid = l.oid AND r.indimmediate AND CASE l.relreplident WHEN 'd' THEN r.indisprimary WHEN 'i' THEN r.indisreplident END";

/// The table's definition, as JSON. A change of it is a change of the table.
///
/// Its MD5 is the schema fingerprint that trails store, so every release must give the same JSON.
pub(crate) fn definition() -> String {
    format!(
        "jsonb_build_object(
  'columns', (SELECT coalesce(jsonb_agg(jsonb_build_object(
      'id', a.attnum, 'name', a.attname, 'native', format_type(a.atttypid, a.atttypmod), 'base', b.spelled,
      'type', jsonb_build_array(a.atttypid::int8, a.atttypmod), 'nullable', NOT a.attnotnull, 'generated', a.attgenerated <> '',
      'elidable', a.attlen = -1, 'collation', (SELECT collname FROM pg_catalog.pg_collation WHERE oid = a.attcollation AND collname <> 'default' AND a.attcollation <> (SELECT typcollation FROM pg_catalog.pg_type WHERE oid = a.atttypid))) ORDER BY a.attnum), '[]')
    FROM pg_catalog.pg_attribute a {BASE_TYPE}
    WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
  'key', (SELECT to_jsonb((i.indkey::int2[])[0:i.indnkeyatts - 1]) FROM pg_catalog.pg_index i WHERE {KEY_INDEX}),
  'leaves', (SELECT coalesce(jsonb_agg(jsonb_build_object('object', l.oid::int8, 'full', l.relreplident = 'f', 'logged', l.relpersistence = 'p' AND l.relkind = 'r',
      'keyed', EXISTS (SELECT FROM pg_catalog.pg_index r WHERE {IDENTITY_INDEX} OFFSET 0)) ORDER BY l.oid), '[]') FROM {LEAVES}))"
    )
}

/// Starts a query in which `used` has the ids of the types, other than built-in ones, that the
/// table's columns are built from.
fn used_types() -> String {
    format!(
        "WITH RECURSIVE used AS (
      SELECT atttypid AS id FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND atttypid >= {FIRST_OWN_OID}
      UNION
      SELECT part.id FROM used, LATERAL (
        SELECT unnest(ARRAY[typbasetype, typelem]) FROM pg_catalog.pg_type WHERE oid = used.id
        UNION ALL SELECT rngsubtype FROM pg_catalog.pg_range WHERE used.id IN (rngtypid, rngmultitypid)
        UNION ALL SELECT atttypid FROM pg_catalog.pg_attribute
        WHERE attrelid = (SELECT typrelid FROM pg_catalog.pg_type WHERE oid = used.id) AND attnum > 0) part (id)
      WHERE part.id >= {FIRST_OWN_OID})"
    )
}

/// The JSON of the table's [`piste_model::EnumType`]s.
fn enums() -> String {
    format!(
        "({} SELECT coalesce(jsonb_agg(jsonb_build_object(
      'name', jsonb_build_object('schema', (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = t.typnamespace), 'table', t.typname),
      'labels', ARRAY(SELECT enumlabel FROM pg_catalog.pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)) ORDER BY t.oid), '[]')
    FROM pg_catalog.pg_type t WHERE t.oid = ANY (ARRAY(SELECT id FROM used)) AND t.typtype = 'e')",
        used_types()
    )
}

/// What follows PARTITION BY for the table with this id, or NULL. `pg_get_partkeydef` would lock it.
pub(crate) fn partition_key(table: &str) -> String {
    format!(
        "(SELECT CASE k.partstrat WHEN 'r' THEN 'RANGE' WHEN 'l' THEN 'LIST' ELSE 'HASH' END || ' (' || array_to_string(ARRAY(
        SELECT coalesce((SELECT quote_ident(attname) FROM pg_catalog.pg_attribute WHERE attrelid = k.partrelid AND attnum = part.id), '?')
        FROM unnest(k.partattrs::int2[]) WITH ORDINALITY part (id, place) ORDER BY part.place), ', ') || ')'
      FROM pg_catalog.pg_partitioned_table k WHERE k.partrelid = {table})"
    )
}

/// The JSON of the table's [`piste_model::Partitioning`], or NULL.
fn partitioning() -> String {
    let name = |class: &str| {
        format!(
            "jsonb_build_object('schema', (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = {class}.relnamespace), 'table', {class}.relname)"
        )
    };
    format!(
        "CASE WHEN c.relkind = 'p' THEN jsonb_build_object('key', {table_key}, 'partitions', (
      SELECT coalesce(jsonb_agg(jsonb_build_object('name', {own_name}, 'bound', pg_get_expr(m.relpartbound, 0), 'key', {own_key},
        'is_beside_table', m.relnamespace = c.relnamespace,
        'parent', (SELECT {parent_name} FROM pg_catalog.pg_inherits h, pg_catalog.pg_class u WHERE h.inhrelid = m.oid AND u.oid = h.inhparent AND u.oid <> c.oid)) ORDER BY m.oid), '[]')
      FROM pg_catalog.pg_class m WHERE m.relpartbound IS NOT NULL AND m.oid = ANY (ARRAY(
        SELECT id FROM unnest(tree.ids) id WHERE id <> c.oid ORDER BY id DESC LIMIT {MAX_PARTITIONS})))) END",
        table_key = partition_key("c.oid"),
        own_key = partition_key("m.oid"),
        own_name = name("m"),
        parent_name = name("u"),
    )
}

/// The JSON that [`super::evidence::Evidence`] is read from.
pub(crate) fn evidence() -> String {
    let trigger = trigger_state();
    let used_types = used_types();
    format!(
        "jsonb_build_object(
  'version', current_setting('server_version_num')::int / 10000,
  'trigger', {trigger},
  'files', (SELECT md5(coalesce(string_agg(l.relfilenode::text, ',' ORDER BY l.oid), '')) FROM {LEAVES}),
  'links', (SELECT md5(coalesce(string_agg(h.xmin::text, ',' ORDER BY h.inhrelid), '')) FROM pg_catalog.pg_inherits h
    WHERE c.relkind = 'p' AND h.inhrelid = ANY (tree.ids) AND h.inhrelid <> c.oid),
  'columns', (SELECT coalesce(jsonb_object_agg(a.attnum, jsonb_build_object('xmin', a.xmin::text::int8, 'fresh', age(a.xmin) <= 0,
      'flags', left(md5(concat(a.atthasmissing, a.atthasdef, a.attacl::text)), 8))), '{{}}')
    FROM pg_catalog.pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped),
  'meanings', (
    {used_types}
    SELECT coalesce(jsonb_object_agg(subject, left(md5(meaning), 8)), '{{}}') FROM (
      SELECT fact.* FROM used, LATERAL (
        SELECT 'label ' || e.oid, e.xmin || ' ' || e.enumlabel FROM pg_catalog.pg_enum e WHERE e.enumtypid = used.id
        UNION ALL SELECT 'fields ' || used.id, string_agg(attnum || ' ' || atttypid, ',' ORDER BY attnum) FROM pg_catalog.pg_attribute
        WHERE attrelid = (SELECT typrelid FROM pg_catalog.pg_type WHERE oid = used.id) AND attnum > 0 HAVING count(*) > 0) fact
      UNION ALL
      SELECT 'expression ' || d.adnum, d.oid::text FROM pg_catalog.pg_attrdef d JOIN pg_catalog.pg_attribute a ON a.attrelid = d.adrelid AND a.attnum = d.adnum
      WHERE d.adrelid = c.oid AND a.attgenerated <> '') facts (subject, meaning)))"
    )
}

/// The expression of a row of `pg_attrdef`, with its columns by name. A partition may number them
/// differently from its parent.
fn comparable_expression(row: &str) -> String {
    format!(
        "(regexp_replace({row}.adbin::text, ':(varattno|varattnosyn|location) -?[0-9]+', '', 'g') || ARRAY(
          SELECT (SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = {row}.adrelid AND attnum = input[1]::int)
          FROM regexp_matches({row}.adbin::text, ':varattno (-?[0-9]+)', 'g') input)::text)"
    )
}

/// The JSON that [`super::description::TableDescription`] is read from. `is_locked` is SQL that says
/// whether the session has locked the table.
pub(crate) fn description(is_locked: &str) -> String {
    let definition = definition();
    let evidence = evidence();
    let enums = enums();
    let partitioning = partitioning();
    let own = sequence("c.oid", "a.attnum");
    let referenced = sequence("k.confrelid", "k.confkey[array_position(k.conkey, a.attnum)]");
    let own_expression = comparable_expression("g");
    let leaf_expression = comparable_expression("lg");
    // A partitioned table has no rows, so only its leaves know what a new column holds.
    with_tree(&format!(
        "(SELECT d.body || jsonb_build_object('stamp', md5(d.body::text), 'object', c.oid::int8,
  'schema', (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid = c.relnamespace), 'table', c.relname,
  'leaf_names', (SELECT coalesce(jsonb_agg(l.oid::regclass::text ORDER BY l.oid), '[]') FROM {LEAVES}),
  'foreign_leaves', (SELECT coalesce(jsonb_agg(l.oid::regclass::text ORDER BY l.oid), '[]') FROM {LEAVES} AND l.relkind = 'f'),
  'last_column', c.relnatts,
  'evidence', {evidence},
  'enums', {enums},
  'partitioning', {partitioning},
  'miskeyed_leaves', (SELECT coalesce(jsonb_agg(l.oid::int8), '[]') FROM {LEAVES} AND l.oid <> c.oid AND (l.relreplident = 'i' OR c.relreplident = 'i')
    AND EXISTS (SELECT FROM pg_catalog.pg_index i, pg_catalog.pg_index r, pg_catalog.pg_attribute a, pg_catalog.pg_attribute own
      WHERE {KEY_INDEX} AND {IDENTITY_INDEX} AND a.attrelid = c.oid AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
        AND own.attrelid = l.oid AND own.attname = a.attname AND own.attnum <> ALL ((r.indkey::int2[])[0:r.indnkeyatts - 1]) OFFSET 0)),
  'extras', (SELECT coalesce(jsonb_agg(jsonb_build_object('id', a.attnum,
      'missing', (SELECT array_to_string(m.attmissingval, '') FROM pg_catalog.pg_attribute m
        WHERE m.attrelid = (d.body #>> '{{leaves,0,object}}')::oid AND m.attname = a.attname AND m.atthasmissing),
      'defaulted', a.atthasdef OR a.attidentity <> '' OR (SELECT typdefault IS NOT NULL FROM pg_catalog.pg_type WHERE oid = a.atttypid),
      'sequence', {own},
      'refers_to_identity', EXISTS (SELECT FROM pg_catalog.pg_constraint k
        WHERE k.conrelid = c.oid AND k.contype = 'f' AND {referenced} IS NOT NULL),
      'unvalidated', EXISTS (SELECT FROM pg_catalog.pg_constraint k
        WHERE k.conrelid = c.oid AND k.contype = 'n' AND NOT k.convalidated AND k.conkey[1] = a.attnum OFFSET 0),
      'generation', (SELECT jsonb_build_object('stored', a.attgenerated = 's', 'fingerprint', md5(g.adbin::text),
          'varies', c.relkind = 'p' AND EXISTS (SELECT FROM pg_catalog.pg_attribute la
            JOIN pg_catalog.pg_attrdef lg ON lg.adrelid = la.attrelid AND lg.adnum = la.attnum
            WHERE la.attrelid = ANY (tree.ids) AND la.attname = a.attname AND {leaf_expression} <> {own_expression} OFFSET 0),
          'expression', CASE WHEN {is_locked} THEN pg_get_expr(g.adbin, g.adrelid) END,
          'inputs', ARRAY(SELECT DISTINCT input[1]::int FROM regexp_matches(g.adbin::text, ':varattno (-?[0-9]+)', 'g') input ORDER BY 1))
        FROM pg_catalog.pg_attrdef g WHERE a.attgenerated <> '' AND g.adrelid = c.oid AND g.adnum = a.attnum)) ORDER BY a.attnum), '[]')
    FROM pg_catalog.pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped))
  FROM (SELECT {definition} AS body OFFSET 0) d)"
    ))
}

/// Whether the server refuses UPDATE and DELETE on the table while it is in the publication `p`.
pub(crate) fn blocks_writes() -> String {
    with_tree(&format!(
        "EXISTS (SELECT FROM {LEAVES} AND l.relkind = 'r' AND (
      l.relreplident <> 'f' AND NOT EXISTS (SELECT FROM pg_catalog.pg_index r WHERE {IDENTITY_INDEX} AND r.indisvalid OFFSET 0)
      OR current_setting('server_version_num')::int >= {version}0000 AND EXISTS (SELECT FROM pg_catalog.pg_attribute a
        WHERE a.attrelid = l.oid AND NOT a.attisdropped AND (a.attgenerated = 'v' OR a.attgenerated = 's' AND to_jsonb(p) ->> 'pubgencols' <> 's')
          AND (l.relreplident = 'f' OR EXISTS (SELECT FROM pg_catalog.pg_index r
            WHERE {IDENTITY_INDEX} AND a.attnum = ANY ((r.indkey::int2[])[0:r.indnkeyatts - 1]))) OFFSET 0)))",
        version = LOGS_GENERATED_COLUMNS
    ))
}

/// An SQL array of object ids.
pub(crate) fn oids(objects: impl IntoIterator<Item = i64>) -> String {
    // An id that a gap has made void is negative.
    let real = objects.into_iter().filter(|&object| object > 0);
    format!("'{{{}}}'::oid[]", sql::list(real.map(|object| object.to_string())))
}
