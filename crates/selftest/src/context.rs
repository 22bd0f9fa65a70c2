//! What all the steps of one run share: the connection, the scratch names, and the signals.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use piste_databases::{Database, Role};
use piste_home::{Connection, SNOWFLAKE};
use piste_model::{Error, Result, TableName};
use piste_ops::Signals;
use tempfile::TempDir;
use uuid::Uuid;

use crate::SelfTest;
use crate::processes::Processes;

/// Starts the name of every scratch schema.
pub(crate) const SCHEMA_PREFIX: &str = "piste_selftest_";
/// The longest wait for one step, such as one run of a worker.
pub(crate) const STEP_TIMEOUT: Duration = Duration::from_secs(300);
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// One run of the self-test.
pub(crate) struct Context {
    pub(crate) role: Role,
    pub(crate) connection: Connection,
    /// The connection as the user has typed it.
    pub(crate) parameters: Vec<(String, String)>,
    /// As in [`SelfTest::second_role`].
    pub(crate) second_role: Option<String>,
    /// Random digits in every name on the server, so that none is that of anything else.
    pub(crate) run_id: String,
    /// Holds the temporary homes. Only this user may enter it.
    pub(crate) folder: TempDir,
    pub(crate) processes: Arc<Processes>,
    signals: Signals,
}

/// The error of every step once a signal has come.
pub(crate) fn interrupted() -> Error {
    Error::transient("the self-test was stopped by a signal")
}

impl Context {
    /// From now on a signal no longer ends the process, so that it can clean up. Only a SIGINT after
    /// another signal does.
    pub(crate) fn new(test: SelfTest) -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("piste-selftest-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()
            .map_err(|cause| Error::file("create a folder in", &std::env::temp_dir(), &cause))?;
        let (random, ..) = Uuid::new_v4().as_fields();
        let run_id = format!("{random:08x}");
        let processes = Arc::new(Processes::default());
        let abort = {
            let processes = processes.clone();
            let schemas = scratch_schemas(&test.connection, &run_id);
            let folder = folder.path().to_owned();
            move || processes.abort(&schemas, &folder)
        };
        Ok(Self {
            role: test.role,
            connection: test.connection,
            parameters: test.parameters,
            second_role: test.second_role,
            run_id,
            folder,
            processes,
            signals: Signals::catch_for_cleanup(abort)?,
        })
    }

    pub(crate) fn database(&self) -> Result<Database<'_>> {
        Database::of(&self.connection)
    }

    pub(crate) fn dbtype(&self) -> &'static str {
        if let Connection::Host { dbtype, .. } = self.connection { dbtype } else { SNOWFLAKE }
    }

    /// The schema of the scratch tables.
    pub(crate) fn schema(&self) -> String {
        main_schema(&self.run_id)
    }

    /// The schema that the merge controller looks after. Only Snowflake gets one.
    pub(crate) fn staging_schema(&self) -> String {
        staging_schema(&self.run_id)
    }

    /// Every schema that this run creates.
    pub(crate) fn schemas(&self) -> Vec<String> {
        scratch_schemas(&self.connection, &self.run_id)
    }

    /// The name of a scratch table, as it is written in SQL.
    pub(crate) fn quoted_table(&self, table: &str) -> Result<String> {
        Ok(self.database()?.quote_table(&TableName::new(self.schema(), table)))
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.signals.came_within(Duration::ZERO)
    }

    /// Runs `work` to its end, unless a signal comes first or it takes too long.
    pub(crate) fn block_on<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let limited = async { tokio::time::timeout(STEP_TIMEOUT, work).await };
        let outcome = self.signals.unless_caught(limited).ok_or_else(interrupted)?;
        outcome.map_err(|_| timed_out("the server's answer"))?
    }

    /// Calls `condition` until it is true, unless a signal comes first or it takes too long.
    pub(crate) fn wait_for(
        &self,
        what: &str,
        mut condition: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let deadline = Instant::now() + STEP_TIMEOUT;
        while !condition()? {
            if Instant::now() > deadline {
                return Err(timed_out(what));
            }
            if self.signals.came_within(POLL_INTERVAL) {
                return Err(interrupted());
            }
        }
        Ok(())
    }
}

fn main_schema(run_id: &str) -> String {
    format!("{SCHEMA_PREFIX}{run_id}")
}

fn staging_schema(run_id: &str) -> String {
    format!("{}_staging", main_schema(run_id))
}

fn scratch_schemas(connection: &Connection, run_id: &str) -> Vec<String> {
    match connection {
        Connection::Host { .. } | Connection::Copied(_) => vec![main_schema(run_id)],
        Connection::Snowflake(_) => vec![main_schema(run_id), staging_schema(run_id)],
    }
}

pub(crate) fn timed_out(what: &str) -> Error {
    Error::transient(format!("waited {} s in vain for {what}", STEP_TIMEOUT.as_secs()))
}
