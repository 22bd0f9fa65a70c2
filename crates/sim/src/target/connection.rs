//! An apply's connection to the simulated target.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use piste_connector::{
    Action, Alteration, CheckpointStore, ExistingTable, IfExists, Lookup, LookupResult, NativeDdl,
    RowCounts, SchemaEditor, StoredCheckpoint, TableBinding, Target, TargetColumn, TargetDialect,
    Transactional, ValueCheck, Whose, Write, WriteBatch, WritePreparer, exceptions_table,
};
use piste_model::{
    Checkpoint, Column, CommitId, Error, LogicalType, Result, TableDef, TableId, TableName,
    WriteMode,
};
use tokio::sync::RwLock;

use super::database::{
    EarlyTransaction, OpenTransaction, Role, SCRATCH_SCHEMA, TargetDatabase, TargetFault,
    destination_of,
};
use super::past::current_rows;
use super::table::TargetTable;
use crate::checker::check_commit;
use crate::source::SourceDatabase;
use crate::subset::rows_in_subset;
use crate::world::{Shared, World};

const HANG: Duration = Duration::from_secs(20);
/// The longest that the second connection takes for one table.
const MAX_PUBLISHING_MILLIS: u64 = 1500;

pub(crate) struct TargetConnection {
    world: World,
    database: Shared<TargetDatabase>,
    /// Only for the checker.
    source: Shared<SourceDatabase>,
    id: u32,
    /// Its own id, unless it is a further connection for loads.
    first_connection: u32,
    role: Role,
    /// Held for the length of a call. Writes that may run at the same time share it.
    in_use: RwLock<()>,
    /// Present if the open transaction allows such writes: the tables that are being written.
    parallel_writes: Shared<Option<BTreeSet<TableId>>>,
}

fn lost_connection() -> Error {
    Error::transient("the connection to the target is lost")
}

impl TargetConnection {
    pub(crate) fn open(database: &Shared<TargetDatabase>, source: &Shared<SourceDatabase>) -> Self {
        Self::open_as(Role::Main, database, source)
    }

    fn open_as(
        role: Role,
        database: &Shared<TargetDatabase>,
        source: &Shared<SourceDatabase>,
    ) -> Self {
        let mut state = database.lock();
        state.last_connection += 1;
        let id = state.last_connection;
        state.connections.insert(id, role);
        Self {
            world: state.world.clone(),
            database: database.clone(),
            source: source.clone(),
            id,
            first_connection: id,
            role,
            in_use: RwLock::new(()),
            parallel_writes: Shared::new(None),
        }
    }

    fn contract_violation(&self, what: &str) -> Error {
        self.world.violate(format!("the apply breaks the target's contract: {what}"));
        Error::config(what)
    }

    /// One round trip.
    async fn call<T>(&self, work: impl FnOnce(&mut TargetDatabase) -> Result<T>) -> Result<T> {
        let _in_use =
            self.in_use.try_write().map_err(|_| self.contract_violation("two calls overlap"))?;
        self.round_trip(work).await
    }

    /// The round trip of a write, which may overlap those to other tables if that is allowed.
    async fn call_to_write<T>(
        &self,
        table: TableId,
        work: impl FnOnce(&mut TargetDatabase) -> Result<T>,
    ) -> Result<T> {
        let is_alone = self.parallel_writes.lock().as_mut().map(|tables| tables.insert(table));
        let Some(is_alone) = is_alone else { return self.call(work).await };
        let in_use = self.in_use.try_read();
        if !is_alone || in_use.is_err() {
            return Err(self.contract_violation("a write overlaps a call that it depends on"));
        }
        let unless_aborted = |database: &mut TargetDatabase| {
            if database.open.get(&self.role).is_some_and(|open| open.has_failed) {
                return Err(Error::transient("another statement has aborted the transaction"));
            }
            work(database)
        };
        let answer = self.round_trip(unless_aborted).await;
        if let Some(tables) = self.parallel_writes.lock().as_mut() {
            tables.remove(&table);
        }
        answer
    }

    async fn round_trip<T>(
        &self,
        work: impl FnOnce(&mut TargetDatabase) -> Result<T>,
    ) -> Result<T> {
        self.world.delay().await;
        if self.world.one_in(4) && self.database.lock().take_fault(TargetFault::Hang) {
            tokio::time::sleep(HANG).await;
            self.database.lock().connections.remove(&self.id);
        }
        let answer = {
            let mut database = self.database.lock();
            if !database.connections.contains_key(&self.id) {
                return Err(lost_connection());
            }
            work(&mut database)
        };
        self.world.delay().await;
        answer
    }

    fn is_in_transaction(&self, database: &TargetDatabase) -> bool {
        database.open.get(&self.role).is_some_and(|open| open.connection == self.id)
            || database.early.contains_key(&self.id)
    }

