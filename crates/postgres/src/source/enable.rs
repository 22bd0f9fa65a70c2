//! Enables and disables capture for tables, by putting them into the publication and taking them out.

use std::collections::{BTreeMap, HashMap, HashSet};

use piste_connector::{FollowedTable, Inspection, TableToCapture};
use piste_model::{Error, ErrorScope, Position, Result, TableName};

use super::decoder::Decoder;
use super::publication::{Member, Unpublished};
use super::shared::SharedContext;
use super::source_state::SourceState;
use super::{currency, lsn};
use crate::catalog::description::{
    ColumnOptions, GeneratedColumns, TableDescription, changed_meanwhile,
};
use crate::catalog::queries;
use crate::client::sqlstate::LOCK_NOT_AVAILABLE;
use crate::client::{Client, is_lock_failure};
use crate::sql;
use crate::versions::LOGS_GENERATED_COLUMNS;

/// How many tables are enabled in one transaction. Planning the query for the definitions takes
/// far longer than running it, so they share it.
const GROUP_SIZE: usize = 50;
/// Values of `lock_timeout`.
const NO_WAIT: &str = "1ms";
const SHORT_WAIT: &str = "2s";

/// The parts of a source that changing its publication needs.
pub(super) struct CaptureEnabler<'a> {
    pub(super) client: &'a mut Client,
    pub(super) shared: &'a SharedContext,
    /// Present while changes stream.
    pub(super) decoder: Option<&'a Decoder>,
}

/// What holds for all the tables that are enabled at one time.
struct DatabaseFacts {
    /// The tables that were in the publication before, by object id.
    members: HashMap<i64, Member>,
    generated: GeneratedColumns,
    money_digits: Option<u8>,
}

/// A table as it is while it is locked and published.
struct LockedTable {
    description: TableDescription,
    /// As in [`Member::entry`].
    entry: Option<u32>,
    log_position: Position,
}

