//! The simulated target's tables and checkpoint, and the faults that wait for an apply.

use std::collections::{BTreeMap, BTreeSet};

use piste_connector::{Action, Alteration, RowCounts, StoredCheckpoint, Write, WriteBatch};
use piste_model::{
    Checkpoint, Column, CommitId, DROPPED_INFIX, Destination, Error, ErrorScope, LogicalType,
    Result, TableDef, TableId, TableName,
};

use super::past::current_rows;
use super::table::TargetTable;
use crate::plan::ApplySetup;
use crate::rule::Rule;
use crate::setting::NewSetting;
use crate::source::{REFUSED_VALUE, Row, SCHEMA};
use crate::world::World;

/// In the message of every error that the run causes on purpose.
pub(crate) const INJECTED: &str = "injected";
/// The schema in the name of a scratch table's binding.
pub(super) const SCRATCH_SCHEMA: &str = "scratch";
/// More than the restarts and resumptions of one run explain.
const MAX_REFUSED_DROPS: usize = 60;

/// Each happens once, at the first call that it suits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TargetFault {
    /// A call gets no answer until the connection times out.
    Hang,
    /// A commit succeeds, and the connection breaks before the answer.
    LostCommitAnswer,
    /// A statement of DDL succeeds, and the connection breaks before the answer.
    LostDdlAnswer,
    RefusedWrite,
    RefusedDdl,
    /// A write or a statement of DDL gives up on another session's lock.
    Locked,
    /// The rows of a write are refused together, and no single one is to blame.
    RefusedOnce,
}

/// All that a transaction changes, and that a backup holds.
#[derive(Clone)]
pub(crate) struct Contents {
    pub(crate) tables: BTreeMap<TableName, TargetTable>,
    pub(crate) scratch: BTreeMap<TableId, TargetTable>,
    pub(crate) checkpoint: StoredCheckpoint,
    pub(super) publisher_checkpoint: StoredCheckpoint,
    pub(crate) exceptions: Vec<Row>,
}

/// Which of an apply's two connections. Each has its own checkpoint, and so one open transaction.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Role {
    Main,
    Publisher,
}

pub(super) struct OpenTransaction {
    pub(super) connection: u32,
    pub(super) id: CommitId,
    pub(super) declared: BTreeSet<TableId>,
    pub(super) contents: Contents,
    /// A statement has failed, so only a rollback may follow.
    pub(super) has_failed: bool,
    /// Present while it has trials that a savepoint can undo: its contents before them.
    pub(super) savepoint: Option<Contents>,
}

impl OpenTransaction {
    /// Its contents and those of its savepoint, which both see what another session commits.
    fn all_contents(&mut self) -> impl Iterator<Item = &mut Contents> {
        std::iter::once(&mut self.contents).chain(&mut self.savepoint)
    }
}

/// A transaction that has not passed the fence. Its rows are added to the tables when it does.
pub(super) struct EarlyTransaction {
    /// The first connection of the apply that it belongs to.
    pub(super) first_connection: u32,
    pub(super) writes: Vec<Write>,
}

pub(crate) struct TargetDatabase {
    pub(crate) world: World,
    pub(crate) committed: Contents,
    pub(super) open: BTreeMap<Role, OpenTransaction>,
    /// By their connections.
    pub(super) early: BTreeMap<u32, EarlyTransaction>,
    pub(super) connections: BTreeMap<u32, Role>,
    pub(super) last_connection: u32,
    pub(crate) faults: Vec<TargetFault>,
    /// Whether rows with [`REFUSED_VALUE`] are refused, and so is dropping a table or a column.
    pub(crate) has_constraint: bool,
    refused_drops: usize,
    /// Tables of which it has refused something, so that a policy may have left that out.
    pub(crate) refused_tables: BTreeSet<TableId>,
    pub(crate) refused_writes: usize,
    /// Whether the apply is set to go on without what is refused.
    pub(crate) may_skip: bool,
    /// The rule that its tables have gone through, on the capture or on the apply.
    pub(crate) rule: Rule,
    /// The setting that its apply has got in the middle of the run.
    pub(crate) new_setting: Option<NewSetting>,
    /// Whether its tables have only the rows of [`crate::subset`].
    pub(crate) has_subset: bool,
    pub(super) has_savepoints: bool,
}