    fn end_transaction(&self, database: &mut TargetDatabase) {
        database.open.retain(|_, open| open.connection != self.id);
        database.early.remove(&self.id);
    }

    /// Moves the checkpoint, and returns the transaction that has it.
    fn open_transaction<'a>(
        &self,
        database: &'a mut TargetDatabase,
        fence: CommitId,
        next: CommitId,
        declared: BTreeSet<TableId>,
    ) -> Result<&'a mut OpenTransaction> {
        if self.is_in_transaction(database) {
            return Err(self.contract_violation("a transaction begins within another"));
        }
        if database.open.contains_key(&self.role) {
            return Err(Error::transient("another transaction holds the checkpoint"));
        }
        if database.committed.checkpoint_of(self.role).id != fence {
            return Err(Error::transient("the checkpoint has moved"));
        }
        let open = OpenTransaction {
            connection: self.id,
            id: next,
            declared,
            contents: database.committed.clone(),
            has_failed: false,
        };
        Ok(database.open.entry(self.role).or_insert(open))
    }

    /// Tries the rows on the tables as they are committed, and keeps them for the fence.
    fn write_early(&self, database: &mut TargetDatabase, write: &Write) -> Result<RowCounts> {
        database.check_write(write)?;
        let counts = database.committed.clone().write(&self.world, write)?;
        self.world.record(&format!("rows of {} are written early", write.binding.table.name));
        if let Some(early) = database.early.get_mut(&self.id) {
            early.writes.push(write.clone());
        }
        Ok(counts)
    }

    fn transaction<'a>(&self, database: &'a mut TargetDatabase) -> Result<&'a mut OpenTransaction> {
        match database.open.get_mut(&self.role) {
            Some(open) if open.connection == self.id && !open.has_failed => Ok(open),
            _ => Err(self.contract_violation("a statement needs a sound, open transaction")),
        }
    }

    fn declared<'a>(
        &self,
        database: &'a mut TargetDatabase,
        table: &TableDef,
    ) -> Result<&'a mut OpenTransaction> {
        let open = self.transaction(database)?;
        if !open.declared.contains(&table.id) {
            return Err(
                self.contract_violation(&format!("{} was not declared at begin", table.name))
            );
        }
        Ok(open)
    }

    /// Each statement of DDL commits by itself.
    async fn run_ddl(
        &self,
        what: String,
        work: impl FnOnce(&mut TargetDatabase) -> Result<()>,
    ) -> Result<()> {
        self.call(|database| {
            if self.is_in_transaction(database) {
                return Err(self.contract_violation("DDL runs in a transaction"));
            }
            if database.open.contains_key(&self.role) {
                return Err(Error::transient("another transaction holds a lock"));
            }
            self.world.record(&what);
            work(database)?;
            self.answer(database, TargetFault::LostDdlAnswer)
        })
        .await
    }

    /// The answer to a statement that has succeeded, unless this fault loses it.
    fn answer(&self, database: &mut TargetDatabase, fault: TargetFault) -> Result<()> {
        if !database.take_fault(fault) {
            return Ok(());
        }
        database.connections.remove(&self.id);
        Err(lost_connection())
    }
}

impl TargetDialect for TargetConnection {
    const DIALECT: &'static str = "simulated";

    const BUILDS_KEYS_AFTER_LOADS: bool = true;

    fn normalize_name(&self, name: &str) -> String {
        name.to_owned()
    }

    fn column_type(table: &TableDef, column: usize) -> (String, LogicalType) {
        (table.columns[column].native.clone(), table.columns[column].logical)
    }

    fn incompatibility(
        _table: &TableDef,
        _column: usize,
        _target: &TargetColumn,
    ) -> Option<String> {
        None
    }

    fn scratch_binding(&self, binding: &TableBinding) -> TableBinding {
        let name = TableName::new(SCRATCH_SCHEMA, &binding.table.name.table);
        let table =
            TableDef { name, write_mode: WriteMode::Replica, ..TableDef::clone(&binding.table) };
        TableBinding {
            table: Arc::new(table),
            existing: ExistingTable::default(),
            columns: binding.columns.clone(),
        }
    }

    fn value_check<'a>(_: &Column, _: &'a TargetColumn, _: &'a ArrayRef) -> Option<ValueCheck<'a>> {
        None
    }
}

#[async_trait]
impl CheckpointStore for TargetConnection {
    async fn is_at(&self, id: CommitId) -> Result<bool> {
        self.call(|database| Ok(database.committed.checkpoint_of(self.role).id == id)).await
    }

    async fn read_checkpoint(&self) -> Result<StoredCheckpoint> {
        self.call(|database| Ok(database.committed.checkpoint_of(self.role).clone())).await
    }

