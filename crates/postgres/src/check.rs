//! Finds what would keep a process from working with a database. It changes nothing.

use piste_connector::{ReadPosition, gap};
use piste_home::Host;
use piste_model::{Error, Result, SlotStatus, TableName};
use uuid::Uuid;

use crate::catalog::LOGS_GENERATED_COLUMNS;
use crate::catalog::queries::{self, LEAVES};
use crate::client::{Client, Purpose};
use crate::install::Trigger;
use crate::prepare::{Step, is_done, source_steps, target_steps};
use crate::source::publication::Publication;
use crate::source::slot::Slot;
use crate::source::{slot_name, visible_gap};
use crate::{sql, standbys};

const OLDEST_SOURCE: u32 = 14;
pub(crate) const MAY_REPLICATE: &str = "(SELECT rolreplication OR rolsuper FROM pg_roles WHERE rolname = current_user)
    OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE'))";

pub(crate) fn version_problem(client: &Client) -> Option<Error> {
    (client.version < OLDEST_SOURCE).then(|| {
        Error::config(format!(
            "the server is older than PostgreSQL {OLDEST_SOURCE}, which a source must be"
        ))
    })
}

/// All that keeps the server from being a source. `slots` is how many more are needed.
pub(crate) async fn server_problems(client: &mut Client, slots: usize) -> Result<Vec<Error>> {
    let sql = format!(
        "SELECT current_setting('wal_level'), {MAY_REPLICATE},
          current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
          current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication)"
    );
    let [wal_level, replicates, free_slots, free_senders] = client.row(&sql).await?;
    let short = |free: &str| slots > 0 && free.parse::<usize>().unwrap_or(0) < slots;
    let mut problems = Vec::new();
    if wal_level != "logical" {
        problems.push(format!(
            "wal_level is {wal_level}: run ALTER SYSTEM SET wal_level = logical; and restart the server"
        ));
    }
    if client.is_standby {
        problems.push(
            "the server is a standby: connect to the primary, or list every host in server"
                .to_owned(),
        );
    }
    if replicates != "t" {
        let user = sql::name(&client.host.user);
        problems.push(format!("{user} may not replicate: run ALTER ROLE {user} REPLICATION;"));
    }
    if short(&free_slots) {
        problems.push(format!(
            "{slots} free replication slots are needed, and there are {free_slots}: raise max_replication_slots, or drop unused ones"
        ));
    }
    if short(&free_senders) {
        problems.push(format!(
            "{slots} free WAL senders are needed, and there are {free_senders}: raise max_wal_senders"
        ));
    }
    Ok(version_problem(client).into_iter().chain(problems.into_iter().map(Error::config)).collect())
}

pub(crate) fn all_at_once(problems: Vec<Error>) -> Result<()> {
    problems.into_iter().reduce(|all, next| all.advice(format!("Also, {next}"))).map_or(Ok(()), Err)
}

/// What of `steps` is missing, or closed to this login.
async fn unprepared(
    client: &mut Client,
    host: &Host,
    steps: &[Step],
    role: &str,
) -> Result<Vec<Error>> {
    let mut problems = Vec::new();
    for step in steps {
        if !is_done(client, step).await? {
            return Ok(vec![Error::config(format!(
                "the database lacks piste's tables. Run piste prepare database={role}"
            ))]);
        }
        let Some((rights, object)) = step.grant.as_ref().and_then(|grant| grant.split_once(" ON "))
        else {
            continue;
        };
        let has = |right| match object {
            "SCHEMA piste" => format!("has_schema_privilege('piste', '{right}')"),
            _ => format!(
                "(SELECT has_table_privilege(oid, '{right}') FROM pg_class WHERE relnamespace = to_regnamespace('piste') AND 'piste.' || relname = '{object}')"
            ),
        };
        if client
            .row::<1>(&format!(
                "SELECT {}",
                rights.split(", ").map(has).collect::<Vec<_>>().join(" AND ")
            ))
            .await?
            != ["t"]
        {
            problems.push(lacks(host, rights, object));
        }
    }
    Ok(problems)
}

fn lacks(host: &Host, rights: &str, object: &str) -> Error {
    Error::config(format!(
        "a privilege is missing: run GRANT {rights} ON {object} TO {};",
        sql::name(&host.user)
    ))
}

