//! A merge process's connection to Snowflake.

use chrono::NaiveDateTime;
use piste_home::{Connection, Home, Process};
use piste_model::{Error, Result};
use piste_snowflake::sql::identifier;
use piste_snowflake::{SnowflakeSession, parse_identifier};

use crate::deployment::Deployment;
use crate::label::Label;
use crate::locked_registry::RunMode;
use crate::script::{MergeTrigger, merge_script};
use crate::statistics::{self, time_as_text};

/// A session in which each statement commits by itself.
pub(crate) struct MergeConnection {
    pub(crate) session: SnowflakeSession,
    /// The process's `dbname`, as it is typed. That database holds the statistics.
    pub(crate) database: String,
    /// The warehouse for sources whose settings name none.
    default_warehouse: String,
}

impl MergeConnection {
    pub(crate) async fn open(home: &Home, id: u32, mode: RunMode) -> Result<Self> {
        let Connection::Snowflake(settings) = home.connection(Process::merge(id))? else {
            return Err(Error::config("the merge controller needs dbtype=snowflake"));
        };
        let mut session = SnowflakeSession::login(&settings).await?;
        session.set_autocommit(true).await?;
        let default_warehouse = match &settings.warehouse {
            Some(name) => parse_identifier(name),
            None => select_value(&session, "CURRENT_WAREHOUSE()").await?.unwrap_or_default(),
        };
        if mode == RunMode::DryRun {
            session.start_dry_run();
        }
        Ok(Self { session, database: settings.database, default_warehouse })
    }

    /// Logs out.
    pub(crate) async fn close(self) {
        self.session.close().await;
    }

    pub(crate) async fn execute(&self, sql: &str) -> Result<()> {
        self.session.execute(sql).await
    }

    /// Runs a DELETE, and returns how many rows it has deleted.
    pub(crate) async fn delete(&self, sql: &str) -> Result<u64> {
        self.session.query(sql).await?.sum("number of rows deleted")
    }

    /// Runs `SELECT selection` and returns its one value, which must be text or a whole number.
    pub(crate) async fn select_value(&self, selection: &str) -> Result<Option<String>> {
        select_value(&self.session, selection).await
    }

    /// Reads Snowflake's clock, in UTC.
    pub(crate) async fn now(&self) -> Result<NaiveDateTime> {
        let now = self.select_value(&time_as_text("SYSDATE()")).await?;
        let now = now.ok_or_else(|| Error::transient("Snowflake did not give the time"))?;
        NaiveDateTime::parse_from_str(&now, "%F %T").map_err(Error::transient)
    }

    /// Whether a table's stream may have rows. It needs no warehouse.
    pub(crate) async fn stream_has_data(&self, deployment: &Deployment) -> Result<bool> {
        let has_data = format!("IFF({}, 1, 0)", deployment.stream_has_data());
        Ok(self.select_value(&has_data).await?.as_deref() != Some("0"))
    }

    /// The warehouse on which a table is merged, quoted.
    pub(crate) fn warehouse_for(&self, deployment: &Deployment) -> String {
        let configured = &deployment.settings.warehouse;
        if configured.is_empty() {
            identifier(&self.default_warehouse)
        } else {
            identifier(&parse_identifier(configured))
        }
    }

    /// Switches the session to the warehouse on which a table is merged.
    pub(crate) async fn use_warehouse_for(&self, deployment: &Deployment) -> Result<()> {
        self.execute(&format!("USE WAREHOUSE {}", self.warehouse_for(deployment))).await
    }

    /// The table of statistics, quoted.
    pub(crate) fn statistics_table(&self) -> String {
        statistics::table_name(&self.database).sql()
    }

    /// Merges one table now. `label` is the comment for its stream.
    pub(crate) async fn merge(
        &self,
        deployment: &Deployment,
        label: &Label,
        trigger: MergeTrigger,
    ) -> Result<()> {
        let in_context = |error: Error| error.context(format!("merging {}", deployment.table()));
        let script = merge_script(deployment, label, trigger, &self.statistics_table())?;
        self.use_warehouse_for(deployment).await.map_err(in_context)?;
        self.execute(&script).await.map_err(in_context)
    }
}

async fn select_value(session: &SnowflakeSession, selection: &str) -> Result<Option<String>> {
    let result = session.query(&format!("SELECT {selection}")).await?;
    let first_cell = result.into_rows().into_iter().flatten().next();
    Ok(first_cell.flatten())
}
