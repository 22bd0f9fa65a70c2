//! The target: COPY into temporary tables and joined statements, behind the fenced checkpoint.

mod ddl;
mod statements;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use async_trait::async_trait;
pub(crate) use ddl::create_sql;
use piste_connector::{
    Alteration, CHECKPOINT_VERSION, CheckpointStore, IfExists, Lookup, LookupResult, NativeDdl,
    RowCounts, SchemaEditor, StoredCheckpoint, Subset, TableBinding, Target, TargetAdmin,
    TargetColumn, TargetDialect, TargetSchema, Transactional, ValueCheck, Write, WriteBatch,
    WritePreparer, parse_lookup_result, retarget,
};
use piste_home::{ApplyConfig, Host, POSTGRES};
use piste_model::{
    Checkpoint, Column, CommitId, Error, ErrorClass, Generated, LogicalType, Origin, Result, Rows,
    RowsBuilder, TableDef, TableId, TableName,
};
use tokio::sync::{Mutex, mpsc};

use self::statements::{Counted, Staged, TableSql};
use crate::client::{Client, Outcome, Purpose};
use crate::source::MESSAGES;
use crate::{copy, sql, types};

const CHECKPOINTS: &str = "piste.checkpoints";
const MAX_NAME_BYTES: usize = 63;
const SCAN_BYTES: usize = 4 << 20;

pub struct PostgresTarget {
    host: Host,
    /// Names the apply's checkpoint, and its sessions.
    name: String,
    /// Starts the names of its scratch tables.
    scratch_prefix: String,
    /// Tells a capture of this database who has made a transaction.
    origin: String,
    /// Triggers and foreign keys do not act in this session.
    is_replica: bool,
    session: Mutex<Session>,
}

struct Session {
    client: Client,
    work_tables: HashSet<String>,
}

impl PostgresTarget {
    pub async fn connect(host: &Host, config: &ApplyConfig, origin: &Origin) -> Result<Self> {
        let name = format!("apply_{}_{}", config.id, config.capture_name.to_lowercase());
        let short = format!("{}_{:08x}", config.id, crc32fast::hash(name.as_bytes()));
        let mut client = Client::connect(host, &format!("piste_{short}"), Purpose::Target).await?;
        // Trail files are deleted on the strength of a commit.
        if client.is_true("SELECT current_setting('synchronous_commit') = 'off'").await? {
            client.set(&[("synchronous_commit", "local")]).await?;
        }
        // A role that has set it may not be allowed to set it again.
        let is_replica = client
            .is_true("SELECT current_setting('session_replication_role') = 'replica'")
            .await?
            || client.try_set("session_replication_role", "replica").await?;
        Ok(Self {
            host: client.host.clone(),
            name,
            scratch_prefix: format!("load_{short}_"),
            origin: sql::literal(&serde_json::json!({ "origin": origin }).to_string()),
            is_replica,
            session: Mutex::new(Session { client, work_tables: HashSet::new() }),
        })
    }

    async fn run(&self, sql: &str) -> Result<Vec<Outcome>> {
        self.session.lock().await.client.run_with(sql, None).await
    }

    async fn texts<const N: usize>(&self, sql: &str) -> Result<Vec<[String; N]>> {
        self.session.lock().await.client.texts(sql).await
    }

    fn scratch(&self, table: TableId) -> String {
        format!("piste.{}{table}", self.scratch_prefix)
    }

    fn own_row(&self, at: Option<CommitId>) -> String {
        let at =
            at.map(|id| format!(" AND epoch = {} AND commit_number = {}", id.epoch, id.number));
        format!("WHERE name = {}{}", sql::literal(&self.name), at.unwrap_or_default())
    }

    /// A message is no row, so the DDL of a transaction is marked as well as its changes.
    fn marked(&self, statements: &str) -> String {
        format!(
            "SELECT pg_logical_emit_message(true, '{MESSAGES}', {}::text); {statements}",
            self.origin
        )
    }

    async fn carry_out(&self, staged: &Staged) -> Result<(RowCounts, Vec<Outcome>)> {
        let (mut session, mut counts, mut last) =
            (self.session.lock().await, RowCounts::default(), Vec::new());
        let fresh =
            staged.work.as_ref().filter(|(name, _)| session.work_tables.insert(name.clone()));
        // Behind a pooler, a temporary table would be left to another client.
        let ending = if session.client.is_pooled() { " ON COMMIT DROP" } else { "" };
        let create = fresh.map(|(_, create)| format!("{create}{ending}"));
        let mut create = create.as_deref();
        for (statements, input) in &staged.trips {
            let creating = create.take();
            let sql: Vec<_> = creating
                .into_iter()
                .chain(statements.iter().map(|(sql, _)| sql.as_str()))
                .collect();
            last = session.client.run_with(&sql.join("; "), input.as_ref()).await?;
            for ((_, counted), outcome) in
                statements.iter().zip(last.iter().skip(creating.iter().len()))
            {
                match counted {
                    Counted::Nothing => {}
                    Counted::Written => counts.written += outcome.count,
                    Counted::Deleted => counts.deleted += outcome.count,
                    Counted::Donors => counts.pre_image_keys = Some(outcome.count),
                }
            }
        }
        Ok((counts, last))
    }