/// All that keeps a capture from starting on these tables.
pub async fn check_source(host: &Host, tables: &[TableName]) -> Result<Vec<Error>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let mut problems = server_problems(client, if tables.is_empty() { 0 } else { 2 }).await?;
    if problems.is_empty() && client.is_pooled() {
        problems.extend(Client::connect(&client.host, "piste", Purpose::Replication).await.err());
    }
    problems.extend(unprepared(client, host, &source_steps(), "source").await?);
    problems.extend(Trigger::of(client).await.err());
    let unreadable = "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE NOT has_table_privilege(c.oid, 'SELECT')";
    let unreadable = client
        .texts(unreadable)
        .await?
        .into_iter()
        .map(|[schema, table]| TableName::new(schema, table));
    problems.extend(
        unreadable
            .filter(|table| tables.contains(table))
            .map(|table| lacks(host, "SELECT", &sql::table(&table))),
    );
    Ok(problems)
}

/// The gap that the capture of this trail would stop at, as far as it shows without reading the log.
pub async fn check_history(
    host: &Host,
    capture: u32,
    trail: Uuid,
    position: &ReadPosition,
) -> Result<Option<Error>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    if client.is_standby {
        return Ok(None);
    }
    let cause = visible_gap(client, trail, position).await?;
    Ok(cause.map(|cause| gap(capture, format!("changes were missed: {cause}"))))
}

/// The state of the trail's slot, if it has one.
pub async fn slot_status(host: &Host, trail: Uuid) -> Result<Option<SlotStatus>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    Ok(Slot::named(client, &slot_name(trail)).await?.as_ref().map(Slot::status))
}

/// What does not keep a capture from running, and may cost a reload or harm the application.
pub async fn source_warnings(host: &Host, trail: Option<Uuid>) -> Result<Vec<String>> {
    let client = &mut Client::connect(host, "piste", Purpose::Query).await?;
    let slot = trail.map(slot_name);
    let mut warnings = Vec::from_iter(Trigger::of(client).await?.warning());
    warnings.extend(standbys::synchronous_warning(client).await?);
    warnings.extend(standbys::failover_warnings(host, client, slot.as_deref()).await?);
    if let Some(name) = slot.filter(|_| client.version < LOGS_GENERATED_COLUMNS) {
        warnings.extend(upgrade_warning(client, &Publication { name }).await?);
    }
    Ok(warnings)
}

/// Nothing can be set before version 18 that would prevent this.
async fn upgrade_warning(client: &mut Client, publication: &Publication) -> Result<Option<String>> {
    let at_risk = queries::with_tree(&format!(
        "EXISTS (SELECT FROM {LEAVES} AND EXISTS (SELECT FROM pg_attribute a WHERE a.attrelid = l.oid AND a.attgenerated <> '' AND NOT a.attisdropped
           AND l.relreplident = 'f'))"
    ));
    let members = publication.members_sql();
    let sql =
        format!("SELECT string_agg(c.oid::regclass::text, ', ') FROM {members} AND {at_risk}");
    let [tables] = client.row(&sql).await?;
    Ok((!tables.is_empty()).then(|| {
        format!(
            "after an upgrade to PostgreSQL 18, run piste prepare database=source before the application starts. Until then it refuses UPDATE and DELETE on published tables with REPLICA IDENTITY FULL and a generated column: {tables}"
        )
    }))
}

/// All that keeps an apply from starting, and from creating tables in these schemas.
pub async fn check_target(host: &Host, schemas: &[&str]) -> Result<Vec<Error>> {
    let client = &mut Client::connect(host, "piste", Purpose::Target).await?;
    let mut problems = unprepared(client, host, &target_steps(), "target").await?;
    for schema in schemas {
        let usable = format!(
            "SELECT has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = {}",
            sql::literal(schema)
        );
        problems.extend(match client.texts::<1>(&usable).await?.concat().concat().as_str() {
            "t" => None,
            "f" => Some(lacks(host, "USAGE, CREATE", &format!("SCHEMA {}", sql::name(schema)))),
            _ => Some(Error::config(format!(
                "a target schema is missing: run CREATE SCHEMA {};",
                sql::name(schema)
            ))),
        });
    }
    Ok(problems)
}
