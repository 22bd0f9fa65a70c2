//! The target: bulk loads into temporary tables and joined statements, behind the fenced checkpoint.

mod constraints;
mod ddl;
mod reading;
mod statements;
#[cfg(test)]
mod tests;
mod types;
mod work;

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::ArrayRef;
use async_trait::async_trait;
pub(crate) use ddl::create_sql;
use piste_connector::{
    Action, Alteration, CHECKPOINT_VERSION, CheckpointStore, IfExists, Lookup, LookupResult,
    NativeDdl, RowCounts, SchemaEditor, StoredCheckpoint, Subset, TableBinding, Target,
    TargetAdmin, TargetColumn, TargetDialect, TargetSchema, Transactional, ValueCheck, Write,
    WriteBatch, WritePreparer, retarget,
};
use piste_home::{ApplyConfig, MSSQL};
use piste_model::{
    Checkpoint, Column, CommitId, Error, ErrorClass, LogicalType, Origin, Result, Rows, TableDef,
    TableId, TableName,
};
use tokio::sync::{Mutex, mpsc};

use self::statements::{Counted, Script, TableSql};
use self::work::{Cargo, Work};
use crate::connection::{Connection, unless_refused};
use crate::source::watermarks;
use crate::{Server, sql};

const CHECKPOINTS: &str = "piste.checkpoints";

pub struct SqlServerTarget {
    server: Server,
    /// Names the apply's checkpoint, its sessions and its scratch tables.
    name: String,
    /// Tells a capture of this database who has made a transaction.
    origin_sql: String,
    case_sensitive: bool,
    session: Mutex<Session>,
}

struct Session {
    connection: Connection,
    work_tables: HashSet<String>,
    /// The tables whose triggers and foreign keys are off.
    quiet: HashSet<TableName>,
}

impl Session {
    async fn fill(&mut self, work: &Work, cargo: &Cargo) -> Result<()> {
        if self.work_tables.insert(work.name().to_owned()) {
            self.connection.batch(&work.create_sql()).await?;
        }
        work.fill(&mut self.connection, cargo).await
    }

    async fn quieten(&mut self, tables: impl Iterator<Item = &TableName>) -> Result<()> {
        let tables: Vec<_> = tables.filter(|table| !self.quiet.contains(table)).collect();
        if !tables.is_empty() {
            constraints::disable(&mut self.connection, &tables).await?;
            self.quiet.extend(tables.into_iter().cloned());
        }
        Ok(())
    }
}

pub struct Staged {
    table: Arc<TableDef>,
    rows: Option<(Work, Cargo)>,
    script: Script,
}

impl SqlServerTarget {
    pub async fn connect(server: &Server, config: &ApplyConfig, origin: &Origin) -> Result<Self> {
        let name = format!("apply_{}_{}", config.id, config.capture_name.to_lowercase());
        let mut connection = server.connect_as(&format!("piste_{name}")).await?;
        let case_sensitive = connection
            .row("SELECT CASE WHEN N'a' = N'A' COLLATE CATALOG_DEFAULT THEN 0 ELSE 1 END", &[])
            .await?
            .get::<i32>(0)?
            == 1;
        let session =
            Mutex::new(Session { connection, work_tables: HashSet::new(), quiet: HashSet::new() });
        Ok(Self {
            server: server.clone(),
            name,
            origin_sql: watermarks::origin_sql(origin),
            case_sensitive,
            session,
        })
    }

    fn scratch_prefix(&self) -> String {
        format!("load_{}$", self.name)
    }

    fn scratch(&self, table: TableId) -> String {
        sql::table(&TableName::new("piste", format!("{}{table}", self.scratch_prefix())))
    }

    fn own_row(&self, at: Option<CommitId>) -> String {
        let at =
            at.map(|id| format!(" AND epoch = {} AND commit_number = {}", id.epoch, id.number));
        format!("WHERE name = {}{}", sql::literal(&self.name), at.unwrap_or_default())
    }

    async fn run(&self, sql: &str) -> Result<()> {
        self.session.lock().await.connection.batch(sql).await
    }

