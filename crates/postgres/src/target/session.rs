//! The apply's connection: runs its transactions, scripts and DDL.

use std::collections::HashSet;

use piste_connector::{CheckpointRow, RowCounts};
use piste_model::{Error, Origin, Result};

use super::script::{CountKind, Script, WorkTable};
use crate::client::{Cells, Client};
use crate::source::MESSAGES;
use crate::sql;

/// The name of a setting that does not exist. Reading it is how plain SQL can raise an error that
/// nothing else would.
const CHECKPOINT_MOVED: &str = "piste_checkpoint_has_moved";
const UNDEFINED_OBJECT: &str = "42704";

/// How far the open transaction has come with trial writes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Trials {
    NoneYet,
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
    /// Those of the work tables that outlast a failed trial.
    work_tables_before_trials: HashSet<String>,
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
            work_tables_before_trials: HashSet::new(),
        }
    }

    /// Runs statements of DDL as one transaction.
    pub(super) async fn run_ddl(&mut self, statements: &str) -> Result<()> {
        self.client.run(&format!("{}; {statements}", self.origin_sql)).await
    }

    /// Opens a transaction and runs an update in it, in one round trip. Returns the update's row
    /// count.
    pub(super) async fn begin_with(&mut self, update: &str) -> Result<usize> {
        self.trials = Trials::NoneYet;
        let sql = format!("BEGIN ISOLATION LEVEL READ COMMITTED; {}; {update}", self.origin_sql);
        let outcomes = self.client.run_with(&sql, None).await?;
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
        if self.trials == Trials::NoneYet {
            self.start_trials(script).await?;
        }
        let undo = (self.trials == Trials::LastFailed).then_some("ROLLBACK TO piste_trials");
        let outcome = self.run_script_after(undo, script).await;
        self.trials = Trials::LastPassed;
        if outcome.is_err() {
            self.trials = Trials::LastFailed;
            self.work_tables.clone_from(&self.work_tables_before_trials);
        }
        outcome.map(drop)
    }

    /// Sets the savepoint, after the first trial's work table so that a failure leaves that. No row
    /// goes with it, since a server that cannot decode a request runs none of its statements.
    async fn start_trials(&mut self, first: &Script) -> Result<()> {
        let create_sql = first.work_table.as_ref().and_then(|table| self.create_once_sql(table));
        self.work_tables_before_trials.clone_from(&self.work_tables);
        let mut statements = Vec::from_iter(create_sql.as_deref());
        statements.push("SAVEPOINT piste_trials");
        self.client.run(&statements.join("; ")).await
    }

    /// Runs a script. If its work table is missing, the first round trip creates that too.
    pub(super) async fn run_script(&mut self, script: &Script) -> Result<ScriptResult> {
        self.run_script_after(None, script).await
    }

    /// As [`Self::run_script`], with a statement that comes `first`.
    async fn run_script_after(
        &mut self,
        first: Option<&str>,
        script: &Script,
    ) -> Result<ScriptResult> {
        let create_sql = script.work_table.as_ref().and_then(|table| self.create_once_sql(table));
        let mut leading: Vec<_> = first.into_iter().chain(create_sql.as_deref()).collect();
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

    /// The statement that creates a work table, unless it exists. From now on it counts as
    /// existing.
    fn create_once_sql(&mut self, work_table: &WorkTable) -> Option<String> {
        let is_new = self.work_tables.insert(work_table.name.clone());
        if !is_new {
            return None;
        }
        // Behind a pooler, a temporary table would be left to another client.
        let lifetime = if self.client.is_pooled() { " ON COMMIT DROP" } else { "" };
        Some(format!("{}{lifetime}", work_table.create_sql))
    }
}

fn is_checkpoint_moved(error: &Error) -> bool {
    error.has_code(UNDEFINED_OBJECT) && error.to_string().contains(CHECKPOINT_MOVED)
}
