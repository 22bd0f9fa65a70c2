//! Deployments for tests. They are built from JSON, and so pin the names in the registry's file.

use serde_json::{Value, json};

use crate::deployment::Deployment;

fn field(name: &str, data_type: &str) -> Value {
    json!({ "name": name, "type": data_type, "key": false })
}

fn key_field(name: &str, data_type: &str) -> Value {
    json!({ "name": name, "type": data_type, "key": true })
}

/// A column as an apply creates it.
fn tagged_field(name: &str, data_type: &str) -> Value {
    let tag = json!({ "piste_column": format!("token of {name}") });
    json!({ "name": name, "type": data_type, "key": false, "comment": tag.to_string() })
}

fn deployment(fields: Vec<Value>, settings: Value) -> Deployment {
    let table = json!({ "database": "DWH", "schema": "SALES", "name": "ORDERS" });
    let stored = json!({
        "staging": { "table": table, "fields": fields },
        "settings": settings,
        "timestamps": false,
        "cluster": [],
        "slot": 0,
        "suspended": false,
        "dropped": [],
    });
    serde_json::from_value(stored).unwrap()
}

/// A staging table that another writer than piste fills.
pub(crate) fn external_table(settings: Value) -> Deployment {
    let fields = vec![
        key_field("ID", "NUMBER(10,0)"),
        key_field("LINE", "NUMBER(5,0)"),
        field("NOTE", "VARCHAR(40)"),
        field("PLACE", "GEOGRAPHY"),
        field("GLCHANGETIME", "TIMESTAMP_NTZ(9)"),
        field("GLDELFLAG", "VARCHAR(1)"),
    ];
    deployment(fields, settings)
}

fn fields_of_an_apply() -> Vec<Value> {
    vec![
        tagged_field("ID", "NUMBER(10,0)"),
        tagged_field("NOTE", "VARCHAR(40)"),
        tagged_field("PISTE_OPERATION", "VARCHAR(1)"),
        tagged_field("PISTE_ORDER", "NUMBER(19,0)"),
        tagged_field("PISTE_COMMITTED", "TIMESTAMP_NTZ(6)"),
        tagged_field("ID$OLD", "NUMBER(10,0)"),
        field("PISTE_SHAPE_01", "BOOLEAN"),
        field("PISTE_VIEW_01", "BOOLEAN"),
    ]
}

/// A staging table that an apply fills.
pub(crate) fn apply_table(settings: Value) -> Deployment {
    deployment(fields_of_an_apply(), settings)
}

/// A staging table that an apply fills, whose source may leave `NOTE` out of an update.
pub(crate) fn apply_table_with_unchanged_cells(settings: Value) -> Deployment {
    let mut fields = fields_of_an_apply();
    fields.push(tagged_field("NOTE$UNCHANGED", "BOOLEAN"));
    deployment(fields, settings)
}
