//! Reads which capture instances a database has, and what each one captures.

use std::collections::HashMap;

use piste_model::{Column, Position, Result, TableDef};

use super::current_table::changed_meanwhile;
use super::source_state::SourceState;
use crate::catalog::{self, ObjectId};
use crate::cdc::OWN_INSTANCE_PREFIX;
use crate::connection::Connection;
use crate::lsn::Lsn;
use crate::types::is_large;

/// One change table for one source table. It keeps the columns that it was created with.
pub(super) struct CaptureInstance {
    pub(super) name: String,
    change_table: ObjectId,
    /// The oldest position that it has changes for. `None` until the capture job has seen it.
    start: Option<Lsn>,
    /// By the id of the source table's column.
    captured_columns: HashMap<u32, CapturedColumn>,
    change_table_columns: Vec<Column>,
}

struct CapturedColumn {
    name: String,
    /// Its bit in the update mask.
    ordinal: usize,
}

impl CaptureInstance {
    /// Whether the instance has every column of the table, with the same name and type.
    pub(super) fn captures(&self, table: &TableDef) -> bool {
        table.columns.iter().all(|column| self.captures_column(column))
    }

    fn captures_column(&self, column: &Column) -> bool {
        let captured = self.captured_columns.get(&column.id);
        let has_same_name = captured.is_some_and(|captured| captured.name == column.name);
        let is_same = |own: &Column| own.name == column.name && own.logical == column.logical;
        has_same_name && self.change_table_columns.iter().any(is_same)
    }

    pub(super) fn has_all_changes_after(&self, position: &Position) -> bool {
        match (self.start, Lsn::from_position(position)) {
            (Some(start), Ok(lsn)) => start <= lsn.successor(),
            _ => false,
        }
    }

    /// The instance's first position. Fails as transient if the capture job has not given it one.
    pub(super) fn start(&self, table: &TableDef) -> Result<Lsn> {
        self.start.ok_or_else(|| changed_meanwhile(table))
    }

    /// The state with which `table` is read from this instance. The arguments are as in
    /// [`SourceState`].
    pub(super) fn source_state(
        &self,
        table: &TableDef,
        keyless: bool,
        ddl_through: Position,
    ) -> Result<SourceState> {
        let mut mask_ordinals = Vec::new();
        if table.columns.iter().any(is_large) {
            for column in &table.columns {
                // A column that was dropped a moment ago is no longer listed.
                let captured = self.captured_columns.get(&column.id);
                mask_ordinals.push(captured.map_or(0, |captured| captured.ordinal));
            }
        }
        Ok(SourceState {
            instance: self.name.clone(),
            change_table: self.change_table,
            instance_start: self.start(table)?.position(),
            ddl_through,
            later_ddl: Vec::new(),
            mask_ordinals,
            keyless,
        })
    }
}

/// The capture instances of each source table, with piste's own first.
pub(super) async fn by_table(
    connection: &mut Connection,
) -> Result<HashMap<ObjectId, Vec<CaptureInstance>>> {
    let sql = "SELECT source_object_id, object_id, capture_instance, \
                 sys.fn_cdc_get_min_lsn(capture_instance) FROM cdc.change_tables; \
               SELECT object_id, column_id, column_name, column_ordinal FROM cdc.captured_columns";
    let [instance_rows, column_rows] = connection.result_sets(sql, &[]).await?;

    let mut captured: HashMap<ObjectId, HashMap<u32, CapturedColumn>> = HashMap::new();
    for row in column_rows {
        let column = CapturedColumn { name: row.text(2)?, ordinal: row.unsigned(3)? as usize };
        if let Some(id) = row.optional::<i32>(1)? {
            captured.entry(row.get(0)?).or_default().insert(id.unsigned_abs(), column);
        }
    }
    let change_tables = instance_rows.iter().map(|row| row.get(1)).collect::<Result<Vec<_>>>()?;
    let mut described = catalog::describe_tables(connection, &change_tables).await?;

    let mut instances: HashMap<ObjectId, Vec<CaptureInstance>> = HashMap::new();
    for (row, change_table) in instance_rows.iter().zip(change_tables) {
        let of_table = instances.entry(row.get(0)?).or_default();
        // An instance that was dropped between the queries has no columns, and so captures nothing.
        of_table.push(CaptureInstance {
            name: row.text(2)?,
            change_table,
            start: row.optional_lsn(3)?.filter(|&lsn| lsn != Lsn::ZERO),
            captured_columns: captured.remove(&change_table).unwrap_or_default(),
            change_table_columns: described.remove(&change_table).unwrap_or_default().columns,
        });
        of_table.sort_by_key(|instance| !instance.name.starts_with(OWN_INSTANCE_PREFIX));
    }
    Ok(instances)
}

/// The capture instances of one source table, with piste's own first.
pub(super) async fn of_table(
    connection: &mut Connection,
    table: ObjectId,
) -> Result<Vec<CaptureInstance>> {
    Ok(by_table(connection).await?.remove(&table).unwrap_or_default())
}

/// Finds the instance that was chosen for a table. Fails as transient if it no longer fits.
pub(super) fn find_chosen<'a>(
    instances: &'a [CaptureInstance],
    name: &str,
    table: &TableDef,
) -> Result<&'a CaptureInstance> {
    let found = instances.iter().find(|instance| instance.name == name && instance.captures(table));
    found.ok_or_else(|| changed_meanwhile(table))
}
