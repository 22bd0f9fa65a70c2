//! The target: bulk-loads rows into temporary work tables, and writes them with joined statements,
//! in a transaction that also moves the fenced checkpoint.
//!
//! `table_sql`, `dml`, `lookup`, `ddl` and `types` build SQL and do no I/O. The others run it.

mod constraints;
mod ddl;
mod describe;
mod dml;
mod encoded_rows;
mod lookup;
mod reading;
mod sequences;
mod session;
mod table_sql;
#[cfg(test)]
mod tests;
mod types;
mod value_check;
mod work_table;

use std::sync::Arc;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use piste_connector::{
    Alteration, CHECKPOINT_TABLE, CheckpointRow, CheckpointStore, ExistingTable, IfExists, Lookup,
    LookupResult, NativeDdl, PUBLISHER_SUFFIX, RowCounts, SchemaEditor, ScratchTables, Sequence,
    StoredCheckpoint, Subset, TableBinding, Target, TargetAdmin, TargetColumn, TargetDialect,
    Transactional, ValueCheck, Whose, Write, WriteBatch, WritePreparer,
};
use piste_home::{ApplyConfig, MSSQL};
use piste_model::{
    Checkpoint, Column, CommitId, Error, ErrorClass, ErrorScope, Generated, LogicalType, Origin,
    Result, Rows, TableDef, TableId, TableName,
};
use tokio::sync::{Mutex, mpsc};

pub(crate) use self::ddl::create_sql;
use self::dml::{CountKind, Script};
use self::encoded_rows::EncodedRows;
use self::session::TargetSession;
use self::work_table::WorkTable;
use crate::connection::{Connection, LockTimeout, Row};
use crate::errors::unless_refused;
use crate::server::Server;
use crate::{catalog, sql};

/// One apply's connection to a SQL Server target.
pub struct SqlServerTarget {
    server: Server,
    apply_name: String,
    origin: Origin,
    checkpoint_row: CheckpointRow,
    scratch_tables: ScratchTables,
    /// Whether the database tells names apart by case.
    case_sensitive: bool,
    lock_timeout: LockTimeout,
    session: Mutex<TargetSession>,
}

/// A write whose rows are encoded and whose statements are built.
pub struct PreparedWrite {
    table: Arc<TableDef>,
    /// The rows that the script reads, and the work table that it reads them from.
    input: Option<(WorkTable, EncodedRows)>,
    script: Script,
}

impl PreparedWrite {
    fn new(write: &Write, scratch: &str) -> Self {
        let binding = &write.binding;
        let encode = |batch| (WorkTable::of(&binding.table), EncodedRows::new(batch));
        let input = write.action.rows().map(encode);
        let script = dml::script(binding, &write.action, scratch);
        Self { table: binding.table.clone(), input, script }
    }
}

impl SqlServerTarget {
    pub async fn connect(server: &Server, config: &ApplyConfig, origin: &Origin) -> Result<Self> {
        let name = format!("apply_{}_{}", config.id, config.capture_name.to_lowercase());
        Self::open(server, &name, "", *origin, LockTimeout::Chosen(config.lock_timeout)).await
    }

    /// `suffix` ends the names of the session and of its checkpoint.
    async fn open(
        server: &Server,
        name: &str,
        suffix: &str,
        origin: Origin,
        lock_timeout: LockTimeout,
    ) -> Result<Self> {
        let mut connection = server.connect_for_long_work(&format!("piste_{name}{suffix}")).await?;
        let sql = "SELECT CASE WHEN N'a' = N'A' COLLATE CATALOG_DEFAULT THEN 0 ELSE 1 END";
        let case_sensitive = connection.row(sql, &[]).await?.get::<i32>(0)? == 1;
        connection.set_lock_timeout(lock_timeout).await?;
        let session = Mutex::new(TargetSession::new(connection, &origin));
        Ok(Self {
            server: server.clone(),
            apply_name: name.to_owned(),
            origin,
            checkpoint_row: checkpoint_row(name, suffix),
            scratch_tables: ScratchTables::new(format!("load_{name}$"), sql::table),
            case_sensitive,
            lock_timeout,
            session,
        })
    }

    async fn run(&self, sql: &str) -> Result<()> {
        self.session.lock().await.connection.batch(sql).await
    }

