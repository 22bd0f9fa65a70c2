//! The SQL that describes, creates and changes a target's tables. Pure functions.

use piste_connector::{Alteration, Existing, TargetColumn};
use piste_home::POSTGRES;
use piste_model::{Error, Result, TableDef, TableName};
use serde::Deserialize;

use crate::catalog::BASE_TYPE;
use crate::sql::{self, list};
use crate::types;

/// The index that finds the rows of the table `c`, as `i`.
const KEY_INDEX: &str = "pg_index i WHERE i.indrelid = c.oid AND i.indisunique AND i.indpred IS NULL AND i.indexprs IS NULL ORDER BY i.indisprimary DESC LIMIT 1";

/// One row for each table, in order.
pub(super) fn describe_sql(tables: &[&TableName]) -> String {
    format!(
        "SELECT (SELECT jsonb_build_object(
           'columns', (SELECT jsonb_agg(jsonb_build_object('name', attname, 'spelled', b.spelled, 'nullable', NOT attnotnull,
               'generated', attgenerated <> '', 'identity', attidentity = 'a',
               'collation', (SELECT collname FROM pg_collation WHERE oid = attcollation AND collname <> 'default')) ORDER BY attnum)
             FROM pg_attribute a {BASE_TYPE} WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
           'key', (SELECT (SELECT jsonb_agg(attname) FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY (i.indkey)) FROM {KEY_INDEX}),
           'unique', (SELECT count(*) FROM pg_index WHERE indrelid = c.oid AND (indisunique OR indisexclusion)),
           'referenced', EXISTS (SELECT FROM pg_constraint WHERE confrelid = c.oid),
           'triggers', EXISTS (SELECT FROM pg_trigger WHERE tgenabled = 'O' AND tgrelid IN (SELECT relid FROM pg_partition_tree(c.oid) UNION SELECT c.oid)))
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = t.schema::name AND relname = t.name::name AND relkind IN ('r', 'p'))
         FROM (VALUES {}) t (number, schema, name) ORDER BY number",
        list(tables.iter().enumerate().map(|(number, table)| format!("({number}, {}, {})", sql::literal(&table.schema), sql::literal(&table.table))))
    )
}

/// Also says whether it has triggers, or foreign keys, which are triggers too.
pub(super) fn existing(json: &str) -> Result<Option<(Existing, bool)>> {
    #[derive(Deserialize)]
    struct Table {
        columns: Option<Vec<Column>>,
        key: Option<Vec<String>>,
        unique: usize,
        referenced: bool,
        triggers: bool,
    }
    #[derive(Deserialize)]
    struct Column {
        name: String,
        spelled: String,
        nullable: bool,
        generated: bool,
        identity: bool,
        collation: Option<String>,
    }
    if json.is_empty() {
        return Ok(None);
    }
    let Table { columns, key, unique, referenced, triggers } =
        serde_json::from_str(json).map_err(Error::data)?;
    let column =
        |Column { name, spelled, nullable, generated, identity, collation }| TargetColumn {
            holds: Some(types::logical(&spelled)),
            name,
            spelled,
            nullable,
            generated,
            identity,
            collation,
        };
    let other_unique = unique > usize::from(key.is_some());
    Ok(Some((
        Existing {
            columns: columns.into_iter().flatten().map(column).collect(),
            key: key.unwrap_or_default(),
            other_unique,
            referenced,
        },
        triggers,
    )))
}

/// `missing` are the source's types and collations that the target lacks.
fn column_type(table: &TableDef, index: usize, missing: &[String]) -> String {
    let (column, own) = (&table.columns[index], types::created(table, index));
    if missing.contains(&own) { types::plain(column.logical) } else { own }
}

fn collate(table: &TableDef, index: usize, missing: &[String]) -> String {
    let collation = table.columns[index]
        .collation
        .as_ref()
        .filter(|name| table.dialect == POSTGRES && !missing.contains(name));
    collation.map(|name| format!(" COLLATE {}", sql::name(name))).unwrap_or_default()
}

fn names(table: &TableDef, columns: &[usize]) -> String {
    list(columns.iter().map(|&index| sql::name(&table.columns[index].name)))
}

fn key_constraint(table: &TableDef) -> Option<String> {
    let key = Some(table.declared_key()).filter(|key| !key.is_empty())?;
    Some(format!(
        "{} ({})",
        if key.iter().any(|&index| table.columns[index].nullable) {
            "UNIQUE"
        } else {
            "PRIMARY KEY"
        },
        names(table, key)
    ))
}