impl TargetDatabase {
    pub(crate) fn new(world: World, setup: &ApplySetup) -> Self {
        let no_checkpoint = StoredCheckpoint { id: CommitId::default(), checkpoint: None };
        let committed = Contents {
            tables: BTreeMap::new(),
            scratch: BTreeMap::new(),
            checkpoint: no_checkpoint.clone(),
            publisher_checkpoint: no_checkpoint,
            exceptions: Vec::new(),
        };
        Self {
            world,
            committed,
            open: BTreeMap::new(),
            early: BTreeMap::new(),
            connections: BTreeMap::new(),
            last_connection: 0,
            faults: Vec::new(),
            has_constraint: false,
            refused_drops: 0,
            refused_tables: BTreeSet::new(),
            refused_writes: 0,
            may_skip: setup.may_skip(),
            rule: setup.rule,
            new_setting: None,
            has_subset: setup.has_subset(),
            has_savepoints: setup.has_savepoints,
        }
    }

    /// Creates a table that is not piste's.
    pub(crate) fn create_foreign(&mut self, name: &str) {
        let name = self.rule.table_name(&TableName::new(SCHEMA, name));
        let columns = vec![Column::new(0, "note", LogicalType::TEXT, "text", true)];
        let table = TableDef::new(0, name.clone(), columns, Vec::new());
        self.committed.tables.insert(name, TargetTable::new(&table, None));
    }

    pub(crate) fn take_setting(&mut self, setting: Option<NewSetting>) {
        self.new_setting = setting;
        // A table that was created just before the restart passes for the operator's own. It lacks
        // the new column, so the operator is told to mend it, and here drops it at once.
        if setting == Some(NewSetting::Constant) {
            let is_unnoted = |table: &TargetTable| {
                table.owner.is_some() && !table.is_in_checkpoint && table.rows.is_empty()
            };
            let open = self.open.values_mut().flat_map(OpenTransaction::all_contents);
            for contents in open.chain([&mut self.committed]) {
                contents.tables.retain(|_, table| !is_unnoted(table));
            }
        }
    }

    pub(crate) fn break_connections(&mut self) {
        self.connections.clear();
        self.open.clear();
        self.early.clear();
    }

    /// Makes a transaction's work visible, also to the other open transaction.
    pub(super) fn commit(&mut self, role: Role, checkpoint: &Checkpoint) {
        let Some(mut open) = self.open.remove(&role) else { return };
        let stored = StoredCheckpoint { id: open.id, checkpoint: Some(checkpoint.clone()) };
        match role {
            Role::Main => {
                open.contents.checkpoint = stored;
                self.committed = open.contents;
            }
            Role::Publisher => {
                let main = self.open.values_mut().flat_map(OpenTransaction::all_contents);
                for contents in main.chain([&mut self.committed]) {
                    contents.take_tables(&open.contents, &open.declared);
                    contents.publisher_checkpoint = stored.clone();
                }
            }
        }
    }

    /// Fails the run if the second connection is publishing this table.
    pub(super) fn check_not_publishing(&self, table: &TableDef) {
        if self.open.get(&Role::Publisher).is_some_and(|open| open.declared.contains(&table.id)) {
            self.world.violate(format!("{} is changed while it is being published", table.name));
        }
    }

    /// Fails the run if a later batch of this apply has added rows to the table. A real database
    /// would have this statement miss those, or wait for them.
    pub(super) fn check_no_early_rows(&self, first_connection: u32, table: &TableDef) {
        let own = self.early.values().filter(|early| early.first_connection == first_connection);
        if own.flat_map(|early| &early.writes).any(|write| write.binding.table.id == table.id) {
            self.world.violate(format!("{} is changed after a later batch's rows", table.name));
        }
    }

