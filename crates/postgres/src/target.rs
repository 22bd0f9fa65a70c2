//! The target: copies rows into temporary work tables, and writes them with joined statements, in a
//! transaction that also moves the fenced checkpoint.
//!
//! `ddl`, `describe`, `dml`, `incoming`, `lookup` and `table_sql` only build SQL. The other modules
//! run it.

mod capabilities;
mod ddl;
mod describe;
mod dml;
mod incoming;
mod lengths;
mod lookup;
mod scan;
mod script;
mod sequences;
mod session;
mod structure;
mod table_sql;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use async_trait::async_trait;
use piste_connector::{
    Alteration, CHECKPOINT_TABLE, CheckpointRow, CheckpointStore, ExistingTable, IfExists, Lookup,
    LookupResult, NativeDdl, PUBLISHER_SUFFIX, RowCounts, SchemaEditor, ScratchTables, Sequence,
    StoredCheckpoint, Subset, TableBinding, Target, TargetAdmin, TargetColumn, TargetDialect,
    Transactional, ValueCheck, Whose, Write, WriteBatch, WritePreparer, parse_lookup_result,
    retarget,
};
use piste_home::{ApplyConfig, Host, POSTGRES};
use piste_model::{
    Checkpoint, Column, CommitId, Error, ErrorClass, ErrorScope, LogicalType, Origin, Result, Rows,
    TableDef, TableId, TableName,
};
use tokio::sync::{Mutex, mpsc};

pub(crate) use self::ddl::create_sql;
use self::script::Script;
use self::session::TargetSession;
use crate::client::{Client, Purpose, SpareClient};
use crate::{sql, types};

/// The server cuts a longer name to this.
const MAX_NAME_BYTES: usize = 63;

/// One apply's connection to a PostgreSQL target.
pub struct PostgresTarget {
    host: Host,
    apply: ApplySettings,
    checkpoint_row: CheckpointRow,
    scratch_tables: ScratchTables,
    /// The session has the replica role, in which triggers and foreign keys do not act.
    is_replica: bool,
    is_pooled: bool,
    session: Mutex<TargetSession>,
    /// The connection of the last scan. A login costs more than the scan of a small table.
    scan_client: SpareClient,
}

/// What an apply's connections have in common.
#[derive(Clone)]
struct ApplySettings {
    name: String,
    origin: Origin,
    lock_timeout: Duration,
}

impl ApplySettings {
    fn checkpoint_row(&self, suffix: &str) -> CheckpointRow {
        CheckpointRow::new(sql::literal(&format!("{}{suffix}", self.name)))
    }
}

impl PostgresTarget {
    pub async fn connect(host: &Host, config: &ApplyConfig, origin: &Origin) -> Result<Self> {
        let name = format!("apply_{}_{}", config.id, config.capture_name.to_lowercase());
        let apply = ApplySettings { name, origin: *origin, lock_timeout: config.lock_timeout };
        Self::open(host, apply, "").await
    }

    /// Ends the other sessions that are writing, and have this one's name followed by `suffix`.
    async fn abort_transactions(&self, suffix: &str) -> Result<()> {
        let sql = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE application_name = current_setting('application_name') || {} \
             AND datname = current_database() AND usename = current_user \
             AND pid <> pg_backend_pid() AND backend_xid IS NOT NULL",
            sql::literal(suffix)
        );
        if !self.texts::<1>(&sql).await?.is_empty() {
            tracing::info!("aborting a transaction that an earlier run left open");
        }
        Ok(())
    }

    /// `suffix` ends the names of the session and of its checkpoint.
    async fn open(host: &Host, apply: ApplySettings, suffix: &str) -> Result<Self> {
        // For the names of sessions and tables, whose length is limited.
        let short_name =
            format!("{}_{:08x}", apply.origin.apply, crc32fast::hash(apply.name.as_bytes()));
        let application = format!("piste_{short_name}{suffix}");
        let mut client = Client::connect(host, &application, Purpose::Target).await?;
        // Trail files are deleted on the strength of a commit, so it has to be durable.
        if client.is_true("SELECT current_setting('synchronous_commit') = 'off'").await? {
            client.set(&[("synchronous_commit", "local")]).await?;
        }
        let lock_timeout = apply.lock_timeout.as_millis().to_string();
        client.set(&[("lock_timeout", &lock_timeout)]).await?;
        client.wait_while_working(&application);
        // A role that has it as a default may not be allowed to set it again.
        let was_replica = client
            .is_true("SELECT current_setting('session_replication_role') = 'replica'")
            .await?;
        let is_replica =
            was_replica || client.try_set("session_replication_role", "replica").await?;
        Ok(Self {
            host: client.host.clone(),
            checkpoint_row: apply.checkpoint_row(suffix),
            // These names need no quotes.
            scratch_tables: ScratchTables::new(format!("load_{short_name}_"), TableName::to_string),
            is_replica,
            is_pooled: client.is_pooled(),
            session: Mutex::new(TargetSession::new(client, &apply.origin)),
            scan_client: SpareClient::default(),
            apply,
        })
    }

    async fn run(&self, sql: &str) -> Result<()> {
        self.session.lock().await.client.run(sql).await
    }

    async fn texts<const N: usize>(&self, sql: &str) -> Result<Vec<[String; N]>> {
        self.session.lock().await.client.texts(sql).await
    }

    /// The error for a table whose triggers this session cannot keep from firing.
    fn triggers_error(&self, table: &TableName, disable_sql: &str) -> Error {
        Error::config(format!(
            "{table} has triggers or foreign keys, which would act a second time. \
             As a superuser, run: GRANT SET ON PARAMETER session_replication_role TO {}; \
             Or, as the tables' owner, run this, and undo it when the copy is promoted: \
             {disable_sql}",
            sql::name(&self.host.user)
        ))
        .within(ErrorScope::Privilege)
    }
}

