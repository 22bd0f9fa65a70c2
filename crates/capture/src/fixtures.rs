//! Settings and tables for the unit tests.

use std::path::Path;
use std::sync::Arc;

use piste_connector::FollowedTable;
use piste_home::{CaptureConfig, Home, ProcessKind, Settings, Subject};
use piste_model::{Column, LogicalType, OpaqueJson, TableDef, TableName};
use piste_trail::{CapturedTable, Definition, LoadPhase};

/// The object id of [`orders`].
pub(crate) const ORDERS_OBJECT: i64 = 100;
/// The schema fingerprint of [`orders`].
pub(crate) const FINGERPRINT: &str = "fingerprint";

/// A capture of the rows of schema `shop`, with these parameters besides.
pub(crate) fn config(parameters: &[(&str, &str)]) -> CaptureConfig {
    let basics = [
        ("dbtype", "postgres"),
        ("server", "localhost"),
        ("dbname", "shop"),
        ("user", "piste"),
        ("password", "unused"),
        ("dmlinclude", "shop.%"),
    ];
    let home = Home::locate(Some("/".into())).unwrap();
    let mut settings = Settings::new(Subject::Process(ProcessKind::Capture), home.database_types());
    for pairs in [&basics[..], parameters] {
        let owned: Vec<_> =
            pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        settings.update(&owned, Path::new("/")).unwrap();
    }
    settings.capture_config(1).unwrap()
}

/// Table 1, `shop.orders`, with text columns of these names. The first is its key.
pub(crate) fn orders(column_names: &[&str]) -> FollowedTable {
    let column =
        |(id, name): (u32, &&str)| Column::new(id, name, LogicalType::TEXT, "text", id > 1);
    let columns = (1..).zip(column_names).map(column).collect();
    let table = TableDef::new(1, TableName::new("shop", "orders"), columns, vec![0]);
    FollowedTable {
        table: Arc::new(TableDef { object: ORDERS_OBJECT, ..table }),
        source_state: OpaqueJson::default(),
        schema_fingerprint: Some(FINGERPRINT.to_owned()),
    }
}

/// A table in the trail, with no load under way.
pub(crate) fn captured(definition: Definition) -> CapturedTable {
    CapturedTable {
        definition,
        defined_at: 1,
        generation: 0,
        load: LoadPhase::Idle,
        plans: Vec::new(),
    }
}
