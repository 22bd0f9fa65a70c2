//! An apply's connection to the simulated target.

mod transaction;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use arrow_array::ArrayRef;
use async_trait::async_trait;
use piste_connector::{
    Alteration, CheckpointStore, ExistingTable, IfExists, NativeDdl, SchemaEditor,
    StoredCheckpoint, TableBinding, Target, TargetColumn, TargetDialect, ValueCheck, Whose, Write,
    WritePreparer, exceptions_table,
};
use piste_model::{
    Column, CommitId, Error, LogicalType, Result, TableDef, TableId, TableName, WriteMode,
};
use tokio::sync::RwLock;

use super::database::{Role, SCRATCH_SCHEMA, TargetDatabase, TargetFault};
use super::table::TargetTable;
use crate::source::SourceDatabase;
use crate::world::{Shared, World};

const HANG: Duration = Duration::from_secs(20);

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
