//! Runs one step of DDL on a table that exists.
//!
//! Snowflake commits each statement by itself, so a step of several statements is built to finish
//! when it is repeated after a kill.

use piste_connector::{Alteration, ExistingTable};
use piste_model::{Error, ErrorClass, ErrorScope, Result, TableDef, TableName};

use crate::client::SnowflakeSession;
use crate::merge_objects::find_refusal;
use crate::names::ObjectNames;
use crate::retype::{OnCastFailure, retype_column};
use crate::setup::{ROLE_PLACEHOLDER, grant_ownership_sql};
use crate::sql::{identifier, list, literal};
use crate::staging;
use crate::statements::TableSql;
use crate::types::ColumnType;

/// How an alteration is carried out.
pub(crate) enum AlterPlan {
    /// Run these in order.
    Statements(Vec<String>),
    /// Run the first, and the second if Snowflake refuses that. DESCRIBE marks the columns of both
    /// kinds of key alike, so it is not known which one the table has.
    DropKey { drop_primary_key: String, drop_unique_key: String },
    /// Change a column's type. The statements depend on how far an earlier attempt has got.
    Retype { column: String, new_type: ColumnType, on_cast_failure: OnCastFailure },
}

/// Runs an alteration. A refusal for lack of a privilege says which one to grant.
pub(crate) async fn alter(
    session: &SnowflakeSession,
    names: &ObjectNames,
    table: &TableDef,
    existing: &ExistingTable,
    alteration: &Alteration,
) -> Result<()> {
    let Err(error) = run_alteration(session, names, table, existing, alteration).await else {
        return Ok(());
    };
    if error.scope == ErrorScope::Privilege {
        let grant = grant_ownership_sql(&names.table(&table.name), ROLE_PLACEHOLDER);
        return Err(error.advice(format!("Only a table's owner may alter it: {grant}")));
    }
    if let Alteration::Rename(new_name) = alteration
        && !error.is_transient()
    {
        // The merge controller may have to free the name, and leaves a table alone during DDL.
        // A rename is the first step, so the columns are still complete.
        if table.is_staging() {
            staging::finish_schema_change(session, &names.table(&table.name)).await?;
        }
        return Err(explain_refused_rename(session, names, table, new_name, error).await?);
    }
    Err(error)
}

/// Returns the error to report, which says so if the name is or may be the merge controller's.
async fn explain_refused_rename(
    session: &SnowflakeSession,
    names: &ObjectNames,
    table: &TableDef,
    new_name: &TableName,
    error: Error,
) -> Result<Error> {
    if let Some(refusal) = find_refusal(session, names, new_name, None).await? {
        return Ok(refusal.with_class(ErrorClass::Data));
    }
    // The controller may have another role, whose objects this one cannot see.
    if table.is_staging() && error.class == ErrorClass::Data {
        return Ok(error.advice(
            "If that name belongs to the merge controller, set another suffix with piste-merge \
             update-settings, and run piste-merge deploy",
        ));
    }
    Ok(error)
}

async fn run_alteration(
    session: &SnowflakeSession,
    names: &ObjectNames,
    table: &TableDef,
    existing: &ExistingTable,
    alteration: &Alteration,
) -> Result<()> {
    let target = names.table(&table.name);
    if table.is_staging() && *alteration != Alteration::Drop {
        staging::begin_schema_change(session, names, table, alteration).await?;
    }
    match plan_alteration(names, table, existing, alteration)? {
        AlterPlan::Statements(statements) => {
            for statement in &statements {
                session.execute(statement).await?;
            }
            Ok(())
        }
        AlterPlan::DropKey { drop_primary_key, drop_unique_key } => {
            match session.execute(&drop_primary_key).await {
                Err(error) if error.class == ErrorClass::Data => {
                    session.execute(&drop_unique_key).await
                }
                outcome => outcome,
            }
        }
        AlterPlan::Retype { column, new_type, on_cast_failure } => {
            retype_column(session, &target, &column, &new_type.to_string(), on_cast_failure).await
        }
    }
}

/// Builds the SQL for an alteration. No I/O.
pub(crate) fn plan_alteration(
    names: &ObjectNames,
    table: &TableDef,
    existing: &ExistingTable,
    alteration: &Alteration,
) -> Result<AlterPlan> {
    let sql = TableSql::new(names, table);
    let target = &sql.target;
    let statements = match alteration {
        Alteration::Drop => vec![format!("DROP TABLE IF EXISTS {target}")],
        Alteration::Rename(new_name) => {
            vec![format!("ALTER TABLE {target} RENAME TO {}", names.table(new_name))]
        }
        Alteration::AddColumn(column, fill) => add_column(&sql, existing, *column, fill.as_deref()),
        Alteration::DropColumn(name) => {
            vec![format!("ALTER TABLE {target} DROP COLUMN {}", names.quoted_column(name))]
        }
        Alteration::RenameColumn(from, to) => {
            let from = names.quoted_column(from);
            let to = names.quoted_column(to);
            vec![format!("ALTER TABLE {target} RENAME COLUMN {from} TO {to}")]
        }
        &Alteration::Retype { column, keeps_values } => {
            let on_cast_failure =
                if keeps_values { OnCastFailure::Fail } else { OnCastFailure::LeaveNull };
            return Ok(AlterPlan::Retype {
                column: names.fold_column(&table.columns[column].name),
                new_type: sql.column_type(column),
                on_cast_failure,
            });
        }
        &Alteration::SetNullable { column, nullable } => {
            let name = &sql.columns[column];
            if nullable {
                vec![format!("ALTER TABLE {target} ALTER COLUMN {name} DROP NOT NULL")]
            } else if sql.column_type(column) == ColumnType::Variant {
                // Snowflake sets NOT NULL on a VARIANT only while the table is empty.
                Vec::new()
            } else {
                vec![format!("ALTER TABLE {target} ALTER COLUMN {name} SET NOT NULL")]
            }
        }
        Alteration::DropKey => {
            let key = list(existing.key.iter().map(|name| identifier(name)));
            return Ok(AlterPlan::DropKey {
                drop_primary_key: format!("ALTER TABLE {target} DROP PRIMARY KEY"),
                drop_unique_key: format!("ALTER TABLE {target} DROP UNIQUE ({key})"),
            });
        }
        Alteration::AddKey => {
            let constraint = sql
                .key_constraint()
                .ok_or_else(|| Error::internal(format!("{target} declares no key to add")))?;
            vec![format!("ALTER TABLE {target} ADD {constraint}")]
        }
        // Snowflake does not compute a source's generated columns.
        Alteration::AddGenerated(_) | Alteration::DropGenerated { .. } => Vec::new(),
    };
    Ok(AlterPlan::Statements(statements))
}

/// Adds a column unless an earlier attempt has, and gives the existing rows the value `fill`.
fn add_column(
    sql: &TableSql<'_>,
    existing: &ExistingTable,
    column: usize,
    fill: Option<&str>,
) -> Vec<String> {
    let target = &sql.target;
    let name = &sql.columns[column];
    let column_type = sql.column_type(column);
    let mut statements = Vec::new();

    let exists = existing.columns.iter().any(|column| identifier(&column.name) == *name);
    if !exists {
        let declaration = column_type.declaration();
        let comment = sql.new_column_comment(fill);
        statements.push(format!("ALTER TABLE {target} ADD COLUMN {name} {declaration}{comment}"));
    }
    if let Some(fill) = fill {
        let value = column_type.cast(&literal(fill));
        statements.push(format!("UPDATE {target} SET {name} = {value} WHERE {name} IS NULL"));
    }
    statements
}
