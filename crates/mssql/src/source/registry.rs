//! Creates, shares and drops capture instances on behalf of a trail.
//!
//! `piste.instances` records which trail reads which instance. One that piste created is dropped
//! when no trail reads it; any other is left alone.

use std::collections::{HashMap, HashSet};

use piste_connector::{FollowedTable, TableToCapture};
use piste_model::{Error, Position, Result, TableDef, TableName};
use uuid::Uuid;

use super::current_table::CurrentTable;
use super::instances::{self, CaptureInstance};
use super::source_state::SourceState;
use super::watermarks;
use crate::cdc::{self, OWN_INSTANCE_PREFIX};
use crate::connection::{Connection, LockTimeout};
use crate::readiness::SourceReadiness;
use crate::sql;

/// SQL Server allows no more.
const MAX_INSTANCES_PER_TABLE: usize = 2;

/// One trail's use of capture instances.
pub(super) struct InstanceRegistry<'a> {
    pub(super) connection: &'a mut Connection,
    pub(super) trail: Uuid,
}

/// A table with the name of the instance that it is to be read from.
struct Choice {
    current: CurrentTable,
    instance: String,
}

/// What became of an instance that a trail no longer reads.
#[derive(PartialEq, Eq)]
enum Released {
    Dropped,
    /// Another trail reads it, it is not piste's, or it was gone already.
    LeftAlone,
}

impl InstanceRegistry<'_> {
    /// Gives each table a capture instance, and waits until those have a position.
    ///
    /// `current_tables` has the definition of each of `tables`. DDL up to `read_through` is taken
    /// to be part of those definitions.
    pub(super) async fn enable_capture(
        &mut self,
        tables: &[TableToCapture],
        current_tables: Vec<Result<CurrentTable>>,
        read_through: &Position,
    ) -> Result<Vec<Result<FollowedTable>>> {
        let mut existing = instances::by_table(self.connection).await?;
        let mut choices = Vec::new();
        for (table, current) in tables.iter().zip(current_tables) {
            choices.push(match current {
                Ok(current) => {
                    let existing = existing.remove(&current.object()).unwrap_or_default();
                    self.choose_first_instance(table, current, existing).await
                }
                Err(error) => Err(error),
            });
        }

        // The watermark gives the capture job something to record, and so the new instances a
        // start.
        watermarks::wait_for_capture_job(self.connection).await?;
        let existing = instances::by_table(self.connection).await?;
        let follow = |(table, choice): (&TableToCapture, Result<Choice>)| {
            let Choice { current, instance } = choice?;
            let existing = existing.get(&current.object()).map_or(&[][..], Vec::as_slice);
            let instance = instances::find_chosen(existing, &instance, &current.table)?;
            let needed_after = table.since.as_ref().unwrap_or(read_through).clone();
            let ddl_through = needed_after.max(instance.start(&current.table)?.position());
            let state = instance.source_state(&current.table, table.needs_old_rows, ddl_through)?;
            state.with_table(&current.table)
        };
        Ok(tables.iter().zip(choices).map(follow).collect())
    }

    /// Chooses the instance for a table that is not followed yet. If past changes are needed, only
    /// an instance that has them will do.
    async fn choose_first_instance(
        &mut self,
        table: &TableToCapture,
        current: CurrentTable,
        mut existing: Vec<CaptureInstance>,
    ) -> Result<Choice> {
        if let Some(since) = &table.since {
            existing.retain(|instance| instance.has_all_changes_after(since));
            if !existing.iter().any(|instance| instance.captures(&current.table)) {
                return Err(Error::data(format!(
                    "CDC does not have all changes of {} since that position. \
                     Start without startlsn, and load it",
                    table.name
                )));
            }
        }
        let instance = self.share_or_create(&current, existing, None).await?;
        Ok(Choice { current, instance })
    }

    /// The SQL with which a DBA enables CDC on these tables, and lets a user read them.
    pub(super) async fn script(
        &mut self,
        tables: &[CurrentTable],
        quoted_user: &str,
    ) -> Result<Vec<String>> {
        let existing = if SourceReadiness::read(self.connection).await?.can_list_instances() {
            instances::by_table(self.connection).await?
        } else {
            HashMap::new()
        };
        let mut script = Vec::new();
        for current in tables {
            let existing = existing.get(&current.object()).map_or(&[][..], Vec::as_slice);
            if !existing.iter().any(|instance| instance.captures(&current.table)) {
                script.push(enable_sql(current, &free_instance_name(current, existing)?));
            }
            script.push(grant_sql(&current.table.name, quoted_user));
        }
        Ok(script)
    }

    /// Returns the name of an instance that has every column of the table.
    ///
    /// It shares an existing one if it can, since each one more slows the source. To make room for
    /// a new one it may release any instance but `in_use`, from which the trail still reads.
    pub(super) async fn share_or_create(
        &mut self,
        current: &CurrentTable,
        mut existing: Vec<CaptureInstance>,
        in_use: Option<&str>,
    ) -> Result<String> {
        if let Some(instance) = existing.iter().find(|instance| instance.captures(&current.table)) {
            self.record_use(&instance.name).await?;
            return Ok(instance.name.clone());
        }
        for index in (0..existing.len()).rev() {
            let name = existing[index].name.as_str();
            let lacks_room = existing.len() == MAX_INSTANCES_PER_TABLE;
            if lacks_room && in_use != Some(name) && self.release(name).await? == Released::Dropped
            {
                existing.remove(index);
            }
        }
        let instance = free_instance_name(current, &existing)?;
        self.create(current, &instance).await?;
        Ok(instance)
    }

    async fn create(&mut self, current: &CurrentTable, instance: &str) -> Result<()> {
        self.record_use(instance).await?;
        let table = &current.table.name;
        tracing::info!("enabling CDC on {table}");
        let enable = enable_sql(current, instance);
        let grant = grant_sql(table, &sql::name(&self.connection.user));
        self.run_with_short_lock_timeout(&enable).await.map_err(|error| {
            error
                .config_advice(format!("Have a DBA run: {enable} {grant}"))
                .context(format!("cannot enable CDC on {table}"))
        })
    }

    /// Releases every instance that the trail has used, except those of these tables.
    pub(super) async fn keep_only(&mut self, tables: &[FollowedTable]) -> Result<()> {
        if !SourceReadiness::read(self.connection).await?.can_list_instances() {
            return Ok(());
        }
        let mut needed = HashSet::new();
        for table in tables {
            needed.insert(SourceState::of(table)?.instance);
        }
        let sql = "SELECT capture_instance FROM piste.instances WHERE trail = @P1";
        for row in self.connection.rows(sql, &[&self.trail]).await? {
            let instance = row.text(0)?;
            if !needed.contains(&instance) {
                self.release(&instance).await?;
            }
        }
        Ok(())
    }

    async fn record_use(&mut self, instance: &str) -> Result<()> {
        let sql = "IF NOT EXISTS \
                     (SELECT 1 FROM piste.instances WHERE trail = @P1 AND capture_instance = @P2) \
                   INSERT INTO piste.instances (trail, capture_instance) VALUES (@P1, @P2)";
        self.connection.execute(sql, &[&self.trail, &instance]).await
    }

    /// Ends the trail's use of an instance, and drops it if it is piste's and has no other reader.
    async fn release(&mut self, instance: &str) -> Result<Released> {
        let table_unless_shared = "SELECT SCHEMA_NAME(t.schema_id), t.name \
             FROM cdc.change_tables AS c JOIN sys.tables AS t ON t.object_id = c.source_object_id \
             WHERE c.capture_instance = @P2 AND NOT EXISTS \
               (SELECT 1 FROM piste.instances WHERE capture_instance = @P2 AND trail <> @P1)";
        let rows = self.connection.rows(table_unless_shared, &[&self.trail, &instance]).await?;
        let released = match rows.last() {
            Some(row) if instance.starts_with(OWN_INSTANCE_PREFIX) => {
                self.drop_instance(&TableName::new(row.text(0)?, row.text(1)?), instance).await?;
                Released::Dropped
            }
            _ => Released::LeftAlone,
        };
        let sql = "DELETE FROM piste.instances WHERE trail = @P1 AND capture_instance = @P2";
        self.connection.execute(sql, &[&self.trail, &instance]).await?;
        Ok(released)
    }

    async fn drop_instance(&mut self, table: &TableName, instance: &str) -> Result<()> {
        tracing::info!("dropping capture instance {instance} of {table}");
        let disable = cdc::disable_sql(table, instance);
        self.run_with_short_lock_timeout(&disable).await.map_err(|error| {
            error
                .context(format!("cannot disable CDC on {table}"))
                .config_advice(format!("Have a DBA run: {disable}"))
        })
    }

    async fn run_with_short_lock_timeout(&mut self, sql: &str) -> Result<()> {
        self.connection.set_lock_timeout(LockTimeout::Short).await?;
        let outcome = self.connection.batch(sql).await;
        let restored = self.connection.set_lock_timeout(LockTimeout::Long).await;
        outcome.and(restored)
    }
}

