//! Creates a deployment's views, and checks that Snowflake keeps the history that they need.
//!
//! The view of an apply's table reads the staging table through a *pending view*, which selects
//! the rows after a constant order. Each merge replaces that, and leaves alone the view that users
//! read, with the policies and tags that they have put on it.

use piste_model::{Error, Result};
use piste_snowflake::sql::list;

use super::Manager;
use crate::catalog::ListedObject;
use crate::deployment::Deployment;
use crate::field::Field;
use crate::names::{ObjectKind, ObjectName};
use crate::query::MergeQuery;
use crate::script::create_pending_view_before_order;

const MINUTES_PER_DAY: u64 = 1440;

impl Manager<'_> {
    /// Creates or replaces the view, and the pending view if there is to be one. A view that has
    /// policies stays as it is. Returns the deployment to save, which says if that is outdated.
    pub(super) async fn deploy_views(&mut self, deployment: &Deployment) -> Result<Deployment> {
        let deployed = Deployment { has_outdated_view: false, ..deployment.clone() };
        if !deployment.is_enabled(ObjectKind::View) {
            return Ok(deployed);
        }
        let label = self.label_for(deployment.table());
        let query = MergeQuery::new(deployment)?;
        if let Some(view) = deployment.pending_view() {
            let merged_order = self.merged_order(deployment, query.order_field()).await?;
            let start = create_pending_view_before_order(&query, &view, &label);
            let create = format!("{start}{merged_order}");
            self.create_object(ObjectKind::View, &view, label.clone(), &create).await?;
        }
        let select = query.view();
        if let Some(ddl) = self.ddl_if_protected(&deployment.object(ObjectKind::View)).await? {
            let has_outdated_view = !self.is_view_current(deployment, &ddl, &select).await?;
            return Ok(Deployment { has_outdated_view, ..deployed });
        }
        let columns = list(deployment.staging.merged_fields().iter().map(Field::sql));
        let definition =
            format!("({columns}) COPY GRANTS COMMENT = {} AS\n{select}", label.literal());
        self.create_or_replace(deployment, ObjectKind::View, label, &definition).await?;
        Ok(deployed)
    }

    /// Whether the view that exists, with this `ddl`, is what `new` needs.
    async fn is_view_current(&mut self, new: &Deployment, ddl: &str, select: &str) -> Result<bool> {
        let listed = self.find_managed(new, ObjectKind::View).await?;
        if listed.is_none_or(|listed| listed.is_outdated()) || !ddl.contains(select) {
            return Ok(false);
        }
        // A query does not show its columns' types. For an apply's table its marker stands for them.
        let old = self.registry.deployment(new.table());
        let has_same_types =
            |old: &Deployment| old.staging == new.staging && !old.has_outdated_view;
        Ok(new.staging.is_written_by_apply() || old.is_none_or(has_same_types))
    }

    /// An order through which all rows of an apply's table are merged. It needs no warehouse.
    async fn merged_order(&mut self, deployment: &Deployment, order: &Field) -> Result<i64> {
        // This is read before the stream is asked, so that a row that arrives between is not in it.
        let newest_staged = self.highest_value(deployment.table(), order).await?;
        let stream = self.find_managed(deployment, ObjectKind::Stream).await?;
        if let Some(newest_staged) = newest_staged
            && stream.as_ref().is_some_and(ListedObject::is_caught_up)
            && !self.connection.stream_has_data(deployment).await?
        {
            return Ok(newest_staged);
        }
        let newest_merged =
            self.highest_value(&deployment.object(ObjectKind::Table), order).await?;
        Ok(newest_merged.unwrap_or(0))
    }

    /// The highest value in a column of whole numbers, which Snowflake knows from metadata. `None`
    /// if the table is empty, or missing as it may be in a dry run.
    async fn highest_value(&self, table: &ObjectName, column: &Field) -> Result<Option<i64>> {
        let select = format!("SELECT MAX({}) AS HIGHEST FROM {}", column.sql(), table.sql());
        let Some(result) = self.connection.session.query_if_exists(&select).await? else {
            return Ok(None);
        };
        let highest = result.rows().find_map(|row| row.get("HIGHEST"));
        highest.map(|text| text.parse().map_err(Error::data)).transpose()
    }

    /// Says why the view of an external writer's table will fail between merges, if it will. It
    /// reads CHANGES since the last merge, which Snowflake refuses beyond the table's Time Travel.
    pub(crate) async fn find_retention_problem(
        &mut self,
        deployment: &Deployment,
    ) -> Result<Option<String>> {
        if deployment.staging.is_written_by_apply() || !deployment.is_enabled(ObjectKind::View) {
            return Ok(None);
        }
        let table = deployment.table();
        let listed = self.catalog.find(ObjectKind::Table, table).await?;
        let Some(kept_days) = listed.and_then(|listed| listed.retention_days) else {
            return Ok(None);
        };
        let interval_minutes = u64::from(deployment.settings.merge_interval_minutes());
        let needed_days = interval_minutes.div_ceil(MINUTES_PER_DAY);
        if kept_days >= needed_days {
            return Ok(None);
        }
        let mut problem = format!(
            "the view of {table} fails once the last merge is older than the table's Time Travel \
             of {kept_days} days, and merges are {interval_minutes} minutes apart. \
             Set DATA_RETENTION_TIME_IN_DAYS to at least {needed_days} on the table or its schema"
        );
        if kept_days > 0 {
            problem += ", or lower merge_schedule_time";
        }
        Ok(Some(problem))
    }
}
