//! Finds out which of a PostgreSQL source's types, collations and expressions work in the target.

use piste_home::POSTGRES;
use piste_model::{Error, Generated, Result, TableDef};

use super::ddl;
use crate::client::Client;
use crate::{sql, types};

/// The types and collations of a table's source that the target lacks. It uses the others as they
/// are.
pub(super) async fn missing_types(client: &mut Client, table: &TableDef) -> Result<Vec<String>> {
    let mut missing = Vec::new();
    let mut type_literals = Vec::new();
    let mut collation_literals = Vec::new();
    if table.dialect == POSTGRES {
        let generated = table.generated.iter().map(|generated| &generated.column);
        for column in table.columns.iter().chain(generated) {
            if let Some(collation) = &column.collation {
                collation_literals.push(sql::literal(collation));
            }
            if column.retyped {
                continue;
            }
            // The server would raise an error for these, where it returns NULL for an unknown name.
            if types::first_version(&column.native) > client.version {
                missing.push(column.native.clone());
            } else {
                type_literals.push(sql::literal(&column.native));
            }
        }
    }
    let types = sql::list(type_literals);
    let collations = sql::list(collation_literals);
    let sql = format!(
        "SELECT t FROM unnest(ARRAY[{types}]::text[]) t WHERE to_regtype(t) IS NULL
             UNION ALL SELECT c FROM unnest(ARRAY[{collations}]::text[]) c \
             WHERE to_regcollation(quote_ident(c)) IS NULL"
    );
    missing.extend(client.texts::<1>(&sql).await?.concat());
    Ok(missing)
}

/// Those of a table's generated columns that the target can compute.
pub(super) async fn computable_columns<'a>(
    client: &mut Client,
    table: &'a TableDef,
    missing: &[String],
) -> Result<Vec<&'a Generated>> {
    let mut computable = Vec::new();
    for generated in &table.generated {
        if table.dialect == POSTGRES && can_compute(client, table, generated, missing).await? {
            computable.push(generated);
        }
    }
    Ok(computable)
}

/// Whether the target can compute a generated column. If not, it logs why.
pub(super) async fn can_compute(
    client: &mut Client,
    table: &TableDef,
    generated: &Generated,
    missing: &[String],
) -> Result<bool> {
    let Some(obstacle) = find_obstacle(client, table, generated, missing).await? else {
        return Ok(true);
    };
    let column = &generated.column;
    let source_logs_it = table.columns.iter().any(|logged| logged.id == column.id);
    let consequence = if source_logs_it { "is copied" } else { "is left out" };
    tracing::warn!(
        "{}: column {} cannot be computed here, and {consequence}: {obstacle}",
        table.name,
        column.name
    );
    Ok(false)
}

/// Why the target cannot compute a generated column, if it cannot.
async fn find_obstacle(
    client: &mut Client,
    table: &TableDef,
    generated: &Generated,
    missing: &[String],
) -> Result<Option<Error>> {
    // The expression may be valid for a substitute type, and give other values.
    if let Some(name) = missing_input(table, generated, missing) {
        return Ok(Some(Error::data(format!("the target has no {name}"))));
    }
    // It is tried in a table of its own, since it may name a function or type that is missing here.
    let trial = client.run(&format!("BEGIN; {}", ddl::trial_sql(table, generated, missing))).await;
    client.run("ROLLBACK").await?;
    match trial {
        Ok(()) => Ok(None),
        Err(error) if error.is_transient() => Err(error),
        Err(obstacle) => Ok(Some(obstacle)),
    }
}

/// The first of the `missing` types and collations that the column or one of its inputs has.
fn missing_input<'a>(
    table: &TableDef,
    generated: &Generated,
    missing: &'a [String],
) -> Option<&'a String> {
    let inputs = table.columns.iter().filter(|column| generated.inputs.contains(&column.id));
    let columns: Vec<_> = inputs.chain([&generated.column]).collect();
    missing.iter().find(|&name| {
        columns
            .iter()
            .any(|column| column.native == *name || column.collation.as_ref() == Some(name))
    })
}