impl TargetDialect for PostgresTarget {
    const DIALECT: &'static str = POSTGRES;

    const COMPUTES_COLUMNS: bool = true;

    const BUILDS_KEYS_AFTER_LOADS: bool = true;

    fn normalize_name(&self, name: &str) -> String {
        name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned()
    }

    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType) {
        let column = &table.columns[column];
        let holds = types::logical(&types::plain(column.logical));
        (types::created(table, column), holds)
    }

    fn incompatibility(table: &TableDef, column: usize, target: &TargetColumn) -> Option<String> {
        if target.generated && table.key.contains(&column) && !table.is_generated(column) {
            Some("is generated, so it cannot take the source's keys".to_owned())
        } else {
            None
        }
    }

    fn rounds_unseen(table: &TableDef, column: usize, target: &TargetColumn) -> bool {
        types::may_round(&types::created(table, &table.columns[column]), &target.sql_type)
    }

    fn value_check<'a>(
        column: &Column,
        target: &'a TargetColumn,
        values: &'a ArrayRef,
    ) -> Option<ValueCheck<'a>> {
        let texts = values.as_string_opt::<i32>()?;
        if !texts.value_data().contains(&0) {
            return lengths::check(column, target, texts);
        }
        Some(Box::new(|row| {
            let has_nul = texts.value(row).contains('\0');
            has_nul.then(|| "PostgreSQL cannot hold the character NUL".to_owned())
        }))
    }

    fn scratch_binding(&self, binding: &TableBinding) -> TableBinding {
        // The columns are created without quotes, and so in lower case.
        self.scratch_tables.binding(binding, 'c')
    }

    fn takes_raw(table: &TableDef, column: &Column, target: &TargetColumn) -> bool {
        table.dialect == POSTGRES
            && !column.retyped
            && target.logical.is_some_and(|holds| holds.holds(column.logical))
    }
}

#[async_trait]
impl CheckpointStore for PostgresTarget {
    async fn is_at(&self, id: CommitId) -> Result<bool> {
        Ok(self.read_checkpoint().await?.id == id)
    }

    async fn read_checkpoint(&self) -> Result<StoredCheckpoint> {
        let initial_values = self.checkpoint_row.initial_values();
        let own_row = self.checkpoint_row.where_clause();
        let sql = format!(
            "INSERT INTO {CHECKPOINT_TABLE} SELECT {initial_values} \
               WHERE NOT EXISTS (SELECT FROM {CHECKPOINT_TABLE} {own_row}) ON CONFLICT DO NOTHING;
             SELECT format_version, epoch, commit_number, state FROM {CHECKPOINT_TABLE} {own_row}"
        );
        let rows = self.session.lock().await.client.rows(&sql).await;
        let rows =
            rows.map_err(|error| error.config_advice("Run piste prepare database=target"))?;
        CheckpointRow::parse(std::array::from_fn(|column| rows.first()?.get(column)?.as_deref()))
    }

    async fn abort_predecessor(&self) -> Result<()> {
        self.abort_transactions("").await
    }

