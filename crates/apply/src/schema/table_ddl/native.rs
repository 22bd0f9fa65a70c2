//! Replays the statement that a user has run at the source, for `ddlprocessing=native`.

use piste_connector::{Alteration, NativeDdl, SchemaEditor, Target};
use piste_trail::Definition;

use super::TableDdl;
use crate::failure::BatchFailure;

impl<T: Target> TableDdl<'_, '_, T> {
    /// With `ddlprocessing=native`, runs the user's own statement in place of the steps, if it can.
    pub(super) async fn try_users_statement(
        &mut self,
        definition: &Definition,
    ) -> Result<(), BatchFailure> {
        let plan = self.plan;
        let new = &plan.route;
        let Some(ddl) = &definition.ddl else { return Ok(()) };
        let applies = self.context.config.native_ddl
            && new.table.dialect == T::DIALECT
            && !ddl.statements.is_empty()
            && definition.metadata.pause.is_none();
        if !applies {
            return Ok(());
        }
        let old = plan.old.as_ref().unwrap_or(new);
        let name = &old.table.name;
        let reason = match &ddl.statements[..] {
            _ if !old.projection.is_plain() || !new.projection.is_plain() => {
                "rules map the table".to_owned()
            }
            _ if new.table.has_shard() => "other sources may write the table".to_owned(),
            _ if new.mode.keeps_past() => format!("it has writemode={}", new.mode),
            _ if plan.old.is_some() && plan.first_name.as_ref() != Some(name) => {
                "earlier DDL has failed".to_owned()
            }
            [statement] if ddl.complete => {
                match self.schema().await?.run_native_ddl(name, statement).await {
                    Ok(NativeDdl::Ran) => {
                        tracing::info!("replayed the user's statement on {name}");
                        self.fill_added_columns().await?;
                        return self.writer.commit_ddl_progress(plan.id(), plan.steps.len()).await;
                    }
                    Ok(NativeDdl::NotRunnable) => {
                        "it is not one statement about this table alone".to_owned()
                    }
                    Err(error) if error.is_transient() => return Err(self.ddl_failure(error)),
                    Err(error) => error.to_string(),
                }
            }
            _ => "it is not all that happened to the table".to_owned(),
        };
        tracing::warn!(
            "{}: following the definition, as the user's statement cannot be replayed alone: {reason}",
            new.name()
        );
        Ok(())
    }

    /// Gives existing rows the source's values. A default such as `now()` has another value here.
    async fn fill_added_columns(&mut self) -> Result<(), BatchFailure> {
        let plan = self.plan;
        for step in &plan.steps {
            if matches!(step.alteration, Alteration::AddColumn(_, Some(_)))
                && let Some(existing) = self.describe(&step.table).await?
            {
                let schema = self.schema().await?;
                let outcome = schema.alter(&plan.route.table, &existing, &step.alteration).await;
                outcome.map_err(|error| self.ddl_failure(error))?;
            }
        }
        Ok(())
    }
}
