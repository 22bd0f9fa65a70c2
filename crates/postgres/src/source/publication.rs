//! A capture's publication: the set of tables whose changes the server sends.

use std::collections::HashMap;

use piste_home::Selection;
use piste_model::{Error, ErrorClass, Result, TableName};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::slot::slot_name;
use crate::catalog::queries;
use crate::client::sqlstate::{UNDEFINED_OBJECT, UNDEFINED_TABLE};
use crate::client::{Client, is_lock_failure};
use crate::event_trigger::TriggerState;
use crate::sql;
use crate::versions::LOGS_GENERATED_COLUMNS;

/// One of piste's publications, which need not exist. It has the name of its capture's slot.
#[derive(Clone, Debug)]
pub(crate) struct Publication {
    pub(crate) name: String,
}

/// The publication's own row in the catalogue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PublicationVersion {
    id: u32,
    /// The transaction that last changed its name, owner or options.
    xmin: u32,
    owner: u32,
    /// It publishes every kind of change, under the name of the table that holds the row.
    pub(super) is_complete: bool,
    pub(super) has_generated_columns: bool,
}

impl PublicationVersion {
    /// How it was edited since `earlier`, if changes may have gone unpublished.
    pub(super) fn edit_since(&self, earlier: &Self) -> Option<&'static str> {
        let gained_generated_columns = self.has_generated_columns && !earlier.has_generated_columns;
        let is_harmless = self.owner != earlier.owner || gained_generated_columns;
        if self.id != earlier.id {
            Some("was dropped and created again")
        } else if self.xmin != earlier.xmin && !is_harmless {
            Some("was altered")
        } else {
            None
        }
    }
}

/// A table in the publication.
pub(super) struct Member {
    /// Quoted.
    pub(super) name: String,
    /// The id of its row in `pg_publication_rel`. Absent if that has a row filter or a column list,
    /// and so leaves changes out.
    pub(super) entry: Option<u32>,
}

/// How a try at taking a table out of the publication has ended.
pub(super) enum Unpublished {
    Done,
    /// It would have had to wait for a lock.
    Locked,
}

impl Publication {
    pub(crate) fn of_trail(trail: Uuid) -> Self {
        Self { name: slot_name(trail) }
    }

    /// The id of its trail, in hexadecimal digits.
    pub(super) fn trail_id(&self) -> &str {
        self.name.trim_start_matches("piste_")
    }

