//! Puts tables into the publication, and takes them out.

use std::collections::{BTreeMap, HashMap, HashSet};

use piste_connector::{FollowedTable, Inspection, TableToCapture};
use piste_model::{Error, ErrorScope, Result, TableName};

use super::publication::Member;
use super::source_state::SourceState;
use super::{PostgresSource, currency, parse_lsn};
use crate::catalog::{
    ColumnOptions, Described, GeneratedColumns, LOGS_GENERATED_COLUMNS, changed_meanwhile, queries,
};
use crate::client::is_lock_failure;
use crate::sql;

/// Planning the query for the definitions takes far longer than running it, so tables share it.
const GROUP_SIZE: usize = 50;
const NO_WAIT: &str = "1ms";

/// What holds for all the tables that are adopted at one time.
struct Context {
    members: HashMap<i64, Member>,
    generated: GeneratedColumns,
    money_digits: Option<u8>,
}

impl PostgresSource {
    pub(super) async fn inspect_tables(
        &mut self,
        tables: &[TableToCapture],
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
        let inspect = |table: &TableToCapture| {
            let layout = ColumnOptions { keyless: table.keyless, generated, money_digits: None };
            described
                .get(&table.object)
                .ok_or_else(|| changed_meanwhile(table))?
                .inspection(table, layout)
        };
        Ok(tables.iter().map(inspect).collect())
    }

    pub(super) async fn adopt_tables(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>> {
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
        // Any table may get a column of money later.
        let money_digits = currency::money_digits(&mut self.client).await?;
        let context = Context { members, generated, money_digits };
        // While changes stream, the monitor does the waiting.
        let patience = if self.stream.is_some() { NO_WAIT } else { "2s" };
        let mut adopted = Vec::new();
        let mut locked = BTreeMap::new();
        for group in tables.chunks(GROUP_SIZE) {
            self.shared.with(|state| {
                state
                    .to_unpublish
                    .retain(|object, _| group.iter().all(|new| new.object != *object));
            });
            if let Ok(all) = self.adopt_together(group, &context, NO_WAIT).await? {
                adopted.extend(all.into_iter().map(Ok));
                continue;
            }
            for adoption in group {
                let alone = std::slice::from_ref(adoption);
                match self.adopt_together(alone, &context, patience).await? {
                    Ok(tracked) => adopted.extend(tracked.into_iter().map(Ok)),
                    Err(error) => {
                        if is_lock_failure(&error) {
                            locked.insert(adoption.object, adoption.name.clone());
                        }
                        adopted.push(Err(error));
                    }
                }
            }
        }
        self.shared.with(|state| state.to_publish = locked);
        Ok(adopted)
    }

    /// Adopts all of the tables or none. The inner error is fit to show only for a single table.
    async fn adopt_together(
        &mut self,
        group: &[TableToCapture],
        context: &Context,
        patience: &str,
    ) -> Result<Result<Vec<FollowedTable>>> {
        self.client.run(&format!("BEGIN; SET LOCAL lock_timeout = '{patience}'")).await?;
        let outcome = self.publish_and_describe(group, context).await;
        self.client.run(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
        Ok(outcome)
    }

    /// Reads the definitions and the log's position under locks that keep DDL out.
    async fn publish_and_describe(
        &mut self,
        group: &[TableToCapture],
        context: &Context,
    ) -> Result<Vec<FollowedTable>> {
        let shared = self.shared.clone();
        let publication = &shared.publication;
        let publish =
            |new: &TableToCapture| publication.add_sql(&new.name, context.members.get(&new.object));
        for adoption in group {
            self.lock_and_publish(adoption, &publish(adoption)).await?;
        }
        let objects = || group.iter().map(|adoption| adoption.object);
        let sql = format!(
            "SELECT jsonb_build_array({}, {}, pg_current_wal_insert_lsn()) FROM pg_class c WHERE c.oid = ANY ({})",
            queries::description("true"),
            publication.entry_sql(),
            queries::oids(objects())
        );
        let found: Vec<(Described, Option<u32>, String)> = self.client.json(&sql).await?;
        let mut adopted = Vec::new();
        for adoption in group {
            let own = found.iter().find(|(described, ..)| described.object == adoption.object);
            let (described, entry, now) = own.ok_or_else(|| changed_meanwhile(adoption))?;
            let Context { generated, money_digits, .. } = *context;
            let layout = ColumnOptions { keyless: adoption.keyless, generated, money_digits };
            described.inspection(adoption, layout)?.refusal.map_or(Ok(()), Err)?;
            let mut source_state = SourceState::new(described, layout, parse_lsn(now)?, *entry);
            // A table that goes on as it is loses none of the changes that are still to be read.
            let decoder = self.stream.as_ref().map(|stream| &stream.decoder);
            let unchanged = decoder
                .and_then(|decoder| {
                    decoder.source_state(described.object, &described.schema_fingerprint)
                })
                .filter(|followed| {
                    publish(adoption).is_empty() && followed.types == source_state.types
                });
            if let Some(from) = adoption.since.as_ref().or(unchanged.map(|followed| &followed.from))
            {
                source_state.from = from.clone();
            }
            adopted.push(source_state.track(described, adoption.id)?);
        }
        let only = queries::oids(objects());
        if let Some((_, name)) =
            publication.blocked_tables(&mut self.client, Some(&only)).await?.pop()
        {
            return Err(Error::config(format!(
                "{name} has a generated column in its replica identity, so publishing it would make the application's UPDATEs and DELETEs fail. Have a DBA run: {}",
                publication.publish_generated_sql()
            )));
        }
        Ok(adopted)
    }

    /// `publish` is the SQL that puts the table into the publication, if it is not there.
    async fn lock_and_publish(&mut self, adoption: &TableToCapture, publish: &str) -> Result<()> {
        let name = &adoption.name;
        if adoption.since.is_some() && !publish.is_empty() {
            return Err(Error::data(format!(
                "{name} was not published, so its earlier changes are not to be had. Leave out startlsn, and load it"
            )));
        }
        let mode = if publish.is_empty() { "ACCESS SHARE" } else { "SHARE UPDATE EXCLUSIVE" };
        let sql = format!("LOCK TABLE ONLY {} IN {mode} MODE; {publish}", sql::table(name));
        self.client.run(&sql).await.map_err(|error| match error.scope {
            _ if is_lock_failure(&error) => Error::transient(format!(
                "{name} is not captured yet, as another session has a lock on it"
            ))
            .with_code("55P03"),
            ErrorScope::Table => changed_meanwhile(adoption),
            _ => error
                .context(format!("cannot publish {name}"))
                .config_advice(format!("Have a DBA run: {publish} {}", self.grant(name))),
        })
    }

    fn grant(&self, table: &TableName) -> String {
        let user = sql::name(&self.shared.host.user);
        format!(
            "GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {} TO {user};",
            sql::name(&table.schema),
            sql::table(table)
        )
    }

    pub(super) async fn script_for(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>> {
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

    pub(super) async fn unpublish_others(&mut self, tables: &[FollowedTable]) -> Result<()> {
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
