//! The apply's connection: runs its transactions, scripts and DDL.

use std::collections::HashSet;

use piste_connector::{CheckpointRow, RowCounts};
use piste_model::{Error, ErrorClass, ErrorScope, Origin, Result};

use super::script::{CountKind, Script, WorkTable};
use crate::client::{Cells, Client};
use crate::source::MESSAGES;
use crate::sql;

/// The name of a setting that does not exist. Reading it is how plain SQL can raise an error that
/// nothing else would.
const CHECKPOINT_MOVED: &str = "piste_checkpoint_has_moved";
const UNDEFINED_OBJECT: &str = "42704";
const UNDO_TRIALS: &str = "ROLLBACK TO piste_trials";
const RELEASE_SAVEPOINT: &str = "RELEASE piste_trials";

/// How far the open transaction has come with trial writes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trials {
    NoneYet,
    /// The savepoint is set, and nothing has run since.
    AtSavepoint,
    LastPassed,
    LastFailed,
}

/// A connection that remembers which work tables it has.
pub(super) struct TargetSession {
    pub(super) client: Client,
    /// Tells a capture of this database who has made a transaction. It sends a message and not a
    /// row, so it works for a transaction of DDL as well as for one of changes.
    origin_sql: String,
    /// The names of the work tables that exist.
    work_tables: HashSet<String>,
    trials: Trials,
    /// The name of the work table that is empty at the trials' savepoint.
    trial_work_table: Option<String>,
}

/// What a script has given.
#[derive(Default)]
pub(super) struct ScriptResult {
    pub(super) counts: RowCounts,
    /// The rows that its queries returned.
    pub(super) rows: Vec<Cells>,
}

impl TargetSession {
    pub(super) fn new(client: Client, origin: &Origin) -> Self {
        let message = sql::literal(&serde_json::json!({ "origin": origin }).to_string());
        let origin_sql =
            format!("SELECT pg_logical_emit_message(true, '{MESSAGES}', {message}::text)");
        Self {
            client,
            origin_sql,
            work_tables: HashSet::new(),
            trials: Trials::NoneYet,
            trial_work_table: None,
        }
    }

    /// Runs statements of DDL as one transaction.
    pub(super) async fn run_ddl(&mut self, statements: &str) -> Result<()> {
        self.client.run(&format!("{}; {statements}", self.origin_sql)).await
    }

    /// Opens a transaction.
    pub(super) async fn begin(&mut self) -> Result<()> {
        self.trials = Trials::NoneYet;
        self.client.run(&self.begin_sql()).await
    }

    /// Opens a transaction and runs an update in it, in one round trip. Returns the update's row
    /// count.
    pub(super) async fn begin_with(&mut self, update: &str) -> Result<usize> {
        self.trials = Trials::NoneYet;
        self.update(&format!("{}; {update}", self.begin_sql())).await
    }

    fn begin_sql(&self) -> String {
        format!("BEGIN ISOLATION LEVEL READ COMMITTED; {}", self.origin_sql)
    }

    /// Runs statements, and returns the row count of the last.
    pub(super) async fn update(&mut self, sql: &str) -> Result<usize> {
        let outcomes = self.client.run_with(sql, None).await?;
        Ok(outcomes.last().map_or(0, |outcome| outcome.count))
    }

    /// Runs the checkpoint's update and commits, in one round trip. If the update finds no row, it
    /// fails as transient and does not commit.
    pub(super) async fn commit_with(&mut self, update: &str) -> Result<()> {
        // The row count would arrive only after the COMMIT, so the server has to check it. An error
        // skips the rest of the round trip.
        let sql = format!(
            "WITH updated AS ({update} RETURNING 1) \
             SELECT current_setting('{CHECKPOINT_MOVED}') WHERE NOT EXISTS (SELECT FROM updated); \
             COMMIT"
        );
        match self.end_transaction(&sql).await {
            Err(error) if is_checkpoint_moved(&error) => Err(CheckpointRow::moved_error()),
            // Deferred triggers run only now.
            Err(error) if error.class == ErrorClass::Data => Err(error.within(ErrorScope::Commit)),
            outcome => outcome,
        }
    }

    /// Runs statements whose last ends the transaction.
    async fn end_transaction(&mut self, sql: &str) -> Result<()> {
        if self.client.is_pooled() {
            self.work_tables.clear();
        }
        self.client.run(sql).await
    }

    pub(super) async fn rollback(&mut self) -> Result<()> {
        // The work tables that the transaction has created go with it.
        self.work_tables.clear();
        self.client.run("ROLLBACK").await
    }

