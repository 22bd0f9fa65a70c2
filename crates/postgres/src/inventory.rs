//! Lists a database's sequences, and the objects that piste does not copy.

use piste_connector::{Inventory, SchemaObject, Sequence};
use piste_home::Host;
use piste_model::{Result, TableName};

use crate::client::{Client, Purpose};

/// The condition that the schema `n` is the application's.
const IS_OWN_SCHEMA: &str = "n.nspname !~ '^(pg_|piste$|information_schema$)'";

/// What follows FROM to give each `sequence` with the `owner` table and `place` of each column that
/// it feeds, by ownership or through a default.
pub(crate) const SEQUENCE_USES: &str = "(
    SELECT objid AS sequence, refobjid AS owner, refobjsubid AS place FROM pg_depend
    WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass AND deptype IN ('a', 'i') AND refobjsubid > 0
    UNION SELECT p.refobjid, d.adrelid, d.adnum FROM pg_attrdef d
    JOIN pg_depend p ON p.classid = 'pg_attrdef'::regclass AND p.objid = d.oid AND p.refclassid = 'pg_class'::regclass) uses";

pub async fn inventory(host: &Host) -> Result<Inventory> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    Ok(Inventory { sequences: sequences(client).await?, objects: objects(client).await? })
}

async fn sequences(client: &mut Client) -> Result<Vec<Sequence>> {
    let sql = format!(
        "SELECT n.nspname, s.relname, tn.nspname, t.relname, a.attname, readable,
           CASE WHEN readable THEN pg_sequence_last_value(s.oid) END, has_sequence_privilege(q.seqrelid, 'SELECT')
         FROM pg_sequence q JOIN pg_class s ON s.oid = q.seqrelid JOIN pg_namespace n ON n.oid = s.relnamespace
         CROSS JOIN has_sequence_privilege(q.seqrelid, 'SELECT, USAGE') readable
         LEFT JOIN {SEQUENCE_USES} ON uses.sequence = s.oid
         LEFT JOIN pg_class t ON t.oid = uses.owner LEFT JOIN pg_namespace tn ON tn.oid = t.relnamespace
         LEFT JOIN pg_attribute a ON a.attrelid = t.oid AND a.attnum = uses.place
         WHERE {IS_OWN_SCHEMA} ORDER BY 1, 2"
    );
    let mut sequences = Vec::new();
    for [schema, name, table_schema, table, column, readable, value, selectable] in
        client.texts(&sql).await?
    {
        let name = TableName::new(schema, name);
        let mut last_value = value.parse().ok();
        if last_value.is_none() && selectable == "t" {
            last_value = value_before_restart(client, &name).await?;
        }
        sequences.push(Sequence {
            name: Some(name),
            feeds: (!column.is_empty()).then(|| (TableName::new(table_schema, table), column)),
            last_value,
            is_readable: readable == "t",
        });
    }
    Ok(sequences)
}

/// For a sequence that was set to a value which it has not issued yet: the value before that one.
async fn value_before_restart(client: &mut Client, sequence: &TableName) -> Result<Option<i64>> {
    let sequence = crate::sql::table(sequence);
    let sql = format!(
        "SELECT last_value::numeric - seqincrement FROM {sequence}, pg_sequence \
         WHERE seqrelid = {}::regclass AND last_value <> seqstart \
         AND last_value::numeric - seqincrement BETWEEN seqmin AND seqmax",
        crate::sql::literal(&sequence)
    );
    Ok(client.texts::<1>(&sql).await?.pop().and_then(|[value]| value.parse().ok()))
}

async fn objects(client: &mut Client) -> Result<Vec<SchemaObject>> {
    let not_of_extension = |class: &str| {
        format!(
            "NOT EXISTS (SELECT FROM pg_depend WHERE classid = '{class}'::regclass AND objid = o.oid AND deptype IN ('e', 'i'))"
        )
    };
    let sql = format!(
        "SELECT kind, n.nspname, c.relname, name FROM (
           SELECT 'index', i.indrelid, x.relname FROM pg_index i JOIN pg_class x ON x.oid = i.indexrelid WHERE NOT i.indisprimary
           UNION ALL SELECT CASE contype WHEN 'f' THEN 'foreign key' ELSE 'check constraint' END, conrelid, conname
             FROM pg_constraint WHERE contype IN ('f', 'c') AND conparentid = 0
           UNION ALL SELECT 'default', attrelid, attname FROM pg_attribute
             WHERE (atthasdef OR attidentity <> '') AND attgenerated = '' AND NOT attisdropped
           UNION ALL SELECT 'trigger', tgrelid, tgname FROM pg_trigger WHERE NOT tgisinternal
           UNION ALL SELECT 'policy', polrelid, polname FROM pg_policy) parts (kind, owner, name)
         JOIN pg_class c ON c.oid = owner JOIN pg_namespace n ON n.oid = c.relnamespace WHERE {IS_OWN_SCHEMA}
         UNION ALL
         SELECT CASE relkind WHEN 'S' THEN 'sequence' ELSE 'view' END, n.nspname, NULL, o.relname
         FROM pg_class o JOIN pg_namespace n ON n.oid = o.relnamespace WHERE relkind IN ('v', 'm', 'S') AND {IS_OWN_SCHEMA} AND {relations}
           AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = o.oid AND deptype = 'a' AND refobjsubid > 0)
         UNION ALL
         SELECT DISTINCT 'routine', n.nspname, NULL::name, o.proname
         FROM pg_proc o JOIN pg_namespace n ON n.oid = o.pronamespace WHERE {IS_OWN_SCHEMA} AND {routines}",
        relations = not_of_extension("pg_class"),
        routines = not_of_extension("pg_proc"),
    );
    let object = |[kind, schema, table, name]: [String; 4]| SchemaObject {
        kind,
        schema,
        table: (!table.is_empty()).then_some(table),
        name,
    };
    Ok(client.texts(&sql).await?.into_iter().map(object).collect())
}