    /// The source's own types and collations serve where the target has them too.
    async fn missing_types(&self, table: &TableDef) -> Result<Vec<String>> {
        let generated = table.generated.iter().map(|generated| &generated.column);
        let columns = table.columns.iter().chain(generated).filter(|_| table.dialect == POSTGRES);
        let version = self.session.lock().await.client.version;
        let own_types =
            columns.clone().filter(|column| !column.retyped).map(|column| &column.native);
        // The server would raise an error for these, where it returns NULL for an unknown name.
        let (too_new, others): (Vec<_>, Vec<_>) =
            own_types.cloned().partition(|native| types::first_version(native) > version);
        let types = sql::list(others.iter().map(|native| sql::literal(native)));
        let collations =
            sql::list(columns.filter_map(|column| column.collation.as_deref()).map(sql::literal));
        let sql = format!(
            "SELECT t FROM unnest(ARRAY[{types}]::text[]) t WHERE to_regtype(t) IS NULL
             UNION ALL SELECT c FROM unnest(ARRAY[{collations}]::text[]) c WHERE to_regcollation(quote_ident(c)) IS NULL"
        );
        Ok([too_new, self.texts::<1>(&sql).await?.concat()].concat())
    }

    /// Tries the expression in a table of its own: it may name a function or type that is missing here.
    async fn can_compute(
        &self,
        table: &TableDef,
        generated: &Generated,
        missing: &[String],
    ) -> Result<bool> {
        let tried = match ddl::missing_input(table, generated, missing) {
            // The expression may be valid for a substitute type, and give other values.
            Some(name) => Err(Error::data(format!("the target has no {name}"))),
            None => {
                let trial = ddl::trial_sql(table, generated, missing);
                let tried = self.run(&format!("BEGIN; {trial}")).await;
                self.run("ROLLBACK").await?;
                tried
            }
        };
        match tried {
            Err(error) if !error.is_transient() => {
                let column = &generated.column;
                let is_copied = table.columns.iter().any(|own| own.id == column.id);
                let outcome = if is_copied { "is copied" } else { "is left out" };
                tracing::warn!(
                    "{}: column {} cannot be computed here, and {outcome}: {error}",
                    table.name,
                    column.name
                );
                Ok(false)
            }
            outcome => outcome.map(|_| true),
        }
    }

    /// Ends the transaction with these statements.
    async fn end_transaction(&self, sql: &str) -> Result<()> {
        let mut session = self.session.lock().await;
        if session.client.is_pooled() {
            session.work_tables.clear();
        }
        session.client.run(sql).await
    }
}

impl TargetDialect for PostgresTarget {
    const DIALECT: &'static str = POSTGRES;

    const COMPUTES_COLUMNS: bool = true;

    fn fold(&self, name: &str) -> String {
        name[..name.floor_char_boundary(MAX_NAME_BYTES)].to_owned()
    }

    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType) {
        (
            types::created(table, &table.columns[column]),
            types::logical(&types::plain(table.columns[column].logical)),
        )
    }

    fn incompatibility(table: &TableDef, column: usize, target: &TargetColumn) -> Option<String> {
        (target.generated && table.key.contains(&column) && !table.is_generated(column))
            .then(|| "is generated, so it cannot take the source's keys".to_owned())
    }

    fn value_check<'a>(
        _: &Column,
        _: &'a TargetColumn,
        values: &'a ArrayRef,
    ) -> Option<ValueCheck<'a>> {
        let values =
            values.as_string_opt::<i32>().filter(|values| values.value_data().contains(&0))?;
        Some(Box::new(|row| {
            values
                .value(row)
                .contains('\0')
                .then(|| "PostgreSQL cannot hold the character NUL".to_owned())
        }))
    }

    fn takes_raw(table: &TableDef, column: &Column, target: &TargetColumn) -> bool {
        table.dialect == POSTGRES
            && !column.retyped
            && target.holds.is_some_and(|holds| holds.holds(column.logical))
    }
}

#[async_trait]
impl CheckpointStore for PostgresTarget {
    async fn is_at(&self, id: CommitId) -> Result<bool> {
        Ok(self.read_checkpoint().await?.id == id)
    }