    async fn sweep(&self, loading: &[TableId]) -> Result<()> {
        let sql = "SELECT tablename FROM pg_tables WHERE schemaname = 'piste'";
        let names = self.texts::<1>(sql).await?.concat();
        for statement in self.scratch_tables.sweep_sql(&names, loading) {
            self.run(&statement).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl SchemaEditor for PostgresTarget {
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<ExistingTable>>> {
        if tables.is_empty() {
            return Ok(Vec::new());
        }
        let rows = self.texts(&describe::query(tables)).await?;
        let mut schemas = Vec::new();
        for ([json], table) in rows.into_iter().zip(tables) {
            let mut described = describe::parse(&json)?;
            if !self.is_replica
                && let Some(described) = &mut described
                && let Some(disable_sql) = &described.disable_triggers_sql
            {
                described.schema.refusal = Some(self.triggers_error(table, disable_sql));
            }
            schemas.push(described.map(|described| described.schema));
        }
        Ok(schemas)
    }

    async fn has_rows(&self, table: &TableDef, whose: Whose) -> Result<bool> {
        let column_name = |index: usize| sql::name(&table.columns[index].name);
        let condition = whose.condition(table, column_name, sql::literal);
        let table = sql::table(&table.name);
        let is_partitioned = format!(
            "(SELECT relkind = 'p' FROM pg_class WHERE oid = {}::regclass)",
            sql::literal(&table)
        );
        let sql = format!(
            "SELECT EXISTS (SELECT FROM ONLY {table} WHERE {condition}) \
             OR {is_partitioned} AND EXISTS (SELECT FROM {table} WHERE {condition})"
        );
        self.session.lock().await.client.is_true(&sql).await
    }

    async fn create(&self, table: &TableDef, if_exists: IfExists) -> Result<()> {
        let mut session = self.session.lock().await;
        let client = &mut session.client;
        let missing = capabilities::missing_types(client, table).await?;
        let computable = capabilities::computable_columns(client, table, &missing).await?;
        let create = create_sql(table, &missing, &computable);
        let sql = match if_exists {
            IfExists::Keep => create,
            IfExists::Replace => format!("{}; {create}", ddl::drop_sql(&table.name)),
        };
        session.run_ddl(&sql).await
    }

    async fn create_schema_of(&self, table: &TableName) -> Result<bool> {
        crate::schemas::create_if_missing(&mut self.session.lock().await.client, &table.schema)
            .await
    }

    async fn create_scratch(&self, binding: &TableBinding) -> Result<()> {
        let scratch = self.scratch_tables.name(binding.table.id);
        self.run(&ddl::create_scratch_sql(binding, &scratch)).await
    }

    async fn alter(
        &self,
        table: &TableDef,
        existing: &ExistingTable,
        alteration: &Alteration,
    ) -> Result<()> {
        let mut session = self.session.lock().await;
        let client = &mut session.client;
        let missing = capabilities::missing_types(client, table).await?;
        if let &Alteration::AddGenerated(index) = alteration
            && !capabilities::can_compute(client, table, &table.generated[index], &missing).await?
        {
            return Ok(());
        }
        let plan = ddl::plan_alteration(table, existing, alteration, &missing)?;
        let outcome = session.run_ddl(&plan.sql).await;
        match (outcome, plan.fallback) {
            (Err(error), Some(fallback)) if error.class == ErrorClass::Data => {
                session.run_ddl(&fallback).await
            }
            (outcome, _) => outcome,
        }
    }

    async fn add_labels_and_partitions(&self, table: &TableDef) -> Result<()> {
        structure::add_labels_and_partitions(&mut *self.session.lock().await, table).await
    }

    async fn detach_partitions(&self, old: &TableDef, new: &TableDef) -> Result<()> {
        structure::detach_partitions(&mut *self.session.lock().await, old, new).await
    }

    async fn run_native_ddl(&self, table: &TableName, statement: &str) -> Result<NativeDdl> {
        let Some(statement) = retarget(statement, &table.table, &sql::table(table)) else {
            return Ok(NativeDdl::NotRunnable);
        };
        self.session.lock().await.run_ddl(&statement).await?;
        Ok(NativeDdl::Ran)
    }
}

#[async_trait]
impl WritePreparer for PostgresTarget {
    type Prepared = Script;

    /// Several such writes are in memory at a time.
    fn load_bytes(_flush_bytes: usize) -> usize {
        8 << 20
    }

    async fn prepare(&self, write: Write) -> Result<Script> {
        let scratch = self.scratch_tables.name(write.binding.table.id);
        let build = move || dml::script(&write.binding, &write.action, &scratch);
        tokio::task::spawn_blocking(build).await.map_err(Error::internal)?
    }
}

#[async_trait]
impl Transactional for PostgresTarget {
    fn has_savepoints(&self) -> bool {
        true
    }

    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        _: &[&Script],
        _: &[Arc<TableDef>],
    ) -> Result<()> {
        let update = self.checkpoint_row.advance_sql(fence, next);
        let updated_rows = self.session.lock().await.begin_with(&update).await?;
        CheckpointRow::check_fence(updated_rows)
    }

    async fn begin_early(&self) -> Result<()> {
        self.session.lock().await.begin().await
    }

    async fn blocks_others(&self) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT FROM pg_locks \
                   WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))";
        self.session.lock().await.client.is_true(sql).await
    }

    async fn pass_fence(&self, fence: CommitId, next: CommitId, _: &[&Script]) -> Result<()> {
        let update = self.checkpoint_row.advance_sql(fence, next);
        CheckpointRow::check_fence(self.session.lock().await.update(&update).await?)
    }

    async fn write(&self, script: &Script) -> Result<RowCounts> {
        let result = self.session.lock().await.run_script(script).await?;
        Ok(result.counts)
    }

    async fn write_trial(&self, script: &Script) -> Result<()> {
        self.session.lock().await.run_trial(script).await
    }

    async fn undo_trials(&self) -> Result<()> {
        self.session.lock().await.undo_trials().await
    }

    async fn look_up(&self, lookup: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult> {
        let script = lookup::script(&lookup, &rows);
        let result = self.session.lock().await.run_lookup(&script).await?;
        parse_lookup_result(result.rows)
    }

    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()> {
        let state = sql::literal(&StoredCheckpoint::state(checkpoint)?);
        let update = self.checkpoint_row.store_sql(id, &state);
        self.session.lock().await.commit_with(&update).await
    }

    async fn rollback(&self) -> Result<()> {
        self.session.lock().await.rollback().await
    }
}

