//! Lists a database's identities and sequences, and the objects that piste does not copy.

use piste_connector::{Inventory, SchemaObject, Sequence};
use piste_model::{Result, TableName};

use crate::connection::Connection;
use crate::server::Server;

pub async fn inventory(server: &Server) -> Result<Inventory> {
    let connection = &mut server.connect().await?;
    Ok(Inventory { sequences: sequences(connection).await?, objects: objects(connection).await? })
}

pub(crate) async fn sequences(connection: &mut Connection) -> Result<Vec<Sequence>> {
    let sql = "SELECT OBJECT_SCHEMA_NAME(object_id), OBJECT_NAME(object_id), name, \
                 TRY_CAST(last_value AS bigint) FROM sys.identity_columns; \
               SELECT SCHEMA_NAME(schema_id), name, TRY_CAST(current_value AS bigint) FROM sys.sequences";
    let [identities, named] = connection.result_sets(sql, &[]).await?;
    let mut sequences = Vec::new();
    for row in identities {
        let feeds = Some((TableName::new(row.text(0)?, row.text(1)?), row.text(2)?));
        sequences.push(Sequence {
            name: None,
            feeds,
            last_value: row.optional(3)?,
            is_readable: true,
        });
    }
    for row in named {
        let name = Some(TableName::new(row.text(0)?, row.text(1)?));
        sequences.push(Sequence {
            name,
            feeds: None,
            last_value: row.optional(2)?,
            is_readable: true,
        });
    }
    Ok(sequences)
}

async fn objects(connection: &mut Connection) -> Result<Vec<SchemaObject>> {
    let sql = "SELECT kind, SCHEMA_NAME(t.schema_id), t.name, part.name FROM (\
                 SELECT N'index' AS kind, object_id AS owner, name FROM sys.indexes \
                   WHERE index_id > 0 AND is_primary_key = 0 \
                 UNION ALL SELECT N'foreign key', parent_object_id, name FROM sys.foreign_keys \
                 UNION ALL SELECT N'check constraint', parent_object_id, name FROM sys.check_constraints \
                 UNION ALL SELECT N'trigger', parent_id, name FROM sys.triggers \
                 UNION ALL SELECT N'default', object_id, name FROM sys.identity_columns \
                 UNION ALL SELECT N'default', parent_object_id, COL_NAME(parent_object_id, parent_column_id) \
                   FROM sys.default_constraints \
                 UNION ALL SELECT N'computed column', object_id, name FROM sys.columns WHERE is_computed = 1\
               ) AS part JOIN sys.tables AS t ON t.object_id = part.owner; \
               SELECT CASE type WHEN 'V' THEN N'view' WHEN 'SO' THEN N'sequence' ELSE N'routine' END, \
                 SCHEMA_NAME(schema_id), name FROM sys.objects \
               WHERE type IN ('V', 'SO', 'P', 'FN', 'IF', 'TF') AND is_ms_shipped = 0";
    let [parts, others] = connection.result_sets(sql, &[]).await?;
    let mut objects = Vec::new();
    for row in parts {
        objects.push(SchemaObject {
            kind: row.text(0)?,
            schema: row.text(1)?,
            table: Some(row.text(2)?),
            name: row.text(3)?,
        });
    }
    for row in others {
        objects.push(SchemaObject {
            kind: row.text(0)?,
            schema: row.text(1)?,
            table: None,
            name: row.text(2)?,
        });
    }
    objects.retain(|object| !["cdc", "piste"].contains(&object.schema.as_str()));
    Ok(objects)
}
