//! The transactions of a connection to the simulated target.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use piste_connector::{
    Action, Lookup, LookupResult, RowCounts, Transactional, Write, WriteBatch, exceptions_table,
};
use piste_model::{Checkpoint, CommitId, Error, Result, TableDef, TableId};

use super::TargetConnection;
use crate::checker::check_commit;
use crate::subset::rows_in_subset;
use crate::target::database::{
    EarlyTransaction, OpenTransaction, Role, TargetDatabase, TargetFault, destination_of,
};
use crate::target::past::current_rows;

/// The longest that the second connection takes for one table.
const MAX_PUBLISHING_MILLIS: u64 = 1500;

impl TargetConnection {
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

    pub(super) fn end_transaction(&self, database: &mut TargetDatabase) {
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
            savepoint: None,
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

    /// The open transaction, for anything but a trial.
    fn transaction<'a>(&self, database: &'a mut TargetDatabase) -> Result<&'a mut OpenTransaction> {
        let open = self.transaction_for_trial(database)?;
        if open.savepoint.is_some() {
            return Err(self.contract_violation("a statement follows trials that are not undone"));
        }
        Ok(open)
    }

    fn transaction_for_trial<'a>(
        &self,
        database: &'a mut TargetDatabase,
    ) -> Result<&'a mut OpenTransaction> {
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
}

#[async_trait]
impl Transactional for TargetConnection {
    fn has_savepoints(&self) -> bool {
        self.database.lock().has_savepoints
    }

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

    async fn write_trial(&self, write: &Write) -> Result<()> {
        if !self.has_savepoints() {
            return self.write(write).await.map(drop);
        }
        self.call(|database| {
            let allowed = database.check_write(write);
            let open = self.transaction_for_trial(database)?;
            let savepoint = open.savepoint.get_or_insert_with(|| open.contents.clone());
            let outcome = allowed.and_then(|()| open.contents.write(&self.world, write));
            if outcome.is_err() {
                open.contents = savepoint.clone();
            }
            outcome.map(drop)
        })
        .await
    }

    async fn undo_trials(&self) -> Result<()> {
        if !self.has_savepoints() {
            return Err(self.contract_violation("trials are undone without a savepoint"));
        }
        self.call(|database| {
            let open = self.transaction_for_trial(database)?;
            if let Some(savepoint) = open.savepoint.take() {
                self.world.record("trials are undone in place");
                open.contents = savepoint;
            }
            Ok(())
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
