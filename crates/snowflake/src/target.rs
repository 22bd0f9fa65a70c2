//! Snowflake's implementation of the target traits.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_array::ArrayRef;
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use piste_connector::{
    Alteration, CheckpointStore, ExistingTable, IfExists, Lookup, LookupResult, NativeDdl,
    RowCounts, SchemaEditor, Sequence, StoredCheckpoint, Subset, TableBinding, Target, TargetAdmin,
    TargetColumn, TargetDialect, Transactional, ValueCheck, Whose, Write, WriteBatch,
    WritePreparer, parse_lookup_result,
};
use piste_home::{ApplyConfig, SNOWFLAKE, Snowflake};
use piste_model::{
    Checkpoint, Column, CommitId, Error, ErrorClass, ErrorScope, LogicalType, Result, Rows,
    RowsBuilder, SentStatement, TableDef, TableId, TableName,
};
use tokio::sync::{Mutex, OnceCell, mpsc};

use crate::checkpoint::Marked;
use crate::client::{SnowflakeSession, StatementLog};
use crate::names::{ObjectNames, PREPARE_ADVICE};
use crate::plan::{FileAccess, PreparedWrite, can_merge_files, plan_lookup, plan_write};
use crate::setup::{ROLE_PLACEHOLDER, grant_writing_sql};
use crate::staged_files::StagedFiles;
use crate::statements::TableSql;
use crate::types::ColumnType;
use crate::{alter, catalog, checkpoint, execute, merge_objects, sql, staging, warehouse};

/// One apply's connection to Snowflake.
pub struct SnowflakeTarget {
    settings: Snowflake,
    names: ObjectNames,
    /// Runs the transactions, and DDL between them.
    writer: SnowflakeSession,
    /// Uploads, describes and scans while the writer may be busy. It logs in when first needed.
    side_session: OnceCell<Arc<SnowflakeSession>>,
    log: Arc<StatementLog>,
    files: StagedFiles,
    /// How many statements the writer may run at the same time.
    parallel_statements: usize,
    marked: Mutex<Marked>,
    /// The writer has run DDL since its last transaction began. Another session may not see that yet.
    has_fresh_ddl: AtomicBool,
    /// The work tables that the writer's session has created.
    work_tables: Mutex<HashSet<String>>,
    /// The tables whose scratch tables the open transaction has published.
    published_tables: Mutex<Vec<TableId>>,
}

impl SnowflakeTarget {
    pub async fn connect(settings: &Snowflake, config: &ApplyConfig) -> Result<Self> {
        let names =
            ObjectNames::new(&settings.database, config.id, &config.capture_name, config.naming);
        Self::open(settings, names, config.parallel_statements, Arc::default()).await
    }

    async fn open(
        settings: &Snowflake,
        names: ObjectNames,
        parallel_statements: usize,
        log: Arc<StatementLog>,
    ) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            names,
            writer: SnowflakeSession::login_with_log(settings, &log).await?,
            side_session: OnceCell::new(),
            log,
            files: StagedFiles::new(),
            parallel_statements,
            marked: Mutex::default(),
            has_fresh_ddl: AtomicBool::new(false),
            work_tables: Mutex::default(),
            published_tables: Mutex::default(),
        })
    }

    async fn side_session(&self) -> Result<&Arc<SnowflakeSession>> {
        let login = async || {
            SnowflakeSession::login_with_log(&self.settings, &self.log).await.map(Arc::new)
        };
        self.side_session.get_or_try_init(login).await
    }

    /// Puts a write's files in the stage, and frees their memory.
    async fn upload_files(&self, prepared: &mut PreparedWrite) -> Result<()> {
        if prepared.files.is_empty() {
            return Ok(());
        }
        self.files.upload(self.side_session().await?, std::mem::take(&mut prepared.files)).await
    }

    /// Creates those of the tables' work tables that this session does not have yet.
    async fn ensure_work_tables(&self, tables: &[&Arc<TableDef>]) -> Result<()> {
        let mut statements = Vec::new();
        for table in tables {
            let name = self.names.work_table(table);
            if self.work_tables.lock().await.insert(name.clone()) {
                statements.push(TableSql::new(&self.names, table).create_work_table(&name));
            }
        }
        let creations: Vec<_> = statements.iter().map(|sql| self.writer.execute(sql)).collect();
        stream::iter(creations).buffer_unordered(self.parallel_statements).try_collect().await
    }

    /// Runs COMMIT or ROLLBACK, unless a statement may still be running: it would go on in
    /// another transaction. Only the end of the session stops that.
    async fn end_transaction(&self, verb: &str) -> Result<()> {
        if self.writer.has_unfinished_statement().await {
            return Err(Error::transient("Snowflake has not answered a statement"));
        }
        self.writer.execute(verb).await?;
        if let Some(session) = self.side_session.get() {
            self.files.start_removal(session, &self.names).await;
        }
        Ok(())
    }

    /// The tables for which this apply has a scratch table.
    async fn list_scratch_tables(&self) -> Result<Vec<TableId>> {
        let prefix = self.names.scratch_prefix();
        let pattern = sql::literal(&format!("{prefix}%"));
        let show = format!("SHOW TABLES LIKE {pattern} IN SCHEMA {}", self.names.own_schema());
        let Some(listing) = self.writer.query_if_exists(&show).await? else {
            return Ok(Vec::new());
        };
        let table_id = |name: &str| name.strip_prefix(&prefix)?.parse().ok();
        Ok(listing.rows().filter_map(|row| table_id(row.get("name")?)).collect())
    }

    async fn drop_scratch_table(&self, table: TableId) -> Result<()> {
        let name = self.names.scratch_table(table);
        self.writer.execute(&format!("DROP TABLE IF EXISTS {name}")).await
    }
}

