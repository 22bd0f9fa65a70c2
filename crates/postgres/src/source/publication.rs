//! A capture's publication, which has the name of its slot.

use std::collections::HashMap;

use piste_home::Selection;
use piste_model::{Error, ErrorClass, Result, TableName};
use serde::{Deserialize, Serialize};

use crate::catalog::{LOGS_GENERATED_COLUMNS, queries};
use crate::client::{Client, is_lock_failure};
use crate::install::Trigger;
use crate::sql;

#[derive(Clone, Debug)]
pub(crate) struct Publication {
    pub(crate) name: String,
}

/// The publication's own row in the catalogue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Version {
    id: u32,
    /// The transaction that last changed its name, owner or options.
    xmin: u32,
    owner: u32,
    /// It publishes every kind of change, under the name of the table that holds the row.
    pub(super) is_complete: bool,
    pub(super) has_generated_columns: bool,
}

impl Version {
    /// How it was edited since `earlier`, if changes may have gone unpublished.
    pub(super) fn edit_since(&self, earlier: &Self) -> Option<&'static str> {
        let is_harmless = self.owner != earlier.owner
            || (self.has_generated_columns && !earlier.has_generated_columns);
        if self.id != earlier.id {
            Some("was dropped and created again")
        } else if self.xmin != earlier.xmin && !is_harmless {
            Some("was altered")
        } else {
            None
        }
    }
}

/// A table's entry in the publication.
pub(super) struct Member {
    pub(super) name: String,
    /// The entry's id. Absent if it has a row filter or a column list, and so leaves changes out.
    pub(super) entry: Option<u32>,
}

impl Publication {
    pub(super) async fn version(&self, client: &mut Client) -> Result<Option<Version>> {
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
            "SELECT c.oid::int8, c.oid::regclass, {} FROM {} AND c.oid::regclass::text <> 'piste.events'",
            self.entry_sql(),
            self.members_sql()
        );
        let member = |[object, name, entry]: [String; 3]| {
            Ok((object.parse().map_err(Error::data)?, Member { name, entry: entry.parse().ok() }))
        };
        client.texts(&sql).await?.into_iter().map(member).collect()
    }

    /// Its tables as `c`, and itself as `p`.
    pub(crate) fn members_sql(&self) -> String {
        format!(
            "pg_publication p JOIN pg_publication_rel m ON m.prpubid = p.oid JOIN pg_class c ON c.oid = m.prrelid WHERE p.pubname = '{}'",
            self.name
        )
    }

    fn options(version: u32) -> String {
        let generated = ", publish_generated_columns = stored";
        format!(
            "(publish = 'insert, update, delete, truncate', publish_via_partition_root = false{})",
            if version >= LOGS_GENERATED_COLUMNS { generated } else { "" }
        )
    }

    pub(super) fn create_sql(&self, version: u32) -> String {
        format!(
            "CREATE PUBLICATION {} FOR TABLE piste.events WITH {};",
            self.name,
            Self::options(version)
        )
    }

    pub(super) fn reset_sql(&self, version: u32) -> String {
        format!("ALTER PUBLICATION {} SET {};", self.name, Self::options(version))
    }

    pub(crate) fn publish_generated_sql(&self) -> String {
        format!("ALTER PUBLICATION {} SET (publish_generated_columns = stored);", self.name)
    }

    /// `member` is what it has of the table now. Empty if that will do.
    pub(super) fn add_sql(&self, table: &TableName, member: Option<&Member>) -> String {
        let add = format!("ALTER PUBLICATION {} ADD TABLE ONLY {};", self.name, sql::table(table));
        match member {
            None => add,
            Some(Member { entry: None, name }) => format!("{} {add}", self.drop_sql(name)),
            Some(_) => String::new(),
        }
    }

    pub(super) fn drop_sql(&self, quoted_table: &str) -> String {
        format!("ALTER PUBLICATION {} DROP TABLE ONLY {quoted_table};", self.name)
    }

    /// Creates it, or gives it back the options that it needs.
    pub(super) async fn ensure(&self, client: &mut Client) -> Result<()> {
        let for_dba = match self.version(client).await? {
            Some(version) if version.is_complete => return Ok(()),
            Some(_) => self.reset_sql(client.version),
            None => self.create_sql(client.version),
        };
        // Only its owner may publish piste.events, so the registration does that.
        let own = match Trigger::of(client).await?.takes_registrations() {
            true => for_dba.replace(" FOR TABLE piste.events", ""),
            false => for_dba.clone(),
        };
        let outcome = client.run(&own).await;
        outcome.map_err(|error| error.config_advice(format!("Have a DBA run: {for_dba}")))
    }

    /// Tells the event trigger which new tables to report, unless it knows.
    pub(super) async fn register(&self, client: &mut Client, tables: &Selection) -> Result<()> {
        let [included, excluded] = [&tables.include, &tables.exclude].map(|masks| {
            let patterns = masks.iter().map(|mask| sql::literal(&mask.like_patterns().join("\n")));
            format!("ARRAY[{}]::text[]", sql::list(patterns))
        });
        let (name, members) = (&self.name, self.members_sql());
        let sql = format!(
            "SELECT piste.register('{name}'::name, {included}, {excluded}) FROM pg_publication WHERE pubname = '{name}' AND NOT (
               EXISTS (SELECT FROM piste.masks WHERE publication = '{name}' AND included = {included} AND excluded = {excluded})
               AND EXISTS (SELECT FROM {members} AND c.oid = 'piste.events'::regclass))"
        );
        client.run(&sql).await
    }

    /// Its tables whose UPDATEs and DELETEs the server refuses because of it: ids and quoted names.
    /// `only` is an SQL array of the tables to look at.
    pub(super) async fn blocked_tables(
        &self,
        client: &mut Client,
        only: Option<&str>,
    ) -> Result<Vec<(i64, String)>> {
        let only = only.map(|objects| format!(" AND c.oid = ANY ({objects})")).unwrap_or_default();
        let (members, blocks_writes) = (self.members_sql(), queries::blocks_writes());
        let sql = format!(
            "SELECT jsonb_build_array(c.oid::int8, c.oid::regclass::text) FROM {members}{only} AND {blocks_writes}"
        );
        client.json(&sql).await
    }

    /// Takes a table out. False if that would have to wait for a lock.
    pub(super) async fn drop_table(&self, client: &mut Client, quoted_table: &str) -> Result<bool> {
        let statement = self.drop_sql(quoted_table);
        match client.run(&format!("SET LOCAL lock_timeout = '1ms'; {statement}")).await {
            Ok(()) => Ok(true),
            Err(error) if is_lock_failure(&error) => Ok(false),
            // Someone else has dropped the table, or taken it out.
            Err(error) if error.has_code("42P01") || error.has_code("42704") => Ok(true),
            Err(error) if error.is_transient() => Err(error),
            Err(error) => Err(error
                .with_class(ErrorClass::Config)
                .context(format!("{quoted_table} is still published"))
                .advice(format!("Have a DBA run: {statement}"))),
        }
    }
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