    /// Runs DDL on a table as one transaction.
    async fn change(&self, table: &TableName, batches: &[String]) -> Result<()> {
        // Filling a column is an UPDATE, and what the DDL adds has to be turned off in its turn.
        self.session.lock().await.quieten(std::iter::once(table)).await?;
        self.session.lock().await.quiet.clear();
        self.run(&format!("BEGIN TRANSACTION; {}", self.origin_sql)).await?;
        for batch in batches {
            if let Err(error) = self.run(batch).await {
                return if error.is_transient() {
                    Err(error)
                } else {
                    self.rollback().await.and(Err(error))
                };
            }
        }
        self.run("COMMIT").await
    }

    async fn select_checkpoint(&self) -> Result<StoredCheckpoint> {
        let own = self.own_row(None);
        let sql = format!(
            "IF NOT EXISTS (SELECT 1 FROM {CHECKPOINTS} {own}) INSERT INTO {CHECKPOINTS} VALUES ({}, {CHECKPOINT_VERSION}, 0, 0, NULL); \
             SELECT CAST(format_version AS nvarchar(20)), CAST(epoch AS nvarchar(20)), CAST(commit_number AS nvarchar(20)), state FROM {CHECKPOINTS} {own}",
            sql::literal(&self.name)
        );
        let row =
            self.session.lock().await.connection.row(&sql, &[]).await.map_err(
                |error| match error.scope {
                    piste_model::ErrorScope::Table => {
                        Error::config(error).advice("Run piste prepare database=target")
                    }
                    _ => error,
                },
            )?;
        StoredCheckpoint::parse(
            CHECKPOINTS,
            std::array::from_fn(|column| row.optional(column).ok().flatten()),
        )
    }
}

impl TargetDialect for SqlServerTarget {
    const DIALECT: &'static str = MSSQL;

    fn fold(&self, name: &str) -> String {
        if self.case_sensitive {
            name.trim_end().to_owned()
        } else {
            name.trim_end().to_lowercase()
        }
    }

    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType) {
        types::created(table, column)
    }

    fn incompatibility(table: &TableDef, column: usize, target: &TargetColumn) -> Option<String> {
        if target.generated {
            return table
                .key
                .contains(&column)
                .then(|| "is generated, so it cannot take the source's keys".to_owned());
        }
        let (source, spelled) = (&table.columns[column], target.spelled.as_str());
        let rounds = spelled != source.native
            && (spelled == "smalldatetime"
                || spelled == "datetime" && source.logical != LogicalType::Timestamp { digits: 0 });
        rounds.then(|| format!("is {spelled}, which would round values of {}", source.native))
    }

    fn value_check<'a>(
        column: &Column,
        target: &'a TargetColumn,
        values: &'a ArrayRef,
    ) -> Option<ValueCheck<'a>> {
        types::check(column, target, values)
    }
}

#[async_trait]
impl CheckpointStore for SqlServerTarget {
    async fn is_at(&self, id: CommitId) -> Result<bool> {
        Ok(self.read_checkpoint().await?.id == id)
    }

    /// A predecessor's open transaction locks the row.
    async fn read_checkpoint(&self) -> Result<StoredCheckpoint> {
        self.session.lock().await.connection.wait_for_locks_briefly(true).await?;
        let read = self.select_checkpoint().await;
        self.session.lock().await.connection.wait_for_locks_briefly(false).await?;
        match read {
            Err(error) if error.is_transient() => self.abort_predecessor().await?,
            outcome => return outcome,
        }
        self.select_checkpoint().await
    }

    /// Without the rights for this, the server ends the transaction when it finds its client gone.
    async fn abort_predecessor(&self) -> Result<()> {
        let connection = &mut self.session.lock().await.connection;
        let sql = "SELECT CAST(session_id AS int) FROM sys.dm_exec_sessions WHERE program_name = APP_NAME() AND database_id = DB_ID() \
                   AND session_id <> @@SPID AND open_transaction_count > 0";
        for row in unless_refused(connection.rows(sql, &[]).await)?.unwrap_or_default() {
            tracing::info!("aborting a transaction that an earlier run left open");
            unless_refused(connection.batch(&format!("KILL {}", row.get::<i32>(0)?)).await)?;
        }
        Ok(())
    }

