//! Lists a source's tables, and checks those that are followed. It locks none of them.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use piste_connector::{Catalog, CatalogFinding, FollowedTable, ListedTable};
use piste_model::{Result, TableName};
use serde::Deserialize;

use super::shared::SharedContext;
use super::source_state::{Observation, SourceState};
use super::{currency, history};
use crate::catalog::evidence::Evidence;
use crate::catalog::queries::{self, LEAVES, TREE};
use crate::client::Client;

/// The arguments of `jsonb_build_object` that give a [`NamedTable`].
const NAMED: &str = "'schema', n.nspname, 'table', c.relname, 'object', c.oid::int8";
const TABLES: &str = "pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace";

/// Lists the tables for table discovery, on the source's spare connection.
pub struct PostgresCatalog {
    shared: Arc<SharedContext>,
}

/// What is read of every table.
#[derive(Deserialize)]
struct NamedTable {
    schema: String,
    table: String,
    object: i64,
}

/// What is read of a table that is known or selected.
#[derive(Deserialize)]
struct DetailedTable {
    #[serde(flatten)]
    named: NamedTable,
    /// Estimates. A partitioned table without partitions has none.
    rows: Option<u64>,
    bytes: Option<u64>,
    #[serde(rename = "stamp")]
    schema_fingerprint: String,
    #[serde(rename = "entry")]
    publication_entry: Option<u32>,
    /// Only a known table has it.
    evidence: Option<Evidence>,
    has_money: bool,
}

#[async_trait]
impl Catalog for PostgresCatalog {
    async fn tables(&self, known: &[FollowedTable]) -> Result<Vec<ListedTable>> {
        let mut client = self.shared.take_connection().await?;
        let listing = self.list(&mut client, known).await?;
        // Last, so that a dropped publication does not pass for tables that were taken out of it.
        self.check_publication(&mut client).await?;
        self.shared.give_back(client);
        Ok(listing)
    }
}

impl PostgresCatalog {
    pub(super) fn new(shared: Arc<SharedContext>) -> Self {
        Self { shared }
    }

    /// Fails with a gap if the publication was edited since it was last noted, and notes it anew.
    async fn check_publication(&self, client: &mut Client) -> Result<()> {
        let shared = &self.shared;
        let Some(mut server_state) = shared.with(|state| state.server_state.clone()) else {
            return Ok(());
        };
        let earlier = Some(&server_state.publication);
        let version = history::check_publication(client, &shared.publication, earlier).await?;
        server_state.publication = version.map_err(|cause| shared.gap(cause))?;
        shared.with(|state| state.server_state = Some(server_state));
        Ok(())
    }

    async fn list(&self, client: &mut Client, known: &[FollowedTable]) -> Result<Vec<ListedTable>> {
        let known: HashMap<_, _> = known.iter().map(|known| (known.table.object, known)).collect();
        let known_sql = queries::oids(known.keys().copied());
        let mut listing = Vec::new();
        let mut chosen = Vec::new();
        for table in read_names(client, &known_sql).await? {
            if known.contains_key(&table.object) || self.shared.config.selects(&table.name()) {
                chosen.push(table.object);
            } else {
                listing.push(table.to_listed());
            }
        }
        let details = self.read_details(client, chosen, &known_sql).await?;
        let some_have_money = details.iter().any(|table| table.has_money);
        let money_digits =
            if some_have_money { currency::money_digits(client).await? } else { None };
        for table in details {
            let followed = known.get(&table.named.object).copied();
            listing.push(table.into_listed(followed, money_digits)?);
        }
        listing.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(listing)
    }

    /// Reads the chosen tables. `known_sql` is an SQL array of those that the trail has.
    async fn read_details(
        &self,
        client: &mut Client,
        chosen: Vec<i64>,
        known_sql: &str,
    ) -> Result<Vec<DetailedTable>> {
        let sql = format!(
            "SELECT jsonb_build_object({NAMED}, 'stamp', md5({definition}::text), 'entry', {entry},
               'evidence', CASE WHEN c.oid = ANY ({known_sql}) THEN {evidence} END,
               'rows', (SELECT sum(greatest(l.reltuples, pg_stat_get_live_tuples(l.oid), 0))::int8 FROM {LEAVES}),
               'bytes', (SELECT sum(l.relpages::int8) * 8192 FROM {LEAVES}),
               'has_money', EXISTS (SELECT FROM pg_attribute a {base} WHERE a.attrelid = c.oid AND b.spelled IN ('money', 'money[]')))
             FROM {TABLES} CROSS JOIN LATERAL (SELECT {TREE} AS ids OFFSET 0) tree WHERE c.oid = ANY ({chosen})",
            definition = queries::definition(),
            entry = self.shared.publication.entry_sql(),
            evidence = queries::evidence(),
            base = queries::BASE_TYPE,
            chosen = queries::oids(chosen),
        );
        client.json(&sql).await
    }
}

/// Reads all the application's tables. `known_sql` is an SQL array of those that the trail has.
async fn read_names(client: &mut Client, known_sql: &str) -> Result<Vec<NamedTable>> {
    // A known table stays one when it joins an extension, or a parent that is not replicated.
    let sql = format!(
        "SELECT jsonb_build_object({NAMED}) FROM {TABLES}
             WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND n.nspname NOT IN ('pg_catalog', 'information_schema')
               AND CASE WHEN c.oid = ANY ({known_sql})
                 THEN NOT EXISTS (SELECT FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid AND relid = ANY ({known_sql}))
                 WHEN c.relispartition THEN false
                 ELSE NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e' OFFSET 0) END"
    );
    client.json(&sql).await
}

impl NamedTable {
    fn name(&self) -> TableName {
        TableName::new(&self.schema, &self.table)
    }

    /// The table with no size, schema fingerprint or finding.
    fn to_listed(&self) -> ListedTable {
        ListedTable {
            name: self.name(),
            object: self.object,
            rows: 0,
            bytes: 0,
            schema_fingerprint: String::new(),
            finding: CatalogFinding::Unchanged,
        }
    }
}

impl DetailedTable {
    /// The table with its finding. `followed` is what the trail has of it, if anything.
    fn into_listed(
        self,
        followed: Option<&FollowedTable>,
        money_digits: Option<u8>,
    ) -> Result<ListedTable> {
        let Self { publication_entry, has_money, .. } = self;
        let finding = match (followed, self.evidence) {
            // A table whose DDL alone is captured has no source state.
            (Some(followed), Some(evidence)) if !followed.source_state.is_null() => {
                let now = Observation { publication_entry, evidence, has_money, money_digits };
                SourceState::of(followed)?.check_against(now)?
            }
            _ => CatalogFinding::Unchanged,
        };
        // Taking a table out of the publication silences it as surely as any DDL.
        let suffix = if publication_entry.is_some() { "" } else { ", unpublished" };
        Ok(ListedTable {
            rows: self.rows.unwrap_or(0),
            bytes: self.bytes.unwrap_or(0),
            schema_fingerprint: self.schema_fingerprint + suffix,
            finding,
            ..self.named.to_listed()
        })
    }
}