    /// Reads the checkpoint's row, after inserting it if it is missing. The hint makes it wait for
    /// a predecessor also where reads are versioned, as on Azure.
    async fn select_checkpoint(&self, connection: &mut Connection) -> Result<StoredCheckpoint> {
        let initial_values = self.checkpoint_row.initial_values();
        let own_row = self.checkpoint_row.where_clause();
        let sql = format!(
            "IF NOT EXISTS (SELECT 1 FROM {CHECKPOINT_TABLE} WITH (READCOMMITTEDLOCK) {own_row}) \
               INSERT INTO {CHECKPOINT_TABLE} VALUES ({initial_values}); {}",
            self.select_checkpoint_sql()
        );
        let row = connection.row(&sql, &[]).await.map_err(|error| match error.scope {
            ErrorScope::Table => Error::config(error).advice("Run piste prepare database=target"),
            _ => error,
        })?;
        parse_checkpoint(&row)
    }

    fn select_checkpoint_sql(&self) -> String {
        format!(
            "SELECT CAST(format_version AS nvarchar(20)), CAST(epoch AS nvarchar(20)), \
               CAST(commit_number AS nvarchar(20)), state FROM {CHECKPOINT_TABLE} {}",
            self.checkpoint_row.where_clause()
        )
    }
}

fn checkpoint_row(apply_name: &str, suffix: &str) -> CheckpointRow {
    CheckpointRow::new(sql::literal(&format!("{apply_name}{suffix}")))
}

fn parse_checkpoint(row: &Row) -> Result<StoredCheckpoint> {
    CheckpointRow::parse(std::array::from_fn(|column| row.optional(column).ok().flatten()))
}

impl TargetDialect for SqlServerTarget {
    const DIALECT: &'static str = MSSQL;

    const COMPUTES_COLUMNS: bool = true;

    fn scratch_binding(&self, binding: &TableBinding) -> TableBinding {
        self.scratch_tables.binding(binding, 'C')
    }

    fn normalize_name(&self, name: &str) -> String {
        let name = name.trim_end();
        if self.case_sensitive { name.to_owned() } else { name.to_lowercase() }
    }

    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType) {
        let created = types::created_type(table, column);
        (created.sql_type, created.logical)
    }

    fn incompatibility(table: &TableDef, column: usize, target: &TargetColumn) -> Option<String> {
        value_check::incompatibility(table, column, target)
    }

    fn value_check<'a>(
        column: &Column,
        target: &'a TargetColumn,
        values: &'a ArrayRef,
    ) -> Option<ValueCheck<'a>> {
        value_check::for_column(column, target, values)
    }
}

#[async_trait]
impl CheckpointStore for SqlServerTarget {
    async fn is_at(&self, id: CommitId) -> Result<bool> {
        Ok(self.read_checkpoint().await?.id == id)
    }

    /// Reads the checkpoint. A predecessor's open transaction locks the row, so if a short wait for
    /// it fails, that transaction is aborted.
    async fn read_checkpoint(&self) -> Result<StoredCheckpoint> {
        let connection = &mut self.session.lock().await.connection;
        connection.set_lock_timeout(LockTimeout::Short).await?;
        let first_try = self.select_checkpoint(connection).await;
        connection.set_lock_timeout(self.lock_timeout).await?;
        match first_try {
            Err(error) if error.is_transient() => {
                kill_predecessors(connection, "").await?;
                self.select_checkpoint(connection).await
            }
            outcome => outcome,
        }
    }

    async fn abort_predecessor(&self) -> Result<()> {
        kill_predecessors(&mut self.session.lock().await.connection, "").await
    }

    async fn sweep(&self, loading: &[TableId]) -> Result<()> {
        let names = catalog::own_table_names(&mut self.session.lock().await.connection).await?;
        for statement in self.scratch_tables.sweep_sql(&names, loading) {
            self.run(&statement).await?;
        }
        Ok(())
    }
}

/// Names a cause of duplicate keys that the source's rows do not show.
fn explain_equal_keys(error: Error, table: &TableDef) -> Error {
    let is_text = |&index: &usize| matches!(table.columns[index].logical, LogicalType::Text { .. });
    if error.scope != ErrorScope::Key || !table.key.iter().any(is_text) {
        return error;
    }
    error.advice(
        "SQL Server takes keys as equal that differ only in trailing spaces, or in what their \
         collation ignores. To hold such rows, drop the table's key, and add a rule with key=0",
    )
}

/// Adds a computed column, or warns that it is left out, as when it calls a function of the source's.
async fn add_computed_column(
    session: &mut TargetSession,
    table: &TableDef,
    computed: &Generated,
) -> Result<()> {
    match session.run_ddl(&table.name, &[ddl::add_computed_sql(&table.name, computed)]).await {
        Err(error) if !error.is_transient() => {
            let column = &computed.column.name;
            tracing::warn!("{} is left without its computed column {column}: {error}", table.name);
            Ok(())
        }
        outcome => outcome,
    }
}

