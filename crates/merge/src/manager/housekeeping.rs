//! Housekeeping: deletes what has expired, and keeps streams from going stale. It runs daily.

use chrono::{NaiveDateTime, TimeDelta};
use piste_model::{Error, Result};
use piste_snowflake::sql::literal;

use super::{Manager, Outcome};
use crate::deployment::Deployment;
use crate::field::Field;
use crate::label::Label;
use crate::names::{ObjectKind, SchemaName};
use crate::query::MergeQuery;
use crate::statistics;

impl Manager<'_> {
    /// Whether housekeeping is not suspended, and has not run for a day.
    pub(crate) async fn housekeeping_is_due(&self) -> Result<bool> {
        let now = self.connection.now().await?;
        let last_run = self.registry.last_housekeeping;
        let is_overdue = last_run.is_none_or(|last_run| now - last_run >= TimeDelta::days(1));
        Ok(is_overdue && !self.registry.housekeeping_suspended)
    }

    /// Does the housekeeping of every source. The outcome lists what was done. A failure in one
    /// source does not hold up the others.
    pub(crate) async fn housekeeping(&mut self) -> Result<Outcome> {
        let now = self.connection.now().await?;
        let mut actions = Vec::new();
        let mut errors = Vec::new();
        for source in self.registry.source_names() {
            match self.housekeep_source(&source, now).await {
                Ok(source_actions) => actions.extend(source_actions),
                Err(error) => errors.push(error),
            }
        }
        self.registry.last_housekeeping = Some(now);
        self.registry.save()?;
        Error::all(errors)?;
        Ok(Outcome::new("Housekeeping", actions))
    }

    /// Does the housekeeping of one source. Returns what it did, in words.
    async fn housekeep_source(
        &mut self,
        source: &SchemaName,
        now: NaiveDateTime,
    ) -> Result<Vec<String>> {
        let problems = self.reconcile(source).await?;
        let settings = self.registry.source(source)?.settings.effective(&self.registry.app);
        let deployments = self.registry.deployments(source)?;
        let days_ago = |days: u32| now - TimeDelta::days(days.into());
        let mut actions = Vec::new();

        for backup in self.drop_expired_backups(source, days_ago(settings.retention_period)).await?
        {
            actions.push(format!("dropped the backup {backup}"));
        }
        if !deployments.is_empty() {
            let cutoff = days_ago(settings.statistics_retention);
            let deleted = self.delete_expired_statistics(source, cutoff).await?;
            if deleted > 0 {
                actions.push(format!("deleted {deleted} statistics of {source}"));
            }
        }
        for deployment in &deployments {
            let table = deployment.table();
            if problems.contains_key(&table.name) || !deployment.is_enabled(ObjectKind::Stream) {
                continue;
            }
            if settings.prevent_stream_staleness {
                // Asking this of an empty stream keeps it from going stale.
                self.connection.select_value(&deployment.stream_has_data()).await?;
            }
            if settings.clean_up_staging {
                let cutoff = days_ago(settings.staging_retention);
                let deleted = self.clean_up_staging(deployment, cutoff).await?;
                if deleted > 0 {
                    actions.push(format!("deleted {deleted} merged rows of {table}"));
                }
            }
        }
        Ok(actions)
    }

    /// Deletes the statistics of a source's merges from before `cutoff`. Returns how many.
    async fn delete_expired_statistics(
        &self,
        source: &SchemaName,
        cutoff: NaiveDateTime,
    ) -> Result<u64> {
        let table = self.connection.statistics_table();
        let is_of_source = statistics::is_of_source(source);
        let cutoff = timestamp_literal(cutoff);
        let delete = format!("DELETE FROM {table} WHERE {is_of_source} AND STARTED_AT < {cutoff}");
        self.connection.delete(&delete).await
    }

    /// Deletes a staging table's merged rows from before `cutoff`. Returns how many.
    async fn clean_up_staging(
        &mut self,
        deployment: &Deployment,
        cutoff: NaiveDateTime,
    ) -> Result<u64> {
        let query = MergeQuery::new(deployment)?;
        let order_field = query.order_field();
        let order = order_field.sql();
        let stream = deployment.object(ObjectKind::Stream);
        let mut is_expired = is_older_than(deployment, order_field, cutoff);

        // No row goes that is as new as the oldest one that is still to be merged.
        self.connection.use_warehouse_for(deployment).await?;
        let oldest_pending =
            format!("MIN({order})::VARCHAR FROM {} WHERE {}", stream.sql(), query.is_valid_row());
        if let Some(oldest) = self.connection.select_value(&oldest_pending).await? {
            is_expired +=
                &format!(" AND {order} < {}::{}", literal(&oldest), order_field.data_type);
        }
        // The note comes first, so that no row goes without it.
        self.note_cleanup(deployment, &is_expired).await?;
        let deleted = self.connection.delete(&query.clean_up(&is_expired)).await?;
        if deleted > 0 {
            self.reduce_recorded_row_count(deployment, deleted).await?;
        }
        Ok(deleted)
    }

    /// Takes deleted rows off the count in the stream's label, from which pending rows are
    /// estimated.
    async fn reduce_recorded_row_count(
        &mut self,
        deployment: &Deployment,
        deleted_rows: u64,
    ) -> Result<()> {
        // The task may have written a newer label since the listing was read.
        self.catalog.invalidate_all();
        let mut last_merge = self.last_merge(deployment).await?;
        last_merge.staging_rows = last_merge.staging_rows.saturating_sub(deleted_rows);
        let label = Label { last_merge: Some(last_merge), ..self.label_for(deployment.table()) };
        let stream = deployment.object(ObjectKind::Stream);
        self.connection.execute(&label.set_on(ObjectKind::Stream, &stream)).await
    }
}

/// A condition that a staging row is from before `cutoff`, going by its order column.
fn is_older_than(deployment: &Deployment, order_field: &Field, cutoff: NaiveDateTime) -> String {
    let order = order_field.sql();
    if deployment.staging.is_written_by_apply() {
        // An apply's order follows the clock, in nanoseconds. No row is older than zero.
        let nanoseconds = cutoff.and_utc().timestamp_nanos_opt().unwrap_or(0);
        return format!("{order} < {nanoseconds}");
    }
    let cutoff = timestamp_literal(cutoff);
    if order_field.data_type.starts_with("TIMESTAMP") || order_field.data_type == "DATE" {
        return format!("{order} < {cutoff}");
    }
    // A number or text is read as SAP writes times. A row whose time cannot be read is kept.
    format!("TRY_TO_TIMESTAMP(LEFT({order}::VARCHAR, 14), 'YYYYMMDDHH24MISS') < {cutoff}")
}

fn timestamp_literal(time: NaiveDateTime) -> String {
    let text = time.format("%F %T").to_string();
    format!("{}::TIMESTAMP_NTZ(6)", literal(&text))
}