    /// Its row in the catalogue, if it exists.
    pub(super) async fn version(&self, client: &mut Client) -> Result<Option<PublicationVersion>> {
        let sql = format!(
            "SELECT jsonb_build_object('id', oid::int8, 'xmin', xmin::text::int8, 'owner', pubowner::int8,
               'is_complete', pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot,
               'has_generated_columns', to_jsonb(p) ->> 'pubgencols' IS NOT DISTINCT FROM 's')
             FROM pg_publication p WHERE pubname = '{}'",
            self.name
        );
        Ok(client.json(&sql).await?.pop())
    }

    /// An expression for [`Member::entry`] of the table `c`.
    pub(super) fn entry_sql(&self) -> String {
        format!(
            "(SELECT r.oid::int8 FROM pg_publication_rel r WHERE r.prrelid = c.oid
               AND r.prpubid = (SELECT oid FROM pg_publication WHERE pubname = '{}')
               AND to_jsonb(r) ->> 'prqual' IS NULL AND to_jsonb(r) ->> 'prattrs' IS NULL)",
            self.name
        )
    }

    /// The application's tables in it, by object id.
    pub(super) async fn members(&self, client: &mut Client) -> Result<HashMap<i64, Member>> {
        let sql = format!(
            "SELECT c.oid::int8, c.oid::regclass, {} FROM {} \
             AND c.oid::regclass::text <> 'piste.events'",
            self.entry_sql(),
            self.members_sql()
        );
        let mut members = HashMap::new();
        for [object, name, entry] in client.texts(&sql).await? {
            let object = object.parse().map_err(Error::internal)?;
            members.insert(object, Member { name, entry: entry.parse().ok() });
        }
        Ok(members)
    }

    /// What follows FROM in a query of its tables as `c`, and itself as `p`. It ends in a condition.
    pub(crate) fn members_sql(&self) -> String {
        format!(
            "pg_publication p JOIN pg_publication_rel m ON m.prpubid = p.oid \
             JOIN pg_class c ON c.oid = m.prrelid WHERE p.pubname = '{}'",
            self.name
        )
    }

    fn create_sql(&self, server_version: u32) -> String {
        let options = options_sql(server_version);
        format!("CREATE PUBLICATION {} FOR TABLE piste.events WITH {options};", self.name)
    }

    fn reset_sql(&self, server_version: u32) -> String {
        format!("ALTER PUBLICATION {} SET {};", self.name, options_sql(server_version))
    }

    pub(crate) fn publish_generated_sql(&self) -> String {
        format!("ALTER PUBLICATION {} SET (publish_generated_columns = stored);", self.name)
    }

    /// The SQL that has it publish all of a table's changes. `member` is what it has of the table
    /// now, and the SQL is empty if that will do.
    pub(super) fn add_sql(&self, table: &TableName, member: Option<&Member>) -> String {
        let add = format!("ALTER PUBLICATION {} ADD TABLE ONLY {};", self.name, sql::table(table));
        match member {
            None => add,
            Some(Member { entry: None, name }) => format!("{} {add}", self.drop_table_sql(name)),
            Some(_) => String::new(),
        }
    }

    pub(super) fn drop_table_sql(&self, quoted_table: &str) -> String {
        format!("ALTER PUBLICATION {} DROP TABLE ONLY {quoted_table};", self.name)
    }

    /// The statement with which a DBA creates it, or gives it back the options that it needs.
    /// `None` if it is as it should be.
    pub(super) async fn ensure_sql(&self, client: &mut Client) -> Result<Option<String>> {
        Ok(match self.version(client).await? {
            Some(version) if version.is_complete => None,
            Some(_) => Some(self.reset_sql(client.version)),
            None => Some(self.create_sql(client.version)),
        })
    }

    /// Creates it, or gives it back the options that it needs.
    pub(super) async fn ensure(&self, client: &mut Client) -> Result<()> {
        let Some(for_dba) = self.ensure_sql(client).await? else { return Ok(()) };
        // Only its owner may publish piste.events, so the registration does that.
        let for_piste = if TriggerState::of(client).await?.takes_registrations() {
            for_dba.replace(" FOR TABLE piste.events", "")
        } else {
            for_dba.clone()
        };
        let outcome = client.run(&for_piste).await;
        outcome.map_err(|error| error.config_advice(format!("Have a DBA run: {for_dba}")))
    }

    /// Drops it, if it exists.
    pub(super) async fn drop(&self, client: &mut Client) -> Result<()> {
        let statement = format!("DROP PUBLICATION IF EXISTS {};", self.name);
        let outcome = client.run(&statement).await;
        outcome.map_err(|error| error.config_advice(format!("Have a DBA run: {statement}")))
    }

    /// Tells the event trigger which new tables to report, unless it knows.
    pub(super) async fn register(&self, client: &mut Client, tables: &Selection) -> Result<()> {
        let [included, excluded] = [&tables.include, &tables.exclude].map(|masks| {
            let patterns = masks.iter().map(|mask| sql::literal(&mask.like_patterns().join("\n")));
            format!("ARRAY[{}]::text[]", sql::list(patterns))
        });
        let name = &self.name;
        let members = self.members_sql();
        let sql = format!(
            "SELECT piste.register('{name}'::name, {included}, {excluded}) FROM pg_publication WHERE pubname = '{name}' AND NOT (
               EXISTS (SELECT FROM piste.masks WHERE publication = '{name}' AND included = {included} AND excluded = {excluded})
               AND EXISTS (SELECT FROM {members} AND c.oid = 'piste.events'::regclass))"
        );
        client.run(&sql).await
    }

    /// Tells the event trigger to report no new tables for it.
    pub(super) async fn unregister(&self, client: &mut Client) -> Result<()> {
        let name = &self.name;
        let sql = format!("SELECT piste.register('{name}'::name, '{{}}'::text[], '{{}}'::text[])");
        client.run(&sql).await
    }

    /// Its tables whose UPDATEs and DELETEs the server refuses because of it: ids and quoted names.
    /// `only` is an SQL array of the tables to look at, if not all.
    pub(super) async fn blocked_tables(
        &self,
        client: &mut Client,
        only: Option<&str>,
    ) -> Result<Vec<(i64, String)>> {
        let members = self.members_sql();
        let only = match only {
            Some(objects) => format!(" AND c.oid = ANY ({objects})"),
            None => String::new(),
        };
        let blocks_writes = queries::blocks_writes();
        let sql = format!(
            "SELECT jsonb_build_array(c.oid::int8, c.oid::regclass::text) \
             FROM {members}{only} AND {blocks_writes}"
        );
        client.json(&sql).await
    }

    /// Takes a table out, unless that would have to wait for a lock.
    pub(super) async fn unpublish(
        &self,
        client: &mut Client,
        quoted_table: &str,
    ) -> Result<Unpublished> {
        let statement = self.drop_table_sql(quoted_table);
        match client.run(&format!("SET LOCAL lock_timeout = '1ms'; {statement}")).await {
            Ok(()) => Ok(Unpublished::Done),
            Err(error) if is_lock_failure(&error) => Ok(Unpublished::Locked),
            // Someone else has dropped the table, or taken it out.
            Err(error) if error.has_code(UNDEFINED_TABLE) || error.has_code(UNDEFINED_OBJECT) => {
                Ok(Unpublished::Done)
            }
            Err(error) if error.is_transient() => Err(error),
            Err(error) => Err(error
                .with_class(ErrorClass::Config)
                .context(format!("{quoted_table} is still published"))
                .advice(format!("Have a DBA run: {statement}"))),
        }
    }
}

/// The options that a publication needs on a server of this major version.
fn options_sql(server_version: u32) -> String {
    let generated = if server_version >= LOGS_GENERATED_COLUMNS {
        ", publish_generated_columns = stored"
    } else {
        ""
    };
    format!(
        "(publish = 'insert, update, delete, truncate', \
         publish_via_partition_root = false{generated})"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn statements() {
        let publication = Publication { name: "piste_1".to_owned() };
        let table = TableName::new("shop", "Orders");
        let member = |entry| Member { name: sql::table(&table), entry };
        assert_eq!(publication.add_sql(&table, Some(&member(Some(7)))), "");
        let statements = [
            publication.create_sql(17),
            publication.create_sql(18),
            publication.reset_sql(17),
            publication.reset_sql(18),
            publication.publish_generated_sql(),
            publication.add_sql(&table, None),
            publication.add_sql(&table, Some(&member(None))),
            publication.entry_sql(),
            publication.members_sql(),
        ];
        insta::assert_snapshot!(statements.join("\n\n"));
    }
}