/// Kills the other sessions of this apply that have a transaction open.
///
/// Without the rights for this, the server ends such a transaction when it finds its client gone.
/// Their name is this session's, followed by `suffix`.
async fn kill_predecessors(connection: &mut Connection, suffix: &str) -> Result<()> {
    let sql = "SELECT CAST(session_id AS int) FROM sys.dm_exec_sessions \
               WHERE program_name = APP_NAME() + @P1 AND database_id = DB_ID() \
                 AND session_id <> @@SPID AND open_transaction_count > 0";
    for row in unless_refused(connection.rows(sql, &[&suffix]).await)?.unwrap_or_default() {
        tracing::info!("aborting a transaction that an earlier run left open");
        let session_id: i32 = row.get(0)?;
        unless_refused(connection.batch(&format!("KILL {session_id}")).await)?;
    }
    Ok(())
}

#[async_trait]
impl SchemaEditor for SqlServerTarget {
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<ExistingTable>>> {
        describe::tables(&mut self.session.lock().await.connection, tables).await
    }

    async fn has_rows(&self, table: &TableDef, whose: Whose) -> Result<bool> {
        let column_name = |index: usize| sql::name(&table.columns[index].name);
        let condition = whose.condition(table, column_name, sql::literal);
        let sql = format!("SELECT TOP (1) 1 FROM {} WHERE {condition}", sql::table(&table.name));
        let rows = self.session.lock().await.connection.rows(&sql, &[]).await?;
        Ok(!rows.is_empty())
    }

    async fn create(&self, table: &TableDef, if_exists: IfExists) -> Result<()> {
        let mut session = self.session.lock().await;
        let mut batches = Vec::new();
        if if_exists == IfExists::Replace {
            batches =
                constraints::drop_references_sql(&mut session.connection, &table.name).await?;
            batches.push(ddl::drop_sql(&table.name));
        }
        batches.push(create_sql(table));
        session.run_ddl(&table.name, &batches).await?;
        for computed in table.generated.iter().filter(|_| table.dialect == MSSQL) {
            add_computed_column(&mut session, table, computed).await?;
        }
        Ok(())
    }

    async fn create_schema_of(&self, table: &TableName) -> Result<bool> {
        let connection = &mut self.session.lock().await.connection;
        crate::schemas::create_if_missing(connection, &table.schema).await
    }

    async fn create_scratch(&self, binding: &TableBinding) -> Result<()> {
        self.run(&ddl::create_scratch_sql(binding, &self.scratch_tables.name(binding.table.id)))
            .await
    }

    async fn alter(
        &self,
        table: &TableDef,
        existing: &ExistingTable,
        alteration: &Alteration,
    ) -> Result<()> {
        let mut session = self.session.lock().await;
        if let &Alteration::AddGenerated(index) = alteration {
            return add_computed_column(&mut session, table, &table.generated[index]).await;
        }
        let drops =
            constraints::drop_dependents_sql(&mut session.connection, table, alteration).await?;
        let plan = ddl::plan_alteration(table, existing, alteration, drops)?;
        let outcome = session.run_ddl(&table.name, &plan.batches).await;
        match (outcome, plan.fallback) {
            (Err(error), Some(fallback)) if error.class == ErrorClass::Data => {
                session.run_ddl(&table.name, &fallback).await
            }
            (outcome, _) => outcome,
        }
    }

    async fn run_native_ddl(&self, table: &TableName, statement: &str) -> Result<NativeDdl> {
        let Some(statement) = ddl::retarget_native(statement, table) else {
            return Ok(NativeDdl::NotRunnable);
        };
        self.session.lock().await.run_ddl(table, &[statement]).await?;
        Ok(NativeDdl::Ran)
    }
}

#[async_trait]
impl WritePreparer for SqlServerTarget {
    type Prepared = PreparedWrite;

    async fn prepare(&self, write: Write) -> Result<PreparedWrite> {
        let scratch = self.scratch_tables.name(write.binding.table.id);
        let task = tokio::task::spawn_blocking(move || PreparedWrite::new(&write, &scratch));
        task.await.map_err(Error::internal)
    }
}