impl TargetDialect for SnowflakeTarget {
    const DIALECT: &'static str = SNOWFLAKE;

    fn piste_object_name(name: &str) -> String {
        name.to_uppercase()
    }

    fn normalize_name(&self, name: &str) -> String {
        self.names.fold(name)
    }

    fn normalize_column_name(&self, name: &str) -> String {
        self.names.fold_column(name)
    }

    fn normalize_catalog_name(&self, name: &str) -> String {
        name.to_owned()
    }

    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType) {
        let column_type = ColumnType::of(table.columns[column].logical);
        (column_type.to_string(), column_type.logical())
    }

    fn incompatibility(table: &TableDef, column: usize, target: &TargetColumn) -> Option<String> {
        let collation = target.collation.as_ref()?;
        if !table.identifying_columns().contains(&column) {
            return None;
        }
        Some(format!(
            "has the collation {collation}, under which different keys would pass for one"
        ))
    }

    fn scratch_binding(&self, binding: &TableBinding) -> TableBinding {
        piste_connector::scratch_binding(binding, self.names.scratch_name(binding.table.id), 'C')
    }

    fn value_check<'a>(_: &Column, _: &'a TargetColumn, _: &'a ArrayRef) -> Option<ValueCheck<'a>> {
        None
    }
}

#[async_trait]
impl CheckpointStore for SnowflakeTarget {
    const IS_METERED: bool = true;

    async fn is_at(&self, id: CommitId) -> Result<bool> {
        checkpoint::is_at(&self.writer, &self.names, id).await
    }

    async fn read_checkpoint(&self) -> Result<StoredCheckpoint> {
        checkpoint::read(&self.writer, &self.names).await
    }

    async fn abort_predecessor(&self) -> Result<()> {
        checkpoint::abort_transactions(&self.writer, &self.names).await
    }