    /// Runs a script within a savepoint, so that a failure does not end the transaction. The next
    /// trial's first round trip undoes what has failed.
    pub(super) async fn run_trial(&mut self, script: &Script) -> Result<()> {
        let work_table = script.work_table.as_ref();
        let has_new_work_table =
            work_table.is_some_and(|table| self.trial_work_table.as_ref() != Some(&table.name));
        if self.trials == Trials::NoneYet || has_new_work_table {
            self.set_savepoint(work_table).await?;
        }
        let first = match self.trials {
            Trials::NoneYet | Trials::AtSavepoint => None,
            Trials::LastPassed => work_table.map(WorkTable::truncate_sql),
            // That empties the work table too.
            Trials::LastFailed => Some(UNDO_TRIALS.to_owned()),
        };
        let outcome = self.run_script_after(Vec::from_iter(first), script).await;
        self.trials = if outcome.is_ok() { Trials::LastPassed } else { Trials::LastFailed };
        outcome.map(drop)
    }

    /// Undoes the trials so far, and sets a savepoint at which the work table is there and empty. No
    /// row goes with it, since a server that cannot decode a request runs none of its statements.
    async fn set_savepoint(&mut self, work_table: Option<&WorkTable>) -> Result<()> {
        let mut statements = Vec::new();
        if self.trials != Trials::NoneYet {
            statements.extend([UNDO_TRIALS, RELEASE_SAVEPOINT].map(str::to_owned));
        }
        statements.extend(self.work_table_statements(work_table));
        statements.push("SAVEPOINT piste_trials".to_owned());
        self.client.run(&statements.join("; ")).await?;
        self.trials = Trials::AtSavepoint;
        self.trial_work_table = work_table.map(|table| table.name.clone());
        Ok(())
    }

    /// Undoes the trials so far, and ends their savepoint.
    pub(super) async fn undo_trials(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.trials, Trials::NoneYet) == Trials::NoneYet {
            return Ok(());
        }
        self.client.run(&format!("{UNDO_TRIALS}; {RELEASE_SAVEPOINT}")).await
    }

    /// Runs a script. Its first round trip also gets its work table ready.
    pub(super) async fn run_script(&mut self, script: &Script) -> Result<ScriptResult> {
        let first = self.work_table_statements(script.work_table.as_ref());
        self.run_script_after(first, script).await
    }

    /// Runs a script's own statements, after those that come `first`.
    async fn run_script_after(
        &mut self,
        first: Vec<String>,
        script: &Script,
    ) -> Result<ScriptResult> {
        let mut leading: Vec<_> = first.iter().map(String::as_str).collect();
        let mut result = ScriptResult::default();
        for round_trip in &script.round_trips {
            let mut statements = std::mem::take(&mut leading);
            let added_statements = statements.len();
            statements.extend(round_trip.statements.iter().map(|statement| statement.sql.as_str()));
            let copy_input = round_trip.copy_input.as_ref();
            let outcomes = self.client.run_with(&statements.join("; "), copy_input).await?;

            let outcomes = outcomes.into_iter().skip(added_statements);
            for (statement, outcome) in round_trip.statements.iter().zip(outcomes) {
                match statement.count_kind {
                    CountKind::Ignored => {}
                    CountKind::Written => result.counts.written += outcome.count,
                    CountKind::Deleted => result.counts.deleted += outcome.count,
                    CountKind::PreImageKeys => result.counts.pre_images_found = Some(outcome.count),
                }
                result.rows.extend(outcome.rows);
            }
        }
        Ok(result)
    }

    /// Runs a script that changes no table, within a transaction or outside one.
    pub(super) async fn run_lookup(&mut self, script: &Script) -> Result<ScriptResult> {
        // Behind a pooler, only a transaction keeps its round trips in one session.
        let needs_transaction = self.client.is_pooled() && !self.client.is_in_transaction();
        if !needs_transaction {
            return self.run_script(script).await;
        }
        self.client.run("BEGIN").await?;
        let result = self.run_script(script).await;
        self.end_transaction("ROLLBACK").await?;
        result
    }

    /// The statements after which a work table is there and empty. From now on it counts as existing.
    fn work_table_statements(&mut self, work_table: Option<&WorkTable>) -> Vec<String> {
        let Some(work_table) = work_table else { return Vec::new() };
        let is_new = self.work_tables.insert(work_table.name.clone());
        if !is_new {
            return vec![work_table.truncate_sql()];
        }
        // Behind a pooler, a temporary table would be left to another client.
        let lifetime = if self.client.is_pooled() { " ON COMMIT DROP" } else { "" };
        vec![format!("{}{lifetime}", work_table.create_sql), work_table.truncate_sql()]
    }
}

fn is_checkpoint_moved(error: &Error) -> bool {
    error.has_code(UNDEFINED_OBJECT) && error.to_string().contains(CHECKPOINT_MOVED)
}
