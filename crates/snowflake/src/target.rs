use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use piste_connector::{
    Alteration, CheckpointStore, IfExists, Lookup, LookupResult, NativeDdl, RowCounts,
    SchemaEditor, StoredCheckpoint, Subset, TableBinding, Target, TargetAdmin, TargetColumn,
    TargetDialect, TargetSchema, Transactional, ValueCheck, Write, WriteBatch, WritePreparer,
    parse_lookup_result,
};
use piste_home::{ApplyConfig, SNOWFLAKE, Snowflake};
use piste_model::{
    Checkpoint, Column, CommitId, Error, ErrorScope, LogicalType, Result, Rows, RowsBuilder,
    TableDef, TableId, TableName,
};
use tokio::sync::{Mutex, OnceCell, mpsc};

use crate::checkpoint::NOT_PREPARED;
use crate::client::Session;
use crate::names::Names;
use crate::plan::{Counted, Planner, Staged, plan};
use crate::staging::{CHANGING_MARKER, STEADY_MARKER, turn_marker};
use crate::statements::TableSql;
use crate::types::ColumnType;
use crate::{alter, catalog, checkpoint, sql, upload};

pub struct SnowflakeTarget {
    settings: Snowflake,
    names: Names,
    /// Runs the transactions, and DDL between them.
    writer: Session,
    /// Uploads and describes meanwhile.
    helper: OnceCell<Session>,
    work_tables: Mutex<HashSet<String>>,
    /// The tables whose scratch tables the open transaction has published.
    published: Mutex<Vec<TableId>>,
}

impl SnowflakeTarget {
    pub async fn connect(settings: &Snowflake, config: &ApplyConfig) -> Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            names: Names::new(&settings.database, config.id, &config.capture_name, config.naming),
            writer: Session::login(settings).await?,
            helper: OnceCell::new(),
            work_tables: Mutex::default(),
            published: Mutex::default(),
        })
    }

    async fn helper(&self) -> Result<&Session> {
        self.helper.get_or_try_init(|| Session::login(&self.settings)).await
    }

    async fn upload(&self, mut staged: Staged) -> Result<Staged> {
        for (number, (folder, file)) in staged.files.drain(..).enumerate() {
            let uploaded =
                upload::put(self.helper().await?, &folder, &format!("{number}.parquet"), file)
                    .await;
            uploaded.map_err(|error| {
                error
                    .context("cannot upload to the stage")
                    .config_advice(NOT_PREPARED)
                    .within(ErrorScope::Bulk)
            })?;
        }
        Ok(staged)
    }

    async fn drop_scratch(&self, table: TableId) -> Result<()> {
        self.writer
            .run(&format!("DROP TABLE IF EXISTS {}", self.names.scratch(table)))
            .await
            .map(drop)
    }
}

impl TargetDialect for SnowflakeTarget {
    const DIALECT: &'static str = SNOWFLAKE;

    fn own_name(name: &str) -> String {
        name.to_uppercase()
    }

    fn fold(&self, name: &str) -> String {
        self.names.target_name(name)
    }

