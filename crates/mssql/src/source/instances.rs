//! Reads which capture instances a database has, and what each one captures.

use std::collections::HashMap;

use piste_model::{Column, Error, LogicalType, Position, Result, TableDef};

use super::current_table::changed_meanwhile;
use super::source_state::SourceState;
use crate::catalog::{self, ObjectId};
use crate::cdc::OWN_INSTANCE_PREFIX;
use crate::connection::Connection;
use crate::locks::{IDS_PER_QUERY, id_list};
use crate::lsn::Lsn;
use crate::sql;

/// One change table for one source table. It keeps the columns that it was created with.
#[derive(Clone)]
pub(super) struct CaptureInstance {
    pub(super) name: String,
    change_table: ObjectId,
    /// The oldest position that it has changes for. `None` until the capture job has seen it.
    start: Option<Lsn>,
    /// By the id of the source table's column.
    captured_columns: HashMap<u32, CapturedColumn>,
    change_table_columns: Vec<Column>,
}

#[derive(Clone)]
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
        // A change table may have `int` or `bigint` for an identity of any type. Pages cast it back.
        let stands_for_identity = |own: LogicalType| {
            column.identity.is_some() && (own == LogicalType::Int64 || own.holds(column.logical))
        };
        let fits = |own: &Column| own.logical == column.logical || stands_for_identity(own.logical);
        has_same_name && self.change_table_column(&column.name).is_some_and(fits)
    }

    fn change_table_column(&self, name: &str) -> Option<&Column> {
        self.change_table_columns.iter().find(|own| own.name == name)
    }

    /// Whether the server copies the values of the column with this id, in whatever type.
    pub(super) fn copies(&self, column: u32) -> bool {
        self.captured_columns.contains_key(&column)
    }

    /// The error for an instance that was made for this very definition, and does not capture it.
    pub(super) fn misfit(&self, table: &TableDef) -> Option<Error> {
        let column = table.columns.iter().find(|column| !self.captures_column(column))?;
        let found = self.change_table_column(&column.name).map_or("missing", |own| &own.native);
        Some(Error::config(format!(
            "column {} of {} is {}, and {found} in the change table that SQL Server has made for \
             it. Change the column's type, or list the table in dmlexclude",
            column.name, table.name, column.native
        )))
    }

    /// A column whose new type may not hold the values in the change table. The capture job then
    /// fails to convert them, and stops for the whole database.
    pub(super) fn narrowed_column<'c>(&self, columns: &'c [Column]) -> Option<&'c Column> {
        columns.iter().find(|column| {
            let old = self.change_table_column(&column.name).filter(|_| self.copies(column.id));
            !self.captures_column(column) && old.is_some_and(|old| !column.widens(old))
        })
    }

    /// The quoted name of its change table.
    pub(super) fn change_table_name(&self) -> String {
        sql::change_table(&self.name)
    }

    pub(super) fn has_started(&self) -> bool {
        self.start.is_some()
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
        for column in &table.columns {
            // A column that was dropped a moment ago is no longer listed.
            let captured = self.captured_columns.get(&column.id);
            mask_ordinals.push(captured.map_or(0, |captured| captured.ordinal));
        }
        Ok(SourceState {
            instance: self.name.clone(),
            change_table: self.change_table,
            instance_start: self.start(table)?.position(),
            ddl_through,
            later_ddl: Vec::new(),
            mask_ordinals,
            keyless,
            partitions: Vec::new(),
            enlarged_columns: Vec::new(),
        })
    }
}

/// The capture instances of some source tables, each table's with piste's own first.
#[derive(Default)]
pub(super) struct Instances(HashMap<ObjectId, Vec<CaptureInstance>>);

impl Instances {
    pub(super) async fn read(connection: &mut Connection, tables: &[ObjectId]) -> Result<Self> {
        let mut instances = HashMap::new();
        for tables in tables.chunks(IDS_PER_QUERY) {
            instances.extend(read_some(connection, tables).await?);
        }
        Ok(Self(instances))
    }

    pub(super) fn of(&self, table: ObjectId) -> &[CaptureInstance] {
        self.0.get(&table).map_or(&[], Vec::as_slice)
    }

    /// The table's instance of this name. Fails as transient if it is gone.
    pub(super) fn named(&self, table: &TableDef, name: &str) -> Result<&CaptureInstance> {
        let found = self.of(table.object as ObjectId).iter().find(|instance| instance.name == name);
        found.ok_or_else(|| changed_meanwhile(table))
    }
}

async fn read_some(
    connection: &mut Connection,
    tables: &[ObjectId],
) -> Result<HashMap<ObjectId, Vec<CaptureInstance>>> {
    // `sys.fn_cdc_get_min_lsn` would give zeros to a login outside an instance's gating role.
    let ids = id_list(tables);
    let sql = format!(
        "SELECT source_object_id, object_id, capture_instance, start_lsn FROM cdc.change_tables \
         WHERE source_object_id IN ({ids}); \
         SELECT k.object_id, k.column_id, k.column_name, k.column_ordinal \
         FROM cdc.change_tables AS c JOIN cdc.captured_columns AS k ON k.object_id = c.object_id \
         WHERE c.source_object_id IN ({ids})"
    );
    let [instance_rows, column_rows] = connection.result_sets(&sql, &[]).await?;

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