    async fn abort_predecessor(&self) -> Result<()> {
        self.call(|database| {
            database.connections.retain(|&id, role| *role != self.role || id == self.id);
            database.open.remove(&self.role);
            Ok(())
        })
        .await
    }

    async fn sweep(&self, loading: &[TableId]) -> Result<()> {
        self.run_ddl(format!("sweep all but {loading:?}"), |database| {
            database.committed.scratch.retain(|table, _| loading.contains(table));
            Ok(())
        })
        .await
    }
}

#[async_trait]
impl SchemaEditor for TargetConnection {
    async fn describe(&self, tables: &[&TableName]) -> Result<Vec<Option<ExistingTable>>> {
        let exceptions = exceptions_table::<Self>();
        self.call(|database| {
            let describe = |&name: &&TableName| {
                if *name == exceptions.name {
                    return Some(TargetTable::new(&exceptions, None).describe());
                }
                database.committed.tables.get(name).map(TargetTable::describe)
            };
            Ok(tables.iter().map(describe).collect())
        })
        .await
    }

    async fn has_rows(&self, table: &TableDef, whose: Whose) -> Result<bool> {
        self.call(|database| {
            let found = database.committed.tables.get(&table.name);
            Ok(whose == Whose::Own && found.is_some_and(|found| !found.rows.is_empty()))
        })
        .await
    }

    async fn create(&self, table: &TableDef, if_exists: IfExists) -> Result<()> {
        let replace = if_exists == IfExists::Replace;
        self.run_ddl(format!("create {} for table {}", table.name, table.id), |database| {
            database.check_not_publishing(table);
            let contents = &mut database.committed;
            if contents.tables.contains_key(&table.name) {
                if !replace {
                    return Ok(());
                }
                contents.own_table(&self.world, table)?;
            }
            contents.tables.insert(table.name.clone(), TargetTable::new(table, Some(table.id)));
            Ok(())
        })
        .await
    }

    /// The simulated database has every schema.
    async fn create_schema_of(&self, _table: &TableName) -> Result<bool> {
        Ok(false)
    }

    async fn create_scratch(&self, binding: &TableBinding) -> Result<()> {
        let table = &binding.table;
        self.run_ddl(format!("create the scratch table of {}", table.name), |database| {
            database.check_not_publishing(table);
            let mode = WriteMode::Replica;
            let scratch =
                TargetTable { key: Vec::new(), mode, ..TargetTable::new(table, Some(table.id)) };
            database.committed.scratch.insert(table.id, scratch);
            Ok(())
        })
        .await
    }

    async fn alter(
        &self,
        table: &TableDef,
        _: &ExistingTable,
        alteration: &Alteration,
    ) -> Result<()> {
        self.run_ddl(format!("alter {}: {}", table.name, alteration.describe(table)), |database| {
            database.check_not_publishing(table);
            database.check_lock()?;
            if let Err(refusal) = database.check_ddl(table, alteration) {
                // Whoever has refused drops skipped removes those tables by hand.
                if database.may_skip && *alteration == Alteration::Drop {
                    database.committed.alter(&self.world, table, alteration)?;
                }
                return Err(refusal);
            }
            database.committed.alter(&self.world, table, alteration)
        })
        .await
    }

    async fn run_native_ddl(&self, _table: &TableName, _statement: &str) -> Result<NativeDdl> {
        Err(self.contract_violation("a statement of another dialect is replayed"))
    }
}

#[async_trait]
impl WritePreparer for TargetConnection {
    fn load_bytes(flush_bytes: usize) -> usize {
        flush_bytes.max(1)
    }

    type Prepared = Write;

    async fn prepare(&self, write: Write) -> Result<Write> {
        self.world.delay().await;
        Ok(write)
    }
}

#[async_trait]
impl Transactional for TargetConnection {
    async fn begin(
        &self,
        fence: CommitId,
        next: CommitId,
        prepared: &[&Write],
        later: &[Arc<TableDef>],
    ) -> Result<()> {
        let tables = prepared.iter().map(|write| &write.binding.table).chain(later);
        let declared = tables.map(|table| table.id).collect();
        *self.parallel_writes.lock() = None;
        self.call(|database| self.open_transaction(database, fence, next, declared).map(drop)).await
    }

    async fn begin_early(&self) -> Result<()> {
        *self.parallel_writes.lock() = None;
        self.call(|database| {
            if self.is_in_transaction(database) {
                return Err(self.contract_violation("a transaction begins within another"));
            }
            let first_connection = self.first_connection;
            database
                .early
                .insert(self.id, EarlyTransaction { first_connection, writes: Vec::new() });
            Ok(())
        })
        .await
    }

    async fn blocks_others(&self) -> Result<bool> {
        self.call(|_| Ok(self.world.one_in(4))).await
    }