    fn fold_existing(&self, name: &str) -> String {
        name.to_owned()
    }

    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType) {
        let kind = ColumnType::of(table.columns[column].logical);
        (kind.to_string(), kind.holds())
    }

    fn incompatibility(table: &TableDef, column: usize, target: &TargetColumn) -> Option<String> {
        let collation =
            target.collation.as_ref().filter(|_| table.identifying_columns().contains(&column))?;
        Some(format!(
            "has the collation {collation}, under which different keys would pass for one"
        ))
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

    /// A dead client's transaction keeps its locks for minutes, or for hours.
    async fn abort_predecessor(&self) -> Result<()> {
        let (open, own) = (self.writer.run("SHOW TRANSACTIONS").await?, self.names.transaction());
        for row in open.rows().filter(|row| row.get("name") == Some(&own)) {
            let id = row.number("id")?;
            tracing::info!("aborting transaction {id}, which an earlier run left open");
            // It may have ended by itself since.
            if let Err(refusal) =
                self.writer.try_run(&format!("SELECT SYSTEM$ABORT_TRANSACTION({id})")).await?
            {
                tracing::warn!("{}", Error::from(refusal));
            }
        }
        Ok(())
    }

    async fn sweep(&self, loading: &[TableId]) -> Result<()> {
        // A stage that cannot be used holds nothing of this apply's.
        drop(self.writer.try_run(&format!("REMOVE {}", self.names.staged(""))).await?);
        let prefix = self.names.scratch_prefix();
        let sql = format!(
            "SHOW TABLES LIKE {} IN SCHEMA {}",
            sql::literal(&format!("{prefix}%")),
            self.names.own_schema()
        );
        let tables = self.writer.run_if_exists(&sql).await?.unwrap_or_default();
        let scratch =
            tables.rows().filter_map(|row| row.get("name")?.strip_prefix(&prefix)?.parse().ok());
        for id in scratch.filter(|id| !loading.contains(id)).collect::<Vec<_>>() {
            self.drop_scratch(id).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl SchemaEditor for SnowflakeTarget {
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<TargetSchema>>> {
        if tables.is_empty() {
            Ok(Vec::new())
        } else {
            catalog::describe_all(self.helper().await?, &self.names, tables).await
        }
    }

    async fn has_rows(&self, table: &TableName) -> Result<bool> {
        Ok(self
            .writer
            .run(&format!("SELECT COUNT(*) AS N FROM {}", self.names.table(table)))
            .await?
            .total("N")?
            > 0)
    }

    async fn create(&self, table: &TableDef, if_exists: IfExists) -> Result<()> {
        let replace = if_exists == IfExists::Replace;
        self.writer.run(&TableSql::new(&self.names, table).create_target(replace)).await.map(drop)
    }

    async fn create_scratch(&self, shape: &TableBinding) -> Result<()> {
        let sql = TableSql::new(&self.names, &shape.table)
            .create_holding("TRANSIENT", &self.names.scratch(shape.table.id));
        self.writer.run(&sql).await.map(drop).map_err(|error| error.config_advice(NOT_PREPARED))
    }

    async fn alter(
        &self,
        table: &TableDef,
        existing: &TargetSchema,
        alteration: &Alteration,
    ) -> Result<()> {
        self.writer.set_autocommit(true).await?;
        let outcome = alter::alter(&self.writer, &self.names, table, existing, alteration).await;
        self.writer.set_autocommit(false).await.and(outcome)
    }

    async fn finish_alterations(&self, table: &TableDef) -> Result<()> {
        if table.is_staging() {
            turn_marker(
                &self.writer,
                &self.names.table(&table.name),
                CHANGING_MARKER,
                STEADY_MARKER,
            )
            .await?;
        }
        Ok(())
    }

    /// No source speaks Snowflake's SQL.
    async fn run_native_ddl(&self, _: &TableName, _: &str) -> Result<NativeDdl> {
        Ok(NativeDdl::NotRunnable)
    }
}

#[async_trait]
impl WritePreparer for SnowflakeTarget {
    /// Each file has a fixed cost in warehouse time.
    const MIN_LOAD_BYTES: usize = 128 << 20;

    type Prepared = Staged;

    async fn prepare(&self, write: Write) -> Result<Staged> {
        let names = self.names.clone();
        self.upload(
            tokio::task::spawn_blocking(move || plan(&write, &names))
                .await
                .map_err(Error::data)??,
        )
        .await
    }
}

#[async_trait]
impl Transactional for SnowflakeTarget {
    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        staged: &[&Staged],
        later: &[Arc<TableDef>],
    ) -> Result<()> {
        // Any DDL would commit the transaction, so it comes first.
        for table in staged
            .iter()
            .filter(|staged| staged.needs_work_table)
            .map(|staged| &staged.table)
            .chain(later)
        {
            let work = self.names.work(table);
            if self.work_tables.lock().await.insert(work.clone()) {
                self.writer
                    .run(&TableSql::new(&self.names, table).create_holding("TEMPORARY", &work))
                    .await?;
            }
        }
        self.published.lock().await.clear();
        self.writer
            .run(&format!("BEGIN TRANSACTION NAME {}", sql::name(&self.names.transaction())))
            .await?;
        checkpoint::fence(&self.writer, &self.names, fence, next).await
    }

    async fn write(&self, staged: &Staged) -> Result<RowCounts> {
        let (mut counts, mut twins) = (RowCounts::default(), 0);
        for (sql, counted) in &staged.statements {
            let answer = self.writer.run(sql).await?;
            let count = |column| answer.total(column).map(|count| count as usize);
            let (inserted, updated) = (
                count("number of rows inserted")? + count("rows_loaded")?,
                count("number of rows updated")?,
            );
            match *counted {
                Counted::Nothing => {}
                // The usual cause is a file that went missing from the stage, which COPY does not report.
                Counted::Arrivals { rows, .. } if inserted != rows => {
                    return Err(Error::transient(format!(
                        "{inserted} rows arrived instead of {rows}, so nothing was written"
                    )));
                }
                Counted::Arrivals { rows, written } => {
                    counts.written += if written { rows } else { 0 }
                }
                Counted::Changes => {
                    (counts.written, counts.deleted) = (
                        counts.written + inserted + updated,
                        counts.deleted + count("number of rows deleted")?,
                    )
                }
                Counted::Donors => counts.pre_image_keys = Some(updated),
                Counted::Twins => twins = inserted,
            }
        }
        self.published.lock().await.extend(staged.publishes.then_some(staged.table.id));
        Ok(RowCounts {
            written: counts.written.saturating_sub(twins),
            deleted: counts.deleted.saturating_sub(twins),
            ..counts
        })
    }

    async fn look_up(&self, question: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult> {
        let table = match question {
            Lookup::Matches(shape) | Lookup::Predicate(shape, _) => shape.table.clone(),
            Lookup::Formulas(table) => Arc::new(table.clone()),
        };
        let mut planner = Planner::new(&self.names, &table);
        let sources = planner.sources(&rows)?;
        self.write(&self.upload(planner.staged).await?).await?;
        let mut answers = Vec::new();
        for source in &sources {
            let sql = match question {
                Lookup::Matches(_) => planner.sql.matches(source),
                Lookup::Predicate(_, condition) => {
                    planner.sql.holds(source, &rows.op_counts, condition)
                }
                Lookup::Formulas(_) => planner.sql.formulas(source),
            };
            answers.extend(parse_lookup_result(self.writer.run(&sql).await?.into_cells())?);
        }
        Ok(answers)
    }

    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint::store(&self.writer, &self.names, id, checkpoint).await?;
        self.writer.run("COMMIT").await?;
        for table in std::mem::take(&mut *self.published.lock().await) {
            self.drop_scratch(table).await?;
        }
        Ok(())
    }

    async fn rollback(&self) -> Result<()> {
        self.writer.run("ROLLBACK").await.map(drop)
    }
}

#[async_trait]
impl TargetAdmin for SnowflakeTarget {
    async fn scan(
        &self,
        shape: &TableBinding,
        subset: Option<&Subset>,
        pieces: mpsc::Sender<Rows>,
    ) -> Result<()> {
        let value = |column: &TargetColumn| {
            ColumnType::parse(&column.spelled)
                .unwrap_or(ColumnType::Boolean)
                .as_text(&sql::name(&column.name))
        };
        let sql = format!(
            "SELECT {} FROM {}",
            sql::list(shape.columns.iter().map(value)),
            Subset::of(
                subset,
                &self.names.table(&shape.table.name),
                |index| sql::name(&shape.columns[index].name),
                sql::literal
            )
        );
        let mut pages = self.helper().await?.pages(&sql).await?;
        while let Some(page) = pages.next().await? {
            let mut rows = RowsBuilder::new(&shape.table.columns);
            page.iter().for_each(|cells| rows.push_texts(cells.iter().map(Option::as_deref)));
            pieces.send(rows.finish()).await.map_err(Error::transient)?;
        }
        Ok(())
    }

    async fn promote(&self, _: &[Arc<TableDef>]) -> Result<Vec<String>> {
        Err(Error::usage("only a SQL Server or PostgreSQL copy can be promoted"))
    }

    async fn remove(&self) -> Result<()> {
        self.abort_predecessor().await?;
        self.sweep(&[]).await?;
        self.writer
            .run_if_exists(&format!("DROP TABLE IF EXISTS {}", self.names.checkpoint()))
            .await
            .map(drop)
    }
}

#[async_trait]
impl Target for SnowflakeTarget {
    async fn close(&self) {
        let helper =
            futures_util::future::OptionFuture::from(self.helper.get().map(Session::close));
        tokio::join!(self.writer.close(), helper);
    }
}
