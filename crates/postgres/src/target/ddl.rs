//! The SQL that describes, creates and changes a target's tables. Pure functions.

use piste_connector::{Alteration, TargetColumn, TargetSchema};
use piste_home::POSTGRES;
use piste_model::{Column, Error, Generated, Result, TableDef, TableName};
use serde::Deserialize;

use crate::catalog::queries::{BASE_TYPE, TREE};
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
           'referenced', c.oid IN (SELECT confrelid FROM pg_constraint),
           'disabling', (SELECT coalesce(string_agg(DISTINCT CASE
               WHEN k.oid IS NULL OR k.contype = 't' THEN format('ALTER TABLE %s DISABLE TRIGGER %I;', g.tgrelid::regclass, g.tgname)
               WHEN k.conparentid = 0 THEN format('ALTER TABLE %s DROP CONSTRAINT %I;', k.conrelid::regclass, k.conname) END, ' '), '')
             FROM pg_trigger g LEFT JOIN pg_constraint k ON k.oid = g.tgconstraint WHERE g.tgenabled = 'O' AND g.tgrelid = ANY ({TREE}) HAVING count(*) > 0))
         FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = t.schema::name AND relname = t.name::name AND relkind IN ('r', 'p'))
         FROM (VALUES {}) t (number, schema, name) ORDER BY number",
        list(tables.iter().enumerate().map(|(number, table)| format!("({number}, {}, {})", sql::literal(&table.schema), sql::literal(&table.table))))
    )
}

/// If it has triggers, or foreign keys, which are triggers too, also gives the SQL that ends them.
pub(super) fn existing(json: &str) -> Result<Option<(TargetSchema, Option<String>)>> {
    #[derive(Deserialize)]
    struct Table {
        columns: Option<Vec<Column>>,
        key: Option<Vec<String>>,
        unique: usize,
        referenced: bool,
        disabling: Option<String>,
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
    let Table { columns, key, unique, referenced, disabling } =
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
        TargetSchema {
            columns: columns.into_iter().flatten().map(column).collect(),
            key: key.unwrap_or_default(),
            other_unique,
            referenced,
        },
        disabling,
    )))
}

/// `missing` are the source's types and collations that the target lacks.
fn column_type(table: &TableDef, column: &Column, missing: &[String]) -> String {
    let own = types::created(table, column);
    if missing.contains(&own) { types::plain(column.logical) } else { own }
}

fn collate(table: &TableDef, column: &Column, missing: &[String]) -> String {
    let collation = column
        .collation
        .as_ref()
        .filter(|name| table.dialect == POSTGRES && !missing.contains(name));
    collation.map(|name| format!(" COLLATE {}", sql::name(name))).unwrap_or_default()
}

/// The column's name, type and collation.
fn declaration(table: &TableDef, column: &Column, missing: &[String]) -> String {
    let (kind, collate) = (column_type(table, column, missing), collate(table, column, missing));
    format!("{} {kind}{collate}", sql::name(&column.name))
}

/// A virtual column is stored too, which every version can do.
fn generated_declaration(table: &TableDef, generated: &Generated, missing: &[String]) -> String {
    let declaration = declaration(table, &generated.column, missing);
    format!("{declaration} GENERATED ALWAYS AS ({}) STORED", generated.expression)
}

/// The first of the `missing` types and collations that the column or one of its inputs has.
pub(super) fn missing_input<'a>(
    table: &TableDef,
    generated: &Generated,
    missing: &'a [String],
) -> Option<&'a String> {
    let inputs = table.columns.iter().filter(|column| generated.inputs.contains(&column.id));
    let columns: Vec<_> = inputs.chain([&generated.column]).collect();
    missing.iter().find(|&name| {
        columns.iter().any(|own| own.native == *name || own.collation.as_ref() == Some(name))
    })
}

/// Creates a temporary table with the generated column and its inputs.
pub(super) fn trial_sql(table: &TableDef, generated: &Generated, missing: &[String]) -> String {
    let inputs = table.columns.iter().filter(|column| generated.inputs.contains(&column.id));
    let mut columns: Vec<_> = inputs.map(|column| declaration(table, column, missing)).collect();
    columns.push(generated_declaration(table, generated, missing));
    format!("CREATE TEMPORARY TABLE piste_trial ({})", list(columns))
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

/// `computed` are those of the table's generated columns that the target can compute.
pub(crate) fn create_sql(table: &TableDef, missing: &[String], computed: &[&Generated]) -> String {
    let not_null = |column: &Column| if column.nullable { "" } else { " NOT NULL" };
    let stored = |column: &Column| {
        let kind = column_type(table, column, missing);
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
        let declaration = declaration(table, column, missing);
        format!("{declaration}{}{}", not_null(column), identity.unwrap_or_default())
    };
    let is_stored = |column: &&Column| computed.iter().all(|own| own.column.id != column.id);
    let mut columns: Vec<_> =
        table.columns.iter().filter(is_stored).map(|column| (column.id, stored(column))).collect();
    for generated in computed {
        let column = &generated.column;
        let place = columns.iter().take_while(|(id, _)| *id < column.id).count();
        let declaration = generated_declaration(table, generated, missing);
        columns.insert(place, (column.id, format!("{declaration}{}", not_null(column))));
    }
    let name = sql::table(&table.name);
    let parts = list(columns.into_iter().map(|(_, column)| column).chain(key_constraint(table)));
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
    existing: &TargetSchema,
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
            let declaration = declaration(table, &table.columns[index], missing);
            let add = alter(format!("ADD COLUMN IF NOT EXISTS {declaration}"));
            let column = &table.columns[index];
            let present = existing.columns.iter().find(|other| other.name == column.name);
            let fill = fill.as_ref().map(|fill| sql::value(column.logical, fill));
            match (fill, present) {
                // A default fills the rows without rewriting them.
                (Some(fill), None) => format!(
                    "{add} DEFAULT {fill}; {}",
                    alter(format!("ALTER COLUMN {} DROP DEFAULT", name(index)))
                ),
                // The texts are compared, since some types have no equality.
                (Some(fill), Some(present)) if !present.generated => format!(
                    "UPDATE {target} SET {0} = {fill} WHERE {0}::text IS DISTINCT FROM {fill}::{1}::text",
                    name(index),
                    present.spelled
                ),
                _ => add,
            }
        }
        Alteration::DropColumn(column) => alter(format!("DROP COLUMN {}", sql::name(column))),
        Alteration::RenameColumn(from, to) => {
            alter(format!("RENAME COLUMN {} TO {}", sql::name(from), sql::name(to)))
        }
        &Alteration::Retype { column, keeping } => {
            let (name, column) = (name(column), &table.columns[column]);
            let kind = column_type(table, column, missing);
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
        &Alteration::AddGenerated(index) => {
            let declaration = generated_declaration(table, &table.generated[index], missing);
            alter(format!("ADD COLUMN IF NOT EXISTS {declaration}"))
        }
        Alteration::DropGenerated { name, keeping: true } => {
            alter(format!("ALTER COLUMN {} DROP EXPRESSION", sql::name(name)))
        }
        Alteration::DropGenerated { name, keeping: false } => {
            alter(format!("DROP COLUMN {}", sql::name(name)))
        }
    };
    (statement, None)
}