    async fn sweep(&self, loading: &[TableId]) -> Result<()> {
        self.files.finish_removals().await;
        let remove_files = format!("REMOVE {}", self.names.stage_folder(""));
        // A refusal is ignored: a stage that cannot be used holds nothing of this apply's.
        let _ = self.writer.try_query(&remove_files).await?;
        for table in self.list_scratch_tables().await? {
            if !loading.contains(&table) {
                self.drop_scratch_table(table).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl SchemaEditor for SnowflakeTarget {
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<ExistingTable>>> {
        if tables.is_empty() {
            return Ok(Vec::new());
        }
        let has_fresh_ddl = self.has_fresh_ddl.load(Ordering::Relaxed);
        let session = if has_fresh_ddl { &self.writer } else { self.side_session().await? };
        catalog::describe_tables(session, &self.names, tables).await
    }

    async fn has_rows(&self, table: &TableDef, whose: Whose) -> Result<bool> {
        let columns = self.names.columns(table);
        let condition = whose.condition(table, |index| columns[index].clone(), sql::literal);
        let name = self.names.table(&table.name);
        let count = format!("SELECT COUNT(*) AS N FROM {name} WHERE {condition}");
        let rows = self.writer.query(&count).await?.sum("N")?;
        Ok(rows > 0)
    }

    async fn create(&self, table: &TableDef, if_exists: IfExists) -> Result<()> {
        if if_exists == IfExists::Replace
            && let Some(refusal) =
                merge_objects::find_refusal(&self.writer, &self.names, &table.name, None).await?
        {
            // As a fault of the configuration it would get advice about schemas and grants.
            return Err(refusal.with_class(ErrorClass::Data));
        }
        self.has_fresh_ddl.store(true, Ordering::Relaxed);
        self.writer.execute(&TableSql::new(&self.names, table).create_target(if_exists)).await
    }

    async fn create_schema_of(&self, table: &TableName) -> Result<bool> {
        crate::schemas::create_if_missing(&self.writer, &self.names.schema(table)).await
    }

    async fn create_scratch(&self, binding: &TableBinding) -> Result<()> {
        let name = self.names.scratch_table(binding.table.id);
        let create = TableSql::new(&self.names, &binding.table).create_scratch_table(&name);
        self.writer.execute(&create).await.map_err(|error| error.config_advice(PREPARE_ADVICE))
    }

    async fn alter(
        &self,
        table: &TableDef,
        existing: &ExistingTable,
        alteration: &Alteration,
    ) -> Result<()> {
        self.has_fresh_ddl.store(true, Ordering::Relaxed);
        self.writer.set_autocommit(true).await?;
        let outcome = alter::alter(&self.writer, &self.names, table, existing, alteration).await;
        self.writer.set_autocommit(false).await?;
        outcome
    }

    async fn finish_alterations(&self, table: &TableDef) -> Result<()> {
        if table.is_staging() {
            staging::finish_schema_change(&self.writer, &self.names.table(&table.name)).await?;
        }
        Ok(())
    }

    /// Runs nothing, since no source speaks Snowflake's SQL.
    async fn run_native_ddl(&self, _: &TableName, _: &str) -> Result<NativeDdl> {
        Ok(NativeDdl::NotRunnable)
    }
}

#[async_trait]
impl WritePreparer for SnowflakeTarget {
    /// Loads go in large files, since each file has a fixed cost in warehouse time.
    fn load_bytes(flush_bytes: usize) -> usize {
        flush_bytes.max(128 << 20)
    }

    type Prepared = PreparedWrite;

    async fn prepare(&self, write: Write) -> Result<PreparedWrite> {
        let mut file_access = FileAccess::Copy;
        if can_merge_files(&write) {
            let session = self.side_session().await?;
            file_access = self.files.file_access(session, &self.settings.database).await?;
        }
        let names = self.names.clone();
        let planning = tokio::task::spawn_blocking(move || plan_write(&write, &names, file_access));
        let mut prepared = planning.await.map_err(Error::internal)??;
        self.upload_files(&mut prepared).await?;
        Ok(prepared)
    }
}

#[async_trait]
impl Transactional for SnowflakeTarget {
    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        prepared: &[&PreparedWrite],
        later: &[Arc<TableDef>],
    ) -> Result<()> {
        // Any DDL would commit the transaction, so the work tables come first.
        let writes = prepared.iter().filter(|write| write.needs_work_table);
        let tables: Vec<_> = writes.map(|write| &write.table).chain(later).collect();
        self.ensure_work_tables(&tables).await?;
        warehouse::read_auto_suspend(&self.writer, &self.log).await?;
        *self.marked.lock().await = Marked::No;
        self.published_tables.lock().await.clear();
        self.has_fresh_ddl.store(false, Ordering::Relaxed);
        let name = sql::identifier(&self.names.transaction());
        self.writer.execute(&format!("BEGIN TRANSACTION NAME {name}")).await?;
        checkpoint::fence(&self.writer, &self.names, fence, next).await
    }

    async fn mark_transaction(&self) -> Result<()> {
        let mut marked = self.marked.lock().await;
        if *marked == Marked::No {
            checkpoint::mark(&self.writer, &self.names).await?;
            *marked = Marked::Yes;
        }
        Ok(())
    }

    async fn write(&self, prepared: &PreparedWrite) -> Result<RowCounts> {
        if let Some(folder) = prepared.folder_to_remove {
            self.files.note_read(folder).await;
        }
        let outcome = execute::run_statements(&self.writer, &prepared.statements).await;
        let counts = outcome.map_err(|error| {
            if error.scope != ErrorScope::Privilege {
                return error;
            }
            let table = self.names.table(&prepared.table.name);
            error.advice(format!("It needs {}", grant_writing_sql(&table, ROLE_PLACEHOLDER)))
        })?;
        if prepared.publishes_scratch_table {
            self.published_tables.lock().await.push(prepared.table.id);
        }
        Ok(counts)
    }

    async fn look_up(&self, lookup: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult> {
        let table = match lookup {
            Lookup::Matches(binding) | Lookup::Predicate(binding, _) => binding.table.clone(),
            Lookup::Formulas(table) => Arc::new(table.clone()),
        };
        let table_sql = TableSql::new(&self.names, &table);
        let mut input = plan_lookup(&table_sql, &table, &rows, &self.names)?;
        self.upload_files(&mut input.setup).await?;
        self.write(&input.setup).await?;

        let mut found = Vec::new();
        for source in &input.sources {
            let query = match lookup {
                Lookup::Matches(_) => table_sql.count_matches(source),
                Lookup::Predicate(binding, condition) => table_sql.evaluate_predicate(
                    source,
                    &rows.op_counts,
                    condition,
                    &binding.columns,
                ),
                Lookup::Formulas(_) => table_sql.evaluate_formulas(source),
            };
            let result = self.writer.query(&query).await?;
            found.extend(parse_lookup_result(result.into_rows())?);
        }
        Ok(found)
    }

    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()> {
        let marked = *self.marked.lock().await;
        checkpoint::store(&self.writer, &self.names, id, checkpoint, marked).await?;
        self.end_transaction("COMMIT").await?;
        let published_tables = std::mem::take(&mut *self.published_tables.lock().await);
        for table in published_tables {
            self.drop_scratch_table(table).await?;
        }
        Ok(())
    }

    async fn rollback(&self) -> Result<()> {
        self.end_transaction("ROLLBACK").await
    }
}

#[async_trait]
impl TargetAdmin for SnowflakeTarget {
    async fn prepare_lookups(&self, tables: &[Arc<TableDef>]) -> Result<()> {
        self.ensure_work_tables(&tables.iter().collect::<Vec<_>>()).await
    }

    async fn scan(
        &self,
        binding: &TableBinding,
        subset: Option<&Subset>,
        pieces: mpsc::Sender<Rows>,
    ) -> Result<()> {
        let columns = sql::list(binding.columns.iter().map(column_as_text));
        let table = self.names.table(&binding.table.name);
        let column_name = |index: usize| sql::identifier(&binding.columns[index].name);
        let source = Subset::of_shard(subset, &binding.table, &table, column_name, sql::literal);
        let query = format!("SELECT {columns} FROM {source}");

        let mut pages = self.side_session().await?.query_pages(&query).await?;
        while let Some(page) = pages.next().await? {
            let mut rows = RowsBuilder::new(&binding.table.columns);
            for cells in &page {
                rows.push_texts(cells.iter().map(Option::as_deref));
            }
            pieces.send(rows.finish()).await.map_err(Error::transient)?;
        }
        Ok(())
    }

    async fn stored_checkpoint(&self) -> Result<Option<Checkpoint>> {
        checkpoint::read_if_present(&self.writer, &self.names).await
    }

    async fn promote(&self, _: &[Arc<TableDef>], _: &[Sequence]) -> Result<Vec<String>> {
        Err(Error::usage("only a SQL Server or PostgreSQL copy can be promoted"))
    }

    async fn remove(&self) -> Result<()> {
        let connections = [self.names.of_publisher(), self.names.clone()];
        for names in &connections {
            checkpoint::abort_transactions(&self.writer, names).await?;
        }
        self.sweep(&[]).await?;
        for names in &connections {
            // The schema may be missing too, which IF EXISTS does not cover.
            let drop_checkpoint = format!("DROP TABLE IF EXISTS {}", names.checkpoint_table());
            self.writer.query_if_exists(&drop_checkpoint).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Target for SnowflakeTarget {
    async fn connect_publisher(&self) -> Result<Self> {
        let names = self.names.of_publisher();
        Self::open(&self.settings, names, self.parallel_statements, self.log.clone()).await
    }

    fn take_sent_statements(&self) -> Vec<SentStatement> {
        self.log.take()
    }

    async fn close(&self) {
        let close_side_session = async {
            if let Some(session) = self.side_session.get() {
                session.close().await;
            }
        };
        tokio::join!(self.writer.close(), close_side_session);
    }
}

/// SQL that reads a column of the target as text.
fn column_as_text(column: &TargetColumn) -> String {
    let name = sql::identifier(&column.name);
    match ColumnType::parse(&column.sql_type) {
        Some(column_type) => column_type.to_text(&name),
        None => format!("{name}::VARCHAR"),
    }
}