#[async_trait]
impl Transactional for SqlServerTarget {
    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        prepared: &[&PreparedWrite],
        later: &[Arc<TableDef>],
    ) -> Result<()> {
        let tables = prepared.iter().map(|write| &write.table).chain(later);
        let names: Vec<_> = tables.map(|table| &table.name).collect();
        let mut session = self.session.lock().await;
        session.disable_constraints_or_note(names).await?;
        let update = self.checkpoint_row.advance_sql(fence, next);
        let sql = format!("BEGIN TRANSACTION; {update}; SELECT @@ROWCOUNT");
        let updated = match session.connection.batch_rows(&sql).await?.first() {
            Some(row) => row.unsigned(0)? as usize,
            None => 0,
        };
        CheckpointRow::check_fence(updated)
    }

    async fn write(&self, prepared: &PreparedWrite) -> Result<RowCounts> {
        let mut session = self.session.lock().await;
        session.check_constraints_are_off(&prepared.table.name)?;
        if let Some((work_table, rows)) = &prepared.input {
            session.fill(work_table, rows).await?;
        }
        let Script { statements, count_kinds } = &prepared.script;
        let count_rows = session.connection.rows(&statements.join("; "), &[]).await;
        let count_rows = count_rows.map_err(|error| explain_equal_keys(error, &prepared.table))?;
        let mut counts = RowCounts::default();
        for (row, kind) in count_rows.iter().zip(count_kinds) {
            let count = row.unsigned(0)? as usize;
            match kind {
                CountKind::Written => counts.written += count,
                CountKind::Deleted => counts.deleted += count,
                CountKind::PreImageKeys => counts.pre_images_found = Some(count),
            }
        }
        Ok(counts)
    }

    async fn look_up(&self, lookup: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult> {
        let table = match lookup {
            Lookup::Matches(binding) | Lookup::Predicate(binding, _) => binding.table.as_ref(),
            Lookup::Formulas(table) => table,
        };
        let query = lookup::query(&lookup, &rows.op_counts);
        let mut session = self.session.lock().await;
        session.fill(&WorkTable::of(table), &EncodedRows::new(&rows)).await?;
        let found = session.connection.rows(&query.sql, &[]).await?;
        reading::lookup_result(&lookup, &query.value_columns, &found)
    }

    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()> {
        let state = StoredCheckpoint::state(checkpoint)?;
        let update = self.checkpoint_row.store_sql(id, "@P1");
        let mut session = self.session.lock().await;
        let row =
            session.connection.row(&format!("{update}; SELECT @@ROWCOUNT"), &[&state]).await?;
        CheckpointRow::check_fence(row.unsigned(0)? as usize)?;
        session.commit().await
    }

    async fn rollback(&self) -> Result<()> {
        self.session.lock().await.rollback().await
    }
}

#[async_trait]
impl TargetAdmin for SqlServerTarget {
    async fn scan(
        &self,
        binding: &TableBinding,
        subset: Option<&Subset>,
        pieces: mpsc::Sender<Rows>,
    ) -> Result<()> {
        reading::scan(self.server.connect().await?, binding, subset, pieces).await
    }

    async fn stored_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let sql = self.select_checkpoint_sql();
        let rows = match self.session.lock().await.connection.rows(&sql, &[]).await {
            Err(error) if error.scope == ErrorScope::Table => return Ok(None),
            outcome => outcome?,
        };
        let Some(row) = rows.first() else { return Ok(None) };
        Ok(parse_checkpoint(row)?.checkpoint)
    }

    async fn promote(&self, tables: &[Arc<TableDef>], issued: &[Sequence]) -> Result<Vec<String>> {
        let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
        let connection = &mut self.session.lock().await.connection;
        let mut reports = constraints::enable(connection, &names).await?;
        reports.extend(sequences::reseed(connection, &names, issued).await?);
        Ok(reports)
    }

    async fn remove(&self) -> Result<()> {
        self.abort_predecessor().await?;
        kill_predecessors(&mut self.session.lock().await.connection, PUBLISHER_SUFFIX).await?;
        self.sweep(&[]).await?;
        self.run(&checkpoint_row(&self.apply_name, PUBLISHER_SUFFIX).delete_sql()).await?;
        self.run(&self.checkpoint_row.delete_sql()).await
    }
}

#[async_trait]
impl Target for SqlServerTarget {
    async fn connect_publisher(&self) -> Result<Self> {
        let Self { server, apply_name, origin, lock_timeout, .. } = self;
        Self::open(server, apply_name, PUBLISHER_SUFFIX, *origin, *lock_timeout).await
    }

    /// Does nothing: the server rolls back when the connection ends.
    async fn close(&self) {}
}
