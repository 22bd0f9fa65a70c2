//! Reads what a target's tables look like from its catalogue.

use piste_connector::{ExistingTable, TargetColumn};
use piste_model::{Column, Result, TableName};

use crate::catalog::{self, CatalogTable, IDS_PER_QUERY, ObjectId};
use crate::connection::Connection;
use crate::sql;

/// Describes each table, or gives `None` for one that does not exist.
pub(super) async fn tables(
    connection: &mut Connection,
    names: &[&TableName],
) -> Result<Vec<Option<ExistingTable>>> {
    let mut schemas = Vec::new();
    for names in names.chunks(IDS_PER_QUERY) {
        let rows = connection.rows(&ids_sql(names), &[]).await?;
        let ids = rows.iter().map(|row| row.optional::<ObjectId>(0)).collect::<Result<Vec<_>>>()?;
        let existing_ids: Vec<_> = ids.iter().flatten().copied().collect();
        let described = catalog::describe_tables(connection, &existing_ids).await?;
        for id in ids {
            schemas.push(id.and_then(|id| described.get(&id)).map(target_schema));
        }
    }
    Ok(schemas)
}

/// A query with a row for each table, in order: its id or NULL.
fn ids_sql(names: &[&TableName]) -> String {
    let numbered =
        |(number, name): (usize, &&TableName)| format!("({number}, {})", sql::object_id(name));
    let values = sql::list(names.iter().enumerate().map(numbered));
    format!("SELECT v.id FROM (VALUES {values}) AS v (number, id) ORDER BY v.number")
}

fn target_schema(table: &CatalogTable) -> ExistingTable {
    let stored = |column: &Column| TargetColumn {
        name: column.name.clone(),
        sql_type: column.native.clone(),
        logical: Some(column.logical),
        nullable: column.nullable,
        generated: column.native == "rowversion" || table.generated_columns.contains(&column.id),
        identity: column.identity.is_some(),
        collation: column.collation.clone(),
    };
    let computed = |name: &String| TargetColumn {
        name: name.clone(),
        sql_type: "nvarchar(max)".into(),
        nullable: true,
        generated: true,
        ..TargetColumn::default()
    };
    let mut columns: Vec<_> = table.columns.iter().map(stored).collect();
    columns.extend(table.computed_columns.iter().map(computed));
    ExistingTable {
        columns,
        key: table.best_key().into_iter().map(|index| table.columns[index].name.clone()).collect(),
        takes_doubled_keys: table.keys().count() == 0,
        has_other_unique_index: table.keys().count() > 1,
        ..ExistingTable::default()
    }
}
