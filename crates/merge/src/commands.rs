//! Runs one command of `piste-merge`: takes the lock, logs in if need be, and words the result.

use piste_home::Home;
use piste_model::{Error, Result};
use piste_ops::output::{block_on, table};
use serde_json::{Value, json};

use crate::connection::MergeConnection;
use crate::input::read_json_argument;
use crate::locked_registry::{LockedRegistry, RunMode};
use crate::manager::{Manager, Outcome};
use crate::names::SchemaName;
use crate::settings::SettingsScope;
use crate::settings::overwrite::OmittedSettings;
use crate::statistics::{self, MergeStatistics};

/// Whether the user has confirmed a command that destroys data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirmation {
    Given,
    Missing,
}

/// The commands of one merge process. Each blocks until it is done.
pub struct Commands {
    home: Home,
    id: u32,
    mode: RunMode,
}

impl Commands {
    pub fn new(home: Home, id: u32, mode: RunMode) -> Self {
        Self { home, id, mode }
    }

    pub fn get_settings(&self, scope: &SettingsScope) -> Result<CommandOutput> {
        let settings = self.lock_registry()?.settings(scope)?;
        Ok(CommandOutput::settings(settings))
    }

    /// Overwrites some settings and keeps the rest. `argument` is inline JSON, a path or `-`.
    pub fn update_settings(&self, scope: &SettingsScope, argument: &str) -> Result<CommandOutput> {
        self.change_settings(scope, argument, OmittedSettings::Keep)
    }

    /// As [`Self::update_settings`], but the settings that are not given take their defaults.
    pub fn set_settings(&self, scope: &SettingsScope, argument: &str) -> Result<CommandOutput> {
        self.change_settings(scope, argument, OmittedSettings::ResetToDefault)
    }

    fn change_settings(
        &self,
        scope: &SettingsScope,
        argument: &str,
        omitted: OmittedSettings,
    ) -> Result<CommandOutput> {
        let Value::Object(given) = read_json_argument(argument)? else {
            return Err(Error::usage("the settings must be a JSON object"));
        };
        let mut registry = self.lock_registry()?;
        registry.change_settings(scope, &given, omitted)?;
        registry.save()?;
        Ok(CommandOutput::settings(registry.settings(scope)?))
    }

    /// Does the housekeeping now. If it is suspended, only says so, without logging in.
    pub fn housekeeping(&self) -> Result<CommandOutput> {
        let is_suspended = self.lock_registry()?.housekeeping_suspended;
        if is_suspended {
            return Ok(CommandOutput::housekeeping_state(is_suspended));
        }
        self.with_manager(async |manager| manager.housekeeping().await)
    }

    pub fn suspend_housekeeping(&self) -> Result<CommandOutput> {
        self.set_housekeeping_suspended(true)
    }

    pub fn resume_housekeeping(&self) -> Result<CommandOutput> {
        self.set_housekeeping_suspended(false)
    }

    fn set_housekeeping_suspended(&self, is_suspended: bool) -> Result<CommandOutput> {
        let mut registry = self.lock_registry()?;
        registry.housekeeping_suspended = is_suspended;
        registry.save()?;
        Ok(CommandOutput::housekeeping_state(is_suspended))
    }

    /// Drops a database with everything in it. Only a dry run needs no confirmation.
    pub fn delete_database(
        &self,
        database: &str,
        confirmation: Confirmation,
    ) -> Result<CommandOutput> {
        if confirmation == Confirmation::Missing && self.mode == RunMode::Live {
            return Err(Error::usage(format!(
                "delete-db drops {database} with everything in it, also what piste does not \
                 manage. Confirm with --yes"
            )));
        }
        self.with_manager(async |manager| manager.delete_database(database).await)
    }

    /// Reads the latest merges: of all sources, of one, or of some of its tables.
    pub fn statistics(
        &self,
        source: Option<&SchemaName>,
        tables: &[String],
        limit: usize,
    ) -> Result<CommandOutput> {
        self.with_connection(async |connection| {
            let table = connection.statistics_table();
            let merges =
                statistics::read(&connection.session, &table, source, tables, limit).await?;
            Ok(CommandOutput::statistics(&merges))
        })
    }

    /// Runs a command that changes something in Snowflake. In a dry run the output is the SQL that
    /// it would have run.
    pub fn with_manager(
        &self,
        command: impl AsyncFnOnce(&mut Manager<'_>) -> Result<Outcome>,
    ) -> Result<CommandOutput> {
        self.with_connection(async |connection| {
            let mut manager = Manager::new(connection, self.lock_registry()?);
            let outcome = command(&mut manager).await?;
            Ok(match connection.session.skipped_statements().await {
                Some(statements) => CommandOutput::dry_run(&statements),
                None => CommandOutput::outcome(&outcome),
            })
        })
    }

    /// Logs in, does the work, and logs out even if that has failed.
    fn with_connection(
        &self,
        work: impl AsyncFnOnce(&MergeConnection) -> Result<CommandOutput>,
    ) -> Result<CommandOutput> {
        block_on(async {
            let connection = MergeConnection::open(&self.home, self.id, self.mode).await?;
            let output = work(&connection).await;
            connection.close().await;
            output
        })
    }

    fn lock_registry(&self) -> Result<LockedRegistry> {
        LockedRegistry::open(&self.home, self.id, self.mode)
    }
}

/// A command's result in the two forms in which it can be printed.
pub struct CommandOutput {
    pub json: Value,
    pub text: String,
}

impl CommandOutput {
    /// The text is JSON too, so that it can be edited and set again.
    fn settings(settings: Value) -> Self {
        Self { text: format!("{settings:#}"), json: settings }
    }

    fn housekeeping_state(is_suspended: bool) -> Self {
        let text =
            if is_suspended { "Housekeeping is suspended" } else { "Housekeeping runs daily" };
        Self { json: json!({ "housekeeping_suspended": is_suspended }), text: text.to_owned() }
    }

    fn outcome(Outcome { verb, objects }: &Outcome) -> Self {
        let text = if objects.is_empty() {
            "Nothing was left to do".to_owned()
        } else {
            format!("{verb} {}", objects.join(", "))
        };
        Self { json: json!({ "objects": objects }), text }
    }

    fn dry_run(statements: &[String]) -> Self {
        let lines: Vec<_> = statements.iter().map(|sql| format!("{sql};")).collect();
        Self { json: json!({ "sql": statements }), text: lines.join("\n") }
    }

    fn statistics(merges: &[MergeStatistics]) -> Self {
        let header = [
            "TABLE",
            "STARTED (UTC)",
            "TRIGGER",
            "MS",
            "INSERTED",
            "UPDATED",
            "DELETED",
            "REJECTED",
        ];
        let rows = merges.iter().map(|merge| {
            [
                merge.table.clone(),
                merge.started_at.clone(),
                merge.trigger.clone(),
                merge.duration_ms.to_string(),
                merge.inserted.to_string(),
                merge.updated.to_string(),
                merge.deleted.to_string(),
                merge.rejected.to_string(),
            ]
        });
        Self { json: json!({ "merges": merges }), text: table(header, rows) }
    }
}
