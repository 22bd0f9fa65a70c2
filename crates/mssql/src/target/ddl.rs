//! Describes, creates and changes a target's tables.

use piste_connector::{Alteration, TargetColumn, TargetSchema};
use piste_model::{Column, LogicalType, Result, TableDef, TableName};

use super::constraints;
use super::statements::as_created;
use super::types::{self, collate, convert};
use crate::catalog::{self, IDS_PER_QUERY, ObjectId};
use crate::connection::Connection;
use crate::sql::{self, list};

pub(super) fn object_id(table: &TableName) -> String {
    format!("OBJECT_ID({}, N'U')", sql::literal(&sql::table(table)))
}

pub(super) async fn describe(
    connection: &mut Connection,
    tables: &[&TableName],
) -> Result<Vec<Option<TargetSchema>>> {
    let mut described = Vec::new();
    for tables in tables.chunks(IDS_PER_QUERY) {
        let sql = format!(
            "SELECT v.id, (SELECT COUNT(*) FROM sys.foreign_keys WHERE referenced_object_id = v.id) FROM (VALUES {}) AS v (number, id) ORDER BY v.number",
            list(
                tables
                    .iter()
                    .enumerate()
                    .map(|(number, table)| format!("({number}, {})", object_id(table)))
            )
        );
        let rows = connection.rows(&sql, &[]).await?;
        let ids = rows.iter().map(|row| row.optional::<ObjectId>(0)).collect::<Result<Vec<_>>>()?;
        let shapes =
            catalog::shapes(connection, &ids.iter().copied().flatten().collect::<Vec<_>>()).await?;
        for (id, row) in ids.into_iter().zip(&rows) {
            let referenced = row.get::<i32>(1)? > 0;
            described
                .push(id.and_then(|id| shapes.get(&id)).map(|shape| existing(shape, referenced)));
        }
    }
    Ok(described)
}

fn existing(shape: &catalog::CatalogTable, referenced: bool) -> TargetSchema {
    let stored = |column: &Column| TargetColumn {
        name: column.name.clone(),
        spelled: column.native.clone(),
        holds: Some(column.logical),
        nullable: column.nullable,
        generated: column.native == "rowversion" || shape.generated.contains(&column.id),
        identity: column.identity.is_some(),
        collation: column.collation.clone(),
    };
    let computed = |name: &String| TargetColumn {
        name: name.clone(),
        spelled: "nvarchar(max)".into(),
        nullable: true,
        generated: true,
        ..TargetColumn::default()
    };
    TargetSchema {
        columns: shape
            .columns
            .iter()
            .map(stored)
            .chain(shape.computed.iter().map(computed))
            .collect(),
        key: shape.best_key().into_iter().map(|index| shape.columns[index].name.clone()).collect(),
        other_unique: shape.keys().count() > 1,
        referenced: referenced || shape.is_tracked || shape.is_temporal,
    }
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

fn declared(table: &TableDef, index: usize) -> String {
    format!(
        "{} {}{}",
        sql::name(&table.columns[index].name),
        types::created(table, index).0,
        collate(table, index)
    )
}

fn null(nullable: bool) -> &'static str {
    if nullable { "NULL" } else { "NOT NULL" }
}

pub(crate) fn create_sql(table: &TableDef) -> String {
    // A table has room for one.
    let numbered = table.columns.iter().position(|column| {
        column.identity.is_some() && !column.nullable && column.logical.digits().is_some()
    });
    let define = |(index, column): (usize, &Column)| {
        let identity = column
            .identity
            .filter(|_| numbered == Some(index))
            .map(|identity| format!(" IDENTITY({}, {})", identity.seed, identity.increment));
        format!(
            "{}{} {}",
            declared(table, index),
            identity.unwrap_or_default(),
            null(column.nullable)
        )
    };
    let (name, parts) = (
        sql::table(&table.name),
        list(table.columns.iter().enumerate().map(define).chain(key_constraint(table))),
    );
    let index = (table.declared_key.is_some() && !table.is_keyless())
        .then(|| format!("; CREATE INDEX piste_rows ON {name} ({})", names(table, &table.key)));
    format!(
        "IF {} IS NULL BEGIN CREATE TABLE {name} ({parts}){} END",
        object_id(&table.name),
        index.unwrap_or_default()
    )
}

fn rename(from: String, to: &str, kind: &str) -> String {
    format!("EXEC sp_rename {}, {}, N'{kind}'", sql::literal(&from), sql::literal(to))
}

/// Statements that drop what keeps a column from being dropped: its default.
async fn drop_default(
    connection: &mut Connection,
    table: &TableName,
    column: &str,
) -> Result<Vec<String>> {
    let sql = format!(
        "SELECT d.name FROM sys.default_constraints AS d JOIN sys.columns AS c ON c.object_id = d.parent_object_id AND c.column_id = d.parent_column_id \
         WHERE c.object_id = {} AND c.name = @P1",
        object_id(table)
    );
    connection
        .rows(&sql, &[&column])
        .await?
        .iter()
        .map(|row| {
            Ok(format!(
                "ALTER TABLE {} DROP CONSTRAINT {}",
                sql::table(table),
                sql::name(row.get(0)?)
            ))
        })
        .collect()
}