impl CaptureEnabler<'_> {
    /// Describes the tables, and says which cannot be captured. It changes and locks nothing.
    pub(super) async fn inspect(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<Inspection>>> {
        let sql = format!(
            "SELECT {} FROM pg_class c WHERE c.oid = ANY ({})",
            queries::description("false"),
            queries::oids(tables.iter().map(|table| table.object))
        );
        let descriptions: Vec<TableDescription> = self.client.json(&sql).await?;
        let by_object: HashMap<_, _> =
            descriptions.iter().map(|description| (description.object, description)).collect();
        let generated = if self.client.version >= LOGS_GENERATED_COLUMNS {
            GeneratedColumns::Values
        } else {
            GeneratedColumns::Expressions
        };
        let inspect = |table: &TableToCapture| {
            let description =
                by_object.get(&table.object).ok_or_else(|| changed_meanwhile(table))?;
            let options =
                ColumnOptions { keyless: table.needs_old_rows, generated, money_digits: None };
            description.inspect(table, options)
        };
        Ok(tables.iter().map(inspect).collect())
    }

    /// Publishes the tables, and returns an outcome for each. They go in groups, and the tables of
    /// a group that fails go one by one. Those that are locked are left to the monitor.
    pub(super) async fn enable(
        &mut self,
        tables: &[TableToCapture],
    ) -> Result<Vec<Result<FollowedTable>>> {
        let facts = self.read_facts().await?;
        // While changes stream, the monitor does the waiting.
        let lock_timeout = if self.decoder.is_some() { NO_WAIT } else { SHORT_WAIT };
        let mut outcomes = Vec::new();
        let mut locked = BTreeMap::new();
        for group in tables.chunks(GROUP_SIZE) {
            self.shared.with(|state| {
                for table in group {
                    state.to_unpublish.remove(&table.object);
                }
            });
            if let Ok(followed) = self.enable_together(group, &facts, NO_WAIT).await? {
                outcomes.extend(followed.into_iter().map(Ok));
                continue;
            }
            for table in group {
                let alone = std::slice::from_ref(table);
                match self.enable_together(alone, &facts, lock_timeout).await? {
                    Ok(followed) => outcomes.extend(followed.into_iter().map(Ok)),
                    Err(error) => {
                        if is_lock_failure(&error) {
                            locked.insert(table.object, table.name.clone());
                        }
                        outcomes.push(Err(error));
                    }
                }
            }
        }
        self.shared.with(|state| state.to_publish = locked);
        Ok(outcomes)
    }

    async fn read_facts(&mut self) -> Result<DatabaseFacts> {
        let publication = &self.shared.publication;
        let members = publication.members(self.client).await?;
        let Some(version) = publication.version(self.client).await? else {
            let name = &publication.name;
            return Err(self.shared.gap(format!("the publication {name} was dropped")));
        };
        let generated = if version.has_generated_columns {
            GeneratedColumns::Values
        } else {
            GeneratedColumns::Expressions
        };
        // Any table may get a column of money later.
        let money_digits = currency::money_digits(self.client).await?;
        Ok(DatabaseFacts { members, generated, money_digits })
    }

    /// Enables all of the tables or none, in one transaction. The inner error says why none, and
    /// is fit to show only for a single table.
    async fn enable_together(
        &mut self,
        group: &[TableToCapture],
        facts: &DatabaseFacts,
        lock_timeout: &str,
    ) -> Result<Result<Vec<FollowedTable>>> {
        self.client.run(&format!("BEGIN; SET LOCAL lock_timeout = '{lock_timeout}'")).await?;
        let outcome = self.publish_and_describe(group, facts).await;
        self.client.run(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" }).await?;
        Ok(outcome)
    }

    /// Publishes the tables, and reads their definitions and the log's position under locks that
    /// keep DDL out.
    async fn publish_and_describe(
        &mut self,
        group: &[TableToCapture],
        facts: &DatabaseFacts,
    ) -> Result<Vec<FollowedTable>> {
        let publication = &self.shared.publication;
        for table in group {
            let publish_sql = publication.add_sql(&table.name, facts.members.get(&table.object));
            self.lock_and_publish(table, &publish_sql).await?;
        }
        let objects = queries::oids(group.iter().map(|table| table.object));
        let locked_tables = self.describe_locked(&objects).await?;
        let mut followed = Vec::new();
        for table in group {
            let locked =
                locked_tables.get(&table.object).ok_or_else(|| changed_meanwhile(table))?;
            followed.push(self.define(table, locked, facts)?);
        }
        let mut blocked = publication.blocked_tables(self.client, Some(&objects)).await?;
        if let Some((_, name)) = blocked.pop() {
            return Err(Error::config(format!(
                "{name} has a generated column in its replica identity, so publishing it would \
                 make the application's UPDATEs and DELETEs fail. Have a DBA run: {}",
                publication.publish_generated_sql()
            )));
        }
        Ok(followed)
    }

    /// Locks the table until the transaction ends, and runs `publish_sql`, which is empty if the
    /// table is in the publication already.
    async fn lock_and_publish(&mut self, table: &TableToCapture, publish_sql: &str) -> Result<()> {
        let name = &table.name;
        let is_published = publish_sql.is_empty();
        if table.since.is_some() && !is_published {
            return Err(Error::data(format!(
                "{name} was not published, so its earlier changes are not to be had. \
                 Leave out startlsn, and load it"
            )));
        }
        let mode = if is_published { "ACCESS SHARE" } else { "SHARE UPDATE EXCLUSIVE" };
        let sql = format!("LOCK TABLE ONLY {} IN {mode} MODE; {publish_sql}", sql::table(name));
        match self.client.run(&sql).await {
            Ok(()) => Ok(()),
            Err(error) if is_lock_failure(&error) => {
                let message =
                    format!("{name} is not captured yet, as another session has a lock on it");
                Err(Error::transient(message).with_code(LOCK_NOT_AVAILABLE))
            }
            Err(error) if error.scope == ErrorScope::Table => Err(changed_meanwhile(table)),
            Err(error) => Err(error
                .context(format!("cannot publish {name}"))
                .config_advice(format!("Have a DBA run: {publish_sql} {}", self.grant_sql(name)))),
        }
    }

    /// Reads the tables in an SQL array, which this transaction has locked. They come by object id.
    async fn describe_locked(&mut self, objects: &str) -> Result<HashMap<i64, LockedTable>> {
        let sql = format!(
            "SELECT jsonb_build_array({}, {}, pg_current_wal_insert_lsn()) FROM pg_class c \
             WHERE c.oid = ANY ({objects})",
            queries::description("true"),
            self.shared.publication.entry_sql(),
        );
        let rows: Vec<(TableDescription, Option<u32>, String)> = self.client.json(&sql).await?;
        let mut tables = HashMap::new();
        for (description, entry, log_position) in rows {
            let log_position = lsn::parse(&log_position)?;
            tables.insert(description.object, LockedTable { description, entry, log_position });
        }
        Ok(tables)
    }

    /// The table's definition, and the position from which its changes count.
    fn define(
        &self,
        table: &TableToCapture,
        locked: &LockedTable,
        facts: &DatabaseFacts,
    ) -> Result<FollowedTable> {
        let description = &locked.description;
        let options = ColumnOptions {
            keyless: table.needs_old_rows,
            generated: facts.generated,
            money_digits: facts.money_digits,
        };
        if let Some(refusal) = description.inspect(table, options)?.refusal {
            return Err(refusal);
        }
        let mut source_state =
            SourceState::new(description, options, locked.log_position.clone(), locked.entry);
        let was_published =
            facts.members.get(&table.object).is_some_and(|member| member.entry.is_some());
        if let Some(since) = &table.since {
            source_state.from = since.clone();
        } else if was_published
            && let Some(decoder) = self.decoder
            && let Some(earlier) =
                decoder.source_state(table.object, &description.schema_fingerprint)
            && earlier.types == source_state.types
        {
            // A table that goes on as it is loses none of the changes that are still to be read.
            source_state.from = earlier.from.clone();
        }
        source_state.to_followed(description, table.id)
    }

    fn grant_sql(&self, table: &TableName) -> String {
        let user = sql::name(&self.shared.host.user);
        format!(
            "GRANT USAGE ON SCHEMA {} TO {user}; GRANT SELECT ON {} TO {user};",
            sql::name(&table.schema),
            sql::table(table)
        )
    }

    /// The SQL with which a DBA makes the publication, puts the tables in, and lets piste read them.
    pub(super) async fn script(&mut self, tables: &[TableToCapture]) -> Result<Vec<String>> {
        let publication = &self.shared.publication;
        let members = publication.members(self.client).await?;
        let mut script = Vec::new();
        if let Some(statement) = publication.ensure_sql(self.client).await? {
            script.push(statement);
        }
        for table in tables {
            let publish_sql = publication.add_sql(&table.name, members.get(&table.object));
            if !publish_sql.is_empty() {
                script.push(publish_sql);
            }
            script.push(self.grant_sql(&table.name));
        }
        Ok(script)
    }

    /// Takes all other tables out of the publication. Those that are locked are left to the monitor.
    pub(super) async fn disable_all_but(&mut self, tables: &[FollowedTable]) -> Result<()> {
        let publication = &self.shared.publication;
        let mut kept: HashSet<_> = tables.iter().map(|followed| followed.table.object).collect();
        // The monitor may have published these for the next try at enabling them.
        self.shared.with(|state| kept.extend(state.to_publish.keys()));
        let mut refusals = Vec::new();
        for (object, member) in publication.members(self.client).await? {
            if kept.contains(&object) {
                continue;
            }
            match publication.unpublish(self.client, &member.name).await {
                Ok(Unpublished::Done) => {}
                Ok(Unpublished::Locked) => {
                    self.shared.with(|state| state.to_unpublish.insert(object, member.name));
                }
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => refusals.push(error),
            }
        }
        Error::all(refusals)
    }
}
