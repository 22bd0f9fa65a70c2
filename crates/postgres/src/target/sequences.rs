//! Moves a target's sequences past what its rows and the source have used, for `piste promote`.

use std::collections::BTreeMap;

use piste_connector::Sequence;
use piste_model::{Error, Result, TableName};
use serde::Deserialize;

use crate::client::Client;
use crate::inventory::SEQUENCE_USES;
use crate::sql;

/// One of the target's sequences, once for each column that it feeds.
#[derive(Deserialize)]
struct TargetSequence {
    name: TableName,
    rises: bool,
    table: Option<TableName>,
    column: Option<String>,
    /// The column holds the sequence's values as they are.
    holds_numbers: Option<bool>,
}

/// What is known of the values that one sequence must not issue again.
#[derive(Default)]
struct UsedValues {
    rises: bool,
    values: Vec<i64>,
    /// The first replicated column that it feeds, for the report.
    feeds: Option<String>,
    /// Neither the source nor a column has shown which values were used.
    is_unknown: bool,
}

/// Moves each sequence that feeds one of the tables, or that the source has too. Says what it did.
pub(super) async fn reseed(
    client: &mut Client,
    tables: &[&TableName],
    issued: &[Sequence],
) -> Result<Vec<String>> {
    let mut used: BTreeMap<TableName, UsedValues> = BTreeMap::new();
    for own in target_sequences(client).await? {
        let feeds = own.table.zip(own.column).filter(|(table, _)| tables.contains(&table));
        let is_counterpart = |source: &&Sequence| {
            source.name.as_ref() == Some(&own.name) || (feeds.is_some() && source.feeds == feeds)
        };
        let counterparts: Vec<_> = issued.iter().filter(is_counterpart).collect();
        if feeds.is_none() && counterparts.is_empty() {
            continue;
        }
        let entry = used.entry(own.name).or_default();
        entry.rises = own.rises;
        entry.values.extend(counterparts.iter().filter_map(|source| source.last_value));
        let is_known_from_source = counterparts.iter().any(|source| source.is_readable);
        entry.is_unknown |=
            !is_known_from_source && (feeds.is_none() || own.holds_numbers != Some(true));
        if let Some((table, column)) = feeds {
            if own.holds_numbers == Some(true) {
                entry.values.extend(furthest_value(client, &table, &column, own.rises).await?);
            }
            entry.feeds.get_or_insert(format!("{table}.{column}"));
        }
    }
    let mut reports = Vec::new();
    for (name, used) in used {
        let furthest = if used.rises { used.values.iter().max() } else { used.values.iter().min() };
        if let Some(&value) = furthest {
            let subject = used.feeds.unwrap_or_else(|| format!("sequence {name}"));
            reports.push(match move_past(client, &name, value, used.rises).await {
                Ok(value) => format!("reseeded {subject} to {value}"),
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => format!("could not move sequence {name} past {value}: {error}"),
            });
        }
        if used.is_unknown {
            reports.push(format!(
                "sequence {name} may issue a used value, as the source's is not known"
            ));
        }
    }
    Ok(reports)
}

async fn target_sequences(client: &mut Client) -> Result<Vec<TargetSequence>> {
    let sql = format!(
        "SELECT jsonb_build_object('name', jsonb_build_object('schema', n.nspname, 'table', s.relname), 'rises', q.seqincrement > 0,
           'table', (SELECT jsonb_build_object('schema', tn.nspname, 'table', t.relname) FROM pg_class t
             JOIN pg_namespace tn ON tn.oid = t.relnamespace WHERE t.oid = a.attrelid),
           'column', a.attname,
           'holds_numbers', (SELECT typcategory = 'N' FROM pg_type WHERE oid = a.atttypid))
         FROM pg_sequence q JOIN pg_class s ON s.oid = q.seqrelid JOIN pg_namespace n ON n.oid = s.relnamespace
         LEFT JOIN {SEQUENCE_USES} ON uses.sequence = s.oid
         LEFT JOIN pg_attribute a ON a.attrelid = uses.owner AND a.attnum = uses.place"
    );
    client.json(&sql).await
}

/// The column's highest value, or its lowest for a sequence that falls.
async fn furthest_value(
    client: &mut Client,
    table: &TableName,
    column: &str,
    rises: bool,
) -> Result<Option<i64>> {
    let function = if rises { "max" } else { "min" };
    let [value] = client
        .row(&format!(
            "SELECT trunc({function}({})::numeric) FROM {}",
            sql::name(column),
            sql::table(table)
        ))
        .await?;
    Ok(value.parse().ok())
}

/// Has the sequence go on after this value, unless it is further already. Returns where it stands.
async fn move_past(
    client: &mut Client,
    sequence: &TableName,
    value: i64,
    rises: bool,
) -> Result<i64> {
    let sequence = sql::literal(&sql::table(sequence));
    let further = if rises { "greatest" } else { "least" };
    let sql = format!(
        "SELECT setval({sequence}, {further}({value}, pg_sequence_last_value({sequence})))"
    );
    let [now] = client.row(&sql).await?;
    now.parse().map_err(Error::internal)
}
