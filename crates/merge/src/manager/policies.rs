//! Keeps the controller from taking policies and tags off a view, which replacing or dropping it
//! would do. Its role usually may not set them again, so it leaves the view and reports that.

use piste_model::{Error, Result};
use piste_snowflake::sql::literal;

use super::{Manager, TableProblems};
use crate::deployment::is_pending_view;
use crate::names::{ObjectKind, ObjectName, SchemaName, as_argument};
use crate::view_ddl::has_policies;

impl Manager<'_> {
    /// Lets the rest of this command replace and drop views that have policies.
    pub fn allow_dropping_policies(&mut self) {
        self.may_drop_policies = true;
    }

    /// The DDL of a view that must stay as it is. `None` if it is missing, has no policies, or the
    /// operator has given them up.
    pub(super) async fn ddl_if_protected(&mut self, view: &ObjectName) -> Result<Option<String>> {
        let is_listed = self.catalog.find(ObjectKind::View, view).await?.is_some();
        // Each merge replaces the pending view, so nothing lasts on that one.
        if !is_listed || is_pending_view(view) || self.may_drop_policies {
            return Ok(None);
        }
        let select = format!("SELECT GET_DDL('VIEW', {}) AS DDL", literal(&view.sql()));
        // In a dry run a listed view may be missing.
        let Some(result) = self.connection.session.query_if_exists(&select).await? else {
            return Ok(None);
        };
        let ddl = result.rows().find_map(|row| row.get("DDL"));
        let ddl =
            ddl.ok_or_else(|| Error::transient(format!("Snowflake gave no DDL of {view}")))?;
        Ok(has_policies(ddl).then(|| ddl.to_owned()))
    }

    /// The problem of a table whose view has stayed for its policies, and is outdated.
    pub(super) fn outdated_view_problem(&self, table: &ObjectName) -> Option<Error> {
        let deployment = self.registry.deployment(table)?;
        if !deployment.has_outdated_view || !deployment.is_enabled(ObjectKind::View) {
            return None;
        }
        let view = deployment.object(ObjectKind::View);
        Some(Error::config(format!(
            "{view} is outdated, and may fail or show wrong rows. It was not replaced, since it has \
             policies or tags, or is secure. Save its GET_DDL and revoke its grants, run \
             piste-merge --id {} deploy {} {} --drop-policies, and then set those again",
            self.registry.process_id(),
            table.parent.as_arguments(),
            as_argument(&table.name)
        )))
    }

    /// The problems of the views that no deployment uses, and that have stayed for their policies.
    pub(crate) async fn find_unused_protected_views(
        &mut self,
        source: &SchemaName,
    ) -> Result<TableProblems> {
        let mut problems = TableProblems::new();
        for (view, label) in self.list_labelled(source, ObjectKind::View).await? {
            let Some(table) = label.staging_table_in(source) else { continue };
            let deployment = self.registry.deployment(&table);
            let is_used = deployment.is_some_and(|used| used.object(ObjectKind::View) == view);
            if !is_used && self.ddl_if_protected(&view).await?.is_some() {
                let problem = Error::config(format!(
                    "{view} no longer serves {table}. It was not dropped, since it has policies or \
                     tags, or is secure. If the table has a new view, set those on that one. \
                     Then run DROP VIEW {};",
                    view.sql()
                ));
                problems.insert(table.name, problem);
            }
        }
        Ok(problems)
    }
}