/// Batches that run as one transaction, and what to try if the table's values refuse them.
/// A batch is compiled before it runs, so none may use a column that it adds.
pub(super) fn alter_sql(
    table: &TableDef,
    existing: &TargetSchema,
    alteration: &Alteration,
    drops: Vec<String>,
) -> (Vec<String>, Option<Vec<String>>) {
    let (target, name) =
        (sql::table(&table.name), |index: usize| sql::name(&table.columns[index].name));
    let alter = |action: String| format!("ALTER TABLE {target} {action}");
    let find = |index: usize| {
        existing
            .columns
            .iter()
            .find(|column| column.name.to_lowercase() == table.columns[index].name.to_lowercase())
    };
    let add = |index: usize| {
        alter(format!(
            "ADD {}{}",
            declared(table, index),
            if table.columns[index].native == "rowversion" { "" } else { " NULL" }
        ))
    };
    let batches = match alteration {
        Alteration::Drop => [drops, vec![format!("DROP TABLE IF EXISTS {target}")]].concat(),
        Alteration::Rename(new) => {
            // Passing through a third name, it cannot meet a namesake in either schema.
            let interim = format!("piste_moving_{}", table.id);
            let within = |schema: &str| sql::table(&TableName::new(schema, &interim));
            let moved = (new.schema != table.name.schema).then(|| {
                format!(
                    "ALTER SCHEMA {} TRANSFER {}",
                    sql::name(&new.schema),
                    within(&table.name.schema)
                )
            });
            [rename(target.clone(), &interim, "OBJECT")]
                .into_iter()
                .chain(moved)
                .chain([rename(within(&new.schema), &new.table, "OBJECT")])
                .collect()
        }
        &Alteration::AddColumn(index, ref fill) if find(index).is_none() => {
            let (column, created) = (&table.columns[index], as_created(table, index));
            let value = |fill: &String| match column.logical {
                LogicalType::Binary { .. } => {
                    format!("CONVERT(varbinary(max), {}, 2)", sql::literal(fill))
                }
                _ => sql::literal(fill),
            };
            let update = fill.as_ref().filter(|_| column.native != "rowversion").map(|fill| {
                format!("UPDATE {target} SET {} = {}", name(index), convert(&value(fill), &created))
            });
            std::iter::once(add(index)).chain(update).collect()
        }
        Alteration::AddColumn(..) => Vec::new(),
        Alteration::DropColumn(column) => {
            [drops, vec![alter(format!("DROP COLUMN {}", sql::name(column)))]].concat()
        }
        Alteration::RenameColumn(from, to) => {
            vec![rename(format!("{target}.{}", sql::name(from)), to, "COLUMN")]
        }
        &Alteration::Retype { column, keeping } => {
            let mut batches = drops;
            let parked = format!("piste_{}", table.columns[column].id);
            let emptied = [
                rename(format!("{target}.{}", name(column)), &parked, "COLUMN"),
                add(column),
                alter(format!("DROP COLUMN {parked}")),
            ];
            let otherwise = (!keeping).then(|| [&batches[..], &emptied].concat());
            batches.push(alter(format!(
                "ALTER COLUMN {} {}",
                declared(table, column),
                null(find(column).is_none_or(|own| own.nullable))
            )));
            return (batches, otherwise);
        }
        &Alteration::Nullable(index, nullable) => {
            let own = find(index).map(|own| {
                format!("{} {}{}", name(index), own.spelled, sql::collate(own.collation.as_deref()))
            });
            vec![alter(format!(
                "ALTER COLUMN {} {}",
                own.unwrap_or_else(|| declared(table, index)),
                null(nullable)
            ))]
        }
        Alteration::DropKey => drops,
        Alteration::AddKey => {
            vec![alter(format!("ADD {}", key_constraint(table).unwrap_or_default()))]
        }
        Alteration::AddGenerated(_) | Alteration::DropGenerated { .. } => Vec::new(),
    };
    (batches, None)
}

/// Statements that drop the constraints and indexes in the way of an alteration.
pub(super) async fn drop_dependents(
    connection: &mut Connection,
    table: &TableDef,
    alteration: &Alteration,
) -> Result<Vec<String>> {
    let target = sql::table(&table.name);
    let alter = |action: String| format!("ALTER TABLE {target} {action}");
    Ok(match alteration {
        Alteration::Drop => constraints::drop_table(connection, &table.name).await?,
        Alteration::DropColumn(column) => drop_default(connection, &table.name, column).await?,
        Alteration::Retype { column, .. } => {
            drop_default(connection, &table.name, &table.columns[*column].name).await?
        }
        Alteration::DropKey => {
            let sql = format!(
                "SELECT TOP (1) name, CAST(is_primary_key AS int) + CAST(is_unique_constraint AS int) FROM sys.indexes \
                 WHERE object_id = {} AND is_unique = 1 AND has_filter = 0 ORDER BY is_primary_key DESC, index_id",
                object_id(&table.name)
            );
            let row = connection.row(&sql, &[]).await?;
            let index = sql::name(row.get(0)?);
            vec![if row.get::<i32>(1)? > 0 {
                alter(format!("DROP CONSTRAINT {index}"))
            } else {
                format!("DROP INDEX {index} ON {target}")
            }]
        }
        _ => Vec::new(),
    })
}