    async fn read_checkpoint(&self) -> Result<StoredCheckpoint> {
        let (own, name) = (self.own_row(None), sql::literal(&self.name));
        let sql = format!(
            "INSERT INTO {CHECKPOINTS} SELECT {name}, {CHECKPOINT_VERSION}, 0, 0, NULL WHERE NOT EXISTS (SELECT FROM {CHECKPOINTS} {own}) ON CONFLICT DO NOTHING;
             SELECT format_version, epoch, commit_number, state FROM {CHECKPOINTS} {own}"
        );
        let rows = self
            .session
            .lock()
            .await
            .client
            .rows(&sql)
            .await
            .map_err(|error| error.config_advice("Run piste prepare database=target"))?;
        StoredCheckpoint::parse(
            CHECKPOINTS,
            std::array::from_fn(|column| rows.first()?.get(column)?.as_deref()),
        )
    }

    async fn abort_predecessor(&self) -> Result<()> {
        let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = current_setting('application_name')
                   AND datname = current_database() AND usename = current_user AND pid <> pg_backend_pid() AND backend_xid IS NOT NULL";
        if !self.texts::<1>(sql).await?.is_empty() {
            tracing::info!("aborting a transaction that an earlier run left open");
        }
        Ok(())
    }

    async fn sweep(&self, loading: &[TableId]) -> Result<()> {
        let tables =
            self.texts("SELECT tablename FROM pg_tables WHERE schemaname = 'piste'").await?;
        for id in tables
            .iter()
            .filter_map(|[name]| name.strip_prefix(&self.scratch_prefix)?.parse().ok())
            .filter(|id| !loading.contains(id))
        {
            self.run(&format!("DROP TABLE IF EXISTS {}", self.scratch(id))).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl SchemaEditor for PostgresTarget {
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<TargetSchema>>> {
        if tables.is_empty() {
            return Ok(Vec::new());
        }
        let described = self.texts(&ddl::describe_sql(tables)).await?.into_iter().zip(tables);
        let existing = |([json], table): ([String; 1], &&TableName)| match ddl::existing(&json)? {
            Some((_, Some(disabling))) if !self.is_replica => Err(Error::config(format!(
                "{table} has triggers or foreign keys, which would act a second time. As a superuser, run: GRANT SET ON PARAMETER session_replication_role TO {}; \
                 Or, as the tables' owner, run this, and undo it when the copy is promoted: {disabling}",
                sql::name(&self.host.user)
            ))),
            found => Ok(found.map(|(existing, _)| existing)),
        };
        described.map(existing).collect()
    }

    async fn has_rows(&self, table: &TableName) -> Result<bool> {
        Ok(!self
            .texts::<1>(&format!("SELECT 1 FROM {} LIMIT 1", sql::table(table)))
            .await?
            .is_empty())
    }

    async fn create(&self, table: &TableDef, if_exists: IfExists) -> Result<()> {
        let replace = if_exists == IfExists::Replace;
        let drop_first =
            if replace { format!("{}; ", ddl::drop_sql(&table.name)) } else { String::new() };
        let missing = self.missing_types(table).await?;
        let mut computed = Vec::new();
        for generated in table.generated.iter().filter(|_| table.dialect == POSTGRES) {
            if self.can_compute(table, generated, &missing).await? {
                computed.push(generated);
            }
        }
        let create = create_sql(table, &missing, &computed);
        self.run(&self.marked(&format!("{drop_first}{create}"))).await.map(drop)
    }

    async fn create_scratch(&self, shape: &TableBinding) -> Result<()> {
        let scratch = self.scratch(shape.table.id);
        self.run(&format!(
            "DROP TABLE IF EXISTS {scratch}; CREATE TABLE {scratch} ({})",
            TableSql::of(shape).declarations(shape.columns.len())
        ))
        .await
        .map(drop)
    }

    async fn alter(
        &self,
        table: &TableDef,
        existing: &TargetSchema,
        alteration: &Alteration,
    ) -> Result<()> {
        let missing = self.missing_types(table).await?;
        if let &Alteration::AddGenerated(index) = alteration
            && !self.can_compute(table, &table.generated[index], &missing).await?
        {
            return Ok(());
        }
        let (statement, otherwise) = ddl::alter_sql(table, existing, alteration, &missing);
        match (self.run(&self.marked(&statement)).await, otherwise) {
            (Err(error), Some(otherwise)) if error.class == ErrorClass::Data => {
                self.run(&self.marked(&otherwise)).await.map(drop)
            }
            (outcome, _) => outcome.map(drop),
        }
    }

    async fn run_native_ddl(&self, table: &TableName, statement: &str) -> Result<NativeDdl> {
        let Some(statement) = retarget(statement, &table.table, &sql::table(table)) else {
            return Ok(NativeDdl::NotRunnable);
        };
        self.run(&self.marked(&statement)).await.map(|_| NativeDdl::Ran)
    }
}

#[async_trait]
impl WritePreparer for PostgresTarget {
    type Prepared = Staged;

    async fn prepare(&self, write: Write) -> Result<Staged> {
        let scratch = self.scratch(write.shape.table.id);
        tokio::task::spawn_blocking(move || {
            TableSql::of(&write.shape).plan(&write.action, &scratch)
        })
        .await
        .map_err(Error::data)
    }
}

#[async_trait]
impl Transactional for PostgresTarget {
    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        _: &[&Staged],
        _: &[Arc<TableDef>],
    ) -> Result<()> {
        let update = format!(
            "UPDATE {CHECKPOINTS} SET epoch = {}, commit_number = {} {}",
            next.epoch,
            next.number,
            self.own_row(Some(fence))
        );
        let outcomes = self
            .run(&format!("BEGIN ISOLATION LEVEL READ COMMITTED; {}", self.marked(&update)))
            .await?;
        StoredCheckpoint::fenced(CHECKPOINTS, outcomes.last().map_or(0, |outcome| outcome.count))
    }

    async fn write(&self, staged: &Staged) -> Result<RowCounts> {
        self.carry_out(staged).await.map(|(counts, _)| counts)
    }

    async fn look_up(&self, question: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult> {
        let needs_transaction = {
            let client = &self.session.lock().await.client;
            client.is_pooled() && !client.is_in_transaction()
        };
        // Behind a pooler, only a transaction keeps its round trips in one session.
        if needs_transaction {
            self.run("BEGIN").await?;
        }
        let answered = self.carry_out(&statements::question(&question, &rows)).await;
        if needs_transaction {
            self.end_transaction("ROLLBACK").await?;
        }
        let (_, outcomes) = answered?;
        parse_lookup_result(outcomes.into_iter().flat_map(|outcome| outcome.rows))
    }

    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()> {
        let state = sql::literal(&StoredCheckpoint::state(checkpoint)?);
        let own_row = self.own_row(Some(id));
        self.end_transaction(&format!("UPDATE {CHECKPOINTS} SET state = {state} {own_row}; COMMIT"))
            .await
    }

    async fn rollback(&self) -> Result<()> {
        let mut session = self.session.lock().await;
        // Those that the transaction has created go with it.
        session.work_tables.clear();
        session.client.run("ROLLBACK").await
    }
}

#[async_trait]
impl TargetAdmin for PostgresTarget {
    async fn scan(
        &self,
        shape: &TableBinding,
        subset: Option<&Subset>,
        pieces: mpsc::Sender<Rows>,
    ) -> Result<()> {
        let mut client = Client::connect(&self.host, "piste", Purpose::Target).await?;
        let columns = sql::list(shape.columns.iter().map(|column| sql::name(&column.name)));
        client
            .begin_copy(&format!(
                "COPY (SELECT {columns} FROM {}) TO STDOUT",
                Subset::of(
                    subset,
                    &sql::table(&shape.table.name),
                    |index| sql::name(&shape.columns[index].name),
                    sql::literal
                )
            ))
            .await?;
        let mut rows = RowsBuilder::new(&shape.table.columns);
        while let Some(line) = client.copied().await? {
            copy::decode(&line, &shape.table, &mut rows)?;
            if rows.bytes >= SCAN_BYTES {
                pieces.send(rows.finish()).await.map_err(Error::transient)?;
            }
        }
        pieces.send(rows.finish()).await.map_err(Error::transient)
    }

    async fn promote(&self, tables: &[Arc<TableDef>]) -> Result<Vec<String>> {
        let mut done = Vec::new();
        for table in tables {
            let name = sql::table(&table.name);
            let sequences = format!(
                "SELECT attname, s.seqrelid::regclass, CASE WHEN s.seqincrement > 0 THEN 'max' ELSE 'min' END FROM pg_attribute a
                 JOIN pg_sequence s ON s.seqrelid = pg_get_serial_sequence({0}, attname)::regclass WHERE attrelid = to_regclass({0}) AND NOT attisdropped AND attnum > 0",
                sql::literal(&name)
            );
            for [column, sequence, last] in self.texts(&sequences).await? {
                let reseed = format!(
                    "SELECT setval({}, {last}({1})::bigint) FROM {name} HAVING count({1}) > 0",
                    sql::literal(&sequence),
                    sql::name(&column)
                );
                done.extend(
                    self.texts(&reseed)
                        .await?
                        .into_iter()
                        .map(|[value]| format!("reseeded {}.{column} to {value}", table.name)),
                );
            }
        }
        Ok(done)
    }

    async fn remove(&self) -> Result<()> {
        self.abort_predecessor().await?;
        self.sweep(&[]).await?;
        self.run(&format!("DELETE FROM {CHECKPOINTS} {}", self.own_row(None))).await.map(drop)
    }
}

#[async_trait]
impl Target for PostgresTarget {
    /// The server rolls back when the connection ends.
    async fn close(&self) {}
}
