//! DDL on a table that exists. Snowflake commits each statement, so each case can pick up halfway.

use piste_connector::{Alteration, TargetSchema};
use piste_model::{ErrorClass, Result, TableDef};

use crate::client::Session;
use crate::names::Names;
use crate::staging::{CHANGING_MARKER, STEADY_MARKER, turn_marker};
use crate::statements::TableSql;
use crate::types::ColumnType;
use crate::{catalog, sql};

pub(crate) async fn alter(
    session: &Session,
    names: &Names,
    table: &TableDef,
    existing: &TargetSchema,
    alteration: &Alteration,
) -> Result<()> {
    let sql = TableSql::new(names, table);
    let (target, quoted) = (&sql.target, |name: &str| sql::name(&names.target_name(name)));
    let alter = async |action: String| {
        session.run(&format!("ALTER TABLE {target} {action}")).await.map(drop)
    };
    if table.is_staging() && *alteration != Alteration::Drop {
        turn_marker(session, target, STEADY_MARKER, CHANGING_MARKER).await?;
    }
    match alteration {
        Alteration::Drop => session.run(&format!("DROP TABLE IF EXISTS {target}")).await.map(drop),
        Alteration::Rename(new) => alter(format!("RENAME TO {}", names.table(new))).await,
        Alteration::AddColumn(index, fill) => {
            let (name, kind) =
                (&sql.columns[*index], ColumnType::of(table.columns[*index].logical));
            if !existing.columns.iter().any(|column| sql::name(&column.name) == *name) {
                alter(format!("ADD COLUMN {name} {}{}", kind.declared(), sql.tag(fill.as_ref())))
                    .await?;
            }
            let Some(fill) = fill else { return Ok(()) };
            session
                .run(&format!(
                    "UPDATE {target} SET {name} = {} WHERE {name} IS NULL",
                    kind.convert(&sql::literal(fill))
                ))
                .await
                .map(drop)
        }
        Alteration::DropColumn(name) => alter(format!("DROP COLUMN {}", quoted(name))).await,
        Alteration::RenameColumn(from, to) => {
            alter(format!("RENAME COLUMN {} TO {}", quoted(from), quoted(to))).await
        }
        &Alteration::Retype { column, keeping } => {
            let column = &table.columns[column];
            retype(
                session,
                target,
                &names.target_name(&column.name),
                &ColumnType::of(column.logical).to_string(),
                keeping,
            )
            .await
        }
        // Snowflake allows that only while the table is empty.
        &Alteration::Nullable(index, false)
            if ColumnType::of(table.columns[index].logical) == ColumnType::Variant =>
        {
            Ok(())
        }
        Alteration::Nullable(index, nullable) => {
            alter(format!(
                "ALTER COLUMN {} {} NOT NULL",
                sql.columns[*index],
                if *nullable { "DROP" } else { "SET" }
            ))
            .await
        }
        Alteration::DropKey => match alter("DROP PRIMARY KEY".into()).await {
            // DESCRIBE marks the columns of both kinds of key alike.
            Err(error) if error.class == ErrorClass::Data => {
                alter(format!(
                    "DROP UNIQUE ({})",
                    sql::list(existing.key.iter().map(|name| sql::name(name)))
                ))
                .await
            }
            outcome => outcome,
        },
        Alteration::AddKey => {
            alter(format!("ADD {}", sql.key_constraint().unwrap_or_default())).await
        }
        Alteration::AddGenerated(_) | Alteration::DropGenerated { .. } => Ok(()),
    }
}

/// What ALTER COLUMN cannot do is done by adding a column, copying, dropping and renaming.
/// It keeps the column's comment. Unless `keeping`, values that cannot be cast may be lost.
pub async fn retype(
    session: &Session,
    table: &str,
    name: &str,
    kind: &str,
    keeping: bool,
) -> Result<()> {
    let (existing, comments) = catalog::describe(session, table).await?.unwrap_or_default();
    let comment = existing
        .columns
        .iter()
        .zip(comments)
        .find(|(column, _)| column.name == name)
        .and_then(|(_, comment)| comment);
    let comment =
        comment.map(|comment| format!(" COMMENT {}", sql::literal(&comment))).unwrap_or_default();
    let known = ColumnType::parse(kind);
    let declared = known.map_or(kind.to_owned(), ColumnType::declared);
    let interim = format!("{name}$PISTE");
    let find = |name: &str| existing.columns.iter().find(|column| column.name == name);
    let (old, begun) = (find(name), find(&interim).is_some());
    let (name, interim) = (sql::name(name), sql::name(&interim));
    let alter = async |action: String| {
        session.run(&format!("ALTER TABLE {table} {action}")).await.map(drop)
    };
    if let Some(old) = old {
        let was = ColumnType::parse(&old.spelled);
        if !begun
            && old.collation.is_none()
            && known.zip(was).is_some_and(|(kind, was)| kind.grows_from(was))
        {
            return alter(format!("ALTER COLUMN {name} SET DATA TYPE {declared}")).await;
        }
        if !begun {
            alter(format!("ADD COLUMN {interim} {declared}{comment}")).await?;
        }
        match session.run(&format!("UPDATE {table} SET {interim} = {name}::{kind}")).await {
            Err(error) if !keeping && error.class == ErrorClass::Data => {
                tracing::warn!("column {name} of {table} is NULL until its reload ends")
            }
            outcome => drop(outcome?),
        }
        alter(format!("DROP COLUMN {name}")).await?;
    }
    if old.is_some() || begun {
        alter(format!("RENAME COLUMN {interim} TO {name}")).await
    } else {
        Ok(())
    }
}