    /// True if the fault was waiting, and so happens now.
    pub(super) fn take_fault(&mut self, fault: TargetFault) -> bool {
        let Some(index) = self.faults.iter().position(|&waiting| waiting == fault) else {
            return false;
        };
        self.faults.remove(index);
        self.world.record_fault(&format!("{fault:?}"));
        true
    }

    pub(super) fn check_lock(&mut self) -> Result<()> {
        if self.take_fault(TargetFault::Locked) {
            return Err(Error::transient(format!("{INJECTED}: the table is locked"))
                .within(ErrorScope::Lock));
        }
        Ok(())
    }

    pub(super) fn check_ddl(&mut self, table: &TableDef, alteration: &Alteration) -> Result<()> {
        if self.has_constraint && matches!(alteration, Alteration::Drop | Alteration::DropColumn(_))
        {
            self.world.record_fault("a drop is refused");
            self.refused_drops += 1;
            if self.refused_drops > MAX_REFUSED_DROPS {
                self.world.violate("a refused drop is tried again and again".into());
            }
        } else if !self.take_fault(TargetFault::RefusedDdl) {
            return Ok(());
        }
        self.refused_tables.insert(table.id);
        Err(Error::data(format!("{INJECTED}: the DDL is refused")).within(ErrorScope::Table))
    }

    pub(super) fn check_write(&mut self, write: &Write) -> Result<()> {
        let table = write.binding.table.id;
        self.check_lock()?;
        if self.take_fault(TargetFault::RefusedWrite) {
            self.refused_tables.insert(table);
            self.refused_writes += 1;
            return Err(
                Error::data(format!("{INJECTED}: the write is refused")).within(ErrorScope::Table)
            );
        }
        let (Action::Append(_, rows) | Action::Change(rows)) = &write.action else { return Ok(()) };
        // With one row, that one would be to blame.
        if rows.texts().count() > 1
            && !self.has_constraint
            && self.take_fault(TargetFault::RefusedOnce)
        {
            return Err(
                Error::data(format!("{INJECTED}: some row is refused")).within(ErrorScope::Row)
            );
        }
        let is_refused = |cell: &Option<String>| cell.as_deref() == Some(REFUSED_VALUE);
        if self.has_constraint && rows.texts().any(|row| row.iter().any(is_refused)) {
            self.refused_tables.insert(table);
            self.world.record_fault("a row is refused");
            return Err(
                Error::data(format!("{INJECTED}: the row is refused")).within(ErrorScope::Row)
            );
        }
        Ok(())
    }
}

/// Whether a binding with this definition is that of a table or of its scratch table.
pub(super) fn destination_of(table: &TableDef) -> Destination {
    if table.name.schema == SCRATCH_SCHEMA { Destination::Scratch } else { Destination::Table }
}

impl Contents {
    pub(super) fn checkpoint_of(&self, role: Role) -> &StoredCheckpoint {
        match role {
            Role::Main => &self.checkpoint,
            Role::Publisher => &self.publisher_checkpoint,
        }
    }

    /// Copies these tables and their scratch tables from other contents.
    fn take_tables(&mut self, other: &Self, ids: &BTreeSet<TableId>) {
        for (name, table) in &other.tables {
            if table.owner.is_some_and(|id| ids.contains(&id)) {
                self.tables.insert(name.clone(), table.clone());
            }
        }
        self.scratch.retain(|id, _| !ids.contains(id));
    }

    /// The table of the definition's name. It fails the run if that table is another's.
    pub(super) fn own_table(
        &mut self,
        world: &World,
        table: &TableDef,
    ) -> Result<&mut TargetTable> {
        let name = &table.name;
        let found = self.tables.get_mut(name);
        let found = found.ok_or_else(|| {
            Error::data(format!("{name} does not exist")).within(ErrorScope::Table)
        })?;
        // A table that was kept after its drop goes on with the next one of its name.
        let is_empty = || current_rows(found).is_ok_and(|current| current.rows.is_empty());
        if found.mode.keeps_past() && found.owner < Some(table.id) && is_empty() {
            found.owner = Some(table.id);
            found.is_in_checkpoint = false;
        }
        if found.owner != Some(table.id) {
            let owner =
                found.owner.map_or("not piste's".into(), |id| format!("that of table {id}"));
            world.violate(format!("{name} is changed for table {}, and is {owner}", table.id));
        }
        Ok(found)
    }

