//! Merges on an operator's command, and before a command that changes a staging table.

use piste_model::{Error, Result};

use super::{Manager, Outcome};
use crate::deployment::Deployment;
use crate::names::{ObjectKind, SchemaName, parse_name, parse_names};
use crate::script::MergeTrigger;

impl Manager<'_> {
    /// Merges these tables now, or all if the list is empty, also where merges are suspended.
    /// One table's failure does not hold up the others.
    pub async fn merge(&mut self, source: &SchemaName, tables: &[String]) -> Result<Outcome> {
        let mut problems = self.reconcile(source).await?;
        let names = parse_names("table", tables)?;
        if !names.is_empty() {
            problems.retain(|name, _| names.contains(name));
        }
        let mut deployments = match self.registry.select_deployments(source, tables) {
            Ok(deployments) => deployments,
            // A table may be unknown because it could not be deployed. That reason says more.
            Err(unknown) => return Err(problems.into_values().next().unwrap_or(unknown)),
        };
        deployments.retain(|deployment| !problems.contains_key(&deployment.table().name));

        let mut merged = Vec::new();
        for deployment in deployments {
            match self.merge_now(&deployment).await {
                Ok(()) => merged.push(deployment),
                Err(error) => {
                    problems.insert(deployment.table().name.clone(), error);
                }
            }
        }
        // Each merge has written a new label on its stream.
        self.catalog.invalidate_all();
        let mut errors: Vec<_> = problems.into_values().collect();
        for deployment in &merged {
            let rejected_rows = self.last_merge(deployment).await?.rejected_rows;
            if let Err(error) = deployment.check_no_rejected_rows(rejected_rows) {
                errors.push(error);
            }
        }
        Error::all(errors)?;
        Ok(Outcome::new("Merged", merged.iter().map(Deployment::table)))
    }

    /// Repairs a managed table's objects and merges all its rows, and returns its deployment.
    /// If a lasting problem prevents that, it only warns, so that the table can still be changed.
    pub(super) async fn merge_before_change(
        &mut self,
        source: &SchemaName,
        table: &str,
    ) -> Result<Deployment> {
        let name = parse_name("table", table)?;
        let mut problems = self.reconcile(source).await?;
        if let Some(problem) = problems.remove(&name) {
            return match self.registry.deployment(&source.object(&name)) {
                Some(deployment) if !problem.is_transient() => {
                    tracing::warn!("it cannot be merged first: {problem}");
                    Ok(deployment.clone())
                }
                _ => Err(problem),
            };
        }
        let mut deployment = self.registry.require_deployment(source, table)?;
        let stream_was_dropped = deployment.dropped.remove(&ObjectKind::Stream);
        if stream_was_dropped {
            self.deploy(&deployment).await?;
        }
        self.merge_now(&deployment).await?;
        Ok(deployment)
    }

    async fn merge_now(&self, deployment: &Deployment) -> Result<()> {
        let table = deployment.table();
        if !deployment.is_enabled(ObjectKind::Stream) {
            return Err(Error::config(format!(
                "the stream of {table} was dropped. Run piste-merge deploy"
            )));
        }
        self.connection.merge(deployment, &self.label_for(table), MergeTrigger::Manual).await
    }
}
