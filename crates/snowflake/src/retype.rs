//! Changes a column's type, and keeps its comment.
//!
//! ALTER COLUMN can only lengthen text and add digits to a number. Any other change takes four
//! statements: add an interim column, copy the values, drop the old column, and rename the interim
//! one. After a kill, the columns that exist show which of these are left.

use piste_connector::TargetColumn;
use piste_model::{ErrorClass, Result};

use crate::catalog::{self, DescribedTable};
use crate::client::SnowflakeSession;
use crate::sql::{identifier, literal};
use crate::types::{ColumnType, EMPTY_COLLATION};

/// What the interim column's name has after that of the column that it will replace.
pub const INTERIM_SUFFIX: &str = "$PISTE";

/// The error code for a change of type that would change the column's collation.
const COLLATIONS_DIFFER: &str = "040053";

/// What to do if a column has values that its new type cannot hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnCastFailure {
    Fail,
    /// Leave the whole column NULL. For tables whose rows a load is about to replace.
    LeaveNull,
}

/// One statement of a change of type.
pub(crate) enum RetypeStep {
    Alter(String),
    /// The UPDATE that casts the values into the interim column.
    CopyValues(String),
}

/// Gives a column another type, or finishes doing so. `table` is quoted and `column` is not.
/// `new_type` is spelled as DESCRIBE does, and may be a type that piste never writes.
pub async fn retype_column(
    session: &SnowflakeSession,
    table: &str,
    column: &str,
    new_type: &str,
    on_cast_failure: OnCastFailure,
) -> Result<()> {
    let Some(described) = catalog::describe_table(session, table).await? else { return Ok(()) };
    for step in plan_retype(&described, table, column, new_type) {
        match step {
            RetypeStep::Alter(sql) => run_alter(session, &sql).await?,
            RetypeStep::CopyValues(sql) => {
                let Err(error) = session.execute(&sql).await else { continue };
                if error.class != ErrorClass::Data || on_cast_failure == OnCastFailure::Fail {
                    return Err(error);
                }
                let column = identifier(column);
                tracing::warn!("column {column} of {table} is NULL until its reload ends");
            }
        }
    }
    Ok(())
}

/// Runs an ALTER TABLE. DESCRIBE shows no difference between the empty collation and none, but
/// Snowflake may see one, so a statement that is refused for it runs again without the clause.
async fn run_alter(session: &SnowflakeSession, sql: &str) -> Result<()> {
    let Err(refusal) = session.try_query(sql).await? else { return Ok(()) };
    match sql.strip_suffix(EMPTY_COLLATION) {
        Some(without_collation) if refusal.has_code(&[COLLATIONS_DIFFER]) => {
            session.execute(without_collation).await
        }
        _ => Err(refusal.into()),
    }
}

/// Builds the statements that are still to run, given the table as it is now. No I/O.
pub(crate) fn plan_retype(
    described: &DescribedTable,
    table: &str,
    column: &str,
    new_type: &str,
) -> Vec<RetypeStep> {
    let interim_name = format!("{column}{INTERIM_SUFFIX}");
    let has_interim = described.column(&interim_name).is_some();
    let interim = identifier(&interim_name);
    let name = identifier(column);
    let alter = |action: String| RetypeStep::Alter(format!("ALTER TABLE {table} {action}"));
    let rename_interim = alter(format!("RENAME COLUMN {interim} TO {name}"));

    let Some(old_column) = described.column(column) else {
        return if has_interim { vec![rename_interim] } else { Vec::new() };
    };
    let declaration = match ColumnType::parse(new_type) {
        Some(column_type) => column_type.declaration(),
        None => new_type.to_owned(),
    };
    if !has_interim && can_alter_in_place(old_column, new_type) {
        return vec![alter(format!("ALTER COLUMN {name} SET DATA TYPE {declaration}"))];
    }

    let mut steps = Vec::new();
    if !has_interim {
        let mut add = format!("ADD COLUMN {interim} {declaration}");
        if let Some(comment) = described.comment(column) {
            add += &format!(" COMMENT {}", literal(comment));
        }
        steps.push(alter(add));
    }
    let copy = format!("UPDATE {table} SET {interim} = {name}::{new_type}");
    steps.push(RetypeStep::CopyValues(copy));
    steps.push(alter(format!("DROP COLUMN {name}")));
    steps.push(rename_interim);
    steps
}

fn can_alter_in_place(column: &TargetColumn, new_type: &str) -> bool {
    match (ColumnType::parse(&column.sql_type), ColumnType::parse(new_type)) {
        (Some(old), Some(new)) => column.collation.is_none() && new.can_alter_from(old),
        _ => false,
    }
}
