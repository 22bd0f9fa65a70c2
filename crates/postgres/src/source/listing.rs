//! Lists a source's tables, and audits those that are followed. It locks none of them.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use piste_connector::{Audit, Catalog, FollowedTable, ListedTable};
use piste_model::{Result, TableName};
use serde::Deserialize;

use super::shared::Shared;
use super::source_state::SourceState;
use super::{currency, history};
use crate::catalog::evidence::Evidence;
use crate::catalog::queries::{self, LEAVES, TREE};
use crate::client::Client;

pub struct PostgresCatalog(pub(super) Arc<Shared>);

#[derive(Deserialize)]
struct Named {
    schema: String,
    table: String,
    object: i64,
}

#[derive(Deserialize)]
struct Details {
    #[serde(flatten)]
    named: Named,
    rows: Option<u64>,
    bytes: Option<u64>,
    #[serde(rename = "stamp")]
    schema_fingerprint: String,
    entry: Option<u32>,
    evidence: Option<Evidence>,
    has_money: bool,
}

const NAMED: &str = "'schema', n.nspname, 'table', c.relname, 'object', c.oid::int8";
const TABLES: &str = "pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace";

#[async_trait]
impl Catalog for PostgresCatalog {
    async fn tables(&self, known: &[FollowedTable]) -> Result<Vec<ListedTable>> {
        let mut client = self.0.take_connection().await?;
        let listing = self.list(&mut client, known).await?;
        // Last, so that a dropped publication does not pass for tables that were taken out of it.
        self.check_publication(&mut client).await?;
        self.0.give_back(client);
        Ok(listing)
    }
}

impl PostgresCatalog {
    async fn check_publication(&self, client: &mut Client) -> Result<()> {
        let Some(mut notes) = self.0.with(|state| state.notes.clone()) else { return Ok(()) };
        let earlier = Some(&notes.publication);
        let version = history::check_publication(client, &self.0.publication, earlier).await?;
        notes.publication = version.map_err(|cause| self.0.gap(cause))?;
        self.0.with(|state| state.notes = Some(notes));
        Ok(())
    }

    async fn list(&self, client: &mut Client, known: &[FollowedTable]) -> Result<Vec<ListedTable>> {
        let known: HashMap<_, _> = known.iter().map(|known| (known.table.object, known)).collect();
        let known_sql = queries::oids(known.keys().copied());
        // A known table stays one when it joins an extension, or a parent that is not replicated.
        let sql = format!(
            "SELECT jsonb_build_object({NAMED}) FROM {TABLES}
             WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND n.nspname NOT IN ('pg_catalog', 'information_schema')
               AND CASE WHEN c.oid = ANY ({known_sql})
                 THEN NOT EXISTS (SELECT FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid AND relid = ANY ({known_sql}))
                 WHEN c.relispartition THEN false
                 ELSE NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e' OFFSET 0) END"
        );
        let (chosen, others): (Vec<Named>, _) =
            client.json(&sql).await?.into_iter().partition(|table: &Named| {
                known.contains_key(&table.object) || self.0.config.selects(&table.name())
            });
        let sql = format!(
            "SELECT jsonb_build_object({NAMED}, 'stamp', md5({definition}::text), 'entry', {entry},
               'evidence', CASE WHEN c.oid = ANY ({known_sql}) THEN {evidence} END,
               'rows', (SELECT sum(greatest(l.reltuples, pg_stat_get_live_tuples(l.oid), 0))::int8 FROM {LEAVES}),
               'bytes', (SELECT sum(l.relpages::int8) * 8192 FROM {LEAVES}),
               'has_money', EXISTS (SELECT FROM pg_attribute a {base} WHERE a.attrelid = c.oid AND b.spelled IN ('money', 'money[]')))
             FROM {TABLES} CROSS JOIN LATERAL (SELECT {TREE} AS ids OFFSET 0) tree WHERE c.oid = ANY ({chosen})",
            definition = queries::definition(),
            entry = self.0.publication.entry_sql(),
            evidence = queries::evidence(),
            base = queries::BASE_TYPE,
            chosen = queries::oids(chosen.iter().map(|table| table.object)),
        );
        let details: Vec<Details> = client.json(&sql).await?;
        let money_digits = match details.iter().any(|table| table.has_money) {
            true => currency::money_digits(client).await?,
            false => None,
        };
        let mut listing: Vec<_> = others.into_iter().map(Named::listed).collect();
        for table in details {
            let known =
                known.get(&table.named.object).filter(|known| !known.source_state.is_null());
            let audit = match (known, table.evidence) {
                (Some(known), Some(evidence)) => {
                    let money_digits = table.has_money.then_some(money_digits);
                    SourceState::of(known)?.audit(table.entry, evidence, money_digits)?
                }
                _ => Audit::Unchanged,
            };
            // Taking a table out of the publication silences it as surely as any DDL.
            let suffix = if table.entry.is_some() { "" } else { ", unpublished" };
            listing.push(ListedTable {
                rows: table.rows.unwrap_or(0),
                bytes: table.bytes.unwrap_or(0),
                schema_fingerprint: table.schema_fingerprint + suffix,
                audit,
                ..table.named.listed()
            });
        }
        listing.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(listing)
    }
}

impl Named {
    fn name(&self) -> TableName {
        TableName::new(&self.schema, &self.table)
    }

    fn listed(self) -> ListedTable {
        let (name, object) = (self.name(), self.object);
        ListedTable {
            name,
            object,
            rows: 0,
            bytes: 0,
            schema_fingerprint: String::new(),
            audit: Audit::Unchanged,
        }
    }
}
