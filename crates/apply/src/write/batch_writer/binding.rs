//! Reads the tables that a batch writes from the target's catalogue, and binds them.

use std::sync::Arc;

use piste_connector::{TableBinding, Target, exceptions_table};
use piste_model::{Error, ErrorScope, TableDef};

use super::BatchWriter;
use crate::failure::BatchFailure;
use crate::transform::route::Route;

impl<T: Target> BatchWriter<'_, T> {
    /// Describes those of the tables that are not bound yet.
    pub(crate) async fn bind(&mut self, routes: &[Arc<Route>]) -> Result<(), BatchFailure> {
        let routes: Vec<_> =
            routes.iter().filter(|route| !self.bindings.has(&route.table)).collect();
        let tables: Vec<_> = routes.iter().map(|route| &route.table).collect();
        match self.describe_and_bind(&tables).await {
            Err(BatchFailure::Fatal(error)) if error.scope == ErrorScope::Lock => {
                Err(self.blame_lock(&routes, error).await)
            }
            outcome => outcome,
        }
    }

    pub(super) async fn bind_exceptions_table(
        &mut self,
    ) -> Result<Arc<TableBinding>, BatchFailure> {
        let table = Arc::new(exceptions_table::<T>());
        if !self.bindings.has(&table) {
            self.describe_and_bind(&[&table]).await?;
        }
        let binding = self.bindings.get(&table);
        Ok(binding.map_err(|error| error.advice("Run piste prepare database=target"))?)
    }

    async fn describe_and_bind(&mut self, tables: &[&Arc<TableDef>]) -> Result<(), BatchFailure> {
        if tables.is_empty() {
            return Ok(());
        }
        let names: Vec<_> = tables.iter().map(|table| &table.name).collect();
        let described = self.committer.describe(&names).await?;
        for (table, existing) in tables.iter().zip(described) {
            self.bindings.insert(self.preparer.dialect(), table, existing);
        }
        Ok(())
    }

    /// Finds the table whose definition another session's DDL has locked, so that it waits alone.
    async fn blame_lock(&mut self, routes: &[&Arc<Route>], error: Error) -> BatchFailure {
        if let [route] = routes {
            return BatchFailure::in_table(route, error);
        }
        for route in routes {
            if let Err(BatchFailure::Fatal(error)) =
                self.committer.describe(&[&route.table.name]).await
            {
                return BatchFailure::in_table(route, error);
            }
        }
        error.into()
    }

    /// The binding of a table that has been described.
    pub(in crate::write) fn binding(
        &self,
        route: &Arc<Route>,
    ) -> Result<Arc<TableBinding>, BatchFailure> {
        self.bindings.get(&route.table).map_err(|error| {
            let reload = self.context.reload_command(route.name());
            let advice = format!("To have piste create it anew, run {reload} option=R");
            let would_help = error.scope == ErrorScope::Table && !route.table.has_shard();
            let error = if would_help { error.advice(advice) } else { error };
            BatchFailure::in_table(route, error)
        })
    }
}