    async fn sweep(&self, loading: &[TableId]) -> Result<()> {
        let tables = self
            .session
            .lock()
            .await
            .connection
            .rows("SELECT name FROM sys.tables WHERE schema_id = SCHEMA_ID(N'piste')", &[])
            .await?;
        let ids = tables
            .iter()
            .filter_map(|row| row.text(0).ok()?.strip_prefix(&self.scratch_prefix())?.parse().ok());
        for id in ids.filter(|id| !loading.contains(id)).collect::<Vec<_>>() {
            self.run(&format!("DROP TABLE IF EXISTS {}", self.scratch(id))).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl SchemaEditor for SqlServerTarget {
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<TargetSchema>>> {
        ddl::describe(&mut self.session.lock().await.connection, tables).await
    }

    async fn has_rows(&self, table: &TableName) -> Result<bool> {
        Ok(!self
            .session
            .lock()
            .await
            .connection
            .rows(&format!("SELECT TOP (1) 1 FROM {}", sql::table(table)), &[])
            .await?
            .is_empty())
    }

    async fn create(&self, table: &TableDef, if_exists: IfExists) -> Result<()> {
        let replace = if_exists == IfExists::Replace;
        let mut batches = Vec::new();
        if replace {
            let connection = &mut self.session.lock().await.connection;
            batches = constraints::drop_table(connection, &table.name).await?;
        }
        if replace {
            batches.push(format!("DROP TABLE IF EXISTS {}", sql::table(&table.name)));
        }
        batches.push(create_sql(table));
        self.change(&table.name, &batches).await
    }

    async fn create_scratch(&self, shape: &TableBinding) -> Result<()> {
        self.run(&TableSql::of(shape).create_scratch(&self.scratch(shape.table.id))).await
    }

    async fn alter(
        &self,
        table: &TableDef,
        existing: &TargetSchema,
        alteration: &Alteration,
    ) -> Result<()> {
        let drops =
            ddl::drop_dependents(&mut self.session.lock().await.connection, table, alteration)
                .await?;
        let (batches, otherwise) = ddl::alter_sql(table, existing, alteration, drops);
        match (self.change(&table.name, &batches).await, otherwise) {
            (Err(error), Some(otherwise)) if error.class == ErrorClass::Data => {
                self.change(&table.name, &otherwise).await
            }
            (outcome, _) => outcome,
        }
    }

    async fn run_native_ddl(&self, table: &TableName, statement: &str) -> Result<NativeDdl> {
        // T-SQL needs no semicolon between statements.
        let words =
            statement.split(|c: char| !c.is_alphanumeric() && c != '_').map(str::to_uppercase);
        let others = words
            .filter(|word| {
                [
                    "TABLE", "INSERT", "UPDATE", "DELETE", "MERGE", "EXEC", "EXECUTE", "CREATE",
                    "SELECT",
                ]
                .contains(&word.as_str())
            })
            .count()
            > 1;
        let Some(statement) =
            retarget(statement, &table.table, &sql::table(table)).filter(|_| !others)
        else {
            return Ok(NativeDdl::NotRunnable);
        };
        self.change(table, &[statement]).await.map(|()| NativeDdl::Ran)
    }
}

#[async_trait]
impl WritePreparer for SqlServerTarget {
    type Prepared = Staged;

    async fn prepare(&self, write: Write) -> Result<Staged> {
        let scratch = self.scratch(write.shape.table.id);
        let stage = move || {
            let Write { shape, action } = &write;
            let rows = match action {
                Action::Append(_, parcel) | Action::Change(parcel) => {
                    Some((Work::of(&shape.table), Cargo::new(parcel)))
                }
                Action::Empty(_) | Action::Publish(_) => None,
            };
            Staged {
                table: shape.table.clone(),
                rows,
                script: TableSql::of(shape).plan(action, &scratch),
            }
        };
        tokio::task::spawn_blocking(stage).await.map_err(Error::data)
    }
}

#[async_trait]
impl Transactional for SqlServerTarget {
    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        staged: &[&Staged],
        later: &[Arc<TableDef>],
    ) -> Result<()> {
        let session = &mut self.session.lock().await;
        session
            .quieten(
                staged
                    .iter()
                    .map(|staged| &staged.table)
                    .chain(later)
                    .map(|table| &table.name)
                    .collect::<Vec<_>>()
                    .into_iter(),
            )
            .await?;
        let update = format!(
            "UPDATE {CHECKPOINTS} SET epoch = {}, commit_number = {} {}",
            next.epoch,
            next.number,
            self.own_row(Some(fence))
        );
        let counts = session
            .connection
            .batch_rows(&format!(
                "BEGIN TRANSACTION; {update}; SELECT @@ROWCOUNT; {}",
                self.origin_sql
            ))
            .await?;
        StoredCheckpoint::fenced(
            CHECKPOINTS,
            counts.first().map_or(Ok(0), |row| row.get::<i32>(0))? as usize,
        )
    }

    async fn write(&self, staged: &Staged) -> Result<RowCounts> {
        let (session, mut counts) = (&mut self.session.lock().await, RowCounts::default());
        if let Some((work, cargo)) = &staged.rows {
            session.fill(work, cargo).await?;
        }
        for (row, counted) in session
            .connection
            .rows(&staged.script.statements.join("; "), &[])
            .await?
            .iter()
            .zip(&staged.script.counts)
        {
            let rows = row.get::<i32>(0)? as usize;
            match counted {
                Counted::Written => counts.written += rows,
                Counted::Deleted => counts.deleted += rows,
                Counted::Donors => counts.pre_image_keys = Some(rows),
            }
        }
        Ok(counts)
    }

    async fn look_up(&self, question: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult> {
        let table = match question {
            Lookup::Matches(shape) | Lookup::Predicate(shape, _) => shape.table.as_ref(),
            Lookup::Formulas(table) => table,
        };
        let (session, (sql, columns)) =
            (&mut self.session.lock().await, statements::question(&question, &rows.op_counts));
        session.fill(&Work::of(table), &Cargo::new(&rows)).await?;
        reading::reply(&question, &columns, &session.connection.rows(&sql, &[]).await?)
    }

    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()> {
        let (connection, state) =
            (&mut self.session.lock().await.connection, StoredCheckpoint::state(checkpoint)?);
        let stored = connection
            .row(
                &format!(
                    "UPDATE {CHECKPOINTS} SET state = @P1 {}; SELECT @@ROWCOUNT",
                    self.own_row(Some(id))
                ),
                &[&state],
            )
            .await?;
        StoredCheckpoint::fenced(CHECKPOINTS, stored.get::<i32>(0)? as usize)?;
        connection.batch("COMMIT").await
    }

    async fn rollback(&self) -> Result<()> {
        let mut session = self.session.lock().await;
        // Those that the transaction has created go with it.
        session.work_tables.clear();
        session.connection.batch("IF @@TRANCOUNT > 0 ROLLBACK").await
    }
}

#[async_trait]
impl TargetAdmin for SqlServerTarget {
    async fn scan(
        &self,
        shape: &TableBinding,
        subset: Option<&Subset>,
        pieces: mpsc::Sender<Rows>,
    ) -> Result<()> {
        reading::scan(self.server.connect().await?, shape, subset, pieces).await
    }

    async fn promote(&self, tables: &[Arc<TableDef>]) -> Result<Vec<String>> {
        let (connection, names) = (
            &mut self.session.lock().await.connection,
            tables.iter().map(|table| &table.name).collect::<Vec<_>>(),
        );
        let mut done = constraints::restore(connection, &names).await?;
        for (name, existing) in names.iter().zip(ddl::describe(connection, &names).await?) {
            if let Some(column) = existing
                .iter()
                .flat_map(|existing| &existing.columns)
                .find(|column| column.identity)
            {
                // It needs more rights than an apply has, and inserting a higher value has raised the seed as well.
                let reseed = format!(
                    "DBCC CHECKIDENT ({}, RESEED) WITH NO_INFOMSGS",
                    sql::literal(&sql::table(name))
                );
                unless_refused(connection.batch(&reseed).await)?;
                done.push(format!("reseeded {name}.{} past its rows", column.name));
            }
        }
        Ok(done)
    }

    async fn remove(&self) -> Result<()> {
        self.abort_predecessor().await?;
        self.sweep(&[]).await?;
        self.run(&format!("DELETE FROM {CHECKPOINTS} {}", self.own_row(None))).await
    }
}

#[async_trait]
impl Target for SqlServerTarget {
    /// The server rolls back when the connection ends.
    async fn close(&self) {}
}