    pub(super) fn alter(
        &mut self,
        world: &World,
        table: &TableDef,
        alteration: &Alteration,
    ) -> Result<()> {
        if let Alteration::Rename(name) = alteration
            && name.table.contains(DROPPED_INFIX)
            && self.tables.get(&table.name).is_some_and(|found| found.owner != Some(table.id))
            && let Some(kept) = self.tables.remove(&table.name)
        {
            if !current_rows(&kept).is_ok_and(|current| current.rows.is_empty()) {
                world.violate(format!("{} is moved aside, and has current rows", table.name));
            }
            self.tables.insert(name.clone(), kept);
            return Ok(());
        }
        let found = self.own_table(world, table)?;
        match alteration {
            Alteration::Drop => _ = self.tables.remove(&table.name),
            Alteration::Rename(name) => {
                let moved = found.clone();
                if self.tables.contains_key(name) {
                    return Err(
                        Error::data(format!("{name} already exists")).within(ErrorScope::Table)
                    );
                }
                self.tables.remove(&table.name);
                self.tables.insert(name.clone(), moved);
            }
            other => found.alter(table, other)?,
        }
        Ok(())
    }

    pub(super) fn destination(
        &mut self,
        world: &World,
        table: &TableDef,
        destination: Destination,
    ) -> Result<&mut TargetTable> {
        let found = match destination {
            Destination::Table => self.own_table(world, table)?,
            Destination::Scratch => self.scratch.get_mut(&table.id).ok_or_else(|| {
                Error::data("the scratch table does not exist").within(ErrorScope::Table)
            })?,
        };
        found.bind(table)?;
        Ok(found)
    }

    pub(super) fn write(&mut self, world: &World, write: &Write) -> Result<RowCounts> {
        let table = write.binding.table.as_ref();
        let texts = |rows: &WriteBatch| rows.texts().collect::<Vec<_>>();
        let mut counts = RowCounts::default();
        match &write.action {
            Action::Empty(destination) => {
                self.destination(world, table, *destination)?.rows.clear()
            }
            Action::Append(destination, rows) => {
                let found = self.destination(world, table, *destination)?;
                for row in texts(rows) {
                    found.insert(table, &row)?;
                    counts.written += 1;
                }
            }
            Action::Publish(option) => {
                let scratch = self.destination(world, table, Destination::Scratch)?;
                let rows = std::mem::take(&mut scratch.rows);
                let found = self.destination(world, table, Destination::Table)?;
                if option.replaces_rows() && !table.is_staging() {
                    found.rows.clear();
                }
                for row in rows {
                    if table.is_staging() {
                        found.insert(table, &row)?;
                    } else {
                        found.upsert(table, &row)?;
                    }
                }
            }
            Action::RetireAll(stamps) => {
                self.destination(world, table, Destination::Table)?.retire_unless(
                    table,
                    stamps,
                    |_| false,
                )?;
            }
            Action::Reconcile(option, stamps) => {
                let scratch = self.destination(world, table, Destination::Scratch)?;
                let rows = std::mem::take(&mut scratch.rows);
                self.destination(world, table, Destination::Table)?
                    .reconcile(table, rows, *option, stamps)?;
            }
            Action::Change(rows) => {
                let found = self.destination(world, table, destination_of(table))?;
                counts = found.change(table, &texts(rows))?;
            }
            Action::DropKey => self.own_table(world, table)?.alter(table, &Alteration::DropKey)?,
            Action::BuildKey => self.own_table(world, table)?.alter(table, &Alteration::AddKey)?,
            Action::FlagCurrent => {
                world.violate("current rows are flagged, though no table has that column".into())
            }
            Action::Fill(..) => {
                world.violate("a column is filled, though no table is shared".into())
            }
        }
        Ok(counts)
    }
}
