//! Puts tables into the publication, and takes them out.

use std::collections::{BTreeMap, HashMap, HashSet};

use piste_connector::{Adoption, Inspection, Tracked};
use piste_model::{Error, Result, Scope, TableName};

use super::binding::Binding;
use super::publication::Member;
use super::{PostgresSource, currency, parse_lsn};
use crate::catalog::{
    Described, GeneratedColumns, LOGS_GENERATED_COLUMNS, Layout, changed_meanwhile, queries,
};
use crate::client::is_lock_failure;
use crate::sql;

impl PostgresSource {
    pub(super) async fn inspect_tables(
        &mut self,
        tables: &[Adoption],
    ) -> Result<Vec<Result<Inspection>>> {
        let sql = format!(
            "SELECT {} FROM pg_class c WHERE c.oid = ANY ({})",
            queries::description("false"),
            queries::oids(tables.iter().map(|table| table.object))
        );
        let described: Vec<Described> = self.client.json(&sql).await?;
        let described: HashMap<_, _> = described.iter().map(|own| (own.object, own)).collect();
        let generated = match self.client.version >= LOGS_GENERATED_COLUMNS {
            true => GeneratedColumns::Values,
            false => GeneratedColumns::Expressions,
        };
        let inspect = |table: &Adoption| {
            let layout = Layout { keyless: table.keyless, generated, money_digits: None };
            described
                .get(&table.object)
                .ok_or_else(|| changed_meanwhile(table))?
                .inspection(table, layout)
        };
        Ok(tables.iter().map(inspect).collect())
    }

    pub(super) async fn adopt_tables(
        &mut self,
        tables: &[Adoption],
    ) -> Result<Vec<Result<Tracked>>> {
        let publication = &self.shared.publication;
        let members = publication.members(&mut self.client).await?;
        let version = publication.version(&mut self.client).await?;
        let Some(version) = version else {
            return Err(self
                .shared
                .gap(format!("the publication {} was dropped", publication.name)));
        };
        let generated = match version.has_generated_columns {
            true => GeneratedColumns::Values,
            false => GeneratedColumns::Expressions,
        };
        let mut adopted = Vec::new();
        let mut locked = BTreeMap::new();
        for adoption in tables {
            self.shared.with(|state| state.to_unpublish.remove(&adoption.object));
            let member = members.get(&adoption.object);
            let outcome = self.adopt_one(adoption, member, generated).await;
            self.client.run(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
            if outcome.as_ref().is_err_and(is_lock_failure) {
                locked.insert(adoption.object, adoption.name.clone());
            }
            adopted.push(outcome);
        }
        self.shared.with(|state| state.to_publish = locked);
        Ok(adopted)
    }

    /// Publishes the table, and reads its definition and the log's position under a lock that keeps
    /// DDL out. It leaves its transaction open.
    async fn adopt_one(
        &mut self,
        adoption: &Adoption,
        member: Option<&Member>,
        generated: GeneratedColumns,
    ) -> Result<Tracked> {
        let (name, publication) = (&adoption.name, &self.shared.publication);
        let publish = publication.add_sql(name, member);
        if adoption.since.is_some() && !publish.is_empty() {
            return Err(Error::data(format!(
                "{name} was not published, so its earlier changes are not to be had. Leave out startlsn, and load it"
            )));
        }
        // While changes stream, the monitor does the waiting.
        let patience = if self.stream.is_some() { "1ms" } else { "2s" };
        let sql = format!(
            "BEGIN; SET LOCAL lock_timeout = '{patience}'; LOCK TABLE ONLY {table} IN {mode} MODE; {publish}
             SELECT jsonb_build_array({description}, {entry}, pg_current_wal_insert_lsn()) FROM pg_class c WHERE c.oid = '{object}'",
            table = sql::table(name),
            mode = if publish.is_empty() { "ACCESS SHARE" } else { "SHARE UPDATE EXCLUSIVE" },
            description = queries::description("true"),
            entry = publication.entry_sql(),
            object = adoption.object,
        );
        let grant = self.grant(name);
        let found = self.client.json(&sql).await.map_err(|error| match error.scope {
            _ if is_lock_failure(&error) => Error::transient(format!(
                "{name} is not captured yet, as another session has a lock on it"
            ))
            .with_code("55P03"),
            Scope::Table => changed_meanwhile(adoption),
            _ => error
                .context(format!("cannot publish {name}"))
                .config_advice(format!("Have a DBA run: {publish} {grant}")),
        });
        let (described, entry, now): (Described, Option<u32>, String) =
            found?.pop().ok_or_else(|| changed_meanwhile(adoption))?;
        let mut layout = Layout { keyless: adoption.keyless, generated, money_digits: None };
        described.inspection(adoption, layout)?.refusal.map_or(Ok(()), Err)?;
        if self.client.version >= LOGS_GENERATED_COLUMNS
            && !publication
                .blocked_tables(&mut self.client, Some(adoption.object))
                .await?
                .is_empty()
        {
            return Err(Error::config(format!(
                "{name} has a generated column in its replica identity, so publishing it would make the application's UPDATEs and DELETEs fail. Have a DBA run: {}",
                publication.publish_generated_sql()
            )));
        }
        // Any table may get a column of money later.
        layout.money_digits = currency::money_digits(&mut self.client).await?;
        let mut binding = Binding::new(&described, layout, parse_lsn(&now)?, entry);
        // A table that goes on as it is loses none of the changes that are still to be read.
        let decoder = self.stream.as_ref().map(|stream| &stream.decoder);
        let unchanged = decoder
            .and_then(|decoder| decoder.binding(described.object, &described.stamp))
            .filter(|followed| publish.is_empty() && followed.types == binding.types);
        if let Some(from) = adoption.since.as_ref().or(unchanged.map(|followed| &followed.from)) {
            binding.from = from.clone();
        }
        binding.track(&described, adoption.id)
    }

    fn grant(&self, table: &TableName) -> String {
        let user = sql::name(&self.shared.host.user);
        format!(
            "GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {} TO {user};",
            sql::name(&table.schema),
            sql::table(table)
        )
    }

    pub(super) async fn script_for(&mut self, tables: &[Adoption]) -> Result<Vec<String>> {
        let publication = &self.shared.publication;
        let members = publication.members(&mut self.client).await?;
        let mut script = match publication.version(&mut self.client).await? {
            None => vec![publication.create_sql(self.client.version)],
            Some(version) if !version.is_complete => {
                vec![publication.reset_sql(self.client.version)]
            }
            Some(_) => Vec::new(),
        };
        for table in tables {
            script.push(publication.add_sql(&table.name, members.get(&table.object)));
            script.push(self.grant(&table.name));
        }
        script.retain(|statement| !statement.is_empty());
        Ok(script)
    }

    pub(super) async fn unpublish_others(&mut self, tables: &[Tracked]) -> Result<()> {
        let publication = &self.shared.publication;
        let mut kept: HashSet<_> = tables.iter().map(|tracked| tracked.table.object).collect();
        // The monitor may have published these for their next adoption.
        self.shared.with(|state| kept.extend(state.to_publish.keys()));
        let mut refusals = Vec::new();
        for (object, member) in publication.members(&mut self.client).await? {
            if kept.contains(&object) {
                continue;
            }
            match publication.drop_table(&mut self.client, &member.name).await {
                Ok(true) => {}
                Ok(false) => {
                    self.shared.with(|state| state.to_unpublish.insert(object, member.name));
                }
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => refusals.push(error),
            }
        }
        Error::all(refusals)
    }
}