/// A name for a new instance of a table. Fails if the `existing` ones leave no room for it.
fn free_instance_name(current: &CurrentTable, existing: &[CaptureInstance]) -> Result<String> {
    let taken: Vec<_> = existing.iter().map(|instance| instance.name.as_str()).collect();
    if taken.len() < MAX_INSTANCES_PER_TABLE {
        for number in 1..=MAX_INSTANCES_PER_TABLE {
            let name = format!("{OWN_INSTANCE_PREFIX}{}_{number}", current.object());
            if !taken.contains(&name.as_str()) {
                return Ok(name);
            }
        }
    }
    Err(Error::config(format!(
        "SQL Server allows {} two capture instances, and neither of {} has all its columns. \
         piste drops only its own: have the other's owner drop it with sys.sp_cdc_disable_table",
        current.table.name,
        taken.join(" and ")
    )))
}

/// The statement that creates a capture instance.
fn enable_sql(current: &CurrentTable, instance: &str) -> String {
    let TableDef { name, columns, .. } = current.table.as_ref();
    // CDC refuses a column set, so it has to be given a list of the other columns.
    let column_list = if current.catalog.has_column_set {
        let names = sql::list(columns.iter().map(|column| sql::name(&column.name)));
        format!(", @captured_column_list = {}", sql::literal(&names))
    } else {
        String::new()
    };
    format!(
        "EXEC sys.sp_cdc_enable_table @source_schema = {}, @source_name = {}, @role_name = NULL, \
         @capture_instance = N'{instance}', @supports_net_changes = 0{column_list};",
        sql::literal(&name.schema),
        sql::literal(&name.table),
    )
}

fn grant_sql(table: &TableName, quoted_user: &str) -> String {
    format!("GRANT SELECT ON {} TO {quoted_user};", sql::table(table))
}