    async fn pass_fence(&self, fence: CommitId, next: CommitId, prepared: &[&Write]) -> Result<()> {
        let declared = prepared.iter().map(|write| write.binding.table.id).collect();
        self.call(|database| {
            let Some(early) = database.early.remove(&self.id) else {
                return Err(self.contract_violation("the fence is passed without a transaction"));
            };
            let open = self.open_transaction(database, fence, next, declared)?;
            for write in &early.writes {
                open.contents.write(&self.world, write).map_err(Error::transient)?;
            }
            Ok(())
        })
        .await
    }

    async fn mark_transaction(&self) -> Result<()> {
        self.call(|database| self.transaction(database).map(drop)).await?;
        *self.parallel_writes.lock() = Some(BTreeSet::new());
        Ok(())
    }

    async fn write(&self, write: &Write) -> Result<RowCounts> {
        let table = &write.binding.table;
        if self.role == Role::Publisher {
            let millis = self.world.draw(|random| random.u64(..MAX_PUBLISHING_MILLIS));
            tokio::time::sleep(Duration::from_millis(millis)).await;
        }
        self.call_to_write(table.id, |database| {
            if self.role == Role::Main {
                database.check_not_publishing(table);
            }
            if database.early.contains_key(&self.id) {
                return self.write_early(database, write);
            }
            if !matches!(write.action, Action::Append(..)) {
                database.check_no_early_rows(self.first_connection, table);
            }
            // The exceptions table needs no work table, and so no declaration.
            if let Action::Append(_, rows) = &write.action
                && table.name == exceptions_table::<Self>().name
            {
                self.transaction(database)?.contents.exceptions.extend(rows.texts());
                return Ok(RowCounts::default());
            }
            let allowed = database.check_write(write);
            let open = self.declared(database, table)?;
            let outcome = allowed.and_then(|()| open.contents.write(&self.world, write));
            open.has_failed = outcome.is_err();
            outcome
        })
        .await
    }

    async fn look_up(&self, question: Lookup<'_>, rows: WriteBatch) -> Result<LookupResult> {
        let table = match question {
            Lookup::Matches(binding) => &binding.table,
            Lookup::Predicate(binding, _) => {
                let found = rows_in_subset(&binding.table, &rows);
                let answer = |database: &mut TargetDatabase| {
                    self.declared(database, &binding.table).map(|_| found)
                };
                return self.call(answer).await;
            }
            Lookup::Formulas(_) => return Err(self.contract_violation("no rule has a formula")),
        };
        self.call(|database| {
            let contents = &mut self.declared(database, table)?.contents;
            let found = contents.destination(&self.world, table, destination_of(table))?;
            let found = current_rows(found).map_err(|problem| self.contract_violation(&problem))?;
            let mut reply = Vec::new();
            for (ordinal, cells) in rows.texts().enumerate() {
                let count = found.matches(table, &cells)?.len();
                if count > 0 {
                    reply.push((ordinal, vec![Some(count.to_string())]));
                }
            }
            Ok(reply)
        })
        .await
    }

    async fn commit(&self, id: CommitId, checkpoint: &Checkpoint) -> Result<()> {
        self.call(|database| {
            let open = self.transaction(database)?;
            if open.id != id {
                return Err(self.contract_violation("a commit has another id than its begin"));
            }
            database.commit(self.role, checkpoint);
            if self.role == Role::Publisher {
                self.world.record("the second connection commits");
                return self.answer(database, TargetFault::LostCommitAnswer);
            }
            self.world
                .record(&format!("commit through {}: {:?}", checkpoint.seq, checkpoint.tables));
            if let Err(violation) = check_commit(&self.source.lock(), database, checkpoint) {
                self.world.violate(violation);
            }
            self.answer(database, TargetFault::LostCommitAnswer)
        })
        .await
    }

    async fn rollback(&self) -> Result<()> {
        self.call(|database| {
            self.end_transaction(database);
            Ok(())
        })
        .await
    }
}

#[async_trait]
impl Target for TargetConnection {
    async fn connect_publisher(&self) -> Result<Self> {
        if self.world.one_in(10) {
            return Err(Error::transient("too many connections"));
        }
        Ok(Self::open_as(Role::Publisher, &self.database, &self.source))
    }

    async fn connect_load_writer(&self) -> Result<Self> {
        if self.world.one_in(10) {
            return Err(Error::transient("too many connections"));
        }
        Ok(Self { first_connection: self.id, ..Self::open(&self.database, &self.source) })
    }

    /// Without this, as after a kill, a transaction stays open until the next owner ends it.
    async fn close(&self) {
        let mut database = self.database.lock();
        database.connections.remove(&self.id);
        self.end_transaction(&mut database);
    }
}