#[async_trait]
impl TargetAdmin for PostgresTarget {
    async fn scan(
        &self,
        binding: &TableBinding,
        subset: Option<&Subset>,
        pieces: mpsc::Sender<Rows>,
    ) -> Result<()> {
        let connect = Client::connect(&self.host, "piste", Purpose::Target);
        let mut client = self.scan_client.take_or(connect).await?;
        scan::scan(&mut client, binding, subset, pieces).await?;
        self.scan_client.put_back(client);
        Ok(())
    }

    async fn stored_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let own_row = self.checkpoint_row.where_clause();
        let sql = format!(
            "SELECT format_version, epoch, commit_number, state FROM {CHECKPOINT_TABLE} {own_row}"
        );
        let rows = match self.session.lock().await.client.rows(&sql).await {
            Err(error) if error.scope == ErrorScope::Table => return Ok(None),
            outcome => outcome?,
        };
        let Some(row) = rows.first() else { return Ok(None) };
        Ok(CheckpointRow::parse(std::array::from_fn(|column| row.get(column)?.as_deref()))?
            .checkpoint)
    }

    async fn promote(&self, tables: &[Arc<TableDef>], issued: &[Sequence]) -> Result<Vec<String>> {
        let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
        sequences::reseed(&mut self.session.lock().await.client, &names, issued).await
    }

    async fn remove(&self) -> Result<()> {
        self.abort_predecessor().await?;
        self.abort_transactions(PUBLISHER_SUFFIX).await?;
        self.sweep(&[]).await?;
        self.run(&self.apply.checkpoint_row(PUBLISHER_SUFFIX).delete_sql()).await?;
        self.run(&self.checkpoint_row.delete_sql()).await
    }
}

#[async_trait]
impl Target for PostgresTarget {
    async fn connect_publisher(&self) -> Result<Self> {
        Self::open(&self.host, self.apply.clone(), PUBLISHER_SUFFIX).await
    }

    async fn connect_load_writer(&self) -> Result<Self> {
        // A later batch could take the pool's last session, and keep it from an earlier one.
        if self.is_pooled {
            return Err(Error::config("a connection pooler is in between"));
        }
        Self::open(&self.host, self.apply.clone(), "").await
    }

    /// Does nothing: the server rolls back when the connection ends.
    async fn close(&self) {}
}