pub(crate) fn create_sql(table: &TableDef, missing: &[String]) -> String {
    let define = |(index, column): (usize, &piste_model::Column)| {
        let kind = column_type(table, index, missing);
        let identity = column
            .identity
            .filter(|_| {
                ["smallint", "integer", "bigint"].contains(&kind.as_str()) && !column.nullable
            })
            .map(|identity| {
                let bound = if identity.increment > 0 { "MINVALUE" } else { "MAXVALUE" };
                format!(
                    " GENERATED BY DEFAULT AS IDENTITY (START {0} {bound} {0} INCREMENT {1})",
                    identity.seed, identity.increment
                )
            });
        format!(
            "{} {kind}{}{}{}",
            sql::name(&column.name),
            collate(table, index, missing),
            if column.nullable { "" } else { " NOT NULL" },
            identity.unwrap_or_default()
        )
    };
    let (name, parts) = (
        sql::table(&table.name),
        list(table.columns.iter().enumerate().map(define).chain(key_constraint(table))),
    );
    let index = (table.declared_key.is_some() && !table.is_keyless())
        .then(|| format!("; CREATE INDEX ON {name} ({})", names(table, &table.key)));
    format!("CREATE TABLE IF NOT EXISTS {name} ({parts}){}", index.unwrap_or_default())
}

/// Drops a table, if there is one, and the foreign keys to it. CASCADE would also take the users' views.
pub(super) fn drop_sql(table: &TableName) -> String {
    let target = sql::table(table);
    let references = format!(
        "DECLARE k record; BEGIN FOR k IN SELECT conrelid::regclass AS child, conname FROM pg_constraint \
         WHERE contype = 'f' AND conparentid = 0 AND confrelid = to_regclass({}) \
         LOOP EXECUTE format('ALTER TABLE %s DROP CONSTRAINT %I', k.child, k.conname); END LOOP; END",
        sql::literal(&target)
    );
    format!("DO {}; DROP TABLE IF EXISTS {target}", sql::literal(&references))
}

/// Statements that run as one transaction, and what to try if the table's values refuse them.
pub(super) fn alter_sql(
    table: &TableDef,
    existing: &Existing,
    alteration: &Alteration,
    missing: &[String],
) -> (String, Option<String>) {
    let (target, name) =
        (sql::table(&table.name), |index: usize| sql::name(&table.columns[index].name));
    let alter = |action: String| format!("ALTER TABLE {target} {action}");
    let statement = match alteration {
        Alteration::Drop => drop_sql(&table.name),
        Alteration::Rename(new) => {
            // Passing through a third name, it cannot meet a namesake in either schema.
            let interim = |schema: &str| {
                sql::table(&TableName::new(schema, format!("piste_moving_{}", table.id)))
            };
            let (from, to) = (interim(&table.name.schema), interim(&new.schema));
            let moved = if from == to {
                String::new()
            } else {
                format!("ALTER TABLE {from} SET SCHEMA {}; ", sql::name(&new.schema))
            };
            format!(
                "{}; {moved}ALTER TABLE {to} RENAME TO {}",
                alter(format!("RENAME TO piste_moving_{}", table.id)),
                sql::name(&new.table)
            )
        }
        &Alteration::AddColumn(index, ref fill) => {
            let add = alter(format!(
                "ADD COLUMN IF NOT EXISTS {} {}{}",
                name(index),
                column_type(table, index, missing),
                collate(table, index, missing)
            ));
            match fill.as_ref().filter(|_| {
                !existing.columns.iter().any(|column| column.name == table.columns[index].name)
            }) {
                // A default fills the rows without rewriting them.
                Some(fill) => format!(
                    "{add} DEFAULT {}; {}",
                    sql::value(table.columns[index].logical, fill),
                    alter(format!("ALTER COLUMN {} DROP DEFAULT", name(index)))
                ),
                None => add,
            }
        }
        Alteration::DropColumn(column) => alter(format!("DROP COLUMN {}", sql::name(column))),
        Alteration::RenameColumn(from, to) => {
            alter(format!("RENAME COLUMN {} TO {}", sql::name(from), sql::name(to)))
        }
        &Alteration::Retype { column, keeping } => {
            let (name, kind) = (name(column), column_type(table, column, missing));
            let retype = |value: &str| {
                format!(
                    "ALTER COLUMN {name} TYPE {kind}{} USING {value}::{kind}",
                    collate(table, column, missing)
                )
            };
            let emptied = alter(format!(
                "ALTER COLUMN {name} DROP NOT NULL, ALTER COLUMN {name} DROP DEFAULT, {}",
                retype("NULL")
            ));
            return (alter(retype(&name)), (!keeping).then_some(emptied));
        }
        &Alteration::Nullable(index, true) => alter(format!(
            "ALTER COLUMN {0} DROP IDENTITY IF EXISTS, ALTER COLUMN {0} DROP NOT NULL",
            name(index)
        )),
        &Alteration::Nullable(index, false) => {
            alter(format!("ALTER COLUMN {} SET NOT NULL", name(index)))
        }
        Alteration::DropKey => {
            let find = format!(
                "SELECT conname FROM pg_class c, pg_constraint WHERE c.oid = {}::regclass AND conrelid = c.oid AND conindid = (SELECT indexrelid FROM {KEY_INDEX})",
                sql::literal(&target)
            );
            let block = format!(
                "DECLARE name text; BEGIN FOR name IN {find} LOOP EXECUTE {} || quote_ident(name); END LOOP; END",
                sql::literal(&alter("DROP CONSTRAINT ".into()))
            );
            format!("DO {}", sql::literal(&block))
        }
        Alteration::AddKey => alter(format!("ADD {}", key_constraint(table).unwrap_or_default())),
    };
    (statement, None)
}
